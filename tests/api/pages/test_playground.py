"""The playground's answers and code snippets, in headless Chromium against a real server."""

import av
import pytest
from PIL import Image
from playwright.sync_api import expect

from jev_gguf.api.errors import build_health_response
from jev_gguf.common.progress import track_task
from tests.api.pages.helpers import (
    TEXT_NEEDING_ESCAPES,
    attach_file,
    click_button,
    copy_and_run_snippet,
    submit_decision,
)
from tests.helpers import EDGE_CASE_DIRECTORY, encode_image, make_test_image


@pytest.mark.slow
def test_playground_displays_probabilities_for_text(open_page, server, decider, tmp_path):
    page = open_page(server.url)
    expect(page.locator("#model")).to_have_text(decider.name)
    page.get_by_label("State", exact=True).fill(TEXT_NEEDING_ESCAPES)
    for _ in range(2):
        page.get_by_label("Remove question").first.click()
    page.get_by_role("button", name="Add question").click()
    page.get_by_label("Instructions").fill(TEXT_NEEDING_ESCAPES)
    page.get_by_label("Type").select_option("choice")
    names = ["2", "1", "__proto__", TEXT_NEEDING_ESCAPES]
    for index, name in enumerate(names):
        if index >= 2:
            page.get_by_role("button", name="Add option").click()
        page.get_by_label("Option", exact=True).nth(index).fill(name)
    response = submit_decision(page)

    expected = decider.decide(
        TEXT_NEEDING_ESCAPES, {"q1": {"type": "choice", "instructions": TEXT_NEEDING_ESCAPES, "criteria": names}}
    )["answers"]
    assert response["answers"] == expected
    expect(page.locator(".bar bdi")).to_have_text(names)
    expect(page.locator(".percent")).to_have_text([f"{p:.1%}" for p in expected["q1"]["probabilities"].values()])
    tokens = [str(response["x_jev"][name]) for name in ("tokens_computed", "tokens_reused")]
    assert page.locator("#metrics dd").all_inner_texts()[1:] == tokens
    assert page.locator("main img").count() == 0
    for language in ("curl", "Python"):
        assert copy_and_run_snippet(page, language, tmp_path) == expected


@pytest.mark.slow
def test_playground_sends_selected_image_and_dropped_video(open_page, server, decider, tmp_path):
    image, video = tmp_path / "it's; an, image.png", tmp_path / "clip.mp4"
    Image.new("RGB", (64, 64), "red").save(image)
    with av.open(video, "w") as container:
        stream = container.add_stream("mpeg4", rate=2, width=64, height=64)
        for color in ("red", "blue"):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 64), color))))
        container.mux(stream.encode())
    page = open_page(server.url)
    page.get_by_label("State", exact=True).fill("Look")
    page.get_by_label("Remove question").first.click()
    page.get_by_label("Type").select_option("noul")
    questions = {"wish": {"type": "noul", "instructions": page.get_by_label("Instructions").input_value()}}

    page.locator("#files").set_input_files(image)
    assert submit_decision(page)["answers"] == decider.decide("Look", questions, images=[image])["answers"]
    transfer = page.evaluate_handle(
        "b => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(b)], 'clip.mp4')); return t }",
        list(video.read_bytes()),
    )
    page.dispatch_event("#attach", "drop", {"dataTransfer": transfer})
    expected = decider.decide("Look", questions, images=[image], videos=[video])["answers"]
    assert submit_decision(page)["answers"] == expected
    for language in ("curl", "Python"):
        assert copy_and_run_snippet(page, language, tmp_path) == expected


