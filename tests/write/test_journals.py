"""Open episodes survive a crash, and never make a step wait."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs
from rollstore import posix
from rollstore.codecs import lossless
from rollstore.storage.appender import Appender, Stager
from rollstore.storage.backends.folder import Folder
from rollstore.storage.records import RecordFile
from rollstore.write import pipeline, recovery, spiller, tracks
from rollstore.write.sink import Sink
from rollstore.write.writer import Writer
from tests import soak
from tests.environments import Ticking
from tests.support import command, environment, run_python


def journals(store):
    return sorted(path for path in Path(store.path).glob("_rollstore/open/*/*") if path.name != "lock")


def said(store, words):
    """How many journals have these words."""
    return sum(words in path.read_bytes() for path in journals(store) if path.suffix == ".journal")


def as_after_a_crash(store):
    """A copy has the files as they are, and nobody holds their locks. It is made again if they changed meanwhile."""
    folder = Folder(store.path)
    while True:
        before = folder.files()
        with contextlib.suppress(shutil.Error):
            copy = shutil.copytree(store.path, f"{store.path}-{time.monotonic_ns()}")
            if folder.files() == before:
                return copy


def recovered(store):
    return rs.open(as_after_a_crash(store))


def record(writer, steps, key="run", **attributes):
    episode = writer.begin(run=key, **attributes)
    for step in range(steps):
        soak.take_step(episode, key, step)
    return episode


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_episode_comes_back_up_to_its_last_flush(store):
    with store.writer(soak.FIELDS, facts={"fps": 30}, flush_seconds=3600) as writer:
        writer.add({"reward": [1.0]}, terminated=True)
        episode = record(writer, 50, metadata={"by": "me"}, goal=np.ones(3))
        writer.flush()
        soak.take_step(episode, "run", 50)
        copy = recovered(store)
        assert len(rs.open(store.path)) == 1, "a live writer keeps its episode"
    soak.check(found := copy.episode(episode.id))
    assert (found["length"], found["terminated"], found["truncated"], found["total_reward"]) == (50, False, False, 50)
    assert (found["metadata"], found["goal"].tolist(), copy.facts) == ({"by": "me"}, [1, 1, 1], {"fps": 30})
    assert copy.sql("select interrupted from episodes order by id")[0].to_pylist() == [False, True]
    assert copy.verify() == [] == journals(copy) and len(rs.open(copy.path)) == 2
    assert store.sql("select length, interrupted from episodes where id = 1").to_pylist() == [
        {"length": 51, "interrupted": False}
    ]
    assert not list(Path(store.path).glob("_rollstore/open/*"))


def test_video_keeps_its_quality_and_its_chunks_however_often_it_is_flushed(tmp_path):
    frames = np.random.default_rng(0).integers(255, size=(130, 32, 32, 3), dtype=np.uint8)
    read = []
    for name, is_flushed in (("often", True), ("never", False)):
        store = rs.open(tmp_path / name, create=True)
        with store.writer({"camera": rs.Field(codec="video", quality=20)}, flush_seconds=3600) as writer:
            episode = writer.begin()
            for at, frame in enumerate(frames):
                episode.step({"camera": frame})
                if is_flushed and at % 3 == 0:
                    writer.flush()
            read += [recovered(store).episode(0)["camera"]] if is_flushed else []
        read.append(store.episode(0)["camera"])
    assert np.array_equal(read[0], read[1]) and np.array_equal(read[1], read[2])


def test_discard_leaves_nothing(store):
    with store.writer(soak.FIELDS) as writer:
        before = store.info()
        episode = record(writer, 100)
        writer.flush()
        assert journals(store)
        episode.discard()
        assert not journals(store) and not len(recovered(store))
    assert store.info()["fields"] == before["fields"] and store.info()["format_version"] == 1
    assert not list(Path(store.path).glob("media.lance/data/*"))


def test_an_ended_episode_whose_commit_is_held_up_comes_back_whole(store):
    with store.writer(soak.FIELDS, flush_seconds=0.1) as writer:
        record(writer, 3).end()
        episode = record(writer, 40)
        writer.flush()
        with store._database.folder.lock():
            episode.end(terminated=True, grade="good")
            wait_for(lambda: said(store, b'"ended":true'))
            copy = as_after_a_crash(store)
    found = rs.open(copy).episode(episode.id)
    assert (found["length"], found["terminated"], found["grade"], "interrupted" in found) == (40, True, "good", False)


def test_a_journal_that_outlives_its_commit_neither_doubles_nor_undeletes(store):
    with store.writer(soak.FIELDS) as writer:
        record(writer, 5)
        writer.flush()
        kept = Path(as_after_a_crash(store), "_rollstore/open")
    for deleted in (0, 1):
        shutil.copytree(kept, f"{store.path}/_rollstore/open", dirs_exist_ok=True)
        assert not deleted or store.delete("true")
        assert len(rs.open(store.path)) == 1 - deleted and not journals(store)


def test_an_interrupted_run_can_be_recorded_again_under_its_source_key(store):
    with store.writer(soak.FIELDS) as writer:
        record(writer, 5, source_key="demo")
        writer.flush()
        copy = recovered(store)
    with copy.writer(soak.FIELDS) as writer:
        record(writer, 9, source_key="demo").end()
    assert [(each["source_key"], each["length"]) for each in copy.select()] == [
        ("demo (interrupted, episode 0)", 5),
        ("demo", 9),
    ]


@pytest.mark.parametrize("harm", ["cut", "flipped"])
def test_a_harmed_journal_gives_an_earlier_flush_and_never_a_wrong_value(store, harm):
    with store.writer(soak.FIELDS, flush_seconds=3600) as writer:
        episode, sizes = writer.begin(run="run"), []
        for step in range(12):
            soak.take_step(episode, "run", step)
            writer.flush()
            sizes.append(next(path for path in journals(store) if path.suffix == ".journal").stat().st_size)
        for size in np.random.default_rng(0).integers(sizes[-1], size=8).tolist():
            (path,) = Path(copy := as_after_a_crash(store)).glob("_rollstore/open/*/*.journal")
            content = bytearray(path.read_bytes())
            content[size] ^= 1
            path.write_bytes(content[:size] if harm == "cut" else content)
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                found = list(rs.open(copy).select())
            assert sum(each["length"] for each in found) == sum(each <= size for each in sizes)
            assert all(soak.check(each) is None for each in found)
            assert any("is damaged at byte" in str(each.message) for each in warned) == (harm == "flipped")


def test_an_episode_that_no_longer_fits_stays_in_its_journal_with_a_warning(store):
    with store.writer() as writer:
        writer.begin().step({"action": [1, 2]})
        writer.flush()
        kept = Path(as_after_a_crash(store), "_rollstore/open")
        with store.writer() as other:
            other.add({"action": ["left"]})
        with pytest.raises(rs.InputError, match="unfinished episode 0 was not stored"):
            writer.close()
    shutil.copytree(kept, f"{store.path}/_rollstore/open", dirs_exist_ok=True)
    with pytest.warns(UserWarning, match=r"episode 0, which was open at a crash, cannot be stored.*0\.journal"):
        assert len(rs.open(store.path)) == 1
    assert journals(store)


def test_opening_does_not_hang_on_a_suspended_writer(store, monkeypatch):
    monkeypatch.setattr(recovery, "PATIENCE_SECONDS", 0.05)
    with store.writer() as writer:
        writer.begin().step({"action": 1})
        writer.flush()
        path = as_after_a_crash(store)
    with open(f"{path}/_rollstore/commit.lock") as lock:
        posix.lock(lock.fileno())
        with pytest.warns(UserWarning, match="a process holds the store's lock"):
            assert len(rs.open(path)) == 0
    assert len(rs.open(path)) == 1


def test_the_recorder_keeps_its_open_episodes_with_their_infos(store):
    with rs.record(gym.vector.SyncVectorEnv([Ticking] * 2), store, infos=True) as env:
        env.reset(seed=0)
        for _ in range(7):
            env.step(np.zeros(2, np.int64))
        env.flush()
        copy = recovered(store)
    for found, closed in zip(copy.select(), store.select(), strict=True):
        assert found.pop("interrupted") and found["observation"][:, 0].tolist() == list(range(8))
        assert found["info/count"].tolist() == list(range(8)) and found["metadata"] == {"info/rare": {"3": "three"}}
        np.testing.assert_equal(found | {"created_at": 0}, closed | {"created_at": 0})


def test_a_replay_buffer_goes_on_with_the_steps_of_its_unfinished_episode(store):
    frames = np.random.default_rng(0).integers(255, size=(41, 16, 16, 3), dtype=np.uint8)
    with rs.ReplayBuffer(store) as replay:
        for step in range(40):
            replay.add(frames[step], step, 1.0, frames[step + 1], False)
            if step % 10 == 9:
                replay.flush()
        copy = recovered(store)
    with rs.ReplayBuffer(copy) as replay:
        batch = replay.sample(200)
        assert len(replay) == 40 and np.array_equal(batch["next_observation"], frames[batch["action"] + 1])


KILLED = """
    import os, sys, time, rollstore as rs
    from tests import soak
    writer = rs.open(sys.argv[1]).writer(soak.FIELDS, flush_seconds=float(sys.argv[2]))
    for key in "ab":
        episode = writer.begin(run=key)
        for step in range(45):
            soak.take_step(episode, key, step)
    if not os.fork():  # as a DataLoader's worker, which lives on
        sys.stdin.read()
        os._exit(0)
    writer.flush() if float(sys.argv[2]) > 1 else None
    print(flush=True)
    time.sleep(600)
