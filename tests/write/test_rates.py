import json
import re

import numpy as np
import pytest

import rollstore as rs
from rollstore.snapshot import selection_of
from tests.support import add_variant_as_released, ramp_frames

STEPS = {"action": np.arange(9), "observation": np.arange(10.0)}


def rates(store):
    return [None if np.isnan(rate) else rate for rate in selection_of(store.select()).rates.tolist()]


def filled(store, *each):
    store = store if isinstance(store, rs.Store) else rs.open(store, create=True)
    for fps in each:
        with store.writer(facts={"fps": fps}) as writer:
            writer.add(STEPS)
    return store


def test_only_an_episode_of_another_rate_gets_the_attribute(store):
    assert "fps" not in [field["name"] for field in filled(store, 30, 30.0).info()["fields"]]
    assert len(store.select("fps = 30")) == 2
    filled(store, 29.97, 30)
    with store.writer(facts={"fps": 10}) as writer:
        writer.add(STEPS, fps=15)
        writer.add(STEPS)
    assert rates(store) == [30, 30, 29.97, 30, 15, 10]
    assert store.facts == {"fps": 30, "variants": [{"fps": 29.97}, {"fps": 10}]}
    assert store.sql("select fps from episodes order by id")["fps"].to_pylist() == rates(store)
    assert (store.select("fps = 30").ids.tolist(), store.verify()) == ([0, 1, 3], [])


def test_info_gives_the_rate_of_episodes_that_agree(store):
    filled(store, 30, 10)
    assert [store.select(where).info()["fields"][0]["rate"] for where in ("id = 0", "id = 1", "true")] == [30, 10, None]


def test_writers_that_are_open_together_keep_their_rates(store):
    with store.writer(facts={"fps": 30}) as fast, store.writer(facts={"fps": 10}) as slow:
        ids = [writer.add(STEPS) for writer in (slow, fast, slow, fast)]
    assert [rates(store)[sorted(ids).index(id)] for id in ids] == [10, 30, 10, 30]


def test_batches_hold_the_automatic_attribute_only_if_asked(store, tmp_path):
    one, two = filled(tmp_path / "one", 30).select(), filled(store, 30, 10).select()
    for make in (rs.Transitions, rs.Episodes, lambda snapshot: rs.Windows(snapshot, [0, 1])):
        assert make(two).batch([0]).keys() == make(one).batch([0]).keys()
    assert rs.Episodes(two, fields=["fps"]).batch([1])["fps"].tolist() == [10]


def test_a_users_own_column_of_that_name_keeps_its_meaning(store, tmp_path):
    with store.writer(facts={"fps": 30}) as writer:
        writer.add(STEPS, fps=15)
    assert rates(filled(store, 12.5)) == [15, 12.5]
    assert rs.Transitions(store.select()).batch([0])["fps"].tolist() == [15]
    other = rs.open(tmp_path / "other", create=True)
    with other.writer(facts={"fps": 30}) as writer:
        writer.add(STEPS, fps="smooth")
    assert rates(filled(other, 10)) == [None, None]


def test_merges_keep_each_episodes_rate(store, tmp_path):
    rs.ingest(filled(store, 10), filled(tmp_path / "mixed", 30, 10, 5))
    assert rates(store) == [10, 30, 10, 5]
    rs.export(store.select("id != 1"), tmp_path / "copy", "rollstore")
    assert rates(rs.open(tmp_path / "copy")) == [10, 10, 5]


def test_rates_that_an_earlier_release_mixed_stay_unknown_until_annotated(store, tmp_path):
    add_variant_as_released(filled(store, 30), 10)
    assert rates(filled(store, 10, 30)) == [None, None, 10, 30]
    with pytest.raises(rs.InputError, match=r"episode 0.*several: \[10, 30\].*annotate fps"):
        rs.export(store.select(), tmp_path / "out", "lerobot")
    store.annotate("fps", {0: 30})
    assert rates(store) == [30, None, 10, 30]
    rs.ingest(merged := filled(tmp_path / "merged", 30), store)
    assert rates(merged)[1:] == [30, None, 10, 30]


