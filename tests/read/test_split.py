"""`split(exact=True)`, against every way of choosing groups."""

import numpy as np
import pytest

from rollstore.read.groups import exact_share
from tests.support import fill


def test_eight_episodes_always_have_a_validation_set(store):
    snapshot = fill(store, [2] * 8)
    sides = [snapshot.split(0.9, seed, exact=True) for seed in range(10)]
    assert {(len(train), len(rest)) for train, rest in sides} == {(7, 1)}
    assert all(sorted([*train.ids, *rest.ids]) == list(range(8)) for train, rest in sides)
    assert len({rest.ids[0] for _, rest in sides}) > 3
    assert [len(snapshot.split(each, exact=True)[0]) for each in (0, 0.01, 0.5, 0.99, 1)] == [0, 1, 4, 7, 8]
    assert [len(each) for each in store.select("id = 0").split(0.8, exact=True)] == [1, 0]
    assert [len(each) for each in store.select("false").split(0.8, exact=True)] == [0, 0]


def test_groups_stay_whole(store):
    for group, size in enumerate([4, 4, 1, 1, 3]):
        snapshot = fill(store, [1] * size, group_id=f"prompt {group}")
    for seed in range(5):
        first, second = ([each["group_id"] for each in side] for side in snapshot.split(0.75, seed, exact=True))
        assert len(first) == 10 and not set(first) & set(second)


@pytest.mark.parametrize("seed", range(3))
def test_the_size_is_as_near_as_whole_groups_allow(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        sizes = rng.choice(rng.integers(1, 12, 3), rng.integers(2, 40))
        lots, fraction, total = rng.permutation(rng.random(len(sizes)).repeat(sizes)), rng.random(), sizes.sum()
        sums = {0}
        for size in sizes:
            sums |= {each + size for each in sums}
        first, wanted = exact_share(lots, fraction), round(fraction * total)
        assert abs(first.sum() - wanted) == min(abs(each - wanted) for each in sums - {0, total})
        assert 0 < first.sum() < total and not set(lots[first]) & set(lots[~first])
