"""The total reward of TRL's logs, whose advantages are computed here as GRPO does."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollstore as rs
from tests.support import cli

PAIR = {"is_right": [1.0, 0.0], "parsed_answer": [42.0, 48.0], "advantage": [0.707, -0.707]}


def log(folder, columns, size=2, prompts=None):
    count = len(next(iter(columns.values())))
    prompts = prompts or [f"question {at // size}" for at in range(count)]
    texts = {"step": [1] * count, "prompt": prompts, "completion": list(map(str, range(count)))}
    pq.write_table(pa.table(texts | columns), path := folder / "completions_1.parquet")
    return path


def advantages(totals, size, scaled=True):
    groups = np.float32(totals).reshape(-1, size)
    return (
        (groups - groups.mean(1, keepdims=True)) / (groups.std(1, ddof=1, keepdims=True) + 1e-4 if scaled else 1)
    ).ravel()


def totals(store):
    return store.sql("select total_reward from episodes order by id")["total_reward"].to_pylist()


def test_a_column_that_is_no_reward_is_not_summed(store, tmp_path):
    (note,) = rs.ingest(store, log(tmp_path, PAIR)).notes
    assert note.startswith("episode's total_reward is is_right, since advantage does not follow parsed_answer")
    assert (totals(store), store.episode(1)["parsed_answer"]) == ([1, 0], 48)


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize(
    ("weights", "said"),
    [
        ([1, 1, 1], "right + format + length"),
        ([1, 1, 0], "right + format, since"),
        ([1, 0.2, 0], "right + 0.2 * format, fitted"),
        ([1, 0.5, -0.01], "0.5 * format + -0.01 * length"),
    ],
)
def test_weights_are_found_from_the_advantages(store, tmp_path, weights, said, scaled):
    rng = np.random.default_rng(0)
    parts = {
        "right": rng.integers(2, size=32) * 1.0,
        "format": rng.random(32),
        "length": rng.integers(99, size=32) * 1.0,
    }
    parts["format"][3] = np.nan  # A reward function may return None.
    true = np.nansum(np.stack(list(parts.values()), 1) * weights, 1)
    summary = rs.ingest(store, log(tmp_path, parts | {"advantage": advantages(true, 4, scaled)}, 4))
    np.testing.assert_allclose(totals(store), true, atol=1e-6)
    assert said in "".join(summary.notes)


@pytest.mark.parametrize("seed", range(12))
def test_no_ranking_contradicts_the_advantage(store, tmp_path, seed):
    rng, size = np.random.default_rng(seed), 2 + seed % 3
    parts = rng.integers(4, size=(3, size * (1 + seed // 3))) * 1.0
    given = advantages(rng.choice([0, 0.3, 1, 2], 3) @ parts, size)
    rs.ingest(store, log(tmp_path, dict(zip("abc", parts, strict=True)) | {"advantage": given}, size))
    pairs = "episodes x join episodes y using (group_id)"
    wrong = "x.advantage > y.advantage + 0.01 and x.total_reward <= y.total_reward"
    assert not len(store.sql(f"select 1 from {pairs} where {wrong}"))


def test_a_prompt_that_makes_two_groups_keeps_its_rewards(store, tmp_path):
    true = [1.0, 0.0, 0.0, 5.0, 7.0, 7.0]
    rs.ingest(store, log(tmp_path, {"right": true, "advantage": advantages(true, 3)}, prompts=["the same"] * 6))
    assert totals(store) == true


@pytest.mark.parametrize(
    ("columns", "expected", "said"),
    [
        ({"a": [0.0, 1.0], "b": [2.0, 3.0], "advantage": [1.0, -1.0]}, [None, None], "is NULL, since advantage"),
        ({"reward": [0.0, 1.0], "b": [3.0, 0.0], "advantage": [1.0, -1.0]}, [3, 1], "is reward + b"),
        ({"reward": [1.0, 0.0], "b": [3.0, 0.0], "advantage": [1.0, -1.0]}, [1, 0], "is reward"),
        ({"a": [0.0, 1.0], "b": [2.0, 3.0]}, [2, 4], "is a + b, with no advantage"),
    ],
)
def test_the_summary_says_what_was_summed(store, tmp_path, columns, expected, said):
    assert said in "".join(rs.ingest(store, log(tmp_path, columns)).notes)
    assert totals(store) == expected


def test_an_argument_chooses_the_columns(store, tmp_path):
    path = log(tmp_path, PAIR)
    with pytest.raises(rs.InputError, match=r"no column of numbers 'right'; it has .*is_right"):
        rs.ingest(store, path, rewards=["right"])
    result = cli("ingest", store.path, path, "--reward", "is_right", "--reward", "parsed_answer=0.5")
    assert "is_right + 0.5 * parsed_answer, as asked, though advantage ranks" in result.stdout
    (tmp_path / "1.jsonl").write_text(json.dumps({"input": "a", "output": "b", "score": 1, "acc": True, "fmt": 3}))
    rs.ingest(store, tmp_path / "1.jsonl", rewards={"acc": 2, "fmt": 1})
    assert totals(store) == [22, 24, 5]
    for source, rewards in ((store, ["a"]), ("CartPole-v1", ["a"]), (path, []), (path, {"is_right": np.nan})):
        with pytest.raises(rs.InputError, match=r"reward|weight"):
            rs.ingest(tmp_path / "other", source, rewards=rewards)
    assert not (tmp_path / "other").exists()
