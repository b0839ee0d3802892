"""Orders the ids of one shard of a frozen table, and builds its versions on the host."""

import abc
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import numpy.typing as npt

from jzch._base._hashing import hash_ids, hash_key
from jzch._storage._heads import Numbers, Words
from jzch._storage._records import Keys
from jzch.serving import _host_index
from jzch.serving._buffer_pool import PooledBuffer, block_rows, copying, put_rows
from jzch.serving._plan import Plan
from jzch.serving._shifts import Shifts

_IN_CACHE = 1 << 15  # How many ids are hashed at once, to stay in the CPU's cache.


class TableChange(NamedTuple):
    """The changes to one table in one shard, in order of hash.

    Attributes:
        gone, gone_hashes: The rows that are removed, and their hashes.
        places: For each record, the row that it replaces, or that it comes before if it is `new`.
    """

    gone: Numbers
    gone_hashes: Keys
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
        changes: The change to each table.
        gone: The old rows that are removed, in order.
        added: The new rows whose ids the old version lacks, in order.
        targets: For each table, the new rows of its change's records.
        sizes: How many ids each table has in the new version.
    """

    changes: Sequence[TableChange]
    gone: Numbers
    added: Numbers
    targets: list[Numbers]
    sizes: list[int]

    @property
    def moves_rows(self) -> bool:
        return bool(len(self.gone) or len(self.added))


class Shard(abc.ABC):
    """The order of a shard's records: table by table, each sorted by hash, and then spare rows.

    Attributes:
        starts: The first row of each table, and of the spare rows.
        seeds: The seed of each table's hashes.
    """

    def __init__(self, sizes: Sequence[int], plan: Plan, seeds: Keys) -> None:
        self.starts, self.plan, self.seeds = np.cumsum([0, *sizes]), plan, seeds

    @abc.abstractmethod
    def hashes(self) -> list[Keys]:
        """The sorted hashes of each table's ids."""

    @abc.abstractmethod
    def search(self, table_index: int, hashes: Keys) -> tuple[Numbers, npt.NDArray[np.bool_]]:
        """The row that each hash has or would take, and whether the shard holds that hash."""

    @abc.abstractmethod
    def take(self, rows: Numbers) -> Words:
        """Copies the records in these rows to the host."""

    @abc.abstractmethod
    def changed(self, delta: Delta, plan: Plan) -> Self:
        """Returns the next version. This version is not changed."""

    @abc.abstractmethod
    def records_on(self, device: Any) -> jax.Array:
        """The records, as [1, rows, words], on one of the shard's devices (None: the default)."""

    @abc.abstractmethod
    def index_on(self, device: Any) -> jax.Array:
        """The index, as [1, buckets, words], on one of the shard's devices (None: the default)."""

    def change(self, table_index: int, removed: Keys, hashes: Keys, records: Words) -> TableChange:
        """Finds the rows of a table's edits. A removed hash that the shard lacks is left out."""
        gone, was_held = self.search(table_index, removed)
        places, held = self.search(table_index, hashes)
        return TableChange(gone[was_held], removed[was_held], places, ~held, hashes, records)

    def delta(self, changes: Sequence[TableChange]) -> Delta:
        """Joins a change for each table."""
        gone = np.concatenate([each.gone for each in changes])
        places = np.concatenate([each.places for each in changes])
        new = np.concatenate([each.new for each in changes])
        targets = places - np.searchsorted(gone, places) + np.cumsum(new) - new
        by_table = np.split(targets, np.cumsum([len(each.places) for each in changes])[:-1])
        sizes = np.diff(self.starts) + [each.growth for each in changes]
        return Delta(changes, gone, targets[new], by_table, sizes.tolist())


class _Difference(NamedTuple):
    """Where a version's records differ from those of the version before it.

    Attributes:
        before: The `contents` of the buffer of the version before.
        blocks: The blocks in which rows moved.
        rows: The rows that were written.
    """

    before: object
    blocks: Numbers
    rows: Numbers


