"""Importing RLDS."""

import json
import shutil
import struct
import sys
import zlib

import numpy as np
import pytest

import rollstore as rs
from rollstore.formats.interface import Request, Shard
from rollstore.formats.progress import ALREADY_THERE, BAD_RECORD, FILES_MISSING, Progress
from rollstore.formats.rlds import reader
from tests.formats.tfds import checked, group, image, picture_file, sequence, tensor, write
from tests.support import assert_holds, depth_frames, ramp_frames, sample

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
TEXT = {"text": {}}
STEPS = {"observation": group({"state": tensor("int64")}), "action": tensor("float32", 2), "language_instruction": TEXT}
STEPS |= dict.fromkeys(("reward", "discount"), tensor("float32"))
STEPS |= dict.fromkeys(("is_first", "is_last", "is_terminal"), tensor("bool"))


def example(first=0, is_last=True, is_terminal=True, **more):
    """Four rows that count up from `first`, with the only reward in the last."""
    rows, last = first + np.arange(4), np.arange(4) == 3
    steps = {"observation/state": rows, "action": np.repeat(rows, 2) / 1, "reward": last / 1, "discount": np.ones(4)}
    steps |= {"is_first": last[::-1], "is_last": last & is_last, "is_terminal": last & is_terminal}
    steps |= {"language_instruction": ["lift é"] * 4} | more
    return {f"steps/{name}": values for name, values in steps.items()}


@pytest.fixture
def folder(tmp_path):
    train = [[example(0), example(10, is_terminal=False)], [example(20, False, False)]]
    return write(tmp_path / "toy", STEPS, {"train": train, "val": [[example(30)]]})


def test_bridge(store):
    root = sample("public/rlds-bridge/bridge_dataset")
    assert (summary := rs.ingest(store, root)).episodes == 50 and summary.steps == 500
    train = store.select("split = 'train'")
    episodes = [store.episode(id) for id in train.ids]
    assert sum(each["action"].sum() for each in episodes) == pytest.approx(179.19, abs=0.01)
    assert not any(each["terminated"] or each["truncated"] for each in episodes)
    assert any(each.get("task") for each in episodes) and all(each["file_path"] for each in episodes)
    data = rs.Transitions(train)
    assert len(data) == 25 * 9 and data.batch([0])["next_observation/image_0"].numel() == 64 * 64 * 3
    assert rs.ingest(store, root / "1.0.0").notes == {ALREADY_THERE: 50}


def test_ends_splits_and_the_void_last_step(store, folder):
    notes = rs.ingest(store, folder.parent).notes
    assert [count for note, count in notes.items() if "'last_step/reward'" in note] == [3]
    ended = {"length": 3, "observation/state": np.arange(4), "reward": np.zeros(3, "f"), "last_step/reward": 1}
    ended |= {"last_step/action": np.full(2, 3, "f"), "source/discount": np.ones(3, "f"), "task": "lift é"}
    assert_holds(store.episode(0), ended | {"terminated": True, "truncated": False, "split": "train", "source": "toy"})
    assert_holds(store.episode(1), {"length": 3, "terminated": False, "truncated": True})
    assert_holds(store.episode(2), {"length": 4, "terminated": False, "truncated": False, "total_reward": 1})
    assert_holds(store.episode(3), {"split": "val", "episode_index": 3})
    batch = (data := rs.Transitions(store.select())).batch(range(len(data)))
    assert batch["next_observation/state"].tolist() == [first + step for first in (0, 10, 20, 30) for step in (1, 2, 3)]
    assert batch["terminated"].nonzero().ravel().tolist() == [2, 11]


def test_without_is_last_the_last_reward_is_a_steps(store, folder):
    rs.ingest(store, folder, without="is_last", only=[0])
    batch = rs.Transitions(store.select(), gamma=1).batch(range(4))
    assert batch["reward"].tolist() == batch["terminated"].tolist() == [0, 0, 0, 1]
    assert rs.ingest(store, folder).episodes == 3


def test_the_map_decides_what_is_void_and_what_is_the_task(store, tmp_path):
    more = {"joints": np.arange(4.0), "hint": ["a", "a", "b", "c"]}
    folder = write(tmp_path / "toy", STEPS | {"joints": tensor("float32"), "hint": TEXT}, {"a": [[example(**more)]]})
    rs.ingest(store, folder, map={"action": "joints,action", "task": "hint"}, without="discount")
    assert store.episode(0)["action"].tolist() == [[0] * 3, [1] * 3, [2] * 3]
    expected = {"task": "a", "step_task": ["a", "a", "b"], "last_step/task": "c", "last_step/joints": 3}
    assert_holds(store.episode(0), expected | {"source/discount": None})
    with pytest.raises(rs.InputError, match="without='jionts' finds nothing; did you mean 'joints'"):
        rs.ingest(store, folder, without="jionts")


