"""Grows or shrinks live tables, together with their optimizer state."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jzch import _backend
from jzch._base import _checks, _counts, _format, _mesh, _rules
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import NO_STATE, TableAndState, TableState
from jzch._base._format import Head, Slot
from jzch._base._hosts import to_host
from jzch._base._moves import in_host_memory
from jzch._ops import _ranking, _rehash, _stream
from jzch._ops._learned import learned_in
from jzch._storage import _config, _create, _heads, _replanning
from jzch._storage._placer import placed_as
from jzch._storage._spec import Spec, TableSpec
from jzch._storage._state import initial_state
from jzch._storage._table import Table, arrays_of, check_table, out_of_box, with_arrays
from jzch._trees._training import Training

_BYTES_AT_ONCE = 64 << 20  # The size of a block of rows on each device.
_CALLER = "jzch.resize"


def resize(
    table: Any,
    capacity: int | Mapping[str, int],
    opt_state: Any = None,
    *,
    evict: bool = False,
    name: str | None = None,
    segments: int | None = None,
) -> tuple[Any, Any]:
    """Gives tables other capacities with the same ids, and their optimizer's state to match.

    Vectors, scores, optimizer state and counters carry over. Row numbers change, and ids that are
    waiting for admission start their counts again, in every table of a stack that is resized. Other
    stacks are not touched. Call it outside `jit`, and in every process.

    An NNX module or optimizer is changed in place, and returned. Any other argument stays valid.
    After an error, nothing has changed.

    Args:
        table: A table, or a collection, a model, a `TrainState` or any pytree with tables. Any
            optimizer state within it is resized too.
        capacity: The new capacity, or a dict of them by name if there are several tables. A name is
            one that `jzch.stats` gives, or a part of it that only one table has, such as "user" for
            "embed.user".
        opt_state: Any optimizer state that contains the tables' state, an `nnx.Optimizer`, or None.
            The rest of the state is returned as it is. If several optimizers have a table, pass
            them all, as in a tuple.
        evict: If a table holds too many ids, keep the best `capacity` by its eviction policy
            (the most recent, if it has none). Otherwise that is an error.
        name: The table's name in `opt_state`, as for `jzch.optim.partition`. It is needed only if
            several states there fit a table's size, seed and history, and its path in `table` does
            not tell them apart.
        segments: As in `jzch.Table.create`, for each table that `capacity` names. If it is not
            given, a table that was given a number of segments keeps that number.

    Returns:
        (table, opt_state), even if `opt_state` is None.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> opt_state = jzch.optim.adagrad(0.5).init(table)
        >>> table, opt_state = jzch.resize(table, 1_000, opt_state)
        >>> print(table.capacity, jzch.items(table)[0])
        1000 [7 8]
        >>> tables = {"user": jzch.TableConfig(100, 2), "item": jzch.TableConfig(100, 2)}
        >>> embed = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))
        >>> embed, _ = jzch.resize(embed, {"user": 1_000})
        >>> embed.table("user").capacity, embed.table("item").capacity
        (1000, 100)
    """
    table = out_of_box(table)
    training = Training(table, opt_state, _CALLER)
    contents = training.contents
    if not isinstance(capacity, Mapping):
        if isinstance(table, Table) and table._spec.names[0]:
            raise _shares_arrays()
        if len(contents.names) > 1:
            raise TypeError(
                f"There are several tables, so `capacity` must be a dict by name, but it is "
                f"{capacity!r}. The tables are {sorted(contents.names)}."
            )
    wanted: dict[int, dict[int, int]] = {}
    for own, number in contents.by_name("capacity", capacity).items():
        at, index = contents.names[own]
        wanted.setdefault(at, {})[index] = _config.TableConfig(number, 1).capacity
    changes = {}
    for at, capacities in wanted.items():
        stack = resizable(contents.stacks[at], _CALLER)
        heads, layouts = _heads.checked_heads(stack), _heads.layouts_of(stack.layout)
        if _heads.is_cache(heads):
            raise ValueError(
                f"The table {training.names(at)[min(capacities)]!r} is the cache of a store. To "
                "change its size, save a checkpoint and restore it into another, with tier=."
            )
        held = [_heads.sizes(heads[home]) for home in _heads.homes(layouts)]
        changes[at] = spec_for(stack, held, capacities, segments)
    return resized(training, changes, evict, name)


def resizable(stack: Any, caller: str) -> Table:
    """Returns the stack, or raises unless it is live, concrete and complete."""
    table = check_table(stack, caller)
    if not _checks.is_concrete(table):
        raise TypeError(f"{caller} changes shapes, so call it outside jit.")
    if table._spec != table._spec.as_stack:
        raise _shares_arrays()
    return table


def _shares_arrays() -> ValueError:
    return ValueError(
        "The tables of a collection share arrays, so pass the collection, or its parameters, and "
        'not one of its tables: jzch.resize(collection, {"name": capacity}, opt_state).'
    )


def spec_for(
    stack: Table,
    held: Sequence[_heads.Numbers],
    capacities: Mapping[int, int],
    segments: int | None = None,
) -> Spec:
    """Returns the stack's Spec with these capacities, which are by the tables' indices.

    `held` has the number of ids in each segment of each table.
    """
    old, sharding = stack._spec, getattr(stack.slots, "sharding", None)
    if segments is None and all(old.tables[i].capacity == n for i, n in capacities.items()):
        return old
    sizes = _replanning.sizes_of(old)
    for index, capacity in capacities.items():
        fixed = sizes[index].segments if segments is None else segments
        sizes[index] = _replanning.Size(capacity, fixed)
    if segments is not None and old.requests:
        requests = tuple((s.segments, r[1]) for s, r in zip(sizes, old.requests, strict=True))
        old = dataclasses.replace(old, requests=requests)
    if len(sizes) == 1:
        return _replanning.replanned(old, sizes, sharding)
    shrinks = [size.capacity < t.capacity for size, t in zip(sizes, old.tables, strict=True)]
    kept = {index: own for index, own in enumerate(held) if not shrinks[index]}
    return _replanning.with_room(old, sizes, kept, sharding)


def resized(
    training: Training, specs: Mapping[int, Spec], evict: bool = False, name: str | None = None
) -> tuple[Any, Any]:
    """Moves these stacks to new Specs, and returns the caller's tree and optimizer state."""
    owned = training.states_of(specs, name)
    stacks: dict[int, Table] = {}
    states: dict[int, tuple[TableState, Spec]] = {}
    for at, spec in specs.items():
        stack: Any = training.contents.stacks[at]
        own = {place: training.states[place] for place in owned[at]}
        distinct: dict[int, Any] = {id(state.links): state for state in own.values()}
        # A table rarely has two states, so it is simply moved once with each. The last move is
        # kept, and one without state would mark all the rows to start from zero state.
        moved: dict[int, Any] = {}
        for key in sorted(distinct, key=lambda key: distinct[key].rows is not None) or [0]:
            stacks[at], moved[key] = _moved(
                stack, distinct.get(key), spec, training.names(at), evict
            )
        states |= {place: (moved[id(old.links)], stacks[at]._spec) for place, old in own.items()}
    return training.updated(stacks, states)


