"""Reading a table, and the explicit gradient of a read."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jzch._base import _checks, _memory, _mesh
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import Batch, Part, Untouched
from jzch._base._notes import Notes
from jzch._base._symbols import is_symbolic
from jzch._inputs import _batch, _ids, _padding
from jzch._inputs._bags import Bags
from jzch._inputs._batch import COMBINERS, Input
from jzch._inputs._feature_batch import FeatureBatch
from jzch._inputs._ids import Ids
from jzch._ops import _cotangents, _fused, _hints, _mesh_lookup, _queries, _read
from jzch._ops._queries import Query, answer, pool
from jzch._ops._sparse_grad import SparseGrad, merge_tokens, sparse_grad
from jzch._ops._untrained import refuse_in_keras_step
from jzch._storage._heads import check_for_fault
from jzch._storage._readable import Readable, check_readable
from jzch._storage._table import Table, check_table

# Maps a table's `index` array to the dtype of its last lookup, which `lookup_grad` repeats.
_dtypes_read = Notes[Any]()


def lookup(
    table: Readable,
    ids: Ids | Bags,
    unseen: str = "init",
    dtype: DTypeLike | None = None,
    *,
    combiner: str | None = None,
    pooled: bool = True,
    touch: bool = True,
) -> jax.Array:
    """Returns the vector of each id, or of each bag. It never changes the table.

    A missing id reads zeros and does not count in a mean, and an empty bag gives zeros.

    Args:
        table: The table, live or frozen.
        ids: From `jzch.ids`, of any shape, or from `jzch.bags`.
        unseen: What an id without a row reads: "init", its initial vector, or "zeros".
        dtype: The dtype of the result, by default the table's. Pooling is in float32.
        combiner: "sum", "mean" or "sqrtn". Bags are summed by default; ids are pooled over their
            last axis only if one is given. "mean" divides the weighted sum by the number of ids,
            and "sqrtn" by its square root.
        pooled: With False, bags give a vector for each entry, times its weight if it has one. Their
            padding reads zeros and gets no gradient. It cannot be given with a `combiner`.
        touch: Whether the update counts these ids as used. Pass False for sampled negatives. The
            gradient then still trains the ids that have a row, but it admits no new id, raises no
            count, and protects no id from eviction.

    Returns:
        `[*ids.shape, features]`, without the pooled axis if there is one. For bags, the shape is
        `[bags, features]`, or with `pooled=False`, `[entries, features]`.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> print(jzch.lookup(table, jzch.ids([8, 9]), unseen="zeros"))
        [[3. 4.]
         [0. 0.]]
        >>> print(jzch.lookup(table, jzch.bags([[7, 8], []]), combiner="mean"))
        [[2. 3.]
         [0. 0.]]
        >>> print(jzch.lookup(table, jzch.bags([[7, 8], []], pad_to=3), pooled=False))
        [[1. 2.]
         [3. 4.]
         [0. 0.]]
    """
    table = check_readable(table, "jzch.lookup")
    if isinstance(unseen, str) and unseen in COMBINERS:
        raise ValueError(f"Name the combiner, as in lookup(table, bags, combiner={unseen!r}).")
    table_index = table._spec.table_index("jzch.lookup")
    query = _queries.query(ids, combiner, table_index, "jzch.lookup", pooled=pooled, touch=touch)
    return lookup_all([table], [{"": query}], [""], unseen, dtype)[""]


def lookup_all(
    tables: Sequence[Readable],
    stacks: Sequence[Mapping[str, Query]],
    names: Sequence[str],
    unseen: str,
    dtype: DTypeLike | None,
    packed: FeatureBatch | None = None,
    concatenate: bool = False,
) -> Any:
    """Returns each query's vectors in the order of `names`, as a dict or concatenated.

    A stack's queries of one `use` must be adjacent. `packed` is the batch that the queries' ids
    were taken from, if there is one.
    """
    mode: Any = _checks.choice("unseen", unseen, ("init", "zeros"))
    _checks.output_dtype(dtype)
    refuse_in_keras_step(tables)
    dtypes = [table.dtype if dtype is None else jnp.dtype(dtype) for table in tables]
    found: dict[str, jax.Array] = {}
    # Off a mesh, a stack is read once for each use, since each makes its own part of a gradient.
    homes, by_use = [], []
    for stack, queries in enumerate(stacks):
        for _, same_use in itertools.groupby(queries.items(), lambda pair: pair[1].use):
            homes.append(stack)
            by_use.append(dict(same_use))
    read, read_as = [tables[i] for i in homes], [dtypes[i] for i in homes]
    if planned := _fused.plan(read, by_use, names, read_as, mode, packed, concatenate):
        call, operands = planned
        if call.is_plain:
            _dtypes_read.add(tables[0].index, call.dtype)
        outputs = call(operands).outputs
        if call.arrangement.concatenated:
            return outputs[0].astype(dtypes[0])
        for column, output in zip(call.arrangement.columns, outputs, strict=True):
            found[column.name] = output.astype(read_as[column.descriptor.stack])
    elif shards := _mesh_lookup.shards_for(tables, stacks):
        _dtypes_read.add(tables[0].index, dtypes[0])
        asked = [[*queries.values()] for queries in stacks]
        answers = _mesh_lookup.look_up(shards, tables, asked, dtypes, mode)
        for queries, outputs in zip(stacks, answers, strict=True):
            found.update(zip(queries, outputs, strict=True))
    else:
        for table, queries, own in zip(read, by_use, read_as, strict=True):
            for alike in _mesh.by_variation(queries, table.index):
                use = queries[alike[0]].use
                outputs = _look_up_stack(table, [queries[name] for name in alike], mode, own, use)
                found.update(zip(alike, outputs, strict=True))
    if not concatenate:
        return {name: found[name] for name in names}
    with standard_promotion():
        return jnp.concatenate([found[name] for name in names], axis=-1)


def _look_up_stack(table: Readable, queries: Sequence[Query], *options: Any) -> list[jax.Array]:
    """Looks up several queries in one stack. They share one read, unless they are padded."""
    requests = [query.ids for query in queries]
    vectors = sum(math.prod(_batch.result_shape(query.ids, query.combiner)) for query in queries)
    numbers = vectors * table.features
    if _padding.can_pad(requests, table.index, numbers=numbers) and not _padding.is_usual(requests):
        return [_pool_padded(table, query, *options) for query in queries]
    if _padding.is_known_before_run(requests, table.index):
        asked = [
            _batch.request(_memory.on_host(q.ids), q.combiner, q.table_index, np) for q in queries
        ]
        return answer(table, asked, *options).outputs
    read = functools.partial(pool, table, queries, *options)
    if not _checks.is_concrete(table, queries) or _mesh.shards_of(table._spec.axes, table.index):
        return read()
    what = f"A lookup of {vectors:,} vectors of width {table.features:,}"
    sharding = getattr(table.index, "sharding", None)
    return _memory.within_memory(read, 4 * numbers, sharding, what, "Use smaller batches.")


def locate(table: Readable, ids: Ids) -> jax.Array:
    """Returns the row of each id, in [0, table.rows), or -1 where it has none.

    An id keeps its row until it is evicted or removed. Under `jit`, a table with a fault gives -2.

    Args:
        table: The table, live or frozen.
        ids: From `jzch.ids`, of any shape.

    Returns:
        An int32 array of the ids' shape.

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
    if isinstance(table, Table):
        check_for_fault(table)
    return read_scalars(table, ids, "rows", "jzch.locate")


