"""Playing an environment with a policy, and recording it."""

import secrets
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from rollstore.envs.loading import explained, name_of, reason
from rollstore.envs.loops import play_once
from rollstore.envs.making import EnvMaker
from rollstore.envs.player import Player, Policy
from rollstore.envs.recorder import check_recordable, is_game, recorder_for
from rollstore.envs.spaces import describe_env
from rollstore.schema.errors import InputError, RollstoreError, whole_number
from rollstore.schema.field import Field
from rollstore.write.sink import Sink


@dataclass(frozen=True)
class EnvRunner:
    """Episode i is reset and played from `seed + i`, so it is the same whichever process plays it."""

    maker: EnvMaker
    episodes: int  # Collecting ends at whichever of this and `steps` comes first.
    steps: int
    seed: int
    policy: str | Policy | None
    pixels: bool
    infos: bool
    codec: str | None
    fields: dict[str, Field]
    attributes: dict[str, Any]
    is_game: bool = False  # If so, `episodes` counts games, and each agent of one gets an episode.

    @staticmethod
    def checked(maker: EnvMaker, episodes: int | None, steps: int | None, seed: int | None, **rest: Any) -> "EnvRunner":
        """Whatever is wrong with the request shows here, before a store is made or changed."""
        episodes = 10 if episodes is None and steps is None else episodes
        episodes = sys.maxsize if episodes is None else whole_number("episodes", episodes, 1)
        steps = sys.maxsize if steps is None else whole_number("steps", steps, 1)
        seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)
        runner = EnvRunner(maker, episodes, steps, seed, **rest)
        Player(runner.policy).check()
        with closing(maker.make(runner.pixels)) as env:
            check_recordable(env, runner.pixels)
            with explained(f"cannot read the spaces of {maker.id}"):
                describe_env(env)
            if is_game(env) and "agent" in runner.attributes:
                raise InputError("playing fills in 'agent' itself; choose another name")
            return replace(runner, is_game=is_game(env))

    def play(self, sink: Sink, numbers: Iterable[int]) -> Generator[None, None, None]:
        """Yields between the steps of an episode. Closing the generator keeps an unfinished one."""
        player, env = Player(self.policy), self.maker.make(self.pixels)
        # An attribute of its own would show in every batch, and `metadata` does not.
        note = {"policy": "random" if self.policy is None else name_of(self.policy)} | self.maker.note()
        source = env.spec.id if not self.is_game and env.spec else self.maker.id
        attributes = {"source": source} | self.attributes | {"metadata": note}
        sink.facts |= describe_env(env)
        with recorder_for(env, sink, attributes, self.infos, self.pixels) as recorder:
            for number in numbers:
                yield from self._explained(play_once(recorder, player, self.seed + number), self.seed + number)

    def _explained(self, steps: Iterator[None], seed: int) -> Iterator[None]:
        step = 0
        try:
            for _ in steps:
                step += 1
                yield
        except RollstoreError:
            raise
        except Exception as error:
            place = f"at step {step} of the episode with seed {seed}"
            raise RollstoreError(f"{self.maker.id} or its policy failed {place}: {reason(error)}") from error
