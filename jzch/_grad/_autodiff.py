"""Differentiation of a loss whose parameters include tables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jzch import _trees
from jzch._base import _checks
from jzch._base._contract import ARRAYS, Part
from jzch._grad import _jaxprs, _probes
from jzch._grad._accumulate import mean_over
from jzch._grad._microbatches import Microbatches
from jzch._inputs._padding import tracing_to_run
from jzch._ops import _fused, _hints
from jzch._ops._sparse_grad import merge_tokens, sparse_grad, summed_over_replicas
from jzch._storage._spec import Spec


def value_and_grad(
    loss_fn: Callable[..., Any], has_aux: bool = False, *, accumulate: bool = False
) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, for a first argument that holds tables.

    The gradient has the structure of that argument, with a `SparseGrad` where each Table stood,
    and None for a leaf that is no parameter, such as a function or an Equinox layer's dropout rate.
    Lookups may be inside `jit`, `remat`, `scan`, `vmap` and `cond`. A table gets no gradient if the
    loss reaches it other than through the first argument, or through `jax.lax.stop_gradient`. The
    loss is traced, so Python control flow cannot depend on the parameters' values.

    Args:
        loss_fn: `loss_fn(params, *args, **kwargs)` returns a scalar, or (scalar, aux).
        has_aux: Whether `loss_fn` also returns aux.
        accumulate: Whether the other arguments are microbatches, stacked along their first axis.
            The loss then runs on one at a time. The loss and the gradients are their means, and
            each array of aux is stacked. Every microbatch gets the same scalars and tables, and
            its own key split from a single random key. Close over any other array that they share.

    Returns:
        A function of the same arguments, which returns (loss, grads) or ((loss, aux), grads).

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> def loss_fn(params, ids):
        ...     return (jzch.lookup(params["table"], ids) @ params["w"]).sum()
        >>> params = {"table": table, "w": jnp.array([0.5, 1.0])}
        >>> loss, grads = jax.jit(jzch.value_and_grad(loss_fn))(params, jzch.ids([7, 7]))
        >>> print(loss, grads["w"])
        5.0 [2. 4.]
        >>> jzch.items(grads["table"])
        (array([7], dtype=uint64), array([[1., 2.]], dtype=float32))
        >>> microbatches = jzch.ids([7, 7, 7, 8]).reshape(2, 2)
        >>> loss, grads = jzch.value_and_grad(loss_fn, accumulate=True)(params, microbatches)
        >>> print(loss, grads["w"])
        6.5 [3. 5.]
    """
    check_has_aux(has_aux)
    if _checks.flag("accumulate", accumulate):
        return _accumulated(loss_fn, has_aux)

    @functools.wraps(loss_fn)
    def differentiated(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        def forward(params: Any) -> tuple[Any, Any]:
            return loss_and_aux(loss_fn(params, *args, **kwargs), has_aux)

        with tracing_to_run(params):
            traced = Traced(forward, params, "jzch.value_and_grad")
        used: set[int] = set()

        def probed(dense: dict[int, Any], probes: list[Any]) -> tuple[Any, Any]:
            (loss, aux), records = traced.run(dense, watch(probes, used))
            return loss, (aux, records)

        probes = [
            None
            if site.table is None or site.fused
            else _zeros(site.probe, traced.tables[site.table].heads)
            for site in traced.sites
        ]
        gradient = jax.value_and_grad(probed, argnums=(0, 1), has_aux=True)
        (loss, (aux, records)), (grads, cotangents) = gradient(traced.dense, probes)

        # Every update waits for every read: a frozen table may be the same buffer as a trained one.
        idle = {n for n, site in enumerate(traced.sites) if site.use == "twin"}
        idle -= {n for n in used if probes[n] is not None}
        tokens = {id(each.token): each.token for n, each in enumerate(records) if n not in idle}
        token = merge_tokens([*tokens.values()])
        needed = [each if n in used else None for n, each in enumerate(cotangents)]
        for i, table in traced.tables.items():
            sites = [(n, site) for n, site in enumerate(traced.sites) if site.table == i]
            found = {n: _part(site, records[n], needed, n) for n, site in sites}
            parts = {n: part for n, part in found.items() if part is not None}
            for part in parts.values():
                _hints.note_source(part, table.slots)
            sources = [traced.sites[n].source for n in parts]
            grad = sparse_grad([*parts.values()], token, traced.spec(i), table.features, sources)
            # `received` refers to parts by position, which is right only if every site gave a part.
            if sites and len(parts) == len(sites):
                _hints.note_received(grad, records[sites[0][0]].received, table.slots)
            grads[i] = summed_over_replicas(grad, table.weights)
        grads = traced.flat.tree.unflatten(map(grads.get, range(len(traced.flat.nodes))))
        return ((loss, aux) if has_aux else loss), grads

    return differentiated


def _accumulated(loss_fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    single = value_and_grad(loss_fn, has_aux)

    @functools.wraps(loss_fn)
    def accumulated(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        def step(state: list[Any], args: Any, kwargs: Any) -> tuple[Any, Any, list[Any]]:
            out, grads = single(params, *args, **kwargs)
            return loss_and_aux(out, has_aux), grads, state

        (loss, aux), grads, _ = mean_over(Microbatches(args, kwargs), step, params)
        return ((loss, aux) if has_aux else loss), grads

    return accumulated


def _part(
    site: _probes.Site, record: _probes.Record, cotangents: Sequence[Any], n: int
) -> Part | None:
    """Returns the n-th site's gradient, or None.

    Cotangents that the loss does not need are None.
    """
    if record.batch is None:
        return None
    if site.fused is None:
        return (
            None if cotangents[n] is None else site.kind(cotangents[n], record.batch, record.hints)
        )
    call, stack, behind = site.fused
    own = cotangents[n - behind :][: len(call.arrangement.shapes())]
    part = _fused.gradient(
        call, stack, own, _fused.Entries(record.batch, record.hints, record.factors)
    )
    return part and site.kind(*part)


class Traced:
    """A function of parameters, traced once and rewritten by `_probes`.

    Attributes:
        tables, dense: The tables' arrays and the dense parameters, by their position in `flat`.
            Any other leaf reaches the function as it is.
    """

    def __init__(self, function: Callable[[Any], Any], params: Any, caller: str) -> None:
        self.flat = flat = _trees.flatten(params)
        self.tables = {i: _trees.unpack(flat.nodes[i], caller).arrays for i in flat.tables}
        self.dense = {i: flat.nodes[i] for i in _trees.dense_positions(flat)}

        def flat_function(arrays: dict[int, Any], dense: dict[int, Any]) -> list[jax.Array]:
            nodes = dense | {i: _trees.like(flat.nodes[i], each) for i, each in arrays.items()}
            out = function(flat.tree.unflatten(nodes.get(*pair) for pair in enumerate(flat.nodes)))
            leaves, self._tree = jax.tree.flatten(out)
            # Whatever is not a JAX array, such as a string in aux, bypasses the tracing.
            self._others = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
            return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

        tags = [i if name == "weights" else None for i in self.tables for name in ARRAYS]
        jaxpr = jax.make_jaxpr(flat_function)(self.tables, self.dense)
        self._program = _probes.rewrite(jaxpr, tags + [None] * len(self.dense))
        self.sites = self._program.sites
        self.returns_a_table = any(tag is not None for tag in self._program.tags)

    def run(self, dense: dict[int, Any], probes: Sequence[Any]) -> tuple[Any, list[_probes.Record]]:
        arrays, records = self._program.run(jax.tree.leaves((self.tables, dense)), probes)
        rest = iter(arrays)
        leaves = [next(rest) if other is None else other for other in self._others]
        return jax.tree.unflatten(self._tree, leaves), records

    def spec(self, table: int) -> Spec | None:
        """Returns a table's Spec. NNX's bare arrays have none, so it is taken from their lookup."""
        specs = (site.spec for site in self.sites if site.table == table)
        spec = next(specs, _trees.spec_of(self.flat.nodes[table]))
        return spec and spec.as_stack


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


@functools.partial(jax.jit, static_argnums=0, keep_unused=True, inline=True)
def _zeros(aval: Any, _: jax.Array) -> jax.Array:
    """Returns zeros of this type.

    A type names no devices, so outside `jit` the zeros go on the devices of the second argument.
    """
    return _jaxprs.zeros(aval)


def watch(probes: list[Any], used: set[int]) -> list[Any]:
    """Returns the probes unchanged.

    Differentiating this adds to `used` the indices of the probes that the loss depends on.

    A lookup that only feeds a metric must not give its ids rows, or decay them.
    """

    def backward(_: None, cotangents: list[Any]) -> tuple[list[Any]]:
        used.update(n for n, each in enumerate(cotangents) if not isinstance(each, SymbolicZero))
        return ([None if n not in used else each for n, each in enumerate(cotangents)],)

    identity = jax.custom_vjp(lambda values: values)
    identity.defvjp(
        lambda values: ([None if value is None else value.value for value in values], None),
        backward,
        symbolic_zeros=True,
    )
    return identity(probes)