def read_scalars(table: Readable, ids: Ids, mode: _read.Mode, caller: str) -> jax.Array:
    read = functools.partial(_scalars, table, mode, table._spec.table_index(caller))
    padding = _padding.padding_for(_ids.check_ids(ids, caller), table.index)
    return padding.cut(read(padding.add(ids))) if padding else read(ids)


def lookup_grad(
    table: Table,
    ids: Ids | Bags,
    cotangent: ArrayLike,
    combiner: str | None = None,
    *,
    pooled: bool = True,
    touch: bool = True,
) -> SparseGrad:
    """Returns the table's gradient, given the gradient of `lookup(table, ids, combiner=combiner)`.

    This is the two-stage form of `jzch.value_and_grad`: look up, differentiate the rest of the
    model with `jax.grad`, and pass the embeddings' gradient here.

    Args:
        table, ids, combiner, pooled, touch: The same arguments that were given to `jzch.lookup`.
        cotangent: The loss's gradient with respect to the lookup's result, with that result's
            shape.

    Returns:
        A `SparseGrad`.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> grad = jzch.lookup_grad(table, jzch.ids([7, 7]), [[1, 2], [3, 4]])
        >>> jzch.items(grad)
        (array([7], dtype=uint64), array([[4., 6.]], dtype=float32))
    """
    table = check_table(table, "jzch.lookup_grad")
    table_index = table._spec.table_index("jzch.lookup_grad")
    query = _queries.query(
        ids, combiner, table_index, "jzch.lookup_grad", pooled=pooled, touch=True
    )
    asked = query.ids
    shape = _batch.result_shape(asked, combiner)
    is_array = isinstance(cotangent, jax.Array | np.ndarray)
    values: Any = cotangent if is_array else jnp.asarray(cotangent, jnp.float32)
    if values.shape != (*shape, table.features):
        raise ValueError(
            f"The cotangent must have the lookup's shape, {(*shape, table.features)}, but has "
            f"{values.shape}. Give lookup_grad the same ids and combiner as the lookup, and "
            "pooled=False if that had it."
        )
    kind = Part if _checks.flag("touch", touch) else Untouched
    if _padding.can_pad([asked], table, asked, values, numbers=values.size):
        part = _part_on_host(kind, asked, combiner, table_index, values)
        return sparse_grad([part], merge_tokens([]), table._spec, table.features)
    batch, shape, factors = _batch.request(asked, combiner, table_index)
    dtype = jnp.bfloat16 if values.dtype == jnp.bfloat16 else jnp.float32
    values = jnp.asarray(values, dtype if factors is None else jnp.float32)
    # Under `jit`, the lookup is repeated below. XLA merges it with the caller's own lookup, so the
    # update is ordered after that lookup even if the cotangent does not depend on it.
    read_as = _dtypes_read.get(table.index)
    read_as = table.dtype if read_as is None else read_as
    if shards := _mesh_lookup.shards_for([table], query):
        part = kind(values if factors is None else values * factors, batch)
        return _on_mesh(shards, table, query, part, dtype, read_as)
    if _checks.is_concrete(table):
        hints, tokens = _batch.no_hints(batch), []
    elif planned := _fused.plan([table], [{"": query}], [""], [read_as], "init"):
        _, token, (rows,), _ = planned[0](planned[1])
        hints, tokens = rows.reshape(batch.low.shape), [token]
    else:
        found = _read.read(table, [batch], [shape], "init")
        hints, tokens = found.hints[0], [found.token]
    part = _cotangents.copied(kind(values if factors is None else values * factors, batch, hints))
    _hints.note_source(part, table.slots)
    return sparse_grad([part], merge_tokens(tokens), table._spec, table.features)


