import csv
import io
import json

import pytest

from tests.support import cli, fill, random_store, run_python


def test_episodes_are_filtered_ordered_and_limited(store):
    fill(store, [1, 5, 3, 4], task="pick")
    result = cli(
        "query", store.path, "--where", "length > 1", "--order-by", "length desc", "--limit", 2, "--format", "json"
    )
    assert [(row["id"], row["start"], row["task"]) for row in json.loads(result.stdout)] == [
        (1, 1, "pick"),
        (3, 9, "pick"),
    ]


def test_every_format(store):
    fill(store, [2])
    query = (
        "select id, sum(length) as n, 'nan'::double as x, any_value(action) as a, null as z from episodes group by id"
    )
    printed = {
        format: cli("query", store.path, query, "--format", format).stdout for format in ("table", "jsonl", "csv")
    }
    assert json.loads(printed["jsonl"]) == {"id": 0, "n": 2, "x": "NaN", "a": [0, 1], "z": None}
    assert printed["csv"] == 'id,n,x,a,z\n0,2,NaN,"[0, 1]",\n'
    assert printed["table"].splitlines() == [
        "id  n    x  a       z",
        "--  -  ---  ------  ----",
        " 0  2  nan  [0, 1]  NULL",
    ]


def test_stored_text_becomes_neither_a_formula_nor_a_control_code(store):
    fill(store, [1], task="=cmd()\x1b[2J\x9b", score=-1)
    query = "select task, score from episodes"
    assert "=cmd()\\x1b[2J\\x9b" in cli("query", store.path, query).stdout
    row = list(csv.reader(io.StringIO(cli("query", store.path, query, "--format", "csv").stdout)))[1]
    assert row[0].startswith("'=cmd()") and row[1] == "-1"


def test_info_lists_the_fields(store):
    given = random_store(store, 0)
    assert "14 episodes" in cli("info", store.path).stdout
    (found,) = json.loads(cli("info", store.path, "--format", "json").stdout)
    camera = next(field for field in found["fields"] if field["name"] == "observation/camera")
    assert found["steps"] == sum(episode["length"] for episode in given)
    assert (camera["codec"], camera["shape"], camera["dtype"]) == ("lossless", [5, 7, 3], "uint8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["select nothing from episodes"], "nothing"),
        (["--where", "length > 9"], "no episode matches"),
        (["from steps", "--limit", 1], "not both"),
    ],
)
def test_a_bad_query_is_one_message(store, arguments, message):
    fill(store, [1])
    result = cli("query", store.path, *arguments, code=1)
    assert result.stderr.startswith("error: ") and message in result.stderr and not result.stdout


def test_a_folder_that_is_no_store_is_one_message(tmp_path):
    assert "no store at" in cli("info", tmp_path, code=1).stderr


@pytest.mark.parametrize("arguments", [["--help"], ["query", "{}"], ["info", "{}"]])
def test_looking_loads_neither_torch_nor_numba(store, arguments):
    random_store(store, 0)
    code = """
        import atexit, sys
        atexit.register(lambda: print("loaded:", [name for name in ("torch", "numba") if name in sys.modules]))
        from rollstore_cli.main import main
        main()
    """
    assert "loaded: []" in run_python(code, *(each.format(store.path) for each in arguments)).stdout
