"""Tracks which arrays of a stack a collection's table was taken from, even after it is edited.

If the stack still has those same arrays when the table is put back, the table's arrays hold the
other tables unchanged, so they can simply replace the stack's. Copying the table's segments instead
would need the stack both before and after the edit, and XLA could then not write in place.
"""

import contextlib
import weakref
from typing import Any

from jzch._storage._table import Table, arrays_of, marked_like

_SOURCES: "weakref.WeakKeyDictionary[Table, list[weakref.ref[Any]]]" = weakref.WeakKeyDictionary()
# The `heads` array of each stack that a table was taken from, keyed by the array's `id` and the
# table's index.
_GIVERS: "weakref.WeakValueDictionary[tuple[int, int | None], Any]" = weakref.WeakValueDictionary()


def taken(table: Table) -> Table:
    """Records which arrays this table has as a collection hands it out, and returns it."""
    with contextlib.suppress(TypeError):  # An abstract array has no weak reference, and no edits.
        _SOURCES[table] = [weakref.ref(array) for array in arrays_of(table)]
        _GIVERS[id(table.heads), table._spec.selected] = table.heads
    return table


def edited(table: Table, result: Table) -> Table:
    """Returns `result`, an edit of `table`, with the cache mark and recorded source of `table`.

    The edit must have changed only the table's own segments.
    """
    result = marked_like(table, result)
    if table in _SOURCES:
        _SOURCES[result] = _SOURCES[table]
    return result


def may_come_from(table: Table, stack: Table) -> bool:
    """Whether any table with this table's index was ever taken from the arrays of `stack`."""
    return (id(stack.heads), table._spec.selected) in _GIVERS


def comes_from(table: Table, stack: Table) -> bool | None:
    """Whether `table` was taken from the arrays of `stack`; None if unknown, as after a `jit`."""
    if table not in _SOURCES:
        return None
    return all(ref() is array for ref, array in zip(_SOURCES[table], arrays_of(stack), strict=True))
