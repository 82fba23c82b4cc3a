"""What a trim makes of an episode's return, and of how it ended."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollstore.schema.arrow import is_present, list_counts, list_values
from rollstore.schema.field import EPISODE, RAW, Spec, is_float
from rollstore.schema.layout import COUNT, spans, starts_of
from rollstore.storage.cuts import Cuts
from rollstore.storage.index import Index
from rollstore.storage.trims import Trims, over_annotated, over_recorded
from rollstore.storage.version import Version

REWARD, TOTAL = "reward", "total_reward"
_AT_ONCE = 32 << 20  # bytes of rewards
_LEAST_ROUNDING = 2.0**-20  # A total may have been added up in float32, whatever the rewards are stored as.


def endings(version: Version, index: Index, is_end_cut: np.ndarray) -> dict[Spec, pa.Array]:
    """is_end_cut: by this trim. Where it is not, an episode ends as it did, even if an annotation has changed that."""
    before, columns = version.trims(index), {}
    for name, value in (("terminated", False), ("truncated", True)):
        recorded, annotated = over_recorded(name), over_annotated(name)
        columns[recorded] = pc.if_else(is_end_cut, value, before.column(recorded))
        is_overruled = is_end_cut & _is_annotated(version, index, name)
        columns[annotated] = pc.if_else(is_overruled, value, before.column(annotated))
    return columns


def totals(version: Version, index: Index, ranges: Mapping[Spec, pa.Array]) -> dict[Spec, pa.Array]:
    """A total that is the sum of the rewards becomes that of the kept ones. Any other stays.

    ranges: the new trims. A recorded total goes by the recorded rewards, and an annotated one by either kind.
    """
    recorded, is_annotated = version.recorded(), _is_annotated(version, index, TOTAL)
    whole = recorded.untrimmed()
    summed = _summed_again(whole, index, ranges, whole.read(index, [TOTAL])[TOTAL])
    # An earlier trim's sum stays if its rewards have since been renamed or dropped.
    columns = {over_recorded(TOTAL): pc.coalesce(summed, version.trims(index).column(over_recorded(TOTAL)))}
    if is_annotated.any():
        stated = pc.if_else(is_annotated, version.read(index, [TOTAL])[TOTAL], None)
        sources = [version, recorded] if REWARD in version.annotations else [version]
        sums = [_summed_again(source, index, ranges, stated) for source in sources]
        columns[over_annotated(TOTAL)] = pc.coalesce(*sums, version.trims(index).column(over_annotated(TOTAL)))
    return columns


def _is_annotated(version: Version, index: Index, name: str) -> np.ndarray:
    rows = version.annotations.get(name)
    return np.zeros(len(index.ids), bool) if rows is None else rows.lookup(index.ids) >= 0


def _summed_again(version: Version, index: Index, ranges: Mapping[Spec, pa.Array], stated: pa.Array) -> pa.Array:
    """The sums of the rewards within `ranges`, and NULL unless the rewards that `version` shows add up to `stated`."""
    spec = version.specs.get(REWARD)
    if spec is None or spec.codec != RAW or spec.axis == EPISODE:
        return pa.nulls(len(index.ids), pa.float64())
    whole, totals = version.untrimmed(), stated.to_numpy(zero_copy_only=False)
    sums, is_sum = np.zeros(len(totals)), is_present(stated).copy()
    counts = whole.layout(index, REWARD).rows[:, COUNT].astype(np.int64)
    for batch in spans(np.maximum(counts, 0) * spec.itemsize + 64, _AT_ONCE):
        some = index.take(batch)
        before, size = sums_of(spec, version.read(some, [REWARD])[REWARD])
        with np.errstate(invalid="ignore"):
            is_near = np.isfinite(before) & (np.abs(before - totals[batch]) <= size * _rounding(spec))
        is_sum[batch] &= is_near | (before == totals[batch]) | (np.isnan(before) & np.isnan(totals[batch]))
        after = Cuts(whole, some, Trims(None, some.ids, {each.name: array[batch] for each, array in ranges.items()}))
        sums[batch] = sums_of(spec, after.read([REWARD])[REWARD])[0]
    return pa.array(sums, mask=~is_sum | (counts < 0))


def _rounding(spec: Spec) -> float:
    """A total may have been taken before the rewards were rounded to their dtype."""
    halves = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
    return halves.get(spec.dtype, _LEAST_ROUNDING) if is_float(spec.numpy) else 0.0


def sums_of(spec: Spec, array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Of each episode's rewards that exist, over all of their dimensions, and of their magnitudes."""
    values, counts = list_values(spec, array).astype(np.float64), np.maximum(list_counts(array), 0)
    firsts = starts_of(counts)[:-1][counts > 0] * (spec.itemsize // spec.numpy.itemsize)
    sums = np.zeros((2, len(counts)))
    with np.errstate(invalid="ignore", over="ignore"):
        for row, terms in zip(sums, (values, np.abs(values)), strict=True):
            row[counts > 0] = np.add.reduceat(terms.reshape(-1), firsts)
    return sums[0], sums[1]
