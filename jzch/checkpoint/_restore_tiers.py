"""Streams a checkpoint's records out, to a store or to a plain table."""

import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import xxhash

from jzch._base._contract import Held
from jzch._base._format import Head
from jzch._ops._rows import Rows
from jzch._storage import _heads
from jzch._trees import Path, Unpacked, saved_name
from jzch.checkpoint import _record_files
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._stored import Stored
from jzch.checkpoint._tables import SavedTable
from jzch.tiers._snapshot import Block, Refill, Snapshot, key_of


class Restoring:
    """Decides which tables become caches, and fills the store and the tables that were."""

    def __init__(self, folder: pathlib.Path, audit: Audit, tier: Snapshot | None) -> None:
        self._folder, self._audit, self._tier = folder, audit, tier
        self._run, self._keys, self._listings = _record_files.read_index(folder)
        self._kept: set[int] | None = None  # The tables that stay in the store, if it must change.

    def becomes_cache(self, at: Path, like: Unpacked) -> bool:
        heads = self._audit.heads(at)
        if cached := _heads.is_cache(heads):
            if at not in self._listings:
                raise ValueError(
                    f"The checkpoint has only the cache of the tiered table {saved_name(at)!r}, "
                    "and none of its store. Save with jzch.checkpoint.save(path, tree, tier=tier)."
                )
            if like.spec is None:
                raise ValueError(
                    f"The table {saved_name(at)!r} is tiered, so `like` needs NNX state with its "
                    "variables, not the pure arrays."
                )
        if self._tier is None or like.spec is None or like.spec.eviction is not None:
            return False
        sizes = (_heads.population(heads[own]) for own in _heads.homes(self._audit.members(at)))
        return cached or any(n > m.capacity for n, m in zip(sizes, like.spec.members, strict=False))

    def prepare(self, tables: Mapping[SavedTable, bool], shared: bool) -> None:
        """Names the new caches, and checks that the store may give way to the checkpoint.

        `tables` says of each whether its optimizer's state is restored too.
        """
        # A table that was saved before its first fetch is plain, but its store must go back too.
        # Which one it was is not known, so that needs all of the checkpoint's tables.
        specs = [table.like.spec for table in tables if not table.to_cache]
        whole = {table.at for table in tables} == self._audit.outline.tables.keys()
        rewinds = self._run and whole and any(spec and spec.eviction is None for spec in specs)
        caches = [table for table in tables if table.to_cache]
        if self._tier is None or not (caches or rewinds):
            return
        self._tier.check_roll_back(self._run)
        self._kept = set(self._keys if rewinds else self._tier.keys)
        for table in caches:
            heads, new = self._audit.heads(table.at), table.move.heads
            key = int(heads[0, Head.TIER]) or key_of(saved_name(table.at))
            kind = f"{self._run} {table.like.arrays.rows} {tables[table]}"
            digest = xxhash.xxh32_intdigest(kind.encode() + new.tobytes())
            new[:, [Head.TIER, Head.OPTIMIZERS, Head.DIGEST]] = key, 0, digest
            self._kept.discard(key)
            listing = self._listings.get(table.at)
            if listing and not self._tier.is_empty:  # It has something to lose.
                share = (jax.process_index(), jax.process_count()) if shared else (0, 1)
                for shard in range(share[0], listing.shards, share[1]):
                    for _ in listing.read(self._folder, shard, heads):
                        pass

    def make_room(self, shared: bool) -> None:
        if self._tier is not None and self._kept is not None:
            self._tier.roll_back(self._run, self._kept, shared)

    def fill(self, table: SavedTable, held: Held, state: Stored | None) -> Held:
        """Gives a table, or its store, the records. `state` has the saved optimizer's rows."""
        with jax.set_mesh(None):
            refill = Refill(saved_name(table.at), held)
            blocks = self._blocks(table, refill, state)
            if self._tier is None or not table.to_cache:
                return refill.into_table(blocks)
            self._tier.store(refill, blocks)
            return held

    def _blocks(
        self, table: SavedTable, refill: Refill, state: Stored | None
    ) -> Iterator[Rows | Block]:
        if (listing := self._listings.get(table.at)) is None:
            yield from table.rehashed_rows(state)
            return
        heads, sources = self._audit.heads(table.at), table.move.sources
        shards: Any = range(listing.shards)
        if (table.move.rehashed < 0).all():  # The files of other processes' ids need no reading.
            wanted = sources.reshape(refill.shards, -1)[refill.local]
            shards = np.unique(wanted[wanted >= 0] // (len(heads) // listing.shards)).tolist()
        for shard in shards:
            yield from listing.read(self._folder, shard, heads)
