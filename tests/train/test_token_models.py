"""Real models give a rollout in a batch of `Tokens` the log-probabilities that they give it alone."""

import copy

import numpy as np
import pytest
import torch
import transformers

import rollstore as rs
from tests.support import distilgpt2

IDS = ["prompt_ids", "completion_ids"]
IMAGE, START, END = 29, 30, 31


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def logprobs(logits, labels):
    return -torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")[labels[:, 1:] >= 0]


def test_a_language_model(store):
    folder = distilgpt2()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, alone = transformers.AutoTokenizer.from_pretrained(folder), []
    with store.writer({"prompt_ids": rs.Field(axis="prompt")}) as writer:
        for texts in [("The capital of France is", " Paris."), ("2 + 2 =", " 4, of course"), ("Hi", " there")]:
            prompt, completion = map(tokenizer.encode, texts)
            logits = model(torch.tensor([prompt + completion])).logits
            alone.append(logprobs(logits, torch.tensor([[-100] * len(prompt) + completion])))
            writer.add({"prompt_ids": prompt, "completion_ids": completion, "logprobs": alone[-1]}, advantage=1.0)
    for packed in (False, True):
        batch = rs.Tokens(store.select(), IDS, packed, tokenizer.eos_token_id, 8).batch([0, 1, 2])
        out = model(**batch, use_cache=False)
        torch.testing.assert_close(logprobs(out.logits, batch["labels"]), torch.cat(alone), atol=1e-3, rtol=0)
        assert torch.equal(batch["logprobs"][batch["labels"] >= 0], torch.cat(alone))
        assert out.loss.item() == pytest.approx(-torch.cat(alone).mean().item(), abs=1e-3)


@pytest.fixture(scope="module")
def qwen():
    torch.manual_seed(0)
    text = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10.0}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE)
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()
    for weights in model.parameters():  # With the usual small ones, wrong positions would hardly show.
        torch.nn.init.normal_(weights, std=0.4)
    return model


