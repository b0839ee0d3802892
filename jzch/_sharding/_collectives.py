"""The collectives of the exchange. They run on each device of a `shard_map`."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jzch._base import _stacking
from jzch._base._mesh import Shards


def swap(shards: Shards, array: jax.Array) -> jax.Array:
    """Sends row i to shard i, and returns what each shard sent here."""
    if shards.size == 1:
        return array
    return jax.lax.all_to_all(_as_sent(array), shards.axes, 0, 0).view(array.dtype)


def swap_all(shards: Shards, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Applies `swap` to each array, with one collective for all the arrays of a dtype."""
    by_type, swapped = collections.defaultdict(list), list(arrays)
    for i, array in enumerate(arrays):
        if array.size:
            by_type[array.dtype].append(i)
    for group in by_type.values():
        rows = [arrays[i].reshape(shards.size, -1) for i in group]
        sizes = [row.shape[1] for row in rows]
        pieces = _stacking.split(swap(shards, jnp.concatenate(rows, 1)), sizes, 1)
        for i, piece in zip(group, pieces, strict=True):
            swapped[i] = piece.reshape(arrays[i].shape)
    return swapped


def with_replicas(shards: Shards, received: jax.Array) -> jax.Array:
    """Gathers what all this shard's replicas received: a row from each device, in batch order."""
    rest, axes = received.shape[1:], shards.replica_axes + shards.axes
    if not received.size:
        return jnp.zeros((shards.mesh.size, *rest), received.dtype)
    if shards.has_replicas:
        received = jax.lax.all_gather(_as_sent(received), shards.replica_axes).view(received.dtype)
    grid = received.reshape(*(shards.mesh.shape[axis] for axis in axes), *rest)
    grid = jnp.moveaxis(grid, [axes.index(axis) for axis in shards.all_axes], range(len(axes)))
    return grid.reshape(shards.mesh.size, *rest)


def _as_sent(array: jax.Array) -> jax.Array:
    """Views bfloat16 as uint16, because on the CPU XLA would send bfloat16 as float32."""
    return array.view(jnp.uint16) if array.dtype == jnp.bfloat16 else array
