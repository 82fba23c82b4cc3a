import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import rollstore as rs
from tests.soak import soak
from tests.support import assert_holds, environment, fill, random_store, run_python


def test_a_short_soak(tmp_path):
    done = soak(str(tmp_path / "store"), kills=12)
    assert done["acknowledged"] > 100


def test_a_death_at_any_step_of_upkeep_loses_nothing(store):
    """The process dies at its n-th sync or removal of a file, for one n after another."""
    given = random_store(store, 0)
    store.annotate("mark", {0: 1, 1: 1})
    store.delete("id % 2 = 1")
    code = """
        import os, shutil, subprocess, sys, rollstore as rs
        left = int(sys.argv[2])
        def mortal(call):
            def counted(*arguments):
                global left
                left -= 1
                if not left:
                    os.kill(os.getpid(), 9)
                return call(*arguments)
            return counted
        os.fsync, os.unlink = mortal(os.fsync), mortal(os.unlink)
        rs.open(sys.argv[1]).compact()
    """
    for step in range(1, 400, 3):
        finished = run_python(code, store.path, step, check=False).returncode == 0
        assert store.verify() == []
        for episode, expected in zip(store.select(), given[::2], strict=True):
            assert_holds(episode, expected)
        if finished:
            break
    assert finished and step > 10
    assert len(list(Path(store.path).glob("episodes.lance/data/*"))) == 1


@pytest.mark.parametrize("tear", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_a_torn_newest_manifest_is_set_aside(store, tear):
    fill(store, [2])
    fill(store, [3])
    newest = min(Path(store.path).glob("episodes.lance/_versions/*.manifest"))
    newest.write_bytes(tear(newest.read_bytes()))
    Path(store.path, "_rollstore/copies/episodes/versions", newest.name).unlink()  # a crash comes before the copy
    with pytest.warns(UserWarning, match="is torn"):
        assert len(rs.open(store.path)) == 1
    assert fill(store, [4]).lengths.tolist() == [2, 4]
    assert store.verify() == []


def with_own_mounts(setup, code, *arguments):
    """Run code where `setup` has mounted something over the test's folder, unseen by any other process."""
    if sys.platform != "linux" or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this needs user namespaces, to mount a file system of its own")
    script = f'{setup} && exec "$0" -c "$CODE" "$@"'
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, sys.executable, *map(str, arguments)],
        env=environment() | {"CODE": textwrap.dedent(code)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path):
    code = """
        import contextlib, os, sys, time, numpy as np, pytest, rollstore as rs
        store = rs.open(sys.argv[1] + "/store", create=True)
        writer = store.writer(flush_seconds=0.05)
        ids = [writer.add({"action": np.full(20_000, 1)}) for _ in range(3)]
        writer.flush()
        with pytest.raises(OSError), open(sys.argv[1] + "/ballast", "wb", 0) as file:
            while True:
                file.write(bytes(4096))
        with pytest.raises(rs.StorageError, match="the disk is full"):  # from the background, at a later call
            for _ in range(200):
                ids.append(writer.add({"action": np.full(20_000, 1)}))
                time.sleep(0.05)
        for call in (writer.flush, writer.close, lambda: store.annotate("mark", {0: 1})):
            with pytest.raises(rs.StorageError, match="the disk is full"):
                call()
        with contextlib.suppress(rs.StorageError):  # dropping old versions may give it the room
            store.compact()
        assert 3 == len(store.select()) < len(ids)
        os.unlink(sys.argv[1] + "/ballast")
        writer.close()
        assert store.select().ids.tolist() == ids and store.verify() == []
    """
    with_own_mounts('mount -t tmpfs -o size=8m none "$1"', code, tmp_path)


def test_a_read_only_file_system_can_be_read(store):
    fill(store, [2, 3])
    store.tag("kept")
    code = """
        import sys, pytest, rollstore as rs
        for store in rs.open(sys.argv[1]), rs.open(sys.argv[1], version="kept"):
            print(rs.Transitions(store.select("length > 2"))[0]["action"].item(), store.verify())
        with pytest.raises(rs.StorageError, match="Read-only"):
            rs.open(sys.argv[1]).writer()
    """
    assert with_own_mounts('mount --bind -o ro "$1" "$1"', code, store.path).split() == ["10", "[]"] * 2


def test_many_processes_create_append_annotate_and_add_fields_at_once(tmp_path):
    code = """
        import sys, rollstore as rs
        number = int(sys.argv[2])
        input()
        store = rs.open(sys.argv[1], create=True)
        for turn in range(6):
            with store.writer() as writer:
                episode = writer.add({"shared": [number], f"own{number}_{turn}": [turn]})
            store.annotate("mark", {episode: number})
    """
    command = [sys.executable, "-c", textwrap.dedent(code), str(tmp_path / "store")]
    processes = [subprocess.Popen([*command, str(number)], stdin=subprocess.PIPE) for number in range(6)]
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 6
    episodes = list(rs.open(tmp_path / "store").select())
    assert all(episode["mark"] == episode["shared"][0] for episode in episodes)
    owns = sorted((name, values[0]) for episode in episodes for name, values in episode.items() if "own" in name)
    assert owns == [(f"own{number}_{turn}", turn) for number in range(6) for turn in range(6)]


def test_the_locks_and_leases_of_a_dead_process_clear_themselves(store):
    fill(store, [50_000])
    code = """
        import os, sys, rollstore as rs
        store = rs.open(sys.argv[1])
        held = store.select(), store.writer()
        with store._database.folder.lock(), store._database.folder.lock("upkeep"):
            os.kill(os.getpid(), 9)
    """
    run_python(code, store.path, check=False)
    store.delete("true")
    assert store.compact() > 1_000_000
    assert not os.listdir(f"{store.path}/_rollstore/leases")


def test_staged_files_that_were_cleaned_up_are_written_again(store, monkeypatch):
    from rollstore.storage.table import Table

    stage = Table.stage

    def robbed(table, *arguments):
        monkeypatch.undo()
        fragments = stage(table, *arguments)
        os.unlink(f"{table.uri}/data/{fragments[0].files[0].path}")
        return fragments

    with store.writer() as writer:
        writer.add({"action": np.arange(3)})
        monkeypatch.setattr(Table, "stage", robbed)
        with pytest.raises(rs.StorageError, match="cleaned up"):
            writer.flush()
    assert store.episode(0)["action"].tolist() == [0, 1, 2]