def turn(*sizes):
    pictures = [token for height, width in sizes for token in (START, *[IMAGE] * (height * width // 4), END)]
    return {
        "prompt_ids": torch.tensor([5, *pictures, 6]),
        "completion_ids": torch.randint(1, 20, (len(sizes) + 2,)),
        "pixel_values": torch.rand(sum(height * width for height, width in sizes), 24),
        "image_grid_thw": torch.tensor([[1, *size] for size in sizes], dtype=torch.int64).reshape(-1, 3),
    }


def inputs_of(turns):
    ids = torch.cat([each[name] for each in turns for name in IDS])[None]
    pictures = {name: torch.cat([each[name] for each in turns]) for name in ("pixel_values", "image_grid_thw")}
    return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).long()} | (pictures if IMAGE in ids else {})


def record(store, qwen, way):
    """Returns each sequence's turns."""
    if way in ("turns", "whole", "lossless"):
        sequences = [[turn((4, 6)), turn(), turn((2, 2), (6, 2))], [turn()], [turn((2, 4)), turn((4, 4))]]
        fields = {name: rs.Field(ragged=True) for name in sequences[0][0]}
        fields |= {"pixel_values": rs.Field(ragged=True, codec="lossless")} if way == "lossless" else {}
        with store.writer(fields) as writer:
            episode = writer.begin()
            for turns in sequences:
                for at, each in enumerate(turns):
                    step = dict(each)
                    if way == "whole":
                        step |= inputs_of(turns[: at + 1])
                        step["prompt_ids"] = step["input_ids"][0, : -len(each["completion_ids"])]
                    episode.step(
                        {name: step[name] if len(step[name]) else None for name in each} | {"restart": at == 0}
                    )
            episode.end()
        return sequences
    sequences = [[turn((4, 6))], [turn()], [turn((2, 2), (6, 2))]]
    axes = {"pixel_values": "patch", "image_grid_thw": "image"}
    axes |= dict.fromkeys(["prompt_ids", "position_ids", "mm_token_type_ids"], "prompt")
    with store.writer({name: rs.Field(axis=axis, shared=True) for name, axis in axes.items()}) as writer:
        for (each,) in sequences:
            inputs, prompt = inputs_of([each]), len(each["prompt_ids"])
            stored = {"position_ids": qwen.model.get_rope_index(**inputs)[0][:, 0, :prompt].T}
            stored["mm_token_type_ids"] = inputs["mm_token_type_ids"][0, :prompt]
            fields = {name: values for name, values in each.items() if len(values)}
            writer.add(fields | ({way: stored[way]} if way in stored else {}))
    return sequences


@pytest.mark.parametrize("way", ["image_id", "mm_token_type_ids", "position_ids", "turns", "whole", "lossless"])
def test_a_vision_language_model(store, qwen, way):
    alone = []
    for turns in record(store, qwen, way):
        labels = [part for each in turns for part in (each["prompt_ids"] * 0 - 100, each["completion_ids"])]
        alone.append(logprobs(qwen(**inputs_of(turns)).logits, torch.cat(labels)[None]))
    options = {"image_id": None if way.endswith("ids") else IMAGE, "history": "whole" if way == "whole" else None}
    for packed in (False, True):
        data = rs.Tokens(store.select(), IDS, packed, multiple=4, **options)
        batch = data.batch([0, 1, 2])
        splits = [next(rs.MiniBatchIterator([dict(batch)], size, 3, trim=True)) for size in (1, 2)]
        joined = rs.collate([data[at] for at in range(3)]), rs.Mixture([data, data]).batch([3, 1, 5])
        for parts in ([batch], *splits, *([each] for each in joined)):
            found = [logprobs(qwen(**part, use_cache=False).logits, part["labels"]) for part in parts]
            torch.testing.assert_close(torch.cat(found), torch.cat(alone), atol=1e-4, rtol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_the_trainer_has_the_loss_of_the_rollouts_alone(store, qwen, tmp_path, packed):
    alone = []
    for turns in record(store, qwen, "turns"):
        labels = [part for each in turns for part in (each["prompt_ids"] * 0 - 100, each["completion_ids"])]
        alone.append(logprobs(qwen(**inputs_of(turns)).logits, torch.cat(labels)[None]))
    data = rs.Tokens(store.select(), IDS, packed, multiple=4, image_id=IMAGE)
    options = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", report_to=[])
    model = copy.deepcopy(qwen)
    model.config.get_text_config().use_cache = False
    with torch.enable_grad():
        done = transformers.Trainer(model, options, rs.collate, data).train()
    assert done.training_loss == pytest.approx(-torch.cat(alone).mean().item(), abs=1e-4)


def test_fields_with_the_names_of_a_models_own_arguments_do_not_come_unasked(store, qwen):
    with store.writer() as writer:
        writer.add({name: [1, 2] for name in ("tokens", "value", "hidden_states", "logits", "target", "logprobs")})
    batch = rs.Tokens(store.select(), "tokens").batch([0])
    assert "logprobs" in batch and qwen(**batch).loss == qwen(batch["input_ids"], labels=batch["labels"]).loss


def test_positions_are_never_guessed(store, qwen):
    record(store, qwen, "image_id")
    with pytest.raises(rs.InputError, match="Give image_id="):
        rs.Tokens(store.select(), IDS)
    with pytest.raises(rs.InputError, match=r"episode 0 do not fit its 'image_grid_thw', \[\[1, 4, 6\]\]"):
        rs.Tokens(store.select(), IDS, image_id=START).batch([1, 0])
    with store.writer({"video_grid_thw": rs.Field(axis="video")}) as writer:
        writer.add({"prompt_ids": [1], "completion_ids": [2], "video_grid_thw": np.array([[2, 2, 2]])})
    with pytest.raises(rs.InputError, match="episode 3 has 'video_grid_thw' but no 'position_ids'"):
        rs.Tokens(store.select(), IDS, image_id=IMAGE)
