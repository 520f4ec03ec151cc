import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server import PATIENCE, running_server

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("The demo's tests need Chromium on PATH.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tiny_model):
    with running_server(tiny_model, speculation="fixed") as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if a script throws, or the page reaches beyond its own policy."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], ignore_https_errors=True)
    context.set_default_timeout(PATIENCE * 1000)
    faults = []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))

    def open_page(server, clock=False):
        page = context.new_page()
        if clock:  # which the test can then put forward
            page.clock.install()
        page.goto(server.url)
        return page

    yield open_page
    context.close()
    assert not faults


@pytest.fixture
def page(visit, server):
    page = visit(server)
    expect(page.get_by_role("button", name="Race")).to_be_enabled()
    return page
