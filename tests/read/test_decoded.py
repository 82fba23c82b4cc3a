"""Decoded frames that are kept for a block: the same bytes as a direct read, decoded once, shared and let go of."""

import errno
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from rollstore import posix
from rollstore.codecs import container
from rollstore.read import announcing, decoded, faults, frames, sharing, threads
from rollstore.read.columns import ImageOptions
from rollstore.read.decoded import FrameFiles
from rollstore.snapshot import selection_of
from tests import fuzz

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other processes reach the files through /proc")
LENGTHS = np.array([70, 5, 40])
CODECS = ["lossless", "depth", "jpeg", "video", "encoded"]


def noise(codec, count, seed):
    values = np.random.default_rng(seed).integers(256, size=(count, 32, 48, 3), dtype=np.uint8)
    if codec == "encoded":
        return [frames.encoded.to_bytes(each) for each in values]
    return values[..., 0].astype(np.float32) if codec == "depth" else values


def column_of(store, codec):
    with store.writer(fields={"camera": rs.Field(codec="lossless" if codec == "depth" else codec)}) as writer:
        for seed, length in enumerate(LENGTHS):
            writer.add({"camera": noise(codec, length, seed), "action": np.arange(length)})
    return selection_of(store.select()).column("camera")


def needs(column, *runs):
    return [(column, *np.array(runs).T)]


def entries_of(*runs):
    return np.array([(episode, entry) for episode, start, stop in runs for entry in range(start, stop)]).T


@pytest.fixture
def decodes(monkeypatch):
    """How often each frame of each chunk has been decoded."""
    counts, decode = Counter(), frames._decode

    def counting(spec, chunk, slots, *rest):
        counts.update([(hash(bytes(chunk)), frame) for frame in slots])
        decode(spec, chunk, slots, *rest)

    monkeypatch.setattr(frames, "_decode", counting)
    return counts


@pytest.mark.parametrize("codec", CODECS)
def test_kept_frames_equal_direct_reads_in_every_view(store, codec):
    stored, rng, files = column_of(store, codec), np.random.default_rng(0), FrameFiles()
    views = [stored.viewed(ImageOptions(*each)) for each in ((), ((16, 20),), ((20, 16), True), (None, True))]
    for cohort, runs in enumerate([[(0, 3, 20), (0, 15, 41), (2, 7, 7)], [(0, 38, 70), (1, 0, 5)], [(0, 9, 12)]]):
        files.add(cohort, [need for view in views for need in needs(view, *runs)])
    for size in (0, 1, 3, 10, 40, 200):
        episodes = np.repeat(rng.integers(3, size=size), 3)
        entries = np.minimum(
            np.repeat(rng.integers(-1, LENGTHS[episodes[::3]]), 3) + np.tile([0, 1, 2], size), LENGTHS[episodes] - 1
        )
        for view in views:
            with files.window([0, 1, 2]).in_use():
                kept = view.at(episodes, entries)
            direct = view.at(episodes, entries)
            assert (kept.dtype, kept.shape, kept.strides) == (direct.dtype, direct.shape, direct.strides)
            assert all(map(np.array_equal, kept, direct))


@pytest.mark.parametrize("codec", CODECS)
def test_each_frame_of_a_range_is_decoded_once_and_no_other(store, codec, decodes):
    column = column_of(store, codec).viewed(ImageOptions((8, 8)))
    files, runs = FrameFiles(), [(0, 3, 50), (2, 8, 31)]
    files.add(0, needs(column, *runs))
    episodes, entries = entries_of(*runs, *runs)
    with files.window([0]).in_use():
        for batch in np.array_split(np.random.default_rng(0).permutation(len(entries)), 20):
            column.at(episodes[batch], entries[batch])
    assert list(decodes.values()) == [1] * 70


