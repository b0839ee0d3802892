"""Tells a model's arrays from its other leaves, such as activation functions and dropout rates.

Elsewhere JAX takes a Python number for an array. An Equinox module keeps its settings among its
leaves, so there a number is a setting, as it is for `equinox.filter_jit` and `filter_grad`.
"""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._trees._nodes import Flat, is_table


def is_array(leaf: object) -> bool:
    """Whether a leaf is an array, a tracer or an abstract array. A type such as float32 is not."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def in_equinox(structure: Any) -> frozenset[int]:
    """Returns the positions of the leaves that lie within an Equinox module."""
    module = getattr(sys.modules.get("equinox"), "Module", None)
    if module is None:
        return frozenset()

    def positions(node: Any, first: int) -> Iterable[int]:
        kind = node.node_data()
        if kind and issubclass(kind[0], module):
            yield from range(first, first + node.num_leaves)
            return
        for child in node.children():
            yield from positions(child, first)
            first += child.num_leaves

    return frozenset(positions(structure, 0))


def dense_positions(flat: Flat) -> list[int]:
    """Returns the positions of the nodes that get a dense gradient.

    As for `jax.grad`, these are the arrays and the Python floats. In an Equinox module they are the
    arrays of floats.
    """
    inside = in_equinox(flat.tree)

    def is_dense(i: int, node: Any) -> bool:
        if i in inside:
            return is_array(node) and jnp.issubdtype(node.dtype, jnp.inexact)
        return is_array(node) or isinstance(node, float | complex)

    return [i for i, node in enumerate(flat.nodes) if i not in flat.tables and is_dense(i, node)]


def code_positions(leaves: Sequence[Any], structure: Any) -> set[int]:
    """Returns the positions of the leaves that are part of the program, and so are not stored.

    These are functions, classes and dtypes, and whatever is neither an array nor a number in an
    Equinox module. Any other object may hold data, which must not be left out without a word.
    """
    inside = in_equinox(structure)

    def is_code(i: int, leaf: Any) -> bool:
        if is_table(leaf) or is_array(leaf) or isinstance(leaf, int | float):
            return False
        is_named = callable(leaf) and hasattr(leaf, "__name__")
        return i in inside or is_named or isinstance(leaf, functools.partial | np.dtype)

    return {i for i, leaf in enumerate(leaves) if is_code(i, leaf)}


class Skeleton(NamedTuple):
    """A tree without the leaves that `jit` can trace. It is hashable if its other leaves are.

    Attributes:
        settings: The position, type and value of each other leaf. The type tells True from 1.
    """

    structure: Any
    settings: tuple[tuple[int, type, Any], ...]

    def filled(self, traceable: Iterable[Any]) -> Any:
        leaves = list(traceable)
        for i, _, setting in self.settings:
            leaves.insert(i, setting)
        return self.structure.unflatten(leaves)


def parted(tree: Any) -> tuple[list[Any], Skeleton]:
    """Splits a tree into the leaves that `jit` can trace, and the rest."""
    leaves, structure = jax.tree.flatten(tree)
    others = [i for i, leaf in enumerate(leaves) if not is_array(leaf)]
    inside = _in_equinox_cached(structure) if others else ()
    fixed = [i for i in others if i in inside or not isinstance(leaves[i], int | float | complex)]
    settings = tuple((i, type(leaves[i]), leaves[i]) for i in fixed)
    for i in reversed(fixed):
        del leaves[i]
    return leaves, Skeleton(structure, settings)


_in_equinox_cached = functools.lru_cache(maxsize=16)(in_equinox)
