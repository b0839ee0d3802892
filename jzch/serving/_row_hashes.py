"""Finds the rows of a table that changed, by 64-bit row hashes that stay on the table's devices."""

import functools
import secrets

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend import mix32, take_rows
from jzch._base import _format, _hosts, _mesh
from jzch._base._array_compat import standard_promotion
from jzch._base._format import Slot
from jzch._base._moves import in_host_memory
from jzch._ops._stream import fold_blocks
from jzch._storage._heads import Numbers
from jzch._storage._offload import retyped
from jzch._storage._table import Table
from jzch.serving._encoder import dispatching

u32 = np.uint32
_SAME, _FREED, _WRITTEN = range(3)
Pair = tuple[jax.Array, jax.Array]


class RowHashes:
    """A hash of each row's id and vector, with random keys. The hash of a free row is 0."""

    def __init__(self, table: Table) -> None:
        random = np.random.default_rng(secrets.randbits(128))
        self._keys = random.integers(2**32, size=(2, table.features + Slot.STAMP), dtype=u32)
        self._row_hashes: Pair | None = None

    def update(self, table: Table) -> tuple[Numbers, Numbers]:
        """Returns the flat numbers of the rows freed, and of those written, since the last call."""
        with dispatching():
            hashes = _hash(
                _mesh.axes_of(table.slots), table.slots, retyped(table.weights), self._keys
            )
            fates = _hosts.to_host(_compare(hashes, self._row_hashes)).reshape(-1)
        self._row_hashes, changed = hashes, np.flatnonzero(fates != _SAME)
        return changed[fates[changed] == _FREED], changed[fates[changed] == _WRITTEN]


@jax.jit
@standard_promotion()
def _compare(new: Pair, old: Pair | None) -> jax.Array:
    low, high = old or (0, 0)
    fate = jnp.where((new[0] | new[1]) == 0, np.uint8(_FREED), np.uint8(_WRITTEN))
    return fate * ((new[0] != low) | (new[1] != high))


@functools.partial(jax.jit, static_argnums=0)
@standard_promotion()
def _hash(axes: tuple[str, ...], slots: jax.Array, weights: jax.Array, keys: jax.Array) -> Pair:
    return _mesh.on_shards(axes, _hash_shard, (slots, weights), keys)


def _hash_shard(rows: tuple[jax.Array, jax.Array], keys: jax.Array) -> Pair:
    slots, weights = rows
    if not in_host_memory(weights):
        return _hash_rows(slots, weights, keys)

    def hash_block(places: jax.Array, hashes: Pair) -> Pair:
        at = jnp.divmod(places, slots.shape[1])
        new = _hash_rows(slots[at][None], take_rows(weights, places)[None], keys)
        return hashes[0].at[at].set(new[0][0]), hashes[1].at[at].set(new[1][0])

    return fold_blocks(weights, hash_block, (jnp.zeros(slots.shape[:2], u32),) * 2)


def _hash_rows(slots: jax.Array, weights: jax.Array, keys: jax.Array) -> Pair:
    bits = lax.bitcast_convert_type(weights, f"uint{8 * weights.dtype.itemsize}").astype(u32)
    of_id = _sums(slots[..., : Slot.STAMP], keys[:, : Slot.STAMP])
    of_vector = _sums(bits, keys[:, Slot.STAMP :])
    low, high = (
        jnp.where(slots[..., Slot.SCORE] >= _format.HELD, a + b, 0)
        for a, b in zip(of_id, of_vector, strict=True)
    )
    return low, high


def _sums(words: jax.Array, keys: jax.Array) -> Pair:
    """Returns two keyed sums over the last axis, in which each term is a bijection of its word.

    Both sums are one reduction, which XLA fuses with no intermediate array.
    """
    low = mix32(words ^ keys[0][None, None])
    high = (low ^ keys[1][None, None]) * u32(0x9E3779B9)
    terms, zeros = (low, high ^ high >> 15), (u32(0), u32(0))
    sums: Pair = lax.reduce(terms, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (2,))
    return sums
