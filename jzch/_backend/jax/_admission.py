"""Decides which new ids get a row.

Decisions read the sketch as it was before the update, and counts only add, so neither depends on
the order of the ids.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend.jax._blocks import BlockIndices, BlockSizes, at, for_each, once, read
from jzch._backend.jax._bookkeeping import Bookkeeping
from jzch._backend.jax._hash import GOLDEN, U64, Routed, mix64, scale, stream, u32
from jzch._base._contract import Policies
from jzch._base._format import MAX_SIGHTINGS, SKETCH_WORDS, AdmissionKind, Head


def admits(
    sketch: jax.Array,
    ids: Routed,
    new: jax.Array,
    step: jax.Array,
    policies: Policies,
    sizes: BlockSizes,
) -> jax.Array:
    """Whether each of the `new` ids of an update asks for a row."""
    if policies.admission == AdmissionKind.ALL:
        return new
    if policies.admission == AdmissionKind.BY_CHANCE:
        return new & (stream(ids.hash, U64(step, u32(2)), [0])[:, 0] <= u32(policies.threshold))

    def decide(asks: jax.Array, block: BlockIndices) -> jax.Array:
        return block.store(asks, sightings(sketch, block.of(ids)) + 1 >= policies.threshold)

    return for_each(new, sizes.ids, decide, jnp.zeros_like(new), sizes)


def sightings(sketch: jax.Array, ids: Routed) -> jax.Array:
    """Returns each id's count in the sketch."""
    return _read(sketch, ids.segment[:, None], *_counters(ids.hash, sketch.shape[1])).min(axis=1)


def decay_period(sketch: jax.Array, policies: Policies) -> int:
    """Returns how many ids a segment's sketch counts before it is halved."""
    return SKETCH_WORDS * sketch.shape[1] // 4 * max(policies.threshold, 1)


def count(sketch: jax.Array, ids: Routed, chosen: jax.Array, sizes: BlockSizes) -> jax.Array:
    """Adds one to each counter of the chosen ids, unless it is at 255."""

    def add(sketch: jax.Array, block: BlockIndices) -> jax.Array:
        own = block.of(ids)
        segment = jnp.where(block.live, own.segment, -1)[:, None]
        each = jnp.broadcast_arrays(segment, *_counters(own.hash, sketch.shape[1]))
        segment, line, byte = keys = lax.sort([key.ravel() for key in each], num_keys=3)
        # Ids that share a counter are ranked, and only those that fit add to it. Otherwise its
        # byte could overflow into the next counter.
        places = jnp.arange(len(byte), dtype=u32)
        starts = jnp.append(True, sum(key[1:] != key[:-1] for key in keys) > 0)
        turn = places - lax.cummax(jnp.where(starts, places, 0))
        fits = (segment >= 0) & (_read(sketch, segment, line, byte) + turn < MAX_SIGHTINGS)
        return at(sketch, fits, segment, line, byte >> 2).add(u32(1) << _shift(byte))

    return for_each(chosen, sizes.ids, add, sketch, sizes)


def decay_sketch(
    sketch: jax.Array, books: Bookkeeping, due: jax.Array, policies: Policies, sizes: BlockSizes
) -> jax.Array:
    """Halves a segment's counters whenever it has counted `4 * threshold` ids per sketch line."""
    period = decay_period(sketch, policies)
    if period >= 2**32:
        return sketch
    halvings = jnp.minimum(books[Head.SIGHTINGS] // u32(period), 8)
    decays = due & (halvings > 0)
    books.set_if(decays, Head.SIGHTINGS, 0)

    def halve(sketch: jax.Array, block: BlockIndices) -> jax.Array:
        (segment,), (times,) = block.places, block.of(halvings)
        lines = once(lax.dynamic_index_in_dim(sketch, segment))
        decayed = lines >> times & (u32(0xFF) >> times) * u32(0x01010101)
        return lax.dynamic_update_index_in_dim(sketch, decayed, segment, 0)

    return for_each(decays, 1, halve, sketch, sizes)


def _counters(hashes: U64, lines: int) -> tuple[jax.Array, jax.Array]:
    """Returns each id's sketch line [ids, 1], and its byte in each quarter of the line [ids, 4]."""
    bits, quarter = mix64(hashes ^ GOLDEN), np.arange(4, dtype=u32)
    draw = bits.low[:, None] >> 4 * quarter
    byte = 16 * quarter + 4 * (draw & 3) + (draw >> 2 & 3)
    return scale(bits.high, lines).astype(np.int32)[:, None], byte.astype(np.int32)


def _read(sketch: jax.Array, segment: jax.Array, line: jax.Array, byte: jax.Array) -> jax.Array:
    return read(sketch, segment, line, byte >> 2) >> _shift(byte) & 0xFF


def _shift(byte: jax.Array) -> jax.Array:
    return (8 * (byte & 3)).astype(u32)
