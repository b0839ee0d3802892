"""Removes the rows that are idle or rarely touched."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jzch import _backend, _trees
from jzch._base import _checks, _clock, _counts, _format, _loops, _mesh
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import Batch, Control, TableArrays
from jzch._base._faults import explain
from jzch._base._format import Fault, Head, Layout, Operation, Slot
from jzch._inputs import _batch
from jzch._ops._write import clock, write
from jzch._storage import _heads
from jzch._storage._edits import edited
from jzch._storage._spec import Spec, selected_indices
from jzch._storage._table import Table, arrays_of, check_table, is_cache, out_of_box, with_arrays

_ROWS_AT_ONCE = 1 << 20


class _Limits(NamedTuple):
    idle: _clock.Time | None
    min_touches: float | None
    now: _clock.Time | None


def prune(
    table: Any,
    *,
    idle: int | Mapping[str, int] | None = None,
    min_touches: float | Mapping[str, float] | None = None,
    now: Any = None,
) -> Any:
    """Returns a table, or a model, without its idle or rarely touched ids.

    An id is removed if either `idle` or `min_touches` selects it. Pruning reads the scores of every
    row.

    The optimizer's state stays valid. Outside a `jit` that donates the table, this copies it.
    An NNX module is changed in place, and returned.

    Args:
        table: A table, or a collection, a model, a `TrainState` or any pytree with tables.
        idle: Removes ids that nothing has touched for this long. Like `min_touches`, it may be a
            dict that covers only some tables, by their names as for `jzch.resize`.
        min_touches: Removes ids that were touched by fewer updates than this. Under
            `lfu(half_life)` the decayed count is used. An insert does not count as a touch. The
            call is refused if this test would remove an id that was imported without its count.
        now: The current time, if it is later than the table's last update. Rows that were last
            written without a `now` then count as just touched.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), np.ones((2, 2)), now=1_000)
        >>> table = jzch.insert(table, jzch.ids([8, 9]), np.ones((2, 2)), now=1_060)
        >>> print(jzch.items(jzch.prune(table, idle=30))[0])
        [8 9]
    """
    contents = _trees.Contents(table, "jzch.prune")
    if idle is None and min_touches is None:
        raise ValueError("jzch.prune needs idle, min_touches or both.")
    idles, touches = contents.by_name("idle", idle), contents.by_name("min_touches", min_touches)
    asked: dict[int, dict[int, tuple[Any, Any]]] = {}
    for name, (at, index) in contents.names.items():
        if any(each is not None for each in (idles.get(name), touches.get(name))):
            asked.setdefault(at, {})[index] = idles.get(name), touches.get(name)
    pruned = {at: _pruned(contents.stacks[at], own, now) for at, own in asked.items()}
    if isinstance(out_of_box(table), Table):
        return pruned.get(0, table)  # A collection knows an edited table by its identity.
    return contents.updated(contents.with_stacks(pruned))


def _pruned(stack: Any, asked: Mapping[int, tuple[Any, Any]], now: Any) -> Table:
    """Prunes a stack. `asked` has `idle` and `min_touches` for some of its tables, by index."""
    table = check_table(stack, "jzch.prune")
    spec, arrays = table._spec, arrays_of(table)
    _heads.check_for_fault(table)
    if is_cache(table):
        raise ValueError(f"jzch: {explain(Fault.ONLY_CACHE)}")
    passes = [(spec.select(index), limits) for index, limits in asked.items()]
    alike = len({tuple(map(id, limits)) for limits in asked.values()}) == 1
    if alike and len(asked) == len(selected_indices(spec)):
        passes = [(spec, passes[0][1])]
    for own, (idle, min_touches) in passes:
        limits = _Limits(
            None if idle is None else _clock.checked_time("idle", idle),
            None if min_touches is None else _checks.real("min_touches", min_touches, low=0),
            clock(now),
        )
        refusal = _refusal(own, arrays, limits)
        if _checks.is_concrete(refusal) and (fault := int(jax.device_get(refusal))):
            raise ValueError(f"jzch.prune: {explain(fault)}")
        arrays = _prune(own, arrays, limits, refusal)
    return edited(table, with_arrays(spec, arrays))


def _touches(spec: Spec, scores: jax.Array, ages: jax.Array) -> jax.Array:
    """Returns each slot's count of updates, decayed exactly as the kernels decay it."""
    if spec.eviction is None or not spec.decays:
        return jnp.asarray(_counts.decode(scores) * 1.0)
    return _backend.decayed_count(scores, ages, spec.eviction._half_life) / _format.ONE_TOUCH


