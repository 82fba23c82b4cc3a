import re

import numpy as np
import pytest
from playwright.sync_api import expect

import rollstore as rs
from tests import streams
from tests.support import ramp_frames
from tests.viewer.playing import drag, expect_step, expect_titles, lane, levels, pixels, plot, show

CAMERAS = {"a": rs.Field(codec="video"), "b": rs.Field(codec="jpeg"), "c": rs.Field(codec="lossless")}
# At each picture of the page: the step that it names, its cameras' grey levels and the legend's first value.
WATCH = """() => {
  window.seen = [];
  (function look() {
    const all = (selector) => [...document.querySelectorAll(selector)];
    const level = (canvas) => canvas.getContext("2d").getImageData(1, 1, 1, 1).data[0];
    const step = parseInt(all(".position")[0].textContent);
    const isNew = seen.at(-1)?.[0] !== step && !all("figure.stale").length;
    if (isNew) seen.push([step, all("figure canvas").map(level), all(".legend .value")[0].textContent]);
    requestAnimationFrame(look);
  })();
}"""


def film(store, episodes=1):
    with store.writer(CAMERAS, facts={"fps": 30}) as writer:
        for number in range(episodes):
            cameras = {name: ramp_frames(30, first=3 * at + number) for at, name in enumerate(CAMERAS)}
            writer.add(cameras | {"action": np.arange(30), "reward": np.isin(np.arange(30), [7, 21]) * -1.0})


def greys(step, episode=0):
    return pytest.approx([10 + 6 * (step + 3 * at + episode) for at in range(3)], abs=2.6)


def test_three_cameras_and_the_legend_agree_with_the_step_while_playing_and_looping(store, viewer, page):
    film(store)
    show(page, viewer)
    expect(page.locator(".legend .value").first).to_have_text("0")
    page.evaluate(WATCH)
    page.keyboard.press(" ")
    expect_step(page, 29)
    expect(page.locator(".play")).to_have_text("Play")
    seen = page.evaluate("seen.splice(0)")
    assert len(seen) > 5 and [step for step, *_ in seen] == sorted({step for step, *_ in seen})

    drag(page, lane(page, "range"), 10 / 30, 0.4, 16 / 30)
    page.keyboard.press("l")
    page.keyboard.press(" ")
    page.wait_for_timeout(100)
    while len(page.evaluate("seen")) < 16:
        page.wait_for_timeout(100)
    page.keyboard.press(" ")
    looped = [each for each in page.evaluate("seen") if each[0] != 29]
    assert {step for step, *_ in looped} <= set(range(10, 16))
    for step, shown, value in seen + looped:
        assert shown == greys(step) and value == str(step)


def test_scrubbing_rewards_and_zoom_are_kept_in_the_url(store, viewer, page):
    film(store)
    show(page, viewer, "loop=3:9&speed=0.5")
    drag(page, page.locator(".ruler"), 0.1, 0.3, 0.5)
    expect_step(page, 15)
    expect(page.locator(".time")).to_have_text("0.500 s")
    expect_titles(lane(page, "reward").locator(".span"), ["nonzero in steps 7:8", "nonzero in steps 21:22"])
    for key, step in (("n", 21), ("p", 7)):
        page.keyboard.press(key)
        expect_step(page, step)
    page.get_by_label("Previous reward").click()
    expect(page.locator("#notice")).to_contain_text("no reward before step 7")
    for _ in range(5):
        page.keyboard.press("+")
    expect(lane(page, "step").locator(".entry")).to_have_count(5)
    page.keyboard.press("ArrowRight")
    expect(page).to_have_url(re.compile(r"(?=.*zoom=0.21\d*%3A0.31)(?=.*step=8)"))
    page.reload()
    expect_step(page, 8)
    expect(lane(page, "step").locator(".entry")).to_have_count(5)
    expect(page.get_by_role("button", name="Loop 3:9")).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_label("Speed")).to_have_value("0.5")
    assert levels(page) == greys(8)

    show(page, viewer, "step=1e9&loop=9:900&zoom=a:b&speed=-1&hidden=[&from=7&time=x")
    expect_step(page, 29)
    expect(page.locator("#error")).to_be_hidden()


