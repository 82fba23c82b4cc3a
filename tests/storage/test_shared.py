"""Shared fields: each value is stored once, and everything reads as if it were not."""

import pickle
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import lance
import numpy as np
import pytest

import rollstore as rs
from rollstore.storage.table import Table
from rollstore.store import database_of
from rollstore.write import blocks
from tests.format import reader
from tests.support import assert_same, picture

PLAIN = {
    "prompt_ids": rs.Field(axis="prompt"),
    "embedding": rs.Field(axis="episode"),
    "patches": rs.Field(ragged=True),
    "said": rs.Field(),
    "goal": rs.Field(),
    "photo": rs.Field(axis="photo"),
    "prompt": rs.Field(),
    "level": rs.Field(),
}
SHARED = {name: replace(field, shared=True) for name, field in PLAIN.items()}
PROMPT = {"prompt_ids": SHARED["prompt_ids"]}


def rollout(prompt, number=0):
    """The fields and attributes of a rollout. Some prompts lack a column, or have an empty or a missing entry."""
    rng = np.random.default_rng(prompt)
    fields = {
        "prompt_ids": rng.integers(1000, size=prompt % 4 * 3, dtype=np.int32),
        "patches": [rng.random((size, 2), np.float32) for size in (prompt % 3 + 1, 0, 2)],
        "said": [f"é{prompt}", "", None if prompt % 2 else "so"],
        "goal": rng.random((3, 2)) < 0.5,
        "photo": [picture((prompt, 0, 0))],
        "reward": np.full(3, float(number)),
    }
    attributes = {"prompt": f"prompt {prompt}", "level": prompt, "source_key": f"{prompt}-{number}"}
    return fields, attributes | ({"embedding": rng.random(4, np.float32)} if prompt != 2 else {})


def write(store, prompts, fields=SHARED, first=0):
    with store.writer(fields) as writer:
        for number, prompt in enumerate(prompts, first):
            given, attributes = rollout(prompt, number)
            writer.add(given, **attributes)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items() if name not in ("created_at", "id")}
    return list(map(plain, value)) if isinstance(value, list) else value.tolist() if hasattr(value, "tolist") else value


def contents(snapshot):
    return [plain(episode) for episode in snapshot]


def held(store, name, table="shared"):
    """How many values of a column a table holds."""
    column = lance.dataset(f"{store.path}/{table}.lance").to_table([name])[name]
    return len(column) - column.null_count


def prompts_of(store):
    return [episode["prompt_ids"].tolist() for episode in store.select()]


def assert_alike(store, twin):
    assert contents(pickle.loads(pickle.dumps(store.select()))) == contents(twin.select())
    for query in (
        "select * exclude (id, created_at, photo) from episodes",
        "select step, patches, said, goal from steps",
        "select entry, prompt_ids from entries('prompt')",
    ):
        assert store.sql(query).equals(twin.sql(query)), query


@pytest.fixture
def twin(tmp_path):
    """For the same episodes, without sharing."""
    return rs.open(tmp_path / "twin", create=True)


def test_it_reads_like_a_store_that_shares_nothing(store, twin, read_path):
    rng = np.random.default_rng(0)
    for turn, fields in enumerate([PLAIN, SHARED, PLAIN]):  # The last writer shares too, without being told.
        prompts = rng.integers(5, size=8).tolist()
        write(store, prompts, fields, 8 * turn)
        write(twin, prompts, PLAIN, 8 * turn)
    assert held(store, "prompt", "episodes") == 8
    for each in (store, twin):
        each.annotate("prompt", {1: "first", 9: "second"})
        each.annotate("embedding", {10: np.ones(4, np.float32)}, axis="episode")
    store.compact()
    assert_alike(store := read_path(store), twin)
    assert_alike(rs.open(store.path, check=True), twin)
    batches = [
        rs.Episodes(each.select(), fields=["prompt_ids", "patches"]).batch([20, 3, 9, 20]) for each in (store, twin)
    ]
    assert_same(*map(dict, batches))
    assert store.verify() == []
    assert store.search("second")["id"].to_pylist() == [9]


