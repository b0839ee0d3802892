"""Lets an update read a lookup's cotangent without copying it.

A stack's gradient holds a float32 copy of its own columns of the cotangent, so that the gradient is
small and always has the same dtype. If the gradient reaches the update unchanged, in the same
trace, the update takes the cotangent itself. Nothing then uses the copy, and XLA does not make it.
"""

from typing import Any

import jax.numpy as jnp

from jzch._base._contract import Part
from jzch._base._notes import Notes
from jzch._ops._arrangement import Arrangement

# Maps a copy's values to the copy's bag ids, and to the original's values and bag ids.
_originals = Notes[tuple[Any, Any, Any]]()


def copied(part: Part, arrangement: Arrangement | None = None, stack: int = 0) -> Part:
    """Returns the part in float32. Given an `arrangement`, it keeps only the values of `stack`."""
    values, bag_ids = part.values, part.batch.bag_ids
    if arrangement is not None and len(arrangement.of_stack(stack)) < len(arrangement.columns):
        values, bag_ids = arrangement.extract(stack, values, bag_ids)
    elif values.dtype == jnp.float32:
        return part
    values = values.astype(jnp.float32)
    _originals.add(values, (bag_ids, part.values, part.batch.bag_ids))
    return part._replace(values=values, batch=part.batch._replace(bag_ids=bag_ids))


def original(part: Part) -> Part:
    """Returns the part that this one was copied from, or the part itself if that is not known."""
    noted = _originals.get(part.values)
    if noted is None or noted[0] is not part.batch.bag_ids:
        return part
    return part._replace(values=noted[1], batch=part.batch._replace(bag_ids=noted[2]))
