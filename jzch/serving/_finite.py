"""Refuses the dense arrays of a model that has diverged."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey

_PARAMS = DictKey("params")
# Any plain dict with a "params" key looks like Linen's variables, so only the collections with
# these names are taken to be state that is not learned.
_UNLEARNED = [*map(DictKey, ("cache", "constants", "intermediates", "metrics"))]


def check(name: str, array: np.ndarray[Any, Any], is_learned: bool) -> None:
    """Raises if an array has a NaN, or if a learned array has an infinity.

    An infinity is allowed in a mask of zeros and -inf, and in state that is not learned, such as a
    metric.
    """
    if not jnp.issubdtype(array.dtype, jnp.inexact) or np.isfinite(array).all():
        return
    if np.isnan(array).any():
        raise ValueError(
            f"{name!r} has a NaN, so the model cannot be served. Restore a checkpoint from before "
            "it appeared, or leave that leaf out of the tree."
        )
    is_mask = (array == 0).any() and ((array == 0) | (array == -np.inf)).all()
    if is_learned and not is_mask:
        raise ValueError(
            f"{name!r} has an infinity, so the model cannot be served. Restore a checkpoint from "
            "before it appeared. If it is meant, keep it outside the parameters: in a Python "
            "float, an nnx.Variable or Linen's 'constants'. Or use a large finite number."
        )


def learned(tree: Any, paths: Sequence[Any]) -> list[bool]:
    """For each leaf's path, False if Flax shows it is neither a parameter nor a batch statistic."""
    # Linen's variables are a dict of collections, each of which is a dict.
    dicts = {p[:n] for p in paths for n in range(1, len(p)) if isinstance(p[n], DictKey)}
    known = {at: at[-1] not in _UNLEARNED for at in dicts if (*at[:-1], _PARAMS) in dicts}
    if nnx := sys.modules.get("flax.nnx"):
        for at, state in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, nnx.State)):
            if isinstance(state, nnx.State):
                pairs = jax.tree.leaves_with_path(state, lambda n: isinstance(n, nnx.Variable))
                known |= {at + k: isinstance(v, nnx.Param | nnx.BatchStat) for k, v in pairs}
    verdicts = ([known[p[:n]] for n in range(len(p) + 1) if p[:n] in known] for p in paths)
    return [each[-1] if each else True for each in verdicts]  # The innermost container decides.
