import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rollstore as rs
from tests.support import assert_holds, assert_ramp, assert_same, cli, ramp_frames, sample

CAMERA = "observation.images.cam"


def write_video(path, count, first=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as target:
        stream = target.add_stream("libx264", 30, {"g": "5", "bf": "2"}, width=64, height=48)
        for frame in [*map(av.VideoFrame.from_ndarray, ramp_frames(count, first=first)), None]:
            target.mux(stream.encode(frame))


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), path, row_group_size=40)


def dataset(root, lengths, version="v3.0", **overrides):
    """Frame n of the whole dataset has the action [n, -n]. `overrides` are columns of the episodes' metadata."""
    starts, is_v3 = np.cumsum([0, *lengths]).tolist(), version == "v3.0"
    index = np.arange(starts[-1])
    rows = pa.table(
        {
            "action": pa.array([[n, -n] for n in index], pa.list_(pa.float32())),
            "next.reward": np.ones(len(index), np.float32),
            "episode_index": np.repeat(range(len(lengths)), lengths),
            "frame_index": np.concatenate([np.arange(length) for length in lengths]),
            "index": index,
            "task_index": index * 0,
        }
    )
    episodes = {"episode_index": range(len(lengths)), "length": lengths, "tasks": [["pick"]] * len(lengths)}
    info = {"codebase_version": version, "fps": 30, "chunks_size": 1000}
    info["features"] = {
        "action": {"dtype": "float32", "shape": [2], "names": {"motors": ["x", "y"]}},
        CAMERA: {"dtype": "video", "shape": [3, 48, 64]},
    }
    (root / "meta").mkdir(parents=True)
    if is_v3:
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/{chunk_index}-{file_index}.mp4"
        places = [f"{top}/{key}_index" for top in ("data", f"videos/{CAMERA}") for key in ("chunk", "file")]
        episodes |= {place: [0] * len(lengths) for place in places}
        episodes |= {"dataset_from_index": starts[:-1], "dataset_to_index": starts[1:]}
        episodes[f"videos/{CAMERA}/from_timestamp"] = [round(start / 30, 7) for start in starts[:-1]]
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", episodes | overrides)
        write_table(root / "meta/tasks.parquet", {"task_index": [0], "__index_level_0__": ["pick"]})
        write_table(root / "data/chunk-000/file-000.parquet", rows)
        write_video(root / f"videos/{CAMERA}/0-0.mp4", starts[-1])
    else:
        info["data_path"] = "data/{episode_chunk:03d}/{episode_index:06d}.parquet"
        info["video_path"] = "videos/{video_key}/{episode_index}.mp4"
        listed = pa.table(episodes | overrides).to_pylist()
        (root / "meta/episodes.jsonl").write_text("\ufeff" + "\r\n".join(map(json.dumps, listed)))
        (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "pick"}\n\n')
        for at, length in enumerate(lengths):
            write_table(root / f"data/000/{at:06d}.parquet", rows.slice(starts[at], length))
            write_video(root / f"videos/{CAMERA}/{at}.mp4", length, starts[at])
    (root / "meta/info.json").write_text(json.dumps(info | overrides.get("info", [{}])[0]))
    return root


def assert_counts_up(store, lengths):
    episodes = list(store.select())
    assert [episode["length"] for episode in episodes] == lengths
    assert np.concatenate([episode["action"][:, 0] for episode in episodes]).tolist() == list(range(sum(lengths)))
    assert_ramp(np.concatenate([episode["observation/images/cam"] for episode in episodes]), range(sum(lengths)))


@pytest.mark.parametrize("codec", [None, "jpeg"])
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_a_dataset_comes_in_once_however_often_it_is_imported(store, tmp_path, version, codec):
    root = dataset(tmp_path / "source", [7, 12, 5], version)
    assert rs.ingest(store, root, only=[0], codec=codec).episodes == 1
    summary = rs.ingest(store, shutil.move(root, tmp_path / "moved"))
    assert (summary.episodes, summary.steps, summary.notes["episode was already there"]) == (2, 17, 1)
    assert_counts_up(store, [7, 12, 5])
    assert_holds(store.episode(1), {"task": "pick", "total_reward": 12, "terminated": False, "episode_index": 1})
    fields = {field["name"]: field for field in store.info()["fields"]}
    assert (fields["action"]["names"], fields["observation/images/cam"]["codec"]) == (["x", "y"], codec or "video")
    assert (store.facts["fps"], store.verify()) == (30, [])


def test_a_start_time_is_rounded_to_its_frame(store, tmp_path):
    rs.ingest(store, dataset(tmp_path / "source", [373, 3]), only=[1])  # 12.4333333 seconds
    assert_ramp(store.episode(0)["observation/images/cam"], [373, 374, 375])


def test_wrong_lengths_are_refused_before_anything_is_written(store, tmp_path):
    root = dataset(tmp_path / "source", [50, 50, 50], length=[50, 0, 50])
    with pytest.raises(rs.InputError, match=r"episode 1: the metadata says 0 frames, but .* has 50"):
        rs.ingest(store, root)
    assert not len(store)
    with pytest.warns(UserWarning, match="skipped .* episode 1"):
        assert rs.ingest(store, root, skip_bad=True).episodes == 2


