"""Encodes rows as frozen records, a block at a time, from device or host memory."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jzch._base import _hosts, _mesh
from jzch._base._array_compat import standard_promotion
from jzch._base._buffers import aligned
from jzch._base._contract import Coding, TableAndState
from jzch._base._format import Slot
from jzch._inputs._padding import padded
from jzch._ops import _stream
from jzch._ops._rows import Rows
from jzch._storage._heads import Numbers, Words
from jzch.serving import _encoding

_SHORT = 32  # When there are few rows to encode, blocks are this many times shorter.
_IN_FLIGHT = 2  # How many blocks are being encoded while the host copies an earlier block.


@contextlib.contextmanager
def dispatching() -> Iterator[None]:
    """Sets aside the caller's mesh and transfer guard while this package runs its own programs."""
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        yield


def encoded(coding: Coding, rows: Rows) -> Rows:
    """Returns `rows` with each vector replaced by its record, on the same devices or host."""
    if isinstance(rows.weights, jax.Array):
        records = _encode(coding, _mesh.axes_of(rows.weights), rows.slots, rows.weights)
        return rows._replace(weights=records)
    return rows._replace(weights=records_of(coding, rows.slots, rows.weights))


def records_of(coding: Coding, ids: Words, vectors: Any) -> Words:
    """Encodes host arrays as records. Each row of `ids` starts with the two words of an id."""
    records = np.empty((len(ids), coding.words), np.uint32)
    fill(records, _from_host(coding, ids, vectors, np.arange(len(ids))))
    return records


def records_at(coding: Coding, stored: TableAndState, places: Numbers) -> Iterator[jax.Array]:
    """Yields the records of the rows at the flat indices `places`, in blocks.

    The last block is padded. The table must be on one device, or be one that `_stream` reads on the
    host.
    """
    slots, weights = stored.arrays.slots, stored.arrays.weights
    if not _stream.is_read_on_host(stored):
        return _from_device(coding, stored, places)
    ids, vectors = (_hosts.to_host(each).reshape(-1, each.shape[-1]) for each in (slots, weights))
    return _from_host(coding, ids, vectors, places)


def fill(records: Words, blocks: Iterable[jax.Array]) -> None:
    """Copies the blocks into `records`, without their padding."""
    pending: list[jax.Array] = []

    def copy(rest: Words) -> Words:
        block = _hosts.to_host(pending.pop(0))[: len(rest)]
        rest[: len(block)] = block
        return rest[len(block) :]

    for block in blocks:
        pending.append(block)
        if len(pending) > _IN_FLIGHT:
            records = copy(records)
    while pending:
        records = copy(records)


def _from_host(coding: Coding, ids: Words, vectors: Any, places: Numbers) -> Iterator[jax.Array]:
    """Encodes blocks that NumPy gathers, so that two programs serve tables of every size."""
    # A block is half the size of a stream's, so it is still in the CPU's cache when it is encoded.
    length = math.ceil(_stream.BLOCK_BYTES / 2 / _stream.row_bytes(coding.features, 0))
    length //= _SHORT if len(places) < length // 4 else 1
    # Buffers are reused, since new pages cost more than the gather.
    used: list[tuple[Any, jax.Array]] = []
    for block in _blocks(places, length):
        if len(used) > _IN_FLIGHT:
            rows, _ = jax.block_until_ready(used.pop(0))
        else:
            rows = aligned((len(block), coding.features), vectors.dtype)
        # The default mode, "raise", would copy through a temporary buffer.
        vectors.take(block, axis=0, out=rows, mode="clip")
        with dispatching():
            records = _encode(coding, (), ids.take(block, axis=0), rows)
        used.append((rows, records))
        yield records


def _from_device(coding: Coding, stored: TableAndState, places: Numbers) -> Iterator[jax.Array]:
    source = _stream.Live(stored, _mesh.axes_of(stored.arrays.weights))
    for block in _blocks(places, _stream.BLOCK_BYTES // source.row_bytes):
        with dispatching():
            rows = encoded(coding, source.take(block, len(block)))
        yield rows.weights


def _blocks(places: Numbers, length: int) -> Iterator[Numbers]:
    """Splits `places` into blocks of equal length. The last is padded with its own first row."""
    length = max(length, 1)
    for first in range(0, len(places), length):
        block = places[first : first + length]
        yield block if len(block) == length else padded(block, length, int(block[0]))


@functools.partial(jax.jit, static_argnums=(0, 1))
@standard_promotion()
def _encode(coding: Coding, axes: tuple[str, ...], ids: jax.Array, vectors: jax.Array) -> jax.Array:
    def on_shard(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        return _encoding.encode(coding, rows[0][:, : Slot.STAMP], rows[1])

    return _mesh.on_shards(axes, on_shard, (ids, vectors))
