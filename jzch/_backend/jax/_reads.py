"""The kernels that read a live table: a lookup fused with pooling, and `locate`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jzch._backend.jax import _index
from jzch._backend.jax._blocks import BlockIndices, BlockSizes, for_each, get, once, zero_after
from jzch._backend.jax._groups import in_bags
from jzch._backend.jax._hash import Routed, route
from jzch._backend.jax._sums import Sums
from jzch._backend.jax._vectors import gathered, initial
from jzch._base import _moves
from jzch._base._contract import Batch, Located, Pooled, TableArrays, bag_ids_of
from jzch._base._format import HELD, Head, has_fault, learns


def route_to(arrays: TableArrays, batch: Batch) -> Routed:
    return route(arrays.layout[0], arrays.heads[0, Head.POSITION], len(arrays.heads), batch)


def locate(arrays: TableArrays, batch: Batch, for_fetch: bool, sizes: BlockSizes) -> Located:
    ids = route_to(arrays, batch)
    found = _index.find(arrays, ids, sizes)
    rows = ids.segment * arrays.slots.shape[1] + found.row
    if for_fetch:
        rows = jnp.where(found.row >= 0, rows, -2 - ids.segment)
    else:
        rows = jnp.where(found.score >= HELD, rows, -1)
        rows = jnp.where((ids.segment >= 0) & has_fault(arrays.heads, arrays.layout[0]), -2, rows)
    return Located(rows, token_after(rows))


class Sources(NamedTuple):
    """What each entry reads.

    Attributes:
        row: The entry's row within its segment, or -1 if it has no stored vector.
        unknown: Whether the entry reads NaN.
        vectors: Gives the float32 vectors at some segments and rows.
        layouts, dtype: A row of `layout`, and the type that initial vectors are rounded to.
    """

    ids: Routed
    row: jax.Array
    unknown: jax.Array
    vectors: Callable[[jax.Array, jax.Array], jax.Array]
    layouts: jax.Array
    dtype: Any


def lookup(
    arrays: TableArrays, batch: Batch, bags: int, unseen_zeros: bool, sizes: BlockSizes
) -> Pooled:
    ids = route_to(arrays, in_bags(batch, bags))
    found = _index.find(arrays, ids, sizes)
    faulted = has_fault(arrays.heads, arrays.layout[0])
    held, present = (found.score >= HELD) & ~faulted, ids.segment >= 0
    # If a cache has no row for an id, it cannot know whether its store has that id.
    unknown = present & (faulted | (found.row < 0) & (arrays.heads[0, Head.TIER] != 0))

    vectors = functools.partial(vectors_at, arrays.weights, sizes)
    row = jnp.where(held, found.row, -1)
    if not unseen_zeros:
        reads_learned = present & ~held & ~unknown & learns(arrays.layout[0])
        row = jnp.where(reads_learned, arrays.slots.shape[1] - 1, row)
    sources = Sources(ids, row, unknown, vectors, arrays.layout[0], arrays.weights.dtype)
    sums = pool(sources, batch, bags, arrays.features, unseen_zeros, sizes)
    sums, hints = once((sums, jnp.where(held, ids.segment * arrays.slots.shape[1] + found.row, -1)))
    return Pooled(sums, hints, token_after(sums))


def vectors_at(
    weights: jax.Array, sizes: BlockSizes, segment: jax.Array, row: jax.Array
) -> jax.Array:
    if _moves.in_host_memory(weights):
        return (sizes.from_host or _moves).take(weights, segment, row).astype(jnp.float32)
    if sizes.on_cpu and weights.dtype != jnp.float32:
        # Without the barrier, XLA converts the whole table to float32 before the loop.
        weights, row = once((weights, row))
    return gathered(get(weights, segment, row).astype(jnp.float32), segment, sizes)


def pool(
    sources: Sources, batch: Batch, bags: int, width: int, unseen_zeros: bool, sizes: BlockSizes
) -> jax.Array:
    present = sources.ids.segment >= 0
    unseen = present & (sources.row < 0) & ~sources.unknown

    def terms(block: BlockIndices) -> jax.Array:
        own, row, lost = once(block.of((sources.ids, sources.row, sources.unknown)))
        filler = jnp.where(lost, jnp.nan, 0)[:, None]
        vectors = jnp.where(row[:, None] < 0, filler, sources.vectors(own.segment, row))

        def start(vectors: jax.Array, new: BlockIndices) -> jax.Array:
            table_ids, hashes = new.of((own.table_ids, own.hash))
            made = initial(sources.layouts, table_ids, hashes, width, sources.dtype)
            return new.store(vectors, made.astype(jnp.float32))

        if not unseen_zeros:
            vectors = for_each(
                block.live & block.of(unseen), sizes.new_rows(width), start, vectors, sizes
            )
        if batch.scales is None:
            return vectors
        has_term = present & ~unseen if unseen_zeros else present
        return jnp.where(block.of(has_term)[:, None], vectors * block.of(batch.scales)[:, None], 0)

    if batch.bag_ids is None and batch.low.size == bags:
        return terms(BlockIndices(jnp.arange(bags, dtype=jnp.int32), present))
    longest = batch.low.size // bags if batch.bag_ids is None else None
    return Sums(terms, bag_ids_of(batch, bags), present, bags, width, sizes, longest)(0, bags)


def token_after(result: jax.Array) -> jax.Array:
    return jnp.broadcast_to(zero_after(result), (2,))
