"""Sorts a batch by segment and hash."""

import jax
import jax.numpy as jnp
from jax import lax

from jzch._backend.jax._blocks import BlockSizes, entry, get, running_sum, with_entry
from jzch._base import _loops

_Pair = tuple[jax.Array, jax.Array]


def sort(
    keys: list[jax.Array], top_bits: int, sizes: BlockSizes
) -> tuple[list[jax.Array], jax.Array]:
    """Returns the sorted keys, and the entry that each came from. Equal keys keep their order.

    A key is several uint32 words, the most significant first. The first word uses only `top_bits`
    bits.
    """
    size = len(keys[0])
    entries = jnp.arange(size, dtype=jnp.int32)
    if not sizes.on_cpu:
        # With the entry as a last key, the quicker unstable sort will do.
        *words, order = lax.sort((*keys, entries), is_stable=False, num_keys=len(keys) + 1)
        return words, order

    # A radix sort, from the lowest digit. On the CPU it is many times as fast as XLA's sort.
    bits, stacked = 16 if size > 2**14 else 8, jnp.stack(keys[::-1])

    def by_digit(number: jax.Array, order: jax.Array) -> jax.Array:
        word, shift = number * bits >> 5, (number * bits & 31).astype(jnp.uint32)
        digits = (get(entry(stacked, word), order) >> shift).astype(jnp.int32) & (2**bits - 1)

        def count(place: jax.Array, counts: jax.Array) -> jax.Array:
            digit = entry(digits, place)
            return with_entry(counts, digit, entry(counts, digit) + 1)

        counts = _loops.repeat(size, count, jnp.zeros(2**bits, jnp.int32))

        def move(turn: jax.Array, carry: _Pair) -> _Pair:
            ends, moved = carry
            digit, own = (entry(each, size - 1 - turn) for each in (digits, order))
            ends = with_entry(ends, digit, entry(ends, digit) - 1)
            return ends, with_entry(moved, entry(ends, digit), own)

        return _loops.repeat(size, move, (running_sum(counts, sizes), order))[1]

    order = _loops.repeat(-(-(32 * (len(keys) - 1) + top_bits) // bits), by_digit, entries)
    return [*get(stacked, slice(None), order)[::-1]], order
