"""The fused lookup: one kernel call for all the features of a collection, or of one table.

The primitive is equivalent to `_apart`, which reads each stack separately and joins the results.
`vmap`, differentiation and the JAX backend use `_apart`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jzch import _backend
from jzch._base import _memory, _mesh
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import Batch, Part, bag_ids_of, found_types, is_scaled
from jzch._base._format import MAX_BATCH, Form
from jzch._base._symbols import is_symbolic
from jzch._inputs import _batch, _padding
from jzch._inputs._batch import Unpooled
from jzch._inputs._feature_batch import FeatureBatch
from jzch._ops import _arrangement, _cotangents, _queries, _read
from jzch._ops._arrangement import Arrangement, Column, Given
from jzch._ops._queries import Query
from jzch._storage._frozen import FrozenSpec
from jzch._storage._readable import AnySpec, Readable, operands_of, storage_of, take_tables

fused_p = Primitive("jzch_fused_lookup")
fused_p.multiple_results = True

_turned_off = jax.make_user_context(default_value=False)


class Results(NamedTuple):
    """The primitive's results. `hints` and `batches` have an item for each stack, as in `Found`."""

    outputs: list[Any]
    token: Any
    hints: list[Any]
    batches: list[Batch]


class Entries(NamedTuple):
    """A stack's gradient without its cotangent.

    The cotangent must be multiplied by `factors`, if there are any.
    """

    batch: Batch
    hints: jax.Array
    factors: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Call:
    """The static parameters of a fused lookup. Its operands are the stacks' arrays, then the ids.

    Attributes:
        inputs: The structure of the ids, which are a `Given`.
        dtype: The dtype of the outputs, float32 or bfloat16.
        uses: The use of each stack. A stack whose features have several is given once for each.
        records: Whether the call also returns the `batches` that a gradient needs.
    """

    specs: tuple[AnySpec, ...]
    inputs: Any
    arrangement: Arrangement
    dtype: Any
    mode: _read.Mode
    uses: tuple[_read.Use, ...]
    records: bool = False

    def __call__(self, operands: Sequence[Any]) -> Results:
        return self.results(fused_p.bind(*operands, call=self))

    @property
    def is_plain(self) -> bool:
        """Whether the call reads a single `Ids` or `Bags`.

        The gradient of such a call has the same form as the result of `lookup_grad`.
        """
        return [each.form for each in self.descriptors()] == [Form.ARRAYS]

    def results(self, leaves: Sequence[Any]) -> Results:
        results: Results = jax.tree.unflatten(jax.tree.structure(self.types()), leaves)
        return results

    def types(self) -> Results:
        found = found_types(self.descriptors(), self.vectors(), self.records)
        outputs = [jax.ShapeDtypeStruct(each, self.dtype) for each in self.arrangement.shapes()]
        return Results(outputs, *found[1:])

    def descriptors(self) -> list[Any]:
        return [each.descriptor for each in self.arrangement.columns]

    def vectors(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.arrangement.places, self.arrangement.unit), self.dtype)

    def unpack(self, operands: Sequence[Any]) -> tuple[list[Readable], Given]:
        rest = iter(operands)
        return take_tables(self.specs, rest), self.inputs.unflatten(rest)


def turned_off() -> contextlib.AbstractContextManager[None]:
    """Inside this context, lookups are not fused, and each stack is read separately."""
    return _turned_off(True)


def plan(
    tables: Sequence[Readable],
    stacks: Sequence[Mapping[str, Query]],
    names: Sequence[str],
    dtypes: Sequence[Any],
    mode: _read.Mode,
    packed: FeatureBatch | None = None,
    concatenate: bool = False,
) -> tuple[Call, list[Any]] | None:
    """Returns one call for all the queries, and its operands, or None if they cannot be fused.

    Eager lookups are not fused, so that their programs can serve many batch sizes. Lookups on a
    mesh are not, because they must exchange each stack's ids. Nor are features that vary over
    different axes of a `shard_map`, because each output must vary as its own operands do. The
    outputs are in the order of `names`. The caller must still cast them, and concatenate them if
    the stacks' `dtypes` differ.
    """
    queries = {name: query for own in stacks for name, query in own.items()}
    sizes = [_batch.entries(query.ids).size for query in queries.values()]
    sizes += [math.prod(_batch.result_shape(q.ids, q.combiner)) for q in queries.values()]
    specs = tuple(table._spec.as_stack for table in tables)
    pairs = zip(tables, stacks, strict=True)
    varying = {_mesh.varying(table.index, query) for table, own in pairs for query in own.values()}
    if (
        _turned_off.value
        or not _padding.is_compiled()
        or is_symbolic(*sizes, *(size for table in tables for size in table.index.shape))
        or min(sizes, default=0) == 0
        or sum(sizes) > MAX_BATCH
        or len(set(map(type, specs))) > 1
        or any(isinstance(spec, FrozenSpec) and spec.portable for spec in specs)
        or _on_a_mesh(tables, queries)
        or len(varying) > 1
    ):
        return None
    widths, is_alike = [table.features for table in tables], len(set(dtypes)) == 1
    given = Given.of(queries, packed)
    arrangement = _arrangement.arrange(stacks, widths, names, given, concatenate and is_alike)
    if arrangement.places > MAX_BATCH:
        return None
    leaves, inputs = jax.tree.flatten(given)
    dtype = jnp.dtype(jnp.bfloat16 if is_alike and dtypes[0] == jnp.bfloat16 else jnp.float32)
    operands = [*(array for table in tables for array in operands_of(table)), *leaves]
    uses = tuple(next(iter(own.values())).use for own in stacks)
    return Call(specs, inputs, arrangement, dtype, mode, uses), operands


