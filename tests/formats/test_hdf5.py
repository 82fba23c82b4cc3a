"""The layouts of HDF5 files, and what is refused in any of them."""

import json
import shutil
import sys

import h5py
import numpy as np
import pytest

import rollstore as rs
from rollstore.formats import rows
from rollstore.formats.interface import Shard
from rollstore.formats.progress import Progress
from rollstore.jobs.tasks import Import
from tests.support import assert_holds, assert_same, picture, ramp_frames, sample

pytestmark = pytest.mark.filterwarnings("ignore:skipped")


def save(path, arrays, attributes=None, **options):
    """attributes: by the path of their group."""
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) else {}))
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)
    return path


def d4rl(**changes):
    """Episodes of 3, 2 and 2 steps: one that terminates, one that runs out of time, and one that the file cuts."""
    seen = np.array([0, 1, 2, 10, 11, 20, 21], np.float32)[:, None]
    arrays = {"observations": seen, "next_observations": seen + 1, "actions": np.arange(7), "rewards": np.ones(7)}
    arrays |= {"terminals": np.arange(7) == 2, "timeouts": np.arange(7) == 4}
    return {name: values for name, values in (arrays | changes).items() if values is not None}


def demos(lengths, prefix="data/demo_"):
    arrays = {}
    for number, length in lengths.items():
        seen = np.arange(length + 1.0)[:, None] + 100 * number
        own = {"actions": np.full((length, 2), number), "rewards": np.ones(length), "states": seen[:-1]}
        own |= {"obs/arm": seen[:-1], "next_obs/arm": seen[1:], "dones": np.arange(length) == length - 1}
        arrays |= {f"{prefix}{number}/{name}": values for name, values in own.items()}
    return arrays


def ends(store):
    return [(each["length"], each["terminated"], each["truncated"]) for each in store.select()]


def test_the_soccer_sample(store):
    path = sample("public/hdf5-flat-soccer/10k.hdf5")
    assert rs.ingest(store, path, dry_run=True).layouts == ["D4RL (HDF5)"]
    assert [rs.ingest(store, each).episodes for each in (path, path.parent)] == [20, 0]
    batch = rs.Transitions(store.select()).batch(range(10_000))
    assert round(float(batch["reward"].double().sum()), 2) == 3623.55
    with h5py.File(path) as file:
        for name in ("observation", "action", "next_observation"):
            assert np.allclose(batch[name], file[f"{name}s"][:])


def test_the_lift_sample(store):
    path = sample("public/hdf5-robosuite-lift/demo.hdf5")
    assert "map={'observation': 'states'}" in str(rs.ingest(store, path, dry_run=True).notes)
    assert rs.ingest(store, path, map={"observation": "states"}).layouts == ["robosuite (HDF5)"]
    (episode,) = store.select()
    assert (episode["length"], round(episode["action"].sum(), 3), episode["total_reward"]) == (412, -291.354, None)
    assert rs.Transitions(store.select()).batch([0])["next_observation"].shape == (1, episode["observation"].shape[1])


def test_the_sample_of_minari_before_0_5(store):
    path = sample("generated/minari-0.4")
    assert [rs.ingest(store, each).episodes for each in (path, path / "data/main_data.hdf5")] == [3, 0]
    assert [(each["length"], len(each["observation"])) for each in store.select()] == [(18, 19), (29, 30), (14, 15)]
    assert store.facts["action_space"]["n"] == 2 and len(rs.Transitions(store.select())) == 61


def test_minari_before_0_5_has_its_metadata_in_attributes(store, tmp_path):
    own = {"observations": [0.0, 1, 2], "actions": [1, 0], "rewards": [[1.0], [2]], "terminations": [[False], [True]]}
    arrays, path = {f"episode_0/{name}": values for name, values in own.items()}, tmp_path / "data/main_data.hdf5"
    with pytest.raises(rs.InputError, match=r"has no metadata\.json"):
        rs.ingest(store, save(path, arrays))
    save(path, arrays, {"/": {"total_episodes": 1, "dataset_id": "old-v0"}, "episode_0": {"seed": "None", "id": 0}})
    assert not rs.ingest(store, tmp_path).notes
    assert_holds(store.episode(0), {"reward": np.array([1.0, 2]), "terminated": True, "source": "old-v0"})


