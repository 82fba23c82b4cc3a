"""Advantages from expressions, by several keys, and for each turn."""

import pickle
from collections import defaultdict

import numpy as np
import pytest

import rollstore as rs
from tests.support import fill, run_python


def reference(rows):
    """rows: an id, a score and a group. Returns each id's advantages in order."""
    scores, found = defaultdict(list), defaultdict(list)
    for _, score, group in rows:
        scores[group] += [] if score is None else [score]
    for id, score, group in rows:
        others = scores[group]
        is_zero = score is None or len(others) == 1
        found[id].append(0 if is_zero else (score - np.mean(others)) / (np.std(others, ddof=1) + 1e-8))
    return found


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """A snapshot that the store has since moved on from, and its episodes."""
    store, rng, episodes = rs.open(tmp_path_factory.mktemp("played"), create=True), np.random.default_rng(0), []
    with store.writer(fields={"ids": rs.Field(ragged=True)}) as writer:
        for id in range(40):
            steps = range(rng.integers(1, 5))
            fields = {
                "reward": [float(rng.integers(5)) for _ in steps],
                "bonus": [None if step and rng.random() < 0.4 else float(rng.integers(3)) for step in steps],
                "state": [str(rng.choice(["a", "b"])) for _ in steps],
                "ids": [np.arange(rng.integers(1, 6)) for _ in steps],
            }
            attributes = {"group_id": id % 3 if id % 7 else None, "task": "xy"[id % 2], "ok": bool(rng.integers(2))}
            writer.add(fields, **attributes)
            episodes.append(fields | attributes | {"id": id, "judge": rng.random(len(steps)).tolist()})
            episodes[-1]["group"] = id % 3 if id % 7 else f"alone {id}"
    store.annotate("judge", {each["id"]: each["judge"] for each in episodes})
    snapshot = store.select("id % 5 > 0")
    store.annotate("ok", dict.fromkeys(range(40), True))
    store.delete("id < 10")
    store.compact()
    return snapshot, [each for each in episodes if each["id"] % 5]


@pytest.mark.parametrize(
    ("score", "by", "slowly"),
    [
        ("ok", ["group_id", "task"], lambda e: (e["ok"], (e["group"], e["task"]))),
        ("ok and length > 1", "id % 4", lambda e: (e["ok"] and len(e["ids"]) > 1, e["id"] % 4)),
        ("total_reward/length", ("upper(task)",), lambda e: (np.mean(e["reward"]), e["task"])),
        ("0.1 * len(ids) -- turns", "group_id + 1", lambda e: (0.1 * len(e["ids"]), e["group"])),
        ("nullif(length, 2)", "true", lambda e: (None if len(e["ids"]) == 2 else len(e["ids"]), 0)),
        ("(select max(judge) from steps where episode_id = id)", "task", lambda e: (max(e["judge"]), e["task"])),
    ],
)
def test_episodes_against_the_reference(played, score, by, slowly):
    snapshot, episodes = played
    expected = reference([(each["id"], *slowly(each)) for each in episodes])
    assert snapshot.advantages(score, by) == pytest.approx({id: value for id, (value,) in expected.items()})


@pytest.mark.parametrize(
    ("score", "by", "slowly"),
    [
        ("reward", "group_id", lambda e, t: (e["reward"][t], e["group"])),
        ("bonus", ["task", "step", "state"], lambda e, t: (e["bonus"][t], (e["task"], t, e["state"][t]))),
        ("total_reward", ["task", "step // 2"], lambda e, t: (sum(e["reward"]), (e["task"], t // 2))),
        ("2 * judge", "group_id + 1", lambda e, t: (2 * e["judge"][t], e["group"])),
        ("len(ids)", "step", lambda e, t: (len(e["ids"][t]), t)),
        ("(reward > 2)::int + ok::int", "task", lambda e, t: ((e["reward"][t] > 2) + e["ok"], e["task"])),
        (
            "sum(reward) over (partition by id order by step desc)",
            "state",
            lambda e, t: (sum(e["reward"][t:]), e["state"][t]),
        ),
    ],
)
def test_turns_against_the_reference(played, score, by, slowly):
    snapshot, episodes = played
    expected = reference([(each["id"], *slowly(each, step)) for each in episodes for step in range(len(each["ids"]))])
    found = snapshot.advantages(score, by)
    assert {id: each.tolist() for id, each in found.items()} == {
        id: pytest.approx(each) for id, each in expected.items()
    }


@pytest.mark.parametrize(
    ("score", "by", "kind", "said"),
    [
        ("total_rewrd", "task", rs.InputError, "did you mean 'total_reward'"),
        ("ok", "tsk", rs.InputError, "did you mean 'task'"),
        ("1 + total_rewrd", "task", rs.QueryError, "did you mean 'total_reward'"),
        ("reward + lenght", "task", rs.QueryError, "did you mean 'length'"),
        ("task::int", "task", rs.QueryError, "Could not convert"),
        ("state", "task", rs.InputError, "must be a number"),
        ("upper(task)", "task", rs.InputError, "must be a number"),
        ("ids", "task", rs.InputError, "one plain value a step"),
        ("[length]", "task", rs.InputError, "one plain value"),
        ("unnest([1, 2])", "task", rs.InputError, "one plain value"),
        ("1 / (reward - reward)", "task", rs.InputError, "episode 1 has an infinite"),
        ("ok", "null", rs.InputError, "no selected episode has it"),
        ("ok", [], rs.InputError, "one or more"),
        (None, "task", rs.InputError, "score is a name"),
    ],
)
def test_mistakes(played, score, by, kind, said):
    with pytest.raises(kind, match=said):
        played[0].advantages(score, by)


def test_turns_can_be_annotated_even_beside_episodes_without_them(store):
    with store.writer() as writer:
        for fields in ({}, {"reward": [1, 0]}, {"action": [1]}, {"reward": [3]}):
            writer.add(fields, group_id=0)
    for score in ("reward", "reward * 1"):
        store.annotate("advantage", store.select().advantages(score, ["group_id", "step"], scale=False))
        assert [each["advantage"].tolist() for each in store.select()] == [[], [-1, 0], [0], [1]]
    assert store.select("id = 0").advantages("reward")[0].tolist() == []


def test_no_episodes_have_no_advantages(store):
    assert store.select().advantages() == store.select().advantages("judge + 1", ["task", "step"]) == {}
    assert store.annotate("advantage", {}) == 0


def test_only_an_expression_needs_duckdb(store, tmp_path):
    snapshot = fill(store, [1, 3], group_id=0)
    (tmp_path / "snapshot").write_bytes(pickle.dumps(snapshot))
    code = """if True:
        import pickle, sys
        snapshot = pickle.load(open(sys.argv[1], "rb"))
        assert snapshot.advantages("length", ["group_id", "terminated"], scale=False).keys() == {0, 1}
        assert not {"duckdb", "lance"} & set(sys.modules)
        print(snapshot.advantages("-length", scale=False))"""
    assert run_python(code, tmp_path / "snapshot").stdout.strip() == "{0: 1.0, 1: -1.0}"


def test_having_no_score_at_all_is_warned_of(store, recwarn):
    with store.writer() as writer:
        for score in (0.0, 1.0):
            writer.add({"action": [1]}, score=score, group_id=0)
    assert store.select().advantages("score", scale=False) == {0: -0.5, 1: 0.5}
    assert not [each for each in recwarn if "advantage" in str(each.message)]
    with pytest.warns(UserWarning, match="no selected episode has a value of 'total_reward'.*score=") as warned:
        assert store.select().advantages() == {0: 0, 1: 0}
    assert warned[0].filename == __file__
