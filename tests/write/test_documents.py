"""Lists and dicts go in and come back, with the pictures that are in them."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import rollstore as rs

CHAT = [
    {"role": "user", "content": "héllo"},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": {"name": "ls", "arguments": "{}"}}]},
]


def image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (40, 48, 3), np.uint8))


def png(seed):
    image(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url(seed):
    return "data:image/png;base64," + base64.b64encode(png(seed)).decode()


def seeing(*pictures):
    return [{"role": "user", "content": [{"type": "image", "image": picture} for picture in pictures]}]


@pytest.fixture
def store(tmp_path):
    return rs.open(tmp_path / "store", create=True)


def pictures_of(store, id):
    return len(store.episode(id, fields=["inline_pictures"])["inline_pictures"])


def test_a_dict_comes_back_whole_and_its_leaves_are_columns(store):
    config = {"lr": 0.1, "net": {"layers": [4, 4], "name": "mlp"}, "tags": ["a", "b"], "none": None, "empty": {}}
    with store.writer() as writer:
        writer.add({"reward": [1.0]}, config=config)
    assert store.episode(0)["config"] == store.episode(0, fields=["config"])["config"] == config
    row = store.sql("""SELECT "config/lr" AS leaf, config->>'$.net.name' AS path FROM episodes""").to_pylist()
    assert row == [{"leaf": 0.1, "path": "mlp"}]
    assert store.info()["format_version"] == 1


def test_pictures_are_stored_once_and_come_back_as_given(store):
    messages = seeing(url(1), png(1), image(2), f"see {url(3)} here", "data:image/png;base64," + "A" * 40)
    with store.writer() as writer:
        writer.add({}, messages=messages)
    assert store.episode(0)["messages"] == store.episode(0, fields=["messages"])["messages"] == messages
    assert "inline_pictures" not in store.episode(0)
    assert pictures_of(store, 0) == 3
    assert len(store.sql("SELECT messages FROM episodes")[0][0].as_py()) < 500


def test_an_open_episode_keeps_the_pictures_of_its_attributes_and_steps(store):
    steps = [None, [], seeing(png(1), url(2)), CHAT, {"role": "user", "content": url(3)}]
    with store.writer() as writer:
        episode = writer.begin(prompt=seeing(png(1)))
        for messages in steps:
            episode.step({"messages": messages, "reward": 0.0})
        episode.end(completion=seeing(image(4)))
    found = store.episode(0)
    assert (found["prompt"], found["messages"], found["completion"]) == (seeing(png(1)), steps, seeing(image(4)))
    assert pictures_of(store, 0) == 4
    assert not store.verify()


@pytest.mark.parametrize("to", ["rollstore", "parquet"])
def test_copies_keep_documents(store, tmp_path, to):
    with store.writer() as writer:
        writer.add({"step_messages": [seeing(url(1)), None, []]}, messages=seeing(image(2)), config={"a": {"b": 1}})
        writer.add({"step_messages": [CHAT]}, messages="[1]\t \r\t \r\t")
    store.annotate("verdict", {0: {"ok": True}, 1: ["a"]})
    rs.export(store.select(), tmp_path / f"out.{to}", to=to)
    copy = rs.open(tmp_path / "copy", create=True)
    rs.ingest(copy, tmp_path / f"out.{to}")
    for id in (0, 1):
        assert copy.episode(id) | {"source_key": None} == store.episode(id)
