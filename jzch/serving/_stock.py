"""Builds one shard of a frozen table on the host, and its next version."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from jzch._base import _format
from jzch._storage._heads import Numbers, Words
from jzch._storage._records import Keys

IDS_ON_SHELF = 4
_TAGS = _format.BUCKET_ENTRIES
_TAG_MASKS = (np.tri(_TAGS + 1, _TAGS, -1, np.uint8) * np.uint8(255)).view(np.uint32)
_IN_CACHE = 1 << 15  # Hashes that are worked on at once.
_ALIGNMENT = 64  # With which a CPU device takes an array without a copy.


class Change(NamedTuple):
    """To one member: hashes that go, and those that get these records. Both are in order."""

    removed: Keys
    hashes: Keys
    records: Words


class Stock:
    """The records of a shard: each member's in turn, in order of hash, and then spare rows.

    Attributes:
        hashes: Of each member's ids, in order.
        starts: The first row of each member, and of the spare rows.
    """

    def __init__(self, hashes: Sequence[Keys], rows: int, words: int, shards: int) -> None:
        self.hashes, self._shards = hashes, shards
        self.starts = np.cumsum([0, *map(len, hashes)])
        self.records: Words = _aligned((rows, words))
        self._shelving: tuple[Words, Numbers] | None = None

    def put(self, member: int, hashes: Keys, records: Words) -> None:
        """Stores the records of some of its hashes, which are in order."""
        self.records[self.starts[member] + np.searchsorted(self.hashes[member], hashes)] = records

    def rows_of(self, member: int, hashes: Keys) -> Numbers:
        """-1 for a hash that it lacks."""
        own = self.hashes[member]
        places = np.searchsorted(own, hashes)
        held = places < len(own)
        held[held] = own[places[held]] == hashes[held]
        return np.where(held, self.starts[member] + places, -1)

    def changed(self, changes: Sequence[Change], rows: int) -> "Stock":
        """A new stock with so many rows. Readers of this one see no change."""
        hashes: list[Keys] = []
        gone, come = [], []
        for member, (own, change) in enumerate(zip(self.hashes, changes, strict=True)):
            gone.append(self.rows_of(member, change.removed))
            new = change.hashes[self.rows_of(member, change.hashes) < 0]
            own = np.delete(own, gone[-1] - self.starts[member]) if len(gone[-1]) else own
            places = np.searchsorted(own, new)
            come.append(sum(each.size for each in hashes) + places + np.arange(len(new)))
            hashes.append(np.insert(own, places, new) if len(new) else own)
        stock = Stock(hashes, rows, self.records.shape[1], self._shards)
        _copy_runs(
            self.records[: self.starts[-1]], stock.records, *map(np.concatenate, (gone, come))
        )
        for member, change in enumerate(changes):
            stock.put(member, change.hashes, change.records)
        if rows == len(self.records) and not any(map(len, gone + come)):
            stock._shelving = self._shelving
        return stock

    def shelving(self) -> tuple[Words, Numbers]:
        """The index, whose length depends on the rows alone; and each member's first shelf."""
        if self._shelving is None:
            total = len(self.records) // IDS_ON_SHELF
            firsts = self.starts * total // max(self.starts[-1], 1) + np.arange(len(self.starts))
            index = _aligned((total + len(self.starts), _format.SHELF_WORDS))
            index[firsts[-1] :, _TAGS // 4] = self.starts[-1]
            for member, hashes in enumerate(self.hashes):
                own = index[firsts[member] : firsts[member + 1]]
                _shelve(hashes, self._shards, self.starts[member], own)
            self._shelving = index, firsts
        return self._shelving


def shard_of(hashes: Keys, shards: int) -> npt.NDArray[Any]:
    return (hashes >> 32) * np.uint64(shards) >> 32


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


def _copy_runs(old: Words, new: Words, gone: Numbers, come: Numbers) -> None:
    """Copies the rows of `old` that are not `gone` to those of `new` that do not `come`."""
    # A run ends at either. Both are counted in rows that stay.
    leaving, entering = gone - np.arange(len(gone)), come - np.arange(len(come))
    edges = np.unique(np.concatenate([[0, len(old) - len(gone)], leaving, entering]))
    sources, targets = (edges + np.searchsorted(e, edges, "right") for e in (leaving, entering))
    runs = np.stack([sources[:-1], targets[:-1], np.diff(edges)], 1) * old.shape[1]
    source, target = old.reshape(-1).data, new.reshape(-1).data
    for here, there, length in zip(*runs.T.tolist(), strict=True):
        target[there : there + length] = source[here : here + length]


def _aligned(shape: tuple[int, ...]) -> npt.NDArray[Any]:
    words = np.zeros(math.prod(shape) + _ALIGNMENT // 4, np.uint32)
    skipped = -words.ctypes.data % _ALIGNMENT // 4
    return words[skipped : skipped + math.prod(shape)].reshape(shape)
