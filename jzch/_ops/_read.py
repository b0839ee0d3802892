"""The primitive behind every read of a table.

It is a primitive so that `jzch.value_and_grad` can find each read in a traced loss, and so that
`jax.grad` fails on a table, where it would otherwise give a gradient of zero.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P

from jzch import _backend
from jzch._base import _mesh, _stacking
from jzch._base._contract import Batch, Pooled, Source, bag_ids_of
from jzch._base._symbols import is_symbolic
from jzch._inputs import _batch
from jzch._sharding import _reads
from jzch._storage._frozen import FrozenSpec
from jzch._storage._readable import (
    AnySpec,
    Readable,
    array_count,
    from_operands,
    operands_of,
    storage_of,
)
from jzch._storage._table import Table, arrays_of

# What a read returns for an id. "init": its vector, or its initial vector if it has no row.
# "zeros": its vector, or zeros. "rows": its row number. "shares": the share of updates that touched
# it.
Mode = Literal["init", "zeros", "rows", "shares"]
# What a read's gradient does. "touch" trains and touches the ids, and "train" only trains them.
# "twin" is like "train", for a read that exists only for its gradient. If the loss does not need
# that gradient, no update waits for the read.
Use = Literal["touch", "train", "twin"]

read_p = Primitive("jzch_read")
read_p.multiple_results = True


Shape = tuple[int, ...]
Split = Callable[[jax.Array, Sequence[int]], list[jax.Array]]


class Read(NamedTuple):
    """What a read gives. Its leaves are the primitive's results.

    Attributes:
        outputs: For each batch, the float32 sums of its bags, or a number for each id.
        hints: For each batch, the row that each entry read, or a negative number. Hints save an
            update from searching the index. A read on several devices gives only negative hints,
            because its update routes the ids again.
        token: A write that takes the token runs after this read, and so needs no copy of the table.
    """

    outputs: list[Any]
    hints: list[Any]
    token: Any

    @classmethod
    def of(cls, results: Sequence[Any]) -> "Read":
        count = len(results) // 2
        return cls(list(results[:count]), list(results[count:-1]), results[-1])

    def results(self) -> list[Any]:
        return [*self.outputs, *self.hints, self.token]


def read(
    table: Readable,
    batches: Sequence[Batch],
    shapes: Sequence[Shape],
    mode: Mode,
    use: Use = "touch",
) -> Read:
    """Reads several batches, whose bags have these shapes. `use` affects only the gradient."""
    leaves, tree = jax.tree.flatten(list(batches))
    # Only "shares" reads the sketch, which has the counts of the ids that wait for admission.
    sketch = [arrays_of(table).sketch] if mode == "shares" and isinstance(table, Table) else []
    operands = (*operands_of(table), *sketch, *leaves)
    params = {"spec": table._spec.as_stack, "tree": tree, "shapes": tuple(shapes), "mode": mode}
    return Read.of(read_p.bind(*operands, **params, use=use))


def unpack(operands: Sequence[Any], spec: AnySpec, tree: Any) -> tuple[Readable, Any]:
    count = array_count(spec)
    table, first_leaf = from_operands(spec, operands[:count]), len(operands) - tree.num_leaves
    if isinstance(table, Table) and first_leaf > count:
        table = dataclasses.replace(table, sketch=operands[count])
    return table, tree.unflatten(operands[first_leaf:])


@functools.partial(
    jax.jit,
    static_argnames=("spec", "tree", "shapes", "mode", "use", "dry", "split"),
    inline=True,
)
def _run(
    *operands: jax.Array,
    spec: AnySpec,
    tree: Any,
    shapes: Sequence[Shape],
    mode: Mode,
    use: Use,
    dry: bool = False,
    split: Split = _stacking.split,
) -> list[jax.Array]:
    """Runs the primitive. A `dry` run gives zeros of the right types, and traces no `shard_map`.

    Abstract evaluation needs the dry run because it also happens inside a `vmap`, which forbids a
    `shard_map` over the mapped axis.
    """
    table, batches = unpack(operands, spec, tree)
    tail = () if mode in _reads.SCALARS else (table.features,)
    dtype = jnp.int32 if mode == "rows" else jnp.float32

    def nothing(batches: Sequence[Batch], shapes: Sequence[Shape]) -> Read:
        zeros = [jnp.zeros(shape + tail, dtype) for shape in shapes]
        return Read(zeros, list(map(_batch.no_hints, batches)), jnp.zeros(2, jnp.uint32))

    result = nothing(batches, shapes)
    busy = [i for i, shape in enumerate(shapes) if math.prod(shape) and batches[i].low.size]
    if not busy:
        return result.results()
    shards = _mesh.shards_of(spec.axes, table.index, batches)
    batches, shapes = [batches[i] for i in busy], [shapes[i] for i in busy]

    def answer(arrays: Any, batches: Sequence[Batch]) -> Read:
        if shards is None or not shards.exchanges:
            return _as_one(
                functools.partial(_read_here, spec, arrays, mode), batches, shapes, split
            )
        # A symbolic batch can even crash jax 0.10.2 here.
        if is_symbolic(*(batch.low.size for batch in batches)):
            raise no_symbolic_batch()
        if dry:
            return nothing(batches, shapes)
        reading = _reads.Reading(spec, table.features, tuple(shapes), (Source(),) * len(shapes))
        (outputs,), token, _ = _reads.read(shards, [reading], [arrays], [batches], mode)
        return Read(outputs, list(map(_batch.no_hints, batches)), token)

    if shards is None:
        found = answer(storage_of(table), batches)
    else:
        outputs = [shards.spec_like(b.low, shape) for b, shape in zip(batches, shapes, strict=True)]
        hints = [shards.spec_like(batch.low, batch.low.shape) for batch in batches]
        found = shards.automatic(answer, Read(outputs, hints, P()), storage_of(table), batches)
    for n, i in enumerate(busy):
        result.outputs[i], result.hints[i] = found.outputs[n], found.hints[n]
    return result._replace(token=found.token).results()


def no_symbolic_batch() -> NotImplementedError:
    return NotImplementedError(
        "A read of a table on a mesh cannot be exported with a symbolic batch, which shard_map "
        "does not support. Use a fixed batch, or jzch.serving.freeze with no sharding."
    )


def _read_here(spec: AnySpec, arrays: Any, mode: Mode, batch: Batch, bags: int) -> Pooled:
    """Reads a batch on one device. In the modes "rows" and "shares", `sums` has those numbers."""
    if isinstance(spec, FrozenSpec):
        found = _backend.lookup_frozen(
            arrays, batch, bags, mode != "init", spec.coding, spec.portable
        )
        return found._replace(sums=jnp.maximum(found.hints, -1)) if mode == "rows" else found
    if mode == "rows":
        rows, token = _backend.locate(arrays, batch)
        return Pooled(rows, rows, token)
    if mode == "shares":
        shares, token = _backend.shares(arrays, batch, spec.policies)
        return Pooled(shares, _batch.no_hints(batch), token)
    return _backend.lookup(arrays, batch, bags, mode == "zeros")


def _as_one(
    read: Callable[[Batch, int], Pooled],
    batches: Sequence[Batch],
    shapes: Sequence[Shape],
    split: Split,
) -> Read:
    counts = [math.prod(shape) for shape in shapes]
    found, rows, token = read(_batch.join_batches(batches, counts), sum(counts))
    outputs = zip(split(found, counts), shapes, strict=True)
    hints = zip(_stacking.split(rows, [each.low.size for each in batches]), batches, strict=True)
    return Read(
        [each.reshape(shape + found.shape[1:]) for each, shape in outputs],
        [each.reshape(own.low.shape) for each, own in hints],
        token,
    )


def dry_types(function: Callable[..., list[jax.Array]], *avals: Any, **params: Any) -> list[Any]:
    def run(*operands: Any) -> list[jax.Array]:
        return _mesh.vary(function(*operands, **params, dry=True), _mesh.varying(operands))

    return list(jax.make_jaxpr(run)(*avals).out_avals)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, spec: AnySpec, tree: Any, **params: Any
) -> tuple[list[Any], list[Any]]:
    """Differentiates with respect to the weights of a bag's entries, and nothing else."""
    (table, batches), (moved_table, moved) = (unpack(x, spec, tree) for x in (primals, tangents))
    refuse_gradient(moved_table)
    found = read(table, batches, **params)
    changes, token = by_weights(table, batches, moved, found.outputs, params["mode"])
    found = found._replace(token=found.token | token)
    return found.results(), [*changes, *map(no_change, [*found.hints, token])]


