"""Puts a TorchRec table's rows into an empty jzch table, a block at a time."""

from collections.abc import Iterator

import jax
import numpy as np

from jzch._base import _counts, _format
from jzch._base._contract import TableState
from jzch._base._format import Slot
from jzch._inputs._padding import padded, round_up
from jzch._ops import _stream
from jzch._ops._rows import Rows, put_all
from jzch._storage._table import Table
from jzch.interop import _target
from jzch.interop._lazy_tensor import Array
from jzch.interop._mappings import HeldIds
from jzch.interop._source_table import SourceTable


def fill(
    stack: Table, state: TableState, table_index: int, saved: SourceTable, squares: Array | None
) -> tuple[Table, TableState]:
    """Fills one table of a stack, and returns the stack and its optimizer state.

    Both are donated. `squares`, if given, has row-wise Adagrad's sum for each held id, and goes
    into the state's rows.
    """
    rows, links = state
    clock = _clock_of(saved.held)
    stack, rows = put_all(
        stack, rows, _blocks(saved, squares, table_index, clock, stack._spec.decays)
    )
    if lost := len(saved.held.ids) - _target.size_of(stack, table_index):
        raise ValueError(
            f"{lost:,} of its ids found their segment of the new table full. Create that table "
            "again, with a larger capacity or another seed."
        )
    # The stamps count TorchRec's steps or hours, so they are marked as ticks, not the caller's
    # time.
    updates = 0 if saved.held.counts is None else clock
    return _target.with_history(stack, table_index, clock, 1, updates), TableState(rows, links)


def _clock_of(held: HeldIds) -> int:
    """Returns the new table's clock: TorchRec's step, or the least that stamps and counts allow."""
    times = [held.steps, 1]
    if held.stamps is not None:
        times.append(int(held.stamps.max(initial=0)))
    if held.counts is not None and not held.steps:
        times.append(min(int(held.counts.max(initial=0)), 2**31 - 1))
    return min(max(times), _format.MAX_TIME)


def _blocks(
    saved: SourceTable, squares: Array | None, table_index: int, clock: int, decays: bool
) -> Iterator[Rows]:
    """Yields the table's rows in blocks of equal length, so that they share a compiled program."""
    held = saved.held
    most = max(1, _stream.BLOCK_BYTES // _stream.row_bytes(saved.weight.shape[1], 1))
    length = min(most, round_up(len(held.ids)))
    for start, run in saved.weight.runs(most):
        first, last = np.searchsorted(held.rows, [start, start + len(run)])
        for at in range(first, last, length):
            part = slice(at, min(at + length, last))
            slots = _slots(held, part, clock, decays)
            block = Rows(
                slots,
                np.full(len(slots), table_index, np.int32),
                run[held.rows[part] - start, saved.columns].astype(np.float32, copy=False),
                None
                if squares is None
                else squares[part].astype(np.float32).view(np.uint32)[:, None],
            )
            yield jax.tree.map(lambda array: padded(array, length), block)
        del run  # A run may be a rank's whole shard, so it is freed before the next is read.


def _slots(held: HeldIds, part: slice, clock: int, decays: bool) -> Array:
    """Builds the slots of some held ids. If the table kept no stamps, each id's is `clock`."""
    ids = np.ascontiguousarray(held.ids[part])
    slots = np.empty((len(ids), _format.SLOT_WORDS), np.uint32)
    slots[:, : Slot.STAMP] = ids.view(np.uint32).reshape(-1, 2)
    slots[:, Slot.STAMP] = clock if held.stamps is None else held.stamps[part].clip(1, clock)
    if held.counts is None:
        slots[:, Slot.SCORE] = _format.UNKNOWN_COUNT | _format.HELD
    else:
        slots[:, Slot.SCORE] = _counts.encode(held.counts[part], decays) | _format.HELD
    return slots
