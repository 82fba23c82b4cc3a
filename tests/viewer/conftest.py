import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import Server


@pytest.fixture(scope="package")
def browser():
    """One for all the viewer's tests. It ends with them, since Playwright keeps an event loop running meanwhile."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-component-update"])


@pytest.fixture
def viewer(store, tmp_path):
    with Server("view", store.path, tmp_path / "log") as running:
        yield running


@pytest.fixture
def page(browser, viewer):
    """It fails the test if it asks any other server, breaks its security policy or has a fault in a script."""
    opened, problems = browser.new_page(), []
    own = (viewer.url, f"blob:{viewer.url}", "data:")
    faults = ("TypeError", "ReferenceError", "SyntaxError", "RangeError")
    opened.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
    opened.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    opened.on(
        "pageerror",
        lambda error: error.name in faults and "fetch" not in error.message and problems.append(error.stack),
    )
    yield opened
    opened.close()
    assert not problems
