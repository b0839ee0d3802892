"""The choice of victims.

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
    Pace,
    Packed,
    Spots,
    at,
    for_each,
    get,
    in_steps,
    read,
    running_sum,
)
from jzch._backend.jax._hash import Wide, key_of, keyed_hash, u32
from jzch._backend.jax._ledger import Bookkeeping, Ledger
from jzch._backend.jax._touches import idle, touches
from jzch._base import _format, _loops
from jzch._base._contract import Policies, TableArrays
from jzch._base._format import HELD, PINNED, Head, Policy, Slot

_T = TypeVar("_T")
_TILE = 256
_Freed = tuple[Bookkeeping, jax.Array, jax.Array]  # With each window's size, and its victims.


class _Windows(NamedTuple):
    """Of several segments. Each array is a column."""

    segment: jax.Array
    key: Wide
    wanted: jax.Array
    hand: jax.Array
    size: jax.Array
    now: jax.Array
    vacant: jax.Array


class _Tile(NamedTuple):
    """[segments, places]: a stretch of each window. Lower priorities go first."""

    row: jax.Array
    may_go: jax.Array
    priority: Wide


def evict(
    arrays: TableArrays,
    ledger: Ledger,
    due: jax.Array,
    now: jax.Array,
    policies: Policies,
    pace: Pace,
) -> TableArrays:
    """Frees rows for the new ids that have been marked, and records that in the ledger."""
    rows, room, members = ledger.rows, ledger.room, arrays.layout[0]
    wanted = jnp.maximum(ledger[Head.WANTED], room) - room
    # Eight candidates a victim match exact LRU in hit rate. Pinned and free rows are none.
    size = jnp.maximum(8 * jnp.minimum(wanted, rows // 8 + 1), 64)
    for more in (ledger[Head.PINNED], room):
        size = jnp.minimum(size, rows) + jnp.minimum(more, rows)
    windows = _Windows(
        segment=jnp.arange(len(wanted), dtype=np.int32),
        key=key_of(members, _format.members_at(members, ledger[Head.POSITION])),
        wanted=wanted,
        hand=ledger[Head.HAND] % rows,
        size=jnp.minimum(size, rows),
        now=jnp.maximum(ledger[Head.CLOCK], now),
        vacant=ledger[Head.VACANT],
    )

    packed = Packed(windows)

    def free_some(carry: _Freed, spots: Spots) -> _Freed:
        books, sizes, counts = carry
        own = jax.tree.map(lambda column: column[:, None], packed[spots.places])
        own = read_again = own._replace(size=own.size * spots.live[:, None])
        if policies.eviction == Policy.TTL:
            own, idle_rows = _widen(books.slots, own, policies)
            read_again = own._replace(size=own.size * (idle_rows > 0))
        free, victims = _choose(books, read_again, policies, pace)
        books = _release(books._replace(free=free), own, victims, pace)
        return books, spots.store(sizes, own.size[:, 0]), spots.store(counts, victims[:, 0])

    evicts, start = due & (wanted > 0), (Bookkeeping.of(arrays), 0 * wanted, 0 * wanted)
    books, size, victims = for_each(evicts, max(1, 2 * pace.ids // _TILE), free_some, start, pace)
    ledger.set_if(evicts, Head.HAND, (windows.hand + size) % rows)
    ledger[Head.VACANT] += victims
    ledger.count("evicted", victims)
    return arrays._replace(**books._asdict())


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
    priority = Wide(stamp, count) if policies.eviction == Policy.LFU else Wide(count, stamp)
    return _Tile(row, *lax.optimization_barrier((may_go, priority)))


def _for_each_tile(
    windows: _Windows, rows: int, body: Callable[[jax.Array, _T], _T], carry: _T
) -> _T:
    size = min(_TILE, rows)
    return lax.fori_loop(u32(0), (windows.size.max() + (size - 1)) // size, body, carry)


def _widen(slots: jax.Array, windows: _Windows, policies: Policies) -> tuple[_Windows, jax.Array]:
    """The final windows, and their numbers of victims. A short one doubles."""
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
    slots: jax.Array, windows: _Windows, policies: Policies, pace: Pace
) -> tuple[Wide, jax.Array]:
    """The priority of each window's last victim, and how many of its victims have just that.

    A window with too few candidates gets the highest priority that there is.
    """

    def settle(level: jax.Array, carry: jax.Array) -> jax.Array:
        cut, left = Wide(*carry[:2]), carry[2].astype(np.int32)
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
        totals = running_sum(counts, pace)
        reached = (totals >= left) | (jnp.arange(256, dtype=u32) == 255)
        byte = lax.argmax(reached, 1, u32)[:, None]
        left -= jnp.take_along_axis(totals - counts, byte, 1, mode="clip")
        cut ^= Wide(jnp.where(upper, 0, byte << shift), jnp.where(upper, byte << shift, 0))
        return jnp.stack([cut.low, cut.high, left.astype(u32)])

    zeros = jnp.zeros_like(windows.wanted)
    low, high, ties = _loops.repeat(u32(8), settle, jnp.stack([zeros, zeros, windows.wanted]))
    return Wide(low, high), ties.astype(np.int32)


def _choose(
    books: Bookkeeping, windows: _Windows, policies: Policies, pace: Pace
) -> tuple[jax.Array, jax.Array]:
    """Puts the victims on the free stacks. Returns those, and each window's number of victims."""
    cut, ties = _cut(books.slots, windows, policies, pace)
    vacant = windows.vacant.astype(np.int32)

    def push(number: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        free, before = carry
        row, may_go, priority = _tile(books.slots, windows, number, policies)
        same = priority.high == cut.high
        lower = may_go & ((priority.high < cut.high) | same & (priority.low < cut.low))
        tied = may_go & same & (priority.low == cut.low)
        counts = before + running_sum(jnp.stack([lower, tied]), pace)
        goes = lower | tied & (counts[1] <= ties)
        heights = vacant + counts[0] + jnp.minimum(counts[1], ties) - 1
        return at(free, goes, windows.segment, heights).set(row.astype(u32)), counts[..., -1:]

    start = (books.free, jnp.zeros((2, *ties.shape), np.int32))
    free, (lower, tied) = _for_each_tile(windows, books.slots.shape[1], push, start)
    return free, (lower + jnp.minimum(tied, ties)).astype(u32)


def _release(books: Bookkeeping, windows: _Windows, victims: jax.Array, pace: Pace) -> Bookkeeping:
    """Empties the rows that `_choose` has put on the free stacks."""
    size = min(books.slots.shape[1], max(1, pace.ids // len(victims)))

    def release(first: jax.Array, books: Bookkeeping) -> Bookkeeping:
        ranks = first + jnp.arange(size, dtype=u32)
        heights = (windows.vacant + ranks).astype(np.int32)
        segment, row = windows.segment, get(books.free, windows.segment, heights).astype(np.int32)
        words = read(books.slots, segment, row)
        hashes = keyed_hash(windows.key, Wide(words[..., Slot.LOW], words[..., Slot.HIGH]))
        # With the score in `live`, XLA reads the slots before it clears them, and makes no copy.
        live = (ranks < victims) & (words[..., Slot.SCORE] >= HELD)
        each = (jnp.broadcast_to(segment, row.shape), row, hashes, live)
        segment, row, hashes, live = jax.tree.map(jnp.ravel, each)
        return books.forget(segment, row, hashes, live, pace)

    return in_steps(0, victims.max(), size, release, books)
