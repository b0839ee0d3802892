"""How often the updates of a table have named each id, which `jzch.frequency` returns."""

import jax
import jax.numpy as jnp

from jzch._backend._operations import locate
from jzch._backend.jax._blocks import once, zero_after
from jzch._base import _counts
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import Batch, TableArrays
from jzch._base._format import TOUCH_MASK, UNCOUNTED, Head, Layout, Slot, has_fault


@standard_promotion()
def shares(arrays: TableArrays, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Returns the share of the table's updates that have touched each entry's id, and a token.

    A share is NaN where the count is unknown: the id was not fetched, the table has a fault, the
    count has saturated, or a policy has at some time decayed the counts or left some updates out.
    """
    rows, token = locate(arrays, batch, for_fetch=True)
    segment, row = jnp.divmod(jnp.maximum(rows, 0), arrays.slots.shape[1])
    touches = jnp.where(rows >= 0, arrays.slots[segment, row, int(Slot.SCORE)] & TOUCH_MASK, 0)
    heads, layouts = arrays.heads, arrays.layout[0]
    updates = heads[segment, int(Head.VERSION)] - layouts[batch.table_ids, int(Layout.SINCE)]
    shares = jnp.float32(_counts.decode(touches)) / jnp.float32(jnp.maximum(updates, 1))
    unknown = (rows < -1) & (heads[0, Head.TIER] != 0) | (touches == TOUCH_MASK) & (shares < 1)
    unknown |= (rows != -1) & (has_fault(heads, layouts) | (updates >= UNCOUNTED))
    found = once(jnp.where(unknown, jnp.nan, jnp.minimum(shares, 1)))
    return found, token | zero_after(found)
