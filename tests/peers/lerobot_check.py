"""LeRobot's own reader against our exports and our `Windows`: make lerobot-check

LeRobot needs another Python, so this file runs twice: here to export, and with `--read` in LeRobot's environment.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def read(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    for case in sorted(Path(folder).glob("*.json")):
        asked, ours = json.loads(case.read_text()), np.load(case.with_suffix(".npz"))
        theirs = LeRobotDataset("local/check", root=case.with_suffix(""), delta_timestamps=asked["seconds"])
        assert len(theirs) == asked["steps"], case
        for row, index in enumerate(asked["indices"]):
            item = theirs[index]
            assert item["task"] == asked["tasks"][row]
            for key in ours:
                # Two builds of FFmpeg may round colours differently, by a few of 255 levels.
                slack = 4 / 255 if key in theirs.meta.video_keys else 0
                np.testing.assert_allclose(item[key], ours[key][row], rtol=1e-6, atol=slack, err_msg=f"{case} {key}")
        assert theirs.meta.stats["action"]["mean"].size
        print(f"{case.stem}: {len(asked['indices'])} items agree on {', '.join(ours)}")


def export(folder):
    import rollstore as rs
    from tests.formats.test_lerobot import dataset
    from tests.support import ROOT, ramp_frames

    stores = {
        name: rs.open(folder / "stores" / name, create=True) for name in ("imported", "video", "jpeg", "lossless")
    }
    rs.ingest(stores["imported"], dataset(folder / "stores/source", [7, 12, 5]))
    for codec in ("video", "jpeg", "lossless"):
        with stores[codec].writer({"observation/images": rs.Field(codec=codec)}, facts={"fps": 10}) as writer:
            for length in (130, 4):
                values = np.random.default_rng(length).random((length + 1, 2, 3), np.float32)
                observation = {"images": {"top": ramp_frames(length + 1)}, "state": values[:, 0], "grid": values}
                fields = {"observation": observation, "action": values[1:, 1], "reward": values[1:, 0, 0]}
                writer.add(fields, task=f"task {length}", terminated=True)
    for name, only in (("public/lerobot-g1-v2.1", [1, 29]), ("generated/lerobot-v3-video", [1, 2, 4])):
        if (source := ROOT.parent / "shared/data" / name).exists():
            key = source.name.replace(".", "_")
            stores[key] = rs.open(folder / "stores" / key, create=True)
            rs.ingest(stores[key], source, only=only)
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
else:
    with tempfile.TemporaryDirectory() as scratch:
        export(Path(scratch))
        sys.exit(subprocess.run([*sys.argv[1:], __file__, "--read", scratch]).returncode)
