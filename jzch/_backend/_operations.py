"""A function for each kernel, which specifies what it does on every backend."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jzch._backend._dispatch import dispatch
from jzch._base._contract import (
    Batch,
    Coding,
    FrozenArrays,
    Located,
    Merged,
    Picked,
    Pooled,
    Span,
    TableAndState,
    TableArrays,
    Write,
    check_size,
)
from jzch._base._format import (
    Head,
    Layout,
    Operation,
    Phase,
)
from jzch._base._rules import PerRow


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Like `jnp.zeros`, but a large array in host memory may get huge pages."""
    return dispatch("zeros", (), shape=tuple(shape), dtype=jnp.dtype(dtype))


def take_rows(array: jax.Array, places: jax.Array) -> jax.Array:
    """The rows with these flat numbers, which are all in range, as [n, width] in device memory.

    The array is a table's weights or an optimizer's rows, in device or host memory.
    """
    return dispatch("take_rows", (array, *jnp.divmod(places, array.shape[1])))


def put_rows(array: jax.Array, places: jax.Array, block: jax.Array) -> jax.Array:
    """Writes a block to the rows with these flat numbers, in place. It skips negative numbers."""
    return dispatch("put_rows", (array, *jnp.divmod(places, array.shape[1]), block))


def lookup(
    arrays: TableArrays, batch: Batch, bags: int, unseen_zeros: bool, alone: bool = True
) -> Pooled:
    """Sums the scaled vectors of each bag.

    `alone` says that the device is not part of a mesh. Only then may the kernel raise an error,
    since the other devices of a mesh would wait for it forever.
    """
    check_size(batch)
    return dispatch("lookup", (arrays, batch), bags=bags, unseen_zeros=unseen_zeros, alone=alone)


def lookup_frozen(
    arrays: FrozenArrays,
    batch: Batch,
    bags: int,
    unseen_zeros: bool,
    coding: Coding,
    portable: bool,
) -> Pooled:
    """Like `lookup`, for a frozen table. `portable` picks the JAX backend on any platform."""
    check_size(batch)
    keywords = {"coding": coding, "bags": bags, "unseen_zeros": unseen_zeros}
    return dispatch("lookup_frozen", (arrays, batch), portable=portable, **keywords)


def lookup_side_by_side(
    arrays: TableArrays | FrozenArrays,
    batch: Batch,
    spans: Sequence[Span],
    bags: int,
    dtype: DTypeLike,
    unseen_zeros: bool,
    coding: Coding | None,
    portable: bool,
) -> Pooled:
    """Like `lookup` on a shard of a mesh, for several features that each have `bags` bags.

    The sums are rounded to `dtype`. Bag b of feature f is row `b * len(spans) + f` of the result.
    """
    check_size(batch)
    shape = {"spans": tuple(spans), "bags": bags, "dtype": jnp.dtype(dtype)}
    keywords = {"coding": coding, "unseen_zeros": unseen_zeros, **shape}
    return dispatch("lookup_side_by_side", (arrays, batch), portable=portable, **keywords)


def locate(arrays: TableArrays, batch: Batch, for_fetch: bool = False) -> Located:
    """Finds each entry's row on this device, or -1. A table with a fault gives -2.

    With `for_fetch`, reserved rows are found too, and an id of segment s with no row gives -2 - s.
    """
    check_size(batch)
    return dispatch("locate", (arrays, batch), for_fetch=for_fetch)


def search(
    arrays: TableArrays | FrozenArrays,
    queries: jax.Array,
    excluded: Batch,
    partition: jax.Array,
    table_index: int,
    k: int,
    capacity: int | None,
    alone: bool,
    coding: Coding | None,
    portable: bool,
) -> Picked:
    """Finds one table's k best ids for each query, leaving out the query's bag in `excluded`.

    NaN scores come first, and then descending inner products, with ties going to the lower id. If
    there are fewer than k ids, the rest are missing ids with a score of -inf.

    `partition` is uint32 [part, parts]: the rows are divided into `parts`, of which this call
    searches one. `capacity`, if known, is the unsharded table's, and lets a small table use small
    blocks. A cache or a faulted table gives id 0 with a NaN score in every result, marked as
    present so that no mask hides it. A device that is `alone` may raise an error instead.
    """
    check_size(excluded)
    keywords = {
        "coding": coding,
        "table_index": table_index,
        "k": k,
        "capacity": capacity,
        "alone": alone,
    }
    return dispatch("search", (arrays, queries, excluded, partition), portable=portable, **keywords)


def merge(
    layouts: Any,
    segments: int,
    batch: Batch,
    values: jax.Array,
    width: int | None = None,
    portable: bool = False,
    sums: int | None = None,
) -> Merged:
    """Sums the scaled values of each distinct id. `layouts` is one segment's row of `layout`.

    `width` is the width of a vector, and defaults to `values.shape[1]`. See `Part` for wider ones.
    With `sums`, which is at most the batch's size, only that many distinct ids get a sum.
    """
    check_size(batch)
    width = values.shape[1] if width is None else width
    return dispatch(
        "merge", (layouts, batch, values), portable, segments=segments, width=width, sums=sums
    )


def write(
    operation: Operation, writes: Sequence[Write], after: Sequence[jax.Array] = ()
) -> list[TableAndState]:
    """Applies an operation to each distinct id of each stack's part, in place and in one call.

    `after` has the tokens of earlier reads. They make XLA run those reads first, without which it
    would copy the tables.
    """
    for each in writes:
        if each.part is not None:
            check_size(each.part.batch)
    if not any(isinstance(each.rule, PerRow) for each in writes):
        return dispatch("write", (list(writes), after), operation=operation)
    return [_write_per_row(operation, each, after) for each in writes]


def _write_per_row(operation: Operation, write: Write, after: Sequence[jax.Array]) -> TableAndState:
    """The kernels do the bookkeeping, and then the user's rule is applied to the rows."""
    stored, part, rule, control = write.stored, write.part, write.rule, write.control
    assert part is not None
    assert rule is not None
    bare = dataclasses.replace(
        write, part=part._replace(values=part.values[:, :0]), rule=PerRow(rule.number)
    )
    books = Operation.PREPARE if operation.only_trains else Operation.ADMIT
    if not operation.applies_rule or not part.batch.low.size:
        return dispatch("write", ([bare], after), operation=books)[0]
    # A merge counts segments from zero, and this shard's may start later.
    layouts = (
        stored.arrays.layout[0].at[:, Layout.FIRST].add(-stored.arrays.heads[0, Head.POSITION])
    )
    ids = merge(layouts, len(stored.arrays.heads), part.batch, part.values, stored.arrays.features)
    (stored,) = dispatch("write", ([bare], after), operation=books)
    # After a write that was refused, no id has a row to locate.
    rows, _ = locate(stored.arrays, Batch(ids.low, ids.high, ids.table_ids))
    applies = control.phases & int(Phase.APPLY) != 0
    rows = jnp.where(applies & (rows >= 0), rows - ids.segments * stored.arrays.slots.shape[1], -1)
    return dispatch("apply_rule", (stored, control, ids, rows), rule=rule)[0]
