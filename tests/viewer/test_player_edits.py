import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from playwright.sync_api import expect

import rollstore as rs
from tests.support import ramp_frames
from tests.viewer.playing import drag, expect_step, expect_titles, lane, levels, plot, show


def record(store):
    fields = {"imu": rs.Field(axis="imu"), "imu/time": rs.Field(axis="imu", clock=True)}
    with store.writer(fields, facts={"fps": 10}) as writer:
        imu = {"time": np.arange(40) / 20, "count": np.arange(40)}
        writer.add({"action": np.arange(20), "camera": ramp_frames(20), "imu": imu})


def label(page, shares, name, value):
    drag(page, lane(page, "range"), *shares)
    page.get_by_label("Label name").fill(name)
    page.get_by_label("Label value").fill(value)
    page.get_by_label("Label value").press("Enter")


def test_a_dragged_range_is_labelled_trimmed_to_and_undone(store, viewer, page):
    record(store)
    show(page, viewer, "step=8")
    label(page, (0.1, 0.5), "phase", "<i>reach</i>")
    expect_titles(lane(page, "phase").locator(".label"), ["<i>reach</i> in steps 2:10"])
    label(page, (0.9, 0.6), "grade", str(2**60 + 1))
    expect(lane(page, "grade")).to_have_text(str(2**60 + 1))
    assert store.episode(0)["phase"] == [None] * 2 + ["<i>reach</i>"] * 8 + [None] * 10
    assert store.episode(0)["grade"].tolist() == [None] * 12 + [2**60 + 1] * 6 + [None] * 2
    label(page, (0, 0.1), "grade", "high")
    expect(page.locator("#error")).to_contain_text("expected a number")

    drag(page, lane(page, "range"), 0.25, 0.75)
    page.get_by_text("Trim to these").click()
    expect(page.locator(".trimmed")).to_contain_text("5 steps are hidden at the start, and 5 at the end")
    expect_step(page, 3)
    expect_titles(lane(page, "phase").locator(".label"), ["<i>reach</i> in steps 0:5"])
    expect(plot(page, "imu/count").locator(".value")).to_have_text("16")
    assert levels(page) == [58] and store.episode(0)["action"].tolist() == list(range(5, 15))

    lane(page, "phase").locator(".label").click()
    page.get_by_label("Start", exact=True).fill("3")
    page.get_by_label("Label name").fill("phase")
    page.get_by_text("Unlabel").click()
    expect_titles(lane(page, "phase").locator(".label"), ["<i>reach</i> in steps 0:3"])
    page.get_by_text("Undo trim").click()
    expect_titles(lane(page, "phase").locator(".label"), ["<i>reach</i> in steps 2:8"])
    assert store.episode(0)["length"] == 20


def test_an_edit_is_refused_if_the_episode_has_changed_meanwhile(store, viewer, page):
    record(store)
    show(page, viewer)
    old = {"id": 0, "stamp": viewer.client.get("/api/episode?id=0").json()["stamp"]}

    def trim_first(route):
        store.trim({0: (4, None)})
        route.continue_()

    page.route("**/api/trim?*", trim_first)
    drag(page, lane(page, "range"), 0.25, 0.5)
    page.get_by_text("Trim to these").click()
    expect(page.locator(".trimmed")).to_contain_text("4 steps are hidden at the start, and 0 at the end")
    expect(page.locator("#error")).to_contain_text("Nothing was done, because episode 0 has changed")
    expect(page.locator(".chosen")).to_be_hidden()
    body = {"steps": [0, 2], "name": "phase", "kind": "text", "value": "x"}
    for parameters in (old, old | {"stamp": ""}):
        assert viewer.client.post("/api/label", params=parameters, json=body).status_code == 409
    assert viewer.client.post("/api/trim", params=old, json={"steps": None}).status_code == 409
    assert viewer.client.get("/api/player?id=0&stamp=other").status_code == 409
    assert store.episode(0)["action"].tolist() == list(range(4, 20)) and "phase" not in store.episode(0)

    for route, field, body, message in (
        ("frames", "camera", {"entries": [16]}, "no entry 16"),
        ("frames", "action", {"entries": [0]}, "cannot be shown as camera"),
        ("lines", "action", {"edges": [3, 3]}, "must increase"),
        ("lines", "action", {"edges": [-1, 3]}, "no entry -1"),
    ):
        reply = viewer.client.post(f"/api/{route}", params={"id": 0, "field": field, "exact": True}, json=body)
        assert message in reply.json()["error"]


def test_a_double_click_edits_once(store, viewer, page):
    record(store)
    show(page, viewer)
    sent = []
    page.on("request", lambda request: "/api/trim" in request.url and sent.append(request.post_data_json["steps"]))
    drag(page, lane(page, "range"), 0.25, 0.75)
    page.get_by_text("Trim to these").dblclick()
    page.get_by_text("Undo trim").dblclick()
    expect(page.locator(".trimmed")).to_have_count(0)
    assert sent == [[5, 15], None] and page.locator("#error").is_hidden()


def test_a_page_on_another_port_can_neither_edit_nor_frame_the_viewer(store, viewer, browser, tmp_path):
    record(store)
    stamp = viewer.client.get("/api/episode?id=0").json()["stamp"]
    post = """([url, body]) => Promise.allSettled(["text/plain", "", "application/json"].map((type) => {
        const mode = type.endsWith("json") ? "cors" : "no-cors";
        return fetch(url, { method: "POST", mode, body: new Blob([body], { type }) });
    }))"""
    edits = {
        "trim": {"steps": [0, 2]},
        "label": {"steps": [0, 2], "name": "phase", "kind": "text", "value": "x"},
        "mark": {"id": 0, "good": True},
    }
    before = viewer.client.get("/api/version").json()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        (tmp_path / "index.html").write_text(f"<iframe src='{viewer.url}'></iframe>")
        with browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{other.server_port}")
            assert page.frame_locator("iframe").locator("#where").count() == 0
            for route, body in edits.items():
                page.evaluate(post, [f"{viewer.url}/api/{route}?id=0&stamp={stamp}", json.dumps(body)])
        other.shutdown()
    assert viewer.client.get("/api/version").json() == before
    assert viewer.client.post("/api/trim", params={"id": 0, "stamp": stamp}, json=edits["trim"]).status_code == 200


def test_marks_and_labels_of_steps_never_share_their_name(store, viewer, page):
    record(store)
    show(page, viewer)
    label(page, (0.1, 0.5), "good", "true")
    expect(page.locator("#error")).to_contain_text("a label of steps needs another name")
    assert "good" not in store.episode(0)
    store.annotate("good", {0: np.arange(20) < 5})
    page.get_by_role("button", name="Bad").click()
    expect(page.locator("#error")).to_contain_text("Episode 0 was not marked")
    assert store.episode(0)["good"].sum() == 5
