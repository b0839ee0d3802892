"""Makes and reads an optimizer's rows in pinned host memory, without moving the whole array.

An array's type says which memory it is in, so these work under `jit` and `shard_map`. The kernel
that writes rows takes them wherever they are; see `jzch.ffi._calls`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jzch import _backend
from jzch._base import _moves
from jzch._base._moves import HOST

MEMORY_KIND = "pinned_host"


def is_offloaded(array: Any) -> bool:
    """Whether an array, a tracer or a `ShapeDtypeStruct` is in host memory. None is not."""
    described = array.sharding if isinstance(array, jax.ShapeDtypeStruct) else None
    if described is not None and described.memory_kind == MEMORY_KIND:
        return True
    typed = isinstance(array, jax.Array | jax.ShapeDtypeStruct)
    return typed and jax.typeof(array).memory_space == HOST


def zeros(shape: tuple[int, ...]) -> jax.Array:
    """One shard's uint32 zeros in host memory. They never pass through device memory."""

    def on_cpu() -> jax.Array:
        return jax.device_put(_backend.zeros(shape, jnp.uint32), HOST)

    elsewhere = _moves.on_host(lambda: jnp.zeros(shape, jnp.uint32), HOST)
    return jax.lax.platform_dependent(cpu=on_cpu, default=elsewhere)


def retyped(array: jax.Array) -> jax.Array:
    """An array on one device, with its memory in its type. `jit` aborts on one that lacks it.

    JAX drops it from the `data` of a shard, and from an array that is put together from one.
    """
    if array.sharding.memory_kind != MEMORY_KIND or is_offloaded(array):
        return array
    mesh = Mesh([*array.devices()], "shard")
    named = NamedSharding(mesh, PartitionSpec(), memory_kind=MEMORY_KIND)
    return jax.device_put(jax.device_put(array, named), array.sharding)  # Neither copies.


def take_rows(rows: jax.Array, places: jax.Array) -> jax.Array:
    """The rows of one shard with these flat numbers, as uint32 [n, words] in device memory.

    Args:
        rows: uint32 [segments, rows, 1, words], in either memory.
        places: int32 [n], all in range.
    """
    return _moves.take(rows, *jnp.divmod(places, rows.shape[1]))
