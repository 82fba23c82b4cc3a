import json

import numpy as np
from playwright.sync_api import expect

import rollstore as rs


def talk(answer):
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2 + 2?"}]
    return [*asked, {"role": "assistant", "content": f"<think>Hm</think>It is {answer}."}]


def test_a_group_is_whole_and_sorted_and_two_can_be_read_side_by_side(store, viewer, page):
    scores = [np.nan, None, 123456.5, *range(61)]  # The one large score puts every other below the mean.
    with store.writer() as writer:
        for number, score in enumerate(scores):
            writer.add({}, messages=talk(number), total_reward=score, group_id="sums")
        writer.add({}, messages=talk(0), total_reward=1e9, group_id="other")
    page.set_viewport_size({"width": 1500, "height": 900})
    page.goto(f"{viewer.url}/#30")
    expect(page.locator(".rollout .score")).to_have_text(["123456.5", *map(str, range(60, -1, -1)), "NaN", "no score"])
    expect(page.locator(".mean")).to_contain_text("64 rollouts, mean 2020.75 of the 62 with a finite score")
    assert [page.locator(f".score.{side}").count() for side in ("above", "below")] == [1, 61]
    expect(page.locator('.rollout[aria-current="true"] .reply')).to_have_text("It is 30.")
    expect(page.locator('.rollout[aria-current="true"]')).to_be_in_viewport()
    page.click(".shared summary")
    expect(page.locator('[data-pane="group"] .said')).to_have_text(["Be brief.", "What is 2 + 2?"])

    best = page.locator(".rollout").first
    best.get_by_text("Good").click()
    expect(best.get_by_text("Good")).to_have_attribute("aria-pressed", "true")
    assert store.select("good").ids.tolist() == [2]
    store.annotate("good", {2: False})
    expect(best.get_by_text("Bad")).to_have_attribute("aria-pressed", "true")
    expect(best.get_by_text("Good")).to_be_focused()

    best.get_by_text("Beside").click()
    replies = page.locator('[data-pane="transcript"] .is-text.by-assistant')
    expect(replies).to_have_text(["It is 30.", "It is 2."])
    left, right = (each.bounding_box() for each in page.locator('[data-pane="transcript"]').all())
    assert left["x"] + left["width"] <= right["x"] and abs(left["y"] - right["y"]) < 40 and left["width"] > 400
    page.set_viewport_size({"width": 480, "height": 900})
    upper, lower = (each.bounding_box() for each in page.locator('[data-pane="transcript"]').all())
    assert upper["y"] + upper["height"] <= lower["y"] and lower["width"] > 400
    assert page.evaluate("document.documentElement.scrollWidth") <= 480
    best.locator(".open").click()
    expect(replies).to_have_text(["It is 2.", "It is 30."])
    page.goto(f"{viewer.url}/#64")
    expect(replies).to_have_text(["It is 0."])
    assert viewer.client.get("/api/group?id=64").json() is None


def test_a_large_group_without_text_comes_in_pages_against_one_mean(store, viewer, page):
    with store.writer() as writer:
        for number in range(250):
            writer.add({"reward": [number, 0]}, group_id=7)
        for _ in range(3):
            writer.add({"reward": [0.1]}, group_id=8)
    page.goto(f"{viewer.url}/#120")
    expect(page.locator(".pages output")).to_have_text("101 to 200 of 250")
    expect(page.locator(".mean")).to_have_text("250 rollouts, mean 124.5")
    assert [page.locator(f".score.{side}").count() for side in ("above", "below")] == [25, 75]
    expect(page.locator(".rollout .size").first).to_have_text("2 steps")
    page.get_by_text("Worst").click()
    expect(page.locator(".rollout .id")).to_have_text([f"#{id}" for id in range(49, -1, -1)])
    page.wait_for_url("**group=3**")
    page.reload()
    expect(page.locator(".pages output")).to_have_text("201 to 250 of 250")
    store.delete("id < 100")
    expect(page.locator(".pages output")).to_have_text("101 to 150 of 150")
    assert page.locator(".transcript, .shared").count() == 0
    assert [row["standing"] for row in viewer.client.get("/api/group?id=250").json()["rows"]] == [""] * 3


def test_an_atropos_group(store, viewer, page, tmp_path):
    group = {"tokens": [[1, 2], [1, 3]], "masks": [[-100, 2], [-100, 3]], "scores": [-1.0, 1.0]}
    (tmp_path / "groups.jsonl").write_text(json.dumps(group | {"messages": [talk(5), talk(4)]}))
    rs.ingest(store.path, tmp_path / "groups.jsonl")
    page.goto(f"{viewer.url}/#0")
    expect(page.locator(".rollout .reply")).to_have_text(["It is 4.", "It is 5."])
    expect(page.locator(".shared summary")).to_have_text("The prompt that all of them share: 2 messages")
    expect(page.locator(".transcript .role")).to_have_text(["system", "user", "assistant"])
