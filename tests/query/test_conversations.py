"""The views `messages` and `tool_calls`."""

import json
import random
import time

import pytest

import rollstore as rs
from rollstore.query import conversations, scan
from rollstore.query.sql import run_sql
from rollstore.read.frames import FrameColumn
from rollstore.store import database_of
from tests.support import cli, fill, picture, sample


def rows(store, query):
    return [tuple(row.values()) for row in store.sql(query).to_pylist()]


def say(role, content=None, **others):
    return {"role": role, "content": content, **others}


def call(name, id=None, **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def calling(*calls):
    return say("assistant", tool_calls=list(calls))


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_messages_are_read_however_they_were_stored(store):
    turns = [say("user", "hi"), say("assistant", "ho")]
    with store.writer() as writer:
        writer.add({}, messages=turns)
        writer.add({}, messages=json.dumps(turns))
        writer.add({}, messages="<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nho<|im_end|>")
        writer.add({}, prompt="hi", completion="ho")
        writer.add({}, input="hi", output="ho")
        writer.add({"action": [1]})
        writer.add({"step_messages": [turns[:1], turns[1:], turns], "restart": [False, False, True]})
    whole = [(id, turn, *each.values(), None, 0) for id in range(5) for turn, each in enumerate(turns)]
    stepped = [(6, 0, "user", "hi", 0, 0), (6, 1, "assistant", "ho", 1, 0)]
    stepped += [(6, 2, "user", "hi", 2, 1), (6, 3, "assistant", "ho", 2, 1)]
    assert rows(store, "from messages order by 1, 2") == whole + stepped
    assert rows(store, "select turn from messages where episode_id = 6 and role = 'user' order by 1") == [(0,), (2,)]
    assert store.select("id in (select episode_id from messages where sequence = 1)").ids.tolist() == [6]
    assert "14" in cli("query", store.path, "select count(*) from messages").stdout


def test_odd_messages_are_rows_too(store):
    parts = [{"type": "text", "text": "look"}, {"type": "image_url", "image_url": {"url": "a.png"}}]
    odd = [say("user", parts), say("assistant", tool_calls=7), say(None, ""), say(3, "half \ud83d")]
    fill(store, [1], messages=json.dumps(odd))
    expected = [("user", "look\n[image_url]"), ("assistant", None), (None, ""), ("3", "half \\ud83d")]
    assert rows(store, "select role, content from messages order by turn") == expected
    assert rows(store, "from tool_calls") == [(0, 1, None, "7", None)]


def test_a_store_without_conversations_has_empty_views(store):
    assert rows(store, "from messages") == rows(store, "from tool_calls") == []
    with store.writer() as writer:
        writer.add({"input": [1.0], "messages": [3]})
    assert rows(store, "select count(*) from messages") == [(0,)]
    with pytest.raises(rs.QueryError, match="did you mean 'content'"):
        store.sql("select contnt from messages")


def test_the_column_and_the_view_share_a_name(store):
    fill(store, [1], messages=(text := json.dumps([say("user", "hi")])), tool_calls=2)
    assert rows(store, "select messages, tool_calls, messages->>'$[0].role' from episodes") == [(text, 2, "user")]
    assert rows(store, "with messages as (select 1) from messages") == [(1,)]
    assert rows(store, "select messages, content from episodes join messages on id = episode_id") == [(text, "hi")]
    assert len(store.select("messages like '%hi%' and tool_calls = 2")) == 1


def test_the_views_follow_annotations_deletes_and_tags(store):
    fill(store, [1, 1], prompt="old")
    store.tag("before")
    store.annotate("prompt", {1: "new"})
    store.delete("id = 0")
    query = "select episode_id, content from messages order by 1"
    assert rows(store, query) == rows(rs.open(store.path, check=True), query) == [(1, "new")]
    assert rows(rs.open(store.path, version="before"), query) == [(0, "old"), (1, "old")]


A, B = ("a", '{"x": 1}'), ("b", "{}")
FORMS = {
    "by id": (
        [
            calling(call("a", "1", x=1), call("b", "2")),
            say("tool", "B", tool_call_id="2"),
            say("tool", "A", tool_call_id="1"),
        ],
        [(0, *A, "A"), (0, *B, "B")],
    ),
    "in order": (
        [calling(call("a", x=1), call("b")), say("tool", "A"), say("tool", "B")],
        [(0, *A, "A"), (0, *B, "B")],
    ),
    "by name": ([calling(call("a", x=1), call("b")), say("tool", "B", name="b")], [(0, *A, None), (0, *B, "B")]),
    "an id first": (
        [calling(call("a", "1", x=1), call("b", "2")), say("tool", "B"), say("tool", "A", tool_call_id="1")],
        [(0, *A, "A"), (0, *B, "B")],
    ),
    "a stray id": ([calling(call("b", "1")), say("tool", "?", tool_call_id="9")], [(0, *B, None)]),
    "unanswered": ([calling(call("a", x=1)), calling(call("b")), say("tool", "B")], [(0, *A, None), (1, *B, "B")]),
    "an id used again": (
        [calling(call("a", "0", x=1)), calling(call("b", "0")), say("tool", "B", tool_call_id="0")],
        [(0, *A, None), (1, *B, "B")],
    ),
    "a late result": (
        [calling(call("a", "1", x=1)), calling(call("b", "2")), say("tool", "A", tool_call_id="1")],
        [(0, *A, "A"), (1, *B, None)],
    ),
    "each as text": ([calling(json.dumps({"name": "a", "arguments": {"x": 1}})), say("ipython")], [(0, *A, "")]),
    "all as text": (
        [say("assistant", tool_calls=json.dumps([call("b")])), say("tool", {"k": 1})],
        [(0, *B, '{"k": 1}')],
    ),
    "function": ([say("assistant", function_call=call("b")["function"]), say("function", "B")], [(0, *B, "B")]),
    "parts": (
        [
            say("assistant", [{"type": "tool_use", "id": "1", "name": "a", "input": {"x": 1}}]),
            say("user", [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "A"}]}]),
        ],
        [(0, *A, "A")],
    ),
    "tags": (
        [
            say("system", f"Like so: {tagged('example')}"),
            say("user", tagged("quoted")),
            say("assistant", f"<think>{tagged('idea')}</think>{tagged('a', x=1)}{tagged('b')}"),
            say("user", "<tool_response>\nA\n</tool_response>\n<tool_response>\nB\n</tool_response>"),
        ],
        [(2, *A, "A"), (2, *B, "B")],
    ),
    "tags in one text": (
        [say("assistant", f"{tagged('a', x=1)}\nuser\n<tool_response>A</tool_response>\nassistant\n{tagged('b')}")],
        [(0, *A, "A"), (0, *B, None)],
    ),
    "broken tags": (
        [say("assistant", '<tool_call>{"name": "a", </tool_call> a <tool_call></tool_call> tag <tool_call>{')],
        [(0, "a", '{"name": "a",', None)],
    ),
    "both forms": ([say("assistant", tagged("b"), tool_calls=[call("b")])], [(0, *B, None)]),
}


