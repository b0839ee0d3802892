"""The arrays of ids, bags and batches, made by csrc/host/inputs.cc, or else by NumPy."""

import functools
import math
import struct
from collections.abc import Sequence
from ctypes import CDLL, addressof, c_char, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jzch.ffi._library import load_host

_ALIGNMENT = 64  # On the CPU, JAX takes an array that starts on such a boundary without a copy.
_ID_TYPES = {np.dtype(name): code for name, code in {"i8": 0, "u8": 0, "i4": 1, "u4": 2}.items()}


class Column(NamedTuple):
    """A feature of `jzch.batch` on the host. The arrays may be the caller's.

    Attributes:
        values: Integers of any type, [examples, ...]; or with `lengths`, [entries].
        present: Bools of that shape, or None if no id is missing.
        lengths: int64 [examples], which are not negative and sum to the entries.
        weights: float32 [entries], 0 at missing ids.
        pad_to: The entries to leave room for.
    """

    values: NDArray[Any]
    present: NDArray[np.bool_] | None = None
    lengths: NDArray[np.int64] | None = None
    weights: NDArray[np.float32] | None = None
    pad_to: int = 0


@functools.cache
def _library() -> CDLL | None:
    try:
        library = load_host()
    except ImportError:  # NumPy then does the work.
        return None
    library.jzch_split_ids.argtypes = (c_void_p, c_int64, c_void_p, c_void_p)
    library.jzch_drift.argtypes = (c_void_p, c_int64, c_int64, c_int64, c_int64, c_void_p)
    library.jzch_bag_sums.argtypes = (c_void_p, c_void_p, c_int64, c_void_p)
    library.jzch_pack_batch.argtypes = (c_void_p, *[c_int64] * 6, c_void_p)
    for name in ("jzch_split_ids", "jzch_drift", "jzch_bag_sums", "jzch_pack_batch"):
        getattr(library, name).restype = None
    return library


def _address(array: Any) -> int:
    if array.flags.carray and array.size:  # This takes a third of the time.
        return addressof(c_char.from_buffer(array))
    return int(array.ctypes.data)


def _empty(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[NDArray[Any], int]:
    """An aligned array, and its address."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    address = _address(raw)
    skip = -address % _ALIGNMENT
    return np.ndarray(shape, dtype, raw.data, skip), address + skip


def split(ids: NDArray[np.uint64]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """The low words and the high words, in new arrays."""
    ids = np.require(ids, np.uint64, ["C", "A"])
    if (library := _library()) is None:
        return ids.astype(np.uint32), np.asarray(ids >> 32).astype(np.uint32)
    (low, low_at), (high, high_at) = _empty(ids.shape, np.uint32), _empty(ids.shape, np.uint32)
    library.jzch_split_ids(ids.ctypes.data, ids.size, low_at, high_at)
    return low, high


def drift(lengths: NDArray[np.int32], size: int, run: int, rise: int) -> NDArray[np.int32]:
    """`BagArrays.drift`, for lengths that are not negative, and a `run` of at least 1."""
    lengths = np.require(lengths, np.int32, ["C", "A"])
    if (library := _library()) is None:
        entries = np.arange(size)
        owners = np.searchsorted(np.cumsum(lengths), entries, side="right")
        return (owners - entries // run * rise).astype(np.int32)
    result, address = _empty((size,), np.int32)
    library.jzch_drift(lengths.ctypes.data, len(lengths), size, run, rise, address)
    return result


def bag_sums(words: Any, lengths: Any) -> NDArray[np.uint32]:
    """The wrapping sum of each bag's words, for lengths that are not negative, and fit them."""
    words = np.require(words, np.uint32, ["C", "A"])
    lengths = np.require(lengths, np.int32, ["C", "A"])
    if (library := _library()) is None:
        before, ends = np.pad(np.cumsum(words, dtype=np.uint32), (1, 0)), np.cumsum(lengths)
        return before[ends] - before[ends - lengths]
    result, address = _empty(lengths.shape, np.uint32)
    library.jzch_bag_sums(words.ctypes.data, lengths.ctypes.data, len(lengths), address)
    return result


def pack_batch(
    columns: Sequence[Column], offsets: Sequence[Sequence[int]], rows: int, row: Sequence[int]
) -> NDArray[np.uint32] | None:
    """The rows of `jzch._inputs._row_layout`, or None if the library is not built.

    `offsets` has each column's `Offsets`, and `row` is the `RowShape`.
    """
    if (library := _library()) is None:
        return None
    numbers: list[int] = []
    alive = []

    def address(array: NDArray[Any] | None) -> int:
        if array is None:
            return 0
        alive.append(array := array if array.flags.carray else np.require(array, None, ["C", "A"]))
        return _address(array)

    for (values, present, lengths, weights, _), own in zip(columns, offsets, strict=True):
        if (code := _ID_TYPES.get(values.dtype)) is None:
            values, code = values.astype(np.int64), 0
        if values.ndim == 1 and lengths is None:  # It may be a column of a matrix.
            row_bytes = values.strides[0]
        else:
            values, row_bytes = np.ascontiguousarray(values), own[0] * values.itemsize
        alive.append(values)
        numbers += (_address(values), row_bytes, code, values.size)
        plain = present is None and lengths is None
        numbers += (0, 0, 0) if plain else map(address, (present, lengths, weights))
        numbers += own
    words, words_at = _empty((rows, row[0]), np.uint32)
    described = struct.pack(f"{len(numbers)}q", *numbers)
    library.jzch_pack_batch(described, len(columns), rows, *row, words_at)
    return words
