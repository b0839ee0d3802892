"""The paths of leaves, and the names of tables."""

from collections.abc import Sequence
from typing import Any

import jax

from jzch._storage._cache_mark import CacheKey

Path = tuple[str, ...]

BOX = "value"  # The key that a Flax variable adds.
_BOX_KEY = jax.tree_util.GetAttrKey(BOX)
_CACHE_KEY = CacheKey()


def path_of(keys: Any) -> Path:
    """Converts JAX's key path to the strings that a checkpoint records."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys if key != _CACHE_KEY)


def bare(path: Path) -> Path:
    return tuple(key for key in path if key != BOX)


def split(path: Path) -> Path:
    """Splits each key at its dots, so that paths with the same dotted name are equal."""
    return tuple(part for key in path for part in key.split("."))


def unboxed_keys(keys: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(key for key in keys if key not in (_BOX_KEY, _CACHE_KEY))


def saved_name(path: Path) -> str:
    """Returns `name_of` for a path of strings, for use in messages.

    Such a path cannot tell a Flax box from a user's key named "value", so both are dropped.
    """
    return name_of([*map(jax.tree_util.DictKey, bare(path))])


def name_of(path: Sequence[Any]) -> str:
    """A dotted path that is the same whether or not Flax has boxed the value."""
    keys = list(unboxed_keys(path))
    # An NNX module exposes its `arrays` as `table`.
    if keys and getattr(keys[-1], "key", None) == "arrays":
        keys[-1] = jax.tree_util.DictKey("table")
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".") or "table"


def table_path(stack: str, name: str) -> str:
    """The path of a collection's table, given its stack's. A plain table has no name."""
    if not name:
        return stack
    parent = stack.split(".")[:-1]
    return ".".join([*(parent[:-1] if parent[-1:] == ["stacks"] else parent), name])


def endings(name: str) -> list[str]:
    """Returns every suffix of a dotted name. These are the table's names within its subtrees."""
    keys = name.split(".")
    return [".".join(keys[n:]) for n in range(len(keys))]


def dotted(name: object) -> str:
    """Returns a name as ".a.b.", so that a substring test matches only a run of complete keys."""
    return f".{str(name).replace('/', '.')}."
