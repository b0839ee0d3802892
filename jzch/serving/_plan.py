"""Chooses how many rows and buckets the shards of a frozen table have."""

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jzch._base import _format
from jzch._storage._heads import Numbers
from jzch._storage._records import Keys

_IDS_PER_BUCKET = 4


class Room(enum.Enum):
    """How many rows a frozen table has, beyond those of its ids."""

    NONE = enum.auto()
    SPARE = enum.auto()  # An eighth more, so that most later versions have the same shapes.
    RESERVED = enum.auto()  # Enough for all the ids that the live table can hold.


class Bound(NamedTuple):
    """The limit on a live table's ids: each of its equal ranges of hashes holds at most `rows`."""

    segments: int
    rows: int

    def by_shard(self, shards: int) -> Numbers:
        """The most ids that each shard can get: the rows of every segment that it overlaps."""
        lowest = least_hashes(shards) >> 32
        highest = np.append(lowest[1:], np.uint64(2**32)) - 1
        first, last = (each * self.segments >> 32 for each in (lowest, highest))
        return (last - first + 1).astype(np.int64) * self.rows


class Plan(NamedTuple):
    """The geometry that all shards of a stack share, so that one device can read several shards.

    Attributes:
        firsts: Each table's first bucket, followed by the bucket that marks the end of the last
            table. The rest of the index is zeros, and is never read.
    """

    shards: int
    rows: int
    words: int
    firsts: tuple[int, ...]

    @property
    def buckets(self) -> int:
        """The length of the index, which depends on the rows and the number of tables alone."""
        return self.rows // _IDS_PER_BUCKET + len(self.firsts)


def least_hashes(shards: int) -> Keys:
    """The lowest hash of each shard. A hash belongs to shard `(hash >> 32) * shards >> 32`."""
    return ((np.arange(shards, dtype=np.uint64) << 32) + (shards - 1)) // shards << 32


def planned(
    sizes: Numbers, words: int, bounds: Sequence[Bound | None], room: Room, last: Plan | None
) -> Plan:
    """Plans the shards for `sizes`, the counts of ids as [shards, tables].

    It keeps what it can of the `last` plan, since other rows mean that programs compile again, and
    other buckets mean that the whole index is built again.
    """
    needed, rows = int(sizes.sum(axis=1).max()), last.rows if last else 0
    _check_fits(needed, "would have", "Split it over more devices.")
    least = max(needed, 1)
    usual = least if room is Room.NONE else _with_spare(needed, needed // 8)
    if room is not Room.RESERVED:
        rows = rows if least <= rows <= 2 * usual else usual
    elif all(bounds):
        most = int(np.sum([b.by_shard(len(sizes)) for b in bounds if b], axis=0).max())
        _check_fits(most, "with reserve=True would need", "Split it, or pass reserve=False.")
        most = max(most, least)
        rows = rows if most <= rows <= 2 * most else most
    elif rows < least:
        rows = _with_spare(needed, needed)
    firsts = _firsts(sizes.sum(axis=0).tolist(), min(rows, usual) // _IDS_PER_BUCKET)
    plan = Plan(len(sizes), rows, words, firsts)
    if last and last._replace(firsts=firsts) == plan and _is_close(last.firsts, firsts):
        return last
    return plan


def _with_spare(ids: int, spare: int) -> int:
    return min(ids + spare + 64, _format.MAX_ROWS_ON_DEVICE)


def _check_fits(ids: int, needs: str, remedy: str) -> None:
    if ids > _format.MAX_ROWS_ON_DEVICE:
        raise ValueError(
            f"A frozen table {needs} {ids:,} ids on a device, but one holds at most "
            f"{_format.MAX_ROWS_ON_DEVICE:,}. {remedy}"
        )


def _firsts(sizes: list[int], buckets: int) -> tuple[int, ...]:
    """Divides `buckets` among the tables in proportion to their sizes, and gives each one more."""
    befores, total = itertools.accumulate(sizes, initial=0), max(sum(sizes), 1)
    return tuple(before * buckets // total + n for n, before in enumerate(befores))


def _is_close(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether the `old` buckets will do: no table is crowded in them, and they are not too many."""
    if len(old) != len(new) or old[-1] > 2 * new[-1]:
        return False
    return bool((np.diff(new) <= np.diff(old) * 9 // 8 + 1).all())
