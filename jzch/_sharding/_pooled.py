"""The exchange that pools at a table's shards, and so sends a vector for each bag and shard.

A device sends a feature's ids to every shard of its table. Each shard sums the vectors that it
holds, and the device adds up what comes back. For an update, the bags' gradients follow the ids.
The buffers' sizes follow from the batch's shapes, so none can overflow. `_slots.py` lays them out.

The functions from `pack_ids` on run on each device of a `shard_map`. They treat adjacent slots of
the same size and kind as one array, since XLA takes time to compile each operation.
"""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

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
from jzch._storage._placement import shards_of_table
from jzch._storage._readable import AnySpec
from jzch._storage._spec import Place

_NO_TABLE = np.uint32(2**32 - 1)
_FEW = 8  # XLA fuses the sum of up to this many slices into the operation that reads it.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReceivedIds:
    """What a lookup left on each shard for one block. An update need not send these ids again.

    Attributes:
        words: The ids in the form that `pack_ids` gives, with a row from each sending shard. An
            extra leading axis is for the devices.
        hints: The row that each entry read. It is None with replicas, since each replica reads only
            some of the entries.
        is_current: Whether the update gets the same table arrays that the lookup read.
    """

    words: jax.Array
    hints: jax.Array | None
    shards: Shards = dataclasses.field(metadata={"static": True})
    block: Block = dataclasses.field(metadata={"static": True})
    is_current: bool = dataclasses.field(default=False, metadata={"static": True})


class _Run(NamedTuple):
    """The entries received for adjacent slots that are alike: `size` for each slot in turn."""

    slots: range
    size: int
    jagged: bool
    batch: Batch


def blocks_of(
    shards: Shards,
    spec: AnySpec,
    width: int,
    batches: Sequence[Batch],
    counts: Sequence[int],
    sources: Sequence[Source],
) -> tuple[Block, ...]:
    """Returns the blocks of a stack's pooled features.

    `counts` is each batch's number of bags over all the devices.
    """
    if not in_mesh_order(shards.axes, shards.mesh):
        return ()  # A shard would not get the bags in their order.
    loads = {}
    for i, (batch, count, source) in enumerate(zip(batches, counts, sources, strict=True)):
        if source.may_pool and count and batch.low.size:
            own, jagged = _shards_of(shards, spec, source.table_index), batch.bag_ids is not None
            loads[i] = Load.of(own, shards.mesh.size, count, batch.low.size, jagged)
    return _slots.assign(loads, shards.size, width)


def is_misplaced(shards: Shards, spec: AnySpec, layout: Any) -> Any:
    """Whether a table has segments on a shard that its ids would not be sent to.

    Ids go where the Spec says, but stock Orbax restores arrays with the places that were saved.
    `layout` is one row of the table's, in NumPy or JAX.
    """
    if isinstance(spec, FrozenSpec) or not spec.confined:
        return False
    homes = [
        shards_of_table(spec, table_index, shards.size) for table_index in range(len(spec.names))
    ]
    start, end = np.array([(own.start, own.stop) for own in homes], np.uint32).T
    segments, first, run, stride = layout[:, : Layout.STRIDE + 1].T
    last = Place(first, run.clip(1), stride).position(segments - 1)
    each = spec.length // shards.size
    return ((first < start * each) | (last >= end * each)).any()


def nothing_received(shards: Shards, block: Block, batches: Sequence[Batch]) -> ReceivedIds:
    """Returns a `ReceivedIds` of zeros, with the shapes that it has outside the `shard_map`."""
    weighted = any(batches[feature].scales is not None for feature in block.features)
    fields = _slots.ID_WORDS + block.jagged + weighted
    words = jnp.zeros((shards.mesh.size, shards.size, fields, block.ids), jnp.uint32)
    hints = jnp.zeros((shards.mesh.size, shards.size * block.ids), jnp.int32)
    return ReceivedIds(words, None if shards.has_replicas else hints, shards, block)


