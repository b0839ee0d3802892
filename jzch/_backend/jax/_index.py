"""The index of a segment: open addressing over buckets of 12 entries, with double hashing.

A bucket is three words of one-byte tags, the count of ids that probed past it, and 12 rows. Each
function takes a block of ids, which all make one probe in each turn of its loop. On the CPU, those
loops take one id at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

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
    once,
    read,
    together,
)
from jzch._backend.jax._hash import GOLDEN, U64, Routed, scale, u32
from jzch._base._contract import TableArrays
from jzch._base._format import BUCKET_ENTRIES, FRESH, HELD, Slot

_PASSED, _ROWS = 3, 4  # In a bucket, the word of that count, and the first word of the rows.


class Found(NamedTuple):
    """Each id's row within its segment or -1, with that slot's stamp and score or zeros."""

    row: jax.Array
    stamp: jax.Array
    score: jax.Array


class _Probe(NamedTuple):
    """Each id's current bucket and stride, and how many more buckets it may visit (0 if done)."""

    bucket: jax.Array
    stride: jax.Array
    left: jax.Array

    @classmethod
    def start(cls, hashes: U64, live: jax.Array, buckets: int) -> "_Probe":
        first, stride = scale(hashes.low, buckets), 1 + scale((hashes * GOLDEN).high, buckets - 1)
        return cls(first.astype(np.int32), stride.astype(np.int32), live * np.int32(buckets))

    @property
    def open(self) -> jax.Array:
        return self.left > 0

    def after(self, moves: jax.Array, done: jax.Array, buckets: int) -> "_Probe":
        bucket = self.bucket + moves * self.stride
        bucket = jnp.where(bucket >= buckets, bucket - buckets, bucket)
        return _Probe(bucket, self.stride, jnp.where(done, 0, self.left - moves))


class _Entry(NamedTuple):
    segment: jax.Array
    tag: jax.Array
    row: jax.Array


_Walked = tuple[_Probe, jax.Array]  # The probes and the index.
_Search = tuple[_Probe, jax.Array, jax.Array]  # The probes, the entries tried, and the rows or -1.


def find(
    arrays: TableArrays,
    ids: Routed,
    sizes: BlockSizes,
    hints: jax.Array | None = None,
    trusts_hints: bool = False,
) -> Found:
    """Finds each id's row in the index.

    A hint is a flat row number. It saves the search if it is in the id's segment, and either hints
    are trusted or its slot has the id.
    """
    (_, buckets, _), rows, asks = arrays.index.shape, arrays.slots.shape[1], ids.segment >= 0
    if hints is None:  # The first probe settles nearly every id, and needs no loop.
        probe = _Probe.start(ids.hash, asks, buckets)
        probe, _, row = _try_entry(arrays, ids, probe, jnp.zeros_like(ids.hash.low))
        asks = probe.open
    else:
        row = hints - ids.segment * rows
        hit = asks & (row >= 0) & (row < rows)
        if not trusts_hints:
            hit &= _has_id(arrays, ids, row)
        row, asks = jnp.where(hit, row, -1), asks & ~hit

    def search(row: jax.Array, block: BlockIndices) -> jax.Array:
        own = block.of(ids)
        probe = _Probe.start(own.hash, block.live, buckets)

        def step(carry: _Search) -> _Search:
            probe, tried, found = carry
            probe, tried, row = _try_entry(arrays, own, probe, tried)
            return probe, tried, jnp.maximum(found, row)

        start = (probe, jnp.zeros_like(own.hash.low), jnp.full_like(own.segment, -1))
        return block.store(row, lax.while_loop(_any_open, step, start)[-1])

    row = for_each(asks, 1 if sizes.on_cpu else sizes.ids, search, row, sizes)
    slots = jnp.where(row[:, None] >= 0, read(arrays.slots, ids.segment, row), 0)
    return Found(row, slots[:, Slot.STAMP], slots[:, Slot.SCORE])


def _has_id(arrays: TableArrays, ids: Routed, row: jax.Array) -> jax.Array:
    slots = read(arrays.slots, ids.segment, row)
    same = (slots[:, Slot.LOW] == ids.id.low) & (slots[:, Slot.HIGH] == ids.id.high)
    return same & (slots[:, Slot.SCORE] & (HELD | FRESH) != 0)


def _try_entry(arrays: TableArrays, ids: Routed, probe: _Probe, tried: jax.Array) -> _Search:
    """Tries the next entry of each id's bucket that has its tag."""
    head = read(arrays.index, ids.segment, probe.bucket, slice(_ROWS))
    matches, bucket = together((_match(head, _tag(ids.hash)) & ~tried, probe.bucket))
    entry, first = _lowest(matches)
    asks = probe.open & (matches != 0)
    row = get(arrays.index, ids.segment, bucket, _ROWS + entry) * asks
    row = once(jnp.minimum(row, arrays.slots.shape[1] - 1).astype(np.int32))
    hit = asks & _has_id(arrays, ids, row)
    moves = matches == first  # The bucket has no other entry to try.
    probe = probe.after(moves, hit | moves & (head[:, _PASSED] == 0), arrays.index.shape[1])
    return probe, jnp.where(moves, 0, tried | first), jnp.where(hit, row, -1)


