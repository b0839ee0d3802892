"""The native backend. Operands go in the order that csrc/xla/operands.h reads them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _format
from jzch._base._contract import (
    Batch,
    Coding,
    Descriptor,
    Found,
    FrozenArrays,
    Inputs,
    Located,
    Merged,
    Picked,
    Pooled,
    Span,
    TableAndState,
    TableArrays,
    Write,
    for_reading,
    found_types,
    located_types,
    merged_types,
    picked_types,
)
from jzch._base._format import Form, Operation
from jzch._base._moves import in_host_memory
from jzch._base._rules import Rule
from jzch._base._symbols import at_least_one, is_symbolic
from jzch.ffi import _calls, _library

_Type = jax.ShapeDtypeStruct


class Native:
    """The `Backend` that calls the native libraries of these platforms. Creating it loads them."""

    def __init__(self, platforms: Sequence[str]) -> None:
        self.platforms, self.mover = platforms, _MOVES
        for platform in platforms:
            _library.load(platform)

    def zeros(self, *, shape: tuple[int, ...], dtype: np.dtype[Any]) -> jax.Array:
        return _calls.call("jzch_zeros", [_Type(shape, dtype)], ())[0]

    def lookup(
        self, arrays: TableArrays, batch: Batch, *, bags: int, unseen_zeros: bool, alone: bool
    ) -> Pooled:
        return self._look_up_batch(arrays, None, batch, bags, unseen_zeros, alone)

    def lookup_frozen(
        self, arrays: FrozenArrays, batch: Batch, *, coding: Coding, bags: int, unseen_zeros: bool
    ) -> Pooled:
        return self._look_up_batch(arrays, coding, batch, bags, unseen_zeros, False)

    def _look_up_batch(
        self,
        arrays: Any,
        coding: Coding | None,
        batch: Batch,
        bags: int,
        unseen_zeros: bool,
        alone: bool,
    ) -> Pooled:
        """Looks up a batch as a collection of one feature."""
        size, some = batch.low.size, at_least_one(bags)
        if some is not bags and some != bags:  # The kernel needs a bag, which then stays empty.
            batch = batch._replace(bag_ids=jnp.full(size, -1, jnp.int32))
        sums, hints, token = self.lookup_side_by_side(
            arrays,
            batch,
            coding=coding,
            spans=[Span(size, batch.bag_ids is not None)],
            bags=some,
            dtype=np.dtype(np.float32),
            unseen_zeros=unseen_zeros,
            alone=alone,
        )
        return Pooled(sums[:bags], hints, token)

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
        alone: bool = False,
    ) -> Pooled:
        features, first = [], 0
        for place, (size, jagged) in enumerate(spans):
            feature = Descriptor(Form.FLAT, size=size, bags=bags, place=place, step=len(spans))
            bag_ids, weights = (first if own else -1 for own in (jagged, batch.scales is not None))
            features.append(
                feature._replace(first_entry=first, ids=first, bag_ids=bag_ids, weights=weights)
            )
            first += size
        stored: Any = coding or arrays
        found = self.lookup_features(
            [arrays],
            Inputs(
                batch.low, batch.high, batch.table_ids, bag_ids=batch.bag_ids, weights=batch.scales
            ),
            codings=[coding],
            features=features,
            vectors=_Type((bags * len(spans), stored.features), dtype),
            unseen_zeros=unseen_zeros,
            alone=alone,
        )
        return Pooled(found.vectors, found.hints[0], found.token)

    def lookup_features(
        self,
        stacks: Sequence[Any],
        inputs: Inputs,
        *,
        codings: Sequence[Coding | None],
        features: Sequence[Descriptor],
        vectors: jax.ShapeDtypeStruct,
        unseen_zeros: bool,
        alone: bool = True,
        records: bool = False,
    ) -> Found:
        """Looks up any features in any stacks, which are all live or all frozen with `codings`."""
        found = found_types(features, vectors, records)
        types = [found.vectors, found.token]
        for i, hints in enumerate(found.hints):
            batch = found.batches[i] if records else ()
            types += [hints, *(each or _Type((0,), jnp.float32) for each in batch)]
        widths = [
            (coding or arrays).features for coding, arrays in zip(codings, stacks, strict=True)
        ]
        needs = (
            self._lookup_scratch(f.size, widths[f.stack], f.bags, f.bag_ids >= 0) for f in features
        )
        sizes = [sum(f.size for f in features if f.stack == i) for i in range(len(stacks))]
        staged = list(map(_is_staged, stacks, sizes))
        scratch = sum(needs) + sum(
            self._scratch("jzch_staging_scratch_bytes", size, arrays.rows, _row_bytes(arrays))
            for arrays, size, is_staged in zip(stacks, sizes, staged, strict=True)
            if is_staged
        )
        operands = jax.tree.leaves([*map(for_reading, stacks), inputs])
        # The handler takes sizes that are symbolic from the arrays.
        words = [f._replace(size=0, bags=0) if is_symbolic(f.size, f.bags) else f for f in features]
        *results, _ = _calls.call(
            "jzch_lookup",
            [*types, _Type((scratch,), jnp.uint8)],
            operands,
            features=np.array(words, np.int32).ravel(),
            inputs=np.uint32(sum(1 << i for i, each in enumerate(inputs) if each is not None)),
            unseen_zeros=unseen_zeros,
            alone=alone,
            records=records,
            **_stack_attributes(codings, staged),
        )
        rest, hints, batches = iter(results[2:]), [], []
        for i in range(len(stacks)):
            hints.append(next(rest))
            if records:
                pairs = zip(found.batches[i], rest, strict=False)
                batches.append(Batch._make(kind and array for kind, array in pairs))
        return Found(results[0], results[1], hints, batches)

    def _lookup_scratch(self, size: int, width: int, bags: int, jagged: bool) -> int:
        measure = functools.partial(self._scratch, "jzch_lookup_scratch_bytes")
        if not is_symbolic(size, bags):
            return measure(size, width, bags, jagged)
        # The scratch grows linearly with the ids and with the bags, so two samples bound it.
        unit = 2 * _format.CHUNK
        few, many = (measure(unit, width, count, True) for count in (1, 1 + unit))
        return few * (size // unit + 1) + -((few - many) // unit) * bags

    def locate(self, arrays: TableArrays, batch: Batch, *, for_fetch: bool) -> Located:
        operands = (*for_reading(arrays), *_operands(batch))
        return Located(
            *_calls.call("jzch_locate", located_types(batch), operands, for_fetch=for_fetch)
        )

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
        operands = (*for_reading(arrays), *_operands(excluded), partition, queries)
        given = {
            "table_index": np.int32(table_index),
            "alone": alone,
            **_stack_attributes([coding], [False]),
        }
        types = picked_types(queries.shape[0], k)
        return Picked(*_calls.call("jzch_search", types, operands, **given))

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
        scratch = self._scratch("jzch_scratch_bytes", batch.low.size, width, segments)
        *merged, _ = _calls.call(
            "jzch_merge",
            [*merged_types(batch.low.size, width, sums), _Type((scratch,), jnp.uint8)],
            (layouts, values, *_operands(batch)),
            segments=np.int32(segments),
            width=np.int32(width),
        )
        return Merged(*merged)

    def write(
        self, writes: Sequence[Write], after: Sequence[jax.Array], *, operation: Operation
    ) -> list[TableAndState]:
        operands: list[Any] = []
        written, settings, scratch = [], [], 0
        for each in writes:
            arrays, state = each.stored.arrays, jax.tree.leaves(each.stored.state)
            layout = len(operands) + len(arrays) - 1
            written += [i for i in range(len(operands), layout + 1 + len(state)) if i != layout]
            operands += [*arrays, *state, _packed(each)]
            size = 0
            if each.part is not None:
                values, batch, hints = each.part
                operands += [values, *_operands(batch), _or_empty(hints, np.int32)]
                size = batch.low.size
            width = arrays.features if operation.applies_rule else 0
            scratch += self._scratch("jzch_scratch_bytes", size, width, len(arrays.layout))
            settings.append(_settings(each, self.platforms))
        types = [_Type(operands[i].shape, operands[i].dtype) for i in written]
        *results, _ = _calls.call_in_place(
            f"jzch_{operation.name.lower()}",
            [*types, _Type((scratch,), jnp.uint8)],
            [*operands, *after],
            written,
            self.platforms,
            stacks=np.array(settings, np.uint32).view(np.int32).ravel(),
        )
        changed: Any = jax.tree.structure([each.stored.without_layout() for each in writes])
        pairs = zip(changed.unflatten(results), writes, strict=True)
        return [new.with_layout_of(old.stored) for new, old in pairs]

    def _scratch(self, function: str, *sizes: int) -> int:
        """Returns the bytes of scratch memory that a call needs. XLA allocates it as a result."""
        return max(_library.scratch_bytes(each, function, *sizes) for each in self.platforms)


class _Moves:
    def take(self, array: jax.Array, segment: jax.Array, row: jax.Array) -> jax.Array:
        block = _Type((len(row), array.shape[-1]), array.dtype)
        return _calls.call("jzch_move", [block], (array, segment, row), **_way(False, array))[0]

    def put(
        self, array: jax.Array, segment: jax.Array, row: jax.Array, block: jax.Array
    ) -> jax.Array:
        operands, result = (array, segment, row, block), _Type(array.shape, array.dtype)
        return _calls.call("jzch_move", [result], operands, [0], **_way(True, array))[0]


_MOVES = _Moves()  # A single instance lets `jit` reuse programs that take it as a static argument.


def _way(puts: bool, array: jax.Array) -> dict[str, Any]:
    return {"puts": puts, "is_state": array.ndim == 4}


def _settings(write: Write, platforms: Sequence[str]) -> list[int]:
    """Returns the words of `WriteSettings` in csrc/xla/settings.h."""
    rows, timed = write.stored.state.rows, write.control.now is not None
    number, words = write.rule.number if write.rule else 0, 0 if rows is None else rows.shape[-1]
    unaliased = [
        _calls.cannot_alias(array, platforms) for array in (write.stored.arrays.weights, rows)
    ]
    return [number, words, *unaliased, timed, write.trusts_hints, *write.policies]


def _packed(write: Write) -> jax.Array:
    """Packs a write's control into the words of `Control` in csrc/common/calls.h."""
    control = write.control
    now = 0 if control.now is None else control.now.value
    fixed = (control.phases, control.fault, now, control.step, control.removal, control.table_index)
    scalars = [*(jnp.asarray(word, jnp.uint32) for word in fixed), jnp.float32(control.rate)]
    if isinstance(write.rule, Rule):
        scalars += [(control.settings or {})[name] for name in write.rule.settings]
    words = jnp.stack([jax.lax.bitcast_convert_type(each, jnp.uint32) for each in scalars])
    return jnp.pad(words, (0, len(fixed) + 1 + _format.SETTING_WORDS - len(words)))


