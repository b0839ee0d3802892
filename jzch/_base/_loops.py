"""Replacements for `fori_loop` and `searchsorted` that never become a `scan`.

With `jax_scan3`, jax 0.12.1 silently drops a scan that has only a carry, and cannot vmap it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

_Carry = TypeVar("_Carry")


def repeat(count: Any, body: Callable[[jax.Array, _Carry], _Carry], carry: _Carry) -> _Carry:
    """Like `fori_loop(0, count, body, carry)`. The index has the dtype of `count`, or int32."""
    first = jnp.zeros((), getattr(count, "dtype", jnp.int32))
    return jax.lax.while_loop(
        lambda state: state[0] < count, lambda state: (state[0] + 1, body(*state)), (first, carry)
    )[1]


def bisect(length: int, is_before: Callable[[jax.Array], jax.Array], like: Any) -> jax.Array:
    """Counts the elements of a sorted array that come before each query, as int32.

    Args:
        is_before: Takes an index for each query, and says whether that element comes before it.
        like: An array of the queries' shape.
    """
    count = jnp.zeros_like(like, jnp.int32)
    for bit in reversed(range(length.bit_length())):
        probe = count + (1 << bit)
        count = jnp.where(
            (probe <= length) & is_before(jnp.minimum(probe, length) - 1), probe, count
        )
    return count


def search(ordered: jax.Array, queries: Any) -> jax.Array:
    """Like `jnp.searchsorted(ordered, queries)`."""
    return bisect(len(ordered), lambda at: ordered[at] < queries, queries)
