"""The exchange that pools at a table's shards, and so has a vector for each bag and shard.

A device sends a feature's ids to every shard of its table. Each shard sums the vectors that it
holds, and the device adds up what comes back. For an update, the bags' gradients follow the ids.
The buffers' sizes follow from the batch's shapes, so none can overflow. `_slots.py` lays them out.

From `pack_ids` on, its functions run on each device of a `shard_map`.
"""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _backend
from jzch._base import _stacking
from jzch._base._contract import Batch, Part, Pooled, Source, Span
from jzch._base._format import Layout
from jzch._base._mesh import Shards, in_mesh_order
from jzch._sharding import _slots
from jzch._sharding._collectives import with_replicas
from jzch._sharding._slots import Block, Load, Slot
from jzch._storage._frozen import FrozenSpec
from jzch._storage._placement import shards_of_member
from jzch._storage._readable import AnySpec
from jzch._storage._spec import Place

_NO_MEMBER = np.uint32(2**32 - 1)
_FEW = 8  # XLA fuses the sum of up to so many slices into what reads it.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arrival:
    """What a lookup left on each shard for one block. It spares an update the sending of the ids.

    Attributes:
        words: As `pack_ids` gives them, but from each shard. A leading axis is for the devices.
        hints: The row that each entry read. Replicas each read only some, and keep none.
        is_current: Whether the update is of the very arrays that were read.
    """

    words: jax.Array
    hints: jax.Array | None
    shards: Shards = dataclasses.field(metadata={"static": True})
    block: Block = dataclasses.field(metadata={"static": True})
    is_current: bool = dataclasses.field(default=False, metadata={"static": True})


def blocks_of(
    shards: Shards,
    spec: AnySpec,
    width: int,
    batches: Sequence[Batch],
    counts: Sequence[int],
    sources: Sequence[Source],
) -> tuple[Block, ...]:
    """The blocks of a stack whose features have these batches, of `counts` bags in all."""
    if not in_mesh_order(shards.axes, shards.mesh):
        return ()  # A shard would not get the bags in their order.
    loads = {}
    for i, (batch, count, source) in enumerate(zip(batches, counts, sources, strict=True)):
        if source.may_pool and count and batch.low.size:
            own, jagged = _shards_of(shards, spec, source.member), batch.owners is not None
            loads[i] = Load.of(own, shards.mesh.size, count, batch.low.size, jagged)
    return _slots.assign(loads, shards.size, width)


def is_misplaced(shards: Shards, spec: AnySpec, layout: Any) -> Any:
    """Whether a table has segments on a shard that its ids would not be sent to.

    Ids go where the Spec says, but stock Orbax restores arrays with the places that were saved.
    `layout` is one row of the table's, in NumPy or JAX.
    """
    if isinstance(spec, FrozenSpec) or not spec.confined:
        return False
    homes = [shards_of_member(spec, member, shards.size) for member in range(len(spec.names))]
    start, end = np.array([(own.start, own.stop) for own in homes], np.uint32).T
    segments, first, run, stride = layout[:, : Layout.STRIDE + 1].T
    last = Place(first, run.clip(1), stride).position(segments - 1)
    each = spec.length // shards.size
    return ((first < start * each) | (last >= end * each)).any()


def no_arrival(shards: Shards, block: Block, batches: Sequence[Batch]) -> Arrival:
    """Zeros of the types that the whole mesh has."""
    weighted = any(batches[feature].scales is not None for feature in block.features)
    fields = _slots.ID_WORDS + block.jagged + weighted
    words = jnp.zeros((shards.mesh.size, shards.size, fields, block.ids), jnp.uint32)
    hints = jnp.zeros((shards.mesh.size, shards.size * block.ids), jnp.int32)
    return Arrival(words, None if shards.has_replicas else hints, shards, block)


def pack_ids(shards: Shards, block: Block, batches: Mapping[int, Batch]) -> jax.Array:
    """uint32 [shards, fields, block.ids]: for each shard, the fields of a Batch that are in use."""
    jagged = block.jagged
    weighted = any(batches[feature].scales is not None for feature in block.features)
    missing = np.array([0, 0, _NO_MEMBER, *[0] * (jagged + weighted)], np.uint32)[:, None]

    def fields(slot: Slot, batch: Batch) -> jax.Array:
        if slot.jagged and batch.owners is None:
            first = jax.lax.axis_index(shards.all_axes) * block.bags
            owners = first + jax.lax.broadcasted_iota(jnp.int32, batch.low.shape, 0)
            batch = jax.tree.map(jnp.ravel, batch._replace(owners=owners))
        if weighted and batch.scales is None:
            batch = batch._replace(scales=jnp.ones_like(batch.low, jnp.float32))
        if jagged and batch.owners is None:
            batch = batch._replace(owners=jnp.zeros_like(batch.members))
        length = slot.ids if slot.jagged else slot.ids // block.bags
        arrays = jax.tree.leaves(_padded(batch, length))
        return jnp.stack([array.view(jnp.uint32).ravel() for array in arrays])

    def slot_words(slot: Slot) -> jax.Array:
        own = [fields(slot, batches[feature]) for feature in slot.features]
        return _for_each_shard(shards, slot, own, missing)

    return jnp.concatenate([slot_words(slot) for slot in block.slots], -1)


