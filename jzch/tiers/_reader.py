"""Finds the ids that a shard lacks, and reads their records from the store, at once or ahead."""

import concurrent.futures
import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt
from jax.sharding import NamedSharding

from jzch._base._contract import Batch
from jzch._storage._table import Table, arrays_of
from jzch.ffi import _fetch
from jzch.ffi._fetch import Places
from jzch.tiers import _programs
from jzch.tiers._cache import Shard
from jzch.tiers._catalog import Entry
from jzch.tiers._record import Bytes
from jzch.tiers._store import Keys, Store


class Search(NamedTuple):
    """The result of looking for a batch's ids in one shard.

    Attributes:
        rows: Each entry's row, as `_programs.probe` gives it.
        hits, misses: How many entries have a row, and how many lack one.
        keys, segments: The key and the segment of each distinct id that lacks a row.
    """

    rows: Places
    hits: int
    misses: int
    keys: Keys
    segments: npt.NDArray[np.int32]


def start_probe(table: Table, batch: Batch) -> jax.Array | None:
    """Queues the probe of a single-device table behind its step, before the table is checked.

    Returns None if the table is on a mesh or cannot be probed. If something is wrong with the
    table, the checks or the later probe raise the error.
    """
    arrays = arrays_of(table)
    if all(isinstance(a, jax.Array) and not isinstance(a.sharding, NamedSharding) for a in arrays):
        with contextlib.suppress(RuntimeError, ValueError):
            return _programs.probe(arrays, batch)
    return None


def search(shard: Shard, batch: Batch, probe: jax.Array | None = None) -> Search:
    """Looks for a batch's ids in a shard. `probe` is the result of `start_probe`, if any."""
    rows = shard.probe(batch) if probe is None else np.asarray(probe)
    hits, misses, keys, segments = _fetch.list_misses(rows, batch)
    return Search(rows, hits, misses, Keys(*keys), segments)


class _Ahead(NamedTuple):
    digest: int
    keys: Keys
    records: "concurrent.futures.Future[Any]"


class Reader:
    """Reads records from the store, either at once or ahead of time on a thread.

    Records that were read ahead are used only if their shard's digest has not changed. In that case
    their ids cannot have entered the cache, so no newer record can have been written back.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "jzch-read-ahead")
        self._ahead: dict[tuple[int, int], _Ahead] = {}

    def start(self, entry: Entry, shard: Shard, batch: Batch) -> None:
        """Starts reading a batch's misses on the thread. Call `wait` before using the store."""
        keys, space = search(shard, batch).keys, entry.spaces[shard.index]
        records = self._thread.submit(self._store._get, space, keys, entry.size)
        self._ahead[space, entry.size] = _Ahead(shard.digest, keys, records)

    def wait(self) -> None:
        if self._ahead:
            concurrent.futures.wait([each.records for each in self._ahead.values()])

    def forget(self) -> None:
        self.wait()
        self._ahead.clear()

    def get(self, entry: Entry, shard: Shard, keys: Keys) -> tuple[Bytes, int, bool]:
        """Returns the records, how many the store had, and whether they were read ahead.

        The record of an id that the store lacks is zeros.
        """
        space = entry.spaces[shard.index]
        ahead = self._ahead.pop((space, entry.size), None)
        if ahead and ahead.digest == shard.digest and _same(ahead.keys, keys):
            found, records = ahead.records.result()
        else:
            ahead, (found, records) = None, self._store._get(space, keys, entry.size)
        return records, int(np.count_nonzero(found)), ahead is not None

    def close(self) -> None:
        self.forget()
        self._thread.shutdown()


def _same(a: Keys, b: Keys) -> bool:
    return np.array_equal(a.ids, b.ids) and np.array_equal(a.table_ids, b.table_ids)