def add(
    index: jax.Array,
    segment: jax.Array,
    hashes: U64,
    row: jax.Array,
    live: jax.Array,
    sizes: BlockSizes,
) -> jax.Array:
    """Adds entries for ids that have none. If several want one entry, the highest row gets it."""

    def look(index: jax.Array, own: _Entry, probe: _Probe) -> jax.Array:
        tags = read(index, own.segment, probe.bucket, slice(_PASSED))
        return _match(tags, jnp.zeros_like(own.tag))

    def step(index: jax.Array, own: _Entry, probe: _Probe, empty: jax.Array) -> _Walked:
        (entry, _), full = _lowest(empty), probe.open & (empty == 0)
        wins, place = probe.open & ~full, (own.segment, probe.bucket, _ROWS + entry)
        if len(entry) == 1:  # No other entry competes, and a read here would copy the index.
            index = at(index, wins, *place).set(own.row)
        else:
            index = at(at(index, wins, *place).set(u32(0)), wins, *place).max(own.row)
            wins &= read(index, *place) == own.row
        word = jnp.where(full, _PASSED, entry >> 2)
        change = jnp.where(full, 1, _placed(own.tag, entry))
        index = at(index, wins | full, own.segment, probe.bucket, word).add(change)
        return probe.after(full, wins, index.shape[1]), index

    own = _Entry(segment, _tag(hashes), row.astype(u32))
    return _walk(look, step, index, own, _Probe.start(hashes, live, index.shape[1]), sizes)


def erase(
    index: jax.Array,
    segment: jax.Array,
    hashes: U64,
    row: jax.Array,
    live: jax.Array,
    sizes: BlockSizes,
) -> jax.Array:
    """Erases the entries of held rows."""

    def look(index: jax.Array, own: _Entry, probe: _Probe) -> jax.Array:
        bucket = read(index, own.segment, probe.bucket)
        names_row = bucket[:, _ROWS:] == own.row[:, None]
        bits = names_row.astype(u32) << np.arange(BUCKET_ENTRIES, dtype=u32)
        return _match(bucket, own.tag) & jnp.sum(bits, axis=1, dtype=u32)

    def step(index: jax.Array, own: _Entry, probe: _Probe, matches: jax.Array) -> _Walked:
        (entry, _), here = _lowest(matches), matches != 0
        word = jnp.where(here, entry >> 2, _PASSED)
        change = jnp.where(here, _placed(own.tag, entry), 1)
        index = at(index, probe.open, own.segment, probe.bucket, word).add(-change)
        return probe.after(~here, here, index.shape[1]), index

    own = _Entry(segment, _tag(hashes), row.astype(u32))
    return _walk(look, step, index, own, _Probe.start(hashes, live, index.shape[1]), sizes)


def _walk(
    look: Callable[[jax.Array, _Entry, _Probe], jax.Array],
    step: Callable[[jax.Array, _Entry, _Probe, jax.Array], _Walked],
    index: jax.Array,
    entries: _Entry,
    probes: _Probe,
    sizes: BlockSizes,
) -> jax.Array:
    """Calls `look` on each id's bucket and `step` on the result, until every probe is done."""

    def walk(index: jax.Array, own: _Entry, probe: _Probe) -> jax.Array:
        def turn(carry: tuple[*_Walked, jax.Array]) -> tuple[*_Walked, jax.Array]:
            probe, index, seen = carry
            probe, index = step(index, own, probe, seen)
            return probe, index, look(index, own, probe)

        return lax.while_loop(_any_open, turn, (probe, index, look(index, own, probe)))[1]

    if not sizes.on_cpu:
        return walk(index, entries, probes)
    packed = Packed((entries, probes))
    return for_each(
        probes.open, 1, lambda index, one: walk(index, *packed[one.places]), index, sizes
    )


def _any_open(carry: tuple[_Probe, *tuple[object, ...]]) -> jax.Array:
    return carry[0].open.any()


def _tag(hashes: U64) -> jax.Array:
    return jnp.maximum(hashes.high & 0xFF, 1)


def _placed(tag: jax.Array, entry: jax.Array) -> jax.Array:
    """Returns the tag, shifted to its entry's byte within a word."""
    return tag << (8 * (entry & 3)).astype(u32)


def _match(buckets: jax.Array, tag: jax.Array) -> jax.Array:
    """Returns a mask in which bit i is set if the bucket's entry i has the tag."""
    matches = jnp.zeros_like(tag)
    for word in range(_PASSED):
        x = buckets[:, word] ^ tag * u32(0x01010101)
        zero = ~(((x & u32(0x7F7F7F7F)) + u32(0x7F7F7F7F)) | x) & u32(0x80808080)
        matches |= (zero >> 7) * u32(0x01020408) >> 24 << 4 * word
    return once(matches)


def _lowest(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The position of the lowest bit that is set, and that bit."""
    bit = bits & -bits
    return jnp.minimum(lax.population_count(bit - 1), BUCKET_ENTRIES - 1).astype(np.int32), bit
