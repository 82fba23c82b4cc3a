"""Mistakes that users make across the API get an error that says what to do, and change nothing."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from tests.support import cli, fill


def with_writer(store, *episodes):
    with store.writer() as writer:
        for attributes in episodes:
            writer.add({"action": [1]}, **attributes)


def with_tokens(store, **fields):
    with store.writer() as writer:
        writer.add(fields)


def transitions(store, *fields):
    rs.Transitions(store.select(), fields=fields)


def with_sampler(store, **options):
    data = rs.Transitions(store.select())
    next(iter(DataLoader(data, sampler=rs.EpisodeAwareSampler(data, 2), **options)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda store: store.delete("1"), "true or false"),
        (lambda store: store.delete("length"), "true or false"),
        (lambda store: store.delete(""), "expected an SQL condition"),
        (lambda store: store.select("select id from episodes"), r"id in \(select"),
        (lambda store: store.select("id = ?", 3), "parameters are a list"),
        (lambda store: store.select("reward > 0"), "total_reward.*steps="),
        (lambda store: store.select("reward = 0"), "total_reward.*steps="),
        (lambda store: store.select("reward between 0 and 1"), "total_reward.*steps="),
        (lambda store: store.delete("abs(reward) > 1"), "total_reward.*steps="),
        (lambda store: transitions(store, "observation", "next_observation"), "by itself with 'observation'"),
        (lambda store: transitions(store, "action", "discount"), "'discount' is not stored, and comes by itself"),
        (lambda store: transitions(store, "next_action"), "no field or attribute 'next_action'"),
        (lambda store: with_tokens(store, prompt_ids=[1, 2, 3], completion_ids=[4, 5]), "{'prompt_ids': Field"),
        (lambda store: with_tokens(store, completion_ids=[4, 5], prompt_ids=[1, 2, 3]), "{'prompt_ids': Field"),
        (lambda store: store.select()[0:1], "cannot be sliced"),
        (lambda store: store.annotate("mark", {0: {"a": (1, 2)}}), "give it as a list"),
        (lambda store: with_writer(store, {"messages": [{"role": ("user",)}]}), "give it as a list"),
        (lambda store: with_writer(store, {"level": "high"}), "expected bool, integer or float"),
        (lambda store: with_sampler(store), "batch_sampler="),
        (lambda store: with_sampler(store, batch_size=None), "batch_sampler="),
        (lambda store: rs.Windows(store.select(), [0], rs.Pad(0)), "True or False"),
        (lambda store: rs.ingest(store, gym.make("CartPole-v1")), "record wraps an environment"),
        (lambda store: rs.ingest(store, store, only=1), "a list of episode numbers"),
        (lambda store: rs.ingest(store, "CartPole-v1", fields=["action"]), "a dict from name"),
        (lambda store: rs.ingest(store, "CartPole-v1", policy=lambda _: 0, workers=2), "that they can import"),
        (lambda store: rs.ReplayBuffer(store).add(0, 0, 0.0, 1, True, length=1), "is the store.s own"),
    ],
)
def test_a_mistake_is_explained(store, mistake, message):
    before = fill(store, [2, 3], level=1).fingerprint
    with pytest.raises((rs.RollstoreError, TypeError), match=message):
        mistake(store)
    assert store.select().fingerprint == before


def test_a_number_is_no_condition_for_commands_that_change_the_store(store):
    fill(store, [2, 3])
    assert "true or false" in cli("delete", store.path, "--where", 1, "--yes", code=1).stderr
    assert "true or false" in cli("annotate", store.path, "bad", "true", "--where", 1, code=1).stderr
    assert "no episode matches" in cli("delete", store.path, "--where", "id = 9", code=1).stderr
    assert len(store) == 2


def test_ids_from_snapshots_and_batches_are_taken(store):
    ids = fill(store, [2, 3]).ids
    assert store.select("id = ?", [ids[1]]).ids.tolist() == [1] and store.episode(torch.tensor(1))["id"] == 1
    assert len(store.select("id in (select unnest(?))", [ids])) == 2


def test_n_steps_need_a_reward(store):
    with store.writer() as writer:
        writer.add({"observation": np.zeros(4), "rewards": [1.0, 2, 3]})
    with pytest.raises(rs.InputError, match="did you mean 'rewards'"):
        rs.Transitions(store.select(), n_step=3)


def test_several_frame_rates_are_not_exported_as_one(store, tmp_path):
    for fps in (10, 30):
        with store.writer(facts={"fps": fps}) as writer:
            writer.add({"action": [1.0]})
    with pytest.raises(rs.InputError, match=r"several: \[10, 30\].*fps="):
        rs.export(store.select(), tmp_path / "out", "lerobot")


def test_a_vector_recorder_works_in_with(store):
    with rs.record(gym.make_vec("CartPole-v1", 2), store) as env:
        env.reset(seed=0)
        env.step(env.action_space.sample())
    assert len(store) == 2


def test_where_means_what_it_does_in_a_query(store):
    with store.writer() as writer:
        for kind, answer in [("number", "7"), ("word", "seven")]:
            writer.add({"reward": [1.0, 1.0]}, kind=kind, answer=answer)
    cli("delete", store.path, "--yes", "--where", "unnest(reward) > 0", code=1)
    cli("delete", store.path, "--yes", "--where", "kind = 'number' and answer::int > 5")
    assert store.select().ids.tolist() == [1]


def test_a_dataset_in_place_of_a_store_points_to_ingest(tmp_path):
    (tmp_path / "meta").mkdir()
    with pytest.raises(rs.StorageError, match=r"not a rollstore store.*rollstore\.ingest"):
        rs.open(tmp_path)
    with pytest.raises(rs.InputError, match="RLDS dataset"):
        rs.ingest(tmp_path / "store", tmp_path / "meta")


def test_documents_are_compared_in_sql_as_the_docs_say(store):
    turns = [{"role": "user", "content": "a b"}]
    with store.writer() as writer:
        writer.add({}, messages=turns)
    assert len(store.select("json(messages) = json(?)", [json.dumps(turns)])) == 1
    assert len(store.select("json(messages) like '%}]'")) == 1
    assert store.sql("select messages->>'$[#-1].content' as last from episodes")["last"].to_pylist() == ["a b"]
