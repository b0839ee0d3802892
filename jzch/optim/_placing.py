"""Puts an optimizer's initial state on the devices where a step will return it."""

from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jzch._base import _checks

_Tree = TypeVar("_Tree")


def together(tree: _Tree) -> _Tree:
    """Replicates the tree's uncommitted arrays, such as counts, on its committed arrays' devices.

    A step returns them there. If they started elsewhere, `jit` would compile the step a second
    time.
    """
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    if not _checks.is_concrete(arrays):
        return tree
    shardings = [array.sharding for array in arrays if array.committed]
    if len({frozenset(each.device_set) for each in shardings}) != 1:
        return tree
    mesh = next((each.mesh for each in shardings if isinstance(each, NamedSharding)), None)
    target = NamedSharding(mesh, PartitionSpec()) if mesh else next(iter(shardings[0].device_set))

    def place(leaf: Any) -> Any:
        loose = isinstance(leaf, jax.Array) and not leaf.committed
        return jax.device_put(leaf, target) if loose else leaf

    return jax.tree.map(place, tree)
