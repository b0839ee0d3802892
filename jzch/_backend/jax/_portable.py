"""`Portable`, the JAX backend's implementation of `Backend`."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._backend.jax import _frozen, _groups, _reads, _search
from jzch._backend.jax._blocks import BlockSizes, block_sizes_for
from jzch._backend.jax._writes import Writer
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import (
    Batch,
    Coding,
    FrozenArrays,
    Located,
    Merged,
    Mover,
    Part,
    Picked,
    Pooled,
    Span,
    TableAndState,
    TableArrays,
    Write,
    bag_ids_of,
)
from jzch._base._format import Operation
from jzch._base._moves import in_host_memory
from jzch._base._symbols import at_least_one


class Portable:
    """A `Backend` that runs on any platform.

    Args:
        from_host: Reads the vectors of a table in host memory, in place of XLA's gather there.
    """

    def __init__(self, platforms: Sequence[str], from_host: Mover | None = None) -> None:
        self.platforms, self.mover = platforms, None
        self._sizes = block_sizes_for(platforms)._replace(from_host=from_host)

    def zeros(self, *, shape: tuple[int, ...], dtype: np.dtype[Any]) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def lookup(
        self, arrays: TableArrays, batch: Batch, *, bags: int, unseen_zeros: bool, alone: bool
    ) -> Pooled:
        found = _lookup(
            arrays, _occupied(batch, bags), at_least_one(bags), unseen_zeros, self._sizes
        )
        return Pooled(found.sums[:bags], found.hints[: batch.low.size], found.token)

    def lookup_frozen(
        self, arrays: FrozenArrays, batch: Batch, *, coding: Coding, bags: int, unseen_zeros: bool
    ) -> Pooled:
        full = _occupied(batch, bags)
        found = _lookup_frozen(arrays, full, coding, at_least_one(bags), unseen_zeros, self._sizes)
        return Pooled(found.sums[:bags], found.hints[: batch.low.size], found.token)

    def lookup_side_by_side(
        self,
        arrays: TableArrays | FrozenArrays,
        batch: Batch,
        *,
        coding: Coding | None,
        spans: Sequence[Span],
        bags: int,
        dtype: np.dtype[Any],
        unseen_zeros: bool,
    ) -> Pooled:
        batch, count = _in_turn(batch, spans, bags), bags * len(spans)
        if coding is None:
            found = _lookup(arrays, batch, count, unseen_zeros, self._sizes)
        else:
            found = _lookup_frozen(arrays, batch, coding, count, unseen_zeros, self._sizes)
        sums = found.sums.reshape(len(spans), bags, -1).swapaxes(0, 1)
        return Pooled(sums.reshape(count, -1).astype(dtype), found.hints, found.token)

    def locate(self, arrays: TableArrays, batch: Batch, *, for_fetch: bool) -> Located:
        rows, token = _locate(arrays, _occupied(batch, 1), for_fetch, self._sizes)
        return Located(rows[: batch.low.size], token)

    def search(
        self,
        arrays: TableArrays | FrozenArrays,
        queries: jax.Array,
        excluded: Batch,
        partition: jax.Array,
        *,
        coding: Coding | None,
        table_index: int,
        k: int,
        capacity: int | None,
        alone: bool,
    ) -> Picked:
        excluded = _occupied(excluded, queries.shape[0])
        return _search_in(
            arrays, queries, excluded, partition, coding, table_index, k, capacity, self._sizes
        )

    def merge(
        self,
        layouts: jax.Array,
        batch: Batch,
        values: jax.Array,
        *,
        segments: int,
        width: int,
        sums: int | None,
    ) -> Merged:
        full = _occupied(batch, len(values))
        merged = _merge(
            layouts, full, _with_a_bag(values, width), segments, width, sums, self._sizes
        )
        return jax.tree.map(lambda array: array[: batch.low.size], merged)

    def write(
        self, writes: Sequence[Write], after: Sequence[jax.Array], *, operation: Operation
    ) -> list[TableAndState]:
        for each in writes:
            self._check_writable(each.stored.arrays.weights)
        return [
            _write(_prepared(each, operation), after, operation, self._sizes) for each in writes
        ]

    def _check_writable(self, weights: jax.Array) -> None:
        if in_host_memory(weights) and not self._sizes.on_cpu:
            raise NotImplementedError(
                "On an accelerator, only jzch's CUDA kernels can write a table with "
                "memory='host'. The JAX backend would copy the whole table in every step. Install "
                "the kernels (`python -m jzch check` says how), or use memory='device' or "
                "jzch.tiers."
            )


def _in_turn(batch: Batch, spans: Sequence[Span], bags: int) -> Batch:
    """Renumbers the bags, so that each feature's bags follow those of the feature before it."""
    if len({*spans}) == 1 and not spans[0].jagged:
        return batch._replace(bag_ids=None)
    table_ids, bag_ids, first = [], [], 0
    for i, (size, jagged) in enumerate(spans):
        own = jax.tree.map(operator.itemgetter(slice(first, first + size)), batch)
        own = _groups.in_bags(own if jagged else own._replace(bag_ids=None), bags)
        table_ids.append(own.table_ids)
        bag_ids.append(i * bags + bag_ids_of(own, bags).clip(0, bags - 1))
        first += size
    return batch._replace(table_ids=jnp.concatenate(table_ids), bag_ids=jnp.concatenate(bag_ids))


