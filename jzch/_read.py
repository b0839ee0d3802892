"""The primitive behind every read of a table.

It is a primitive so that `jzch.value_and_grad` can find each read in a traced loss, and so that
`jax.grad` fails on a table, where it would otherwise give a gradient of zero.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jzch import _batch, _ffi
from jzch._ffi import Batch
from jzch._spec import Spec
from jzch._table import ARRAYS, Table, arrays_of, with_arrays

# What an id gives: its vector, else its initial vector; its vector, else zeros; its row.
Mode = Literal["init", "zeros", "rows"]

read_p = Primitive("jzch_read")
read_p.multiple_results = True


def read(table: Table, batch: Batch, shape: tuple[int, ...], mode: Mode) -> list[jax.Array]:
    """Returns the float32 sums of bags of this shape, or their rows, and a token.

    A write that takes the token comes after this read, and so needs no copy of the table.
    """
    leaves, tree = jax.tree.flatten(batch)
    operands = (*arrays_of(table), *leaves)
    return read_p.bind(*operands, spec=table._spec, tree=tree, shape=tuple(shape), mode=mode)


def unpack(operands: Sequence[Any], spec: Spec, tree: Any) -> tuple[Table, Batch]:
    return with_arrays(spec, operands[: len(ARRAYS)]), tree.unflatten(operands[len(ARRAYS) :])


@functools.partial(jax.jit, static_argnames=("spec", "tree", "shape", "mode"), inline=True)
def _run(
    *operands: jax.Array, spec: Spec, tree: Any, shape: tuple[int, ...], mode: Mode
) -> list[jax.Array]:
    table, batch = unpack(operands, spec, tree)
    bags = math.prod(shape)
    batch = _batch.flatten(batch, bags)
    if mode == "rows":
        rows, token = _ffi.locate(arrays_of(table), batch)
        return [rows.reshape(shape), token]
    sums, token = _ffi.lookup(arrays_of(table), batch, bags, unseen_zeros=mode == "zeros")
    return [sums.reshape(*shape, table.features), token]


def _abstract(*avals: Any, **params: Any) -> list[Any]:
    return list(jax.make_jaxpr(functools.partial(_run, **params))(*avals).out_avals)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, spec: Spec, tree: Any, **params: Any
) -> tuple[list[Any], list[Any]]:
    """Differentiates with respect to the weights of a bag's entries, and nothing else."""
    if not isinstance(tangents[0], ad.Zero):
        raise TypeError(
            "A Table has a sparse gradient, which jax.grad cannot make. Use jzch.value_and_grad "
            "(or jzch.nnx.value_and_grad) or jzch.lookup_grad; or freeze the table with "
            "jax.lax.stop_gradient."
        )
    table, batch = unpack(primals, spec, tree)
    sums, token = read(table, batch, **params)
    singles = Batch(*(array[..., None] for array in batch[:3]))
    vectors, second = read(table, singles, batch.low.shape, params["mode"])
    scale_tangents = ad.instantiate_zeros(tangents[-1])
    terms = jnp.where(batch.members >= 0, scale_tangents, 0)[..., None] * vectors
    bags = math.prod(params["shape"])
    owners = _batch.owners_of(_batch.flatten(batch, bags), bags)
    tangent = jax.ops.segment_sum(terms.reshape(-1, table.features), owners, bags)
    no_tangent = ad.Zero(jax.typeof(token).to_tangent_aval())
    return [sums, token | second], [tangent.reshape(sums.shape), no_tangent]


def _vmap(
    operands: Sequence[Any], axes: Sequence[int | None], *, shape: tuple[int, ...], **params: Any
) -> tuple[list[Any], list[int | None]]:
    count = len(ARRAYS)
    if any(axis is not None for axis in axes[:count]):
        raise TypeError(
            "jzch cannot vmap over tables. Give the table in_axes=None, or loop over the tables. "
            "A cond with a vmapped predicate maps all that its branches use, so look up before it."
        )
    pairs = list(zip(operands[count:], axes[count:], strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    leaves = [batching.bdim_at_front(leaf, axis, size) for leaf, axis in pairs]
    return read_p.bind(*operands[:count], *leaves, shape=(size, *shape), **params), [0, None]


read_p.def_impl(_run)
read_p.def_abstract_eval(_abstract)
mlir.register_lowering(read_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[read_p] = _jvp
batching.primitive_batchers[read_p] = _vmap
