"""Bindings of csrc/host/fetch.cc, which has the loops over ids and rows of a tier's fetch."""

import functools
from ctypes import CDLL, Structure, c_int64, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jzch._base._contract import Batch
from jzch._base._format import SCORE_BYTES, SLOT_WORDS
from jzch.ffi._library import load_host

Places = NDArray[np.int32]  # Flat numbers of a shard's rows.
_Words = NDArray[np.uint32]
_Bytes = NDArray[np.uint8]
_KeyArrays = tuple[NDArray[np.uint64], _Words]

_MISS = np.dtype([("id", np.uint64), ("table_index", np.uint32), ("segment", np.int32)])


class _Tally(Structure):
    _fields_ = (("hits", c_int64), ("misses", c_int64), ("distinct", c_int64))


@functools.cache
def _library() -> CDLL:
    library, at, n, time = load_host(), c_void_p, c_int64, c_uint32
    for function, result, arguments in (
        (library.jzch_list_misses, _Tally, (at, at, at, at, n, at)),
        (library.jzch_touch_rows, None, (at, n, at, n, time)),
        (library.jzch_count_wanted, n, (at, n, n, at, n, at)),
        (library.jzch_choose_victims, n, (at, n, n, at, time, n, at, at)),
        (library.jzch_pack_rows, None, (at, at, n, at, n, at, n, at, at)),
        (library.jzch_fill_transfer, None, (at, at, n, at, at, at, n, n, n, at, n)),
    ):
        function.restype, function.argtypes = result, arguments
    return library


def require() -> None:
    """Raises an ImportError if the library was not built."""
    load_host()


def _call(function: Any, *arguments: Any) -> Any:
    """Calls a C function, passing arrays by address. An array that is not contiguous is copied."""
    kept = [a if isinstance(a, int) else np.ascontiguousarray(a) for a in arguments]
    return function(*[a if isinstance(a, int) else a.ctypes.data for a in kept])


def list_misses(rows: Places, batch: Batch) -> tuple[int, int, _KeyArrays, NDArray[np.int32]]:
    """Returns the counts of hits and misses, the distinct missed keys, and those keys' segments.

    `rows` is the result of `locate` with `for_fetch`.
    """
    misses = np.empty(len(rows), _MISS)
    tally = _call(
        _library().jzch_list_misses, rows, batch.low, batch.high, batch.table_ids, len(rows), misses
    )
    distinct = misses[: tally.distinct]
    keys = (distinct["id"].copy(), distinct["table_index"].copy())
    return tally.hits, tally.misses, keys, distinct["segment"].copy()


def touch_rows(times: _Words, rows: Places, now: int) -> None:
    """Sets the contiguous array `times` to `now` at these flat rows, skipping negative ones."""
    _call(_library().jzch_touch_rows, times, times.size, rows, rows.size, now)


def choose_victims(
    times: _Words, heads: _Words, coming: NDArray[np.int32], now: int, hand: int
) -> tuple[Places, int]:
    """Chooses old rows to evict for new ids, whose segments are `coming`.

    Returns those rows and the next `hand`. That is -1 if a segment has too few rows that were last
    used before `now`.
    """
    library, wanted = _library(), np.empty(len(times), np.int64)
    count = _call(library.jzch_count_wanted, heads, *times.shape, coming, len(coming), wanted)
    ranks, victims = np.empty(times.shape[1], np.uint64), np.empty(count, np.int32)
    hand = _call(
        library.jzch_choose_victims, times, *times.shape, wanted, now, hand, ranks, victims
    )
    return victims, hand


def pack_rows(
    slots: Any, weights: Any, state: Any, rows: Places
) -> tuple[NDArray[np.uint64], _Bytes]:
    """Copies the ids and records of some rows out of a shard's arrays, which are in host memory.

    The rows must be in range. It reads the arrays in place, and keeps no view of them, since a view
    would prevent their donation.
    """
    slots, weights = np.asarray(slots), np.asarray(weights)
    state = slots[..., :0] if state is None else np.asarray(state)
    vector_bytes, state_bytes = weights.shape[-1] * weights.itemsize, 4 * state.shape[-1]
    total = weights.nbytes // vector_bytes
    if (slots.nbytes, state.nbytes) != (4 * SLOT_WORDS * total, state_bytes * total):
        raise ValueError("The arrays of a table and its optimizer state do not have the same rows.")
    ids = np.empty(len(rows), np.uint64)
    records = np.empty((len(rows), vector_bytes + SCORE_BYTES + state_bytes), np.uint8)
    sources = slots, weights, vector_bytes, state, state_bytes
    _call(_library().jzch_pack_rows, *sources, rows, len(rows), ids, records)
    return ids, records


def fill_transfer(
    transfer: _Words, leaving: _KeyArrays, coming: _KeyArrays, records: _Bytes, vector_bytes: int
) -> None:
    """Fills a zeroed transfer buffer with the ids that leave a cache and the records that enter.

    The buffer must have room for each id that leaves, and for each that comes with a record.
    """
    (leaving_ids, _), state_bytes = leaving, records.shape[1] - vector_bytes - SCORE_BYTES
    contents = *leaving, len(leaving_ids), *coming, records, len(records)
    _call(
        _library().jzch_fill_transfer,
        *contents,
        vector_bytes,
        state_bytes,
        transfer,
        transfer.shape[1],
    )
