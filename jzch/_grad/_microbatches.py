"""Tells the arguments that are stacked microbatches from those that every microbatch gets."""

from collections.abc import Callable
from typing import Any

import jax

from jzch import _trees
from jzch._base._checks import is_key
from jzch._base._mesh import leading_axes
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch, is_stacked

_HOW = (
    "Stack microbatches along a new first axis: x.reshape(n, -1, ...) for arrays and Ids, and "
    "x.split(n) for Bags and a jzch.batch"
)


class Microbatches:
    """A loss's arguments after the first. Leaves for which `is_shared` holds are never stacked.

    Attributes:
        count: The number of microbatches.
        stacked: The arrays that have an item for each microbatch, along their first axis.
    """

    def __init__(
        self, args: Any, kwargs: Any, is_shared: Callable[[Any], bool] = lambda _: False
    ) -> None:
        def is_whole(node: Any) -> bool:
            return _trees.is_table(node) or is_shared(node)

        _refuse_unstacked(args, kwargs, is_whole)
        pairs, self._tree = jax.tree.flatten_with_path((args, kwargs), is_whole)
        self._leaves = leaves = [leaf for _, leaf in pairs]
        arrays = [i for i, x in enumerate(leaves) if not is_whole(x) and _trees.is_array(x)]
        named = {_name(pairs[i][0]): leaves[i] for i in arrays if leaves[i].ndim}
        self.count = _count(named)
        _refuse_sharded(named)
        # With the same key, every microbatch would drop out the same places.
        keys = [i for i in arrays if is_key(leaves[i]) and not leaves[i].ndim]
        for i in keys:
            leaves[i] = jax.random.split(leaves[i], self.count)
        self._places = [i for i in arrays if leaves[i].ndim]
        self.stacked = [leaves[i] for i in self._places]

    def arguments(self, items: list[Any]) -> tuple[Any, Any]:
        """Returns (args, kwargs) for the microbatch that has these items of `stacked`."""
        own = dict(zip(self._places, items, strict=True))
        return jax.tree.unflatten(self._tree, [own.get(*pair) for pair in enumerate(self._leaves)])


def _refuse_unstacked(args: Any, kwargs: Any, is_whole: Callable[[Any], bool]) -> None:
    """Refuses one batch of bags. Its leaves have a first axis, but not of microbatches."""

    def is_leaf(node: Any) -> bool:
        return isinstance(node, Bags | FeatureBatch) or is_whole(node)

    for path, node in jax.tree.leaves_with_path((args, kwargs), is_leaf):
        if isinstance(node, Bags | FeatureBatch) and not is_stacked(node):
            raise ValueError(
                f"With accumulate=True the arguments are stacked microbatches, but {_name(path)} "
                f"is a single {type(node).__name__}. {_HOW}."
            )


def _refuse_sharded(arrays: dict[str, Any]) -> None:
    """Refuses a first axis that is split over Explicit mesh axes, which cannot be scanned."""
    for name, array in arrays.items():
        if isinstance(array, jax.Array) and (axes := leading_axes(jax.typeof(array).sharding)):
            raise ValueError(
                f"The microbatches run one after another, but {name} has them on different "
                f"devices. Shard its second axis instead, with P(None, {axes})."
            )


def _count(arrays: dict[str, Any]) -> int:
    """Returns the size of the first axis, which these arrays, by name, must share."""
    if not arrays:
        raise ValueError(
            "With accumulate=True the arguments after the first are stacked microbatches, but "
            f"none of them is an array with a first axis. {_HOW}."
        )
    (first, count), *others = ((name, array.shape[0]) for name, array in arrays.items())
    for name, size in others:
        if size != count:
            raise ValueError(
                f"With accumulate=True every array has an item for each microbatch, but {first} "
                f"has {count} and {name} has {size}. {_HOW}. Let the loss close over an array "
                "that all microbatches share, and make a random key with jax.random.key."
            )
    if count == 0:
        raise ValueError(f"There is no mean of 0 microbatches, which {first} has.")
    return int(count)


def _name(path: Any) -> str:
    """Names a leaf of (args, kwargs) for an error. The parameters are argument 0."""
    _, key, *rest = path
    argument = key.idx + 1 if isinstance(key, jax.tree_util.SequenceKey) else repr(key.key)
    return f"argument {argument}{jax.tree_util.keystr(tuple(rest))}"