"""


def start_recorder(path, flush_seconds):
    arguments = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(KILLED), path, str(flush_seconds)]
    process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment())
    assert process.stdout.readline()
    return process


def assert_both_runs(store):
    episodes = list(store.select("interrupted"))
    assert [(each["run"], each["length"]) for each in episodes] == [("a", 45), ("b", 45)] and len(store) == 2
    assert all(soak.check(each) is None for each in episodes) and store.verify() == []


def count_episodes(path, barrier):
    barrier.wait()
    os._exit(len(rs.open(path)))


def test_a_kill_without_a_flush_and_several_processes_that_open_at_once(store):
    with start_recorder(store.path, 0.2) as process:
        wait_for(lambda: said(store, b'"steps":45') == 2)
        process.send_signal(signal.SIGSTOP)
        assert len(rs.open(store.path)) == 0, "a suspended writer lives"
        process.kill()
        process.wait()
        barrier = soak.CONTEXT.Barrier(4)
        openers = [soak.CONTEXT.Process(target=count_episodes, args=(store.path, barrier)) for _ in range(4)]
        for opener in openers:
            opener.start()
        assert max(opener.join() or opener.exitcode for opener in openers) == 2
    assert_both_runs(store)


def die_in_recovery(path, left):
    def mortal(call):
        def counted(*arguments, **options):
            nonlocal left
            left -= 1
            return call(*arguments, **options) if left else os.kill(os.getpid(), signal.SIGKILL)

        return counted

    os.fsync, os.unlink = mortal(os.fsync), mortal(os.unlink)
    rs.open(path)


def test_recovery_survives_a_kill_at_any_step(store):
    with store.writer(soak.FIELDS) as writer:
        record(writer, 45, "a"), record(writer, 45, "b")
        writer.flush()
        crashed = SimpleNamespace(path=as_after_a_crash(store))
    for step in range(1, 400, 5):
        process = soak.CONTEXT.Process(target=die_in_recovery, args=(path := as_after_a_crash(crashed), step))
        process.start()
        process.join()
        assert_both_runs(rs.open(path))
        if not process.exitcode:
            break
    assert not process.exitcode and step > 10


def test_in_a_bucket_open_episodes_survive_on_their_machine(bucket, cache, monkeypatch, tmp_path):
    with start_recorder(bucket.path, 3600) as process:
        assert len(rs.open(bucket.path)) == 0
        process.kill()
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("ROLLSTORE_CACHE", str(tmp_path / "another machine"))
        assert len(rs.open(bucket.path)) == 0
        bucket.compact()
    assert_both_runs(rs.open(bucket.path))
    assert not list(cache.glob("open/*/*/*"))


def test_a_killed_ingest_keeps_its_open_episode(store):
    arguments = command("ingest", store.path, "tests.environments:Ticking-v0", "--episodes", 1)
    with subprocess.Popen(arguments, env=environment(), stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: said(store, b'"mark"'))
        finally:
            process.kill()
    (found,) = rs.open(store.path).select("interrupted")
    assert found["observation"][:, 0].tolist() == list(range(found["length"] + 1)) and found["length"]


@pytest.mark.filterwarnings("ignore:steps have to wait")  # A busy machine may be slow to write the journal.
def test_steps_go_on_while_the_encoder_stands_still(store, monkeypatch, stuck_encoder):
    for name, size in (("READY_BYTES", 1 << 18), ("WAITING_BYTES", 1 << 20), ("MOST_BYTES", 4 << 20)):
        monkeypatch.setattr(spiller, name, size)
    frames = np.random.default_rng(0).integers(4, size=(1000, 64, 64, 3), dtype=np.uint8)
    with store.writer(flush_seconds=3600) as writer, pytest.warns(UserWarning, match="the encoder does not keep up"):
        try:
            for first in (0, 500):
                episode = writer.begin()
                for frame in frames[first : first + 500]:
                    episode.step({"camera": frame})
                episode.end()
            assert sum(path.stat().st_size for path in journals(store)) > frames.nbytes - (6 << 20)
        finally:
            stuck_encoder.set()
        writer.flush()
    assert np.array_equal(np.concatenate([each["camera"] for each in store.select()]), frames)
    assert not journals(store)


def test_steps_go_on_while_the_disk_stands_still_or_fails(store, monkeypatch):
    append, is_stuck, may_write = RecordFile.append, threading.Event(), threading.Event()

    def stuck(*arguments):
        is_stuck.set()
        may_write.wait()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(RecordFile, "append", stuck)
    with store.writer(soak.FIELDS, flush_seconds=0) as writer:
        episode = record(writer, 1)
        is_stuck.wait()
        for step in range(1, 100):
            soak.take_step(episode, "run", step)
        may_write.set()
        with pytest.raises(rs.StorageError, match="the disk is full"):
            writer.flush()
        monkeypatch.setattr(RecordFile, "append", append)
        writer.flush()
        soak.check(found := recovered(store).episode(0))
    assert found["length"] == 100


def test_a_journal_that_is_lost_costs_only_its_own_episode(store, monkeypatch):
    monkeypatch.setattr(tracks, "BLOCK_BYTES", 64)
    with store.writer(soak.FIELDS, flush_seconds=3600) as writer:
        episode = record(writer, 200)
        wait_for(lambda: writer.flush() or said(store, b'"frames"'))
        journals(store)[-1].write_bytes(b"")
        writer.add({"reward": [1.0]})
        with pytest.raises(rs.StorageError, match=r"journal .* is damaged"):
            episode.end()
            writer.flush()
        episode.discard()
    assert store.select().lengths.tolist() == [1] and store.verify() == []


def test_memory_does_not_grow_with_an_episode(store):
    """Undeclared depth, a point cloud, another axis and text, in an episode of 500 MB."""
    code = """
        import sys, threading, time, numpy as np, rollstore as rs
        def private():
            return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if line.startswith("RssAnon"))
        def watch():
            while True:
                seen.append(private())
                time.sleep(0.002)
        fields = {"points": rs.Field(ragged=True), "joints": rs.Field(axis="joints")}
        depth, points, seen = np.zeros((480, 320), np.uint16), np.zeros((9000, 3), np.float32), []
        with rs.open(sys.argv[1]).writer(fields) as writer:
            for steps in (100, 1000):
                episode, before = writer.begin(), private()
                for step in range(steps):
                    depth[0, 0] = step
                    episode.step({"depth": depth, "points": points[step:], "said": str(step) * 30_000})
                    episode.extend({"joints": points[:999]})
                    writer.flush() if step % 50 == 0 else None
                threading.Thread(target=watch, daemon=True).start()
                episode.end()
                writer.flush()
        print(max(seen) - before)
    """
    if sys.platform != "linux":
        pytest.skip("private memory is read from /proc")
    assert int(run_python(code, store.path).stdout) < 100
    assert store.episode(1, fields=["depth"])["depth"][:, 0, 0].tolist() == list(range(1000))


@pytest.fixture
def stuck_encoder(monkeypatch):
    """Set it to let the encoder go on. It lists the chunks that it was given."""
    encode, may_encode = lossless.encode, threading.Event()
    may_encode.calls = []
    monkeypatch.setattr(
        lossless, "encode", lambda *given: may_encode.calls.append(0) or (may_encode.wait() and encode(*given))
    )
    yield may_encode
    may_encode.set()


def film(writer, frames):
    episode = writer.begin()
    for step in range(frames):
        episode.step({"camera": np.full((64, 64, 3), step % 256, np.uint8)})
    return episode


def test_an_episode_that_waits_for_the_encoder_is_safe_and_holds_up_no_other(store, stuck_encoder):
    with store.writer(flush_seconds=0.1) as writer:
        try:
            film(writer, 100).end(terminated=True)
            writer.add({"action": [1]})
            wait_for(lambda: len(store) == 1 and said(store, b'"ended":true'))
            copy = as_after_a_crash(store)
        finally:
            stuck_encoder.set()
    for found in (store, rs.open(copy)):
        assert found.episode(0)["camera"][:, 0, 0, 0].tolist() == list(range(100)) and found.episode(0)["terminated"]


def test_the_frames_of_a_discarded_episode_are_not_encoded(store, stuck_encoder):
    with store.writer() as writer:
        film(writer, 400).discard()
        stuck_encoder.set()
        film(writer, 1)
    assert len(stuck_encoder.calls) <= 2 and store.select().lengths.tolist() == [1]


def test_spilled_episodes_count_towards_a_commit(store, monkeypatch):
    monkeypatch.setattr(pipeline, "COMMIT_BYTES", 3 << 20)
    with store.writer(flush_seconds=3600) as writer:
        for _ in range(2):
            episode = writer.begin()
            for _ in range(20):
                episode.step({"wide": np.zeros(100_000, np.int8)})
            episode.end()
        wait_for(lambda: len(store) == 2)


def test_a_spilled_column_follows_another_writer_that_has_widened_it(store, monkeypatch):
    monkeypatch.setattr(tracks, "BLOCK_BYTES", 64)
    with store.writer() as writer:
        episode = writer.begin()
        for step in range(100):
            episode.step({"narrow": np.int16(step), "wide": step + 2**40})
        writer.flush()
        with store.writer() as other:
            other.add({"narrow": [0.5], "wide": np.int8([1])})
    assert store.episode(0)["narrow"].tolist() == list(range(100)) and store.episode(0)["wide"][-1] == 99 + 2**40


def test_a_folder_that_looked_abandoned_is_left_to_the_writer_that_has_since_locked_it(store, monkeypatch):
    with store.writer() as writer:
        writer.begin().step({"action": 1})
        writer.flush()
        monkeypatch.setattr(recovery.journals, "abandoned", lambda _: [journals(store)[0].parent])
        assert len(rs.open(store.path)) == 0 and journals(store)
    assert len(store) == 1


def test_a_recovery_that_cannot_commit_leaves_the_journal_and_no_thread(store, monkeypatch):
    with store.writer() as writer:
        writer.begin().step({"action": 1})
        writer.flush()
        path = as_after_a_crash(store)

    def full(*_, **__):
        raise rs.StorageError("the disk is full")

    threads = threading.active_count()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="the disk is full.*tries again"):
        patch.setattr(Appender, "append", full)
        assert len(rs.open(path)) == 0
    assert threading.active_count() <= threads and len(rs.open(path)) == 1


def test_a_task_that_would_be_run_again_spills_to_the_cache_and_is_never_recovered(store, cache, monkeypatch):
    monkeypatch.setattr(tracks, "BLOCK_BYTES", 64)
    monkeypatch.setattr(spiller, "READY_BYTES", 64)
    stager = Stager(store._database)
    with Writer(Sink(store._database, soak.FIELDS, appender=stager, is_live=False)) as writer:
        record(writer, 200)
        wait_for(lambda: list(cache.glob("scratch/*/*.journal")))
        assert not journals(store)
    assert not list(cache.glob("scratch/*")) and not len(rs.open(store.path))
    Appender(store._database).commit(stager.staged)
    soak.check(found := store.episode(0))
    assert found["length"] == 200


def test_a_block_may_leave_memory_before_the_next_one_has_begun(store, monkeypatch):
    monkeypatch.setattr(tracks, "BLOCK_BYTES", 64)
    begin, sink = tracks.Track._begin, Sink(store._database)

    def spill_first(track, start):
        for journal in sink.spiller._journals.values() if start else ():
            journal.spill(sink.spiller._own_folder, with_frames=True)
            journal.held()
        begin(track, start)

    monkeypatch.setattr(tracks.Track, "_begin", spill_first)
    with Writer(sink) as writer:
        episode = writer.begin()
        for step in range(100):
            episode.step({"action": step})
        episode.end()
    assert store.episode(0)["action"].tolist() == list(range(100))
