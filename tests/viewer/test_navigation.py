"""The URL, the keys and the layout."""

import re

from playwright.sync_api import expect

from tests.viewer.browsing import add, enter, expect_open, expect_rows, marks, sort_by
from tests.viewer.million import fill_many


def test_the_hash_opens_the_episode_that_is_then_marked(store, viewer, page):
    fill_many(store, range(3000))
    page.goto(f"{viewer.url}/#7")
    expect_open(page, 7)
    page.goto(f"{viewer.url}/#2630")
    page.keyboard.press("b")
    expect_open(page, 2630)
    expect(page.locator("tr[aria-selected=true]:has(td.bad)")).to_be_in_viewport()
    assert marks(store) == {2630: False}
    page.go_back()
    expect_open(page, 7)
    expect_rows(page, range(50))


def test_the_url_holds_the_view_through_reload_back_and_forward(store, viewer, page):
    def expect_whole_view():
        expect_open(page, 67)
        expect_rows(page, range(69, 19, -1))
        expect(page.locator("#where")).to_have_value("total_reward >= 20")
        expect(page.locator(".maximised")).to_have_attribute("data-pane", "table")

    add(store, range(120))
    page.goto(viewer.url)
    expect_open(page, 0)
    enter(page, "total_reward >= 20")
    expect_rows(page, range(20, 70))
    sort_by(page, "total_reward", "ascending")
    sort_by(page, "total_reward", "descending")
    page.click("#later")
    page.click("tr[data-id='67']")
    page.click("[data-pane=table] .maximise")
    expect_whole_view()
    page.reload()
    expect_whole_view()
    assert page.locator(".maximised").bounding_box() == {"x": 0, "y": 0, **page.viewport_size}
    for _ in range(3):
        page.go_back()
    expect_rows(page, range(119, 69, -1))
    expect_open(page, 0)
    for _ in range(3):
        page.go_back()
    expect_rows(page, range(50))
    expect(page.locator("#where")).to_have_value("")
    for _ in range(6):
        page.go_forward()
    expect_whole_view()
    page.keyboard.press("Escape")
    expect(page.locator(".maximised")).to_have_count(0)


def test_the_step_is_kept_by_reload_and_back_and_is_left_with_its_episode(store, viewer, page):
    add(store, [1, 2])
    page.goto(viewer.url)
    expect(page.locator(".part .pane").first).to_be_visible()
    page.keyboard.press("ArrowRight")
    expect(page).to_have_url(re.compile(r"step=1\b.*#0"))
    page.reload()
    expect_rows(page, [0, 1])
    page.keyboard.press("ArrowDown")
    expect(page).to_have_url(f"{viewer.url}/#1")
    page.go_back()
    expect(page).to_have_url(re.compile(r"step=1\b.*#0"))
    page.evaluate("location.hash = 1")
    expect(page).to_have_url(f"{viewer.url}/#1")


def test_keys_act_on_what_has_the_focus(store, viewer, page):
    add(store, [1, 2], task="a line\n" * 300)
    page.goto(viewer.url)
    page.locator(".episode > header .good").focus()
    page.keyboard.press(" ")
    expect(page.locator("td.good")).to_have_count(1)
    page.click(".about summary")
    text = page.locator(".about details > div")
    text.click()
    for key in ("ArrowDown", " "):
        page.keyboard.press(key)
    expect(text).not_to_have_js_property("scrollTop", 0)
    page.keyboard.press("/")
    page.keyboard.type("bug ")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#where")).to_have_value("bug ")
    assert page.url == f"{viewer.url}/#0" and marks(store) == {0: True}
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowDown")
    expect_open(page, 1)


def test_two_episodes_lie_side_by_side_and_each_has_its_own_marks_and_panes(store, viewer, page):
    add(store, [1, 2, 3])
    page.goto(viewer.url)
    page.get_by_text("Compare", exact=True).click()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".episode > header h2")).to_have_text(["Episode 1", "Episode 0"])
    page.click("tr[data-id='2']", modifiers=["Shift"])
    expect(page.locator(".episode > header h2")).to_have_text(["Episode 1", "Episode 2"])
    left, right = (each.bounding_box() for each in page.locator(".episode").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    page.click(".beside > header .bad")
    page.keyboard.press("g")
    expect(page.locator("td.good, td.bad")).to_have_text(["good", "bad"])
    assert marks(store) == {1: True, 2: False}
    page.locator(".beside .maximise").first.click()
    page.reload()
    expect(page.locator(".beside .maximised")).to_be_visible()
    expect(page.locator(".maximised")).to_have_count(1)
    page.keyboard.press("Escape")
    page.click(".beside > header >> text=Close")
    expect(page.locator(".beside")).to_be_hidden()


def test_it_follows_dark_mode_and_fits_a_narrow_window(store, viewer, page):
    def levels():
        colours = page.evaluate("[getComputedStyle(document.body)].flatMap((s) => [s.backgroundColor, s.color])")
        return [int(re.findall(r"\d+", colour)[0]) > 128 for colour in colours]

    add(store, range(60), task="x" * 400)
    page.set_viewport_size({"width": 480, "height": 800})
    page.goto(f"{viewer.url}/?beside=1")
    expect(page.locator(".beside .pane").first).to_be_visible()
    assert levels() == [True, False]
    page.emulate_media(color_scheme="dark")
    assert levels() == [False, True]
    for box in (each.bounding_box() for each in page.locator("#where, #later, .marks, .pane:visible").all()):
        assert box["x"] >= 0 and box["x"] + box["width"] <= 480
    assert page.evaluate("document.documentElement.scrollWidth") <= 480
