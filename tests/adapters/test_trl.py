"""`log_rollouts`, with TRL's real `GRPOTrainer`."""

import datetime
import socket
import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch
import trl
from PIL import Image

import rollstore as rs
from rollstore.adapters.trl import log_rollouts
from tests.adapters import tiny
from tests.support import ROOT, environment

pytestmark = pytest.mark.xdist_group("trl")
QUESTIONS = ["1+1?", "and 2+2?", "3?", "what is 4+4?"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.language_model(tmp_path_factory.mktemp("model"))


def asked(**columns):
    return datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": q}] for q in QUESTIONS], **columns})


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


def assert_advantages_are_trls(store):
    """They can only be worked out again if the groups and the rewards are the trainer's."""
    snapshot = store.select()
    assert [each["advantage"] for each in snapshot] == pytest.approx(
        [*snapshot.advantages(eps=1e-4).values()], abs=1e-4
    )


def test_a_run_is_stored_as_its_reward_functions_saw_it(model, store, tmp_path):
    seen = []

    def spy(prompts, completions, completion_ids, answer, trainer_state, log_extra, **_):
        seen.extend(zip(prompts, completions, completion_ids, answer, [trainer_state.global_step] * 9, strict=False))
        log_extra("verdict", [f"v{each}" for each in answer])
        return [None if each == "4" else 0.1 for each in answer]

    data = asked(answer=["2", "4", "3", "8"], id=[7, 8, 9, 10], day=[datetime.date(2020, 1, 1)] * 4)
    config = tiny.grpo_config(tmp_path / "out", reward_weights=[0.3, 2, 1, 1], run_name="first", num_generations_eval=4)
    functions = [first_token, spy, lambda prompts, **_: [1.0] * len(prompts), lambda prompts, **_: [2.0] * len(prompts)]
    trainer = trl.GRPOTrainer(model, functions, config, data, data.select([0, 2]))
    log_rollouts(trainer, store, experiment="a")
    with pytest.warns(UserWarning, match="column 'day' is not logged"):
        trainer.train()
    assert len(store) == 8
    trainer.evaluate()

    assert len(store) == len(seen) == 16
    for at, (got, (prompt, completion, ids, answer, step)) in enumerate(zip(store.select(), seen, strict=True)):
        assert (got["prompt"], got["completion"], got["completion_ids"].tolist()) == (prompt, completion, ids)
        rendered = trainer.processing_class.apply_chat_template(prompt, add_generation_prompt=True)
        assert got["prompt_ids"].tolist() == rendered["input_ids"]
        assert (got["answer"], got["verdict"], got["policy_version"]) == (answer, f"v{answer}", step)
        assert got["dataset/id"] == 7 + QUESTIONS.index(prompt[0]["content"])
        assert (got["rewards/first_token"], got.get("rewards/spy")) == (ids[0], None if answer == "4" else 0.1)
        assert (got["rewards/lambda"], got["rewards/lambda_2"], got["reward_weights/first_token"]) == (1, 2, 0.3)
        assert got["total_reward"] == pytest.approx(0.3 * ids[0] + 0.2 * (answer != "4") + 3)
        assert (got["split"], got["source"], got["experiment"]) == ("train" if at < 8 else "eval", "first", "a")
        assert (got["terminated"], got["truncated"]) == (ids[-1] in (0, 2), ids[-1] not in (0, 2))
        assert got["loss_mask"].all() and "logprobs" not in got
    groups = store.sql("select count(*) n, count(distinct answer) k from episodes group by group_id order by min(id)")
    assert groups.to_pydict() == {"n": [2, 2, 2, 2, 4, 4], "k": [1] * 6}
    assert_advantages_are_trls(store)
    assert {each["name"] for each in store.info()["fields"] if each["shared"]} == {"prompt", "prompt_ids"}
    assert not store.verify()


def test_logging_changes_no_weight_and_a_resumed_run_has_new_groups(model, tmp_path):
    def trained(name, store=None, checkpoint=None):
        config = tiny.grpo_config(tmp_path / name, save_strategy="steps", save_steps=1, learning_rate=0.01)
        trainer = trl.GRPOTrainer(model, first_token, config, datasets.Dataset.from_dict({"prompt": QUESTIONS}))
        if store:
            log_rollouts(trainer, store)
        trainer.train(checkpoint)
        return trainer.model.lm_head.weight

    assert torch.equal(trained("plain"), trained("logged", tmp_path / "store"))
    trained("logged", tmp_path / "store", str(tmp_path / "logged/checkpoint-1"))
    store = rs.open(tmp_path / "store")
    groups = store.sql("select policy_version v, count(*) n from episodes group by group_id, v order by min(id)")
    assert groups.to_pydict() == {"v": [0, 0, 1, 1, 1, 1], "n": [2] * 6}
    assert store.episode(0)["prompt"] in QUESTIONS and store.episode(0)["source"] == "logged"


def test_logprobs_are_the_models(model, store, tmp_path):
    trainer = trl.GRPOTrainer(model, first_token, tiny.grpo_config(tmp_path, num_iterations=2, beta=0.1), asked())
    log_rollouts(trainer, store)
    trainer.train()
    assert len(store) == 4
    for got in store.select():
        ids = torch.tensor([*got["prompt_ids"], *got["completion_ids"]])
        expected = trainer.ref_model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        for name in ("logprobs", "ref_logprobs"):
            np.testing.assert_allclose(got[name], expected.detach()[-got["length"] :, 0], atol=1e-5)
    batch = rs.Tokens(store.select(), ["prompt_ids", "completion_ids"], packed=True).batch(range(4))
    loss = trainer.ref_model(**batch, use_cache=False).loss.item()
    assert loss == pytest.approx(-batch["logprobs"][batch["labels"] != -100].mean().item(), abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_a_samplers_logprobs_masks_and_unscored_rollouts(model, store, tmp_path):
    def roll_out(prompts, trainer):
        return {
            "prompt_ids": [[5, 2, 6], [5, 2, 6], [7], [7]],
            "completion_ids": [[8, 9, 0], [8, 9], [9, 0], [0]],
            "logprobs": [[-1.0, 0.0, -3.0], [-1.0, -2.0], [-4.0, -5.0], [-6.0]],
            "env_mask": [[1, 0, 1], [1, 1], [1, 1], [1]],
            "seed": [1, 2, 3, 4],
        }

    config = tiny.grpo_config(tmp_path, num_iterations=2, mask_truncated_completions=True)
    trainer = trl.GRPOTrainer(model, lambda **_: [1, 0, None, 1], config, asked(), rollout_func=roll_out)
    log_rollouts(trainer, store)
    trainer.train()
    got, given = list(store.select()), roll_out(None, None)
    for name in ("prompt_ids", "completion_ids", "logprobs", "seed"):
        assert [np.asarray(each[name]).tolist() for each in got] == given[name]
    assert [each["loss_mask"].tolist() for each in got] == [[1, 0, 1], [0, 0], [1, 1], [1]]
    labels = rs.Tokens(store.select(), ["prompt_ids", "completion_ids"]).batch([0])["labels"]
    assert labels.tolist() == [[-100, -100, -100, 8, -100, 0]]
    assert ["old_logprobs" in each for each in got] == [True, False, True, True]
    assert [(each["total_reward"], each["truncated"]) for each in got] == [(1, 0), (0, 1), (None, 0), (1, 0)]


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any.
    """
    return 2 * number


class Doubler:
    def reset(self, **_):
        return None

    def double(self, number: int) -> int:
        """Doubles a number.

        Args:
            number: Any.
        """
        return 2 * number


class Scripted(trl.GRPOTrainer):
    """An untrained model would never call a tool."""

    def _generate_single_turn(self, prompt_ids, *_, **__):
        call = '<tool_call>\n{"name": "double", "arguments": {"number": 21}}\n</tool_call><|im_end|>'
        texts = ["done<|im_end|>" if "42" in self._tokenizer.decode(ids) else call for ids in prompt_ids]
        return self._tokenizer(texts)["input_ids"], None, None


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("tools", [{"tools": [double]}, {"environment_factory": Doubler}], ids=["tools", "environment"])
def test_a_tools_answer_is_outside_the_loss(model, store, tmp_path, tools):
    trainer = Scripted(
        model, first_token, tiny.grpo_config(tmp_path, max_steps=1, max_completion_length=300), asked(), **tools
    )
    log_rollouts(trainer, store)
    trainer.train()
    got, decode = store.episode(3), trainer.processing_class.decode
    assert [each["role"] for each in got["completion"]] == ["assistant", "tool", "assistant"]
    assert got["completion"][0]["tool_calls"][0]["function"] == {"name": "double", "arguments": {"number": 21}}
    assert [each["function"]["name"] for each in got["tools"]] == ["double"]
    assert "42" in decode(got["completion_ids"][~got["loss_mask"]])
    assert decode(got["completion_ids"][got["loss_mask"]]).endswith("</tool_call><|im_end|>done<|im_end|>")


def test_pictures_are_stored_in_their_prompts(store, tmp_path):
    pictures = [Image.new("CMYK" if at else "RGB", (9, 8), (60 * at, 5, 5)) for at in range(4)]
    data = asked(image=pictures, number=range(4))
    trainer = trl.GRPOTrainer(tiny.vision_model(tmp_path / "model"), first_token, tiny.grpo_config(tmp_path), data)
    log_rollouts(trainer, store)
    trainer.train()
    assert len(store) == 8
    for got in store.select():
        picture, text = got["prompt"][0]["content"]
        assert text["text"] == QUESTIONS[got["number"]] and (got["prompt_ids"] == 3).sum() == 4
        assert np.array_equal(picture["image"], pictures[got["number"]].convert("RGB"))


def test_a_group_that_spans_two_ranks_is_one_group(model, store):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.adapters.ranks", model, store.path]
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env=environment() | shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    query = (
        "select count(*) n, count(distinct prompt) p, count(distinct rank) r from episodes group by group_id order by r"
    )
    assert store.sql(query).to_pydict() == {"n": [4] * 6, "p": [1] * 6, "r": [1, 1, 1, 1, 2, 2]}
    assert all(each["total_reward"] == each["completion_ids"][0] for each in store.select())
    assert_advantages_are_trls(store)


def test_mistakes_and_other_insides_are_refused(model, store, tmp_path, monkeypatch):
    class Reordering(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            output = super()._generate_and_score_completions(inputs)
            return output | {"completion_ids": output["completion_ids"].flip(0)}

    trainer = Reordering(model, first_token, tiny.grpo_config(tmp_path), asked())
    with pytest.raises(rs.InputError, match="expected TRL's GRPOTrainer, got Store"):
        log_rollouts(store, trainer)
    with pytest.raises(rs.InputError, match="'group_id' is filled in"):
        log_rollouts(trainer, store, group_id=1)
    with monkeypatch.context() as patch, pytest.raises(rs.RollstoreError, match=r"TRL \d.*has no reward_weights"):
        patch.delattr(trainer, "reward_weights")
        log_rollouts(trainer, store)
    with monkeypatch.context() as patch, pytest.raises(rs.RollstoreError, match=r"has _calculate_rewards\(batch\)"):
        patch.setattr(trl.GRPOTrainer, "_calculate_rewards", lambda self, batch: None)
        log_rollouts(trainer, store)
    log_rollouts(trainer, store)
    with pytest.raises(rs.InputError, match="already being logged"):
        log_rollouts(trainer, store)
    with pytest.raises(rs.RollstoreError, match="other completions than those that it scored"):
        trainer.train()
    assert not len(store)
