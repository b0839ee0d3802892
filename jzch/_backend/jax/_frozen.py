"""Lookup in a frozen table. It bisects a bucket's records, and does not use the index's tags."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._backend.jax._blocks import BlockSizes, get, once
from jzch._backend.jax._floats import times
from jzch._backend.jax._groups import in_bags
from jzch._backend.jax._hash import U64, Routed, field, hash_of, scale, u32
from jzch._backend.jax._reads import Sources, pool
from jzch._base._contract import Batch, Coding, FrozenArrays, Pooled
from jzch._base._format import MAGIC, FrozenLayout, Layout, Storage

f32 = np.float32
_START = 3  # The word of a bucket that has the row at which its records start.


def lookup(
    arrays: FrozenArrays,
    batch: Batch,
    coding: Coding,
    bags: int,
    unseen_zeros: bool,
    sizes: BlockSizes,
) -> Pooled:
    layouts, magic_ok = arrays.layout[0], has_magic(arrays, coding)
    ids, row = locate(arrays, in_bags(batch, bags))
    row = jnp.where(magic_ok, row, -1)

    def vectors(shard: jax.Array, row: jax.Array) -> jax.Array:
        return decode(coding, get(arrays.records, shard, row))

    dtype = jnp.bfloat16 if coding.is_bfloat16 else f32
    sources = Sources(ids, row, (ids.segment >= 0) & ~magic_ok, vectors, layouts, dtype)
    sums = pool(sources, batch, bags, coding.features, unseen_zeros, sizes)
    rows = jnp.where(row >= 0, ids.segment * arrays.records.shape[1] + row, -1)
    return Pooled(sums, rows, jnp.zeros(2, u32))


def has_magic(arrays: FrozenArrays, coding: Coding) -> jax.Array:
    first = arrays.layout[0, 0]
    return (first[Layout.MAGIC] == MAGIC) & (first[FrozenLayout.CODING] == coding.word)


def locate(arrays: FrozenArrays, batch: Batch) -> tuple[Routed, jax.Array]:
    """Returns the routed ids, whose `segment` is their shard, and each one's row there or -1."""
    ids, bucket = _bucket_place(arrays, batch)
    return ids, _find(arrays, ids, bucket)


def span(arrays: FrozenArrays, table_index: int) -> tuple[jax.Array, jax.Array]:
    """The rows of each shard at which a table's records start and end."""
    count, first = arrays.layout[0, table_index, : FrozenLayout.FIRST + 1].astype(np.int32)
    start, end = (get(arrays.index, slice(None), at, _START) for at in (first, first + count))
    end = jnp.minimum(end, jnp.asarray(arrays.records.shape[1], u32))
    return jnp.minimum(start, end).astype(np.int32), end.astype(np.int32)


def _bucket_place(arrays: FrozenArrays, batch: Batch) -> tuple[Routed, jax.Array]:
    layouts, table_ids, ids = arrays.layout[0], batch.table_ids, U64(batch.low, batch.high)
    hashes = hash_of(layouts, table_ids, ids)
    buckets, first, shards, own = (
        field(w, table_ids) for w in layouts[:, : FrozenLayout.SHARD + 1].T
    )
    shard = scale(hashes.high, shards) - own
    here = (table_ids >= 0) & (table_ids < len(layouts)) & (shard < len(arrays.layout))
    bucket = (first + scale(hashes.high * shards, buckets)).astype(np.int32)
    return once(
        (Routed(ids, table_ids, hashes, jnp.where(here, shard.astype(np.int32), -1)), bucket)
    )


def _find(arrays: FrozenArrays, ids: Routed, bucket: jax.Array) -> jax.Array:
    Range = tuple[jax.Array, jax.Array, jax.Array]

    def halve(state: Range) -> Range:
        low, high, row = state
        middle, is_open = low + (high - low) // 2, low < high
        words = once(get(arrays.records, ids.segment, middle, slice(2)))
        found = hash_of(arrays.layout[0], ids.table_ids, U64(*words.T))
        same = found.high == ids.hash.high
        hit = is_open & same & (found.low == ids.hash.low)
        before = is_open & ((found.high < ids.hash.high) | same & (found.low < ids.hash.low))
        high = jnp.where(hit, low, jnp.where(before, high, middle))
        return jnp.where(before, middle + 1, low), high, jnp.where(hit, middle, row)

    starts = (get(arrays.index, ids.segment, bucket + n, _START) for n in (0, 1))
    low, high = (jnp.where(ids.segment >= 0, each, 0).astype(np.int32) for each in starts)
    low, high = (jnp.clip(each, 0, arrays.records.shape[1]) for each in (low, high))
    first = (low, high, jnp.full_like(low, -1))
    *_, row = lax.while_loop(lambda state: (state[0] < state[1]).any(), halve, first)
    return row


def decode(coding: Coding, records: jax.Array) -> jax.Array:
    shifts = np.arange(0, 32, coding.bits, dtype=u32)
    codes = records[:, coding.leading :, None] >> shifts & u32(2**coding.bits - 1)
    codes = codes.reshape(records.shape[0], -1)[:, : coding.features]
    if coding.storage in (Storage.FLOAT32, Storage.BFLOAT16):
        return (codes << (32 - coding.bits)).view(f32)
    if coding.storage == Storage.FLOAT16:
        size = codes & 0x7FFF
        tiny = size.astype(np.int32).astype(f32) * f32(2**-24)
        bits = jnp.where(size < 0x400, tiny.view(u32), (size << 13) + u32(112 << 23))
        return (bits | (codes & 0x8000) << 16).view(f32)
    step, bias = records[:, 2:3].view(f32), records[:, 3:4].view(f32)
    return times(step, codes.astype(np.int32).astype(f32)) + bias
