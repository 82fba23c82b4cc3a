"""Logging the rollouts of a live `GRPOTrainer`.

TRL's callbacks are not shown the rollouts, so two of the trainer's own methods are wrapped. All that is relied on is
named in `_INSIDES` and `_OUTPUTS`, and checked before it is used.
"""

import inspect
import math
import os
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rollstore.codecs import pixels
from rollstore.formats.driver import add_episodes
from rollstore.formats.frames import group_id
from rollstore.formats.interface import Candidate, Episode
from rollstore.formats.progress import Progress
from rollstore.schema.errors import InputError, RollstoreError, require
from rollstore.schema.field import BUILTIN
from rollstore.schema.messages import RESTART, ROLES
from rollstore.schema.names import RESERVED
from rollstore.schema.values import to_json
from rollstore.store import Store, database_of
from rollstore.store import open as open_store
from rollstore.write.sink import Sink

__all__ = ["log_rollouts"]

_trl, _transformers = require("trl", "trl"), require("transformers", "trl")

_GENERATE, _SCORE = "_generate_and_score_completions", "_calculate_rewards"
_PARAMETERS = {_GENERATE: ["inputs"], _SCORE: ["inputs", "prompts", "completions", "completion_ids_list"]}
_INSIDES = (
    *_PARAMETERS,
    *("reward_func_names", "reward_weights", "num_generations", "num_generations_eval", "eos_token_ids"),
    *("tools", "environment_factories", "_tokenizer", "_pending_extra_logs"),
)
_OUTPUTS = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages")
_OPTIONAL = ("tool_mask", "sampling_per_token_logps", "old_per_token_logps", "ref_per_token_logps")
_OWN = ("prompt_ids", "completion_ids", "loss_mask", "logprobs", "old_logprobs", "ref_logprobs", "advantage", "split")
_TAKEN = frozenset({*_OWN, *RESERVED, *BUILTIN, *ROLES, RESTART, "tools", "reward", "rewards", "reward_weights"})
_IN_PROMPT = ("prompt", "image", "images")


def log_rollouts(trainer: Any, store: Store | str | os.PathLike[str], /, **attributes: Any) -> None:
    """Store every rollout that TRL's trainer generates from now on. Call it on every rank.

    Args:
        trainer: A `GRPOTrainer`.
        store: A store, or the path of one, which is made if it is missing.
        **attributes: Values for every episode, such as the name of the experiment.
    """
    if not isinstance(trainer, _trl.GRPOTrainer):
        raise InputError(f"trainer: expected TRL's GRPOTrainer, got {type(trainer).__name__}")
    if any(isinstance(each, _Logger) for each in trainer.callback_handler.callbacks):
        raise InputError("this trainer's rollouts are already being logged")
    if clash := sorted(_TAKEN.intersection(attributes) - {"source"}):
        raise InputError(f"the attribute {clash[0]!r} is filled in for each rollout; choose another name")
    for name in _INSIDES:
        if not hasattr(trainer, name):
            raise _unknown(f"has no {name}")
    for name, expected in _PARAMETERS.items():
        if (found := list(inspect.signature(getattr(_trl.GRPOTrainer, name)).parameters)[1:]) != expected:
            raise _unknown(f"has {name}({', '.join(found)})")
    logger = _Logger(trainer, store if isinstance(store, Store) else open_store(store, create=True), attributes)
    setattr(trainer, _GENERATE, logger.generate)
    setattr(trainer, _SCORE, logger.score)
    trainer.add_callback(logger)


def _unknown(difference: str) -> RollstoreError:
    return RollstoreError(
        f"cannot log this trainer (TRL {_trl.__version__}): it {difference}. The adapter is written for TRL 1.20; "
        "or set log_completions=True, and import the files with `rollstore ingest`"
    )


class _Scored(NamedTuple):
    """This rank's rollouts as the reward functions saw them."""

    rows: list[dict[str, Any]]  # of the dataset, with what `rollout_func` and `log_extra` have added
    prompts: list[Any]
    completions: list[Any]
    completion_ids: list[list[int]]
    rewards: np.ndarray  # `[rollouts of all ranks, reward functions]`


