"""The table, the filter and the returns chart."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from playwright.sync_api import expect

import rollstore as rs
from rollstore.store import database_of
from rollstore.viewer.ordering import place_of, rows_between
from rollstore.viewer.table import page_of
from tests.viewer.browsing import add, enter, expect_open, expect_rows, marks, sort_by, spike
from tests.viewer.million import fill_many


def test_numbers_are_exact_long_text_unfolds_and_nan_is_last(store, viewer, page):
    task = "fold the towel 🧺 " * 30 + "THE END"
    add(store, [123456.5, np.nan, -1e-7, None, 0.1 + 0.2], task=task, gain=np.float32(0.1), seed=2**60 + 1)
    page.goto(viewer.url)
    for text in ("123456.5", "0.1", str(2**60 + 1), f"{task[:200]}…"):
        expect(page.locator("#rows tbody tr").first.get_by_text(text, exact=True)).to_be_attached()
    for text in ("123456.5", "0.1", str(2**60 + 1), f"{task[:90]}…"):
        expect(page.locator(".about").get_by_text(text, exact=True)).to_be_visible()
    expect(page.locator(".about").get_by_text("THE END")).to_be_hidden()
    page.click(".about summary")
    store.annotate("good", {0: True})
    expect(page.locator("td.good")).to_have_count(1)
    expect(page.locator(".about").get_by_text(task, exact=True)).to_be_visible()
    sort_by(page, "total_reward", "ascending")
    expect_rows(page, [2, 4, 0, 1, 3])
    sort_by(page, "total_reward", "descending")
    expect_rows(page, [0, 4, 2, 1, 3])


def test_the_filter_takes_words_ids_and_sql(store, viewer, page):
    for task in ("write a haiku", "a limerick, not a haiku", "pick and place"):
        add(store, [1], task=task, terminated="pick" in task)
    page.goto(viewer.url)
    enter(page, '"a limerick" haiku')
    expect_rows(page, [1])
    expect(page.locator("#count")).to_have_text("1 of 3 episodes with these words")
    words = "import('/static/state.js').then((state) => state.words())"
    assert page.evaluate(words) == ["a limerick", "haiku"]
    enter(page, "total_reward >")
    expect(page.locator("#explanation")).to_have_text(
        "`total_reward >` is not complete: something is missing at its end."
    )
    expect(page.locator("#where")).to_be_focused()
    expect_rows(page, [])
    enter(page, "terminated")
    expect_rows(page, [2])
    assert page.locator("#explanation").is_hidden() and page.evaluate(words) == []
    enter(page, "1")
    expect_open(page, 1)
    expect(page.locator("#where")).to_have_value("terminated")


def test_sql_is_told_from_words_and_its_errors_show_only_what_was_typed(store):
    def found(typed):
        return [row[0] for row in page_of(database_of(store).version(), typed)["rows"]]

    add(store, [0])
    with pytest.raises(rs.InputError, match=r"no text to search.*did you mean 'terminated'"):
        found("terminatd")
    add(store, [1], task="pick and place is not terminated at length, don't print(x)", info={"success": True})
    add(store, [2], task="a good haiku", terminated=True)
    words = ("pick and place", "length", "don't", '"terminated"', '"print(x)"', "place is not")
    for typed in (*words, '"info/success"', "#1", "id in (1)", "task like 'pick%'", "id = 1 -- why"):
        assert found(typed) == [1], typed
    for typed in ("haiku", "good haiku", "TERMINATED", "terminated and good is null", "episodes.id > 1"):
        assert found(typed) == [2], typed
    assert (found("not terminated"), found("good"), found("good is null")) == ([0, 1], [], [0, 1, 2])
    for typed, message in {
        "(length > 1": "not complete",
        "terminated and": "not complete",
        "true) or (false": 'near ")"',
        "length > 1 order by id": 'near "order"',
        "task = 'open": "unterminated",
        "length + 1": "not true or false",
        "total_rewad is null": "did you mean 'total_reward'",
        "zzz > 1": "zzz",
        "length > 'x'": "convert",
        "max(length) > 1": "aggregates",
    }.items():
        with pytest.raises(rs.QueryError) as caught:
            found(typed)
        said = str(caught.value)
        assert f"`{typed}`" in said and message in said and "select" not in said.lower() and "LINE" not in said, said


def test_places_are_those_of_a_whole_sort():
    rng = np.random.default_rng(0)
    for values in [[None, np.nan, -np.inf, -0.0, 0.0, 2.5], [None, True, False], ["", "é", "b", None], range(99)] * 40:
        keys = pa.array(values).take(rng.integers(len(values), size=rng.integers(1, 30)))
        descending, (start, row) = bool(rng.integers(2)), rng.integers(len(keys), size=2).tolist()
        expected = pc.array_sort_indices(keys, "descending" if descending else "ascending").to_pylist()
        assert rows_between(keys, descending, start, start + 7).tolist() == expected[start : start + 7]
        assert place_of(keys, descending, keys[row : row + 1], row) == expected.index(row)


def test_every_column_sorts_in_a_store_that_is_empty_or_not(store):
    for _ in range(2):
        version, count = database_of(store).version(), len(store)
        for name in page_of(version)["offered"]:
            assert len(page_of(version, order=name, descending=True, around=0)["rows"]) == count, name
        add(store, [1, None], half=np.float16(1), large=np.uint64(2**63), flag=True, task="a", info={"a": [1]})
        store.annotate("by_step", {store.select().ids[0]: [1.0, 2.0]})


def test_pages_and_neighbours_are_those_of_a_sorted_list(store, monkeypatch):
    monkeypatch.setattr("rollstore.viewer.table.SORTED_BYTES", 1100)  # The texts are too large, and the numbers not.
    rng = np.random.default_rng(0)
    values = rng.choice([np.nan, np.inf, -1.0, 0.0, 2.5], 130).tolist()
    add(store, values)
    names = {id: str(rng.choice(["b", "a", "é"])) for id in range(0, 130, 2)}
    store.annotate('na"me', names)
    store.delete("id = 60")
    version, keys = database_of(store).version(), {"id": range(130), "total_reward": values}
    keys['na"me'] = [names.get(id, np.nan) for id in range(130)]
    for order, key in keys.items():
        for descending in (False, True):
            ids = sorted((id for id in range(130) if key[id] == key[id]), key=key.__getitem__, reverse=descending)
            ids += [id for id in range(130) if key[id] != key[id]]
            kept = [id for id in ids if id % 7]
            kept.remove(60)
            asked = version, "id % 7 > 0", order, descending
            assert [row[0] for row in page_of(*asked, 99)["rows"]] == kept[100:]
            for id, by in [
                (kept[49], 1),
                (kept[50], -1),
                (kept[0], -1),
                (14, 1),
                (14, -1),
                *[(60, 1)] * (order == "id"),
            ]:
                ahead = [each for each in ids[::by][ids[::by].index(id) + 1 :] if each in kept]
                found = page_of(*asked, around=id, by=by)
                assert found["neighbour"] == next(iter(ahead), None)
                assert not ahead or ahead[0] in [row[0] for row in found["rows"]]


def test_marking_the_unmarked_goes_on_to_the_next_one_across_pages(store, viewer, page):
    add(store, range(120))
    page.goto(f"{viewer.url}/#47")
    expect_open(page, 47)
    enter(page, "good is null")
    expect(page.locator("#count")).to_have_text("120 of 120 episodes")
    page.keyboard.press("g")
    expect(page.locator("#count")).to_have_text("119 of 120 episodes")
    for id in range(48, 54):  # These wait for nothing, and pass the end of the table's page.
        page.keyboard.press("ArrowDown")
        page.keyboard.press("b" if id % 3 == 0 else "x")
    expect_open(page, 53)
    expect(page.locator("#count")).to_have_text("117 of 120 episodes")
    page.keyboard.press("g")
    expect(page.locator("#count")).to_have_text("116 of 120 episodes")
    page.reload()
    expect(page.locator("#count")).to_have_text("116 of 120 episodes")
    for key, id in (("ArrowDown", 54), ("ArrowUp", 52), ("ArrowUp", 50)):
        page.keyboard.press(key)
        expect_open(page, id)
    assert marks(store) == {47: True, 48: False, 51: False, 53: True} and page.locator("#error").is_hidden()
    page.click("#later")
    expect(page.locator("#page")).to_have_value("2")
    page.keyboard.press("ArrowDown")
    expect_open(page, 54)


@pytest.mark.parametrize("count", [300, 1_000_000])
def test_a_click_on_a_spike_opens_that_episode(store, viewer, page, count):
    returns, high, low = np.random.default_rng(0).normal(size=count), count * 5 // 8 + 7, count // 3 + 1
    returns[[high, low, 5]] = 80, -60, np.nan
    fill_many(store, returns)
    page.goto(viewer.url)
    expect(page.locator("#count")).to_have_text(f"{count:,} episodes")
    expect(page.locator("[data-pane=returns] h3")).to_contain_text("1 with no finite one")
    (x, y), below = spike(page, is_up=True), spike(page, is_up=False)
    for id, at in ((high, (x, y)), (low, below), (high, (x + 3, y + 25))):
        page.mouse.click(*at)
        expect_open(page, id)
        expect(page.locator("tr[aria-selected=true] td").first).to_have_text(str(id))
    sort_by(page, "total_reward", "ascending")
    expect(page.locator("#rows td").first).to_have_text(str(low))
    page.fill("#page", "99999999")
    page.press("#page", "Enter")
    expect(page.locator("#rows td:first-child").last).to_have_text("5")


def test_columns_are_chosen_in_a_menu_that_keeps_its_keys(store, viewer, page):
    add(store, [1, 2], **{"a, 5%": 3})
    page.goto(f"{viewer.url}/?columns=length,gone&order=gone")
    expect(page.locator("#explanation")).to_have_text("There is no column 'gone'.")
    page.click("#columns summary")
    for key in ("ArrowDown", " "):
        page.keyboard.press(key)
    expect(page.locator("#rows th")).to_have_text(["id", "length", "good"])
    page.get_by_label("a, 5%").click()
    expect(page.locator("#rows th")).to_have_text(["id", "length", "good", "a, 5%"])
    page.keyboard.press("Escape")
    expect(page.get_by_label("a, 5%")).to_be_hidden()
    page.reload()
    expect(page.locator("#rows th")).to_have_text(["id", "length", "good", "a, 5%"])
    expect_open(page, 0)


def test_a_search_that_finds_nothing_says_so_and_offers_the_column(store, viewer, page):
    add(store, [1], task="a haiku", success=True, info={"is_safe": True})
    page.goto(viewer.url)
    for typed, meant in {
        "sucess": "success",
        "not Sucess": "not success",
        "sucess and terminatd": "success and terminated",
        "info/is_safe": '"info/is_safe"',
        "godo": "good",
        "limerick": None,
        "sucess story": None,
    }.items():
        enter(page, typed)
        advice = f" Did you mean the condition `{meant}`?" if meant else ""
        expect(page.locator("#explanation")).to_have_text(
            f"Searched the text for `{typed}`, and found nothing.{advice}"
        )
    page.route("**/api/table?*", lambda _: None)  # A first search can take long.
    enter(page, "haiku")
    expect(page.locator("#explanation")).to_be_hidden()
