"""Writes and norms on a mesh: each device sends its slice of the batch to the shards."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jzch import _backend
from jzch._base import _format
from jzch._base._contract import (
    Batch,
    Control,
    Part,
    Policies,
    Source,
    TableAndState,
    TableArrays,
    Write,
    bag_ids_of,
    check_size,
    travel_dtype,
)
from jzch._base._format import AdmissionKind, Fault, Head, Operation, Phase, Policy
from jzch._base._mesh import Shards
from jzch._base._rules import PerRow
from jzch._inputs import _batch
from jzch._inputs._batch import take
from jzch._sharding import _division, _exchange, _pooled
from jzch._sharding._collectives import swap_all
from jzch._sharding._exchange import Route, Stage
from jzch._sharding._jagged import Jagged
from jzch._sharding._pooled import ReceivedIds
from jzch._sharding._slots import Block
from jzch._storage._spec import Spec

_ADMIT = Stage(Phase.MARK, Phase.EVICT)
_APPLY = Stage(Phase.APPLY, Phase.APPLY)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Payload:
    """What is to be written to one stack.

    Attributes:
        width: The width of the parts' values.
        sources: A source for each part, or an empty tuple.
        received: What the lookup of the first parts left on the shards, if that is known.
    """

    parts: Sequence[Part]
    spec: Spec = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})
    sources: tuple[Source, ...] = dataclasses.field(default=(), metadata={"static": True})
    received: Sequence[ReceivedIds] = ()


def write(
    shards: Shards,
    operation: Operation,
    writes: Sequence[Write],
    payloads: Sequence[Payload],
    after: Sequence[jax.Array],
) -> list[TableAndState]:
    """Does what `_backend.write` does, on a mesh. The writes get their parts from `payloads`."""
    blocks = [*map(functools.partial(_blocks_of, shards), writes, payloads)]

    def on_device(stacks: Any, controls: Any, payloads: Any, after: Any) -> list[TableAndState]:
        pairs = zip(writes, stacks, controls, strict=True)
        own = [
            dataclasses.replace(w, stored=stored, control=control) for w, stored, control in pairs
        ]
        return _on_device(shards, operation, own, payloads, blocks, after)

    def on_mesh(
        writes: Sequence[Write], payloads: Sequence[Payload], after: Any
    ) -> list[TableAndState]:
        if not shards.exchanges:
            return write_here(operation, writes, payloads, after)
        in_specs = (shards.table_spec, P(), shards.batch_spec, P())
        even = [dataclasses.replace(p, parts=_even_parts(shards, p.parts)) for p in payloads]
        return shards.each(on_device, in_specs, shards.table_spec)(
            [each.stored for each in writes], [each.control for each in writes], even, after
        )

    out_specs = jax.tree.map(lambda _: shards.table_spec, [each.stored for each in writes])
    return shards.automatic(on_mesh, out_specs, writes, payloads, after)


def write_here(
    operation: Operation,
    writes: Sequence[Write],
    payloads: Sequence[Payload],
    after: Sequence[jax.Array],
) -> list[TableAndState]:
    """Does what `write` does, on one device."""
    pairs = zip(writes, payloads, strict=True)
    joined = [dataclasses.replace(w, part=_batch.join(p.parts, p.width)) for w, p in pairs]
    return _backend.write(operation, joined, after)


def total(
    shards: Shards, parts: Sequence[Part], width: int, table_count: int, measure: Any
) -> jax.Array:
    """Computes `_batch.total` of a gradient on a mesh.

    All of an id's gradients must be summed on one device, but it need not be the id's own shard.
    """
    shards = shards._replace(axes=shards.all_axes)

    def on_device(parts: Sequence[Part]) -> jax.Array:
        layout = _format.plain_layout(table_count, shards.size)
        route = Route(
            shards, layout, table_count, _own_entries(shards, [*filter(None, parts)], width)
        )

        def receive(total: jax.Array, part: Part, _: jax.Array) -> jax.Array:
            return total + _batch.total(part, table_count, measure)

        once = [Stage(Phase.APPLY, Phase.FINISH)]
        total = _exchange.deliver(route, route.merged.sums, once, receive, jnp.float32(0))
        return jax.lax.psum(total, shards.all_axes)

    def on_mesh(parts: Sequence[Part]) -> jax.Array:
        if not shards.exchanges:
            return _batch.total(_batch.join(parts, width), table_count, measure)
        return shards.each(on_device, (shards.batch_spec,), P())(_even_parts(shards, parts))

    return shards.automatic(on_mesh, P(), parts)


def rowless_sums(
    shards: Shards, arrays: TableArrays, parts: Sequence[Part]
) -> tuple[jax.Array, jax.Array]:
    """Computes `rowless_sums_here` of a gradient on a mesh.

    Only the ids go to their shards, to learn which have a row. The gradients are summed where they
    are.
    """

    def on_device(arrays: TableArrays, parts: Sequence[Part]) -> tuple[jax.Array, jax.Array]:
        own, layout = _own_entries(shards, [*filter(None, parts)], arrays.features), arrays.layout
        route = Route(shards, layout[0], len(layout), _batch.without_values(_batch.bare(own.batch)))
        rows, token = _exchange.fetch(route, functools.partial(_backend.locate, arrays), -1)
        sums = _backend.rowless_sums(own, rows, layout.shape[1], arrays.features)
        return jax.lax.psum(sums, shards.all_axes), token

    def on_mesh(arrays: TableArrays, parts: Sequence[Part]) -> tuple[jax.Array, jax.Array]:
        if not shards.exchanges:
            return rowless_sums_here(arrays, parts, False)
        each = shards.each(on_device, (shards.table_spec, shards.batch_spec), P())
        return each(arrays, _even_parts(shards, parts))

    return shards.automatic(on_mesh, P(), arrays, parts)


def rowless_sums_here(
    arrays: TableArrays, parts: Sequence[Part], trusts_hints: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the `_backend.rowless_sums` of a gradient on one device, and a token."""
    part = _batch.join(parts, arrays.features)
    if trusts_hints and part.hints is not None:
        table_ids = jnp.where(part.hints < 0, part.batch.table_ids, -1)
        part = part._replace(batch=part.batch._replace(table_ids=table_ids))
    rows, token = _backend.locate(arrays, _batch.bare(part.batch))
    return _backend.rowless_sums(part, rows, arrays.layout.shape[1], arrays.features), token