def test_calls_meet_their_results_in_every_form(store):
    with store.writer() as writer:
        for form, (messages, _) in FORMS.items():
            writer.add({}, form=form, messages=messages)
            writer.add({}, form=form, messages=json.dumps(messages))
    found = rows(store, "from tool_calls")
    for id, form in rows(store, "select id, form from episodes"):
        assert [row[1:] for row in found if row[0] == id] == FORMS[form][1], form


@pytest.mark.parametrize("id", [None, "1"])
def test_a_restart_does_not_repeat_calls(store, id):
    first, again = calling(call("b", id)), calling(call("b", id and "2"))
    steps = [
        [say("user", "go"), first],
        [say("user", "in short"), first, say("tool", "late", tool_call_id=id), again],
        [say("tool", "second"), first],
        [say("tool", "of another sequence"), say("assistant", "done")],
    ]
    with store.writer() as writer:
        writer.add({"messages": steps, "restart": [False, True, False, True]})
    assert rows(store, "select turn, result from tool_calls") == [(1, "late"), (5, "second"), (7, None)]


def test_random_conversations_come_whole_in_small_batches(store, monkeypatch):
    rng, said, called = random.Random(0), [], []
    with store.writer() as writer:
        for id in range(30):
            messages = []
            for round in range(rng.randrange(4)):
                names = [f"tool{round}-{at}" for at in range(rng.randrange(1, 4))]
                answered = rng.sample(names, rng.randrange(len(names) + 1))
                called += [(id, len(messages), name, "{}", name * 2 if name in answered else None) for name in names]
                messages.append(calling(*(call(name, name) for name in names)))
                messages += [say("tool", name * 2, tool_call_id=name) for name in answered]
            said += [(id, turn, each["role"], each["content"], None, 0) for turn, each in enumerate(messages)]
            writer.add({"action": [0]}, messages=messages or None)
    monkeypatch.setattr(scan, "_BATCH_BYTES", 4000)
    monkeypatch.setattr(conversations, "_EPISODES", 7)
    assert rows(store, "from messages order by 1, 2") == said
    assert rows(store, "from tool_calls order by 1, 2, 3") == called
    read, turns_of = [], conversations.turns_of
    monkeypatch.setattr(conversations, "turns_of", lambda *given: read.append(1) or turns_of(*given))
    assert rows(store, "from tool_calls where episode_id > 26 order by 1, 2, 3") == [c for c in called if c[0] > 26]
    assert len(read) == 3


