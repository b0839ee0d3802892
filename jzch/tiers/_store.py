"""What a tier asks of a store."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import NDArray


class Keys(NamedTuple):
    """A key is a pair of an id and the index of the table that it belongs to."""

    ids: NDArray[np.uint64]  # [n]
    table_ids: NDArray[np.uint32]  # [n]


class Change(NamedTuple):
    """Records to put under distinct keys, and other keys to delete, which may be absent."""

    space: int
    keys: Keys
    records: NDArray[np.uint8]  # [n, size]
    deleted: Keys


class Store(abc.ABC):
    """Holds records by key, in separate spaces.

    A space is numbered below 2**32, and all its records have one size. Calls may come from any
    thread, but only `close` may overlap another call.
    """

    _notes: dict[str, Any]  # The notes of the last successful write, after a JSON round trip.
    _intact: bool  # Whether the contents can be trusted.

    @abc.abstractmethod
    def close(self) -> None:
        """Releases the store. Closing it again does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} cannot be copied or pickled. Save a checkpoint instead."
        )

    @abc.abstractmethod
    def _get(
        self, space: int, keys: Keys, size: int
    ) -> tuple[NDArray[np.bool_], NDArray[np.uint8]]:
        """Returns whether each key is stored [n], and the records [n, size], zeros if absent."""

    @abc.abstractmethod
    def _write(self, changes: Sequence[Change], notes: dict[str, Any]) -> None:
        """Makes all the changes, in order, and replaces the notes; or raises and does neither."""

    @abc.abstractmethod
    def _scan(self, space: int, size: int, limit: int) -> Iterator[tuple[Keys, NDArray[np.uint8]]]:
        """Yields each record once, at most `limit` at a time. Other spaces may change meanwhile."""

    @abc.abstractmethod
    def _drop(self, space: int) -> None:
        """Deletes a space's records."""

    @abc.abstractmethod
    def _clear(self) -> None:
        """Deletes everything, the notes too, which makes the store intact."""


def checked_keys(keys: Keys) -> Keys:
    """The keys as contiguous arrays, which native code can read."""
    ids = np.ascontiguousarray(keys.ids, np.uint64)
    table_ids = np.ascontiguousarray(keys.table_ids, np.uint32)
    if ids.ndim != 1 or ids.shape != table_ids.shape:
        raise ValueError(f"Keys need a table for each id, not {table_ids.shape} for {ids.shape}.")
    return Keys(ids, table_ids)


def checked_change(change: Change) -> Change:
    """The change as contiguous arrays, which native code can read."""
    keys, records = checked_keys(change.keys), np.ascontiguousarray(change.records)
    if records.dtype != np.uint8 or records.ndim != 2 or len(records) != len(keys.ids):
        raise ValueError(
            f"Records must be uint8 [{len(keys.ids)}, size], not {records.dtype} {records.shape}."
        )
    return Change(change.space, keys, records, checked_keys(change.deleted))


def check_size(held: int, size: int) -> None:
    if held != size:
        raise ValueError(
            f"The store holds records of {held} bytes for this table, not {size}. Use the table "
            "and optimizer that filled it, or a new store."
        )
