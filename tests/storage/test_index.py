import numpy as np
import pytest

from rollstore.storage.index import by_fragment


@pytest.mark.parametrize("longest", [2, 50, 9000])
def test_addresses_are_grouped_by_fragment_in_their_order(longest):
    rng = np.random.default_rng(longest)
    numbers = np.repeat(rng.integers(-1, 9, 14), rng.integers(1, longest + 1, 14))
    addresses = np.where(numbers < 0, -1, numbers << 32 | rng.integers(1 << 32, size=len(numbers)))
    groups = by_fragment(addresses)
    assert list(groups) == sorted(set(numbers.tolist()) - {-1})
    for number, members in groups.items():
        assert np.array_equal(np.arange(len(numbers))[members], np.flatnonzero(numbers == number))
