"""Whole conversations and an agent's turns in the same store."""

import pytest

import rollstore as rs
from rollstore.codecs.encoded import data_url
from tests.formats.chat_logs import episodes, exported, save, say
from tests.support import picture

IDS = ["prompt_ids", "completion_ids"]
TALK = [say("user", "a"), say("assistant", "b")]
RECORD = {
    "messages": TALK,
    "reward": 1.0,
    "prompt_token_ids": [1, 2],
    "completion_ids": [3, 4],
    "logprobs": [-1.0, -2.0],
}


def record_agent(store, name="step_messages", turns=(TALK, TALK)):
    with store.writer(dict.fromkeys(IDS, rs.Field(ragged=True))) as writer:
        writer.add({name: list(turns), "prompt_ids": [[5], [6]], "completion_ids": [[7], [8]]})


@pytest.mark.parametrize("name", ["messages", "step_messages"])
def test_a_chat_records_tokens_are_one_turn_beside_an_agents(store, tmp_path, name):
    record_agent(store, name)
    assert not rs.ingest(store, save(tmp_path / "a.jsonl", [RECORD])).notes
    batch = rs.Tokens(store.select(), IDS).batch([0, 1])
    assert batch["labels"].tolist() == [[-100, 7, -100, 8], [-100, -100, 3, 4]]
    assert batch["logprobs"][1].tolist() == [0, 0, -1, -2]
    assert exported(store, tmp_path / "out.jsonl")[1] == RECORD


def test_a_conversation_without_tokens_is_not_passed_over_beside_an_agents(store):
    record_agent(store)
    with store.writer() as writer:
        writer.add({}, messages=TALK)
    with pytest.raises(rs.InputError, match="episode 1 lacks token ids"):
        rs.Tokens(store.select(), IDS)


def test_stores_merge_where_messages_are_an_attribute_and_a_field(store, tmp_path):
    agent = rs.open(tmp_path / "agent", create=True)
    seeing = [say("user", [{"type": "image_url", "image_url": {"url": data_url(picture(1))}}])]
    record_agent(agent, "messages", [seeing, TALK])
    with store.writer() as writer:
        writer.add({}, messages=TALK)
    with pytest.raises(rs.InputError, match="the one with the attribute first"):
        rs.ingest(agent, store.path)
    rs.ingest(store, agent.path)
    merged = episodes(store)[1]
    assert list(merged["step_messages"]) == [seeing, TALK] and "messages" not in merged
    assert store.transcript(1) == agent.transcript(0)


@pytest.mark.parametrize(("entries", "value"), [(["a", "b"], "c"), ([0.5, 1.0], [2.0, 3.0])])
def test_a_merge_takes_no_field_for_an_attribute_nor_the_reverse(store, tmp_path, entries, value):
    other = rs.open(tmp_path / "other", create=True)
    with store.writer() as one, other.writer() as two:
        one.add({"note": entries})
        two.add({"action": [0, 1]}, note=value)
    for target, source in [(store, other), (other, store)]:
        with pytest.raises(rs.InputError, match="'note' is stored as"):
            rs.ingest(target, source.path)


def test_skip_bad_goes_on_without_a_folders_unknown_file(store, tmp_path):
    save(tmp_path / "logs/a.jsonl", [{"other": 1}])
    with pytest.raises(rs.InputError, match=r"a\.jsonl holds no"):
        rs.ingest(store, tmp_path / "logs", skip_bad=True)
    save(tmp_path / "logs/b.jsonl", [RECORD])
    with pytest.raises(rs.InputError, match="skip_bad=True goes on without such files"):
        rs.ingest(store, tmp_path / "logs")
    with pytest.warns(UserWarning, match=r"skipped .*a\.jsonl"):
        summary = rs.ingest(store, tmp_path / "logs", skip_bad=True)
    assert (len(store), summary.layouts) == (1, ["chat"])


def test_advantages_by_turn_need_a_name_of_their_own(store):
    with store.writer() as writer:
        for rewards in ([0.0, 1.0], [1.0, 0.0, 1.0]):
            writer.add({"reward": rewards}, group_id=0)
    store.annotate("advantage", store.select().advantages())
    with pytest.raises(rs.InputError, match=r"one number an episode.*another name"):
        store.annotate("advantage", store.select().advantages("reward"))
