"""What users have stored must open, whole, in every later release. Never write the committed store again."""

import shutil

import numpy as np
import pytest

import rollstore as rs
from rollstore.server.exchange import Exchange
from tests.format import contents, reader
from tests.support import assert_holds, assert_ramp, assert_same


@pytest.fixture(params=["committed", "new"])
def path(request, tmp_path):
    if request.param == "new":
        contents.write(tmp_path / "store")
    else:
        shutil.copytree(contents.STORE, tmp_path / "store")
    return tmp_path / "store"


def through_rollstore(path, tag=None):
    store = rs.open(path, version=tag)
    assert store.verify() == []
    episodes = ({name: value for name, value in each.items() if value is not None} for each in store.select())
    return {episode["id"]: episode for episode in episodes}, store.facts


@pytest.mark.parametrize("read", [through_rollstore, reader.read])
@pytest.mark.parametrize("tag, ids", [(None, [0, 2, 3, 4, 5, 6, 7, 8]), ("before", [0, 1, 2])])
def test_every_value_is_there(path, read, tag, ids):
    episodes, facts = read(path, tag)
    assert sorted(episodes) == ids and facts == contents.FACTS
    for number in contents.EPISODES.keys() & episodes.keys():
        (fields, attributes), got = contents.EPISODES[number], episodes[number]
        expected = {"id": number, "terminated": False, "truncated": False, "created_at": got["created_at"]}
        expected["length"] = len(fields.get("reward", fields.get("late", ())))
        expected |= {"total_reward": expected["length"] / 2} if "reward" in fields else {}
        expected |= fields | attributes
        for name, (_, values) in {}.items() if tag else contents.ANNOTATIONS.items():
            expected |= {name: values[number]} if number in values else {}
        for name in expected.keys() & contents.LOSSY:
            assert got[name].shape == expected.pop(name).shape
            assert_ramp(frames := got.pop(name), range(len(frames)))
        for photo, (_, colour, size) in zip(got.pop("photos"), contents.PHOTOS, strict=True) if number == 0 else ():
            np.testing.assert_allclose(photo, np.broadcast_to(colour, (*size[::-1], 3)), atol=4)
        assert_same(got, expected)
    if not tag:
        assert_holds(episodes[5], {"tokens": np.array([1, 2]), "loss_mask": np.array([False, True]), "served_step": 4})


def test_it_can_be_trained_on_served_and_written_to(path):
    store = rs.open(path)
    snapshot = store.select()
    batch = rs.Windows(store.select("id < 3"), {"action": [0, 1], "observation/lossless": [1]}).batch([7, 8])
    assert batch["action"].tolist() == [[[14, 15], [14, 15]], [[0, 1], [2, 3]]]
    assert_same(batch["observation/lossless"][0, 0], contents.EPISODES[0][0]["observation/lossless"][8])
    assert next(field for field in store.info()["fields"] if field["name"] == "action")["names"] == ["x", "y"]

    exchange = Exchange(store)
    (file,) = store.select("id = 7")._selection.value("images", 0, as_files=True)
    assert (exchange.batch(), exchange.batch(), exchange.state["step"]) == ([contents.group(file)], None, 6)
    exchange.close()

    with store.writer() as writer:
        assert writer.add({"reward": [1.0]}, source_key="first") == 0 and writer.add({"reward": [1.0]}) == 9
    store.untag("before")
    store.compact()
    assert store.verify() == [] and store.select("id < 9").fingerprint == snapshot.fingerprint


def test_saved_sampler_states_and_splits_stay_valid(tmp_path):
    snapshot = rs.open(shutil.copytree(contents.STORE, tmp_path / "store")).select("id < 5")
    assert snapshot.fingerprint == "47f8d7c02069c5aa"
    assert [snapshot.split(0.5, seed)[0].ids.tolist() for seed in range(3)] == [[0, 3, 4], [2], [0]]
