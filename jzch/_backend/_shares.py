"""How often the updates of a table have named each id, which `jzch.frequency` returns."""

import jax
import jax.numpy as jnp

from jzch._backend._operations import locate
from jzch._backend.jax import _admission
from jzch._backend.jax._blocks import once, zero_after
from jzch._backend.jax._hash import route
from jzch._base import _counts, _format
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import Batch, Policies, TableArrays
from jzch._base._format import (
    HELD,
    ONLY_WAITED,
    TOUCH_MASK,
    UNCOUNTED,
    AdmissionKind,
    Head,
    Layout,
    Slot,
    has_fault,
)

_WAITING = _format.COUNTER_WORDS.start + 2 * _format.COUNTERS.index("waiting")


@standard_promotion()
def shares(arrays: TableArrays, batch: Batch, policies: Policies) -> tuple[jax.Array, jax.Array]:
    """Returns the share of the table's updates that have touched each entry's id, and a token.

    A share is NaN where the count is unknown: the id was not fetched, the table has a fault, the
    count has saturated, or the counts lack updates that the admission policy cannot estimate.
    """
    rows, token = locate(arrays, batch, for_fetch=True)
    segment, row = jnp.divmod(jnp.maximum(rows, 0), arrays.slots.shape[1])
    scores = jnp.where(rows >= 0, arrays.slots[segment, row, int(Slot.SCORE)], 0)
    heads, layouts = arrays.heads, arrays.layout[0]
    updates = heads[segment, int(Head.VERSION)] - layouts[batch.table_ids, int(Layout.SINCE)]
    counts, is_vague = jnp.float32(_counts.decode(scores)), jnp.zeros(rows.shape, bool)
    if policies.admission != AdmissionKind.ALL:
        estimates = _counts.only_waited(updates)
        updates = jnp.where(estimates, updates % ONLY_WAITED, updates)
        waited, forgotten = _waits(arrays, batch, policies, scores >= HELD)
        # A row that was inserted and never trained has not waited.
        counts += jnp.where(estimates & ((scores < HELD) | (counts > 0)), waited, 0)
        is_vague = estimates & (forgotten > jnp.maximum(counts, jnp.float32(updates) / 2))
    shares = counts / jnp.float32(jnp.maximum(updates, 1))
    unknown = (rows < -1) & (heads[0, Head.TIER] != 0)
    unknown |= (scores & TOUCH_MASK == TOUCH_MASK) & (shares < 1)
    unknown |= (rows != -1) & (has_fault(heads, layouts) | (updates >= UNCOUNTED) | is_vague)
    found = once(jnp.where(unknown, jnp.nan, jnp.where(rows == -1, 0, jnp.minimum(shares, 1))))
    return found, token | zero_after(found)


def _waits(
    arrays: TableArrays, batch: Batch, policies: Policies, is_held: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Estimates in how many updates each id was turned away.

    Also returns the most by which the decay of the sketch can have made that estimate too low.
    """
    if policies.admission == AdmissionKind.BY_CHANCE:
        mean = 2**32 / (policies.threshold + 1) - 1
        return jnp.float32(is_held) * mean, jnp.zeros(is_held.shape, jnp.float32)
    heads, most = arrays.heads, policies.threshold - 1
    ids = route(arrays.layout[0], heads[0, Head.POSITION], len(heads), batch)
    waited = jnp.where(is_held, most, jnp.minimum(_admission.sightings(arrays.sketch, ids), most))
    turned_away = jnp.float32(heads[:, _WAITING]) + jnp.float32(heads[:, _WAITING + 1]) * 2.0**32
    halvings = turned_away // float(_admission.decay_period(arrays.sketch, policies))
    return jnp.float32(waited), halvings[ids.segment] * (policies.threshold // 2)
