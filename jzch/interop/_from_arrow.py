"""Builds a table from Arrow data, Parquet files or a data frame."""

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from flax.core import meta

from jzch._base import _checks
from jzch._base._contract import TableAndState
from jzch._base._format import GOLDEN, Head
from jzch._inputs._padding import is_tracing
from jzch._ops._learned import learned_in, with_learned
from jzch._ops._rows import put_all
from jzch._storage import _geometry, _heads
from jzch._storage._edits import edited
from jzch._storage._table import Table, arrays_of
from jzch.interop import _arrow_columns, _arrow_in, _target
from jzch.interop._arrow_columns import Columns
from jzch.interop._arrow_notes import Notes, notes_in
from jzch.interop._arrow_sources import CALLER, Source, open_source


class _NoRoom(ValueError):
    """Some distinct ids found their segment full."""


def from_arrow(
    data: Any,
    capacity: int | None = None,
    *,
    id_column: str | None = None,
    vector_column: str | Iterable[str] | None = None,
    count_column: str | bool | None = None,
    last_used_column: str | bool | None = None,
    updates: int | None = None,
    into: Any = None,
    **settings: Any,
) -> Table:
    """Returns a table with the ids and vectors of `data`, and its counts and times if it has them.

    Columns are found by the names that `to_arrow` gives them, in any case. Failing that, the ids
    are the only column of integers or text, and the vectors the only column of lists. A null or
    repeated id is refused, and so is a vector that is null, not finite or of another length. The
    error names the row, counted from 0. Call it outside `jit`, and in every process with the same
    data.

    Args:
        data: An Arrow table, reader, dataset or stream; a pandas or Polars table; a dict of
            columns; or the path of a Parquet file or of a folder of them. Ids are what `jzch.ids`
            takes.
        capacity: The default is the number of rows, which leaves little room for new ids. A stream
            is then read into memory, to count them.
        id_column: The name of the column of ids, or of a pandas index.
        vector_column: The name of the column of vectors, or a name for each of their elements.
        count_column: The name of the column of counts, or False to import none.
        last_used_column: The name of the column of times, or False to import none.
        updates: How many updates the counts cover, for `jzch.frequency`. The default is the
            exported table's number, or else the highest count.
        into: An empty table to fill, such as a module's or a collection's, in place of `capacity`
            and `settings`. The result is a filled copy, which fits the same optimizer state.
        **settings: The other arguments of `jzch.Table.create`. If the data came from `to_arrow`,
            the default `dtype`, `init` and `seed` are those of the exported table.

    Examples:
        >>> words = {"word": ["cat", "dog"], "embedding": [[1.0, 2.0], [3.0, 4.0]]}
        >>> table = jzch.interop.from_arrow(words, capacity=100)
        >>> print(jzch.lookup(table, jzch.ids("dog")))
        [3. 4.]
    """
    if is_tracing():
        raise TypeError(f"{CALLER} fills a table from the host, so call it outside jit.")
    if updates is not None:
        updates = _checks.integer("updates", updates, 0, 2**31 - 1)
    if into is not None:
        if extra := [*settings, *["capacity"] * (capacity is not None)]:
            raise TypeError(f"With `into`, {CALLER} takes no {extra[0]}: that table has its own.")
        empty = _target.check_empty(into, "The table `into`", CALLER)
    source = open_source(data)
    columns = _arrow_columns.choose(
        source, id_column, vector_column, count_column, last_used_column
    )
    notes = notes_in(source.metadata)
    if into is not None:
        if columns.is_wide and len(columns.vector) != empty.features:
            raise ValueError(
                f"vector_column has {len(columns.vector):,} names, but the width of `into` is "
                f"{empty.features:,}."
            )
        # Filling donates the table, and an error must not cost a stack its other tables.
        copy = jax.tree.map(lambda array: jax.device_put(array, may_alias=False), empty)
        table = edited(empty, _filled(copy, source, columns, notes, updates))
        boxed: Any = into.replace_boxed(table) if isinstance(into, meta.Partitioned) else table
        return boxed

    features = _arrow_in.width_of(source, columns)
    if capacity is None:
        source = source.counted()
        capacity = max(source.rows or 0, 1)
    saved = {"dtype": notes.dtype, "init": notes.init, "seed": notes.seed} if notes else {}
    chosen: dict[str, Any] = saved | settings

    def attempt() -> Table:
        table = Table.create(capacity, features, **chosen)
        return _filled(table, source, columns, notes, updates, exact="dtype" not in settings)

    if "seed" in settings or source.rows is None or source.rows > capacity:
        return attempt()
    # An export is in the order of its table's hash, so a slice of one crowds a few segments of any
    # table with the same seed.
    with contextlib.suppress(_NoRoom):
        if _is_even(table := attempt()):
            return table
        del table
    if notes:
        warnings.warn(
            "These ids are a slice of an exported table, and would crowd a few segments under its "
            "seed. The new table has another seed, so ids without a row read other initial "
            f"vectors. To keep them, pass seed={notes.seed} and the exported table's capacity.",
            stacklevel=2,
        )
    chosen["seed"] = chosen.get("seed", 0) ^ GOLDEN
    return attempt()


