"""Writes api.md from the public docstrings and the commands' help. `make docs` runs it."""

import dataclasses
import inspect
import re
import textwrap
from enum import StrEnum
from pathlib import Path

import docstring_parser
import typer

import rollstore as rs
from rollstore.adapters import sb3, trl
from rollstore.analysis.stats import Stats
from rollstore.envs.recording import Recording
from rollstore.formats.progress import Summary
from rollstore.replay.actors import Actor
from rollstore.server import app as server
from rollstore.storage.verify import Damage
from rollstore.train.dataset import Batched
from rollstore.train.samplers.sampler import Sampler
from rollstore.write.writer import OpenEpisode
from rollstore_cli.main import app

PAGE = Path(__file__).with_name("api.md")
JOBS = {
    "Open, query and edit": [rs.open, rs.Store, rs.Snapshot, Stats, Damage],
    "Record episodes": [rs.record, Recording, rs.Writer, OpenEpisode, rs.Field],
    "Import and export": [rs.ingest, rs.export, Summary],
    "Read batches": [
        *(rs.Transitions, rs.Windows, rs.Episodes, rs.Tokens, rs.Mixture, Batched, rs.ClipStream),
        *(rs.Pad, rs.Goals, rs.collate, rs.to_lerobot),
    ],
    "Choose their order": [
        *(rs.EpisodeAwareSampler, rs.TokenBudgetSampler, rs.PrioritizedSampler, Sampler),
        *(rs.MiniBatchIterator, rs.SumTree),
    ],
    "Learn online": [rs.ReplayBuffer, Actor, sb3.ReplayBuffer, trl.log_rollouts],
    "Serve and view": [rs.serve, rs.view],
    "Errors": [rs.RollstoreError, rs.InputError, rs.QueryError, rs.StorageError],
}
LISTED = [each for job in JOBS.values() for each in job]
# Programs get these from a call, and never make one.
RETURNED = (rs.Store, rs.Snapshot, rs.Writer, Stats, Damage, Recording, OpenEpisode, Summary, Actor)
# The methods that several classes inherit are described once, under these names.
BASES = {Batched: "dataset", Sampler: "sampler"}
ADAPTERS = {sb3.ReplayBuffer: "sb3.ReplayBuffer", trl.log_rollouts: "trl.log_rollouts"}
PROTOCOLS = {
    "__len__": "`len`",
    "__getitem__": "indexing",
    "__iter__": "iteration",
    "__next__": "`next`",
    "__enter__": "`with`",
}
HEAD = """\
<!-- `make docs` writes this page from the docstrings and the commands' help. Edit those. -->
# API

This is all that is public, and it keeps working in later releases. It assumes `import rollstore as rs`. Apart from
the errors, a class that is shown without a signature comes from another call, and of those only `Store`, `Snapshot` and
`Writer` have a name in `rs`. [Training](training.md#names) has the names in a batch.

Every module below `rollstore` but `adapters` is internal. So are names that begin with `_`, the viewer's routes, the
wording of messages and notes, and the layout of `table` output."""
COMMANDS = """\
Each exits with 0 only if it has succeeded, and `rollstore --version` prints the version. The variables
`ROLLSTORE_CACHE` and `ROLLSTORE_CACHE_GB` set [the cache](scaling.md#the-cache)."""


def parsed(value):
    return docstring_parser.parse(inspect.cleandoc(value.__doc__ or ""), docstring_parser.DocstringStyle.GOOGLE)


def meanings(value, section):
    """section: "param" or "attribute"."""
    return {each.arg_name: each.description for each in parsed(value).params if each.args[0] == section}


def is_called(value):
    return value not in (*RETURNED, *BASES) and not (inspect.isclass(value) and issubclass(value, Exception))


def parameters(value):
    """By name as a docstring gives it, which is with its stars."""
    found = inspect.signature(value).parameters.values() if is_called(value) else ()
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {stars.get(each.kind, "") + each.name: each for each in found if each.name != "self"}


def members(kind):
    """A class's public methods and properties in the order of the source, without those of other libraries."""
    if kind is sb3.ReplayBuffer:  # The rest is Stable-Baselines3's own interface.
        return {"close": kind.close}
    ours = [base for base in kind.__mro__ if base.__module__.startswith("rollstore")]
    names = [name for base in ours for name in vars(base) if name in PROTOCOLS or not name.startswith("_")]
    found = {name: getattr(kind, name) for name in names}
    return {name: each for name, each in found.items() if inspect.isfunction(each) or isinstance(each, property)}


def methods(kind):
    return {name: each for name, each in members(kind).items() if callable(each) and name not in PROTOCOLS}


