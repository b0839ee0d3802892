"""Remembers which arrays of a stack a collection's table was taken from, through its edits.

A table that comes back to those very arrays has its siblings as they are, so it can take their
place. Copying its segments instead would need the stack both before and after the edit, and XLA
could then not write in place.
"""

import contextlib
import weakref
from typing import Any

from jzch._storage._table import Table, arrays_of, marked_like

_SOURCES: "weakref.WeakKeyDictionary[Table, list[weakref.ref[Any]]]" = weakref.WeakKeyDictionary()
# The `heads` of each stack that has given out a table, by their `id` and that table's number.
_GIVERS: "weakref.WeakValueDictionary[tuple[int, int | None], Any]" = weakref.WeakValueDictionary()


def taken(table: Table) -> Table:
    """Notes that a collection gives out this table."""
    with contextlib.suppress(TypeError):  # An abstract array has no weak reference, and no edits.
        _SOURCES[table] = [weakref.ref(array) for array in arrays_of(table)]
        _GIVERS[id(table.heads), table._spec.selected] = table.heads
    return table


def edited(table: Table, result: Table) -> Table:
    """`result`, which is `table` with changes to its own segments alone, for the caller."""
    result = marked_like(table, result)
    if table in _SOURCES:
        _SOURCES[result] = _SOURCES[table]
    return result


def may_come_from(table: Table, stack: Table) -> bool:
    """Whether a table of its name was ever taken from these arrays."""
    return (id(stack.heads), table._spec.selected) in _GIVERS


def comes_from(table: Table, stack: Table) -> bool | None:
    """Whether it was taken from these arrays. None if that is not known, as after a `jit`."""
    if table not in _SOURCES:
        return None
    return all(ref() is array for ref, array in zip(_SOURCES[table], arrays_of(stack), strict=True))