def record(call: Call, operands: Sequence[Any]) -> tuple[Results, list[Entries]]:
    """Runs the lookup, and also returns the `Entries` that each stack's gradient needs."""
    if not call.is_plain:
        found = dataclasses.replace(call, records=True)(operands)
        return found, list(map(Entries, found.batches, found.hints))
    (column,), (_, given) = call.arrangement.columns, call.unpack(jax.lax.stop_gradient(operands))
    ids, table_index = given.arrays[column.name], column.descriptor.table_index
    batch, _, factors = _batch.request(ids, column.combiner, table_index, intact=True)
    is_jagged = batch.bag_ids is not None
    found = dataclasses.replace(call, records=call.records or is_jagged)(operands)
    if is_jagged:  # The kernel has checked the bags.
        batch = found.batches[0]._replace(scales=batch.scales)
    is_weighted = isinstance(ids, Unpooled) and ids.weights is not None
    factors = None if column.combiner in (None, "sum") and not is_weighted else factors
    return found, [Entries(batch, found.hints[0].reshape(batch.low.shape), factors)]


def gradient(
    call: Call, stack: int, cotangents: Sequence[jax.Array | None], entries: Entries
) -> Part | None:
    """Returns a stack's gradient, or None if the loss uses none of the stack's outputs.

    `cotangents` has an item for each output, which is None if the loss does not use that output.
    """
    batch, hints, factors = entries
    if call.is_plain:
        if (values := cotangents[0]) is None:
            return None
        values = values if factors is None else values.astype(factors.dtype) * factors
        return _cotangents.copied(Part(values, batch, hints))
    arrangement, lead = call.arrangement, batch.low.shape[:-1]
    own = arrangement.of_stack(stack)
    if arrangement.concatenated:
        used = [cotangents[0] is not None] * len(own)
    else:
        given = {c.name: g for c, g in zip(arrangement.columns, cotangents, strict=True)}
        used = [given[each.name] is not None for each in own]
    if not any(used):
        return None
    if not all(used):
        ends = np.cumsum([each.descriptor.size for each in own], dtype=np.int32)
        places = jnp.arange(batch.low.shape[-1], dtype=jnp.int32)
        keeps = jnp.array(used)[jnp.searchsorted(ends, places, side="right")]
        table_ids = jnp.where(jnp.broadcast_to(keeps, batch.low.shape), batch.table_ids, -1)
        batch = batch._replace(table_ids=table_ids)
    pairs = zip(cotangents, arrangement.shapes(), strict=True)
    filled = [
        jnp.zeros(lead + shape, call.dtype) if each is None else each for each, shape in pairs
    ]
    return _cotangents.copied(
        Part(arrangement.join(filled, lead), batch, hints), arrangement, stack
    )


def _on_a_mesh(tables: Sequence[Readable], ids: Any) -> bool:
    leaves = jax.tree.leaves(ids)
    return any(_mesh.shards_of(table._spec.axes, table.index, leaves) for table in tables)


@standard_promotion()
def _apart(call: Call, *operands: Any) -> Results:
    (tables, given), columns = call.unpack(operands), call.arrangement.columns
    asked = given.queries(columns)
    outputs: dict[str, jax.Array] = {}
    results = Results([], jnp.zeros(2, jnp.uint32), [], [])
    for stack, table in enumerate(tables):
        own = call.arrangement.of_stack(stack)
        queries = [asked[each.name] for each in own]
        requests = _queries.requests_of(table, queries)
        found = _queries.answer(table, requests, call.mode, call.dtype, call.uses[stack])
        outputs.update(zip((each.name for each in own), found.outputs, strict=True))
        results.hints.append(jnp.concatenate([each.ravel() for each in found.hints]))
        results = results._replace(token=results.token | found.token)
        if call.records:
            scaled = is_scaled([each.descriptor for each in own])
            records = map(functools.partial(_records, scaled), own, requests)
            results.batches.append(jax.tree.map(lambda *each: jnp.concatenate(each), *records))
    ordered = [outputs[each.name] for each in columns]
    concatenated = call.arrangement.concatenated
    return results._replace(outputs=[jnp.concatenate(ordered, -1)] if concatenated else ordered)


