"""Lets an update read a lookup's cotangent where it lies.

A stack's gradient holds a float32 copy of its own columns of the cotangent, so that it is small and
of one type wherever it goes. If it reaches the update unchanged, in the same trace, the update
takes the cotangent itself. Nothing then uses the copy, and XLA does not make it.
"""

from typing import Any

import jax.numpy as jnp

from jzch._base._contract import Part
from jzch._base._notes import Notes
from jzch._ops._arrangement import Arrangement

# By the values of a copy: its bag ids, and the values and bag ids of the original.
_originals = Notes[tuple[Any, Any, Any]]()


def copied(part: Part, arrangement: Arrangement | None = None, stack: int = 0) -> Part:
    """The part in float32. If its values are a whole arrangement's, only one stack's are kept."""
    values, bag_ids = part.values, part.batch.bag_ids
    if arrangement is not None and len(arrangement.of_stack(stack)) < len(arrangement.columns):
        values, bag_ids = arrangement.extract(stack, values, bag_ids)
    elif values.dtype == jnp.float32:
        return part
    values = values.astype(jnp.float32)
    _originals.add(values, (bag_ids, part.values, part.batch.bag_ids))
    return part._replace(values=values, batch=part.batch._replace(bag_ids=bag_ids))


def original(part: Part) -> Part:
    """What the part was copied from, if that is known; or else the part."""
    noted = _originals.get(part.values)
    if noted is None or noted[0] is not part.batch.bag_ids:
        return part
    return part._replace(values=noted[1], batch=part.batch._replace(bag_ids=noted[2]))
