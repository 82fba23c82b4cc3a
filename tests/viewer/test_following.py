"""What other processes do to the store and to the server while the page is open."""

import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import rollstore as rs
from tests.support import Server, environment, fill, ramp_frames
from tests.viewer.browsing import add, enter, expect_open, expect_rows, marks


def record(store, first):
    with store.writer() as writer:
        writer.add({"observation": ramp_frames(4, first=first), "reward": [first] * 3})


def expect_frame(page, number):
    shown = """(level) => [...document.querySelectorAll(".part canvas")].some((canvas) => {
        const copy = new OffscreenCanvas(1, 1).getContext("2d");
        const { width, height } = canvas;
        if (width && height) copy.drawImage(canvas, width >> 1, height >> 1, 1, 1, 0, 0, 1, 1);
        return String(copy.getImageData(0, 0, 1, 1).data) === String([level, level, level, 255]);
    })"""
    for _ in range(300):
        if page.evaluate(shown, 10 + 6 * number):
            return
        page.wait_for_timeout(100)
    pytest.fail(f"frame {number} was never shown")


def test_a_store_that_takes_the_place_of_another_is_shown_and_gets_no_mark_meant_for_that(store, viewer, page):
    record(store, 0)
    page.goto(viewer.url)
    expect_frame(page, 0)
    old = viewer.client.get("/api/version").json()["identity"]
    shutil.rmtree(store.path)
    expect(page.locator("#error")).to_contain_text("is gone")
    record(rs.open(store.path, create=True), 10)
    expect_frame(page, 10)
    expect(page.locator("#notice")).to_contain_text("Another store")
    expect(page.locator("#error")).to_be_hidden()
    assert "replaced" in viewer.client.post("/api/mark", json={"id": 0, "good": True, "identity": old}).json()["error"]
    shutil.rmtree(store.path)
    record(rs.open(store.path, create=True), 20)
    page.reload()
    expect_frame(page, 20)


def test_marks_and_deletions_by_another_process_are_shown(store, viewer, page):
    add(store, range(220))
    page.goto(f"{viewer.url}/#210")
    expect(page.locator("#page")).to_have_value("5")
    pressed = page.locator(".episode > header [aria-pressed=true]")
    for good, texts in ((True, ["Good"]), (False, ["Bad"]), (None, [])):
        store.annotate("good", {210: good})
        expect(pressed).to_have_text(texts)
    store.delete("id between 60 and 214")
    expect(page.locator(".episode .parts").first).to_have_text("Episode 210 is no longer in the store.")
    expect(page.locator("#pages")).to_have_text("of 2")
    expect(page.locator("#page")).to_have_value("2")
    expect(page.locator(".episode .marks")).to_have_count(0)
    page.keyboard.press("ArrowDown")
    expect_open(page, 215)
    expect(page.locator("#error")).to_be_hidden()


def test_a_trim_by_another_process_and_its_undoing_are_shown(store, viewer, page):
    record(store, 1)
    page.goto(viewer.url)
    expect_frame(page, 1)
    store.trim({0: (2, None)})
    expect(page.locator(".episode > header").first).to_contain_text("1 step, without 2 trimmed at the start")
    expect_frame(page, 3)
    store.trim({0: None})
    expect_frame(page, 1)


def test_an_episode_is_mounted_anew_for_labels_by_step_and_not_for_marks(store, viewer):
    def stamp():
        return viewer.client.get("/api/episode?id=0").json()["stamp"]

    fill(store, [2, 2])
    stamps = [stamp()]
    for name, values in (("good", {0: True}), ("phase", {1: [1, 2]}), ("phase", {0: [1, 2]}), ("phase", {0: [1, 3]})):
        store.annotate(name, values)
        stamps.append(stamp())
    store.compact()
    assert [stamps.index(each) for each in (*stamps, stamp())] == [0, 0, 0, 3, 4, 4]


def test_errors_clear(store, viewer, page):
    add(store, [1, 2])
    for unknown in ("99", "nonsense", "9" * 30):
        page.goto(f"{viewer.url}/#{unknown}")
        expect(page.locator(".episode .parts").first).to_have_text(f"There is no episode {unknown}.")
    enter(page, "99")
    page.keyboard.press("g")
    expect(page.locator("#error")).to_contain_text("99")
    page.click("tr[data-id='1']")
    expect_open(page, 1)
    expect(page.get_by_text("no episode")).to_be_hidden()
    expect(page.locator("#error")).to_be_hidden()
    viewer.process.kill()
    page.click("tr[data-id='0']")
    expect(page.locator("#error")).to_contain_text("The server does not answer")
    viewer.kill_and_restart()
    expect(page.locator("#error")).to_be_hidden()
    expect_open(page, 0)
    expect(page.locator(".part .pane").first).to_be_visible()


class Unprivileged(Server):
    """Nothing is read-only to root, unless it gives up that right."""

    def start(self):
        code = """import ctypes, os, sys
if not os.geteuid():
    ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
import rollstore
rollstore.view(sys.argv[1], port=int(sys.argv[2]))"""
        with open(self.log, "a") as log:
            arguments = [sys.executable, "-c", code, self._arguments[1], str(self.port)]
            return subprocess.Popen(arguments, env=environment(), stderr=log, stdout=log)


class TestReadOnly:
    @pytest.fixture
    def viewer(self, tmp_path):
        add(rs.open(path := tmp_path / "store", create=True), [1])
        subprocess.run(["chmod", "-R", "a-w", path], check=True)
        with Unprivileged("view", str(path), tmp_path / "log") as running:
            yield running
        subprocess.run(["chmod", "-R", "u+w", path], check=True)

    def test_a_mark_says_so(self, viewer, page):
        page.goto(viewer.url)
        page.click(".episode > header .good")
        expect(page.locator("#error")).to_contain_text("The store is read-only, so episode 0 was not marked")
        expect(page.locator(".marks [aria-pressed=true]")).to_have_count(0)


class TestBucket:
    @pytest.fixture
    def store(self, bucket):
        return bucket

    def test_it_is_shown_marked_followed_and_replaced(self, store, viewer, page):
        record(store, 1)
        page.goto(viewer.url)
        expect_frame(page, 1)
        folder = store._database.folder
        for name in folder.files():
            folder.remove(name)
        record(store := rs.open(store.path, create=True), 5)
        expect_frame(page, 5)
        record(store, 9)
        expect_rows(page, [0, 1])
        enter(page, "total_reward > 20")
        expect_rows(page, [1])
        page.keyboard.press("ArrowDown")
        expect_frame(page, 9)
        page.keyboard.press("b")
        expect(page.locator("td.bad")).to_have_count(1)
        assert marks(store) == {1: False}


def test_a_store_object_keeps_nothing_of_the_store_that_was_at_its_path(store):
    add(store, [1])
    store.annotate("good", {0: True})
    shutil.rmtree(store.path)
    add(rs.open(store.path, create=True), [2, 3])
    store.annotate("good", {1: False})
    assert marks(store) == {1: False}
