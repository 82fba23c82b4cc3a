import re
from itertools import groupby, pairwise

import numpy as np
import pytest
from playwright.sync_api import expect

import rollstore as rs
from rollstore.snapshot import selection_of
from rollstore.viewer import curves
from tests.viewer.playing import drag, expect_range, expect_step, lane, plot, show


def test_a_million_steps_keep_their_extremes_and_exact_values(store, viewer, page):
    steps = np.arange(1_000_000)
    odd = np.ma.array(np.full(len(steps), 0.1, np.float32), mask=steps == 777_779)
    odd[777_778] = np.nan
    with store.writer() as writer:
        writer.add({"action": steps % 5, "reward": (steps == 777_777) * 123456.5, "big": steps + 2**60, "odd": odd})
    sizes = []
    page.on("response", lambda reply: "/api/" in reply.url and sizes.append(int(reply.headers["content-length"])))
    show(page, viewer)
    action = plot(page, "action")
    expect(action.locator(".reduced")).to_contain_text("the lowest to the highest of up to")
    expect_range(action, 0, 4)
    expect_range(plot(page, "reward"), 0, 123456.5)
    expect(plot(page, "odd").locator(".reduced")).to_contain_text("NaN or infinite")
    expect(lane(page, "odd").locator(".missing")).to_have_count(1)
    page.keyboard.press("n")
    expect(page.locator(".legend .value")).to_have_text(["2", "123456.5", str(2**60 + 777_777), "0.1"])
    for value in ("NaN", "missing"):
        page.keyboard.press("ArrowRight")
        expect(page.locator(".legend .value").last).to_have_text(value)
    plot(page, "action").locator(".track").hover()
    page.keyboard.down("Control")
    page.mouse.wheel(0, -6000)
    page.keyboard.up("Control")
    expect(action.locator(".reduced")).to_be_empty()
    expect(lane(page, "step").locator(".entry")).to_have_count(5)
    assert max(sizes) < 100_000


def test_actions_lie_over_their_state_and_lines_can_be_hidden(store, viewer, page):
    fields = {
        "action": rs.Field(names=["grip", "elbow", "base"]),
        "observation/state": rs.Field(names=["elbow", "grip"]),
    }
    ramp = np.arange(10.0)[:, None]
    with store.writer(fields) as writer:
        observation = {"state": np.add(ramp, [100, 200]), "other": np.zeros((10, 3))}
        writer.add({"action": np.add(ramp, [300, 400, 500]), "observation": observation})
        writer.add({"actions/arm": np.add(ramp, [1, 2]), "qpos": np.add(ramp, [3, 4])})
    show(page, viewer)
    both = plot(page, "action over observation/state")
    drag(page, both.locator(".track"), 0.3)
    expect_step(page, 3)
    expect(both.locator(".legend span")).to_have_text(["elbow", "103", "403", "grip", "203", "303", "base", "", "503"])
    expect_range(both, 100, 509)
    both.get_by_text("base").click()
    expect_range(both, 100, 409)
    both.get_by_text("grip").dblclick()
    expect_range(both, 200, 309)
    expect(page).to_have_url(re.compile("hidden=.*0-2"))
    page.reload()
    expect_range(both, 200, 309)
    both.get_by_text("separate").click()
    expect(page.locator(".plot h3")).to_have_text(["observation/state", "action", "observation/other"])
    expect_range(plot(page, "action"), 300, 509)
    show(page, viewer, episode=1)
    expect(plot(page, "actions/arm over qpos")).to_contain_text("paired by position")
    expect(page.locator(".legend .value")).to_have_text(["3", "1", "4", "2"])


def test_wide_fields_and_long_texts_say_what_they_leave_out(store, viewer, page):
    with store.writer() as writer:
        wide = {"joints": np.arange(78).reshape(2, 39), "grid": np.arange(2000).reshape(2, 10, 100)}
        writer.add(wide | {"note": ["<b>short</b>", "x" * 2500 + "the end"]})
    show(page, viewer)
    expect(page.locator(".texts dd")).to_have_text("<b>short</b>", use_inner_text=True)
    page.keyboard.press("ArrowRight")
    page.get_by_text("… 507 more characters").click()
    expect(page.locator(".texts dd")).to_have_text("x" * 2500 + "the end", use_inner_text=True)
    joints = plot(page, "joints")
    expect(joints.locator(".value")).to_have_text([str(value) for value in range(39, 78)])
    colours = "all => new Set(all.map((row) => row.style.getPropertyValue('--colour'))).size"
    assert joints.locator(".legend button").evaluate_all(colours) == 39
    grid = plot(page, "grid")
    expect(grid.locator(".dimensions")).to_contain_text("to 63 of 1,000")
    grid.get_by_label("First dimension").fill("990")
    grid.get_by_label("First dimension").press("Enter")
    expect(grid.locator(".dimensions")).to_contain_text("to 999 of 1,000")
    expect(grid.locator(".legend button").last).to_have_text("[9,99]1999")
    expect_range(grid, 936, 1999)


@pytest.mark.parametrize("seed", range(3))
def test_reductions_are_those_of_plain_python(store, monkeypatch, seed):
    monkeypatch.setattr(curves, "_ENTRIES", 7)
    rng = np.random.default_rng(seed)
    values = np.repeat(rng.choice([0, 0, 0, 0, 1.5, -2, np.nan, np.inf], (30, 2)), 2, 0)
    entries = [None if rng.random() < 0.2 else row for row in values]
    with store.writer() as writer:
        writer.add({"pair": entries, "one": [None if row is None else row[0] for row in entries]})
    pair, one = map(selection_of(store.select()).column, ("pair", "one"))
    edges = np.sort(rng.choice(61, 25, replace=False))
    stretches = [[row for row in entries[start:stop] if row is not None] for start, stop in pairwise(edges)]

    def extreme(pick, rows, line):
        return pick((row[line] for row in rows if np.isfinite(row[line])), default=np.nan)

    expected = [[not np.isfinite(rows).all() for rows in stretches]]
    expected += [[extreme(pick, rows, line) for rows in stretches] for line in (0, 1) for pick in (min, max)]
    np.testing.assert_array_equal(curves.extremes(pair, edges, slice(2)), expected)

    is_reward = [row is not None and any(row != 0) for row in entries]
    for kind, flags in (("nonzero", is_reward), ("missing", [row is None for row in entries])):
        covered = [at for start, stop in curves.flagged(pair, edges, kind) for at in range(start, stop)]
        assert covered == [at for a, b in pairwise(edges) if any(flags[a:b]) for at in range(a, b)]
    for step in range(-1, 61):
        found = np.flatnonzero(is_reward)
        assert curves.next_nonzero(pair, step, True) == min(found[found > step], default=None)
        assert curves.next_nonzero(pair, step, False) == max(found[found < step], default=None)

    words = {"0.0": "0", "1.5": "1.5", "-2.0": "-2", "nan": "NaN", "inf": "inf"}
    runs = groupby(range(3, 58), lambda at: None if entries[at] is None else words[str(entries[at][0])])
    runs = [(list(steps), word) for word, steps in runs]
    assert curves.labels(one, 3, 58) == [(steps[0], steps[-1] + 1, word) for steps, word in runs if word]
