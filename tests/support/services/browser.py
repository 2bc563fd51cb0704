"""Headless Chromium."""

import shutil

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome")
# The browser may reach loopback alone.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@pytest.fixture(scope="module")
def browser():
    """For a module only: Playwright keeps an event loop running in this thread."""
    executable = next(filter(None, map(shutil.which, NAMES)), None)
    if not executable:
        pytest.skip("needs chromium on PATH")
    with (
        pytest.importorskip("playwright.sync_api").sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=FLAGS) as running,
    ):
        yield running


@pytest.fixture
def page(browser):
    """A tab. The test fails on an error in its console, unless it takes that out of `page.errors`."""
    with browser.new_context() as context:
        tab = context.new_page()
        tab.errors = []
        tab.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
        tab.on("pageerror", lambda error: tab.errors.append(str(error)))
        yield tab
        assert tab.errors == []
