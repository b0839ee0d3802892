"""Finds the records that a table has gained and lost since it was last published."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jzch._ops._rows import Rows
from jzch._storage._heads import Numbers
from jzch._storage._records import Keys, ids_of
from jzch.serving import _entries
from jzch.serving._entries import Digest, TableDelta, TableEntry
from jzch.serving._source import FreezeSource, grouped


class PublishedRows:
    """The table index, id and record hash that were last published for each row of a stack."""

    def __init__(self, rows: int, table_count: int) -> None:
        self._rows = _Published.free(rows)
        self._digests = [Digest()] * table_count
        self._displaced: _Published | None = None

    def renumber(self, rows: int) -> None:
        """Prepares for a stack of other rows. The next `update` must list all those in use."""
        self._displaced = self._rows.pick(self._rows.table_ids >= 0)
        self._rows = _Published.free(rows)

    def update(
        self, source: FreezeSource, freed: Numbers, written: Numbers, blocks: Iterable[Rows]
    ) -> TableEntry:
        """Notes the rows that were freed and written, and returns the changes to publish.

        `blocks` has the records of the `written` rows, in order. An id that only moved to another
        row is not a change.
        """
        places = np.concatenate([freed, written])
        old, self._displaced = self._displaced, None
        if old is None:
            old = self._rows.pick(places[self._rows.table_ids[places] >= 0])
        self._rows.table_ids[places] = -1
        records: list[list[Any]] = [[] for _ in self._digests]
        rest = written
        for rows in blocks:
            block, rest = np.split(rest, [len(rows.table_ids)])
            for table_index, which in source.by_table(rows):
                new, at = source.check(table_index, rows.weights[which]), block[which]
                records[table_index].append(new)
                self._rows.table_ids[at], self._rows.ids[at] = table_index, ids_of(new)
                self._rows.hashes[at] = _entries.hashes_of(new)
        now, deltas = self._rows.pick(written), []
        pairs = zip(*(each.by_table(len(records)) for each in (old, now)), strict=True)
        for table_index, (digest, (before, after)) in enumerate(
            zip(self._digests, pairs, strict=True)
        ):
            digest = self._digests[table_index] = digest.plus(before.hashes, -1).plus(after.hashes)
            columns = _entries.columns_in(source.stack.coding, records.pop(0))
            if (same := _among(after.hashes, before.hashes)).any():
                columns = {name: column[~same] for name, column in columns.items()}
            deltas.append(TableDelta(columns, before.ids[~_among(before.ids, after.ids)], digest))
        return TableEntry(source.stack, deltas)


class _Published(NamedTuple):
    table_ids: npt.NDArray[np.int32]
    ids: Keys
    hashes: Keys

    @classmethod
    def free(cls, rows: int) -> "_Published":
        return cls(np.full(rows, -1, np.int32), *np.zeros((2, rows), np.uint64))

    def pick(self, which: Any) -> "_Published":
        return _Published._make(array[which] for array in self)

    def by_table(self, count: int) -> Iterator["_Published"]:
        """Yields the rows of each of the `count` tables in turn."""
        groups = grouped(self.table_ids)
        return (self.pick(groups.get(table_index, slice(0))) for table_index in range(count))


def _among(values: Keys, others: Keys) -> npt.NDArray[np.bool_]:
    """Computes `np.isin(values, others)`. NumPy's own stable sort takes several times as long."""
    return among_sorted(values, np.sort(others))


def among_sorted(values: Keys, others: Keys) -> npt.NDArray[np.bool_]:
    """As `_among`, for `others` that are in ascending order."""
    found = np.zeros(len(values), bool)
    if len(others):
        order = np.argsort(values)
        values = values[order]
        found[order] = others.take(np.searchsorted(others, values), mode="clip") == values
    return found