def _prepared(write: Write, operation: Operation) -> Write:
    """Pads a write's part to at least two entries and one bag, and casts its control's scalars."""
    nothing = jnp.zeros(0, jnp.uint32)
    values, given, hints = write.part or (np.zeros((0, 0)), Batch(nothing, nothing, nothing), None)
    batch = _occupied(given, len(values))
    width = write.stored.arrays.features if operation.applies_rule else values.shape[1]
    if batch.low.size == 1:  # XLA turns a gather of one row into a slice, and copies the table.
        batch = jax.tree.map(lambda array: jnp.repeat(array, 2), batch)
        bag_ids = jnp.zeros(2, jnp.int32) if batch.bag_ids is None else batch.bag_ids
        batch = batch._replace(table_ids=batch.table_ids.at[1].set(-1), bag_ids=bag_ids)
    part = Part(_with_a_bag(values, width), batch, hints if batch is given else None)
    control = write.control
    words = control._replace(rate=None, settings=None)
    typed = jax.tree.map(lambda word: jnp.asarray(word, jnp.uint32), words)
    control = typed._replace(rate=jnp.float32(control.rate), settings=control.settings)
    return dataclasses.replace(write, part=part, control=control)


def _occupied(batch: Batch, bags: int) -> Batch:
    """Replaces a batch that has no entry or no bag with missing ids, as the kernels need both."""
    if batch.low.size and bags:
        return batch
    zeros = jnp.zeros(max(batch.low.size, 1), jnp.int32)
    return Batch(zeros.view(jnp.uint32), zeros.view(jnp.uint32), zeros - 1, zeros)


def _with_a_bag(values: Any, width: int) -> jax.Array:
    return values if len(values) else jnp.zeros((1, width), jnp.float32)


@contextlib.contextmanager
def _standard_types() -> Iterator[None]:
    with jax.enable_x64(False), standard_promotion():
        yield


def _kernel(function: Callable[..., Any], *static: int) -> Callable[..., Any]:
    """Jits a kernel, so that it is traced once per shape whatever the caller's dtype settings."""
    return _standard_types()(jax.jit(function, static_argnums=static))


def _run_write(
    write: Write, after: Sequence[jax.Array], operation: Operation, sizes: BlockSizes
) -> TableAndState:
    return Writer(write, after, operation, sizes).run()


_lookup = _kernel(_reads.lookup, 2, 3, 4)
_lookup_frozen = _kernel(_frozen.lookup, 2, 3, 4, 5)
_locate = _kernel(_reads.locate, 2, 3)
_search_in = _kernel(_search.search, 4, 5, 6, 7, 8)
_merge = _kernel(_groups.merge, 3, 4, 5, 6)
_write = _kernel(_run_write, 2, 3)