def in_child(work):
    """Run in a forked process, and give its exit code."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return child.exitcode


def read(column, window, *runs):
    with window.in_use():
        return column.at(*entries_of(*runs))


def memory_files():
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "memfd:rollstore" in os.readlink(link):
                found[link.stat().st_ino] = link.stat().st_blocks * 512
    return found


@on_linux
def test_processes_share_frames_and_one_killed_before_its_marker_leaves_nothing_wrong(store, decodes):
    column, files = column_of(store, "lossless"), FrameFiles()
    files.add(0, needs(column, (0, 0, 20), (2, 0, 20)))
    window, write = files.window([0]), posix.write_at

    def write_half(file, content, position):
        write(file, content[: len(content) // 2], position)
        os.kill(os.getpid(), signal.SIGKILL)

    def die():
        posix.write_at = write_half
        read(column, window, (2, 5, 6))

    def live():
        assert not memory_files()
        read(*pickle.loads(pickle.dumps((column, window))), (0, 5, 6))
        assert not memory_files()

    assert (in_child(die), in_child(live)) == (-signal.SIGKILL, 0)
    assert np.array_equal(read(column, window, (0, 0, 20)), noise("lossless", 70, 0)[:20])
    assert not decodes
    assert np.array_equal(read(column, window, (2, 0, 20)), noise("lossless", 40, 2)[:20])


@on_linux
def test_a_file_serves_a_later_cohort_only_when_nobody_uses_it(store):
    column, files, expected = column_of(store, "lossless"), FrameFiles(), noise("lossless", 70, 0)
    windows, before, most = [], len(memory_files()), 0
    for cohort in range(14):
        files.add(cohort, needs(column, (0, 5 * cohort, 5 * cohort + 5)))
        windows.append(files.window(range(max(cohort - 2, 0), cohort + 1)))
        if cohort == 1:  # One is held as by a thread, and one as by another process.
            elsewhere = windows[1].addresses[1]._replace(process="self")
            held = [windows[1].open([0])[0], sharing.reach(elsewhere)]
        read(column, windows[-1], (0, 5 * cohort, 5 * cohort + 1))
        most = max(most, len(memory_files()) - before)
    assert most == 3 + 2 + len(held) == len({each.inode for window in windows for each in window.addresses})
    for cohort, (file, address) in enumerate(zip(held, windows[1].addresses, strict=True)):
        size = 5 * column.frame_bytes
        assert file.read(address.size - size, size) == expected[5 * cohort :][:5].tobytes()

    def read_all():
        assert all(np.array_equal(read(column, window, (0, 0, 70)), expected) for window in windows)

    assert in_child(read_all) == 0
    read_all()
    files.close()
    del held, file
    assert len(memory_files()) == before
    read_all()


@on_linux
@pytest.mark.parametrize("is_in_use", [False, True])
def test_an_idle_workers_map_holds_no_memory_after_the_pass(store, is_in_use):
    column, files = column_of(store, "lossless"), FrameFiles()
    files.add(0, needs(column, (1, 0, 5)))
    read(column, window := files.window([0]), (1, 0, 5))
    (address,) = window.addresses
    with open(f"/proc/self/fd/{address.descriptor}", "rb") as watched:
        held = [sharing.reach(address._replace(process="self"))][:is_in_use]
        files.close()
        assert os.fstat(watched.fileno()).st_size == is_in_use * address.size
        held.clear()
        assert os.fstat(watched.fileno()).st_blocks == 0


@on_linux
def test_files_are_few_and_empty_when_nobody_reads(store):
    column, files, before = column_of(store, "lossless"), FrameFiles(), memory_files()
    for cohort in range(200):
        files.add(cohort, needs(column, (0, 0, 70)))
        files.window([cohort])
    sizes = [size for inode, size in memory_files().items() if inode not in before]
    assert len(sizes) <= decoded.OPEN_FILES + 1 and max(sizes) < 70 * column.frame_bytes


def test_threads_read_rightly_while_files_change_hands(store):
    column, files, expected = column_of(store, "lossless"), FrameFiles(), noise("lossless", 70, 0)

    def check(window, start):
        return np.array_equal(read(column, window, (0, start, start + 9)), expected[start : start + 9])

    with ThreadPoolExecutor(4) as pool:
        checks = []
        for cohort, start in enumerate(np.random.default_rng(0).integers(60, size=150).tolist()):
            files.add(cohort, needs(column, (0, start, start + 10)))
            window = files.window(range(max(cohort - 2, 0), cohort + 1))
            checks += [pool.submit(check, window, start) for _ in range(3)]
            checks[max(len(checks) - 12, 0)].result()
        files.close()
    assert all(each.result() for each in checks)


@pytest.mark.parametrize("call", ["memory_file", "write_at"])
def test_frames_are_decoded_directly_where_they_cannot_be_kept(store, monkeypatch, call):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "full")

    column, files = column_of(store, "lossless"), FrameFiles()
    files.add(0, needs(column, (1, 0, 5)))
    if call == "write_at":
        files.window([0])
    monkeypatch.setattr(posix, call, refuse)
    assert np.array_equal(read(column, files.window([0]), (1, 0, 5)), noise("lossless", 5, 1))


@pytest.mark.parametrize("codec", ["lossless", "jpeg", "video"])
def test_a_damaged_frame_fails_only_the_batches_that_ask_for_it(tmp_path, codec):
    chunk = fuzz.Chunk(tmp_path / "store", codec, lambda seed: noise(codec, 6, seed))
    column, files, whole = selection_of(chunk.store.select()).column("camera"), FrameFiles(), memoryview(chunk.chunk)
    expected = column.run(0, 0, 5)
    # The size of a video's last packet, or else the last frame's first bytes.
    position = container.bounds(whole, 1)[1] - 12 if codec == "video" else container.bounds(whole, 5)[0]
    chunk.put(fuzz.spliced(chunk.chunk, position, b"\x7f" * 4))
    files.add(0, needs(column, (0, 0, 6)))
    assert np.array_equal(read(column, files.window([0]), (0, 0, 5)), expected)
    with pytest.raises(rs.StorageError) as direct:
        column.run(0, 4, 6)
    with pytest.raises(rs.StorageError, match=re.escape(str(direct.value).partition(" at 0x")[0])):
        read(column, files.window([0]), (0, 4, 6))


def test_what_came_from_a_faulted_map_is_not_kept(store, monkeypatch):
    column, files = column_of(store, "lossless"), FrameFiles()
    files.add(0, needs(column, (1, 0, 5)))
    window = files.window([0])
    column.pages.map()
    monkeypatch.setattr(faults, "happened", ["a file"])
    for file in column.pages.files.values():
        monkeypatch.setattr(file, "faulted", True)
    read(column, window, (1, 0, 5))
    (row,) = window.find(column, column.bases[1:2])[1]
    assert window.open([0])[0].read(row[decoded.MARKERS], 5) == bytes(5)


@pytest.mark.parametrize("large", [0, 1 << 30])
@pytest.mark.parametrize("codec", CODECS)
def test_the_announced_bytes_are_enough_to_decode_the_frames(store, monkeypatch, codec, large):
    column, ranges, runs = column_of(store, codec), [], [(0, 13, 15), (0, 14, 16), (1, 0, 5), (2, 38, 40), (2, 3, 3)]
    monkeypatch.setattr(announcing, "LARGE_BYTES", large)
    monkeypatch.setattr(announcing, "_TABLE_BYTES", 2048)
    monkeypatch.setattr(column.pages, "announce", ranges.extend)
    column.announce(*np.array(runs).T)
    column.announce(*np.zeros((3, 0), np.int64))
    expected, stored = column.at(*entries_of(*runs)), sum(page.size for page in column.pages.pages)
    (file,) = column.pages.files.values()
    content = np.zeros_like(file.bytes)
    for _, position, size in ranges:
        content[position : position + size] = file.bytes[position : position + size]
    for page in column.pages.pages:
        content[page.ends :][: 8 * page.entries] = file.bytes[page.ends :][: 8 * page.entries]
    monkeypatch.setattr(file, "bytes", content)
    assert all(map(np.array_equal, column.at(*entries_of(*runs)), expected))
    assert sum(size for *_, size in ranges) <= stored * (1.01 if large else 0.3)


@pytest.mark.parametrize("codec", ["lossless", "video"])
def test_clips_that_share_a_chunk_are_kept_apart(store, codec):
    whole, files = column_of(store, codec), FrameFiles()
    clips = whole.clips[[0, 0, 0]] + np.array([[0, 0, 9], [0, 0, 2], [0, 0, 20]], np.int32)
    column = frames.FrameColumn(
        whole.spec, np.array([0, 8]), np.array([8, 14]), np.array([0, 8, 18]), clips, whole.pages
    )
    files.add(0, needs(column, (0, 0, 8), (1, 0, 14)))
    kept = read(column, files.window([0]), (1, 0, 14), (0, 0, 8))
    assert np.array_equal(kept, whole.at(*entries_of((0, 2, 12), (0, 20, 24), (0, 9, 17))))


@on_linux
def test_a_file_of_another_device_with_the_same_numbers_is_left_alone():
    """PyTorch passes batches as nameless files in /dev/shm, whose inodes are numbered apart from memory files'."""
    own = sharing.SharedFiles().take(64, b"")
    with tempfile.TemporaryFile(buffering=0) as other:
        other.write(bytes(64))
        numbers = {"descriptor": other.fileno(), "inode": os.fstat(other.fileno()).st_ino}
        assert sharing.reach(own.address._replace(process="self", **numbers)) is None
        assert os.fstat(other.fileno()).st_size == 64


def test_no_task_runs_on_after_another_has_failed(monkeypatch):
    """Copies go to bare addresses, in a batch that is freed with the error."""
    monkeypatch.setattr(threads, "_cores", lambda: 3)
    begun, ended = threading.Barrier(3), []

    def task():
        begun.wait(30)
        if threading.current_thread() is first:
            raise MemoryError
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.1)
            ended.append(True)

    with ThreadPoolExecutor(1) as failing, ThreadPoolExecutor(1) as slow:
        first, pools = failing.submit(threading.current_thread).result(), iter([failing, slow])
        monkeypatch.setattr(threads, "_pool", pools.__next__)
        with pytest.raises(MemoryError):
            threads.run_all([task] * 3, True)
        assert ended == [True]
