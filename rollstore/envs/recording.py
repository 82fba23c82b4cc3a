"""What all recording wrappers share: the sink, the episodes' attributes, and the policy's values for the next step."""

from collections.abc import Mapping
from typing import Any, Self

from rollstore.envs.flattening import own
from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import BUILTIN, STEP
from rollstore.write.sink import Sink

PIXELS = "observation/pixels"


class Recording:
    """The wrapper that `record` returns. It is used like its environment. Close it, or use it in `with`.

    Attributes:
        attributes: A dict of the episodes' attributes. A change counts for those that begin later.
    """

    env: Any
    _recorded = frozenset({"observation", "action", "reward", "info"})  # the names that the wrapper fills itself

    def _start(self, sink: Sink, attributes: dict[str, Any], infos: bool, pixels: bool) -> None:
        self.attributes = attributes
        self._sink, self._infos, self._pixels = sink, infos, pixels
        self._attached: dict[Any, dict[str, Any]] = {}  # the next step's flat fields, by environment or agent
        self._checked: set[str] = set()
        sink.catalog.pictures.rendered = PIXELS if pixels else None

    def attach(self, /, **fields: Any) -> None:
        """Copy the policy's values for the next step, where wrappers in between pass on only the action.

        A step that is given none has missing entries, and `reset` forgets them.

        Args:
            **fields: Values such as `log_prob`, given as to `step`.
        """
        given = {key: self._flat_fields(values) for key, values in self._shared_out(fields).items()}
        self._attached = self._attached | {key: self._attached.get(key, {}) | flat for key, flat in given.items()}

    def _shared_out(self, fields: dict[str, Any]) -> Mapping[Any, dict[str, Any]]:
        """The values of each environment or agent."""
        return {0: fields}

    def _flat_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        flat = {name: own(value) for name, value in names.flatten(fields).items() if value is not None}
        for name in flat.keys() - self._checked:
            if name.partition("/")[0] in self._recorded:
                raise InputError(f"field {name!r} is recorded from the environment; give yours another name")
            if name in BUILTIN or name in self.attributes:
                raise InputError(f"{name!r} is an attribute, with one value an episode; set it in env.attributes")
            if (axis := self._sink.catalog.axis(name, STEP)) != STEP:
                raise InputError(f"field {name!r} is on the {axis} axis, so it cannot be a value of a step")
            self._checked.add(name)
        return flat

    def _take_attached(self, fields: dict[str, Any]) -> dict[Any, dict[str, Any]]:
        """Begin a step. fields: those that it was given itself."""
        self._sink.check()
        if fields:
            self.attach(**fields)
        attached, self._attached = self._attached, {}
        return attached

    def flush(self) -> None:
        """On return, every step is on disk."""
        self._sink.flush()

    def close(self, **kwargs: Any) -> None:
        """Store everything, the unfinished episodes too, and close the environment.

        Args:
            **kwargs: Passed on to the environment's `close`.
        """
        try:
            self._sink.close()
        finally:
            self.env.close(**kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> Any:
        self.close()


def with_frame(seen: dict[str, Any], frame: Any) -> dict[str, Any]:
    """A flat observation, with what `render()` returned."""
    if frame is not None:
        if PIXELS in seen:
            raise InputError(f"the observation already has {PIXELS!r}")
        seen[PIXELS] = frame
    return seen