@pytest.mark.slow
def test_playground_runs_every_example_at_mobile_width(open_page, server):
    page = open_page(server.url, width=360)
    expect(page.get_by_text("Ask questions about")).to_be_in_viewport()
    examples = page.locator("#examples button").all()
    assert len(examples) > 1
    for example in examples:
        example.click()
        answers = submit_decision(page)["answers"]
        expect(page.locator(".answer")).to_have_count(len(answers))
        expect(page.locator(".answer").first).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_playground_supports_keyboard_only_use(open_page, server):
    page = open_page(server.url)

    def press_tab_until(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    # Playwright starts intercepting the file chooser asynchronously, so register before tabbing.
    with page.expect_file_chooser():
        press_tab_until("#attach")
        page.keyboard.press("Enter")
    press_tab_until("#add-question")
    page.keyboard.press("Enter")
    page.keyboard.type("Is it late?")
    assert len(submit_decision(page, "Control+Enter")["answers"]) == 3
    expect(page.locator(".answer h3").last).to_have_text("Is it late?")
    press_tab_until("#copy")


def test_playground_displays_level_name_for_score(open_page, server):
    page = open_page(server.url)
    click_button(page, "Review")
    answer = submit_decision(page)["answers"]["mood"]
    top_level = max(answer["probabilities"], key=answer["probabilities"].get)
    expect(page.locator(".answer .pill")).to_have_text(answer["legend"][top_level])
    expect(page.locator(".answer .note")).to_contain_text(f"Score {answer['score']:.2f}")


@pytest.mark.slow
def test_playground_sends_files_that_browser_cannot_preview(open_page, server, decider):
    page = open_page(server.url)
    click_button(page, "JSON record")
    page.get_by_label("Send as JSON").uncheck()
    assert {".heic", ".heif", ".avi", ".mpg", ".ts", ".wmv"} <= {*page.get_attribute("#files", "accept").split(",")}
    attach_file(page, "DISC.AVI", (EDGE_CASE_DIRECTORY / "disc.avi").read_bytes())
    attach_file(page, "disc.heic", (EDGE_CASE_DIRECTORY / "disc.heic").read_bytes())
    fax = encode_image(make_test_image(1), "TIFF", save_all=True, append_images=[make_test_image(2)])
    attach_file(page, "fax.tif", fax)
    expect(page.get_by_text("No preview")).to_have_count(3)
    expected = decider.decide(
        page.input_value("#state"),
        {"outage": {"type": "noul", "instructions": "Is the service down?"}},
        images=[EDGE_CASE_DIRECTORY / "disc.heic", fax],
        videos=[EDGE_CASE_DIRECTORY / "disc.avi"],
    )
    assert submit_decision(page)["answers"] == expected["answers"]
    expect(page.locator(".answer-note")).to_contain_text(["fax.tif: all 2 pages", "DISC.AVI: the frames at 0"])


def test_playground_gives_pasted_images_unique_names(open_page, server, tmp_path):
    page = open_page(server.url)
    names = ["image.png", "image-2.png", "image-3.png"]
    for seed, name in enumerate(names):
        (tmp_path / name).write_bytes(content := encode_image(make_test_image(seed)))
        page.evaluate(
            """bytes => {
                const clipboardData = new DataTransfer();
                clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png", {type: "image/png"}));
                document.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
            }""",
            list(content),
        )
    expect(page.locator("#media a")).to_have_text(names)
    assert copy_and_run_snippet(page, "curl", tmp_path) == submit_decision(page)["answers"]


@pytest.mark.slow
def test_playground_uses_api_key_under_path_prefix(open_page, proxied_url, decider, tmp_path):
    page = open_page(proxied_url)
    expect(page.locator("#model")).to_have_text("needs an API key")
    submit_decision(page)
    expect(page.locator("#key-box").get_by_role("alert")).to_have_text("Enter this server's API key.")
    page.keyboard.type("secre")
    submit_decision(page, "Enter")
    expect(page.locator("#key-box").get_by_role("alert")).to_have_text("The server does not accept this key.")
    expect(page.locator("#model")).to_have_text("wrong API key")
    page.keyboard.type("t")
    answers = submit_decision(page, "Enter")["answers"]
    expect(page.locator("#model")).to_have_text(decider.name)
    for language in ("curl", "Python"):
        assert copy_and_run_snippet(page, language, tmp_path, JEV_API_KEY="secret") == answers
        assert "secret" not in page.locator("#code").inner_text()
    assert "secret" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


@pytest.mark.slow
def test_snippets_list_prerequisites_without_entered_api_key(open_page, server, proxied_url, tmp_path):
    def get_prerequisites(page, language):
        page.get_by_label(language, exact=True).check()
        return [line for line in page.inner_text("#code").splitlines() if line.startswith("# Needs")]

    page = open_page(server.url)
    expect(page.locator("#code")).to_contain_text("curl")
    assert get_prerequisites(page, "curl") == []
    assert get_prerequisites(page, "Python") == ["# Needs httpx2: pip install httpx2"]
    click_button(page, "Receipt image")
    for language in ("curl", "Python"):
        assert "the attached files" in get_prerequisites(page, language)[-1]

    page = open_page(proxied_url)
    expect(page.locator("#model")).to_have_text("needs an API key")
    for language in ("curl", "Python"):
        assert "export JEV_API_KEY" in get_prerequisites(page, language)[-1]
        assert copy_and_run_snippet(page, language, tmp_path, JEV_API_KEY="secret").keys() == {"topic", "wish"}


@pytest.mark.parametrize("server_debiases", [False, True])
@pytest.mark.slow
def test_debias_checkbox_reflects_and_overrides_server_setting(open_page, server, proxied_url, server_debiases):
    page = open_page(proxied_url if server_debiases else server.url)
    page.get_by_label("API key").fill("secret")
    for averaged in (server_debiases, not server_debiases):
        assert len(submit_decision(page)["x_jev"]["prompts"]) == (3 + 2 if averaged else 1 + 1)
        expect(page.get_by_label("Average over")).to_be_checked(checked=averaged)
        page.get_by_label("Average over").click()
        expect(page.locator("#status")).to_contain_text("Outdated")


def test_playground_displays_loading_progress_then_model_name(open_page, context, server, decider):
    context.route(
        "**/health", lambda route: route.fulfill(status=503, body=build_health_response("loading", None).body)
    )
    with track_task(TEXT_NEEDING_ESCAPES) as report_progress:
        report_progress(0.25)
        page = open_page(server.url)
        expect(page.locator("#loading")).to_have_text(f"{TEXT_NEEDING_ESCAPES}: 25%")
        expect(page.locator("progress")).to_have_js_property("value", 0.25)
    context.unroute("**/health")
    expect(page.locator("#model")).to_have_text(decider.name)
    expect(page.locator("#loading")).to_be_hidden()


def test_asset_route_serves_only_playground_files(server):
    assert server.client.get("/playground/app.js").headers["Content-Type"].startswith("text/javascript")
    assert server.client.get("/playground/..%2F__init__.py").status_code == 404
