"""`Goals`: how transitions are given goals in hindsight."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from rollstore.schema import names
from rollstore.schema.errors import InputError, number

GoalFunction = Callable[[Any, Any, Any], Any]
INFO = "info"  # the name under which the fields of an environment's infos are nested


@dataclass(frozen=True)
class Goals:
    """How `Transitions` or a `ReplayBuffer` gives items goals in hindsight.

    `batch["goal_offset"]` is the number of steps to a future goal, -1 for a random one, and 0 for one that stayed.

    Args:
        achieved: The observation field that says what has been reached, or the name under which several are nested.
        desired: The field that a new goal replaces. Without it the goal is `batch["goal"]`, and one that is neither
            future nor random is the item's own observation.
        reward: A function that gives the rewards under the new goal. It is called as a goal environment's
            `compute_reward(achieved, goal, info)`, with a row for each step. Without it, rewards stay as recorded.
        future: The probability that an item's goal is what its episode achieved later.
        random: The probability that it is what any episode achieved. It and `future` add up to 1 at most.
        discount: A future goal k steps ahead is drawn in proportion to `discount ** k`. Without it, all are alike.
        terminated: A function like `reward`, which says which steps end the episode under the new goal. Without it,
            episodes end where they did.
    """

    achieved: str
    desired: str | None = None
    reward: GoalFunction | None = None
    future: float = 0.8
    random: float = 0.0
    discount: float | None = None
    _: KW_ONLY
    terminated: GoalFunction | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.achieved, str):
            raise InputError(f"achieved must be the name of a field, got {self.achieved!r}")
        if not isinstance(self.desired, str | None):
            raise InputError(f"desired must be the name of a field or None, got {self.desired!r}")
        for name, function in (("reward", self.reward), ("terminated", self.terminated)):
            if function is not None and not callable(function):
                raise InputError(f"{name} must be a function of (achieved, goal, info), got {function!r}")
        if number("future", self.future, 0, 1) + number("random", self.random, 0, 1) > 1 + 1e-9:
            raise InputError(f"future and random must add up to 1 at most, got {self.future} and {self.random}")
        if self.discount is not None:
            number("discount", self.discount, 0, 1)


def checked_goals(goals: Any) -> Goals:
    if not isinstance(goals, Goals):
        raise InputError(f"goals must be a rollstore.Goals, got {goals!r}")
    return goals


def sources_of(goals: Goals) -> list[str]:
    """The stored names that goals may read, whether or not a batch has them."""
    return [*names.listed([checked_goals(goals).achieved, goals.desired or goals.achieved]), INFO]