class _Logger(_transformers.TrainerCallback):  # type: ignore[name-defined]
    def __init__(self, trainer: Any, store: Store, attributes: dict[str, Any]) -> None:
        self._trainer, self._database = trainer, database_of(store).writable()
        self._generate, self._score = getattr(trainer, _GENERATE), getattr(trainer, _SCORE)
        self._attributes = {"source": trainer.args.run_name or Path(trainer.args.output_dir).name} | attributes
        # A group may span ranks, so they agree on one name. A resumed run repeats steps, and gets another.
        self._run = require("accelerate.utils", "trl").broadcast_object_list([uuid.uuid4().hex])[0]
        self._batches, self._is_training = 0, False
        self._scored: _Scored | None = None
        self._sink: Sink | None = None
        self._left_out: set[str] = set()

    def score(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        rewards = self._score(inputs, prompts, completions, completion_ids_list)
        logged = self._trainer._pending_extra_logs  # noqa: SLF001
        extras = {name: values for name, values in logged.items() if len(values) == len(inputs)}
        rows = [{**row, **{name: values[at] for name, values in extras.items()}} for at, row in enumerate(inputs)]
        self._scored = _Scored(rows, prompts, completions, completion_ids_list, _array(rewards))
        return rewards

    def generate(self, inputs: Any) -> Any:
        output = self._generate(inputs)
        scored, self._scored = self._scored, None
        if scored is None:
            raise _unknown(f"scored its rollouts without {_SCORE}")
        if lacking := [name for name in _OUTPUTS if name not in output]:
            raise _unknown(f"returns no {lacking[0]} from {_GENERATE}")
        arrays = {name: _array(output[name]) for name in (*_OUTPUTS, *_OPTIONAL) if output.get(name) is not None}
        _check(scored, arrays, self._trainer)
        self._sink = self._sink or Sink(self._database)
        self._sink.check()
        for episode in self._episodes(scored, arrays):
            add_episodes(self._sink, [episode], Progress())
        self._batches += 1
        return output

    def _episodes(self, scored: _Scored, arrays: dict[str, np.ndarray]) -> Iterator[Episode]:
        trainer = self._trainer
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        first = trainer.accelerator.process_index * len(scored.rows)
        ends = {*trainer.eos_token_ids, trainer._tokenizer.pad_token_id}  # noqa: SLF001
        names, weights = _distinct(trainer.reward_func_names), _array(trainer.reward_weights)
        for at, (row, ids) in enumerate(zip(scored.rows, scored.completion_ids, strict=True)):
            attributes = self._attributes | _rewards(names, weights, scored.rewards[first + at])
            attributes |= {
                "prompt": _storable(scored.prompts[at]),
                "completion": _storable(scored.completions[at]),
                "tools": _tools(trainer, at) or None,
                "advantage": float(arrays["advantages"][at]),
                "group_id": group_id(f"{self._run}:{self._batches}:{(first + at) // size}"),
                "policy_version": trainer.state.global_step,
                "split": "train" if trainer.model.training else "eval",
                "terminated": ids[-1] in ends,
                "truncated": ids[-1] not in ends,
            }
            fields = _tokens({name: values[at] for name, values in arrays.items()}, len(ids))
            episode = Episode(fields, attributes, axes={"prompt_ids": "prompt"})
            episode.shared = ("prompt_ids", "prompt", "tools")
            self._add_columns(episode, row)
            yield episode

    def _add_columns(self, episode: Episode, row: Mapping[str, Any]) -> None:
        """Each of the dataset's values gets a column, or else a place in `metadata`. None of them stops the run."""
        for name, value in row.items():
            if value is None or name in _IN_PROMPT:
                continue
            try:
                to_json(value)
            except InputError as error:
                if name not in self._left_out:
                    self._left_out.add(name)
                    warnings.warn(f"the dataset's column {name!r} is not logged: it {error}", stacklevel=2)
                continue
            is_taken = name.lower() in _TAKEN or name in self._attributes
            episode.extras[name] = value
            episode.candidates.append(Candidate(f"dataset/{name}" if is_taken else name, value, replaces=name))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._is_training = True

    def on_save(self, *_: Any, **__: Any) -> None:
        """Whatever a checkpoint was trained on is stored."""
        if self._sink:
            self._sink.flush()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if not self._is_training:
            self.on_train_end()
        self.on_save()

    def on_predict(self, *_: Any, **__: Any) -> None:
        self.on_evaluate()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._sink:
            self._sink.close()
        self._sink, self._is_training = None, False


def _array(tensor: Any) -> np.ndarray:
    return np.asarray((tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy())


def _check(scored: _Scored, arrays: dict[str, np.ndarray], trainer: Any) -> None:
    """A trainer that drops or reorders rollouts after scoring them would have rewards stored with the wrong tokens."""
    count = len(scored.rows)
    if scored.rewards.shape != (count * trainer.accelerator.num_processes, len(trainer.reward_func_names)):
        raise _unknown(f"gives rewards of shape {scored.rewards.shape} for {count} rollouts a rank")
    if any(len(values) != count for values in arrays.values()) or not all(
        np.array_equal(padded[: len(ids)], ids)
        for padded, ids in zip(arrays["completion_ids"], scored.completion_ids, strict=True)
    ):
        raise _unknown("trains on other completions than those that it scored")


def _tokens(row: dict[str, np.ndarray], length: int) -> dict[str, np.ndarray | None]:
    """One rollout's fields, without their padding."""
    seen = row["completion_mask"][:length].astype(bool)
    steps = {name: row[name][:length] for name in _OPTIONAL if name in row}
    # Under `mask_truncated_completions` the model does not attend to a truncated one, so its logprobs mean nothing.
    old, reference = (steps.get(f"{name}_per_token_logps") if seen.all() else None for name in ("old", "ref"))
    sampled = steps.get("sampling_per_token_logps")
    return {
        "prompt_ids": row["prompt_ids"][row["prompt_mask"].astype(bool)],
        "completion_ids": row["completion_ids"][:length],
        "loss_mask": seen & (steps.get("tool_mask", 1) != 0),
        "logprobs": old if sampled is None else sampled,
        "old_logprobs": None if sampled is None else old,
        "ref_logprobs": reference,
    }


def _rewards(names: Sequence[str], weights: np.ndarray, parts: np.ndarray) -> dict[str, Any]:
    """A function that returned None has no part, and a rollout that none of them scored has no total."""
    found: dict[str, Any] = {"total_reward": None if np.isnan(parts).all() else float(np.nansum(parts * weights))}
    for name, part, weight in zip(names, parts, weights, strict=True):
        # TRL holds them as float32. The shortest decimal of that is what the user wrote, so `= 0.1` holds in SQL.
        found[f"rewards/{name}"] = None if math.isnan(part) else float(str(part))
        found[f"reward_weights/{name}"] = float(str(weight))
    return found


def _distinct(names: Sequence[str]) -> list[str]:
    """A column's name for each reward function. Lambdas all have one name, and a model's may have dots."""
    found: list[str] = []
    for name in names:
        column = stem = "".join(each if each.isalnum() else "_" for each in name.strip("<>")) or "reward"
        number = 1
        while column.lower() in map(str.lower, found):
            column = f"{stem}_{(number := number + 1)}"
        found.append(column)
    return found


def _tools(trainer: Any, at: int) -> list[Any]:
    """The schemas that a rollout's prompt was rendered with."""
    tools = trainer.tools
    if trainer.environment_factories is not None:
        tools = trainer._env_tools[trainer._batch_environments[at]]  # noqa: SLF001
    return [_transformers.utils.get_json_schema(tool) for tool in tools or ()]


def _storable(value: Any) -> Any:
    """A picture in a mode that has no exact 8-bit file becomes RGB, as it does on its way to the model."""
    if isinstance(value, np.ndarray):
        is_picture = value.dtype == np.uint8 and pixels.is_picture(value.shape)
        return Image.fromarray(pixels.to_picture(value)) if is_picture else value.tolist()
    if isinstance(value, list | tuple):
        return [_storable(part) for part in value]
    if isinstance(value, dict):
        return {key: _storable(part) for key, part in value.items()}
    is_odd = isinstance(value, Image.Image) and value.mode not in ("1", "L", "LA", "P", "RGB", "RGBA")
    return value.convert("RGB") if is_odd else value