def test_every_kind_of_feature(store, tmp_path):
    frames, depth = ramp_frames(4, (8, 8, 3)), depth_frames(4)
    metres, wide = depth / np.float32(1000), np.arange(8).reshape(4, 2) / 7
    points = [np.full((size, 3), size, "f") for size in (2, 0, 1, 3)]
    seen = {"png": image("uint8", 8, 8, 3), "mm": image("uint16", 24, 32, 1), "m": image("float32", 24, 32, 1)}
    seen |= {"depth": tensor("float32", 24, 32, encoding="zlib"), "wide": tensor("float64", 2, encoding="bytes")}
    seen |= {"points": tensor("float32", -1, 3, encoding="zlib"), "grid": tensor("float64", -1, -1, encoding="bytes")}
    seen |= {"words": sequence(TEXT), "pair": sequence(tensor("int8"), 2), "seed": tensor("uint64")}
    seen |= {
        "label": {"classLabel": {}},
        "instruction": tensor("int32", 512),
        "clip": sequence(image("uint8", 8, 8, 3)),
    }
    values = {
        "png": list(map(picture_file, frames)),
        "mm": list(map(picture_file, depth)),
        "m": [picture_file(frame[..., None].view(np.uint8)) for frame in metres],
        "depth": [zlib.compress(frame.tobytes()) for frame in metres],
        "wide": [row.tobytes() for row in wide],
        "points": [zlib.compress(each.tobytes()) for each in points],
        "grid/value": [row.tobytes() for row in wide],
        "grid/shape": [2, 1] * 4,
        "words/ragged_flat_values": ["a", "b", "c"],
        "words/ragged_row_lengths_0": [1, 0, 2, 0],
        "pair/ragged_flat_values": np.arange(-4, 4),
        "pair/ragged_row_lengths_0": [2] * 4,
        "seed": [-1, 0, 300, 2**62],
        "label": [0, 1, 2, 3],
        "instruction": [list("pûsh".encode().ljust(512, b"\0"))] * 4,
    }
    given = {f"steps/observation/{name}": each for name, each in values.items()} | {"steps/action": np.arange(4)}
    given |= {"episode_metadata/episode_id": [7], "episode_metadata/tags": ["x", "y"], "success": [1], "stray": [1]}
    given |= {"goal": [picture_file(frames[1])], "film": list(map(picture_file, frames[:2]))}
    own = {
        "episode_metadata": group({"episode_id": tensor("int32"), "tags": sequence(TEXT)}),
        "success": tensor("bool"),
    }
    own |= {"goal": image("uint8", 8, 8, 3), "film": sequence(image("uint8", 8, 8, 3))}
    folder = write(tmp_path / "toy", {"observation": group(seen), "action": tensor("int64")}, {"a": [[given]]}, **own)
    notes = "".join(rs.ingest(store, folder).notes)
    assert "'steps/observation/clip' has a list of pictures" in notes and "'stray', which features.json lacks" in notes
    expected = {"png": frames, "mm": depth, "m": metres, "depth": metres, "wide": wide, "points": points}
    expected |= {"grid": wide[..., None], "words": [["a"], [], ["b", "c"], []], "label": np.arange(4)}
    expected |= {"pair": np.arange(-4, 4, dtype="i1").reshape(4, 2), "seed": np.array([2**64 - 1, 0, 300, 2**62], "u8")}
    assert_holds(episode := store.episode(0), {f"observation/{name}": each for name, each in expected.items()})
    assert_holds(episode, {"task": "pûsh", "source/episode_id": 7, "success": True, "film": frames[:2]})
    assert_holds(episode, {"metadata": {"tags": ["x", "y"]}, "goal": frames[1]})


def test_the_description_of_older_versions(store, folder):
    def old(kind, content):
        return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}

    step = old("FeaturesDict", {"action": old("Tensor", {"shape": [2], "dtype": "float32"})})
    steps = {"pythonClassName": "Dataset", "jsonFeature": {"json": json.dumps({"feature": step, "length": None})}}
    (folder / "features.json").write_text(json.dumps(old("FeaturesDict", {"steps": steps})))
    assert rs.ingest(store, folder).steps == 16 and store.episode(1)["action"][1].tolist() == [11, 11]


