"""Checks times and durations, and reads a table's clock as csrc/common/clock.h does."""

import datetime
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _checks
from jzch._base._format import MAX_TIME, SAME_CLOCK

_CALENDAR = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


class Time(NamedTuple):
    """A time as a uint32 scalar. `invalid` is true if the caller's number did not fit a uint32."""

    value: Any
    invalid: Any = False


def integer_time(name: str, value: Any, low: int = 0) -> int:
    """Checks a time or a duration that is not traced, and returns it as an int."""
    if getattr(value, "shape", None) == ():
        value = np.asarray(value)[()]
    if isinstance(value, _CALENDAR):
        raise TypeError(
            f"{name} must be a whole number, but is {value!r}. A table's time has no unit: it "
            "counts updates, or is whatever you pass as now=. Give all in one unit, such as "
            "seconds, as in int(duration / np.timedelta64(1, 's')) and int(date.timestamp())."
        )
    return _checks.integer(name, value, low, MAX_TIME)


def checked_time(name: str, value: Any) -> Time:
    """Checks a time or a duration. A traced value out of range is marked for a kernel to refuse."""
    if not isinstance(value, jax.core.Tracer):
        return Time(np.uint32(integer_time(name, value)))
    if value.ndim or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be an integer scalar, such as whole seconds, but is {value.dtype} "
            f"with shape {value.shape}. float32 cannot tell the seconds of a date apart."
        )
    highest = np.array(min(MAX_TIME, jnp.iinfo(value.dtype).max), value.dtype)
    return Time(value.astype(jnp.uint32), (value < 0) | (value > highest))


def first_undated(clock: jax.Array, ticks_from: jax.Array, now: Any) -> jax.Array:
    """Returns each segment's lowest undated stamp, or 0 if it has none.

    A stamp is undated if it counts ticks of the table's own clock, because its write was given no
    time. If a head does not record that (`ticks_from` is 0), its clock is taken to have counted
    ticks when `now` is far ahead of it.
    """
    only_ticks = (clock != 0) & (jnp.maximum(now, clock) - clock > clock // SAME_CLOCK)
    has_ticked = (ticks_from <= clock) & (clock != np.uint32(MAX_TIME))
    return jnp.where(ticks_from == 0, only_ticks.astype(np.uint32), ticks_from * has_ticked)
