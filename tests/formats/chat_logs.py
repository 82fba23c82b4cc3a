"""Small logs, and ways to save and read them."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq

import rollstore as rs


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id, name="ls", arguments="{}"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path, row_group_size=2)
        return path
    text = "".join(json.dumps(row) + "\n" for row in rows) if ".jsonl" in path.name else json.dumps(rows, indent=1)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def episodes(store):
    return [store.episode(id) for id in store.select().ids.tolist()]


def exported(store, path):
    rs.export(store.select(), path, "chat")
    return [json.loads(line) for line in path.read_text().splitlines()]


def listed(entries):
    return [None if each is None else each.tolist() for each in entries]
