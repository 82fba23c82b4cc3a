"""The layouts of .npz files."""

import io
import zipfile

import numpy as np
import pytest

import rollstore as rs
from rollstore.formats.interface import Shard
from rollstore.formats.npz import members
from rollstore.formats.progress import Progress
from rollstore.jobs.tasks import Import
from tests.support import sample

ROWS = np.arange(7, dtype=np.float32)


def saved(path, **arrays):
    path.parent.mkdir(exist_ok=True)
    np.savez_compressed(path, **arrays)
    return path


def listed(store, name):
    return [np.asarray(store.episode(id)[name]).tolist() for id in store.select().ids]


def test_imitations_cartpole(store):
    root = sample("public/npz-imitation-cartpole")
    summary = rs.ingest(store, root)
    assert (summary.episodes, summary.steps) == (57, 26_964)
    assert sum(map(sum, listed(store, "reward"))) == len(rs.Transitions(store.select())) == 26_964
    assert np.array_equal(np.concatenate(listed(store, "observation")), np.load(root / "final.npz")["obs"])
    assert rs.ingest(store, root / "final.npz").episodes == 0


def test_imitation(store, tmp_path):
    infos = np.array([{}] * 5)
    path = saved(tmp_path / "a.npz", obs=ROWS, acts=ROWS[:5], infos=infos, terminal=[True, False], indices=[2])
    assert "'infos' is a pickle" in "".join(rs.ingest(store, path).notes)
    assert listed(store, "observation") == [[0, 1, 2], [3, 4, 5, 6]]
    assert (listed(store, "action"), listed(store, "terminated")) == ([[0, 1], [2, 3, 4]], [True, False])
    rs.ingest(other := rs.open(tmp_path / "other", create=True), path, map={"truncated": "terminal"})
    assert (listed(other, "truncated"), listed(other, "terminated")) == ([True, False], [False, False])


def test_stable_baselines(store, tmp_path):
    arrays = {"obs": ROWS, "actions": ROWS[:, None], "rewards": ROWS[:, None], "episode_returns": [3.0, 18.0]}
    rs.ingest(store, saved(tmp_path / "a.npz", **arrays, episode_starts=np.isin(ROWS, (0, 3))))
    assert listed(store, "observation") == listed(store, "reward") == [[0, 1, 2], [3, 4, 5, 6]]
    assert (listed(store, "episode_returns"), listed(store, "terminated")) == ([3, 18], [False, False])


def test_ogbench(store, tmp_path):
    path = saved(tmp_path / "a.npz", observations=ROWS, actions=ROWS, qpos=ROWS, terminals=np.isin(ROWS, (2, 6)))
    rs.ingest(store, path)
    assert listed(store, "observation") == listed(store, "qpos") == [[0, 1, 2], [3, 4, 5, 6]]
    assert (listed(store, "action"), listed(store, "truncated")) == ([[0, 1], [3, 4, 5]], [True, True])
    assert rs.ingest(tmp_path / "other", path, map={"terminated": "terminals"}).steps == 7


