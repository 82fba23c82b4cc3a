"""The names that importers derive. If one changed, importing a source again would double its episodes."""

import shutil
from pathlib import Path

import rollstore as rs

SOURCES = Path(__file__).parent / "sources"
STORE = Path(__file__).parents[1] / "format/store-1"


def _derived(store):
    return [[episode["source_key"], episode["group_id"]] for episode in store.select()]


def of_source(name, folder, named_groups=False):
    """named_groups: import into a store whose `group_id` is text."""
    store = rs.open(folder / f"{name}-{named_groups}", create=True)
    if named_groups:
        with store.writer() as writer:
            writer.add({"reward": [1.0]}, group_id="named")
    rs.ingest(store, SOURCES / name)
    return _derived(store)


def of_stores(numbered, folder):
    """Of the committed store, and of one whose numbered groups meet a number that is taken."""
    copy, merged = rs.open(folder / "copy", create=True), rs.open(folder / "merged", create=True)
    rs.ingest(copy, shutil.copytree(STORE, folder / "store-1"))
    with merged.writer() as writer:
        writer.add({"reward": [1.0]}, group_id=2)
    rs.ingest(merged, numbered.path)
    return [_derived(copy), _derived(merged)]
