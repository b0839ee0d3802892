"""Reads the columns of `jzch.batch`. Plain integer columns are not copied before packing."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jzch._base._checks import is_concrete
from jzch._base._format import MAX_BATCH
from jzch._base._memory import on_host
from jzch._inputs import _arrow, _host_ids
from jzch._inputs._bag_inputs import as_lengths, kept_of_flat
from jzch._inputs._bags import Bags, check_bags, padding_to
from jzch._inputs._host_rows import is_null, unnest
from jzch._inputs._host_types import (
    adopt,
    is_instance,
    is_polars_integer,
    is_sequence_type,
    preferring_arrow,
    unwrapped,
)
from jzch._inputs._id_inputs import flat_ids, ids, is_matrix, join
from jzch._inputs._ids import Ids, check_ids
from jzch._inputs._keep import Keep
from jzch._inputs._limit import check_count, size_of
from jzch._inputs._make_bags import bags, make_bags
from jzch.ffi._id_arrays import Column, lengths_fit

_CALLER = "jzch.batch"


def named_columns(columns: Any) -> Mapping[str, Any]:
    """The columns of a dict or of a table, by name."""
    if not isinstance(columns, Mapping):
        pairs = _table_columns(adopt(columns))
        names, columns = [name for name, _ in pairs], dict(pairs)
        if len(columns) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"jzch.batch got two columns named {repeated!r}. Rename or drop one.")
    if not columns:
        raise ValueError("jzch.batch needs at least one column.")
    for name in columns:
        if not isinstance(name, str):
            raise TypeError(f"jzch.batch needs a str as each column's name, but got {name!r}.")
    return columns


def read_column(values: Any, lengths: Any, pad_to: Any, keep: Keep | None) -> Column:
    """Reads a jagged column as `jzch.bags` does, and any other column as `jzch.ids` does."""
    is_jagged = lengths is not None or pad_to is not None or keep is not None
    if (integers := _integers(values)) is None:
        values = unwrapped(adopt(values))
    elif not is_jagged:
        return Column(integers)
    else:
        values = integers
    if is_jagged or _has_lists(values):
        return _jagged(values, lengths, pad_to, keep)
    column = Column(*_ids_of(values))
    if column.values.ndim == 0:
        raise ValueError("A column has an item for each example, but this is a single id.")
    return column


def as_feature(column: Column, entries: int) -> Ids | Bags:
    """The column's ids, or its bags with padding up to `entries`."""
    made = ids(np.ma.masked_array(column.values, column.present is not None and ~column.present))
    return made if column.lengths is None else bags(made, column.lengths, column.weights, entries)


def _table_columns(table: Any) -> list[tuple[Any, Any]]:
    if is_instance(table, "pandas", "DataFrame"):
        return _pandas_columns(table)
    if is_instance(table, "polars", "DataFrame"):
        return list(zip(table.columns, table.get_columns(), strict=True))
    if is_instance(table, "pyarrow", "Table", "RecordBatch"):
        return list(zip(table.column_names, table.columns, strict=True))
    raise TypeError(
        "jzch.batch takes a dict from name to column, or a pandas, Polars or Arrow table, but got "
        f"{type(table).__name__}."
    )


def _pandas_columns(frame: Any) -> list[tuple[Any, Any]]:
    # Making a Series takes longer than packing 10,000 ids. Only this private method avoids it.
    if arrays := getattr(frame, "_iter_column_arrays", None):
        return list(zip(frame.columns.tolist(), arrays(), strict=True))
    return list(frame.items())


def _ids_of(values: Any) -> tuple[npt.NDArray[Any], npt.NDArray[np.bool_] | None]:
    """Converts what `jzch.ids` takes to integers and a mask of the present ones.

    The mask is None if all the ids are present.
    """
    if type(values) is not np.ndarray:
        values = preferring_arrow(values, as_rows=False)
    if (integers := _integers(values)) is not None:
        return integers, None
    if isinstance(values, np.ma.MaskedArray) and (integers := _integers(values.data)) is not None:
        present = ~np.ma.getmaskarray(values)
    elif isinstance(values, Ids | jax.Array) or is_sequence_type(type(values)):
        made = _concrete(check_ids(ids(values), _CALLER))
        integers, present = made.to_numpy(), made.present
    else:
        integers, present = _host_ids.convert(adopt(values))
    return integers, None if present.all() else present


