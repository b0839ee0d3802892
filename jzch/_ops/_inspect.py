"""Reads a table's statistics and contents on the host."""

import functools
import inspect
import logging
import traceback
import warnings
from collections.abc import Mapping
from typing import Any, overload

import jax
import numpy as np
import numpy.typing as npt
from flax.core import meta

from jzch import _trees
from jzch._base import _checks
from jzch._base._contract import TableAndState
from jzch._base._format import HELD, SEED_WORDS, SLOT_WORDS, Policy, Slot
from jzch._base._hosts import to_host
from jzch._ops import _grad_rows, _measure, _ordering, _stream
from jzch._storage import _frozen, _heads, _records
from jzch._storage._frozen import FrozenTable
from jzch._storage._readable import Readable, check_readable, selecting
from jzch._storage._spec import Spec, TableSpec, selected_indices
from jzch._storage._table import Table, arrays_of, is_cache

_REMEDIES = {Policy.KEEP: "an eviction policy", Policy.TTL: "a shorter age"}
# How many dropped ids each table had at its last warning. Every step makes a new Table, so a table
# is identified by its seed and its settings.
_reported_drops: dict[tuple[object, ...], int] = {}


class TableFullWarning(UserWarning):
    """A table had no row for some ids, so their gradients or vectors were lost.

    `stats` issues this warning whenever its figures count dropped ids. `items`, `checkpoint.save`,
    `serving.freeze` and `publish` issue it if ids have been dropped since the last one.
    """


def warn_of_drops(spec: Spec, heads: _heads.Words, layouts: _heads.Words) -> None:
    """Warns of each table of `spec` that has dropped ids since its last warning.

    `heads` are the heads of the whole stack, and `layouts` is a row of its `layout`. If a filter
    makes the warning an error, it is logged instead, since it must not cost a run its checkpoint.
    """
    for table in mark_drops_reported(spec, heads, layouts):
        try:
            _warn(spec, table)
        except TableFullWarning as warning:
            logging.getLogger("jzch").warning("%s", warning)


def _warn(spec: Spec, table: TableSpec) -> None:
    named = f", named {table.name!r}," if table.name else ""
    policy = spec.eviction._policy if spec.eviction else Policy.KEEP
    warnings.warn(
        f"A table of capacity {table.capacity:,}{named} with eviction={spec.eviction} has dropped "
        "ids, whose gradients were lost; jzch.stats counts them. If that goes on, give it more "
        f"capacity, or {_REMEDIES.get(policy, 'smaller batches')}.",
        TableFullWarning,
        stacklevel=_caller_level(),
    )


def mark_drops_reported(spec: Spec, heads: _heads.Words, layouts: _heads.Words) -> list[TableSpec]:
    """Records the drops of the tables of `spec` as reported. Returns the tables with new ones."""
    dropped, tables = _heads.counter(heads, "dropped"), []
    for number in selected_indices(spec) if dropped.any() else ():
        table, count = spec.tables[number], int(dropped[_heads.home(layouts, number)].sum())
        key = layouts[number, SEED_WORDS].tobytes(), table.name, table.capacity, spec.eviction
        if count and count != _reported_drops.get(key):
            _reported_drops[key] = count
            tables.append(table)
    return tables


def _caller_level() -> int:
    """Returns the `stacklevel` at which the calling function finds the first frame outside jzch."""
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    return next((i for i, name in enumerate(modules) if not name.startswith("jzch.")), 1)


class Stats(dict[str, float]):
    """A table's figures: a dict of plain numbers for any logger, whose keys are also attributes.

    An id counts once in each update, however often the batch has it.
    A frozen table has only `size`, and the quantiles of its norms.

    Attributes:
        size: The number of ids that have a row. For a tiered table, it counts only the cache.
        capacity: The capacity that the table was created with.
        load: The share of its rows that are held. Eviction starts close to 1.
        hits: Ids that already had a row when an update named them.
        misses: Ids that had no row when an update named them. Each was inserted, kept waiting or
            dropped.
        hit_rate: hits / (hits + misses), or 0 if both are 0.
        inserted: Ids that were admitted and given a row, by updates or by `jzch.insert`.
        admitted: The same as `inserted`.
        waiting: Ids that the admission policy turned away.
        dropped: Ids that needed a row and got none, so that their gradient or vector was lost.
        evicted: Ids that lost their row to another.
        removed: Ids that `jzch.remove`, `jzch.prune` or a shrink took out.
        expired: Held rows that have been idle for the age of the table's `ttl`, and so may be
            evicted. Only a table with a `ttl` has it. Like `size`, it describes the present.

    With `quantiles`, there are also keys such as `age_p50`, `count_p99` and `norm_p99_9`.
    """

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"Stats has no {name!r}, only {list(self)}.")


