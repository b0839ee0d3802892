"""Orders search results: NaN, then descending scores with ties by id, then rows left out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend.jax._blocks import BlockIndices, BlockSizes, for_each, once
from jzch._base._contract import Picked

f32, u32 = np.float32, np.uint32
LAST = ~u32(0)  # The rank of a row that is left out.


class Keys(NamedTuple):
    """The keys that rows are sorted by, in ascending order: a score's rank, and then the id."""

    rank: jax.Array
    high: jax.Array
    low: jax.Array

    @classmethod
    def of(cls, scores: jax.Array, present: jax.Array, high: jax.Array, low: jax.Array) -> "Keys":
        bits = jnp.where(scores == 0, 0, scores.view(u32))
        rank = jnp.where(present, jnp.where(jnp.isnan(scores), 0, _flip(bits)), LAST)
        return cls(*jnp.broadcast_arrays(rank, high, low))

    def least(self) -> "Keys":
        """Returns the least key along the last axis."""
        least: Keys = lax.reduce(self, Keys(LAST, LAST, LAST), _earlier, [self.rank.ndim - 1])  # type: ignore[arg-type]
        return least

    def first(self, k: int, token: jax.Array) -> Picked:
        """Returns the k least keys along the last axis, in order, as scores and ids."""
        rank, high, low = (each[..., :k] for each in lax.sort([*self], num_keys=3, is_stable=False))
        present = rank != LAST
        scores = jnp.where(present, _flip(rank).view(f32), -np.inf)
        return Picked(scores, low * present, high * present, present, token)


def best_of(chosen: Picked, k: int) -> Picked:
    """Returns the best k results along the last axis, in the order of a search."""
    return Keys.of(chosen.numbers, chosen.present, chosen.high, chosen.low).first(k, chosen.token)


def best_groups(
    keys_of: Callable[[Any], Keys], k: int, limit: jax.Array, sizes: BlockSizes
) -> jax.Array:
    """For each query, the places of the k groups whose best rows come first, in any order.

    Args:
        keys_of: Takes an index of the queries, and gives keys as [queries, groups, rows].
            There must be more than k groups.
        limit: For each query, a rank past which it does not matter which groups are taken.
    """

    def by_sorting(queries: Any) -> jax.Array:
        keys = keys_of(queries).least()
        places = lax.broadcasted_iota(np.int32, keys.rank.shape, 1)
        return lax.sort([*keys, places], num_keys=3, is_stable=False)[-1][:, :k]

    if not sizes.on_cpu:
        return by_sorting(slice(None))

    # A CPU sorts slowly. Its `top_k` is quick on floats, and right unless the last place is tied.
    rank = keys_of(slice(None)).rank.min(-1)
    floats = jnp.nan_to_num(_flip(rank).view(f32), nan=np.finfo(f32).max)
    floats = jnp.where((rank <= limit[:, None]) & (rank != LAST), floats, -np.inf)
    # Without barriers, XLA merges the slices below into `top_k` and then sorts whole rows. Each
    # result has its own barrier, since one barrier around both crashes XLA.
    values, places = map(once, lax.top_k(floats, k + 1))
    tied = (values[:, k] == values[:, k - 1]) & (values[:, k] > -np.inf)

    def break_ties(places: jax.Array, queries: BlockIndices) -> jax.Array:
        return queries.store(places, by_sorting(queries.places))

    return for_each(tied, 2, break_ties, places[:, :k], sizes)


def _earlier(a: Keys, b: Keys) -> Keys:
    lower_id = (a.high < b.high) | (a.high == b.high) & (a.low < b.low)
    before = (a.rank < b.rank) | (a.rank == b.rank) & lower_id
    return Keys(*(lax.select(before, *pair) for pair in zip(a, b, strict=True)))


def _flip(bits: jax.Array) -> jax.Array:
    """Maps a float's bits to a word that rises as the float falls. It is its own inverse."""
    return jnp.where(bits >> 31 != 0, bits, bits ^ u32(2**31 - 1))
