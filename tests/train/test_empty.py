"""A selection with no episodes is an empty epoch, or else a clear error."""

import pickle
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from tests.support import fill

DATASETS = [
    lambda snapshot: rs.Transitions(snapshot, n_step=3, fields=["action", "advantage"]),
    lambda snapshot: rs.Windows(snapshot, {"action": [0, 0.1]}, pad=False, unit="seconds"),
    lambda snapshot: rs.Episodes(snapshot, pad={"action": 1}, packed=True),
    lambda snapshot: rs.Tokens(snapshot, ["prompt_ids", "completion_ids"], packed=True),
]


@pytest.fixture(params=["new store", "no match"])
def nothing(request, store):
    if request.param == "no match":
        fill(store, [2, 3])
    return store.select("length > 3")


@pytest.mark.parametrize("make", DATASETS)
def test_a_dataset_has_no_items(nothing, make):
    data = pickle.loads(pickle.dumps(make(nothing)))
    assert len(data) == 0 and list(data) == list(DataLoader(data, 4)) == [] and "0 items" in repr(data)
    with pytest.raises(IndexError, match="dataset of 0"):
        data.batch([0])
    with pytest.raises(rs.InputError, match="no episode 0"):
        data.at([[0, 0]])


@pytest.mark.parametrize(
    "make",
    [
        lambda data: rs.EpisodeAwareSampler(data, 4, shuffle=True, last="wrap"),
        lambda data: rs.EpisodeAwareSampler(data, 4, last="drop", by="group_id", memory=1e6),
        lambda data: rs.TokenBudgetSampler(data, 100, by="group_id", rank=1, world_size=2),
    ],
)
@pytest.mark.parametrize("dataset", DATASETS[2:])
def test_a_sampler_yields_nothing(nothing, dataset, make):
    data = dataset(nothing)
    sampler = make(data)
    minibatches = rs.MiniBatchIterator(DataLoader(data, batch_sampler=sampler), 2, 2)
    assert len(minibatches) == 0 and list(minibatches) == list(minibatches) == []
    resumed = make(data)
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == [] and resumed.state_dict()["epoch"] == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda snapshot: rs.PrioritizedSampler(rs.Transitions(snapshot), 4),
        lambda snapshot: rs.ClipStream(snapshot, 1),
        lambda snapshot: rs.Mixture([rs.Episodes(snapshot)]),
        lambda snapshot: snapshot.stats("length"),
    ],
)
def test_what_needs_episodes_says_so(nothing, make):
    with pytest.raises(rs.InputError, match=r"is empty|no selected episode"):
        make(nothing)


def test_a_rank_does_not_skip_an_epoch_on_its_own(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        data = rs.Episodes(store.select())
        assert list(rs.EpisodeAwareSampler(data, 4)) == []
        with pytest.raises(rs.InputError, match="waiting for ever"):
            rs.EpisodeAwareSampler(data, 4, world_size=2)
    finally:
        torch.distributed.destroy_process_group()