def _blocks_of(shards: Shards, write: Write, payload: Payload) -> tuple[Block, ...]:
    # A `per_row` rule is not pooled, because it needs room for a sum for every entry that a shard
    # receives.
    if not payload.sources or isinstance(write.rule, PerRow):
        return ()
    batches, counts = [p.batch for p in payload.parts], [*map(_division.bags_of, payload.parts)]
    width = write.stored.arrays.features
    return _pooled.blocks_of(shards, payload.spec, width, batches, counts, payload.sources)


def _even_parts(shards: Shards, parts: Sequence[Part]) -> list[Any]:
    """Pads the parts. An empty part becomes None, so that the others keep their positions."""
    check_size(*(part.batch for part in parts))
    busy = (part if _division.bags_of(part) and part.batch.low.size else None for part in parts)
    return [part and _division.even_part(shards, part) for part in busy]


def _on_device(
    shards: Shards,
    operation: Operation,
    writes: Sequence[Write],
    payloads: Sequence[Payload],
    blocks: Sequence[Sequence[Block]],
    after: Any,
) -> list[TableAndState]:
    """Runs the writes on one device of the `shard_map`.

    The stacks whose parts are all pooled share one kernel call. Each other stack takes its own
    rounds.
    """
    written, direct = {}, {}
    for s, arrived in enumerate(_send_pooled(shards, payloads, blocks)):
        write, payload, arrays = writes[s], payloads[s], writes[s].stored.arrays
        misplaced = bool(arrived) and _pooled.is_misplaced(shards, payload.spec, arrays.layout[0])
        refusal = jnp.where(misplaced, int(Fault.MISPLACED), write.control.refusal)
        write = dataclasses.replace(write, control=write.control._replace(refusal=refusal))
        pooled = {feature for block in blocks[s] for feature in block.features}
        part = _batch.join(arrived, payload.width)
        if rest := [own for i, own in enumerate(payload.parts) if own and i not in pooled]:
            write = dataclasses.replace(write, part=part if arrived else None, trusts_hints=False)
            written[s] = _in_rounds(shards, operation, write, rest, payload, after)
        else:
            is_current = all(each.is_current for each in payload.received)
            trusts_hints = is_current and operation == Operation.UPDATE
            direct[s] = dataclasses.replace(write, part=part, trusts_hints=trusts_hints)
    if direct:
        stacks = _backend.write(operation, [*direct.values()], after)
        written.update(zip(direct, stacks, strict=True))
    for s, write in enumerate(writes):
        may_be_cache = write.policies.eviction == Policy.KEEP and operation != Operation.PUT
        if may_be_cache:
            written[s] = written[s]._replace(arrays=_audited(shards, written[s].arrays))
    return [written[s] for s in range(len(writes))]


