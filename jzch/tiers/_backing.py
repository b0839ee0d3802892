"""A tier's store, and what the tier remembers of it."""

import contextlib
from collections.abc import Iterator

import jax

from jzch._base import _hosts
from jzch._ops import _stream
from jzch._ops._rows import Rows
from jzch.tiers._cache import Cache, Shard
from jzch.tiers._catalog import Catalog
from jzch.tiers._reader import Reader
from jzch.tiers._record import Block
from jzch.tiers._residency import Residency
from jzch.tiers._store import Store


class Backing:
    def __init__(self, store: Store) -> None:
        self.catalog, self.reader = Catalog(store), Reader(store)
        self.residencies: dict[tuple[int, ...], Residency] = {}

    @contextlib.contextmanager
    def working(self, shared: bool = False) -> Iterator[None]:
        """A context for work on the local shards and the store. It waits for any read-ahead."""
        self.reader.wait()
        with _hosts.together(shared, "The tier"), jax.set_mesh(None):
            yield

    def forget(self) -> None:
        self.reader.forget()
        self.residencies.clear()

    def rows(self, cache: Cache, vectors: bool) -> Iterator[Rows]:
        """Yields the row of every id in this process's shards once, from the cache or the store."""
        for shard in cache.shards:
            yield from _stream.held_rows(shard.copies[0], vectors=vectors)
            for block in self.stored(cache, shard):
                yield cache.form.unpack(block, len(block.records))

    def stored(self, cache: Cache, shard: Shard) -> Iterator[Block]:
        """Yields a shard's records that only the store has. Its copy of a cached id is stale."""
        (entry,) = self.catalog.entries({0: cache}).values()
        for block in self.catalog.scan(entry, cache, shard):
            yield block.pick(shard.lacks(block.keys))
