"""Takes lists of lists apart into flat pieces and the length of each row."""

import itertools
import math
import reprlib
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from jzch._inputs._host_ids import (
    adopt,
    are_plain_arrays,
    is_instance,
    is_null_type,
    is_sequence_type,
)


def unnest(rows: Any, name: str, caller: str) -> tuple[list[Any], npt.NDArray[np.int64]]:
    """Returns one or more pieces that, joined, hold the items of all rows, and each row's length.

    Rows are merged into one piece only where that changes no value. A null row is empty.
    Errors speak of the argument `name` of `caller`.
    """
    need = f"{caller} needs `{name}` to hold one list for each row"
    if is_instance(rows, "polars", "Series") and hasattr(rows.dtype, "inner"):
        lists = rows.cast(sys.modules["polars"].List(rows.dtype.inner))
        lengths = lists.list.len().fill_null(0)
        return [lists.filter(lengths > 0).explode()], lengths.to_numpy().astype(np.int64)
    if is_instance(rows, "pandas", "Series"):
        rows = rows.array
    if is_instance(rows, "pandas.arrays", "ArrowExtensionArray"):
        rows = rows.__arrow_array__()
    if is_instance(rows, "pyarrow", "Array", "ChunkedArray"):
        return _unnest_arrow(rows, need)
    has_rows = is_sequence_type(type(rows)) or len(getattr(rows, "shape", ())) > 0
    if isinstance(rows, memoryview) or not has_rows:
        raise _not_nested(need, f"it is {reprlib.repr(rows)}")
    rows = [() if _is_null(row) else row for row in rows]
    kinds = set(map(type, rows))
    if all(map(is_sequence_type, kinds)):
        return [list(itertools.chain.from_iterable(rows))], _lengths(rows)
    rows = list(map(adopt, rows))
    for index, row in enumerate(rows):
        if not _is_row(row):
            raise _not_nested(need, f"row {index} is {reprlib.repr(row)}")
    pieces = [row for row in rows if len(row)] or [[]]
    if are_plain_arrays(pieces):
        pieces = [np.concatenate(pieces)]
    return pieces, _lengths(rows)


def _unnest_arrow(rows: Any, need: str) -> tuple[list[Any], npt.NDArray[np.int64]]:
    arrow = sys.modules["pyarrow"]
    if arrow.types.is_null(rows.type):
        return [[]], np.zeros(len(rows), np.int64)
    chunks = rows.chunks if isinstance(rows, arrow.ChunkedArray) else [rows]
    chunks = chunks or [arrow.nulls(0, rows.type)]
    if arrow.types.is_map(rows.type) or not hasattr(chunks[0], "value_lengths"):
        raise _not_nested(need, f"it is an Arrow array of {rows.type}")
    lengths = [chunk.value_lengths().fill_null(0).to_numpy() for chunk in chunks]
    return [chunk.flatten() for chunk in chunks], np.concatenate(lengths).astype(np.int64)


def _lengths(rows: list[Any]) -> npt.NDArray[np.int64]:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def _is_null(row: Any) -> bool:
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
