"""The optimizers of csrc/common/rules/adam.h."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import GradientTransformationExtraArgs as Optimizer

from jzch._base import _checks
from jzch._base._rules import Rule
from jzch.optim._recipe import recorded
from jzch.optim._sparse import sparse_optimizer


def _update(s: Any, w: Array, g: Array, first: Array, second: Array) -> tuple[Array, ...]:
    """Applies Adam. The second moment `second` is a vector, or one number for each row."""
    square = g * g if second.shape == g.shape else jnp.mean(g * g, axis=1, keepdims=True)
    first, second = s.b1 * first + (1 - s.b1) * g, s.b2 * second + (1 - s.b2) * square
    divisor = jnp.sqrt(second / s.correction2) + s.eps
    return w - s.rate * (first / (s.correction1 * divisor) + s.weight_decay * w), first, second


_SETTINGS = dict.fromkeys(("eps", "weight_decay", "b1", "b2", "correction1", "correction2"), float)
_ADAM = Rule(4, "adam", _SETTINGS, _update, vectors=2)
_ROWWISE_ADAM = Rule(5, "rowwise_adam", _SETTINGS, _update, vectors=1, scalars=(float,))


@recorded
def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    offload: bool = False,
    shared: bool = False,
) -> Optimizer:
    """`optax.adamw` on the touched rows, with bias correction by the global step.

    `m = b1 * m + (1 - b1) * g` and `v = b2 * v + (1 - b2) * g**2`. With those divided by
    `1 - b1**t` and `1 - b2**t`, `w -= learning_rate * (m / (sqrt(v) + eps) + weight_decay * w)`.

    A row's moments and weights do not decay in the steps that miss it.

    Args:
        learning_rate: A number or an optax schedule.
        b1, b2: How much of each moment an update keeps, from 0 to below 1.
        eps: Keeps the divisor above zero.
        weight_decay: Decoupled from the gradient, as in AdamW.
        offload: Keeps the rows' state in pinned host memory.
        shared: Lets it take turns on a table with other optimizers that have `shared=True`.

    Examples:
        >>> table = jzch.Table.create(100, 2, init=jzch.init.zeros())
        >>> tx = jzch.optim.adam(0.5)
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        >>> updates, opt_state = tx.update(grad, tx.init(table), table)
        >>> print(jzch.items(optax.apply_updates(table, updates))[1].round(3))
        [[-0.5  0.5]]
    """
    return _adam(_ADAM, learning_rate, b1, b2, eps, weight_decay, offload, shared)


@recorded
def rowwise_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    offload: bool = False,
    shared: bool = False,
) -> Optimizer:
    """`adam` with one second moment for each row, from `mean(g**2)`. This halves its state.

    Args:
        learning_rate, b1, b2, eps, weight_decay, offload, shared: As in `jzch.optim.adam`.
    """
    return _adam(_ROWWISE_ADAM, learning_rate, b1, b2, eps, weight_decay, offload, shared)


def _adam(
    rule: Rule, rate: Any, b1: Any, b2: Any, eps: Any, decay: Any, offload: bool, shared: bool
) -> Optimizer:
    _checks.hyperparameter("weight_decay", decay)
    for name, value in (("b1", b1), ("b2", b2)):
        if isinstance(value, jax.Array) and value.dtype.itemsize < 4:
            raise TypeError(
                f"{name} is {value.dtype}, which rounds 0.999 to 1. Give optax.inject_hyperparams "
                "hyperparam_dtype=jnp.float32."
            )
        _checks.hyperparameter(name, value, below=1)
    return sparse_optimizer(
        rule,
        rate,
        offload,
        shared,
        eps=_checks.positive("eps", eps),
        weight_decay=decay,
        b1=b1,
        b2=b2,
        correction1=lambda step: 1 - jnp.float32(b1) ** step.astype(jnp.float32),
        correction2=lambda step: 1 - jnp.float32(b2) ** step.astype(jnp.float32),
    )