def test_d4rls_keys_and_other_names(store, tmp_path):
    flags = {"terminals": ROWS == 2, "timeouts": ROWS == 6}
    path = saved(tmp_path / "a.npz", observations=ROWS, next_observations=ROWS + 1, actions=ROWS, rewards=ROWS, **flags)
    rs.ingest(store, path)
    assert listed(store, "observation") == [[0, 1, 2, 3], [3, 4, 5, 6, 7]]
    assert (listed(store, "terminated"), listed(store, "truncated")) == ([True, False], [False, True])
    path = saved(tmp_path / "b.npz", x=ROWS, u=ROWS, run=ROWS // 3)
    with pytest.raises(rs.InputError, match=r"b.npz.*it has x, u, run.*map={'action': "):
        rs.ingest(store, path)
    assert rs.ingest(store, path, map={"observation": "x", "action": "u", "episode": "run"}).episodes == 3


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_file_for_each_episode(store, tmp_path):
    for number in (10, 2, 3):
        arrays = {"obs": ROWS, "action": ROWS[:6], "word": np.array([b"go"] * 6), "done": number == 2, "task": "lift"}
        saved(tmp_path / f"all/episode_{number}.npz", **arrays)
    (tmp_path / "all/episode_3.npz").write_bytes((tmp_path / "all/episode_3.npz").read_bytes()[:-30])
    with pytest.raises(rs.InputError, match=r"episode_3.npz.*cut short"):
        rs.ingest(store, tmp_path / "all")
    assert rs.ingest(store, tmp_path / "all", skip_bad=True).episodes == 1
    assert (listed(store, "episode_index"), listed(store, "terminated")) == ([2, 10], [True, False])
    assert (listed(store, "task"), listed(store, "word")[0]) == (["lift"] * 2, ["go"] * 6)
    assert len(rs.Transitions(store.select())) == 12


def test_an_episode_whose_actions_lead_to_their_rows(store, tmp_path):
    rs.ingest(
        store, saved(tmp_path / "a.npz", image=ROWS, action=ROWS, reward=ROWS[:, None], discount=1.0 * (ROWS < 6))
    )
    assert listed(store, "action") == listed(store, "reward") == [[1, 2, 3, 4, 5, 6]]
    assert (listed(store, "observation/image"), listed(store, "terminated")) == ([ROWS.tolist()], [True])


def test_dreamers_chunks(store, tmp_path):
    rows = np.arange(12.0)
    flags = {"is_first": np.isin(rows, (0, 5, 9)), "is_last": np.isin(rows, (4, 8)), "is_terminal": rows == 4}
    stream = {"vector": rows, "action": rows, "reward": rows * ~flags["is_first"], **flags}
    for name, start, stop in (("c-a", 0, 2), ("c-a", 0, 3), ("a-b", 3, 4), ("b-d", 4, 9), ("d-e", 9, 12)):
        path = tmp_path / f"replay/20250101T120000F000001-{name}-{stop - start}.npz"
        saved(path, **{key: values[start:] for key, values in stream.items()})
    for number in range(2):
        Import(path.parent).run(store, Progress(), Shard(number, 2))
    assert listed(store, "observation/vector") == [[0, 1, 2, 3, 4], [9, 10, 11], [5, 6, 7, 8]]
    assert listed(store, "action") == [[0, 1, 2, 3], [9, 10], [5, 6, 7]]
    assert listed(store, "reward") == [[1, 2, 3, 4], [10, 11], [6, 7, 8]]
    assert (listed(store, "terminated"), listed(store, "truncated")) == ([True, False, False], [False, False, True])
    path.write_bytes(b"")
    with pytest.warns(match="skipped.*d-e"):
        assert rs.ingest(store, path.parent, skip_bad=True).notes["episode was already there"] == 2


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_large_members_are_read_in_parts_and_checked_first(tmp_path, monkeypatch, save, order):
    monkeypatch.setattr(members, "BLOCK_BYTES", 5000)
    rng, path = np.random.default_rng(0), tmp_path / "a.npz"
    values = np.asarray(rng.integers(0, 9, (9000, 7)), ">i4", order=order)
    values[4000:8000] = 0
    save(path, values=values)
    rows = members.Npz(path).arrays["values"]
    for start in [8990, *rng.integers(0, 9000, 200).tolist()]:
        assert np.array_equal(rows.between(start, start + 50), values[start : start + 50])
    content = bytearray(path.read_bytes())
    content[-500] ^= 1
    path.write_bytes(content)
    with pytest.raises(rs.InputError, match="damaged"):
        members.Npz(path).arrays["values"].between(0, 1)


def test_a_header_that_claims_too_much(store, tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("actions.npy", header.getvalue())
    with pytest.raises(rs.InputError, match=r"a.npz: 'actions' claims the shape"):
        rs.ingest(store, tmp_path / "a.npz")


def test_imitation_gives_no_advice_that_was_taken(store, tmp_path):
    np.savez(path := tmp_path / "a.npz", obs=np.zeros(4), acts=[0, 1], indices=[1], terminal=[True, True])
    assert "map={'truncated': 'terminal'}" in " ".join(rs.ingest(store, path, dry_run=True).notes)
    assert not rs.ingest(store, path, map={"truncated": "terminal"}).notes


def test_equal_arrays_are_other_episodes_by_their_numbers_or_single_values(store, tmp_path):
    for name, score in {"seed0_ep1": 1, "seed0_ep2": 1, "a": 2, "b": 3}.items():
        saved(tmp_path / f"all/{name}.npz", obs=ROWS, action=ROWS, score=score)
    assert [rs.ingest(store, tmp_path / "all").episodes for _ in range(2)] == [4, 0]


def test_crafters_done_at_a_time_limit_is_no_termination(store, tmp_path):
    rs.ingest(store, saved(tmp_path / "a.npz", image=ROWS, action=ROWS, reward=ROWS, done=ROWS == 6, discount=ROWS > 0))
    assert (listed(store, "terminated"), listed(store, "truncated")) == ([False], [True])
