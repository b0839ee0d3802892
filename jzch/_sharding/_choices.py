"""Searches and samples a table on a mesh. Call these under `shards.automatic`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jzch import _backend
from jzch._base._contract import Batch, Picked
from jzch._base._mesh import Shards


def search(
    shards: Shards, find: Callable[..., Picked], arrays: Any, queries: jax.Array, excluded: Batch
) -> Picked:
    """Runs `find` for every query on each device, and merges the devices' best ids.

    The replicas of a shard divide its rows among themselves.
    """
    sharing = shards.replica_axes

    def on_device(arrays: Any, queries: jax.Array, excluded: Batch) -> Picked:
        place = jax.lax.axis_index(sharing) if sharing else 0
        partition = jnp.array([place, shards.mesh.size // shards.size], jnp.uint32)
        own = find(arrays, queries, excluded, partition)
        every = jax.lax.all_gather(own[:-1], shards.all_axes, axis=1, tiled=True)
        return _backend.best_of(Picked._make([*every, own.token]), own.low.shape[1])

    return shards.each(on_device, (shards.table_spec, P(), P()), P())(arrays, queries, excluded)


def draw(shards: Shards, pick: Callable[..., Picked], arrays: Any, words: jax.Array) -> Picked:
    """Draws random ids.

    The shards exchange their sizes, and each answers the draws that land in its own segments.
    """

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
