"""A snapshot with `steps=` gives what the whole one gives, at the selected steps alone."""

import itertools
import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from rollstore.query import sql
from rollstore.snapshot import selection_of
from rollstore.train.reader import Reader
from tests import reference
from tests.reference import without_full_masks
from tests.support import assert_same, cli, fill, random_store, sparse_store
from tests.train.test_tokens import IDS, PROMPT, agents

TIMED = ["observation/state", "observation/camera", "action", "reward", "extra", "note"]
THIRDS = "step % 3 != 1 and id != 2"


def runs_of(snapshot):
    """The selected steps, as an id, a start and a stop for each run."""
    found = selection_of(snapshot, may_be_empty=True).steps
    return np.stack([snapshot.ids[found.episodes], found.starts, found.stops], 1).tolist()


def label(store, episodes, seed):
    """A random `keep` that is true, false or missing. Returns the keys at which it is true."""
    rng = np.random.default_rng(seed)
    choices = [[True], [False], [True, False, None], [True, True, True, None]]
    labels = {each["id"]: rng.choice(choices[rng.integers(4)], each["length"]).tolist() for each in episodes[1:]}
    store.annotate("keep", labels)
    return {(id, step) for id, values in labels.items() for step, value in enumerate(values) if value}


def keys_of(batch, name="key"):
    return list(map(tuple, batch[name].tolist()))


def drawn(data, sampler):
    return [key for indices in sampler for key in keys_of(data.batch(indices))]


@pytest.fixture
def thirds(store):
    """A snapshot of episodes with every third step left out and one with no steps, and the selected keys."""
    lengths = [9, 1, 5, 30, 2, 14]
    fill(store, lengths[:3], group_id=0)
    fill(store, lengths[3:], group_id=1)
    keys = [(id, step) for id, length in enumerate(lengths) for step in range(length) if step % 3 != 1 and id != 2]
    return store.select(steps=THIRDS), keys


@pytest.mark.parametrize("seed", range(2))
def test_datasets_and_statistics_equal_the_reference(store, read_path, seed, monkeypatch):
    monkeypatch.setattr(sql, "_CONDENSED_ROWS", 7)
    episodes = random_store(store, seed)
    kept = {key for key in label(store, episodes, seed) if key[0] % 5 != 1}
    snapshot = read_path(store).select("id % 5 != 1", steps="keep")
    episodes = [episode for episode in episodes if episode["id"] % 5 != 1]
    assert [(id, step) for id, start, stop in runs_of(snapshot) for step in range(start, stop)] == sorted(kept)
    assert len(runs_of(snapshot)) == sum((id, step - 1) not in kept for id, step in kept)
    offsets = {"action": [-2, 0, 1], "observation/camera": [0, 2], "note": [-1]}
    for data, items in [
        (rs.Transitions(snapshot, 3, 0.5, 2, fields=TIMED), reference.transitions(episodes, TIMED, 3, 0.5, 2)),
        *((rs.Windows(snapshot, offsets, pad), reference.windows(episodes, offsets, pad)) for pad in (True, False)),
    ]:
        items = [item for item in items if tuple(item["key"]) in kept]
        indices = np.random.default_rng(seed).permutation(len(items))
        assert len(data) == len(items)
        batch = pickle.loads(pickle.dumps(data)).batch(indices - len(items))
        assert_same(without_full_masks(batch), without_full_masks(reference.batch(items, indices)))
        assert_same(data.at(batch["key"]), batch)
    for name in ("observation/state", "observation/camera", "action", "extra"):
        rows = [each[name][step] for each in episodes for id, step in kept if id == each["id"] and name in each]
        values = np.array(rows).astype(float).reshape(-1, *((3,) if "camera" in name else rows[0].shape))
        stats = snapshot.stats(name)
        np.testing.assert_allclose([stats.mean, stats.std], [values.mean(0), values.std(0)])
        np.testing.assert_allclose(stats.quantile(0.3), np.quantile(values, 0.3, axis=0))


