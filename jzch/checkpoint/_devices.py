"""Builds each shard of a restored array on its own device."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding

from jzch import _backend
from jzch._base import _hosts, _memory
from jzch._base._moves import MEMORY_KIND, in_host_memory
from jzch._storage import _offload
from jzch.checkpoint import _stored

Index = tuple[slice, ...]


def together(shared: bool) -> contextlib.AbstractContextManager[None]:
    return _hosts.together(shared, "The checkpoint")


def build(
    shape: tuple[int, ...],
    dtype: Any,
    sharding: Sharding | None,
    read: Callable[[Index], Any],
    at_once: bool = False,
) -> jax.Array:
    """Builds an array from the slices that `read` returns.

    Each process reads only its own shards. It reads a shard in blocks, unless `at_once` is set.
    """
    return _memory.within_memory(
        functools.partial(_build, shape, dtype, sharding, read, at_once),
        math.prod(shape) * np.dtype(dtype).itemsize,
        sharding,
        f"A restored array of shape {shape}",
        "Restore into a smaller capacity, on more machines, or with tier=.",
    )


def _build(
    shape: tuple[int, ...],
    dtype: Any,
    sharding: Sharding | None,
    read: Callable[[Index], Any],
    at_once: bool,
) -> jax.Array:
    with jax.set_mesh(None):
        if sharding is None:
            return _shard(tuple(slice(0, n) for n in shape), dtype, None, read, at_once)
        shards: dict[Any, jax.Array] = {}
        made: dict[Any, jax.Array] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            bounds = tuple(s.indices(n)[:2] for s, n in zip(index or (), shape, strict=True))
            home = make_single_device_sharding(device, memory_kind=sharding.memory_kind)
            if bounds in made:
                shards[device] = jax.device_put(made[bounds], home)
            else:
                index = tuple(slice(*each) for each in bounds)
                shards[device] = made[bounds] = _shard(index, dtype, home, read, at_once)
        arrays = list(shards.values())
        return _offload.retyped(
            jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=dtype)
        )


def _shard(
    index: Index, dtype: Any, home: Any, read: Callable[[Index], Any], at_once: bool
) -> jax.Array:
    shape = tuple(each.stop - each.start for each in index)
    step = max(1, _stored.BLOCK_BYTES // max(1, math.prod(shape[1:]) * np.dtype(dtype).itemsize))
    on_host = home is not None and home.memory_kind == MEMORY_KIND
    # Of the arrays in host memory, only a table's weights and its state can be filled in blocks.
    if at_once or shape[0] <= step or (on_host and len(shape) < 3):
        return jax.device_put(read(index), home, may_alias=False)
    make = jax.jit(_offload.zeros, static_argnums=(0, 1, 2), out_shardings=home)
    array: jax.Array = _offload.retyped(make(shape, dtype, on_host))
    first, stop = index[0].start, index[0].stop
    for start in range(first, stop, step):
        block = read((slice(start, min(start + step, stop)), *index[1:]))
        array = _paste(array, block, start - first).block_until_ready()
    return array


@functools.partial(jax.jit, donate_argnums=0)
def _paste(array: jax.Array, block: jax.Array, start: int) -> jax.Array:
    if not in_host_memory(array):
        return jax.lax.dynamic_update_slice_in_dim(array, block, start, axis=0)
    rows = block.reshape(-1, block.shape[-1])
    first = jnp.int32(start) * array.shape[1]
    return _backend.put_rows(array, first + jnp.arange(len(rows), dtype=np.int32), rows)
