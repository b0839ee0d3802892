"""Reads a frozen table on a mesh. Each shard sees every id and reads its own; the sums are added.

That takes no rounds, so it suits the small batches of serving. Replicas share the batch.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jzch._base._contract import Batch, FrozenArrays, Pooled
from jzch._base._format import FrozenLayout
from jzch._base._mesh import Shards

Lookup = Callable[[FrozenArrays, Batch, int], Pooled]


def read(
    shards: Shards, lookup: Lookup, arrays: FrozenArrays, batch: Batch, bags: int, locates: bool
) -> jax.Array:
    """The sums of a flat batch's bags, or its rows. For use under `shards.automatic`."""
    sharing = shards.replica_axes
    ways, jagged = math.prod(shards.mesh.shape[axis] for axis in sharing), batch.owners is not None
    if not jagged:
        batch = jax.tree.map(lambda array: array.reshape(bags, -1), batch)

    def pad(array: jax.Array | None, fill: int) -> jax.Array | None:
        if array is None or ways == 1:
            return array
        widths = [(0, -len(array) % ways)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=fill)

    def on_device(arrays: FrozenArrays, batch: Batch) -> jax.Array:
        found = lookup(
            arrays, jax.tree.map(jnp.ravel, batch), bags if jagged else batch.low.shape[0]
        )
        axes = shards.axes + sharing * jagged
        if not locates:
            return jax.lax.psum(found.sums, axes)
        first = arrays.layout[0, 0, FrozenLayout.SHARD].astype(jnp.int32) * arrays.records.shape[1]
        return jax.lax.pmax(jnp.where(found.hints < 0, -1, found.hints + first), axes)

    even = Batch._make(map(pad, batch, (0, 0, -1, bags, 0)))
    split = P(sharing or None)
    each = shards.each(on_device, (shards.table_spec, split), P() if jagged else split)
    return each(arrays, even)[:bags]
