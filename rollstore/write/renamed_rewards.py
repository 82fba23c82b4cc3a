"""A field that is renamed to `reward` gives its episodes the `total_reward` that they would have been recorded with."""

import numpy as np
import pyarrow as pa

from rollstore.schema.arrow import is_present, scalar_values
from rollstore.schema.field import CHECKSUM, ID, RAW, TIMESTAMP
from rollstore.schema.layout import spans
from rollstore.storage import trims
from rollstore.storage.database import Database
from rollstore.storage.index import Index
from rollstore.storage.renaming import Totals
from rollstore.storage.version import Version
from rollstore.write.trimmed_endings import REWARD, TOTAL, sums_of

_VALUES_AT_ONCE = 1 << 22


def prepare_totals(database: Database, version: Version, name: str) -> Totals | None:
    """The sums of a recorded column, for the episodes that have it and no total. Call with the commit lock held.

    Trims get the sums of their kept steps here. Those count only once the episode has a total, which the rename gives.
    """
    recorded, index = version.recorded(), version.episodes.index
    whole = recorded.untrimmed()
    index = index.take(~is_present(whole.read(index, [TOTAL])[TOTAL]))
    totals, has_rewards = _sums(whole, index, name)
    index, totals = index.take(has_rewards), totals[has_rewards]
    if len((trimmed := index.take(version.trims(index).is_trimmed)).ids):
        rows, stored = version.tables[trims.TRIMS], version.trims(trimmed)
        rows.check(rows.lookup(trimmed.ids))
        columns = {spec: stored.column(spec) for spec in rows.specs.values() if spec not in (ID, CHECKSUM)}
        columns[trims.over_recorded(TOTAL)] = pa.array(_sums(recorded, trimmed, name)[0])
        trims.put(database.table(trims.TRIMS), trimmed.ids, columns)
    return (index.addresses, totals) if len(totals) else None


def count_differing(version: Version) -> int:
    """How many episodes have rewards, and a total that is not their sum or none."""
    index = version.episodes.index
    sums, has_rewards = _sums(version, index, REWARD)
    totals = version.read(index, [TOTAL])[TOTAL].to_numpy(zero_copy_only=False)
    return int((has_rewards & ~np.isclose(totals, sums, equal_nan=True)).sum())


def _sums(version: Version, index: Index, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's sum of a column, and whether it has the column."""
    spec, sums, has_values = version.specs.get(name), np.zeros(len(index.ids)), np.zeros(len(index.ids), bool)
    if spec and spec.codec == RAW and spec.dtype != TIMESTAMP and len(index.ids):
        for span in spans((version.lengths(index) + 1) * spec.itemsize // spec.numpy.itemsize, _VALUES_AT_ONCE):
            values = version.read(index.take(span), [name])[name]
            sums[span] = scalar_values(spec, values) if spec.is_scalar else sums_of(spec, values)[0]
            has_values[span] = is_present(values)
    return sums, has_values