def test_a_shard_a_copy_and_a_newer_version_double_nothing(store, folder):
    assert rs.ingest(store, folder / "toy-train.tfrecord-00001-of-00002").episodes == 1
    assert store.episode(0)["episode_index"] == 2
    (shutil.copytree(folder, folder.with_name("1.10.0")) / "dataset_info.json").unlink()
    assert (summary := rs.ingest(store, folder.parent)).episodes == 3
    assert "version 1.0.0 was left out, as 1.10.0 is newer" in summary.notes


def test_workers_together_take_everything(store, folder):
    sources = (reader.read(folder, Request(store, Progress(), shard=Shard(at, 3))) for at in range(3))
    found = [record.load()[0].attributes["episode_index"] for source in sources for record in source.records]
    assert found == [0, 3, 1, 2]


def test_a_missing_shard(store, folder):
    (folder / "toy-train.tfrecord-00000-of-00002").unlink()
    with pytest.raises(rs.InputError, match=r"lacks 1 of 3 shards, such as toy-train.*skip_bad=True .* episodes 2-3"):
        rs.ingest(store, folder)
    assert rs.ingest(store, folder, only=[3]).episodes == 1
    assert (summary := rs.ingest(store, folder, skip_bad=True)).episodes == 1 and summary.notes[FILES_MISSING] == 2


@pytest.mark.parametrize(
    ("damage", "message", "kept"),
    [
        (lambda data: data[:-9], "episode 1: the file is cut short", 3),
        (lambda data: data[:50] + b"?" + data[51:], "episode 0: it fails its checksum", 3),
        (lambda data: b"?" + data[1:], "episode 0: the length at byte 0 fails its checksum", 2),
        (lambda data: checked(struct.pack("<Q", 2**60)) + data[12:], "episode 0: .* claims 1,152,921", 2),
        (lambda data: data * 2, "it has 4 records, and dataset_info.json lists 2", 4),
        (lambda data: b"", "episode 0: the file ends after 0 records", 2),
        (lambda data: (checked(struct.pack("<Q", 2)) + checked(b"\n\x7f")) * 2, "is not a tf.train.Example", 2),
    ],
)
def test_a_damaged_shard(store, folder, damage, message, kept):
    path = folder / "toy-train.tfrecord-00000-of-00002"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(rs.InputError, match=f"00000-of-00002.*{message}"):
        rs.ingest(store, folder)
    assert rs.ingest(store, folder, skip_bad=True).notes[BAD_RECORD] and len(store.select()) == kept


@pytest.mark.parametrize(
    ("feature", "values", "message"),
    [
        (tensor("uint8", 9, encoding="zlib"), [zlib.compress(bytes(1 << 20))] * 4, "expands to more than 36 bytes"),
        (tensor("uint8", 10**6, 10**6), [1], "feature 'steps/odd': .* over the limit"),
        (tensor("uint8"), [1, 2, 3, 300], "integers that its uint8 cannot hold"),
        (tensor("int32"), [1, 2], "'odd' has 2 steps and 'action' has 4"),
        (tensor("int32", 3), [1, 2], "feature 'steps/odd': cannot read it as features.json describes it"),
        (tensor("float32"), ["a"] * 4, "not of the type that features.json gives"),
        (image("uint8", 8, 8, 3), [b"junk"] * 4, "feature 'steps/odd': expected a whole PNG"),
    ],
)
def test_values_that_do_not_fit_their_description(store, tmp_path, feature, values, message):
    with pytest.raises(rs.InputError, match=message):
        rs.ingest(store, write(tmp_path / "toy", STEPS | {"odd": feature}, {"a": [[example(odd=values)]]}))


def test_what_is_refused_before_any_record_is_read(store, folder, monkeypatch):
    def refused(message):
        with pytest.raises(rs.RollstoreError, match=message):
            rs.ingest(store, folder)

    path = folder / "toy-train.tfrecord-00000-of-00002"
    path.symlink_to(path.rename(folder.parent / "outside"))
    refused("leads outside the dataset's folder")
    (folder / "features.json").write_text(json.dumps(group({"label": tensor("int64")})))
    refused(r"without 'steps', so not RLDS \(it has label\)")
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    refused(r"pip install 'rollstore\[rlds\]'")
    (folder / "features.json").unlink()
    refused("lacks features.json")


@pytest.mark.parametrize(
    ("file", "cause"), [("../other", "leads outside"), ("a" * 400, "too long")], ids=["up", "long"]
)
def test_a_shards_name_is_checked_before_any_is_read(store, folder, file, cause):
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][1]["filepathTemplate"] = file
    (folder / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(rs.InputError, match=cause):
        rs.ingest(store, folder, skip_bad=True)
    assert not len(store.select())
