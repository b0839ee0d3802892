"""Finds whether a transformation treats a vector and a matrix differently."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base._checks import is_concrete
from jzch._grad import _jaxprs

# These primitives compute nothing, and appear or vanish with the rank of any program's arrays, so
# the comparison ignores them.
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}


def asks_for_rank(step: Callable[[jax.Array], Any], features: int) -> bool:
    """Whether `step(w)` does different work for a matrix of one row than for a vector.

    A mask by `ndim` does, for example. A width of one is tried first, because then the two differ
    only in their rank: `len(w)` is the same for both.
    """
    for width in (1, features):
        as_vector, as_matrix = (_work(step, shape) for shape in ((width,), (1, width)))
        if as_vector or as_matrix:
            return as_matrix not in (None, as_vector)
    return False


def asks_for_rows(step: Callable[[jax.Array], Any], features: int) -> bool:
    """Whether `step` treats one row as a vector but two as a matrix, as a squeezing mask does.

    Some constants, such as a mean's divisor, change with the number of rows anyway. So a difference
    in the operands alone counts only if two rows and three rows do exactly the same work.
    """
    if features == 1:
        return False
    one, two = (_work(step, (rows, features)) for rows in (1, 2))
    if one is None or two in (None, one) or one != _work(step, (features,)):
        return False
    return _outline(one) != _outline(two) or two == _work(step, (3, features))


def _outline(work: Any) -> Any:
    return work[0], [name for name, _ in work[1]]


def _work(step: Callable[[jax.Array], Any], shape: tuple[int, ...]) -> Any:
    """Returns the structure of `step`'s result and its operations, or None if this shape fails."""
    try:
        traced, result = jax.make_jaxpr(step, return_shape=True)(
            jax.ShapeDtypeStruct(shape, jnp.float32)
        )
    except Exception:
        return None
    return jax.tree.structure(result), list(_operations(traced))


def _operations(traced: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yields the name and the operands of each operation on floats.

    Operations on integers are left out, because indexing always varies with the rank. A constant is
    identified by its value, and any other operand by the input or operation that produced it.
    """
    jaxpr, constants = _jaxprs.opened(traced)
    known: dict[Any, Any] = {var: n for n, var in enumerate(_floats(jaxpr.invars))}
    for var, value in zip(jaxpr.constvars, constants, strict=False):
        if _floats([var]):
            known[var] = np.asarray(value).tobytes() if is_concrete(value) else id(value)

    def operands(atoms: Sequence[Any]) -> list[Any]:
        return [str(a.val) if _jaxprs.is_literal(a) else known.get(a) for a in _floats(atoms)]

    steps = itertools.count()
    for eqn in jaxpr.eqns:
        name, results = _jaxprs.name_of(eqn), _floats(eqn.outvars)
        if results and name in _RESHAPES:
            known[results[0]] = operands(eqn.invars)[0]
        elif results:
            yield name, operands(eqn.invars)
            known |= {var: (name, next(steps)) for var in results}
        # `jnp.linalg.norm` computes differently for each rank, although its caller does not depend
        # on the rank, so its body is skipped.
        for body in _jaxprs.bodies(eqn) if eqn.params.get("name") != "norm" else ():
            yield from _operations(body)
    if results := operands(jaxpr.outvars):
        yield "return", results


def _floats(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if jnp.issubdtype(atom.aval.dtype, jnp.floating)]