def test_statistics_of_ragged_and_missing_entries(store):
    episodes = sparse_store(store, 3)
    kept, snapshot = label(store, episodes, 0), store.select(steps="keep")
    for name in ("observation/points", "observation/state", "boxes", "reward"):
        entries = [episodes[id][name][step] for id, step in kept if name in episodes[id]]
        join = np.concatenate if name in ("observation/points", "boxes") else np.stack
        values = join([entry for entry in entries if entry is not None]).astype(float)
        np.testing.assert_allclose(snapshot.stats(name).mean, values.mean(0))
    with pytest.raises(rs.InputError, match="lies on the scan axis"):
        snapshot.stats("scan")
    described = snapshot.info(stats=True)
    assert described["steps"] == len(kept)
    assert any(warning.startswith("scan was not examined") for warning in described["warnings"])
    assert [row["mean"] for row in described["stats"] if row["field"] == "reward"] == [snapshot.stats("reward").mean]


def test_steps_of_trimmed_episodes_in_a_bucket(bucket):
    with bucket.writer() as writer:
        for _ in range(2):
            frames = np.arange(5001).astype(np.uint8).repeat(48).reshape(-1, 4, 4, 3)
            writer.add({"action": np.arange(5000.0), "observation": frames})
    bucket.trim({1: (100, None)})
    snapshot = bucket.select(steps="step in (3, 4, 4000)")
    actions = [3, 4, 4000, 103, 104, 4100]
    assert snapshot.stats("action").mean == pytest.approx(np.mean(actions))
    assert snapshot.stats("observation").mean == pytest.approx([np.mean(np.mod(actions, 256))] * 3)
    data = rs.Transitions(snapshot)
    (indices,) = rs.EpisodeAwareSampler(data, 6, memory=1e6)
    assert data.batch(indices)["action"].tolist() == actions


def test_conditions_and_their_parameters(store):
    fill(store, [4, 6], task="why?")

    def runs(*arguments, steps):
        return runs_of(store.select(*arguments, steps=steps))

    assert selection_of(store.select()).steps is None
    assert runs(steps="step >= length - 2 and task = 'why?'") == [[0, 2, 4], [1, 4, 6]]
    assert runs("task = 'why?' and id = ? -- ?", [1, 11, 13], steps="action between ? and ?") == [[1, 1, 4]]
    assert runs(None, [np.int64(5)], steps="step = ?") == [[1, 5, 6]]
    assert runs("id = $n", {"n": 1}, steps="step < $n") == [[1, 0, 1]]
    assert runs(steps="lag(action) over (partition by id order by step) in (0, 12)") == [[0, 1, 2], [1, 3, 4]]
    assert runs("id = 1", steps="action > (select avg(action) from steps)") == [[1, 3, 6]]
    assert runs("false", steps="true") == runs(steps="step = null") == []
    assert len(rs.Transitions(store.select("false", steps="true"))) == 0
    for steps, message in [
        ("3", "true or false"),
        ((0, 3), "steps is an SQL condition"),
        ("", "steps is an SQL condition"),
        ("acton > 0", "did you mean 'action'"),
        ("step >", "syntax error"),
    ]:
        with pytest.raises(rs.QueryError, match=message):
            store.select(steps=steps)
    with pytest.raises(rs.QueryError, match="expected 1 and 1, got 1 in all"):
        store.select("id = ?", [1], steps="step = ?")


def test_what_cannot_take_steps_says_so(store, thirds, tmp_path):
    snapshot, keys = thirds
    assert f"6 episodes, {len(keys)} of 61 steps" in repr(snapshot)
    for call in (rs.Episodes, rs.Snapshot.to_datasets, rs.Snapshot.to_ray):
        with pytest.raises(rs.InputError, match="takes whole episodes"):
            call(snapshot)
    for format in ("lerobot", "minari", "atropos", "chat", "pairs", "rollstore"):
        with pytest.raises(rs.InputError, match="takes whole episodes"):
            rs.export(snapshot, tmp_path / "out", format)
    with pytest.raises(rs.InputError, match="step 1 of episode 3, which steps= does not select"):
        rs.Transitions(snapshot).at([[3, 0], [3, 1]])
    with pytest.raises(rs.InputError, match="NULL is not selected"):
        rs.Transitions(store.select(steps="false"))
    with pytest.raises(rs.InputError, match="no selected step has a value"):
        store.select(steps="false").stats("action")
    with pytest.raises(rs.InputError, match="too near an end"):
        rs.Windows(store.select(steps="step = 0"), [-1, 0], pad=False)