def pack_ids(shards: Shards, block: Block, batches: Mapping[int, Batch]) -> jax.Array:
    """Packs the ids for each shard, as uint32 [shards, fields, block.ids].

    The fields are those of `Batch` that the block uses.
    """
    jagged = block.jagged
    weighted = any(batches[feature].scales is not None for feature in block.features)
    missing = np.array([0, 0, _NO_TABLE, *[0] * (jagged + weighted)], np.uint32)[:, None]

    def fields(slot: Slot, feature: int) -> list[jax.Array]:
        batch = batches[feature]
        if slot.jagged and batch.bag_ids is None:
            first = jax.lax.axis_index(shards.all_axes) * block.bags
            bag_ids = first + jax.lax.broadcasted_iota(jnp.int32, batch.low.shape, 0)
            batch = jax.tree.map(jnp.ravel, batch._replace(bag_ids=bag_ids))
        if weighted and batch.scales is None:
            batch = batch._replace(scales=jnp.ones_like(batch.low, jnp.float32))
        if jagged and batch.bag_ids is None:
            batch = batch._replace(bag_ids=jnp.zeros_like(batch.table_ids))
        return jax.tree.leaves(_padded(batch, slot.ids if slot.jagged else slot.ids // block.bags))

    def words(slots: Sequence[Slot], features: Sequence[int]) -> jax.Array:
        by_field = zip(*map(fields, slots, features), strict=True)
        return jnp.stack([_stacking.join(arrays).view(jnp.uint32) for arrays in by_field])

    return _for_each_shard(shards, block, words, missing)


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
    runs = _received(block, words)
    if shards.has_replicas and block.jagged:
        # A jagged bag's entries may lie on any device, and so may have gone to any replica.
        for i, every in enumerate(_received(block, with_replicas(shards, words))):
            if every.jagged:
                runs[i] = every._replace(batch=_of_this_replica(shards, block, every.batch))
    spans = [Span(run.size, run.jagged) for run in runs for _ in run.slots]
    bags = shards.size * block.bags
    found = look_up(spec, arrays, _joined(runs), spans, bags, dtype, unseen_zeros)
    return found._replace(sums=found.sums.reshape(shards.size, block.bags, -1))


def look_up(spec: AnySpec, *asked: Any) -> Pooled:
    """Calls `_backend.lookup_side_by_side` on a live or a frozen shard."""
    frozen = (spec.coding, spec.portable) if isinstance(spec, FrozenSpec) else (None, False)
    return _backend.lookup_side_by_side(*asked, *frozen)


def add_up(block: Block, sums: jax.Array) -> dict[int, jax.Array]:
    """Returns each feature's float32 vectors, given what every shard has pooled for this device."""
    width, outputs = sums.shape[-1] // len(block.slots), dict[int, jax.Array]()
    by_shards: dict[range, dict[int, int]] = collections.defaultdict(dict)
    for i, slot in enumerate(block.slots):
        for feature, own in zip(slot.features, slot.shards, strict=True):
            by_shards[own][i] = feature
    for own, features in by_shards.items():
        slots = range(min(features), max(features) + 1)
        terms = sums[own.start : own.stop, :, slots.start * width : slots.stop * width]
        terms = terms.astype(jnp.float32)
        total = functools.reduce(operator.add, terms) if len(own) <= _FEW else terms.sum(0)
        pieces = _stacking.split(total, [width] * len(slots), 1)
        outputs |= {feature: pieces[i - slots.start] for i, feature in features.items()}
    return outputs


def pack_values(shards: Shards, block: Block, values: Mapping[int, jax.Array]) -> jax.Array:
    """Packs the bags' gradients for each shard, laid out as `pool` gives their sums."""

    def side_by_side(_: Sequence[Slot], features: Sequence[int]) -> jax.Array:
        return jnp.concatenate([values[feature] for feature in features], -1)

    return _for_each_shard(shards, block, side_by_side, 0)


def received_part(
    shards: Shards, block: Block, words: jax.Array, values: jax.Array, hints: jax.Array | None
) -> Part:
    """Builds a shard's part of a gradient from every device's `pack_ids` and `pack_values`."""
    runs, count = _received(block, with_replicas(shards, words)), len(block.slots)
    bags, batch = shards.mesh.size * block.bags, _joined(runs)
    values = with_replicas(shards, values).reshape(bags * count, values.shape[-1] // count)

    def places(run: _Run) -> jax.Array:
        """Returns the row of `values` that has each entry's gradient."""
        bag_ids: Any = run.batch.bag_ids
        if run.jagged:
            bag_ids = bag_ids.reshape(len(run.slots), run.size)
        else:
            bag_ids = jnp.arange(run.size, dtype=jnp.int32)[None] // (run.size // bags)
        slots = jnp.arange(run.slots.start, run.slots.stop, dtype=jnp.int32)
        return (bag_ids * count + slots[:, None]).ravel()

    if count > 1:
        batch = batch._replace(bag_ids=jnp.concatenate([*map(places, runs)]))
    return Part(values, batch, hints)


def _shards_of(shards: Shards, spec: AnySpec, table_index: int | None) -> range:
    if isinstance(spec, FrozenSpec):
        return range(shards.size)
    return shards_of_table(spec, table_index, shards.size)


def _padded(batch: Batch, length: int) -> Batch:
    """Adds missing entries to the last axis. They join the last bag, so bag ids never decrease."""
    widths = [(0, 0)] * (batch.low.ndim - 1) + [(0, length - batch.low.shape[-1])]
    padded = jax.tree.map(lambda array: jnp.pad(array, widths), batch)
    return padded._replace(
        table_ids=jnp.pad(batch.table_ids, widths, constant_values=-1),
        bag_ids=None if batch.bag_ids is None else jnp.pad(batch.bag_ids, widths, "edge"),
    )


def _for_each_shard(
    shards: Shards,
    block: Block,
    join: Callable[[Sequence[Slot], Sequence[int]], jax.Array],
    fill: Any,
) -> jax.Array:
    """Builds a buffer with a row for each shard. Slots in which a shard has no feature get `fill`.

    `join(slots, features)` takes one feature for each of the slots, and puts their arrays side by
    side on the last axis.
    """
    columns = []
    for homes, group in itertools.groupby(block.slots, lambda slot: slot.shards):
        slots, rows, at = list(group), [], 0
        for i, own in enumerate(homes):
            array = join(slots, [slot.features[i] for slot in slots])
            filler = jnp.asarray(fill, array.dtype)
            rows += [(own.start - at, filler), (len(own), array)]
            at = own.stop
        rows.append((shards.size - at, filler))
        repeated = [jnp.broadcast_to(row, (n, *array.shape)) for n, row in rows if n]
        columns.append(jnp.concatenate(repeated))
    return jnp.concatenate(columns, -1)


def _received(block: Block, words: jax.Array) -> list[_Run]:
    """Undoes `pack_ids`, for `words` with a row from each sender."""
    runs, first, at = [], 0, 0
    for (ids, jagged), group in itertools.groupby(block.slots, lambda s: (s.ids, s.jagged)):
        count = len(list(group))
        own = words[:, :, at : at + count * ids].reshape(*words.shape[:2], count, ids)
        low, high, table_ids, *rest = (field.swapaxes(0, 1).ravel() for field in own.swapaxes(0, 1))
        bag_ids = rest.pop(0).view(jnp.int32) if block.jagged else None
        scales = rest.pop().view(jnp.float32) if rest else None
        batch = Batch(low, high, table_ids.view(jnp.int32), bag_ids, scales)
        runs.append(_Run(range(first, first + count), len(words) * ids, jagged, batch))
        first, at = first + count, at + count * ids
    return runs


def _joined(runs: Sequence[_Run]) -> Batch:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *(run.batch for run in runs))


def _of_this_replica(shards: Shards, block: Block, batch: Batch) -> Batch:
    """Keeps the entries of the bags that this replica answers for, and numbers those from 0."""
    sizes = [1 if axis in shards.axes else size for axis, size in shards.mesh.shape.items()]
    numbers = np.arange(np.prod(sizes), dtype=np.int32).reshape(sizes)
    replicas = np.broadcast_to(numbers, tuple(shards.mesh.shape.values())).ravel()
    # Padding may be past the last device's bags.
    is_own = jnp.append(replicas == jax.lax.axis_index(shards.replica_axes), False)
    before = jnp.cumsum(is_own, dtype=jnp.int32) - is_own
    device, bag = jnp.divmod(jnp.asarray(batch.bag_ids), block.bags)
    keeps, first = (jnp.take(each, device, mode="clip") for each in (is_own, before))
    return batch._replace(
        table_ids=jnp.where(keeps, batch.table_ids, -1),
        bag_ids=first * block.bags + jnp.where(keeps, bag, 0),
    )