def _is_staged(arrays: TableArrays | FrozenArrays, entries: int) -> bool:
    """Whether a GPU copies a lookup's distinct rows from host memory before it pools them.

    The buffer for those rows needs a known size. If the size is symbolic, each entry reads host
    memory directly.
    """
    is_live = isinstance(arrays, TableArrays)
    return is_live and in_host_memory(arrays[0]) and not is_symbolic(entries, *arrays[0].shape)


def _row_bytes(arrays: TableArrays) -> int:
    return arrays.features * arrays.weights.dtype.itemsize


def _stack_attributes(codings: Sequence[Coding | None], staged: Sequence[bool]) -> dict[str, Any]:
    """Returns a call's attributes, with a `StackSettings` of csrc/xla/settings.h for each stack."""
    words = [
        (*((c.storage, c.is_bfloat16, c.features) if c else (0, 0, 0)), on_host)
        for c, on_host in zip(codings, staged, strict=True)
    ]
    return {"frozen": codings[0] is not None, "stacks": np.array(words, np.int32).ravel()}


def _operands(batch: Batch) -> tuple[jax.Array, ...]:
    bag_ids, scales = _or_empty(batch.bag_ids, np.int32), _or_empty(batch.scales, np.float32)
    return batch.low, batch.high, batch.table_ids, bag_ids, scales


def _or_empty(array: jax.Array | None, dtype: type) -> Any:
    return np.zeros(0, dtype) if array is None else array
