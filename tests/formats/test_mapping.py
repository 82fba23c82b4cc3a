"""What every import shares: names, `map`, `without`, attributes, dry runs, and formats from other packages."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rollstore as rs
from rollstore.formats import plugins, rows
from rollstore.formats.mapping import FieldMap
from rollstore.formats.rollout import Rollout, to_episode
from tests.support import cli, sample

PLUGIN = Path(__file__).with_name("plugin")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([*install, folder / "site", shutil.copytree(PLUGIN, folder / "package")], check=True)
    return folder / "site"


@pytest.fixture
def source(site, tmp_path, monkeypatch):
    """Saves episodes in the plugin's format."""
    monkeypatch.syspath_prepend(site)

    def save(*episodes, name="source"):
        for number, fields in enumerate(episodes):
            (folder := tmp_path / name / f"take{number}").mkdir(parents=True)
            for field, values in fields.items():
                np.save(folder / f"{field}.npy", values)
        return tmp_path / name

    return save


def steps(count=3, **more):
    return {"action": np.arange(count), "rewards": np.ones(count), "obs": np.arange(count + 0.0)} | more


def test_the_docs_show_the_plugin_that_is_tested():
    assert (PLUGIN / "rollstore_npy.py").read_text() in (
        Path(__file__).parents[2] / "docs/adding-a-format.md"
    ).read_text()


def test_usual_names_ends_and_the_final_observation(source, tmp_path):
    path = source(steps(next_obs=[1.0, 2, 9], terminals=[0, 0, 1]), steps(2, timeouts=[False, True], discount=[1, 1]))
    assert rs.ingest(tmp_path / "store", path).episodes == 2
    first, second = (store := rs.open(tmp_path / "store")).select()
    assert (first["observation"].tolist(), first["terminated"], first["truncated"]) == ([0, 1, 2, 9], True, False)
    assert (second["observation"].tolist(), second["terminated"], second["truncated"]) == ([0, 1], False, True)
    assert (first["total_reward"], first["recording"], first["metadata"]) == (3, "take0", None)
    assert rs.Transitions(store.select()).batch(range(4))["next_observation"].tolist() == [1, 2, 9, 1]
    again = rs.ingest(store, shutil.move(path, tmp_path / "moved"))
    assert (again.episodes, again.notes) == (0, {"episode was already there": 2})


def test_what_does_not_fit_is_kept_and_noted(source, tmp_path):
    odd = {"next_obs": [5.0, 6, 7], "obs.depth": [1, 2, 3], "dones": [0, 1, 1], "states": range(4), "events": [8]}
    summary = rs.ingest(tmp_path / "store", source(steps(**odd)))
    episode = (store := rs.open(tmp_path / "store")).episode(0)
    assert episode["observation"].tolist() == [0, 1, 2, 7] and episode["source/next_observation"].tolist() == [5, 6, 7]
    assert episode["observation/depth"].tolist() == [1, 2, 3, None] and episode["source/dones"].tolist() == [0, 1, 1]
    axes = {each["name"]: each["axis"] for each in store.info()["fields"]}
    assert (axes["states"], axes["events"], len(summary.notes)) == ("observation", "events_entry", 4)


def test_equal_episodes_are_all_kept(source, tmp_path):
    assert rs.ingest(tmp_path / "store", source(steps(), steps())).episodes == 2


