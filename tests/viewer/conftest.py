import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import rollstore as rs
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


@pytest.fixture(scope="package")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("viewer") / "store"


@pytest.fixture
def store(place):
    """Each test's store takes the place of the last one's, so that one server does for them all."""
    shutil.rmtree(place, ignore_errors=True)
    return rs.open(place, create=True)


@pytest.fixture(scope="package")
def server(place):
    rs.open(place, create=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLSTORE_CACHE", str(place.with_name("cache")))
        running = Server("view", place, place.with_name("log"))
    with running:
        yield running


@pytest.fixture
def viewer(store, place, tmp_path, request):
    if store.path != str(place):
        with Server("view", store.path, tmp_path / "log") as running:
            yield running
        return
    running = request.getfixturevalue("server")
    if running.process.poll() is not None:
        running.kill_and_restart()
    running.log.write_text("")
    yield running
    assert "Traceback" not in running.log.read_text(), running.log.read_text()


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