def test_d4rl(store, tmp_path):
    more = {"infos/goal": np.arange(7), "infos/word": [b"a"] * 7, "rewards": np.ones((7, 1))}
    more |= {"metadata/algorithm": "SAC", "metadata/weight": np.zeros((50, 50))}
    summary = rs.ingest(store, path := save(tmp_path / "hop.hdf5", d4rl(**more), compression="gzip"))
    assert ends(store) == [(3, True, False), (2, False, True), (2, False, False)]
    assert rs.Transitions(store.select()).batch(range(7))["next_observation"][:, 0].tolist() == [
        1,
        2,
        3,
        11,
        12,
        21,
        22,
    ]
    episode = store.episode(1)
    assert (episode["info/goal"].tolist(), list(episode["info/word"])) == ([3, 4], ["a", "a"])
    assert (episode["reward"].tolist(), episode["source"], episode["episode_index"]) == ([1, 1], "hop", 1)
    assert store.facts["hdf5"] == {"metadata/algorithm": "SAC"}
    assert "'metadata/weight' has not one entry a step, and is left out" in str(summary.notes)
    assert rs.ingest(store, shutil.move(path, tmp_path / "moved"), without="timeouts").episodes == 0


@pytest.mark.parametrize(
    ("changes", "rules", "expected", "note"),
    [
        ({"timeouts": None}, {}, [(3, 1, 0), (2, 0, 1), (2, 0, 0)], "taken to be truncated"),
        ({"timeouts": None, "next_observations": None}, {}, [(3, 1, 0), (4, 0, 0)], "no timeouts"),
        ({"timeouts": None, "next_observations": None, "terminals": None}, {}, [(7, 0, 0)], "one episode"),
        ({"next_observations": None}, {"goal": "terminals"}, [(5, 0, 1), (2, 0, 0)], ""),
        ({"run": [5, 5, 5, 5, 5, 1, 1]}, {"episode": "run"}, [(5, 0, 1), (2, 0, 0)], "set before its last step"),
    ],
)
def test_where_flat_episodes_end(store, tmp_path, changes, rules, expected, note):
    summary = rs.ingest(store, save(tmp_path / "a.h5", d4rl(**changes)), map=rules)
    assert ends(store) == expected and note in str(summary.notes)


def test_flat_arrays_are_read_once_and_in_blocks(store, tmp_path, monkeypatch):
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda own, at: reads.append((own.name, at)) or read(own, at))
    arrays = {"actions": np.arange(100.0).repeat(3200).reshape(100, -1)}  # A chunk is just under a megabyte.
    with h5py.File(save(tmp_path / "a.h5", arrays, chunks=(40, 3200), compression="gzip"), "a") as file:
        file["timeouts"] = np.arange(100) % 3 == 2
    assert rs.ingest(store, tmp_path / "a.h5").episodes == 34
    assert [at for name, at in reads if name == "/actions"] == [slice(0, 40), slice(40, 80), slice(80, 100)]
    assert_same(np.concatenate([each["action"] for each in store.select()]), arrays["actions"])


def test_an_unknown_layout_lists_its_keys_and_imports_with_a_map(store, tmp_path):
    path = save(tmp_path / "a.h5", {"torque": np.arange(4), "angle": np.arange(4), "over": [0, 1, 0, 1]})
    with pytest.raises(
        rs.InputError, match=r"a\.h5: its layout is not known: it has angle, over, torque.*map={'action': "
    ):
        rs.ingest(store, path)
    with pytest.raises(rs.InputError, match="angle tells where episodes end, so it needs one flag a step"):
        rs.ingest(store, path, map={"action": "torque", "terminated": "angle"})
    rs.ingest(store, path, map={"action": "torque", "observation": "angle", "terminated": "over"})
    assert ends(store) == [(2, True, False)] * 2
    with pytest.raises(rs.InputError, match="'rewards' has 6 entries, and 'actions' 7"):
        rs.ingest(store, save(path, d4rl(rewards=np.ones(6))))


