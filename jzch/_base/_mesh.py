"""Finds the mesh that a table is on, and runs a function on each of its devices."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jzch._base._array_compat import standard_promotion

# The GPU benchmark sets this, in order to time the exchange on a mesh of one device.
always_exchange = jax.make_user_context(default_value=False)


class Shards(NamedTuple):
    """How a table lies on a mesh: it is split over `axes`, and replicated over the other axes.

    A batch is split over all the axes, whatever its own sharding, so that no device repeats
    another's work. For a replicated batch, that costs only a local slice.
    """

    mesh: AbstractMesh
    axes: tuple[str, ...]

    @property
    def all_axes(self) -> tuple[str, ...]:
        return tuple(self.mesh.axis_names)

    @property
    def replica_axes(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.all_axes if axis not in self.axes)

    @property
    def size(self) -> int:
        """How many shards the table has."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def has_replicas(self) -> bool:
        return self.mesh.size > self.size

    @property
    def exchanges(self) -> bool:
        """Whether ids are sent to their shards, which is needless on a mesh of one device."""
        return self.mesh.size > 1 or always_exchange.value

    @property
    def table_spec(self) -> P:
        return P(self.axes or None)

    @property
    def batch_spec(self) -> P:
        return P(self.all_axes)

    def each(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """Wraps `function` in a `shard_map`. Call the result inside `automatic`."""
        return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    @standard_promotion()
    def automatic(self, function: Callable[..., Any], out_specs: Any, *args: Any) -> Any:
        """Calls `function` with every mesh axis Auto. `out_specs` apply to the Explicit axes."""
        with jax.sharding.use_abstract_mesh(self.mesh):
            explicit = self.mesh.explicit_axes
            if not explicit:
                return function(*args)
            kept = jax.tree.map(lambda spec: _only(spec, explicit), out_specs)
            return jax.sharding.auto_axes(function, axes=explicit, out_sharding=kept)(*args)

    def spec_like(self, array: jax.Array, shape: tuple[int, ...]) -> P:
        """Returns the array's Explicit spec, less axes that do not evenly divide `shape`."""
        pairs = zip(jax.typeof(array).sharding.spec, shape, strict=False)
        sizes = self.mesh.shape
        return P(*(None if n % math.prod(map(sizes.get, _names(a))) else a for a, n in pairs))


def shards_of(axes: tuple[str, ...], array: jax.Array, *others: Any) -> Shards | None:
    """Returns the `Shards` of a table, given its axes and one of its arrays, or None on one device.

    A table stores only the names of its axes, so that it can move between meshes. Inside the
    caller's own `shard_map` a table is unsharded, so the result is None there too. An Explicit mesh
    of one device does get `Shards`: it exchanges nothing, but its arrays' types need `automatic`.
    """
    ambient = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(each).sharding.mesh for each in (array, *jax.tree.leaves(others)))
    mesh = next((mesh for mesh in meshes if not mesh.empty), ambient)
    alone = mesh.empty or not (Shards(mesh, ()).exchanges or mesh.explicit_axes)
    if alone or mesh.manual_axes or ambient.manual_axes:
        return None
    typed = leading_axes(jax.typeof(array).sharding)
    shards = Shards(mesh, typed if typed or mesh.size == 1 else axes)
    if not set(shards.axes) <= set(mesh.axis_names) or array.shape[0] % shards.size:
        raise ValueError(
            f"This table has {array.shape[0]} segments, to be split over {shards.axes}, which does "
            f"not fit the mesh {dict(mesh.shape)}. To move a table to another mesh, create one "
            "there and use jzch.checkpoint.restore."
        )
    return shards


def on_shards(
    axes: tuple[str, ...], function: Callable[..., Any], split: Any, *replicated: Any
) -> Any:
    """Calls `function(split, *replicated)` on each shard of a table's arrays, with no exchange."""
    shards = shards_of(axes, jax.tree.leaves(split)[0])
    if shards is None:
        return function(split, *replicated)
    spec = shards.table_spec

    def on_mesh(*operands: Any) -> Any:
        return shards.each(function, (spec, *(P() for _ in replicated)), spec)(*operands)

    return shards.automatic(on_mesh, spec, split, *replicated)


def with_auto_axes(function: Callable[..., Any], like: jax.Array | None, *args: Any) -> Any:
    """Calls `function` with every mesh axis Auto, so that its gathers need no `out_sharding`.

    On an Explicit mesh, the results are sharded as `like` is, or replicated if `like` is None.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(*args)
    spec = P() if like is None else jax.typeof(like).sharding.spec
    return Shards(mesh, ()).automatic(function, spec, *args)


def varying(*trees: Any) -> frozenset[str]:
    """The axes of a caller's `shard_map` over which any of these arrays may differ."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    types = map(jax.typeof, jax.tree.leaves(trees))
    return frozenset().union(*(each.manual_axis_type.varying for each in types))


def by_variation(trees: Mapping[Any, Any], *shared: Any) -> list[list[Any]]:
    """Groups the keys whose trees, together with `shared`, vary over the same `shard_map` axes.

    A call's results vary over every axis that any operand does, so only trees of one group can
    share a call.
    """
    groups = collections.defaultdict(list)
    for key, tree in trees.items():
        groups[varying(tree, shared)].append(key)
    return list(groups.values())


def vary(tree: Any, axes: frozenset[str]) -> Any:
    """Casts each array's type so that it also varies over these `shard_map` axes."""

    def cast(array: jax.Array) -> jax.Array:
        more = tuple(sorted(axes - varying(array)))
        return jax.lax.pcast(array, more, to="varying") if more else array

    return jax.tree.map(cast, tree)


def result_types(results: Any, *operands: Any) -> list[Any]:
    """The abstract values of a kernel's results, given their shapes and its abstract operands."""
    leaves = jax.tree.leaves(results)
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return [jax.core.ShapedArray(each.shape, each.dtype) for each in leaves]

    def zeros(*operands: Any) -> Any:
        return vary([jax.numpy.zeros(each.shape, each.dtype) for each in leaves], varying(operands))

    return list(jax.make_jaxpr(zeros)(*operands).out_avals)


def unvarying(aval: Any) -> Any:
    """Returns an abstract value without its varying axes.

    In a caller's `shard_map`, JAX requires a loop's carry to keep its varying axes. That check is
    needless while a kernel is lowered.
    """
    plain = jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type, sharding=aval.sharding)
    return plain.update(memory_space=aval.memory_space)


def gathered(tree: Any, like: jax.Array) -> Any:
    """All-gathers over the `shard_map` axes on which `tree` varies and `like` does not."""
    if not (axes := varying(tree) - varying(like)):
        return tree
    names = tuple(sorted(axes))
    return jax.tree.map(lambda a: jax.lax.all_gather(a, names, to="invarying"), vary(tree, axes))


def in_mesh_order(axes: tuple[str, ...], mesh: Any) -> bool:
    return axes == tuple(axis for axis in mesh.axis_names if axis in axes)


def leading_axes(sharding: NamedSharding) -> tuple[str, ...]:
    return _names(next(iter(sharding.spec), None))


def axes_of(array: Any) -> tuple[str, ...]:
    """Returns the mesh axes that a concrete array's first dimension is split over."""
    sharding = getattr(array, "sharding", None)
    return leading_axes(sharding) if isinstance(sharding, NamedSharding) else ()


def _names(axes: Any) -> tuple[str, ...]:
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


def _only(spec: P, axes: tuple[str, ...]) -> P:
    return P(*(tuple(name for name in _names(each) if name in axes) or None for each in spec))
