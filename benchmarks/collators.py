"""`Tokens` beside transformers' own collators, which get lists in RAM with their labels made already."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

import rollstore as rs
from benchmarks.harness import Timing, header, row, verdict

ROLLOUTS, TURNS = 4096, 9
_BATCH, _BATCHES, _TARGET = 64, 20, 10


def _fill(store: rs.Store) -> list[dict[str, list[int]]]:
    rng, examples = np.random.default_rng(0), []
    with store.writer({"prompt_ids": rs.Field(axis="prompt")}) as writer:
        for length in rng.integers(128, 1025, ROLLOUTS):
            ids, prompt = rng.integers(1, 50_000, length), length // 4
            writer.add({"prompt_ids": ids[:prompt], "completion_ids": ids[prompt:]})
            examples.append({"input_ids": ids.tolist(), "labels": [-100] * prompt + ids[prompt:].tolist()})
    return examples


def _turn(read: Callable[[list[int]], Any], batches: list[list[int]]) -> float:
    began = time.perf_counter()
    for indices in batches:
        read(indices)
    return (time.perf_counter() - began) / len(batches)


def _race(data: rs.Tokens, collator: Any, examples: list[dict[str, list[int]]]) -> tuple[Timing, Timing]:
    def collated(indices: list[int]) -> Any:
        return collator([examples[at] for at in indices])

    draws = np.random.default_rng(1).integers(ROLLOUTS, size=(TURNS, _BATCHES, _BATCH)).tolist()
    ours = data.batch(draws[0][0])
    for name, values in collated(draws[0][0]).items():
        assert torch.equal(torch.as_tensor(ours[name]), torch.as_tensor(values)), name
    turns = [(_turn(data.batch, batches), _turn(collated, batches)) for batches in draws]
    return Timing([each for each, _ in turns]), Timing([each for _, each in turns])


def run(data: Path) -> Iterator[str]:
    yield header(f"{_BATCH} rollouts", "`Tokens`", "Collator", "Its time", "Speed-up", "Target")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    collators = {
        "padded": transformers.DataCollatorForSeq2Seq(tokenizer),
        "packed": transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True),
    }
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as folder:
        examples = _fill(store := rs.open(Path(folder) / "tokens", create=True))
        for form, collator in collators.items():
            tokens = rs.Tokens(store.select(), ["prompt_ids", "completion_ids"], packed=form == "packed")
            ours, theirs = _race(tokens, collator, examples)
            ratio, peer = theirs.over(ours), f"`{type(collator).__name__}`"
            yield row(form, ours, peer, theirs, f"{ratio:.3g}x", verdict(f"{_TARGET}x", ratio >= _TARGET))