class HostShard(Shard):
    """A shard whose records and index are in host memory, which a CPU device shares.

    Two buffers take turns to hold the records. A new version is built in the buffer of the version
    before last, if nothing refers to that any more, and only the rows that differ are written.
    """

    index: Words

    def __init__(self, sizes: Sequence[int], plan: Plan, seeds: Keys, last: Shard | None) -> None:
        """Takes a buffer, which the caller fills. `last` is the previous version."""
        super().__init__(sizes, plan, seeds)
        buffer, retired = (
            (last._retired, last._buffer) if isinstance(last, HostShard) else (None, None)
        )
        shape = (plan.rows, plan.words)
        if buffer is None or buffer.is_in_use or buffer.shape != shape:
            buffer = PooledBuffer(shape)
        self._overwrites = buffer.contents
        self.records = buffer.acquire(sum(sizes))
        self._buffer: PooledBuffer = buffer
        self._retired: PooledBuffer | None = retired if retired and retired.shape == shape else None
        self._difference: _Difference | None = None
        self._keys = hash_key(seeds)

    @classmethod
    def of(cls, hashes: Sequence[Keys], plan: Plan, seeds: Keys, last: Shard | None) -> Self:
        """Makes a shard and its index from each table's sorted hashes. Its records are not set."""
        shard = cls(list(map(len, hashes)), plan, seeds, last)
        shard.index = _host_index.built(plan, hashes)
        return shard

    def hashes(self) -> list[Keys]:
        hashes = np.empty(self.starts[-1], np.uint64)
        for table_index, (start, end) in enumerate(itertools.pairwise(self.starts)):
            for first in range(start, end, _IN_CACHE):
                part = slice(first, min(first + _IN_CACHE, end))
                hashes[part] = self._hashes_at(table_index, part)
        return np.split(hashes, self.starts[1:-1])

    def search(self, table_index: int, hashes: Keys) -> tuple[Numbers, npt.NDArray[np.bool_]]:
        if not len(hashes):
            return np.zeros(0, np.int64), np.zeros(0, bool)
        buckets = _host_index.buckets_in(self.plan, table_index, hashes)
        hashes_at = functools.partial(self._hashes_at, table_index)
        return _host_index.search(self.index, buckets, hashes, hashes_at)

    def take(self, rows: Numbers) -> Words:
        return self.records.take(rows, axis=0)

    def changed(self, delta: Delta, plan: Plan) -> Self:
        shard = type(self)(delta.sizes, plan, self.seeds, self)
        new, shifts = shard.records[: shard.starts[-1]], Shifts.of_rows(delta.gone, delta.added)
        moved = shifts.moved_blocks(len(new), block_rows(plan.words))
        blocks, rows = self._lacking(shard, moved)
        gained, lost = self._changed_buckets(delta)
        with copying(self.records, shifts, new, blocks):
            put_rows(new, rows, self.take(rows))
            shard.index = self.index
            if plan == self.plan and delta.moves_rows:
                both = np.concatenate(gained), np.concatenate(lost)
                shard.index = _host_index.shifted(self.index, plan, *both)
        for targets, change in zip(delta.targets, delta.changes, strict=True):
            put_rows(new, targets, change.records)
        if plan != self.plan:
            shard.index = _host_index.built(plan, shard.hashes())
        elif delta.moves_rows:
            for n, buckets in enumerate(map(np.append, gained, lost)):
                _host_index.retag(shard.index, buckets, functools.partial(shard._hashes_at, n))
        shard._difference = _Difference(self._buffer.contents, moved, np.concatenate(delta.targets))
        return shard

    def records_on(self, device: Any) -> jax.Array:
        return jax.device_put(self.records[None], device)

    def index_on(self, device: Any) -> jax.Array:
        return jax.device_put(self.index[None], device)

    def _hashes_at(self, table_index: int, rows: Numbers | slice) -> Keys:
        ids = self.records[:, :2].view(np.uint64)[:, 0][rows]
        return np.asarray(hash_ids(self._keys[table_index], ids))

    def _lacking(self, shard: "HostShard", moved: Numbers) -> tuple[Numbers, Numbers]:
        """The blocks, and the other rows, that the next version's buffer must copy from this one.

        `moved` has the blocks in which the next version moves rows.
        """
        length, step, last = int(shard.starts[-1]), block_rows(self.plan.words), self._difference
        is_copied = np.ones(-(-length // step), bool)
        if last is None or last.before is not shard._overwrites:
            return np.flatnonzero(is_copied), np.zeros(0, np.int64)
        is_copied[:] = False
        is_copied[moved] = is_copied[last.blocks[last.blocks < len(is_copied)]] = True
        rows = last.rows[last.rows < length]
        return np.flatnonzero(is_copied), rows[~is_copied[rows // step]]

    def _changed_buckets(self, delta: Delta) -> tuple[list[Numbers], list[Numbers]]:
        """For each table, the bucket of each id that comes, and the bucket of each id that goes."""
        of = functools.partial(_host_index.buckets_in, self.plan)
        gained = [of(n, each.hashes[each.new]) for n, each in enumerate(delta.changes)]
        return gained, [of(n, each.gone_hashes) for n, each in enumerate(delta.changes)]
