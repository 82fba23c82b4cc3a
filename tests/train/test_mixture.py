import collections
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rollstore as rs
from tests import reference
from tests.support import assert_same, fill

STRIDE = 10**12
KINDS = {
    "transitions": lambda snapshot, **options: rs.Transitions(snapshot, 2, 0.5, 2, **options),
    "windows": lambda snapshot, **options: rs.Windows(snapshot, [-1, 0, 2], **options),
    "episodes": lambda snapshot, **options: rs.Episodes(snapshot, {"action": rs.Pad(-1, "left")}, **options),
    "packed": lambda snapshot, **options: rs.Episodes(snapshot, packed=True, **options),
}


def robot(path, lengths, width, dtype, camera, size=(6, 8), **attributes):
    rng, store = np.random.default_rng(width), rs.open(path, create=True)
    with store.writer() as writer:
        for length in lengths:
            seen = {"state": rng.random((length + 1, width + 1), np.float32)}
            seen[camera] = rng.integers(0, 255, (length + 1, *size, 3), np.uint8)
            action = rng.integers(1, 99, (length, width)).astype(dtype)
            writer.add({"observation": seen, "action": action, "reward": np.ones(length, np.float32)}, **attributes)
    return store.select()


def stored(path, *episodes, fields=None, **attributes):
    store = rs.open(path, create=True)
    with store.writer(fields=fields) as writer:
        for episode in episodes:
            writer.add(episode, **attributes)
    return store.select()


@pytest.fixture(scope="module")
def robots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("robots")
    return [
        robot(folder / "a", [3, 5, 2], 2, np.float32, "top", task="push"),
        robot(folder / "b", [4, 1, 6, 2], 3, np.int16, "wrist"),
    ]


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def shuffled(data, count=9):
    return np.random.default_rng(0).integers(len(data), size=count).tolist()


@pytest.mark.parametrize("name", ["transitions", "windows"])
def test_batches_are_the_references(robots, name):
    names = [[name for name in each[0] if name.startswith(("observation", "action", "reward"))] for each in robots]
    items = [
        reference.transitions(list(each), own, 2, 0.5, 2)
        if name == "transitions"
        else reference.windows(list(each), dict.fromkeys(own, (-1, 0, 2)), True)
        for each, own in zip(robots, names, strict=True)
    ]
    mix = rs.Mixture([KINDS[name](each, fields=own) for each, own in zip(robots, names, strict=True)])
    assert len(mix) == 23
    for indices in (shuffled(mix, 30), [2, 0], [22], [-1, 0]):
        numbers = [int(index % 23 >= 10) for index in indices]
        expected = reference.mixed(items, numbers, [index % 23 - 10 * (index % 23 >= 10) for index in indices])
        assert_same(reference.without_full_masks(mix.batch(indices)), reference.without_full_masks(expected))


def test_episodes_are_padded_in_time_and_in_width(tmp_path):
    snapshots = [
        stored(tmp_path / "a", {"action": [[1, 2]], "note": ["x"]}),
        stored(tmp_path / "b", {"action": [[3], [4]], "force": [0.5, 1.5]}),
    ]
    mix = rs.Mixture([KINDS["episodes"](each) for each in snapshots])
    batch = mix.batch([1, 0])
    assert batch["action"].tolist() == [[[3, -1], [4, -1]], [[-1, -1], [1, 2]]]
    assert batch["action_mask"].int().tolist() == [[[1, 0], [1, 0]], [[0, 0], [1, 1]]]
    assert (batch["note"], batch["note_mask"].int().tolist()) == ([None, ["x"]], [[0, 0], [0, 1]])
    assert mix.batch([0])["force_mask"].tolist() == [[False]]
    assert mix.batch([1])["note_mask"].tolist() == [[False, False]]

    batch = rs.Mixture([KINDS["packed"](each) for each in snapshots]).batch([1, 0, 1])
    assert batch["action"].tolist() == [[3, 0], [4, 0], [1, 2], [3, 0], [4, 0]]
    assert batch["action_mask"].sum(1).tolist() == [1, 1, 2, 1, 1]
    assert (batch["cu_seqlens"].tolist(), batch["position_ids"].tolist()) == ([0, 2, 3, 5], [0, 1, 0, 0, 1])
    assert batch["force_mask"].int().tolist() == [1, 1, 0, 1, 1]
    assert batch["note"] == [None, None, "x", None, None]


