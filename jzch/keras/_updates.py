"""Applies to the tables those settings of a Keras optimizer that concern the whole step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import optax

from jzch import optim
from jzch._ops._sparse_grad import is_sparse_grad
from jzch.optim._guards import SkipState

_REFUSED = {
    "gradient_accumulation_steps": "the tables would be updated in every step. Use larger batches",
    "use_ema": "tables cannot be averaged. Leave it out",
    "clipvalue": "a table's gradient cannot be clipped by value. Use global_clipnorm",
}


def check(optimizer: Any, tables: Any) -> None:
    """Refuses the settings that would apply to a dense embedding, and cannot to these tables."""
    inner = _inner(optimizer)
    for each in getattr(inner, "optimizers", [inner]):  # A MultiOptimizer has several.
        for name, reason in _REFUSED.items():
            if getattr(each, name, None):
                raise ValueError(f"A model that trains tables cannot use {name}, since {reason}.")
        if each is not inner and (each.clipnorm or each.global_clipnorm):
            raise ValueError(
                "The clipping of a MultiOptimizer's optimizers cannot reach the tables. Use one "
                "Keras optimizer, or leave out clipnorm and global_clipnorm."
            )
    stacks = jax.tree.leaves(tables, lambda node: hasattr(node, "_spec"))
    for names in (stack._spec.names for stack in stacks if inner.clipnorm):
        if len(names) > 1:
            raise ValueError(
                f"clipnorm cannot clip the tables {list(names)} singly, since they are stacked. "
                "Use global_clipnorm, or give their TableConfigs different `stack` labels."
            )


def rate(optimizer: Any) -> jax.Array:
    """Returns the learning rate. Call it in the same scope as `update`."""
    if hasattr(_inner(optimizer), "optimizers"):
        raise ValueError(
            "A MultiOptimizer has no single learning rate for the tables to follow. Give them "
            "their own, as in table_optimizer=jzch.optim.adagrad(0.1)."
        )
    return keras.ops.convert_to_tensor(optimizer.learning_rate, "float32")


class Update(NamedTuple):
    """The new tables and their state, and the dense gradients for the Keras optimizer.

    `anchor` is the gradient of the anchors. It is NaN if the Keras optimizer should skip the step.
    """

    tables: Any
    state: Any
    dense: list[Any]
    anchor: jax.Array


def update(
    optimizer: Any, tx: Any, tables: Any, state: Any, grads: Any, dense: Sequence[tuple[Any, Any]]
) -> Update:
    """Updates the tables. Call it in a scope that has the values of the optimizer's variables.

    Args:
        optimizer: The Keras optimizer.
        tx, tables, state, grads: The tables' optimizer, and its arguments.
        dense: Each dense variable with its gradient. All gradients are of the scaled loss.
    """
    inner, is_dynamic = (
        _inner(optimizer),
        isinstance(optimizer, keras.optimizers.LossScaleOptimizer),
    )
    loss_scale = optimizer.scale_loss(1.0)
    if is_dynamic or optimizer.loss_scale_factor is not None:
        grads = _apply(optim.scale(1 / loss_scale), grads)
    rest = [grad for _, grad in dense]
    if limit := inner.global_clipnorm:
        # Keras clips the dense gradients again, and finds them within the limit.
        clipped = [grad for variable, grad in dense if not variable.overwrite_with_gradient]
        norm = jnp.hypot(optim.global_norm(grads), optim.global_norm(clipped) / loss_scale)
        shrink = optim.scale(limit / jnp.maximum(norm, limit))
        grads = _apply(shrink, grads)
        rest = [g if each.overwrite_with_gradient else _apply(shrink, g) for each, g in dense]
    elif limit := inner.clipnorm:
        clip = optim.clip_by_global_norm(limit)
        grads = jax.tree.map(lambda grad: _apply(clip, grad), grads, is_leaf=is_sparse_grad)
    anchor = jnp.zeros((), jnp.float32)
    if is_dynamic:  # If any gradient is not finite, neither optimizer makes a step.
        only_tables = tx._replace(update=lambda both, *others: tx.update(both[0], *others))
        guard = optim.skip_nonfinite(optax.GradientTransformation(*only_tables))
        updates, (skipped, state) = guard.update(
            (grads, rest), SkipState(jnp.int32(0), state), tables
        )
        anchor = jnp.where(skipped, jnp.nan, anchor)
    else:
        updates, state = tx.update(grads, state, tables)
    return Update(optax.apply_updates(tables, updates), state, rest, anchor)


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _apply(stateless: optax.GradientTransformation, grads: Any) -> Any:
    return stateless.update(grads, optax.EmptyState())[0]
