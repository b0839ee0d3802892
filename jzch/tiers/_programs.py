"""The programs that a tier runs on a device. Each sees one shard, and uses no collectives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _backend
from jzch._base import _format
from jzch._base._contract import Batch, Control, TableAndState, TableArrays, Write
from jzch._base._format import Head, Layout, Link, Operation, Removal, Slot
from jzch._inputs import _batch
from jzch._ops import _stream
from jzch._ops._rows import Rows
from jzch.tiers import _transfer
from jzch.tiers._record import Form

# The key, in `heads`, of a copy from `tier.read`. Such a table belongs to no store, but it refuses
# ids that it has no row for, as a cache does.
NO_STORE = 2**32 - 1

take = jax.jit(_stream.take)


@jax.jit
def probe(arrays: TableArrays, batch: Batch) -> jax.Array:
    """Each entry's row: -1 if it is not for this shard, or -2 - s if segment s lacks its id."""
    return _backend.locate(arrays, batch, for_fetch=True).rows


@functools.partial(jax.jit, donate_argnums=0)
def swap(stored: TableAndState, transfer: jax.Array) -> tuple[TableAndState, jax.Array]:
    """Frees the outgoing ids' rows and stores the incoming ids. Also returns the incoming rows."""
    leaving, coming, stamp = _transfer.unpack(Form.of(stored), transfer)
    spill, part = Control(removal=int(Removal.SPILL)), _batch.without_values(leaving)
    (emptied,) = _backend.write(Operation.ERASE, [Write(TableAndState(stored.arrays), part, spill)])
    arrays, state = _put(TableAndState(emptied.arrays, stored.state), coming)
    places = probe(
        arrays, Batch(coming.slots[:, Slot.LOW], coming.slots[:, Slot.HIGH], coming.table_ids)
    )
    word = np.arange(_format.HEAD_WORDS)[None]
    # The counters cover the cache and the store together, so a swap must not change them.
    heads = jnp.where(
        np.isin(word, word[:, _format.COUNTER_WORDS]), stored.arrays.heads, arrays.heads
    )
    heads = jnp.where(
        word == Head.TIER, stamp.key, jnp.where(word == Head.DIGEST, stamp.digest, heads)
    )
    heads = jnp.where(word == Head.LINEAGE, heads + stamp.lineage, heads)
    if state.links is not None:
        state = state._replace(links=state.links.at[:, Link.LINEAGE].add(stamp.lineage))
    return TableAndState(arrays._replace(heads=heads), state), places


def _put(stored: TableAndState, rows: Rows) -> TableAndState:
    part, given = rows.to_put(stored.state.rows)
    flat = _batch.join([part], part.values.shape[-1])
    arrays, state = _backend.write(
        Operation.PUT, [Write(TableAndState(stored.arrays, given), flat, Control())]
    )[0]
    return TableAndState(
        arrays, stored.state if state.rows is None else stored.state._replace(rows=state.rows)
    )


put = jax.jit(_put, donate_argnums=0)


@functools.partial(jax.jit, donate_argnums=0)
def stand_in(stored: TableAndState, layouts: jax.Array) -> TableAndState:
    """Gives an empty table the seeds in `layouts`, and makes it refuse ids that have no row."""
    arrays, seeds = stored.arrays, slice(Layout.SEED_LOW, None)
    layout = arrays.layout.at[:, :, seeds].set(layouts[:, seeds])
    heads = arrays.heads.at[:, Head.TIER].set(jnp.uint32(NO_STORE))
    return TableAndState(arrays._replace(heads=heads, layout=layout))
