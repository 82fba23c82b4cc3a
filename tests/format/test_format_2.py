"""Format 2: what it holds, and that only a store that needs it is in it."""

import json
import shutil
from pathlib import Path

import lance
import numpy as np
import pytest

import rollstore as rs
from rollstore.storage import marker
from tests import streams
from tests.format import contents_2, reader
from tests.support import assert_ramp, assert_same


@pytest.fixture(scope="module", params=["committed", "new"])
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("format") / "store"
    contents_2.write(path) if request.param == "new" else shutil.copytree(contents_2.STORE, path)
    return path


def one_by_one(entries):
    return [
        None if np.ma.is_masked(entry) else np.asarray(entry) if hasattr(entry, "dtype") else entry for entry in entries
    ]


def through_rollstore(path, tag):
    return {
        each["id"]: {name: value for name, value in each.items() if value is not None}
        for each in rs.open(path, version=tag).select()
    }


@pytest.mark.parametrize("read", [through_rollstore, lambda *arguments: reader.read(*arguments)[0]])
@pytest.mark.parametrize("tag", ["whole", "before"])
def test_every_value_is_there(path, read, tag):
    episodes = read(path, tag)
    given = dict(enumerate(streams.EPISODES if tag == "before" else [*streams.EPISODES, contents_2.INTERRUPTED]))
    assert episodes.keys() == given.keys()
    for number, got in episodes.items():
        annotated = {name: values[number] for name, values in streams.ANNOTATIONS.items() if number in values}
        expected = given[number] | ({} if tag == "before" else annotated)
        attributes = {name: got.pop(name) for name in got.keys() - expected.keys() - {"created_at"}}
        ordinary = {"id": number, "length": len(expected["action"]), "terminated": False, "truncated": False}
        assert attributes == ordinary | ({"interrupted": True, "fps": 20} if number == 4 else {})
        for name, entries in expected.items():
            for at, (ours, theirs) in enumerate(zip(one_by_one(got[name]), one_by_one(entries), strict=True)):
                if name == "photo" and theirs is not None:
                    assert_ramp([ours], [at])
                elif name == "shown" and theirs is not None:
                    assert_same(ours, np.tile(np.uint8([200, 30, 30]), (2, 3 + at, 1)))
                else:
                    assert (ours is None) == (theirs is None), (number, name, at)
                    assert_same(ours, theirs, f"{number}/{name}/{at}")


@pytest.mark.parametrize("read", [through_rollstore, lambda *arguments: reader.read(*arguments)[0]])
def test_trims_hide_the_other_steps(path, read):
    whole, episodes = read(path, "whole")[0], read(path, None)
    assert [episodes[0][name] for name in ("length", "terminated", "truncated")] == [2, False, True]
    for name in (*streams.EPISODES[0], "value"):
        kept = slice(8, 17) if name.startswith("imu") else slice(2, 4 + name.startswith("observation"))
        assert_same(one_by_one(episodes[0][name]), one_by_one(whole[name][kept]), name)
    assert [episodes[5][name] for name in ("total_reward", "terminated", "truncated")] == [38 + 75, False, True]
    np.testing.assert_allclose(episodes[5]["imu/time"], np.arange(9) / 40)


def test_it_can_be_described_merged_and_written_to(path, tmp_path):
    assert reader.clocks(path) == {"step": "time", "imu": "imu/time"}
    store = rs.open(shutil.copytree(path, tmp_path / "store"))
    assert (store.verify(), store.info()["format_version"], store.info()["interrupted"]) == ([], 2, 1)
    assert store.select().stats("interrupted").mean == pytest.approx(1 / 6)
    rs.export(store.select(), tmp_path / "copy", "rollstore")
    copy = rs.open(tmp_path / "copy")
    streams.assert_copied(copy.select(), store.select())
    assert (copy.info()["interrupted"], copy.select("not interrupted").ids.tolist()) == (1, [0, 1, 2, 3, 5])
    with store.writer() as writer:
        assert writer.add(streams.EPISODES[0]) == 6
    store.untag("before")
    store.compact()
    assert store.verify() == [] and store.info()["episodes"] == 7


def format_of(store):
    return json.loads(Path(store.path, "rollstore.json").read_text())["format_version"]


FRAMES = np.zeros((2, 8, 8), np.uint8)


@pytest.mark.parametrize(
    "field, entries, number",
    [
        (rs.Field(), [1.0, 2.0], 1),
        (rs.Field(), FRAMES.astype(np.uint16), 1),
        (rs.Field(), np.ma.array([1.0, 2.0]), 1),
        (rs.Field(clock=True), [1.0, 2.0], 1),
        (rs.Field(axis="imu", clock=True), [1.0, 2.0, 3.0], 1),
        (rs.Field(codec="lossless"), FRAMES, 1),
        (rs.Field(codec="lossless"), FRAMES.astype(np.uint16), 2),
        (rs.Field(codec="lossless"), FRAMES[:, 0], 2),
        (rs.Field(), [1.0, None], 2),
        (rs.Field(), ["text", None], 2),
        (rs.Field(codec="jpeg"), [FRAMES[0], None], 2),
        (rs.Field(ragged=True), [[1.0], [2.0]], 2),
        (rs.Field(shared=True), [1.0, 2.0], 2),
        (rs.Field(shared=True, codec="jpeg"), FRAMES, 2),
        (rs.Field(ragged=True, codec="lossless"), list(FRAMES), 2),
    ],
)
def test_a_store_is_in_the_first_format_that_holds_it(store, monkeypatch, field, entries, number):
    with store.writer({"x": field}) as writer:
        writer.add({"action": [0, 1]})
        writer.flush()
        assert format_of(store) == 1
        writer.add({"action": [0, 1], "x": entries})
    assert format_of(store) == number
    monkeypatch.setattr(marker, "FORMAT_VERSION", 1)  # as in the first release
    if number == 2:
        with pytest.raises(rs.StorageError, match="has format 2, and this rollstore reads up to 1: upgrade"):
            rs.open(store.path)
        return
    assert len(rs.open(store.path)) == 2
    for column in lance.dataset(f"{store.path}/episodes.lance").schema:  # That release refuses any other key.
        assert json.loads(column.metadata[b"rollstore"]).keys() <= {"axis", "codec", "dtype", "shape", "names"}


def test_an_annotation_raises_the_format_and_an_export_without_it_does_not(store, tmp_path):
    with store.writer() as writer:
        for _ in range(2):
            writer.add({"action": [0, 1]})
    with pytest.raises(rs.InputError, match="expected 2 entries"):
        store.annotate("value", {0: [1.0, None, 2.0]})
    store.annotate("value", {1: [1.0, 2.0]})
    assert format_of(store) == 1
    store.annotate("value", {0: [1.0, None]})
    rs.export(store.select("id = 1"), tmp_path / "plain", "rollstore")
    assert (format_of(store), format_of(rs.open(tmp_path / "plain"))) == (2, 1)


def test_a_refused_or_discarded_episode_leaves_the_format(store):
    with store.writer(streams.FIELDS) as writer:
        for flaw in ({"action": np.zeros((9, 2))}, {"time": np.arange(5.0)[::-1]}, {"Force": np.zeros(5)}):
            with pytest.raises(rs.InputError):
                writer.add(streams.EPISODES[0] | flaw)
        episode = writer.begin()
        episode.step({"action": [0.0, 1.0], "heat": np.zeros((9, 18), np.float32)})
        writer.flush()
        episode.discard()
        writer.add({"action": np.zeros((1, 2))})
    assert (len(store), format_of(store)) == (1, 1)
