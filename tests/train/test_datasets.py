import numpy as np
import pytest
import torch
from PIL import Image

import rollstore as rs
from rollstore.codecs import loops, lossless
from rollstore.read import pictures
from tests.support import add_variant_as_released, fill, picture


def everything(data):
    return data.batch(np.arange(len(data)))


def test_a_window_clamps_at_the_start_of_a_selected_episode(store):
    fill(store, [3, 4])
    item = rs.Windows(store.select("id = 1"), [-1, 0, 1])[0]
    assert item["action"].tolist() == [10, 10, 11]
    assert item["action_mask"].tolist() == [False, True, True]


def test_unpadded_windows_come_only_from_episodes_that_hold_them(store):
    batch = everything(rs.Windows(fill(store, [2, 1, 3, 3, 1]), range(3), pad=False))
    assert batch["action"].tolist() == [[20, 21, 22], [30, 31, 32]]


def test_windows_of_one_reach_every_step(store):
    assert everything(rs.Windows(fill(store, [2]), [0], pad=False))["key"].tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(("ending", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_an_n_step_return_stops_at_the_end_of_its_episode(store, ending, discount):
    with store.writer() as writer:
        writer.add({"observation": [0, 1, 2], "reward": [1, 1]}, **{ending: True})
        writer.add({"observation": [10, 11], "reward": [100]})
    item = rs.Transitions(store.select(), n_step=3, gamma=0.5)[0]
    assert (item["reward"], item["discount"], item["next_observation"]) == (1.5, discount, 2)


def test_no_transition_crosses_a_reset(store):
    batch = everything(rs.Transitions(fill(store, [2, 2])))
    assert torch.stack([batch["observation"], batch["next_observation"]], 1).tolist() == [
        [0, 1],
        [1, 2],
        [10, 11],
        [11, 12],
    ]


def test_a_reward_beyond_the_return_cannot_spoil_it(store):
    with store.writer() as writer:
        writer.add({"observation": [0, 1, 2], "reward": [1, 1, np.nan]})
    assert everything(rs.Transitions(store.select(), n_step=3, gamma=1))["reward"].tolist() == [2, 1]


@pytest.mark.parametrize("is_bulk", [False, True])
def test_only_the_frames_asked_for_are_decoded_and_each_once(store, monkeypatch, is_bulk):
    frames = np.random.default_rng(0).integers(255, size=(101, 8, 8, 3), dtype=np.uint8)
    with store.writer() as writer:
        writer.add({"observation": {"left": frames, "right": frames[::-1], "top": frames}, "action": np.zeros(100)})
    decoded, decode, put_together = [], lossless.decode, pictures._put_together

    def note(expanded, places, wanted, words):
        decoded.extend(dict(zip(places[:, 1], wanted[:, 1], strict=True)).values())
        assert len(expanded) == len(set(places[:, 1])) * frames[0].nbytes
        return put_together(expanded, places, wanted, words)

    monkeypatch.setattr(loops, "are_compiled", lambda: is_bulk)
    monkeypatch.setattr(pictures, "_put_together", note)
    monkeypatch.setattr(lossless, "decode", lambda chunk, at, *rest: (decoded.extend(at), decode(chunk, at, *rest)))
    rs.Windows(store.select(), {"action": range(100), "observation/left": [0], "observation/right": [0]}).batch([7])
    assert decoded == [7, 7]
    decoded.clear()
    rs.Transitions(store.select(), frame_stack=4, fields=["observation/top"]).batch([7, 7, 8])
    assert decoded == [4, 5, 6, 7, 8, 9]


def test_offsets_in_seconds_use_the_stores_frame_rate(store):
    with store.writer(facts={"fps": 30}) as writer:
        writer.add({"action": np.arange(9)})
    assert rs.Windows(store.select(), [-0.1, 0, 1 / 30], unit="seconds")[4]["action"].tolist() == [1, 4, 5]
    with pytest.raises(rs.InputError, match="not a whole number of steps at 30 fps"):
        rs.Windows(store.select(), [0.05], unit="seconds")
    add_variant_as_released(store, 10)
    with pytest.raises(rs.InputError, match=r"several: \[10, 30\]"):
        rs.Windows(store.select(), [0], unit="seconds")


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((20, 30, 3), (3, 10, 6)), ((3, 20, 30), (3, 10, 6)), ((20, 30), (1, 10, 6)), ((20, 30, 1), (1, 10, 6))],
)
@pytest.mark.parametrize("codec", ["lossless", "jpeg"])
def test_resize_and_channels_first_take_any_layout(store, codec, shape, expected):
    with store.writer(fields={"observation": rs.Field(codec=codec)}) as writer:
        writer.add({"observation": np.full((3, *shape), 77, np.uint8), "action": [0, 1]})
    batch = rs.Transitions(store.select(), resize=(10, 6), channels_first=True).batch([0, 1])
    assert batch["observation"].shape == (2, *expected)
    assert (batch["next_observation"] == 77).all()


