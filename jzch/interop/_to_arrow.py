"""Streams a live, frozen or tiered table as Arrow record batches."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jzch._base import _checks
from jzch._base._contract import TableAndState
from jzch._ops import _stream
from jzch._ops._inspect import warn_of_drops
from jzch._ops._learned import layouts_with_learned
from jzch._ops._rows import Rows
from jzch._storage import _frozen, _heads
from jzch._storage._frozen import FrozenTable
from jzch._storage._readable import Readable, check_readable
from jzch._storage._table import arrays_of, is_cache
from jzch.interop._arrow_notes import Notes
from jzch.interop._arrow_out import frozen_rows, reader_of
from jzch.tiers._snapshot import snapshot_of

_CALLER = "jzch.interop.to_arrow"


def to_arrow(table: Readable, *, id_dtype: Any = "uint64", tier: Any = None) -> Any:
    """Returns a `pyarrow.RecordBatchReader` with a row for each held id, in no particular order.

    Its columns are `id`, `vector`, `count` and `last_used`, and its schema's metadata has the
    table's seed, initializer, dtype and clock. Vectors are float32, which holds bfloat16 exactly.
    A frozen table has null counts and times. Optimizer state is left out.

    The table is read a block at a time as you consume the reader. If you donate the table before
    that ends, or fetch into its tier, the reader raises an error, so it never mixes two steps. Call
    it outside `jit`. If the table spans several processes, all must read to the end.

    Args:
        table: A table, live or frozen. Of a collection, pass `collection.table(name)`.
        id_dtype: "uint64", or "int64" for tools that lack it. An id from 2**63 on is then the
            negative number with the same bits, which `jzch.ids` takes as the same id.
        tier: The `Tier` of a tiered table. Each process then gets the ids of its own shards, from
            both the cache and the store.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([-7]), [[1, 2]], now=1_000)
        >>> jzch.interop.to_arrow(table, id_dtype="int64").read_all().to_pylist()
        [{'id': -7, 'vector': [1.0, 2.0], 'count': 0, 'last_used': 1000}]
    """
    table, snapshot = check_readable(table, _CALLER), snapshot_of(tier)
    if not _checks.is_concrete(table):
        raise TypeError(f"{_CALLER} reads a table on the host, so call it outside jit.")
    table_index = table._spec.table_index(_CALLER)
    _check_not_donated(table)
    layouts = layouts_with_learned(table)
    check: Callable[[], object] = functools.partial(_check_not_donated, table)
    if isinstance(table, FrozenTable):
        _frozen.check_intact(table)
        found = _stream.frozen_records(table, [table_index])
        blocks: Iterator[Rows] = (frozen_rows(table._spec.coding, each) for _, each in found)
        notes = Notes.of(table.dtype, layouts[table_index])
        return reader_of(_guarded(blocks, check), table.features, notes, id_dtype=id_dtype)
    heads, stored = _heads.checked_heads(table), TableAndState(arrays_of(table))
    warn_of_drops(table._spec, heads, layouts)
    segments = _heads.home(layouts, table_index)
    if not is_cache(table):
        blocks = _guarded(_stream.held_rows(stored, segments), check)
    elif snapshot is None:
        raise ValueError(
            f"{_CALLER} got only the cache of a store, or a copy from tier.read. Pass the tiered "
            "table and its Tier, as in to_arrow(table, tier=tier)."
        )
    else:
        # Making the contents checks that the store is still at the table's step.
        contents = functools.partial(snapshot.contents, "table", stored)
        blocks = _guarded(contents().rows(True), check, contents)
    return reader_of(
        blocks,
        table.features,
        Notes.of(table.dtype, layouts[table_index], heads[segments]),
        table_index=table_index,
        decays=table._spec.decays,
        id_dtype=id_dtype,
    )


def _guarded(blocks: Iterator[Rows], *checks: Callable[[], object]) -> Iterator[Rows]:
    """Runs the checks before each block is read, since the caller's code runs between blocks."""
    while True:
        for check in checks:
            check()
        if (rows := next(blocks, None)) is None:
            return
        yield rows


def _check_not_donated(table: Readable) -> None:
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(table)):
        raise ValueError(
            f"The table given to {_CALLER} was donated before all its rows were read. Read to the "
            "end before the next step, or export a checkpoint or a frozen copy."
        )
