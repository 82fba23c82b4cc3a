"""A live buffer while its episodes are trimmed. An action tells which recorded step it is."""

import numpy as np
import pytest

import rollstore as rs
from tests.support import fill


def drawn(buffer, name="action"):
    batch = buffer.sample(400)
    return dict(sorted(zip(map(tuple, batch["key"].tolist()), batch[name].tolist(), strict=True)))


def stored(store, name="action"):
    rows = store.sql(f"select episode_id, step, {name} from steps").to_pylist()
    return {(row["episode_id"], row["step"]): row[name] for row in rows}


def test_it_follows_trims_and_undoing(store):
    fill(store, [6, 4], terminated=True)
    with rs.ReplayBuffer(store, 10, alpha=0.5) as buffer:
        for ranges in ({0: (2, 5)}, {0: (2, 3), 1: (None, 2)}, {0: None}, {0: (0, 2), 1: None}, {0: None}):
            store.trim(ranges)
            buffer.refresh()
            assert drawn(buffer) == stored(store) and len(buffer) == len(stored(store))
            batch = buffer.sample(200)
            assert (batch["next_observation"] == batch["action"] + 1).all()
            assert (batch["terminated"] == np.isin(batch["action"], [5, 13])).all()


def test_unsaved_values_move_with_their_steps(store):
    fill(store, [6])
    store.trim({0: (1, None)})
    with rs.ReplayBuffer(store, 10, alpha=1) as buffer:
        buffer.write([[0, 2]], {"reward": [3.0], "hint": [3.0]})
        buffer.update([[0, 2]], [3])
        store.trim({0: (1, 4)})
        buffer.refresh()
        assert drawn(buffer, "reward") == {(0, 0): 1, (0, 1): 3, (0, 2): 1}
        batch = buffer.sample(50)
        buffer.write(batch["key"], {"reward": batch["action"]})
        buffer.update(batch["key"], batch["action"])
        store.trim({0: None})  # The buffer has not seen this when it saves.
        buffer._saver.save()
    assert list(stored(store, "reward").values()) == [1, 1, 2, 3, 4, 1]
    assert list(stored(store, "priority").values()) == [None, None, 2, 3, 4, None]
    assert list(stored(store, "hint").values()) == [None, None, None, 3, None, None]


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["whole", "part"])
def test_keys_from_before_a_trim_are_passed_over(store, rows):
    fill(store, [6, 2])
    with rs.ReplayBuffer(store, 10, alpha=1) as buffer:
        early = buffer.sample(200)
        store.trim({0: (2, None)})
        buffer.refresh()
        late = buffer.sample(200)
        for batch, which in ((late, slice(None)), (early, rows)):
            buffer.write(batch["key"][which], {"reward": batch["action"][which]})
            buffer.update(batch["key"][which], batch["action"][which])
    assert stored(store, "reward") == stored(store, "priority") == stored(store)


@pytest.mark.parametrize("across", [False, True])
def test_windows_are_written_where_they_were_drawn(store, across):
    fill(store, [5, 4, 3])
    with rs.ReplayBuffer(store, 20, offsets=[-1, 0, 1, 2], across_episodes=across) as buffer:
        for ranges in ({1: (1, 3)}, {0: (2, None)}, {0: None, 1: None}):
            batch = buffer.sample(60)
            store.trim(ranges)
            buffer.refresh()
            buffer.write(batch["key"], {"echo": batch["action"].numpy()})
    echoes = {key: value for key, value in stored(store, "echo").items() if value is not None}
    assert len(echoes) > 3 and echoes.items() <= stored(store).items()


def test_its_own_episodes_a_new_buffer_and_demos(store):
    with rs.ReplayBuffer(store, 10) as buffer:
        for step in range(5):
            buffer.add(step, step, 1.0, step + 1, step == 4)
        buffer.flush()
        whole = store.select()
        store.trim({0: (3, None)})
        buffer.refresh()
        assert drawn(buffer) == {(0, 0): 3, (0, 1): 4}
        for demos, first in ((whole, 0), (store.select(), 3)):
            batch = buffer.sample(100, demos=demos, demo_ratio=1)
            assert (batch["action"] == batch["key"][:, 1] + first).all()
    with rs.ReplayBuffer(store, 10) as buffer:
        assert drawn(buffer) == {(0, 0): 3, (0, 1): 4}
