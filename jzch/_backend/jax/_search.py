"""The best held ids by inner product: a matrix product for each block of rows, and a merge.

A product's shape follows the queries alone, so a row gets the same score on any mesh.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend.jax._blocks import Pace, at, get, once
from jzch._backend.jax._groups import in_bags
from jzch._backend.jax._holdings import Holdings
from jzch._backend.jax._reads import token_after
from jzch._base import _loops
from jzch._base._contract import Batch, Coding, FrozenArrays, Picked, TableArrays, owners_of
from jzch._base._symbols import at_least_one, is_symbolic

f32, u32 = np.float32, np.uint32
_NO_TOKEN = np.zeros(2, u32)


def search(
    arrays: TableArrays | FrozenArrays,
    queries: jax.Array,
    excluded: Batch,
    deal: jax.Array,
    coding: Coding | None,
    member: int,
    k: int,
    pace: Pace,
) -> Picked:
    count, width = queries.shape
    holdings, size = Holdings(arrays, coding, member), _block_size(count, width, k, pace)
    owners = owners_of(excluded, at_least_one(count))
    numbers = holdings.numbers(in_bags(excluded, at_least_one(count)), pace)

    first, ways = deal.astype(np.int32)

    def merge_block(turn: jax.Array, best: Picked) -> Picked:
        index = first + turn * ways
        place, held = holdings.block(index, size)
        low, high = once(holdings.ids(place))
        vectors = once(holdings.vectors(place, pace))
        scores = jnp.matmul(queries, vectors.T, precision=lax.Precision.HIGHEST)
        keys = jnp.where(held, _keys(scores), -np.inf)
        keys = at(keys, numbers // size == index, owners, numbers % size).set(-np.inf)
        columns = _best_columns(keys, low, high, k)
        scores, keys = (jnp.take_along_axis(each, columns, 1) for each in (scores, keys))
        new = (scores, get(low, columns), get(high, columns), keys > -np.inf)
        both = (jnp.concatenate(pair, 1) for pair in zip(best[:-1], new, strict=True))
        return best_of(Picked._make([*both, best.token]), k)

    words = jnp.zeros((count, k), u32)
    best = Picked(jnp.full((count, k), -np.inf, f32), words, words, words != 0, _NO_TOKEN)  # type: ignore[arg-type]
    best = once(
        _loops.repeat((holdings.blocks(size) - first + ways - 1) // ways, merge_block, best)
    )
    scores = jnp.where(holdings.whole, best.numbers, np.nan)
    return Picked(scores, best.low, best.high, best.present | ~holdings.whole, token_after(scores))


def best_of(chosen: Picked, k: int) -> Picked:
    """The first k along the last axis, in the order of a search."""
    scores = jnp.where(chosen.numbers == 0, 0, chosen.numbers)
    ranks = jnp.where(jnp.isnan(scores), 0, _flip(scores.view(u32)))
    keys = (jnp.where(chosen.present, ranks, ~u32(0)), chosen.high, chosen.low)
    ranks, high, low = (each[..., :k] for each in lax.sort(keys, num_keys=3, is_stable=False))
    present = ranks != ~u32(0)
    scores = jnp.where(present, _flip(ranks).view(f32), -np.inf)
    return Picked(scores, low * present, high * present, present, chosen.token)


def _flip(bits: jax.Array) -> jax.Array:
    """Between a float's bits and a word that rises as the float falls."""
    return jnp.where(bits >> 31 != 0, bits, bits ^ u32(2**31 - 1))


def _block_size(count: int, width: int, k: int, pace: Pace) -> int:
    widest = max(width, 256 if is_symbolic(count) else count)
    size = max(min(4 * pace.ids, 32 * pace.numbers // widest), 256, k + 1)
    return 1 << (size - 1).bit_length()


def _keys(scores: jax.Array) -> jax.Array:
    """Floats in the same order, which is all that `top_k` is quick on, with -inf left unused."""
    largest = np.finfo(f32).max
    finite = jnp.where(scores == 0, 0, jnp.clip(scores, -largest, largest))
    return jnp.where(jnp.isnan(scores), np.inf, finite)


def _best_columns(keys: jax.Array, low: jax.Array, high: jax.Array, k: int) -> jax.Array:
    """`top_k` prefers the earlier of equals, so a tie for the last place needs the ids sorted."""
    # Once it has merged a slice into `top_k`, XLA sorts whole rows. A joint barrier crashes it.
    values, columns = map(once, lax.top_k(keys, k + 1))

    def by_id() -> jax.Array:
        *_, order = lax.sort((high, low, jnp.arange(len(low), dtype=np.int32)), num_keys=2)
        return get(order, lax.top_k(get(keys, slice(None), order), k)[1])

    tied = (values[:, k] == values[:, k - 1]) & (values[:, k] > -np.inf)
    return lax.cond(tied.any(), by_id, lambda: columns[:, :k])
