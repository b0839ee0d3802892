"""A fetch's loops over ids and rows, from csrc/host/fetch.cc."""

import functools
from ctypes import CDLL, c_int64, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jzch._ffi.library import load_host
from jzch.tiers._store import Keys

Rows = NDArray[np.int32]

_MISS = np.dtype([("id", np.uint64), ("member", np.uint32), ("segment", np.int32)])


@functools.cache
def _library() -> CDLL:
    library, at, number, time = load_host(), c_void_p, c_int64, c_uint32
    for function, result, arguments in (
        (library.jzch_list_misses, number, (at, at, at, at, number, at)),
        (library.jzch_touch_rows, None, (at, number, at, number, time)),
        (library.jzch_choose_victims, number, (at, number, number, at, time, number, at, at)),
        (library.jzch_pack_rows, None, (at, at, number, at, number, at, number, at, at)),
    ):
        function.restype, function.argtypes = result, arguments
    return library


def list_misses(rows: Rows, batch: Any) -> tuple[int, Keys, NDArray[np.int32]]:
    """How many entries a probe of `batch` missed, then their distinct keys and those segments."""
    arrays = [np.ascontiguousarray(each) for each in (rows, batch.low, batch.high, batch.members)]
    misses = np.empty(np.count_nonzero(rows < -1), _MISS)
    addresses = [array.ctypes.data for array in arrays]
    distinct = misses[: _library().jzch_list_misses(*addresses, len(rows), misses.ctypes.data)]
    return len(misses), Keys(distinct["id"].copy(), distinct["member"].copy()), distinct["segment"]


def touch_rows(times: NDArray[np.uint32], rows: Any, now: int) -> None:
    """Sets these flat places of a contiguous array. Negative ones are ignored."""
    rows = np.ascontiguousarray(rows, np.int32)
    _library().jzch_touch_rows(times.ctypes.data, times.size, rows.ctypes.data, rows.size, now)


def choose_victims(
    times: NDArray[np.uint32], wanted: NDArray[np.int64], now: int, hand: int
) -> tuple[Rows, int]:
    """So many old rows of each segment, and the next `hand`, which is -1 if there are too few."""
    wanted = np.maximum(wanted, 0, dtype=np.int64).reshape(len(times))
    ranks, victims = np.empty(times.shape[1], np.uint64), np.empty(wanted.sum(), np.int32)
    outputs = ranks.ctypes.data, victims.ctypes.data
    return victims, _library().jzch_choose_victims(
        times.ctypes.data, *times.shape, wanted.ctypes.data, now, hand, *outputs
    )


def pack_rows(
    slots: Any, weights: Any, state: Any, rows: Any
) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
    """The ids and records of some flat rows, all in range, of a shard's arrays in host memory.

    It reads the arrays in place, and keeps no view of them, which would prevent their donation.
    """
    slots, weights = np.ascontiguousarray(slots), np.ascontiguousarray(weights)
    state = slots[..., :0] if state is None else np.ascontiguousarray(state)
    vector_bytes, state_bytes = (each.shape[-1] * each.itemsize for each in (weights, state))
    rows, ids = np.ascontiguousarray(rows, np.int32), np.empty(len(rows), np.uint64)
    records = np.empty((len(rows), vector_bytes + 8 + state_bytes), np.uint8)
    sources = slots.ctypes.data, weights.ctypes.data, vector_bytes, state.ctypes.data, state_bytes
    _library().jzch_pack_rows(
        *sources, rows.ctypes.data, len(rows), ids.ctypes.data, records.ctypes.data
    )
    return ids, records
