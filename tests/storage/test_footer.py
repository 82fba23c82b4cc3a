"""The footer is read without Lance, so it must agree with Lance, and damage must not get past it as a crash."""

import struct
from pathlib import Path

import numpy as np
import pytest
from lance.file import LanceFileReader

import rollstore as rs
from rollstore.storage.footer import read_columns
from tests.support import fill, random_store, rewrite, run_python


def test_pages_lie_where_lance_says(store):
    random_store(store, 0)
    rewrite(store, "2.0")
    kinds = set()
    for path in Path(store.path).glob("*.lance/data/*"):
        content, theirs = path.read_bytes(), LanceFileReader(str(path)).metadata().columns
        ours = read_columns(lambda at, size, data=content: data[at : at + size], len(content), range(len(theirs)))
        expected = [[[(each.position, each.size) for each in page.buffers] for page in c.pages] for c in theirs]
        assert [[page.buffers for page in column] for column in ours] == expected
        kinds |= {page.encoding.kind for column in ours for page in column}
    assert kinds >= {"values", "list", "binary"}


def test_a_damaged_footer_is_a_storage_error_or_leaves_the_pages_inside_the_file(store):
    fill(store, [2, 3], task="pick")
    (path,) = Path(store.path).glob("episodes.lance/data/*")
    content, rng, rows = path.read_bytes(), np.random.default_rng(0), store._database.episodes.latest()
    (first,) = struct.unpack("<Q", content[-40:-32])
    refused = 0
    for at in rng.integers(first, len(content), 500):
        path.write_bytes(content[:at] + rng.bytes(1) + content[at + 1 :])
        try:
            rows.check_mapping(0)
        except rs.StorageError as error:
            assert f"{path} is damaged" in str(error)
            refused += 1
        else:
            layout = rows._map(0, rows.schema.field("action"))
            assert layout is None or all(page.position + page.size <= len(content) for page in layout.pages)
    assert refused > 50


def test_the_backends_and_the_cache_do_not_import_lance():
    code = """
        import sys, rollstore.storage.origin, rollstore.storage.cache, rollstore.storage.backends.bucket
        print([name for name in sys.modules if name.startswith("lance")])
    """
    assert run_python(code).stdout == "[]\n"


@pytest.mark.filterwarnings("error")
def test_text_that_no_row_of_a_file_has_is_still_mapped(store):
    with store.writer() as writer:
        writer.add({"reward": [1.0, 2.0], "note": ["a", "b"]})
        writer.add({"reward": [3.0]})
    store.delete(where="id = 0")
    store.compact()
    assert rs.Transitions(store.select()).batch([0])["reward"].tolist() == [3.0]
