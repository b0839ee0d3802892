"""A fetch's loops over ids and rows, from csrc/host/fetch.cc."""

import functools
from ctypes import CDLL, Structure, c_int64, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jzch._base._format import SLOT_WORDS
from jzch._storage._heads import Words
from jzch.ffi import Batch
from jzch.ffi._library import load_host
from jzch.tiers._record import Block, Bytes, Form
from jzch.tiers._store import Keys, check_size

Rows = NDArray[np.int32]

_MISS = np.dtype([("id", np.uint64), ("member", np.uint32), ("segment", np.int32)])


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
        (library.jzch_fill_parcel, None, (at, at, n, at, at, at, n, n, n, at, n)),
    ):
        function.restype, function.argtypes = result, arguments
    return library


def _call(function: Any, *arguments: Any) -> Any:
    """Passes ints as they are, and arrays by address. One that is not contiguous is copied."""
    kept = [a if isinstance(a, int) else np.ascontiguousarray(a) for a in arguments]
    return function(*[a if isinstance(a, int) else a.ctypes.data for a in kept])


def list_misses(rows: Rows, batch: Batch) -> tuple[int, int, Keys, NDArray[np.int32]]:
    """How many entries a probe hit and missed, then the distinct missed keys and their segments."""
    misses = np.empty(len(rows), _MISS)
    tally = _call(_library().jzch_list_misses, rows, *batch[:3], len(rows), misses)
    distinct = misses[: tally.distinct]
    keys = Keys(distinct["id"].copy(), distinct["member"].copy())
    return tally.hits, tally.misses, keys, distinct["segment"].copy()


def touch_rows(times: Words, rows: Rows, now: int) -> None:
    """Sets these flat places of a contiguous array. Negative ones are ignored."""
    _call(_library().jzch_touch_rows, times, times.size, rows, rows.size, now)


def choose_victims(
    times: Words, heads: Words, coming: NDArray[np.int32], now: int, hand: int
) -> tuple[Rows, int]:
    """The old rows that make way for ids of the segments `coming`, and the next `hand`, or -1."""
    library, wanted = _library(), np.empty(len(times), np.int64)
    count = _call(library.jzch_count_wanted, heads, *times.shape, coming, len(coming), wanted)
    ranks, victims = np.empty(times.shape[1], np.uint64), np.empty(count, np.int32)
    hand = _call(
        library.jzch_choose_victims, times, *times.shape, wanted, now, hand, ranks, victims
    )
    return victims, hand


def pack_rows(
    form: Form, slots: Any, weights: Any, state: Any, rows: Rows
) -> tuple[NDArray[np.uint64], Bytes]:
    """The ids and records of some flat rows, all in range, of a shard's arrays in host memory.

    It reads the arrays in place, and keeps no view of them, which would prevent their donation.
    """
    slots, weights = np.asarray(slots), np.asarray(weights)
    state = slots[..., :0] if state is None else np.asarray(state)
    total = weights.nbytes // form.vector_bytes
    if (slots.nbytes, state.nbytes) != (4 * SLOT_WORDS * total, 4 * form.words * total):
        raise ValueError("The arrays of a table and its optimizer state do not have the same rows.")
    ids, records = np.empty(len(rows), np.uint64), np.empty((len(rows), form.size), np.uint8)
    sources = slots, weights, form.vector_bytes, state, 4 * form.words
    _call(_library().jzch_pack_rows, *sources, rows, len(rows), ids, records)
    return ids, records


def fill_parcel(parcel: Words, form: Form, leaving: Keys, coming: Block) -> None:
    """See `_parcel`. It must have a row for each id that leaves, and for each that comes."""
    check_size(coming.records.shape[1], form.size)
    contents = *leaving, len(leaving.ids), *coming.keys, coming.records, len(coming.records)
    sizes = form.vector_bytes, 4 * form.words
    _call(_library().jzch_fill_parcel, *contents, *sizes, parcel, parcel.shape[1])
