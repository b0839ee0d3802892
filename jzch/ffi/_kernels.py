"""The native backend. Operands go in the order that csrc/xla/operands.h reads them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _format
from jzch._base._contract import (
    Action,
    Batch,
    Coding,
    Control,
    FrozenArrays,
    Held,
    Located,
    Merged,
    Part,
    Picked,
    Policies,
    Pooled,
    TableArrays,
)
from jzch._base._format import Edit
from jzch._base._rules import Rule
from jzch._base._symbols import is_symbolic
from jzch.ffi import _calls, _library

_Type = jax.ShapeDtypeStruct
_TOKEN = _Type((2,), jnp.uint32)


class Native:
    """The kernels of the libraries for these platforms, which it loads.

    With no platform it loads nothing, and its calls are good only for their types.
    """

    def __init__(self, platforms: Sequence[str]) -> None:
        self.platforms, self.mover = platforms, _Moves()
        for platform in platforms:
            _library.load(platform)

    def zeros(self, *, shape: tuple[int, ...], dtype: np.dtype[Any]) -> jax.Array:
        return _calls.call("jzch_zeros", [_Type(shape, dtype)], ())[0]

    def lookup(
        self, arrays: TableArrays, batch: Batch, *, bags: int, unseen_zeros: bool, alone: bool
    ) -> Pooled:
        return self._pool(
            arrays, batch, bags, arrays.features, unseen_zeros=unseen_zeros, alone=alone
        )

    def lookup_frozen(
        self, arrays: FrozenArrays, batch: Batch, *, coding: Coding, bags: int, unseen_zeros: bool
    ) -> Pooled:
        given = {"alone": False, **_attributes(coding)}
        return self._pool(arrays, batch, bags, coding.features, unseen_zeros=unseen_zeros, **given)

    def _pool(
        self, arrays: Sequence[jax.Array], batch: Batch, bags: int, width: int, **attributes: Any
    ) -> Pooled:
        size, jagged = batch.low.size, batch.owners is not None
        types = [_Type((bags, width), jnp.float32), _Type((size,), jnp.int32), _TOKEN]
        types.append(self._lookup_scratch(size, width, bags, jagged))
        *found, _ = _calls.call("jzch_lookup", types, (*arrays, *_operands(batch)), **attributes)
        return Pooled(*found)

    def _lookup_scratch(
        self, size: int, width: int, bags: int, jagged: bool
    ) -> jax.ShapeDtypeStruct:
        measure = functools.partial(self._scratch, "jzch_lookup_scratch_bytes")
        if not is_symbolic(size, bags):
            return measure(size, width, bags, jagged)
        # It grows evenly with the ids and with the bags, so two samples bound it.
        unit = 2 * _format.CHUNK
        few, many = (measure(unit, width, count, True).size for count in (1, 1 + unit))
        return _Type((few * (size // unit + 1) + -((few - many) // unit) * bags,), jnp.uint8)

    def locate(self, arrays: TableArrays, batch: Batch, *, for_fetch: bool) -> Located:
        types, operands = [_Type(batch.low.shape, jnp.int32), _TOKEN], (*arrays, *_operands(batch))
        return Located(*_calls.call("jzch_locate", types, operands, for_fetch=for_fetch))

    def search(
        self,
        arrays: TableArrays | FrozenArrays,
        queries: jax.Array,
        excluded: Batch,
        deal: jax.Array,
        *,
        coding: Coding | None,
        member: int,
        k: int,
        alone: bool,
    ) -> Picked:
        kinds = (jnp.float32, jnp.uint32, jnp.uint32, jnp.bool_)
        types = [*(_Type((queries.shape[0], k), kind) for kind in kinds), _TOKEN]
        operands = (*arrays, *_operands(excluded), deal, queries)
        given = {"member": np.int32(member), "alone": alone, **_attributes(coding)}
        return Picked(*_calls.call("jzch_search", types, operands, **given))

    def merge(
        self, members: jax.Array, batch: Batch, values: jax.Array, *, segments: int
    ) -> Merged:
        size, width = batch.low.size, values.shape[1]
        words, ints = _Type((size,), jnp.uint32), _Type((size,), jnp.int32)
        hashes, sums = _Type((size, 2), jnp.uint32), _Type((size, width), jnp.float32)
        types = [words, words, ints, ints, hashes, sums, ints]
        types.append(self._scratch("jzch_scratch_bytes", size, width, segments))
        operands = (members, values, *_operands(batch))
        *merged, _ = _calls.call("jzch_merge", types, operands, segments=np.int32(segments))
        return Merged(*merged)

    def write(
        self,
        held: Held,
        part: Part,
        control: Control,
        after: jax.Array | None,
        *,
        action: Action,
        policies: Policies,
    ) -> Held:
        arrays, tied = held.arrays, jax.tree.leaves(held.state)
        batch, values = part.batch, part.values
        operands = [*arrays, *tied, _packed(action, control), values, *_operands(batch)]
        operands += [_or_empty(part.hints, jnp.int32), *([] if after is None else [after])]
        *changing, layout = arrays
        written = [*range(len(changing)), *range(len(arrays), len(arrays) + len(tied))]
        types = [_Type(operands[i].shape, operands[i].dtype) for i in written]
        types.append(
            self._scratch("jzch_scratch_bytes", batch.low.size, values.shape[1], len(layout))
        )
        fixed = {name: np.uint32(number) for name, number in policies._asdict().items()}
        *results, _ = _calls.call_in_place(
            "jzch_write",
            types,
            operands,
            written,
            self.platforms,
            action=np.uint32(action if isinstance(action, Edit) else action.number).view(np.int32),
            timed=control.now is not None,
            **fixed,
        )
        results.insert(len(changing), layout)
        return jax.tree.unflatten(jax.tree.structure(held), results)

    def _scratch(self, function: str, *sizes: int) -> jax.ShapeDtypeStruct:
        """Working memory is a call's last result."""
        needs = (_library.scratch_bytes(each, function, *sizes) for each in self.platforms)
        return _Type((max(needs, default=0),), jnp.uint8)


