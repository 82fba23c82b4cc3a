"""Lists and dicts go in and come back, with the pictures that are in them."""

import base64
import io
import itertools
import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rollstore as rs
from rollstore.read.loading import load
from rollstore.schema.documents import MARK
from rollstore.store import database_of
from rollstore.train.joining import join_items
from rollstore.viewer import attributes, curves, transcript
from rollstore_cli.options import Format
from rollstore_cli.output import print_arrow
from rollstore_cli.show import show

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


def test_a_leaf_that_fits_no_column_is_kept_with_one_warning(store):
    configs = [
        {"x": 1, "v": [1, 2]},
        {"x": "one", "v": [1]},
        {"x": [], "": 1, "a": 1, "A": 2},
        {"a.b": 1, "a": {"b": 2}},
    ]
    with store.writer() as writer, pytest.warns(UserWarning, match="config->>'x'") as caught:
        for config in configs:
            writer.add({}, config=config)
    assert len(caught) == 1
    assert [store.episode(id)["config"] for id in range(4)] == configs


def test_open_episodes_may_disagree_on_a_leaf_and_dicts_given_twice_are_merged(store):
    with store.writer() as writer:
        first, second = (
            writer.begin(config={"x": 1}, plan=["a"]),
            writer.begin(config={"x": "one"}, reward={"part": 1.0}),
        )
        second.step({"reward": 1.0})
        first.end(config={"y": 2}, plan={"b": 1})
        with pytest.warns(UserWarning, match="stored whole"), pytest.warns(UserWarning, match="only as its leaves"):
            second.end()
    assert [store.episode(id)["config"] for id in (0, 1)] == [{"x": 1, "y": 2}, {"x": "one"}]
    assert (store.episode(0)["plan"], store.episode(1)["reward/part"]) == ({"b": 1}, 1)


OTHER_USES = {
    "field": (lambda writer: writer.add({"cost": [2.5]}), [2.5]),
    "step": (lambda writer: (episode := writer.begin(), episode.step({"cost": 2.5}), episode.end())[2], [2.5]),
    "number": (lambda writer: writer.add({"reward": [0.0]}, cost=2.5), 2.5),
    "vector": (lambda writer: writer.add({"reward": [0.0]}, cost=[1, 2]), [1, 2]),
    "text": (lambda writer: writer.add({"reward": [0.0]}, cost="high"), "high"),
    "both": (lambda writer: writer.add({"cost": [2.5]}, cost={"x": 1}), [2.5]),
}


@pytest.mark.filterwarnings("ignore:attribute 'cost' comes back only as its leaves")
@pytest.mark.parametrize("is_dict_first", [True, False])
@pytest.mark.parametrize("use", OTHER_USES)
def test_a_dict_leaves_its_name_free(store, use, is_dict_first):
    add, expected = OTHER_USES[use]
    with store.writer() as writer, store.writer() as unaware:
        other = None if is_dict_first else add(writer)
        ids = [writer.add({"reward": [0.0]}, cost={"x": 1})]
        writer.flush()
        other = add(writer) if is_dict_first else other
        ids.append(unaware.add({"reward": [0.0]}, cost={"x": 1}))
    assert np.array_equal(store.episode(other)["cost"], expected)
    for id in ids:
        assert (store.episode(id)["cost/x"], store.episode(id).get("cost")) == (1, {"x": 1} if use == "text" else None)
    batch = rs.Episodes(store.select(f"id = {other}")).batch([0])
    assert np.array_equal(batch["cost"][0], expected)
    assert not store.verify()


def test_a_dict_leaves_its_name_to_an_annotation_and_to_another_spelling(store):
    with store.writer() as writer:
        writer.add({}, cost={"x": 1}, config={"lr": 1})
        writer.add({}, Config=3)
    store.annotate("cost", {0: 2.5})
    assert store.sql('SELECT cost, "cost/x" AS x, Config FROM episodes ORDER BY id').to_pylist() == [
        {"cost": 2.5, "x": 1, "Config": None},
        {"cost": None, "x": None, "Config": 3},
    ]


def test_an_empty_list_decides_no_columns_type(store):
    with store.writer() as writer:
        writer.add({}, messages=[], tools=[], tool_calls=[])
        writer.add({"tool_calls": [3]}, messages=CHAT, tools=[1, 2])
    assert [store.episode(id)["messages"] for id in (0, 1)] == [[], CHAT]
    assert (store.episode(1)["tools"].tolist(), store.episode(1)["tool_calls"].tolist()) == ([1, 2], [3])


