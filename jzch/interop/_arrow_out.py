"""Turns blocks of rows into Arrow record batches."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jzch._base import _checks, _counts, _format
from jzch._base._contract import Coding
from jzch._base._format import Slot
from jzch._inputs import _arrow
from jzch._ops._rows import Rows
from jzch._storage import _records
from jzch._storage._heads import Words
from jzch.interop._arrow_notes import Notes


def reader_of(
    blocks: Iterable[Rows],
    features: int,
    notes: Notes | None = None,
    *,
    table_index: int | None = None,
    decays: bool = False,
    id_dtype: Any = "uint64",
) -> Any:
    """Returns a `pyarrow.RecordBatchReader` with the columns id, vector, count and last_used.

    It takes one block for each batch that is read, and leaves out rows that hold no vector.

    Args:
        blocks: Rows on the host, from the row stream or from `frozen_rows`.
        features: The width of a vector.
        notes: What goes into the schema's metadata.
        table_index: If given, the rows of the stack's other tables are left out.
        decays: Whether the counts have a half-life, and so are fractions.
        id_dtype: "uint64", or "int64" for the same bits with a sign.
    """
    arrow = _arrow.required("Export to Arrow")
    name = getattr(id_dtype, "__name__", None) or str(id_dtype)
    schema = arrow.schema(
        [
            ("id", _checks.choice("id_dtype", name, ("uint64", "int64"))),
            ("vector", arrow.list_(arrow.float32(), features)),
            ("count", arrow.float64() if decays else arrow.int64()),
            ("last_used", arrow.int64()),
        ],
        notes and notes.as_metadata(),
    )

    def batch_of(rows: Rows) -> Any:
        numbers = np.ascontiguousarray(rows.weights, np.float32).reshape(-1)
        columns = [
            arrow.array(rows.ids.view(name)),
            arrow.FixedSizeListArray.from_arrays(arrow.array(numbers), features),
        ]
        if _has_scores(rows):
            codes = rows.slots[:, Slot.SCORE] & _format.TOUCH_MASK
            counts = codes / _format.ONE_TOUCH if decays else _counts.decode(codes).astype(np.int64)
            columns.append(arrow.array(counts, mask=codes == _format.UNKNOWN_COUNT))
            columns.append(arrow.array(rows.slots[:, Slot.STAMP].astype(np.int64)))
        columns += [arrow.nulls(len(rows.slots), kind) for kind in schema.types[len(columns) :]]
        return arrow.RecordBatch.from_arrays(columns, schema=schema)

    wanted = (_own(rows, table_index) for rows in blocks)
    return arrow.RecordBatchReader.from_batches(
        schema, (batch_of(rows) for rows in wanted if len(rows.slots))
    )


def frozen_rows(coding: Coding, records: Words) -> Rows:
    """Decodes one frozen table's records for `reader_of`. Their slots have only the ids."""
    vectors = _records.decode(coding, records)
    vectors = vectors.astype(jnp.bfloat16) if coding.is_bfloat16 else vectors
    return Rows(records[:, : Slot.STAMP], None, vectors, None)


def _has_scores(rows: Rows) -> bool:
    return bool(rows.slots.shape[1] == _format.SLOT_WORDS)


def _own(rows: Rows, table_index: int | None) -> Rows:
    if not _has_scores(rows):
        return rows
    rows = rows._replace(state=None).held()
    if table_index is None or (own := rows.table_ids == table_index).all():
        return rows
    return rows.pick(own)
