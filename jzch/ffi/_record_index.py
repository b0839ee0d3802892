"""A hash map from keys to fixed-size records. NumPy owns the memory of csrc/host/records.cc."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, c_int64, c_void_p

import numpy as np
from numpy.typing import NDArray

from jzch.ffi._library import load_host

_KeyArrays = tuple[NDArray[np.uint64], NDArray[np.uint32]]

_KEY_BYTES = 12
_BLOCK_BYTES = 64 << 20  # The largest size of a block. Only the pages in use take memory.
_MAX_SLOT_BITS = 32


class _Space(ctypes.Structure):
    _fields_ = (
        ("slots", c_void_p),
        ("blocks", c_void_p),
        ("slot_bits", c_int64),
        ("block_bits", c_int64),
        ("size", c_int64),
        ("count", c_int64),
    )


class _Keys(ctypes.Structure):
    _fields_ = (("ids", c_void_p), ("table_ids", c_void_p), ("count", c_int64))


class _Change(ctypes.Structure):
    _fields_ = (("space", c_void_p), ("keys", _Keys), ("records", c_void_p), ("deleted", _Keys))


@functools.cache
def _library() -> ctypes.CDLL:
    library = load_host()
    space, keys = POINTER(_Space), POINTER(_Keys)
    for function, arguments in (
        (library.jzch_records_get, (space, keys, c_void_p, c_void_p)),
        (library.jzch_records_write, (POINTER(_Change), c_int64)),
        (library.jzch_records_copy, (space, c_int64, keys, c_void_p)),
        (library.jzch_records_reindex, (space, c_void_p, c_int64)),
    ):
        function.argtypes, function.restype = arguments, None
    return library


def _keys(keys: _KeyArrays) -> _Keys:
    ids, table_ids = keys
    return _Keys(ids.ctypes.data, table_ids.ctypes.data, len(ids))


class RecordIndex:
    """A map to records of `size` bytes.

    It checks nothing, so the arrays given to it must be contiguous, with the right types and
    shapes.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        block_bits = max((_BLOCK_BYTES // (_KEY_BYTES + size)).bit_length() - 1, 0)
        self._blocks: list[NDArray[np.uint8]] = []
        self._slots: list[NDArray[np.uint32]] = []
        self._addresses = np.empty(0, np.uintp)
        self._space = _Space(block_bits=block_bits, size=size)
        self._reindex(4)

    def __len__(self) -> int:
        return int(self._space.count)

    def reserve(self, more: int) -> None:
        """Makes room for `more` records, without moving the existing ones."""
        space, rows = self._space, len(self) + more
        slot_bits = (rows * 4 // 3).bit_length()
        if slot_bits > _MAX_SLOT_BITS:
            raise MemoryError(
                f"A HostStore holds about 3.2 billion ids of one table, not {rows:,}. "
                "Use a DiskStore."
            )
        while len(self._addresses) << space.block_bits < rows:
            self._blocks.append(np.empty((_KEY_BYTES + self.size) << space.block_bits, np.uint8))
            addresses = np.array([block.ctypes.data for block in self._blocks], np.uintp)
            space.blocks, self._addresses = addresses.ctypes.data, addresses
        if slot_bits > space.slot_bits:
            self._reindex(slot_bits)

    def _reindex(self, slot_bits: int) -> None:
        slots = np.zeros(1 << slot_bits, np.uint32)
        # Both the old and the new slots stay alive, so an interrupt leaves no pointer dangling.
        self._slots.append(slots)
        _library().jzch_records_reindex(self._space, slots.ctypes.data, slot_bits)
        self._slots = [slots]

    def get(self, keys: _KeyArrays) -> tuple[NDArray[np.bool_], NDArray[np.uint8]]:
        """Returns whether each key is present, and its record, which is zeros if it is not."""
        count = _keys(keys).count
        found, records = np.empty(count, bool), np.empty((count, self.size), np.uint8)
        _library().jzch_records_get(
            self._space, _keys(keys), found.ctypes.data, records.ctypes.data
        )
        return found, records

    def copy(self, first: int, limit: int) -> tuple[_KeyArrays, NDArray[np.uint8]]:
        """Up to `limit` keys and their records, from the row `first` on."""
        count = max(min(limit, len(self) - first), 0)
        keys = np.empty(count, np.uint64), np.empty(count, np.uint32)
        records = np.empty((count, self.size), np.uint8)
        _library().jzch_records_copy(self._space, first, _keys(keys), records.ctypes.data)
        return keys, records


def writer(
    changes: Sequence[tuple[RecordIndex, _KeyArrays, NDArray[np.uint8], _KeyArrays]],
) -> functools.partial[None]:
    """Reserves room for some changes, and returns a function that writes them all.

    Each change is (target, keys, records, deleted keys). The function cannot fail or be
    interrupted. The caller must keep the arrays alive until it has called the function.
    """
    more: dict[RecordIndex, int] = {}
    native = (_Change * len(changes))()
    for i, (target, keys, records, deleted) in enumerate(changes):
        more[target] = more.get(target, 0) + len(records)
        target.reserve(more[target])
        space = ctypes.addressof(target._space)
        native[i] = _Change(space, _keys(keys), records.ctypes.data, _keys(deleted))
    return functools.partial(_library().jzch_records_write, native, len(changes))
