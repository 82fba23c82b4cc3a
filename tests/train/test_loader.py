import pickle

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import rollstore as rs
from tests.support import assert_same, fill, random_store, run_python


def shuffled(data, **options):
    return list(DataLoader(data, batch_size=16, shuffle=True, generator=torch.Generator().manual_seed(0), **options))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_give_the_same_batches_as_the_parent(store, method):
    random_store(store, 0)
    data = rs.Transitions(store.select(), n_step=2, frame_stack=2)
    alone = shuffled(data)
    assert_same(shuffled(data, num_workers=2, multiprocessing_context=method), alone)


def test_forked_workers_read_the_cached_path_too(store, read_path):
    random_store(store, 1)
    data = rs.Episodes(read_path(store).select())
    assert_same(shuffled(data, num_workers=2, multiprocessing_context="fork"), shuffled(data))


@pytest.mark.parametrize("collate_fn", [None, rs.collate])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(32))])
def test_a_loader_reads_each_batch_in_one_gather(store, wrap, collate_fn):
    sizes = []
    data = rs.Transitions(fill(store, [32]), transform=lambda batch: sizes.append(len(batch["key"])) or batch)
    assert [type(batch) for batch in shuffled(wrap(data), collate_fn=collate_fn)] == [dict, dict]
    assert sizes == [16, 16]


def test_a_collate_function_of_ones_own_sees_real_items_and_may_change_them(store):
    def doubled(items):
        for item in items:
            item["action"] = item["action"] * 2
        return rs.collate(items)

    (batch,) = DataLoader(rs.Transitions(fill(store, [3])), batch_size=3, collate_fn=doubled)
    assert batch["action"].tolist() == [0, 2, 4]


def test_concatenated_datasets_are_padded_and_masked(store, tmp_path):
    other = rs.open(tmp_path / "other", create=True)
    with other.writer() as writer:
        writer.add({"action": [7], "only_here": [1.5]}, task="b")
    pad = {"action": rs.Pad(-1, "left")}
    (batch,) = DataLoader(
        ConcatDataset([rs.Episodes(fill(store, [3]), pad), rs.Episodes(other.select(), pad)]), batch_size=2
    )
    assert batch["action"].tolist() == [[0, 1, 2], [-1, -1, 7]]
    assert batch["action_mask"].tolist() == [[True, True, True], [False, False, True]]
    assert batch["only_here_mask"].tolist() == [[False], [True]]
    assert batch["task"] == [None, "b"]


def test_a_dataset_pickles_as_paths_not_values(store):
    data = rs.Transitions(fill(store, [200_000]))
    data.batch([0])
    pickled = pickle.dumps(data)
    assert len(pickled) < 10_000
    assert pickle.loads(pickled)[199_999]["next_observation"] == 200_000


def test_reading_a_batch_calls_neither_lance_nor_duckdb(store):
    random_store(store, 0)
    code = """
        import sys, rollstore as rs
        snapshot = rs.open(sys.argv[1]).select("true")
        datasets = rs.Transitions(snapshot), rs.Windows(snapshot, [0, 1]), rs.Episodes(snapshot)
        seen = set()
        def note(frame, event, called):
            seen.add(f"{frame.f_globals.get('__name__')} {getattr(called, '__module__', '')}")
        [data.batch([0]) for data in datasets]  # compiling under a profiler is slow
        sys.setprofile(note)
        [data.batch([0, 1]) for data in datasets], snapshot[0]
        sys.setprofile(None)
        print(*seen)
    """
    modules = run_python(code, store.path).stdout
    assert "rollstore.read.columns" in modules
    assert not any(word in modules for word in ("lance", "duckdb", "rollstore.storage"))


def test_a_dataset_unpickles_and_reads_without_lance_or_duckdb(store, tmp_path):
    random_store(store, 0)
    store.annotate("mark", {0: "a"})
    data = rs.Episodes(store.select("true"))
    (tmp_path / "data").write_bytes(pickle.dumps(data))
    code = """
        import pathlib, pickle, sys
        data = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        print(data.batch([0])["mark"], data.snapshot[0]["mark"], {"lance", "lancedb", "duckdb"} & sys.modules.keys())
    """
    assert run_python(code, tmp_path / "data").stdout == "['a'] a set()\n"