def test_robomimic(store, tmp_path):
    arrays = demos({10: 2, 2: 3, 1: 4}) | {"data/demo_1/dones": [0, 0, 1, 1], "data/demo_2/dones": [0, 0, 0]}
    arrays |= {"mask/train": [b"demo_1", b"demo_10"], "mask/valid": [b"demo_2"], "mask/half": [b"demo_1"]}
    attributes = {"data": {"env_args": json.dumps({"env_name": "Lift", "env_kwargs": {"control_freq": 20}})}}
    attributes["data/demo_2"] = {"num_samples": 3, "model_file": "<mujoco/>", "ep_meta": '{"lang": "lift it"}'}
    summary = rs.ingest(store, path := save(tmp_path / "lift.hdf5", arrays, attributes))
    assert summary.layouts == ["robomimic (HDF5)"] and "map={'truncated': 'dones'}" in str(summary.notes)
    assert ends(store) == [(4, True, False), (3, False, False), (2, True, False)]
    assert [(each["episode_index"], each["split"], each["mask/half"], each.get("task")) for each in store.select()] == [
        (1, "train", True, None),
        (2, "valid", False, "lift it"),
        (10, "train", False, None),
    ]
    assert store.episode(0)["source/dones"].tolist() == [0, 0, 1, 1] and store.episode(1)["model_file"] == "<mujoco/>"
    assert rs.Transitions(store.select()).batch([3])["next_observation/arm"].tolist() == [[104]]
    assert store.facts["fps"] == 20 and rs.ingest(store, path).episodes == 0
    rs.ingest(tmp_path / "other", path, only=[2, 10], map={"truncated": "dones"}, without="model_file")
    assert ends(other := rs.open(tmp_path / "other")) == [(3, False, False), (2, False, True)]
    assert "model_file" not in [each["name"] for each in other.info()["fields"]]
    with pytest.raises(rs.InputError, match="has its own episodes"):
        rs.ingest(store, path, map={"episode": "dones"})


def test_a_folder_of_libero_with_frames_that_are_read_in_blocks(store, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 20_000)
    for first, task in enumerate(["open it", "shut it"]):
        arrays = {"data/demo_0/actions": np.ones((9, 7)), "data/demo_0/obs/view": ramp_frames(9, first=first)}
        described = {"problem_info": json.dumps({"language_instruction": f'"{task}"'}), "env_args": "{}"}
        save(tmp_path / f"suite/{task}.hdf5", arrays, {"data": described}, compression="gzip")
    (tmp_path / "suite/cut.hdf5").write_bytes((tmp_path / "suite/open it.hdf5").read_bytes()[:3000])
    with pytest.raises(rs.InputError, match=r"cannot read .*cut\.hdf5.*truncated file"):
        rs.ingest(store, tmp_path / "suite")
    summary = rs.ingest(store, tmp_path / "suite", skip_bad=True)
    assert "upside down" in str(summary.notes) and summary.notes["bad record skipped"] == 1
    assert [each["task"] for each in store.select()] == ["open it", "shut it"]
    assert_same(store.episode(1)["observation/view"], ramp_frames(9, first=1))


def test_isaac_lab(store, tmp_path):
    arrays = demos({0: 1, 1: 3}) | {f"data/demo_{at}/initial_state/robot/pose": np.ones((1, 7)) for at in (0, 1)}
    attributes = {"data": {"env_args": json.dumps({"type": 2, "sim_args": {"dt": 0.01, "decimation": 5}})}}
    attributes |= {f"data/demo_{at}": {"success": bool(at), "seed": at} for at in (0, 1)}
    assert rs.ingest(store, save(tmp_path / "a.hdf5", arrays, attributes)).layouts == ["Isaac Lab (HDF5)"]
    assert [(each["success"], each["seed"]) for each in store.select()] == [(False, 0), (True, 1)]
    assert store.episode(1)["initial_state/robot/pose"].shape == (1, 7) and store.facts["fps"] == 20


def test_maniskill(store, tmp_path):
    own = {"actions": np.ones((2, 3)), "obs/agent/qpos": np.arange(3.0), "env_states/cube": np.ones((3, 13))}
    own |= {"terminated": [False, False], "truncated": [False, True], "success": [False, True]}
    path = save(tmp_path / "in/a.h5", {f"traj_{at}/{name}": each for name, each in own.items() for at in (0, 1)})
    assert "has no a.json beside it" in str(rs.ingest(store, path, dry_run=True).notes)
    listed = [{"episode_id": at, "episode_seed": 7, "success": True, "elapsed_steps": 2 + at} for at in range(3)]
    path.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": "PickCube-v1"}, "episodes": listed}))
    with pytest.raises(rs.InputError, match=r"episode 1: a\.json says 3 steps, but it has 2"):
        rs.ingest(store, path.parent)
    assert rs.ingest(store, path.parent, skip_bad=True).notes["episode is listed but missing"] == 1
    (episode,) = store.select()
    assert_holds(episode, {"seed": 7, "success": True, "env_id": "PickCube-v1", "truncated": True})
    assert (episode["info/success"].tolist(), len(episode["env_states/cube"])) == ([False, True], 3)
    assert episode["observation/agent/qpos"].tolist() == [0, 1, 2] and episode["total_reward"] is None


