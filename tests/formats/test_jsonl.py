"""Atropos groups, and the dumps of verl and TRL."""

import base64
import gzip
import json
import signal
import subprocess
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollstore as rs
from rollstore.formats import files
from tests.support import cli, command, environment, picture, sample

PNG = base64.b64encode(picture()).decode()
PLAIN = {"tokens": [[0, 5, 6], [0, 7]], "masks": [[-100, 5, 6], [0, 7]], "scores": [1, -0.5]}
SHOWN = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}]
AWKWARD = [
    PLAIN,
    PLAIN,
    PLAIN | {"images": [PNG, PNG], "messages": [[{"role": "user", "content": SHOWN}], "é plain"], "env_id": 3},
    PLAIN | {"images": [None, "no picture, but long enough to be tried as one"], "advantages": [], "overrides": None},
    PLAIN | {"images": PNG, "policy_version": 7, "advantages": [[1, 2, 3, 4], [0.1, float("nan")]], "_atropos": 1},
    PLAIN | {"images": [[f"data:image/png;base64,{PNG}", PNG], f"{PNG[:40]}\n{PNG[40:]}"], "messages": ["\ud800", []]},
    PLAIN | {"scores": [float("nan"), None], "masks": [[0, 1, 1], [0, 0]], "extra": [{"a": 1}, 2], "id": "x"},
    PLAIN | {"scores": [1], "masks": [[1], [0, None]], "ref_logprobs": [None, [-float("inf"), 1.0]]},
    PLAIN | {"distill_token_ids": [[[1, 2]] * 3, [[1], [2, 3]]], "distill_logprobs": [[[0.5]] * 3, [[0.5, 1.5]] * 2]},
    {"tokens": [[]], "masks": [[]], "scores": [0.0], "inference_logprobs": [[]], "policy_version": [2]},
]


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def load(path):
    return [json.loads(line, parse_constant=str) for line in path.read_text().splitlines()]


def test_awkward_groups_survive_import_and_export(store, tmp_path):
    source = save(tmp_path / "groups.jsonl", AWKWARD)
    summary = rs.ingest(store, source)
    assert (summary.episodes, summary.notes["rollout kept 'advantages' in metadata"]) == (19, 1)
    assert rs.ingest(store, source).episodes == 0
    assert not rs.export(store.select(), tmp_path / "out.jsonl", "atropos").notes
    assert load(tmp_path / "out.jsonl") == load(source)
    episodes = list(store.select())
    assert len({episode["group_id"] for episode in episodes}) == len(AWKWARD)
    assert [each["loss_mask"].tolist() for each in (*episodes[:2], *episodes[12:14])] == [
        [0, 1, 1],
        [1, 1],
        [0, 1, 1],
        [0, 0],
    ]
    assert [episodes[at]["total_reward"] for at in (0, 1, 12, 13)] == [1, -0.5, None, None]
    assert (episodes[4]["env_id"], episodes[8]["policy_version"], episodes[5]["messages"]) == (3, 7, "é plain")
    assert PNG not in episodes[4]["messages"] and len(episodes[4]["images"]) == 1
    assert len(store._database.version().media.index.ids) == 1


