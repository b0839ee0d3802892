"""Moves ids between tables whole: with their vectors, scores and optimizer state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jzch._base._format import Action, Slot
from jzch._inputs._batch import Part
from jzch._ops._write import write
from jzch._storage._table import Table
from jzch.ffi import Batch


class Records(NamedTuple):
    """Rows of a table, with any leading dimensions. Those whose slot is empty are skipped.

    Attributes:
        slots: uint32 [..., 4].
        members: int32 [...], which table of the stack each is for.
        weights: [..., features].
        state: uint32 [..., words], or None, which stands for zeros.
    """

    slots: jax.Array
    members: jax.Array
    weights: jax.Array
    state: jax.Array | None


def put(table: Table, rows: jax.Array | None, records: Records) -> tuple[Table, jax.Array | None]:
    """Stores records in a table and in its optimizer's `rows`.

    It evicts nothing and leaves the clock alone. Records without room count as dropped.
    """
    slots = records.slots
    members = jnp.where(slots[..., Slot.SCORE] != 0, records.members, -1)
    batch = Batch(slots[..., Slot.LOW, None], slots[..., Slot.HIGH, None], members[..., None])
    words = [slots[..., Slot.STAMP :]]
    with_state = rows is not None and records.state is not None
    words += [records.state] if with_state else []  # type: ignore[list-item]
    # The words ride as the bits of floats. They are only ever moved, so they arrive unchanged.
    columns = [records.weights.astype(jnp.float32), *(each.view(jnp.float32) for each in words)]
    part = Part(jnp.concatenate(columns, axis=-1), batch)
    table, state = write(table, Action.PUT, [part], [rows] if with_state else [])
    return table, state[0] if with_state else rows
