"""A store in host memory."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jzch.ffi._record_index import RecordIndex, writer
from jzch.tiers._store import Change, Keys, Store, check_size, checked_change, checked_keys


class HostStore(Store):
    """Keeps a tier's records in this process's memory.

    The store grows as needed, and takes 17 to 23 bytes per id beyond the record itself. `close()`,
    or the end of a `with` block, frees the memory.
    """

    def __init__(self) -> None:
        self._notes = {}
        self._intact = True
        self._spaces: dict[int, RecordIndex] | None = {}

    def __repr__(self) -> str:
        return "HostStore()"

    def close(self) -> None:
        """Frees the records. Closing again does nothing."""
        self._spaces = None

    def _open_spaces(self) -> dict[int, RecordIndex]:
        spaces = self._spaces
        if spaces is None:
            raise ValueError("This HostStore is closed, and its records are gone. Make a new one.")
        return spaces

    def _records(self, space: int, size: int) -> RecordIndex | None:
        records = self._open_spaces().get(space)
        if not records:
            return None
        check_size(records.size, size)
        return records

    def _get(
        self, space: int, keys: Keys, size: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.uint8]]:
        keys, records = checked_keys(keys), self._records(space, size)
        if records is None:
            return np.zeros(len(keys.ids), bool), np.zeros((len(keys.ids), size), np.uint8)
        return records.get(keys)

    def _write(self, changes: Sequence[Change], notes: dict[str, Any]) -> None:
        spaces, notes = self._open_spaces(), json.loads(json.dumps(notes))
        targets = []
        for space, keys, records, deleted in map(checked_change, changes):
            target, size = spaces.get(space), records.shape[1]
            if target is None and not len(records):
                continue
            if target is None:
                target = spaces[space] = RecordIndex(size)
            if len(records):
                check_size(target.size, size)
            targets.append((target, keys, records, deleted))
        write = writer(targets)
        # The notes are set first, since an interrupt during the write is raised right after it.
        self._notes = notes
        write()

    def _scan(self, space: int, size: int, limit: int) -> Iterator[tuple[Keys, NDArray[np.uint8]]]:
        first = 0
        while (records := self._records(space, size)) and first < len(records):
            keys, block = records.copy(first, limit)
            yield Keys(*keys), block
            first += limit

    def _drop(self, space: int) -> None:
        self._open_spaces().pop(space, None)

    def _clear(self) -> None:
        self._open_spaces().clear()
        self._notes = {}