def _is_even(table: Table) -> bool:
    """Whether no segment has more ids than a random hash would give it."""
    sizes = _heads.sizes(_target.own_heads(table, 0))
    return bool(sizes.max() <= _geometry.segment_rows(int(sizes.sum()), len(sizes)))


def _filled(
    table: Table,
    source: Source,
    columns: Columns,
    notes: Notes | None,
    updates: int | None,
    exact: bool = False,
) -> Table:
    """Puts the rows into an empty table, which is donated."""
    table_index = table._spec.table_index(CALLER)
    room = table.segments * table._spec.rows_for_ids
    if source.rows is not None and source.rows > room:
        raise _no_room(table, source.rows)
    head = _target.own_heads(table, table_index)[0].tolist()
    clock = max(head[Head.CLOCK], 1)
    reading = _arrow_in.Reading(source, columns, table, clock, exact)
    with jax.set_mesh(None), jax.transfer_guard_host_to_device("allow"):
        blocks = itertools.takewhile(lambda _: reading.rows <= room, reading.blocks())
        table, _ = put_all(table, None, blocks)
        if notes and notes.learned and table._spec.learns:
            table = _with_learned(table, table_index, notes.learned)
        # The table's size shows whether any id repeats, so the ids are sorted only for the error.
        if _target.size_of(table, table_index) < reading.rows:
            reading.check_distinct()
            raise _no_room(table, reading.rows)
        if reading.latest is None:
            ticks_from = head[Head.TICKS_FROM] if head[Head.CLOCK] else 1
        elif notes and notes.clock >= max(reading.latest, head[Head.CLOCK]):
            clock, ticks_from = notes.clock, notes.ticks_from
        else:  # The first write that is given a time judges whether these were in its units.
            clock, ticks_from = reading.latest, 0
        if updates is None:
            updates = _updates_counted(reading, notes)
        return _target.with_history(table, table_index, clock, ticks_from, updates)


def _with_learned(table: Table, table_index: int, vector: Sequence[float]) -> Table:
    if len(vector) != table.features:
        raise ValueError(
            f"The metadata of this data has a learned vector of {len(vector):,} numbers, but its "
            f"rows have {table.features:,}. Pass another `init`, or remove the metadata."
        )
    learned = learned_in(TableAndState(arrays_of(table)))
    assert learned is not None
    learned.vectors[table_index] = vector
    return with_learned(table, None, learned)[0]


def _updates_counted(reading: _arrow_in.Reading, notes: Notes | None) -> int | None:
    if reading.most is None:
        return 0
    if reading.has_fractions:
        return None
    return notes.updates if notes and notes.clock else reading.most


def _no_room(table: Table, rows: int) -> _NoRoom:
    remedy = f"a capacity of at least {rows:,}"
    if rows <= table.capacity:
        remedy = "another seed, since a slice of an export crowds a table that has the same seed"
    return _NoRoom(
        f"{CALLER} got {rows:,} ids or more, and a table of capacity {table.capacity:,} has no "
        f"room for them all. Give it {remedy}."
    )
