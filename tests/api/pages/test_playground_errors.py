"""The playground's error messages, and its handling of outdated answers."""

import re

import pytest
from playwright.sync_api import expect

from jev_gguf.api.errors import build_error_body
from jev_gguf.errors import RequestError
from tests.api.pages.helpers import attach_file, click_button, submit_decision
from tests.helpers import encode_image, make_test_image


@pytest.mark.slow
def test_validation_errors_stay_at_their_fields_until_fixed(open_page, server):
    page = open_page(server.url)
    first, second = page.locator(".question").all()
    alerts, copy_button = page.get_by_role("alert"), page.get_by_role("button", name="Copy")
    page.get_by_label("Send as JSON").check()
    first.get_by_label("Instructions").fill(" ")
    first.get_by_label("Option", exact=True).nth(1).fill("billing")
    first.get_by_label("Option", exact=True).nth(2).clear()
    second.get_by_label("Question id").fill("topic")
    second.get_by_label("Option", exact=True).first.clear()
    expect(copy_button).to_be_disabled()
    click_button(page, "Decide")
    expect(page.locator("#state")).to_be_focused()

    fixes = [
        (page.locator("#state"), "The state is not JSON", '{"id": 90071992547409931}'),
        (first.get_by_label("Instructions"), "Write the question.", "Which?"),
        (first.get_by_label("Option", exact=True).nth(1), "Another option has this name.", "post"),
        (first.get_by_label("Option", exact=True).nth(2), "Name this option.", "login"),
        (second.get_by_label("Question id"), "Another question has this id.", "wish"),
    ]
    for fixed_count, (field, message, text) in enumerate(fixes):
        expect(alerts).to_have_count(len(fixes) + 1 - fixed_count)
        expect(alerts.first).to_contain_text(message)
        expect(field).to_have_attribute("aria-invalid", "true")
        field.fill(text)
    expect(second.get_by_role("alert")).to_have_text("Give at least two options.")
    second.get_by_label("Option", exact=True).first.fill("a call")
    expect(page.locator("[role=alert], [aria-invalid]")).to_have_count(0)
    expect(page.locator("#status")).to_be_empty()
    expect(copy_button).to_be_enabled()
    assert "90071992547409931" in submit_decision(page)["x_jev"]["prompts"]["topic"]


def test_server_errors_appear_at_question_or_state(open_page, server):
    page = open_page(server.url)
    question = page.locator(".question").last
    question.get_by_label("Question id").fill("topic.2")
    question.get_by_label("Type").select_option("score")
    for level in range(9):
        question.get_by_role("button", name="Add level").dispatch_event("click")
        page.keyboard.type(str(level))
    assert submit_decision(page)["error"]["param"] == "questions.topic.2.criteria"
    expect(question.get_by_role("alert")).to_contain_text("Question topic.2: has 11 levels")
    question.get_by_label("Remove option").last.click()
    expect(page.get_by_role("alert")).to_have_count(0)

    page.locator("#state").fill("1 " * server.client.get("/v1/limits").json()["max_input_tokens"])
    assert submit_decision(page)["error"]["param"] == "state"
    expect(page.locator("#state + .error")).to_have_text(re.compile(r"^State: .*shorten it"))


def test_error_message_does_not_depend_on_first_word_of_reason(open_page, server):
    page = open_page(server.url)
    for param, reason, expected_text in (
        ("state", "found <image:2>", "State: found <image:2>."),
        ("questions", "contains a media placeholder", "Questions: contains a media placeholder."),
        ("model", "is a reranker", "model: is a reranker."),
        (None, "image has 900 tokens", "Image has 900 tokens."),
    ):
        body = build_error_body(422, str(RequestError(reason, param=param)), "invalid_request", param, reason)
        page.route("**/systemone?*", lambda route, _, body=body: route.fulfill(status=422, json=body), times=1)
        submit_decision(page)
        expect(page.get_by_role("alert")).to_have_text(expected_text)


