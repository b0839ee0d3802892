"""Freezes a table on one device by gathering its rows in the order of their records.

The host sorts the ids and builds the index. An accelerator's vectors are never copied to the host.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jzch._base import _format, _hosts, _mesh
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import TableAndState
from jzch._base._format import Head, Slot
from jzch._ops import _stream
from jzch._storage import _heads, _records
from jzch._storage._frozen import FrozenTable
from jzch._storage._heads import Numbers
from jzch._storage._records import Keys
from jzch.serving import _encoder
from jzch.serving._encoding import FAULT_WORD, TOO_LARGE
from jzch.serving._source import FreezeSource
from jzch.serving._stack import FrozenShards, Stack


def can_freeze(stored: TableAndState, sharding: NamedSharding | None) -> bool:
    """Whether this process holds the source and the result, and can read any row by itself."""
    in_one_place = _stream.is_read_on_host(stored) or len(stored.arrays.weights.devices()) == 1
    return in_one_place and _hosts.is_local((stored, sharding))


def frozen(
    source: FreezeSource, stack: Stack, stored: TableAndState, sharding: NamedSharding | None
) -> FrozenTable:
    parts: list[Numbers] = []

    def hashes() -> Iterator[tuple[int, Keys]]:
        for table_index, own, places in _sorted_segments(source, stored):
            parts.append(places)
            yield table_index, own

    shards = FrozenShards.empty(stack, hashes(), sharding)
    places = np.concatenate(parts)
    parts.clear()
    # Records computed from a table that is committed to its device would be committed too. The
    # result must not be, so such records pass through the host.
    if sharding is None and not _stream.is_read_on_host(stored) and not _is_committed(stored):
        blocks = _encoder.records_at(stack.coding, stored, places)
        records, is_sound = _joined(blocks, max(len(places), 1), stack.coding.words)
        if is_sound:  # Otherwise the host path below raises an error that names the id.
            return shards.table(records)
    for shard, runs in shards.runs():
        own = np.concatenate([places[run] for run in runs])
        _encoder.fill(shard.records[: len(own)], _encoder.records_at(stack.coding, stored, own))
        for table_index, span in enumerate(itertools.pairwise(shard.starts)):
            source.check(table_index, shard.records[slice(*span)])
    return shards.table()


def _sorted_segments(
    source: FreezeSource, stored: TableAndState
) -> Iterator[tuple[int, Keys, Numbers]]:
    """Yields each segment's table index, hashes and flat row numbers, in order of table and hash.

    The top bits of a hash choose its segment, so each segment is sorted separately.
    """
    slots = stored.arrays.slots
    on_host = _hosts.to_host(slots) if _stream.is_read_on_host(stored) else None
    positions = _hosts.to_host(stored.arrays.heads)[:, Head.POSITION]
    segment_tables = _heads.segment_tables(_heads.layouts_of(stored.arrays.layout), positions)
    order = np.argsort(positions)
    dtype = np.min_scalar_type(-slots.shape[0] * slots.shape[1])
    for table_index, number in enumerate(source.numbers):
        last = np.zeros(0, np.uint64)
        for segment in order[segment_tables[order] == number].tolist():
            if on_host is None:
                with _encoder.dispatching():
                    own = _hosts.to_host(_segment(slots, segment))
            else:
                own = on_host[segment]
            rows = np.flatnonzero(own[:, Slot.SCORE] >= _format.HELD)
            hashes = source.stack.tables[table_index].hashes(_records.ids_of(own)[rows])
            by_hash = np.argsort(hashes)
            hashes = hashes[by_hash]
            if len(hashes) and (last >= hashes[0]).any():
                raise ValueError("A table has an id twice or out of its segment, so it is damaged.")
            last = hashes[-1:] if len(hashes) else last
            yield table_index, hashes, (rows[by_hash] + segment * len(own)).astype(dtype)


def _is_committed(stored: TableAndState) -> bool:
    return any(getattr(array, "committed", False) for array in jax.tree.leaves(stored))


def _joined(blocks: Iterable[jax.Array], rows: int, words: int) -> tuple[jax.Array, bool]:
    """Joins the blocks on their device, without padding. Also returns True if none has a fault."""
    with _encoder.dispatching():
        records, worst, first = jnp.zeros((1, rows, words), np.uint32), jnp.uint32(0), 0
        for block in blocks:
            # Wait for the previous block, so that blocks do not pile up on the device.
            records, worst = _put(records.block_until_ready(), worst, block, np.int32(first))
            first += len(block)
        return records, bool(_hosts.to_host(worst) < TOO_LARGE)


@jax.jit
def _segment(slots: jax.Array, segment: int) -> jax.Array:
    return _mesh.with_auto_axes(operator.getitem, None, slots, segment)


@functools.partial(jax.jit, donate_argnums=0)
@standard_promotion()
def _put(
    records: jax.Array, worst: jax.Array, block: jax.Array, first: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Writes a block at row `first`, and updates `worst`, the highest fault word so far.

    A block's padding repeats one of its rows, so the padding adds no fault.
    """
    rows = first + jnp.arange(len(block), dtype=np.int32)
    records = records.at[0, rows].set(block, mode="drop", unique_indices=True)
    return records, jnp.maximum(worst, block[:, FAULT_WORD].max())
