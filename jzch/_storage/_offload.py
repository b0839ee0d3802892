"""Makes and reads an optimizer's rows in pinned host memory, without moving the whole array.

An array's type says which memory it is in, so these work under `jit` and `shard_map`. The kernel
that writes rows takes them wherever they are; see `jzch.ffi._calls`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import compute_on
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jzch import _backend

MEMORY_KIND = "pinned_host"
_HOST, _DEVICE = jax.memory.Space.Host, jax.memory.Space.Device

# In jax 0.10 the plain name is an older function, which cannot say where its results go.
_compute_on: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)


def is_offloaded(array: Any) -> bool:
    """Whether an array, a tracer or a `ShapeDtypeStruct` is in host memory. None is not."""
    described = array.sharding if isinstance(array, jax.ShapeDtypeStruct) else None
    if described is not None and described.memory_kind == MEMORY_KIND:
        return True
    typed = isinstance(array, jax.Array | jax.ShapeDtypeStruct)
    return typed and jax.typeof(array).memory_space == _HOST


def zeros(shape: tuple[int, ...]) -> jax.Array:
    """One shard's uint32 zeros in host memory. They never pass through device memory."""

    def on_cpu() -> jax.Array:
        return jax.device_put(_backend.zeros(shape, jnp.uint32), _HOST)

    elsewhere = _on_host(lambda: jnp.zeros(shape, jnp.uint32), _HOST)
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
    pairs = jnp.stack(jnp.divmod(places, rows.shape[1]), axis=-1)
    if is_offloaded(rows):
        return _on_host(_gather, _DEVICE)(rows, jax.device_put(pairs, _HOST))
    return _gather(rows, pairs)


def _gather(rows: jax.Array, pairs: jax.Array) -> jax.Array:
    # Not `rows[...]`, whose own index arrays would be in device memory.
    axes = jax.lax.GatherDimensionNumbers((1,), (0, 1, 2), (0, 1))
    return jax.lax.gather(rows, pairs, axes, (1, 1, 1, rows.shape[-1]), mode="promise_in_bounds")


def _on_host(function: Callable[..., jax.Array], result: Any) -> Callable[..., jax.Array]:
    return _compute_on(function, compute_type="device_host", out_memory_spaces=result)
