"""`--to pairs`"""

import gzip
import json

import numpy as np
import pytest

import rollstore as rs
from tests.support import cli, picture


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def pairs(store, tmp_path):
    summary = rs.export(store.select(), tmp_path / "pairs.jsonl", "pairs")
    return [json.loads(line) for line in (tmp_path / "pairs.jsonl").read_text().splitlines()], summary


def test_each_group_gives_its_earliest_best_and_worst(store, tmp_path):
    rng = np.random.default_rng(0)
    given = [(int(rng.integers(40)), [0.0, 0.5, 1.0, None, np.nan][rng.integers(5)]) for _ in range(160)]
    with store.writer() as writer:
        for id, (group, reward) in enumerate(given):
            writer.add({}, messages=said(f"q{group}", f"a{id}"), group_id=f"g{group}", total_reward=reward)
    expected = []
    for group in dict.fromkeys(group for group, _ in given):
        ranked = [(reward, id) for id, (own, reward) in enumerate(given) if own == group and reward in (0, 0.5, 1)]
        if len({reward for reward, _ in ranked}) > 1:
            (high, best), (low, worst) = min(ranked, key=lambda each: (-each[0], each[1])), min(ranked)
            texts = {
                "prompt": said(f"q{group}"),
                "chosen": said("", f"a{best}")[1:],
                "rejected": said("", f"a{worst}")[1:],
            }
            origin = {"chosen_id": best, "chosen_reward": high, "rejected_id": worst, "rejected_reward": low}
            expected.append(texts | {"group_id": f"g{group}"} | origin)
    got, summary = pairs(store, tmp_path)
    assert got == expected and summary.episodes == 2 * len(got) > 20
    unranked = sum(reward not in (0, 0.5, 1) for _, reward in given)
    assert summary.notes["episode has no finite total_reward, so it is in no pair"] == unranked
    assert summary.notes["group has a tie for its best, so the earliest was taken"]
    assert sum(count for note, count in summary.notes.items() if "has no pair" in note) + len(got) == len(dict(given))


@pytest.mark.parametrize(
    ("best", "worst", "reason"),
    [
        ({"messages": said("q", "a")}, {"messages": said("other", "b")}, "different prompts"),
        (
            {"prompt": said("q", "a", "r"), "completion": "x"},
            {"prompt": said("q", "b", "r"), "completion": "y"},
            "different prompts",
        ),
        ({"messages": said("q", "a")}, {"messages": said("q", "a")}, "say the same"),
        ({"messages": said("q", "a", "good")}, {"messages": said("q", "a", "bad")}, "do not part at a message"),
        ({"messages": said("q", "a", "r", "b")}, {"messages": said("q", "a", "r")}, "do not part at a message"),
        ({"messages": said("q", "a"), "tools": [{"name": "x"}]}, {"messages": said("q", "b")}, "different tools"),
        ({"prompt": "q", "completion": "a"}, {"prompt": "r", "completion": "b"}, "different prompts"),
        ({"prompt": "q", "completion": "a"}, {"prompt": "q"}, "lacks a prompt or a completion"),
        (
            {"prompt": "q", "completion": "a", "image": picture()},
            {"prompt": "q", "completion": "b", "image": picture((0, 0, 0))},
            "different prompts",
        ),
        (
            {"messages": said("q", "a", [{"type": "image", "image": picture()}])},
            {"messages": said("q", "b")},
            "pictures after the prompt",
        ),
    ],
)
def test_what_is_no_fair_pair_is_not_written(store, tmp_path, best, worst, reason):
    with store.writer() as writer:
        writer.add({}, group_id=0, total_reward=1, **best)
        writer.add({}, group_id=0, total_reward=0, **worst)
    with pytest.raises(rs.InputError, match=f"no group has a pair: .*{reason}"):
        pairs(store, tmp_path)
    assert not (tmp_path / "pairs.jsonl").exists()


def test_recorded_turns_part_where_the_model_does_and_restarts_are_left_out(store, tmp_path):
    with store.writer() as writer:
        for reward, answer in enumerate(["bad", "good", "summarised"]):
            episode = writer.begin(group_id=0)
            episode.step({"messages": said("q", "same"), "reward": 0, "restart": False})
            episode.step({"messages": said("r", answer), "reward": reward, "restart": answer == "summarised"})
            episode.end()
    (got,), summary = pairs(store, tmp_path)
    assert (got["prompt"], got["chosen"], got["rejected_id"]) == (said("q", "same", "r"), said("", "good")[1:], 0)
    assert summary.notes["episode has restarts, so it is not one conversation and is in no pair"] == 1


def test_text_stays_text_and_an_annotation_ranks(store, tmp_path):
    with store.writer() as writer:
        for reward, output in enumerate([" a\n", " é"]):
            writer.add({}, input="<|im_start|>user\nq", output=output, group_id=3, total_reward=reward)
    store.annotate("total_reward", {0: 5.0})
    cli("export", store.path, tmp_path / "pairs.jsonl.gz", "--to", "pairs")
    got = json.loads(gzip.decompress((tmp_path / "pairs.jsonl.gz").read_bytes()))
    assert (got["prompt"], got["chosen"], got["rejected"]) == ("<|im_start|>user\nq", " a\n", " é")


def test_it_needs_conversations_and_groups(store, tmp_path):
    for attributes, lacking in [({"seed": 1}, "has messages"), ({"messages": said("q", "a")}, "has a group_id")]:
        with store.writer() as writer:
            writer.add({}, **attributes)
        with pytest.raises(rs.InputError, match=lacking):
            pairs(store, tmp_path)
