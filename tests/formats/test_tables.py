"""Tables with a row for each step, in CSV and Parquet."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollstore as rs
from rollstore.formats.driver import run_import
from rollstore.formats.interface import Request, Shard
from rollstore.formats.mapping import FieldMap
from rollstore.formats.progress import Progress
from rollstore.formats.registry import readers_for
from tests.support import assert_holds, picture, sample

TABLE = """episode,step,obs_0,obs_1,action,reward,done,level
3,0,0.5,1,1,0.25,False,easy
3,1,1.5,2,0,1,True,easy
3,2,2.5,3,,,,easy
7,0,3.5,4,1,-1,False,hard
7,1,4.5,5,1,2,False,hard
"""
HEADER, *ROWS = TABLE.splitlines()
EXPECTED = [
    {
        "observation": np.array([[0.5, 1], [1.5, 2], [2.5, 3]]),
        "action": np.array([1, 0]),
        "reward": np.array([0.25, 1]),
        "terminated": True,
        "level": "easy",
    },
    {
        "observation": np.array([[3.5, 4], [4.5, 5]]),
        "reward": np.array([-1.0, 2]),
        "terminated": False,
        "level": "hard",
    },
]


def saved(folder, text, name="steps.csv"):
    content = text if isinstance(text, bytes) else text.encode()
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


def test_the_real_cartpole_needs_no_flags(store):
    summary = rs.ingest(store, sample("public/csv-cartpole"))
    assert (summary.episodes, summary.steps) == (100, 5000)
    assert sum(episode["action"].sum() for episode in store.select()) == 2502
    first = store.episode(0)
    assert (first["config_length"], first["observation"].shape, "reward" in first) == (0.5, (50, 4), False)
    assert first["observation"][0, 0] == -0.01002521188412362
    transitions = rs.Transitions(store.select())
    assert len(transitions) == 4900
    np.testing.assert_allclose(transitions[0]["next_observation"], first["observation"][1], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TABLE, "it's [a]*.csv"),
        (TABLE.replace(",", "\t"), "steps.tsv.gz"),
        (TABLE.replace(",", ";").replace(".", ",").replace("\n", "\r\n"), "STEPS.CSV"),
        ("\ufeff" + "\n".join([HEADER.upper(), *ROWS]), "steps.csv"),
        ("My run,,,,,,,\n,,,,,,,\n" + TABLE.replace("\n7,0", "\n,,,,,,,\n\n7,0"), "steps.csv"),
        ("\n".join([HEADER, *(ROWS[at] for at in (4, 2, 0, 3, 1))]), "steps.csv"),
        (TABLE.replace(",", ", ").replace(" easy", "easy").replace(" hard", "hard").replace("\n", ",\n"), "steps.csv"),
    ],
)
def test_a_table_is_the_same_however_it_is_saved(store, tmp_path, text, name):
    assert rs.ingest(store, saved(tmp_path, text, name)).steps == 4
    for episode, expected, number in zip(store.select(), EXPECTED, (3, 7), strict=True):
        assert_holds(episode, expected | {"episode_index": number})
    assert rs.ingest(store, saved(tmp_path, TABLE, "plain.csv")).episodes == 0 or name == "steps.csv"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4.5", "N/A", "column 'obs_0' seems to hold numbers.*row 6 has 'N/A'"),
        ("4.5", '"4,5"', "column 'obs_0' seems to hold numbers.*'4,5'"),
        (",4,", ',"4,000",', "may mark decimals or thousands"),
        ("7,1,", "Total,1,", "column 'episode' seems to hold numbers.*'Total'"),
        ("7,1,", ",1,", "'episode' is empty in row 5"),
        ("7,1,", "7,0,", "'step' does not rise.*map={'episode': "),
        ("4.5", "", "episode 7: .*column 'obs_0' is empty at step 1"),
        ("2,False,hard", "2", "Line: 6.*as many cells"),
        (HEADER, "1,2,3,4,5,6,7,8", "must be a header"),
        (HEADER, f"My run\n{HEADER}", "Line: 2.*no title above its header"),
        ("obs_1", "obs_0", "two columns 'obs_0'"),
        (HEADER, "a,b,c,d,e,f,g,h", "not a TRL dump.*its columns are a, b.*map={'episode': "),
    ],
)
def test_what_cannot_be_read_is_named(store, tmp_path, old, new, message):
    with pytest.raises(rs.InputError, match=message):
        rs.ingest(store, saved(tmp_path, TABLE.replace(old, new)))


@pytest.mark.parametrize(
    "cells", [["NA", "NA", "1"], ['"[1, None]"'] * 3, ["[1 ... 3]"] * 3, ["5%"] * 3, ["tensor(1.)"] * 3]
)
def test_numbers_never_become_text(store, tmp_path, cells):
    with pytest.raises(rs.InputError, match="column 'x' seems to hold numbers"):
        rs.ingest(store, saved(tmp_path, "action,x\n" + "".join(f"1,{cell}\n" for cell in cells)))


def test_done_flags_lists_and_empty_cells(store, tmp_path):
    text = 'state,action,force,timeout,done\n[1. 2.],"(1, 2)",,0,1\n"[3, 4e0]",,,,\n'
    text += '[5 6],"[3,4]",2,0,0\n[7 8],[5 6],,1,0\n'
    assert rs.ingest(store, saved(tmp_path, text)).steps == 3
    one, other = store.select()
    assert_holds(one, {"observation": np.array([[1.0, 2], [3, 4]]), "action": np.array([[1, 2]]), "terminated": True})
    assert (other["truncated"], other["force"].tolist(), one["force"].tolist()) == (True, [2, None], [None])


def test_terminated_comes_before_done_and_a_vector_can_be_left_out(store, tmp_path):
    path = saved(tmp_path, "obs_0,obs_1,action,done,terminated,truncated\n1,2,3,1,0,1\n1,2,4,1,1,0\n")
    rs.ingest(store, path, without="observation")
    assert [(each["terminated"], "observation" in each) for each in store.select()] == [(False, False), (True, False)]


def test_names_with_dots(store, tmp_path):
    columns = {"episode_index": [0, 0], "observation.state": [[1], [2]], "action": [3, 4], "next.reward": [0.5, 1]}
    pq.write_table(pa.table(columns), tmp_path / "steps.parquet")
    rs.ingest(store, tmp_path / "steps.parquet")
    assert_holds(store.episode(0), {"observation/state": np.array([[1], [2]]), "total_reward": 1.5})


def test_a_late_row_decides_a_columns_type(store, tmp_path):
    rs.ingest(store, saved(tmp_path, "action,reward\n" + "1,0\n" * 20000 + "1,0.5\n"))
    assert_holds(store.episode(0), {"length": 20001, "total_reward": 0.5})


def test_the_map_overrides_every_guess(store, tmp_path):
    path = saved(tmp_path, "env,run,x,y,u,over,junk\na,1,1,2,3,0,1\nb,1,4,5,6,1,2\na,1,7,8,9,0,?\n")
    rules = {"episode": "env,run", "observation": "y,x", "action": "u", "truncated": "over"}
    preview = rs.ingest(store, path, map=rules, without="junk", dry_run=True)
    assert {each["name"]: each["columns"] for each in preview.fields}["observation"] == ["y", "x"]
    rs.ingest(store, path, map=rules, without="junk")
    assert_holds(store.episode(0), {"observation": np.array([[2, 1], [8, 7]]), "env": "a", "truncated": False})
    assert_holds(store.episode(1), {"action": np.array([6]), "env": "b", "truncated": True})
    assert rs.ingest(store, path, map=rules | {"observation": "x"}, without="junk").episodes == 0


def test_a_folder_has_a_file_for_each_episode(store, tmp_path):
    (folder := tmp_path / "runs").mkdir()
    for number in (10, 2):
        saved(folder, f"obs,act,joint1,joint2\n1,{number},1,2\n2,0,3,4\n", f"run_{number}.csv")
    rs.ingest(store, folder)
    assert [(each["episode_index"], each["action"][0]) for each in store.select()] == [(2, 2), (10, 10)]
    assert store.episode(0)["joint"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.filterwarnings("ignore:skipped")
def test_parquet_with_structs_pictures_ragged_lists_and_a_bad_episode(store, tmp_path):
    columns = {
        "episode_id": [0, 1, 0, 1, 2],
        "obs": [{"camera": picture() if at < 4 else b"junk", "speed": [at, 0.5]} for at in range(5)],
        "action": pa.array(range(5), pa.int8()),
        "boxes": [[[1, 2]], [], [[3, 4], [5, 6]], None, []],
        "say": pa.array(list("abcde")).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "steps.parquet", row_group_size=2)
    assert rs.ingest(store, tmp_path / "steps.parquet", skip_bad=True).episodes == 2
    expected = {"observation/speed": np.array([[0, 0.5], [2, 0.5]]), "action": np.int8([0, 2]), "say": ["a", "c"]}
    assert_holds(store.episode(0), expected | {"boxes": [np.array([[1, 2]]), np.array([[3, 4], [5, 6]])]})
    assert store.episode(1)["boxes"][1] is None and store.episode(1)["observation/camera"].shape == (2, 8, 12, 3)


@pytest.mark.parametrize("is_exported", [False, True])
def test_shards_together_give_everything(store, tmp_path, is_exported):
    path = saved(tmp_path, TABLE)
    if is_exported:
        rs.ingest(tmp_path / "first", path)
        rs.export(rs.open(tmp_path / "first").select(), path := tmp_path / "steps.parquet", "parquet")
    progress = Progress()
    for number in range(3):
        request = Request(store, progress, shard=Shard(number, 3))
        run_import(readers_for(path, False, False, FieldMap()), request)
    assert (len(store), progress.notes["episode was already there"]) == (2, 0)


def test_a_vectors_columns_go_by_their_names(store, tmp_path):
    rs.ingest(store, saved(tmp_path, "state_x,state_y,action,next_state_y,next_state_x\n1,2,0,4,3\n"))
    rs.ingest(store, saved(tmp_path, "state_y,state_x,action,next_state_y,next_state_x\n6,5,0,8,7\n"))
    assert [each["observation"].tolist() for each in store.select()] == [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]


def test_a_table_that_grew_adds_only_its_new_episode(store, tmp_path):
    text = "episode,action\nb,1\nc,2\n"
    assert [rs.ingest(store, saved(tmp_path, each)).episodes for each in (text, text + "a,3\n")] == [2, 1]


@pytest.mark.parametrize("cells", [("[1 2]\n0,[3]", "[1]\n0,[2 3]"), (2**53, 2**53 + 1)])
def test_episodes_that_hardly_differ_are_both_taken(store, tmp_path, cells):
    assert [rs.ingest(store, saved(tmp_path, f"episode,action\n0,{each}\n")).episodes for each in cells] == [1, 1]


def test_no_cell_becomes_another_number(store, tmp_path):
    for rows, cause in [("1.1,0\n1.10,0", "one number"), ("01,0\n1,0", "one number"), ("0,1\n0,1e999", "'1e999'")]:
        with pytest.raises(rs.InputError, match=cause):
            rs.ingest(store, saved(tmp_path, f"episode,action\n{rows}\n"))
    rs.ingest(store, saved(tmp_path, "episode,action\n3,0xFFFFFFFFFFFFFFFF\n3.0,1\n"))
    assert store.episode(0)["action"].tolist() == [2**64 - 1, 1]


@pytest.mark.parametrize(
    ("name", "end", "is_noted"), [("a.csv", "", True), ("a.csv", "5\n", False), ("a.csv.gz", "", False)]
)
def test_a_last_number_that_may_be_cut_short_is_pointed_out(store, tmp_path, name, end, is_noted):
    summary = rs.ingest(store, saved(tmp_path, f"action,reward\n0,0.25\n1,0.2{end}", name))
    assert ("may be cut short" in str(summary.notes)) == is_noted
