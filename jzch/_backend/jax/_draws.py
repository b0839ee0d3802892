"""Samples held ids uniformly, from given random numbers. Every backend uses this code.

A number picks a rank among all the table's ids, which determines a segment. If that segment has
free rows among its used ones, rows are tried at random until one is held. If few are held, the held
rows are counted up to the rank instead. The sample therefore depends only on the numbers and the
rows, and not on the mesh.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend.jax._blocks import at, compact, get, once
from jzch._backend.jax._hash import GOLDEN, U64, mix64, scale, u32
from jzch._backend.jax._reads import token_after
from jzch._backend.jax._table_rows import Address, TableRows
from jzch._base import _loops
from jzch._base._contract import Coding, FrozenArrays, Picked, TableArrays
from jzch._base._symbols import is_symbolic

_SPARSEST = 32  # Rows are tried at random if over one in this many is held.
_TRIES = 64 * _SPARSEST  # Only a corrupt table needs this many tries.
_BLOCK = 1 << 16
_LEAST_LANES, _DRAWS_A_LANE = 256, 64

# Takes the sizes of this device's segments. Returns the sizes of all the table's segments, and the
# index of this device's first segment among them.
Gather = Callable[[jax.Array], tuple[jax.Array, jax.Array | int]]


def draw(
    arrays: TableArrays | FrozenArrays,
    words: jax.Array,
    table_index: int,
    coding: Coding | None,
    gather: Gather = lambda segment_sizes: (segment_sizes, 0),
) -> Picked:
    """Samples an id for each row of the [n, 2] random `words`.

    An id that another device holds is marked as missing. A cache or a faulted table gives id 0 with
    NaN, as a search does.
    """
    table_rows, random = TableRows(arrays, coding, table_index), U64(*words.T)
    segment_sizes, first = gather(table_rows.sizes)
    segment, rank, total = _pick(segment_sizes.astype(u32), random)
    segment -= first
    here = (segment >= 0) & (segment < len(table_rows.sizes))
    row = get(table_rows.starts, segment) + rank
    if coding is None:
        row = _skip_free_rows(table_rows, Address(segment, row), here, random)
    place = Address(segment, row)
    here &= table_rows.is_held(place)
    low, high = once([jnp.where(here, word, 0) for word in table_rows.ids(place)])
    count = total.high.astype(np.float32) * 2.0**32 + total.low.astype(np.float32)
    log_q = jnp.where(table_rows.is_complete, 0 - jnp.log(jnp.maximum(count, 1)), np.nan)
    return Picked(
        jnp.broadcast_to(log_q, here.shape),
        low,
        high,
        here | ~table_rows.is_complete,
        token_after(low),
    )


def _pick(sizes: jax.Array, random: U64) -> tuple[jax.Array, jax.Array, U64]:
    """Returns the segment that each number picks, its rank there, and the sum of `sizes`."""
    low = jnp.cumsum(sizes, dtype=u32)
    high = jnp.cumsum(low < sizes, dtype=u32)
    total = U64(low[-1], high[-1])
    rank = once(_below(total, random))

    def ends_before(i: jax.Array) -> jax.Array:
        return (high[i] < rank.high) | (high[i] == rank.high) & (low[i] <= rank.low)

    segment = once(_loops.bisect(len(sizes), ends_before, rank.low))
    return segment, (rank.low - get(low - sizes, segment)).astype(np.int32), total


def _below(limit: U64, random: U64) -> U64:
    """Maps `random` onto [0, limit), as the upper 64 bits of their product.

    It takes 64 random bits, since 32 would favour some ids of a large table.
    """

    def times(a: jax.Array, b: jax.Array) -> U64:
        return U64(a * b, scale(a, b))

    first = times(random.high, limit.low) + U64(scale(random.low, limit.low), u32(0))
    second = times(random.low, limit.high) + U64(first.low, u32(0))
    return times(random.high, limit.high) + U64(first.high, u32(0)) + U64(second.high, u32(0))


def _skip_free_rows(
    table_rows: TableRows, place: Address, here: jax.Array, random: U64
) -> jax.Array:
    """Takes each id's rank in its segment as `place.row`, and returns its row."""
    segment, rank = place
    size, length = (get(each, segment) for each in (table_rows.sizes, table_rows.lengths))
    has_gaps = here & (size < length)
    tried = _try_rows(table_rows, segment, has_gaps & (size > length // _SPARSEST), random)
    row = jnp.where(tried < 0, rank, tried)
    return _count_rows(table_rows, place, has_gaps & (tried < 0), row)


def _try_rows(
    table_rows: TableRows, segment: jax.Array, wanted: jax.Array, random: U64
) -> jax.Array:
    """Tries random rows for each wanted draw, and returns the first that is held, or -1.

    The draws are divided among parallel lanes. Each lane starts its next draw as soon as one ends,
    so the few draws that need many tries do not hold up the rest.
    """
    count = wanted.size
    lanes = count if is_symbolic(count) else min(count, max(_LEAST_LANES, count // _DRAWS_A_LANE))
    length = once(jnp.where(wanted, get(table_rows.lengths, segment), 0).astype(u32))
    State = tuple[jax.Array, jax.Array, jax.Array]

    def attempt(state: State) -> State:
        draw, tries, rows = state
        tries += 1
        start = U64(get(random.low, draw), get(random.high, draw))
        number = mix64(once(start + U64(tries, u32(0)) * GOLDEN))
        limit = get(length, draw)
        guess = once(_below(U64(limit, u32(0)), number).low.astype(np.int32))
        hit = once((limit > 0) & table_rows.is_held(Address(get(segment, draw), guess)))
        done = hit | (limit == 0) | (tries == _TRIES)
        rows = at(rows, hit, draw).set(guess)
        return jnp.where(done, jnp.minimum(draw + lanes, count), draw), tries * ~done, rows

    first = jnp.where(wanted.any(), jnp.arange(lanes, dtype=np.int32), count)
    state = first, jnp.zeros(lanes, u32), jnp.full(count, -1, np.int32)
    return lax.while_loop(lambda state: (state[0] < count).any(), attempt, state)[2]


def _count_rows(
    table_rows: TableRows, place: Address, wanted: jax.Array, row: jax.Array
) -> jax.Array:
    """Sets each wanted draw's `row` to the held row of rank `place.row` in its segment."""
    firsts = jnp.cumsum(table_rows.sizes, dtype=np.int32) - table_rows.sizes
    rank = get(firsts, place.segment) + place.row
    # Each block is compared with every draw, so it is at least as long as they are.
    size = _BLOCK if is_symbolic(row.size) else max(_BLOCK, row.size)

    def count(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        before, row = state
        block, held = table_rows.block(index, size)
        after = before + jnp.sum(held, dtype=np.int32)
        inside = wanted & (rank >= before) & (rank < after)
        found = get(block.row, get(compact(held, size), rank - before))
        return after, jnp.where(inside, found, row)

    blocks = jnp.where(wanted.any(), table_rows.blocks(size), 0)
    return _loops.repeat(blocks, count, (jnp.int32(0), row))[1]