def test_resizing_matches_pillow(store):
    frame = np.random.default_rng(0).integers(255, size=(20, 30, 3), dtype=np.uint8)
    with store.writer() as writer:
        writer.add({"observation": {"a": [frame], "b": [frame]}})
    item = rs.Windows(store.select(), [0], resize={"observation/a": (7, 9)})[0]
    assert np.array_equal(item["observation/a"][0], Image.fromarray(frame).resize((9, 7), Image.Resampling.BILINEAR))
    assert np.array_equal(item["observation/b"][0], frame)


def test_pictures_of_varying_size_are_lists_unless_resized(store):
    with store.writer(fields={"images": rs.Field(axis="image")}) as writer:
        writer.add({"tokens": [1], "images": [picture(size=(4, 6)), picture(size=(9, 2))]})
        writer.add({"tokens": [1]})
    batch = everything(rs.Episodes(store.select()))
    assert [[tuple(image.shape) for image in row] for row in batch["images"]] == [[(6, 4, 3), (2, 9, 3)], []]
    batch = everything(rs.Episodes(store.select(), resize=(5, 5)))
    assert batch["images"].shape == (2, 2, 5, 5, 3)
    assert batch["images"][:, 0, 0, 0].tolist() == [[200, 30, 30], [0, 0, 0]]
    assert batch["images_mask"].tolist() == [[True, True], [False, False]]


def test_a_named_field_that_no_selected_episode_has_is_masked(store):
    with store.writer() as writer:
        writer.add({"action": [1]})
        writer.add({"action": [1], "camera": np.ones((1, 8, 8), np.uint8)}, level=3)
    item = rs.Transitions(store.select("id = 0"), fields=["camera", "level"])[0]
    assert not item["camera_mask"] and not item["level_mask"] and item["camera"].shape == (8, 8)


def test_a_transform_gets_the_whole_batch(store):
    data = rs.Transitions(
        fill(store, [4]), transform=lambda batch: {"centred": batch["action"] - batch["action"].min()}
    )
    assert data.batch([3, 2])["centred"].tolist() == [1, 0]


def test_indices_follow_python(store):
    data = rs.Transitions(fill(store, [2, 3]))
    assert data[-1]["key"].tolist() == [1, 2]
    assert len(list(data)) == 5
    with pytest.raises(IndexError, match="no item 5"):
        data.batch([0, 5])
    with pytest.raises(rs.InputError, match="integer indices"):
        data.batch([0.5])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda store: rs.ClipStream(store.select("false"), 1), "selection is empty"),
        (lambda store: rs.Transitions(store), "expected a snapshot"),
        (lambda store: rs.Transitions(store.select(), n_step=0), "n_step"),
        (lambda store: rs.Transitions(store.select(), gamma=2), "gamma"),
        (lambda store: rs.Transitions(store.select(), fields=["acton"]), "did you mean 'action'"),
        (lambda store: rs.Windows(store.select(), range(9), pad=False), "no episode is long enough"),
        (lambda store: rs.Windows(store.select(), []), "one or more"),
        (lambda store: rs.Windows(store.select(), [0.5]), "unit='seconds'"),
        (lambda store: rs.Windows(store.select(), [0], unit="seconds"), "has none"),
        (lambda store: rs.Windows(store.select(), [0], resize={"action": (2, 2)}), "not an image"),
        (lambda store: rs.Episodes(store.select(), pad={"action": 0.5}), "cannot pad field 'action'"),
        (lambda store: rs.Pad(0, side="middle"), "side must be"),
    ],
)
def test_bad_arguments_are_named(store, make, message):
    fill(store, [3])
    with pytest.raises(rs.InputError, match=message):
        make(store)


def test_a_field_is_never_hidden_by_an_entry_that_the_dataset_makes(store):
    with store.writer() as writer:
        writer.add({"discount": [0.5], "loss": [1.0], "loss_mask": [False]})
    with pytest.raises(rs.InputError, match="'discount' clashes"):
        rs.Transitions(store.select())
    item = rs.Episodes(store.select())[0]
    assert (item["loss_mask"].tolist(), item["loss_valid_mask"].tolist()) == ([False], [True])
