"""One shard's part in a fetch. Planning it changes neither the cache nor the store."""

from collections.abc import Callable

import numpy as np
import xxhash

from jzch._inputs._padding import round_up
from jzch.tiers._cache import Cache, Shard
from jzch.tiers._catalog import NO_KEYS, Entry
from jzch.tiers._reader import Search
from jzch.tiers._record import Block, pick
from jzch.tiers._residency import Residency
from jzch.tiers._store import Change
from jzch.tiers._transfer import VersionStamp


class Swap:
    """The ids that enter a shard, and the ids that leave it to make room.

    Attributes:
        change: What must be written to the store before the swap is applied.
        digest: The shard's digest after the swap.
    """

    def __init__(
        self,
        cache: Cache,
        entry: Entry,
        shard: Shard,
        residency: Residency,
        found: Search,
        read: Callable[[], Block],
        capacity: int,
    ) -> None:
        """`read` gives the records of the ids that were not found."""
        self._shard, self._residency = shard, residency
        self._key = entry.key
        # Optimizer state that was not given to this fetch does not move with the rows, so it must
        # be refused afterwards. The exception is a state that cannot have taken a step yet.
        self._unlinks = cache.rule >= 0 or cache.version > 0

        rows = residency.victims(shard.heads, found.segments)
        if rows is None:
            raise _too_large(cache, capacity, shard, found)
        taken = shard.take(rows, round_up(len(found.segments))) if len(rows) else None
        self._coming = coming = read()  # This overlaps with the device's copy of the victims.
        leaving = taken() if taken else Block(NO_KEYS, coming.records[:0])
        self._leaving = leaving.keys
        stays = shard.form.has_vector(leaving.records)
        kept, gone = leaving, NO_KEYS
        if np.count_nonzero(stays) < len(stays):
            kept, gone = leaving.pick(stays), pick(leaving.keys, ~stays)
        self.change = Change(entry.spaces[shard.index], *kept, gone)

        digest = xxhash.xxh3_64(seed=shard.digest)
        for array in (*coming.keys, *leaving.keys, leaving.records):
            digest.update(array.data)
        self.digest = digest.intdigest() % 2**32

    def apply(self) -> None:
        version_stamp = VersionStamp(self._key, self.digest, (self.digest | 1) * self._unlinks)
        self._residency.finish(
            self._shard.swap(self._leaving, self._coming, version_stamp), self.digest
        )
        self._shard.digest = self.digest


def _too_large(cache: Cache, capacity: int, shard: Shard, found: Search) -> ValueError:
    segments = np.concatenate(
        [np.unique(found.rows[found.rows >= 0]) // shard.rows, found.segments]
    )
    return ValueError(
        f"The batch is too large for the cache {cache.name!r}, of capacity {capacity:,}: "
        f"{len(segments):,} distinct ids{' on one shard' * (cache.count > 1)}, of which "
        f"{np.bincount(segments).max():,} fall in one segment of {shard.rows:,} rows. Nothing was "
        "changed. Fetch fewer ids at a time, or give the table a capacity that holds a batch."
    )
