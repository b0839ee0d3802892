"""Streams the records of a checkpoint's tiered tables into a store or a plain table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xxhash

from jzch._base._contract import TableAndState
from jzch._base._format import Head
from jzch._ops._rows import Rows
from jzch._storage import _heads
from jzch._storage._heads import Words
from jzch._trees import Path, Unpacked, saved_name
from jzch.checkpoint import _record_files
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._origins import Origin
from jzch.checkpoint._places import Folder
from jzch.checkpoint._record_files import Listing
from jzch.checkpoint._tables import Pick, SavedTable, StateRows
from jzch.tiers._snapshot import Block, Refill, Snapshot, key_of


class Restoring:
    """Decides which tables become caches, and fills the store and the tables that were tiered."""

    def __init__(self, items: Mapping[Path, Folder], audit: Audit, tier: Snapshot | None) -> None:
        self._audit, self._tier = audit, tier
        self._run: str | None = None
        self._keys: list[int] = []
        self._listings: dict[Path | None, tuple[Folder, Listing]] = {}
        for item, folder in items.items():
            run, keys, listings = _record_files.read_index(folder)
            self._run, self._keys = self._run or run, self._keys + keys
            self._listings |= {item + at: (folder, listing) for at, listing in listings.items()}
        # The keys of the tables that stay in the store, or None if the store is left as it is.
        self._kept: set[int] | None = None

    def becomes_cache(
        self, origins: Sequence[Origin], picks: Sequence[Pick], like: Unpacked
    ) -> bool:
        cached = [origin for origin in origins if _heads.is_cache(origin.heads)]
        for origin in cached:
            if origin.at not in self._listings:
                raise _record_files.only_cache(origin.label)
            if like.spec is None:
                raise ValueError(
                    f"The table {origin.label!r} is tiered, so `like` needs NNX state with its "
                    "variables, not the pure arrays."
                )
        if self._tier is None or like.spec is None or like.spec.eviction is not None:
            return False
        homes = [_heads.homes(origin.layouts) for origin in origins]
        sizes = (
            _heads.population(origins[n].heads[homes[n][table_index]]) for n, table_index in picks
        )
        pairs = zip(sizes, like.spec.tables, strict=True)
        return bool(cached) or any(size > table_spec.capacity for size, table_spec in pairs)

    def prepare(self, tables: Mapping[SavedTable, bool], shared: bool) -> None:
        """Gives each new cache its key in the store, and checks that the store may be rolled back.

        `tables` maps each table to whether its optimizer state is restored too.
        """
        # A table that was saved before its first fetch looks plain, but its store must be rolled
        # back too. The checkpoint does not say which table that was, so the store is rolled back
        # for it only when all of the checkpoint's tables are restored.
        specs = [table.like.spec for table in tables if not table.to_cache]
        used = {origin.at for table in tables for origin in table.origins}
        uses_all = used >= self._audit.outline.tables.keys()
        rewinds = self._run and uses_all and any(spec and spec.eviction is None for spec in specs)
        caches = [table for table in tables if table.to_cache]
        if self._tier is None or not (caches or rewinds):
            return
        self._tier.check_roll_back(self._run)
        self._kept = set(self._keys if rewinds else self._tier.keys)
        given: set[int] = set()
        for table in caches:
            given.add(key := _key_for(table, given))
            kind, new = f"{self._run} {table.like.arrays.rows} {tables[table]}", table.move.heads
            digest = xxhash.xxh32_intdigest(kind.encode() + new.tobytes())
            new[:, [Head.TIER, Head.OPTIMIZERS, Head.DIGEST]] = key, 0, digest
            self._kept -= {key, *(int(origin.heads[0, Head.TIER]) for origin in table.origins)}
        if not self._tier.is_empty:  # Verify the record files before the store's data is deleted.
            needed = {origin.at: origin.heads for table in caches for origin in table.origins}
            share = (jax.process_index(), jax.process_count()) if shared else (0, 1)
            for at in needed.keys() & self._listings.keys():
                folder, listing = self._listings[at]
                for shard in range(share[0], listing.shards, share[1]):
                    for _ in listing.read(folder, shard, needed[at]):
                        pass

    def make_room(self, shared: bool, new: Sequence[Words | None]) -> None:
        """Rolls the store back, if `prepare` found that it must change.

        `new` has the heads of each table that is kept from `like`, or None for an abstract one.
        """
        if self._tier is None or self._kept is None:
            return
        if new:  # Records that the store has of such tables were written after the checkpoint.
            own = {int(heads[0, Head.TIER]) for heads in new if heads is not None}
            self._kept &= {*self._keys, *own}
        self._tier.roll_back(self._run, self._kept, shared)
        if new:
            self._tier.expect_new_tables()

    def fill(
        self, table: SavedTable, stored: TableAndState, state: StateRows | None
    ) -> TableAndState:
        """Puts a table's saved records into the table, or into the store if it becomes a cache."""
        with jax.set_mesh(None):
            refill = Refill(table.label, stored)
            numbers = range(len(table.origins))
            blocks = (block for n in numbers for block in self._blocks(table, n, refill, state))
            if self._tier is None or not table.to_cache:
                return refill.into_table(blocks)
            self._tier.store(refill, blocks)
            return stored

    def _blocks(
        self, table: SavedTable, n: int, refill: Refill, state: StateRows | None
    ) -> Iterator[Rows | Block]:
        """Yields the blocks of records that come from the table's n-th origin."""
        origin, (first, stop) = table.origins[n], table.firsts[n : n + 2]
        if origin.at not in self._listings:
            yield from table.rehashed_rows(state, range(first, stop))
            return
        folder, listing = self._listings[origin.at]
        shards: Any = range(listing.shards)
        # Segments keep their ids, so the files that hold only other processes' ids are skipped.
        if (table.move.rehashed < 0).all():
            wanted = table.move.sources.reshape(refill.shards, -1)[refill.local]
            wanted = wanted[(first <= wanted) & (wanted < stop)] - first
            shards = np.unique(wanted // (len(origin.heads) // listing.shards)).tolist()
        new_indices = np.full(len(origin.layouts), -1)
        for new, pick in enumerate(table.picks):
            if pick.origin == n:
                new_indices[pick.table_index] = new
        weights: Any = origin.arrays["weights"]
        has_state = state is not None and state.arrays[n] is not None
        for shard in shards:
            for block in listing.read(folder, shard, origin.heads):
                yield refill.adapted(block, new_indices, weights.dtype, has_state)


def _key_for(table: SavedTable, taken: set[int]) -> int:
    """Returns a cache's key in the store: the saved key, if its path and tables are unchanged."""
    origin, *others = table.origins
    is_same = not others and len(table.picks) == len(origin.layouts)
    is_same &= f".{saved_name(origin.at or ())}".endswith(f".{table.name}")
    key = (is_same and int(origin.heads[0, Head.TIER])) or key_of(table.name)
    while key in taken:
        key = key_of(str(key))
    return key
