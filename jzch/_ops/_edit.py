"""Setting and removing the vectors of ids."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _checks, _mesh
from jzch._base._clock import Time
from jzch._base._contract import Control, Part
from jzch._base._format import Fault, Operation
from jzch._base._hosts import to_host
from jzch._inputs import _batch, _ids
from jzch._inputs._host_vectors import RowError, as_floats, overflows
from jzch._inputs._ids import Ids
from jzch._inputs._padding import padding_for
from jzch._ops._inspect import TableFullWarning, counters, mark_drops_reported
from jzch._ops._write import clock, write
from jzch._storage._edits import edited
from jzch._storage._heads import check_for_fault, layouts_of
from jzch._storage._table import Table, check_table


def insert(table: Table, ids: Ids, vectors: Any, *, now: Any = None) -> Table:
    """Returns a table in which these ids have these vectors.

    The last of duplicate ids wins, and missing ids are skipped. A held id keeps its optimizer
    state, and a new one starts from zero. A full table evicts as it does in an update; ids that
    still get no row are counted as dropped, with a warning outside `jit`. A vector that is null,
    or has a NaN or an infinity, is refused, and nothing is inserted.

    Outside a `jit` that donates the table, this copies it.

    Args:
        table: The table.
        ids: From `jzch.ids`, of any shape.
        vectors: `[*ids.shape, features]`, or an Arrow, pandas or Polars column with a list for
            each id. They are rounded to the table's dtype.
        now: The current time, if you give the table times instead of letting it count updates.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 7]), [[1, 2], [3, 4]])
        >>> jzch.items(table)
        (array([7], dtype=uint64), array([[3., 4.]], dtype=float32))
    """
    table, ids = _checked(table, ids, "jzch.insert")
    values = _as_floats(vectors, table.features)
    if values.shape != (*ids.shape, table.features):
        raise ValueError(
            f"jzch.insert needs one vector an id, with shape {(*ids.shape, table.features)}, but "
            f"got {values.shape}."
        )
    result = _edit(table, Operation.ASSIGN, ids, values, clock(now))
    if _checks.is_concrete(result) and (
        dropped := counters(result)["dropped"] - counters(table)["dropped"]
    ):
        mark_drops_reported(result._spec, to_host(result.heads), layouts_of(result.layout))
        warnings.warn(
            f"jzch.insert dropped {dropped:,} ids, because a table of capacity "
            f"{table.capacity:,} has no rows for them. Use a larger capacity.",
            TableFullWarning,
            stacklevel=2,
        )
    return result


def remove(table: Table, ids: Ids) -> Table:
    """Returns a table without these ids. Their vectors are erased, and their rows are free.

    A removed id reads its initial vector again. Ids that are not held are ignored.

    Outside a `jit` that donates the table, this copies it.

    Args:
        table: The table.
        ids: From `jzch.ids`, of any shape.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> table = jzch.remove(table, jzch.ids([8, 9]))
        >>> print(jzch.items(table)[0])
        [7]
    """
    table, ids = _checked(table, ids, "jzch.remove")
    result = _edit(table, Operation.ERASE, ids, None, None)
    check_for_fault(result)
    return result


def _as_floats(vectors: Any, features: int) -> Any:
    """Converts vectors to a float32 array, with NaN for whatever is null or masked."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(vectors)):
        return jnp.asarray(vectors, jnp.float32)
    try:
        return as_floats(vectors, features)
    except RowError as error:
        raise ValueError(
            f"jzch.insert needs one vector an id, but the vector in row {error.row:,} "
            f"{error.problem}."
        ) from None


def _checked(table: Table, ids: Ids, caller: str) -> tuple[Table, Ids]:
    table, ids = check_table(table, caller), _ids.check_ids(ids, caller)
    table._spec.table_index(caller)
    return table, ids


def _edit(table: Table, operation: Operation, ids: Ids, values: Any, now: Time | None) -> Table:
    check_for_fault(table)
    if _checks.is_concrete(table) and (padding := padding_for(ids, values)):
        ids, values = padding.add((ids, values))
    refusal = 0 if values is None else _check_finite(ids, values, table.dtype)
    control = Control(now=now, refusal=refusal)
    return edited(table, _write_ids(table, operation, ids, values, control))


def _check_finite(ids: Ids, values: Any, dtype: Any) -> Any:
    """Raises if a present id's vector is not finite. Under `jit`, returns a fault or 0."""
    on_host = isinstance(values, np.ndarray) and isinstance(ids.present, np.ndarray)
    bad = ids.present & overflows(values, dtype) if on_host else _not_finite(ids, values, dtype)
    if not _checks.is_concrete(bad):
        return jnp.where(bad.any(), np.uint32(Fault.BAD_VECTOR), np.uint32(0))
    if (bad := to_host(bad)).any():
        first = jax.tree.map(to_host, ids).to_numpy()[bad][0]
        raise ValueError(
            f"jzch.insert needs finite vectors, but that of id {first} is null, or has a NaN or an "
            f"infinity. {bad.sum():,} in all are so, and the first is at index "
            f"{np.flatnonzero(bad)[0]:,} of the flattened ids. Leave those ids out, or give them "
            "as missing, and they read their initial vectors."
        )
    return 0


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _not_finite(ids: Ids, values: jax.Array, dtype: Any) -> jax.Array:
    return _mesh.with_auto_axes(jnp.logical_and, None, ids.present, overflows(values, dtype))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _write_ids(
    table: Table, operation: Operation, ids: Ids, values: Any, control: Control
) -> Table:
    table_index = table._spec.table_index("A write")
    batch, shape, _ = _batch.request(ids, None, table_index)
    if len(table._spec.tables) > 1:
        control = control._replace(table_index=table_index)
    values = jnp.zeros((*shape, 0), jnp.float32) if values is None else values
    table, _ = write(table, operation, [Part(values, batch)], control=control)
    return table
