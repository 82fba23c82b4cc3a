"""What the mapped reader relies on in Lance's files. An upgrade that changes one of these must fail here."""

import warnings

import lance
import numpy as np
import pyarrow as pa
import pytest

import rollstore as rs
from tests.support import assert_holds, fill, random_store, run_python


def episodes_table(store):
    return lance.dataset(f"{store.path}/episodes.lance")


def test_a_row_larger_than_a_page_is_mapped(store, cache):
    values = np.arange(24_000_000, dtype=np.int32).reshape(-1, 3)
    with store.writer() as writer:
        writer.add({"action": values[:5]})
        writer.add({"action": values})
    snapshot = store.select()
    assert len(snapshot._selection.columns["action"].pages.pages) > 1
    assert np.array_equal(snapshot[1]["action"], values)
    assert np.array_equal(rs.Episodes(snapshot).batch([1])["action"][0], values)
    indices = np.random.default_rng(0).integers(len(values), size=999)
    assert np.array_equal(rs.Transitions(snapshot).batch(indices + 5)["action"], values[indices])
    assert not list(cache.iterdir())


@pytest.mark.parametrize("mode", ["reencode", "try_binary_copy"])
def test_lances_own_delete_and_compaction_leave_the_store_mappable(store, cache, mode):
    given = random_store(store, 3)
    episodes_table(store).delete("id % 3 = 0")
    for _ in range(2):
        for episode, expected in zip(store.select(), [each for each in given if each["id"] % 3], strict=True):
            assert_holds(episode, expected)
        episodes_table(store).optimize.compact_files(compaction_mode=mode)
    assert not list(cache.iterdir())


def test_a_column_that_another_tool_adds_reads_as_an_attribute(store):
    fill(store, [2, 3])
    store.table().add_columns({"twice": "length * 2", "label": "cast(length as string)"})
    assert_holds(store.episode(1), {"twice": 6, "label": "3", "action": np.array([10, 11, 12])})
    assert len(fill(store, [1])) == 3


def append_foreign_row(store, **columns):
    table = episodes_table(store)
    row = {"id": [99], "length": [2], "terminated": [False], "truncated": [False]} | columns
    table.insert(pa.table(row, schema=pa.schema([field for field in table.schema if field.name in row])))


def test_null_inside_a_float_field_reads_as_nan(store):
    fill(store, [1])
    append_foreign_row(store, reward=[[None, 2.0]])
    assert np.array_equal(store.episode(99)["reward"], [np.nan, 2], equal_nan=True)


def test_null_inside_an_integer_field_is_an_error(store):
    fill(store, [1])
    append_foreign_row(store, action=[[None, 2]])
    with pytest.raises(rs.StorageError, match="'action' has NULL inside"):
        store.select()


def test_what_cannot_be_mapped_is_decoded_once(store, read_path, cache):
    fill(store, [3, 4])
    store = read_path(store)
    store.select()
    before = {file: file.stat().st_ino for file in cache.iterdir()}
    assert rs.open(store.path).episode(1)["action"].tolist() == [10, 11, 12, 13]
    assert {file: file.stat().st_ino for file in cache.iterdir()} == before


def test_a_column_that_is_decoded_warns_once(store):
    fill(store, [1])
    append_foreign_row(store, reward=[[None, 2.0]])
    with warnings.catch_warnings(record=True, action="always") as warned:
        for _ in range(2):
            rs.open(store.path).select()
    assert [str(each.message).split(" in ")[0] for each in warned] == ["'reward'"]


@pytest.mark.parametrize("count", [1, 30, 900, 5000])
@pytest.mark.parametrize("deleted", ["id < 0", "id % 7 = 0 and id < 2000 or id between 1000 and 1499"])
def test_rows_are_taken_by_address_in_any_order(store, count, deleted):
    rows = pa.table({"id": np.arange(3000), "length": np.arange(3000) * 2})
    rows = rows.cast(pa.schema([episodes_table(store).schema.field(name) for name in rows.column_names]))
    lance.write_dataset(rows, episodes_table(store), mode="append", max_rows_per_file=500, max_rows_per_group=500)
    episodes_table(store).delete(deleted)
    latest = store._database.episodes.latest()
    ids, addresses = latest.index.take(np.random.default_rng(0).integers(len(latest.index.ids), size=count))
    assert latest.take(addresses, ["length", "id"]).to_pydict() == {"length": (ids * 2).tolist(), "id": ids.tolist()}


def test_thousands_of_data_files_need_few_descriptors_and_level_memory(store):
    fill(store, [2])
    table = episodes_table(store)
    rows = table.to_table(columns=["id", "length", "action"]).take(np.zeros(7999, int))
    rows = rows.set_column(0, rows.field(0), pa.array(np.arange(1, 8000)))
    lance.write_dataset(rows, table, mode="append", max_rows_per_file=1, max_rows_per_group=1)
    assert len(episodes_table(store).get_fragments()) == 8000
    code = """
        import resource, sys, numpy as np, rollstore as rs
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        data = rs.Windows(rs.open(sys.argv[1]).select(), {"action": [0]})
        for _ in range(2):
            for _ in range(100):
                assert data.batch(np.arange(16000))["action"].sum() == 8000
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    """
    early, late = map(int, run_python(code, store.path).stdout.split())
    assert late - early < 10
