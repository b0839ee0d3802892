"""Builds the arrays of ids, bags and batches with csrc/host, or with NumPy if that is not built."""

import enum
import functools
import struct
from collections.abc import Sequence
from ctypes import CDLL, c_bool, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jzch._base._buffers import address_of, aligned
from jzch.ffi._library import load_host

_Hashes = tuple[NDArray[np.uint64], NDArray[np.bool_]]
_JOINED = 1024  # Strings that are hashed in one call. Their bytes stay in the cache.
_ID_TYPES = {np.dtype(name): code for name, code in {"i8": 0, "u8": 0, "i4": 1, "u4": 2}.items()}
# Each C function's result type, followed by its argument types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "jzch_split_ids": (None, c_void_p, c_int64, c_void_p, c_void_p),
    "jzch_relative_bag_ids": (None, c_void_p, *[c_int64] * 4, c_void_p),
    "jzch_lengths_fit": (c_bool, c_void_p, c_int64, c_int64),
    "jzch_bag_sums": (None, c_void_p, c_void_p, c_int64, c_void_p),
    "jzch_pack_batch": (None, c_void_p, *[c_int64] * 6, c_void_p),
    "jzch_hash_texts": (c_bool, c_int64, c_int64, c_void_p, *[c_int64] * 3, c_void_p, c_void_p),
    "jzch_hash_joined": (c_bool, c_void_p, c_int64, c_int64, c_void_p, c_void_p),
}


class TextLayout(enum.IntEnum):
    """How an Arrow array of text or bytes tells where each item lies."""

    OFFSETS = 0
    LARGE_OFFSETS = 1
    VIEWS = 2
    FIXED_WIDTH = 3


class Column(NamedTuple):
    """A feature of `jzch.batch` on the host. The arrays may be the caller's own, not copies.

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
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _dense(array: NDArray[Any]) -> NDArray[Any]:
    """The array, or a copy if it is strided or misaligned."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def split(ids: NDArray[np.uint64]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """Splits 64-bit ids into new arrays of their low words and their high words."""
    ids = np.require(ids, np.uint64, ["C", "A"])
    if (library := _library()) is None:
        return ids.astype(np.uint32), np.asarray(ids >> 32).astype(np.uint32)
    low, high = aligned(ids.shape, np.uint32), aligned(ids.shape, np.uint32)
    library.jzch_split_ids(ids.ctypes.data, ids.size, address_of(low), address_of(high))
    return low, high


def relative_bag_ids(
    lengths: NDArray[np.int32], size: int, run: int, rise: int
) -> NDArray[np.int32]:
    """Computes `BagArrays.relative_bag_ids`. It needs `lengths >= 0` and `run >= 1`."""
    lengths = np.require(lengths, np.int32, ["C", "A"])
    if (library := _library()) is None:
        entries = np.arange(size)
        bag_ids = np.searchsorted(np.cumsum(lengths), entries, side="right")
        return (bag_ids - entries // run * rise).astype(np.int32)
    result = aligned((size,), np.int32)
    library.jzch_relative_bag_ids(
        lengths.ctypes.data, len(lengths), size, run, rise, address_of(result)
    )
    return result


def lengths_fit(lengths: NDArray[np.int64], size: int) -> bool:
    """Whether `lengths` are non-negative and sum to `size`.

    Both `size` and the number of lengths must be below 2**31.
    """
    if (library := _library()) is None:
        return bool(lengths.view(np.uint64).max(initial=0) <= size == lengths.sum())
    lengths = _dense(lengths)
    return bool(library.jzch_lengths_fit(address_of(lengths), len(lengths), size))


def hash_texts(array: Any, layout: TextLayout) -> _Hashes | None:
    """Hashes each item of a pyarrow array with XXH3, and says whether it is present.

    A null or empty item is not present, and its hash is 0. Returns None if the library is not
    built, or if an item does not lie within its buffers.
    """
    if (library := _library()) is None:
        return None
    buffers = array.buffers()
    if not all(buffer is None or buffer.is_cpu for buffer in buffers):
        return None
    spans = b"".join(struct.pack("2Q", *((b.address, b.size) if b else (0, 0))) for b in buffers)
    width = array.type.byte_width if layout is TextLayout.FIXED_WIDTH else 0
    hashes, present = np.empty(len(array), np.uint64), np.empty(len(array), np.bool_)
    given = (layout, width, spans, len(buffers), array.offset, len(array))
    is_intact = library.jzch_hash_texts(*given, address_of(hashes), address_of(present))
    return (hashes, present) if is_intact else None


def hash_strings(strings: Sequence[str]) -> _Hashes | None:
    """Like `hash_texts`, but also returns None if a string has a zero byte or cannot be encoded."""
    if (library := _library()) is None:
        return None
    hashes, present = np.empty(len(strings), np.uint64), np.empty(len(strings), np.bool_)
    hashes_at, present_at = address_of(hashes), address_of(present)
    for first in range(0, len(strings), _JOINED):
        run = strings[first : first + _JOINED]
        try:
            joined = "\0".join(run).encode()
        except UnicodeEncodeError:
            return None
        # A `bytes` has a zero after its end, which closes the last string.
        given = (joined, len(joined) + 1, len(run))
        if not library.jzch_hash_joined(*given, hashes_at + 8 * first, present_at + first):
            return None
    return hashes, present


def bag_sums(words: Any, lengths: Any) -> NDArray[np.uint32]:
    """Returns each bag's wrapping sum. `lengths` must be non-negative, and fit within `words`."""
    words = np.require(words, np.uint32, ["C", "A"])
    lengths = np.require(lengths, np.int32, ["C", "A"])
    if (library := _library()) is None:
        before, ends = np.pad(np.cumsum(words, dtype=np.uint32), (1, 0)), np.cumsum(lengths)
        return before[ends] - before[ends - lengths]
    result = aligned(lengths.shape, np.uint32)
    library.jzch_bag_sums(words.ctypes.data, lengths.ctypes.data, len(lengths), address_of(result))
    return result


def pack_batch(
    columns: Sequence[Column], offsets: Sequence[Sequence[int]], rows: int, row: Sequence[int]
) -> NDArray[np.uint32] | None:
    """Packs columns into the rows of `jzch._inputs._row_layout`. Without the library, gives None.

    `offsets` has each column's `Offsets`, with one slot or more, and `row` is the `RowShape`.
    """
    if (library := _library()) is None:
        return None
    numbers: list[int] = []
    alive = []

    def address(array: NDArray[Any] | None) -> int:
        if array is None:
            return 0
        alive.append(array := _dense(array))
        return address_of(array)

    for (values, present, lengths, weights, _), own in zip(columns, offsets, strict=True):
        if (code := _ID_TYPES.get(values.dtype)) is None:
            values, code = values.astype(np.int64), 0
        if values.ndim == 1 and lengths is None:  # It may be a column of a matrix.
            row_bytes = values.strides[0]
        else:
            values, row_bytes = np.ascontiguousarray(values), own[0] * values.itemsize
        alive.append(values)
        numbers += (address_of(values), row_bytes, code, values.size)
        plain = present is None and lengths is None
        numbers += (0, 0, 0) if plain else (address(present), address(lengths), address(weights))
        numbers += own
    words = aligned((rows, row[0]), np.uint32)
    described = struct.pack(f"{len(numbers)}q", *numbers)
    library.jzch_pack_batch(described, len(columns), rows, *row, address_of(words))
    return words
