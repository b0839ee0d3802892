"""Refuses input that is too long for a batch. It checks lengths, before any item is read."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jzch._base._format import MAX_BATCH
from jzch._base._symbols import is_symbolic


def check_count(count: Any) -> None:
    if not is_symbolic(count) and count > MAX_BATCH:
        raise _too_many(f"{int(count):,}")


def size_of(values: Any) -> Any:
    """The number of items of an array or a data frame, or of a sequence's first level."""
    shape = getattr(values, "shape", None)  # The shape of a lazy data frame may itself be lazy.
    if isinstance(shape, tuple) and all(isinstance(n, int) or is_symbolic(n) for n in shape):
        return math.prod(shape)
    return int(lengths_of([values])[0]) if hasattr(values, "__len__") else 1


def lengths_of(rows: Sequence[Any]) -> npt.NDArray[np.int64]:
    try:
        return np.fromiter(map(len, rows), np.int64, len(rows))
    except OverflowError:  # The length of a range can overflow `len`.
        raise _too_many("2**63 or more") from None


def checked_lengths(lengths: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """Returns the lengths of some rows, if their items fit in one batch."""
    check_count(lengths.sum(dtype=np.float64))  # A sum of integers could wrap.
    return lengths


def _too_many(count: str) -> ValueError:
    return ValueError(
        f"Ids and Bags hold at most 2**31 - 2 values, not {count}. Cut the input into smaller "
        "batches, and convert each."
    )
