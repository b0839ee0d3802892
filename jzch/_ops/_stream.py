"""Reads all the rows of a table, live, frozen or saved, a block at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _backend
from jzch._base import _format, _hosts, _loops, _mesh
from jzch._base._contract import TableAndState
from jzch._base._format import Head
from jzch._base._moves import in_host_memory
from jzch._inputs import _padding
from jzch._ops._rows import Rows
from jzch._storage import _frozen, _heads, _offload
from jzch._storage._frozen import FrozenTable
from jzch._storage._heads import Numbers, Words

BLOCK_BYTES = 8 << 20

_T = TypeVar("_T")
Convert = Callable[[Rows], Rows]


class Source(Protocol):
    """What a stream reads from. `rows` is the number of rows in a segment."""

    rows: int
    row_bytes: int

    def take(self, places: Numbers, length: int) -> Rows:
        """Returns the rows with these flat numbers.

        It may leave out free rows, or pad the block with free rows up to `length`.
        """


def stream(source: Source, segments: Numbers, block_bytes: int | None = None) -> Iterator[Rows]:
    """Yields all the rows of these segments.

    A block has whole segments, if a segment fits in it.
    """
    total = len(segments) * source.rows
    length = max(1, min(total, (block_bytes or BLOCK_BYTES) // source.row_bytes))
    length -= length % source.rows if length > source.rows else 0
    for first in range(0, total, length):
        which, row = np.divmod(np.arange(first, min(first + length, total)), source.rows)
        yield source.take(segments[which] * source.rows + row, length)


def row_bytes(features: int, words: int) -> int:
    """Returns the size of a row with a float32 vector, which is how it is put into a table."""
    return 4 * (_format.SLOT_WORDS + features + words)


class Live:
    """A `Source` for a live table. On a mesh, a block has the same row numbers from every shard.

    Attributes:
        segments: The number of segments on each shard.
    """

    def __init__(self, stored: TableAndState, axes: tuple[str, ...], vectors: bool = True) -> None:
        weights, state = stored.arrays.weights, stored.state.rows
        self._stored, self._axes, self._vectors = _offload.retyped(stored), axes, vectors
        shards = _mesh.shards_of(axes, weights) if axes else None
        self.shards = shards.size if shards else 1
        self.segments, self.rows = len(weights) // self.shards, weights.shape[1]
        words = 0 if state is None else state.shape[-1]
        self.row_bytes = row_bytes(stored.arrays.features * vectors, words)

    def take(self, places: Numbers, length: int) -> Rows:
        indices = _padding.padded(places.astype(np.int32), length, -1)
        return _take_on_shards(self._axes, self._vectors, self._stored, indices)


def held_rows(
    stored: TableAndState,
    segments: Numbers | None = None,
    vectors: bool = True,
    convert: Convert = lambda rows: rows,
) -> Iterator[Rows]:
    """Yields the rows that have a vector, in blocks on the host.

    If the table spans several processes, all of them must call this.

    Args:
        segments: The segments that are wanted. Rows of other segments may come too.
        vectors: Whether to read the vectors.
        convert: Changes each block, row by row, before it leaves the devices that read it.
    """
    weights = stored.arrays.weights
    segments = np.arange(len(weights)) if segments is None else segments
    if is_read_on_host(stored):
        yield from (convert(rows.held()) for rows in stream(_OnHost(stored, vectors), segments))
        return
    with jax.set_mesh(None):
        source = Live(stored, _mesh.axes_of(weights), vectors)
    segments = np.unique(segments % source.segments)
    blocks = map(convert, stream(source, segments, BLOCK_BYTES // source.shards))
    while True:
        # These contexts must not stay open across a yield, where the caller's code runs.
        with jax.set_mesh(None), jax.transfer_guard_host_to_device("allow"):
            rows = jax.tree.map(_hosts.to_host, next(blocks, None))
        if rows is None:
            return
        yield rows.held()


def rows_at(stored: TableAndState, places: Numbers, convert: Convert) -> Iterator[Rows]:
    """Yields the held rows with these ascending flat numbers, in blocks on the host.

    `convert`, and the rule for several processes, are as in `held_rows`.
    """
    step = max(1, BLOCK_BYTES // row_bytes(stored.arrays.features, 0))
    blocks = (places[first : first + step] for first in range(0, len(places), step))
    if is_read_on_host(stored):
        source = _OnHost(stored, True)
        return (convert(source.take(block, step)) for block in blocks)
    return (_gathered(stored, block, convert) for block in blocks)


def _gathered(stored: TableAndState, places: Numbers, convert: Convert) -> Rows:
    """Gathers a block of rows on the devices, and copies it to the host.

    Each shard's row numbers are padded to a rounded length, so that few programs are compiled.
    """
    with jax.set_mesh(None), jax.transfer_guard_host_to_device("allow"):
        source = Live(stored, axes := _mesh.axes_of(stored.arrays.weights))
        shard, row = np.divmod(places, source.segments * source.rows)
        rank = np.arange(len(places)) - np.searchsorted(shard, shard)
        indices = np.full((source.shards, _padding.round_up(int(rank.max()) + 1)), -1, np.int32)
        indices[shard, rank] = row
        rows = jax.tree.map(
            _hosts.to_host, convert(_take_own(axes, _offload.retyped(stored), indices.reshape(-1)))
        )
    return rows.pick(shard * indices.shape[1] + rank)


def frozen_records(table: FrozenTable, indices: Sequence[int]) -> Iterator[tuple[int, Words]]:
    """Yields the records of these tables of a frozen stack, in blocks on the host.

    Each block comes after its table's index. If the table spans several processes, all of them must
    call this.
    """
    spans, (shards, rows, _) = _frozen.spans(table)[:, indices], table.records.shape
    length = max(1, min(rows, BLOCK_BYTES // (shards * row_bytes(table.features, 0))))
    records = _hosts.to_host(table.records) if _is_cheap_on_host(table.records) else table.records
    for first in range(spans.min(), spans.max(), length):
        block = _records_from(records, first, length)
        starts, ends = np.clip(spans - first, 0, length).T
        for n in np.flatnonzero((starts < ends).any(axis=1)).tolist():
            by_shard = zip(block, starts[n], ends[n], strict=True)
            yield indices[n], np.concatenate([own[start:end] for own, start, end in by_shard])


def _records_from(records: jax.Array | Words, first: int, length: int) -> Words:
    """Returns the same range of records from every shard, on the host."""
    if not isinstance(records, jax.Array):
        return records[:, first : first + length]
    at = min(first, records.shape[1] - length)  # Blocks of one length share a compiled program.
    with jax.set_mesh(None), jax.transfer_guard_host_to_device("allow"):
        block = _hosts.to_host(jax.lax.dynamic_slice_in_dim(records, at, length, axis=1))
    return block[:, first - at :]


def take(stored: TableAndState, places: jax.Array, vectors: bool = True) -> Rows:
    """Gathers some rows of one shard, under `jit`. A place of -1 gives a free row."""
    arrays, real, places = stored.arrays, places[:, None] >= 0, jnp.maximum(places, 0)

    def pick(array: jax.Array) -> jax.Array:
        if in_host_memory(array):
            return _backend.take_rows(array, places)
        return array.reshape(-1, array.shape[-1]).at[places].get(mode="promise_in_bounds")

    table_ids = _format.tables_at(arrays.layout[0], arrays.heads[:, Head.POSITION])
    return Rows(
        jnp.where(real, pick(arrays.slots), 0),
        table_ids[places // arrays.slots.shape[1]],
        pick(arrays.weights) if vectors else None,
        None if stored.state.rows is None else pick(stored.state.rows),
    )


def fold_blocks(weights: jax.Array, body: Callable[[jax.Array, _T], _T], carry: _T) -> _T:
    """Under `jit`, folds `body` over the flat numbers of one shard's rows, a block at a time.

    All blocks have the same length, so the last overlaps the one before it.
    """
    total = weights.shape[0] * weights.shape[1]
    length = min(total, max(1, BLOCK_BYTES // row_bytes(weights.shape[-1], 0)))

    def step(i: jax.Array, carry: _T) -> _T:
        first = jnp.minimum(i * length, total - length)
        return body(first + jnp.arange(length, dtype=np.int32), carry)

    return _loops.repeat(-(-total // length), step, carry)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _take_on_shards(
    axes: tuple[str, ...], vectors: bool, stored: TableAndState, places: jax.Array
) -> Rows:
    return _mesh.on_shards(axes, functools.partial(take, vectors=vectors), stored, places)


@functools.partial(jax.jit, static_argnums=0)
def _take_own(axes: tuple[str, ...], stored: TableAndState, places: jax.Array) -> Rows:
    return _mesh.on_shards(axes, lambda split: take(*split), (stored, places))


class _OnHost(Live):
    """A `Source` that reads with NumPy, and so compiles nothing."""

    def __init__(self, stored: TableAndState, vectors: bool) -> None:
        super().__init__(stored, (), vectors)
        arrays = stored.arrays
        wanted = Rows(arrays.slots, None, arrays.weights if vectors else None, stored.state.rows)
        self._flat = jax.tree.map(lambda a: _hosts.to_host(a).reshape(-1, a.shape[-1]), wanted)
        positions = _hosts.to_host(arrays.heads)[:, Head.POSITION]
        self._segment_tables = _heads.segment_tables(_heads.layouts_of(arrays.layout), positions)

    def take(self, places: Numbers, length: int) -> Rows:
        places = places[self._flat.slots[places, _format.Slot.SCORE] != 0]
        rows = jax.tree.map(lambda array: array.take(places, axis=0), self._flat)
        return rows._replace(table_ids=self._segment_tables[places // self.rows])


def is_read_on_host(stored: TableAndState) -> bool:
    """Whether the table's rows are read with NumPy, instead of a compiled program."""
    return _is_cheap_on_host(stored.arrays.weights) or not _takes_a_program(stored)


def _is_cheap_on_host(array: Any) -> bool:
    """Whether NumPy can read the array in place, or a copy of it is no larger than a block."""
    if not isinstance(array, jax.Array) or math.prod(array.shape) * 4 <= BLOCK_BYTES:
        return True
    return [device.platform for device in array.devices()] == ["cpu"]


def _takes_a_program(stored: TableAndState) -> bool:
    """Whether a compiled program can read the table.

    The table must be in the memory of one set of devices, and no `jit` may be tracing.
    """
    places = {frozenset(a.devices()) for a in jax.tree.leaves(stored) if isinstance(a, jax.Array)}
    on_devices = len(places) == 1 and not in_host_memory(stored.arrays.slots)
    return on_devices and not _padding.is_tracing()
