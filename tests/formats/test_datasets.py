"""`Snapshot.to_datasets`"""

import base64
import io
import json
import pickle
import tracemalloc

import datasets
import numpy as np
import pytest
from PIL import Image

import rollstore as rs
from rollstore.codecs.encoded import data_url
from rollstore.huggingface import dataset
from tests.formats.chat_logs import save
from tests.support import picture, random_store, sparse_store

USER, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def filled(store, *episodes):
    with store.writer() as writer:
        for attributes in episodes:
            writer.add({}, **attributes)
    return store.select()


def as_lists(value):
    if isinstance(value, np.ma.MaskedArray):
        return [None if np.ma.getmaskarray(each).all() else as_lists(np.asarray(each)) for each in value]
    if isinstance(value, np.ndarray | Image.Image):
        return np.asarray(value).tolist()
    return [as_lists(each) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("fill", [random_store, sparse_store])
@pytest.mark.parametrize("seed", [0, 1])
def test_rows_are_the_episodes(store, fill, seed, monkeypatch):
    monkeypatch.setattr(dataset, "_BATCH_ROWS", 5)
    fill(store, seed)
    data = pickle.loads(pickle.dumps(store.select().to_datasets()))
    for row, episode in zip(data, store.select(), strict=True):
        assert {name for name, value in episode.items() if value is not None} <= set(row)
        for name, value in row.items():
            np.testing.assert_equal(as_lists(value), as_lists(episode.get(name)), name)


def test_messages_get_no_keys_and_calls_are_as_templates_take_them(store):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}
    broken = {"function": {"name": "g", "arguments": '{"x":'}}
    given = [USER, {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call, broken]}]
    snapshot = filled(
        store, {"messages": given, "note": "1"}, {"messages": json.dumps([USER]), "note": ["a", {"b": 1}]}
    )
    calls = [{"id": "1", "function": {"name": "f", "arguments": {"x": 1}}}, broken]
    assert list(snapshot.to_datasets(["messages", "note"])) == [
        {"id": 0, "note": "1", "messages": [USER, {"role": "assistant", "content": "", "tool_calls": calls}]},
        {"id": 1, "note": ["a", {"b": 1}], "messages": [USER]},
    ]


def test_prompts_and_completions_stay_apart_unless_messages_are_wanted(store):
    plain = filled(store, {"prompt": "q ", "completion": " a"})
    assert plain.to_datasets(["prompt", "completion"])[0] == {"id": 0, "prompt": "q ", "completion": " a"}
    mixed = filled(store, {"prompt": [USER], "completion": "a"})
    assert [(row["prompt"], row["completion"]) for row in mixed.to_datasets()] == [([USER], [ANSWER])] * 2
    assert mixed.to_datasets(["messages"])[1] == {"id": 1, "messages": [USER, ANSWER]}
    data = filled(store, {"messages": [USER, ANSWER]}).to_datasets()
    assert list(data["messages"]) == [[USER, ANSWER]] * 3 and "prompt" not in data.features
    with pytest.raises(rs.InputError, match="no field or attribute 'mesages'"):
        mixed.to_datasets(["mesages"])


def test_text_without_a_speaker_is_pointed_out(store):
    with pytest.warns(UserWarning, match="episode 1 has text that names no speaker"):
        data = filled(store, {"messages": [USER]}, {"messages": "1 + 1 = 2"}).to_datasets()
    assert data[1]["messages"] == [{"role": "text", "content": "1 + 1 = 2"}]


