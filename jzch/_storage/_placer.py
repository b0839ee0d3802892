"""Chooses the shardings of arrays that are read from a file, from the template tree `like`."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from jzch._base._moves import MEMORY_KIND, in_host_memory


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
        """Returns a leaf's sharding. `axes` are the mesh axes that its table is split over."""
        if (real := _real_sharding(leaf)) is not None:
            return real
        if isinstance(leaf, jax.Array) and not axes:
            return None
        spec = P(axes) if axes else getattr(getattr(leaf, "sharding", None), "spec", P())
        needed = set(jax.tree.leaves(tuple(spec)))
        if not needed <= set(self._mesh.axis_names if self._mesh else ()):
            raise ValueError(
                f"{name!r} is split over the mesh axes {sorted(needed)}, but `like` does not say "
                "on which devices; jax.eval_shape drops that. Read it under `with "
                "jax.set_mesh(mesh):`, or give `like` real arrays or their shardings."
            )
        sharding = None if self._mesh is None else NamedSharding(self._mesh, spec)
        return _on_host(sharding) if in_host_memory(leaf) else sharding


def beside(
    leaf: Any, default: Sharding | None, on_host: bool, was_offloaded: bool = False
) -> Sharding | None:
    """Returns the sharding, with its memory kind, of a table's weights or its optimizer's state.

    `nnx.eval_shape`, and `jax.eval_shape` in jax 0.10, drop the memory kind from an abstract array.
    So a leaf also goes to the host if its table is `on_host`, or if it `was_offloaded` and is an
    abstract array that names no devices.
    """
    real = _real_sharding(leaf)
    on_host |= was_offloaded and real is None and isinstance(leaf, jax.ShapeDtypeStruct)
    return _on_host(real or default) if on_host or in_host_memory(leaf) else real or default


def _on_host(sharding: Sharding | None) -> Sharding:
    with jax.set_mesh(None):
        return (sharding or jax.numpy.zeros(()).sharding).with_memory_kind(MEMORY_KIND)


def _real_sharding(leaf: Any) -> Sharding | None:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(leaf, jax.Array):
        return sharding if leaf.committed else None
    if isinstance(sharding, NamedSharding):
        return sharding if isinstance(sharding.mesh, Mesh) else None
    # An abstract array that was made from an uncommitted one has this single-device sharding.
    return None if sharding == make_single_device_sharding(jax.local_devices()[0]) else sharding


def placed_as(array: Any, values: Any) -> jax.Array:
    """Broadcasts host `values` to the shape of `array`, and puts them on the same devices."""
    values = np.broadcast_to(values, array.shape)
    if not getattr(array, "committed", False):
        return jnp.array(values)
    return jax.make_array_from_callback(array.shape, array.sharding, lambda at: values[at].copy())
