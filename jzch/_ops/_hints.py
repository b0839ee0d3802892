"""Tells when an update may trust the rows that a lookup found.

A hint is the row that a lookup found for an id. JAX's arrays never change, so if an update gets the
same `slots` array that the lookup read, no id has been added or removed since, and the hints are
right. This is decided while a step is traced, so it costs nothing at run time. A gradient that is
applied late, comes from a fork of the table, or has crossed a `jit` boundary does not pass this
test, and the kernels then check each hint against its id. A negative hint means "unknown", and the
kernels always search for its id.

On a mesh the hints stay on the shards, with the ids that were sent there. A gradient holds neither.
But if the gradient reaches the update with its ids unchanged, in the same trace, this module gives
both to the update.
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

# Maps an array of hints to the ids that they are for, and the slots that they were found in.
_lookups = Notes[list[weakref.ref[Any]]]()
# Maps a gradient's first array of ids to the slots that were read, all the gradient's arrays of
# ids, and what the lookup left on the shards.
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
    """Records what the lookup of this gradient's first parts left on the shards.

    `slots` are the slots of the table that the lookup read.
    """
    if received and isinstance((ids := _ids_of(grad))[0], jax.core.Tracer):
        _received.add(ids[0], (weakref.ref(slots), [*map(weakref.ref, ids)], received))


def received_for(grad: SparseGrad, slots: jax.Array) -> list[ReceivedIds]:
    """Returns what `note_received` recorded for this gradient's ids, or an empty list.

    Each item is marked as current if `slots` is the array that the lookup read.
    """
    if not (ids := _ids_of(grad)) or not (noted := _received.get(ids[0])):
        return []
    read, sent, received = noted
    if [id(each()) for each in sent] != [*map(id, ids)]:
        return []
    return [dataclasses.replace(each, is_current=read() is slots) for each in received]


def _ids_of(grad: SparseGrad) -> list[Any]:
    """Returns the gradient's arrays of ids, with the `table_ids` first.

    Packing makes new `table_ids` arrays, so they identify this gradient and no other.
    """
    batches = [part.batch for part in grad._packed]
    return jax.tree.leaves(([batch.table_ids for batch in batches], batches))


def _subjects(part: Part, slots: jax.Array) -> list[Any]:
    return [part.batch.low, part.batch.high, slots]
