"""Times and durations: checking a caller's, and a table's clock as in csrc/common/clock.h."""

import datetime
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _checks
from jzch._base._format import MAX_TIME, SAME_CLOCK

_CALENDAR = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


class Time(NamedTuple):
    """A uint32 scalar, and whether the number that it was made from is out of that range."""

    value: Any
    invalid: Any = False


def integer_time(name: str, value: Any, low: int = 0) -> int:
    """A time or a duration that is not traced."""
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
    """A time or a duration that may be traced. Only a kernel can then refuse its value."""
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
    """Each segment's lowest stamp that is a tick and no caller's time, or 0 if it has none."""
    only_ticks = (clock != 0) & (jnp.maximum(now, clock) - clock > clock // SAME_CLOCK)
    has_ticked = (ticks_from <= clock) & (clock != np.uint32(MAX_TIME))
    return jnp.where(ticks_from == 0, only_ticks.astype(np.uint32), ticks_from * has_ticked)
