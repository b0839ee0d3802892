"""Reads, writes and trains the learned vectors of `init.learned()`, on one device's arrays.

A segment keeps a copy of its table's learned vector in its last row, and the optimizer keeps the
vector's state in the same place. So the kernels read it as they read a row, on any shard.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jzch._backend._dispatch import dispatch
from jzch._backend._operations import merge, put_rows, take_rows
from jzch._backend.jax._hash import U64, hash_of
from jzch._backend.jax._vectors import initial
from jzch._base import _format
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import Control, Merged, Part, TableAndState, TableArrays
from jzch._base._format import Distribution, Head, Layout, Phase
from jzch._base._rules import PerRow, Rule


@standard_promotion()
def with_first_learned(arrays: TableArrays) -> TableArrays:
    """Gives a new stack its learned vectors. Each is the vector that `normal` gives the id 0."""
    layouts = arrays.layout[0].at[:, Layout.INIT].set(np.uint32(Distribution.NORMAL))
    tables = jnp.arange(len(layouts), dtype=jnp.int32)
    hashes = _hashes(layouts, tables)
    vectors = initial(layouts, tables, hashes, arrays.features, arrays.weights.dtype)
    return arrays._replace(weights=put_learned(arrays, arrays.weights, vectors))


@standard_promotion()
def put_learned(arrays: TableArrays, into: jax.Array, by_table: jax.Array) -> jax.Array:
    """Writes each table's row of `by_table` to the last row of each of the table's segments.

    `into` is the stack's weights, or its optimizer's rows.
    """
    tables, rows = _segment_tables(arrays), arrays.slots.shape[1]
    places = jnp.arange(1, len(tables) + 1, dtype=jnp.int32) * rows - 1
    # Stock Orbax can restore a table that does not learn into one that does, if their shapes agree.
    writes = _format.learns(arrays.layout[0]) & (tables < arrays.layout.shape[1])
    places = jnp.where(writes, places, -1)
    return put_rows(into, places, by_table[tables].astype(into.dtype))


@standard_promotion()
def rowless_sums(part: Part, rows: jax.Array, table_count: int, width: int) -> jax.Array:
    """Sums the gradients of the entries whose `rows` are negative, for each table of a stack.

    Returns [tables, width + 1], whose last column is positive if the table has such an entry.
    """
    batch, sums = part.batch, jnp.zeros((table_count, width + 1), jnp.float32)
    zeros, count = jnp.zeros_like(batch.low), min(table_count, batch.low.size)
    if not count:
        return sums
    # With one id for all of them, a table's entries merge into one sum.
    batch = batch._replace(low=zeros, high=zeros)
    batch = batch._replace(table_ids=jnp.where(rows < 0, batch.table_ids, -1))
    layout = _format.plain_layout(table_count, 1)
    merged = merge(layout, table_count, batch, part.values, width, sums=count)
    found = jnp.pad(merged.sums, ((0, 0), (0, 1)), constant_values=1)
    return sums.at[merged.table_ids[:count]].set(found, mode="drop", wrap_negative_indices=False)


@standard_promotion()
def train_learned(
    stored: TableAndState, control: Control, sums: jax.Array, rule: Rule | PerRow
) -> TableAndState:
    """Applies the rule to the learned vectors, given the `rowless_sums` of all the devices.

    The rule runs on one copy of each vector, and the result goes to all, so they keep equal bits.
    """
    arrays = stored.arrays
    layouts, rows, owners = arrays.layout[0], arrays.slots.shape[1], _segment_tables(arrays)
    # XLA would turn a gather of one row into a slice, and copy the table. So one id is padding.
    tables = jnp.arange(len(layouts) + 1, dtype=jnp.int32)
    sums = jnp.pad(sums, ((0, 1), (0, 0)))
    nowhere = jnp.full(len(tables), len(owners), jnp.int32)
    firsts = nowhere.at[owners].min(jnp.arange(len(owners), dtype=jnp.int32))

    is_due = (control.phases & int(Phase.APPLY) != 0) & ~_format.has_fault(arrays.heads, layouts)
    trains = is_due & _format.learns(layouts) & (sums[:, -1] > 0) & (firsts < nowhere)
    firsts, hashes = jnp.minimum(firsts, len(owners) - 1), _hashes(layouts, tables)
    words = jnp.stack([hashes.low, hashes.high], axis=1)
    ids = Merged(hashes.low, hashes.high, tables, firsts, words, sums[:, :-1], tables)
    control = control._replace(step=jnp.uint32(control.step), rate=jnp.float32(control.rate))
    last = jnp.where(trains, rows - 1, -1).astype(jnp.int32)
    (stored,) = dispatch("apply_rule", (stored, control, ids, last), rule=rule)

    def copied(array: jax.Array) -> jax.Array:
        return put_learned(arrays, array, take_rows(array, (firsts + 1) * rows - 1))

    weights, state = jax.tree.map(copied, (stored.arrays.weights, stored.state.rows))
    return TableAndState(stored.arrays._replace(weights=weights), stored.state._replace(rows=state))


def _segment_tables(arrays: TableArrays) -> jax.Array:
    """The table of each segment, or the number of tables for a segment that is only padding."""
    owns = _format.has_segments(arrays.layout[0], arrays.heads[:, Head.POSITION])
    return jnp.where(owns.any(axis=1), owns.argmax(axis=1), owns.shape[1]).astype(jnp.int32)


def _hashes(layouts: jax.Array, tables: jax.Array) -> U64:
    """The hash of the id 0 in each table, from which its learned vector takes random numbers."""
    zeros = jnp.zeros(len(tables), jnp.uint32)
    return hash_of(layouts, tables, U64(zeros, zeros))
