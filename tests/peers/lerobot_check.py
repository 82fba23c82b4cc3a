"""LeRobot's own reader and editing tools against our exports and our `Windows`: make lerobot-check

LeRobot needs another Python, so this file runs here to export, and with an option in LeRobot's environment.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

RECORDED = {"video": "video", "jpeg": "jpeg", "lossless": "lossless", "matrix": "video"}  # each store's codec
DEPTH = "observation.images.depth"


def write_depth(folder):
    """Depth as LeRobot itself records it, and what it reads back, in the recorded unit."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    for kind in ("video", "image"):
        for unit, dtype, scale in (("mm", np.uint16, 1000), ("m", np.float32, 1)):
            root, names = Path(folder) / f"{kind}-{unit}", ["height", "width", "channels"]
            features = {DEPTH: {"dtype": kind, "shape": (64, 96, 1), "names": names, "info": {"is_depth_map": True}}}
            features["action"] = {"dtype": "float32", "shape": (2,), "names": None}
            dataset, rng = LeRobotDataset.create("local/check", 10, features, root=root), np.random.default_rng(0)
            for length in (9, 7):
                for _ in range(length):
                    depth = (rng.uniform(0, 11, (64, 96, 1)) * scale).astype(dtype)
                    dataset.add_frame({DEPTH: depth, "action": rng.random(2, np.float32), "task": "look"})
                dataset.save_episode()
            dataset.finalize()
            dataset = LeRobotDataset("local/check", root=root, depth_output_unit=unit)
            np.save(root.with_suffix(".npy"), [dataset[at][DEPTH][0].numpy() for at in range(len(dataset))])


def read(folder):
    from lerobot.datasets import dataset_tools
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    for case in sorted(Path(folder).glob("*.json")):
        asked, ours = json.loads(case.read_text()), np.load(case.with_suffix(".npz"))
        options = {"delta_timestamps": asked["seconds"], "depth_output_unit": "m" if case.stem.endswith("-m") else "mm"}
        theirs = LeRobotDataset("local/check", root=case.with_suffix(""), **options)
        assert theirs.meta.depth_keys == [DEPTH] * (DEPTH in ours)
        assert len(theirs) == asked["steps"], case
        for row, index in enumerate(asked["indices"]):
            item = theirs[index]
            assert item["task"] == asked["tasks"][row]
            if theirs.meta.has_language_columns:
                assert item["language_persistent"][0]["content"] == "reach"
                assert [each["tool_calls"] for each in item["language_events"]] == [[{"name": "say"}]] * (index == 1)
            for key in ours:
                # Two builds of FFmpeg may round colours differently, by a few of 255 levels.
                slack = 4 / 255 if key in theirs.meta.video_keys else 0
                np.testing.assert_allclose(item[key], ours[key][row], rtol=1e-6, atol=slack, err_msg=f"{case} {key}")
        assert theirs.meta.stats["action"]["mean"].size
        print(f"{case.stem}: {len(asked['indices'])} items agree on {', '.join(ours)}")
        if "observation.grid" not in ours:  # LeRobot's tools fail on a matrix, even in a dataset that it wrote itself.
            edit(theirs, case.with_suffix(".edited"))
    for ours in Path(folder).glob("*.original"):
        pair = [LeRobotDataset("local/check", root=root) for root in (ours.with_suffix(""), ours)]
        merged = dataset_tools.merge_datasets(pair, "local/merged", ours.with_suffix(".both"))
        count = pair[0].num_episodes
        assert_made_of(merged, [(each, at) for each in pair for at in range(each.num_episodes)])
        rest = dataset_tools.delete_episodes(merged, list(range(1, count)), ours.with_suffix(".rest"))
        assert rest.meta.stats.keys() == pair[1].meta.stats.keys()
        print(f"{ours.stem}: merges with the dataset that LeRobot wrote")


def edit(dataset, folder):
    from lerobot.datasets import dataset_tools

    dataset = type(dataset)("local/check", root=dataset.root)
    first, *rest = [(dataset, at) for at in range(dataset.num_episodes)]
    assert_made_of(dataset_tools.delete_episodes(dataset, [0], folder / "deleted"), rest)
    parts = dataset_tools.split_dataset(dataset, {"a": [0], "b": [at for _, at in rest]}, folder)
    assert_made_of(parts["a"], [first])
    merged = dataset_tools.merge_datasets([parts["b"], dataset], "local/merged", folder / "merged")
    assert_made_of(merged, [*rest, first, *rest])
    print(f"{folder.stem}: episodes can be deleted, split off and merged")


