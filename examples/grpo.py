"""GRPO on a small Hugging Face language model, from stored rollouts: python examples/grpo.py STORE

The reward is the share of a completion's tokens that hold a digit. It needs `transformers`.
"""

import argparse
import uuid

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollstore as rs

PROMPTS = ["The year was", "My favourite number is", "It costs about", "The score at the end of the game was"]
GROUP, TOKENS = 8, 6

parser = argparse.ArgumentParser()
parser.add_argument("store")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--rounds", type=int, default=10)
arguments = parser.parse_args()
torch.manual_seed(0)

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model, eos = AutoModelForCausalLM.from_pretrained(arguments.model).eval(), tokenizer.eos_token_id
model.get_input_embeddings().requires_grad_(False)
optimiser = torch.optim.Adam(model.parameters(), 1e-4)
store, run, rewards = rs.open(arguments.store, create=True), uuid.uuid4().hex[:8], []


@torch.no_grad()
def roll_out(writer: rs.Writer, prompt: str, version: int) -> None:
    ids = tokenizer(prompt, return_tensors="pt").input_ids.repeat(GROUP, 1)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": TOKENS, "pad_token_id": eos, "output_logits": True}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **options)
    actions = out.sequences[:, ids.shape[1] :]
    logprobs = torch.stack(out.logits, 1).log_softmax(-1).gather(2, actions[..., None])[..., 0]
    for tokens, chances in zip(actions.tolist(), logprobs, strict=True):
        tokens = tokens[: tokens.index(eos) + 1] if eos in tokens else tokens
        writer.add(
            {"prompt_ids": ids[0], "completion_ids": tokens, "logprobs": chances[: len(tokens)]},
            total_reward=sum(any(map(str.isdigit, tokenizer.decode(token))) for token in tokens) / TOKENS,
            group_id=f"{run}/{version}/{prompt}",
            policy_version=version,
            run=run,
            completion=tokenizer.decode(tokens),
        )


def loss(batch: dict) -> torch.Tensor:
    """The clipped surrogate, summed over tokens."""
    real = batch["labels"][:, 1:] != -100  # The logits at one token are about the next.
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1][real]
    ids, old, advantage = (batch[name][:, 1:][real] for name in ("input_ids", "logprobs", "advantage"))
    ratio = (logits.log_softmax(-1).gather(1, ids[:, None])[:, 0] - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()


for version in range(arguments.rounds):
    with store.writer(fields={"prompt_ids": rs.Field(axis="prompt", shared=True)}) as writer:
        for prompt in PROMPTS:
            roll_out(writer, prompt, version)
    fresh = "run = ? and policy_version = ?", [run, version]
    store.annotate("advantage", store.select(*fresh).advantages())
    data = rs.Tokens(store.select(*fresh), ["prompt_ids", "completion_ids"], pad_id=eos)
    loader = DataLoader(data, batch_sampler=rs.EpisodeAwareSampler(data, 16, shuffle=True, by="group_id", seed=version))
    for minibatches in rs.MiniBatchIterator(loader, mb_size=8, num_mb=2, trim=True):
        optimiser.zero_grad()
        for minibatch in minibatches:
            (loss(minibatch) / (16 * TOKENS)).backward()
        optimiser.step()
    rewards.append(data.snapshot.stats("total_reward").mean)
    print(f"round {version}: {rewards[-1]:.2f}, such as {data.snapshot[0]['completion']!r}")
print(f"mean reward: {rewards[0]:.2f} -> {rewards[-1]:.2f}")
