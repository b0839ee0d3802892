"""Takes lists of lists apart into flat pieces and the length of each row."""

import itertools
import math
import reprlib
import sys
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jzch._base._symbols import is_symbolic
from jzch._inputs import _arrow
from jzch._inputs._host_ids import are_plain_arrays
from jzch._inputs._host_types import (
    adopt,
    is_instance,
    is_null_type,
    is_sequence_type,
    preferring_arrow,
    unwrapped,
)
from jzch._inputs._keep import Keep
from jzch._inputs._limit import check_count, checked_lengths, lengths_of, size_of


def unnest(rows: Any, name: str, caller: str, keep: Keep | None = None) -> tuple[list[Any], Any]:
    """Returns the items of all the rows, in one or more flat pieces, and each row's length.

    Rows are merged into one piece only where that changes no value. A null row is empty. Error
    messages refer to `rows` as the argument `name` of `caller`. With `keep`, the pieces have only
    the kept items, but the lengths are still those of the given rows.
    """
    need = f"{caller} needs `{name}` to hold one list for each row"
    check_count(size_of(rows))
    # Polars cuts its own lists faster than Arrow cuts their views of text.
    rows = unwrapped(rows) if keep else preferring_arrow(rows, as_rows=True)
    if is_instance(rows, "polars", "Series") and hasattr(rows.dtype, "inner"):
        lists = rows.cast(sys.modules["polars"].List(rows.dtype.inner))
        counts = lists.list.len().fill_null(0)
        lengths = checked_lengths(counts.to_numpy().astype(np.int64))
        if keep:
            lists = (lists.list.tail if keep.last else lists.list.head)(keep.most)
        return [lists.filter(counts > 0).explode()], lengths
    if is_instance(rows, "pandas", "Series"):
        rows = rows.array
    if is_instance(rows, "pyarrow", "Array", "ChunkedArray"):
        return _unnest_arrow(rows, need, keep)
    has_rows = is_sequence_type(type(rows)) or len(getattr(rows, "shape", ())) > 0
    if isinstance(rows, memoryview) or not has_rows:
        raise _not_nested(need, f"it is {reprlib.repr(rows)}")
    rows = [() if is_null(row) else row for row in rows]
    kinds = set(map(type, rows))
    if all(map(is_sequence_type, kinds)):
        lengths = checked_lengths(lengths_of(rows))
        return [list(itertools.chain.from_iterable(_kept(rows, keep)))], lengths
    if kinds != {np.ndarray} or any(row.ndim != 1 for row in rows):
        rows = list(map(adopt, rows))
        for index, row in enumerate(rows):
            if not _is_row(row):
                raise _not_nested(need, f"row {index} is {reprlib.repr(row)}")
    if kinds != {np.ndarray} and is_symbolic(*(sizes := list(map(size_of, rows)))):
        return _kept(rows, keep), jnp.array(sizes, np.int32)
    lengths = checked_lengths(lengths_of(rows))
    pieces = [row for row in _kept(rows, keep) if len(row)] or [[]]
    if are_plain_arrays(pieces):
        pieces = [np.concatenate(pieces)]
    return pieces, lengths


def _kept(rows: list[Any], keep: Keep | None) -> list[Any]:
    return keep.of_rows(rows) if keep else rows


def _unnest_arrow(
    rows: Any, need: str, keep: Keep | None
) -> tuple[list[Any], npt.NDArray[np.int64]]:
    chunks = _arrow.chunks_of(rows)
    by_chunk = list(map(_arrow.lengths_of, chunks))
    lengths = checked_lengths(np.concatenate(by_chunk))
    chunks = [_arrow.decoded(chunk) if _arrow.is_coded(chunk) else chunk for chunk in chunks]
    if sys.modules["pyarrow"].types.is_null(chunks[0].type):
        return [[]], lengths
    if not _arrow.is_list(chunks[0]):
        raise _not_nested(need, f"it is an Arrow array of {rows.type}")
    pieces = list(map(_arrow.items_of, chunks))
    if keep:
        pieces = list(map(_arrow.taken, pieces, map(keep.places, by_chunk)))
    return pieces, lengths


def is_null(row: Any) -> bool:
    if isinstance(row, (list, np.ndarray)):
        return False
    return is_null_type(type(row)) or (isinstance(row, (float, np.floating)) and math.isnan(row))


def _is_row(row: Any) -> bool:
    if hasattr(row, "shape"):
        return len(row.shape) == 1 and not isinstance(row, memoryview)
    return is_sequence_type(type(row)) or is_instance(row, "pyarrow", "Array", "ChunkedArray")


def _not_nested(need: str, found: str) -> TypeError:
    return TypeError(
        f"{need}, but {found}. Pass a list of lists (split any delimited text first), or give "
        "jzch.bags flat values with `lengths`."
    )
