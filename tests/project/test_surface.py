"""docs/api.md lists all that is public, with its meaning. tests/released holds that nothing released is lost."""

import dataclasses
import inspect
import re
from collections import Counter

import gymnasium
import torch

import rollstore as rs
from docs import api_page
from docs.api_page import LISTED, attributes, meanings, methods, parameters, parsed
from rollstore.adapters import sb3, trl
from rollstore.storage.verify import Damage

OTHERS = (torch.utils.data.IterableDataset, torch.utils.data.Sampler, gymnasium.Wrapper, gymnasium.vector.VectorWrapper)
CLASSES = [each for each in LISTED if inspect.isclass(each)]


def test_the_page_is_up_to_date():
    assert api_page.PAGE.read_text() == api_page.page(), "run `make docs`"


def test_each_heading_has_an_anchor_of_its_own():
    headings = re.findall(r"^#+ (.*)", api_page.page(), re.MULTILINE)
    repeated = Counter(re.sub(r"[^\w -]", "", each).lower() for each in headings)
    assert [anchor for anchor, count in repeated.items() if count > 1] == []


def test_every_argument_has_a_meaning():
    for value in (*LISTED, *(method for kind in CLASSES for method in methods(kind).values())):
        meant = meanings(value, "param")
        assert parsed(value).short_description, value
        assert list(meant) == list(parameters(value)) and all(meant.values()), value
    for kind in CLASSES:
        assert all(attributes(kind).values()), kind


def test_every_flag_has_a_meaning():
    for name, command in api_page.commands().items():
        assert command.help, name
        assert [each.name for each in command.params if not each.help] == [], name


def test_every_public_name_is_listed():
    assert (trl.__all__, sb3.__all__) == (["log_rollouts"], ["ReplayBuffer"])
    assert [name for name in rs.__all__ if getattr(rs, name) not in LISTED] == []
    assert {name for name in dir(sb3.ReplayBuffer) if name[0] != "_"} - set(dir(sb3.ReplayBuffer.__base__)) == {
        *("close", "dones", "full", "pos")  # The last three are attributes of an instance there.
    }


def test_real_objects_have_just_the_members_that_are_listed(store):
    summary, snapshot = rs.ingest(store, "CartPole-v1", episodes=1), store.select()
    steps, episodes = rs.Transitions(snapshot), rs.Episodes(snapshot)
    with store.writer() as writer, rs.record(gymnasium.make("CartPole-v1"), store) as env:
        objects = [
            *(store, snapshot, snapshot.stats("reward"), Damage([], ""), env, writer, writer.begin(), summary),
            *(rs.Field(), rs.Pad(), rs.Goals("observation"), steps, rs.Windows(snapshot, [0]), episodes),
            *(rs.Tokens(snapshot, "action"), rs.Mixture([steps]), rs.ClipStream(snapshot, 1)),
            *(rs.EpisodeAwareSampler(steps, 1), rs.PrioritizedSampler(steps, 1), rs.TokenBudgetSampler(episodes, 999)),
            *(rs.SumTree(1), rs.MiniBatchIterator([], 1, 1), rs.ReplayBuffer(store), rs.ReplayBuffer(store).actor()),
        ]
    kinds = [next(base for base in type(each).__mro__ if base in LISTED) for each in objects]
    assert {each for each in CLASSES if not issubclass(each, Exception)} - set(kinds) == {
        *(sb3.ReplayBuffer, *api_page.BASES)
    }
    for value, kind in zip(objects, kinds, strict=True):
        inherited = {name for other in OTHERS if isinstance(value, other) for name in (*dir(other), "env")} - {"close"}
        listed = {*methods(kind), *attributes(kind), *(parameters(kind) if dataclasses.is_dataclass(kind) else ())}
        assert {name for name in dir(value) if name[0] != "_"} - inherited == listed, kind


def test_the_keys_of_descriptions_are_listed(store):
    dry_run = rs.ingest(store, "CartPole-v1", dry_run=True)
    with store.writer() as writer:
        for _ in range(2):
            writer.add({"observation": [0.0, 1.0, 2.0], "action": [0, 1]})
    info, examined = store.info(), store.select(steps="true").info(stats=True)
    for value, keys in (
        (rs.Store.info, [*info, *info["fields"][0]]),
        (rs.Snapshot.info, [*examined, *examined["findings"][0]]),
        (type(dry_run), dry_run.fields[0]),
    ):
        assert [key for key in keys if f"`{key}`" not in value.__doc__] == [], value
