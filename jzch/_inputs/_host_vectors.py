"""Turns lists, arrays and columns of vectors into a float32 matrix on the host."""

import reprlib
import sys
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jzch._inputs import _arrow
from jzch._inputs._host_rows import is_null
from jzch._inputs._host_types import adopt, is_instance, unwrapped

Floats = npt.NDArray[np.float32]


class RowError(ValueError):
    """One row of a column is bad. The caller, who knows where the column starts, names the row."""

    def __init__(self, row: Any, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = int(row), problem


def as_floats(vectors: Any, features: int) -> Floats:
    """Converts vectors to float32, with NaN for whatever is null or masked.

    Raises a `RowError` for a row that has another length than `features`, or is not numbers. If all
    the rows of a list or array have the same wrong shape, the result has that shape.
    """
    vectors = unwrapped(adopt(vectors))
    if is_instance(vectors, "polars", "Series") and _reads_as_arrow(vectors):
        vectors = vectors.to_arrow()
    # A number that float32 cannot hold becomes an infinity, which the caller refuses.
    with np.errstate(over="ignore"):
        if is_instance(vectors, "pyarrow", "Array", "ChunkedArray") and item_type(vectors.type):
            chunks = _arrow.chunks_of(vectors)
            firsts = np.cumsum([0, *map(len, chunks)])
            parts = [_from_arrow(chunk, firsts[i], features) for i, chunk in enumerate(chunks)]
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        if isinstance(vectors, list | tuple):
            return _from_rows(vectors, features)
        array = np.asanyarray(vectors)
        if array.dtype == object and array.ndim == 1:
            return _from_rows(array.tolist(), features)
        return np.asarray(_unmasked(array), np.float32)


def overflows(values: Any, dtype: Any) -> Any:
    """Whether each vector has a NaN, or a number beyond the range of `dtype`."""
    largest = float(jnp.finfo(dtype).max)
    if isinstance(values, np.ndarray):  # Two passes with no temporaries settle the usual case.
        is_fine = values.min(initial=0) >= -largest and values.max(initial=0) <= largest
        if is_fine:
            return np.zeros(values.shape[:-1], np.bool_)
    return ~((values >= -largest) & (values <= largest)).all(axis=-1)


def item_type(kind: Any) -> Any:
    """Returns the type of the numbers in an Arrow type of vectors, or None for any other type."""
    types = sys.modules["pyarrow"].types
    if len(getattr(kind, "shape", ())) > 1:  # A tensor's storage is flat, whatever its shape.
        return None
    kind = _arrow.plain_type(kind)
    if not hasattr(kind, "value_field"):
        return None
    item = _arrow.plain_type(kind.value_type)
    is_number = types.is_floating(item) or types.is_integer(item) or types.is_decimal(item)
    return item if is_number or types.is_null(item) else None


def _reads_as_arrow(column: Any) -> bool:
    """Whether this Polars column has lists of floats, for which NumPy would need an object each."""
    kind = column.dtype
    is_list = isinstance(kind, sys.modules["polars"].List)
    return is_list and kind.inner.is_float() and _arrow.library() is not None


def _from_arrow(lists: Any, first: int, features: int) -> Floats:
    if _arrow.is_coded(lists):
        lists = _arrow.decoded(lists)
    valid = lists.is_valid().to_numpy(zero_copy_only=False) if lists.null_count else True
    if getattr(lists.type, "list_size", None) != features:
        lengths = _arrow.lengths_of(lists)
        if len(wrong := np.flatnonzero((lengths != features) & valid)):
            raise wrong_shape(first + wrong[0], (lengths[wrong[0]],), features)
    items = _arrow.decoded(_arrow.items_of(lists)) if lists.null_count < len(lists) else None
    numbers = np.asarray(() if items is None else items.to_numpy(zero_copy_only=False), np.float32)
    if not lists.null_count:
        return numbers.reshape(-1, features)
    vectors = np.full((len(lists), features), np.nan, np.float32)
    vectors[valid] = numbers.reshape(-1, features)
    return vectors


def _from_rows(rows: Any, features: int) -> Floats:
    kinds = set(map(type, rows))
    if not kinds <= {list, tuple, np.ndarray} and not all(map(np.isscalar, rows)):
        null = np.full(features, np.nan)
        rows = [null if is_null(row) else _unmasked(row) for row in rows]
    try:
        return np.asarray(rows, np.float32) if rows else np.zeros((0, features), np.float32)
    except (TypeError, ValueError, OverflowError):
        for index, row in enumerate(rows):
            _check_row(index, row, features)
        raise


def _check_row(index: int, row: Any, features: int) -> None:
    try:
        shape = np.asarray(row, np.float32).shape
    except (TypeError, ValueError, OverflowError):
        raise RowError(index, f"is {reprlib.repr(row)}, which is not a list of numbers") from None
    if shape[-1:] != (features,):
        raise wrong_shape(index, shape, features) from None


def wrong_shape(row: int, shape: tuple[int, ...], features: int) -> RowError:
    found = f"a length of {shape[0]:,}" if len(shape) == 1 else f"the shape {shape}"
    return RowError(row, f"has {found}, but the table's width is {features:,}")


def _unmasked(rows: Any) -> Any:
    return np.ma.filled(rows.astype(float), np.nan) if isinstance(rows, np.ma.MaskedArray) else rows
