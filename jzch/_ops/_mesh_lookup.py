"""The lookup of a whole collection on a mesh, whose stacks share the exchange's collectives.

The primitive is equivalent to a `_read.read` of each stack. It also knows which table each batch is
for, so it can pool the batch at that table's shards.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P

from jzch._base import _checks, _memory, _mesh
from jzch._base._contract import Batch, Source
from jzch._base._faults import explain
from jzch._base._format import Fault
from jzch._base._mesh import Shards
from jzch._base._symbols import is_symbolic
from jzch._inputs._batch import Unpooled
from jzch._ops import _queries, _read
from jzch._ops._queries import Query
from jzch._sharding import _pooled, _reads
from jzch._sharding._pooled import ReceivedIds
from jzch._sharding._reads import Reading, Results
from jzch._sharding._slots import is_sequence
from jzch._storage._heads import layouts_of
from jzch._storage._readable import Readable, operands_of, storage_of, take_tables

mesh_lookup_p = Primitive("jzch_mesh_lookup")
mesh_lookup_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Call:
    """The static parameters of the lookup. Its operands are the stacks' arrays, then the batches.

    Attributes:
        inputs: The structure of the batches, which are a list for each stack.
        uses: The use of each of those batches.
        records: Whether the call also returns `received`, which saves an update sending the ids
            again.
    """

    shards: Shards
    readings: tuple[Reading, ...]
    inputs: Any
    mode: _read.Mode
    uses: tuple[tuple[_read.Use, ...], ...]
    records: bool = False

    def __call__(self, operands: Sequence[Any]) -> Results:
        return self.results(mesh_lookup_p.bind(*operands, call=self))

    def results(self, leaves: Sequence[Any]) -> Results:
        results: Results = jax.tree.unflatten(self.structure(), leaves)
        return results

    def structure(self) -> Any:
        """Returns the tree structure of the results."""
        leaf: Any = object()
        received_ids = functools.partial(
            ReceivedIds, leaf, None if self.shards.has_replicas else leaf
        )
        outputs = [[leaf] * len(each.shapes) for each in self.readings]
        received = [[received_ids(self.shards, b) for b in each.blocks] for each in self.readings]
        return jax.tree.structure(Results(outputs, leaf, received if self.records else []))

    def unpack(self, operands: Iterable[Any]) -> tuple[list[Readable], list[list[Batch]]]:
        rest, specs = iter(operands), [each.spec for each in self.readings]
        return take_tables(specs, rest), self.inputs.unflatten(rest)


def shards_for(tables: Sequence[Readable], ids: Any) -> Shards | None:
    """Returns the shards that all the tables share, or None if their ids are not exchanged."""
    found = {_mesh.shards_of(table._spec.axes, table.index, ids) for table in tables}
    shards = found.pop() if len(found) == 1 else None
    if shards is None or not shards.exchanges:
        return None
    if is_symbolic(*(leaf.size for leaf in jax.tree.leaves(ids))):
        raise _read.no_symbolic_batch()
    return shards


def look_up(
    shards: Shards,
    tables: Sequence[Readable],
    stacks: Sequence[Sequence[Query]],
    dtypes: Sequence[Any],
    mode: _read.Mode,
) -> list[list[jax.Array]]:
    """Returns the vectors of each stack's queries, in that stack's dtype."""
    for table in tables:  # Raise here if possible, since a compiled lookup can only give NaN.
        can_tell = table._spec.confined and _checks.is_concrete(table)
        if can_tell and _pooled.is_misplaced(shards, table._spec, layouts_of(table.layout)):
            raise ValueError(f"jzch: {explain(Fault.MISPLACED)}")
    return _look_up(shards, tables, stacks, tuple(dtypes), mode)


def source_of(table: Readable, query: Query, dtype: Any) -> Source:
    """Returns the `Source` of a query's batch.

    All row-wise tables get the same `Source`, so that their gradients have the same tree structure.
    """
    if isinstance(query.ids, Unpooled):  # It is a sequence, although its shape does not show that.
        return Source(bfloat16=dtype == jnp.bfloat16)
    is_confined = query.table_index in table._spec.confined
    return Source(True, query.table_index if is_confined else None, dtype == jnp.bfloat16)


def plan(
    shards: Shards,
    tables: Sequence[Readable],
    batches: Sequence[Sequence[Batch]],
    shapes: Sequence[Sequence[_read.Shape]],
    sources: Sequence[Sequence[Source]],
    mode: _read.Mode,
    uses: Sequence[Sequence[_read.Use]],
) -> tuple[Call, list[Any]]:
    """Returns one call for all the batches, whose bags have these `shapes`, and its operands."""
    readings = map(functools.partial(_reading, shards), tables, batches, shapes, sources)
    leaves, inputs = jax.tree.flatten([list(own) for own in batches])
    operands = [*(array for table in tables for array in operands_of(table)), *leaves]
    return Call(shards, tuple(readings), inputs, mode, tuple(map(tuple, uses))), operands


def _reading(
    shards: Shards,
    table: Readable,
    batches: Sequence[Batch],
    shapes: Sequence[_read.Shape],
    sources: Sequence[Source],
) -> Reading:
    def unless_sequence(source: Source, batch: Batch, shape: _read.Shape) -> Source:
        return Source(bfloat16=source.bfloat16) if is_sequence(shape, batch.low.size) else source

    spec, sources = table._spec.as_stack, tuple(map(unless_sequence, sources, batches, shapes))
    counts = [*map(math.prod, shapes)]
    blocks = _pooled.blocks_of(shards, spec, table.features, batches, counts, sources)
    return Reading(spec, table.features, tuple(shapes), sources, blocks)


@functools.partial(jax.jit, static_argnums=(0, 3, 4), inline=True)
def _look_up(
    shards: Shards,
    tables: Sequence[Readable],
    stacks: Sequence[Sequence[Query]],
    dtypes: Sequence[Any],
    mode: _read.Mode,
) -> list[list[jax.Array]]:
    _memory.make_room_for_a_program()
    asked = [*map(_queries.requests_of, tables, stacks)]
    batches, shapes, factors = zip(*(zip(*own, strict=True) for own in asked), strict=True)
    each = zip(tables, stacks, dtypes, strict=True)
    sources = [[source_of(table, q, dtype) for q in own] for table, own, dtype in each]
    uses = [[query.use for query in own] for own in stacks]
    call, operands = plan(shards, tables, batches, shapes, sources, mode, uses)
    return [*map(_queries.finished, call(operands).outputs, factors, dtypes)]


@functools.partial(jax.jit, static_argnames=("call", "dry"), inline=True)
def _run(*operands: Any, call: Call, dry: bool = False) -> list[jax.Array]:
    """Runs the primitive. A `dry` run gives zeros of the right types, as in `_read._run`."""
    shards, (tables, batches) = call.shards, call.unpack(operands)

    def answer(stacks: Sequence[Any], batches: Sequence[Sequence[Batch]]) -> list[jax.Array]:
        if dry:
            found = _reads.zeros(shards, call.readings, batches)
        else:
            found = _reads.read(shards, call.readings, stacks, batches, call.mode)
        return jax.tree.leaves(found if call.records else found._replace(received=[]))

    specs = [
        shards.spec_like(batch.low, shape)
        for reading, own in zip(call.readings, batches, strict=True)
        for batch, shape in zip(own, reading.shapes, strict=True)
    ]
    specs += [P()] + [shards.batch_spec] * (call.structure().num_leaves - len(specs) - 1)
    return shards.automatic(answer, specs, [*map(storage_of, tables)], batches)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    found = call(primals)
    changes: list[Any] = []
    others = jax.tree.leaves((found.token, found.received))
    stacks = zip(*call.unpack(primals), *call.unpack(tangents), strict=True)
    for s, (table, batches, moved_table, moved) in enumerate(stacks):
        _read.refuse_gradient(moved_table)
        own, token = _read.by_weights(table, batches, moved, found.outputs[s], call.mode)
        changes, found = changes + own, found._replace(token=found.token | token)
    return jax.tree.leaves(found), [*changes, *map(_read.no_change, others)]


def _vmap(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    count = len(operands) - call.inputs.num_leaves
    size, moved = _read.mapped_first(operands, axes, count)
    shapes = [[(size, *shape) for shape in each.shapes] for each in call.readings]
    sources = [each.sources for each in call.readings]
    mapped, _ = plan(call.shards, *call.unpack(moved), shapes, sources, call.mode, call.uses)
    outputs, token, _ = mapped(moved)
    # These zeros stand in for `received`, and are never read. They are mapped, so an update that
    # gets them refuses the vmap.
    zeros = _reads.zeros(call.shards, call.readings, call.unpack(moved)[1])
    unmapped = jax.tree.leaves(zeros.received if call.records else [])
    received = [jnp.broadcast_to(each, (size, *each.shape)) for each in unmapped]
    outputs = jax.tree.leaves(outputs)
    return [*outputs, token, *received], [*[0] * len(outputs), None, *[0] * len(received)]


mesh_lookup_p.def_impl(_run)
mesh_lookup_p.def_abstract_eval(functools.partial(_read.dry_types, _run))
mlir.register_lowering(mesh_lookup_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[mesh_lookup_p] = _jvp
batching.primitive_batchers[mesh_lookup_p] = _vmap
