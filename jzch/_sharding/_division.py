"""Pads a batch so that its bags, and its entries, divide evenly among the devices of a mesh."""

import math

import jax
import jax.numpy as jnp

from jzch._base._contract import Batch, Part
from jzch._base._mesh import Shards
from jzch._inputs import _batch


def share(shards: Shards, size: int) -> int:
    """Returns each device's share of `size` items, rounded up."""
    return -(-size // shards.mesh.size)


def even(shards: Shards, batch: Batch, bags: int) -> Batch:
    """Pads the batch, and returns it as [bags, length], or flat if it is jagged."""
    if batch.bag_ids is None:
        batch = jax.tree.map(lambda array: array.reshape(bags, -1), batch)
    else:
        batch = _batch.flatten(batch, bags)
    padded: Batch = jax.tree.map(lambda array: _pad(shards, array), batch)
    bag_ids = None if batch.bag_ids is None else _pad(shards, batch.bag_ids, bags)
    return padded._replace(table_ids=_pad(shards, batch.table_ids, -1), bag_ids=bag_ids)


def even_part(shards: Shards, part: Part) -> Part:
    """Pads a part's values and its batch.

    Values of width 0 get one column, since jax 0.11.2 crashes on an empty `shard_map` operand.
    """
    bags, width = bags_of(part), part.values.shape[-1]
    values = part.values.reshape(bags, width) if width else jnp.zeros((bags, 1), jnp.float32)
    return Part(_pad(shards, values), even(shards, part.batch, bags))


def bags_of(part: Part) -> int:
    return math.prod(part.values.shape[:-1])


def _pad(shards: Shards, array: jax.Array, fill: int = 0) -> jax.Array:
    extra = -len(array) % shards.mesh.size
    return jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1), constant_values=fill)
