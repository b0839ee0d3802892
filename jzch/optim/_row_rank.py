"""Finds whether a transformation treats a vector and a matrix differently."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._grad import _jaxprs

# These come and go with the rank of any program's arrays, and compute nothing.
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}


def asks_for_rank(step: Callable[[jax.Array], Any], features: int) -> bool:
    """Whether `step(w)` does other work for a matrix of one row than for a vector.

    A mask by `ndim` does. A width of one is tried first, because there the two differ in nothing
    but their rank: `len(w)` is the same for both.
    """
    for width in (1, features):
        as_vector, as_matrix = (_work(step, shape) for shape in ((width,), (1, width)))
        if as_vector or as_matrix:
            return as_matrix not in (None, as_vector)
    return False


def _work(step: Callable[[jax.Array], Any], shape: tuple[int, ...]) -> Any:
    """The structure of the result, and the operations. None if `step` fails on this shape."""
    try:
        traced, result = jax.make_jaxpr(step, return_shape=True)(
            jax.ShapeDtypeStruct(shape, jnp.float32)
        )
    except Exception:
        return None
    return jax.tree.structure(result), list(_operations(traced))


def _operations(traced: Any) -> Iterator[tuple[str, list[str]]]:
    """The name and the constants of each operation on floats. Those on indices follow the rank."""
    for eqn in _jaxprs.opened(traced)[0].eqns:
        name, types = _jaxprs.name_of(eqn), (atom.aval.dtype for atom in eqn.outvars)
        if name not in _RESHAPES and any(jnp.issubdtype(each, jnp.floating) for each in types):
            constants = (np.asarray(atom.val) for atom in eqn.invars if _jaxprs.is_literal(atom))
            yield name, [str(each) for each in constants if each.dtype.kind not in "iu"]
        # The rank changes the meaning of `jnp.linalg.norm`, whose caller does not ask for it.
        for body in _jaxprs.bodies(eqn) if eqn.params.get("name") != "norm" else ():
            yield from _operations(body)
