"""Changing the store's columns for episodes that have ended: adding, widening and sharing them."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence

from rollstore.schema import documents
from rollstore.schema.errors import InputError
from rollstore.schema.field import DICTS, TEXT, Spec
from rollstore.write.blocks import Spilled
from rollstore.write.catalog import Catalog, Values


def register(catalog: Catalog, *episodes: dict[str, Values]) -> None:
    """Give new names their columns, and widen those that are too narrow. Values are cast to their columns."""
    while True:
        known = catalog.known
        try:
            if _store(catalog, specs := _agree(catalog, episodes)):
                if new := catalog.newly_shared(specs):
                    catalog.database.share(new)
                    catalog.refresh()
                return
        except InputError:
            catalog.refresh()
            if catalog.known == known:  # Otherwise another writer came first, and its types may do.
                raise


def _agree(catalog: Catalog, episodes: Sequence[dict[str, Values]]) -> dict[str, Spec]:
    """A type for each column that holds the values of all these episodes, and those that are stored."""
    specs: dict[str, Spec] = {}
    differing = set()
    for columns in episodes:
        for name, values in list(columns.items()):
            spec = specs[name] = specs.get(name) or catalog.known.get(name, values.spec)
            if spec is not values.spec and not spec.same_type(values.spec):
                try:
                    columns[name] = _recast(catalog, spec, values)
                except InputError as error:
                    _leave_out(catalog, columns, name, error)
                    continue
                specs[name] = columns[name].spec
                differing.add(name)
    for name, columns in itertools.product(differing, episodes):
        if name in columns and not specs[name].same_type(columns[name].spec):
            columns[name] = _recast(catalog, specs[name], columns[name])
            if not specs[name].same_type(columns[name].spec):
                raise InputError(f"{specs[name].label}: no dtype holds the values of all of these episodes")
    return specs


def _leave_out(catalog: Catalog, columns: dict[str, Values], name: str, error: InputError) -> None:
    """Only a leaf of a dict that the episode has whole can do without its column."""
    whole, values = name, None
    while (whole := whole.rpartition("/")[0]) and not (values := columns.get(DICTS + whole) or columns.get(whole)):
        pass
    if not (values and values.spec.is_scalar and documents.is_dict(values.entries[0])):
        raise error
    catalog.documents.leave_out(whole, name, error)
    del columns[name]


def _recast(catalog: Catalog, spec: Spec, values: Values) -> Values:
    if catalog.documents.are_lists(spec, values.spec):
        entries = values.entries if values.spec.is_document else [documents.dumps(values.entries[0].tolist())]
        return Values(spec if spec.is_document else documents.widened(spec), entries)
    if spec.name != "group_id" and not spec.same_type(dataclasses.replace(values.spec, dtype=spec.dtype)):
        raise InputError(f"{spec.label} is stored as {spec.describe()}, not {values.spec.describe()}")
    try:
        if isinstance(values.entries, Spilled):
            return _recast_in_parts(catalog, spec, values.entries)
        return catalog.conform(spec, values.entries, may_round=values.spec not in catalog.fitting.proposed)
    except InputError as error:
        raise InputError(f"{spec.label}: {error}") from None


def _recast_in_parts(catalog: Catalog, spec: Spec, entries: Spilled) -> Values:
    """They are cast only as they are read, so nothing is rounded."""
    for part in entries.parts():
        if (wider := catalog.conform(spec, part, may_round=False).spec) is not spec:
            return _recast_in_parts(catalog, wider, entries)
    return Values(spec, dataclasses.replace(entries, spec=spec))


def _store(catalog: Catalog, specs: dict[str, Spec]) -> bool:
    """False if another writer has widened one of the columns first."""
    known = catalog.known
    new = [known.get(name, spec) for name, spec in specs.items() if name not in catalog.recorded]
    wider = [
        spec
        for name, spec in specs.items()
        if known.get(name, spec).dtype != spec.dtype or name in catalog.half_widened
    ]
    if not new and not wider:
        return True
    if new:
        catalog.database.register(new)
        _warn_of_hidden_dicts(catalog, new, catalog.recorded | specs)
        _warn_of_old_names(catalog, new)
    for spec in (spec for spec in wider if spec.is_document):
        catalog.documents.warn_of_widening(known[spec.name])
    is_done = all(catalog.fitting.widen(known[spec.name], spec) for spec in wider)
    catalog.refresh()
    return is_done


def _warn_of_hidden_dicts(catalog: Catalog, new: list[Spec], specs: dict[str, Spec]) -> None:
    for spec in new:
        is_hiding = DICTS + spec.name in specs and not (spec.codec == TEXT and spec.is_scalar)
        if is_hiding and any(name.startswith(f"{spec.name}/") for name in specs):
            catalog.documents.only_leaves(spec.name, f"the name is also that of {spec.describe()}")


def _warn_of_old_names(catalog: Catalog, new: list[Spec]) -> None:
    """A script or a source that still has a name from before a rename would split the field in two."""
    for spec in new:
        now = catalog.renames.successor(spec.name)
        if now in catalog.known:
            warnings.warn(
                f"{spec.name!r} was renamed to {now!r}, so these episodes begin a new column {spec.name!r}; "
                f"if they mean the same, write or import it as {now!r}",
                stacklevel=2,
            )
