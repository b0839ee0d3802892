"""Marks a table as a cache in its pytree structure, where `jit` and savers can see it.

The mark is a node around the table's `sketch`. It adds no leaf, so a tree of shardings that was
made for the plain table is a prefix of the cache, and an NNX graph still fits its state.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import jax

_ADVICE = (
    "This table is only the cache of a tier's store, or a copy from tier.read, so it lacks ids. "
    "Save a tiered table with jzch.checkpoint.save(path, tree, tier=tier), and restore it with "
    "jzch.checkpoint.restore"
)


@dataclasses.dataclass(frozen=True)
class CacheKey:
    """The pytree key of a cache's sketch, which prints as advice.

    Orbax refuses a tree with a kind of key that it does not know, and prints the key.
    """

    def __str__(self) -> str:
        return f"<{_ADVICE}>"


@dataclasses.dataclass(frozen=True, eq=False)
class CacheMark:
    array: Any

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{_ADVICE}.")

    def __deepcopy__(self, memo: Any) -> "CacheMark":
        return CacheMark(copy.deepcopy(self.array, memo))


# flax.serialization refuses a class that it does not know, and prints its name.
CacheMark.__name__ = "a tier's cache; save it with jzch.checkpoint.save(path, tree, tier=tier)"

jax.tree_util.register_pytree_with_keys(
    CacheMark,
    lambda mark: ([(CacheKey(), mark.array)], None),
    lambda _, children: CacheMark(*children),
    lambda mark: ([mark.array], None),
)
jax.export.register_pytree_node_serialization(
    CacheMark,
    serialized_name="jzch.CacheMark",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


def is_mark(node: object) -> bool:
    return isinstance(node, CacheMark)


def unwrapped(node: Any) -> Any:
    return node.array if isinstance(node, CacheMark) else node


def unmarked(tree: Any) -> Any:
    """Returns the tree with its cache marks removed, which is how a checkpoint stores it."""

    def stops(node: object) -> bool:
        # `nnx.state` turns a mark that is outside any variable into a mapping.
        return is_mark(node) or (isinstance(node, Mapping) and [*node] == [str(CacheKey())])

    return jax.tree.map(lambda n: jax.tree.leaves(n)[0] if stops(n) else n, tree, is_leaf=stops)