def test_map_renames_and_gathers_and_without_leaves_out(source, tmp_path):
    numbered = {f"q{number}": np.full(3, number) for number in (10, 2, 1)}
    path = source(steps(won=[0, 0, 1], **numbered, **{"Cam.left": [1, 2, 3], "Cam.right": [4, 5, 6]}))
    rules = {"observation/joints": "q*", "observation/x": "obs", "terminated": "won", "eye": "cam"}
    rs.ingest(tmp_path / "store", path, map=rules, without=["reward", "eye/right"], attributes={"robot": "arm"})
    episode = (store := rs.open(tmp_path / "store")).episode(0)
    assert episode["observation/joints"].tolist() == [[1, 2, 10]] * 3 and episode["eye/left"].tolist() == [1, 2, 3]
    assert (episode["terminated"], episode["robot"], episode["total_reward"]) == (True, "arm", None)
    fields = {each["name"]: each["names"] for each in store.info()["fields"] if each["axis"] != "episode"}
    assert list(fields.pop("observation/joints")) == ["q1", "q2", "q10"]
    assert fields.keys() == {"observation/x", "action", "eye/left"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map": {"reward": "rewrds"}}, "map={'reward': 'rewrds'} finds nothing.*did you mean 'rewards'"),
        ({"without": ["pixels"]}, "without='pixels' finds nothing.*the source has"),
        ({"map": {"episode": "take"}}, "has its own episodes"),
        ({"map": {"length": "obs"}}, "reserved"),
        ({"map": ["obs"]}, "takes a dict"),
        ({"attributes": {"source_key": "a"}}, "fills in 'source_key' itself"),
        ({"only": [7]}, "has no episode 7"),
    ],
)
def test_a_request_that_does_not_fit_is_refused_even_with_skip_bad(source, tmp_path, options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.ingest(store := rs.open(tmp_path / "store", create=True), source(steps()), skip_bad=True, **options)
    assert not len(store)


def test_large_arrays_pass_in_blocks(source, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 1000)
    rng = np.random.default_rng(0)
    frames, cloud = rng.integers(256, size=(41, 32, 32, 3), dtype=np.uint8), rng.random((40, 50))
    rs.ingest(tmp_path / "store", source(steps(40, obs=frames[:-1], next_obs=frames[1:], cloud=cloud)))
    episode = rs.open(tmp_path / "store").episode(0)
    assert np.array_equal(episode["observation"], frames) and np.array_equal(episode["cloud"], cloud)
    assert "source/next_observation" not in episode


def test_a_dry_run_stores_nothing_and_tells_what_the_import_then_does(source, tmp_path):
    path = source(steps(), steps(5), steps(2, extra=[1, 2], dones=[1, 1]), steps(4))
    rs.ingest(tmp_path / "store", path, only=[1])
    before = sorted((tmp_path / "store").rglob("*.lance"))
    planned = rs.ingest(tmp_path / "store", path, dry_run=True)
    assert sorted((tmp_path / "store").rglob("*.lance")) == before
    done = rs.ingest(tmp_path / "store", path)
    assert (planned.episodes, planned.steps, planned.notes) == (
        done.episodes,
        done.steps,
        done.notes,
    ) and done.steps == 9
    origins = {each["name"]: each["columns"] for each in planned.fields}
    assert (planned.layouts, origins["reward"], origins["extra"]) == (["npy"], ["rewards"], ["extra"])


def test_the_flags(source, site, tmp_path):
    frames = np.zeros((3, 32, 32, 3), np.uint8)
    path, store = source(steps(left=frames, right=frames, x=[1, 2, 3])), tmp_path / "store"
    flags = ["--map", "observation=x,obs", "--without", "rewards", "--attribute", "lab=7", "--codec", "left=jpeg"]
    shown = [line.split() for line in cli("ingest", store, path, *flags, "--dry-run", cwd=site).stdout.splitlines()]
    assert ["layout:", "npy"] in shown and ["left", "left", "step", "uint8", "32x32x3", "jpeg"] in shown
    assert shown[-1][:6] == ["would", "add", "1", "episode,", "3", "steps"] and not store.exists()
    cli("ingest", store, path, *flags, cwd=site)
    codecs = {each["name"]: each["codec"] for each in rs.open(store).info()["fields"]}
    assert (codecs["left"], codecs["right"], rs.open(store).episode(0)["lab"]) == ("jpeg", "lossless", 7)


def test_a_folder_gives_one_kind_of_file_and_follows_no_link_out(tmp_path):
    (folder := tmp_path / "run").mkdir()
    np.savez(folder / "take.npz", **steps())
    (folder / "labels.csv").write_text("take,good\n0,1\n")
    with pytest.warns(UserWarning, match="also has labels.csv"):
        assert rs.ingest(tmp_path / "arrays", folder).steps == 3
    (folder / "other.npz").symlink_to(shutil.copy(folder / "take.npz", tmp_path))
    with pytest.raises(rs.InputError, match="leads outside"):
        rs.ingest(tmp_path / "arrays", folder)
    (folder / "1.jsonl").write_text('{"input": "a", "output": "b", "score": 1, "step": 1}\n')
    with pytest.warns(UserWarning, match=r"also has labels\.csv, other\.npz, take\.npz"):
        assert rs.ingest(tmp_path / "logs", folder).episodes == 1


def test_every_value_in_a_list_of_arrays_counts_towards_the_key():
    frames = np.zeros((3, 40, 40))
    frames[1, 20, 20] = 1
    keys = [to_episode(Rollout("x", 0, {"obs": [frame]}), FieldMap()).attributes["source_key"] for frame in frames]
    assert keys[0] == keys[2] != keys[1]


def test_a_plugin_may_give_tensors():
    entries = plugins._entries("action", torch.arange(5000))
    assert np.array_equal(entries.between(0, 5000), np.arange(5000))


@pytest.mark.parametrize(
    ("name", "rules"),
    [("npz-imitation-cartpole", {"truncated": "terminal"}), ("hdf5-robosuite-lift", {"observation": "states"})],
)
def test_advice_to_map_says_that_stored_episodes_do_not_change(tmp_path, name, rules):
    path = sample(f"public/{name}")
    first = rs.ingest(tmp_path / "store", path)
    assert any(f"map={rules}" in note and "must be deleted first" in note for note in first.notes)
    for dry_run in (True, False):
        notes = rs.ingest(tmp_path / "store", path, map=rules, dry_run=dry_run).notes
        assert [n for note, n in notes.items() if "without applying map=;" in note] == [first.episodes]
    rs.open(tmp_path / "store").delete("true")
    again = rs.ingest(tmp_path / "store", path, map=rules)
    assert again.episodes == first.episodes and not any("map=" in note for note in again.notes)


def test_an_import_that_fails_before_its_first_episode_makes_no_store(source, tmp_path, monkeypatch):
    path, store = source(steps()), tmp_path / "new/store"
    with pytest.raises(rs.InputError, match="finds nothing") as raised:
        rs.ingest(store, path, map={"observation": "zzz"})
    assert str(raised.value).count("rewards") == 1
    (log := tmp_path / "1.jsonl").write_text('{"input": "a", "output": "b", "score": 1, "step": 1}\n')
    with pytest.raises(rs.InputError, match="rewards= is wrong"):
        rs.ingest(store, log, rewards=["style"])
    with pytest.warns(UserWarning, match="skipped"), pytest.raises(rs.InputError, match="every record is bad"):
        rs.ingest(store, log, rewards=["style"], skip_bad=True)
    (file := tmp_path / "a.hdf5").write_bytes(b"\x89HDF")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(rs.RollstoreError, match=r"rollstore\[hdf5\]"):
        rs.ingest(store, file)
    with pytest.raises(rs.InputError, match="partial download"):
        rs.ingest(store, sample("public/lerobot-g1-v2.1"))
    assert not store.parent.exists()
    assert rs.ingest(store, path).episodes == len(rs.open(store)) == 1


def test_a_dry_run_counts_what_every_episode_keeps_in_metadata(tmp_path):
    rows = [
        {"input": "a", "output": str(at), "score": 1, "step": 1, "level": level, "parts": [{"a": at}]}
        for at, level in enumerate([1, 2, "high", 4])
    ]
    (log := tmp_path / "1.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    planned, done = (rs.ingest(tmp_path / "store", log, dry_run=dry_run).notes for dry_run in (True, False))
    assert planned == done and done["episode kept 'parts' in metadata"] == 4
