"""Reading the records of a log, whichever kind it is and however it is saved."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rollstore.formats import dumps, jsonl
from rollstore.formats.chat import atif, nemo, parquet, plain, traces
from rollstore.formats.chat.rollout import Logged, in_any_order
from rollstore.formats.chat_kinds import ATIF, CHAT, NEMO, TRACES, VERIFIERS
from rollstore.formats.files import confined, in_order, parse, read_json, reading
from rollstore.formats.frames import digest
from rollstore.formats.interface import Episode, Record, Records, Request, Source
from rollstore.formats.objects import objects
from rollstore.formats.rewards import Total
from rollstore.formats.tables.file import column_names
from rollstore.schema.errors import InputError

KINDS = (CHAT, VERIFIERS, TRACES, NEMO, ATIF)
# Arrow cannot type every nested value, so tools save these as JSON text.
_NESTED = {
    NEMO: ("responses_create_params", "response"),
    ATIF: ("agent", "steps", "final_metrics", "subagent_trajectories"),
    TRACES: ("task", "traces"),
}
_SETTINGS = ("config.json", "result.json", "metadata.json")  # which Harbor and verifiers write beside their logs
Row = dict[str, Any]


def detect_parquet(path: Path) -> bool:
    return parquet.kind(path) is not None


def detect(path: Path) -> bool:
    return path.is_file() and jsonl.kind(path) in KINDS


def json_files(folder: Path, warn: bool) -> list[Path]:
    """A folder's .json files that are logs, but for those that come with another. warn: about the other files."""
    kinds, others = {}, []
    for path in folder.glob("[!.]*"):
        if path.name.lower().endswith((".json", ".json.gz")) and path.name not in _SETTINGS:
            try:
                kinds[path] = jsonl.kind(confined(folder, path.name))
            except InputError:
                others.append(path.name)
    if warn and kinds and others:
        listed = ", ".join(in_order(others)[:3]) + ", ..." * (len(others) > 3)
        warnings.warn(f"{folder} also has {listed}, which is left out; importing such a file says why", stacklevel=2)
    links = {path: atif.linked(path) for path, kind in kinds.items() if kind == ATIF}
    linked = {each.resolve() for found in links.values() for each in found}
    first = [path for path in kinds if path.resolve() not in linked] or list(kinds)
    return in_order([*first, *(confined(folder, path.relative_to(folder)) for path in atif.trials(folder))])


def read(path: Path, request: Request) -> Source:
    kind = parquet.kind(path) or jsonl.kind(path)
    return Source(_records(path, kind, request), layout=kind)


def _rows(path: Path) -> Iterator[tuple[str, Callable[[], Row], float]]:
    if column_names(path):
        for number, (row, done) in enumerate(parquet.rows(path)):
            yield f"{path}, row {number}", row, done
    else:
        size = path.stat().st_size
        for line in objects(path):
            yield f"{path}, {line.place}", line.parsed, line.position / max(size, line.position)


def _records(path: Path, kind: str, request: Request) -> Records:
    total = Total(request.rewards) if request.rewards else None
    run = _run_of(path) if kind == VERIFIERS else {}
    converters: dict[str, Callable[[Row, Total | None], list[Logged]]] = {
        NEMO: nemo.to_episodes,
        TRACES: traces.to_episodes,
        ATIF: partial(atif.to_episodes, path=path),
    }
    convert = converters.get(kind, partial(plain.to_episodes, run=run))

    def load(row: Row, key: str, repeat: int) -> list[Episode]:
        with reading("the record"):
            texts = [name for name in _NESTED.get(kind, ()) if isinstance(row.get(name), str)]
            episodes = convert(row | {name: parse(row[name]) for name in texts}, total)
        for at, episode in enumerate(episodes):
            own = episode.attributes.get("source_key") if kind == ATIF else f"chat:{key}:{at}"
            episode.attributes |= {"source": path.name, "source_key": f"{own}.{repeat}" if repeat else own}
        return list(episodes)

    seen: Counter[str] = Counter()  # A record that a file has twice is two episodes.
    # Such a file was once read as TRL's log, and what was imported then must not double.
    earlier = dumps.trl_keys(path) if kind == VERIFIERS and column_names(path) else itertools.repeat(None)
    for (place, parsed, done), earlier_key in zip(_rows(path), earlier, strict=False):
        try:
            row = parsed()
        except InputError as error:
            yield from request.bad(place, error)
            continue
        seen[key := digest(in_any_order(row))] += 1
        if request.is_mine(int(key, 16)):
            yield Record(place, partial(load, row, key, seen[key] - 1), done, earlier_key)


def _run_of(path: Path) -> Row:
    """verifiers names the environment and the model in a file beside its results."""
    with suppress(InputError):
        run = read_json(confined(path.parent, "metadata.json"))
        return {name: run[name] for name in ("env_id", "env", "model") if isinstance(run.get(name), str)}
    return {}