def test_a_writer_stores_a_value_once_and_compact_merges_those_of_writers(store, twin):
    for turn in range(3):
        write(store, [1, 3, 1, 3], first=4 * turn)
        write(twin, [1, 3, 1, 3], PLAIN, 4 * turn)
    assert (held(store, "prompt_ids"), held(store, "data", "media"), held(store, "prompt_ids", "episodes")) == (6, 6, 0)
    assert held(store, "level", "episodes") == 12  # A reference would be no smaller.
    store.compact(), twin.compact()
    assert [held(store, name) for name in ("prompt_ids", "prompt", "patches", "said", "embedding")] == [2] * 5
    assert (held(store, "data", "media"), held(twin, "data", "media")) == (2, 6)
    assert (store.info()["format_version"], store.verify()) == (2, [])
    assert_alike(store, twin)
    ours, theirs = (list(map(plain, reader.read(each.path)[0].values())) for each in (store, twin))
    assert ours == theirs


def test_deleting_a_rollout_harms_no_other_and_the_last_one_frees_the_value(store):
    write(store, [1, 1, 3])
    write(store, [1], first=3)
    store.compact()
    store.tag("all")
    snapshot, before = store.select(), contents(store.select())
    for id, left, values in ((0, [1, 2, 3], 2), (1, [2, 3], 2), (3, [2], 1), (2, [], 0)):
        store.delete("source_key like ?", [f"%-{id}"])
        store.compact()
        assert contents(store.select()) == [before[at] for at in left]
        assert (held(store, "prompt"), held(store, "data", "media"), store.verify()) == (values, values, [])
    assert held(store, "id") == 0
    assert contents(snapshot) == contents(rs.open(store.path, version="all").select()) == before


def test_live_writers_go_on_using_values_that_were_merged_or_lost_their_episodes(store):
    with store.writer(PROMPT) as first, store.writer(PROMPT) as second, store.writer(PROMPT) as third:
        for writers in ([second, third], [first], []):  # The first writer's copy replaces one that has an alias.
            for writer in writers:
                writer.add({"prompt_ids": [1, 2]})
                writer.flush()
            store.compact()
            store.delete("true")
            store.compact()
            assert held(store, "prompt_ids") == 1
        for writer in (first, second, third):
            writer.add({"prompt_ids": [1, 2]})
    store.compact()
    assert (prompts_of(store), held(store, "prompt_ids"), store.verify()) == ([[1, 2]] * 3, 1, [])


def test_values_with_the_same_bytes_or_checksum_are_told_apart(store):
    fields = {"a": rs.Field(axis="a", shared=True), "b": rs.Field(axis="b", shared=True), "t": rs.Field(shared=True)}
    given = [({"a": ["ab", "c"], "b": ["a", "bc"]}, "plumless"), ({"a": ["a", "bc"], "b": ["abc"]}, "buckeroo")]
    for _ in range(2):
        with store.writer(fields) as writer:
            for lists, text in given:  # The two texts have the same CRC-32.
                writer.add(lists, t=text)
    store.compact()
    assert [({"a": each["a"], "b": each["b"]}, each["t"]) for each in store.select()] == given * 2
    assert [held(store, name) for name in fields] == [2, 2, 2]


