"""Builds one shard of a frozen table on the host, and its next version."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from jzch._base import _format
from jzch._storage._heads import Numbers, Words
from jzch._storage._records import Keys
from jzch.serving._loans import Memory, aligned, copying

IDS_ON_SHELF = 4
_TAGS = _format.BUCKET_ENTRIES
_TAG_MASKS = (np.tri(_TAGS + 1, _TAGS, -1, np.uint8) * np.uint8(255)).view(np.uint32)
_IN_CACHE = 1 << 15  # Hashes that are worked on at once.


class Plan(NamedTuple):
    """What all the shards of a table have in common. One device may read several by it.

    Attributes:
        sizes: How many ids each member has in all.
    """

    shards: int
    rows: int
    words: int
    sizes: tuple[int, ...]

    def firsts(self) -> list[int]:
        """Each member's first shelf, and the one after them all."""
        shelves, total = self.rows // IDS_ON_SHELF, max(sum(self.sizes), 1)
        befores = itertools.accumulate(self.sizes, initial=0)
        return [before * shelves // total + n for n, before in enumerate(befores)]


class Revision(NamedTuple):
    """To one member of a stock, in order of hash.

    Attributes:
        gone: The rows that go.
        places: For each record, the row that it replaces, or that it comes before if it is `new`.
    """

    gone: Numbers
    places: Numbers
    new: npt.NDArray[np.bool_]
    hashes: Keys
    records: Words

    @property
    def growth(self) -> int:
        return int(self.new.sum()) - len(self.gone)


class Stock:
    """The records of a shard: each member's in turn, in order of hash, and then spare rows.

    Attributes:
        hashes: Of each member's ids, in order.
        starts: The first row of each member, and of the spare rows.
    """

    def __init__(
        self, hashes: Keys, sizes: Sequence[int], plan: Plan, last: "Stock | None"
    ) -> None:
        """`last` is the version before, whose own predecessor's memory it takes if that is free."""
        self.starts = np.cumsum([0, *sizes])
        self.hashes = np.split(hashes, self.starts[1:-1])
        memory, shape = last._retired if last else None, (plan.rows, plan.words)
        if memory is None or memory.is_lent or memory.shape != shape:
            memory = Memory(shape)
        self.records = memory.lend(len(hashes))
        self._hashes, self._memory, self.plan = hashes, memory, plan
        retired = last._memory if last else None
        self._retired: Memory | None = retired if retired and retired.shape == shape else None
        self._index: Words | None = None

    def put(self, member: int, hashes: Keys, records: Words) -> None:
        """Stores the records of some of its hashes, which are in order."""
        self.records[self.starts[member] + np.searchsorted(self.hashes[member], hashes)] = records

    def rows_of(self, member: int, hashes: Keys) -> Numbers:
        """Of the hashes that it holds."""
        places, held = self._search(member, hashes)
        return places[held]

    def change(self, member: int, removed: Keys, hashes: Keys, records: Words) -> Revision:
        places, held = self._search(member, hashes)
        return Revision(self.rows_of(member, removed), places, ~held, hashes, records)

    def replaced(self, change: Revision) -> Words:
        """The records that a change removes or overwrites."""
        return self.records.take(np.concatenate([change.gone, change.places[~change.new]]), axis=0)

    def changed(self, changes: Sequence[Revision], plan: Plan) -> "Stock":
        """A new stock. Readers of this one see no change."""
        whole = Revision._make(map(np.concatenate, zip(*changes, strict=True)))
        targets = whole.places - np.searchsorted(whole.gone, whole.places)
        targets += np.cumsum(whole.new) - whole.new
        hashes, sources = self._hashes, None
        if len(whole.gone) or whole.new.any():
            sources = _sources(len(hashes), whole.gone, targets[whole.new])
            hashes = hashes.take(sources) if len(hashes) else np.empty(len(sources), np.uint64)
            hashes[targets] = whole.hashes
        sizes = [len(own) + each.growth for own, each in zip(self.hashes, changes, strict=True)]
        stock = Stock(hashes, sizes, plan, self)
        if sources is None and plan == self.plan:
            stock._index = self._index
        with copying(self.records, sources, stock.records[: len(hashes)]):
            stock.index()
        stock.records[targets] = whole.records
        return stock

    def index(self) -> Words:
        """Its length depends on the rows and the number of members alone."""
        if self._index is None:
            plan, firsts = self.plan, self.plan.firsts()
            index = aligned((plan.rows // IDS_ON_SHELF + len(firsts), _format.SHELF_WORDS))
            index[firsts[-1] :, _TAGS // 4] = self.starts[-1]
            for member, hashes in enumerate(self.hashes):
                own = index[firsts[member] : firsts[member + 1]]
                _shelve(hashes, plan.shards, self.starts[member], own)
            self._index = index
        return self._index

    def _search(self, member: int, hashes: Keys) -> tuple[Numbers, npt.NDArray[np.bool_]]:
        """The row that each hash has or would take, and whether it has it."""
        own = self.hashes[member]
        places = np.searchsorted(own, hashes)
        held = places < len(own)
        held[held] = own[places[held]] == hashes[held]
        return self.starts[member] + places, held


def least_hashes(shards: int) -> Keys:
    """Of each shard. That of a hash is `(hash >> 32) * shards >> 32`."""
    return ((np.arange(shards, dtype=np.uint64) << 32) + (shards - 1)) // shards << 32


def _shelve(hashes: Keys, shards: int, start: int, index: Words) -> None:
    """Fills one member's shelves, as `ShelvingOf` in C++ will find them."""
    counts, tags = np.zeros(len(index), np.int64), np.zeros(len(hashes) + _TAGS, np.uint8)
    for first in range(0, len(hashes), _IN_CACHE):
        block = hashes[first : first + _IN_CACHE]
        spread = (block >> 32) * np.uint64(shards) & 0xFFFFFFFF
        shelves = (spread * np.uint64(len(index)) >> 32).view(np.int64)
        counts[shelves[0] : shelves[-1] + 1] += np.bincount(shelves - shelves[0])
        tags[first : first + len(block)] = block.astype(np.uint8)
    tags += tags == 0
    starts = np.cumsum(counts) - counts
    windows = sliding_window_view(tags, _TAGS).view(f"V{_TAGS}")[:, 0]
    masks = _TAG_MASKS.take(counts, axis=0, mode="clip")
    index[:, : _TAGS // 4] = windows[starts].view(np.uint32).reshape(masks.shape) & masks
    index[:, _TAGS // 4] = start + starts


def _sources(size: int, gone: Numbers, come: Numbers) -> Numbers:
    """The old row of each new one; 0 for those that `come`."""
    stays, stayed = np.ones(size, bool), np.ones(size - len(gone) + len(come), bool)
    stays[gone] = stayed[come] = False
    sources = np.zeros(len(stayed), np.intp)
    sources[stayed] = np.flatnonzero(stays)
    return sources