def test_a_frame_that_is_late_is_never_taken_for_another(store, viewer, page):
    film(store, episodes=2)
    show(page, viewer, "step=4")
    expect_step(page, 4)
    held = []
    page.route("**/api/frames?*", lambda route: held.append(route))
    page.keyboard.press("End")
    expect(page.locator("figure.stale .status")).to_have_text([" (loading; this is frame 4)"] * 3)
    page.keyboard.press(" ")
    expect(page.locator(".play")).to_have_attribute("aria-busy", "true")
    expect(page.locator(".position")).to_have_text("29 / 29")
    page.keyboard.press("ArrowDown")
    expect(page.locator("figure.stale .status")).to_have_text([" (loading)"] * 3)
    assert [alpha for *_, alpha in pixels(page)] == [0, 0, 0]
    page.unroute("**/api/frames?*")
    expect_step(page, 0)
    assert levels(page) == greys(0, episode=1)


def test_each_stream_goes_by_its_own_clock_with_its_gaps_and_missing_entries(store, viewer, page):
    fields = {"side": rs.Field(axis="side"), "side/time": rs.Field(axis="side", clock=True)}
    fields |= {"far": rs.Field(axis="far"), "far/time": rs.Field(axis="far", clock=True)}
    side = {"time": [0.05, 0.075, 0.1, 0.125, *(0.35 + np.arange(8) / 40)], "frame": ramp_frames(12)}
    with store.writer(streams.FIELDS | fields) as writer:
        writer.add(streams.EPISODES[0] | {"side": side, "far": {"time": [1.7e9], "level": [1]}})
    show(page, viewer)
    camera, depth = (page.locator("figure", has_text=name) for name in ("side/frame", "observation/depth"))
    expect(camera).to_have_text("side/frame (no frame)")
    expect(page.locator(".player .note")).to_have_text(re.compile("no clock places them.*far/time, far/level"))
    expect(page.locator(".names")).to_contain_text("step 10 Hzimu 40 Hzside 40 Hz, 1 gap")
    expect_titles(lane(page, "side").locator(".gap"), ["no entry for 0.225 s"])
    expect_titles(lane(page, "force").locator(".span"), ["missing in steps 1:2", "missing in steps 4:5"])
    for _ in range(3):
        page.keyboard.press(".")
    expect(page.locator(".time")).to_have_text("0.075 s")
    expect_step(page, 0)
    expect(plot(page, "imu/accel").locator(".value")).to_have_text(["83", "120", "157"])
    assert levels(camera) == [16]
    page.keyboard.press("ArrowRight")
    expect(depth.locator("figcaption")).to_have_text("observation/depth (missing)")
    expect(plot(page, "force").locator(".value")).to_have_text("missing")
    assert pixels(depth) == [[0, 0, 0, 0]]
    page.keyboard.press("ArrowRight")
    expect(camera).to_have_text("side/frame (0.075 s old)")
    expect(plot(page, "cloud").locator(".legend")).to_have_text("rows3")
    expect(page.locator(".texts dd")).to_have_text(["é\n\nb", "step 2"], use_inner_text=True)
    page.keyboard.press("End")
    expect(plot(page, "action over observation/state").locator(".value")).to_have_text(["120", "none", "157", "none"])
    expect(page.locator("#error")).to_be_hidden()


