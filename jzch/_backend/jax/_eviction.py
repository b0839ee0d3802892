"""Chooses the victims of an eviction, and frees their rows.

To free m rows, a segment takes the m of lowest priority in a window that starts at its hand, the
earlier row winning a tie, and frees them in the window's order. A window's size is not static, so
it is read in tiles, and the m-th priority is found a byte at a time.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend.jax._blocks import (
    BlockIndices,
    BlockSizes,
    Packed,
    at,
    for_each,
    get,
    in_steps,
    read,
    running_sum,
)
from jzch._backend.jax._bookkeeping import Bookkeeping, IndexArrays
from jzch._backend.jax._hash import U64, key_of, keyed_hash, u32
from jzch._backend.jax._touches import idle, touches
from jzch._base import _format, _loops
from jzch._base._contract import Policies, TableArrays
from jzch._base._format import HELD, MAX_CREDIT, ONE_TOUCH, PINNED, Head, Policy, Slot

_T = TypeVar("_T")
_TILE = 256
_Freed = tuple[IndexArrays, jax.Array, jax.Array]  # The arrays, window sizes and victim counts.


class _Windows(NamedTuple):
    """The eviction windows of several segments. Each array has one entry for each segment."""

    segment: jax.Array
    key: U64
    wanted: jax.Array
    hand: jax.Array
    size: jax.Array
    now: jax.Array
    vacant: jax.Array


class _Tile(NamedTuple):
    """A stretch of each window, as [segments, places]. Rows of lower priority are evicted first."""

    row: jax.Array
    may_go: jax.Array
    priority: U64


def evict(
    arrays: TableArrays,
    books: Bookkeeping,
    due: jax.Array,
    now: jax.Array,
    policies: Policies,
    sizes: BlockSizes,
) -> TableArrays:
    """Frees rows for the new ids that have been marked, and records that in `books`."""
    rows, room, layouts = books.rows, books.room, arrays.layout[0]
    wanted = jnp.maximum(books[Head.WANTED], room) - room
    # Eight candidates per victim match the hit rate of exact LRU. Pinned and free rows are not
    # candidates, so the window grows by their number.
    size = jnp.maximum(8 * jnp.minimum(wanted, rows // 8 + 1), 64)
    for more in (books[Head.PINNED], room):
        size = jnp.minimum(size, rows) + jnp.minimum(more, rows)
    windows = _Windows(
        segment=jnp.arange(len(wanted), dtype=np.int32),
        key=key_of(layouts, _format.tables_at(layouts, books[Head.POSITION])),
        wanted=wanted,
        hand=books[Head.HAND] % rows,
        size=jnp.minimum(size, rows),
        now=jnp.maximum(books[Head.CLOCK], now),
        vacant=books[Head.VACANT],
    )

    packed = Packed(windows)

    def free_some(carry: _Freed, block: BlockIndices) -> _Freed:
        index_arrays, window_sizes, counts = carry
        own = jax.tree.map(lambda column: column[:, None], packed[block.places])
        own = read_again = own._replace(size=own.size * block.live[:, None])
        if policies.eviction == Policy.TTL:
            own, idle_rows = _widen(index_arrays.slots, own, policies)
            read_again = own._replace(size=own.size * (idle_rows > 0))
        free, victims = _choose(index_arrays, read_again, policies, sizes)
        index_arrays = _release(index_arrays._replace(free=free), own, victims, sizes)
        return (
            index_arrays,
            block.store(window_sizes, own.size[:, 0]),
            block.store(counts, victims[:, 0]),
        )

    evicts, start = due & (wanted > 0), (IndexArrays.of(arrays), 0 * wanted, 0 * wanted)
    index_arrays, size, victims = for_each(
        evicts, max(1, 2 * sizes.ids // _TILE), free_some, start, sizes
    )
    books.set_if(evicts, Head.HAND, (windows.hand + size) % rows)
    books[Head.VACANT] += victims
    books.count("evicted", victims)
    return arrays._replace(**index_arrays._asdict())


def _tile(slots: jax.Array, windows: _Windows, number: jax.Array, policies: Policies) -> _Tile:
    rows = slots.shape[1]
    places = number * min(_TILE, rows) + jnp.arange(min(_TILE, rows), dtype=u32)
    row = windows.hand + places
    row = jnp.where(row >= rows, row - rows, row).astype(np.int32)
    words = read(slots, windows.segment, row)
    stamp, score = words[..., Slot.STAMP], words[..., Slot.SCORE]
    may_go = (places < windows.size) & (score & (HELD | PINNED) == HELD)
    if policies.eviction == Policy.TTL:
        may_go &= idle(stamp, windows.now) >= u32(policies.period)
    count = touches(policies, stamp, score, windows.now)
    if policies.eviction == Policy.ADAPTIVE:
        priority = _adaptive_priority(idle(stamp, windows.now), count)
    else:
        priority = U64(stamp, count) if policies.eviction == Policy.LFU else U64(count, stamp)
    return _Tile(row, *lax.optimization_barrier((may_go, priority)))


def _adaptive_priority(age: jax.Array, count: jax.Array) -> U64:
    """Orders rows exactly as `AdaptivePriority` in csrc/common/eviction.h does, ties included.

    The high word holds the quotient's integer part, and the low one its fraction and the credit.
    """
    credit = jnp.clip(count // ONE_TOUCH, 1, MAX_CREDIT)
    quotient = lax.div(age, credit)
    # Unequal fractions differ by at least 1 / (15 * 16), so 8 bits keep them apart.
    fraction = lax.div((age - quotient * credit) << 8, credit)
    return U64(~fraction << 8 | credit, ~quotient)


def _for_each_tile(
    windows: _Windows, rows: int, body: Callable[[jax.Array, _T], _T], carry: _T
) -> _T:
    size = min(_TILE, rows)
    return lax.fori_loop(u32(0), (windows.size.max() + (size - 1)) // size, body, carry)


def _widen(slots: jax.Array, windows: _Windows, policies: Policies) -> tuple[_Windows, jax.Array]:
    """Doubles each window until it has enough expired rows, or covers its whole segment.

    Returns the final windows, and each one's number of victims.
    """
    rows = slots.shape[1]

    def counted(windows: _Windows) -> tuple[_Windows, jax.Array]:
        def add(number: jax.Array, count: jax.Array) -> jax.Array:
            may_go = _tile(slots, windows, number, policies).may_go
            return count + jnp.sum(may_go, axis=1, keepdims=True, dtype=u32)

        count = _for_each_tile(windows, rows, add, jnp.zeros_like(windows.size))
        return windows, jnp.minimum(count, windows.wanted)

    def short(windows: _Windows, victims: jax.Array) -> jax.Array:
        return (victims < windows.wanted) & (windows.size > 0) & (windows.size < rows)

    def double(windows: _Windows, victims: jax.Array) -> tuple[_Windows, jax.Array]:
        size = jnp.where(short(windows, victims), jnp.minimum(2 * windows.size, rows), windows.size)
        return counted(windows._replace(size=size))

    return lax.while_loop(
        lambda each: short(*each).any(), lambda each: double(*each), counted(windows)
    )


def _cut(
    slots: jax.Array, windows: _Windows, policies: Policies, sizes: BlockSizes
) -> tuple[U64, jax.Array]:
    """Returns the priority of each window's last victim, and how many victims have that priority.

    A window with too few candidates gets the highest possible priority.
    """

    def settle(level: jax.Array, carry: jax.Array) -> jax.Array:
        cut, left = U64(*carry[:2]), carry[2].astype(np.int32)
        upper, shift = level < 4, 24 - 8 * (level & 3)

        def add(number: jax.Array, counts: jax.Array) -> jax.Array:
            _, may_go, priority = _tile(slots, windows, number, policies)
            differs = priority ^ cut
            word = jnp.where(upper, differs.high, differs.low) >> shift
            agrees, byte = (upper | (differs.high == 0)) & (word < 256), word.astype(np.int32)
            lanes = jnp.arange(len(counts), dtype=np.int32)[:, None]
            return at(counts, may_go & agrees, lanes, byte).add(1)

        empty = jnp.zeros((len(left), 256), np.int32)
        counts = _for_each_tile(windows, slots.shape[1], add, empty)
        totals = running_sum(counts, sizes)
        reached = (totals >= left) | (jnp.arange(256, dtype=u32) == 255)
        byte = lax.argmax(reached, 1, u32)[:, None]
        left -= jnp.take_along_axis(totals - counts, byte, 1, mode="clip")
        cut ^= U64(jnp.where(upper, 0, byte << shift), jnp.where(upper, byte << shift, 0))
        return jnp.stack([cut.low, cut.high, left.astype(u32)])

    zeros = jnp.zeros_like(windows.wanted)
    low, high, ties = _loops.repeat(u32(8), settle, jnp.stack([zeros, zeros, windows.wanted]))
    return U64(low, high), ties.astype(np.int32)


def _choose(
    index_arrays: IndexArrays, windows: _Windows, policies: Policies, sizes: BlockSizes
) -> tuple[jax.Array, jax.Array]:
    """Pushes the victims on the free stacks. Returns the stacks and each window's victim count."""
    cut, ties = _cut(index_arrays.slots, windows, policies, sizes)
    vacant = windows.vacant.astype(np.int32)

    def push(number: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        free, before = carry
        row, may_go, priority = _tile(index_arrays.slots, windows, number, policies)
        same = priority.high == cut.high
        lower = may_go & ((priority.high < cut.high) | same & (priority.low < cut.low))
        tied = may_go & same & (priority.low == cut.low)
        counts = before + running_sum(jnp.stack([lower, tied]), sizes)
        goes = lower | tied & (counts[1] <= ties)
        heights = vacant + counts[0] + jnp.minimum(counts[1], ties) - 1
        return at(free, goes, windows.segment, heights).set(row.astype(u32)), counts[..., -1:]

    start = (index_arrays.free, jnp.zeros((2, *ties.shape), np.int32))
    free, (lower, tied) = _for_each_tile(windows, index_arrays.slots.shape[1], push, start)
    return free, (lower + jnp.minimum(tied, ties)).astype(u32)


def _release(
    index_arrays: IndexArrays, windows: _Windows, victims: jax.Array, sizes: BlockSizes
) -> IndexArrays:
    """Empties the rows that `_choose` has put on the free stacks."""
    size = min(index_arrays.slots.shape[1], max(1, sizes.ids // len(victims)))

    def release(first: jax.Array, index_arrays: IndexArrays) -> IndexArrays:
        ranks = first + jnp.arange(size, dtype=u32)
        heights = (windows.vacant + ranks).astype(np.int32)
        row = get(index_arrays.free, windows.segment, heights).astype(np.int32)
        words = read(index_arrays.slots, windows.segment, row)
        hashes = keyed_hash(windows.key, U64(words[..., Slot.LOW], words[..., Slot.HIGH]))
        # With the score in `live`, XLA reads the slots before it clears them, and makes no copy.
        live = (ranks < victims) & (words[..., Slot.SCORE] >= HELD)
        each = (jnp.broadcast_to(windows.segment, row.shape), row, hashes, live)
        segment, row, hashes, live = jax.tree.map(jnp.ravel, each)
        return index_arrays.forget(segment, row, hashes, live, sizes)

    return in_steps(0, victims.max(), size, release, index_arrays)