def test_pictures_leave_their_messages_in_order(store):
    files = [picture((40 * at, 0, 0)) for at in range(4)]
    parts = [
        {"type": "image", "image": Image.open(io.BytesIO(files[0]))},
        {"type": "image_url", "image_url": {"url": data_url(files[1])}},
        {"type": "image", "source": {"type": "base64", "data": base64.b64encode(files[2]).decode()}},
        {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}},
    ]
    marked = [{"role": "user", "content": [{"type": "image"}]}]
    episodes = {"messages": [USER | {"content": parts}]}, {"messages": marked, "image": files[3]}, {"messages": [USER]}
    data = filled(store, *episodes).to_datasets()
    assert data.features["images"] == datasets.List(datasets.Image())
    assert data.features.keys().isdisjoint(["image", "inline_pictures"])
    assert [[each.getpixel((0, 0))[0] for each in row] for row in data["images"]] == [[0, 40, 80], [120], []]
    assert list(data["messages"]) == [[USER | {"content": [{"type": "image"}] * 3 + parts[3:]}], marked, [USER]]


def test_a_dict_comes_whole_with_its_pictures_as_data_urls(store):
    snapshot = filled(store, {"config": {"lr": 0.5, "logo": [{"file": picture()}]}}, {"config": {"tags": ["a"]}})
    assert list(snapshot.to_datasets()["config"]) == [
        {"lr": 0.5, "logo": [{"file": data_url(picture())}]},
        {"tags": ["a"]},
    ]


def test_each_sequence_is_a_row(store):
    summary = {"role": "user", "content": "so far"}
    with store.writer(fields={"completion_ids": rs.Field(ragged=True)}) as writer:
        for restarts in ([False, False, True], [True, False, False]):
            episode = writer.begin()
            for step, restart in enumerate(restarts):
                messages = [summary if restart else USER, ANSWER]
                episode.step({"messages": messages, "restart": restart, "completion_ids": [step] * (step + 1)})
            episode.end()
    rows = [tuple(row.values()) for row in store.select().to_datasets(["completion_ids", "messages"])]
    assert rows == [
        (0, [[0], [1, 1]], [USER, ANSWER] * 2, 0),
        (0, [[2, 2, 2]], [summary, ANSWER], 1),
        (1, [[0], [1, 1], [2, 2, 2]], [summary, ANSWER, USER, ANSWER, USER, ANSWER], 0),
    ]


def test_a_dataset_is_never_stale_and_is_kept_once(store, tmp_path):
    filled(store, {"total_reward": 1.0})
    before, again = store.select().to_datasets(), store.select().to_datasets()
    store.annotate("total_reward", {0: 2.0})
    assert (before[0]["total_reward"], store.select().to_datasets()[0]["total_reward"]) == (1, 2)
    assert before.cache_files == again.cache_files and len(list(tmp_path.glob("datasets/rollstore/*"))) == 2


def test_an_empty_selection_has_no_rows(store):
    filled(store, {"messages": [USER]})
    assert len(store.select("false").to_datasets()) == 0


def test_memory_does_not_grow_with_the_snapshot(store, monkeypatch):
    monkeypatch.setattr(dataset, "_BATCH_BYTES", 1 << 20)
    snapshot = filled(store, *[{"messages": [USER | {"content": f"{at}" + "x" * 200_000}]} for at in range(100)])
    store.select("id = 0").to_datasets()
    tracemalloc.start()
    data, peak = snapshot.to_datasets(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data) == 100 and peak < 6e6


def test_chat_template_kwargs_reach_the_trainers(store, tmp_path):
    kwargs = {"enable_thinking": False}
    rows = [
        {"messages": [USER, ANSWER | {"content": str(at)}], "reward": at, "chat_template_kwargs": kwargs}
        for at in range(2)
    ]
    rs.ingest(store, save(tmp_path / "a.jsonl", rows))
    rs.export(store.select(), tmp_path / "pairs.jsonl", "pairs")
    assert json.loads((tmp_path / "pairs.jsonl").read_text())["chat_template_kwargs"] == kwargs
    filled(store, {"messages": [USER, ANSWER]}, {"messages": [USER, ANSWER], "chat_template_kwargs": {"a": 1}})
    assert [row["chat_template_kwargs"] for row in store.select().to_datasets()] == [kwargs, kwargs, {}, {"a": 1}]
