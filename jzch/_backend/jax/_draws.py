"""Turns random numbers into held ids, each as likely as any other. It serves every backend.

A number picks a rank among all the table's ids, and so a segment. If that segment has free rows
among its used ones, rows are tried at random until one is held, or, if few are, counted. The ids
therefore follow from the numbers and the rows, on any mesh.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend.jax._blocks import get, once
from jzch._backend.jax._hash import GOLDEN, Wide, mix64, scale, u32
from jzch._backend.jax._holdings import Address, Holdings
from jzch._backend.jax._reads import token_after
from jzch._base import _loops
from jzch._base._contract import Coding, FrozenArrays, Picked, TableArrays

_SPARSEST = 32  # A segment with one held row in so many is still tried at random.
_TRIES = 64 * _SPARSEST  # Only a corrupt table needs as many.
_BLOCK = 1 << 16

# Gives the sizes of the whole table's segments from a device's own, and where those start in them.
Gather = Callable[[jax.Array], tuple[jax.Array, jax.Array | int]]


def draw(
    arrays: TableArrays | FrozenArrays,
    words: jax.Array,
    member: int,
    coding: Coding | None,
    gather: Gather = lambda sizes: (sizes, 0),
) -> Picked:
    """An id for each of [n, 2] random words. It is missing if another device has it.

    A cache or a faulted table gives id 0 at NaN, as a search does.
    """
    holdings, random = Holdings(arrays, coding, member), Wide(*words.T)
    sizes, first = gather(holdings.sizes)
    segment, rank, total = _pick(sizes.astype(u32), random)
    segment -= first
    here = (segment >= 0) & (segment < len(holdings.sizes))
    row = get(holdings.starts, segment) + rank
    if coding is None:
        row = _skip_free_rows(holdings, Address(segment, row), here, random)
    place = Address(segment, row)
    here &= holdings.is_held(place)
    low, high = once([jnp.where(here, word, 0) for word in holdings.ids(place)])
    count = total.high.astype(np.float32) * 2.0**32 + total.low.astype(np.float32)
    log_q = jnp.where(holdings.whole, 0 - jnp.log(jnp.maximum(count, 1)), np.nan)
    return Picked(
        jnp.broadcast_to(log_q, here.shape), low, high, here | ~holdings.whole, token_after(low)
    )


def _pick(sizes: jax.Array, random: Wide) -> tuple[jax.Array, jax.Array, Wide]:
    """The segment of each number's rank, its rank there, and the sum of the sizes."""
    low = jnp.cumsum(sizes, dtype=u32)
    high = jnp.cumsum(low < sizes, dtype=u32)
    total = Wide(low[-1], high[-1])
    rank = once(_below(total, random))

    def ends_before(at: jax.Array) -> jax.Array:
        return (high[at] < rank.high) | (high[at] == rank.high) & (low[at] <= rank.low)

    segment = once(_loops.bisect(len(sizes), ends_before, rank.low))
    return segment, (rank.low - get(low - sizes, segment)).astype(np.int32), total


def _below(limit: Wide, random: Wide) -> Wide:
    """The upper half of their product. 32 random bits would favour some ids of a large table."""

    def times(a: jax.Array, b: jax.Array) -> Wide:
        return Wide(a * b, scale(a, b))

    first = times(random.high, limit.low) + Wide(scale(random.low, limit.low), u32(0))
    second = times(random.low, limit.high) + Wide(first.low, u32(0))
    return times(random.high, limit.high) + Wide(first.high, u32(0)) + Wide(second.high, u32(0))


def _skip_free_rows(holdings: Holdings, place: Address, here: jax.Array, random: Wide) -> jax.Array:
    """Takes each id's rank in its segment as `place.row`, and returns its row."""
    segment, rank = place
    size, length = (get(each, segment) for each in (holdings.sizes, holdings.lengths))
    worth_trying = size > length // _SPARSEST
    State = tuple[jax.Array, Wide, jax.Array, jax.Array]

    def attempt(state: State) -> State:
        tries, random, row, open_ = state
        random += GOLDEN
        guess = _below(Wide(length.astype(u32), u32(0)), mix64(random)).low.astype(np.int32)
        hit = open_ & worth_trying & holdings.is_held(Address(segment, guess))
        return tries + 1, random, jnp.where(hit, guess, row), open_ & ~hit

    *_, row, open_ = lax.while_loop(
        lambda state: (state[0] < _TRIES) & (state[3] & worth_trying).any(),
        attempt,
        (jnp.int32(0), random, rank, here & (size < length)),
    )
    rank += get(jnp.cumsum(holdings.sizes, dtype=np.int32) - holdings.sizes, segment)

    def count(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        before, row = state
        block, held = holdings.block(index, _BLOCK)
        seen = before + jnp.cumsum(held, dtype=np.int32)
        inside = open_ & (rank >= before) & (rank < seen[-1])
        return seen[-1], jnp.where(inside, get(block.row, _loops.search(seen, rank + 1)), row)

    blocks = jnp.where(open_.any(), holdings.blocks(_BLOCK), 0)
    return _loops.repeat(blocks, count, (jnp.int32(0), row))[1]
