"""Orders the ids of one shard of a frozen table, and builds its versions on the host."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from jzch._base import _format
from jzch._base._buffers import aligned
from jzch._storage._heads import Numbers, Words
from jzch._storage._records import Keys
from jzch.serving._buffer_pool import PooledBuffer, copying
from jzch.serving._plan import Plan

_TAGS = _format.BUCKET_ENTRIES
_TAG_MASKS = (np.tri(_TAGS + 1, _TAGS, -1, np.uint8) * np.uint8(255)).view(np.uint32)
_IN_CACHE = 1 << 15  # How many hashes are processed at once, to stay in the CPU's cache.


class TableChange(NamedTuple):
    """The changes to one table in one shard, in order of hash.

    Attributes:
        gone: The rows that are removed.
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


class Delta(NamedTuple):
    """The changes that turn one version of a shard into the next.

    Attributes:
        gone: The old rows that are removed, in order.
        added: The new rows whose ids the old version lacks, in order.
        targets: The new row of each of the `records`.
        sources: The old row of each new one, or None if no row moves.
        hashes: The hashes of all the new version's ids.
        sizes: How many ids each table has in the new version.
    """

    gone: Numbers
    added: Numbers
    targets: Numbers
    records: Words
    sources: Numbers | None
    hashes: Keys
    sizes: list[int]


class Shard(abc.ABC):
    """The order of a shard's records: table by table, each sorted by hash, and then spare rows.

    Attributes:
        hashes: For each table, the sorted hashes of its ids.
        starts: The first row of each table, and of the spare rows.
    """

    def __init__(self, hashes: Keys, sizes: Sequence[int], plan: Plan) -> None:
        self.starts = np.cumsum([0, *sizes])
        self.hashes = np.split(hashes, self.starts[1:-1])
        self._hashes, self.plan = hashes, plan

    @abc.abstractmethod
    def take(self, rows: Numbers) -> Words:
        """Copies the records in these rows to the host."""

    @abc.abstractmethod
    def changed(self, changes: Sequence[TableChange], plan: Plan) -> Self:
        """Returns the next version, given a change for each table. This version is not changed."""

    @abc.abstractmethod
    def records_on(self, device: Any) -> jax.Array:
        """The records, as [1, rows, words], on one of the shard's devices (None: the default)."""

    @abc.abstractmethod
    def index_on(self, device: Any) -> jax.Array:
        """The index, as [1, buckets, words], on one of the shard's devices (None: the default)."""

    def rows_of(self, table_index: int, hashes: Keys) -> Numbers:
        """The rows of the given hashes. Hashes that the shard does not hold are left out."""
        places, held = self._search(table_index, hashes)
        return places[held]

    def change(self, table_index: int, removed: Keys, hashes: Keys, records: Words) -> TableChange:
        places, held = self._search(table_index, hashes)
        return TableChange(self.rows_of(table_index, removed), places, ~held, hashes, records)

    def replaced(self, change: TableChange) -> Words:
        """The records that a change removes or overwrites."""
        return self.take(np.concatenate([change.gone, change.places[~change.new]]))

    def _delta(self, changes: Sequence[TableChange]) -> Delta:
        joined = TableChange._make(map(np.concatenate, zip(*changes, strict=True)))
        targets = joined.places - np.searchsorted(joined.gone, joined.places)
        targets += np.cumsum(joined.new) - joined.new
        hashes, added, sources = self._hashes, targets[joined.new], None
        if len(joined.gone) or len(added):
            sources = _sources(len(hashes), joined.gone, added)
            hashes = hashes.take(sources) if len(hashes) else np.empty(len(sources), np.uint64)
            hashes[targets] = joined.hashes
        sizes = [len(own) + each.growth for own, each in zip(self.hashes, changes, strict=True)]
        return Delta(joined.gone, added, targets, joined.records, sources, hashes, sizes)

    def _search(self, table_index: int, hashes: Keys) -> tuple[Numbers, npt.NDArray[np.bool_]]:
        """The row that each hash has or would take, and whether the shard holds that hash."""
        own = self.hashes[table_index]
        places = np.searchsorted(own, hashes)
        held = places < len(own)
        held[held] = own[places[held]] == hashes[held]
        return self.starts[table_index] + places, held