def _moved(
    table: Table, state: TableState | None, spec: Spec, names: list[str], evict: bool
) -> tuple[Table, TableState | None]:
    old = table._spec
    heads, layouts = _heads.checked_heads(table).copy(), _heads.layouts_of(table.layout)
    homes = _heads.homes(layouts)
    excess = [i for i, home in enumerate(homes) if _has_excess(heads[home], old, spec, i)]
    is_alike = spec.rows == old.rows and all(map(_lies_alike, spec.tables, old.tables))
    # A lone table with the same rows has shrunk by a few ids at most, and may keep what it holds.
    if is_alike and (len(homes) == 1 or not excess):
        spec = dataclasses.replace(old, tables=spec.tables, requests=spec.requests)
        return with_arrays(spec, arrays_of(table)), state

    slots = table.slots
    for index in excess:
        home, capacity = homes[index], spec.tables[index].capacity
        if not evict:
            raise _too_small(names[index], int(_heads.sizes(heads[home]).sum()), capacity)
        slots = _without_excess(dataclasses.replace(table, slots=slots), heads, home, capacity)
    # No segment has 0 rows, so every table is moved id by id, which works on any mesh and memory.
    move = _rehash.Move(names, heads, layouts, [0] * len(names), spec, state is not None)
    sharding = getattr(table.slots, "sharding", None)
    sharding = sharding if isinstance(sharding, NamedSharding) else None
    with jax.default_device(None if sharding else _device_of(table.slots)):
        new = with_arrays(spec, _create.empty(spec, table.features, table.dtype, 0, sharding))
    new = dataclasses.replace(
        new, heads=placed_as(new.heads, move.heads), layout=placed_as(new.layout, move.layouts)
    )
    stored = TableAndState(arrays_of(table)._replace(slots=slots), state or NO_STATE)
    source = _stream.Live(stored, old.axes)
    blocks = _stream.stream(source, np.arange(source.segments), _BYTES_AT_ONCE)
    learned = learned_in(stored)
    if state is None:
        return move.refill(new, None, blocks, learned)[0], None

    links = to_host(state.links)
    rule = _rules.numbered(int(links[0, _format.Link.RULE]))
    offload = table.memory == "host" or in_host_memory(state.rows)
    fresh = initial_state(arrays_of(new), spec.axes, rule, offload)
    new, rows = move.refill(new, fresh.rows, blocks, learned)
    return new, TableState(rows, placed_as(fresh.links, move.links(links)))


def _has_excess(heads: _heads.Words, old: Spec, new: Spec, index: int) -> bool:
    """Whether the table with these heads shrinks below its ids, or would have no rows for some."""
    held = _heads.sizes(heads)
    shrinks = new.tables[index].capacity < min(old.tables[index].capacity, held.sum())
    return bool(shrinks) or not _replanning.fits(held, new, index)


def _lies_alike(a: TableSpec, b: TableSpec) -> bool:
    return (a.segments, a.place) == (b.segments, b.place)


def _too_small(name: str, size: int, capacity: int) -> ValueError:
    return ValueError(
        f"The table {name!r} holds {size:,} ids, so a capacity of {capacity:,} would lose "
        f"{size - capacity:,}. Give it at least {size:,}, or pass evict=True."
    )


def _device_of(array: Any) -> Any:
    """Returns the device that the array is committed to, or None."""
    return next(iter(array.devices())) if getattr(array, "committed", False) else None


def _without_excess(table: Table, heads: Any, home: _heads.Numbers, capacity: int) -> jax.Array:
    """Returns a stack's slots without the lowest-ranked ids that exceed one table's capacity.

    `home` has that table's segments. It also changes `heads` in place, to count those ids as
    removed.
    """
    size = int(_heads.sizes(heads[home]).sum())
    slots = to_host(table.slots).copy()
    nth, rows = np.nonzero(slots[home, :, Slot.SCORE] & _format.HELD)
    segments = home[nth]
    held = slots[segments, rows]
    stamps, counts = held[:, Slot.STAMP], _counts.decode(held[:, Slot.SCORE])
    clock = heads[home, Head.CLOCK].max()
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
