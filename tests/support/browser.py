"""Fixtures and helpers for the tests that drive the web pages in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="module", name="browser")
def browser_fixture():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(name="page")
def page_fixture(browser):
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.sent, errors = [], []
        page.on("request", lambda request: page.sent.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        origin = page.sent[0].url.rpartition("/")[0]
        assert not errors and all(request.url.startswith(origin) for request in page.sent)


def say(page, text):
    page.locator("#message").fill(text)
    page.locator("#message").press("Enter")


def posted(page):
    return [request.post_data_json for request in page.sent if request.method == "POST"]
