import datetime
import json
from pathlib import Path

import lance
import numpy as np
import pytest
from torch.utils.data import DataLoader

import rollstore as rs
from tests.support import assert_holds, assert_same, cli, fill, random_store


def files(store, pattern="**/*"):
    return [path for path in Path(store.path).glob(pattern) if path.is_file()]


def noise(seed, count=20):
    return np.random.default_rng(seed).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)


def test_small_commits_leave_few_files(store):
    with store.writer() as writer:
        for number in range(200):
            writer.add({"observation": np.full((2, 8, 8), number, np.uint8), "action": [number]})
            writer.flush()
            store.annotate("mark", {number: number, number // 2: number // 2})
    for table in ("episodes", "media", "annotation_mark"):
        assert len(lance.dataset(f"{store.path}/{table}.lance").get_fragments()) < 20
        assert len(files(store, f"{table}.lance/**/*")) < 180
    assert [(e["action"][0], e["observation"][0, 0, 0], e["mark"]) for e in store.select()] == [
        (n,) * 3 for n in range(200)
    ]


def test_compaction_frees_deleted_episodes_and_their_frames_but_not_shared_ones(store):
    with store.writer() as writer:
        for seed in (0, 1, 2, 2):
            writer.add({"observation": noise(seed)})
        discarded = writer.begin()
        for frame in noise(3, 40):
            discarded.step({"observation": frame})
        discarded.discard()
    assert store.delete("id in (1, 2)") == 2
    store.compact()
    assert 2 * noise(0).nbytes < store.info()["bytes"] < 2.4 * noise(0).nbytes
    assert_same([episode["observation"] for episode in store.select()], [noise(0), noise(2)])


def test_compaction_spares_the_frames_of_an_unfinished_episode(store):
    with store.writer() as writer:
        episode = writer.begin()
        for frame in noise(0, 70):
            episode.step({"observation": frame})
        writer.add({"observation": noise(1)})
        writer.flush()
        store.delete("true")
        store.compact()
        writer.add({"observation": noise(1)})  # the writer remembers these bytes, and stores only a reference
        episode.end()
    assert_same([episode["observation"] for episode in store.select()], [noise(0, 70), noise(1)])


def test_an_open_snapshot_outlives_deletes_and_compaction_in_spawned_workers_too(store):
    random_store(store, 0)
    store.annotate("value", {1: np.ones(store.episode(1)["length"])})
    expected = list(DataLoader(rs.Transitions(store.select()), batch_size=64))
    data = rs.Transitions(store.select())
    store.delete("true")
    store.compact()
    assert_same(list(DataLoader(data, batch_size=64, num_workers=1, multiprocessing_context="spawn")), expected)
    assert_same(list(DataLoader(data, batch_size=64)), expected)
    del data
    store.compact()
    assert not files(store, "*.lance/data/*")


def test_boundaries_are_the_same_after_deletes_and_compaction(store):
    for length in (2, 7, 1, 3, 9, 3, 1):
        fill(store, [length])
    store.delete("length > 3")
    for _ in range(2):
        data = rs.Windows(store.select(), [0, 1, 2], pad=False, fields=["action"])
        assert data.batch(range(len(data)))["key"].tolist() == [[3, 0], [5, 0]]
        assert store.sql("select stop from episodes").column(0).to_pylist() == [2, 3, 6, 9, 10]
        store.compact()


def test_an_update_for_a_deleted_episode_changes_no_other(store):
    old = rs.PrioritizedSampler(rs.Transitions(fill(store, [1])), 1)
    store.delete("id = 0")
    new = rs.PrioritizedSampler(rs.Transitions(fill(store, [1])), 1)
    for sampler in old, new:
        sampler.update([[0, 0]], [9])
        sampler.save()
    assert store.select().ids.tolist() == [1]
    assert "priority" not in store.episode(1)


def test_a_tag_is_read_only_never_moves_and_outlives_other_tools_clean_up(store):
    before = fill(store, [2, 3]).fingerprint
    store.tag("run/1 é")
    store.delete("id = 0")
    store.annotate("late", {1: 1})
    store.tag("run/1 é", exist_ok=True)
    store.compact()
    table = lance.dataset(f"{store.path}/episodes.lance")
    table.cleanup_old_versions(datetime.timedelta(0), error_if_tagged_old_versions=False)
    past = rs.open(store.path, version="run/1 é")
    assert (past.select().fingerprint, past.table().count_rows(), past.episode(0)["length"]) == (before, 2, 2)
    assert "late" not in past.episode(1)
    for call in (past.writer, past.compact, lambda: past.delete("true"), lambda: past.annotate("x", {0: 1})):
        with pytest.raises(rs.InputError, match="read-only"):
            call()
    with pytest.raises(rs.InputError, match="never moves"):
        store.tag("run/1 é")
    with pytest.raises(rs.StorageError, match="did you mean 'run/1 é'"):
        rs.open(store.path, version="run/1")


@pytest.mark.parametrize("seed", range(4))
def test_the_store_follows_a_model(store, seed):
    rng, model, tags, held = np.random.default_rng(seed), {}, {}, []

    def agrees(snapshot, expected):
        assert snapshot.ids.tolist() == sorted(expected)
        for episode in snapshot:
            given = expected[episode["id"]]
            assert_holds(episode, given)
            assert all(name in given for name in ("mark", "value", "f0", "f1", "f2") if name in episode)

    for turn in range(70):
        some = [episode for episode in model if rng.random() < 0.3]
        match rng.choice(["add", "add", "add", "mark", "value", "delete", "compact", "tag", "untag", "hold", "reopen"]):
            case "add":
                with store.writer() as writer:
                    for length in rng.integers(1, 40, rng.integers(1, 4)):
                        fields = {"observation": noise(rng.integers(3), length), f"f{turn % 3}": rng.random(length)}
                        model[writer.add(fields)] = fields
            case "mark":
                marks = {episode: rng.choice([None, "a", "b"]) for episode in some}
                store.annotate("mark", marks)
                for episode, mark in marks.items():
                    model[episode] = {name: value for name, value in model[episode].items() if name != "mark"}
                    model[episode] |= {"mark": mark} if mark else {}
            case "value":
                values = {episode: rng.random(len(model[episode]["observation"])) for episode in some}
                store.annotate("value", values)
                model |= {episode: model[episode] | {"value": value} for episode, value in values.items()}
            case "delete":
                assert store.delete("id in (select unnest(?::bigint[]))", [some]) == len(some)
                model = {episode: given for episode, given in model.items() if episode not in some}
            case "compact":
                store.compact()
            case "tag":
                store.tag(f"t{turn}")
                tags[f"t{turn}"] = dict(model)
            case "untag" if tags:
                store.untag(tags.popitem()[0])
            case "hold":
                held.append((store.select(), dict(model)))
            case "reopen":
                store = rs.open(store.path)
        agrees(store.select(), model)
    store.compact()
    assert (store.tags, store.verify()) == (list(tags), [])
    for snapshot, expected in [
        *held,
        *((rs.open(store.path, version=tag).select(), then) for tag, then in tags.items()),
    ]:
        agrees(snapshot, expected)


def test_delete_says_what_it_will_remove_and_asks(store):
    fill(store, [1, 2, 3, 9])
    asked = cli("delete", store.path, "--where", "length < 9", input="n\n", code=1)
    assert "3 episodes of 4, with 6 steps: 0-2" in asked.stderr
    cli("delete", store.path, "--where", "length < 9", input="", code=1)
    assert "no episode matches" in cli("delete", store.path, "--where", "length > 9", code=1).stderr
    assert len(store) == 4
    cli("tag", store.path, "before")
    cli("delete", store.path, "--where", "id = 0", input="y\n")
    assert "deleted 2 episodes" in cli("delete", store.path, "--where", "length < 9", "--yes").stdout
    assert json.loads(cli("tag", store.path, "--format", "json").stdout) == [{"tag": "before", "episodes": 4}]
    cli("tag", store.path, "before", "--delete")
    assert "freed" in cli("compact", store.path).stdout
    assert (store.select().ids.tolist(), store.tags) == ([3], [])