def assert_made_of(edited, episodes):
    """episodes: for each of the edited dataset's, the dataset and the episode that it came from."""
    assert edited.num_episodes == len(episodes)
    actions = []
    for row, (source, at) in zip(edited.meta.episodes, episodes, strict=True):
        start = source.meta.episodes[at]["dataset_from_index"]
        actions.append(np.stack(source.hf_dataset["action"][start : start + row["length"]]))
        for step in (0, row["length"] // 2, row["length"] - 1):
            got, expected = edited[row["dataset_from_index"] + step], source[start + step]
            for key in expected.keys() - {"index", "episode_index", "task_index"}:
                is_same = (
                    np.array_equal(got[key], expected[key]) if hasattr(got[key], "shape") else got[key] == expected[key]
                )
                assert is_same, (edited.root, key, step)
    numeric = {key for key, each in edited.features.items() if each["dtype"] not in ("string", "language")}
    assert edited.meta.stats.keys() == numeric
    for name, figure in (("mean", np.mean), ("std", np.std), ("min", np.min)):
        np.testing.assert_allclose(edited.meta.stats["action"][name], figure(np.concatenate(actions), 0), atol=1e-4)


def export(folder):
    import rollstore as rs
    from tests.formats.test_lerobot import dataset
    from tests.formats.test_lerobot_meaning import with_language
    from tests.support import ROOT, ramp_frames

    stores = {name: rs.open(folder / "stores" / name, create=True) for name in ("imported", *RECORDED)}
    rs.ingest(stores["imported"], with_language(dataset(folder / "stores/source", [7, 12, 5]), 24))
    for name, codec in RECORDED.items():
        with stores[name].writer({"observation/images": rs.Field(codec=codec)}, facts={"fps": 10}) as writer:
            for length in (130, 4):
                values = np.random.default_rng(length).random((length + 1, 2, 3), np.float32)
                observation = {"images": {"top": ramp_frames(length + 1)}, "state": values[:, 0]}
                observation |= {"grid": values} if name == "matrix" else {}
                fields = {"observation": observation, "action": values[1:, 1], "reward": values[1:, 0, 0]}
                if codec == "jpeg":
                    writer.add(fields | {"task": ["pick"] * 2 + ["place"] * (length - 2)}, truncated=length == 4)
                else:
                    writer.add(fields, task=f"task {length}", terminated=True)
    for source in sorted((folder / "depth").glob("*.npy")):
        store = stores[f"depth-{source.stem}"] = rs.open(folder / "stores" / source.stem, create=True)
        assert not rs.ingest(store, source.with_suffix("")).notes
        ours = np.concatenate([episode[DEPTH.replace(".", "/")] for episode in store.select()])
        np.testing.assert_allclose(ours, np.load(source), rtol=0, atol=2e-6, err_msg=source.stem)
        print(f"{source.stem}: depth comes in as LeRobot reads it, as {ours.dtype}")
    for name, only in (
        ("public/lerobot-g1-v2.1", [1, 29]),
        ("generated/lerobot-v3-video", [1, 2, 4]),
        ("generated/lerobot-v3-image", None),
    ):
        if (source := ROOT.parent / "shared/data" / name).exists():
            key = source.name.replace(".", "_")
            stores[key] = rs.open(folder / "stores" / key, create=True)
            rs.ingest(stores[key], source, only=only)
            if name.startswith("generated"):
                shutil.copytree(source, folder / f"{key}.original")
    for name, store in stores.items():
        rs.export(store.select(), folder / name, "lerobot")
        fps, fields = (
            store.facts["fps"],
            [each["name"] for each in store.info()["fields"] if each["axis"] == "observation"],
        )
        seconds = {field.replace("/", "."): [-1 / fps, 0] for field in fields} | {
            "action": [at / fps for at in range(8)]
        }
        data = rs.Windows(store.select(), seconds, unit="seconds", fields=["task"], transform=rs.to_lerobot)
        edge = int(data.snapshot.lengths[0])
        indices = sorted({*range(0, len(data), len(data) // 15), edge - 1, edge, len(data) - 1})
        batch = data.batch(indices)
        asked = {"seconds": seconds, "steps": len(data), "indices": indices, "tasks": batch.pop("task")}
        (folder / f"{name}.json").write_text(json.dumps(asked))
        np.savez(folder / f"{name}.npz", **{key: values for key, values in batch.items() if key != "key"})


if sys.argv[1] == "--read":
    read(sys.argv[2])
elif sys.argv[1] == "--write-depth":
    write_depth(sys.argv[2])
else:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*sys.argv[1:], __file__, "--write-depth", f"{scratch}/depth"], check=True)
        export(Path(scratch))
        sys.exit(subprocess.run([*sys.argv[1:], __file__, "--read", scratch]).returncode)