def test_depth_has_one_range_of_colours_and_black_where_it_has_no_reading(store, viewer, page):
    depth = np.full((2, 16, 16), 0.5, np.float32)
    depth[1, 8:], depth[1, 0, :3] = 2.5, [0, np.nan, np.inf]
    with store.writer({"depth": rs.Field(codec="lossless")}) as writer:
        writer.add({"depth": depth})
    show(page, viewer, "step=1")
    expect_step(page, 1)
    expect(page.locator(".scale")).to_have_text("≤ 0.5≥ 2.50 or not finite")
    expect(page.locator(".player .note")).to_contain_text("the timeline counts steps")
    near, far, black = [70, 60, 200, 255], [200, 30, 20, 255], [0, 0, 0, 255]
    places = [(0, 0), (1, 0), (2, 0), (3, 0), (3, 9)]
    assert [pixels(page, *place)[0] for place in places] == [black, black, black, near, far]
    page.keyboard.press("Home")
    expect_step(page, 0)
    assert pixels(page, 3, 9) == [near]


def test_two_side_by_side_maximised_narrow_and_dark(store, viewer, page):
    film(store, episodes=2)
    show(page, viewer, "beside=1&step=5")
    main, other = page.locator(".episode:not(.beside)"), page.locator(".beside")
    expect_step(other, 5)
    page.keyboard.press(" ")
    expect_step(other, 29)
    drag(page, other.locator(".ruler"), 0.1)
    expect_step(other, 3)
    expect_step(main, 29)
    assert levels(main) == greys(29) and levels(other) == greys(3, episode=1)

    show(page, viewer, "max=cameras")
    cameras, timeline = (page.get_by_role("region", name=name, exact=True) for name in ("cameras", "timeline"))
    expect(cameras).to_have_class(re.compile("maximised"))
    drag(page, page.locator(".ruler"), 0.5)
    expect_step(page, 15)
    assert cameras.bounding_box()["width"] == 1400
    assert cameras.bounding_box()["height"] == pytest.approx(timeline.bounding_box()["y"], abs=1)
    page.keyboard.press("Escape")

    page.set_viewport_size({"width": 1400, "height": 540})
    page.locator(".episode:not(.beside)").evaluate("made => made.scrollTo(0, 150)")
    page.locator(".play").click(trial=True)
    heading = page.locator(".episode:not(.beside) > header").bounding_box()
    assert timeline.bounding_box()["y"] >= heading["y"] + heading["height"] - 1

    page.set_viewport_size({"width": 480, "height": 800})
    expect(page.locator(".player.wide")).to_have_count(0)
    canvas = plot(page, "action").locator("canvas")
    assert page.locator(".player").evaluate("made => made.scrollWidth") <= 480
    light = canvas.evaluate("canvas => canvas.toDataURL()")
    page.emulate_media(color_scheme="dark")
    canvas.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert canvas.evaluate("canvas => canvas.toDataURL()") != light


class TestBucket:
    @pytest.fixture
    def store(self, bucket):
        return bucket

    def test_each_codec_plays(self, store, viewer, page):
        film(store)
        show(page, viewer, "step=20")
        page.keyboard.press(" ")
        expect_step(page, 29)
        assert levels(page) == greys(29)


@pytest.mark.filterwarnings("ignore:field .* bytes an entry")
def test_depth_that_was_never_declared_is_a_picture_too(store, viewer, page):
    depth = np.full((3, 48, 64), 500, np.uint16)
    depth[2] = 2500
    with store.writer() as writer:
        writer.add({"depth": depth, "cloud": np.ones((3, 1000, 3)), "chunk": np.ones((3, 50, 14))})
    store.trim({0: (1, None)})
    show(page, viewer, "step=1")
    expect_step(page, 1)
    expect(page.locator("figcaption")).to_have_text(["depth"])
    assert pixels(page) == [[200, 30, 20, 255]]
    assert sorted(page.locator(".plot h3").all_inner_texts()) == ["chunk", "cloud"]


def test_the_timeline_stays_at_the_very_top_of_a_scrolled_episode(store, viewer, page):
    with store.writer() as writer:
        writer.add({f"joint{number}": np.arange(5) for number in range(12)})
    show(page, viewer)
    plot(page, "joint9").evaluate("(plot) => plot.scrollIntoView()")
    timeline = page.get_by_role("region", name="timeline")
    assert timeline.bounding_box()["y"] == pytest.approx(page.locator(".episode").first.bounding_box()["y"], abs=1)
