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

from jzch._backend.jax._blocks import Pace, Spots, at, for_each, read
from jzch._backend.jax._hash import Wide, hash_of, u32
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
    member: jax.Array
    wanted: jax.Array
    hand: jax.Array
    size: jax.Array
    now: jax.Array
    vacant: jax.Array


class _Tile(NamedTuple):
    """[segments, places]: a stretch of each window. Lower priorities go first."""

    row: jax.Array
    id: Wide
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
        member=_format.members_at(members, ledger[Head.POSITION]),
        wanted=wanted,
        hand=ledger[Head.HAND] % rows,
        size=jnp.minimum(size, rows),
        now=jnp.maximum(ledger[Head.CLOCK], now),
        vacant=ledger[Head.VACANT],
    )

    def free_some(carry: _Freed, spots: Spots) -> _Freed:
        books, sizes, counts = carry
        own = jax.tree.map(lambda column: column[:, None], spots.of(windows))
        own = own._replace(size=own.size * spots.live[:, None])
        own, victims = _widen(books.slots, own, policies)
        read_again = own._replace(size=own.size * (victims > 0))
        books = _release(books, members, read_again, victims, policies, pace)
        return books, spots.store(sizes, own.size[:, 0]), spots.store(counts, victims[:, 0])

    evicts, start = due & (wanted > 0), (Bookkeeping.of(arrays), 0 * wanted, 0 * wanted)
    books, size, victims = for_each(evicts, max(1, 2 * pace.ids // _TILE), free_some, start)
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
    ids = Wide(words[..., Slot.LOW], words[..., Slot.HIGH])
    return _Tile(row, ids, *lax.optimization_barrier((may_go, priority)))


def _for_each_tile(
    windows: _Windows, rows: int, body: Callable[[jax.Array, _T], _T], carry: _T
) -> _T:
    size = min(_TILE, rows)
    return lax.fori_loop(u32(0), (windows.size.max() + (size - 1)) // size, body, carry)


def _widen(slots: jax.Array, windows: _Windows, policies: Policies) -> tuple[_Windows, jax.Array]:
    """The final windows, and their numbers of victims. Under TTL, a short one doubles."""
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

    if policies.eviction != Policy.TTL:
        return counted(windows)
    return lax.while_loop(
        lambda each: short(*each).any(), lambda each: double(*each), counted(windows)
    )


def _cut(
    slots: jax.Array, windows: _Windows, victims: jax.Array, policies: Policies
) -> tuple[Wide, jax.Array]:
    """The priority of each window's last victim, and how many of its victims have just that."""

    def settle(
        level: jax.Array, carry: tuple[Wide, Wide, jax.Array]
    ) -> tuple[Wide, Wide, jax.Array]:
        cut, known, left = carry
        upper, shift = level < 4, 24 - 8 * (level & 3)

        def add(number: jax.Array, counts: jax.Array) -> jax.Array:
            _, _, may_go, priority = _tile(slots, windows, number, policies)
            agrees = (priority.high & known.high == cut.high) & (
                priority.low & known.low == cut.low
            )
            byte = (jnp.where(upper, priority.high, priority.low) >> shift & 0xFF).astype(np.int32)
            lanes = jnp.arange(len(counts), dtype=np.int32)[:, None]
            return at(counts, may_go & agrees, lanes, byte).add(u32(1))

        counts = _for_each_tile(windows, slots.shape[1], add, jnp.zeros((len(left), 256), u32))
        passed = jnp.cumsum(counts, axis=1, dtype=u32) < left
        byte = jnp.sum(passed, axis=1, keepdims=True, dtype=u32)

        def placed(byte: jax.Array) -> Wide:
            return Wide(jnp.where(upper, 0, byte << shift), jnp.where(upper, byte << shift, 0))

        left -= jnp.sum(counts * passed, axis=1, keepdims=True, dtype=u32)
        return cut ^ placed(byte), known ^ placed(jnp.uint32(0xFF)), left

    zeros = jnp.zeros_like(victims)
    cut, _, ties = _loops.repeat(u32(8), settle, (Wide(zeros, zeros), Wide.of(0), victims))
    return cut, ties


def _release(
    books: Bookkeeping,
    members: jax.Array,
    windows: _Windows,
    victims: jax.Array,
    policies: Policies,
    pace: Pace,
) -> Bookkeeping:
    cut, ties = _cut(books.slots, windows, victims, policies)

    def release_tile(
        number: jax.Array, carry: tuple[Bookkeeping, jax.Array, jax.Array]
    ) -> tuple[Bookkeeping, jax.Array, jax.Array]:
        books, tied_before, height = carry
        row, ids, may_go, priority = _tile(books.slots, windows, number, policies)
        same = priority.high == cut.high
        tied = may_go & same & (priority.low == cut.low)
        tied_so_far = tied_before + jnp.cumsum(tied, axis=1, dtype=u32)
        lower = (priority.high < cut.high) | same & (priority.low < cut.low)
        goes = may_go & lower | tied & (tied_so_far <= ties)
        heights = height + jnp.cumsum(goes, axis=1, dtype=u32)
        each = (windows.segment, windows.member, row, ids, heights - 1)
        each = jax.tree.map(lambda array: jnp.broadcast_to(array, goes.shape).ravel(), each)

        def release(books: Bookkeeping, spots: Spots) -> Bookkeeping:
            segment, member, row, ids, height = spots.of(each)
            return books.release(segment, row, hash_of(members, member, ids), height, spots.live)

        books = for_each(goes.ravel(), pace.ids // 2, release, books)
        return books, tied_so_far[:, -1:], heights[:, -1:]

    start = (books, jnp.zeros_like(victims), windows.vacant)
    books, _, _ = _for_each_tile(windows, books.slots.shape[1], release_tile, start)
    return books
