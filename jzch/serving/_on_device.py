"""Keeps a shard of a replica's table on an accelerator, and builds its next version there.

The host has only the hashes of the ids. Each device runs its own programs with no collectives, so
an update cannot deadlock with the programs of the serving threads.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax

from jzch._base._array_compat import standard_promotion
from jzch._base._format import BUCKET_ENTRIES
from jzch._base._hashing import hash_ids, hash_key
from jzch._inputs._padding import padded, round_up
from jzch._ops import _stream
from jzch._storage._heads import Numbers, Words
from jzch._storage._records import Keys
from jzch.serving._host_index import buckets_of
from jzch.serving._plan import Plan
from jzch.serving._shard import Delta, Shard

_NO_ROW = 2**31 - 1  # The padding for lists of rows. It is past the end of every shard.


class _Arrays(NamedTuple):
    """One device's copy of a shard."""

    records: jax.Array
    index: jax.Array  # type: ignore[assignment]


class DeviceShard(Shard):
    """A shard whose records and index are only on devices. A device of None is the default one."""

    def __init__(self, hashes: Keys, sizes: Sequence[int], plan: Plan, seeds: Keys) -> None:
        super().__init__(sizes, plan, seeds)
        self._hashes = hashes
        self._copies: dict[Any, _Arrays] = {}

    @classmethod
    def of(cls, shard: Shard, devices: Sequence[Any]) -> Self:
        """Copies a shard to `devices`, unless it is there already."""
        if isinstance(shard, cls):
            return shard
        hashes = shard.hashes()
        made = cls(np.concatenate(hashes), list(map(len, hashes)), shard.plan, shard.seeds)
        with _dispatching():
            made._copies = {d: _Arrays(shard.records_on(d), shard.index_on(d)) for d in devices}
        return made

    def hashes(self) -> list[Keys]:
        return np.split(self._hashes, self.starts[1:-1])

    def search(self, table_index: int, hashes: Keys) -> tuple[Numbers, npt.NDArray[np.bool_]]:
        own = self._hashes[self.starts[table_index] : self.starts[table_index + 1]]
        places = np.searchsorted(own, hashes)
        held = places < len(own)
        held[held] = own[places[held]] == hashes[held]
        return self.starts[table_index] + places, held

    def records_on(self, device: Any) -> jax.Array:
        return self._copies[device].records

    def index_on(self, device: Any) -> jax.Array:
        return self._copies[device].index

    def take(self, rows: Numbers) -> Words:
        device, (records, _) = next(iter(self._copies.items()))
        taken = np.empty((len(rows), self.plan.words), np.uint32)
        with _dispatching():
            for part, length in _blocks(len(rows), self.plan.words):
                block = _take(records, jax.device_put(_padded_rows(rows[part], length), device))
                taken[part] = jax.device_get(block)[: len(taken[part])]
        return taken

    def changed(self, delta: Delta, plan: Plan) -> Self:
        hashes, targets = self._hashes, np.concatenate(delta.targets)
        if delta.moves_rows:
            come = np.concatenate([each.hashes[each.new] for each in delta.changes])
            places = delta.added - np.arange(len(come))
            hashes = np.insert(np.delete(hashes, delta.gone), places, come)
        written = np.concatenate([each.records for each in delta.changes])
        made = type(self)(hashes, delta.sizes, plan, self.seeds)
        with _dispatching():
            for device, (records, index) in self._copies.items():
                records = _written(_moved(records, delta, plan, device), targets, written, device)
                if delta.moves_rows or plan != self.plan:
                    tables = self.seeds, made.starts[1:], np.array(plan.firsts, np.uint64)
                    on_device = jax.device_put(tables, device)
                    index = _index(plan.shards, plan.buckets, records, *on_device)
                made._copies[device] = _Arrays(records, index)
        # Waiting here raises a device's error in `refresh`, before readers can see the version.
        jax.block_until_ready([*made._copies.values()])
        return made


@contextlib.contextmanager
def _dispatching() -> Iterator[None]:
    """Sets aside this thread's mesh and settings, and allows the 64-bit types of hashes."""
    with jax.set_mesh(None), jax.enable_x64(True), standard_promotion():
        yield


