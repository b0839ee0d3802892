"""Looking at a table from the host."""

import dataclasses
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jzch import _ffi, _format, _ids, _placement
from jzch._format import Head, Member, Slot
from jzch._mesh import to_host
from jzch._spec import Place
from jzch._table import Table, check_table


@dataclasses.dataclass(frozen=True)
class Stats:
    """A table's size, and counts over its whole life. An id counts once in each update.

    Attributes:
        size: Ids held now.
        hits: Ids of updates that had a row.
        misses: Ids of updates that had none.
        inserted: Ids that were given a row.
        evicted: Ids that lost their row to another.
        dropped: Ids that needed a row and got none, so that their gradient or vector was lost.
        removed: Ids that `jzch.remove` took out.
    """

    size: int
    hits: int
    misses: int
    inserted: int
    evicted: int
    dropped: int
    removed: int


def stats(table: Table) -> Stats:
    """Returns the table's size and counters. It waits for the device, so call it outside `jit`."""
    table = _concrete(table, "jzch.stats")
    heads = to_host(table.heads)
    raise_fault(heads)
    heads = heads[_own_segments(table)]
    words = heads[:, _format.FIRST_COUNTER :].sum(axis=0, dtype=np.uint64).tolist()
    counts = {
        name: words[2 * i] + (words[2 * i + 1] << 32) for i, name in enumerate(_format.COUNTERS)
    }
    return Stats(size=int((heads[:, Head.USED] - heads[:, Head.VACANT]).sum()), **counts)


def items(table: Table) -> tuple[npt.NDArray[np.uint64], npt.NDArray[Any]]:
    """Returns the held ids in ascending order, as uint64, and their vectors, as NumPy arrays."""
    table = _concrete(table, "jzch.items")
    table._spec.member("jzch.items")
    own, slots = _own_segments(table), to_host(table.slots)
    segments, rows = np.nonzero(slots[own, :, Slot.SCORE] & _format.HELD)
    held = slots[own[segments], rows]
    ids = held[:, Slot.HIGH].astype(np.uint64) << 32 | held[:, Slot.LOW]
    order = np.argsort(ids)
    return ids[order], to_host(table.weights)[own[segments[order]], rows[order]]


def _own_segments(table: Table) -> npt.NDArray[np.int64]:
    """The positions of the table's segments among those of its stack."""
    if table._spec.selected is None or len(table._spec.members) == 1:
        return np.arange(table._spec.length)
    layout = table.layout
    layout = layout.addressable_data(0) if isinstance(layout, jax.Array) else layout
    segments, *place = np.asarray(layout)[0, table._spec.selected, : Member.STRIDE + 1].tolist()
    return _placement.positions(segments, Place(*place))


def raise_fault(heads: npt.NDArray[np.uint32]) -> None:
    """Raises what a kernel could only record, or if the heads are not of this format."""
    if (heads[:, Head.FORMAT] != _format.FORMAT).any():
        raise ValueError(f"jzch: {_ffi.explain(_format.CORRUPT)}")
    if fault := int(heads[:, Head.FAULT].max()):
        raise ValueError(
            f"jzch no longer updates this table; restore a checkpoint. Cause: {_ffi.explain(fault)}"
        )


def _concrete(table: Table, caller: str) -> Table:
    table = check_table(table, caller)
    if not _ids.is_concrete(table):
        raise TypeError(f"{caller} reads a table on the host, so call it outside jit.")
    return table
