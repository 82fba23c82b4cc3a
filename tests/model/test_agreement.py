"""Snapshots and annotations mean the same wherever they are read."""

import numpy as np
import pytest

import rollstore as rs
from tests.support import assert_same, fill


def annotate_steps(store, name, value, condition):
    store.annotate(name, f"select episode_id, step, {value} from steps where {condition}")


@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_export_holds_the_values_of_its_snapshot(store, tmp_path, is_deleted):
    fill(store, [2, 3])
    store.annotate("score", {0: 0.5})
    snapshot = store.select()
    store.annotate("reward", {0: [9.0, 9.0]})
    store.annotate("score", {0: None, 1: 9.0})
    if is_deleted:
        store.delete("id = 0")
        store.compact()
    rs.export(snapshot, tmp_path / "copy", "rollstore")
    copied = [(each["reward"].tolist(), each.get("score")) for each in rs.open(tmp_path / "copy").select()]
    assert copied == [([1, 1], 0.5), ([1, 1, 1], None)]


def test_a_refreshed_buffer_shows_annotations(store):
    fill(store, [2, 2])
    with rs.ReplayBuffer(store, 100) as buffer:
        assert buffer.sample(32)["reward"].tolist() == [1] * 32
        store.annotate("reward", "select episode_id, step, -1.0 from steps")
        store.annotate("terminated", {1: True})
        buffer.refresh()
        batch = buffer.sample(32)
        assert batch["reward"].tolist() == [-1] * 32
        assert batch["terminated"].tolist() == [key == [1, 1] for key in batch["key"].tolist()]
        assert batch["terminated"].any()

        store.annotate("reward", {0: None, 1: None})
        buffer.refresh()
        assert buffer.sample(32)["reward"].tolist() == [1] * 32


@pytest.mark.parametrize(
    ("name", "first", "second", "halfway", "whole"),
    [
        ("stage", "1.0", "2.0", np.repeat([1, np.nan], 3), np.repeat([1.0, 2.0], 3)),
        ("stage", "'a'", "'b'", ["a"] * 3 + [""] * 3, ["a"] * 3 + ["b"] * 3),
        ("reward", "5.0", "6.0", np.repeat([5.0, 1.0], 3), np.repeat([5.0, 6.0], 3)),
        ("observation", "7", "8", np.array([7, 7, 7, 3, 4, 5, 6]), np.array([7, 7, 7, 8, 8, 8, 6])),
    ],
    ids=["numbers", "text", "recorded", "observations"],
)
def test_annotating_some_steps_leaves_the_others(store, name, first, second, halfway, whole):
    fill(store, [6])
    annotate_steps(store, name, first, "step <= 2")
    assert_same(store.episode(0)[name], halfway)
    annotate_steps(store, name, second, "step >= 3")
    assert_same(store.episode(0)[name], whole)


@pytest.mark.parametrize("final", [False, True])
def test_an_annotation_named_as_an_observation_is_one(store, final):
    with store.writer() as writer:
        writer.add({"observation/position": np.zeros(3 + final), "reward": np.ones(3)})
    store.annotate("observation/state", {0: np.arange(3.0 + final)})
    batch = rs.Transitions(store.select()).batch([0, 1])
    assert (batch["observation/state"].tolist(), batch["next_observation/state"].tolist()) == ([0, 1], [1, 2])


@pytest.mark.parametrize("by_another", [False, True])
def test_a_source_key_is_stored_again_after_its_episode_is_deleted(store, by_another):
    with store.writer() as writer:
        dead = writer.add({"reward": [1.0]}, source_key="key")
        writer.flush()
        (rs.open(store.path) if by_another else store).delete("true")
        again = writer.add({"reward": [2.0]}, source_key="key")
        assert writer.add({"reward": [3.0]}, source_key="key") == again != dead
    assert [(each["id"], each["reward"].tolist()) for each in store.select()] == [(again, [2])]


def test_priorities_saved_on_a_tag_are_resumed(store):
    def sampler_on_tag():
        data = rs.Transitions(rs.open(store.path, version="run").select())
        return data, rs.PrioritizedSampler(data, 64, alpha=1, beta=1, eps=0, num_samples_per_epoch=64)

    fill(store, [2])
    store.annotate("priority", {0: [2.0, 2.0]})
    store.tag("run")
    _, sampler = sampler_on_tag()
    sampler.update([[0, 0], [0, 1]], [1.0, 4.0])
    sampler.save()

    data, resumed = sampler_on_tag()
    batch = data.batch(next(iter(resumed)))
    assert set(zip(batch["key"][:, 1].tolist(), batch["weight"].tolist(), strict=True)) == {(0, 1), (1, 0.25)}
    now, tagged = store.episode(0), data.snapshot[0]
    assert now["priority"].tolist() == tagged["priority"].tolist() == [2, 2] and now.keys() == tagged.keys()

    store.untag("run")
    store.tag("run")
    data, afresh = sampler_on_tag()
    assert set(data.batch(next(iter(afresh)))["weight"].tolist()) == {1}


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch.__iadd__([5, 6]),
        lambda batch: batch.append(7),
        lambda batch: batch.reverse(),
        lambda batch: batch.pop(),
        lambda batch: batch.__setitem__(0, 7),
    ],
    ids=["+=", "append", "reverse", "pop", "item"],
)
def test_a_batch_that_is_changed_in_place_reads_the_rows_that_it_lists(store, change):
    data = rs.Transitions(fill(store, [8]))
    batch, expected = next(iter(rs.EpisodeAwareSampler(data, 3))), [0, 1, 2]
    change(batch)
    change(expected)
    assert data.batch(batch)["action"].tolist() == list(batch) == expected


def test_annotating_some_observations_costs_no_transition(store):
    with store.writer() as writer:
        for _ in range(2):
            writer.add({"observation/position": np.zeros(3), "reward": np.ones(2)})
    store.annotate("observation/state", {0: np.ones(3)})
    annotate_steps(store, "observation/state", "5.0", "episode_id = 1 and step = 0")
    assert_same(store.episode(1)["observation/state"], np.array([5, np.nan]))
    data = rs.Transitions(store.select())
    assert len(data) == 4
    assert data.batch(range(4))["next_observation/state_mask"].tolist() == [True, True, True, False]