def test_dicts_are_searched_checked_and_compacted_beside_strings(store):
    values = [{"said": "needle"}, "hay", {"said": "straw"}]
    for value in values:
        with store.writer() as writer:
            writer.add({"reward": [0.0]}, note=value)
    store.compact()
    assert [rs.open(store.path, check=True).episode(id)["note"] for id in range(3)] == values
    assert store.sql("SELECT id FROM episodes WHERE note LIKE '%needle%' OR note = 'hay' ORDER BY id").num_rows == 2
    assert store.search("straw").num_rows == 1


def test_batches_have_documents_only_when_named(store):
    with store.writer() as writer:
        for seed in (1, 2):
            writer.add({"calls": [seeing(png(seed)), []], "reward": [0.0, 1.0]}, config={"lr": 1}, tags=["a"] * seed)
    snapshot = store.select()
    assert set(rs.Transitions(snapshot).batch([0])) & {"config", "config/lr", "tags", "calls"} == {"config/lr"}
    assert not {"config", "inline_pictures"} & set(rs.Episodes(snapshot).batch([0]))
    batch = rs.Transitions(snapshot, fields=["config", "tags", "calls"]).batch([0, 1, 2])
    assert batch["config/lr"].tolist() == [1] * 3 and "config" not in batch
    assert (batch["tags"], batch["calls"]) == ([["a"], ["a"], ["a", "a"]], [seeing(png(1)), [], seeing(png(2))])
    assert rs.Episodes(snapshot, fields=["calls"]).batch([1])["calls"] == [[seeing(png(2)), []]]


def test_items_with_dicts_of_different_keys_are_joined(store):
    with store.writer() as writer:
        writer.add({"calls": [{"a": 1}, {"b": None}]})
    data = rs.Transitions(store.select(), fields=["calls"])
    assert join_items([data[0], data[1]])["calls"] == [{"a": 1}, {"b": None}]


def test_vectors_become_lists_when_a_length_differs(store):
    with store.writer() as writer, store.writer(flush_seconds=3600) as other:
        ids = [writer.add({}, ids=[1, 2], later=1)]
        writer.flush()
        ids.append(writer.add({}, later=2))
        writer.flush()
        store.tag("before")
        ids.append(other.add({}, ids=[5, 6], later=3))
        with pytest.raises(rs.InputError, match="expected shape"):
            writer.add({}, ids=np.arange(3))
        with pytest.warns(UserWarning, match="lists from now on"):
            ids.append(writer.add({}, ids=[3], later=4))
        ids.append(other.add({}, ids=[7, 8], later=5))
    found = [store.episode(id) for id in ids]
    assert [each.get("ids") for each in found] == [[1, 2], None, [5, 6], [3], [7, 8]]
    assert [each["later"] for each in found] == [1, 2, 3, 4, 5]
    assert rs.open(store.path, version="before").episode(ids[0])["ids"].shape == (2,)
    assert not store.verify()


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ([{1: "a"}], "key 1"),
        ([{"a": (1, 2)}], r"tuple at \[0\]\['a'\]"),
        ([{"a": np.zeros(2)}], "give it as a list"),
        (["\ud800"], "not valid Unicode"),
        ([{"a": b"no picture"}], "PNG, JPEG or WebP"),
    ],
)
def test_what_would_come_back_changed_is_refused(store, value, problem):
    with store.writer() as writer, pytest.raises(rs.InputError, match=problem):
        writer.add({}, messages=value)


def test_odd_values_are_exact(store):
    texts = ["{}" + MARK, "not JSON" + MARK, '[{"role": "user"}]']
    odd = [{"big": 2**80, "inf": float("inf"), "small": np.float32(0.5), "text": "<image " + "0" * 24 + " bytes>"}]
    with store.writer() as writer:
        writer.add({"note": texts}, odd=odd, uneven=[[1], [2, None]], pictures=[png(1)], empty=[], tools=[])
    found = store.episode(0)
    assert [found[name] for name in ("note", "odd", "uneven", "pictures")] == [texts, odd, [[1], [2, None]], [png(1)]]
    assert "empty" not in found and found["tools"] == []


def test_messages_on_two_axes_says_what_to_do(store):
    with store.writer() as writer:
        writer.add({}, messages=CHAT)
        with pytest.raises(rs.InputError, match="step_messages"):
            writer.begin().step({"messages": CHAT})
        with pytest.raises(rs.InputError, match="step_messages"):
            writer.add({"messages": [CHAT, CHAT]})


