"""Reads, writes and norms on a mesh: each device takes a slice of the batch, and exchanges it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jzch import _backend
from jzch._base import _format, _stacking
from jzch._base._contract import (
    Batch,
    Control,
    Held,
    Part,
    Policies,
    TableArrays,
    Write,
    check_size,
    owners_of,
)
from jzch._base._format import Entrance, Head, Operation, Phase, Policy
from jzch._base._mesh import Shards
from jzch._inputs import _batch
from jzch._inputs._batch import take
from jzch._sharding import _exchange
from jzch._sharding._exchange import Route, Stage
from jzch._sharding._jagged import Jagged

Shape = tuple[int, ...]

# The reads that give one number an id, and what a missing id gives.
SCALARS = {"rows": -1, "shares": 0}

_ADMIT = Stage(Phase.MARK, Phase.EVICT)
_APPLY = Stage(Phase.APPLY, Phase.APPLY)


def read(
    shards: Shards,
    arrays: TableArrays,
    batches: Sequence[Batch],
    shapes: Sequence[Shape],
    mode: str,
) -> list[jax.Array]:
    """As `_read.read`, for use under `shards.automatic`. No batch may be empty."""
    check_size(*batches)
    counts = [_share(shards, math.prod(shape)) for shape in shapes]
    tail = () if mode in SCALARS else (arrays.features,)

    def on_device(arrays: TableArrays, batches: Sequence[Batch]) -> Any:
        ids = _batch.join_batches([jax.tree.map(jnp.ravel, _batch.bare(b)) for b in batches])
        route = _route(shards, arrays, _batch.without_values(ids))
        found, token = _exchange.fetch(route, lambda batch: _read_shard(arrays, batch, mode))
        rows = _stacking.split(route.merged.inverse, [batch.low.size for batch in batches])
        if mode in SCALARS:
            return [take(found, each, SCALARS[mode]) for each in rows], token
        return _pool(shards, found.astype(jnp.float32), rows, batches, counts), token

    even = [_even(shards, b, math.prod(shape)) for b, shape in zip(batches, shapes, strict=True)]
    specs = (shards.table_spec, shards.batch_spec)
    outputs, token = shards.each(on_device, specs, (shards.batch_spec, P()))(arrays, even)
    pairs = zip(outputs, shapes, strict=True)
    return [*(out[: math.prod(shape)].reshape(shape + tail) for out, shape in pairs), token]


def write(
    shards: Shards,
    operation: Operation,
    write: Write,
    parts: Sequence[Part],
    width: int,
    after: Sequence[jax.Array],
) -> Held:
    """As `_backend.write` of one stack, with parts whose values have this width for its own."""

    def on_device(held: Held, parts: Sequence[Part], control: Control, after: Any) -> Held:
        own = _own_entries(shards, [Part(p.values[:, :width], p.batch) for p in parts], width)
        if operation.is_update:
            route = _route(shards, held.arrays, own)
            distinct = route.merged.sums
        else:  # The last value of an id counts, not the sum.
            route = _route(shards, held.arrays, own._replace(values=own.values[:, :0]))
            owners, inverse = owners_of(own.batch, len(own.values)), route.merged.inverse
            last = (
                jnp.zeros_like(owners)
                .at[inverse]
                .max(owners, mode="drop", wrap_negative_indices=False)
            )
            distinct = take(own.values, last, 0)

        def receive(held: Held, part: Part, phases: jax.Array) -> Held:
            due = control._replace(phases=phases & jnp.uint32(control.phases))
            return here(held, part, due, after)

        held = _exchange.deliver(route, distinct, _stages(operation, write.policies), receive, held)
        may_be_cache = write.policies.eviction == Policy.KEEP and operation != Operation.PUT
        return held._replace(arrays=_audited(shards, held.arrays)) if may_be_cache else held

    def here(held: Held, part: Part, control: Control, after: Any) -> Held:
        own = Write(held, part, control, write.policies, write.rule)
        return _backend.write(operation, [own], after)[0]

    def on_mesh(held: Held, parts: Sequence[Part], control: Control, after: Any) -> Held:
        if shards.mesh.size == 1:
            return here(held, _batch.join(parts, width), control, after)
        each = shards.each(
            on_device, (shards.table_spec, shards.batch_spec, P(), P()), shards.table_spec
        )
        return each(held, _even_parts(shards, parts), control, after)

    specs = jax.tree.map(lambda _: shards.table_spec, write.held)
    return shards.automatic(on_mesh, specs, write.held, parts, write.control, after)


def _stages(operation: Operation, policies: Policies) -> Sequence[Stage]:
    if operation.only_trains:
        return (_APPLY,)
    if policies.admission == Entrance.AFTER:
        return (_ADMIT, _APPLY, Stage(Phase.COUNT, Phase.FINISH))
    return (_ADMIT, Stage(Phase.APPLY, Phase.FINISH))


def total(
    shards: Shards, parts: Sequence[Part], width: int, members: int, measure: Any
) -> jax.Array:
    """As `_batch.total`, of a gradient. Each id's terms must meet on a device, and any will do."""
    shards = shards._replace(axes=shards.all_axes)

    def on_device(parts: Sequence[Part]) -> jax.Array:
        layout = _format.plain_layout(members, shards.size)
        route = Route(shards, layout, members, _own_entries(shards, parts, width))

        def receive(total: jax.Array, part: Part, _: jax.Array) -> jax.Array:
            return total + _batch.total(part, members, measure)

        once = [Stage(Phase.APPLY, Phase.FINISH)]
        total = _exchange.deliver(route, route.merged.sums, once, receive, jnp.float32(0))
        return jax.lax.psum(total, shards.all_axes)

    def on_mesh(parts: Sequence[Part]) -> jax.Array:
        if shards.mesh.size == 1:
            return _batch.total(_batch.join(parts, width), members, measure)
        return shards.each(on_device, (shards.batch_spec,), P())(_even_parts(shards, parts))

    return shards.automatic(on_mesh, P(), parts)


