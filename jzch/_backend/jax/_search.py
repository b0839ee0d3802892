"""Finds the held ids of highest inner product, with a matrix product for each block of rows.

The best k rows of a block lie in the k groups whose own best rows come first. So a search picks k
groups, splits them and picks again, down to single rows, and only ever sorts short lists.

Each score is computed once, by a product whose shape depends only on the queries and the capacity.
So a row has the same score in every round of picking, and in a live table on any mesh.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend.jax._blocks import BlockSizes, at, get, once
from jzch._backend.jax._groups import in_bags
from jzch._backend.jax._ranking import LAST, Keys, best_groups
from jzch._backend.jax._reads import token_after
from jzch._backend.jax._table_rows import TableRows
from jzch._base import _loops
from jzch._base._buffers import next_power_of_two
from jzch._base._contract import Batch, Coding, FrozenArrays, Picked, TableArrays, bag_ids_of
from jzch._base._symbols import at_least_one, is_symbolic

f32, u32 = np.float32, np.uint32
_NO_TOKEN = np.zeros(2, u32)
_EXCLUDED = u32(0x7FA00000)  # The bits of a signalling NaN, which no arithmetic gives.


class _Block(NamedTuple):
    """The [queries, rows] scores of some rows, and whether each row is held, and its id."""

    scores: jax.Array  # float32 on a CPU, and elsewhere the same bits as uint32.
    held: jax.Array
    high: jax.Array
    low: jax.Array

    def keys(self, size: int, groups: jax.Array | None, queries: Any) -> Keys:
        """Returns these queries' keys, in groups of `size` consecutive rows.

        `groups` lists the groups of each query. With None, each query gets all the groups.
        """
        scores, *rows = (a.reshape(*a.shape[:-1], len(self.held) // size, size) for a in self)
        if groups is None:
            scores = get(scores, queries)
        else:
            groups, own = get(groups, queries), get(jnp.arange(groups.shape[0]), queries)
            scores, rows = get(scores, own[:, None], groups), [get(a, groups) for a in rows]
        held, high, low = (jnp.broadcast_to(each, scores.shape) for each in rows)
        return Keys.of(scores.view(f32), held & (scores.view(u32) != _EXCLUDED), high, low)


def search(
    arrays: TableArrays | FrozenArrays,
    queries: jax.Array,
    excluded: Batch,
    partition: jax.Array,
    coding: Coding | None,
    table_index: int,
    k: int,
    capacity: int | None,
    sizes: BlockSizes,
) -> Picked:
    count, width = queries.shape
    table_rows = TableRows(arrays, coding, table_index)
    size = _block_size(count, width, k, capacity, sizes)
    bag_ids = bag_ids_of(excluded, at_least_one(count))
    numbers = table_rows.numbers(in_bags(excluded, at_least_one(count)), sizes)

    first, ways = partition.astype(np.int32)

    def merge_block(turn: jax.Array, best: Keys) -> Keys:
        index = first + turn * ways
        place, held = table_rows.block(index, size)
        low, high = table_rows.ids(place)
        scores = _scores(queries, table_rows.vectors(place, sizes), sizes)
        # An accelerator may change a NaN that it moves as a float. A CPU would copy the scores.
        scores = scores if sizes.on_cpu else scores.view(u32)
        mark = lax.bitcast_convert_type(_EXCLUDED, scores.dtype)
        scores = at(scores, numbers // size == index, bag_ids, numbers % size).set(mark)
        return _merge(best, once(_Block(scores, held, high, low)), sizes)

    turns = (table_rows.blocks(size) - first + ways - 1) // ways
    keys = _loops.repeat(turns, merge_block, Keys(*[jnp.full((count, k), LAST)] * 3))
    best = once(keys.first(k, _NO_TOKEN))  # type: ignore[arg-type]
    scores = jnp.where(table_rows.is_complete, best.numbers, np.nan)
    return Picked(
        scores, best.low, best.high, best.present | ~table_rows.is_complete, token_after(scores)
    )


def _scores(queries: jax.Array, vectors: jax.Array, sizes: BlockSizes) -> jax.Array:
    if _reads_in_place(queries.shape[0], sizes):
        return jnp.sum(vectors * queries, axis=1)[None]
    return jnp.matmul(queries, once(vectors).T, precision=lax.Precision.HIGHEST)


def _reads_in_place(count: int, sizes: BlockSizes) -> bool:
    """On a GPU, the kernel that sums one query's products can also fetch and decode the rows."""
    return count == 1 and not sizes.on_cpu


def _merge(best: Keys, block: _Block, sizes: BlockSizes) -> Keys:
    """The best k of the rows so far and those of the block, in any order."""
    (count, k), limit = best.rank.shape, best.rank.max(1)
    groups = None
    for size, smaller in itertools.pairwise(_group_sizes(len(block.held), k, sizes)):
        places = best_groups(functools.partial(block.keys, size, groups), k, limit, sizes)
        picked = places if groups is None else _take(groups, places)
        parts = size // smaller
        groups = once((picked[..., None] * parts + jnp.arange(parts)).reshape(count, k * parts))
    rows = block.keys(1, groups, slice(None))
    both = jax.tree.map(lambda old, new: jnp.concatenate([old[..., None], new], 1), best, rows)
    places = best_groups(lambda own: jax.tree.map(lambda a: get(a, own), both), k, limit, sizes)
    return Keys(*(_take(each[..., 0], places) for each in both))


def _take(array: jax.Array, places: jax.Array) -> jax.Array:
    return get(array, jnp.arange(array.shape[0])[:, None], places)


def _block_size(count: int, width: int, k: int, capacity: int | None, sizes: BlockSizes) -> int:
    """How many rows to score at a time. Their vectors, and their scores, stay within a bound."""
    if sizes.on_cpu:
        rows, numbers = 16 * sizes.ids, 64 * sizes.numbers
    elif _reads_in_place(count, sizes):
        rows, numbers = 32 * sizes.ids, 32 * sizes.numbers
    else:
        rows, numbers = 8 * sizes.ids, 16 * sizes.numbers
    widest = max(width, 512 if is_symbolic(count) else count)
    rows = min(rows, numbers // next_power_of_two(widest), capacity or rows)
    return next_power_of_two(max(rows, 256, k + 1))


def _group_sizes(rows: int, k: int, sizes: BlockSizes) -> list[int]:
    """Returns each round's group size, down to 1. A round picks k of at most `longest` groups."""
    longest = max(1024, 8 * next_power_of_two(k))
    groups = [max(rows // longest, 1)]
    while groups[-1] > 1:
        groups.append(max(groups[-1] * next_power_of_two(k) // longest, 1))
    return groups