@overload
def stats(table: Readable, *, since: Stats | None = None, quantiles: Any = None) -> Stats: ...
@overload
def stats(
    table: Any, *, since: Mapping[str, Stats] | None = None, quantiles: Any = None
) -> dict[str, Stats]: ...
def stats(table: Any, *, since: Any = None, quantiles: Any = None) -> Any:
    """Returns the table's size and counts, with a `TableFullWarning` of newly dropped ids.

    It waits for the device, so call it outside `jit`, and in every process.

    Args:
        table: The table, or a whole stack. An NNX collection or model, or a tree of parameters,
            gives a dict with each table's `Stats`, under the names that `jzch.optim.partition`
            uses.
        since: An earlier result, itself made without `since`. The counts and the hit rate then
            cover the time since that result, instead of the table's whole life.
        quantiles: Fractions from 0 to 1, such as [0.5, 0.99]. The result then has these quantiles
            of the held rows' ages (the time since their last update or insert), counts of updates,
            and Euclidean norms, or NaN if there is no row. They describe the present, whatever
            `since` is. This reads every row, a block at a time. A tiered table is refused.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> before = jzch.stats(table)
        >>> before.size, before["inserted"]
        (2, 2)
        >>> recent = jzch.stats(jzch.remove(table, jzch.ids([8, 9])), since=before)
        >>> recent.size, recent.inserted, recent.removed
        (1, 0, 1)
        >>> figures = jzch.stats(jzch.insert(table, jzch.ids([7]), [[6, 8]]), quantiles=[0.5, 1])
        >>> figures.age_p100, figures.norm_p50
        (1.0, 7.5)
    """
    fractions = _measure.named_fractions(quantiles)
    if isinstance(table, Readable | meta.Partitioned) or not (
        tables := _tables_in(table, fractions)
    ):
        stack = _Stack(table, fractions, as_one=True)
        return stack.stats(stack.table._spec.selected, since)
    if since is not None and set(since) != set(tables):
        raise ValueError(f"`since` must have the tables {list(tables)}, but has {list(since)}.")
    return {name: stack.stats(n, since and since[name]) for name, (stack, n) in tables.items()}


def _tables_in(tree: Any, fractions: Mapping[str, float]) -> dict[str, tuple["_Stack", int]]:
    states = jax.tree.map(_trees.state_of, tree, is_leaf=lambda node: bool(_trees.nnx_of(node)))
    flat = _trees.flatten(states)
    tables = []
    for i, path in flat.tables.items():
        stack = _Stack(_trees.as_readable(flat.nodes[i], "jzch.stats"), fractions)
        names = stack.table._spec.names
        for n in selected_indices(stack.table._spec):
            tables.append((_trees.table_path(path, names[n]), (stack, n)))
    if len(dict(tables)) < len(tables):
        raise ValueError(f"Two tables have one name: {sorted(name for name, _ in tables)}.")
    return dict(sorted(tables))


class _Stack:
    """Reads a stack once, for the figures of any of its tables.

    With `as_one`, a whole stack gets one set of quantiles, over the rows of all its tables.
    """

    def __init__(
        self, table: Readable, fractions: Mapping[str, float], as_one: bool = False
    ) -> None:
        self.table = table = _concrete(table, "jzch.stats")
        pooled = as_one and table._spec.selected is None
        self._quantiles: _measure.Figures = []
        if isinstance(table, FrozenTable):
            self._sizes = _frozen.sizes(table)
            if fractions:
                self._quantiles = _measure.frozen_quantiles(table, fractions, pooled)
            return
        self._heads = heads = _heads.checked_heads(table)
        self._layouts = layouts = _heads.layouts_of(table.layout)
        segments = _own_segments(table, layouts)
        self._expired = _measure.expired_by_segment(table, heads, segments)
        if fractions:
            self._quantiles = _measure.live_quantiles(
                table, heads, layouts, segments, fractions, pooled
            )

    def stats(self, table_index: int | None, since: Stats | None) -> Stats:
        """Returns the figures of one table, or of the whole stack if `table_index` is None."""
        quantiles = self._quantiles[table_index or 0] if self._quantiles else {}
        if isinstance(self.table, FrozenTable):
            size = self._sizes.sum() if table_index is None else self._sizes[table_index]
            return Stats(size=int(size), **quantiles)
        table: Any = selecting(self.table, table_index)
        segments = _own_segments(table, self._layouts)
        figures = _stats(table, self._heads[segments], since)
        if self._expired is not None:
            figures["expired"] = int(self._expired[segments].sum())
        figures.update(quantiles)
        if figures.dropped:
            mark_drops_reported(table._spec, self._heads, self._layouts)
            dropped = _heads.counter(self._heads, "dropped")
            for index in selected_indices(table._spec):
                if dropped[_heads.home(self._layouts, index)].any():
                    _warn(table._spec, table._spec.tables[index])
        return figures