def _moved(old: jax.Array, delta: Delta, plan: Plan, device: Any) -> jax.Array:
    """Builds a new array from the old records that stay."""
    length = round_up(max(len(delta.gone), len(delta.added)))
    gaps = delta.gone - np.arange(len(delta.gone))
    moves = _padded_rows(gaps, length), _padded_rows(delta.added, length)
    return _move(plan.rows, old, *jax.device_put(moves, device))


def _written(records: jax.Array, rows: Numbers, values: Words, device: Any) -> jax.Array:
    """Writes `values` to some rows of `records`, which is donated."""
    for part, length in _blocks(len(rows), values.shape[1]):
        block = _padded_rows(rows[part], length), padded(values[part], length)
        # Wait for the previous block, so that blocks do not pile up on the device.
        records = _put(records.block_until_ready(), *jax.device_put(block, device))
    return records


def _blocks(count: int, words: int) -> Iterator[tuple[slice, int]]:
    """Splits `count` records into slices, each with a padded length, so few programs compile."""
    length = min(round_up(count), round_up(_stream.BLOCK_BYTES // (8 * words)))
    return ((slice(first, first + length), length) for first in range(0, count, length))


def _padded_rows(rows: Numbers, length: int) -> Any:
    return padded(rows.astype(np.int32), length, _NO_ROW)


@jax.jit
def _take(records: jax.Array, rows: jax.Array) -> jax.Array:
    """Gathers rows. A row that is past the end reads zeros."""
    return records.at[0, rows].get(mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnums=0)
def _move(rows: int, old: jax.Array, gaps: jax.Array, added: jax.Array) -> jax.Array:
    """Copies the old rows that stay, including spare rows. The caller must fill the `added` rows.

    `gaps` has, for each old row that is removed, the number of rows before it that stay.
    """
    ranks = jnp.ones(rows, np.int32).at[added].set(0, mode="drop").cumsum(dtype=np.int32) - 1
    skipped = jnp.zeros(rows, np.int32).at[gaps].add(1, mode="drop").cumsum(dtype=np.int32)
    sources = ranks + skipped.at[ranks].get(mode="clip")
    return _take(old, sources.astype(np.uint32))[None]  # A spare row's source may pass 2**31.


@functools.partial(jax.jit, donate_argnums=0)
def _put(records: jax.Array, rows: jax.Array, block: jax.Array) -> jax.Array:
    return records.at[0, rows].set(block, mode="drop")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _index(
    shards: int,
    length: int,
    records: jax.Array,
    seeds: jax.Array,
    ends: jax.Array,
    firsts: jax.Array,
) -> jax.Array:
    """Builds the same index as `_host_index.built`, from the ids in the records.

    `ends` has the row after each table's last row.
    """
    rows = jnp.arange(records.shape[1], dtype=np.int32)
    table_ids = jnp.searchsorted(ends[:-1], rows, side="right")
    low, high = (records[0, :, word].astype(np.uint64) for word in (0, 1))
    hashes = hash_ids(hash_key(seeds)[table_ids], high << 32 | low)
    buckets = firsts[table_ids] + buckets_of(hashes, shards, jnp.diff(firsts)[table_ids])
    buckets = jnp.where(rows < ends[-1], buckets.astype(np.int32), length)
    counts = jnp.zeros(length, np.int32).at[buckets].add(1, mode="drop")
    starts = counts.cumsum(dtype=np.int32) - counts
    entries = np.arange(BUCKET_ENTRIES, dtype=np.int32)
    tags = jnp.maximum(hashes.astype(np.uint8), 1).at[starts[:, None] + entries].get(mode="clip")
    tags = jnp.where(entries < counts[:, None], tags, 0).reshape(length, -1, 4)
    starts = jnp.where(jnp.arange(length, dtype=np.uint64) <= firsts[-1], starts, 0)
    words = lax.bitcast_convert_type(tags, np.uint32), starts.astype(np.uint32)[:, None]
    return jnp.concatenate(words, axis=1)[None]
