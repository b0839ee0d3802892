"""Moves rows between tables and a store."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
import numpy as np
import numpy.typing as npt

from jzch._base import _hosts, _signals
from jzch._base._contract import Batch, TableAndState
from jzch._inputs._padding import round_up
from jzch._ops import _ordering
from jzch._ops._inspect import Stats
from jzch._storage._table import Table, arrays_of, check_table
from jzch.ffi import _fetch
from jzch.tiers import _copy, _reader
from jzch.tiers._backing import Backing
from jzch.tiers._cache import Cache, Shard
from jzch.tiers._catalog import Entry
from jzch.tiers._reader import Search
from jzch.tiers._record import Block
from jzch.tiers._residency import Residency
from jzch.tiers._store import Keys, Store
from jzch.tiers._swap import Swap
from jzch.tiers._targets import Targets

_Batch = TypeVar("_Batch")
_COUNTS = ("hits", "misses", "loaded", "read_ahead", "written")


class Tier:
    """Makes tables the caches of a store, which holds any number of further ids.

    Training gives the same bits as with a table that holds every id. Call the methods outside
    `jit`, from one thread, and in every process. Used as a context manager, a tier closes its store
    on exit.

    Args:
        store: A `HostStore` or a `DiskStore`. One store can serve all the tables of a model.

    Examples:
        >>> table = jzch.Table.create(100, 2, eviction=None)
        >>> with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        ...     for ids in jzch.ids(np.arange(1_000).reshape(50, 20)):
        ...         table, _ = tier.fetch(table, None, ids)
        ...         table = jzch.insert(table, ids, np.ones((20, 2)))
        ...     print(len(tier.items(table)[0]), jzch.stats(table).size < 1_000)
        1000 True
    """

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise TypeError(
                f"A Tier needs jzch.tiers.HostStore() or jzch.tiers.DiskStore(path), not {store!r}."
            )
        _fetch.require()  # Otherwise a missing library would fail the first fetch half way.
        self._backing = Backing(store)
        self._catalog, self._reader = self._backing.catalog, self._backing.reader
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._upcoming: Any = None

    def fetch(self, table: Any, opt_state: Any, ids: Any) -> tuple[Any, Any]:
        """Gives each of these ids a row, and writes the rows that they displace back to the store.

        `fetch` donates the table and its state, so use the ones that it returns. If it raises, the
        arguments are still valid. A Ctrl-C that comes too late to keep them valid is raised after
        `fetch` returns.

        Once a table is a cache, a write to an id that was not fetched is an error. A lookup of such
        an id is an error with the native kernels on one CPU device, and gives NaN elsewhere.

        Args:
            table: A Table with `eviction=None`, a tree of parameters, or an NNX model.
            opt_state: Any pytree that holds the tables' optimizer state, or an `nnx.Optimizer`.
                Pass None only if the tables have no optimizer, as in serving.
            ids: All the ids that the next step uses, from all processes, as `Ids`, `Bags` or a list
                of them. For several tables, pass a `jzch.batch`, or a dict of ids by name. A name
                is any run of consecutive keys in a table's path, or a table or feature of a
                collection. Items that hold no ids are ignored.

        Returns:
            The updated `table` and `opt_state`, with the tables marked as caches. NNX objects
            change in place.
        """
        targets = Targets(table, opt_state, "tier.fetch")
        batches, upcoming = self._batches(targets, ids)
        counts = dict.fromkeys(_COUNTS, 0)
        with self._backing.working(targets.shared):
            probes = {i: _reader.start_probe(targets.tables[i], batches[i]) for i in batches}
            caches = {i: Cache(targets.names[i], targets.stored(i)) for i in batches}
            before = self._catalog.entries(caches)
            entries, swaps = self._catalog.successors(before, caches), []
            for i, cache in caches.items():
                searches = [_search(each, batches[i], counts, probes[i]) for each in cache.shards]
                entries[i], planned = self._plan(
                    cache, targets.tables[i].capacity, before[i], entries[i], searches, counts
                )
                swaps += planned
        if targets.shared and not all(cache.key for cache in caches.values()):
            self._catalog.agree_on_run()
        deferral = _signals.Deferral(
            "Finishing a write to the store first. Ctrl-C again abandons it."
        )
        try:
            deferral.start()
            with _hosts.together(targets.shared, "The tier"):
                if swaps:
                    self._catalog.commit([swap.change for swap in swaps], before, entries, caches)
            deferral.insist()  # An interrupt would now leave the caller with only donated arrays.
            self._catalog.claim(entries.values())
            with jax.set_mesh(None):
                for swap in swaps:
                    swap.apply()
                self._read_ahead(caches, entries, upcoming)
                results = {i: cache.join() for i, cache in caches.items()}
            self._catalog.settle(entries.values())
            counts["written"] = sum(len(swap.change.records) for swap in swaps)
            for name, count in counts.items():
                self._counts[name] += count
            return targets.updated(results)
        finally:
            _ = [*deferral.release]

    def read(self, table: Any, ids: Any) -> Any:
        """The read-only form of `fetch`: it changes neither the cache nor the store.

        Args:
            table, ids: As in `fetch`.

        Returns:
            New parameters, or a new model, in which each named table is a small read-only copy of
            these ids' rows. Its size depends only on the shapes of `ids`.
        """
        targets = Targets(table, None, "tier.read")
        batches, upcoming = self._batches(targets, ids)
        with self._backing.working(targets.shared):
            caches = {i: Cache(targets.names[i], targets.stored(i)) for i in batches}
            entries = self._catalog.entries(caches)
            blocks = {i: self._gather(caches[i], entries[i], batches[i]) for i in caches}
            self._read_ahead(caches, entries, upcoming)
        with jax.set_mesh(None):
            copies = {
                i: _copy.small_table(
                    caches[i], targets.tables[i]._spec, targets.sizes(i, ids), blocks[i]
                )
                for i in caches
            }
        return targets.copy_with(copies)

    def read_ahead(
        self, batches: Iterable[_Batch], ids: Callable[[_Batch], Any] | None = None
    ) -> Iterator[_Batch]:
        """Yields the batches, so that the store is read one batch ahead.

        While a batch is current, `fetch` or `read` starts to read the next batch's records from the
        store, on a thread.

        Args:
            batches: Any iterable. It is read one batch ahead.
            ids: A function from a batch to the `ids` for `fetch`. By default the batch is the ids.
        """
        items, end = iter(batches), object()
        current: Any = next(items, end)
        while current is not end:
            try:
                following: Any = next(items, end)
            except Exception:
                yield current  # The caller gets the current batch before the error.
                raise
            try:
                if following is not end:
                    self._upcoming = following if ids is None else ids(following)
                yield current
            finally:
                self._upcoming = None
            current = following

    def items(self, table: Table) -> tuple[npt.NDArray[np.uint64], npt.NDArray[Any]]:
        """Like `jzch.items`, but returns the ids and vectors in both `table` and the store.

        Each process gets the ids of its own shards.
        """
        table = check_table(table, "tier.items")
        table_index = table._spec.table_index("tier.items")
        with self._backing.working():
            cache = Cache("table", TableAndState(arrays_of(table)))
            read = functools.partial(self._backing.rows, cache)
            return _ordering.streamed(read, table_index, table.features, table.dtype)

    def stats(self) -> Stats:
        """This process's counts so far, as a dict whose keys are also attributes.

        `hits` and `misses` count the requested ids, with repeats, that the cache had and lacked.
        `hit_rate` is the share of hits. `loaded` counts the records read from the store, and
        `read_ahead` those of them that were read ahead. `written` counts the records written to the
        store.
        """
        asked = self._counts["hits"] + self._counts["misses"]
        return Stats(self._counts, hit_rate=self._counts["hits"] / max(asked, 1))

    def clear(self) -> None:
        """Deletes everything in the store. Tables that were its caches can then not be used."""
        self._backing.forget()
        self._catalog.clear()

    def close(self) -> None:
        """Closes the store."""
        self._reader.close()
        self._catalog.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _batches(self, targets: Targets, ids: Any) -> tuple[dict[int, Batch], dict[int, Batch]]:
        batches = targets.batches(ids)
        try:
            return batches, {} if self._upcoming is None else targets.batches(self._upcoming)
        except (TypeError, ValueError) as error:
            raise type(error)(
                "read_ahead cannot find the ids of the next batch. Give it ids=, a function from a "
                f"batch to what tier.fetch takes. {error}"
            ) from None

    def _load(self, entry: Entry, shard: Shard, keys: Keys, keep_state: bool, counts: Any) -> Block:
        records, loaded, ahead = self._reader.get(entry, shard, keys)
        counts["loaded"] += loaded
        counts["read_ahead"] += loaded * ahead
        return Block(keys, records if keep_state else shard.form.without_state(records))

    def _gather(self, cache: Cache, entry: Entry, batch: Batch) -> list[Block]:
        """The records of a batch's ids in this process, without their state."""
        blocks = []
        for shard in cache.shards:
            search = _search(shard, batch, self._counts)
            rows = np.unique(search.rows[search.rows >= 0])
            blocks.append(shard.take(rows, round_up(len(rows)))())
            blocks.append(self._load(entry, shard, search.keys, False, self._counts))
        return blocks

    def _plan(
        self,
        cache: Cache,
        capacity: int,
        before: Entry,
        entry: Entry,
        searches: list[Search],
        counts: Any,
    ) -> tuple[Entry, list[Swap]]:
        """The swaps that bring a batch in, and the table's entry with their digests."""
        swaps, digests, renewed = [], list(entry.digests), entry.space != before.space
        for shard, search in zip(cache.shards, searches, strict=True):
            place = entry.key, shard.index, shard.segments, shard.rows
            residency = self._backing.residencies.get(place)
            if not cache.key or residency is None or residency.digest != shard.digest:
                residency = self._backing.residencies[place] = Residency(
                    shard.in_use(), shard.digest
                )
            residency.begin(search.rows)
            if search.misses or renewed or not cache.key:
                read = functools.partial(
                    self._load, before, shard, search.keys, not renewed, counts
                )
                swaps.append(Swap(cache, entry, shard, residency, search, read, capacity))
                digests[shard.index] = [swaps[-1].digest, shard.digest]
        return entry._replace(digests=digests), swaps

    def _read_ahead(
        self,
        caches: Mapping[int, Cache],
        entries: Mapping[int, Entry],
        batches: Mapping[int, Batch],
    ) -> None:
        for i in batches.keys() & caches.keys():
            for shard in caches[i].shards:
                self._reader.start(entries[i], shard, batches[i])


def _search(shard: Shard, batch: Batch, counts: Any, probe: jax.Array | None = None) -> Search:
    search = _reader.search(shard, batch, probe)
    counts["hits"] += search.hits
    counts["misses"] += search.misses
    return search
