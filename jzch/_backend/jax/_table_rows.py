"""The rows in which one table of a stack, live or frozen, has its ids on this device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._backend.jax import _frozen, _index, _reads
from jzch._backend.jax._blocks import BlockSizes, get, once
from jzch._base import _format, _loops
from jzch._base._contract import Batch, Coding, FrozenArrays, TableArrays
from jzch._base._format import HELD, Head, Slot


class Address(NamedTuple):
    segment: jax.Array
    row: jax.Array


class TableRows:
    """A view of one table's rows, which are one span of consecutive rows in each segment.

    A frozen table's shards count as its segments. The spans are joined into one sequence, and a
    row's *number* is its position in that sequence.

    Attributes:
        starts, lengths: The first row and the length of each span.
        sizes: How many rows of each span are held.
        is_complete: False for a cache or a faulted table, whose spans are empty.
    """

    def __init__(self, arrays: TableArrays | FrozenArrays, coding: Coding | None, table_index: int):
        self._arrays: Any = arrays
        self._coding = coding
        if isinstance(arrays, FrozenArrays):
            assert coding is not None
            self.is_complete = _frozen.has_magic(arrays, coding)
            self.starts, ends = _frozen.span(arrays, table_index)
            self.lengths = self.sizes = jnp.where(self.is_complete, ends - self.starts, 0)
        else:
            heads, layouts = arrays.heads, arrays.layout[0]
            self.is_complete = ~_format.has_fault(heads, layouts) & (heads[0, Head.TIER] == 0)
            own = self.is_complete & (
                _format.tables_at(layouts, heads[:, Head.POSITION]) == table_index
            )
            used = jnp.where(own, jnp.minimum(heads[:, Head.USED], arrays.slots.shape[1]), 0)
            self.lengths = used.astype(np.int32)
            self.sizes = (used - jnp.minimum(heads[:, Head.VACANT], used)).astype(np.int32)
            self.starts = jnp.zeros_like(self.lengths)
        self._ends = jnp.cumsum(self.lengths, dtype=np.int32)

    def blocks(self, size: int) -> jax.Array:
        """How many blocks of this size the sequence fills."""
        return -(-self._ends[-1] // size)

    def block(self, index: jax.Array, size: int) -> tuple[Address, jax.Array]:
        """Where the rows of a block are, and whether each is held."""
        first, steps = index * size, jnp.arange(size, dtype=np.int32)
        segment = _loops.bisect(len(self._ends), lambda at: self._ends[at] - first <= steps, steps)
        place = once(Address(segment, first + steps - get(self._shifts, segment)))
        return place, (steps < self._ends[-1] - first) & self.is_held(place)

    def numbers(self, batch: Batch, sizes: BlockSizes) -> jax.Array:
        """Returns the number of each id's row, or -1 if it has no row."""
        if self._coding is None:
            ids = _reads.route_to(self._arrays, batch)
            row = _index.find(self._arrays, ids, sizes).row
        else:
            ids, row = _frozen.locate(self._arrays, batch)
        return jnp.where(row >= 0, row + get(self._shifts, ids.segment), -1)

    def is_held(self, place: Address) -> Any:
        return self._coding is not None or get(self._arrays.slots, *place, int(Slot.SCORE)) >= HELD

    def ids(self, place: Address) -> tuple[jax.Array, jax.Array]:
        """Returns the low words and the high words of the ids in these rows."""
        slots = self._arrays.slots if self._coding is None else self._arrays.records
        return get(slots, *place, int(Slot.LOW)), get(slots, *place, int(Slot.HIGH))

    def vectors(self, place: Address, sizes: BlockSizes) -> jax.Array:
        if self._coding is None:
            return _reads.vectors_at(self._arrays.weights, sizes, *place)
        return _frozen.decode(self._coding, get(self._arrays.records, *place))

    @property
    def _shifts(self) -> jax.Array:
        return self._ends - self.lengths - self.starts