class _Moves:
    def take(self, array: jax.Array, segment: jax.Array, row: jax.Array) -> jax.Array:
        block = _Type((len(row), array.shape[-1]), array.dtype)
        return _calls.call("jzch_move", [block], (array, segment, row), puts=False)[0]

    def put(
        self, array: jax.Array, segment: jax.Array, row: jax.Array, block: jax.Array
    ) -> jax.Array:
        operands, whole = (array, segment, row, block), _Type(array.shape, array.dtype)
        return _calls.call("jzch_move", [whole], operands, [0], puts=True)[0]


def _packed(action: Action, control: Control) -> jax.Array:
    """As `Control` in csrc/common/calls.h."""
    now = 0 if control.now is None else control.now.value
    fixed = (control.phases, control.fault, now, control.step, control.removal, control.member)
    scalars = [*(jnp.asarray(word, jnp.uint32) for word in fixed), jnp.float32(control.rate)]
    if isinstance(action, Rule):
        scalars += [(control.settings or {})[name] for name in action.settings]
    words = jnp.stack([jax.lax.bitcast_convert_type(each, jnp.uint32) for each in scalars])
    return jnp.pad(words, (0, len(fixed) + 1 + _format.SETTING_WORDS - len(words)))


def _attributes(coding: Coding | None) -> dict[str, Any]:
    return {} if coding is None else {"storage": np.int32(coding.storage), "narrow": coding.narrow}


def _operands(batch: Batch) -> tuple[jax.Array, ...]:
    owners, scales = _or_empty(batch.owners, jnp.int32), _or_empty(batch.scales, jnp.float32)
    return batch.low, batch.high, batch.members, owners, scales


def _or_empty(array: jax.Array | None, dtype: Any) -> jax.Array:
    return jnp.zeros(0, dtype) if array is None else array
