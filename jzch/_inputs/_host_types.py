"""Tells what kind of value or column a user passed, and unwraps other libraries' columns."""

import functools
import sys
import uuid
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from jzch._inputs import _arrow

TEXT_TYPES = (str, bytes, bytearray, memoryview)
_SCALAR_TYPES = (int, float, np.generic, Decimal, uuid.UUID, *TEXT_TYPES)
_KNOWN_LIBRARIES = ("pandas", "polars", "pyarrow")


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` for the classes of an optional library, without importing it."""
    kind: type = type(value)
    return _is_subclass(kind, module, names)


@functools.lru_cache(maxsize=1024)
def _is_subclass(kind: type, module: str, names: tuple[str, ...]) -> bool:
    library = sys.modules.get(module)
    return library is not None and issubclass(kind, tuple(getattr(library, n) for n in names))


def is_null_type(kind: type) -> bool:
    """Whether this is the type of None or of pandas.NA."""
    return kind in (type(None), type(getattr(sys.modules.get("pandas"), "NA", None)))


def is_sequence_type(kind: type) -> bool:
    """Whether this is a list, tuple, range or the like. Text is one id, not a sequence."""
    return issubclass(kind, Sequence) and not issubclass(kind, TEXT_TYPES)


def is_scalar_type(kind: type) -> bool:
    return issubclass(kind, _SCALAR_TYPES) or is_null_type(kind)


def adopt(values: Any) -> Any:
    """Converts a buffer of numbers to NumPy, and an unknown library's Arrow data to pyarrow."""
    if isinstance(values, memoryview):
        is_bytes = values.ndim == 1 and values.format[-1] in "Bc" and values.itemsize == 1
        is_bytes = is_bytes and not isinstance(values.obj, np.ndarray)
        return values if is_bytes else np.asarray(values)
    kind: type = type(values)
    streams = hasattr(kind, "__arrow_c_stream__")
    if not (streams or hasattr(kind, "__arrow_c_array__")) or _is_known(kind):
        return values
    if (arrow := _arrow.library()) is None:
        if hasattr(values, "__array__"):
            return values
        raise ImportError(f"jzch reads {type(values).__name__} with pyarrow: pip install pyarrow")
    column = arrow.chunked_array(values if streams else [arrow.array(values)])
    if arrow.types.is_struct(column.type):  # Arrow's C interface passes a table as a struct.
        return arrow.table(column.flatten(), names=[field.name for field in column.type])
    return column


@functools.lru_cache(maxsize=256)
def _is_known(kind: type) -> bool:
    """Whether this is an array or table type of pandas, Polars or pyarrow, which jzch reads."""
    homes = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return hasattr(kind, "__len__") and any(home in _KNOWN_LIBRARIES for home in homes)


def unwrapped(column: Any) -> Any:
    """Returns a Polars extension column's storage, or the Arrow array behind a pandas column.

    Any other column is returned unchanged.
    """
    if is_instance(column, "polars", "Series"):
        return column.ext.storage() if hasattr(column.dtype, "ext_storage") else column
    if is_instance(column, "pandas", "Series", "Index") and not isinstance(column.dtype, np.dtype):
        array = column.array
    else:
        array = column
    is_arrow = is_instance(array, "pandas.arrays", "ArrowExtensionArray")
    return array.__arrow_array__() if is_arrow else column


def preferring_arrow(column: Any, as_rows: bool) -> Any:
    """Unwraps a column, and converts Polars text and lists of ids to Arrow, which reads faster.

    The conversion needs pyarrow. `as_rows` says whether the caller expects a list in each row. A
    column that the caller will refuse is not converted, so that the error names its Polars type.
    """
    if not is_instance(column := unwrapped(column), "polars", "Series"):
        return column
    polars = sys.modules["polars"]
    leaf = kind = column.dtype
    if not isinstance(kind, polars.Array) and isinstance(kind, polars.List) != as_rows:
        return column
    while hasattr(leaf, "inner"):
        leaf = leaf.inner
    is_text = isinstance(leaf, (polars.String, polars.Binary, polars.Categorical, polars.Enum))
    if not (is_text or (leaf is not kind and is_polars_integer(leaf))) or not _arrow.library():
        return column
    if isinstance(kind, (polars.Categorical, polars.Enum)):  # Most categories may be unused.
        column = column.cast(polars.String)
    return column.to_arrow(compat_level=polars.CompatLevel.newest())


def is_polars_integer(kind: Any) -> bool:
    """Whether this is a Polars integer type that NumPy and Arrow also have: not a 128-bit one."""
    return bool(kind.is_integer()) and "128" not in type(kind).__name__
