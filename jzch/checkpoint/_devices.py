"""Decides where restored arrays go, and builds each shard on its own device."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from jzch import _backend
from jzch._base import _memory, _mesh
from jzch._storage import _offload
from jzch.checkpoint import _stored

Index = tuple[slice, ...]


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def together(shared: bool) -> contextlib.AbstractContextManager[None]:
    return _mesh.together(shared, "The checkpoint")


class Placer:
    """Gives a sharding to each leaf of `like`. None stands for an uncommitted array."""

    def __init__(self, leaves: Iterable[Any]) -> None:
        given = [sharding for sharding in map(_real_sharding, leaves) if sharding is not None]
        meshes = {sharding.mesh for sharding in given if isinstance(sharding, NamedSharding)}
        ambient = jax.sharding.get_mesh()
        self._mesh = ambient if not ambient.empty else meshes.pop() if len(meshes) == 1 else None
        if self._mesh is not None:
            given.append(NamedSharding(self._mesh, P()))
        self.shared = not all(sharding.is_fully_addressable for sharding in given)

    def of(self, name: str, leaf: Any, axes: tuple[str, ...] = ()) -> Sharding | None:
        """`axes` are those that the leaf's table is split over."""
        if (real := _real_sharding(leaf)) is not None:
            return real
        if isinstance(leaf, jax.Array) and not axes:
            return None
        spec = P(axes) if axes else getattr(getattr(leaf, "sharding", None), "spec", P())
        needed = set(jax.tree.leaves(tuple(spec)))
        if not needed <= set(self._mesh.axis_names if self._mesh else ()):
            raise ValueError(
                f"{name!r} is split over the mesh axes {sorted(needed)}, but `like` does not say "
                "on which devices; jax.eval_shape drops that. Restore under `with "
                "jax.set_mesh(mesh):`, or give `like` real arrays or their shardings."
            )
        sharding = None if self._mesh is None else NamedSharding(self._mesh, spec)
        return _in_host_memory(sharding) if _offload.is_offloaded(leaf) else sharding


def beside(leaf: Any, table: Sharding | None, was_offloaded: bool = False) -> Sharding | None:
    """The sharding of optimizer state, which by default is its table's, in the leaf's memory."""
    if (real := _real_sharding(leaf)) is not None:
        return real
    # `nnx.eval_shape`, and `jax.eval_shape` in jax 0.10, drop the memory from a description.
    abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    offloaded = _offload.is_offloaded(leaf) or (abstract and was_offloaded)
    return _in_host_memory(table) if offloaded else table


def _in_host_memory(sharding: Sharding | None) -> Sharding:
    with jax.set_mesh(None):
        return (sharding or jax.numpy.zeros(()).sharding).with_memory_kind(_offload.MEMORY_KIND)


def _real_sharding(leaf: Any) -> Sharding | None:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(leaf, jax.Array):
        return sharding if leaf.committed else None
    if isinstance(sharding, NamedSharding):
        return sharding if isinstance(sharding.mesh, Mesh) else None
    # This is what the description of an uncommitted array has.
    return None if sharding == make_single_device_sharding(jax.local_devices()[0]) else sharding


def build(
    shape: tuple[int, ...],
    dtype: Any,
    sharding: Sharding | None,
    read: Callable[[Index], Any],
    whole: bool = False,
) -> jax.Array:
    """The array whose slices `read` gives. A process reads its own shards, in blocks or `whole`."""
    return _memory.within_memory(
        functools.partial(_build, shape, dtype, sharding, read, whole),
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
    whole: bool,
) -> jax.Array:
    with jax.set_mesh(None):
        if sharding is None:
            return _shard(tuple(slice(0, n) for n in shape), dtype, None, read, whole)
        shards: dict[Any, jax.Array] = {}
        made: dict[Any, jax.Array] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            bounds = tuple(s.indices(n)[:2] for s, n in zip(index or (), shape, strict=True))
            home = make_single_device_sharding(device, memory_kind=sharding.memory_kind)
            if bounds in made:
                shards[device] = jax.device_put(made[bounds], home)
            else:
                index = tuple(slice(*each) for each in bounds)
                shards[device] = made[bounds] = _shard(index, dtype, home, read, whole)
        arrays = list(shards.values())
        return _offload.retyped(
            jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=dtype)
        )


def _shard(
    index: Index, dtype: Any, home: Any, read: Callable[[Index], Any], whole: bool
) -> jax.Array:
    shape = tuple(each.stop - each.start for each in index)
    step = max(1, _stored.BLOCK_BYTES // max(1, math.prod(shape[1:]) * np.dtype(dtype).itemsize))
    offloaded = home is not None and home.memory_kind != "device"
    if whole or shape[0] <= step or offloaded:
        return jax.device_put(read(index), home, may_alias=False)
    array: jax.Array = jax.jit(_backend.zeros, static_argnums=(0, 1), out_shardings=home)(
        shape, dtype
    )
    first, stop = index[0].start, index[0].stop
    for start in range(first, stop, step):
        block = read((slice(start, min(start + step, stop)), *index[1:]))
        array = _paste(array, block, start - first).block_until_ready()
    return array


@functools.partial(jax.jit, donate_argnums=0)
def _paste(array: jax.Array, block: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, block, start, axis=0)
