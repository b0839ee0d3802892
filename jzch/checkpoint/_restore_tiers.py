"""Streams a checkpoint's records out, to a store or to a plain table."""

import contextlib
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import xxhash

from jzch._base._format import Head
from jzch._storage import _heads
from jzch._storage._table import Table
from jzch._trees._outline import Path, name_of
from jzch.checkpoint import _devices, _record_files
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._stored import Stored
from jzch.checkpoint._tables import SavedTable
from jzch.tiers import Tier
from jzch.tiers._cache import Cache, Shard
from jzch.tiers._catalog import key_of
from jzch.tiers._programs import Held
from jzch.tiers._record import Block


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


class Restoring:
    """Decides which tables become caches, and fills the store and the tables that were."""

    def __init__(self, folder: pathlib.Path, audit: Audit, tier: Tier | None) -> None:
        self._folder, self._audit, self._tier = folder, audit, tier
        self._run, self._keys, self._listings = _record_files.read_index(folder)
        self._kept: set[int] | None = None  # The tables that stay in the store, if it must change.

    def becomes_cache(self, at: Path, like: Table) -> bool:
        heads = self._audit.heads(at)
        if cached := _heads.is_cache(heads):
            if at not in self._listings:
                raise ValueError(
                    f"The checkpoint has only the cache of the tiered table {name_of(at)!r}, and "
                    "none of its store. Save with jzch.checkpoint.save(path, tree, tier=tier)."
                )
            if like._spec is None:
                raise ValueError(
                    f"The table {name_of(at)!r} is tiered, so `like` needs NNX state with its "
                    "variables, not the pure arrays."
                )
        if self._tier is None or like._spec is None or like.eviction is not None:
            return False
        sizes = (_heads.population(heads[own]) for own in _heads.homes(self._audit.members(at)))
        return cached or any(
            n > m.capacity for n, m in zip(sizes, like._spec.members, strict=False)
        )

    def prepare(self, tables: Mapping[SavedTable, bool], shared: bool) -> None:
        """Names the new caches, and checks that the store may give way to the checkpoint.

        `tables` says of each whether its optimizer's state is restored too.
        """
        # A table that was saved before its first fetch is plain, but its store must go back too.
        # Which one it was is not known, so that needs all of the checkpoint's tables.
        specs = [table.like._spec for table in tables if not table.to_cache]
        whole = {table.at for table in tables} == self._audit.outline.tables.keys()
        rewinds = self._run and whole and any(spec and spec.eviction is None for spec in specs)
        caches = [table for table in tables if table.to_cache]
        if self._tier is None or not (caches or rewinds):
            return
        self._tier._catalog.check_restore(self._run)
        self._kept = set(self._keys if rewinds else self._tier._catalog.keys)
        for table in caches:
            heads, new = self._audit.heads(table.at), table.move.heads
            key = int(heads[0, Head.TIER]) or key_of(name_of(table.at))
            kind = f"{self._run} {table.like.rows} {tables[table]}"
            digest = xxhash.xxh32_intdigest(kind.encode() + new.tobytes())
            new[:, [Head.TIER, Head.OPTIMIZERS, Head.DIGEST]] = key, 0, digest
            self._kept.discard(key)
            listing = self._listings.get(table.at)
            if listing and not self._tier._catalog.is_empty:  # It has something to lose.
                share = (jax.process_index(), jax.process_count()) if shared else (0, 1)
                for shard in range(share[0], listing.shards, share[1]):
                    for _ in listing.read(self._folder, shard, heads):
                        pass

    def make_room(self, shared: bool) -> None:
        if self._tier is not None and self._kept is not None:
            self._tier._forget()
            if shared:
                self._tier._catalog.agree_on_run()
            with _devices.together(shared), _refilling():
                self._tier._catalog.make_room(self._run, self._kept)

    def fill(self, table: SavedTable, held: Held, state: Stored | None) -> Held:
        """Gives a table, or its store, the records. `state` has the saved optimizer's rows."""
        with jax.set_mesh(None):
            cache = Cache(name_of(table.at), held)
            blocks = self._blocks(table, cache, state)
            if self._tier is not None and table.to_cache:
                with _refilling():
                    self._tier._catalog.add(cache, blocks)
                return held
            for shard, block in blocks:
                shard.put(block)
            return cache.join()

    def _blocks(
        self, table: SavedTable, cache: Cache, state: Stored | None
    ) -> Iterator[tuple[Shard, Block]]:
        listing, form = self._listings.get(table.at), cache.form
        if listing is None:
            for rows in table.rehashed_rows(state):
                yield from cache.route(form.pack(rows))
            return
        heads, sources = self._audit.heads(table.at), table.move.sources
        shards: Any = range(listing.shards)
        if (table.move.rehashed < 0).all():  # The files of other processes' ids need no reading.
            own = np.split(sources, cache.count)
            wanted = np.concatenate([own[shard.index] for shard in cache.shards])
            shards = np.unique(wanted[wanted >= 0] // (len(heads) // listing.shards)).tolist()
        for shard in shards:
            for keys, records in listing.read(self._folder, shard, heads):
                yield from cache.route(
                    Block(keys, records if form.words else form.without_state(records))
                )
