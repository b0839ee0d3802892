"""Tells when an update may trust the rows that a lookup found.

JAX's arrays never change. So if an update is given the very `slots` that the lookup read, no id has
come or gone since, and the hints are right. That is known while a step is traced, and so costs
nothing when it runs. A gradient that is late, comes from a fork of the table, or has crossed a
`jit`, has other arrays. The kernels check each of its hints against the id. A negative hint says
nothing, trusted or not, and its id is searched for.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import jax

from jzch._base._contract import Part
from jzch._base._notes import Notes

# By each array of hints: the ids that they are for, and the slots.
_sources = Notes[list[weakref.ref[Any]]]()


def note_source(part: Part, slots: jax.Array) -> None:
    """Records that the part's hints come from a lookup of its ids in a table with these slots."""
    if isinstance(part.hints, jax.core.Tracer):
        _sources.add(part.hints, [weakref.ref(each) for each in _subjects(part, slots)])


def are_current(parts: Sequence[Part], slots: jax.Array) -> bool:
    """Whether all the parts' hints were found in a table with these slots."""

    def is_current(part: Part) -> bool:
        noted = [id(each()) for each in _sources.get(part.hints) or ()]
        return noted == [id(each) for each in _subjects(part, slots)]

    return all(map(is_current, parts))


def _subjects(part: Part, slots: jax.Array) -> list[Any]:
    return [part.batch.low, part.batch.high, slots]
