import json

import numpy as np
from playwright.sync_api import expect

import rollstore as rs
from tests.support import fill, picture, ramp_frames

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


def test_filter_open_play_and_mark(store, viewer, page):
    with store.writer(facts={"fps": 30}) as writer:
        for number in range(60):
            cameras = {"top": ramp_frames(31), "wrist": ramp_frames(31, first=5)}
            writer.add({"observation": cameras, "action": np.ones((30, 2)), "reward": np.full(30, number)})
    page.goto(viewer.url)
    expect(page.locator("#count")).to_have_text("60 episodes")
    page.click("#later")
    expect(page.locator("tbody tr")).to_have_count(10)
    page.fill("#where", "total_rewad > 0")
    page.press("#where", "Enter")
    expect(page.locator("#explanation")).to_contain_text("did you mean 'total_reward'")
    page.fill("#where", "total_reward >= 1500")
    page.press("#where", "Enter")
    expect(page.locator("#count")).to_have_text("10 of 60 episodes")
    for order in ("ascending", "descending"):
        page.click("th:has-text('total_reward')")
        expect(page.locator("th:has-text('total_reward')")).to_have_attribute("aria-sort", order)
    page.click("tbody tr")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".episode h2")).to_have_text("Episode 58")
    expect(page.locator(".legend button")).to_have_count(3)
    page.keyboard.press(" ")
    expect(page.locator(".position")).to_have_text("30 / 30")
    page.keyboard.press("Shift+ArrowLeft")
    expect(page.locator(".position")).to_have_text("20 / 30")
    expect(page.locator("figure.stale")).to_have_count(0)
    levels = page.locator("figure canvas").evaluate_all(
        "all => all.map(c => c.getContext('2d').getImageData(1, 1, 1, 1).data[0])"
    )
    assert levels == [130, 160]
    page.click(".episode > header .good")
    expect(page.locator("td.good")).to_have_count(1)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("b")
    expect(page.locator("td.bad")).to_have_count(1)
    assert (store.select("good").ids.tolist(), store.select("not good").ids.tolist()) == ([58], [57])
    with store.writer() as writer:
        writer.add({"reward": [9999]})
    expect(page.locator("#count")).to_have_text("11 of 61 episodes")


def test_a_group_is_shown_side_by_side_and_its_text_is_never_markup(store, viewer, page):
    with store.writer(fields={"images": rs.Field(axis="image")}) as writer:
        for group, score in ((0, 1), (1, 0), (0, None)):
            messages = json.dumps([{"role": "<i>user</i>", "content": MARKUP}])
            fields = {"tokens": [1, 2], "images": [picture()], "<b>field</b>": [0.5, np.nan], "note": [MARKUP] * 2}
            writer.add(fields, group_id=group, total_reward=score, messages=messages, task=MARKUP)
    page.goto(viewer.url)
    expect(page.locator(".rollout .score")).to_have_text(["1", "no score"])
    expect(page.locator(".transcript")).to_contain_text(f"<i>user</i>turn 0{MARKUP}")
    expect(page.locator(".plot h3")).to_have_text("<b>field</b>")
    expect(page.locator(".transcript img")).to_have_js_property("naturalWidth", 12)
    assert page.locator("img").count() == 1 and page.title() == "store"


def test_its_sql_only_reads_briefly_and_other_sites_are_refused(store, viewer, tmp_path):
    fill(store, [1])
    (tmp_path / "private.txt").write_text("private")
    for where, message in (
        (f"exists (from read_text('{tmp_path}/private.txt'))", "disabled"),
        (f"true); copy episodes to '{tmp_path}/out.csv'; select id from episodes where (true", "syntax error"),
        ("(select sum(range % 7) from range(10000000000000)) > 0", "stopped after 5 seconds"),
    ):
        assert message in viewer.client.get("/api/table", params={"where": where}).json()["error"]
    for headers in ({"host": "example.org"}, {"origin": "http://example.org"}, {"sec-fetch-site": "cross-site"}):
        assert viewer.client.post("/api/mark", json={"id": 0, "good": True}, headers=headers).status_code == 403
    assert viewer.client.get("/static/..%2Fviewer.py").status_code == 404
    assert "good" not in store.episode(0)


def test_half_a_character_and_numbers_that_json_lacks_are_shown(store, viewer):
    with store.writer() as writer:
        for _ in range(2):
            writer.add(
                {"reward": [np.nan]}, messages=json.dumps([{"role": "assistant", "content": "cut \ud83d"}]), group_id=0
            )
    for route in ("/api/table", "/api/group?id=0"):
        assert '"NaN"' in (text := viewer.client.get(route).text) and "cut \\ud83d" in text