def _send_pooled(
    shards: Shards, payloads: Sequence[Payload], blocks: Sequence[Sequence[Block]]
) -> list[list[Part]]:
    """Sends the pooled features, and returns this shard's part of each block of each stack."""
    jobs = [(s, block) for s, own in enumerate(blocks) for block in own]
    known = {
        (s, each.block): jax.tree.map(lambda array: array[0], (each.words, each.hints))
        for s, payload in enumerate(payloads)
        for each in payload.received
        if each.shards == shards
    }
    unsent, ids, values = [job for job in jobs if job not in known], [], []
    for s, block in unsent:
        batches = {i: payloads[s].parts[i].batch for i in block.features}
        ids.append(_pooled.pack_ids(shards, block, batches))
    known |= {job: (words, None) for job, words in zip(unsent, swap_all(shards, ids), strict=True)}
    for s, block in jobs:
        parts, width = payloads[s].parts, payloads[s].width
        dtype = travel_dtype(payloads[s].sources)
        own = {i: parts[i].values[:, :width].astype(dtype) for i in block.features}
        values.append(_pooled.pack_values(shards, block, own))
    arrived: list[list[Part]] = [[] for _ in payloads]
    for (s, block), received in zip(jobs, swap_all(shards, values), strict=True):
        words, hints = known[s, block]
        arrived[s].append(_pooled.received_part(shards, block, words, received, hints))
    return arrived


def _in_rounds(
    shards: Shards,
    operation: Operation,
    write: Write,
    parts: Sequence[Part],
    payload: Payload,
    after: Any,
) -> TableAndState:
    """Sends a value for each distinct id of `parts`. The write's own part has arrived already."""
    layout, own = write.stored.arrays.layout, _own_entries(shards, parts, payload.width)
    if operation.is_update:
        route = Route(shards, layout[0], len(layout), own)
        distinct = route.merged.sums.astype(travel_dtype(payload.sources))
    else:  # The last value of an id counts, not the sum.
        route = Route(shards, layout[0], len(layout), own._replace(values=own.values[:, :0]))
        bag_ids, inverse = bag_ids_of(own.batch, len(own.values)), route.merged.inverse
        last = jnp.zeros_like(bag_ids).at[inverse]
        distinct = take(own.values, last.max(bag_ids, mode="drop", wrap_negative_indices=False), 0)

    def receive(stored: TableAndState, part: Part, phases: jax.Array) -> TableAndState:
        due = write.control._replace(phases=phases & jnp.uint32(write.control.phases))
        this_round = dataclasses.replace(write, stored=stored, part=part, control=due)
        return _backend.write(operation, [this_round], after)[0]

    stages = _stages(operation, write.policies)
    return _exchange.deliver(route, distinct, stages, receive, write.stored, write.part)


def _stages(operation: Operation, policies: Policies) -> Sequence[Stage]:
    if operation.only_trains:
        return (_APPLY,)
    if policies.admission == AdmissionKind.AFTER:
        return (_ADMIT, _APPLY, Stage(Phase.COUNT, Phase.FINISH))
    return (_ADMIT, Stage(Phase.APPLY, Phase.FINISH))


def _audited(shards: Shards, arrays: TableArrays) -> TableArrays:
    """Spreads a cache's fault for an id that was not fetched to every shard.

    All the devices then fail together, and none is left waiting for another.
    """
    faults = arrays.heads[:, Head.FAULT]
    seen = jax.lax.pmax(faults.max(), shards.all_axes) & _format.UNFETCHED_ID
    stored = TableAndState(
        arrays._replace(heads=arrays.heads.at[0, Head.FAULT].set(faults[0] | seen))
    )
    audit = Write(stored, None, Control(phases=int(Phase.AUDIT)))
    return _backend.write(Operation.AUDIT, [audit])[0].arrays


def _own_entries(shards: Shards, parts: Sequence[Part], width: int) -> Part:
    """Returns the device's entries as one flat part, with their bags' values from any device."""
    if width == 0:
        flat = (jax.tree.map(jnp.ravel, _batch.bare(part.batch)) for part in parts)
        parts = [*map(_batch.without_values, flat)]
    own = [part for part in parts if part.batch.bag_ids is None]
    if rest := [part for part in parts if part.batch.bag_ids is not None]:
        jagged = Jagged(shards, [part.batch for part in rest], [len(part.values) for part in rest])
        values = jagged.spread(jnp.concatenate([part.values for part in rest]))
        own.append(Part(values, jagged.batch))
    if not own:  # The kernel that merges needs an entry.
        nothing = jnp.zeros(1, jnp.uint32)
        own = [Part(jnp.zeros((1, width), jnp.float32), Batch(nothing, nothing, jnp.int32([-1])))]
    return _batch.join(own, width)