def _audited(shards: Shards, arrays: TableArrays) -> TableArrays:
    """If a shard of a cache met an id that was not fetched, all fault, so that none waits."""
    faults = arrays.heads[:, Head.FAULT]
    seen = jax.lax.pmax(faults.max(), shards.all_axes) & _format.UNFETCHED_ID
    held = Held(arrays._replace(heads=arrays.heads.at[0, Head.FAULT].set(faults[0] | seen)))
    audit = Write(held, None, Control(phases=int(Phase.AUDIT)))
    return _backend.write(Operation.AUDIT, [audit])[0].arrays


def _route(shards: Shards, arrays: TableArrays, part: Part) -> Route:
    return Route(shards, arrays.layout[0], len(arrays.layout), part)


def _read_shard(arrays: TableArrays, batch: Batch, mode: str) -> Sequence[jax.Array]:
    if mode == "rows":
        rows, token = _backend.locate(arrays, batch)
        first = arrays.heads[0, Head.POSITION].astype(jnp.int32) * arrays.weights.shape[1]
        return jnp.where(rows < 0, rows, rows + first), token
    if mode == "shares":
        return _backend.shares(arrays, batch)
    found = _backend.lookup(arrays, batch, batch.low.size, mode == "zeros", alone=False)
    # Exact, and half the bytes for bfloat16.
    return found.sums.astype(arrays.weights.dtype), found.token


def _pool(
    shards: Shards,
    vectors: jax.Array,
    rows: Sequence[jax.Array],
    batches: Sequence[Batch],
    counts: Sequence[int],
) -> list[jax.Array]:
    """The sums of the device's bags of each batch, whose entries have `vectors[rows]`."""
    sums = {}
    for i, batch in enumerate(batches):
        if batch.owners is None:
            terms = take(vectors, rows[i].reshape(batch.low.shape), 0)
            sums[i] = jnp.sum(terms if batch.scales is None else terms * batch.scales[..., None], 1)
    if rest := [i for i in range(len(batches)) if i not in sums]:
        sizes = [counts[i] for i in rest]
        jagged = Jagged(shards, [batches[i] for i in rest], sizes)
        pooled = jagged.pool(vectors, jnp.concatenate([rows[i] for i in rest]))
        sums.update(zip(rest, _stacking.split(pooled, sizes), strict=True))
    return [sums[i] for i in range(len(batches))]


def _own_entries(shards: Shards, parts: Sequence[Part], width: int) -> Part:
    """One flat part with the device's entries, and the values of their bags wherever those are."""
    own = [part for part in parts if part.batch.owners is None]
    if rest := [part for part in parts if part.batch.owners is not None]:
        jagged = Jagged(shards, [part.batch for part in rest], [len(part.values) for part in rest])
        values = jagged.spread(jnp.concatenate([part.values for part in rest]))
        own.append(Part(values, jagged.batch))
    if not own:  # A step with no ids still advances the clock.
        nothing = jnp.zeros(1, jnp.uint32)
        own = [Part(jnp.zeros((1, width), jnp.float32), Batch(nothing, nothing, jnp.int32([-1])))]
    return _batch.join(own, width)


def _share(shards: Shards, size: int) -> int:
    return -(-size // shards.mesh.size)


def _pad(shards: Shards, array: jax.Array, fill: int = 0) -> jax.Array:
    extra = -len(array) % shards.mesh.size
    return jnp.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1), constant_values=fill)


def _even(shards: Shards, batch: Batch, bags: int) -> Batch:
    """The batch as [bags, length], or flat if it is jagged, padded to divide among the devices."""
    if batch.owners is None:
        batch = jax.tree.map(lambda array: array.reshape(bags, -1), batch)
    else:
        batch = _batch.flatten(batch, bags)
    padded = jax.tree.map(lambda array: _pad(shards, array), batch)
    return padded._replace(members=_pad(shards, batch.members, -1))


def _even_parts(shards: Shards, parts: Sequence[Part]) -> list[Part]:
    """Values of no width get a column, since jax 0.11.2 crashes on an empty `shard_map` operand."""
    check_size(*(part.batch for part in parts))
    even = []
    for values, batch, _ in _batch.occupied(parts):
        values = values if values.size else jnp.zeros((len(values), 1), values.dtype)
        even.append(Part(_pad(shards, values), _even(shards, batch, len(values))))
    return even