def aloha(path, shade):
    files = [picture((shade, 40 * step, 0), (64, 48), "JPEG") for step in range(4)]
    padded = np.array([list(each.ljust(1000, b"\0")) for each in files], np.uint8)
    arrays = {"action": np.full((4, 14), shade), "observations/qpos": np.ones((4, 14))}
    arrays |= {"observations/images/top": padded, "compress_len": [[float(len(each)) for each in files]]}
    save(path, arrays, {"/": {"sim": False, "compress": True}}, chunks=True)
    return files


def test_aloha_keeps_its_jpeg_files(store, tmp_path):
    files = {number: aloha(tmp_path / f"towel/episode_{number}.hdf5", number) for number in (10, 2, 3)}
    (tmp_path / "towel/episode_0.hdf5").write_bytes(b"\x89HDF\r\n")
    assert rs.ingest(store, tmp_path / "towel", only=[2, 10]).layouts == ["ALOHA (HDF5)"]
    assert rs.ingest(store, tmp_path / "towel/episode_10.hdf5").episodes == 0
    with pytest.raises(rs.InputError, match=r"episode 0: cannot read .*episode_0\.hdf5"):
        rs.ingest(store, tmp_path / "towel")
    assert rs.ingest(store, tmp_path / "towel", skip_bad=True).episodes == 1
    assert [(each["episode_index"], each["source"]) for each in store.select()] == [(at, "towel") for at in (2, 10, 3)]
    stored = b"".join(path.read_bytes() for path in (tmp_path / store.path).rglob("*") if path.is_file())
    assert b"".join(files[10]) in stored
    assert store.episode(0)["observation/images/top"].shape == (4, 48, 64, 3)


def test_an_aloha_folder_s_links_stay_inside_it(store, tmp_path):
    aloha(tmp_path / "elsewhere/episode_0.hdf5", 0)
    (tmp_path / "towel").mkdir()
    (tmp_path / "towel/episode_0.hdf5").symlink_to(tmp_path / "elsewhere/episode_0.hdf5")
    with pytest.raises(rs.InputError, match="leads outside"):
        rs.ingest(store, tmp_path / "towel")


def test_a_group_for_each_episode_under_any_name(store, tmp_path):
    summary = rs.ingest(store, save(tmp_path / "a.h5", demos({0: 2, 1: 3}, "run") | {"remark": "dry"}))
    assert ends(store) == [(2, True, False), (3, True, False)] and "'/remark' beside its episodes" in str(summary.notes)


@pytest.mark.parametrize("arrays", [d4rl(), demos({0: 3, 1: 2, 2: 2})])
def test_shards_together_give_everything(store, tmp_path, arrays):
    job = Import(save(tmp_path / "a.h5", arrays))
    for number, count in enumerate([2, 1]):
        job.run(store, progress := Progress(), Shard(number, 2))
        assert progress.episodes == count
    assert sorted(store.select().lengths.tolist()) == [2, 2, 3]


def virtual(group, other):
    layout = h5py.VirtualLayout((2,), "f8")
    layout[:] = h5py.VirtualSource(other, "x", (2,))
    group.create_virtual_dataset("odd", layout)


def filtered(group, _):
    odd = group.create_dataset("odd", (2,), "u1", compression=32015, allow_unknown_filter=True)
    odd.id.write_direct_chunk((0,), b"ab")


