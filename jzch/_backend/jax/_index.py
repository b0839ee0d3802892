"""The index of a segment: open addressing over buckets of 12 entries, with double hashing.

A bucket is three words of one-byte tags, the count of ids that probed past it, and 12 rows. Each
function takes a block of ids, which all make one probe in each turn of its loop.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend.jax._blocks import Pace, Spots, at, for_each, get, once, read
from jzch._backend.jax._hash import GOLDEN, Routed, Wide, scale, u32
from jzch._base._contract import TableArrays
from jzch._base._format import BUCKET_ENTRIES, FRESH, HELD, Slot

_PASSED, _ROWS = 3, 4  # Words of a bucket.


class Found(NamedTuple):
    """Each id's row within its segment or -1, with that slot's stamp and score or zeros."""

    row: jax.Array
    stamp: jax.Array
    score: jax.Array


class _Probe(NamedTuple):
    """The bucket that each id is at, and how many more it may visit: none once it is done."""

    bucket: jax.Array
    stride: jax.Array
    left: jax.Array

    @classmethod
    def start(cls, hashes: Wide, live: jax.Array, buckets: int) -> "_Probe":
        first, stride = scale(hashes.low, buckets), 1 + scale((hashes * GOLDEN).high, buckets - 1)
        return cls(first.astype(np.int32), stride.astype(np.int32), live * np.int32(buckets))

    @property
    def open(self) -> jax.Array:
        return self.left > 0

    def after(self, moves: jax.Array, done: jax.Array, buckets: int) -> "_Probe":
        bucket = self.bucket + moves * self.stride
        bucket = jnp.where(bucket >= buckets, bucket - buckets, bucket)
        return _Probe(bucket, self.stride, jnp.where(done, 0, self.left - moves))


def find(arrays: TableArrays, ids: Routed, pace: Pace, hints: jax.Array | None = None) -> Found:
    """A hint is a flat row, which spares the search if its slot has the id."""
    rows, segment = arrays.slots.shape[1], ids.segment
    found = Found(jnp.full_like(segment, -1), *jnp.zeros((2, segment.size), u32))
    if hints is not None:
        row = hints - segment * rows
        found, _ = _try(arrays, ids, (segment >= 0) & (row >= 0) & (row < rows), row, found)

    def search(found: Found, spots: Spots) -> Found:
        return spots.store(found, _search(arrays, spots.of(ids), spots.live))

    return for_each((segment >= 0) & (found.row < 0), pace.ids, search, found)


def _try(
    arrays: TableArrays, ids: Routed, asks: jax.Array, row: jax.Array, found: Found
) -> tuple[Found, jax.Array]:
    slots = read(arrays.slots, ids.segment, jnp.where(asks, row, 0))
    hit = asks & (slots[:, Slot.LOW] == ids.id.low) & (slots[:, Slot.HIGH] == ids.id.high)
    hit &= slots[:, Slot.SCORE] & (HELD | FRESH) != 0
    new = Found(row, slots[:, Slot.STAMP], slots[:, Slot.SCORE])
    return jax.tree.map(lambda a, b: jnp.where(hit, a, b), new, found), hit


def _search(arrays: TableArrays, ids: Routed, live: jax.Array) -> Found:
    (_, buckets, _), tag = arrays.index.shape, _tag(ids.hash)

    def step(carry: tuple[_Probe, jax.Array, Found]) -> tuple[_Probe, jax.Array, Found]:
        probe, tried, found = carry
        head = read(arrays.index, ids.segment, probe.bucket, slice(_ROWS))
        matches = _match(head, tag) & ~tried
        entry, first = _lowest(matches)
        row = get(arrays.index, ids.segment, probe.bucket, _ROWS + entry)
        row = once(jnp.minimum(row, arrays.slots.shape[1] - 1).astype(np.int32))
        found, hit = _try(arrays, ids, probe.open & (matches != 0), row, found)
        moves = matches == first  # The bucket has no other entry to try.
        probe = probe.after(moves, hit | moves & (head[:, _PASSED] == 0), buckets)
        return probe, jnp.where(moves, 0, tried | first), found

    nothing = Found(jnp.full_like(ids.segment, -1), jnp.zeros_like(tag), jnp.zeros_like(tag))
    start = (_Probe.start(ids.hash, live, buckets), jnp.zeros_like(tag), nothing)
    *_, found = lax.while_loop(_any_open, step, start)
    return found


def add(
    index: jax.Array, segment: jax.Array, hashes: Wide, row: jax.Array, live: jax.Array
) -> jax.Array:
    """Adds entries for ids that have none. Of those that want the same one, the last row wins."""
    buckets, tag, row = index.shape[1], _tag(hashes), row.astype(u32)

    def step(carry: tuple[_Probe, jax.Array]) -> tuple[_Probe, jax.Array]:
        probe, index = carry
        empty = _match(read(index, segment, probe.bucket, slice(_PASSED)), jnp.zeros_like(tag))
        (entry, _), full = _lowest(empty), probe.open & (empty == 0)
        wants, place = probe.open & ~full, (segment, probe.bucket, _ROWS + entry)
        index = at(at(index, wants, *place).set(u32(0)), wants, *place).max(row)
        wins = wants & (read(index, *place) == row)
        word, change = jnp.where(full, _PASSED, entry >> 2), jnp.where(full, 1, _placed(tag, entry))
        index = at(index, wins | full, segment, probe.bucket, word).add(change)
        return probe.after(full, wins, buckets), index

    _, index = lax.while_loop(_any_open, step, (_Probe.start(hashes, live, buckets), index))
    return index


def erase(
    index: jax.Array, segment: jax.Array, hashes: Wide, row: jax.Array, live: jax.Array
) -> jax.Array:
    """Erases the entries of held rows."""
    buckets, tag = index.shape[1], _tag(hashes)

    def step(carry: tuple[_Probe, jax.Array]) -> tuple[_Probe, jax.Array]:
        probe, index = carry
        bucket = read(index, segment, probe.bucket)
        names_row = bucket[:, _ROWS:] == row.astype(u32)[:, None]
        bits = names_row.astype(u32) << np.arange(BUCKET_ENTRIES, dtype=u32)
        own = _match(bucket, tag) & jnp.sum(bits, axis=1, dtype=u32)
        (entry, _), here = _lowest(own), own != 0
        word, change = jnp.where(here, entry >> 2, _PASSED), jnp.where(here, _placed(tag, entry), 1)
        index = at(index, probe.open, segment, probe.bucket, word).add(-change)
        return probe.after(~here, here, buckets), index

    _, index = lax.while_loop(_any_open, step, (_Probe.start(hashes, live, buckets), index))
    return index


def _any_open(carry: tuple[_Probe, *tuple[object, ...]]) -> jax.Array:
    probe, *_ = carry
    return probe.open.any()


def _tag(hashes: Wide) -> jax.Array:
    return jnp.maximum(hashes.high & 0xFF, 1)


def _placed(tag: jax.Array, entry: jax.Array) -> jax.Array:
    """The tag, in its entry's byte of a word."""
    return tag << (8 * (entry & 3)).astype(u32)


def _match(buckets: jax.Array, tag: jax.Array) -> jax.Array:
    """Bit i is set where entry i has the tag."""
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
