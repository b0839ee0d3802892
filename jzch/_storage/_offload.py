"""Makes a table's vectors, or an optimizer's rows, in pinned host memory.

An array's type says which memory it is in, so this works under `jit` and `shard_map`. The kernels
take rows wherever they are; see `jzch.ffi._calls`.
"""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jzch import _backend
from jzch._base import _moves
from jzch._base._moves import HOST, MEMORY_KIND, in_host_memory


def zeros(shape: tuple[int, ...], dtype: DTypeLike, on_host: bool) -> jax.Array:
    """One shard's zeros. Those for host memory never pass through device memory."""
    if not on_host:
        return _backend.zeros(shape, dtype)

    def on_cpu() -> jax.Array:
        return jax.device_put(_backend.zeros(shape, dtype), HOST)

    elsewhere = _moves.on_host(lambda: jnp.zeros(shape, dtype), HOST)
    return jax.lax.platform_dependent(cpu=on_cpu, default=elsewhere)


def retyped(array: jax.Array) -> jax.Array:
    """An array on one device, with its memory in its type. `jit` aborts on one that lacks it.

    JAX drops it from the `data` of a shard, and from an array that is put together from one.
    """
    if array.sharding.memory_kind != MEMORY_KIND or in_host_memory(array):
        return array
    mesh = Mesh([*array.devices()], "shard")
    named = NamedSharding(mesh, PartitionSpec(), memory_kind=MEMORY_KIND)
    return jax.device_put(jax.device_put(array, named), array.sharding)  # Neither copies.
