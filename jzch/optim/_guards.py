"""Measures, scales, clips and skips gradients, dense and sparse together."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jzch._base import _checks, _mesh
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import TableState
from jzch._inputs import _batch
from jzch._ops._sparse_grad import (
    SparseGrad,
    check_single,
    is_sparse_grad,
    skipped_unless,
    token_of,
)
from jzch._sharding import _writes
from jzch.optim._placing import together
from jzch.optim._replacement import Replacement


class SkipState(NamedTuple):
    """The state of `skip_nonfinite`: the number of skipped steps, and the wrapped state."""

    skipped: jax.Array
    inner: Any


def global_norm(grads: Any) -> jax.Array:
    """Returns the Euclidean norm of all the gradients, as if those of the tables were dense.

    Args:
        grads: A tree of dense and sparse gradients.

    Returns:
        A float32 scalar.
    """
    total = jnp.zeros((), jnp.float32)
    for grad in jax.tree.leaves(grads, is_leaf=is_sparse_grad):
        if is_sparse_grad(grad):
            total += _total(check_single(grad, "jzch.optim.global_norm"), jnp.square)
        elif not jnp.issubdtype(jnp.result_type(grad), jnp.inexact):
            raise TypeError(f"global_norm takes gradients, but got a leaf of type {grad.dtype}.")
        else:
            total += jnp.sum(jnp.square(jnp.abs(grad).astype(jnp.float32)))
    return jnp.sqrt(total)


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Scales gradients down to a `global_norm` of `max_norm`. Chain it before the optimizer.

    Args:
        max_norm: The limit for dense and sparse gradients together.

    Examples:
        >>> table = jzch.Table.create(100, 2, init=jzch.init.zeros())
        >>> tx = optax.chain(jzch.optim.clip_by_global_norm(1.0), jzch.optim.sgd(0.5))
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        >>> updates, opt_state = tx.update(grad, tx.init(table), table)
        >>> print(jzch.items(optax.apply_updates(table, updates))[1].round(3))
        [[-0.3  0.4]]
    """
    _checks.positive("max_norm", max_norm)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        factor = max_norm / jnp.maximum(global_norm(grads), max_norm)
        return _scaled(grads, factor), state

    return optax.GradientTransformation(lambda _: optax.EmptyState(), update)


def scale(factor: Any) -> optax.GradientTransformation:
    """Multiplies gradients by a scalar, such as 1 / loss scale. Chain it before the optimizer.

    Args:
        factor: The scalar, which applies to dense and sparse gradients alike.
    """
    _checks.hyperparameter("factor", factor, low=-math.inf)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return _scaled(grads, factor), state

    return optax.GradientTransformation(lambda _: optax.EmptyState(), update)


def skip_nonfinite(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that a step with a NaN or infinite gradient changes nothing.

    A table's gradient is judged as a dense one would be: after duplicates are summed, and without
    missing ids. Neither the parameters nor `count` move. The state's `skipped` counts such steps.
    Unlike `optax.apply_if_finite`, this copies no table.

    Args:
        tx: The whole optimizer, such as a chain or a `partition`.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> tx = jzch.optim.skip_nonfinite(jzch.optim.sgd(0.5))
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, np.nan]])
        >>> updates, opt_state = tx.update(grad, tx.init(table), table)
        >>> print(opt_state.skipped, jzch.stats(optax.apply_updates(table, updates)).size)
        1 0
    """
    inner = optax.with_extra_args_support(tx)

    def init(params: Any) -> SkipState:
        return together(SkipState(jnp.zeros((), jnp.int32), inner.init(params)))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, SkipState]:
        leaves = jax.tree.leaves(grads, is_leaf=is_sparse_grad)
        finite = jnp.array([*map(_is_finite, leaves)], bool).all()

        def flag(grad: Any) -> Any:
            return skipped_unless(grad, finite) if is_sparse_grad(grad) else grad

        def choose(new: Any, old: Any) -> Any:
            # The kernels got the flag with the gradient, and have already skipped their writes.
            return new if isinstance(new, TableState | Replacement) else jnp.where(finite, new, old)

        flagged = jax.tree.map(flag, grads, is_leaf=is_sparse_grad)
        updates, new = inner.update(flagged, state.inner, params, **extra)
        kept = jax.tree.map(choose, new, state.inner, is_leaf=lambda x: isinstance(x, TableState))
        skipped = state.skipped + (~finite).astype(jnp.int32)
        return jax.tree.map(lambda u: choose(u, 0), updates), SkipState(skipped, kept)

    return optax.GradientTransformationExtraArgs(init, update)


def _scaled(grads: Any, factor: Any) -> Any:
    def times(grad: Any) -> Any:
        if is_sparse_grad(grad) or isinstance(grad, Replacement):
            return grad * factor
        # The product is in float32, since float16 may round the factor to 0.
        with standard_promotion():
            return (grad * jnp.asarray(factor, jnp.float32)).astype(jnp.result_type(grad))

    return jax.tree.map(times, grads, is_leaf=is_sparse_grad)


def _is_finite(grad: Any) -> Any:
    if is_sparse_grad(grad):
        return _sums_are_finite(check_single(grad, "jzch.optim.skip_nonfinite"))
    return not jnp.issubdtype(jnp.result_type(grad), jnp.inexact) or jnp.isfinite(grad).all()


@functools.partial(jax.jit, inline=True)
def _sums_are_finite(grad: SparseGrad) -> jax.Array:
    """Whether each id's summed gradient is finite.

    The costly merge of duplicate ids runs only if a cheap upper bound on the sums is too large or
    NaN.
    """
    bound = jnp.zeros((), jnp.float32)
    for values, batch, _ in grad._parts:
        # The bound uses sums, because XLA's maximum may ignore a NaN.
        scales = batch.low.size if batch.scales is None else jnp.abs(batch.scales).sum()
        bound += jnp.abs(values).sum() * scales
    return jax.lax.cond(bound < 1e38, lambda: bound >= 0, lambda: _total(grad, _is_not_finite) == 0)


def _is_not_finite(sums: jax.Array) -> jax.Array:
    return (~jnp.isfinite(sums)).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _total(grad: SparseGrad, measure: Callable[[jax.Array], jax.Array]) -> jax.Array:
    table_count, parts = len(grad._spec.tables) if grad._spec else 1, grad._parts
    if shards := _mesh.shards_of((), token_of(grad), parts):
        return _writes.total(shards, parts, grad._features, table_count, measure)
    return _batch.total(_batch.join(parts, grad._features), table_count, measure)