@functools.partial(jax.jit, static_argnums=0, inline=True)
@standard_promotion()
def _refusal(spec: Spec, arrays: TableArrays, limits: _Limits) -> jax.Array:
    """Returns the fault that forbids this prune, or 0.

    The check covers the whole table, so a refused prune removes nothing.
    """

    def lacks_counts(arrays: TableArrays, limits: _Limits) -> jax.Array:
        table_ids, _, too_rare = _judge(spec, arrays.layout[0], arrays.heads, arrays.slots, limits)
        updates = arrays.heads[:, Head.VERSION, None] - arrays.layout[0, table_ids, Layout.SINCE]
        # The `UNCOUNTED` mark says that the counts are incomplete. If the table has no admission
        # policy to explain the mark, a previous eviction policy may have decayed the counts.
        complete = ((updates < _format.UNCOUNTED) | (spec.admission is not None)) & (
            not spec.decays
        )
        return (too_rare & _counts.is_unknown(arrays.slots[..., Slot.SCORE], complete)).any(axis=1)

    fault = jnp.uint32(0)
    if limits.min_touches is not None:
        lacking = _mesh.on_shards(spec.axes, lacks_counts, arrays, limits).any()
        fault = lacking * jnp.uint32(Fault.NO_COUNTS)
    for time in filter(None, (limits.idle, limits.now)):
        fault = jnp.where(time.invalid, jnp.uint32(Fault.BAD_TIME), fault)
    return fault


def _judge(
    spec: Spec, layout: jax.Array, heads: jax.Array, slots: jax.Array, limits: _Limits
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each segment's table index, and masks of the rows that are too idle and too rare.

    The masks cover only held rows, and a row that is too idle is left out of the second.
    """
    stamps, latest = slots[..., Slot.STAMP], heads[:, Head.CLOCK, None]
    if limits.now is not None:  # Date the rows as a write at that time would.
        now = limits.now.value
        first = _clock.first_undated(latest, heads[:, Head.TICKS_FROM, None], now)
        latest = jnp.maximum(jnp.where(first != 0, first - 1, latest), now)
        stamps = jnp.where((first != 0) & (stamps >= first), latest, stamps)
    ages = jnp.maximum(latest, stamps) - stamps
    table_ids = _format.tables_at(layout, heads[:, Head.POSITION])[:, None]
    scores = slots[..., Slot.SCORE]
    held = scores >= _format.HELD
    if spec.selected is not None:
        held &= table_ids == spec.selected
    too_idle = held & (limits.idle is not None and ages >= limits.idle.value)
    too_rare = limits.min_touches is not None and _touches(spec, scores, ages) < limits.min_touches
    return table_ids, too_idle, held & ~too_idle & too_rare


@functools.partial(jax.jit, static_argnums=0, inline=True)
@standard_promotion()
def _prune(spec: Spec, arrays: TableArrays, limits: _Limits, refusal: jax.Array) -> TableArrays:
    prune_shard = functools.partial(_prune_shard, spec)
    return _mesh.on_shards(spec.axes, prune_shard, arrays, limits, refusal)


def _prune_shard(
    spec: Spec, arrays: TableArrays, limits: _Limits, refusal: jax.Array
) -> TableArrays:
    length = len(arrays.heads)
    size = min(length, max(1, _ROWS_AT_ONCE // spec.rows))
    control = Control(removal=int(_format.Removal.PRUNE), refusal=refusal)

    def remove(i: jax.Array, arrays: TableArrays) -> TableArrays:
        slots, heads = (
            jax.lax.dynamic_slice_in_dim(a, i * size, size) for a in (arrays.slots, arrays.heads)
        )
        table_ids, too_idle, too_rare = _judge(spec, arrays.layout[0], heads, slots, limits)
        table_ids = jnp.where(too_idle | too_rare, table_ids, -1)
        batch = Batch(*map(jnp.ravel, (slots[..., Slot.LOW], slots[..., Slot.HIGH], table_ids)))
        part = _batch.without_values(batch)
        table, _ = write(with_arrays(spec, arrays), Operation.ERASE, [part], control=control)
        return arrays_of(table)

    return _loops.repeat(-(-length // size), remove, arrays)
