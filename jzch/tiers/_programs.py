"""What a tier runs on a device. Each program sees one shard, and exchanges nothing."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch import ffi as _ffi
from jzch._base import _format
from jzch._base._format import Action, Head, Link, Member, Removal, Slot
from jzch._inputs._batch import Part
from jzch._ops import _records
from jzch._ops._records import Records
from jzch._ops._write import write
from jzch._storage import _offload
from jzch._storage._table import Table, arrays_of
from jzch.ffi import Batch
from jzch.tiers import _parcel
from jzch.tiers._record import Form

# In `heads`, the key of a table that belongs to no store, and yet must miss no id.
NO_STORE = 2**32 - 1


class Held(NamedTuple):
    """A table, and what its optimizer keeps for it, if anything."""

    table: Table
    rows: Any = None
    links: Any = None

    @property
    def form(self) -> Form:
        words = 0 if self.rows is None else self.rows.shape[-1]
        return Form(self.table.features, np.dtype(self.table.dtype), words)


@jax.jit
def probe(table: Table, batch: Batch) -> jax.Array:
    """Each entry's row; -1 if it is not for this shard; -2 - s if segment s has no row for it."""
    return _ffi.locate(arrays_of(table), batch, for_fetch=True)[0]


@jax.jit
def take(held: Held, places: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The slots, weights and optimizer state of these rows."""
    slots, weights = (
        array.reshape(-1, array.shape[-1]).at[places].get(mode="promise_in_bounds")
        for array in (held.table.slots, held.table.weights)
    )
    return slots, weights, None if held.rows is None else _offload.take_rows(held.rows, places)


@functools.partial(jax.jit, donate_argnums=0)
def swap(held: Held, parcel: jax.Array) -> tuple[Held, jax.Array]:
    """Frees the rows of some ids and puts others in. Returns their rows too.

    The parcel's tie has the key, the digest, and what to add to the lineage, so that no
    optimizer state still fits the table unless its rows moved too.
    """
    leaving, coming, tie = _parcel.unpack(held.form, parcel)
    part = Part(jnp.zeros((len(leaving.low), 0), jnp.float32), leaving)
    table, _ = write(held.table, Action.REMOVE, [part], settings={"variant": int(Removal.SPILL)})
    table, rows = _records.put(table, held.rows, coming)
    places = probe(
        table, Batch(coming.slots[:, Slot.LOW], coming.slots[:, Slot.HIGH], coming.members)
    )
    word = np.arange(_format.HEAD_WORDS)[None]
    # The counters are of the whole table, which no id has entered or left.
    heads = jnp.where(np.isin(word, word[:, _format.COUNTER_WORDS]), held.table.heads, table.heads)
    heads = jnp.where(word == Head.TIER, tie[0], jnp.where(word == Head.DIGEST, tie[1], heads))
    heads = jnp.where(word == Head.LINEAGE, heads + tie[2], heads)
    links = None if held.links is None else held.links.at[:, Link.LINEAGE].add(tie[2])
    return Held(table.replace(heads=heads), rows, links), places  # type: ignore[attr-defined]


@functools.partial(jax.jit, donate_argnums=0)
def put(held: Held, records: Records) -> Held:
    return Held(*_records.put(held.table, held.rows, records), held.links)


@functools.partial(jax.jit, donate_argnums=0)
def stand_in(held: Held, members: jax.Array) -> Held:
    """Gives an empty table the seeds in another's row of `layout`, and makes it miss no id."""
    table, seeds = held.table, slice(Member.SEED_LOW, None)
    layout = table.layout.at[:, :, seeds].set(members[:, seeds])
    heads = table.heads.at[:, Head.TIER].set(jnp.uint32(NO_STORE))
    return Held(table.replace(heads=heads, layout=layout))  # type: ignore[attr-defined]
