"""Random numbers that are a function of a key and a position, so that any point of a stream can be resumed."""

from contextvars import ContextVar

import numpy as np

from rollstore.schema.compiled import kernel

Place = tuple[int, int]  # of a batch: the key of its pass, and its number in that
current_place: ContextVar[Place | None] = ContextVar("current_place", default=None)  # of the batch being read


def key_of(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0] >> np.uint64(1))


@kernel
def _bits(key: int, position: int) -> np.uint64:
    """SplitMix64's output at a position."""
    value = np.uint64(key) + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel
def fill_uniform(key: int, position: int, scale: float, out: np.ndarray) -> None:
    """Numbers in [0, scale). An integer `out` gets their whole parts."""
    for i in range(len(out)):
        out[i] = (_bits(key, position + i) >> np.uint64(11)) * 2.0**-53 * scale


@kernel
def fill_by_item(key: int, batch: int, ids: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
    """`[B, K]` numbers in [0, 1). They also go by the items, so ranks and a mixture's parts that share a key differ."""
    for i in range(len(out)):
        own = np.int64(_bits(np.int64(_bits(np.int64(_bits(key, batch)), ids[i])), steps[i]))
        fill_uniform(own, i * out.shape[1], 1.0, out[i])


@kernel
def _feistel(key: int, half: int, values: np.ndarray) -> None:
    """A permutation of the numbers with `2 * half` bits. It goes a turn at a time, so that it runs on vectors."""
    mask = (1 << half) - 1
    for turn in range(6):
        for i in range(len(values)):
            left, right = values[i] >> half, values[i] & mask
            values[i] = right << half | left ^ (np.int64(_bits(key, right * 8 + turn)) & mask)


def permute(key: int, total: int, places: np.ndarray) -> None:
    """Replace each of `places` with what a shuffle of range(total) holds there, without storing the shuffle.

    A Feistel network permutes the next power of 4, and is applied again to whatever lands beyond `total`.
    """
    half = max((int(total - 1).bit_length() + 1) // 2, 3)
    _feistel(key, half, places)
    beyond = (places >= total).nonzero()[0]
    while len(beyond):
        again = places[beyond]
        _feistel(key, half, again)
        places[beyond] = again
        beyond = beyond[again >= total]