@pytest.mark.parametrize("transform", [None, dict, rs.to_lerobot])
def test_every_way_of_reading_gives_one_form(robots, kind, transform):
    mix = rs.Mixture([kind(each, transform=transform) for each in robots], [2, 1])
    indices = shuffled(mix)
    batch = mix.batch(indices)
    assert set(batch["dataset"].tolist()) == {0, 1}
    assert_same(mix.at(batch["key"]), batch)
    assert_same(pickle.loads(pickle.dumps(mix)).batch(indices), batch)
    assert_same(list(DataLoader(mix, batch_sampler=[indices])), [batch])
    assert_same(rs.collate([mix[index] for index in indices]), batch)
    (minibatches,) = rs.MiniBatchIterator([batch], 5, 2)
    assert minibatches[1]["key"].equal(batch["key"][5:])

    def form(batch):
        return {name: (each.dtype, each.ndim, each.shape[2:]) for name, each in batch.items() if type(each) is not list}

    for alone in (mix.batch([0]), mix.batch([-1])):
        assert (list(alone), form(alone)) == (list(batch), form(batch))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_same_batches(robots, method):
    mix = rs.Mixture([KINDS["windows"](each, transform=rs.to_lerobot) for each in robots], [1, 3])
    assert_same(list(DataLoader(mix, 8, num_workers=1, multiprocessing_context=method)), list(DataLoader(mix, 8)))


def test_ragged_fields_and_further_axes(tmp_path):
    fields = {"points": rs.Field(ragged=True), "prompt": rs.Field(axis="prompt")}
    first = stored(tmp_path / "a", {"action": [1, 2], "points": [[1], [2, 3, 4]], "prompt": [7, 8, 9]}, fields=fields)
    second = stored(tmp_path / "b", {"action": [3], "points": [[5, 6]]})
    mix = rs.Mixture([rs.Windows(each, [0], fields=["points"]) for each in (first, second)])
    assert mix.batch([0])["points_mask"].int().tolist() == [[[1, 0]]]
    assert mix.batch([2, 1])["points"].tolist() == [[[5, 6, 0]], [[2, 3, 4]]]
    batch = rs.Mixture([rs.Episodes(each, packed=True) for each in (first, second)]).batch([1, 0])
    assert (batch["prompt"].tolist(), batch["prompt_cu_seqlens"].tolist()) == ([7, 8, 9], [0, 0, 3])
    assert batch["points_mask"].sum(1).tolist() == [2, 1, 3]
    assert rs.Mixture([rs.Episodes(first), rs.Episodes(second)]).batch([1])["prompt"].shape == (1, 0)


@pytest.mark.parametrize(("weights", "sizes"), [(None, [10, 13]), ([1, 1], [13, 13]), (np.array([0.7, 0.2]), [46, 13])])
def test_weights_decide_the_shares_and_every_item_is_there(robots, weights, sizes):
    parts = [rs.Transitions(each, fields=["reward"]) for each in robots]
    mix = rs.Mixture(parts, weights)
    batch = mix.batch(range(len(mix)))
    assert batch["dataset"].bincount().tolist() == pytest.approx(sizes, abs=0.5 if weights is None else 1)
    for number, part in enumerate(parts):
        keys = batch["key"][batch["dataset"] == number] - torch.tensor([number * STRIDE, 0])
        counts = collections.Counter(map(tuple, keys.tolist()))
        assert sorted(counts) == list(map(tuple, part.batch(range(len(part)))["key"].tolist()))
        assert max(counts.values()) - min(counts.values()) <= 1


