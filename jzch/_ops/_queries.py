"""Looks up the features of one stack as flat batches, which every backend and mesh can read."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from jzch._base import _memory, _mesh
from jzch._inputs import _batch
from jzch._inputs._bags import Bags
from jzch._inputs._ids import Ids
from jzch._ops import _read
from jzch._storage._readable import Readable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Query:
    """A feature's ids, and which table of its stack they are for."""

    ids: Ids | Bags
    combiner: str | None = dataclasses.field(metadata={"static": True})
    table_index: int = dataclasses.field(metadata={"static": True})
    intact: Any = None  # Whether the bags are intact, if that is known without checking them again.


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
