"""Lets a server compile its programs for a replica's new shapes, before any request sees them."""

from collections.abc import Callable
from typing import Any

import jax

from jzch import _trees


class Warmer:
    """Calls the user's `warm` on each model whose shapes differ from those of the one before."""

    def __init__(self, warm: Callable[[Any], object] | None) -> None:
        if warm is not None and not callable(warm):
            raise TypeError(
                f"`warm` must be a function of the new params, or None, but got {warm!r}. For "
                "example, pass warm=lambda params: serve.warm(params, example)."
            )
        self._warm = warm
        self._warmed: Any = None

    def prepare(self, params: Any) -> None:
        """Call this just before `params` is served. If it raises, `params` must not be served."""
        if self._warm is not None and (signature := _signature(params)) != self._warmed:
            jax.block_until_ready(self._warm(params))
            self._warmed = signature


def _signature(params: Any) -> Any:
    """What a compiled program depends on: the structure, its settings, and each leaf's type."""

    def split(node: Any) -> Any:
        return nnx.split(node) if (nnx := _trees.nnx_of(node)) else node

    parts = jax.tree.map(split, params, is_leaf=lambda node: bool(_trees.nnx_of(node)))
    leaves, skeleton = _trees.parted(parts)
    return skeleton, list(map(_type_of, leaves))


def _type_of(leaf: Any) -> Any:
    return type(leaf), *(getattr(leaf, name, None) for name in ("shape", "dtype", "sharding"))
