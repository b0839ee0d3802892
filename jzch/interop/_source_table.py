"""Finds and checks one TorchRec table's ids, vectors and optimizer state."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jzch._ops import _stream
from jzch.interop import _mappings, _table_keys
from jzch.interop._lazy_tensor import Array, Entries, LazyTensor
from jzch.interop._mappings import HeldIds
from jzch.interop._table_keys import TableKeys

_FLOATS = ("float32", "bfloat16", "float16")  # float32 holds each exactly.
_HEADER_BYTES = 16
_SAMPLE = 64


class SourceTable(NamedTuple):
    """A checked TorchRec table. `columns` selects the columns of `weight` that hold the vectors."""

    held: HeldIds
    weight: LazyTensor
    columns: slice

    @property
    def features(self) -> int:
        return int(self.columns.stop - self.columns.start)


def examine(entries: Entries, listing: TableKeys, features: int | None) -> SourceTable:
    """Reads and checks a table's ids. `features` is the new table's width, if the user gave one."""
    if listing.weight is None:
        raise ValueError(
            "it has an id mapping but no vectors. They are looked for in the same "
            "ManagedCollisionEmbeddingBagCollection or ManagedCollisionEmbeddingCollection."
        )
    is_virtual = listing.weight + "_id" in entries
    if listing.prefix is None and not is_virtual:
        raise ValueError(
            "it has no id mapping, so its rows stand for ids that only your own code knows. Name "
            "the other tables in `tables`, and set this one's vectors with jzch.insert."
        )
    if listing.prefix is not None and is_virtual:
        raise ValueError("it has both a managed-collision module and a key-value table's ids.")
    weight = entries[listing.weight]()
    if len(weight.shape) != 2 or not weight.shape[1] or weight.dtype not in _FLOATS:
        raise ValueError(
            f"its weight is {weight.dtype} with shape {weight.shape}, not a matrix of "
            f"{', '.join(_FLOATS)}. A quantized table cannot be imported."
        )
    height, width = weight.shape
    if listing.prefix is None:
        held = _mappings.key_value(entries, listing.weight, height)
        if _has_headers(weight, held.ids):
            return SourceTable(held, weight, _within_whole_rows(weight, features))
    else:
        held = _mappings.managed(entries, listing.prefix, height)
    if features not in (None, width):
        raise ValueError(f"its vectors have {width} features, but its new table has {features}.")
    return SourceTable(held, weight, slice(0, width))


def finite_only(saved: SourceTable, dtype: DTypeLike) -> SourceTable:
    """Wraps the weight, so that a read raises if a held id's vector is not finite in `dtype`."""
    held, step = saved.held, _rows_a_block(saved)

    def read(start: int, stop: int) -> Array:
        run = saved.weight.read(start, stop)
        first, last = np.searchsorted(held.rows, [start, stop])
        for at in range(first, last, step):
            part = slice(at, min(at + step, last))
            vectors = run[held.rows[part] - start, saved.columns].astype(dtype, copy=False)
            if not (finite := np.isfinite(vectors)).all():
                wrong = at + finite.all(axis=1).argmin()
                raise ValueError(
                    f"the vector of the id {held.ids[wrong]}, in row {held.rows[wrong]}, is NaN or "
                    f"infinite as {jnp.dtype(dtype)}. Give that row finite values, or import an "
                    "earlier checkpoint."
                )
        return run

    return saved._replace(weight=saved.weight._replace(read=read))


def read_through(saved: SourceTable) -> None:
    """Reads all the vectors and discards them, so that any error in them is raised early."""
    for _, run in saved.weight.runs(_rows_a_block(saved)):
        del run  # A run may be a rank's whole shard, so it is freed before the next is read.