def test_rows_are_found_in_another_file_and_among_orphans(store, tmp_path):
    root = dataset(tmp_path / "source", [4, 5, 6], **{"data/file_index": [0, 0, 7]})
    rows = pq.read_table(root / "data/chunk-000/file-000.parquet")
    orphans = rows.slice(0, 2).set_column(4, "index", [[90, 91]])
    write_table(root / "data/chunk-000/file-000.parquet", pa.concat_tables([rows.slice(0, 4), orphans]))
    write_table(root / "data/chunk-000/file-001.parquet", rows.slice(4))
    rs.ingest(store, root)
    assert_counts_up(store, [4, 5, 6])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.unlink(), r"partial download: .* 1 of 3 episodes \(1\), .*only=\[0, 2\] takes the rest"),
        (lambda path: path.write_bytes(b""), "episode 1: field 'observation.images.cam': .*1.mp4: it is not a whole"),
        (lambda path: write_video(path, 4), "episode 1: .* needs frames 0 to 4 .* has 4 frames"),
        (lambda path: (path.unlink(), path.symlink_to(__file__)), "leads outside"),
    ],
)
def test_a_bad_video_is_named(store, tmp_path, harm, message):
    root = dataset(tmp_path / "source", [4, 5, 6], "v2.1")
    harm(root / f"videos/{CAMERA}/1.mp4")
    with pytest.raises(rs.InputError, match=message):
        rs.ingest(store, root)


@pytest.mark.parametrize("template", ["../other/data/000/000000.parquet", "{root}/other/data/000/000000.parquet"])
def test_metadata_cannot_lead_outside_the_folder(store, tmp_path, template):
    dataset(tmp_path / "other", [4], "v2.1")
    root = dataset(tmp_path / "source", [4], "v2.1", info=[{"data_path": template.format(root=tmp_path)}])
    with pytest.raises(rs.InputError, match="leads outside"):
        rs.ingest(store, root)


def test_the_g1_sample(store):
    root = sample("public/lerobot-g1-v2.1")
    assert "--only 1,29 takes the rest" in cli("ingest", store.path, root, code=1).stderr
    assert "2 episodes, 614 steps" in cli("ingest", store.path, root, "--only", "1,29").stdout
    assert store.select().lengths.tolist() == [393, 221]
    assert store.info()["bytes"] < 1.1 * sum(path.stat().st_size for path in root.glob("[dv]*/**/*.*"))
    with av.open(str(next(root.glob("videos/**/*29.mp4")))) as source:
        expected = [frame.to_ndarray(format="rgb24") for at, frame in enumerate(source.decode(video=0)) if at % 55 == 0]
    frames = rs.Windows(store.select(), [0]).batch(393 + np.arange(0, 221, 55))["observation/images/cam_high"]
    assert np.array_equal(frames[:, 0], expected)


def test_the_samples_that_lerobot_wrote(store, tmp_path):
    rs.ingest(store, sample("generated/lerobot-v3-video"))
    assert store.select().lengths.tolist() == [7, 12, 5, 9, 7]
    assert_ramp(np.concatenate([episode["observation/images/cam"] for episode in store.select()]), range(40))
    rs.ingest(tmp_path / "images", sample("generated/lerobot-v3-image"))
    episodes = list(rs.open(tmp_path / "images").select())
    assert [episode["observation/images/cam"].shape for episode in episodes] == [(n, 48, 64, 3) for n in (5, 8, 3)]
    assert len({episode["task"] for episode in episodes}) == 2


def test_an_export_comes_back_the_same_and_says_what_it_left_out(store, tmp_path):
    rs.ingest(store, dataset(tmp_path / "source", [7, 12, 5]))
    store.annotate("good", {1: True})
    store.annotate("embedding", {1: [1.0, 2.0]}, axis="episode")
    result = cli("export", store.path, tmp_path / "out", "--to", "lerobot", "--where", "id > 0")
    assert "1 x episode has 'embedding', which this format cannot hold" in result.stdout
    rs.ingest(tmp_path / "back", tmp_path / "out")
    for back, first in zip(rs.open(tmp_path / "back").select(), store.select("id > 0"), strict=True):
        assert_holds(back, {name: first.get(name) for name in ("action", "observation/images/cam", "reward", "good")})
    assert "exists" in cli("export", store.path, tmp_path / "out", "--to", "lerobot", code=1).stderr


def test_a_recording_is_exported_without_loss_of_pixels(store, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    with store.writer() as writer:
        writer.add({"observation": frames, "action": [1, 2, 3], "note": [*"abc"]}, truncated=True)
    with pytest.raises(rs.InputError, match="fps="):
        rs.export(store.select(), tmp_path / "out", "lerobot")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert "final observation" in str(rs.export(store.select(), tmp_path / "out", "lerobot", fps=10).notes)
    rs.ingest(tmp_path / "back", tmp_path / "out")
    expected = {"observation/image": frames[:3], "note": [*"abc"], "truncated": True, "terminated": False}
    assert_holds(rs.open(tmp_path / "back").episode(0), expected)


def test_the_transform_gives_lerobots_conventions(store, tmp_path):
    rs.ingest(store, dataset(tmp_path / "source", [7]))
    offsets = {"observation.images.cam": [-1, 0], "action": [0, 1]}
    plain, batch = (
        rs.Windows(store.select(), offsets, fields=["task"], transform=each).batch([0, 6])
        for each in (None, rs.to_lerobot)
    )
    assert torch.equal(batch[CAMERA], plain["observation/images/cam"].permute(0, 1, 4, 2, 3) / 255)
    assert batch[f"{CAMERA}_is_pad"].tolist() == [[True, False], [False, False]]
    assert_same([batch["action_is_pad"].tolist(), batch["task"]], [[[False, False], [False, True]], ["pick"] * 2])