def test_documents_are_shared(store):
    messages = [{"role": "user", "content": "Add 2 and 2."}]
    with store.writer({"prompt": rs.Field(shared=True)}) as writer:
        for answer in "45":
            writer.add({}, prompt=messages, completion=answer)
    assert ([each["prompt"] for each in store.select()], held(store, "prompt")) == ([messages] * 2, 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_shared_list_of_numbers_becomes_a_document_when_its_length_varies(store):
    given = [[1, 2], [1, 2], [1, 2, 3], [1, 2], [1, 2, 3]]
    with store.writer({"choices": rs.Field(shared=True)}) as writer:
        for choices in given:
            writer.add({"reward": [0.0]}, choices=choices)
    store.compact()
    assert ([each["choices"] for each in store.select()], held(store, "choices"), store.verify()) == (given, 2, [])


def test_a_shared_column_is_widened_beside_a_writer_and_a_tag(store):
    with store.writer(PROMPT, flush_seconds=3600) as slow:
        slow.add({"prompt_ids": np.int8([1, 2])})
        slow.flush()
        store.tag("narrow")
        slow.add({"prompt_ids": np.int8([3])})
        with store.writer() as other:
            other.add({"prompt_ids": np.int32([70_000])})
            other.add({"prompt_ids": np.int32([1, 2])})
        slow.add({"prompt_ids": np.int8([1, 2])})
    store.compact()
    assert sorted(prompts_of(store)) == [[1, 2], [1, 2], [1, 2], [3], [70_000]]
    assert (held(store, "prompt_ids"), store.episode(0)["prompt_ids"].dtype, store.verify()) == (3, np.int32, [])
    assert rs.open(store.path, version="narrow").episode(0)["prompt_ids"].dtype == np.int8


def test_a_widening_that_is_cut_off_reads_right_and_is_finished_later(store, monkeypatch):
    for fields in ({"prompt_ids": PLAIN["prompt_ids"]}, PROMPT):
        with store.writer(fields) as writer:
            writer.add({"prompt_ids": np.int8([1, 2])})
    overwrite = Table.overwrite

    def cut_off(table, *arguments):
        if table.name == "episodes":
            raise rs.StorageError("cut off")
        overwrite(table, *arguments)

    with monkeypatch.context() as patch, store.writer() as writer, pytest.raises(rs.StorageError, match="cut off"):
        patch.setattr(Table, "overwrite", cut_off)
        writer.add({"prompt_ids": np.int32([70_000])})
    assert prompts_of(store) == store.sql("select prompt_ids from episodes")[0].to_pylist() == [[1, 2]] * 2
    with store.writer() as writer:
        writer.add({"prompt_ids": np.int8([3])})
    assert database_of(store).episodes.latest().specs["prompt_ids"].dtype == "int32"
    assert (prompts_of(store), store.verify()) == ([[1, 2], [1, 2], [3]], [])


def test_a_value_that_a_widened_column_cannot_hold_fails_only_its_own_episodes(store):
    writer = store.writer(PROMPT, flush_seconds=3600)
    ids = [writer.add({"prompt_ids": [value]}) for value in (2**60 + 1, 5, 2**60 + 1)]
    with store.writer() as other:
        other.add({"prompt_ids": [0.5]})
    for id in ids[::2]:
        with pytest.raises(rs.StorageError, match=f"episode {id} was not stored, since another writer has widened"):
            writer.flush()
    writer.close()
    assert (prompts_of(store), store.verify()) == ([[5.0], [0.5]], [])


def test_a_commit_that_fails_after_the_values_is_tried_again_without_doubles(store, monkeypatch):
    commit = Table.commit

    def refused(table, *arguments, **options):
        if table.name == "episodes":
            raise rs.StorageError("refused")
        commit(table, *arguments, **options)

    with store.writer(PROMPT, flush_seconds=3600) as writer:
        writer.add({"prompt_ids": [1, 2]})
        with monkeypatch.context() as patch, pytest.raises(rs.StorageError, match="refused"):
            patch.setattr(Table, "commit", refused)
            writer.flush()
        store.compact()
    assert (prompts_of(store), held(store, "id"), store.verify()) == ([[1, 2]], 1, [])


def test_stepped_spilled_and_recovered_episodes_share_with_whole_ones(store, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_LOADED_BYTES", 0)
    goals = np.random.default_rng(0).random((40, 1 << 14))
    with store.writer({"goal": rs.Field(shared=True), "task": rs.Field(shared=True)}) as writer:
        for turn in range(3):
            episode = writer.begin(task="reach")
            for goal in goals:
                episode.step({"goal": goal})
            writer.flush()
            if turn < 2:
                episode.end()
        with database_of(store).folder.lock("upkeep"):
            copy = shutil.copytree(store.path, tmp_path / "killed", ignore=shutil.ignore_patterns("leases"))
        writer.add({"goal": goals}, task="reach")
    killed = rs.open(copy)
    killed.compact()
    for each, count in ((store, 4), (killed, 3)):
        assert [np.array_equal(episode["goal"], goals) for episode in each.select()] == [True] * count
        assert (held(each, "goal"), held(each, "task"), held(each, "goal", "episodes"), each.verify()) == (1, 1, 0, [])


def flip(store, content):
    """Damage the shared value that has these bytes, in the oldest file that holds it."""
    files = sorted(Path(store.path, "shared.lance/data").iterdir(), key=lambda file: file.stat().st_mtime_ns)
    file = next(file for file in files if content in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(content, content.upper()))


def test_damage_to_a_value_names_its_episodes_and_a_repair_can_be_undone(store):
    write(store, [1, 3, 1])
    write(store, [1], first=3)
    store.compact()
    ids, before = store.select().ids.tolist(), contents(store.select())
    flip(store, b"prompt 1")
    checked = rs.open(store.path, check=True)
    assert plain(checked.episode(ids[1])) == before[1]
    for read in (lambda: checked.episode(ids[3]), lambda: checked.sql("select prompt from episodes")):
        with pytest.raises(rs.StorageError, match="checksum"):
            read()
    found = store.verify(repair=True)
    assert [each.episodes for each in found if "shared value" in each.problem] == [[ids[0], *ids[2:]]]
    store.compact()
    assert (contents(store.select()), store.verify()) == ([before[1]], [])
    store.verify(undo=True)
    assert contents(store.select()) == [
        each | {"prompt": each["prompt"].replace("prompt 1", "PROMPT 1")} for each in before
    ]


def test_a_damaged_value_never_replaces_its_sound_double(store):
    write(store, [1])
    write(store, [1], first=1)
    flip(store, b"prompt 1")
    with pytest.raises(rs.StorageError, match="checksum"):
        store.compact()
    store.verify(repair=True)
    store.compact()
    assert [each["prompt"] for each in store.select()] == ["prompt 1"]


def test_a_lost_value_or_table_is_an_error_and_not_an_absent_field(store):
    write(store, [1])
    lance.dataset(f"{store.path}/shared.lance").delete("prompt is not null")
    for read in (store.select, lambda: store.sql("select prompt from episodes")):
        with pytest.raises(rs.StorageError, match="the shared value of 'prompt' in episode 0 is missing"):
            read()
    assert [each.episodes for each in store.verify()] == [[0]]
    shutil.rmtree(f"{store.path}/shared.lance")
    with pytest.raises(rs.StorageError, match=r"shared\.lance is missing"):
        rs.open(store.path).select()


def test_a_shared_clock_that_runs_backwards_is_named(store):
    with store.writer({"time": rs.Field(shared=True)}) as writer:
        for times in ([0.0, 1.0], [1.0, 0.0], [1.0, 0.0]):
            writer.add({"time": times})
    store.writer({"time": rs.Field(clock=True)}).close()
    assert [(each.episodes, "backwards" in each.problem) for each in store.verify()] == [([1, 2], True)]


@pytest.mark.parametrize("format", ["rollstore", "parquet"])
def test_copies_go_on_sharing(store, twin, tmp_path, format):
    write(store, [1, 3], PLAIN)
    write(store, [1, 3], first=2)
    rs.export(store.select(), out := tmp_path / f"out.{format}", format)
    rs.ingest(twin, out, dry_run=True)
    rs.ingest(twin, out)
    assert (held(twin, "prompt_ids"), held(twin, "prompt_ids", "episodes")) == (2, 0)
    assert_alike(twin, store)
    assert rs.ingest(twin, out, dry_run=True).episodes == 0


def test_in_a_bucket(bucket, twin):
    for turn in range(2):
        write(bucket, [1, 3, 1], first=3 * turn)
        write(twin, [1, 3, 1], PLAIN, 3 * turn)
    bucket.compact()
    assert_alike(rs.open(bucket.path, check=True), twin)
    assert (database_of(bucket).shared.latest().dataset.count_rows("prompt is not null"), bucket.verify()) == (2, [])


def test_a_replay_buffer_draws_shared_fields(store):
    with store.writer({"goal": rs.Field(shared=True)}) as writer:
        for number in range(4):
            writer.add({"observation": np.zeros(3), "action": [0, 1], "reward": [0.0, 1.0], "goal": [number % 2] * 2})
    with rs.ReplayBuffer(store, 100) as buffer:
        batch = buffer.sample(32)
    assert_same(np.asarray(batch["goal"]), np.asarray(batch["key"][:, 0] % 2))


def test_sixteen_rollouts_take_little_more_than_one(store, twin):
    pixels = np.random.default_rng(0).random((256, 1176), np.float32)
    for each, count in ((store, 16), (twin, 1)):
        with each.writer({"pixel_values": rs.Field(axis="patch", shared=each is store)}) as writer:
            for number in range(count):
                writer.add({"pixel_values": pixels, "completion_ids": np.arange(number + 1)})
    assert store.info()["bytes"] < 1.1 * twin.info()["bytes"]
    (field,) = (field for field in store.info()["fields"] if field["shared"])
    assert (field["name"], field["entries"], field["bytes"]) == ("pixel_values", 16 * 256, pixels.nbytes)


@pytest.mark.parametrize("shared, rollouts, hints", [(False, 8, 1), (True, 8, 0), (False, 1, 0)])
def test_a_writer_hints_once_where_sharing_would_save_much(store, shared, rollouts, hints):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with store.writer({"pixel_values": rs.Field(axis="patch", shared=shared)}) as writer:
            for number in range(32):
                pixels = np.zeros((512, 256), np.float32)
                pixels[0, 1] = number % (32 // rollouts)  # A sample does not see this.
                writer.add({"pixel_values": pixels})
    assert sum("fields={'pixel_values': Field(shared=True)}" in str(each.message) for each in caught) == hints
    assert store.info()["format_version"] == 1 + shared
