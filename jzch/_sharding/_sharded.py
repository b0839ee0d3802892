"""Reads, writes and norms on a mesh: each device takes a slice of the batch, and exchanges it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jzch import ffi as _ffi
from jzch._base import _format, _stacking
from jzch._base._format import Action, Head, Phase
from jzch._base._mesh import Shards
from jzch._inputs import _batch
from jzch._inputs._batch import Part, take
from jzch._sharding import _exchange
from jzch._sharding._exchange import Route
from jzch._sharding._jagged import Jagged
from jzch._storage._spec import Spec
from jzch._storage._table import ARRAYS
from jzch.ffi import Batch

Arrays = Sequence[jax.Array]
Shape = tuple[int, ...]

_HEADS = ARRAYS.index("heads")
_STAGES = ((Phase.MARK, Phase.EVICT), (Phase.APPLY, Phase.FINISH))
_COUNTING_STAGES = (_STAGES[0], (Phase.APPLY, Phase.APPLY), (Phase.COUNT, Phase.FINISH))


def read(
    shards: Shards, arrays: Arrays, batches: Sequence[Batch], shapes: Sequence[Shape], mode: str
) -> list[jax.Array]:
    """As `_read.read`, for use under `shards.automatic`. No batch may be empty."""
    _ffi.check_size(*batches)
    counts = [_share(shards, math.prod(shape)) for shape in shapes]
    tail = () if mode == "rows" else arrays[0].shape[-1:]

    def on_device(arrays: Arrays, batches: Sequence[Batch]) -> Any:
        ids = _batch.join_batches([Batch(*jax.tree.map(jnp.ravel, b[:3])) for b in batches])
        route = _route(shards, arrays, Part(jnp.zeros((ids.low.size, 0), jnp.float32), ids))
        found, token = _exchange.fetch(route, lambda batch: _read_shard(arrays, batch, mode))
        rows = _stacking.split(route.merged.inverse, [batch.low.size for batch in batches])
        if mode == "rows":
            return [take(found, each, -1) for each in rows], token
        return _pool(shards, found.astype(jnp.float32), rows, batches, counts), token

    even = [_even(shards, b, math.prod(shape)) for b, shape in zip(batches, shapes, strict=True)]
    specs = (shards.table_spec, shards.batch_spec)
    outputs, token = shards.each(on_device, specs, (shards.batch_spec, P()))(arrays, even)
    pairs = zip(outputs, shapes, strict=True)
    return [*(out[: math.prod(shape)].reshape(shape + tail) for out, shape in pairs), token]


def write(
    shards: Shards,
    spec: Spec,
    held: Any,
    action: Action,
    parts: Sequence[Part],
    width: int,
    write_shard: Callable[[Any, Part, Any, Any], Any],
    common: Any,
) -> Any:
    """Returns `held`, a table's arrays and its optimizer state, after the parts are written.

    `write_shard(held, part, phases, common)` writes one shard. Every device has all of `common`.
    """

    def on_device(held: Any, parts: Sequence[Part], common: Any) -> Any:
        parts = [Part(values[:, :width], batch) for values, batch, _ in parts]
        values, batch, _ = _own_entries(shards, parts, width)
        if action < Action.ASSIGN:
            route = _route(shards, held[0], Part(values, batch))
            distinct = route.merged.sums
        else:  # The last value of an id counts, not the sum.
            route = _route(shards, held[0], Part(values[:, :0], batch))
            owners, inverse = _batch.owners_of(batch, len(values)), route.merged.inverse
            last = (
                jnp.zeros_like(owners)
                .at[inverse]
                .max(owners, mode="drop", wrap_negative_indices=False)
            )
            distinct = take(values, last, 0)

        def receive(held: Any, part: Part, phases: jax.Array) -> Any:
            return write_shard(held, part, phases, common)

        counts = spec.admission is not None and spec.admission._memory > 0
        stages = _COUNTING_STAGES if counts else _STAGES
        held = _exchange.deliver(route, distinct, stages, receive, held)
        may_be_cache = spec.eviction is None and action != Action.PUT
        return (_audited(shards, held[0]), held[1]) if may_be_cache else held

    def on_mesh(held: Any, parts: Sequence[Part], common: Any) -> Any:
        if shards.mesh.size == 1:
            return write_shard(held, _batch.join(parts, width), int(Phase.ALL), common)
        specs = (shards.table_spec, shards.batch_spec, P())
        return shards.each(on_device, specs, specs[0])(held, _even_parts(shards, parts), common)

    specs = jax.tree.map(lambda _: shards.table_spec, held)
    return shards.automatic(on_mesh, specs, held, parts, common)


def square_norm(shards: Shards, parts: Sequence[Part], width: int, members: int) -> jax.Array:
    """The square norm of a gradient. Each id's terms must meet on a device, and any will do."""
    shards = shards._replace(axes=shards.all_axes)

    def on_device(parts: Sequence[Part]) -> jax.Array:
        layout = _format.plain_layout(members, shards.size)
        route = Route(shards, layout, members, _own_entries(shards, parts, width))

        def receive(total: jax.Array, part: Part, _: jax.Array) -> jax.Array:
            return total + _batch.square_norm(part, members)

        once = [(Phase.APPLY, Phase.FINISH)]
        total = _exchange.deliver(route, route.merged.sums, once, receive, jnp.float32(0))
        return jax.lax.psum(total, shards.all_axes)

    def on_mesh(parts: Sequence[Part]) -> jax.Array:
        if shards.mesh.size == 1:
            return _batch.square_norm(_batch.join(parts, width), members)
        return shards.each(on_device, (shards.batch_spec,), P())(_even_parts(shards, parts))

    return shards.automatic(on_mesh, P(), parts)


def _audited(shards: Shards, arrays: Arrays) -> Arrays:
    """If a shard of a cache met an id that was not fetched, all fault, so that none waits."""
    arrays, heads = list(arrays), arrays[_HEADS]
    seen = jax.lax.pmax(heads[:, Head.UNFETCHED].max(), shards.all_axes)
    arrays[_HEADS] = heads.at[0, Head.UNFETCHED].set(seen)
    control, (values, batch, _) = _ffi.control({"phases": int(Phase.AUDIT)}), _batch.join([], 0)
    return _ffi.write(arrays, (), Action.REMOVE, control, batch, values, control[:2])[0]


def _route(shards: Shards, arrays: Arrays, part: Part) -> Route:
    layout = arrays[-1]
    return Route(shards, layout[0], len(layout), part)


def _read_shard(arrays: Arrays, batch: Batch, mode: str) -> Sequence[jax.Array]:
    weights, heads = arrays[0], arrays[_HEADS]
    if mode == "rows":
        rows, token = _ffi.locate(arrays, batch)
        first = heads[0, Head.POSITION].astype(jnp.int32) * weights.shape[1]
        return jnp.where(rows < 0, -1, rows + first), token
    vectors, _, token = _ffi.lookup(arrays, batch, batch.low.size, mode == "zeros", alone=False)
    return vectors.astype(weights.dtype), token  # Exact, and half the bytes for bfloat16.


def _pool(
    shards: Shards,
    vectors: jax.Array,
    rows: Arrays,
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
    _ffi.check_size(*(part.batch for part in parts))
    even = []
    for values, batch, _ in _batch.occupied(parts):
        values = values if values.size else jnp.zeros((len(values), 1), values.dtype)
        even.append(Part(_pad(shards, values), _even(shards, batch, len(values))))
    return even
