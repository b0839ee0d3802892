"""The optimizers of csrc/common/rules/adagrad.h."""

import numbers

import jax
import optax
from optax import GradientTransformationExtraArgs as Optimizer

from jzch._base import _checks
from jzch._base._rules import Rule
from jzch.optim._sparse import sparse_optimizer

_ADAGRAD = Rule(1, "adagrad", {"eps": float}, vectors=1)
_ROWWISE_ADAGRAD = Rule(
    2,
    "rowwise_adagrad",
    {"eps": float, "weight_decay": float, "decay": ("decoupled", "l2"), "max_norm": float},
    scalars=1,
)
_ADAGRADW = Rule(
    3,
    "adagradw",
    {
        "eps": float,
        "weight_decay": float,
        "scale": ("sqrt", "linear", "none"),
        "max_rate": float,
        "warmup_steps": int,
    },
    scalars=3,
)
_FTRL = Rule(6, "ftrl", {"l1": float, "l2": float, "beta": float}, vectors=2)


def adagrad(
    learning_rate: optax.ScalarOrSchedule, eps: float = 1e-8, *, offload: bool = False
) -> Optimizer:
    """Adagrad: `s += g**2; w -= learning_rate * g / (sqrt(s) + eps)`, for each element.

    This is FBGEMM's form. `optax.adagrad` starts `s` at 0.1 and puts `eps` under the root.
    """
    return sparse_optimizer(_ADAGRAD, learning_rate, offload, eps=_checks.positive("eps", eps))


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
    _checks.hyperparameter("weight_decay", weight_decay)
    return sparse_optimizer(
        _ROWWISE_ADAGRAD,
        learning_rate,
        offload,
        eps=_checks.positive("eps", eps),
        weight_decay=weight_decay,
        decay=decay,
        max_norm=0.0 if max_norm is None else _checks.positive("max_norm", max_norm),
    )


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
    _checks.hyperparameter("weight_decay", weight_decay)
    if not isinstance(warmup_steps, jax.Array):
        warmup_steps = _checks.whole("warmup_steps", warmup_steps, 0, 2**31 - 1)
    if isinstance(learning_rate, numbers.Real) and isinstance(weight_decay, numbers.Real):
        _checks.real("learning_rate * weight_decay", learning_rate * weight_decay, 0, 1)
    return sparse_optimizer(
        _ADAGRADW,
        learning_rate,
        offload,
        eps=_checks.positive("eps", eps),
        weight_decay=weight_decay,
        scale=scale,
        max_rate=_checks.positive("max_rate", max_rate),
        warmup_steps=warmup_steps,
    )


def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    l1: float = 0.0,
    l2: float = 0.0,
    beta: float = 0.0,
    *,
    offload: bool = False,
) -> Optimizer:
    """FTRL-Proximal, for each element. With its other settings at zero it is Adagrad with no `eps`.

    With `n += g**2` and `d = (beta + sqrt(n)) / learning_rate + 2 * l2`, it adds
    `g - (d - last d) * w` to z. Then w is 0 if `abs(z) <= l1`, and else `(sign(z) * l1 - z) / d`.
    z starts where that gives back w, so an initial or inserted vector is trained on, not erased.

    Args:
        learning_rate: A number or an optax schedule.
        l1: A weight that reaches zero stays there until its gradients add up to more than this.
        l2: Shortens every step.
        beta: Shortens the first steps, as Adagrad's `eps` does.
        offload: Keeps the rows' state in pinned host memory.
    """
    settings = {"l1": l1, "l2": l2, "beta": beta}
    for name, value in settings.items():
        _checks.hyperparameter(name, value)
    return sparse_optimizer(_FTRL, learning_rate, offload, **settings)