def test_each_transform_sees_its_own_rows_and_may_change_the_entries(store):
    def first(batch):
        return {"input": {"seen": batch["observation"] * 2}, "robot": "arm", "action": batch["action"].numpy()}

    def second(batch):
        assert batch["key"].max() < STRIDE
        return {"input": {"seen": -batch["observation"]}, "key": batch["key"], "scale": 0.5}

    snapshot = fill(store, [3])
    mix = rs.Mixture([rs.Transitions(snapshot, transform=each) for each in (first, second)])
    batch = mix.batch([5, 1])
    assert batch["input"]["seen"].tolist() == [-2, 2]
    assert batch["key"].tolist() == [[STRIDE, 2], [0, 1]]
    assert (batch["robot"], batch["scale"].tolist()) == ([None, "arm"], [0.5, 0])
    assert batch["action_mask"].tolist() == [False, True]


def test_a_transform_pads_its_own_entries_to_the_whole_batchs_length(store, tmp_path):
    def labelled(batch):
        return {"labels": batch["action"].masked_fill(~batch["action_mask"], -100)[:, 1:]}

    short, long = stored(tmp_path / "short", {"action": [4, 5]}), fill(store, [4])
    mix = rs.Mixture([rs.Episodes(short, transform=labelled), rs.Episodes(long, {"action": -7}, fields=["action"])])
    assert mix.batch([1, 0])["labels"].tolist() == [[0, 0, 0], [5, -100, -100]]
    assert mix.batch([1])["labels"].shape == (1, 3)
    mix = rs.Mixture([rs.Episodes(long, {"action": -7}), rs.Episodes(short, {"action": 9})])
    assert mix.batch([1, 0])["action"].tolist() == [[4, 5, 9, 9], [0, 1, 2, 3]]


def test_to_lerobot_before_and_after_mixing(robots):
    batch = rs.Mixture([KINDS["windows"](each, transform=rs.to_lerobot) for each in robots]).batch([0, 11])
    assert batch["action_is_pad"].int().tolist() == [[1, 0, 0], [0, 0, 0]]
    assert batch["action_mask"].sum(2).tolist() == [[0, 2, 2], [3, 3, 3]]
    assert batch["observation.top_is_pad"].int().tolist() == [[1, 0, 0], [1, 1, 1]]
    after = rs.to_lerobot(rs.Mixture([KINDS["windows"](each) for each in robots]).batch([0, 11]))
    assert after["action_is_pad"].equal(~batch["action_mask"])
    assert after["observation.top"].equal(batch["observation.top"])
    assert after["task"] == batch["task"] == ["push", None]


def test_cameras_of_one_name_need_one_size(robots, tmp_path):
    large = robot(tmp_path / "large", [2], 2, np.float32, "wrist", (6, 12))
    fields = {"observation/top": "observation/wrist"}
    for transform in (None, rs.to_lerobot, lambda batch: {"pixels": batch["observation/top"] / 255}):
        with pytest.raises(rs.InputError, match="resize="):
            rs.Mixture(
                [
                    rs.Transitions(robots[0], transform=transform),
                    rs.Transitions(large, fields=fields, transform=transform),
                ]
            )
    batch = rs.Mixture([rs.Transitions(robots[0]), rs.Transitions(large, fields=fields, resize=(6, 8))]).batch([0, -1])
    assert batch["observation/top"].shape == (2, 6, 8, 3)
    assert "observation/top_mask" not in batch


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        ("uint8", "int8", torch.int16),
        ("int32", "float32", torch.float64),
        ("float16", "float32", torch.float32),
        ("int64", "float64", None),
        ("uint64", "int8", None),
    ],
)
def test_dtypes_are_widened_only_where_nothing_is_lost(tmp_path, first, second, joined):
    values = [(np.iinfo if "int" in name else np.finfo)(name).max for name in (first, second)]
    given = [np.array([value], name) for value, name in zip(values, (first, second), strict=True)]
    parts = [rs.Windows(stored(tmp_path / str(at), {"x": each}), [0]) for at, each in enumerate(given)]
    if joined is None:
        with pytest.raises(rs.InputError, match=r"cannot put 'x' in one batch.*transform="):
            rs.Mixture(parts)
        return
    mix = rs.Mixture(parts)
    assert mix.batch([0])["x"].dtype == joined
    assert mix.batch([0, 1])["x"].tolist() == [each.tolist() for each in given]


