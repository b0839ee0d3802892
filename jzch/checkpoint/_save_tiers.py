"""Streams tiered tables' records into a checkpoint.

The record files have every id, including those in the cache. The cache's own arrays are saved only
so that it is warm after a restore, and they are left out if the cache's size changes.
"""

from collections.abc import Mapping
from typing import Any

import jax

from jzch._base._contract import TableAndState, TableArrays, TableState
from jzch._storage import _heads
from jzch._trees import Path
from jzch.checkpoint import _record_files
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._places import RECORDS, Folder
from jzch.checkpoint._record_files import Listing, Manifest
from jzch.tiers._snapshot import Contents, Snapshot


class Saving:
    """Saves the tiered tables of a tree. The constructor checks that they fit the tier's store."""

    def __init__(self, audit: Audit, leaves: Mapping[Path, Any], tier: Snapshot | None) -> None:
        self._audit, self._tier = audit, tier
        self._tables: dict[Path, Contents] = {}
        for at, paths in audit.outline.tables.items():
            if not _heads.is_cache(audit.heads(at)):
                continue
            if tier is None:
                raise ValueError(
                    f"The table {audit.label(at)!r} is only the cache of a store. Save them "
                    "together: jzch.checkpoint.save(path, tree, tier=tier)."
                )
            states = (
                s for key, s in audit.outline.states.items() if at in audit.tables_of_state(key)
            )
            stored = TableAndState(
                TableArrays(**{name: leaves[path] for name, path in paths.items()})
            )
            if state := next(states, None):
                rows = leaves[state.rows] if state.rows else None
                stored = stored._replace(state=TableState(rows, leaves[state.links]))
            self._tables[at] = tier.contents(audit.label(at), stored)

    def write(self, folder: Folder) -> None:
        if self._tier is None:
            return
        (folder / RECORDS).mkdir(exist_ok=True)
        listings = {}
        with self._tier.reading():
            for number, (at, table) in enumerate(self._tables.items()):
                listings[at] = Listing(number, table.shards, table.record_bytes)
                for shard, blocks in table.parts():
                    listings[at].write(folder, shard, self._audit.heads(at), blocks)
        if jax.process_index() == 0:
            _record_files.write_index(folder, Manifest(self._tier.run, self._tier.keys, listings))
