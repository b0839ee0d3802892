"""The interface through which checkpoints and serving read a tier's ids, and restore them."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from jzch._base import _hosts
from jzch._base._contract import TableAndState
from jzch._ops import _stream
from jzch._ops._rows import Rows
from jzch.tiers._cache import Cache, Shard
from jzch.tiers._catalog import key_of
from jzch.tiers._record import Block, Form
from jzch.tiers._store import Keys
from jzch.tiers._tier import Tier

__all__ = ["Block", "Contents", "Form", "Keys", "Refill", "Snapshot", "key_of", "snapshot_of"]


class Contents:
    """Every id of one tiered table. The constructor checks that the table fits the store.

    Attributes:
        shards: The number of the table's shards, over all processes.
        record_bytes: The size of an id's record.
    """

    def __init__(self, tier: Tier, name: str, stored: TableAndState) -> None:
        self._backing = tier._backing
        with self._backing.working():
            self._cache = Cache(name, stored)
            self._backing.catalog.entries({0: self._cache})
        self.shards, self.record_bytes = self._cache.count, self._cache.form.size

    def rows(self, vectors: bool) -> Iterator[Rows]:
        """Yields the rows of this process's shards, on the host."""
        blocks = self._backing.rows(self._cache, vectors)
        while True:
            # The context must not span the yield, where the caller's code runs.
            with self._backing.working():
                rows = next(blocks, None)
            if rows is None:
                return
            yield rows

    def parts(self) -> Iterator[tuple[int, Iterator[Block]]]:
        """Yields the index of each shard that this process saves, with one record for each id.

        Read the records under `Snapshot.reading`.
        """
        cache = self._cache
        for shard in filter(lambda shard: shard.leads, cache.shards):
            cached = map(cache.form.pack, _stream.held_rows(shard.copies[0]))
            yield shard.index, itertools.chain(cached, self._backing.stored(cache, shard))


class Refill:
    """Fills a restored table with its ids, from rows or from records that `adapted` converted.

    Use it under `jax.set_mesh(None)`.

    Attributes:
        shards: The number of the table's shards.
        local: The indices of this process's shards. Other shards' ids are ignored.
    """

    def __init__(self, name: str, stored: TableAndState) -> None:
        self._cache = cache = Cache(name, stored)
        self.shards, self.local = cache.count, [shard.index for shard in cache.shards]

    def into_table(self, blocks: Iterable[Rows | Block]) -> TableAndState:
        for shard, block in self._routed(blocks):
            shard.put(block)
        return self._cache.join()

    def adapted(self, block: Block, new_indices: Any, dtype: Any, has_state: bool) -> Block:
        """Converts a block of saved records to this table's form.

        Args:
            new_indices: The new index of each saved table; -1 leaves it out.
            dtype: The dtype of the saved vectors.
            has_state: Whether the saved optimizer state fits this table. If not, it is zeroed.
        """
        form, new = self._cache.form, new_indices[block.keys.table_ids]
        block = Block(Keys(block.keys.ids, new.astype(np.uint32)), block.records)
        keys, records = block if (new >= 0).all() else block.pick(new >= 0)
        if dtype != form.dtype:
            vectors, rest = np.split(records, [form.features * dtype.itemsize], axis=1)
            vectors = np.ascontiguousarray(vectors).view(dtype).astype(form.dtype)
            records = np.concatenate([vectors.view(np.uint8), rest], axis=1)
        return Block(keys, records if has_state else form.without_state(records))

    def _routed(self, blocks: Iterable[Rows | Block]) -> Iterator[tuple[Shard, Block]]:
        for block in blocks:
            packed = self._cache.form.pack(block) if isinstance(block, Rows) else block
            if len(packed.records):
                yield from self._cache.route(packed)


class Snapshot:
    """A tier, as a checkpoint sees it."""

    def __init__(self, tier: Tier) -> None:
        self._tier, self._catalog = tier, tier._backing.catalog

    @property
    def run(self) -> str:
        """A random id for the training run."""
        return self._catalog.run

    @property
    def keys(self) -> list[int]:
        """The keys of all the tables that the store has."""
        return self._catalog.keys

    @property
    def is_empty(self) -> bool:
        return self._catalog.is_empty

    def agree_on_run(self) -> None:
        """Gives every process the run id of process 0. All processes must call this."""
        self._catalog.agree_on_run()

    def contents(self, name: str, stored: TableAndState) -> Contents:
        return Contents(self._tier, name, stored)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return self._tier._backing.working()

    def check_roll_back(self, run: str | None) -> None:
        """Raises unless a checkpoint of this run may replace what the store has."""
        self._catalog.check_restore(run)

    def roll_back(self, run: str | None, kept: Collection[int], shared: bool) -> None:
        """Deletes every table in the store whose key is not in `kept`."""
        self._tier._backing.forget()
        if shared:
            self.agree_on_run()
        with _hosts.together(shared, "The checkpoint"), _refilling():
            self._catalog.make_room(run, kept)

    def expect_new_tables(self) -> None:
        """Lets tables that the checkpoint lacked join the store at their first fetch."""
        self._catalog.claim_all()

    def store(self, table: Refill, blocks: Iterable[Rows | Block]) -> None:
        """Adds a table that is to be a cache. Its ids go to the store."""
        with _refilling():
            self._catalog.add(table._cache, table._routed(blocks))


def snapshot_of(tier: object) -> Snapshot | None:
    if tier is not None and not isinstance(tier, Tier):
        raise TypeError(f"tier must be a jzch.tiers.Tier, but is {tier!r}.")
    return None if tier is None else Snapshot(tier)


@contextlib.contextmanager
def _refilling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.add_note(
            "The store was being rolled back, so it no longer fits any table. The checkpoint is as "
            "it was: restore again."
        )
        raise
