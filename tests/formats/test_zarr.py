"""Diffusion Policy's and UMI's replay buffers, written by the zarr library."""

import json
import pickle
import shutil
import zipfile

import av
import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr

import rollstore as rs
from rollstore.formats.interface import Shard
from rollstore.formats.progress import Progress
from rollstore.jobs.tasks import Import
from tests.support import assert_ramp, ramp_frames, sample

ENDS = [4, 9, 12]
ACTIONS = np.arange(24, dtype=np.float32).reshape(12, 2)
FRAMES = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)


def buffer(path, options=None, version=2, ends=ENDS, **arrays):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=np.array(ends))
    for name, values in ({"action": ACTIONS} | arrays).items():
        root.create_array(
            f"data/{name}", data=values, **{"chunks": (5, *values.shape[1:])} | (options or {}).get(name, {})
        )
    return path


def describe(array, **changes):
    (array / ".zarray").write_text(json.dumps(json.loads((array / ".zarray").read_text()) | changes))


def joined(store, name):
    return np.concatenate([store.episode(id)[name] for id in store.select().ids])


def test_pusht(store):
    root = sample("public/zarr-pusht")
    summary = rs.ingest(store, root, without="img")
    assert (summary.episodes, summary.steps, summary.notes) == (151, 24_644, {})
    assert joined(store, "action").sum(dtype=np.float64) == pytest.approx(15_542_270, abs=1)
    assert len(rs.Transitions(store.select())) == 24_644 - 151
    assert rs.ingest(store, root, only=[0, 150]).episodes == 0


def test_pushts_pictures(store):
    root = sample("public/zarr-pusht/pusht_keypoint_x356_y356.zarr")
    assert rs.ingest(store, root, only=[0, 1]).steps == 282
    assert np.array_equal(joined(store, "observation/img"), zarr.open_array(root / "data/img", mode="r")[:282])


@pytest.mark.parametrize(
    ("version", "options"),
    [
        *(
            (2, {"compressors": getattr(numcodecs, name)()})
            for name in ("Blosc", "Zstd", "Zlib", "GZip", "LZ4", "BZ2", "LZMA")
        ),
        (2, {"compressors": None, "order": "F", "chunks": (7, 20, 32, 2)}),
        (2, {"chunk_key_encoding": {"name": "v2", "separator": "/"}}),
        (3, {}),
    ],
)
def test_arrays_come_back_equal(store, tmp_path, version, options):
    root = buffer(tmp_path / "a.zarr", {"img": options}, version, img=FRAMES, state=ACTIONS.astype(">f8"))
    assert not rs.ingest(store, root).notes
    assert np.array_equal(joined(store, "observation/img"), FRAMES)
    assert np.array_equal(joined(store, "observation/state"), ACTIONS)
    assert store.select().lengths.tolist() == [4, 5, 3]


def test_text_metadata_and_rows_after_the_end(store, tmp_path):
    root = buffer(tmp_path / "a.zarr", ends=[4, 9], task=np.array(["pousser é"] * 12, np.dtypes.StringDType()))
    group = zarr.open_group(root)
    group.create_array("meta/seed", data=np.array([7, 8]))
    group.create_array("meta/rate", data=np.array(10))
    group.attrs["robot"] = "ur5"
    assert "3 rows after the last episode's end" in "".join(rs.ingest(store, root).notes)
    assert (store.episode(1)["seed"], list(store.episode(1)["observation/task"])) == (8, ["pousser é"] * 5)
    assert store.facts["zarr"] == {"attributes": {"robot": "ur5"}, "meta/rate": 10}


def test_float_pictures_become_bytes_only_if_all_are_whole(store, tmp_path):
    nearly = FRAMES.astype(np.float32)
    nearly[-1, -1, -1, -1] = 0.5
    summary = rs.ingest(store, buffer(tmp_path / "a.zarr", img=FRAMES.astype(np.float32), nearly=nearly))
    assert [note[:10] for note in summary.notes if "became uint8" in note] == ["'data/img'"]
    for name, expected in (("img", FRAMES), ("nearly", nearly)):
        np.testing.assert_array_equal(joined(store, f"observation/{name}"), expected, strict=True)


def test_umi(store, tmp_path):
    root = buffer(
        tmp_path / "a", {"camera0_rgb": {"chunks": (1, 32, 32, 3)}}, robot0_eef_pos=ACTIONS, camera0_rgb=FRAMES
    )
    shutil.rmtree(root / "data/action")
    describe(root / "data/camera0_rgb", compressor={"id": "imagecodecs_jpegxl", "level": 99, "numthreads": 1})
    files = [imagecodecs.jpegxl_encode(frame, level=99) for frame in FRAMES]
    for number, file in enumerate(files):
        (root / f"data/camera0_rgb/{number}.0.0.0").write_bytes(file)
    path = shutil.make_archive(tmp_path / "dataset.zarr", "zip", root)
    assert rs.ingest(store, path, dry_run=True).layouts == ["UMI (zarr)"]
    assert rs.ingest(store, path).steps == 12
    assert np.array_equal(joined(store, "observation/camera0_rgb"), [imagecodecs.jpegxl_decode(each) for each in files])
    assert rs.ingest(store, shutil.make_archive(tmp_path / "nested", "zip", tmp_path, "a")).episodes == 0
    (tmp_path / "cut.zarr.zip").write_bytes((tmp_path / "dataset.zarr.zip").read_bytes()[:-100])
    with pytest.raises(rs.InputError, match=r"cut.zarr.zip.*cut short"):
        rs.ingest(store, tmp_path / "cut.zarr.zip")