def _on_mesh(
    shards: _mesh.Shards, table: Table, query: Query, part: Part, dtype: Any, read_as: Any
) -> SparseGrad:
    """Builds a gradient whose values are sent to the shards in `dtype`.

    Under `jit` it repeats the caller's lookup, to get that lookup's token and hints.
    """
    source = _mesh_lookup.source_of(table, query, read_as)
    asked = [[part.batch]], [[part.values.shape[:-1]]], [[source]]
    call, operands = _mesh_lookup.plan(shards, [table], *asked, "init", [[query.use]])
    sources = [each._replace(bfloat16=dtype == jnp.bfloat16) for each in call.readings[0].sources]
    if _checks.is_concrete(table):
        return sparse_grad([part], merge_tokens([]), table._spec, table.features, sources)
    _, token, (received,) = dataclasses.replace(call, records=True)(operands)
    grad = sparse_grad([part], merge_tokens([token]), table._spec, table.features, sources)
    _hints.note_received(grad, received, table.slots)
    return grad


def read_padded(
    table: Readable, batches: Sequence[Batch], shapes: Sequence[_read.Shape], mode: _read.Mode
) -> _read.Read:
    """Like `_read.read`, but pads each batch and reads it separately."""
    outputs, hints, token = [], [], jnp.zeros(2, jnp.uint32)
    for batch, shape in zip(batches, shapes, strict=True):
        flat, bags, entries = _padding.padded_batch(batch, shape)
        found = _read.read(table, [flat], [(bags.length,)], mode)
        outputs.append(bags.cut(found.outputs[0]))
        hints.append(entries.cut(found.hints[0]))
        token |= found.token
    return _read.Read(outputs, hints, token)


def _part_on_host(
    kind: type[Part], ids: Input, combiner: str | None, table_index: int, cotangent: Any
) -> Part:
    """Builds a gradient's part with NumPy, so that a new batch size compiles nothing."""
    batch, _, factors = _batch.request(_memory.on_host(ids), combiner, table_index, np)
    with np.errstate(all="ignore"):
        values = np.asarray(_memory.on_host(cotangent), np.float32)
        values = values.copy() if factors is None else values * np.asarray(factors)
    part = kind(values, batch, np.full_like(batch.table_ids, -1))  # type: ignore[arg-type]
    placed: Part = jax.device_put(_padding.placed_like((ids, cotangent), part))
    return placed


def _pool_padded(table: Readable, query: Query, *options: Any) -> jax.Array:
    """Pads and reads one feature.

    If features were read together, each mix of their lengths would compile a new program.
    """
    ids, padding = _padding.padded_request(query.ids, query.combiner)
    # The index is traced, so that a stack's tables share programs.
    table_index = jax.device_put(np.int32(query.table_index))
    return padding.cut(_pool_one(table, ids, table_index, query.combiner, *options))


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6), inline=True)
def _pool_one(
    table: Readable, ids: Input, table_index: jax.Array, combiner: str | None, *options: Any
) -> jax.Array:
    _memory.make_room_for_a_program()
    return answer(table, [_batch.request(ids, combiner, table_index)], *options).outputs[0]


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _scalars(table: Readable, mode: _read.Mode, table_index: int, ids: Ids) -> jax.Array:
    batch, shape, _ = _batch.request(ids, None, table_index)
    return _read.read(table, [batch], [shape], mode).outputs[0]
