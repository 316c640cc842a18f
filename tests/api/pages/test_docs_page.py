"""/docs in a browser without external network access."""

import json

import httpx2
import pytest
from playwright.sync_api import expect

from jev_gguf.api.protocols.systemone import EXAMPLE


@pytest.mark.slow
def test_docs_page_runs_example_with_api_key_under_path_prefix(open_page, proxied_url):
    page = open_page(proxied_url, "docs")
    page.get_by_role("button", name="Authorize").first.click()
    page.get_by_label("auth-bearer-value").fill("secret")
    page.get_by_role("button", name="Apply credentials").click()
    page.get_by_role("button", name="Close", exact=True).click()

    page.get_by_role("link", name="/v1/systemone").click()
    expect(page.locator('.response[data-code="200"]')).to_contain_text('"input_tokens"')
    page.get_by_role("button", name="Execute").click()
    result = page.locator(".live-responses-table .response")
    expect(result.locator(".response-col_status")).to_have_text("200")
    assert json.loads(result.locator("code").inner_text())["answers"].keys() == EXAMPLE["questions"].keys()


@pytest.mark.slow
def test_docs_page_runs_model_example_from_url_with_trailing_slash(open_page, server):
    page = open_page(server.url, "/docs/")
    page.locator('[data-path="/v1/models/{id}"] a').click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table .response .response-col_status")).to_have_text("200")


def test_docs_redirect_needs_no_api_key_and_preserves_path_prefix(proxied_url):
    response = httpx2.get(f"{proxied_url}docs/", follow_redirects=True, trust_env=False)
    assert (response.status_code, response.url) == (200, f"{proxied_url}docs")
