"""Tells a model's dense parameters from its other leaves, such as activation functions."""

import sys
from typing import Any

import jax
import jax.numpy as jnp

from jzch._trees._nodes import Flat


def is_array(leaf: object) -> bool:
    """Whether a leaf is an array, a tracer or an abstract array. A type such as float32 is not."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def dense_positions(flat: Flat) -> list[int]:
    """Returns the positions of the nodes that get a dense gradient.

    As for `jax.grad`, these are the arrays and the Python floats. An Equinox module keeps settings
    such as a dropout rate among its leaves, so there they are only the arrays of floats, as for
    `equinox.filter_grad`.
    """
    in_equinox = _in_equinox(flat)

    def is_dense(i: int, node: Any) -> bool:
        if i in in_equinox:
            return is_array(node) and jnp.issubdtype(node.dtype, jnp.inexact)
        return is_array(node) or isinstance(node, float | complex)

    return [i for i, node in enumerate(flat.nodes) if i not in flat.tables and is_dense(i, node)]


def _in_equinox(flat: Flat) -> set[int]:
    module = getattr(sys.modules.get("equinox"), "Module", None)
    if module is None:
        return set()
    positions = flat.tree.unflatten(range(len(flat.nodes)))
    nodes = jax.tree.leaves(positions, lambda node: isinstance(node, module))
    return set(jax.tree.leaves([node for node in nodes if isinstance(node, module)]))
