import os
from pathlib import Path

import lance
import numpy as np
import pytest

import rollstore as rs
from tests.support import assert_holds, cli, fill, picture, random_store, run_python


def newest(store, table):
    return max(Path(store.path).glob(f"{table}.lance/data/*"), key=lambda path: path.stat().st_mtime_ns)


def spoil(path, found):
    content = path.read_bytes()
    at = content.index(found)
    path.write_bytes(content[:at] + bytes(len(found)) + content[at + len(found) :])


def test_sound_stores_pass_however_they_were_rewritten(store, read_path):
    random_store(store, 0)
    assert read_path(store).verify() == []


def test_zeroed_values_name_their_episode_and_repair_keeps_the_rest(store):
    fill(store, [2, 3, 4])
    spoil(newest(store, "episodes"), np.array([11, 12]).tobytes())
    result = cli("verify", store.path, code=1)
    assert "episode 1: a checksum fails" in result.stdout
    cli("verify", store.path, "--repair")
    assert "2 episodes, no damage" in cli("verify", store.path).stdout
    store.compact()
    assert [episode["action"][0] for episode in store.select()] == [0, 20]
    assert len(list(Path(store.path).glob("_rollstore/damaged/*/episodes.lance/data/*"))) == 1


def test_a_damaged_picture_names_every_episode_that_shows_it(store):
    with store.writer() as writer:
        for colour in ((1, 2, 3), (9, 9, 9), (1, 2, 3)):
            writer.add({"image": [picture(colour)]})
    spoil(newest(store, "media"), picture((1, 2, 3))[30:60])
    assert [episode for damage in store.verify(repair=True) for episode in damage.episodes] == [0, 2]
    assert (store.select().ids.tolist(), store.verify()) == ([1], [])


def test_a_damaged_annotation_costs_no_episode(store):
    fill(store, [1, 1])
    store.annotate("label", {0: "first label", 1: "second label"})
    spoil(newest(store, "annotation_label"), b"first")
    (damage,) = store.verify(repair=True)
    assert damage.episodes == [0] and "annotation 'label'" in damage.problem
    assert [episode.get("label") for episode in store.select()] == [None, "second label"]


@pytest.mark.parametrize("table", ["episodes", "media"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 100), lambda path: os.truncate(path, 0)])
def test_a_missing_or_truncated_file_is_an_error_until_it_is_repaired(store, table, harm):
    for first in (0, 2):
        with store.writer() as writer:
            for number in (first, first + 1):
                writer.add({"observation": np.full((3, 8, 8), number, np.uint8)})
    harm(newest(store, table))
    store = rs.open(store.path)
    with pytest.raises(rs.StorageError, match="rollstore verify"):
        list(store.select())
    assert [episode for damage in store.verify(repair=True) for episode in damage.episodes] == [2, 3]
    assert ([episode["observation"].max() for episode in store.select()], store.verify()) == ([0, 1], [])


@pytest.mark.parametrize("seed", range(8))
def test_whatever_is_zeroed_what_is_left_after_repair_is_right(store, seed):
    given, rng = random_store(store, seed), np.random.default_rng(seed)
    for path in rng.choice(sorted(Path(store.path).glob("*.lance/data/*")), 2):
        content = bytearray(path.read_bytes())
        at = rng.integers(len(content) - 200)
        content[at : at + 200] = bytes(200)
        path.write_bytes(content)
    cli("verify", store.path, "--repair")
    assert store.verify() == []
    for episode in store.select():
        assert_holds(episode, given[episode["id"]])


def test_rows_of_other_tools_are_checked_for_lengths_and_doubled_ids(store):
    fill(store, [2, 3])
    table = lance.dataset(f"{store.path}/episodes.lance")
    rows = table.to_table(columns=["id", "length", "action"])
    table.insert(rows.set_column(0, rows.field(0), [[0, 7]]).set_column(1, rows.field(1), [[2, 9]]))
    assert {damage.problem: damage.episodes for damage in store.verify(repair=True)} == {
        "field 'action' does not fit the episode's length": [7],
        "the id is stored more than once": [0],
    }
    assert store.select().ids.tolist() == [0, 1]


def test_a_file_cut_short_while_mapped_is_an_error_not_a_crash(store):
    fill(store, [50_000])
    code = """
        import os, sys, pytest, rollstore as rs
        data = rs.Transitions(rs.open(sys.argv[1]).select())
        data.batch([0])
        os.truncate(sys.argv[2], 100)
        for read in (lambda: data.batch([40_000]), lambda: data.batch([40_000]), lambda: data.snapshot[0]):
            with pytest.raises(rs.StorageError, match="cut short"):
                read()
    """
    run_python(code, store.path, newest(store, "episodes"))