def test_a_part_whose_own_batch_method_would_be_passed_over_is_refused(tmp_path):
    class Doubled(rs.Windows):
        def batch(self, indices):
            return {"x": 2 * super().batch(indices)["x"]}

    with pytest.raises(rs.InputError, match=r"dataset 0 is a Doubled with a batch method.*transform="):
        rs.Mixture([Doubled(stored(tmp_path, {"x": np.ones(2)}), [0])])


def test_a_transforms_complex_numbers_stay_whole(tmp_path):
    snapshot = stored(tmp_path, {"x": np.array([2], np.float32)})
    turned, plain, whole = (
        rs.Windows(snapshot, [0], transform=lambda batch, change=change: {"x": change(batch["x"])})
        for change in (lambda x: x * 1j, torch.Tensor.double, torch.Tensor.int)
    )
    assert rs.Mixture([turned, plain]).batch([0, 1])["x"].tolist() == [[2j], [2]]
    with pytest.raises(rs.InputError, match="cannot put 'x' in one batch"):
        rs.Mixture([turned, whole])


@pytest.mark.parametrize(
    "weights",
    [[1], [1, 2, 3], [1, -1], [1, 0], [1, np.nan], [1, np.inf], 3, "12", ["a", 1], [1, 1e-12], [1e300, 1e-300]],
)
def test_wrong_weights_are_refused(robots, weights):
    with pytest.raises(rs.InputError, match="weight"):
        rs.Mixture([rs.Transitions(each) for each in robots], weights)


def test_what_cannot_be_mixed_is_refused(robots, tmp_path):
    snapshot, steps = robots[0], rs.Transitions(robots[0])
    named = stored(tmp_path / "named", {"action": [[1.0]]}, dataset="bridge")
    for datasets, message in [
        ([], "at least one"),
        (steps, "list of datasets"),
        ([steps, snapshot], "dataset 1 is a Snapshot"),
        ([steps, rs.Mixture([steps])], r"\.datasets"),
        ([rs.ClipStream(snapshot, 1)], "Windows gives clips"),
        ([steps, rs.Windows(snapshot, [0])], "one kind"),
        ([rs.Episodes(snapshot), rs.Episodes(snapshot, packed=True)], "packed Episodes"),
        ([steps, rs.Transitions(snapshot, fields={"action": "reward"})], "cannot put 'action'"),
        ([rs.Episodes(named)], "'dataset' clashes.*fields="),
        ([rs.Transitions(snapshot, transform=lambda batch: batch["action"])], "must return a dict"),
        ([rs.Transitions(snapshot, transform=lambda batch: {"x": batch["action"][:1]})], "1 rows of 'x'"),
        ([rs.Transitions(snapshot, transform=lambda batch: {"key": batch["key"] + 1})], "changes 'key'"),
    ]:
        with pytest.raises(rs.InputError, match=message):
            rs.Mixture(datasets)
    assert rs.Mixture([rs.Episodes(named, fields={"origin": "dataset"})])[0]["origin"] == "bridge"
    fickle = rs.Mixture([rs.Transitions(snapshot, transform=lambda batch: {str(len(batch["key"])): batch["reward"]})])
    with pytest.raises(rs.InputError, match="same entries"):
        fickle.batch([0])
    with pytest.raises(IndexError, match="no item 10"):
        rs.Mixture([steps]).batch([10])