@pytest.mark.parametrize("memory", [None, 2000])
@pytest.mark.parametrize("pad", [True, False])
def test_an_epoch_over_ranks_with_dropped_frames(thirds, memory, pad):
    snapshot, keys = thirds
    data, options = rs.Windows(snapshot, [-1, 0], pad), {"shuffle": True, "memory": memory, "world_size": 2}
    found = [drawn(data, rs.EpisodeAwareSampler(data, 4, [0, 2, 3, 4], 3, 2, rank=rank, **options)) for rank in (0, 1)]
    wanted = [(id, step) for id, step in keys if id != 5 and 3 <= step < snapshot.lengths[id] - 2]
    assert sorted(found[0] + found[1]) == wanted


def test_reading_ahead_announces_the_selected_steps(thirds, monkeypatch):
    snapshot, keys = thirds
    announced, needs = set(), Reader.needs

    def noting(self, steps):
        announced.update((id, step) for id, start, stop in zip(*steps, strict=True) for step in range(start, stop))
        return needs(self, steps)

    monkeypatch.setattr(Reader, "needs", noting)
    list(rs.EpisodeAwareSampler(rs.Transitions(snapshot), 4, shuffle=True, memory=1e6))
    assert sorted(announced) == keys


def test_groups_mixtures_and_workers(store, thirds):
    snapshot, keys = thirds
    data = rs.Transitions(snapshot)
    batches = [keys_of(data.batch(each)) for each in rs.EpisodeAwareSampler(data, 31, by="group_id")]
    assert batches == [[key for key in keys if key[0] < 3], [key for key in keys if key[0] >= 3]]
    mixture = rs.Mixture([rs.Transitions(store.select()), data], [1, 1])
    sampler = rs.EpisodeAwareSampler(mixture, 16, drop_n_first_frames=1, shuffle=True)
    batches = list(DataLoader(mixture, batch_sampler=sampler, num_workers=1))
    found = {(id - 10**12, step) for batch in batches for id, step in keys_of(batch) if id >= 10**12}
    assert found == {key for key in keys if key[1]}
    assert_same(mixture.at(batches[0]["key"]), batches[0])


def test_a_state_belongs_to_its_steps(store, thirds):
    sampler = rs.EpisodeAwareSampler(rs.Transitions(thirds[0]), 4, shuffle=True)
    first = next(iter(sampler))
    again = rs.EpisodeAwareSampler(data := rs.Transitions(store.select(steps=f"not not ({THIRDS})")), 4, shuffle=True)
    again.load_state_dict(sampler.state_dict())
    assert sorted(keys_of(data.batch(first)) + drawn(data, again)) == thirds[1]
    one, other = (rs.EpisodeAwareSampler(rs.Transitions(store.select(steps=f"step = {at}")), 2) for at in (2, 3))
    with pytest.raises(rs.InputError, match="or other steps"):
        other.load_state_dict(one.state_dict())


def test_priorities_are_seeded_and_saved_at_their_steps(store, thirds):
    store.annotate("priority", "select episode_id, step, (episode_id = 3 and step in (4, 5))::double from steps")
    data = rs.Transitions(store.select(steps=THIRDS))
    sampler = rs.PrioritizedSampler(data, 8, alpha=1, eps=1e-12)
    assert set(drawn(data, sampler)) == {(3, 5)}
    sampler.update([[3, 5], [5, 9]], [0.0, 7.0])
    assert set(drawn(data, sampler)) == {(5, 9)}
    sampler.save()
    saved = store.sql("select episode_id, step, priority from steps where priority > 0 order by 1")
    assert [tuple(row.values()) for row in saved.to_pylist()] == [(3, 4, 1), (5, 9, 7)]


def test_clips_begin_at_selected_steps(thirds):
    snapshot, keys = thirds
    fitting = [(id, step) for id, step in keys if step + 4 < snapshot.lengths[id]]
    for only_last, wanted in ((False, set(fitting)), (True, set(dict(fitting).items()))):
        batch = rs.collate(list(itertools.islice(rs.ClipStream(snapshot, 3, 2, only_last), 600)))
        assert set(keys_of(batch)) == wanted
        assert (batch["action"] % 10 == (batch["key"][:, 1:] + torch.tensor([0, 2, 4])) % 10).all()


