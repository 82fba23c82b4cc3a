"""An episode's length, and whether its columns agree with it and with each other."""

from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE, OBSERVATION, SPANS, STEP
from rollstore.write.catalog import Values


def length_of(columns: dict[str, Values], steps: int | None) -> int:
    """The number of steps, once the fields on each axis are seen to agree."""
    axes: dict[str, tuple[str, int]] = {}
    # The action or the reward says how long the episode is, so that an error blames the other field.
    # A prompt comes last, since it is the completion whose tokens are the steps.
    leaders = (name for name in ("action", "reward") if name in columns)
    for name in (*leaders, *sorted(columns, key=lambda name: "prompt" in name)):
        spec, entries = columns[name]
        if spec.axis != EPISODE and not spec.is_spans:
            entries = columns[SPANS + name].entries if SPANS + name in columns else entries
            other, count = axes.setdefault(spec.axis, (name, len(entries)))
            if len(entries) != count:
                raise _misfit(name, len(entries), f"{other!r}, also on the {spec.axis} axis, has {count}")
    if steps is None:
        steps = axes.get(STEP, axes.get(OBSERVATION, ("", 0)))[1]
    for axis, fitting in ((STEP, (steps,)), (OBSERVATION, (steps + 1, steps))):
        if axis in axes and axes[axis][1] not in fitting:
            raise _misfit(*axes[axis], f"an episode of {steps} steps needs {' or '.join(map(str, fitting))}")
    return steps


def with_empty(columns: dict[str, Values], empty: dict[str, str], length: int, has_steps: bool) -> tuple[int, set[str]]:
    """The length, and the empty lists that are stored. empty: the axis of each field that was given as one.

    An empty list means the same whether or not its column exists yet: absent, if its axis has entries.
    """
    filled = {spec.axis for spec, entries in columns.values() if len(entries)}
    if length == 1 and STEP in empty.values() and STEP not in filled and not has_steps:
        length = 0  # The one observation is the final one.
    if length:
        filled |= {STEP, OBSERVATION}
    return length, {name for name, axis in empty.items() if axis not in filled}


def _misfit(name: str, count: int, but: str) -> InputError:
    return InputError(
        f"field {name!r} has {count} entries, but {but}. If it has a length of its own, "
        f"declare its axis: store.writer(fields={{{name!r}: Field(axis=...)}})"
    )
