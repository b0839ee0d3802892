"""Sorts a batch by segment and hash."""

import jax
import jax.numpy as jnp
from jax import lax

from jzch._backend.jax._blocks import Pace, get
from jzch._backend.jax._hash import u32

_Sorted = tuple[list[jax.Array], jax.Array]
_FEW = 1024


def sort(keys: list[jax.Array], top_bits: int, pace: Pace) -> _Sorted:
    """The sorted keys, and the entry that each came from. Equal keys keep their order.

    A key is some words, the highest first. That one has `top_bits`, and the others are random.
    """
    size = len(keys[0])
    entries, entry_bits = jnp.arange(size, dtype=jnp.int32), (size - 1).bit_length()

    def compare_all() -> _Sorted:
        # With the entry as a last key, the quicker unstable sort will do.
        *words, order = lax.sort((*keys, entries), is_stable=False, num_keys=len(keys) + 1)
        return words, order

    # On the CPU, XLA sorts one array of words some eight times as fast as several. So this sorts
    # words of a digit and a place, for enough of the highest digits to tell nearly all keys apart.
    bits = 32 - entry_bits
    passes = -(-(top_bits + 2 * entry_bits + 2) // bits)
    if not pace.on_cpu or size <= _FEW or passes > 5:
        return compare_all()
    order = entries
    for digit in reversed(range(passes)):
        digits = get(_bits(keys, 32 - top_bits + digit * bits, bits), order)
        places = lax.sort(digits << entry_bits | entries.astype(u32)) & u32(2**entry_bits - 1)
        order = get(order, places.astype(jnp.int32))
    words = [get(key, order) for key in keys]
    falls = jnp.zeros(size - 1, bool)
    for word in reversed(words):
        falls = jnp.where(word[1:] == word[:-1], falls, word[1:] < word[:-1])
    return lax.cond(falls.any(), compare_all, lambda: (words, order))


def _bits(keys: list[jax.Array], first: int, count: int) -> jax.Array:
    """Some bits of each key, counted from the top."""
    word, skip = divmod(first, 32)
    high, low, *_ = [*keys[word:], *[jnp.zeros_like(keys[0])] * 2]
    return (high << skip | low >> 1 >> (31 - skip)) >> (32 - count)
