"""Streams tiered tables' records into a checkpoint.

The files have every id, also those in the cache. So the cache's own arrays are needed only to keep
it warm, and a restore leaves them out where its size changes.
"""

import pathlib
from collections.abc import Mapping
from typing import Any

import jax

from jzch._storage import _heads
from jzch._storage._table import ARRAYS, with_arrays
from jzch._trees._outline import Path, name_of
from jzch.checkpoint import _record_files
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._record_files import Index, Listing
from jzch.tiers import Tier
from jzch.tiers._cache import Cache
from jzch.tiers._programs import Held


class Saving:
    """The tiered tables of a tree. Making one checks that they fit the tier's store."""

    def __init__(self, audit: Audit, leaves: Mapping[Path, Any], tier: Tier | None) -> None:
        self._audit, self._tier = audit, tier
        self._caches: dict[Path, Cache] = {}
        for at, paths in audit.outline.tables.items():
            if not _heads.is_cache(audit.heads(at)):
                continue
            if tier is None:
                raise ValueError(
                    f"The table {name_of(at)!r} is only the cache of a store. Save them together: "
                    "jzch.checkpoint.save(path, tree, tier=tier)."
                )
            states = [
                state for key, state in audit.outline.states.items() if at in audit.owners(key)
            ]
            parts = [
                leaves.get(path or ()) for state in states[:1] for path in (state.rows, state.links)
            ]
            table = with_arrays(None, [leaves[paths[name]] for name in ARRAYS])  # type: ignore[arg-type]
            with tier._working(False):
                self._caches[at] = Cache(name_of(at), Held(table, *parts))
                tier._catalog.entries({0: self._caches[at]})

    def agree_on_run(self) -> None:
        """All processes must call this, if there are several."""
        if self._tier is not None:
            self._tier._catalog.agree_on_run()

    def write(self, folder: pathlib.Path) -> None:
        if self._tier is None:
            return
        (folder / _record_files.FOLDER).mkdir(exist_ok=True)
        listings = {}
        with self._tier._working(False):
            for number, (at, cache) in enumerate(self._caches.items()):
                listings[at] = Listing(number, cache.count, cache.form.size)
                for shard in filter(lambda shard: shard.leads, cache.shards):
                    blocks = self._tier._records(cache, shard)
                    listings[at].write(folder, shard.index, self._audit.heads(at), blocks)
        if jax.process_index() == 0:
            catalog = self._tier._catalog
            _record_files.write_index(folder, Index(catalog.run, catalog.keys, listings))