def test_no_picture_is_read_or_searched(store, monkeypatch):
    parts = [{"type": "image", "image": picture()}, {"type": "text", "text": "a red thing"}]
    with store.writer() as writer:
        writer.add({}, messages=[say("user", parts), calling(call("b")), say("tool", parts)])
    monkeypatch.delattr(FrameColumn, "files")
    assert rows(store, "select content from messages where turn = 0") == [("[image]\na red thing",)]
    assert rows(store, "select result from tool_calls") == [("[image]\na red thing",)]
    assert store.search("red")["text"].to_pylist() == ["a red thing b"]


def test_a_time_limit_stops_a_scan_that_finds_no_rows(store, monkeypatch):
    fill(store, [1] * 100, prompt="no calls")
    read = []
    monkeypatch.setattr(conversations, "turns_of", lambda *_: read.append(time.sleep(0.1)) or [])
    with pytest.raises(rs.QueryError, match="stopped after"):
        run_sql(database_of(store).version(), "from tool_calls", seconds=0.2)
    assert len(read) < 100


def test_conversations_in_a_bucket(bucket):
    with bucket.writer() as writer:
        writer.add({}, prompt="go")
        writer.add({"messages": [[calling(call("b"))], None, [say("tool", "B")]]})
    assert rows(bucket, "from tool_calls") == [(1, 0, *B, "B")]


@pytest.mark.parametrize(
    ("name", "view", "count"),
    [
        ("verifiers-wordle", "messages", 200),
        ("nemo-gym-workplace", "tool_calls where result is not null", 8),
        ("atif-harbor/harbor_terminus2_summarization.json", "tool_calls where result is not null", 7),
    ],
)
def test_real_logs_have_their_known_counts(store, name, view, count):
    rs.ingest(store, sample(f"public/{name}"))
    assert rows(store, f"select count(*) from {view}") == [(count,)]


def test_real_atropos_logs_read_as_their_transcripts(store):
    for path in sample("public/atropos").glob("*Meteorology*"):
        rs.ingest(store, path)
    expected = [(id, role) for id in range(16) for role, _ in store.transcript(id)]
    assert len(expected) > 16 and rows(store, "select episode_id, role from messages order by 1, turn") == expected
