"""Sources that cannot be imported, and what an export that was killed leaves behind."""

import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollstore as rs
from tests.formats.test_lerobot import CAMERA, dataset
from tests.support import ROOT, cli, environment, fill, picture

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
SOURCES = ROOT / "tests/released/sources"


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.write(__file__, "a.py")


def tar_gz(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.add(__file__, "a.py")


@pytest.mark.parametrize(
    ("save", "kind"),
    [
        (lambda file: file.write(gzip.compress(b"\x89HDF\r\n\x1a\n" + bytes(99))), "a gzipped HDF5 file"),
        (zipped, "a zip archive"),
        (lambda file: np.save(file, [1]), "a NumPy .npy file"),
        (lambda file: pickle.dump([1], file), "a pickle"),
        (tar_gz, "a tar archive"),
        (lambda file: file.write(picture()), "a picture"),
        (lambda file: file.write(np.random.default_rng(0).bytes(5000)), "a binary file"),
        (lambda file: file.write(gzip.compress(bytes(range(256)))), "a binary file"),
    ],
)
def test_a_binary_file_is_told_for_what_it_is(tmp_path, save, kind):
    save(content := io.BytesIO())
    (tmp_path / "data").write_bytes(content.getvalue())
    with pytest.raises(rs.InputError, match=f"seems to be {kind}.*can be imported is a LeRobot"):
        rs.ingest(tmp_path / "store", tmp_path / "data")
    assert not (tmp_path / "store").exists()


def files_of(root):
    return [path for path in sorted(root.rglob("*")) if path.is_file()] or [root]


@pytest.mark.parametrize("name", sorted(path.name for path in SOURCES.iterdir()))
def test_a_git_lfs_pointer_in_place_of_any_file_says_what_to_do(store, tmp_path, name):
    root = tmp_path / name
    (shutil.copytree if (SOURCES / name).is_dir() else shutil.copy)(SOURCES / name, root)
    for path in files_of(root):
        if "stats" not in path.name:
            content = path.read_bytes()
            path.write_text(POINTER)
            with pytest.raises(rs.InputError, match=r"Git LFS pointer.*git lfs pull"):
                rs.ingest(store, root)
            path.write_bytes(content)


def test_git_lfs_pointers_in_a_store_or_in_part_of_a_dataset(store, tmp_path):
    fill(store, [2])
    next(shutil.copytree(store.path, tmp_path / "clone").glob("**/data/*.lance")).write_text(POINTER)
    with pytest.raises(rs.InputError, match="git lfs pull"):
        rs.ingest(store, tmp_path / "clone")
    root = dataset(tmp_path / "source", [4, 5], "v2.1")
    (root / f"videos/{CAMERA}/1.mp4").write_text(POINTER)
    summary = rs.ingest(tmp_path / "part", root, skip_bad=True)
    assert summary.episodes == 1 and "git lfs pull" in "".join(summary.notes)


@pytest.mark.filterwarnings("ignore:skipped")
def test_skipping_every_record_is_a_failure(store, tmp_path):
    (path := tmp_path / "groups.jsonl").write_text('{"tokens": 1}\n{"tokens": 2}\n')
    assert "every record is bad (2 x bad" in cli("ingest", store.path, path, "--skip-bad", code=1).stderr
    shutil.rmtree(dataset(tmp_path / "source", [4], "v2.1") / "videos")
    with pytest.raises(rs.InputError, match=r"every record is bad .*files are missing"):
        rs.ingest(store, tmp_path / "source", skip_bad=True)
    path.write_text(path.read_text() + json.dumps({"tokens": [[1]], "masks": [[1]], "scores": [1]}))
    assert [rs.ingest(store, path, skip_bad=True).episodes for _ in range(2)] == [1, 0]


STALLED_EXPORT = """
import sys
import rollstore as rs

def stall(*_):
    print(flush=True)
    sys.stdin.read()

rs.export(rs.open(sys.argv[1]).select(), sys.argv[2], "parquet", progress=stall)
"""


def test_an_export_removes_what_a_killed_one_left_and_spares_a_live_one(store, tmp_path):
    snapshot, out = fill(store, [2, 3]), tmp_path / "out"
    command = [sys.executable, "-c", STALLED_EXPORT, store.path, out / "stalled"]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        (hidden,) = out.iterdir()
        rs.export(snapshot, out / "a", "parquet")
        assert list(hidden.rglob("stalled"))
        process.terminate()
    rs.export(snapshot, out / "b", "parquet")
    assert sorted(os.listdir(out)) == ["a", "b"]


def test_a_hidden_folder_without_a_lock_is_removed_once_it_is_a_day_old(store, tmp_path):
    for name in ("old", "new"):
        (tmp_path / f".rollstore-export-{name}").mkdir()
    os.utime(tmp_path / ".rollstore-export-old", (0, 0))
    rs.export(fill(store, [2]), tmp_path / "lock", "parquet")
    assert sorted(os.listdir(tmp_path)) == [".rollstore-export-new", "lock", "store"]


def test_a_field_named_as_the_final_observation_is_kept_in_parquet(store, tmp_path):
    with store.writer() as writer:
        writer.add({"observation": [1, 2, 3], "action": [0, 0], "final_observation": [7, 8]})
    assert "'_final_observation'" in "".join(rs.export(store.select(), tmp_path / "out", "parquet").notes)
    columns = pq.read_table(tmp_path / "out").to_pydict()
    assert (columns["final_observation"], columns["_final_observation"]) == ([7, 8], [None, 3])


def test_whole_numbers_with_a_point_are_whole_numbers(store, tmp_path):
    root = dataset(tmp_path / "source", [3, 4], "v2.1", episode_index=[0.0, 1.0], info=[{"chunks_size": 1000.0}] * 2)
    assert rs.ingest(store, root).steps == 7
    (path := tmp_path / "a.jsonl").write_text('{"tokens": [[1.0]], "masks": [[1.0]], "scores": [1.0], "env_id": 3.0}')
    rs.ingest(store, path)
    assert store.episode(2)["env_id"] == 3


def test_a_list_of_episodes_that_is_cut_short_is_not_passed_over(store, tmp_path):
    listed = dataset(tmp_path / "source", [3, 4], "v2.1") / "meta/episodes.jsonl"
    listed.write_text(listed.read_text().splitlines()[0])
    assert rs.ingest(store, tmp_path / "source").notes == {"episode has rows but is not listed, so it was left out": 1}
    for text, message in (("", "list of episodes .* is empty"), ("[\n{}\n]", "line 1: expected a JSON object on each")):
        listed.write_text(text)
        with pytest.raises(rs.InputError, match=message):
            rs.ingest(store, tmp_path / "source")
