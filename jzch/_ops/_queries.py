"""Looks up the features of one stack as flat batches, which every backend and mesh can read."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jzch._base import _checks, _memory, _mesh
from jzch._inputs import _bag_layout, _batch, _padding
from jzch._inputs._bags import Bags, checked_layout
from jzch._inputs._batch import Input, Unpooled
from jzch._inputs._ids import namespace
from jzch._ops import _read
from jzch._storage._readable import Readable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Query:
    """A feature's ids, and which table of its stack they are for."""

    ids: Input
    combiner: str | None = dataclasses.field(metadata={"static": True})
    table_index: int = dataclasses.field(metadata={"static": True})
    intact: Any = None  # Whether the bags are intact, if that is known without checking them again.
    use: _read.Use = dataclasses.field(default="touch", metadata={"static": True})


def query(
    ids: object,
    combiner: str | None,
    table_index: int,
    caller: str,
    *,
    pooled: bool,
    touch: bool,
    intact: Any = None,
) -> Query:
    """Checks a user's arguments for one feature, and returns its query."""
    checked: Input = _batch.check_request(ids, combiner, caller, pooled)
    if isinstance(checked, Bags) and not pooled:
        known = _is_intact(checked, caller) if intact is None else intact
        checked = Unpooled(checked.values, checked.weights, known)
    use: _read.Use = "touch" if _checks.flag("touch", touch) else "train"
    return Query(checked, combiner, table_index, intact if isinstance(checked, Bags) else None, use)


def _is_intact(bags: Bags, caller: str) -> Any:
    """Checks the lengths too, which a lookup does not read, but the bags' `segment_ids` do."""
    if namespace(bags._arrays._replace(weights=None)) is np or _padding.is_for_numpy(bags):
        return checked_layout(_memory.on_host(bags), caller).intact
    return _bag_layout.on_device(bags._arrays, "intact")


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def pool(
    table: Readable, queries: Sequence[Query], mode: _read.Mode, dtype: Any, use: _read.Use
) -> list[jax.Array]:
    _memory.make_room_for_a_program()
    return answer(table, requests_of(table, queries), mode, dtype, use).outputs


def requests_of(table: Readable, queries: Sequence[Query]) -> list[_batch.Request]:
    if len(queries) == 1 or _mesh.shards_of(table._spec.axes, table.index, queries):
        return [_batch.request(q.ids, q.combiner, q.table_index, intact=q.intact) for q in queries]
    asked = zip(*((q.ids, q.combiner, q.table_index, q.intact) for q in queries), strict=True)
    return _batch.requests(*asked)


def answer(
    table: Readable,
    requests: Sequence[_batch.Request],
    mode: _read.Mode,
    dtype: Any,
    use: _read.Use,
) -> _read.Read:
    """Reads the requests, multiplies each output by its factors, and casts it to `dtype`."""
    batches, shapes, factors = zip(*requests, strict=True)
    found = _read.read(table, batches, shapes, mode, use)
    return found._replace(outputs=finished(found.outputs, factors, dtype))


def finished(sums: Sequence[jax.Array], factors: Sequence[Any], dtype: Any) -> list[jax.Array]:
    pairs = zip(sums, factors, strict=True)
    return [(each if factor is None else each * factor).astype(dtype) for each, factor in pairs]
