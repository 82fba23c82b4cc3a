"""Adding a writer's facts to the store's, and giving its episodes their frame rate where that is another."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rollstore.schema import names
from rollstore.schema.errors import InputError
from rollstore.schema.field import EPISODE
from rollstore.schema.rates import FPS, STATED_KEY, default_rates, facts_key, holds_rates, is_rate, listed_rates
from rollstore.schema.values import to_json
from rollstore.storage.database import Database
from rollstore.write.catalog import Catalog, Values
from rollstore.write.registration import register

DEFAULT_RATES = "/rates"  # Beside the facts of a store that is merged: the rates that its episodes may have.


class Facts:
    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database, self._catalog = database, catalog
        self._added: dict[str, Any] = {}
        self._rate: Values | None = None  # if the episodes must say it

    def apply(self, facts: Mapping[str, Any], episodes: Collection[dict[str, Values]]) -> None:
        """Call with the columns of accepted episodes, before they are committed."""
        if episodes and facts != self._added:
            self._rate = self._add(json.loads(to_json(facts))) if facts else None
            self._added = dict(facts)
        if self._rate:
            rates = [{FPS.name: self._rate} for _ in episodes]
            register(self._catalog, *rates)
            for columns, rate in zip(episodes, rates, strict=True):
                columns.setdefault(FPS.name, rate[FPS.name])

    def declare(self, facts: Mapping[str, Any]) -> list[str]:
        """For a writer that has had no episode. Returns the names of the facts for which the store has other values.

        Those are not listed as variants, since no episode has them.
        """
        if self._added or not facts:
            return []
        given, known = json.loads(to_json(dict(facts))), self._database.episodes.latest().facts
        if new := {key: value for key, value in given.items() if key not in known}:
            self._add(new)
        self._added, listed = dict(facts), [known, *known.get("variants", [])]
        return [key for key in given if key in known and all(each.get(key) != given[key] for each in listed)]

    def _add(self, given: dict[str, Any]) -> Values | None:
        """The first value of a fact stays. Facts that disagree with it are listed under "variants"."""
        rates = given.pop(DEFAULT_RATES, [given["fps"]] if is_rate(given.get("fps")) else [])
        attribute = self._as_attribute(rates[0]) if len(rates) == 1 else None
        with self._database.writing():
            rows = self._database.episodes.latest()
            known, merged = rows.facts, given | rows.facts
            differing = {key: value for key, value in given.items() if merged[key] != value}
            if differing and differing not in known.get("variants", []):
                merged["variants"] = [*known.get("variants", []), differing]
            stated = {*rows.stated_rates, *(listed_rates(merged) - listed_rates(known))}
            stated = {rate for rate in stated if rate != merged.get("fps") and (attribute or rate not in rates)}
            changes = {facts_key(len(rows.renames)): to_json(merged)} if merged != known else {}
            if stated != set(rows.stated_rates):
                changes[STATED_KEY] = to_json(sorted(stated))
            if changes:
                self._database.episodes.set_metadata(changes)
        return None if default_rates(merged, stated) == tuple(rates) else attribute

    def _as_attribute(self, rate: float) -> Values | None:
        """None if the name is taken by something that cannot hold it."""
        self._catalog.refresh()
        spec = self._catalog.known.get(FPS.name, FPS)
        try:
            names.check_new(FPS.name, self._catalog.known.keys() - {FPS.name})
            return self._catalog.convert(FPS.name, np.array([rate]), EPISODE, spec) if holds_rates(spec) else None
        except InputError:
            return None