def film(path, count, rate):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate, width=64, height=48)
        for frame in ramp_frames(count):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())


@pytest.mark.filterwarnings("ignore:skipped")
def test_videos_beside_the_buffer(store, tmp_path):
    root = tmp_path / "real"
    buffer(root / "replay_buffer.zarr", timestamp=1.7e9 + np.arange(12) / 10)
    for episode, length in enumerate([4, 5, 3]):
        film(root / f"videos/{episode}/0.mp4", 3 * length + 2, 30)
        film(root / f"videos/{episode}/1.mp4", length, 10)
    (root / "videos/2/0.mp4").unlink()
    with pytest.raises(rs.InputError, match=r"episode 2.*videos/2/0.mp4"):
        rs.ingest(store, root)
    assert_ramp(store.episode(1)["observation/camera_0"], range(17))
    assert_ramp(store.episode(1)["observation/camera_1"], range(5))
    windows = rs.Windows(store.select(), {"observation/camera_0": [0, 1]})
    assert_ramp(np.asarray(windows[4 + 2]["observation/camera_0"]), [6, 9])
    assert rs.ingest(store, root / "replay_buffer.zarr", without="videos/0").episodes == 1


def test_nothing_is_unpickled(store, tmp_path):
    root = buffer(tmp_path / "a.zarr", state=ACTIONS, info=ACTIONS)
    for name in ("state", "info"):
        (root / f"data/{name}/0.0").write_bytes(pickle.dumps(ACTIONS[:5]))
    describe(root / "data/state", compressor={"id": "pickle"})
    describe(root / "data/info", dtype="|O", compressor=None, filters=[{"id": "pickle"}])
    with pytest.raises(rs.InputError, match=r"encoded by pickle.*without='state'"):
        rs.ingest(store, root)
    assert "'data/info' holds Python objects" in "".join(rs.ingest(store, root, without="state").notes)
    assert np.array_equal(joined(store, "action"), ACTIONS)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda array: describe(array, shape=[10**12, 2]), "claims far more values"),
        (lambda array: describe(array, chunks=[10**9, 2]), "over the limit"),
        (lambda array: describe(array, chunks=[0, 2]), "do not fit"),
        (lambda array: describe(array, shape=[11, 2]), "has 11 rows"),
        (lambda array: (array / ".zarray").write_text("{"), "not valid JSON"),
        (lambda array: (array / "1.0").write_bytes((array / "1.0").read_bytes()[:-3]), "1.0 is damaged"),
        (lambda array: (array / "1.0").write_bytes(numcodecs.Blosc().encode(bytes(1 << 24))), "1.0 is damaged"),
        (lambda array: (array / "1.0").unlink() or (array / "1.0").symlink_to(__file__), "leads outside"),
        (lambda array: shutil.rmtree(array.parents[1] / "meta"), "this one has data/action"),
    ],
)
def test_a_bad_store_is_refused(store, tmp_path, spoil, message):
    spoil(buffer(tmp_path / "a.zarr", {"action": {"compressors": numcodecs.Blosc()}}) / "data/action")
    with pytest.raises(rs.InputError, match=f"a.zarr.*{message}"):
        rs.ingest(store, tmp_path / "a.zarr")


@pytest.mark.filterwarnings("ignore:skipped")
def test_skipping_and_shards(store, tmp_path):
    root = buffer(tmp_path / "a.zarr")
    whole = (root / "data/action/2.0").read_bytes()
    (root / "data/action/2.0").write_bytes(b"nothing")
    assert rs.ingest(tmp_path / "part", root, skip_bad=True).episodes == 2
    (root / "data/action/2.0").write_bytes(whole)
    for number in range(2):
        Import(root).run(store, Progress(), Shard(number, 2))
    assert sorted(store.select().lengths.tolist()) == [3, 4, 5]
    assert rs.ingest(store, root).episodes == 0


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_missing_chunk_is_not_hidden_by_a_double_or_a_broken_link(store, tmp_path):
    (chunk := (path := buffer(tmp_path / "a.zarr")) / "data/action/1.0").unlink()
    with zipfile.ZipFile(tmp_path / "a.zarr.zip", "w") as archive:
        for file in [*path.rglob("*"), chunk.with_name("0.0")]:
            archive.write(file, file.relative_to(path))
    assert "no file for 1 chunks" in "".join(rs.ingest(store, tmp_path / "a.zarr.zip").notes)
    chunk.symlink_to("gone")
    with pytest.raises(rs.InputError, match=r"action/1\.0 is a link to a file that is not there"):
        rs.ingest(tmp_path / "other", path)
