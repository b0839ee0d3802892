"""Rewrites a traced loss so that each lookup adds a probe to its output.

A probe is an array of zeros, and the loss's gradient with respect to it is the cotangent of that
lookup. The rewritten function also returns the batch of each lookup, and the batches and cotangents
together are the table's gradient. Tables are recognised by dataflow from the parameters, so a
frozen copy of a table gets no gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jzch._base._contract import READ_ARRAYS, Batch, Part, Source, Untouched
from jzch._grad import _jaxprs
from jzch._grad._jaxprs import Effect
from jzch._grad._replay import Saved, replay
from jzch._inputs._padding import can_pad
from jzch._ops import _fused, _mesh_lookup, _read
from jzch._ops._choose import choose_p
from jzch._ops._lookup import read_padded
from jzch._sharding._pooled import ReceivedIds
from jzch._sharding._reads import SCALARS
from jzch._storage._spec import Spec

_READS = (_read.read_p, _fused.fused_p, _mesh_lookup.mesh_lookup_p, choose_p)

# Each value of a program has a tag: the number of the table whose weights it is, or None.
Tags = Sequence[int | None]


class Fused(NamedTuple):
    """Marks a stack's site in a fused lookup. The first output's site is `behind` sites earlier."""

    call: _fused.Call
    stack: int
    behind: int


class Site(NamedTuple):
    """One batch read from a table. Enclosing scans add leading dimensions to `probe`.

    A fused lookup has a site with no batch for each output, and then a site with no probe for each
    stack that is trained.
    """

    # `table` is None if the read gets no gradient. The read is then recorded only for its token.
    table: int | None
    spec: Spec | None
    probe: Any  # The type of the read's output.
    use: _read.Use = "touch"
    fused: Fused | None = None
    source: Source | None = None  # Only a lookup on a mesh has a source.

    @property
    def kind(self) -> type[Part]:
        """The class of this site's part of the gradient."""
        return Part if self.use == "touch" else Untouched


class Record(NamedTuple):
    token: jax.Array
    output: Any  # This is None for a fused lookup.
    batch: Batch | None
    hints: Any = None
    factors: jax.Array | None = None  # As in `_fused.Entries`.
    received: Sequence[ReceivedIds] = ()  # On a mesh, a stack's first record has all of these.


class Program(NamedTuple):
    """A rewritten jaxpr.

    `run(inputs, probes)` returns the outputs and the records. Each site has one probe and one
    record.
    """

    sites: list[Site]
    tags: Tags
    run: Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], list[Record]]]


def rewrite(traced: Any, tags: Tags) -> Program:
    """Rewrites a jaxpr, open or closed, whose inputs have these tags."""
    jaxpr, consts = _jaxprs.opened(traced)
    tag_of = dict(zip(jaxpr.invars, tags, strict=True))

    def tags_of(atoms: Sequence[Any]) -> Tags:
        return [None if _jaxprs.is_literal(atom) else tag_of.get(atom) for atom in atoms]

    steps = []
    for eqn in jaxpr.eqns:
        steps.append(_rewrite_equation(eqn, tags_of(eqn.invars)))
        tag_of.update(zip(eqn.outvars, steps[-1].tags, strict=True))

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def values_of(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if _jaxprs.is_literal(atom) else values[atom] for atom in atoms]

        records: list[Record] = []
        for eqn, step in zip(jaxpr.eqns, steps, strict=True):
            own = probes[len(records) : len(records) + len(step.sites)]
            outputs, recorded = step.run(values_of(eqn.invars), own)
            values.update(zip(eqn.outvars, outputs, strict=True))
            records += recorded
        return values_of(jaxpr.outvars), records

    return Program([site for step in steps for site in step.sites], tags_of(jaxpr.outvars), run)


def _rewrite_equation(eqn: Any, tags: Tags) -> Program:
    effect, tagged = _jaxprs.effect_of(eqn), any(tag is not None for tag in tags)
    if eqn.primitive is _read.read_p:
        return _lookup(eqn, tags)
    if eqn.primitive is _fused.fused_p:
        return _fused_lookup(eqn, tags)
    if eqn.primitive is _mesh_lookup.mesh_lookup_p:
        return _lookup_on_mesh(eqn, tags)
    if eqn.primitive is choose_p:
        return _choice(eqn)
    if effect in _ENCLOSING and (tagged or _reads(eqn)):
        return _ENCLOSING[effect](eqn, tags)
    if effect is Effect.IDENTITY:
        return _unchanged(eqn, tags[: len(eqn.outvars)])
    if effect is Effect.SWAP and len(tags) == 2 and tags[0] == tags[1]:
        return _unchanged(eqn, tags[:1])
    if tagged and effect is not Effect.STOP:
        raise TypeError(_refusal(eqn))
    return _unchanged(eqn, [None] * len(eqn.outvars))


