"""float32 arithmetic that rounds as the native kernels' does, where XLA's own would not.

XLA fuses a product into a sum, turns division by a constant into a product, and on some devices
divides only approximately.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def times(a: Any, b: Any) -> jax.Array:
    """Returns a finite product, which is rounded before anything is added to it."""
    return jnp.minimum(a * b, np.finfo(np.float32).max)


def over(a: jax.Array, constant: int) -> jax.Array:
    """Divides by a constant, in a way that XLA cannot turn into a multiplication."""
    return a / jnp.where(a == np.inf, np.float32(1), np.float32(constant))


def divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """The nearest float to a / b on any device, for a >= 0, b > 0 and a normal result."""
    (a_digits, a_power), (b_digits, b_power) = _parts(a), _parts(b)
    shift = jnp.where(a_digits < b_digits, 24, 23)  # The quotient then has 24 bits.
    digits = (
        (a_digits << (shift - 23)).astype(np.float32) / b_digits.astype(np.float32) * 2**23
    ).astype(np.int32)
    rest = (a_digits << shift) - digits * b_digits  # The result is small, so overflow cancels out.
    digits += (2 * rest + b_digits) // (2 * b_digits)  # Round to nearest. A tie cannot occur.
    bits = ((a_power - b_power + 149 - shift) << 23) + digits
    return jnp.where(a == 0, 0, bits.view(np.float32))


def _parts(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    bits = x.view(np.int32)
    return bits & (2**23 - 1) | 2**23, bits >> 23