def _integers(column: Any) -> npt.NDArray[Any] | None:
    """Returns the column as a NumPy array if it has only integers and fits a batch, else None."""
    if type(column) is np.ndarray:
        is_plain = column.dtype.kind in "iu" and column.ndim > 0 and column.size <= MAX_BATCH
        return column if is_plain else None
    if is_instance(column, "pyarrow", "Array", "ChunkedArray"):
        return _arrow.integers_of(column)
    if is_instance(column, "polars", "Series"):
        is_plain = is_polars_integer(column.dtype) and not column.has_nulls()
    elif is_instance(column, "pandas", "Series"):
        return _integers(column.values if isinstance(column.dtype, np.dtype) else column.array)
    elif is_instance(column, "pandas.arrays", "IntegerArray"):
        is_plain = not column.isna().any()
    elif is_instance(column, "pandas.arrays", "ArrowExtensionArray"):
        return _integers(column.__arrow_array__())
    else:
        return _integers(np.asarray(column)) if isinstance(column, np.memmap) else None
    return _integers(column.to_numpy()) if is_plain and len(column) <= MAX_BATCH else None


def _has_lists(column: Any) -> bool:
    """Whether the rows of an unwrapped column are lists, even if all have the same length."""
    if is_instance(column, "pyarrow", "Array", "ChunkedArray"):
        return _arrow.has_lists(column.type)
    if is_instance(column, "polars", "Series"):
        return isinstance(column.dtype, sys.modules["polars"].List)
    if isinstance(column, Bags):
        return True
    has_objects = getattr(column, "dtype", None) == np.dtype(object) and column.ndim == 1
    if not has_objects and not is_sequence_type(type(column)):
        return False
    check_count(size_of(column))
    rows = (row for row in column if not is_null(row))
    first = adopt(next(rows, None))
    return is_sequence_type(type(first)) or (
        not isinstance(first, memoryview)
        and (is_instance(first, "pyarrow", "Array") or len(getattr(first, "shape", ())) > 0)
    )


def _jagged(values: Any, lengths: Any, pad_to: Any, keep: Keep | None) -> Column:
    if isinstance(values, Bags) and lengths is None and not keep:
        return _from_bags(values, pad_to)
    if lengths is None and not is_matrix(values) and not isinstance(values, Bags):
        (values, lengths), keep = _unnested(values, keep), None
    is_flat = lengths is not None and not isinstance(values, Bags)
    if is_flat and keep and (kept := kept_of_flat(values, lengths, None, keep)):
        (values, lengths, _), keep = kept, None
    if is_flat and not keep:
        flat, present = _ids_of(values)
        if flat.ndim == 1:
            if (counts := _integers(lengths)) is None or counts.ndim != 1:
                counts = _concrete(as_lengths(lengths))
            counts = counts.astype(np.int64, copy=False)
            if lengths_fit(counts, size := flat.size):
                padding = 0 if pad_to is None else padding_to(size, pad_to)
                return Column(flat, present, counts, None, size + padding)
    return _from_bags(make_bags(values, lengths, None, pad_to, keep), None)


def _unnested(rows: Any, keep: Keep | None) -> tuple[Any, Any]:
    """The kept items of all the rows as one column, and how many each row has."""
    rows = rows if keep else preferring_arrow(rows, as_rows=True)
    is_arrow = is_instance(rows, "pyarrow", "Array", "ChunkedArray")
    if (
        is_arrow
        and not keep
        and len(chunks := _arrow.chunks_of(rows)) == 1
        and (parts := _arrow.unpacked(*chunks))
    ):
        return parts
    pieces, lengths = unnest(rows, "values", _CALLER, keep)
    lengths = keep.lengths(lengths) if keep else lengths
    if len(pieces) == 1:
        return pieces[0], lengths
    if is_arrow and all(piece.type == pieces[0].type for piece in pieces):
        return sys.modules["pyarrow"].chunked_array(pieces), lengths
    return join([flat_ids(piece, _CALLER) for piece in pieces]), lengths


def _from_bags(given: Bags, pad_to: Any) -> Column:
    given = check_bags(_concrete(given), _CALLER)
    total, size = int(given.lengths.sum()), given.values.size
    if total < size and given._arrays.bag_ids[total] < len(given):  # Padding lies between the bags.
        given = bags(given)
    values, weights = given.values[:total], given.weights
    return Column(
        values.to_numpy(),
        np.asarray(values.present),
        np.asarray(given.lengths, np.int64),
        None if weights is None else np.asarray(weights[:total]),
        size if pad_to is None else total + padding_to(total, pad_to),
    )


def _concrete(tree: Any) -> Any:
    if not is_concrete(tree):
        raise TypeError(
            "jzch.batch runs on the host, but this column is traced. Inside jit, use a dict of "
            "features, such as {**batch, name: ids}."
        )
    return on_host(tree)
