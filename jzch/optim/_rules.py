"""The sparse optimizers. Their arithmetic is in csrc/common/rules.h.

In the formulas, w is a row, g the sum of its id's gradients in this step, and t the step, from 1.
Only rows that the gradient names change. State starts at zero, also when a row gets a new id.

With `offload=True`, `init` puts the rows' state in pinned host memory. That changes no number.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformationExtraArgs as Optimizer

from jzch._base import _checks
from jzch._base._format import Action
from jzch.optim._sparse import sparse_optimizer

_DECAYS = ("decoupled", "l2")
_SCALES = ("sqrt", "linear", "none")


def sgd(learning_rate: optax.ScalarOrSchedule, *, offload: bool = False) -> Optimizer:
    """Stochastic gradient descent: `w -= learning_rate * g`. It keeps nothing for a row."""
    return sparse_optimizer(Action.SGD, learning_rate, lambda _: {}, offload)


def adagrad(
    learning_rate: optax.ScalarOrSchedule, eps: float = 1e-8, *, offload: bool = False
) -> Optimizer:
    """Adagrad: `s += g**2; w -= learning_rate * g / (sqrt(s) + eps)`, for each element.

    This is FBGEMM's form. `optax.adagrad` starts `s` at 0.1 and puts `eps` under the root.
    """
    settings = _common(eps, 0.0)
    return sparse_optimizer(Action.ADAGRAD, learning_rate, lambda _: settings, offload)


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay: str = "decoupled",
    max_norm: float | None = None,
    *,
    offload: bool = False,
) -> Optimizer:
    """Adagrad with one number a row: `s += mean(g**2); w -= learning_rate * g / (sqrt(s) + eps)`.

    Args:
        learning_rate: A number or an optax schedule.
        eps: Keeps the divisor above zero.
        weight_decay: Applies only in the steps that touch a row.
        decay: "decoupled" multiplies w by `1 - learning_rate * weight_decay`; "l2" adds
            `weight_decay * w` to g.
        max_norm: If given, an updated row that is longer is scaled down to it.
        offload: Keeps the rows' state in pinned host memory.
    """
    settings = _common(eps, weight_decay)
    settings["variant"] = _DECAYS.index(_checks.choice("decay", decay, _DECAYS))
    if max_norm is not None:
        settings["max_norm"] = _positive("max_norm", max_norm)
    return sparse_optimizer(Action.ROWWISE_ADAGRAD, learning_rate, lambda _: settings, offload)


def adagradw(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: float,
    eps: float = 1e-8,
    scale: str = "sqrt",
    max_rate: float = 1.0,
    warmup_steps: int = 0,
    *,
    offload: bool = False,
) -> Optimizer:
    """Row-wise Adagrad whose step grows with a row's touches, and whose decay catches up.

    With `r = 1 - learning_rate * weight_decay`, c touches, and `gap` steps since the last one:
    `w = r**(gap - 1) * (r * w - rate * g / (sqrt(s) + eps))`.

    Args:
        learning_rate: A number or an optax schedule.
        weight_decay: Its product with the learning rate must be below 1.
        eps: Keeps the divisor above zero.
        scale: `rate` is `learning_rate * sqrt(c)` for "sqrt", `min(learning_rate * c, max_rate)`
            for "linear", and `learning_rate` for "none".
        max_rate: See `scale`.
        warmup_steps: This many first steps are plain row-wise Adagrad, with no decay.
        offload: Keeps the rows' state in pinned host memory.
    """
    settings = _common(eps, weight_decay)
    settings["variant"] = _SCALES.index(_checks.choice("scale", scale, _SCALES))
    settings["max_rate"] = _positive("max_rate", max_rate)
    if not isinstance(warmup_steps, jax.Array):
        warmup_steps = _checks.whole("warmup_steps", warmup_steps, 0, 2**31 - 1)
    settings["warmup"] = warmup_steps
    if isinstance(learning_rate, numbers.Real) and isinstance(weight_decay, numbers.Real):
        _checks.real("learning_rate * weight_decay", learning_rate * weight_decay, 0, 1)
    return sparse_optimizer(Action.ADAGRADW, learning_rate, lambda _: settings, offload)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    offload: bool = False,
) -> Optimizer:
    """`optax.adamw` on the touched rows, with bias correction by the global step.

    A row's moments do not fade, and its weights do not decay, in the steps that miss it.
    """
    return _adam(Action.ADAM, learning_rate, b1, b2, eps, weight_decay, offload)


def rowwise_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    offload: bool = False,
) -> Optimizer:
    """`adam` with one second moment a row, of `mean(g**2)`, which halves its memory."""
    return _adam(Action.ROWWISE_ADAM, learning_rate, b1, b2, eps, weight_decay, offload)


def _adam(
    action: Action, rate: Any, b1: Any, b2: Any, eps: Any, decay: Any, offload: bool
) -> Optimizer:
    fixed = _common(eps, decay)
    for name, value in (("b1", b1), ("b2", b2)):
        if isinstance(value, jax.Array) and value.dtype.itemsize < 4:
            raise TypeError(
                f"{name} is {value.dtype}, which rounds 0.999 to 1. Give optax.inject_hyperparams "
                "hyperparam_dtype=jnp.float32."
            )
        _checks.hyperparameter(name, value, below=1)
        fixed[name] = value

    def settings(step: jax.Array) -> dict[str, Any]:
        first, second = (1 - jnp.float32(b) ** step.astype(jnp.float32) for b in (b1, b2))
        return {**fixed, "correction1": first, "correction2": second}

    return sparse_optimizer(action, rate, settings, offload)


def _common(eps: Any, weight_decay: Any) -> dict[str, Any]:
    _checks.hyperparameter("weight_decay", weight_decay)
    # A touched row may have a gradient of zero, and 0 / 0 would make it NaN.
    return {"eps": _positive("eps", eps), "decay": weight_decay}


def _positive(name: str, value: Any) -> Any:
    _checks.hyperparameter(name, value, low=1e-30)
    return value
