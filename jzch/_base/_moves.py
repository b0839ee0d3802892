"""Reads and writes some rows of an array, in device or host memory, without moving the rest.

The array is one shard's weights [segments, rows, width], or its state [segments, rows, 1, width].
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import compute_on

HOST, _DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
MEMORY_KIND = "pinned_host"

# In jax 0.10, only `compute_on2` can choose the memory space of its results.
_compute_on: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)


def in_host_memory(array: Any) -> bool:
    """Whether this is an array, a tracer or a `ShapeDtypeStruct` in pinned host memory."""
    if not isinstance(array, jax.Array | jax.ShapeDtypeStruct):
        return False
    sharding = None if isinstance(array, jax.core.Tracer) else array.sharding
    is_pinned = sharding is not None and sharding.memory_kind == MEMORY_KIND
    return is_pinned or jax.typeof(array).memory_space == HOST


def on_host(function: Callable[..., jax.Array], result: Any) -> Callable[..., jax.Array]:
    """Wraps `function` to run on the host, and to put its result in the memory space `result`."""
    return _compute_on(function, compute_type="device_host", out_memory_spaces=result)


def take(rows: jax.Array, segment: jax.Array, row: jax.Array) -> jax.Array:
    """Returns these rows as [n, width] in device memory. An index out of range is clipped."""
    pairs = jnp.stack([segment, row], axis=-1)
    if in_host_memory(rows):
        return on_host(_gather, _DEVICE)(rows, jax.device_put(pairs, HOST))
    return _gather(rows, pairs)


def put(rows: jax.Array, segment: jax.Array, row: jax.Array, block: jax.Array) -> jax.Array:
    """Writes a block to these rows in place, and skips any row that is out of range."""
    pairs = jnp.stack([segment, row], axis=-1)
    if in_host_memory(rows):
        return on_host(_scatter, HOST)(rows, *jax.device_put((pairs, block), HOST))
    return _scatter(rows, pairs, block)


# These two avoid `rows[...]` and `rows.at[...]`, which make index arrays in device memory.
def _gather(rows: jax.Array, pairs: jax.Array) -> jax.Array:
    axes = lax.GatherDimensionNumbers((1,), tuple(range(rows.ndim - 1)), (0, 1))
    return lax.gather(rows, pairs, axes, (1,) * (rows.ndim - 1) + rows.shape[-1:], mode="clip")


def _scatter(rows: jax.Array, pairs: jax.Array, block: jax.Array) -> jax.Array:
    axes = lax.ScatterDimensionNumbers((1,), tuple(range(rows.ndim - 1)), (0, 1))
    return lax.scatter(rows, pairs, block, axes, mode="drop")
