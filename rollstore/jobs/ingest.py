"""`ingest`: episodes from an environment, a dataset or another store."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollstore import codecs
from rollstore.envs.making import EnvMaker
from rollstore.envs.play import EnvRunner
from rollstore.formats import hub
from rollstore.formats.interface import NewStore
from rollstore.formats.mapping import FieldMap
from rollstore.formats.progress import ALREADY_THERE, Progress, ProgressCallback, Summary
from rollstore.formats.recognition import refuse_pointer
from rollstore.formats.registry import SUFFIXES
from rollstore.formats.rewards import checked_weights
from rollstore.jobs.preview import preview
from rollstore.jobs.scheduler import ingest_on_workers
from rollstore.jobs.tasks import Block, Budget, Import, collect
from rollstore.jobs.workers import check_portable
from rollstore.schema import names
from rollstore.schema.errors import InputError, one_of, require, whole_number
from rollstore.schema.field import Field
from rollstore.schema.spelling import argument, either
from rollstore.storage.backends.bucket import is_url
from rollstore.storage.database import MARKER
from rollstore.store import Store, open
from rollstore.write.catalog import declarations

_PLAYED = ("seed", "observation", "action", "reward", "terminated", "truncated")


def ingest(
    store: Store | str | os.PathLike[str],
    source: Store | str | os.PathLike[str],
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    policy: str | Callable[..., Any] | None = None,
    pixels: bool = False,
    infos: bool = False,
    workers: int | None = None,
    ray: bool | str = False,
    only: Iterable[int] | None = None,
    skip_bad: bool = False,
    codec: str | None = None,
    fields: Mapping[str, Field] | None = None,
    progress: ProgressCallback | None = None,
    rewards: Mapping[str, float] | Iterable[str] | None = None,
    map: Mapping[str, str] | None = None,
    without: str | Iterable[str] | None = None,
    attributes: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[str | Callable[[Any], Any]] | None = None,
) -> Summary:
    """Play an environment or import a dataset into a store, and return a `Summary`.

    Running an import again doubles nothing. It leaves the episodes that are stored as they are, whatever its arguments.

    Args:
        store: A store, or the path of one, which is made if it is missing.
        source: An environment: a Gymnasium id, `module:Env-v0`, `pettingzoo:classic/rps-v2` or `module:callable`. Or
            what to import: a file, a folder, `hf://datasets/OWNER/NAME` or another store.
        episodes: How many episodes to play, or games for PettingZoo. Without it and `steps`, 10.
        steps: Stop playing after this many steps in all. For PettingZoo they are the games' steps.
        seed: Episode i is played from this seed plus i. The default is random.
        policy: A function, or "module:callable", from an observation (and the agent, for PettingZoo) to an action or to
            `(action, {"log_prob": ...})`. Its `reset()`, if it has one, is called as each episode begins. The default
            plays at random.
        pixels: Keep the environment's rendered frames, as `observation/pixels`.
        infos: Keep the environment's info dicts.
        workers: How many processes work. The default is one, or with `ray` one for each of the cluster's CPUs. An
            import takes several only with `ray`.
        ray: A Ray cluster's address. True means the one that is connected, else `RAY_ADDRESS`, else a new local one.
        only: Import only the episodes that have these numbers in the source.
        skip_bad: Count an import's bad records in the notes and go on, instead of raising an error.
        codec: "lossless", "jpeg" or "video", for every new field of frames. Imports otherwise keep them as they come.
        fields: A `Field` by name, for the fields that are to be stored in a particular way.
        progress: A function that is called now and then with the summary so far, and the fraction done or None.
        rewards: For logs of language models: the columns that add up to `total_reward`, or a dict of their weights.
        map: For each field of an import, a pattern of the source's columns, such as `{"observation": "obs_*"}`.
        without: The fields that an import leaves out.
        attributes: Values for every episode, by name.
        dry_run: Store nothing, and say in the summary what would be stored. An environment is played for a few steps.
        env_kwargs: The keyword arguments that the environment is made with.
        wrappers: What to wrap the environment in, innermost first. Each is a callable, or text such as
            "FrameStackObservation(4)" or "module:callable".
    """
    fields = declarations(fields)
    if codec is not None:
        codecs.codec(one_of("codec", codec, ("lossless", "jpeg", "video")))
    options: dict[str, Any] = {"episodes": episodes, "steps": steps, "seed": seed}
    options |= {"policy": policy, "pixels": pixels, "infos": infos}
    workers = None if workers is None else whole_number("workers", workers, 1)
    job: EnvRunner | Import
    if (found := _stored(source)) is None:
        importing = {"only": only, "skip_bad": skip_bad, "rewards": rewards, "map": map, "without": without}
        _refuse(importing, "imports, and this is no path")
        options |= {"codec": codec, "fields": fields, "attributes": _checked(attributes, _PLAYED)}
        job = EnvRunner.checked(EnvMaker.checked(str(source), env_kwargs, wrappers), **options)
        if workers not in (None, 1) and not ray:
            check_portable(job)
    else:
        playing = options | {"env_kwargs": env_kwargs, "wrappers": wrappers}
        _refuse(playing, f"environments; an import takes {argument('only')}")
        _refuse(
            {"workers": workers not in (None, 1) and not ray}, f"environments, and for imports with {argument('ray')}"
        )
        if isinstance(only, str) or not isinstance(only, Iterable | None):
            raise InputError(f"only takes a list of episode numbers, got {only!r}")
        numbers = None if only is None else {whole_number("only", number, 0) for number in only}
        weights = None if rewards is None else checked_weights(rewards)
        found = found.absolute() if ray and isinstance(found, Path) else found
        job = Import(found, numbers, skip_bad, codec, fields, weights, FieldMap(map, without), _checked(attributes))
        job.readers()  # An unknown format is refused before a store is made.
    given = {"map": map, "without": without, "rewards": rewards, "attributes": attributes, "codec": codec}
    shaping = [name for name, value in given.items() if value] + [either("fields", "codec")] * bool(fields)
    counted = Progress(progress)
    if dry_run:
        _preview(store, job, counted)
        _note_unapplied(shaping, counted)
        return counted.summary()
    if ray:
        require("ray", "ray")
    try:
        if ray or workers not in (None, 1):
            ingest_on_workers(_opened(store), job, workers, ray, counted)
        else:
            _ingest_here(store, job, counted)
        _note_unapplied(shaping, counted)
    finally:
        counted.report(1, now=True)
    if counted.has_skipped_all:
        notes = "; ".join(f"{count:,} x {note}" for note, count in counted.notes.items())
        raise InputError(f"nothing was imported, since every record is bad ({notes})")
    return counted.summary()


def _checked(attributes: Mapping[str, Any] | None, taken: Iterable[str] = ()) -> dict[str, Any]:
    if not isinstance(attributes, Mapping | None):
        raise InputError(f"attributes takes a dict from name to value, got {attributes!r}")
    for name in (flat := names.flatten(attributes or {})):
        names.check_new(name, ())
        if name.partition("/")[0] in ("source_key", "metadata", *taken):
            raise InputError(f"{'playing' if taken else 'an import'} fills in {name!r} itself; choose another name")
    return flat


def _note_unapplied(arguments: list[str], progress: Progress) -> None:
    """Else an import that is run again with corrected arguments would look as if it had mended the episodes."""
    if listed := " and ".join(map(argument, dict.fromkeys(arguments))):
        progress.note(
            f"stored episode was left as it is, without applying {listed}; "
            "to import it anew, delete it first or use a new store",
            progress.notes[ALREADY_THERE],
        )


def _preview(store: Store | str | os.PathLike[str], job: EnvRunner | Import, progress: Progress) -> None:
    if not isinstance(store, Store) and (is_url(store) or (Path(store).expanduser() / MARKER).exists()):
        store = open(store)
    with progress.stopped_by_signals():
        preview(job, store if isinstance(store, Store) else None, progress)


def _opened(store: Store | str | os.PathLike[str]) -> Store:
    return store if isinstance(store, Store) else open(store, create=True)


def _ingest_here(store: Store | str | os.PathLike[str], job: EnvRunner | Import, progress: Progress) -> None:
    if isinstance(job, EnvRunner):
        played = _opened(store)
        with progress.stopped_by_signals():
            collect(job, played, progress, Budget(Block.whole(job)), lambda: progress.is_stopped)
    else:
        target = NewStore(store) if not isinstance(store, Store) and _is_vacant(store) else _opened(store)
        with progress.stopped_by_signals():
            job.run(target, progress)


def _is_vacant(path: str | os.PathLike[str]) -> bool:
    """Whether it is a missing or empty folder. What is wrong with any other place is said before the source is read."""
    if os.fspath(path).startswith("s3:/") or is_url(path):
        return False
    try:
        return not os.listdir(os.path.expanduser(path))
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)


def _stored(source: Store | str | os.PathLike[str]) -> Path | Store | hub.HubSource | None:
    """The source, unless it is an environment's id."""
    if isinstance(source, Store):
        return source
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise InputError(
            f"expected a Gymnasium id, a path or a store, got {kind}; rollstore.record wraps an environment"
        )
    if os.fspath(source).startswith("hf:/"):
        return hub.find(os.fspath(source))
    if is_url(source):
        return open(source)
    path = Path(source).expanduser()
    if os.path.exists(path) and str(source):
        if not (path / MARKER).is_file():
            return path
        for file in path.rglob("*"):
            with suppress(OSError):  # A writer may have removed it since it was listed.
                refuse_pointer(file)
        return open(path)
    is_id = isinstance(source, str) and source.count("/") <= 1 and not source.startswith(("/", ".", "~"))
    if not is_id or path.name.endswith((*SUFFIXES, ".gz", ".json")):
        raise InputError(f"there is no file or folder {source}")
    return None


def _refuse(options: Mapping[str, Any], purpose: str) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise InputError(f"{argument(name)} is for {purpose}")