def damaged(group, _):
    group.create_dataset("odd", (2,), "f8", compression="gzip").id.write_direct_chunk((0,), b"no gzip")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda group, other: group.__setitem__("odd", h5py.ExternalLink(other, "x")), "odd is a link"),
        (lambda group, _: group.__setitem__("odd", h5py.SoftLink("/nowhere")), "odd is a link"),
        (lambda group, other: group.create_dataset("odd", (2,), "u1", external=[(other, 0, 2)]), "odd is a link"),
        (virtual, "odd is a link"),
        (lambda group, _: group.create_dataset("odd", (10**12,), "f8", chunks=(9,)), "odd claims far more"),
        (lambda group, _: group.create_dataset("odd", (2,), "f8", chunks=(2**26,), maxshape=(None,)), "a chunk of"),
        (lambda group, _: group.__setitem__("odd", group), "'odd' holds itself"),
        (lambda group, _: group.create_dataset("odd", (2,), "f4,i4"), "odd holds neither numbers"),
        (filtered, "filter 32015, which is not installed"),
        (damaged, "cannot read /data/demo_0/odd"),
    ],
)
def test_what_cannot_be_read_safely_is_a_bad_record(store, tmp_path, spoil, message):
    path, other = save(tmp_path / "a.h5", demos({0: 2, 1: 2})), save(tmp_path / "other.h5", {"x": [1.0, 2]})
    with h5py.File(path, "a") as file:
        spoil(file["data/demo_0"], str(other))
    with pytest.raises(rs.InputError, match=rf"a\.h5, episode 0: .*{message}"):
        rs.ingest(store, path)
    assert rs.ingest(store, path, skip_bad=True).episodes == 1
    if "itself" not in message and spoil is not damaged:
        assert rs.ingest(store, path, without="odd").episodes == 1


def test_without_h5py_the_extra_is_named(store, tmp_path, monkeypatch):
    path = save(tmp_path / "a.h5", d4rl())
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(rs.RollstoreError, match=r"pip install 'rollstore\[hdf5\]'"):
        rs.ingest(store, path)


@pytest.mark.parametrize("name", ["observation/state", "state"])
def test_renaming_the_observation_cuts_the_same_episodes(store, tmp_path, name):
    rs.ingest(store, path := save(tmp_path / "a.h5", d4rl(timeouts=None)), map={name: "observations"})
    assert [each["length"] for each in store.select()] == [3, 2, 2] and rs.ingest(store, path).episodes == 0


def test_a_vector_of_observations_keeps_its_final_one(store, tmp_path):
    hand = {"data/demo_0/obs/hand": [5.0, 6], "data/demo_0/next_obs/hand": [6.0, 7]}
    rs.ingest(store, save(tmp_path / "a.h5", demos({0: 2}) | hand), map={"observation/state": "obs/hand,obs/arm"})
    assert store.episode(0)["observation/state"].tolist() == [[5, 0], [6, 1], [7, 2]]
    assert not [name for name in store.episode(0) if name.startswith("source/")]


def test_a_file_that_the_caller_has_open(store, tmp_path):
    with h5py.File(path := save(tmp_path / "a.h5", d4rl())) as file:
        assert rs.ingest(store, path).steps == len(file["actions"])


def test_a_codec_for_no_field_is_pointed_out(store, tmp_path):
    fields = {"img": rs.Field(codec="jpeg"), "action": rs.Field(dtype="int32")}
    (note,) = rs.ingest(store, save(tmp_path / "a.h5", d4rl()), fields=fields, only=[0]).notes
    assert "no field has the name 'img'" in note


def test_the_folder_above_a_dataset_points_to_it(store, tmp_path):
    (above := tmp_path / "above").mkdir()
    save(above / "lift/a.h5", d4rl())
    with pytest.raises(rs.InputError, match=r"such as .*above/lift$"):
        rs.ingest(store, above)


@pytest.mark.parametrize("absent", [{}, {"terminals": None}, {"timeouts": None, "next_observations": None}])
def test_dones_beside_another_flag_mark_any_end(store, tmp_path, absent):
    rs.ingest(store, save(tmp_path / "a.h5", d4rl(dones=np.isin(range(7), (2, 4)), **absent)))
    assert ends(store) == [(3, True, False), (2, False, True), (2, False, False)]


@pytest.mark.parametrize(("arrays", "group"), [(d4rl(), "/"), (demos({0: 7}), "data/demo_0")])
def test_arrays_that_were_not_written_to_their_end_are_noted(store, tmp_path, arrays, group):
    with h5py.File(path := save(tmp_path / "a.h5", arrays, compression="gzip"), "a") as file:
        file[group].create_dataset("effort", (7,), "f4")
        file[group].create_dataset("force", (7,), "f4", chunks=(1,))[0] = 1
    notes = rs.ingest(store, path).notes
    assert [note.split()[0] for note in notes if "never written" in note] == ["'effort'", "'force'"]
