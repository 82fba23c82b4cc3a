import errno
import shutil

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

import rollstore as rs
from rollstore.schema.compiled import kernel
from rollstore.train.rng import permute
from tests import reference
from tests.support import assert_ramp, fill, ramp_frames, run_python


@pytest.mark.parametrize("row", [(5, 0, 3), (-1, 0, 3), (0, 10**6, 3), (0, -9, 3), (0, 2, 2**31 - 1)])
def test_a_row_that_points_outside_its_pages_is_an_error(store, row):
    column = fill(store, [3])._selection.columns["action"]
    column.rows[0] = row
    one = np.zeros(1, np.int64)
    with pytest.raises(rs.StorageError, match="outside its files"):
        column.window(one, one, np.arange(3))
    with pytest.raises(rs.StorageError, match="outside its files"):
        column.spread(one, one, 3)


def test_a_snapshot_is_fixed_and_owns_what_it_hands_out(store):
    snapshot = fill(store, [3])
    snapshot[0]["action"][:] = 9
    later = fill(store, [1])
    assert len(snapshot) == 1 and snapshot[-1]["action"].tolist() == [0, 1, 2]
    assert snapshot.fingerprint == store.select("id = 0").fingerprint != later.fingerprint
    assert repr(snapshot) == "Snapshot(1 episodes, 3 steps, fields: observation, action, reward)"


def test_a_batchs_memory_is_reused_only_once_nothing_refers_to_it(store):
    with store.writer() as writer:
        writer.add({"observation": ramp_frames(20, (256, 256, 3))})
    data = rs.Windows(store.select(), [0], channels_first=True)
    kept = [data.batch([step] * 8)["observation"][3, 0] for step in range(10)]
    places = {data.batch([19] * 8)["observation"].data_ptr() for _ in range(10)}
    assert_ramp(np.stack(kept), range(10))
    assert len(places) == 1


def test_a_second_process_compiles_no_kernel(store):
    fill(store, [3])
    code = """
        import sys, rollstore as rs
        from numba.core import event
        with event.install_recorder("numba:compile") as compiled:
            data = rs.Transitions(rs.open(sys.argv[1]).select(), n_step=2)
            data.batch(next(iter(rs.PrioritizedSampler(data, 2))))
        print(len(compiled.buffer))
    """
    run_python(code, store.path)
    assert run_python(code, store.path).stdout == "0\n"


def doubled(value):
    return 2 * value


def test_a_kernel_runs_whatever_has_become_of_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(folder := tmp_path / "numba"))
    assert kernel(doubled)(2) == 4
    for pattern, kept in (("*.nbi", 0), ("*.nbi", 40), ("*.nbc", 0), ("*.nbc", 500)):
        (path,) = folder.rglob(pattern)
        path.write_bytes(path.read_bytes()[:kept])
        assert kernel(doubled)(2) == 4
        assert (again := kernel(doubled))(2) == 4 and again.stats.cache_hits
    unused = kernel(doubled)
    shutil.rmtree(folder)
    folder.touch()  # Nothing can be written below a file, even by root.
    assert unused(2) == 4


@pytest.mark.parametrize("damage", ["torn data", "torn index", "lost index"])
def test_a_kernel_never_gets_the_code_of_another_signature(tmp_path, monkeypatch, damage):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert (kernel(doubled)(2), kernel(doubled)(1.25)) == (4, 2.5)
    (path,) = tmp_path.rglob("*.2.nbc" if damage == "torn data" else "*.nbi")
    path.write_bytes(b"")
    if damage == "lost index":
        path.unlink()
    with monkeypatch.context() as full_disk:
        full_disk.setattr(IndexDataCacheFile, "_save_data", fail)
        assert kernel(doubled)(1.25) == 2.5
    assert kernel(doubled)(1.25) == 2.5
    assert (whole := kernel(doubled))(2) == 4 and bool(whole.stats.cache_hits) == (damage == "torn data")


@pytest.mark.parametrize("total", [1, 2, 63, 64, 65, 256, 257, 10**6, 4**20, 4**20 + 1])
def test_a_shuffle_is_that_of_the_reference(total):
    rng = np.random.default_rng(total)
    key, places = int(rng.integers(2**63)), rng.integers(total, size=101)
    expected = [reference.shuffled(key, total, place) for place in places.tolist()]
    permute(key, total, places)
    assert places.tolist() == expected


def test_one_gather_copies_windows_of_every_size(store):
    rng, sizes = np.random.default_rng(0), [1, 3, 4, 7, 8, 15, 16, 31, 32, 63, 64, 65, 127, 128, 129, 257, 5000]
    fields = {f"of_{size}": rng.integers(256, size=(9, size), dtype=np.uint8) for size in sizes}
    with store.writer() as writer:
        writer.add(fields)
    for offsets in [0], [-1, 0, 1], [2, 0]:
        steps = rng.integers(9, size=20)
        batch, wanted = rs.Windows(store.select(), offsets).batch(steps), steps[:, None] + offsets
        for name, values in fields.items():
            assert np.array_equal(batch[name], values[wanted.clip(0, 8)])
            assert np.array_equal(batch[f"{name}_mask"], wanted == wanted.clip(0, 8))
