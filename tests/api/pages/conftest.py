"""Headless Chromium that can connect only to the server under test."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.pages.helpers import run_prefix_proxy
from tests.helpers import run_server


@pytest.fixture(scope="module")  # not session scope, because Playwright keeps an event loop running in this thread
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        disable_dns_flag = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[disable_dns_flag])


@pytest.fixture
def context(browser):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    yield context
    context.close()


@pytest.fixture
def open_page(context):
    """Opens a page. A script error fails the test, as does a request outside `url`, which is blocked."""
    errors = []

    def block_request(route):
        errors.append(route.request.url)
        route.abort()

    def open_url(url, path="", width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.route(lambda request_url: not request_url.startswith((url, "blob:")), block_request)
        page.goto(url + path)
        return page

    yield open_url
    assert not errors


@pytest.fixture(scope="session")
def proxied_url(model_dir):
    """The URL, under a proxy's path prefix, of a text-only server with full debiasing and the API key "secret"."""
    flags = ("--api-key", "secret", "--debias", "full", "--mmproj", "none", "--threads", 1)
    with run_server(model_dir, *flags) as server, run_prefix_proxy(server, "/upstream/jev") as url:
        yield url
