"""Counts the updates that have touched a row, as csrc/common/counts.h does."""

import jax
import jax.numpy as jnp
import numpy as np

from jzch._backend.jax._floats import divide, times
from jzch._backend.jax._hash import u32
from jzch._base._contract import Policies
from jzch._base._counts import is_large
from jzch._base._format import (
    GOLDEN,
    LARGE_COUNT,
    LARGE_STEP,
    ONE_TOUCH,
    TOUCH_MASK,
    UNKNOWN_COUNT,
    Policy,
)

f32 = np.float32


def idle(stamp: jax.Array, now: jax.Array) -> jax.Array:
    return jnp.maximum(now, stamp) - stamp


def touches(policies: Policies, stamp: jax.Array, score: jax.Array, now: jax.Array) -> jax.Array:
    """Returns a slot's count of touches at the time `now`, in fixed point.

    These counts choose the victims, so they must equal the native kernels' bit for bit.
    """
    if not _decays(policies):
        return jnp.where(is_large(score), TOUCH_MASK, score & TOUCH_MASK)
    return decayed_count(score, idle(stamp, now), policies.period)


def decayed_count(score: jax.Array, age: jax.Array, half_life: int) -> jax.Array:
    """Returns a slot's count under `lfu(half_life)` after it was idle for `age`, in fixed point."""
    count = score & TOUCH_MASK
    halvings, rest = jnp.divmod(age, u32(half_life))
    x = times(divide(rest.astype(f32), jnp.float32(half_life)), f32(0.69314718))
    power = f32(1) / 24 + divide(x, jnp.float32(120))
    for term in (f32(1) / 6, f32(0.5), f32(1), f32(1)):  # The series of 2**x.
        power = term + times(x, power)
    decayed = divide(count.astype(f32), power * (u32(1) << jnp.minimum(halvings, 30)).astype(f32))
    return jnp.where(halvings >= 30, 0, jnp.minimum(jnp.rint(decayed).astype(u32), count))


def count_after_insert(
    policies: Policies, stamp: jax.Array, score: jax.Array, now: jax.Array
) -> jax.Array:
    stored = score & TOUCH_MASK
    if not _decays(policies):
        return stored
    decayed = touches(policies, stamp, score, now)
    return jnp.where(stored == UNKNOWN_COUNT, stored, decayed - (decayed == UNKNOWN_COUNT))


def count_after_update(
    policies: Policies, stamp: jax.Array, score: jax.Array, now: jax.Array, step: jax.Array
) -> jax.Array:
    if _decays(policies):
        return jnp.minimum(touches(policies, stamp, score, now) + ONE_TOUCH, TOUCH_MASK)
    count = score & TOUCH_MASK
    small = jnp.where(count + ONE_TOUCH <= TOUCH_MASK, count + ONE_TOUCH, LARGE_COUNT)
    rises = step * u32(GOLDEN >> 32) < u32(2**32 // LARGE_STEP)
    return jnp.where(is_large(count), jnp.minimum(count + u32(2) * rises, TOUCH_MASK), small)


def _decays(policies: Policies) -> bool:
    return policies.eviction == Policy.LFU and policies.period != 0