def test_file_errors_appear_at_file_row(open_page, server, tmp_path):
    page = open_page(server.url)
    rows, alerts = page.locator("#media li"), page.get_by_role("alert")
    for name in ("clip.mp4", "good.png", "notes.txt"):
        attach_file(page, name, encode_image(make_test_image(1)) if name == "good.png" else b"junk")
    for row, name in ((rows.nth(2), "notes.txt"), (rows.nth(0), "clip.mp4")):
        param = submit_decision(page)["error"]["param"]
        page.locator("#state").fill(name)  # an unrelated edit must not clear the error
        expect(row.get_by_role("alert")).to_contain_text(f"{name}: is ")
        expect(alerts).not_to_contain_text(param)
        click_button(page, f"Remove {name}")
        expect(alerts).to_have_count(0)

    (moved_path := tmp_path / "moved.png").write_bytes(encode_image(make_test_image(2)))
    page.locator("#files").set_input_files(moved_path)
    moved_path.unlink()
    click_button(page, "Decide")
    expect(rows.last.get_by_role("alert")).to_contain_text("moved.png has been moved or changed")

    with (oversized_path := tmp_path / "huge.mov").open("wb") as file:
        file.truncate(server.client.get("/v1/limits").json()["max_body_bytes"] + 1)
    page.locator("#files").set_input_files(oversized_path)
    click_button(page, "Decide")
    expect(rows.last.get_by_role("alert")).to_contain_text("Attach a smaller copy.")


def test_text_only_model_error_appears_at_media_box(open_page, proxied_url):
    page = open_page(proxied_url)
    page.get_by_label("API key").fill("secret")
    click_button(page, "Receipt image")
    submit_decision(page)
    expect(page.locator("#media-box").get_by_role("alert")).to_contain_text("This model reads text only.")


@pytest.mark.slow
def test_edit_during_request_marks_answer_or_error_outdated(open_page, server):
    page = open_page(server.url, width=360)

    def submit_and_edit(edit):
        paused_routes = []
        page.route("**/systemone?*", lambda route: paused_routes.append(route), times=1)
        with page.expect_request("**/systemone?*"):
            click_button(page, "Decide")
        expect(page.get_by_role("button", name="Deciding…")).to_be_in_viewport()
        edit()
        paused_routes[0].continue_()
        expect(page.locator("#decide")).to_have_text("Decide")

    status, state = page.locator("#status"), page.locator("#state")
    text = state.input_value()
    submit_and_edit(lambda: state.fill("Where is my parcel?"))
    expect(status).to_contain_text("Outdated")
    expect(state).to_be_in_viewport()
    state.fill(text)
    expect(status).to_have_text("Done")

    for edit in (
        lambda: attach_file(page, "late.png", encode_image(make_test_image(1))),
        lambda: click_button(page, "Add question"),
    ):
        submit_and_edit(edit)
        expect(status).to_contain_text("Outdated")

    page.get_by_label("Remove question").last.click()
    attach_file(page, "corrupt.png", b"junk")
    submit_and_edit(lambda: click_button(page, "Remove corrupt.png"))
    expect(page.locator("#answers").get_by_role("alert")).to_contain_text("Before your last edit: corrupt.png: is ")
    expect(page.locator("#request").get_by_role("alert")).to_have_count(0)


@pytest.mark.slow
def test_playground_reports_duplicate_levels_and_empty_state(open_page, server):
    page = open_page(server.url)
    click_button(page, "Review")
    levels = page.get_by_label("Level", exact=True)
    levels.nth(1).fill(levels.first.input_value())
    page.locator("#state").fill(" \n")
    click_button(page, "Decide")
    expect(page.get_by_role("alert")).to_have_text("Another level has this name.")
    levels.nth(1).fill("so-so")
    submit_decision(page)
    warning = page.get_by_text("The state is empty")
    expect(warning).to_be_visible()
    click_button(page, "Receipt image")
    submit_decision(page)
    expect(warning).to_have_count(0)


@pytest.mark.parametrize("hung_route", ["**/systemone?*", "**/health"])
@pytest.mark.slow
def test_hung_request_displays_elapsed_time_and_can_be_canceled(open_page, server, decider, hung_route):
    page = open_page(server.url, width=360)
    expect(page.locator("#model")).to_have_text(decider.name)
    cancel_button, paused_routes = page.get_by_role("button", name="Cancel"), []
    expect(cancel_button).to_be_hidden()
    page.route(hung_route, lambda route: paused_routes.append(route), times=1)
    click_button(page, "Decide")
    expect(page.get_by_role("timer")).to_have_text(re.compile(r"^[1-9]\d* s$"))
    expect(cancel_button).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    cancel_button.click()
    expect(page.locator("#answers")).to_have_text("Canceled.")
    expect(page.get_by_role("timer")).to_be_hidden()
    paused_routes[0].abort()
    assert submit_decision(page)["answers"].keys() == {"topic", "wish"}