def _unchanged(eqn: Any, tags: Tags) -> Program:
    return Program([], tags, lambda inputs, _: (_jaxprs.bind(eqn, inputs), []))


def _lookup(eqn: Any, tags: Tags) -> Program:
    table = None if eqn.params["mode"] in SCALARS else tags[READ_ARRAYS.index("weights")]

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        readable, batches = _read.unpack(inputs, eqn.params["spec"], eqn.params["tree"])
        if isinstance(probes[0], Saved):
            outputs, hints, token = replay(probes, batches)
        else:
            if can_pad(batches, readable, numbers=sum(out.aval.size for out in probed)):
                found = read_padded(readable, batches, eqn.params["shapes"], eqn.params["mode"])
            else:
                found = _read.Read.of(_jaxprs.bind(eqn, inputs))
            outputs, hints, token = _probed(found.outputs, probes), found.hints, found.token
        records = [*map(functools.partial(_record, table, token), outputs, batches, hints)]
        return _read.Read(outputs, hints, token).results(), records

    probed = _read.Read.of(eqn.outvars).outputs
    sites = [Site(table, eqn.params["spec"], out.aval, eqn.params["use"]) for out in probed]
    return Program(sites, [None] * len(eqn.outvars), run)


def _probed(outputs: list[Any], probes: Sequence[Any]) -> list[Any]:
    pairs = zip(_jaxprs.saved(outputs), probes, strict=False)
    return [out if probe is None else out + probe for out, probe in pairs]


def _record(table: int | None, token: Any, output: Any, batch: Batch, hints: Any = None) -> Record:
    if table is None:
        return Record(token, jax.lax.stop_gradient(output), None)
    return Record(token, *jax.lax.stop_gradient((output, batch)), hints)


def _lookup_on_mesh(eqn: Any, tags: Tags) -> Program:
    """Rewrites a lookup on a mesh.

    It has the same sites as a plain read of each stack would, so a pipeline's carry fits any mesh.
    """
    call: _mesh_lookup.Call = eqn.params["call"]
    stacks: Any = call.unpack(tags)[0]
    tables = [each.weights if isinstance(each._spec, Spec) else None for each in stacks]

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        batches = call.unpack(inputs)[1]
        if isinstance(probes[0], Saved):
            outputs, _, token = replay(probes, [batch for own in batches for batch in own])
            received: Any = [[] for _ in batches]
        else:
            with _jaxprs.context_of(eqn, "lookup"):
                found, token, received = dataclasses.replace(call, records=True)(inputs)
            outputs = _probed(jax.tree.leaves(found), probes)
        rest, records = iter(outputs), []
        for table, own, arrived in zip(tables, batches, received, strict=True):
            first, *others = (_record(table, token, next(rest), batch) for batch in own)
            records += [first._replace(received=arrived), *others]
        return [*outputs, token, *jax.tree.leaves(received if call.records else [])], records

    outputs = call.results(eqn.outvars).outputs
    sites = [
        Site(table, reading.spec, out.aval, use, source=source)  # type: ignore[arg-type]
        for table, reading, own, uses in zip(tables, call.readings, outputs, call.uses, strict=True)
        for out, source, use in zip(own, reading.sources, uses, strict=True)
    ]
    return Program(sites, [None] * len(eqn.outvars), run)


def _fused_lookup(eqn: Any, tags: Tags) -> Program:
    call: _fused.Call = eqn.params["call"]
    live = isinstance(call.specs[0], Spec)
    tables = (
        tags[READ_ARRAYS.index("weights") :: len(READ_ARRAYS)][: len(call.specs)] if live else []
    )
    trained = {stack: table for stack, table in enumerate(tables) if table is not None}
    results = call.results(eqn.outvars)

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        with _jaxprs.context_of(eqn, "lookup"):
            found, entries = _fused.record(call, inputs) if trained else (call(inputs), [])
        outputs = _probed(found.outputs, probes)
        records = [Record(found.token, None, None) for _ in outputs]
        records += [Record(found.token, None, *entries[s]) for s in trained]
        kept = found._replace(outputs=outputs, batches=found.batches[: len(results.batches)])
        return jax.tree.leaves(kept), records

    specs: Any = call.specs
    stacks = [Site(table, specs[stack], None, call.uses[stack]) for stack, table in trained.items()]
    # An output needs a probe if any stack is trained, so its site names the first trained stack.
    first = stacks[0] if stacks else Site(None, None, None)
    sites = [first._replace(probe=out.aval) for out in results.outputs]
    for stack, site in zip(trained, stacks, strict=True):
        sites.append(site._replace(fused=Fused(call, stack, len(sites))))
    return Program(sites, [None] * len(eqn.outvars), run)