def attributes(kind):
    properties = {name: each.__doc__ for name, each in members(kind).items() if isinstance(each, property)}
    return properties | meanings(kind, "attribute")


def commands():
    return typer.main.get_command(app).commands


def _title(value):
    return f"Every {BASES[value]}" if value in BASES else ADAPTERS.get(value, value.__name__)


def _link(text, heading):
    anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
    return f"[{text}](#{anchor})"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return ["\n".join(f"| {' | '.join(line)} |" for line in cells)] if rows else []


def _code(line):
    return "```text\n" + textwrap.fill(line, 100, subsequent_indent="    ", break_on_hyphens=False) + "\n```"


def _described(value, call):
    """Its signature, its text and its arguments."""
    doc, taken, meant = parsed(value), parameters(value), meanings(value, "param")
    if is_called(value):
        yield _code(call + str(inspect.Signature([each.replace(annotation=each.empty) for each in taken.values()])))
    yield from filter(None, (doc.short_description, doc.long_description))
    defaults = {name: "" if each.default is each.empty else f"`{each.default!r}`" for name, each in taken.items()}
    yield from _table(["Argument", "Default", "Meaning"], [[f"`{n}`", defaults[n], meant.get(n, "")] for n in taken])
    if doc.returns:
        yield f"**Returns:** {doc.returns.description}"


def _entry(value):
    yield f"### {_title(value)}"
    if value in BASES:
        heirs = [_title(each) for each in LISTED if inspect.isclass(each) and value in each.__mro__[1:]]
        yield f"These methods are shared by {', '.join(_link(f'`{name}`', name) for name in heirs)}."
    else:
        yield from _described(value, ("rollstore.adapters." if value in ADAPTERS else "rs.") + _title(value))
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"It derives from {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    elif inspect.isclass(value):
        yield from _members(value)


def _members(kind):
    yield from _table(["Attribute", "Meaning"], [[f"`{name}`", text or ""] for name, text in attributes(kind).items()])
    if dataclasses.is_dataclass(kind) and is_called(kind):
        yield "Each argument is also an attribute."
    homes = {
        name: next((base for base in BASES if getattr(base, name, None) is method), kind)
        for name, method in methods(kind).items()
    }
    headings = {name: f"{BASES.get(home) or _title(home)}.{name}" for name, home in homes.items()}
    links = ", ".join(_link(f"`{name}`", heading) for name, heading in headings.items())
    supported = ", ".join(word for name, word in PROTOCOLS.items() if name in members(kind))
    if kind not in BASES and (links or supported):
        yield (f"Methods: {links}. " * bool(links) + f"Supports {supported}." * bool(supported)).strip()
    for name, method in methods(kind).items():
        if homes[name] is kind:
            yield f"#### {headings[name]}"
            yield from _described(method, name)


def _command(name, command):
    arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name != "argument"]
    needed = [_usage(each) for each in options if each.required]
    yield f"### rollstore {name}"
    yield _code(" ".join(["rollstore", name, *arguments, *needed, *["[OPTIONS]"] * (len(options) > len(needed))]))
    yield inspect.cleandoc(command.help)
    rows = [[f"`{_usage(each)}`", _default(each), each.help or ""] for each in command.params]
    yield from _table(["Argument", "Default", "Meaning"], rows)


def _usage(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar
    flags = ", ".join(parameter.opts)
    choices = type(parameter.default) if isinstance(parameter.default, StrEnum) else ()
    value = parameter.metavar or "|".join(choices) or parameter.name.upper()
    return flags if parameter.is_flag else f"{flags} {value}"


def _default(parameter):
    return "" if parameter.required or parameter.default in (None, False) else f"`{parameter.default}`"


def page():
    contents = [
        [_link(job, job), ", ".join(_link(f"`{_title(each)}`", _title(each)) for each in listed if each not in BASES)]
        for job, listed in JOBS.items()
    ]
    contents.append([_link("Commands", "Commands"), ", ".join(_link(f"`{n}`", f"rollstore {n}") for n in commands())])
    contents.append([_link("Routes", "Routes"), "those of `rollstore serve`"])
    parts = [HEAD, *_table(["Job", "Names"], contents)]
    for job, listed in JOBS.items():
        parts += [f"## {job}", *(part for each in listed for part in _entry(each))]
    parts += ["## Commands", COMMANDS, *(part for each in commands().items() for part in _command(*each))]
    routes = [f"{method} {route.path}" for route in server._app(None).routes for method in route.methods]  # noqa: SLF001
    parts += ["## Routes", "[`rollstore serve`](serving.md) answers these, as Atropos's own server does."]
    return "\n\n".join([*parts, "\n".join(["```text", *routes, "```"])]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
