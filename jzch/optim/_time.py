"""Lets the time of an update travel with its gradient."""

from typing import Any

import jax

from jzch._base._clock import Time, checked_time
from jzch._ops._sparse_grad import SparseGrad, at_latest, check_single, is_sparse_grad, time_of


def with_time(grads: Any, now: Any) -> Any:
    """Returns the gradients with the time of their update, in place of `now=` in `tx.update`.

    Use it where something else calls `update`, as Flax's `TrainState.apply_gradients` does.

    Args:
        grads: A tree of gradients. Each table's gradient gets the time, and dense ones are
            returned as they are.
        now: An integer below 2**32 in any unit, such as Unix seconds. It may be traced.

    Examples:
        >>> from flax.training.train_state import TrainState
        >>> params = {"user": jzch.Table.create(100, 2)}
        >>> state = TrainState.create(apply_fn=None, params=params, tx=jzch.optim.sgd(0.5))
        >>> for user, now in (7, 1_000), (8, 1_060):
        ...     grad = jzch.lookup_grad(state.params["user"], jzch.ids([user]), [[3, -4]])
        ...     state = state.apply_gradients(grads=jzch.optim.with_time({"user": grad}, now))
        >>> print(jzch.items(jzch.prune(state.params["user"], idle=60))[0])
        [8]
    """
    time = checked_time("now", now)

    def attach(grad: Any) -> Any:
        if not is_sparse_grad(grad):
            return grad
        if time_of(grad) is not None:
            raise ValueError(
                "jzch.optim.with_time got a gradient that already has a time. Give the time once: "
                "to each microbatch's gradient, or to their sum."
            )
        return at_latest(check_single(grad, "jzch.optim.with_time"), [time])

    if not any(map(is_sparse_grad, jax.tree.leaves(grads, is_leaf=is_sparse_grad))):
        raise TypeError(
            f"jzch.optim.with_time found no table's gradient in this {type(grads).__name__}. Pass "
            "the gradients from jzch.value_and_grad, jzch.nnx.value_and_grad or jzch.lookup_grad."
        )
    return jax.tree.map(attach, grads, is_leaf=is_sparse_grad)


def update_time(grad: SparseGrad, now: Time | None, name: str) -> Time | None:
    """Returns the time for the table `name`: its gradient's own, or else the update's `now`."""
    own = time_of(grad)
    if own is not None and now is not None:
        raise ValueError(
            f"The time for {name!r} was given twice: by jzch.optim.with_time, and as now= to the "
            "update. Leave out one of them."
        )
    return now if own is None else own