class HostShard(Shard):
    """A shard whose records and index are in host memory, which a CPU device shares."""

    def __init__(self, hashes: Keys, sizes: Sequence[int], plan: Plan, last: Shard | None) -> None:
        """`last` is the previous version. Its predecessor's buffer is reused if that is free."""
        super().__init__(hashes, sizes, plan)
        buffer, retired = (
            (last._retired, last._buffer) if isinstance(last, HostShard) else (None, None)
        )
        shape = (plan.rows, plan.words)
        if buffer is None or buffer.is_in_use or buffer.shape != shape:
            buffer = PooledBuffer(shape)
        self.records = buffer.acquire(len(hashes))
        self._buffer: PooledBuffer = buffer
        self._retired: PooledBuffer | None = retired if retired and retired.shape == shape else None
        self._index: Words | None = None

    def put(self, table_index: int, hashes: Keys, records: Words) -> None:
        """Stores the records for some of the shard's hashes, which must be sorted."""
        self.records[
            self.starts[table_index] + np.searchsorted(self.hashes[table_index], hashes)
        ] = records

    def take(self, rows: Numbers) -> Words:
        return self.records.take(rows, axis=0)

    def changed(self, changes: Sequence[TableChange], plan: Plan) -> Self:
        delta = self._delta(changes)
        shard = type(self)(delta.hashes, delta.sizes, plan, self)
        if delta.sources is None and plan == self.plan:
            shard._index = self._index
        with copying(self.records, delta.sources, shard.records[: len(delta.hashes)]):
            shard.index()
        shard.records[delta.targets] = delta.records
        return shard

    def records_on(self, device: Any) -> jax.Array:
        return jax.device_put(self.records[None], device)

    def index_on(self, device: Any) -> jax.Array:
        return jax.device_put(self.index()[None], device)

    def index(self) -> Words:
        if self._index is None:
            plan, firsts = self.plan, self.plan.firsts
            index = aligned((plan.buckets, _format.FROZEN_BUCKET_WORDS), np.uint32, zeros=True)
            index[firsts[-1], _TAGS // 4] = self.starts[-1]
            for table_index, hashes in enumerate(self.hashes):
                own = index[firsts[table_index] : firsts[table_index + 1]]
                _fill_buckets(hashes, plan.shards, self.starts[table_index], own)
            self._index = index
        return self._index


def buckets_of(hashes: Any, shards: Any, buckets: Any) -> Any:
    """Which of its table's buckets each hash picks, as `BucketPlaceOf` in C++. All are uint64."""
    return ((hashes >> 32) * shards & 0xFFFFFFFF) * buckets >> 32


def _fill_buckets(hashes: Keys, shards: int, start: int, index: Words) -> None:
    """Fills one table's buckets, as `_index` in _on_device.py does on a device."""
    counts, tags = np.zeros(len(index), np.int64), np.zeros(len(hashes) + _TAGS, np.uint8)
    for first in range(0, len(hashes), _IN_CACHE):
        block = hashes[first : first + _IN_CACHE]
        buckets = buckets_of(block, np.uint64(shards), np.uint64(len(index))).view(np.int64)
        counts[buckets[0] : buckets[-1] + 1] += np.bincount(buckets - buckets[0])
        tags[first : first + len(block)] = block.astype(np.uint8)
    tags += tags == 0
    starts = np.cumsum(counts) - counts
    windows = sliding_window_view(tags, _TAGS).view(f"V{_TAGS}")[:, 0]
    masks = _TAG_MASKS.take(counts, axis=0, mode="clip")
    index[:, : _TAGS // 4] = windows[starts].view(np.uint32).reshape(masks.shape) & masks
    index[:, _TAGS // 4] = start + starts


def _sources(size: int, gone: Numbers, come: Numbers) -> Numbers:
    """The old row that each new row is copied from, or 0 for the added rows in `come`."""
    stays, stayed = np.ones(size, bool), np.ones(size - len(gone) + len(come), bool)
    stays[gone] = stayed[come] = False
    sources = np.zeros(len(stayed), np.intp)
    sources[stayed] = np.flatnonzero(stays)
    return sources
