import hashlib
import json

import lancedb
import numpy as np
import pytest
from lancedb.index import FTS

import rollstore as rs
from tests.support import cli, fill


def found(store, *arguments, **options):
    return store.search(*arguments, **options)["id"].to_pylist()


def test_search_covers_all_text_and_follows_the_store(store):
    with store.writer() as writer:
        writer.add({"action": [1]}, task="pick up the red cube")
        writer.add({"action": [1]}, task="push the blue cubes")
        writer.add({"say": ["red", "ball"]})
        writer.add({}, messages=json.dumps([{"role": "user", "content": "Where is it?\nRed cube, I mean"}]))
    assert (sorted(found(store, "red cube")), sorted(found(store, "CUBE")), found(store, "ball")) == (
        [0, 3],
        [0, 1, 3],
        [2],
    )
    assert found(store, "cube", where="length > ? and id > 0", parameters=[0], limit=1) == [1]
    assert found(store, "role") == found(store, 'it\'s "odd" (text) OR: *') == []
    store.tag("before")
    fill(store, [1], task="a red cube")
    store.delete("id = 3")
    store.annotate("task", {0: "pick up the green ball"})
    assert (found(store, "red cube", limit=1), found(store, "green")) == ([4], [0])
    assert sorted(found(rs.open(store.path, version="before"), "red cube")) == [0, 3]
    rows = json.loads(cli("search", store.path, "green ball", "--format", "json").stdout)
    assert [(row["id"], row["text"]) for row in rows] == [(0, "pick up the green ball")]
    assert "no episode matches" in cli("search", store.path, "zebra", code=1).stderr


def test_a_spoilt_index_is_built_again(store, cache):
    fill(store, [1], task="red cube")
    found(store, "red")
    for path in cache.glob("search/*/texts.lance/*/*.*"):
        path.write_bytes(b"")
    assert found(store, "red") == [0]


def test_similar_episodes_are_those_of_a_brute_force_search(store):
    fill(store, [1] * 50)
    with pytest.raises(rs.InputError, match="needs an embedding"):
        store.search(like=0)
    vectors = np.random.default_rng(0).normal(size=(48, 8))
    store.annotate("clip", dict(enumerate(vectors)) | {48: np.zeros(8)}, axis="episode")
    nearest = np.argsort(-(vectors @ vectors[3]) / np.linalg.norm(vectors, axis=1))[1:].tolist()
    assert found(store, like=3, limit=100) == nearest
    result = cli("search", store.path, "--like", 3, "--where", "id % 2 = 0", "--limit", 4, "--format", "json")
    assert [row["id"] for row in json.loads(result.stdout)] == [each for each in nearest if each % 2 == 0][:4]
    assert found(store, like=3, where="false") == []
    with pytest.raises(rs.InputError, match="episode 49 has no 'clip'"):
        store.search(like=49)


def test_words_are_found_in_text_without_spaces(store):
    with store.writer() as writer:
        for task in ("请问答案是什么", "今天天气很好", "plain"):
            writer.add({}, task=task)
    assert store.search("答案").select(["id", "text"]).to_pylist() == [{"id": 0, "text": "请问答案是什么"}]


def test_a_hash_is_found_even_where_an_index_was_built_without_long_words(store, cache):
    digest = hashlib.sha256(b"").hexdigest()
    fill(store, [1], task=f"fix commit {digest} now")
    fill(store, [1], task=f"fix commit {digest[::-1]} now")
    assert found(store, digest) == [0]
    (folder,) = cache.glob("search/*")
    table = lancedb.connect(folder).open_table("texts")
    table.drop_index(table.list_indices()[0].name)
    table.create_index("text", config=FTS(remove_stop_words=False))
    assert found(store, digest) == [0]


def said(*contents, role="assistant"):
    return [{"role": role, "content": content} for content in contents]


def test_a_phrase_is_exact_and_lies_within_one_message(store):
    code = json.dumps({"code": 'import sys\nsys.exit(0)\nprint("a" + b)', "type": "script"})
    calling = [{"role": "assistant", "tool_calls": [{"id": "call7", "function": {"name": "run", "arguments": code}}]}]
    with store.writer() as writer:
        writer.add({}, messages=said("sys.exit(1) or 0"))
        writer.add({}, messages=said("sys.exit(0), again sys.exit(0)"))
        writer.add({}, messages=calling)
        writer.add({}, messages=json.dumps(calling))
        writer.add({}, messages=said("I give", "up 答 案"))
        writer.add({}, messages=json.dumps(said("I GIVE\n up: 答案 \ud83d", role="user")))
    assert sorted(found(store, "sys.exit(0)")) == [0, 1, 2, 3]
    best = store.search('"sys.exit(0)"')
    assert (best["id"].to_pylist(), best["score"].to_pylist()) == ([1, 2, 3], [2, 1, 1])
    assert found(store, '"sys.exit(0)" imports') == found(store, '"exit(0" , "t sys sys"') == [2, 3]
    assert found(store, r'"print(\"a\" + b)"') == found(store, "run script") == [2, 3]
    assert found(store, '"sys.exit(0)"', where="id > 1", limit=1) == [2]
    assert found(store, '"give up"') == found(store, '"答案"', limit=1) == [5]
    assert found(store, '"sys.exit(.)"') == found(store, "call7") == found(store, "arguments") == []


def test_the_values_of_a_dict_are_searched_apart_and_once(store):
    fill(store, [1], config={"first": "give", "second": ["up", 17]})
    assert found(store, "give up 17") == [0] and found(store, '"give up"') == found(store, "second") == []
    assert store.search('"give"')["score"].to_pylist() == [1]


def test_a_role_narrows_words_and_phrases(store):
    with store.writer() as writer:
        writer.add({}, messages=said("no cheating", role="user") + said("fine"))
        writer.add({}, prompt="solve it", completion="no cheating here", task="maths")
        writer.add({"step_messages": [said("fine"), said("cheats", role="tool")]})
    with pytest.warns(UserWarning, match="no message has the role 'asistant'.*assistant"):
        assert found(store, "cheat", role="asistant") == []
    assert found(store, "cheat", role="assistant") == found(store, '"no cheating"', role="assistant") == [1]
    assert (found(store, "cheat", role="user"), found(store, "cheat", role="tool")) == ([0], [2])
    assert found(store, "maths", role="user") == found(store, "cheat", role="nobody") == []
    store.annotate("completion", {1: "honest"})
    store.annotate("prompt", {1: "a cheat"})
    assert (found(store, "cheat", role="assistant"), sorted(found(store, "cheat", role="user"))) == ([], [0, 1])
    rows = json.loads(cli("search", store.path, '"no cheat"', "--role", "user", "--format", "json").stdout)
    assert rows == [{"id": 0, "score": 1, "text": "no cheating"}]
    with pytest.raises(rs.InputError, match="goes with words"):
        store.search(like=0, role="user")


def test_phrases_are_those_of_a_plain_scan(store):
    rng = np.random.default_rng(0)
    pieces = ["a", "B", "é", "É", ".", "(", "*", "\\", "答", "_"]
    texts = [["".join(rng.choice(pieces, 12)) for _ in range(3)] for _ in range(40)]
    with store.writer() as writer:
        for each in texts:
            writer.add({}, messages=json.dumps(said(*each[:2])), notes=[each[2], None])
    for phrase in ("".join(rng.choice(pieces, rng.integers(1, 4))) for _ in range(25)):
        expected = [id for id, each in enumerate(texts) if any(phrase.lower() in text.lower() for text in each)]
        assert sorted(found(store, f'"{phrase}"', limit=40)) == expected, phrase
