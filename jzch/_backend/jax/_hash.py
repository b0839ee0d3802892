"""The seeded hash of an id, in 32-bit arithmetic, and the segment that it picks."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._backend.jax._blocks import get, once, together
from jzch._base import _format, _hashing
from jzch._base._contract import Batch
from jzch._base._format import Layout

u32 = np.uint32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class U64:
    """Unsigned 64-bit numbers, as two uint32 arrays."""

    low: Any
    high: Any

    @classmethod
    def of(cls, number: "int | np.uint64 | U64") -> "U64":
        if isinstance(number, U64):
            return number
        return cls(u32(int(number) % 2**32), u32(int(number) >> 32))

    def __add__(self, other: "U64 | np.uint64") -> "U64":
        other = U64.of(other)
        low = jnp.add(self.low, other.low)
        return U64(low, jnp.add(self.high, other.high) + (low < self.low).astype(u32))

    def __mul__(self, other: "U64 | np.uint64") -> "U64":
        other = U64.of(other)
        cross = jnp.multiply(self.low, other.high) + jnp.multiply(self.high, other.low)
        return U64(jnp.multiply(self.low, other.low), scale(self.low, other.low) + cross)

    def __xor__(self, other: "U64") -> "U64":
        return U64(self.low ^ other.low, self.high ^ other.high)

    def __rshift__(self, bits: int) -> "U64":
        """Shifts right by fewer than 32 bits."""
        return U64(self.low >> bits | self.high << (32 - bits), self.high >> bits)


GOLDEN = U64.of(_format.GOLDEN)


def scale(word: Any, size: Any) -> jax.Array:
    """Maps a uniform word onto [0, size), keeping order: the upper word of their product."""
    word, size = jnp.asarray(word, u32), jnp.asarray(size, u32)
    a, b, c, d = word >> 16, word & 0xFFFF, size >> 16, size & 0xFFFF
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + ((b * c + (middle & 0xFFFF)) >> 16)


def mix64(x: U64) -> U64:
    return once(_hashing.mix64(x))


def mix32(x: jax.Array) -> jax.Array:
    x = (x ^ x >> 16) * u32(0x85EBCA6B)
    x = (x ^ x >> 13) * u32(0xC2B2AE35)
    return x ^ x >> 16


def hash_of(layouts: jax.Array, table_ids: jax.Array, ids: U64) -> U64:
    """Hashes each id with its table's seed, from `layouts`, which is a row of `layout`.

    Within one table, equal hashes mean equal ids.
    """
    return keyed_hash(key_of(layouts, table_ids), ids)


def key_of(layouts: jax.Array, table_ids: jax.Array) -> U64:
    seeds = U64(layouts[:, Layout.SEED_LOW], layouts[:, Layout.SEED_HIGH])
    keys = together(once(_hashing.hash_key(seeds)))
    return U64(field(keys.low, table_ids), field(keys.high, table_ids))


def keyed_hash(key: U64, ids: U64) -> U64:
    return together(once(_hashing.hash_ids(key, ids)))


def field(values: jax.Array, table_ids: jax.Array) -> jax.Array:
    """Takes one value for each table, and returns the value of each id's table."""
    return jnp.broadcast_to(values, table_ids.shape) if len(values) == 1 else get(values, table_ids)


class Routed(NamedTuple):
    """Ids with their hashes and segments. A missing id, or another shard's, has the segment -1."""

    id: U64
    table_ids: jax.Array
    hash: U64
    segment: jax.Array


def route(layouts: jax.Array, first: Any, segments: int, batch: Batch) -> Routed:
    """Finds each id's segment among the `segments` that start at the table's position `first`."""
    ids, table_ids = U64(batch.low, batch.high), batch.table_ids
    hashes = hash_of(layouts, table_ids, ids)
    count, start, run, stride = (
        field(each, table_ids) for each in layouts[:, : Layout.STRIDE + 1].T
    )
    k = scale(hashes.high, count)
    lane = jnp.where(run == 0, 0, jax.lax.div(k, jnp.maximum(run, 1)))
    segment = start + lane * stride + (k - lane * run) - first
    here = (table_ids >= 0) & (table_ids < len(layouts)) & (segment < segments)
    return Routed(ids, table_ids, hashes, once(jnp.where(here, segment.astype(jnp.int32), -1)))


def stream(hashes: U64, purpose: U64, columns: Any) -> jax.Array:
    """Returns [ids, columns] random words, which depend on `purpose` and on every bit of a hash."""
    key = mix64(hashes + (purpose + U64.of(1)) * GOLDEN)
    start = key.low[:, None] + jnp.atleast_2d(jnp.asarray(columns, u32)) * u32(0x9E3779B9)
    return mix32(mix32(start) ^ key.high[:, None])
