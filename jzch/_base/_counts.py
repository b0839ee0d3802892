"""Encodes and decodes the count of updates in a slot's score, as csrc/common/counts.h keeps it.

Except for `encode`, the functions take either NumPy or JAX arrays.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from jzch._base._format import (
    LARGE_COUNT,
    LARGE_STEP,
    ONE_TOUCH,
    ONLY_WAITED,
    TOUCH_MASK,
    UNCOUNTED,
    UNKNOWN_COUNT,
)

FIRST_LARGE = (int(TOUCH_MASK) + 1) // ONE_TOUCH  # From here on, a count is kept in coarser steps.


def is_large(scores: Any) -> Any:
    """Whether a count is kept in the coarse encoding. This applies only to counts without decay."""
    return scores & LARGE_COUNT == LARGE_COUNT


def is_fraction(scores: Any) -> Any:
    """Whether a count is one that only decay can give."""
    fraction = scores % ONE_TOUCH
    return (fraction != 0) & (fraction != UNKNOWN_COUNT) & ~is_large(scores)


def decode(scores: Any) -> Any:
    """Returns counts without decay as uint32. A saturated count gives its lower bound."""
    codes = scores & TOUCH_MASK
    large = FIRST_LARGE + (codes - LARGE_COUNT) // 2 * LARGE_STEP * (codes != TOUCH_MASK)
    return large * is_large(codes) + codes // ONE_TOUCH * ~is_large(codes)


def encode(counts: npt.NDArray[np.integer[Any]], decays: bool) -> npt.NDArray[np.uint32]:
    """Converts integer counts to the count bits of a score."""
    counts = counts.clip(0).astype(np.uint64).clip(max=2**31)
    large = TOUCH_MASK if decays else LARGE_COUNT + (counts - FIRST_LARGE) // LARGE_STEP * 2
    return np.where(counts < FIRST_LARGE, counts * ONE_TOUCH, large).astype(np.uint32)


def is_unknown(scores: Any, complete: Any) -> Any:
    """Whether a row was imported without its count.

    The marker is a fraction of a count. Once the row has been updated, that fraction can be trusted
    only if the counts are `complete`, which means that they have never decayed.
    """
    return (scores & TOUCH_MASK == UNKNOWN_COUNT) | complete & (scores % ONE_TOUCH == UNKNOWN_COUNT)


def only_waited(updates: Any) -> Any:
    """Whether a table's counts lack only the updates in which an id waited for admission.

    `updates` is `Head.VERSION - Layout.SINCE`, whose top two bits are the marks.
    """
    return updates >= UNCOUNTED | ONLY_WAITED


def marked(updates: Any, decays: bool) -> Any:
    """Returns `updates` with the marks of a table whose counts decay, or else that has admission.

    Counts that have once decayed stay marked so. `ONLY_WAITED` is also lost for good when the
    number of updates is about to reach that bit, so that the number never changes the marks.
    """
    number = updates % ONLY_WAITED
    fits = number < ONLY_WAITED - 1
    is_usable = ((updates < ONLY_WAITED) | only_waited(updates)) & fits & (not decays)
    return UNCOUNTED + ONLY_WAITED * is_usable + number * fits
