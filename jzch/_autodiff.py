"""Differentiation of a loss whose parameters include tables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jzch import _probes, _trees
from jzch._batch import Part
from jzch._sparse_grad import merge_tokens, sparse_grad
from jzch._table import ARRAYS, arrays_of


def value_and_grad(loss_fn: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, for a first argument that holds tables.

    The gradient has the structure of that argument, with a `SparseGrad` where each Table stood.
    Lookups may be inside `jit`, `remat`, `scan`, `vmap` and `cond`. A table that the loss reaches
    some other way, or through `jax.lax.stop_gradient`, is frozen. The loss is traced, so Python
    control flow cannot depend on the parameters' values.

    Args:
        loss_fn: `loss_fn(params, *args, **kwargs)` returns a scalar, or (scalar, aux).
        has_aux: Whether it returns aux too.

    Returns:
        A function of the same arguments, which returns (loss, grads) or ((loss, aux), grads).
    """
    check_has_aux(has_aux)

    @functools.wraps(loss_fn)
    def differentiated(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        flat = _trees.flatten(params)
        tables = {i: _trees.as_table(flat.nodes[i], "jzch.value_and_grad") for i in flat.tables}
        dense = {i: node for i, node in enumerate(flat.nodes) if i not in tables}
        arrays = [array for table in tables.values() for array in arrays_of(table)]
        aux = _Aux()

        def traced(arrays: Sequence[Any], dense: dict[int, Any]) -> tuple[Any, list[Any]]:
            nodes = dict(dense)
            for n, i in enumerate(tables):
                nodes[i] = _trees.like(flat.nodes[i], arrays[n * len(ARRAYS) :][: len(ARRAYS)])
            out = loss_fn(flat.tree.unflatten(nodes[i] for i in sorted(nodes)), *args, **kwargs)
            loss, extra = loss_and_aux(out, has_aux)
            return loss, aux.split(extra)

        tags = [i if name == "weights" else None for i in tables for name in ARRAYS]
        program = _probes.rewrite(jax.make_jaxpr(traced)(arrays, dense), tags + [None] * len(dense))
        unused: set[int] = set()

        def probed(dense: dict[int, Any], probes: list[Any]) -> tuple[Any, Any]:
            inputs = [*arrays, *jax.tree.leaves(dense)]
            (loss, *rest), records = program.run(inputs, _watch(probes, unused))
            return loss, (rest, records)

        probes = [
            None if site.table is None else _zeros(site.probe, tables[site.table].heads)
            for site in program.sites
        ]
        gradient = jax.value_and_grad(probed, argnums=(0, 1), has_aux=True)
        (loss, (rest, records)), (grads, cotangents) = gradient(dense, probes)

        # Every update waits for every read: a frozen table may be the same buffer as a trained one.
        token = merge_tokens([*{id(record.token): record.token for record in records}.values()])
        for i, table in tables.items():
            sites = [n for n, site in enumerate(program.sites) if site.table == i]
            parts = [Part(cotangents[n], records[n].batch) for n in sites if n not in unused]
            spec = program.sites[sites[0]].spec if sites else table._spec
            grads[i] = sparse_grad(parts, token, spec, table.features)
        grads = flat.tree.unflatten(grads[i] for i in range(len(flat.nodes)))
        return ((loss, aux.join(rest)) if has_aux else loss), grads

    return differentiated


def check_has_aux(has_aux: object) -> None:
    if not isinstance(has_aux, bool):
        raise TypeError(
            f"has_aux must be True or False, but is {has_aux!r}. There is no argnums: the first "
            "argument is the one differentiated."
        )


def loss_and_aux(out: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError(f"With has_aux=True the loss must return (loss, aux), but gave {out}.")
    loss, aux = out if has_aux else (out, None)
    if not jax.tree_util.all_leaves([loss]):
        raise TypeError(f"The loss must be a scalar, but is {loss}. For more, pass has_aux=True.")
    return loss, aux


class _Aux:
    """Carries the parts of a loss's aux that are not JAX arrays around the tracing."""

    def split(self, aux: Any) -> list[Any]:
        self._leaves, self._tree = jax.tree.flatten(aux)
        return [leaf for leaf in self._leaves if isinstance(leaf, jax.Array)]

    def join(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        leaves = [next(rest) if isinstance(leaf, jax.Array) else leaf for leaf in self._leaves]
        return jax.tree.unflatten(self._tree, leaves)


@functools.partial(jax.jit, static_argnums=0, keep_unused=True, inline=True)
def _zeros(aval: Any, _: jax.Array) -> jax.Array:
    """A type names no devices, so outside `jit` they come from the second argument."""
    return ad.instantiate_zeros(ad.Zero(aval))


def _watch(probes: list[Any], unused: set[int]) -> list[Any]:
    """The identity. Differentiating it adds to `unused` the probes that the loss does not need.

    A lookup that only feeds a metric must not give its ids rows, or decay them.
    """

    def backward(_: None, cotangents: list[Any]) -> tuple[list[Any]]:
        unused.update(n for n, each in enumerate(cotangents) if isinstance(each, SymbolicZero))
        return ([None if n in unused else each for n, each in enumerate(cotangents)],)

    identity = jax.custom_vjp(lambda values: values)
    identity.defvjp(
        lambda values: ([value and value.value for value in values], None),
        backward,
        symbolic_zeros=True,
    )
    return identity(probes)
