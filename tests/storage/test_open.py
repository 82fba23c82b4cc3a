import lancedb
import pytest

import rollstore as rs
from tests.support import fill


def test_lancedb_opens_the_tables(store):
    fill(store, [2, 3], task="pick")
    assert sorted(lancedb.connect(store.path).list_tables().tables) == ["episodes", "media"]
    assert store.table().search().where("length = 3").to_list()[0]["action"] == [10, 11, 12]


def test_a_missing_store_is_not_made_unasked(tmp_path):
    with pytest.raises(rs.StorageError, match="no store at"):
        rs.open(tmp_path / "missing")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "thesis.txt"])
def test_other_content_is_left_alone(tmp_path, name):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(rs.StorageError, match="not a rollstore store"):
        rs.open(tmp_path / name, create=True)
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_newer_format_is_refused(store, tmp_path):
    (tmp_path / "store/rollstore.json").write_text('{"format_version": 3}')
    with pytest.raises(rs.StorageError, match="upgrade rollstore"):
        rs.open(store.path)


@pytest.mark.parametrize("name", ["it's 100% #1?", "数据 a%20b"])
def test_any_folder_name_works(tmp_path, name):
    store = rs.open(tmp_path / name, create=True)
    assert fill(store, [2])[0]["action"].tolist() == [0, 1]
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_an_empty_store_reads_as_empty(store):
    assert len(store) == len(store.select()) == len(store.sql("from steps")) == store.info()["steps"] == 0
    with pytest.raises(rs.InputError, match="no episode 0"):
        store.episode(0)
