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
    """What a shard has of a batch.

    Attributes:
        rows: As `_programs.probe` gives them.
        hits, misses: How many entries have a row, and how many lack one.
        keys, segments: Of the distinct ids that lack one.
    """

    rows: Places
    hits: int
    misses: int
    keys: Keys
    segments: npt.NDArray[np.int32]


def start_probe(table: Table, batch: Batch) -> jax.Array | None:
    """Queues the probe of a table on one device behind its step, before the table is checked.

    A table that it cannot take gives None. The checks, or the probe after them, then say why.
    """
    arrays = arrays_of(table)
    if all(isinstance(a, jax.Array) and not isinstance(a.sharding, NamedSharding) for a in arrays):
        with contextlib.suppress(RuntimeError, ValueError):
            return _programs.probe(arrays, batch)
    return None


def search(shard: Shard, batch: Batch, probe: jax.Array | None = None) -> Search:
    """`probe` is what `start_probe` gave for this batch."""
    rows = shard.probe(batch) if probe is None else np.asarray(probe)
    hits, misses, keys, segments = _fetch.list_misses(rows, batch)
    return Search(rows, hits, misses, Keys(*keys), segments)


class _Ahead(NamedTuple):
    digest: int
    keys: Keys
    records: "concurrent.futures.Future[Any]"


class Reader:
    """A record that was read ahead is used only while its shard keeps the digest that it had.

    Until then the id cannot have entered the cache, so it cannot have been written back.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "jzch-read-ahead")
        self._ahead: dict[tuple[int, int], _Ahead] = {}

    def start(self, entry: Entry, shard: Shard, batch: Batch) -> None:
        """Reads on the thread. Call `wait` before any other use of the store."""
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
        """The records, zeros for a new id; how many were stored; whether they were read ahead."""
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
