"""What is typed into the filter box: an SQL condition, words to search for, or an episode's id."""

import difflib
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollstore.query import search
from rollstore.query.sql import run_sql
from rollstore.query.statements import UNFINISHED
from rollstore.schema.errors import InputError, QueryError, suggest
from rollstore.storage.version import Version

MARK, SQL_SECONDS = "good", 5
_JOINERS = ("not", "and", "or")
_QUOTED = re.compile(r'"(?:\\.|""|[^"])*"')
_NAME = re.compile(r'"((?:""|[^"])+)"|(\w+)')
_ONLY_IN_SQL = re.compile(r"[<>=(\[~]|::|\bis\s+(not\s+)?null\b|\bi?like\s+'|\bbetween\s+-?\d", re.IGNORECASE)
_AFTER_A_COLUMN = re.compile(r"\s+(is|in|not|and|or|i?like|between|similar|glob|[-+*/%])(\s|$)", re.IGNORECASE)


class Matches(NamedTuple):
    ids: np.ndarray  # in any order
    words: tuple[str, ...] = ()  # and phrases, if it was a search
    notes: tuple[str, ...] = ()


def matches(version: Version, typed: str, schema: pa.Schema) -> Matches:
    """schema: that of `episodes`."""
    if not typed:
        return Matches(version.episodes.index.ids)
    names = {name.lower() for name in schema.names}
    # Until the first mark there is no such column, and every episode is unmarked.
    source = "episodes" if MARK in names else f"(select *, null::boolean as {MARK} from episodes) episodes"
    if number := re.fullmatch("#?([0-9]+)", typed):
        return _by_condition(version, f"id = {number[1]}", source)
    rest = _after_column(typed, names | {MARK, "true", "false"})
    if _ONLY_IN_SQL.search(_QUOTED.sub('""', typed)) or _AFTER_A_COLUMN.match(rest or ""):
        return _by_condition(version, typed, source)
    if rest == "":
        with suppress(QueryError):  # A column that is not true or false, such as `length`, is a word like any other.
            return _by_condition(version, typed, source)
    try:
        ids = search.with_text(version, typed)
    except InputError as error:
        advice = suggest(typed, schema.names)
        raise InputError(f"`{typed}` is no SQL condition, and {error}{advice * ('did you mean' in advice)}") from None
    words, phrases = search.words_and_phrases(typed)
    return Matches(ids, (*phrases, *words.split()), () if len(ids) else (_nothing_found(typed, schema),))


def _nothing_found(typed: str, schema: pa.Schema) -> str:
    """A misspelt column that is true or false looks like a word, so the condition that may be meant is offered."""
    said = f"Searched the text for `{typed}`, and found nothing."
    flags = [MARK, *(field.name for field in schema if field.type == pa.bool_())]
    written = {name.lower(): name if name.isidentifier() else '"' + name.replace('"', '""') + '"' for name in flags}
    meant = []
    for word in typed.lower().split():
        if word in _JOINERS:
            meant.append(word)
        elif close := difflib.get_close_matches(word.strip('"'), written, n=1, cutoff=0.75):
            meant.append(written[close[0]])
        else:
            return said
    condition = " ".join(meant)
    shape = "".join(f"{word} " if word in _JOINERS else "x " for word in meant)
    is_condition = re.fullmatch("(not )*x ((and|or) (not )*x )*", shape)
    return f"{said} Did you mean the condition `{condition}`?" if is_condition else said


def _after_column(typed: str, names: Collection[str]) -> str | None:
    """What follows the column with which a text begins, if it does. A word in needless quotes is a phrase."""
    typed = re.sub(r"^(not\s+)+", "", typed, flags=re.IGNORECASE)
    if not (first := _NAME.match(typed)):
        return None
    quoted, bare = first.groups()
    is_phrase = quoted and quoted.isidentifier() and first.end() == len(typed)
    return typed[first.end() :] if not is_phrase and (bare or quoted.replace('""', '"')).lower() in names else None


def _by_condition(version: Version, typed: str, source: str) -> Matches:
    notes: list[str] = []
    query = f"select id, ({typed}\n) from {source} where ({typed}\n)"
    try:
        found = run_sql(version, query, seconds=SQL_SECONDS, warn=notes.append, condition=typed)
    except QueryError as error:
        raise QueryError(_about(typed, str(error))) from None
    if found.schema.types[1] != pa.bool_():
        raise QueryError(f"`{typed}` is not true or false. Compare it with something, as in `{typed} > 0`.")
    return Matches(found.column(0).to_numpy(), notes=tuple(notes))


def _about(typed: str, message: str) -> str:
    """DuckDB's message, without the statement that was built around the condition."""
    if message == UNFINISHED:
        return f"`{typed}` is not complete: {message}."
    message = re.sub(r"^\w+( \w+)? Error: ", "", re.split(r"\s*\nLINE \d+:", message)[0])
    advice = " To search for this text, put it in double quotes." * ("syntax error" in message)
    return f"In `{typed}`: {message}{'.' * bool(advice)}{advice}"
