"""A small read-only table with just the rows of one batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jzch import _geometry, _heads
from jzch._spec import Spec
from jzch._table import Table
from jzch.tiers import _programs
from jzch.tiers._cache import Cache
from jzch.tiers._programs import Held
from jzch.tiers._record import Block, round_up


def small_spec(spec: Spec, entries: int) -> Spec:
    """It depends on the size of the batch alone, so that an evaluation step compiles once."""
    members = tuple(member._replace(capacity=max(entries, 1)) for member in spec.members)
    rows = max(_geometry.segment_rows(m.capacity, m.segments) for m in members)
    # With twice the rows that the capacity needs, a segment as good as never overflows.
    return dataclasses.replace(
        spec, members=members, rows=min(2 * rows, max(entries, 1)), admission=None
    )


def copy_rows(cache: Cache, entries: int, found: Mapping[int, tuple[Any, Block]]) -> Table:
    """`found` has, for each shard, the batch's rows in it and the records of its other ids."""
    spec = small_spec(cache.spec, entries)
    frozen, copies = dataclasses.replace(spec, read_only=True), []
    for shard in cache.shards:
        rows, stored = found[shard.index]
        rows = np.unique(rows[rows >= 0])
        cached = shard.take(rows, round_up(len(rows)))
        stored = stored._replace(records=shard.form.without_state(stored.records))
        both = jax.tree.map(lambda *arrays: np.concatenate(arrays), cached, stored)
        records = shard.form.unpack(both, round_up(len(both.records)))
        tables = [
            _programs.small_table(spec, each.table.heads, each.table.layout, records)
            for each in shard.copies
        ]
        if _heads.counters(np.asarray(tables[0].heads))["dropped"]:
            raise ValueError(
                f"The ids of this batch crowd into one segment of {cache.name!r}. Read them in "
                "two halves."
            )
        copies += [Held(table.replace(_spec=frozen)) for table in tables]
    return cache.join(copies).table
