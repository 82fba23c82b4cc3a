"""The user's `map` and `without`: which of a source's columns become which fields."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from rollstore.formats.files import in_order
from rollstore.schema import names
from rollstore.schema.errors import InputError, suggest
from rollstore.schema.spelling import argument

ROLES = ("episode", "step")  # These name no field: they tell a reader how to cut its source.
_LISTED = 30


class RequestError(InputError):
    """What was asked does not fit the source, so skipping records would not help."""


class FieldMap:
    """A pattern is a name, the dict that some names are part of, or several patterns with `*`, joined by commas."""

    def __init__(self, rules: Mapping[str, str] | None = None, without: str | Iterable[str] | None = None) -> None:
        if not isinstance(rules, Mapping | None) or not all(isinstance(each, str) for each in (rules or {}).values()):
            raise InputError(f"map takes a dict from a field's name to a pattern of the source's names, got {rules!r}")
        self._rules = {names.clean(name): pattern for name, pattern in (rules or {}).items()}
        self._without = [without] if isinstance(without, str) else list(without or ())
        names.listed(self._without)
        for name in self._rules.keys() - ROLES:
            names.check_new(name, ())
        self._is_checked = False

    def __bool__(self) -> bool:
        return bool(self._rules or self._without)

    @property
    def patterns(self) -> list[str]:
        """Those that make fields."""
        return [pattern for name, pattern in self._rules.items() if name not in ROLES]

    def role(self, name: str) -> str | None:
        """The pattern that was given for one of `ROLES`."""
        return self._rules.get(name)

    def leaves_out(self, *spellings: str) -> bool:
        """Whether a column that goes by any of these names is not wanted."""
        return any(matching(part.strip(), spellings) for each in self._without for part in {each, *each.split(",")})

    def plan(self, usual: Mapping[str, str], unread: Collection[str] = ()) -> dict[str, list[str]]:
        """Each field's columns. usual: the name that each column gets unless the user says otherwise.

        unread: names that the reader has already left out. The first call checks that every pattern finds something.
        """
        chosen: dict[str, list[str]] = {}
        for name, pattern in self._rules.items():
            found = {} if name in ROLES else _found(pattern, usual)
            if not found and name not in ROLES and not self._is_checked:
                raise _unknown(argument("map", {name: pattern}), pattern, usual)
            for column, rest in found.items():
                chosen.setdefault(name + rest, []).append(column)
        for pattern in () if self._is_checked else self._without:
            if "*" not in pattern and not matching(pattern, [*usual, *usual.values(), *chosen, *unread]):
                raise _unknown(argument("without", pattern), pattern, usual)
        chosen |= _next_observations(chosen, usual)
        self._is_checked, taken = True, {column for columns in chosen.values() for column in columns}
        for column, name in usual.items():
            if column not in taken:
                chosen[aside(column) if name in chosen else name] = [column]
        kept = {
            name: [each for each in found if not self.leaves_out(each, usual[each])] for name, found in chosen.items()
        }
        return {name: columns for name, columns in kept.items() if columns and not self.leaves_out(name)}


def _next_observations(chosen: Mapping[str, list[str]], usual: Mapping[str, str]) -> dict[str, list[str]]:
    """They are mapped as their observations are, or the final observation would be lost."""
    taken = {column for columns in chosen.values() for column in columns}
    free = {name: column for column, name in usual.items() if column not in taken}
    return {
        f"next_{name}": [free[f"next_{usual[column]}"] for column in columns]
        for name, columns in chosen.items()
        if names.is_observation(name) and f"next_{name}" not in chosen
        if all(f"next_{usual[column]}" in free for column in columns)
    }


def aside(column: str) -> str:
    """The name of a column whose usual one is taken, or is the store's own."""
    return f"source/{names.clean(column)}"


def matching(pattern: str, columns: Collection[str]) -> dict[str, str]:
    """The columns that a pattern finds, in its order. A part of a dict comes with the rest of its name."""
    for spell in (str, lambda name: names.clean(name).strip("/").casefold()):
        whole = spell(pattern)
        if found := [each for each in columns if spell(each) == whole]:
            return dict.fromkeys(found, "")
    depth = whole.count("/") + 1
    if found := [each for each in columns if spell(each).startswith(f"{whole}/")]:
        return {each: "/" + names.clean(each).strip("/").split("/", depth)[-1] for each in found}
    parts = [part.strip("/ ").replace("[", "[[]") for part in whole.split(",")]
    groups = [in_order(each for each in columns if fnmatchcase(spell(each), part)) for part in parts]
    return {each: "" for group in groups for each in group} if all(groups) else {}


def _found(pattern: str, usual: Mapping[str, str]) -> dict[str, str]:
    """By the source's names, or else by the usual ones."""
    columns = {name: column for column, name in usual.items()}
    return matching(pattern, usual) or {columns[name]: rest for name, rest in matching(pattern, columns).items()}


def _unknown(option: str, pattern: str, columns: Collection[str]) -> RequestError:
    listed = ", ".join(list(columns)[:_LISTED]) + ", ..." * (len(columns) > _LISTED)
    near = suggest(pattern, columns, or_all=False)
    return RequestError(f"{option} finds nothing{near} (the source has {listed})")
