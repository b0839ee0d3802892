"""Removes the rows that are idle or rarely touched."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jzch._base import _checks, _format, _hosts, _loops, _mesh
from jzch._base._contract import Batch, Control, TableArrays
from jzch._base._faults import explain
from jzch._base._format import Edit, Head, Slot
from jzch._base._habits import standard_promotion
from jzch._inputs import _batch
from jzch._ops._write import write
from jzch._storage import _heads
from jzch._storage._spec import Spec
from jzch._storage._table import Table, arrays_of, check_table, with_arrays

_ROWS_AT_ONCE = 1 << 20


def prune(
    table: Table, *, idle: int | None = None, min_touches: float | None = None, now: Any = None
) -> Table:
    """Returns a table without the ids that fail either test. It reads every row's scores.

    The optimizer's state stays valid. Outside a `jit` that donates the table, this copies it.

    Args:
        table: The table, or a whole stack.
        idle: Removes ids that nothing has touched for this long.
        min_touches: Removes ids that fewer updates have touched. Under `lfu(half_life)` the count
            is the faded one.
        now: The time, if later than the table's last update.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), np.ones((2, 2)), now=1_000)
        >>> table = jzch.insert(table, jzch.ids([8, 9]), np.ones((2, 2)), now=1_060)
        >>> print(jzch.items(jzch.prune(table, idle=30))[0])
        [8 9]
    """
    table = check_table(table, "jzch.prune")
    if idle is None and min_touches is None:
        raise ValueError("jzch.prune needs idle, min_touches or both.")
    if _checks.is_concrete(table) and _heads.is_cache(_hosts.to_host(table.heads)):
        # Most backends could only record it.
        raise ValueError(f"jzch: {explain(_format.Fault.ONLY_CACHE)}")
    limits = (
        None if idle is None else _checks.time("idle", idle),
        None if min_touches is None else _checks.real("min_touches", min_touches, low=0),
        _checks.time("now", 0 if now is None else now),
    )
    return with_arrays(table._spec, _prune(table._spec, arrays_of(table), limits))


def touches(spec: Spec, slots: Any, ages: Any) -> Any:
    """Each slot's faded count, as `Touches` in csrc/common/ledger.h. NumPy arrays will do."""
    counts = (slots[..., Slot.SCORE] & _format.TOUCH_MASK) / _format.ONE_TOUCH
    policy = spec.eviction
    if policy is None or not policy._half_life:
        return counts
    return counts * 0.5 ** (ages / float(policy._half_life))


@functools.partial(jax.jit, static_argnums=0, inline=True)
@standard_promotion()
def _prune(spec: Spec, arrays: TableArrays, limits: Any) -> TableArrays:
    return _mesh.on_shards(spec.axes, functools.partial(_prune_shard, spec), arrays, limits)


def _prune_shard(spec: Spec, arrays: TableArrays, limits: Any) -> TableArrays:
    idle, min_touches, now = limits
    length = len(arrays.heads)
    size = min(length, max(1, _ROWS_AT_ONCE // spec.rows))

    def remove(i: jax.Array, arrays: TableArrays) -> TableArrays:
        table = with_arrays(spec, arrays)
        slots, heads = (
            jax.lax.dynamic_slice_in_dim(a, i * size, size) for a in (table.slots, table.heads)
        )
        stamps = slots[..., Slot.STAMP]
        ages = jnp.maximum(jnp.maximum(heads[:, Head.CLOCK, None], now), stamps) - stamps
        goes = jnp.zeros(stamps.shape, bool) if idle is None else ages >= idle
        if min_touches is not None:
            goes |= touches(spec, slots, ages) < min_touches
        members = _format.members_at(table.layout[0], heads[:, Head.POSITION])[:, None]
        if spec.selected is not None:
            goes &= members == spec.selected
        goes &= slots[..., Slot.SCORE] >= _format.HELD
        words = (slots[..., Slot.LOW], slots[..., Slot.HIGH], jnp.where(goes, members, -1))
        part = _batch.without_values(Batch(*map(jnp.ravel, words)))
        control = Control(removal=int(_format.Removal.PRUNE))
        table, _ = write(table, Edit.REMOVE, [part], control=control)
        return arrays_of(table)

    return _loops.repeat(-(-length // size), remove, arrays)
