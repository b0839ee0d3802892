"""Checks of the numbers, names and arrays that users pass."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def integer(name: str, value: Any, low: int, high: int) -> int:
    """Returns `value` as an int in [low, high]. It accepts an integral float, such as 1e6."""
    if not _is_number(value) or not math.isfinite(value) or value != int(value):
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,}, but is {int(value):,}.")
    return int(value)


def real(name: str, value: Any, low: float = -math.inf, below: float = math.inf) -> float:
    """Returns `value` as a finite float in [low, below)."""
    if not _is_number(value):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    if not math.isfinite(value) or not low <= float(value) < below:
        raise ValueError(f"{name} must be finite and in [{low}, {below}), but is {value}.")
    return float(value)


def _is_number(value: Any) -> bool:
    """Excludes bools, and NumPy's durations, which count as integers but would lose their unit."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)


def hyperparameter(name: str, value: Any, low: float = 0.0, below: float = math.inf) -> None:
    """Like `real`, but also accepts a scalar array, which `optax.inject_hyperparams` passes."""
    if getattr(value, "ndim", 0) != 0:
        raise TypeError(f"{name} must be a scalar, but has shape {value.shape}.")
    if not isinstance(value, jax.core.Tracer):
        real(name, float(value) if hasattr(value, "dtype") else value, low, below)


def positive(name: str, value: Any) -> Any:
    """Checks that a hyperparameter is above zero. With `eps=0`, a zero gradient gives 0 / 0."""
    hyperparameter(name, value, low=1e-30)
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return value


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(repr(option) for option in options)
        raise ValueError(f"{name} must be one of {listed}, but is {value!r}.")
    return value


def output_dtype(dtype: Any) -> None:
    """Checks that `dtype` is a floating type, or None, which means the table's own dtype."""
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating type, but is {jnp.dtype(dtype)}.")


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_concrete(*trees: Any) -> bool:
    """Whether every leaf has a value that the host can read."""
    abstract = (jax.core.Tracer, jax.ShapeDtypeStruct)
    return not any(isinstance(leaf, abstract) for leaf in jax.tree.leaves(trees))


def leaf_fault(name: str, leaf: Any, dtype: type, shape: tuple[int, ...] | None) -> str | None:
    """Says how `leaf` differs from an array of this dtype and shape, if it does."""
    if not (hasattr(leaf, "dtype") and hasattr(leaf, "shape")):
        return f"`{name}` is of type {type(leaf).__name__}, not an array"
    if leaf.dtype != dtype:
        return f"`{name}` has dtype {leaf.dtype}, not {np.dtype(dtype)}"
    if shape is not None and tuple(leaf.shape) != shape:
        return f"`{name}` has shape {tuple(leaf.shape)}, not {shape}"
    return None