def test_goals_may_lie_at_any_step(store):
    fill(store, [8])
    batch = rs.Transitions(store.select(steps="step = 2"), goals=rs.Goals("observation", future=1)).batch([0] * 200)
    assert set(batch["goal"].tolist()) == set(range(3, 9))


@pytest.mark.parametrize("options", [{}, {"offsets": [-1, 0, 1], "across_episodes": True}])
def test_demonstrations(store, tmp_path, options):
    fill(store, [10, 10])
    with rs.ReplayBuffer(rs.open(tmp_path / "own", create=True), **options) as buffer:
        for step in range(5):
            buffer.add(step, step, 1.0, step + 1, False)
        batch = buffer.sample(200, demos=store.select(steps="step in (0, 4, 9)"), demo_ratio=1)
    actions = (-1 - batch["key"][:, 0]) * 10 + batch["key"][:, 1]
    assert set(actions.tolist()) == ({4, 9, 10, 14} if options else {0, 4, 9, 10, 14, 19})
    assert (batch["action"] == (actions[:, None] + torch.arange(-1, 2) if options else actions)).all()


@pytest.mark.parametrize("is_whole", [False, True])
def test_only_selected_turns_get_labels(store, is_whole):
    sequences = agents(store, 8, is_whole)
    options = {"history": "whole" if is_whole else "added", "fields": ["reward"]}
    whole, data = (rs.Tokens(store.select(steps=steps), IDS, **options) for steps in (None, "step in (1, 3)"))
    wanted = [each for each in sequences if {0.5, 1.5} & set(each["reward"])]
    assert len(data) == len(wanted) < len(whole)
    batch, expected = (each.at([sequence["key"] for sequence in wanted]) for each in (data, whole))
    expected["labels"][~torch.isin(expected["reward"], torch.tensor([0.5, 1.5]))] = -100
    assert_same(batch, expected)
    found = [index for indices in rs.TokenBudgetSampler(data, 100) for index in indices]
    assert sorted(found) == list(range(len(wanted)))


def test_only_selected_tokens_get_labels(store):
    with store.writer(PROMPT) as writer:
        for completion in ([5, 60, 7], [50], [8, 9]):
            writer.add({"prompt_ids": [1, 2], "completion_ids": completion})
    snapshot = store.select(steps="completion_ids < 10")
    batch = rs.Tokens(snapshot, IDS, packed=True, loss=IDS).batch([0, 1])
    assert batch["input_ids"].tolist() == [[1, 2, 5, 60, 7, 1, 2, 8, 9]]
    assert batch["labels"].tolist() == [[-100, -100, 5, -100, 7, -100, -100, 8, 9]]
    with pytest.raises(rs.InputError, match="neither its turns nor its tokens are steps"):
        rs.Tokens(snapshot, "prompt_ids")


def test_a_split_keeps_the_steps_and_advantages_count_only_them(store, thirds):
    snapshot, _ = thirds
    sides = snapshot.split(0.5, exact=True)
    assert sorted(run for side in sides for run in runs_of(side)) == runs_of(snapshot)
    assert all({id for id, _, _ in runs_of(side)} <= set(side.ids) for side in sides)
    found = store.select("id = 0", steps="step in (0, 2)").advantages("action", scale=False)
    assert found[0].tolist() == [-1, 0, 1, 0, 0, 0, 0, 0, 0]


def test_the_commands(store, thirds, tmp_path):
    keys, out = thirds[1], tmp_path / "steps.parquet"
    assert f"6 episodes, {len(keys)} of 61 steps" in cli("info", store.path, "--steps", THIRDS).stdout
    assert f"{len(keys)} steps" in cli("export", store.path, out, "--to", "parquet", "--steps", THIRDS).stdout
    rows = pq.read_table(out).to_pylist()
    assert [(row["episode_id"], row["step"], row["action"]) for row in rows] == [
        (id, step, id % 3 * 10 + step) for id, step in keys
    ]
    with pytest.raises(rs.InputError, match="do not make whole episodes"):
        rs.ingest(rs.open(tmp_path / "back", create=True), out)