AGENT = """
import json, os, signal, sys
import rollstore as rs
writer = rs.open(sys.argv[1]).writer(flush_seconds=3600)
episode = writer.begin(prompt=json.loads(sys.argv[2])[0], config={"lr": 1})
for messages in json.loads(sys.argv[2]):
    episode.step({"messages": messages, "reward": 1.0})
writer.flush()
episode.step({"messages": [], "reward": 1.0})
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_agent_keeps_its_turns_and_their_pictures(store):
    steps = [seeing(url(1)), CHAT, None, seeing(url(2), url(1))]
    assert subprocess.run([sys.executable, "-c", AGENT, store.path, json.dumps(steps)], check=False).returncode == -9
    found = rs.open(store.path).episode(0)
    assert (found["messages"], found["prompt"], found["interrupted"]) == (steps, steps[0], True)
    assert found["config"] == {"lr": 1}
    assert pictures_of(store, 0) == 2


def test_annotations_take_documents(store):
    with store.writer() as writer:
        writer.add({"reward": [0.0, 1.0]}, messages=CHAT, config={"lr": 1})
    store.annotate("messages", {0: CHAT[:1]})
    store.annotate("judged", {0: [{"ok": True}, None]}, axis="step")
    assert (store.episode(0)["messages"], store.episode(0)["judged"]) == (CHAT[:1], [{"ok": True}, None])
    with pytest.raises(rs.InputError, match="config/lr"):
        store.annotate("config", {0: {"lr": 2}})


@pytest.fixture
def agent(store):
    fields = {"messages": [seeing(png(1)), CHAT], "restart": [False, True], "tokens": [1, 2], "action": [0, 1]}
    with store.writer() as writer:
        writer.add(fields | {"observation": [0.0, 1.0, 2.0]}, config={"tags": ["a"]}, seen=seeing(image(1)))
    return store


def test_restarts_and_documents_are_shown(agent, tmp_path, capsys):
    assert [role for role, _ in agent.transcript(0)] == ["user", "restart", "user", "assistant"]
    show(agent.path, 0)
    print_arrow(agent.sql("SELECT config FROM episodes"), Format.json)
    printed = capsys.readouterr().out
    assert "restart:" in printed and '[{"config": {"tags": ["a"]}}]' in printed
    assert "PIL" not in printed and "\\r" not in printed
    agent.render(0, tmp_path / "sheet.png")
    assert Image.open(tmp_path / "sheet.png").width >= 48
    version = database_of(agent).version()
    blocks = transcript.transcript(load(version))
    roles = [block.role or block.kind for block in blocks if block.role or block.kind == "restart"]
    assert [role for role, _ in itertools.groupby(roles)] == ["user", "restart", "user", "assistant"]
    assert attributes.episode(version, version.find_one(0))["about"]["config"] == '{"tags":["a"]}'
    assert json.loads(curves.exact(load(version).column("messages"), 1, slice(None), 2000)["text"]) == CHAT


def test_formats_without_documents_get_json_with_data_urls(agent, tmp_path):
    h5py = pytest.importorskip("h5py")
    rs.export(agent.select(), tmp_path / "agent-v0", "minari")
    with h5py.File(tmp_path / "agent-v0/data/main_data.hdf5") as file:
        assert json.loads(file["episode_0/infos/messages"][0]) == seeing(url(1))
        assert json.loads(file["episode_0"].attrs["seen"]) == seeing(url(1))
    rs.export(agent.select(), tmp_path / "robot", "lerobot", fps=10)
    (data,) = (tmp_path / "robot/data").rglob("*.parquet")
    assert json.loads(pq.read_table(data)["messages"][0].as_py()) == seeing(url(1))


def test_shared_documents_keep_their_pictures_and_can_be_widened(store):
    fields = dict.fromkeys(["prompt", "config", "ids"], rs.Field(shared=True))
    with store.writer(fields) as writer:
        for _ in range(2):
            writer.add({}, prompt=seeing(png(1)), config={"a": ["b"]}, ids=[1, 2])
        with pytest.warns(UserWarning, match="lists from now on"):
            writer.add({}, ids=[3])
    store.delete("id = 0")
    store.compact()
    found = store.episode(1)
    assert (found["prompt"], found["config"], found["ids"]) == (seeing(png(1)), {"a": ["b"]}, [1, 2])
    assert store.episode(2)["ids"] == [3]
    assert not store.verify()


def test_a_replay_buffer_takes_documents(store):
    with rs.ReplayBuffer(store, capacity=10) as buffer:
        for step in range(3):
            buffer.add(0.0 + step, 0, 1.0, 1.0 + step, step == 2, said=seeing(png(step)))
        assert "said" not in buffer.sample(2)
    assert store.episode(0)["said"] == [seeing(png(step)) for step in range(3)]
