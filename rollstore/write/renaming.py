"""`rename` and `drop`: which columns a name covers, what is refused, and what a new name means."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rollstore.schema import names
from rollstore.schema.clocks import check_one_each, clocks_of, may_be_clock
from rollstore.schema.documents import PICTURES
from rollstore.schema.errors import InputError, StorageError, suggest
from rollstore.schema.field import BUILTIN, CHECKSUM, DICTS, EPISODE, PRIVATE, STEP, is_interrupted
from rollstore.schema.rates import is_automatic
from rollstore.schema.renames import DROPPED, is_dropped, parted
from rollstore.storage import annotations, renaming
from rollstore.storage.database import Database
from rollstore.storage.version import Version
from rollstore.write import segments
from rollstore.write.recovery import recover
from rollstore.write.renamed_facts import facts_after
from rollstore.write.renamed_rewards import count_differing, prepare_totals
from rollstore.write.trimmed_endings import REWARD


def rename(database: Database, old: str, new: str) -> list[str]:
    """Returns the new names."""
    old, new = names.clean(old), names.clean(new)
    with _editing(database, f"rename {old!r}") as version:
        edit = {name: new + name.removeprefix(old) for name in _covered(version, old, "renamed")}
        _check_new_names(version, edit)
        remarks = _apply(database, version, edit)
    for remark in remarks:
        warnings.warn(remark, stacklevel=3)
    return list(edit.values())


def drop(database: Database, name: str, dry_run: bool = False) -> list[str]:
    """Returns the names that are gone, or would go."""
    name = names.clean(name)
    if dry_run:
        return _covered(database.version(), name, "dropped")
    with _editing(database, f"drop {name!r}") as version:
        hidden = f"{DROPPED}{len(version.episodes.renames) + 1}/"
        edit = {each: hidden + each for each in _covered(version, name, "dropped")}
        remarks = _apply(database, version, edit)
    for remark in remarks:
        warnings.warn(remark, stacklevel=3)
    return list(edit)


@contextmanager
def _editing(database: Database, doing: str) -> Iterator[Version]:
    """What dead writers have left is stored first, since it may bring columns."""
    recover(database)
    with renaming.alone(database, doing):
        if waiting := segments.waiting(database):
            raise StorageError(f"cannot {doing} before the rollouts in {waiting[0]} are stored; try again")
        yield annotations.latest(database)


def _in_use(version: Version) -> list[str]:
    """Every name that a user sees, and those of hidden dicts and of columns that other tools have added."""
    found = [*version.specs, *(parted(column)[1] for column in version.episodes.schema.names)]
    return [name for name in dict.fromkeys(found) if not name.startswith(PRIVATE) and name != CHECKSUM.name]


def _is_under(name: str, parent: str) -> bool:
    return name.startswith(f"{parent}/")


def _is_dict(version: Version, name: str) -> bool:
    spec = version.episodes.specs.get(name)
    return DICTS + name in version.episodes.specs or bool(spec and spec.is_document and spec.is_scalar)


def _is_attribute(version: Version, name: str) -> bool:
    return name in version.episodes.specs and version.episodes.specs[name].axis == EPISODE


def _covered(version: Version, name: str, done: str) -> list[str]:
    """The column of this name and all that are nested under it."""
    in_use, spec = _in_use(version), version.specs.get(name)
    if name in BUILTIN or (name in names.RESERVED and name not in in_use) or (spec and is_interrupted(spec)):
        raise InputError(f"{name!r} is one of the store's own columns, and cannot be {done}")
    if spec and is_automatic(spec):
        raise InputError(f"{name!r} holds frame rates that differ from the store's, and cannot be {done}; annotate it")
    if not (covered := [each for each in in_use if each == name or _is_under(each, name)]):
        raise InputError(f"no field, attribute or annotation {name!r}{suggest(name, in_use)}")
    if any(_is_attribute(version, each) for each in covered):
        for whole in (each for each in in_use if _is_under(name, each) and _is_dict(version, each)):
            raise InputError(
                f"{name!r} is part of the dict {whole!r}, which is also stored whole, so only all of that can be {done}"
            )
    return covered


def _check_new_names(version: Version, edit: dict[str, str]) -> None:
    staying = [name for name in _in_use(version) if name not in edit]
    for old, new in edit.items():
        if old == new:
            raise InputError(f"{old!r} has that name already")
        if PICTURES.name in (old, new):
            raise InputError(
                f"documents find their pictures under the name {PICTURES.name!r}, which cannot change hands"
            )
        if new in BUILTIN:
            raise InputError(f"{new!r} is one of the store's own columns; annotate it with the values of {old!r}")
        if new in staying:
            raise InputError(f"the name {new!r} is taken; rename or drop that column first")
        names.check_new(new, staying)
        for other in staying:
            if not (_is_under(old, other) or _is_under(other, old)):  # What was nested so already may stay so.
                _check_nesting(version, old, new, other)
    renames = version.episodes.renames.plus(edit)
    check_one_each(renames.followed_spec(spec, len(renames) - 1) for spec in version.specs.values())


def _check_nesting(version: Version, old: str, new: str, other: str) -> None:
    """A name with a column of its own would no longer stand for all that is nested under it."""
    if _is_under(new, other) and _is_dict(version, other):
        if _is_attribute(version, old):
            raise InputError(f"{other!r} is a dict that is also stored whole, so it cannot gain the part {new!r}")
    elif _is_under(new, other) or _is_under(other, new):
        parent, nested = sorted([new, other], key=len)
        raise InputError(
            f"{parent!r} would be both a column and the parent of {nested!r}; "
            f"choose another name, or rename {other!r} first"
        )


def _apply(database: Database, version: Version, edit: dict[str, str]) -> list[str]:
    """Commit the edit. Returns what the user should know of it."""
    facts, remarks = facts_after(version, edit)
    remarks += _lost_meanings(version, edit)
    rewards = next((old for old, new in edit.items() if new == REWARD), None)
    renaming.commit(database, edit, facts, prepare_totals(database, version, rewards) if rewards else None)
    edited = annotations.latest(database)
    if count := _count_misaligned(version, edited):
        remarks.append(
            f"the steps of {count:,} trimmed episodes now tell time in another way, and so no longer line up with "
            "their other clocks; undo those trims and make them again"
        )
    if rewards and (count := count_differing(edited)):
        remarks.append(
            f"the total_reward of {count:,} of the episodes is not the sum of the new {REWARD!r}; to make it so, "
            "annotate total_reward with: select episode_id, sum(reward) from steps group by episode_id"
        )
    return remarks


def _count_misaligned(before: Version, after: Version) -> int:
    """A trim of the start moves the other clocks only if the steps have none, so they must not gain or lose one."""
    has_other_clocks = any(spec.is_clock and not spec.is_timed for spec in after.specs.values())
    if not has_other_clocks or bool(clocks_of(STEP, before.specs)) == bool(clocks_of(STEP, after.specs)):
        return 0
    return int((after.trimmed(after.episodes.index)[:, 0] > 0).sum())


def _lost_meanings(version: Version, edit: dict[str, str]) -> Iterator[str]:
    specs = version.specs
    if "timestamp" in edit and (spec := specs.get("timestamp")) and may_be_clock(spec) and not spec.is_clock:
        yield "'timestamp' was the steps' clock by its name alone; a writer's Field(clock=True) makes another field one"
    if PICTURES.name in edit:
        yield "documents now have a placeholder where each of their pictures was"
    elif PICTURES.name in specs and any(specs[old].is_document for old in edit.keys() & specs if is_dropped(edit[old])):
        yield f"the pictures of all documents stay in {PICTURES.name!r}; drop that too if no others need them"
