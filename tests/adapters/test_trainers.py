"""TRL's real SFT and DPO trainers on what a store hands out, and the tokens that they then train on."""

import json
import math

import datasets
import pytest
import trl

import rollstore as rs
from rollstore.codecs.encoded import data_url
from tests.adapters import tiny
from tests.support import picture

pytestmark = pytest.mark.xdist_group("trl")
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"properties": {name: {}}}}} for name in "ab"]
OPTIONS = tiny.QUIET | {"max_steps": 1, "save_strategy": "no", "max_length": None}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.language_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def conversation(group, name):
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps({name: group})}}
    return [
        {"role": "user", "content": f"task {group}"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "ok"},
        {"role": "assistant", "content": f"{name} did it"},
    ]


def rendered(group, name):
    messages = conversation(group, name)
    messages[1]["content"] = ""
    return tiny.tokenizer().apply_chat_template(messages, tools=TOOLS)["input_ids"]


@pytest.fixture
def agents(store):
    with store.writer() as writer:
        for group in range(2):
            for reward, name in enumerate("ab"):
                writer.add({}, messages=conversation(group, name), tools=TOOLS, group_id=group, total_reward=reward)
    return store.select()


def exported(snapshot, path, to):
    rs.export(snapshot, path, to)
    return datasets.load_dataset("json", data_files=str(path), split="train")


@pytest.mark.parametrize("way", ["to_datasets", "chat"])
def test_sft_trains_on_tool_calls(model, agents, tmp_path, way):
    data = agents.to_datasets() if way == "to_datasets" else exported(agents, tmp_path / "chat.jsonl", "chat")
    trainer = trl.SFTTrainer(model, trl.SFTConfig(str(tmp_path), **OPTIONS), train_dataset=data)
    assert list(trainer.train_dataset["input_ids"]) == [rendered(group, name) for group in range(2) for name in "ab"]
    assert trainer.train().training_loss > 1


@pytest.mark.parametrize("way", ["to_datasets", "chat"])
def test_sft_takes_each_sequence_of_an_agent_alone(model, store, tmp_path, way):
    with store.writer(fields={"completion_ids": rs.Field(ragged=True)}) as writer:
        episode = writer.begin(tools=TOOLS)
        for step in range(4):
            messages = conversation(step // 2, "a")[step % 2 * 2 :][:2]
            episode.step({"messages": messages, "restart": step == 2, "completion_ids": [5] * (step + 1), "reward": 1})
        episode.end()
    data = store.select().to_datasets() if way == "to_datasets" else exported(store.select(), tmp_path / "c.jsonl", way)
    trainer = trl.SFTTrainer(model, trl.SFTConfig(str(tmp_path), **OPTIONS), train_dataset=data)
    assert list(trainer.train_dataset["input_ids"]) == [rendered(0, "a"), rendered(1, "a")]


def test_dpo_trains_on_pairs(model, agents, tmp_path):
    data = exported(agents, tmp_path / "pairs.jsonl", "pairs")
    trainer = trl.DPOTrainer(model, args=trl.DPOConfig(str(tmp_path), **OPTIONS), train_dataset=data)
    assert len(trainer.train_dataset) == 2
    for group, row in enumerate(trainer.train_dataset):
        assert row["prompt_ids"] + row["chosen_ids"] == rendered(group, "b")
        assert row["prompt_ids"] + row["rejected_ids"] == rendered(group, "a")
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-3)


def test_sft_and_dpo_train_on_pictures(store, tmp_path):
    model = tiny.vision_model(tmp_path / "model")
    with store.writer() as writer:
        for group in range(2):
            shown = [{"type": "image_url", "image_url": {"url": data_url(picture((group, 0, 0)))}}] * (group + 1)
            prompt = [{"role": "user", "content": "look"}, {"role": "user", "content": shown}]
            for reward, answer in enumerate(["blue", "red"]):
                completion = [{"role": "assistant", "content": answer}]
                writer.add({}, prompt=prompt, completion=completion, group_id=group, total_reward=reward)
    pairs = exported(store.select(), tmp_path / "pairs.jsonl", "pairs")
    for trainer, data in [(trl.SFTTrainer, store.select().to_datasets()), (trl.DPOTrainer, pairs)]:
        config = (trl.SFTConfig if trainer is trl.SFTTrainer else trl.DPOConfig)(str(tmp_path), **OPTIONS)
        trainer = trainer(model, args=config, train_dataset=data)
        batch = next(iter(trainer.get_train_dataloader()))
        assert len(batch["pixel_values"]) == 6 and (batch["input_ids"] == 3).sum() == 24
        assert trainer.train().training_loss > 0.5