def _stats(table: Table, heads: _heads.Words, since: Stats | None) -> Stats:
    counts = _counters(heads)
    size = counts.pop("size")
    if since is not None:
        counts = {name: count - int(since[name]) for name, count in counts.items()}
    rate = counts["hits"] / max(counts["hits"] + counts["misses"], 1)
    rows = table.segments * table._spec.rows_for_ids
    room = {"size": size, "capacity": table.capacity, "load": size / rows}
    return Stats(**room, hit_rate=rate, admitted=counts["inserted"], **counts)


def counters(table: Table) -> dict[str, int]:
    """Returns the table's size and its lifetime counts."""
    heads = _heads.checked_heads(table)
    return _counters(heads[_own_segments(table, _heads.layouts_of(table.layout))])


def _counters(heads: _heads.Words) -> dict[str, int]:
    return {"size": int(_heads.sizes(heads).sum()), **_heads.counters(heads)}


def items(
    table: Any, *, name: str | None = None
) -> tuple[npt.NDArray[np.uint64], npt.NDArray[Any]]:
    """Returns the held ids in ascending order, and their vectors. Call it outside `jit`.

    A tiered table is refused, since it is only a cache: use `Tier.items`.

    Args:
        table: A table, live or frozen, or a table's gradient. With NNX, you can also pass the part
            of the gradients that belongs to a module. For a gradient, the result has the gradient's
            ids, and the float32 sum of each id's gradients.
        name: The table to read, if `table` is the gradient of a collection.

    Returns:
        Two NumPy arrays, uint64 [n] and [n, features].

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([2**40, 7]), [[1, 2], [3, 4]])
        >>> ids, vectors = jzch.items(table)
        >>> ids.tolist(), vectors.tolist()
        ([7, 1099511627776], [[3.0, 4.0], [1.0, 2.0]])
    """
    if grads := _grad_rows.gradients_in(table):
        return _grad_rows.by_id(grads, name)
    table = _concrete(table, "jzch.items")
    if name is not None:
        raise TypeError("`name` is for a gradient. Ask a collection for its table(name).")
    table_index = table._spec.table_index("jzch.items")
    if isinstance(table, FrozenTable):
        return _frozen_items(table, table_index)
    heads, layouts = _heads.checked_heads(table), _heads.layouts_of(table.layout)
    if is_cache(table):
        raise ValueError(
            "jzch.items got only the cache of a store, or a copy from tier.read. Use "
            "tier.items(table) on the tiered table, which gives every id."
        )
    warn_of_drops(table._spec, heads, layouts)
    segments = _own_segments(table, layouts)
    if _stream.is_read_on_host(stored := TableAndState(arrays_of(table))):
        return _items_on_host(table, segments)
    read = functools.partial(_stream.held_rows, stored, segments)
    return _ordering.streamed(read, table_index, table.features, table.dtype)


def _items_on_host(table: Table, segments: _heads.Numbers) -> _ordering.Items:
    slots, rows = to_host(table.slots), table._spec.rows
    weights = to_host(table.weights).reshape(-1, table.features)
    return _ordering.gathered(
        slots.reshape(-1, SLOT_WORDS),
        (at * rows + np.flatnonzero(slots[at, :, Slot.SCORE] >= HELD) for at in segments),
        lambda places: weights.take(places, axis=0),
        table.features,
        table.dtype,
    )


def _frozen_items(table: FrozenTable, table_index: int) -> _ordering.Items:
    places, coding = _frozen.held_places(table, table_index), table._spec.coding
    records = to_host(table.records).reshape(-1, coding.words)
    return _ordering.gathered(
        records,
        places,
        lambda places: _records.decode(coding, records.take(places, axis=0)),
        table.features,
        table.dtype,
    )


def _own_segments(table: Table, layouts: _heads.Words) -> _heads.Numbers:
    """The positions of the table's segments among those of its stack, given a row of `layout`."""
    if table._spec.selected is None or len(table._spec.tables) == 1:
        return np.arange(table._spec.length)
    return _heads.home(layouts, table._spec.selected)


def _concrete(table: Readable, caller: str) -> Readable:
    table = check_readable(table, caller)
    if not _checks.is_concrete(table):
        raise TypeError(f"{caller} reads a table on the host, so call it outside jit.")
    return table
