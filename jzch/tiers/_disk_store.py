"""A store on a local disk."""

import collections
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jzch.tiers._database import Database
from jzch.tiers._store import Change, Keys, Store, check_size, checked_change, checked_keys

# Keys are big-endian, so that the bytes sort as the numbers do.
_KEY = np.dtype([("space", ">u4"), ("table_index", ">u4"), ("id", ">u8")])
# Keys and records are Python objects on their way to RocksDB, this many at a time.
_PIECE = 16384


class DiskStore(Store):
    """Keeps a tier's records in a RocksDB database. Needs `pip install "jzch[disk]"`.

    A store that was closed, by `close()`, a `with` block or the end of the program, opens again
    with everything in it. After a crash, restore a checkpoint into it.

    Args:
        path: A folder on a local disk: new, empty, or an existing DiskStore's. With several
            JAX processes, each uses a subfolder of its own.

    Raises:
        ValueError: If `path` is a URL, a file, or a folder with other things in it.
        OSError: If the store is already open.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._database = Database(path)
        self._close = weakref.finalize(self, self._database.close)

    def __repr__(self) -> str:
        return f"DiskStore({str(self._database.folder.path)!r})"

    def close(self) -> None:
        """Puts everything on the disk and unlocks the folder. Closing again does nothing."""
        self._close()

    @property
    def _notes(self) -> dict[str, Any]:  # type: ignore[override]
        return self._database.notes

    @property
    def _intact(self) -> bool:  # type: ignore[override]
        return self._database.intact

    def _get(
        self, space: int, keys: Keys, size: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.uint8]]:
        keys = checked_keys(keys)
        found, records = np.zeros(len(keys.ids), bool), np.zeros((len(keys.ids), size), np.uint8)
        for places, names in _pieces(space, keys):
            values = self._database.get(names)
            hits = places[np.array([value is not None for value in values], bool)]
            found[hits] = True
            records[hits] = _records([value for value in values if value is not None], size)
        return found, records

    def _write(self, changes: Sequence[Change], notes: dict[str, Any]) -> None:
        changes = [checked_change(change) for change in changes]

        def fill(batch: Any) -> None:
            for space, keys, records, deleted in changes:
                for _, names in _pieces(space, deleted):
                    collections.deque(map(batch.delete, names), 0)
                for places, names in _pieces(space, keys):
                    collections.deque(map(batch.put, names, _strings(records[places])), 0)

        self._database.write(fill, notes)

    def _scan(self, space: int, size: int, limit: int) -> Iterator[tuple[Keys, NDArray[np.uint8]]]:
        start, stop = _bounds(space)
        while True:
            names, values = self._database.between(start, stop, limit)
            if not names:
                return
            start, packed = names[-1] + b"\0", np.frombuffer(b"".join(names), _KEY)
            keys = Keys(packed["id"].astype(np.uint64), packed["table_index"].astype(np.uint32))
            records = _records(values, size)
            del names, values
            yield keys, records

    def _drop(self, space: int) -> None:
        self._database.write(lambda batch: batch.delete_range(*_bounds(space)), self._notes)

    def _clear(self) -> None:
        self._database.clear()


def _bounds(space: int) -> tuple[bytes, bytes]:
    prefix = int(space).to_bytes(4, "big")
    return prefix, prefix + b"\xff" * _KEY.itemsize


def _pieces(space: int, keys: Keys) -> Iterator[tuple[NDArray[np.intp], list[bytes]]]:
    """Yields the keys in sorted pieces, as their positions in `keys` and their RocksDB keys.

    RocksDB is fastest with sorted keys. There is at least one piece, which may be empty.
    """
    order = np.lexsort(keys) if keys.table_ids.any() else np.argsort(keys.ids)
    for start in range(0, len(order) or 1, _PIECE):
        places = order[start : start + _PIECE]
        packed = np.empty(len(places), _KEY)
        packed["space"] = space
        packed["table_index"], packed["id"] = keys.table_ids[places], keys.ids[places]
        yield places, packed.view(f"V{_KEY.itemsize}").tolist()


def _strings(records: NDArray[np.uint8]) -> list[bytes]:
    count, size = records.shape
    return records.view(f"V{size}").ravel().tolist() if size else [b""] * count


def _records(values: list[bytes], size: int) -> NDArray[np.uint8]:
    for held in set(map(len, values)):
        check_size(held, size)
    return np.frombuffer(bytearray().join(values), np.uint8).reshape(len(values), size)
