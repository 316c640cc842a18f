"""The playground's form persistence and undo, and its warnings when storage fails."""

import pytest
from playwright.sync_api import expect

from tests.api.pages.helpers import TEXT_NEEDING_ESCAPES, attach_file, click_button, submit_decision
from tests.helpers import encode_image, make_test_image, wait_until


def fill_form(page):
    page.locator("#state").fill(f"{TEXT_NEEDING_ESCAPES}\n second line ")
    page.get_by_label("Remove question").first.click()
    page.get_by_label("Description").first.fill("hidden for a score, but still saved")
    page.get_by_label("Type").select_option("score")
    click_button(page, "Add question")
    page.keyboard.type("Is it late?")
    page.get_by_label("Average over").check()
    attach_two_photos(page)


def attach_two_photos(page):
    for seed in (1, 2):
        attach_file(page, "photo.png", encode_image(make_test_image(seed)))


def read_form(page):
    expect(page.locator("#code")).not_to_be_empty()  # the last element that the page renders
    fields = page.locator("#request :is(input, select, textarea, a)")
    return fields.evaluate_all("fields => fields.map(field => [field.value, field.checked, field.download])")


@pytest.mark.slow
def test_form_persists_across_reload_and_navigation(open_page, server):
    page = open_page(server.url)
    fill_form(page)
    original_form, answers = read_form(page), submit_decision(page)["answers"]
    open_page(server.url).locator("#state").fill("The state in another tab.")
    page.reload()
    assert read_form(page) == original_form
    page.get_by_role("link", name="API docs").click()
    page.wait_for_url("**/docs", wait_until="commit")
    page.go_back()
    assert read_form(page) == original_form
    assert submit_decision(page)["answers"] == answers  # so the image contents were restored too
    expect(page.locator("#storage-warning")).to_be_hidden()


@pytest.mark.slow
def test_undo_restores_form_replaced_by_examples(open_page, server):
    page = open_page(server.url)
    click_button(page, "Support ticket")
    expect(page.locator("#undo")).to_be_hidden()
    page.locator("#state").fill(TEXT_NEEDING_ESCAPES)
    attach_two_photos(page)
    original_form = read_form(page)
    click_button(page, "Receipt image")
    click_button(page, "Review")
    page.reload()
    click_button(page, "Undo")
    assert read_form(page) == original_form
    expect(page.locator("#undo")).to_be_hidden()

    click_button(page, "Review")
    page.locator("#state").fill("A later edit, which Undo must also preserve.")
    newer_form = read_form(page)
    click_button(page, "Undo")
    assert read_form(page) == original_form
    click_button(page, "Undo")
    assert read_form(page) == newer_form


@pytest.mark.slow
def test_undo_restores_removed_items_and_preserves_later_edits(open_page, server):
    page = open_page(server.url)
    page.locator("#state").fill("An edit that an example replaces.")
    click_button(page, "Support ticket")
    page.locator("#state").fill("Written last.")
    attach_two_photos(page)
    complete_form = read_form(page)
    page.locator("#state").fill("Written first.")
    page.get_by_label("Remove option").nth(1).click()
    click_button(page, "Remove photo.png")
    page.get_by_label("Remove question").first.click()
    page.locator("#state").fill("Written last.")
    for _ in range(3):
        click_button(page, "Undo removal")
    assert read_form(page) == complete_form
    page.reload()
    assert read_form(page) == complete_form
    click_button(page, "Undo example")
    expect(page.locator("#state")).to_have_value("An edit that an example replaces.")


@pytest.mark.slow
def test_duplicated_tab_has_independent_files(open_page, context, server):
    first = open_page(server.url)
    attach_two_photos(first)
    submit_decision(first)  # the files are stored by the time this returns
    with context.expect_page() as page_info:
        first.evaluate("void open(location.href)")  # copies sessionStorage, as duplicating a tab does
    second = page_info.value
    expect(second.locator("#media a")).to_have_count(2)
    click_button(second, "Remove photo.png")
    click_button(first, "Remove photo-2.png")
    for page, remaining_name in ((first, "photo.png"), (second, "photo-2.png")):
        submit_decision(page)
        page.reload()
        expect(page.locator("#code")).not_to_be_empty()
        assert page.locator("#media a").all_inner_texts() == [remaining_name]


@pytest.mark.slow
def test_playground_warns_when_storage_fails(open_page, context, server):
    context.add_init_script("IDBFactory.prototype.open = () => { throw new DOMException('', 'SecurityError') }")
    page = open_page(server.url)
    page.locator("#state").fill("An edited state.")
    attach_two_photos(page)
    page.reload()
    expect(page.locator("#storage-warning")).to_contain_text("did not save photo.png, photo-2.png")
    expect(page.locator("#state")).to_have_value("An edited state.")

    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') } }")
    page.locator("#state").fill("A state that exceeds the quota.")
    expect(page.locator("#storage-warning")).to_contain_text("a reload would lose it")


@pytest.mark.slow
def test_stored_files_are_deleted_on_removal_or_after_ttl_once_tab_closes(open_page, context, server, decider):
    def count_stored_files(page):
        expect(page.locator("#model")).to_have_text(decider.name)  # wait for initialization
        return page.evaluate(
            """async () => {
                const waitForRequest = (request) =>
                    new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
                const database = await waitForRequest(indexedDB.open((await indexedDB.databases())[0].name));
                return waitForRequest(database.transaction("files").objectStore("files").count());
            }"""
        )

    page = open_page(server.url)
    attach_two_photos(page)
    click_button(page, "Remove photo.png")
    assert count_stored_files(page) == 1
    context.clock.set_fixed_time(page.evaluate("Date.now()") / 1000 + 25 * 3600)
    page.reload()
    assert count_stored_files(page) == 1
    page.evaluate("sessionStorage.clear()")  # simulates closing the tab
    page.reload()
    wait_until(lambda: count_stored_files(page) == 0)
