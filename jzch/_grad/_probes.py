"""Rewrites a traced loss so that each lookup adds a probe to its output.

A probe is an array of zeros, and the loss's gradient with respect to it is the cotangent of that
lookup. The rewritten function also returns the batch of each lookup, and together they are the
table's gradient. Tables are recognised by dataflow from the parameters, so a frozen copy gets none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jzch._inputs import _batch
from jzch._ops import _read
from jzch._storage._spec import Spec
from jzch.ffi import Batch

# For each value of a program: the table whose weights it is, or None.
Tags = Sequence[int | None]


class Site(NamedTuple):
    """One batch read from a table. Enclosing scans add leading dimensions to `probe`."""

    table: int | None  # None if it gets no gradient. It is then recorded only for its token.
    spec: Spec | None
    probe: Any  # The type of its output.


class Record(NamedTuple):
    token: jax.Array
    output: jax.Array
    batch: Batch | None
    hints: jax.Array | None = None


class Saved(NamedTuple):
    """Given in place of a probe, this stands for the read, which is then not made."""

    output: jax.Array
    batch: Any


class Program(NamedTuple):
    """`run(inputs, probes)` gives the outputs and records. There is a probe and a record a site."""

    sites: list[Site]
    tags: Tags
    run: Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], list[Record]]]


def rewrite(traced: Any, tags: Tags) -> Program:
    """Rewrites a jaxpr, open or closed, whose inputs have these tags."""
    jaxpr, consts = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    tag_of = dict(zip(jaxpr.invars, tags, strict=True))

    def tags_of(atoms: Sequence[Any]) -> Tags:
        return [None if isinstance(atom, core.Literal) else tag_of.get(atom) for atom in atoms]

    steps = []
    for eqn in jaxpr.eqns:
        steps.append(_rewrite_equation(eqn, tags_of(eqn.invars)))
        tag_of.update(zip(eqn.outvars, steps[-1].tags, strict=True))

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def values_of(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        records: list[Record] = []
        for eqn, step in zip(jaxpr.eqns, steps, strict=True):
            own = probes[len(records) : len(records) + len(step.sites)]
            outputs, recorded = step.run(values_of(eqn.invars), own)
            values.update(zip(eqn.outvars, outputs, strict=True))
            records += recorded
        return values_of(jaxpr.outvars), records

    return Program([site for step in steps for site in step.sites], tags_of(jaxpr.outvars), run)


def _rewrite_equation(eqn: Any, tags: Tags) -> Program:
    name = eqn.primitive.name
    tagged = any(tag is not None for tag in tags)
    if eqn.primitive is _read.read_p:
        return _lookup(eqn, tags)
    if name in _ENCLOSING and (tagged or _reads(eqn)):
        return _ENCLOSING[name](eqn, tags)
    if name in _IDENTITIES and all(
        out.aval.dtype == eqn.invars[i].aval.dtype for i, out in enumerate(eqn.outvars)
    ):
        return _unchanged(eqn, tags[: len(eqn.outvars)])
    if tagged and name != "stop_gradient":
        raise TypeError(_refusal(eqn))
    return _unchanged(eqn, [None] * len(eqn.outvars))


def _unchanged(eqn: Any, tags: Tags) -> Program:
    def run(inputs: Sequence[Any], _: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        scope = str(eqn.source_info.name_stack) or eqn.primitive.name
        with eqn.ctx.manager, jax.named_scope(scope):
            out = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
        return list(out) if eqn.primitive.multiple_results else [out], []

    return Program([], tags, run)


def _lookup(eqn: Any, tags: Tags) -> Program:
    table = None if eqn.params["mode"] == "rows" else tags[0]
    plain = _unchanged(eqn, [None] * len(eqn.outvars))

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        _, batches = _read.unpack(inputs, eqn.params["spec"], eqn.params["tree"])
        if isinstance(probes[0], Saved):
            outputs = [
                _constant_in(saved.output, batch.scales)
                for saved, batch in zip(probes, batches, strict=True)
            ]
            hints, token = list(map(_batch.no_hints, batches)), jnp.zeros(2, jnp.uint32)
        else:
            outputs, hints, token = _read.Read.of(plain.run(inputs, ())[0])
            outputs = [
                out if p is None else out + p for out, p in zip(outputs, probes, strict=True)
            ]
        records = [
            Record(token, jax.lax.stop_gradient(output), None)
            if table is None
            else Record(token, *jax.lax.stop_gradient((output, batch)), rows)
            for output, batch, rows in zip(outputs, batches, hints, strict=True)
        ]
        return _read.Read(outputs, hints, token).results(), records

    probed = _read.Read.of(eqn.outvars).outputs
    sites = [Site(table, eqn.params["spec"], out.aval) for out in probed]
    return Program(sites, plain.tags, run)


@jax.custom_jvp
def _constant_in(output: jax.Array, scales: jax.Array | None) -> jax.Array:
    return output


@functools.partial(_constant_in.defjvp, symbolic_zeros=True)
def _refuse_learned_weights(primals: Any, tangents: Any) -> tuple[Any, Any]:
    if tangents[1] is not None and not isinstance(tangents[1], SymbolicZero):
        raise TypeError(
            "A pipeline keeps only the sum of a bag, so it has no gradient for the bag's weights. "
            "Look the ids up unpooled, and weight and sum them in the loss."
        )
    return primals[0], tangents[0]


def _call(eqn: Any, tags: Tags) -> Program:
    (body,) = _bodies(eqn)
    return rewrite(body, tags)


def _remat(eqn: Any, tags: Tags) -> Program:
    body, policy = _call(eqn, tags), eqn.params["policy"]

    # A lookup that was run again in the backward pass would make XLA copy the table.
    def saves(primitive: Any, *args: Any, **params: Any) -> Any:
        return primitive is _read.read_p or (
            policy is not None and policy(primitive, *args, **params)
        )

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        prevent_cse = bool(eqn.params["prevent_cse"])
        return jax.checkpoint(body.run, prevent_cse=prevent_cse, policy=saves)(inputs, probes)

    return body._replace(run=run)


def _scan(eqn: Any, tags: Tags) -> Program:
    body = _call(eqn, tags)
    inner = getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"])
    # JAX releases describe the operands differently, but only the scanned ones lose a dimension.
    whole = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, inner.invars, strict=True))
    carried = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, inner.outvars, strict=True)
    )
    fixed = whole - carried
    stacked = [*tags[whole:], *body.tags[carried:]]
    if list(body.tags[:carried]) != list(tags[fixed:whole]) or any(t is not None for t in stacked):
        raise TypeError(_refusal(eqn))
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        def step(carry: list[Any], each: Any) -> tuple[list[Any], Any]:
            out, records = body.run([*inputs[:fixed], *carry, *each[0]], each[1])
            return out[:carried], (out[carried:], records)

        scanned = (list(inputs[whole:]), list(probes))
        carry, (ys, records) = jax.lax.scan(step, list(inputs[fixed:whole]), scanned, **options)
        return [*carry, *ys], records

    length = options["length"]
    sites = [site._replace(probe=core.unmapped_aval(length, 0, site.probe)) for site in body.sites]
    return Program(sites, body.tags, run)


def _cond(eqn: Any, tags: Tags) -> Program:
    branches = [rewrite(branch, tags[1:]) for branch in eqn.params["branches"]]
    if any(list(branch.tags) != list(branches[0].tags) for branch in branches):
        raise TypeError(_refusal(eqn))

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        choice = probes[0].output if isinstance(probes[0], Saved) else inputs[0]
        remaining = iter(probes[1:])
        own = [[next(remaining) for _ in branch.sites] for branch in branches]
        types = [
            jax.eval_shape(branch.run, inputs[1:], each)[1]
            for branch, each in zip(branches, own, strict=True)
        ]

        def taken(i: int) -> tuple[list[Any], list[Record]]:
            outputs, records = branches[i].run(inputs[1:], own[i])
            every = [records if j == i else map(_absent, types[j]) for j in range(len(branches))]
            return outputs, [record for each in every for record in each]

        ways = [functools.partial(taken, i) for i in range(len(branches))]
        outputs, records = jax.lax.switch(choice, ways)
        return outputs, [Record(jnp.zeros(2, jnp.uint32), choice, None), *records]

    # The choice counts as a read, so that saved reads are replayed in the branch that made them.
    sites = [
        Site(None, None, eqn.invars[0].aval),
        *(s for branch in branches for s in branch.sites),
    ]
    return Program(sites, branches[0].tags, run)


def _absent(types: Record) -> Record:
    """The record of a lookup that did not run: all its ids are missing."""
    token, output, batch, hints = jax.tree.map(jnp.zeros_like, types)
    return Record(token, output, batch and batch._replace(members=batch.members - 1), hints)


def _bodies(eqn: Any) -> list[Any]:
    values = [v for p in eqn.params.values() for v in (p if isinstance(p, tuple) else (p,))]
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


def _reads(eqn: Any) -> bool:
    inner = (each for body in _bodies(eqn) for each in body.eqns)
    return eqn.primitive is _read.read_p or any(map(_reads, inner))


def _refusal(eqn: Any) -> str:
    name = eqn.primitive.name
    if _reads(eqn):
        return (
            f"jzch.value_and_grad cannot follow a table into this {name}. It follows jit, remat, "
            "vmap, and a scan or cond that leaves the table as it is; not while_loop, shard_map, "
            "custom_jvp or custom_vjp. Look up outside it, or use jzch.lookup_grad."
        )
    return (
        f"The loss applies `{name}` to a table's weights, but only jzch.lookup gives a table a "
        "gradient. Keep tables out of whole-tree casts and penalties (the optimizers have "
        "weight_decay), or use jax.lax.stop_gradient(table) if no gradient is meant."
    )


_ENCLOSING: dict[str, Callable[[Any, Tags], Program]] = {
    "jit": _call,
    "closed_call": _call,
    "eval_jaxpr": _call,
    "remat2": _remat,
    "scan": _scan,
    "cond": _cond,
}
_IDENTITIES = {
    "convert_element_type",
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "reshard",
    "sharding_constraint",
}
