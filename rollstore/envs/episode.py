"""One environment's stream of resets and steps, cut into episodes."""

import copy
from collections.abc import Mapping
from typing import Any

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import OBSERVATION, STEP, Field
from rollstore.schema.values import to_json
from rollstore.write.builder import EpisodeBuilder
from rollstore.write.sink import Sink


class Take:
    """An observation is copied as it arrives, since environments reuse their buffers."""

    def __init__(self, sink: Sink, attributes: Mapping[str, Any], infos: bool) -> None:
        self._sink = sink
        self._attributes = attributes
        self._keeps_infos = infos
        self._infos: list[dict[str, Any]] = []
        self._draft: EpisodeBuilder | None = None

    @property
    def is_open(self) -> bool:
        return self._draft is not None

    def begin(self, seen: dict[str, Any], info: Mapping[str, Any], **attributes: Any) -> None:
        """seen: the flat observation."""
        self.end()
        draft = self._sink.draft()
        draft.set({}, {**self._attributes, **attributes})
        draft.observe(seen)
        self._draft, self._infos = draft, []
        self._note(info)

    def step(
        self, values: dict[str, Any], reward: Any, terminated: bool, truncated: bool, info: Mapping[str, Any]
    ) -> None:
        """values: the flat action, and the observation that followed it."""
        draft = self._draft
        if draft is None:
            raise InputError("step() was called outside an episode, so it cannot be recorded; call reset() first")
        if draft.id is None:  # not at reset, where a last reset before close would leave a gap in the ids
            draft.id = self._sink.next_id()
        values["reward"] = reward if getattr(reward, "ndim", 0) else float(reward)
        try:
            draft.step(values)
        except InputError:
            self.end()  # the environment has moved on, so the next step would not follow the last one kept
            raise
        self._note(info)
        if terminated or truncated:
            self.end(bool(terminated), bool(truncated))

    def _note(self, info: Mapping[str, Any]) -> None:
        if self._keeps_infos:
            self._infos.append({name: _copied(value) for name, value in names.flatten({"info": info}).items()})

    def end(self, terminated: bool = False, truncated: bool = False) -> None:
        draft, self._draft = self._draft, None
        if draft is not None and draft.steps:
            draft.set({}, {"terminated": terminated, "truncated": truncated})
            if self._keeps_infos:
                self._add_infos(draft)
            self._sink.submit([draft])

    def _add_infos(self, draft: EpisodeBuilder) -> None:
        """A key that every step has becomes a field. The rest goes to `metadata`, by observation number."""
        catalog, rest = self._sink.catalog, {}
        for name in dict.fromkeys(name for info in self._infos for name in info):
            found = {at: info[name] for at, info in enumerate(self._infos) if name in info}
            axis = catalog.axis(name, OBSERVATION if 0 in found else STEP)
            places = range(axis == STEP, draft.steps + 1)
            try:
                if all(at in found for at in places):
                    if name not in catalog.declared:
                        catalog.declare(name, Field(axis=axis))
                    draft.set({name: [found[at] for at in places]}, {})
            except InputError:
                pass  # it goes to `metadata`
            if left := {at: value for at, value in found.items() if name not in draft.whole or at not in places}:
                rest[name] = {at: _as_json(value) for at, value in left.items()}
        if rest:
            draft.set({}, {"metadata": {**self._attributes.get("metadata", {}), **rest}})


def _copied(value: Any) -> Any:
    return copy.copy(value) if hasattr(value, "dtype") or isinstance(value, list) else value


def _as_json(value: Any) -> Any:
    try:
        to_json(value)
    except InputError:
        return repr(value)
    return value
