"""The arrays of ids and bags, made by csrc/host/inputs.cc, or by NumPy if it is not built."""

import functools
import math
from ctypes import CDLL, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jzch.ffi._library import load_host

_ALIGNMENT = 64  # On the CPU, JAX takes an array that starts on such a boundary without a copy.


@functools.cache
def _library() -> CDLL | None:
    try:
        library = load_host()
    except ImportError:  # NumPy then does the work.
        return None
    library.jzch_split_ids.argtypes = (c_void_p, c_int64, c_void_p, c_void_p)
    library.jzch_drift.argtypes = (c_void_p, c_int64, c_int64, c_int64, c_int64, c_void_p)
    library.jzch_bag_sums.argtypes = (c_void_p, c_void_p, c_int64, c_void_p)
    for function in (library.jzch_split_ids, library.jzch_drift, library.jzch_bag_sums):
        function.restype = None
    return library


def _empty(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[NDArray[Any], int]:
    """An aligned array, and its address."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    address = raw.ctypes.data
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