def _choice(eqn: Any) -> Program:
    """Rewrites a `top_k` or a `sample`.

    The choice of ids has no gradient, but the update must wait for it, and a pipeline must replay
    it.
    """

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        if isinstance(probes[0], Saved):
            outputs, token = [saved.output for saved in probes], jnp.zeros(2, jnp.uint32)
            replayed = jnp.array(True)
        else:
            *outputs, token, replayed = _jaxprs.bind(eqn, inputs)
            outputs = _jaxprs.saved(outputs)
        return [*outputs, token, replayed], [Record(token, output, None) for output in outputs]

    sites = [Site(None, None, out.aval) for out in eqn.outvars[:-2]]
    return Program(sites, [None] * len(eqn.outvars), run)


def _call(eqn: Any, tags: Tags) -> Program:
    (body,) = _jaxprs.bodies(eqn)
    return rewrite(body, tags)


def _remat(eqn: Any, tags: Tags) -> Program:
    body = _call(eqn, tags)

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        # A lookup that was run again in the backward pass would make XLA copy the table.
        return _jaxprs.rematted(body.run, eqn, _READS)(inputs, probes)

    return body._replace(run=run)


def _scan(eqn: Any, tags: Tags) -> Program:
    body = _call(eqn, tags)
    scan = _jaxprs.scan_of(eqn)
    carried = len(scan.carried)
    stacked = [*(tags[n] for n in scan.scanned), *body.tags[carried:]]
    moves = list(body.tags[:carried]) != [tags[n] for n in scan.carried]
    if moves or any(tag is not None for tag in stacked):
        raise TypeError(_refusal(eqn))

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        def step(carry: list[Any], each: Any) -> tuple[list[Any], Any]:
            sliced, own = each
            now = dict(zip([*scan.carried, *scan.scanned], [*carry, *sliced], strict=True))
            out, records = body.run([now.get(n, fixed) for n, fixed in enumerate(inputs)], own)
            return out[:carried], (out[carried:], _without_received(records))

        first, scanned = ([inputs[n] for n in places] for places in (scan.carried, scan.scanned))
        carry, (ys, records) = jax.lax.scan(step, first, (scanned, list(probes)), **scan.options)
        return [*carry, *ys], records

    sites = [site._replace(probe=site.probe and scan.stacked(site.probe)) for site in body.sites]
    return Program(sites, body.tags, run)


def _cond(eqn: Any, tags: Tags) -> Program:
    branches = [rewrite(branch, tags[1:]) for branch in _jaxprs.bodies(eqn)]
    if any(list(branch.tags) != list(branches[0].tags) for branch in branches):
        raise TypeError(_refusal(eqn))

    def run(inputs: Sequence[Any], probes: Sequence[Any]) -> tuple[list[Any], list[Record]]:
        choice = probes[0].output if isinstance(probes[0], Saved) else inputs[0]
        remaining = iter(probes[1:])
        own = [[next(remaining) for _ in branch.sites] for branch in branches]
        types = [
            _without_received(jax.eval_shape(branch.run, inputs[1:], each)[1])
            for branch, each in zip(branches, own, strict=True)
        ]

        def taken(i: int) -> tuple[list[Any], list[Record]]:
            outputs, records = branches[i].run(inputs[1:], own[i])
            records = _without_received(records)
            every = [records if j == i else map(_absent, types[j]) for j in range(len(branches))]
            return outputs, [record for each in every for record in each]

        ways = [functools.partial(taken, i) for i in range(len(branches))]
        outputs, records = jax.lax.switch(choice, ways)
        return outputs, [Record(jnp.zeros(2, jnp.uint32), choice, None), *records]

    # The choice of branch counts as a read, so that saved reads are replayed in the branch that
    # made them.
    sites = [
        Site(None, None, eqn.invars[0].aval),
        *(s for branch in branches for s in branch.sites),
    ]
    return Program(sites, branches[0].tags, run)


def _without_received(records: Sequence[Record]) -> list[Record]:
    return [record._replace(received=()) for record in records]


def _absent(types: Record) -> Record:
    """Returns the record of a lookup that did not run: all its ids are missing."""
    zeros: Record = jax.tree.map(jnp.zeros_like, types)
    return zeros._replace(
        batch=zeros.batch and zeros.batch._replace(table_ids=zeros.batch.table_ids - 1)
    )


def _reads(eqn: Any) -> bool:
    inner = (each for body in _jaxprs.bodies(eqn) for each in body.eqns)
    return eqn.primitive in _READS or any(map(_reads, inner))


def _refusal(eqn: Any) -> str:
    name = _jaxprs.name_of(eqn)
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


_ENCLOSING: dict[Effect, Callable[[Any, Tags], Program]] = {
    Effect.CALL: _call,
    Effect.REMAT: _remat,
    Effect.SCAN: _scan,
    Effect.COND: _cond,
}
