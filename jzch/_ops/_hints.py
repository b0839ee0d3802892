"""Tells when an update may trust the rows that a lookup found.

JAX's arrays never change. So if an update is given the very `slots` that the lookup read, no id has
come or gone since, and the hints are right. That is known while a step is traced, and so costs
nothing when it runs. A gradient that is late, comes from a fork of the table, or has crossed a
`jit`, has other arrays. The kernels check each of its hints against the id. A negative hint says
nothing, trusted or not, and its id is searched for.

On a mesh the hints stay on the shards, with the ids that were sent there. A gradient has neither,
but if it reaches the update with its ids unchanged, in the same trace, the update is given both.
"""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from jzch._base._contract import Part
from jzch._base._notes import Notes
from jzch._ops._sparse_grad import SparseGrad
from jzch._sharding._pooled import ReceivedIds

# By each array of hints: the ids that they are for, and the slots.
_lookups = Notes[list[weakref.ref[Any]]]()
# By a gradient's first array of ids: the slots, all those arrays, and what they left on the shards.
_received = Notes[tuple[weakref.ref[Any], list[weakref.ref[Any]], Sequence[ReceivedIds]]]()


def note_source(part: Part, slots: jax.Array) -> None:
    """Records that the part's hints come from a lookup of its ids in a table with these slots."""
    if isinstance(part.hints, jax.core.Tracer):
        _lookups.add(part.hints, [weakref.ref(each) for each in _subjects(part, slots)])


def are_current(parts: Sequence[Part], slots: jax.Array) -> bool:
    """Whether all the parts' hints were found in a table with these slots."""

    def is_current(part: Part) -> bool:
        noted = [id(each()) for each in _lookups.get(part.hints) or ()]
        return noted == [id(each) for each in _subjects(part, slots)]

    return all(map(is_current, parts))


def note_received(grad: SparseGrad, received: Sequence[ReceivedIds], slots: jax.Array) -> None:
    """Records what the lookup of this gradient's first parts left, in a table with these slots."""
    if received and isinstance((ids := _ids_of(grad))[0], jax.core.Tracer):
        _received.add(ids[0], (weakref.ref(slots), [*map(weakref.ref, ids)], received))


def received_for(grad: SparseGrad, slots: jax.Array) -> list[ReceivedIds]:
    """Those that were noted for its ids, if any, for the update of a table with these slots."""
    if not (ids := _ids_of(grad)) or not (noted := _received.get(ids[0])):
        return []
    read, sent, received = noted
    if [id(each()) for each in sent] != [*map(id, ids)]:
        return []
    return [dataclasses.replace(each, is_current=read() is slots) for each in received]


def _ids_of(grad: SparseGrad) -> list[Any]:
    """Packing makes `table_ids` anew, so those belong to this gradient alone, and come first."""
    batches = [part.batch for part in grad._packed]
    return jax.tree.leaves(([batch.table_ids for batch in batches], batches))


def _subjects(part: Part, slots: jax.Array) -> list[Any]:
    return [part.batch.low, part.batch.high, slots]
