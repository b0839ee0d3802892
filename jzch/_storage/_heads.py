"""Reads a table's `heads` and `layout` on the host."""

from typing import Any

import numpy as np
import numpy.typing as npt

from jzch._base import _checks, _counts, _format, _hosts
from jzch._base._faults import explain
from jzch._base._format import Fault, Head, Layout
from jzch._storage import _placement
from jzch._storage._spec import Place, Spec

Words = npt.NDArray[np.uint32]
Numbers = npt.NDArray[np.int64]


def sizes(heads: Words) -> Numbers:
    """How many rows of each segment are in use."""
    return heads[:, Head.USED].astype(np.int64) - heads[:, Head.VACANT]


def counters(heads: Words) -> dict[str, int]:
    """Returns the lifetime counters, each summed over these segments."""
    totals = heads[:, _format.COUNTER_WORDS].copy().view(np.uint64).sum(axis=0)
    return dict(zip(_format.COUNTERS, totals.tolist(), strict=True))


def counter(heads: Words, name: str) -> npt.NDArray[np.uint64]:
    """Returns one lifetime counter of each segment, as a writable view of `heads`."""
    return heads[:, _format.COUNTER_WORDS].view(np.uint64)[:, _format.COUNTERS.index(name)]


def is_cache(heads: Words) -> bool:
    """Whether the table is tiered: the cache of a store, which holds the rest of its ids."""
    return bool(heads[:, Head.TIER].any())


def population(heads: Words) -> int:
    """Returns how many ids a table has, given all its heads. A cache's count includes its store."""
    if not is_cache(heads):
        return int(sizes(heads).sum())
    counts = counters(heads)
    return counts["inserted"] - counts["evicted"] - counts["removed"]


def home(layouts: Words, table_index: int) -> Numbers:
    """The positions of one table's segments, from one row of `layout`."""
    segments, *place = layouts[table_index, : Layout.STRIDE + 1].tolist()
    return _placement.positions(segments, Place(*place))


def homes(layouts: Words) -> list[Numbers]:
    """The `home` of each table."""
    return [home(layouts, table_index) for table_index in range(len(layouts))]


def segment_tables(layouts: Words, positions: Any) -> npt.NDArray[np.int32]:
    """Returns the table of the segment at each position, as `_format.tables_at` does.

    Unlike that function, it does not compare every position with every table.
    """
    counts, *place = layouts[:, : Layout.STRIDE + 1].T.astype(np.int64)
    table_ids = np.repeat(np.arange(len(layouts)), counts)
    nth = np.arange(len(table_ids)) - (np.cumsum(counts) - counts)[table_ids]
    owned = Place._make(each[table_ids] for each in place).position(nth)
    found = np.zeros(max(owned.max(), positions.max()) + 1, np.int32)
    found[owned] = table_ids
    return found.take(positions)


def mark_uncounted(layouts: Words, heads: Words, spec: Spec) -> None:
    """Records in `layouts`, one row of `layout`, what the policies leave out of the counts."""
    if spec.keeps_counts:
        return
    updates = heads[layouts[:, Layout.FIRST], Head.VERSION] - layouts[:, Layout.SINCE]
    layouts[:, Layout.SINCE] += updates - _counts.marked(updates, spec.decays)


def layouts_of(layout: Any) -> Words:
    """Returns one row of a table's `layout` array. Every segment has the same row."""
    return _hosts.first_shard(layout, 0)


def raise_fault(heads: Words, layouts: Words) -> None:
    """Raises if the table is corrupt, has another format, or has a fault that a kernel recorded."""
    if not _format.has_magic(layouts) or (heads[:, Head.FORMAT] != _format.FORMAT).any():
        raise ValueError(f"jzch: {explain(Fault.CORRUPT)}")
    raise_recorded(heads)


def raise_recorded(heads: Words) -> None:
    if fault := int(heads[:, Head.FAULT].max()):
        raise ValueError(
            f"jzch refused a write to this table, which has read NaN since. Cause: "
            f"{explain(fault)} Fix that, and then restore a checkpoint, or go on from the last "
            "good write with jzch.clear_fault."
        )


def check_for_fault(table: Any) -> None:
    """Raises a recorded fault, unless the table is traced. Every process must make this call."""
    if _checks.is_concrete(table):
        checked_heads(table)


def checked_heads(table: Any) -> Words:
    """Returns the heads of a concrete table on the host, or raises as `raise_fault` does."""
    heads = _hosts.to_host(table.heads)
    raise_fault(heads, layouts_of(table.layout))
    return heads
