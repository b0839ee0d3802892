"""The optimizers of csrc/common/rules/adagrad.h."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import GradientTransformationExtraArgs as Optimizer

from jzch._base import _checks
from jzch._base._format import Fault
from jzch._base._rules import Rule
from jzch.optim._recipe import recorded
from jzch.optim._sparse import sparse_optimizer


def _adagrad(s: Any, w: Array, g: Array, squares: Array) -> tuple[Array, ...]:
    squares += g * g
    return w - s.rate * g / (jnp.sqrt(squares) + s.eps), squares


def _rowwise_adagrad(s: Any, w: Array, g: Array, squares: Array) -> tuple[Array, ...]:
    full = g + jnp.where(s.decay["l2"], s.weight_decay, 0) * w
    squares += jnp.mean(full * full, axis=1, keepdims=True)
    size = s.rate / (jnp.sqrt(squares) + s.eps)
    w = (1 - jnp.where(s.decay["l2"], size, s.rate) * s.weight_decay) * w - size * g
    norm = jnp.sqrt(jnp.sum(w * w, axis=1, keepdims=True))
    return w * jnp.where((s.max_norm > 0) & (norm > s.max_norm), s.max_norm / norm, 1), squares


def _adagradw(
    s: Any, w: Array, g: Array, squares: Array, touches: Array, last: Array
) -> tuple[Array, ...]:
    squares, touches = squares + jnp.mean(g * g, axis=1, keepdims=True), touches + 1
    warm, count = s.step > s.warmup_steps, touches.astype(jnp.float32)
    rate = jnp.where(warm & s.scale["sqrt"], s.rate * jnp.sqrt(count), s.rate)
    rate = jnp.where(warm & s.scale["linear"], jnp.minimum(s.rate * count, s.max_rate), rate)
    keep = jnp.where(warm, 1 - s.rate * s.weight_decay, 1)
    gap = jnp.minimum(jnp.where(last == 0, 1, s.step - last), s.step - s.warmup_steps)
    catch_up = jnp.where(warm & (gap > 1), keep ** (gap - 1).astype(jnp.float32), 1)
    w = catch_up * keep * w - catch_up * rate / (jnp.sqrt(squares) + s.eps) * g
    return w, squares, touches, jnp.full_like(last, s.step)


def _bad_decay(s: Any) -> Array:
    decay = s.rate * s.weight_decay
    return jnp.where((decay >= 0) & (decay < 1), 0, int(Fault.BAD_DECAY))


def _ftrl(s: Any, w: Array, g: Array, squares: Array, z: Array) -> tuple[Array, ...]:
    """Applies FTRL. It stores z only while a weight is zero: any other weight determines z."""
    squares += g * g
    divisor = jnp.maximum(jnp.sqrt(squares) + s.beta + 2 * s.l2 * s.rate, 2.0**-63)
    moved = w - s.rate * g / divisor
    keeps_sign = (w > 0) & (moved > 0) | (w < 0) & (moved < 0)
    before = jnp.where(w == 0, z, jnp.copysign(s.l1, -w))
    z = before + jnp.where(w == 0, g, -moved * divisor / s.rate)
    after = jnp.clip(z, -s.l1, s.l1)
    crossed = jnp.where(abs(z) <= s.l1, 0, moved - s.rate * (before - after) / divisor)
    w = jnp.where(keeps_sign, moved, crossed)
    return w, squares, jnp.where(w == 0, after, 0)


_ADAGRAD = Rule(1, "adagrad", {"eps": float}, _adagrad, vectors=1)
_ROWWISE_ADAGRAD = Rule(
    2,
    "rowwise_adagrad",
    {"eps": float, "weight_decay": float, "decay": ("decoupled", "l2"), "max_norm": float},
    _rowwise_adagrad,
    scalars=(float,),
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
    _adagradw,
    scalars=(float, int, int),
    fault=_bad_decay,
)
_FTRL = Rule(6, "ftrl", {"l1": float, "l2": float, "beta": float}, _ftrl, vectors=2)


@recorded
def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: float = 1e-8,
    *,
    offload: bool = False,
    shared: bool = False,
) -> Optimizer:
    """Adagrad: `s += g**2; w -= learning_rate * g / (sqrt(s) + eps)`, for each element.

    This is FBGEMM's form. `optax.adagrad` starts `s` at 0.1 and puts `eps` under the root.

    Args:
        learning_rate: A number or an optax schedule.
        eps: Keeps the divisor above zero.
        offload: Keeps the rows' state in pinned host memory.
        shared: Lets it take turns on a table with other optimizers that have `shared=True`.

    Examples:
        >>> table = jzch.Table.create(100, 2, init=jzch.init.zeros())
        >>> tx = jzch.optim.adagrad(0.5)
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        >>> updates, opt_state = tx.update(grad, tx.init(table), table)
        >>> print(jzch.items(optax.apply_updates(table, updates))[1].round(3))
        [[-0.5  0.5]]
    """
    return sparse_optimizer(
        _ADAGRAD, learning_rate, offload, shared, eps=_checks.positive("eps", eps)
    )


@recorded
def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decay: str = "decoupled",
    max_norm: float | None = None,
    *,
    offload: bool = False,
    shared: bool = False,
) -> Optimizer:
    """Row-wise Adagrad: `s += mean(g**2); w -= learning_rate * g / (sqrt(s) + eps)`.

    It keeps one number `s` for each row.

    Args:
        learning_rate: A number or an optax schedule.
        eps: Keeps the divisor above zero.
        weight_decay: Applies only in the steps that touch a row.
        decay: "decoupled" multiplies w by `1 - learning_rate * weight_decay`; "l2" adds
            `weight_decay * w` to g.
        max_norm: If given, an updated row with a larger Euclidean norm is scaled down to this norm.
        offload: Keeps the rows' state in pinned host memory.
        shared: Lets it take turns on a table with other optimizers that have `shared=True`.

    Examples:
        >>> table = jzch.Table.create(100, 2, init=jzch.init.zeros())
        >>> tx = jzch.optim.rowwise_adagrad(0.5)
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        >>> updates, opt_state = tx.update(grad, tx.init(table), table)
        >>> print(jzch.items(optax.apply_updates(table, updates))[1].round(3))
        [[-0.424  0.566]]
    """
    _checks.hyperparameter("weight_decay", weight_decay)
    return sparse_optimizer(
        _ROWWISE_ADAGRAD,
        learning_rate,
        offload,
        shared,
        eps=_checks.positive("eps", eps),
        weight_decay=weight_decay,
        decay=decay,
        max_norm=0.0 if max_norm is None else _checks.positive("max_norm", max_norm),
    )


@recorded
def adagradw(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: float,
    eps: float = 1e-8,
    scale: str = "sqrt",
    max_rate: float = 1.0,
    warmup_steps: int = 0,
    *,
    offload: bool = False,
    shared: bool = False,
) -> Optimizer:
    """Row-wise Adagrad whose rate grows with a row's touches, and whose decay covers missed steps.

    With `r = 1 - learning_rate * weight_decay`, c touches, and `gap` steps since the last one:
    `s += mean(g**2); w = r**(gap - 1) * (r * w - rate * g / (sqrt(s) + eps))`.

    Args:
        learning_rate: A number or an optax schedule.
        weight_decay: Its product with the learning rate must be below 1.
        eps: Keeps the divisor above zero.
        scale: `rate` is `learning_rate * sqrt(c)` for "sqrt", `min(learning_rate * c, max_rate)`
            for "linear", and `learning_rate` for "none".
        max_rate: The upper limit of `rate` when `scale` is "linear".
        warmup_steps: The number of initial steps that use plain row-wise Adagrad, with no decay.
        offload: Keeps the rows' state in pinned host memory.
        shared: Lets it take turns on a table with other optimizers that have `shared=True`.

    Examples:
        With zero gradients only the decay acts. Id 8 misses a step, and makes up for it.

        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), np.ones((2, 2)))
        >>> tx = jzch.optim.adagradw(0.5, weight_decay=1.0)
        >>> opt_state = tx.init(table)
        >>> for batch in [7, 8], [7, None], [7, 8]:
        ...     grad = jzch.lookup_grad(table, jzch.ids(batch), np.zeros((2, 2)))
        ...     updates, opt_state = tx.update(grad, opt_state, table)
        ...     table = optax.apply_updates(table, updates)
        ...     print(jzch.items(table)[1][:, 0].round(3))
        [0.5 0.5]
        [0.25 0.5 ]
        [0.125 0.125]
    """
    _checks.hyperparameter("weight_decay", weight_decay)
    if not isinstance(warmup_steps, jax.Array):
        warmup_steps = _checks.integer("warmup_steps", warmup_steps, 0, 2**31 - 1)
    if isinstance(learning_rate, numbers.Real) and isinstance(weight_decay, numbers.Real):
        _checks.real("learning_rate * weight_decay", learning_rate * weight_decay, 0, 1)
    return sparse_optimizer(
        _ADAGRADW,
        learning_rate,
        offload,
        shared,
        eps=_checks.positive("eps", eps),
        weight_decay=weight_decay,
        scale=scale,
        max_rate=_checks.positive("max_rate", max_rate),
        warmup_steps=warmup_steps,
    )


@recorded
def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    l1: float = 0.0,
    l2: float = 0.0,
    beta: float = 0.0,
    *,
    offload: bool = False,
    shared: bool = False,
) -> Optimizer:
    """FTRL-Proximal, for each element. With its other settings at zero it is Adagrad with no `eps`.

    With `n += g**2` and `d = (beta + sqrt(n)) / learning_rate + 2 * l2`, it adds
    `g - (d - last d) * w` to z. Then w is 0 if `abs(z) <= l1`, and else `(sign(z) * l1 - z) / d`. z
    starts at the value for which this formula gives the current w, so training continues from an
    initial or inserted vector instead of erasing it.

    Args:
        learning_rate: A number or an optax schedule.
        l1: The L1 penalty. A weight that reaches zero stays there until its gradients add up to
            more than this.
        l2: The L2 penalty. It shortens every step.
        beta: Shortens the first steps, as Adagrad's `eps` does.
        offload: Keeps the rows' state in pinned host memory.
        shared: Lets it take turns on a table with other optimizers that have `shared=True`.

    Examples:
        >>> table = jzch.Table.create(100, 2, init=jzch.init.zeros())
        >>> tx = jzch.optim.ftrl(0.5, l1=3.0)
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        >>> updates, opt_state = tx.update(grad, tx.init(table), table)
        >>> print(jzch.items(optax.apply_updates(table, updates))[1].round(3))
        [[0.    0.125]]
    """
    settings = {"l1": l1, "l2": l2, "beta": beta}
    for name, value in settings.items():
        _checks.hyperparameter(name, value)
    return sparse_optimizer(_FTRL, learning_rate, offload, shared, **settings)
