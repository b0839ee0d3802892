"""Finds where each bag's entries lie, when padding may also lie between the bags.

On a mesh the entries stay on their devices, which exchange only a number for each bag.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _mesh
from jzch._inputs._bag_arrays import BagArrays, up_to_each
from jzch._inputs._ids import Array

# Out of range for a position embedding, also when it is counted from the end of a bag.
_NO_POSITION = -(2**30)


class Layout(NamedTuple):
    """The properties of `Bags` that have these names.

    Attributes:
        intact: Whether the bags are intact, and their lengths also fit their entries. If not, bag b
            is given entry b, so that no mask hides the NaN that a lookup reads. The positions are
            then out of range, so `jnp.take` reads NaN for them even where no lookup sees the bags.
    """

    offsets: Array
    segment_ids: Array
    positions: Array
    intact: Any


def on_host(arrays: BagArrays) -> Layout:
    return _layout(np, arrays._replace(weights=None))


@functools.partial(jax.jit, static_argnums=1, inline=True)
def on_device(arrays: BagArrays, field: str) -> Any:
    """Returns one field of the `Layout`. The batches may be stacked."""

    def find(arrays: BagArrays) -> Any:
        if arrays.lengths.ndim > 1:
            return jax.vmap(find)(arrays)
        return getattr(_layout(jnp, arrays), field)

    like: Any = arrays.relative_bag_ids if field in ("segment_ids", "positions") else None
    return _mesh.with_auto_axes(find, like, arrays._replace(weights=None))


def _layout(xp: Any, arrays: BagArrays) -> Layout:
    bags, entries = arrays.lengths.size, arrays.values.size
    bag_ids, places = xp.clip(arrays.bag_ids, 0, bags), xp.arange(entries, dtype=np.int32)
    # Padding has the next bag's number, so a bag's entries are the last that have its number.
    ends = up_to_each(xp, bag_ids, bags + 1)
    earlier_ends, is_bag = xp.pad(ends[:-1], (1, 0)), xp.arange(bags + 1, dtype=np.int32) < bags
    starts = ends - xp.pad(arrays.lengths, (0, 1))
    positions = places - starts[bag_ids]
    is_entry = positions >= 0
    intact = (
        arrays.intact
        & ((earlier_ends <= starts) & (starts <= ends)).all()
        & ((places < ends[bag_ids]) & (is_entry | ~arrays.values.present)).all()
    )
    one_each = xp.minimum(xp.arange(bags + 1, dtype=np.int32), entries)
    return Layout(
        xp.where(intact, xp.where(is_bag, starts, earlier_ends), one_each),
        xp.where(intact, xp.where(is_entry, bag_ids, -1), xp.minimum(places, bags - 1)),
        xp.where(intact, xp.maximum(positions, 0), _NO_POSITION),
        intact,
    )
