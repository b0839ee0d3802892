"""Reading a table, and the explicit gradient of a read."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jzch._base import _checks, _mesh
from jzch._base._contract import Part, Untouched
from jzch._base._symbols import is_symbolic
from jzch._inputs import _batch, _ids
from jzch._inputs._bags import Bags
from jzch._inputs._batch import COMBINERS
from jzch._inputs._ids import Ids
from jzch._inputs._padding import padding_for
from jzch._ops import _read
from jzch._ops._sparse_grad import SparseGrad, merge_tokens, sparse_grad
from jzch._storage._readable import Readable, check_readable
from jzch._storage._table import Table, check_table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Query:
    ids: Ids | Bags
    combiner: str | None = dataclasses.field(metadata={"static": True})
    member: int = dataclasses.field(metadata={"static": True})


def lookup(
    table: Readable,
    ids: Ids | Bags,
    unseen: str = "init",
    dtype: DTypeLike | None = None,
    *,
    combiner: str | None = None,
    touch: bool = True,
) -> jax.Array:
    """Returns the vector of each id, or of each bag. It never changes the table.

    A missing id reads zeros and does not count in a mean, and an empty bag gives zeros.

    Args:
        table: The table, live or frozen.
        ids: From `jzch.ids`, of any shape, or from `jzch.bags`.
        unseen: What an id without a row reads: "init", its initial vector, or "zeros".
        dtype: Of the result; by default the table's. Pooling is in float32.
        combiner: "sum", "mean" or "sqrtn". Bags are summed by default; ids are pooled over their
            last axis only if one is given. "mean" divides the weighted sum by the number of ids,
            and "sqrtn" by its square root.
        touch: False suits negatives. The gradient then trains the ids that have a row, but it
            admits no id, raises no count, and saves no id from eviction.

    Returns:
        `[*ids.shape, features]`, less the pooled axis; or `[bags, features]`.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> print(jzch.lookup(table, jzch.ids([8, 9]), unseen="zeros"))
        [[3. 4.]
         [0. 0.]]
        >>> print(jzch.lookup(table, jzch.bags([[7, 8], []]), combiner="mean"))
        [[2. 3.]
         [0. 0.]]
    """
    table = check_readable(table, "jzch.lookup")
    ids = _batch.check_request(ids, combiner, "jzch.lookup")
    if isinstance(unseen, str) and unseen in COMBINERS:
        raise ValueError(f"Name the combiner, as in lookup(table, bags, combiner={unseen!r}).")
    member = table._spec.member("jzch.lookup")

    def read(ids: Ids | Bags) -> jax.Array:
        return lookup_all(table, [Query(ids, combiner, member)], unseen, dtype, touch)[0]

    return read(ids) if isinstance(ids, Bags) else _padded(read, table, ids, combiner is not None)


def lookup_all(
    table: Readable, queries: Sequence[Query], unseen: str, dtype: DTypeLike | None, touch: bool
) -> list[jax.Array]:
    """Answers several queries of one stack with one read."""
    _checks.choice("unseen", unseen, ("init", "zeros"))
    dtype = table.dtype if dtype is None else jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating type, but is {dtype}.")
    return pool(table, queries, unseen, dtype, "touch" if _checks.flag("touch", touch) else "train")


def locate(table: Readable, ids: Ids) -> jax.Array:
    """Returns the row of each id, in [0, table.rows), or -1 where it has none.

    An id keeps its row until it is evicted or removed.

    Args:
        table: The table, live or frozen.
        ids: From `jzch.ids`, of any shape.

    Returns:
        int32, of the ids' shape.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> rows = jzch.locate(table, jzch.ids([8, 9]))
        >>> print(rows[0] >= 0, rows[1])
        True -1
    """
    table = check_readable(table, "jzch.locate")
    rows = table.rows if isinstance(table, Table) else table.capacity
    if not is_symbolic(rows) and rows >= 2**31:
        raise ValueError(f"jzch.locate gives int32 rows, but this table has {rows:,}.")
    return read_scalars(table, ids, "rows", "jzch.locate")


def read_scalars(table: Readable, ids: Ids, mode: _read.Mode, caller: str) -> jax.Array:
    read = functools.partial(_scalars, table, mode, table._spec.member(caller))
    return _padded(read, table, _ids.check_ids(ids, caller))


def lookup_grad(
    table: Table,
    ids: Ids | Bags,
    cotangent: ArrayLike,
    combiner: str | None = None,
    *,
    touch: bool = True,
) -> SparseGrad:
    """Returns the table's gradient, given the gradient of `lookup(table, ids, combiner=combiner)`.

    This is the two-stage form of `jzch.value_and_grad`: look up, differentiate the rest of the
    model with `jax.grad`, and pass the embeddings' gradient here.

    Args:
        table, ids, combiner, touch: As they were given to `jzch.lookup`.
        cotangent: Of the shape of the lookup's result. It is taken as float32.

    Returns:
        A `SparseGrad`.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> grad = jzch.lookup_grad(table, jzch.ids([7, 7]), [[1, 2], [3, 4]])
        >>> jzch.items(grad)
        (array([7], dtype=uint64), array([[4., 6.]], dtype=float32))
    """
    table = check_table(table, "jzch.lookup_grad")
    ids = _batch.check_request(ids, combiner, "jzch.lookup_grad")
    batch, shape, factors = _batch.request(ids, combiner, table._spec.member("jzch.lookup_grad"))
    values = jnp.asarray(cotangent, jnp.float32)
    if values.shape != (*shape, table.features):
        raise ValueError(
            f"The cotangent must have the lookup's shape, {(*shape, table.features)}, but has "
            f"{values.shape}. Give lookup_grad the same ids and combiner as the lookup."
        )
    # XLA merges this read with the caller's own, so the update is ordered after that one even if
    # the cotangent does not depend on it.
    if _checks.is_concrete(table):
        hints, tokens = _batch.no_hints(batch), []
    else:
        found = _read.read(table, [batch], [shape], "init")
        hints, tokens = found.hints[0], [found.token]
    kind = Part if _checks.flag("touch", touch) else Untouched
    part = kind(values if factors is None else values * factors, batch, hints)
    return sparse_grad([part], merge_tokens(tokens), table._spec, table.features)


def _padded(
    read: Callable[[Ids], jax.Array], table: Readable, ids: Ids, pooled: bool = False
) -> jax.Array:
    padding = padding_for(ids, table.index, pooled=pooled)
    return padding.cut(read(padding.add(ids))) if padding else read(ids)


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def pool(
    table: Readable, queries: Sequence[Query], mode: _read.Mode, dtype: Any, use: _read.Use
) -> list[jax.Array]:
    asked = zip(*((query.ids, query.combiner, query.member) for query in queries), strict=True)
    if len(queries) == 1 or _mesh.shards_of(table._spec.axes, table.index, queries):
        requests = list(map(_batch.request, *asked))
    else:
        requests = _batch.requests(*asked)
    batches, shapes, factors = zip(*requests, strict=True)
    pairs = zip(_read.read(table, batches, shapes, mode, use).outputs, factors, strict=True)
    return [(sums if factor is None else sums * factor).astype(dtype) for sums, factor in pairs]


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _scalars(table: Readable, mode: _read.Mode, member: int, ids: Ids) -> jax.Array:
    batch, shape, _ = _batch.request(ids, None, member)
    return _read.read(table, [batch], [shape], mode).outputs[0]
