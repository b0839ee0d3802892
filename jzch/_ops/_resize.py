"""Grows or shrinks a live table, together with its optimizer state."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jzch import _backend, _trees
from jzch._base import _checks, _counts, _format, _mesh, _rules
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import NO_STATE, TableAndState, TableState
from jzch._base._format import Head, Slot
from jzch._base._hosts import to_host
from jzch._base._moves import in_host_memory
from jzch._ops import _ranking, _rehash, _stream
from jzch._ops._learned import learned_in
from jzch._storage import _config, _create, _geometry, _heads, _placement
from jzch._storage._placer import placed_as
from jzch._storage._state import initial_state
from jzch._storage._table import Table, arrays_of, check_table, with_arrays

_BYTES_AT_ONCE = 64 << 20  # The size of a block of rows on each device.


def resize(
    table: Table,
    capacity: int,
    opt_state: Any = None,
    *,
    evict: bool = False,
    name: str | None = None,
    segments: int | None = None,
) -> tuple[Table, Any]:
    """Returns a table of another capacity with the same ids, and its optimizer's state to match.

    Vectors, scores, optimizer state and counters carry over. Row numbers change, and ids that are
    waiting for admission start their counts again. Call it outside `jit`, and in every process. The
    arguments stay valid, so both tables are in memory until the old one is dropped.

    Args:
        table: A plain table, on one device or sharded.
        capacity: The new capacity.
        opt_state: Any optimizer state that contains this table's state, or None. The rest of the
            state is returned as it is.
        evict: If the table holds too many ids, keep the best `capacity` by its eviction policy
            (the most recent, if it has none). Otherwise that is an error.
        name: The table's name, as for `jzch.optim.partition`. It is needed only if several tables
            in `opt_state` have the same size, seed and history.
        segments: As in `jzch.Table.create`. If it is not given, a table that has a non-default
            number of segments keeps that number.

    Returns:
        (table, opt_state), even if `opt_state` is None.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> opt_state = jzch.optim.adagrad(0.5).init(table)
        >>> table, opt_state = jzch.resize(table, 1_000, opt_state)
        >>> print(table.capacity, jzch.items(table)[0])
        1000 [7 8]
    """
    table = check_table(table, "jzch.resize")
    old = table._spec
    if not _checks.is_concrete(table):
        raise TypeError("jzch.resize changes shapes, so call it outside jit.")
    if old.tables[0].name:
        raise ValueError(
            "The tables of a collection share arrays. To resize one, create the collection with "
            "the new capacity and use jzch.checkpoint.restore."
        )
    sharding = getattr(table.slots, "sharding", None)
    sharding = sharding if isinstance(sharding, NamedSharding) else None
    if segments is None and table.segments != _geometry.default_segments(table.capacity):
        segments = table.segments
    kept: dict[str, Any] = {"eviction": old.eviction, "admission": old.admission}
    kept |= {"init": old.tables[0].init, "memory": table.memory}
    config = _config.TableConfig(capacity, table.features, segments=segments, **kept)
    spec = _placement.plan({"": config}, _placement.devices_of(sharding))
    heads = _heads.checked_heads(table).copy()
    if _heads.is_cache(heads):
        raise ValueError(
            "This table is the cache of a store. To change its size, save a checkpoint and restore "
            "it into another, with tier=."
        )
    states = _trees.States(opt_state)
    at = None if opt_state is None else states.find(arrays_of(table), name, "Say which with name=.")
    if (spec.tables[0].segments, spec.rows) == (table.segments, old.rows):
        spec = dataclasses.replace(old, tables=spec.tables)
        return with_arrays(spec, arrays_of(table)), opt_state

    # A full table holds more ids than its capacity. If the segments keep their number and only
    # grow, every id stays in its segment, so all of them fit.
    fits = spec.tables[0].segments == table.segments and spec.rows > old.rows
    slots = table.slots if fits else _without_excess(table, heads, config.capacity, evict)
    move = _rehash.Move(["table"], heads, _heads.layouts_of(table.layout), [old.rows], spec)
    with jax.default_device(None if sharding else _device_of(table.slots)):
        new = with_arrays(spec, _create.empty(spec, table.features, table.dtype, 0, sharding))
    new = dataclasses.replace(
        new, heads=placed_as(new.heads, move.heads), layout=placed_as(new.layout, move.layouts)
    )
    state = NO_STATE if at is None else states[at]
    source = _stream.Live(TableAndState(arrays_of(table)._replace(slots=slots), state), old.axes)
    blocks = _stream.stream(source, np.arange(source.segments), _BYTES_AT_ONCE)
    learned = learned_in(TableAndState(arrays_of(table), state))
    if at is None:
        new, _ = move.refill(new, None, blocks, learned)
        return new, None

    links = to_host(state.links)
    rule = _rules.numbered(int(links[0, _format.Link.RULE]))
    offload = table.memory == "host" or in_host_memory(state.rows)
    fresh = initial_state(arrays_of(new), spec.axes, rule, offload)
    new, rows = move.refill(new, fresh.rows, blocks, learned)
    return new, states.replaced({at: TableState(rows, placed_as(fresh.links, move.links(links)))})


def _device_of(array: Any) -> Any:
    """Returns the device that the array is committed to, or None."""
    return next(iter(array.devices())) if getattr(array, "committed", False) else None


def _without_excess(table: Table, heads: Any, capacity: int, evict: bool) -> jax.Array:
    """Returns the table's slots without the lowest-ranked ids that exceed the capacity.

    It also changes `heads` in place, to count those ids as removed.
    """
    size = int(_heads.sizes(heads).sum())
    if size <= capacity:
        return table.slots
    if not evict:
        raise ValueError(
            f"The table holds {size:,} ids, so a capacity of {capacity:,} would lose "
            f"{size - capacity:,}. Give it at least {size:,}, or pass evict=True."
        )
    slots = to_host(table.slots).copy()
    segments, rows = np.nonzero(slots[..., Slot.SCORE] & _format.HELD)
    held = slots[segments, rows]
    stamps, counts = held[:, Slot.STAMP], _counts.decode(held[:, Slot.SCORE])
    clock = heads[:, Head.CLOCK].max()
    if table.eviction is not None and (half_life := table.eviction._half_life):
        with jax.transfer_guard_host_to_device("allow"):
            decayed = _decayed_counts(table._spec.axes, half_life, table.slots, clock)
        counts = to_host(decayed)[segments, rows]
    # Ties must not go in order of segment, or the survivors would crowd into a few of the new ones.
    lots = held[:, :2].copy().view(np.uint64)[:, 0] * np.uint64(_format.GOLDEN)
    keys = _ranking.sort_keys(table.eviction, stamps, counts, clock)
    worst = np.lexsort((lots, *keys))[: size - capacity]
    slots[segments[worst], rows[worst]] = 0
    lost = np.bincount(segments[worst], minlength=len(heads))
    heads[:, Head.VACANT] += lost.astype(np.uint32)
    _heads.counter(heads, "removed")[:] += lost.astype(np.uint64)
    return placed_as(table.slots, slots)


@functools.partial(jax.jit, static_argnums=(0, 1))
@standard_promotion()
def _decayed_counts(axes: tuple[str, ...], half_life: int, slots: jax.Array, now: Any) -> jax.Array:
    def on_shard(slots: jax.Array, now: jax.Array) -> jax.Array:
        ages = now - slots[..., Slot.STAMP]
        return _backend.decayed_count(slots[..., Slot.SCORE], ages, half_life)

    return _mesh.on_shards(axes, on_shard, slots, now)
