"""The primitive behind `top_k` and `sample`, which choose among all the ids that a table holds.

It is a primitive so that it can have a `vmap` rule, and so that `jzch.value_and_grad` can order the
update after it. Its results are a `Picked` and a `replayed` flag. The flag is False, unless a
pipeline replays saved results.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec as P

from jzch import _backend
from jzch._base import _mesh
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import Batch, Picked
from jzch._base._symbols import is_symbolic
from jzch._inputs import _batch
from jzch._ops import _read
from jzch._sharding import _choices
from jzch._storage._frozen import FrozenSpec
from jzch._storage._readable import AnySpec, Readable, array_count, operands_of, storage_of
from jzch._storage._table import Table, in_own_memory

choose_p = Primitive("jzch_choose")
choose_p.multiple_results = True


def search(
    table: Readable, queries: jax.Array, excluded: Batch, k: int
) -> tuple[Picked, jax.Array]:
    """Returns the best ids [..., k] for queries [..., features], and the `replayed` flag.

    `excluded` has a bag for each query, with the ids that the query must not get.
    """
    return _choose(table, (queries, excluded), k)


def draw(table: Readable, words: jax.Array) -> Picked:
    """Returns a random held id for each pair of random words in `words`, of shape [..., 2]."""
    return _choose(table, (words, None), None)[0]


def _choose(
    table: Readable, inputs: tuple[jax.Array, Batch | None], k: int | None
) -> tuple[Picked, jax.Array]:
    leaves, tree = jax.tree.flatten(inputs)
    operands = jax.lax.stop_gradient([*operands_of(table), *leaves])
    *picked, replayed = choose_p.bind(*operands, spec=table._spec, tree=tree, k=k)
    return Picked(*picked), replayed


@functools.partial(jax.jit, static_argnames=("spec", "tree", "k", "dry"), inline=True)
@standard_promotion()
def _run(
    *operands: jax.Array, spec: AnySpec, tree: Any, k: int | None, dry: bool = False
) -> list[jax.Array]:
    """Runs the primitive. A `dry` run gives zeros of the right types, as in `_read._run`."""
    table, (asked, excluded) = _read.unpack(operands, spec, tree)
    table = in_own_memory(table) if isinstance(table, Table) and k and not dry else table
    count, shape = math.prod(asked.shape[:-1]), asked.shape[:-1] + (() if k is None else (k,))
    shards = _mesh.shards_of(spec.axes, table.index, asked)
    several = shards if shards and shards.mesh.size > 1 else None
    if several and is_symbolic(count):
        raise _read.no_symbolic_batch()

    def answer(arrays: Any, asked: jax.Array, excluded: Batch | None) -> Picked:
        if dry or not math.prod(shape):
            zeros = (jnp.zeros(shape, kind) for kind in (jnp.float32, jnp.uint32, jnp.uint32, bool))
            return Picked._make([*zeros, jnp.zeros(2, jnp.uint32)])
        asked = asked.reshape(count, asked.shape[-1])
        if excluded is None:
            *found, token = _draw(spec, several, arrays, asked)
        else:
            *found, token = _search(
                spec, several, arrays, asked, _batch.flatten(excluded, count), k
            )
        return Picked._make([*(each.reshape(shape) for each in found), token])

    if shards is None:
        return [*answer(storage_of(table), asked, excluded), jnp.array(False)]
    like = shards.spec_like(asked, asked.shape[:-1])
    specs = Picked._make([like] * 4 + [P()])
    return [*shards.automatic(answer, specs, storage_of(table), asked, excluded), jnp.array(False)]


def _search(
    spec: AnySpec,
    shards: _mesh.Shards | None,
    arrays: Any,
    queries: jax.Array,
    excluded: Batch,
    k: Any,
) -> Picked:
    frozen = (spec.coding, spec.portable) if isinstance(spec, FrozenSpec) else (None, False)

    table_index, alone = spec.table_index("jzch.top_k"), shards is None
    if isinstance(spec, FrozenSpec):
        rows = math.prod(arrays.records.shape[:2])
        capacity = None if is_symbolic(rows) else rows
    else:
        capacity = spec.tables[table_index].capacity

    def find(arrays: Any, queries: jax.Array, excluded: Batch, partition: jax.Array) -> Picked:
        return _backend.search(
            arrays, queries, excluded, partition, table_index, k, capacity, alone, *frozen
        )

    if shards is None:
        return find(arrays, queries, excluded, jnp.uint32([0, 1]))
    return _choices.search(shards, find, arrays, queries, excluded)


def _draw(spec: AnySpec, shards: _mesh.Shards | None, arrays: Any, words: jax.Array) -> Picked:
    coding = spec.coding if isinstance(spec, FrozenSpec) else None
    pick = functools.partial(
        _backend.draw, table_index=spec.table_index("jzch.sample"), coding=coding
    )
    with jax.enable_x64(False):
        return pick(arrays, words) if shards is None else _choices.draw(shards, pick, arrays, words)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    context = context.replace(avals_in=list(map(_mesh.unvarying, context.avals_in)))
    return mlir.lower_fun(_run, multiple_results=True)(context, *operands, **params)


def _vmap(
    operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[list[Any], list[int | None]]:
    _, operands = _read.mapped_first(operands, axes, array_count(params["spec"]))
    return choose_p.bind(*operands, **params), [0, 0, 0, 0, None, None]


choose_p.def_impl(_run)
choose_p.def_abstract_eval(functools.partial(_read.dry_types, _run))
mlir.register_lowering(choose_p, _lower)
batching.primitive_batchers[choose_p] = _vmap