def _rows_a_block(saved: SourceTable) -> int:
    return max(1, _stream.BLOCK_BYTES // (4 * saved.weight.shape[1]))


def squares_of(entries: Entries, listing: TableKeys, saved: SourceTable) -> Array:
    """Fused row-wise Adagrad's sum for each held id, as float32."""
    keys = _table_keys.momentum_keys(entries, listing)
    if not keys:
        raise ValueError(
            "the state has no momentum1 for it. Pass the fused optimizer's state_dict() together "
            "with the model's, or pass no opt_state."
        )
    if len(keys) > 1:
        raise ValueError(f"any of {keys} may be its optimizer's state. Pass only one of them.")
    prefix = keys[0].removesuffix("momentum1")
    others = [key.removeprefix(prefix) for key in entries if key.startswith(prefix)]
    others.remove("momentum1")
    if others:
        raise ValueError(
            f"its optimizer keeps {', '.join(others)} beside momentum1, so it is not plain "
            "row-wise Adagrad. No other optimizer's state carries over, so pass no opt_state. If "
            "momentum1 is a sum of squares all the same, as in AdagradW, leave the rest out of "
            "the state."
        )
    held = saved.held
    squares = _one_number_a_row(keys[0], entries[keys[0]](), saved)[held.rows].astype(np.float32)
    if (wrong := np.flatnonzero(~(np.isfinite(squares) & (squares >= 0)))).size:
        at = wrong[0]
        raise ValueError(
            f"the momentum1 of the id {held.ids[at]}, in row {held.rows[at]}, is {squares[at]}, "
            "but row-wise Adagrad's is a finite sum of squares. Correct it, or pass no opt_state."
        )
    return squares


def _one_number_a_row(key: str, stored: LazyTensor, saved: SourceTable) -> Array:
    """Reads an optimizer state that has one number for each row.

    If the weight's rows have headers, FBGEMM saves the bytes of each float32 as columns of the
    weight's dtype.
    """
    height, has_headers = saved.weight.shape[0], saved.columns.start > 0
    if stored.dtype in _FLOATS:
        columns = 4 // jnp.dtype(stored.dtype).itemsize if has_headers else 1
        if stored.shape == (height, columns) or (stored.shape, columns) == ((height,), 1):
            numbers = np.ascontiguousarray(stored.read_all())
            return (numbers.view(np.float32) if has_headers else numbers).reshape(height)
    raise ValueError(
        f"{key!r} is {stored.dtype} with shape {stored.shape}, but row-wise Adagrad has one "
        f"float32 for each of the {height:,} rows. No other optimizer's state carries over, so "
        "pass no opt_state."
    )


def _has_headers(weight: LazyTensor, ids: Array) -> bool:
    """Whether the weight has FBGEMM's "whole rows": a header, the vector and optimizer state.

    A header starts with the row's id, to which some backends add an offset for the table.
    """
    itemsize = jnp.dtype(weight.dtype).itemsize
    if not len(ids) or weight.shape[1] * itemsize <= _HEADER_BYTES:
        return False
    rows = weight.read(0, min(len(ids), _SAMPLE))
    offsets = np.ascontiguousarray(rows[:, : 8 // itemsize]).view(np.int64)[:, 0] - ids[: len(rows)]
    return bool((offsets == 0).all() or 2 * (np.diff(offsets) == 0).sum() >= max(len(rows) - 1, 1))


def _within_whole_rows(weight: LazyTensor, features: int | None) -> slice:
    """Returns the columns that hold the vector, in a weight whose rows have headers.

    Four columns follow the vector under row-wise Adagrad, and none if there is no optimizer state.
    """
    first, width = _HEADER_BYTES // jnp.dtype(weight.dtype).itemsize, weight.shape[1]
    if features is None or width - first - features not in (0, 4):
        raise ValueError(
            f"its weight has whole rows: {first} columns of header, the vector, and then any "
            "optimizer state. The state does not say where the vector ends, so give `tables` a "
            f"table of that width: {width - first - 4} with row-wise Adagrad, or {width - first} "
            f"with no state. With another optimizer, pass weight[:, {first} : {first} + width]."
        )
    return slice(first, first + features)