def _records(scaled: bool, column: Column, request: _batch.Request) -> Batch:
    """Builds one feature's entries for a gradient, as `Records` in csrc/common/features.h does."""
    feature = column.descriptor
    batch = _batch.flatten(jax.lax.stop_gradient(request.batch), feature.bags)
    bags = bag_ids_of(batch, feature.bags).clip(0, feature.bags - 1)
    table_ids, scales = batch.table_ids, jnp.ones(feature.size, jnp.float32)
    if request.factors is not None:
        factors = jnp.broadcast_to(jax.lax.stop_gradient(request.factors), (*column.shape, 1))
        scales = factors.ravel()[bags]
    if batch.bag_ids is not None:  # The factors are NaN if the bags are not intact.
        table_ids = jnp.where(jnp.isnan(scales[0]), -1, table_ids)
    scales = scales if batch.scales is None else scales * batch.scales
    bag_ids = feature.place + bags * feature.step
    return Batch(batch.low, batch.high, table_ids, bag_ids, scales if scaled else None)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    native = _backend.native_for(context)

    @standard_promotion()
    def run(*operands: Any) -> list[jax.Array]:
        tables, given = call.unpack(operands)
        if native is None or _on_a_mesh(tables, given):
            return jax.tree.leaves(_apart(call, *operands))
        found = native.lookup_features(
            list(map(storage_of, tables)),
            _arrangement.kernel_inputs(given),
            codings=[spec.coding if isinstance(spec, FrozenSpec) else None for spec in call.specs],
            features=call.descriptors(),
            vectors=call.vectors(),
            unseen_zeros=call.mode == "zeros",
            records=call.records,
        )
        outputs = call.arrangement.split(found.vectors, "cpu" in native.platforms)
        batches = [
            _without_damaged(batch, call.arrangement.of_stack(stack), given)
            for stack, batch in enumerate(found.batches)
        ]
        return jax.tree.leaves(Results(outputs, found.token, found.hints, batches))

    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _without_damaged(batch: Batch, columns: Sequence[Column], given: Given) -> Batch:
    """Drops a stack's entries of damaged bags that are not pooled. The kernel drops the others."""
    table_ids, places = batch.table_ids, jnp.arange(batch.low.size, dtype=jnp.int32)
    for column in columns:
        if isinstance(ids := given.arrays.get(column.name), Unpooled):
            first, size = column.descriptor.first_entry, column.descriptor.size
            is_other = (places < first) | (places >= first + size)
            table_ids = jnp.where(ids.intact | is_other, table_ids, -1)
    return batch._replace(table_ids=table_ids)


def _abstract(*operands: Any, call: Call) -> list[Any]:
    return _mesh.result_types(call.types(), *operands)


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*operands: Any, call: Call) -> list[jax.Array]:
    _memory.make_room_for_a_program()
    return fused_p.bind(*operands, call=call)


def _eagerly(*operands: Any, call: Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    moved = [
        i
        for i, each in enumerate(tangents)
        if not isinstance(each, ad.Zero) and each.dtype != jax.dtypes.float0
    ]

    def outputs_of(*changed: Any) -> tuple[list[Any], Results]:
        given = dict(zip(moved, changed, strict=True))
        found = _apart(call, *(given.get(i, each) for i, each in enumerate(primals)))
        return found.outputs, found._replace(outputs=[])

    at, along = ([each[i] for i in moved] for each in (primals, tangents))
    outputs, changes, rest = jax.jvp(outputs_of, at, along, has_aux=True)
    others = jax.tree.leaves(rest)
    return [*outputs, *others], [*changes, *map(_read.no_change, others)]


def _vmap(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    columns, count = call.arrangement.columns, len(operands) - call.inputs.num_leaves
    if call.is_plain and not call.records and columns[0].descriptor.bag_ids < 0:
        # This is the call that a `lookup_grad` of the mapped ids makes, and XLA merges the two.
        size, moved = _read.mapped_first(operands, axes, count)
        tables, given = call.unpack(moved)
        ((name, query),) = given.queries(columns).items()
        query = dataclasses.replace(query, use=call.uses[0])
        if planned := plan(tables, [{name: query}], [name], [call.dtype], call.mode):
            outputs, token, (hints,), _ = planned[0](planned[1])
            return [*outputs, token, hints.reshape(size, -1)], [0, None, 0]
    mapped = call.inputs.unflatten([axis is not None for axis in axes[count:]])
    maps_all = mapped.packed is not None or call.arrangement.concatenated
    stacks = {
        c.descriptor.stack
        for c in columns
        if maps_all or any(jax.tree.leaves(mapped.arrays[c.name]))
    }
    placed = jax.tree.map(lambda _: 0, call.types())._replace(token=None)
    if not maps_all:
        placed = placed._replace(
            outputs=[0 if c.descriptor.stack in stacks else None for c in columns]
        )
    found = jax.vmap(functools.partial(_apart, call), tuple(axes), placed)(*operands)
    return jax.tree.leaves(found), [*placed.outputs, None, *jax.tree.leaves(placed[2:])]


fused_p.def_impl(_eagerly)
fused_p.def_abstract_eval(_abstract)
_backend.register_lowering(fused_p, _lower)
ad.primitive_jvps[fused_p] = _jvp
batching.primitive_batchers[fused_p] = _vmap