def test_at_takes_keys_in_any_form(robots, kind):
    data = kind(robots[1])
    batch = data.batch(shuffled(data))
    for keys in (batch["key"], batch["key"].numpy().astype(np.int32), batch["key"].tolist()):
        assert_same(data.at(keys), batch)
    for each in (data, rs.Mixture([data, data])):
        for keys, message in [
            ([[0, 0], [9, 0]], "no episode 9"),
            ([[-1, 0]], "no episode -1"),
            ([[2 * STRIDE, 0]], f"no episode {2 * STRIDE}"),
            ([[1, 1]], "no item at step 1 of episode 1"),
            ([[0, -1]], "no item at step -1"),
            ([0, 0], r"shape \(B, 2\)"),
            ([[0.5, 0]], "integers"),
            (np.zeros((0, 2), int), "one or more"),
        ]:
            with pytest.raises(rs.InputError, match=message):
                each.at(keys)


def test_stored_masks_step_tasks_and_unusual_values(tmp_path):
    legal = [[True, False], [False, True]]
    halves = torch.tensor([[1.5], [2.5]], dtype=torch.bfloat16)
    first = {"action": [[1, 2], [3, 4]], "action_mask": legal, "step_task": ["reach", "lift"], "half": halves}
    snapshots = [
        stored(tmp_path / "a", first, task="both", group_id="x"),
        stored(tmp_path / "b", {"action": [[5]], "half": halves.T}, task="push", group_id=7),
    ]
    fields = [["action", "action_mask", "half", "task", "group_id"], ["action", "half", "task", "group_id"]]
    for transform in (None, dict):
        mix = rs.Mixture(
            [
                rs.Windows(each, [0], fields=own, transform=transform)
                for each, own in zip(snapshots, fields, strict=True)
            ]
        )
        batch = mix.batch([1, 2, 0])
        assert batch["action_mask"][:, 0].tolist() == [legal[1], [False, False], legal[0]]
        assert batch["action_valid_mask"].sum((1, 2)).tolist() == [2, 1, 2]
        assert batch["action_mask_mask"].tolist() == [[True], [False], [True]]
        assert (batch["half"].dtype, batch["half"][:, 0].tolist()) == (torch.bfloat16, [[2.5, 0], [1.5, 2.5], [1.5, 0]])
        assert [(type(each), each) for each in batch["group_id"]] == [(str, "x"), (int, 7), (str, "x")]
        assert transform or rs.to_lerobot(batch)["task"] == ["lift", "push", "reach"]


def test_parts_at_different_rates_meet_in_seconds(tmp_path):
    slow, fast = (stored(tmp_path / str(fps), {"action": np.arange(9)}, fps=fps) for fps in (10, 30))
    mix = rs.Mixture([rs.Windows(each, {"action": [0, 0.1, 0.2]}, unit="seconds") for each in (slow, fast)])
    assert mix.at([[STRIDE, 1], [0, 1]])["action"].tolist() == [[1, 4, 7], [1, 2, 3]]
    batch = rs.Mixture([rs.Windows(slow, range(1)), rs.Windows(fast, range(3))]).batch([4, 9])
    assert batch["action"].tolist() == [[4, 0, 0], [0, 1, 2]]
    assert batch["action_mask"].sum(1).tolist() == [1, 3]


def test_several_dimensions_may_differ(tmp_path):
    shapes = [(1, 3), (2, 2)]
    snapshots = [stored(tmp_path / str(at), {"x": np.ones((2, *shape))}) for at, shape in enumerate(shapes)]
    batch = rs.Mixture([rs.Windows(each, [0, 1]) for each in snapshots]).batch([2, 1])
    assert batch["x"][:, 0].tolist() == [[[1, 1, 0], [1, 1, 0]], [[1, 1, 1], [0, 0, 0]]]
    assert batch["x_mask"].sum((2, 3)).tolist() == [[4, 4], [3, 0]]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    return [stored(folder / str(n), *({"ids": np.arange(1, size + 1)} for size in (2, n))) for n in (9, 5)]


