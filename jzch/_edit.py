"""Setting and removing the vectors of ids."""

import warnings
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jzch import _batch, _ids
from jzch._ffi import Batch
from jzch._format import Action
from jzch._ids import Ids
from jzch._inspect import TableFullWarning, counters
from jzch._table import Table, check_table
from jzch._write import clock, write


def insert(table: Table, ids: Ids, vectors: ArrayLike, *, now: Any = None) -> Table:
    """Returns a table in which these ids have these vectors.

    The last of duplicate ids wins, and missing ids are skipped. A held id keeps its optimizer
    state, and a new one starts from zero. A full table evicts as it does in an update; ids that
    still get no row are counted as dropped, with a warning outside `jit`.

    Outside a `jit` that donates the table, this copies it.

    Args:
        table: The table.
        ids: From `jzch.ids`, of any shape.
        vectors: [*ids.shape, features].
        now: The time, if the caller keeps the table's clock.
    """
    table, batch, shape = _checked(table, ids, "jzch.insert")
    values = jnp.asarray(vectors, jnp.float32)
    if values.shape != (*shape, table.features):
        raise ValueError(
            f"jzch.insert needs one vector an id, with shape {(*shape, table.features)}, but got "
            f"{values.shape}."
        )
    result, _ = write(table, Action.ASSIGN, [_batch.Part(values, batch)], settings=clock(now))
    if _ids.is_concrete(result) and (
        dropped := counters(result)["dropped"] - counters(table)["dropped"]
    ):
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
    """
    table, batch, shape = _checked(table, ids, "jzch.remove")
    nothing = jnp.zeros((*shape, 0), jnp.float32)
    return write(table, Action.REMOVE, [_batch.Part(nothing, batch)])[0]


def _checked(table: Table, ids: Ids, caller: str) -> tuple[Table, Batch, tuple[int, ...]]:
    table = check_table(table, caller)
    batch, shape, _ = _batch.request(_ids.check_ids(ids, caller), None, table._spec.member(caller))
    return table, batch, shape