def test_a_selection_and_late_scores_are_exported(store, tmp_path):
    rs.ingest(store, save(tmp_path / "groups.jsonl", [AWKWARD[6]]))
    store.annotate("total_reward", {1: 3.0})
    with store.writer() as writer:
        writer.add({"tokens": [4, 5], "loss_mask": [False, True]}, total_reward=1, task="own")
    summary = rs.export(store.select("id > 0"), tmp_path / "out.jsonl", "atropos")
    assert "'task'" in str(summary.notes)
    assert load(tmp_path / "out.jsonl") == [
        {"tokens": [[0, 7]], "masks": [[0, 0]], "scores": [3], "extra": [2], "id": "x"},
        {"tokens": [[4, 5]], "masks": [[-100, 5]], "scores": [1]},
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("humor_3", [4, 8252, 2.5758]),
        ("MeteorologyForecastRL", [16, 49452, 106]),
        ("gsm8k_dpo_rollouts_6", [2, 4096, 2]),
    ],
)
def test_the_atropos_samples(store, tmp_path, name, expected):
    rs.ingest(store, source := sample(f"public/atropos/{name}.jsonl"))
    (row,) = store.sql("select count(*), sum(length), round(sum(total_reward), 4) from episodes").to_pylist()
    assert list(row.values()) == expected
    assert "gsm" not in name or [episode["loss_mask"].sum() for episode in store.select()] == [36, 70]
    rs.export(store.select(), tmp_path / "out.jsonl", "atropos")
    assert load(tmp_path / "out.jsonl") == load(source)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.rstrip().encode()),
    ],
)
def test_a_file_as_people_save_it_is_the_same_file(store, tmp_path, saved):
    clean = save(tmp_path / "clean.jsonl", AWKWARD[:3])
    (tmp_path / "other").write_bytes(saved(clean.read_text()))
    assert (rs.ingest(store, tmp_path / "other").episodes, rs.ingest(store, clean).episodes) == (6, 0)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_torn_last_line_is_a_warning(store, tmp_path, pack):
    path = save(tmp_path / "groups", [PLAIN] * 300 + [PLAIN | {"noise": [at**7 for at in range(900)]}])
    path.write_bytes(pack(path.read_bytes())[:-30])
    with pytest.warns(UserWarning, match="cut short in line 301"):
        assert rs.ingest(store, path).episodes == 600


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"tokens": [[1.5]], "masks": [], "scores": []}', "field 'tokens': rollout 0"),
        (b'{"tokens": [[1]], "masks": [[1]]}', "field 'scores'"),
        (b'{"tokens": ', "not valid JSON"),
        (b"[1]", "expected a JSON object"),
        (b'{"a": "\xe9"}', "is not UTF-8"),
        (b'{"a": [1, ' + b"[" * 70 + b"]" * 70 + b"]}", "nested more than 64"),
        (b"[" * 5000, "nested more than 64"),
        (b"x" * 30_000, "over the limit"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named_or_skipped(store, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(files, "MAX_LINE", 10_000)
    good = json.dumps(PLAIN).encode()
    (tmp_path / "groups.jsonl").write_bytes(b"\n".join([good, line, good]))
    with pytest.raises(rs.InputError, match=f"groups.jsonl, line 2: .*{message}"):
        rs.ingest(store, tmp_path / "groups.jsonl")
    with pytest.warns(UserWarning, match="line 2"):
        rs.ingest(store, tmp_path / "groups.jsonl", skip_bad=True)
    assert len(store) == 4


def test_an_unknown_source_makes_no_store(tmp_path):
    save(tmp_path / "other.jsonl", [{"request_id": 1}])
    (tmp_path / "empty").mkdir()
    for source, message in (
        ("other.jsonl", "has the keys request_id"),
        ("empty", "no LeRobot"),
        ("no.jsonl", "no file"),
    ):
        assert message in cli("ingest", tmp_path / "store", tmp_path / source, code=1).stderr
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_import_is_finished_by_running_it_again(store, tmp_path, number):
    source = save(tmp_path / "groups.jsonl", [PLAIN | {"padding": "x" * 20_000}] * 4000)
    process = subprocess.Popen(command("ingest", store.path, source), env=environment(), stderr=subprocess.DEVNULL)
    while not len(store) and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(number)
    assert process.wait() in (130, -9)
    assert 0 < len(store) < 8000
    rs.ingest(store, source)
    assert list(store.sql("select count(*), count(distinct group_id) from episodes").to_pylist()[0].values()) == [
        8000,
        4000,
    ]


def test_verl_and_trl_dumps_become_text_episodes(store, tmp_path):
    (tmp_path / "dumps").mkdir()
    for step in (9, 10):
        rows = [
            {"input": "2+2", "output": text, "gts": ["4"], "score": score, "step": step}
            for text, score in (("5", 0), ("4", 0.5))
        ]
        save(tmp_path / f"dumps/{step}.jsonl", rows)
    columns = {"step": [3, 3], "prompt": ["a", "a"], "completion": ["b", "c"], "advantage": [1.0, -1.0]}
    pq.write_table(
        pa.table(columns | {"format": [1.0, None], "correct": [1.0, 0.0]}), tmp_path / "dumps/completions_3.parquet"
    )
    assert [rs.ingest(store, tmp_path / "dumps").episodes for _ in range(2)] == [6, 0]
    query = "select trainer_step, list(coalesce(output, completion) order by id), sum(total_reward) from episodes"
    rows = store.sql(f"{query} group by group_id, trainer_step order by min(id)").to_pylist()
    assert [list(row.values()) for row in rows] == [[9, ["5", "4"], 0.5], [10, ["5", "4"], 0.5], [3, ["b", "c"], 2]]
    assert store.episode(0)["metadata"] == {"gts": ["4"]}
