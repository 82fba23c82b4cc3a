import numpy as np
import pytest

import rollstore as rs
from tests.support import fill


@pytest.mark.parametrize("row", [(5, 0, 3), (-1, 0, 3), (0, 10**6, 3), (0, -9, 3), (0, 2, 2**31 - 1)])
def test_a_row_that_points_outside_its_pages_is_an_error(store, row):
    column = fill(store, [3])._columns["action"]
    column.rows[0] = row
    one = np.zeros(1, np.int64)
    with pytest.raises(rs.StorageError, match="outside its files"):
        column.window(one, one, np.arange(3))
    with pytest.raises(rs.StorageError, match="outside its files"):
        column.spread(one, one, 3)


def test_a_snapshot_is_fixed_and_owns_what_it_hands_out(store):
    snapshot = fill(store, [3])
    snapshot[0]["action"][:] = 9
    later = fill(store, [1])
    assert len(snapshot) == 1 and snapshot[-1]["action"].tolist() == [0, 1, 2]
    assert snapshot.fingerprint == store.select("id = 0").fingerprint != later.fingerprint
    assert repr(snapshot) == "Snapshot(1 episodes, 3 steps, fields: observation, action, reward)"
