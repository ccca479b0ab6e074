"""Fixtures for the tests of the web page."""

import os
import re
import shutil

import pytest

FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("NINFER_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.fail("there is no chromium on PATH; install it, or name it in NINFER_CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS.split())


@pytest.fixture
def visit(browser):
    """Opens a server's page. A test fails if the page throws, breaks its own policy, or asks another host."""
    faults, contexts = [], []

    def open_page(url, path="/", **options):
        def refuse(route):
            faults.append(route.request.url)
            route.abort()

        def heed(message):
            if message.type == "error" and not message.text.startswith("Failed to load resource"):
                faults.append(message.text)

        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        contexts[-1].route(re.compile(f"^(?!{re.escape(url)}/)"), refuse)
        contexts[-1].on("weberror", lambda fault: faults.append(fault.error))
        contexts[-1].on("console", heed)
        page = contexts[-1].new_page()
        page.goto(url + path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
