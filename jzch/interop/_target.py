"""The table that an import fills: checking it before, and setting its clock after."""

from typing import Any

import numpy as np

from jzch._base import _checks, _format
from jzch._base._format import Head, Layout
from jzch._base._hosts import to_host
from jzch._storage import _heads
from jzch._storage._placer import placed_as
from jzch._storage._table import Table, arrays_of, check_table, with_arrays


def check_empty(table: Any, label: str, caller: str) -> Table:
    """Returns `table` if an import can fill it. Errors call it `label`."""
    table = check_table(table, caller)
    if not _checks.is_concrete(table):
        raise TypeError(f"{caller} fills tables from the host, so call it outside jit.")
    if table.weights.is_deleted():
        raise ValueError(f"{label} was donated. Create it again.")
    heads = _heads.checked_heads(table)
    if size_of(table, table._spec.table_index(caller)) or _heads.is_cache(heads):
        raise ValueError(f"{label} must be empty, and in no tier. Create a new one.")
    return table


def own_heads(stack: Table, table_index: int) -> _heads.Words:
    """Returns a copy of the heads of one table's segments."""
    return to_host(stack.heads)[_heads.home(_heads.layouts_of(stack.layout), table_index)]


def size_of(stack: Table, table_index: int) -> int:
    return int(_heads.sizes(own_heads(stack, table_index)).sum())


def with_history(
    stack: Table, table_index: int, clock: int, ticks_from: int, updates: int | None
) -> Table:
    """Returns the stack with one table's clock set, which never goes back.

    `updates` is the number of updates that its rows' counts cover, or None if they are incomplete.
    """
    heads, layouts = to_host(stack.heads).copy(), _heads.layouts_of(stack.layout)
    own = _heads.home(layouts, table_index)
    heads[own, Head.CLOCK] = np.maximum(heads[own, Head.CLOCK], clock)
    heads[own, Head.TICKS_FROM] = ticks_from
    counted = int(_format.UNCOUNTED) if updates is None else updates
    layouts[table_index, Layout.SINCE] = (int(heads[own[0], Head.VERSION]) - counted) % 2**32
    _heads.mark_uncounted(layouts, heads, stack._spec)
    arrays = arrays_of(stack)._replace(
        heads=placed_as(stack.heads, heads), layout=placed_as(stack.layout, layouts)
    )
    return with_arrays(stack._spec, arrays)
