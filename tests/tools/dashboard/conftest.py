"""Headless Chromium. A test fails on any console error, dialog or request to the outside."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from unknot.cli import main

MISSING = "Chromium is not on PATH: install it, as with `apt-get install chromium`"
LAPTOP = {"width": 1400, "height": 900}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
PLAIN = ["--disable-gpu", "--disable-software-rasterizer"]  # an emulated GPU is slower than none

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    """Playwright runs a loop on this thread, so a module that uses it can start no other there."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        if os.environ.get("UNKNOT_NO_SKIPS"):
            pytest.fail(MISSING, pytrace=False)
        pytest.skip(MISSING)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE + PLAIN)
        yield browser
        browser.close()


@pytest.fixture
def complaints():
    """A test that expects some takes them out."""
    seen = []
    yield seen
    assert seen == []


@pytest.fixture
def visit(browser, complaints):
    contexts = []

    def visit(url, **settings):
        contexts.append(browser.new_context(**{"viewport": LAPTOP} | settings))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("dialog", lambda dialog: (complaints.append("a dialog"), dialog.dismiss()))
        page.on("request", lambda each: each.url.startswith(url) or complaints.append(each.url))
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()


@pytest.fixture
def write_page(tmp_path):
    def write_page(*arguments):
        main([*map(str, arguments), "--html", str(tmp_path / "page.html")])
        return tmp_path / "page.html"

    return write_page
