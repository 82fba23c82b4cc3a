"""docs/api.md lists all that is public. A line of it may gain optional arguments, and may never lose anything."""

import inspect
import re

import gymnasium
import torch
import typer

import rollstore as rs
from rollstore.server import app as server
from rollstore.storage.verify import Damage
from rollstore_cli.main import app
from tests.support import ROOT

OTHERS = (torch.utils.data.IterableDataset, torch.utils.data.Sampler, gymnasium.Wrapper, gymnasium.vector.VectorWrapper)
PROTOCOLS = ("__len__", "__getitem__", "__iter__", "__next__", "__enter__")


def signature(function):
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def members(value):
    inherited = {name for kind in OTHERS if isinstance(value, kind) for name in (*dir(kind), "env", "num_envs")}
    for name in dir(value):
        if name in PROTOCOLS:
            if getattr(type(value), name).__module__.startswith("rollstore"):
                yield f"    .{name}"
        elif not name.startswith("_") and (name not in inherited or name == "close"):
            member = getattr(value, name)
            yield f"    .{name}{signature(member) if inspect.ismethod(member) else ''}"


def python_lines(store):
    summary, snapshot = rs.ingest(store, "CartPole-v1", episodes=1), store.select()
    steps, episodes = rs.Transitions(snapshot), rs.Episodes(snapshot)
    with store.writer() as writer, rs.record(gymnasium.make("CartPole-v1"), store) as env:
        built = [
            *(rs.Field(), rs.Pad(), rs.Goals("observation"), steps, rs.Windows(snapshot, [0]), episodes),
            *(rs.Tokens(snapshot, "action"), rs.Mixture([steps])),
            rs.ClipStream(snapshot, 1),
            *(rs.EpisodeAwareSampler(steps, 1), rs.PrioritizedSampler(steps, 1), rs.TokenBudgetSampler(episodes, 999)),
            *(rs.SumTree(1), rs.MiniBatchIterator([], 1, 1), rs.ReplayBuffer(store)),
        ]
        returned = {
            "rs.Store, from open": store,
            "rs.Writer, from Store.writer": writer,
            "rs.Snapshot, from Store.select": snapshot,
            "from ReplayBuffer.actor": rs.ReplayBuffer(store).actor(),
            "from Writer.begin": writer.begin(),
            "from record": env,
            "from ingest and export": summary,
            "from Snapshot.stats": snapshot.stats("reward"),
            "from Store.verify, in a list": Damage([], ""),
        }
        described = returned | {f"rs.{type(each).__name__}{signature(type(each))}": each for each in built}
        for name in sorted(set(rs.__all__) - {type(each).__name__ for each in described.values()}):
            if inspect.isclass(value := getattr(rs, name)):
                yield f"rs.{name}: {', '.join(base.__name__ for base in value.__bases__)}"
            else:
                yield f"rs.{name}{signature(value)}"
        for heading, value in described.items():
            yield from (heading, *members(value))
    yield f"Store.info(): {', '.join(store.info())}"
    yield f"    each of fields: {', '.join(store.info()['fields'][0])}"


def command_lines():
    for name, command in typer.main.get_command(app).commands.items():
        words = [
            (each.metavar if each.param_type_name == "argument" else "/".join(each.opts))
            + ("" if each.default in (None, False) or each.required else f"={each.default}")
            for each in command.params
        ]
        yield " ".join(["rollstore", name, *words])


def route_lines():
    return (f"{method} {route.path}" for route in server._app(None).routes for method in route.methods)


def test_the_adapter_is_what_the_page_lists():
    from rollstore.adapters import trl

    assert trl.__all__ == ["log_rollouts"]
    assert f"`log_rollouts{signature(trl.log_rollouts)}`" in (ROOT / "docs/api.md").read_text()


def test_the_buffer_for_stable_baselines_is_what_the_page_lists():
    from rollstore.adapters import sb3

    assert sb3.__all__ == ["ReplayBuffer"]
    assert f"`ReplayBuffer{signature(sb3.ReplayBuffer)}`" in (ROOT / "docs/api.md").read_text()
    assert {name for name in dir(sb3.ReplayBuffer) if name[0] != "_"} - set(dir(sb3.ReplayBuffer.__base__)) == {
        *("close", "dones", "full", "pos")  # The last three are attributes of an instance there.
    }


def test_the_public_surface_is_what_the_page_lists(store):
    listed = re.findall(r"^```text\n(.*?)^```", (ROOT / "docs/api.md").read_text(), re.MULTILINE | re.DOTALL)
    for block, lines in zip(listed, (python_lines(store), command_lines(), route_lines()), strict=True):
        assert re.sub(r"\n {8}", " ", block).splitlines() == list(lines)