@pytest.mark.parametrize(
    "change",
    [
        lambda ids: ids[:, :4],
        lambda ids: ids[:, -4:],
        lambda ids: torch.nn.functional.pad(ids, (0, -ids.shape[1] % 4), value=-100),
    ],
)
def test_a_transform_that_cuts_or_pads_episodes_has_the_last_word(texts, change):
    parts = [rs.Episodes(each, {"ids": -100}, transform=lambda b: {"labels": change(b["ids"])}) for each in texts]
    mix = rs.Mixture(parts)
    for index in range(4):
        assert mix.batch([index])["labels"].equal(parts[index // 2].batch([index % 2])["labels"])
    assert mix.batch([1, 2])["labels"].equal(change(torch.tensor([[*range(1, 10)], [1, 2] + [-100] * 7])))


def test_outputs_of_different_lengths_take_their_own_pad_or_are_refused(texts):
    def mixed(name):
        first = rs.Episodes(texts[0], transform=lambda b: {name: b["ids"][:, :4]})
        second = rs.Episodes(texts[1], {"ids": rs.Pad(-1, "left")}, transform=lambda b: {name: b["ids"][:, -1:]})
        return rs.Mixture([first, second])

    batch = mixed("ids").batch([1, 3])
    assert batch["ids"].tolist() == [[1, 2, 3, 4], [-1, -1, -1, 5]]
    assert batch["ids_mask"].int().tolist() == [[1, 1, 1, 1], [0, 0, 0, 1]]
    assert mixed("labels").batch([3])["labels"].tolist() == [[5]]
    with pytest.raises(rs.InputError, match="dataset 1 makes 'labels' of length 1 where another dataset has 4"):
        mixed("labels").batch([1, 3])


def test_histories_that_padding_would_misalign_are_refused(robots):
    for transform in (None, rs.to_lerobot):
        for parts in (
            [rs.Windows(robots[0], offsets, transform=transform) for offsets in ([-2, -1, 0], [-1, 0])],
            [rs.Transitions(robots[0], frame_stack=count, transform=transform) for count in (3, 2)],
        ):
            with pytest.raises(rs.InputError, match=r"\[-1, 0\] in dataset 1 and \[-2, -1, 0\] in dataset 0"):
                rs.Mixture(parts)


def test_offsets_in_steps_at_different_rates_get_one_warning(tmp_path):
    slow, fast = (stored(tmp_path / str(fps), {"action": np.arange(9)}, fps=fps) for fps in (10, 30))
    with pytest.warns(UserWarning, match="dataset 0 is at 10 fps and dataset 1 at 30") as caught:
        rs.Mixture([rs.Windows(each, [0, 1]) for each in (slow, fast, fast)])
    assert len(caught) == 1
    mix = rs.Mixture([rs.Windows(slow, [0, 0.1], unit="seconds"), rs.Windows(fast, [0, 0.1, 0.2], unit="seconds")])
    assert mix.batch([1, 9])["action"].tolist() == [[1, 2, 0], [0, 3, 6]]


def test_a_transform_that_fails_is_named(texts):
    with pytest.raises(KeyError, match="transform of dataset 1"):
        rs.Mixture([rs.Episodes(texts[0]), rs.Episodes(texts[1], transform=lambda batch: batch["nothing"])])


def test_a_transforms_entry_is_masked_at_clamped_steps_only_by_its_own_mask(robots):
    def masks(transform):
        batch = rs.Mixture([rs.Windows(each, [0, 1], transform=transform) for each in robots]).batch([2])
        return {name: each[0].int().tolist() for name, each in batch.items() if name.endswith("mask")}

    assert masks(lambda b: {"x": b["action"]}) == {"x_mask": [[1, 1, 0], [1, 1, 0]]}
    assert masks(lambda b: {"x": b["action"], "x_mask": b["action_mask"]}) == {"x_mask": [[1, 1, 0], [0, 0, 0]]}
    unfit = masks(lambda b: {"x": b["action"][:, 0], "x_mask": b["action_mask"][:, :1]})
    assert unfit == {"x_valid_mask": [1, 1, 0], "x_mask": [1]}