def pool(
    shards: Shards,
    block: Block,
    spec: AnySpec,
    arrays: Any,
    words: jax.Array,
    dtype: Any,
    unseen_zeros: bool,
) -> Pooled:
    """Looks up the ids that a shard has received. The sums are [shards, bags, slots * width]."""
    slots = _by_slot(block, words)
    if shards.has_replicas and block.jagged:
        # A jagged bag's entries may lie on any device, and so may have gone to any replica.
        for i, every in enumerate(_by_slot(block, with_replicas(shards, words))):
            if block.slots[i].jagged:
                slots[i] = _of_this_replica(shards, block, every)
    spans = [Span(own.low.size, slot.jagged) for own, slot in zip(slots, block.slots, strict=True)]
    bags = shards.size * block.bags
    found = look_up(spec, arrays, _joined(slots), spans, bags, dtype, unseen_zeros)
    return found._replace(sums=found.sums.reshape(shards.size, block.bags, -1))


def look_up(spec: AnySpec, *asked: Any) -> Pooled:
    """`_backend.lookup_side_by_side`, in a live shard or a frozen one."""
    frozen = (spec.coding, spec.portable) if isinstance(spec, FrozenSpec) else (None, False)
    return _backend.lookup_side_by_side(*asked, *frozen)


def add_up(block: Block, sums: jax.Array) -> dict[int, jax.Array]:
    """Each feature's float32 vectors, given what every shard has pooled for this device."""
    width, outputs = sums.shape[-1] // len(block.slots), {}
    for i, slot in enumerate(block.slots):
        for feature, own in zip(slot.features, slot.shards, strict=True):
            terms = sums[own.start : own.stop, :, i * width : (i + 1) * width].astype(jnp.float32)
            is_few = len(own) <= _FEW
            outputs[feature] = functools.reduce(operator.add, terms) if is_few else terms.sum(0)
    return outputs


def pack_values(shards: Shards, block: Block, values: Mapping[int, jax.Array]) -> jax.Array:
    """The gradients of the bags for each shard, laid out as `pool` gives their sums."""
    slots = ((slot, [values[feature] for feature in slot.features]) for slot in block.slots)
    return jnp.concatenate([_for_each_shard(shards, slot, own, 0) for slot, own in slots], -1)


def received_part(
    shards: Shards, block: Block, words: jax.Array, values: jax.Array, hints: jax.Array | None
) -> Part:
    """A shard's part of a gradient, from what `pack_ids` and `pack_values` gave on every device."""
    slots, count = _by_slot(block, with_replicas(shards, words)), len(block.slots)
    bags, batch = shards.mesh.size * block.bags, _joined(slots)
    values = with_replicas(shards, values).reshape(bags * count, values.shape[-1] // count)

    def places(i: int, slot: Slot, own: Batch) -> jax.Array:
        equal = jnp.arange(own.low.size, dtype=jnp.int32) // max(slot.ids // block.bags, 1)
        owners: Any = own.owners if slot.jagged else equal
        return owners * count + i

    if count > 1:
        owners = jnp.concatenate([*map(places, range(count), block.slots, slots)])
        batch = batch._replace(owners=owners)
    return Part(values, batch, hints)


def _shards_of(shards: Shards, spec: AnySpec, member: int | None) -> range:
    if isinstance(spec, FrozenSpec):
        return range(shards.size)
    return shards_of_member(spec, member, shards.size)


def _padded(batch: Batch, length: int) -> Batch:
    """Adds missing entries to the last axis. They join the last bag, so owners never fall."""
    widths = [(0, 0)] * (batch.low.ndim - 1) + [(0, length - batch.low.shape[-1])]
    padded = jax.tree.map(lambda array: jnp.pad(array, widths), batch)
    return padded._replace(
        members=jnp.pad(batch.members, widths, constant_values=-1),
        owners=None if batch.owners is None else jnp.pad(batch.owners, widths, "edge"),
    )


def _for_each_shard(
    shards: Shards, slot: Slot, arrays: Sequence[jax.Array], fill: Any
) -> jax.Array:
    """Stacks the array of each shard's feature in this slot, and `fill` where it has none."""
    shape, filler = arrays[0].shape, jnp.asarray(fill, arrays[0].dtype)
    runs, at = [], 0
    for own, array in sorted(zip(slot.shards, arrays, strict=True), key=lambda pair: pair[0].start):
        runs += [(own.start - at, filler), (len(own), array)]
        at = own.stop
    runs.append((shards.size - at, filler))
    return jnp.concatenate([jnp.broadcast_to(array, (n, *shape)) for n, array in runs if n])


def _by_slot(block: Block, words: jax.Array) -> list[Batch]:
    """A flat batch for each slot, with the entries of all the senders."""
    batches = []
    for own in _stacking.split(words, [slot.ids for slot in block.slots], 2):
        low, high, members, *rest = (own[:, i].ravel() for i in range(own.shape[1]))
        owners = rest.pop(0).view(jnp.int32) if block.jagged else None
        scales = rest.pop().view(jnp.float32) if rest else None
        batches.append(Batch(low, high, members.view(jnp.int32), owners, scales))
    return batches


def _joined(batches: Sequence[Batch]) -> Batch:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *batches)


def _of_this_replica(shards: Shards, block: Block, batch: Batch) -> Batch:
    """Keeps the entries of the bags that this replica answers for, and numbers those from 0."""
    sizes = [1 if axis in shards.axes else size for axis, size in shards.mesh.shape.items()]
    numbers = np.arange(np.prod(sizes), dtype=np.int32).reshape(sizes)
    replicas = np.broadcast_to(numbers, tuple(shards.mesh.shape.values())).ravel()
    # Padding may be past the last device's bags.
    is_own = jnp.append(replicas == jax.lax.axis_index(shards.replica_axes), False)
    before = jnp.cumsum(is_own, dtype=jnp.int32) - is_own
    device, bag = jnp.divmod(jnp.asarray(batch.owners), block.bags)
    keeps, first = (jnp.take(each, device, mode="clip") for each in (is_own, before))
    return batch._replace(
        members=jnp.where(keeps, batch.members, -1),
        owners=first * block.bags + jnp.where(keeps, bag, 0),
    )
