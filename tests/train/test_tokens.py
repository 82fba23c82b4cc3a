"""`Tokens`, against rollouts that are joined by hand."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import rollstore as rs
from tests.support import assert_same, picture

IDS = ["prompt_ids", "completion_ids"]
PROMPT = {"prompt_ids": rs.Field(axis="prompt")}
RAGGED = {name: rs.Field(ragged=True) for name in (*IDS, "logprobs", "loss_mask")}
FORMS = [{}, {"packed": True}, {"pad_id": 7, "multiple": 4}, {"packed": True, "pad_id": 7, "multiple": 8}]


def tokens(rng, least=1, most=7):
    return rng.integers(1000, size=rng.integers(least, most)).tolist()


def extend(sequence, prompt, completion, logprobs, **spread):
    """The slow, obvious way."""
    added = {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}
    added["logprobs"] = [0.0] * len(prompt) + logprobs
    for name, values in (added | {name: [each] * len(prompt + completion) for name, each in spread.items()}).items():
        sequence[name] = sequence.get(name, []) + values


def rollouts(store, count=12, seed=0):
    rng, sequences = np.random.default_rng(seed), []
    with store.writer(PROMPT) as writer:
        for at in range(count):
            prompt, completion = tokens(rng), tokens(rng)
            logprobs = [-each / 8 for each in completion]
            fields = {"prompt_ids": np.array(prompt, np.int32), "completion_ids": completion, "logprobs": logprobs}
            writer.add(fields, advantage=at / 4, group_id=at // 3, note=f"rollout {at}")
            extend(sequence := {"key": [at, 0]}, prompt, completion, logprobs, advantage=at / 4)
            sequences.append(sequence)
    return sequences


def agents(store, count=6, is_whole=False):
    rng, sequences = np.random.default_rng(1), []
    with store.writer(RAGGED) as writer:
        for at in range(count):
            episode = writer.begin(advantage=at / 4, group_id=at // 2)
            for step in range(rng.integers(1, 6)):
                if begins := step == 0 or rng.random() < 0.3:
                    sequences.append({"key": [at, step], "input_ids": []})
                prompt, completion = tokens(rng, int(begins)), tokens(rng)
                logprobs = [-each / 8 for each in completion]
                given = np.array(sequences[-1]["input_ids"] * is_whole + prompt, np.int64)
                fields = {"prompt_ids": given, "completion_ids": completion, "logprobs": logprobs, "reward": step / 2}
                episode.step(fields | ({} if is_whole else {"restart": bool(begins and step)}))
                extend(sequences[-1], prompt, completion, logprobs, advantage=at / 4, reward=step / 2)
            episode.end()
    return sequences


def expected(sequences, packed=False, pad_id=0, multiple=1):
    lengths = [len(each["input_ids"]) for each in sequences]
    rows = [
        {name: values for name, values in each.items() if name != "key"}
        | {"labels": [-100, *each["labels"][1:]], "position_ids": list(range(length))}
        | ({} if packed else {"attention_mask": [1] * length})
        for each, length in zip(sequences, lengths, strict=True)
    ]
    batch = {"seq_lengths": lengths, "sequence_key": [each["key"] for each in sequences]}
    width = sum(lengths) if packed else max(lengths)
    width += -width % multiple
    for name in rows[0]:
        lines = [[value for row in rows for value in row[name]]] if packed else [row[name] for row in rows]
        fill = {"input_ids": pad_id, "labels": -100}.get(name, 0)
        batch[name] = [line + [fill] * (width - len(line)) for line in lines]
    if packed:
        padding = width - sum(lengths)
        batch["position_ids"][0][sum(lengths) :] = range(padding)
        edges = np.cumsum([0, *lengths, *[padding] * bool(padding)]).tolist()
        batch |= {f"cu_seq_lens_{side}": edges for side in "qk"}
        batch |= {f"max_length_{side}": max(*lengths, padding) for side in "qk"}
    return batch


def listed(batch):
    return {name: values.tolist() if isinstance(values, torch.Tensor) else values for name, values in batch.items()}


@pytest.mark.parametrize("kind", ["rollouts", "agents", "whole"])
def test_batches_are_the_sequences_joined_by_hand(store, read_path, kind):
    sequences = rollouts(store) if kind == "rollouts" else agents(store, is_whole=kind == "whole")
    snapshot, rng = read_path(store).select(), np.random.default_rng(0)
    for form in FORMS:
        data = rs.Tokens(snapshot, IDS, **form, history="whole" if kind == "whole" else None)
        assert len(data) == len(sequences)
        for size in (1, 2, 9):
            batch = data.batch(indices := rng.integers(len(data), size=size))
            assert listed(batch) == expected([sequences[at] for at in indices], **form)
            assert listed(pickle.loads(pickle.dumps(data)).at(batch["key"])) == listed(batch)
            assert {batch[name].dtype for name in ("input_ids", "labels", "position_ids")} == {torch.int64}


def test_a_bucket_gives_the_same(bucket):
    sequences = agents(bucket, is_whole=True)
    data = rs.Tokens(bucket.select(), IDS, history="whole")
    assert listed(data.batch(range(len(data)))) == expected(sequences)


@pytest.mark.parametrize("form", FORMS)
def test_items_minibatches_and_mixtures_are_laid_out_alike(store, form):
    sequences = agents(store)
    data = rs.Tokens(store.select(), IDS, **form)
    whole = expected(sequences[:5], **form)
    assert data[0]["input_ids"].tolist() == sequences[0]["input_ids"]
    assert listed(next(iter(DataLoader(data, batch_size=5)))) == whole
    assert listed(next(iter(DataLoader(ConcatDataset([data]), batch_size=5)))) == whole
    (parts,) = rs.MiniBatchIterator([data.batch(range(5))], 2, 3, trim=True)
    assert list(map(listed, parts)) == [expected(sequences[at : min(at + 2, 5)], **form) for at in (0, 2, 4)]
    assert parts[2]["key"].tolist() == [sequences[4]["key"]]
    mixture = rs.Mixture([data, data])
    mixed = mixture.batch([len(data) + 1, 0])
    second = sequences[1] | {"key": [sequences[1]["key"][0] + 10**12, sequences[1]["key"][1]]}
    assert listed(mixed) == expected([second, sequences[0]], **form) | {"dataset": [1, 0]}
    assert listed(mixture.at(mixed["key"])) == listed(rs.collate([mixture[len(data) + 1], mixture[0]])) == listed(mixed)


def test_workers_keep_the_key_and_the_form(store):
    sequences = rollouts(store)
    loader = DataLoader(rs.Tokens(store.select(), IDS, **FORMS[3]), batch_size=12, num_workers=1)
    ((first, _),) = rs.MiniBatchIterator(loader, 6, 2)
    assert (listed(first), first["key"].shape) == (expected(sequences[:6], **FORMS[3]), (6, 2))


@pytest.mark.parametrize("packed", [False, True])
def test_a_rebuilt_batch_with_more_entries_is_split_too(store, packed):
    sequences = rollouts(store)
    batch = rs.Tokens(store.select(), IDS, packed, fields=["logprobs", "advantage", "note"]).batch(range(4))
    rebuilt = {**batch, "twice": batch["logprobs"] * 2, "row": torch.arange(4), "temperature": 0.7}
    ((_, part),) = rs.MiniBatchIterator([rebuilt], 2, 2, trim=True)
    more = {"twice": (part["logprobs"] * 2).tolist(), "row": [2, 3], "temperature": 0.7}
    assert listed(part) == expected(sequences[2:4], packed) | more | {"note": ["rollout 2", "rollout 3"]}
    with pytest.raises(rs.InputError, match="'odd' is neither"):
        list(rs.MiniBatchIterator([{**batch, "odd": torch.zeros(3)}], 2, 2))
    with pytest.raises(rs.InputError, match="a batch of 4 does not fit"):
        list(rs.MiniBatchIterator([batch], 1, 2))


def test_other_padded_batches_are_trimmed_with_each_axis_in_step(store):
    from transformers import BatchEncoding

    with store.writer(PROMPT) as writer:
        writer.add({"prompt_ids": [1], "ids": [2, 3], "logprobs": [-1.0, -2.0]})
        writer.add({"prompt_ids": [1, 2, 3], "ids": [4]})
        writer.add({"prompt_ids": [1, 2], "ids": [4, 5, 6, 7], "logprobs": [-1.0] * 4})
    data = rs.Episodes(store.select(), {"prompt_ids": rs.Pad(9, "left")})
    (parts,) = rs.MiniBatchIterator([data.batch([0, 1, 2])], 1, 3, trim=True)
    for at, part in enumerate(parts):
        assert_same(dict(part), dict(data.batch([at])))
    mask = torch.tensor([[0, 0, 1], [1, 1, 1]])
    (parts,) = rs.MiniBatchIterator([BatchEncoding({"input_ids": mask * 5, "attention_mask": mask})], 1, 2, trim=True)
    assert [part.input_ids.tolist() for part in parts] == [[[5]], [[5, 5, 5]]]
    with pytest.raises(rs.InputError, match="trim=True needs"):
        list(rs.MiniBatchIterator([{"ids": mask}], 1, 2, trim=True))


@pytest.mark.parametrize("form", FORMS)
def test_samplers_draw_each_sequence_once_and_within_the_budget(store, form):
    keys = [each["key"] for each in agents(store, 12)]
    data = rs.Tokens(store.select(), IDS, **form)
    for by, budget in ((None, 45), ("group_id", 203)):
        batches = [data.batch(each) for each in rs.TokenBudgetSampler(data, budget, by)]
        assert sorted(key for batch in batches for key in batch["key"].tolist()) == keys
        assert budget / 2 < max(batch["input_ids"].numel() for batch in batches) <= budget
    assert sum(len({id // 2 for id, _ in batch["key"].tolist()}) for batch in batches) == 6
    mixture = rs.Mixture([data, data], [5, 2])
    drawn = list(rs.TokenBudgetSampler(mixture, 45))
    assert sorted(at for each in drawn for at in each) == list(range(len(mixture)))
    assert max(mixture.batch(each)["input_ids"].numel() for each in drawn) <= 45
    sampler = rs.EpisodeAwareSampler(data, 4, shuffle=True, memory=1e6)
    assert sorted(key for each in sampler for key in data.batch(each)["key"].tolist()) == keys
    with pytest.raises(rs.InputError, match="cannot be dropped from Tokens"):
        rs.EpisodeAwareSampler(data, 4, drop_n_last_frames=1)


@pytest.mark.parametrize("fill", [rollouts, agents])
def test_each_sequence_keeps_its_priority(store, fill):
    fill(store)
    data = rs.Tokens(store.select(), IDS)
    sampler = rs.PrioritizedSampler(data, 8, alpha=1, eps=1e-12)
    sampler.update(data.batch(range(len(data)))["key"], (np.arange(len(data)) == 3) * 1.0)
    sampler.save()
    data = rs.Tokens(store.select(), IDS)
    drawn = next(iter(rs.PrioritizedSampler(data, 8, alpha=1, eps=1e-12)))
    assert set(drawn) == {3} and data.batch(drawn)["weight"].shape == (len(drawn),)


def test_an_empty_selection_is_an_empty_epoch(store):
    agents(store)
    data = rs.Tokens(store.select("false"), IDS, fields=["logprobs", "reward", "advantage"])
    assert len(data) == 0 and not list(DataLoader(data, batch_sampler=rs.TokenBudgetSampler(data, 64)))


def test_a_field_that_is_named_like_counts_is_just_a_field(store):
    rollouts(store)
    data = rs.Tokens(store.select(), IDS, True, fields={"word": "logprobs", "word_counts": "completion_ids"})
    assert listed(rs.collate([data[0], data[1]])) == listed(data.batch([0, 1]))


def test_a_mixture_masks_what_a_part_lacks(store):
    rollouts(store)
    snapshot = store.select("id = 1")
    parts = [rs.Tokens(snapshot, IDS, fields=fields) for fields in (["advantage"], ["note"])]
    mixture = rs.Mixture(parts)
    batch = mixture.batch([0, 1])
    assert (batch["advantage"][:, 0].tolist(), batch["advantage_mask"][:, 0].tolist()) == ([0.25, 0], [True, False])
    assert batch["note"] == [None, "rollout 1"] and mixture.batch([1]).keys() == batch.keys()
    with pytest.raises(rs.InputError, match="the same packed="):
        rs.Mixture([parts[0], rs.Tokens(snapshot, IDS, packed=True)])


def turns(store, *steps, **fields):
    with store.writer(RAGGED) as writer:
        writer.add(dict(zip(IDS, map(list, zip(*steps, strict=True)), strict=True)) | fields)
    return store.select()


def sequences_of(data):
    return [data[at]["input_ids"].tolist() for at in range(len(data))]


@pytest.mark.parametrize(("rest", "count"), [([1, 2, 5, 6], 1), ([9, 9, 9, 9], 2)], ids=["whole", "retokenised"])
def test_a_repeated_context_is_never_joined_in_silence(store, rest, count):
    snapshot = turns(store, ([*range(20, 30), 1, 2], [5]), ([*range(20, 30), *rest], [8]))
    with pytest.raises(rs.InputError, match=r"step 1 of episode 0 repeats.*history='whole'.*'restart'"):
        rs.Tokens(snapshot, IDS)
    assert len(rs.Tokens(snapshot, IDS, history="added")) == 1
    assert len(rs.Tokens(snapshot, IDS, history="whole")) == count


def test_the_same_observation_again_is_no_repeat_and_keys_name_beginnings(store):
    data = rs.Tokens(turns(store, *[([1, 2, 3, 4], [5])] * 3, restart=[False, False, True]), IDS)
    assert sequences_of(data) == [[1, 2, 3, 4, 5] * 2, [1, 2, 3, 4, 5]]
    with pytest.raises(rs.InputError, match="no sequence begins at step 1 of episode 0"):
        data.at([[0, 1]])


def test_a_prompt_of_its_own_begins_the_first_sequence(store):
    with store.writer(RAGGED | {"system": rs.Field(axis="system")}) as writer:
        fields = {"system": [9, 9], "prompt_ids": [[1], None, [4]], "completion_ids": [[2], [3], [5]]}
        writer.add(fields | {"restart": [False, False, True]})
    assert sequences_of(rs.Tokens(store.select(), ["system", *IDS])) == [[9, 9, 1, 2, 3], [4, 5]]
    with pytest.raises(rs.InputError, match="name it before 'prompt_ids'"):
        rs.Tokens(store.select(), [*IDS, "system"])


def test_the_loss_follows_fields_and_masks(store):
    steps = ([1, 2], [3, 4]), ([5], [6, 7])
    turns(store, *steps, loss_mask=[[True, False], [False, True]], good=[False, True])
    snapshot = turns(store, *steps, good=[True, True])

    def learnt(snapshot, loss):
        labels = rs.Tokens(snapshot, IDS, loss=loss).batch(range(len(snapshot)))["labels"]
        return [row[row != -100].tolist() for row in labels]

    assert learnt(snapshot, None) == [[3, 7], [3, 4, 6, 7]]
    assert learnt(snapshot, "prompt_ids") == [[2, 5]] * 2
    assert learnt(snapshot, IDS) == [[2, 3, 4, 5, 6, 7]] * 2
    assert learnt(snapshot, "good") == [[6, 7], [3, 4, 6, 7]]
    assert learnt(store.select("id = 0"), ["good", "loss_mask"]) == [[7]]
    with pytest.raises(rs.InputError, match="some episodes or turns lack"):
        learnt(snapshot, "loss_mask")


@pytest.mark.parametrize("masks", [[-100, -100, 0, 8], [0, 0, 1, 1]])
def test_atropos_rollouts_need_only_their_name(store, tmp_path, masks):
    group = {"tokens": [[5, 0, 0, 8]], "masks": [masks], "scores": [1], "inference_logprobs": [[1, 1, -0.5, -2]]}
    (tmp_path / "groups.jsonl").write_text(json.dumps(group))
    rs.ingest(store, tmp_path / "groups.jsonl")
    for loss in (None, "masks"):
        batch = rs.Tokens(store.select(), "tokens", loss=loss).batch([0])
        assert batch["labels"].tolist() == [[-100, -100, 0, 8]]
        assert batch["inference_logprobs"].tolist() == group["inference_logprobs"]


def test_stored_labels_are_kept(store):
    with store.writer() as writer:
        writer.add({"input_ids": [4, 5, 6], "labels": [-100, -100, 6], "attention_mask": [1, 1, 1]})
    assert rs.Tokens(store.select(), "input_ids")[0]["labels"].tolist() == [-100, -100, 6]


def test_numbers_find_their_tokens_and_missing_ones_are_masked(store):
    axes = {"prompt_ids": "prompt", "prompt_logprobs": "scored", "entropy": "all", "short": "short"}
    with store.writer({name: rs.Field(axis=axis) for name, axis in axes.items()}) as writer:
        ids = {"prompt_ids": [1, 2], "completion_ids": [3, 4]}
        more = {"prompt_logprobs": [None, -1.0], "entropy": [1.0, 2, 3, 4], "top": np.ones((2, 3)), "short": [1.0]}
        writer.add(ids | more, total_reward=2.0)
        writer.add(ids)
    fields = {"scored": "prompt_logprobs", "entropy": "entropy", "top": "top", "score": "total_reward"}
    batch = rs.Tokens(store.select(), IDS, fields=fields).batch([0, 1])
    assert (batch["scored"][0].tolist(), batch["scored_mask"][0].tolist()) == ([0, -1, 0, 0], [0, 1, 0, 0])
    assert batch["entropy"].tolist() == [[1, 2, 3, 4], [0] * 4] and batch["top"][0].sum(1).tolist() == [0, 0, 3, 3]
    assert batch["score"][0].tolist() == [2] * 4
    assert batch["score_mask"].tolist() == batch["entropy_mask"].tolist() == [[True] * 4, [False] * 4]
    with pytest.raises(rs.InputError, match="at episode 0 it has 1 values for the 2 tokens of 'completion_ids'"):
        rs.Tokens(store.select(), IDS, fields=["short"])


def test_pictures_and_text_stay_with_their_sequences(store):
    shots = [picture((at, 0, 0)) for at in range(3)]
    snapshot = turns(store, *[([1], [2])] * 3, restart=[False, False, True], screenshot=shots, said=["a", "b", "c"])
    batch = rs.Tokens(snapshot, IDS, True, fields=["screenshot", "said"], resize=(2, 2)).batch([1, 0])
    assert [[int(each[0, 0, 0]) for each in row] for row in batch["screenshot"]] == [[2], [0, 1]]
    assert batch["said"] == [["c"], ["a", "b"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": []}, "ids takes a field's name"),
        ({"ids": ["prompt_id"]}, "did you mean 'prompt_ids'"),
        ({"ids": "logprobs"}, "must hold token ids"),
        ({"ids": "group_id"}, "one value an episode"),
        ({"pad_id": None}, "pad_id must be"),
        ({"multiple": 0}, "multiple must be"),
        ({"loss": "note"}, "loss takes"),
        ({"history": "all"}, "history must be"),
        ({"fields": {"labels": "logprobs"}}, "clashes"),
        ({"fields": {"position_ids": "completion_ids"}}, "made by this dataset"),
    ],
)
def test_bad_arguments_are_named(store, arguments, message):
    rollouts(store, 2)
    with pytest.raises(rs.InputError, match=message):
        rs.Tokens(store.select(), **{"ids": IDS} | arguments)


def test_a_rollout_without_ids_is_not_passed_over(store):
    rollouts(store, 2)
    with store.writer() as writer:
        writer.add({}, note="only text")
    with pytest.raises(rs.InputError, match="episode 2 lacks token ids"):
        rs.Tokens(store.select(), IDS)