def test_an_export_takes_the_rate_of_its_episodes_and_an_import_keeps_it(store, tmp_path):
    rs.export(filled(store, 30, 10).select("id = 1"), tmp_path / "out", "lerobot")
    assert json.loads((tmp_path / "out/meta/info.json").read_text())["fps"] == 10
    rs.ingest(store, tmp_path / "out")
    assert rates(store) == [30, 10, 10]


def test_workers_give_the_rate_of_their_environment(store):
    with store.writer(facts={"fps": 30}) as writer:
        writer.add({"reward": [1.0]})
    rs.ingest(store, "CartPole-v1", episodes=4, seed=0, workers=2)
    assert rates(store) == [30, 50, 50, 50, 50]


def test_lerobot_datasets_of_several_rates_share_a_store(store, tmp_path):
    for fps in (30, 10):
        with rs.open(tmp_path / f"{fps}", create=True).writer(facts={"fps": fps}) as writer:
            writer.add(STEPS | {"camera": ramp_frames(9)})
        rs.export(rs.open(tmp_path / f"{fps}").select(), tmp_path / f"dataset-{fps}", "lerobot")
    assert [rs.ingest(store, tmp_path / f"dataset-{fps}").episodes for fps in (30, 10, 10)] == [1, 1, 0]
    assert rates(store) == [30, 10]
    assert rs.Windows(store.select(), {"action": [0.2]}, unit="seconds").batch([0, 9])["action"].tolist() == [[6], [2]]
    with pytest.raises(rs.InputError, match=r"several: \[10, 30\]"):
        rs.export(store.select(), tmp_path / "both", "lerobot")
    notes = rs.export(store.select("fps = 10"), tmp_path / "slow", "lerobot").notes
    assert (json.loads((tmp_path / "slow/meta/info.json").read_text())["fps"], dict(notes)) == (10, {})


def test_every_episode_has_the_automatic_attribute(store):
    snapshot = filled(store, 30, 10).select()
    batch = rs.Episodes(snapshot, fields=["fps"]).batch([0, 1])
    assert batch["fps"].tolist() == [30, 10] and "fps_mask" not in batch
    assert rs.Transitions(store.select("id = 0"), fields=["fps"]).batch([0])["fps"].tolist() == [30]
    assert snapshot.stats("fps").mean == 20
    with rs.ReplayBuffer(store, fields=["fps"], seed=0) as replay:
        assert set(replay.sample(64)["fps"].tolist()) == {30, 10}


@pytest.mark.parametrize("remedy", [r"store\.writer\(.*?\)\.close\(\)", r"store\.annotate\(.*?\)"])
def test_each_remedy_for_an_unknown_rate_mends_every_episode(store, remedy):
    with store.writer() as writer:
        writer.add(STEPS)
        writer.add(STEPS)
    with pytest.raises(rs.InputError, match="needs the frame rate") as raised:
        rs.Windows(store.select(), {"action": [0.1]}, unit="seconds")
    eval(re.search(remedy, str(raised.value))[0].replace("CONDITION", "true"), {"store": store})
    assert rs.Windows(store.select(), {"action": [0.1]}, unit="seconds").batch([0, 9])["action"].tolist() == [[3], [3]]


def test_a_writer_without_episodes_adds_only_new_facts_and_only_if_it_ends_well(store):
    with pytest.raises(KeyError), store.writer(facts={"fps": 5}):
        raise KeyError
    assert store.facts == {}
    filled(store, 30)
    with pytest.warns(UserWarning, match="another value of the fact 'fps'"):
        store.writer(facts={"fps": 10, "robot": "arm"}).close()
    assert (store.facts, rates(store), store.verify()) == ({"fps": 30, "robot": "arm"}, [30], [])
