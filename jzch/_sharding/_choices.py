"""Searches and samples a table on a mesh. For use under `shards.automatic`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jzch import _backend
from jzch._base._contract import Batch, Picked
from jzch._base._mesh import Shards
from jzch._inputs._batch import owners_of


def search(
    shards: Shards, find: Callable[..., Picked], arrays: Any, queries: jax.Array, excluded: Batch
) -> Picked:
    """Each shard `find`s its own best for every query. Replicas share the queries."""
    sharing, count = shards.replica_axes, len(queries)
    ways = math.prod(shards.mesh.shape[axis] for axis in sharing)

    def on_device(arrays: Any, queries: jax.Array, excluded: Batch, owners: jax.Array) -> Picked:
        first = jax.lax.axis_index(sharing) * len(queries) if sharing else 0
        own = find(arrays, queries, excluded._replace(owners=owners - first))
        if shards.size == 1:
            return own
        every = jax.lax.all_gather(own[:-1], shards.axes, axis=1, tiled=True)
        best = _backend.best_of(Picked._make([*every, own.token]), own.low.shape[1])
        refused = jnp.isnan(own.numbers) & ~own.present  # All the shards refuse alike.
        return best._replace(numbers=jnp.where(refused, jnp.nan, best.numbers))

    split = P(sharing or None)
    each = shards.each(
        on_device, (shards.table_spec, split, P(), P()), Picked._make([split] * 4 + [P()])
    )
    queries = jnp.pad(queries, [(0, -count % ways), (0, 0)])
    *found, token = each(arrays, queries, excluded, owners_of(excluded, count))
    return Picked._make([*(array[:count] for array in found), token])


def draw(shards: Shards, pick: Callable[..., Picked], arrays: Any, words: jax.Array) -> Picked:
    """The shards tell each other their sizes, and each gives the ids that fall to it."""

    def gather(sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
        first = jax.lax.axis_index(shards.axes) * len(sizes)
        return jax.lax.all_gather(sizes, shards.axes, tiled=True), first

    def on_device(arrays: Any, words: jax.Array) -> Picked:
        if shards.size == 1:
            return pick(arrays, words)
        own = pick(arrays, words, gather=gather)
        ids = jnp.stack([own.low, own.high, own.present.astype(jnp.uint32)])
        low, high, present = jax.lax.psum(ids, shards.axes)
        return own._replace(low=low, high=high, present=present != 0)

    return shards.each(on_device, (shards.table_spec, P()), P())(arrays, words)
