"""Helpers for the symbolic sizes of `jax.export`, which Python cannot compare or loop over."""

from typing import Any

import jax


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def at_least_one(size: Any) -> Any:
    return jax.core.max_dim(size, 1)
