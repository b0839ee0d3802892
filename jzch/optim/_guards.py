"""Guards on whole gradients, dense and sparse together: their norm, and whether they are finite."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jzch._base import _checks, _mesh
from jzch._base._contract import TableState
from jzch._inputs import _batch
from jzch._ops._sparse_grad import SparseGrad, check_single, is_sparse_grad, scaled, token_of
from jzch._sharding import _sharded
from jzch.optim._replacement import Replacement


class SkipState(NamedTuple):
    """`skipped` counts the steps that were skipped."""

    skipped: jax.Array
    inner: Any


def global_norm(grads: Any) -> jax.Array:
    """The Euclidean norm of all the gradients, as if the tables' were dense."""
    total = jnp.zeros((), jnp.float32)
    for grad in jax.tree.leaves(grads, is_leaf=is_sparse_grad):
        if is_sparse_grad(grad):
            total += _square_norm(check_single(grad, "jzch.optim.global_norm"))
        elif not jnp.issubdtype(jnp.result_type(grad), jnp.inexact):
            raise TypeError(f"global_norm takes gradients, but got a leaf of type {grad.dtype}.")
        else:
            total += jnp.sum(jnp.square(jnp.abs(grad).astype(jnp.float32)))
    return jnp.sqrt(total)


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Scales gradients down to a `global_norm` of `max_norm`. Chain it before the optimizer."""
    _checks.hyperparameter("max_norm", max_norm, low=1e-30)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        factor = max_norm / jnp.maximum(global_norm(grads), max_norm)

        def clip(grad: Any) -> Any:
            if is_sparse_grad(grad):
                return scaled(grad, factor)
            return (grad * factor).astype(jnp.result_type(grad))

        return jax.tree.map(clip, grads, is_leaf=is_sparse_grad), state

    return optax.GradientTransformation(lambda _: optax.EmptyState(), update)


def skip_nonfinite(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that a step with a NaN or infinite gradient changes nothing.

    Neither the parameters nor `count` move. The state's `skipped` counts such steps. Unlike
    `optax.apply_if_finite`, this copies no table.
    """
    inner = optax.with_extra_args_support(tx)

    def init(params: Any) -> SkipState:
        return SkipState(jnp.zeros((), jnp.int32), inner.init(params))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, SkipState]:
        floats = [
            g for g in jax.tree.leaves(grads) if jnp.issubdtype(jnp.result_type(g), jnp.inexact)
        ]
        finite = jnp.array([jnp.isfinite(g).all() for g in floats], bool).all()

        def flag(grad: Any) -> Any:
            if is_sparse_grad(grad):
                return dataclasses.replace(grad, _live=grad._live & finite)
            return grad

        def choose(new: Any, old: Any) -> Any:
            # The kernels have seen the flag already.
            return new if isinstance(new, TableState | Replacement) else jnp.where(finite, new, old)

        flagged = jax.tree.map(flag, grads, is_leaf=is_sparse_grad)
        updates, new = inner.update(flagged, state.inner, params, **extra)
        kept = jax.tree.map(choose, new, state.inner, is_leaf=lambda x: isinstance(x, TableState))
        skipped = state.skipped + jnp.logical_not(finite)
        return jax.tree.map(lambda u: choose(u, 0), updates), SkipState(skipped, kept)

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, inline=True)
def _square_norm(grad: SparseGrad) -> jax.Array:
    members = len(grad._spec.members) if grad._spec else 1
    if shards := _mesh.shards_of((), token_of(grad), grad._parts):
        return _sharded.square_norm(shards, grad._parts, grad._features, members)
    return _batch.square_norm(_batch.join(grad._parts, grad._features), members)
