"""What a piece of SQL does, as DuckDB's own parser sees it."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import duckdb

from rollstore.schema.errors import QueryError

_ORDERING = {f"COMPARE_{way}{equal}" for way in ("LESSTHAN", "GREATERTHAN") for equal in ("", "OREQUALTO")}
_ORDERING |= {"COMPARE_BETWEEN", "COMPARE_NOT_BETWEEN"}
UNFINISHED = "something is missing at its end"
_NAN_TESTS = ("isnan", "isfinite")
_RANKING = {"max", "arg_max", "argmax", "max_by", "greatest", "median", "quantile", "quantile_cont", "quantile_disc"}


def is_query(connection: duckdb.DuckDBPyConnection, text: str) -> bool:
    """Whether it is one SELECT or PIVOT, or EXPLAIN of one. `EXPLAIN ANALYZE` runs whatever follows it."""
    statements = connection.extract_statements(text)
    if len(statements) != 1 or statements[0].type == duckdb.StatementType.SELECT:
        return len(statements) == 1
    # A PIVOT counts as several statements, as do some that write. Only a query parses as a subquery.
    return any(_parses(connection, f"from ({body}\n)") for body in _bodies(text))


def parameter_names(condition: str) -> set[str]:
    """Each `?` is named by its number. One in a text or a comment is no parameter."""
    with duckdb.connect() as connection:
        try:
            statements = connection.extract_statements(f"select ({condition}\n)")
        except duckdb.Error as error:
            raise QueryError(str(error).strip()) from None
        return set(statements[0].named_parameters)


def check_condition(connection: duckdb.DuckDBPyConnection, text: str) -> None:
    """It must parse both as it stands and in brackets. Then it can neither close those nor add a clause."""
    try:
        connection.extract_statements(f"from episodes where {text}\n;")
        connection.extract_statements(f"from episodes where ({text}\n)")
    except duckdb.Error as error:
        is_unfinished = re.search(r"at end of input|\nLINE \d+: ;", str(error))
        raise QueryError(UNFINISHED if is_unfinished else str(error)) from None


def _tokens(text: str) -> list[str]:
    """Each with the space that follows it. Semicolons and comments are left out."""
    data = text.encode()  # Tokens are placed by bytes.
    starts = [start for start, _ in duckdb.tokenize(text)]
    pieces = (data[start:stop].decode() for start, stop in zip(starts, [*starts[1:], len(data)], strict=True))
    return [piece for piece in pieces if not piece.startswith((";", "--", "/*"))]


def _bodies(text: str) -> list[str]:
    """The statement without semicolons and EXPLAIN. A bracket after that opens either options or the query."""
    tokens = _tokens(text)
    words = [token.strip().lower() for token in tokens]
    if words[:1] != ["explain"]:
        return ["".join(tokens)]
    firsts = [2 if words[1] in ("analyze", "analyse") else 1]
    if words[firsts[0]] == "(":
        firsts.append(words.index(")") + 1)
    return ["".join(tokens[first:]) for first in firsts]


def _parses(connection: duckdb.DuckDBPyConnection, text: str) -> bool:
    try:
        return len(connection.extract_statements(text)) == 1
    except duckdb.ParserException:
        return False


def ranked_columns(connection: duckdb.DuckDBPyConnection, query: str) -> set[str]:
    """The names, in lower case, that a query sorts, ranks or compares by size without testing them for NaN."""
    words = [token.strip().lower() for token in _tokens(query)]
    if {"pivot", "pivot_wider"} & set(words):
        return _ranked_in_pivot(words)
    (tree,) = connection.execute("select json_serialize_sql(?)", [query]).fetchall()[0]
    nodes, ranked, tested = list(_nodes(json.loads(tree))), set[str](), set[str]()
    for node in nodes:
        if node.get("function_name") in _NAN_TESTS:
            tested |= _columns(node)
        elif str(node.get("type")) in _ORDERING or node.get("function_name") in _RANKING:
            ranked |= _columns(node)
        ranked |= _columns(node.get("orders")) | _sorted_by_position(node)
    for node in nodes:  # An outer query comes before the inner ones whose aliases it uses.
        if str(node.get("alias")).lower() in ranked:
            ranked |= _columns(node)
    return ranked - tested


def _ranked_in_pivot(words: list[str]) -> set[str]:
    """DuckDB gives no tree of a PIVOT whose columns depend on the data. If it ranks at all, all its names count."""
    if not {"order", "between", "<", "<=", ">", ">=", *_RANKING} & set(words):
        return set()
    names = [word[1:-1].replace('""', '"') if word.startswith('"') else word for word in words]
    tests = (names[place:] for place, word in enumerate(words) if word in _NAN_TESTS)
    return set(names) - {name for test in tests for name in takewhile(lambda name: name != ")", test)}


def _sorted_by_position(node: dict[str, Any]) -> set[str]:
    """The columns behind `order by 2` and `order by all`."""
    selected, found = node.get("select_list", []), set[str]()
    for modifier in node.get("modifiers", []):
        for expression in (order["expression"] for order in modifier.get("orders", [])):
            if expression["class"] == "STAR":
                found |= _columns(selected)
            elif (position := str(expression.get("literal", {}).get("text"))).isdecimal():
                found |= _columns(selected[int(position) - 1 : int(position)])
    return found


def _columns(tree: Any) -> set[str]:
    return {node["column_names"][-1].lower() for node in _nodes(tree) if node.get("class") == "COLUMN_REF"}


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(part)