def refuse_gradient(moved: Readable) -> None:
    """Raises if a table's weights are being differentiated. `moved` has the arrays' tangents."""
    if isinstance(moved, Table) and not isinstance(moved.weights, ad.Zero):
        raise TypeError(
            "A Table has a sparse gradient, which jax.grad cannot make. Use jzch.value_and_grad "
            "(or jzch.nnx.value_and_grad) or jzch.lookup_grad; or freeze the table with "
            "jax.lax.stop_gradient."
        )


def no_change(result: jax.Array) -> Any:
    return ad.Zero(jax.typeof(result).to_tangent_aval())


def by_weights(
    table: Readable,
    batches: Sequence[Batch],
    moved: Sequence[Batch],
    sums: Sequence[jax.Array],
    mode: Mode,
) -> tuple[list[Any], jax.Array]:
    """Returns the tangents of the sums, and a token. `moved` has the tangents of bags' weights."""
    changes, token = [*map(no_change, sums)], jnp.zeros(2, jnp.uint32)
    for i, (batch, own) in enumerate(zip(batches, moved, strict=True)):
        if own.scales is None or isinstance(own.scales, ad.Zero):
            continue
        singles = jax.tree.map(lambda array: array[..., None], _batch.bare(batch))
        (vectors,), _, latest = read(table, [singles], [batch.low.shape], mode)
        token |= latest
        pool = functools.partial(_pool_tangent, sums[i].shape[:-1])
        if shards := _mesh.shards_of((), vectors):
            spec = shards.spec_like(sums[i], sums[i].shape)
            changes[i] = shards.automatic(pool, spec, batch, own.scales, vectors)
        else:
            changes[i] = pool(batch, own.scales, vectors)
    return changes, token


