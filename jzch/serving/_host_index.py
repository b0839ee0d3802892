"""Builds, searches and updates the index of a frozen shard on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from jzch._base import _format
from jzch._base._buffers import aligned
from jzch._storage._heads import Numbers, Words
from jzch._storage._records import Keys
from jzch.serving._plan import Plan
from jzch.serving._shifts import Shifts

_TAGS = _format.BUCKET_ENTRIES
_START = _TAGS // 4  # The word of a bucket that has the row at which its records start.
_TAG_MASKS = (np.tri(_TAGS + 1, _TAGS, -1, np.uint8) * np.uint8(255)).view(np.uint32)
_IN_CACHE = 1 << 15  # How many hashes or buckets are processed at once, to stay in the CPU's cache.


def buckets_of(hashes: Any, shards: Any, buckets: Any) -> Any:
    """Which of its table's buckets each hash picks, as `BucketPlaceOf` in C++. All are uint64."""
    return ((hashes >> 32) * shards & 0xFFFFFFFF) * buckets >> 32


def buckets_in(plan: Plan, table_index: int, hashes: Keys) -> Numbers:
    """The bucket of each of a table's hashes, within the whole index."""
    first, end = plan.firsts[table_index : table_index + 2]
    own: Keys = buckets_of(hashes, np.uint64(plan.shards), np.uint64(end - first))
    return own.view(np.int64) + first


def built(plan: Plan, hashes: Sequence[Keys]) -> Words:
    """Builds an index from each table's sorted hashes, as `_index` in _on_device.py does."""
    index, start = _empty(plan), 0
    for n, own in enumerate(hashes):
        _fill_buckets(own, plan.shards, start, index[plan.firsts[n] : plan.firsts[n + 1]])
        start += len(own)
    index[plan.firsts[-1], _START] = start
    return index


def search(
    index: Words, buckets: Numbers, hashes: Keys, hashes_at: Callable[[Numbers], Keys]
) -> tuple[Numbers, npt.NDArray[np.bool_]]:
    """The row that each hash has or would take, and whether the shard holds that hash.

    Like the kernels, it first tries the rows that have the right tag, whose hashes `hashes_at`
    gives. For a hash that is not among those, it bisects the bucket's rows.
    """
    own, tags = index.take(buckets, axis=0), _tags(hashes) * np.uint64(0x0101010101010101)
    tagged = np.flatnonzero(own.view(np.uint8) == np.stack([tags, tags], 1).view(np.uint8))
    tagged = tagged[tagged & 15 < _TAGS]  # A bucket has 16 bytes, and the last four are not tags.
    places, held = own[:, _START].astype(np.int64), np.zeros(len(hashes), bool)
    which = tagged >> 4
    rows = places[which] + (tagged & 15)
    hits = hashes_at(rows) == hashes[which]
    places[which[hits]], held[which[hits]] = rows[hits], True
    left = np.flatnonzero(~held)
    low, high = places[left], index[:, _START][buckets[left] + 1].astype(np.int64)
    while (is_open := low < high).any():
        left, low, high = left[is_open], low[is_open], high[is_open]
        middle = (low + high) // 2
        found, wanted = hashes_at(middle), hashes[left]
        held[left] |= found == wanted
        places[left] = low = np.where(found < wanted, middle + 1, low)
        high = np.where(found < wanted, high, middle)
    return places, held


def shifted(index: Words, plan: Plan, gained: Numbers, lost: Numbers) -> Words:
    """Copies an index, after each of the buckets `gained` gains a record and `lost` loses one.

    The caller must then `retag` those buckets.
    """
    new, shifts, end = _empty(plan), Shifts.of(gained + 1, lost + 1), plan.firsts[-1] + 1
    for first in range(0, end, 8 * _IN_CACHE):
        part = slice(first, min(first + 8 * _IN_CACHE, end))
        values, lengths = shifts.runs(part)
        new[part] = index[part]
        new[part, _START] += np.repeat(values.astype(np.uint32), lengths)  # A negative shift wraps.
    return new


def retag(index: Words, buckets: Numbers, hashes_at: Callable[[Numbers], Keys]) -> None:
    """Computes the tags of some of a table's buckets again, from their records."""
    for first in range(0, len(buckets), _IN_CACHE):
        some = buckets[first : first + _IN_CACHE]
        rows = index[:, _START][some, None] + np.arange(_TAGS)
        inside = rows < index[:, _START][some + 1, None]
        tags = np.zeros(rows.shape, np.uint8)
        tags[inside] = _tags(hashes_at(rows[inside]))
        index[some, :_START] = tags.view(np.uint32)


def _empty(plan: Plan) -> Words:
    return aligned((plan.buckets, _format.FROZEN_BUCKET_WORDS), np.uint32, zeros=True)


def _tags(hashes: Keys) -> npt.NDArray[np.uint8]:
    return np.maximum(hashes.astype(np.uint8), 1)


def _fill_buckets(hashes: Keys, shards: int, start: int, index: Words) -> None:
    """Fills the buckets of one table, whose records begin at the row `start`."""
    counts, tags = np.zeros(len(index), np.int64), np.zeros(len(hashes) + _TAGS, np.uint8)
    for first in range(0, len(hashes), _IN_CACHE):
        block = hashes[first : first + _IN_CACHE]
        buckets = buckets_of(block, np.uint64(shards), np.uint64(len(index))).view(np.int64)
        counts[buckets[0] : buckets[-1] + 1] += np.bincount(buckets - buckets[0])
        tags[first : first + len(block)] = _tags(block)
    starts = np.cumsum(counts) - counts
    windows = sliding_window_view(tags, _TAGS).view(f"V{_TAGS}")[:, 0]
    masks = _TAG_MASKS.take(counts, axis=0, mode="clip")
    index[:, :_START] = windows[starts].view(np.uint32).reshape(masks.shape) & masks
    index[:, _START] = start + starts
