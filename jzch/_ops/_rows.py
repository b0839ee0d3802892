"""Complete rows: ids with their vectors, scores and optimizer state."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jzch._base import _format
from jzch._base._contract import Batch, Part, TableState
from jzch._base._format import Operation, Slot
from jzch._ops._write import write
from jzch._storage._table import Table


class Rows(NamedTuple):
    """A block of rows, on the host or on devices. A row whose slot is all zeros is free.

    Attributes:
        slots: uint32 [rows, 4], with each row's id, stamp and score.
        table_ids: int32 [rows], the table of the stack that each row belongs to.
        weights: [rows, features], or None if they were not asked for.
        state: uint32 [rows, words], or None, which stands for zeros.
    """

    slots: Any
    table_ids: Any
    weights: Any
    state: Any

    @property
    def ids(self) -> npt.NDArray[np.uint64]:
        """The ids, as uint64. The rows must be on the host."""
        return np.ascontiguousarray(self.slots).view(np.uint64)[:, 0].copy()

    def pick(self, which: Any) -> "Rows":
        return jax.tree.map(lambda array: array[which], self)

    def held(self) -> "Rows":
        """Returns the rows that hold an id's vector. The rows must be on the host."""
        held = self.slots[:, Slot.SCORE] >= _format.HELD
        return self if held.all() else self.pick(held)

    def to_put(self, state: jax.Array | None) -> tuple[Part, TableState]:
        """Returns the part and the state for `Operation.PUT`.

        `state` is the optimizer's `rows`, or None.
        """
        slots = self.slots
        table_ids = jnp.where(slots[:, Slot.SCORE] != 0, self.table_ids, -1)
        batch = Batch(slots[:, Slot.LOW, None], slots[:, Slot.HIGH, None], table_ids[:, None])
        state = None if self.state is None else state
        words = [slots[:, Slot.STAMP :], *([] if state is None else [self.state])]
        # The words are passed as the bits of floats. Many would be denormal, which XLA may flush to
        # zero, so they are concatenated as integers.
        records = jnp.concatenate([self.weights.astype(jnp.float32).view(jnp.uint32), *words], -1)
        return Part(records.view(jnp.float32), batch), TableState(state, None)


def put(table: Table, state: jax.Array | None, rows: Rows) -> tuple[Table, jax.Array | None]:
    """Stores rows in a table and in its optimizer's `rows`.

    It evicts nothing and leaves the clock alone. Rows without room count as dropped.
    """
    part, given = rows.to_put(state)
    table, new = write(table, Operation.PUT, [part], given)
    return table, state if new.rows is None else new.rows


def put_all(
    table: Table, state: jax.Array | None, blocks: Iterable[Any], store: Callable[..., Any] = put
) -> tuple[Table, jax.Array | None]:
    """Calls `store` for each block, donating the table and the state.

    Blocks of the same shape share a compiled program, and only one block is in flight at a time.
    """
    shardings, tree = jax.tree.flatten(jax.tree.map(lambda array: array.sharding, (table, state)))
    compiled = _putter(store, tree, tuple(shardings) if table.weights.committed else None)
    for block in blocks:
        table, state = jax.block_until_ready(compiled(table, state, block))
    return table, state


@functools.lru_cache(maxsize=16)
def _putter(store: Callable[..., Any], tree: Any, shardings: tuple[Any, ...] | None) -> Any:
    out = shardings and tree.unflatten(shardings)
    return jax.jit(store, donate_argnums=(0, 1), out_shardings=out)