def _pool_tangent(shape: Shape, batch: Batch, scales: jax.Array, vectors: jax.Array) -> jax.Array:
    bags, width = math.prod(shape), vectors.shape[-1]
    bag_ids = bag_ids_of(_batch.flatten(batch, bags), bags)
    terms = (scales[..., None] * vectors).reshape(-1, width)
    return jax.ops.segment_sum(terms, bag_ids, bags).reshape(*shape, width)


def _vmap(
    operands: Sequence[Any], axes: Sequence[int | None], *, shapes: Sequence[Shape], **params: Any
) -> tuple[list[Any], list[int | None]]:
    size, operands = mapped_first(operands, axes, len(operands) - params["tree"].num_leaves)
    outputs = read_p.bind(*operands, shapes=tuple((size, *shape) for shape in shapes), **params)
    return outputs, [*(0 for _ in outputs[:-1]), None]


def mapped_first(
    operands: Sequence[Any], axes: Sequence[int | None], count: int
) -> tuple[int, list[Any]]:
    """Returns the size of a `vmap`, and the operands with the mapped axis first.

    The first `count` operands are the tables' arrays, which must not be mapped and stay as they
    are.
    """
    if any(axis is not None for axis in axes[:count]):
        raise TypeError(
            "jzch cannot vmap over tables. Give the table in_axes=None, or loop over the tables. "
            "A cond with a vmapped predicate maps all that its branches use, so look up before it."
        )
    pairs = list(zip(operands[count:], axes[count:], strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    return size, [*operands[:count], *(batching.bdim_at_front(*pair, size) for pair in pairs)]


read_p.def_impl(_run)
read_p.def_abstract_eval(functools.partial(dry_types, _run))
mlir.register_lowering(read_p, mlir.lower_fun(_run, multiple_results=True))
mlir.register_lowering(
    read_p,
    mlir.lower_fun(functools.partial(_run, split=_stacking.split_alike), multiple_results=True),
    platform="cpu",
)
ad.primitive_jvps[read_p] = _jvp
batching.primitive_batchers[read_p] = _vmap
