"""A live or frozen table, as the source of a frozen one."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jzch._base import _checks, _hosts
from jzch._base._contract import Coding, TableAndState
from jzch._base._format import Layout, Storage
from jzch._ops import _stream
from jzch._ops._inspect import warn_of_drops
from jzch._ops._learned import layouts_with_learned
from jzch._ops._rows import Rows
from jzch._storage import _frozen, _heads, _records
from jzch._storage._frozen import FrozenTable
from jzch._storage._heads import Words
from jzch._storage._readable import Readable
from jzch._storage._spec import selected_indices
from jzch._storage._table import Table, arrays_of
from jzch._trees import _table_names
from jzch.serving import _encoder, _model
from jzch.serving._encoding import FAULT_WORD, TOO_LARGE
from jzch.serving._plan import Bound
from jzch.serving._stack import Stack, TableSettings
from jzch.tiers._snapshot import Snapshot


def storage_named(dtype: Any) -> Storage:
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", dtype)
    return Storage[_checks.choice("dtype", name, [each.name.lower() for each in Storage]).upper()]


def grouped(table_ids: npt.NDArray[np.int32]) -> dict[int, Any]:
    """Maps each table index that occurs, including -1, to a NumPy index that picks its entries."""
    counts = np.bincount(table_ids + 1)
    present = (np.flatnonzero(counts) - 1).tolist()
    if len(present) < 2:
        return dict.fromkeys(present, slice(None))
    order = np.argsort(table_ids, kind="stable")
    return dict(zip(present, np.split(order, np.cumsum(counts[counts > 0])[:-1]), strict=True))


class FreezeSource:
    """Reads the selected tables of a live or frozen stack, to make a frozen stack of them.

    Attributes:
        numbers: The index of each selected table in the source's stack.
    """

    def __init__(self, name: str, table: Readable, storage: Storage) -> None:
        spec, words = table._spec, layouts_with_learned(table)
        self.name, self._table = name, table
        self.numbers = selected_indices(spec)
        self.is_cache = False
        if isinstance(table, Table):
            heads = _model.host_copy(table.heads)
            _heads.raise_fault(heads, words)
            warn_of_drops(table._spec, heads, words)
            self.is_cache = _heads.is_cache(heads)
        else:
            _frozen.check_intact(table)
        names = spec.names
        tables = tuple(TableSettings.of(names[n], words[n]) for n in self.numbers)
        for each in tables:
            if not np.isfinite(np.frombuffer(each.learned, np.float32)).all():
                raise ValueError(
                    f"The table {_table_names.table_in(name, names, each.name)!r} has a NaN or an "
                    "infinity in its learned vector. Restore a checkpoint."
                )
        if isinstance(table, Table):
            bounds = (Bound(int(words[n, Layout.SEGMENTS]), table._spec.rows) for n in self.numbers)
            inputs: dict[str, list[str]] = collections.defaultdict(list)
            for feature, table_name in table._spec.inputs:
                inputs[table_name].append(str(feature))
            tables = tuple(
                each._replace(bound=bound, inputs=tuple(inputs[each.name]))
                for each, bound in zip(tables, bounds, strict=True)
            )
        coding = Coding(storage, table.features, table.dtype == jnp.bfloat16)
        self.stack = Stack(coding, tables, isinstance(table, FrozenTable) and table._spec.portable)

    def encoded(self, rows: Rows) -> Rows:
        """Replaces the vectors in `rows`, if any, by records. The caller must `check` those."""
        return rows if rows.weights is None else _encoder.encoded(self.stack.coding, rows)

    def check(self, table_index: int, records: Words) -> Words:
        """Returns `records`, or raises an error that names an id whose vector cannot be stored."""
        faults = records[:, FAULT_WORD]
        if (fault := faults.max(initial=0)) < TOO_LARGE:
            return records
        problem, remedy = "a NaN or an infinity", "Restore or remove it"
        if fault == TOO_LARGE:
            storage = self.stack.coding.storage.name.lower()
            problem, remedy = f"numbers too large for {storage}", 'Use dtype="float32"'
        own = self.stack.tables[table_index].name
        name = _table_names.table_in(self.name, self._table._spec.names, own)
        raise ValueError(
            f"The table {name!r} has {problem}, in the vector of id "
            f"{_records.ids_of(records)[faults.argmax()]}. {remedy}."
        )

    def by_table(self, rows: Rows) -> Iterator[tuple[int, Any]]:
        """Yields each selected table that has some of these rows, with an index that picks them."""
        for number, which in grouped(rows.table_ids).items():
            if number in self.numbers:
                yield self.numbers.index(number), which

    def blocks(self, tier: Snapshot | None) -> tuple[Iterator[Any], Iterator[Any]]:
        """A live table's ids, and its records, for `FrozenShards.make`."""
        read = self._reader(tier)

        def own(vectors: bool) -> Iterator[tuple[int, Rows]]:
            for rows in read(vectors):
                yield from ((n, rows.pick(which)) for n, which in self.by_table(rows))

        return (
            ((n, rows.ids) for n, rows in own(False)),
            ((n, self.check(n, rows.weights)) for n, rows in own(True)),
        )

    def frozen_blocks(self) -> tuple[Iterator[Any], Iterator[Any]]:
        """Like `blocks`, for a frozen table. It encodes again only if the dtype changes."""
        table: Any = self._table
        coding, held = table._spec.coding, _frozen.held_records(table)
        own = [(n, each) for n, number in enumerate(self.numbers) for each in held[number]]

        def recoded(n: int, records: Words) -> Words:
            if coding == self.stack.coding:
                return records
            ids, vectors = records[:, :2], _records.decode(coding, records)
            return self.check(n, _encoder.records_of(self.stack.coding, ids, vectors))

        return (
            ((n, _records.ids_of(records)) for n, records in own),
            ((n, recoded(n, records)) for n, records in own),
        )

    def _reader(self, tier: Snapshot | None) -> Callable[[bool], Iterator[Rows]]:
        """Returns a function that streams the rows, with their records if its argument is True."""
        table: Any = self._table
        stored = TableAndState(arrays_of(table))

        if not self.is_cache:
            return lambda vectors: _stream.held_rows(stored, None, vectors, self.encoded)
        if tier is None:
            raise ValueError(
                f"The table {self.name!r} is the cache of a store, which has the rest of its ids. "
                "Pass its Tier, as in freeze(tree, tier=tier)."
            )
        if not _hosts.is_local(table):
            raise NotImplementedError(
                f"The table {self.name!r} is tiered in several processes, whose stores freeze "
                "cannot read. Restore a checkpoint of it in one process, and freeze that."
            )
        read = tier.contents(self.name, stored).rows
        return lambda vectors: map(self.encoded, read(True)) if vectors else read(False)
