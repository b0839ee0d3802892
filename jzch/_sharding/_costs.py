"""What a training step costs each device of a mesh, from the shapes of its batch.

The model assumes that ids spread evenly over their table's segments, as hashed distinct ids do.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jzch._sharding import _exchange, _slots
from jzch._sharding._slots import ID_WORDS
from jzch._storage import _create, _placement
from jzch._storage._config import FeatureShape, TableConfig
from jzch._storage._placement import Devices
from jzch._storage._spec import Spec

_WORD_BYTES = 4


class Stack(NamedTuple):
    """Tables that share arrays, their features in a batch, and the dtype of their outputs."""

    tables: Mapping[str, TableConfig]
    features: Mapping[str, FeatureShape]
    dtype: DTypeLike

    @property
    def config(self) -> TableConfig:
        """The config of one of the tables, which all have the same width and dtype."""
        return next(iter(self.tables.values()))

    @property
    def vector_bytes(self) -> int:
        """The size of a pooled vector or a gradient, as it is sent between devices."""
        return self.config.features * _itemsize(self.dtype)


class TableCost(NamedTuple):
    segments: np.ndarray[Any, Any]  # The table's number of segments on each shard of the mesh.
    segment_bytes: int
    ids: int  # How many ids all its shards look up together.

    @property
    def bytes_by_shard(self) -> np.ndarray[Any, Any]:
        return self.segments * self.segment_bytes

    @property
    def ids_by_shard(self) -> np.ndarray[Any, Any]:
        return np.asarray(self.segments * (self.ids / self.segments.sum()))


class Cost(NamedTuple):
    """The cost of one stack.

    Attributes:
        allocated: The bytes that each device allocates. All allocate what the fullest one needs.
        traffic: The bytes that every device receives, including those that it sends to itself.
        pooled: The features that are pooled at their tables' shards.
        rounds: The rounds of the loop that fetches a vector for each id of the other features, or 0
            if there are no such features.
        ids: The number of ids that each shard looks up.
    """

    tables: dict[str, TableCost]
    allocated: int
    traffic: int
    pooled: frozenset[str]
    rounds: int
    ids: np.ndarray[Any, Any]


def stack_cost(stack: Stack, devices: Devices) -> Cost:
    spec = _placement.plan(stack.tables, devices)
    homes = {
        table: _placement.shards_of_table(spec, table_index, devices.shards)
        for table_index, table in enumerate(spec.names)
    }
    names = sorted(stack.features)
    shapes = [stack.features[name] for name in names]
    count = devices.shards * devices.replicas
    loads = [_slots.Load.of(homes[s.table], count, s.bags, s.entries, s.jagged) for s in shapes]
    poolable = {i: loads[i] for i, s in enumerate(shapes) if devices.in_order and not s.sequence}
    blocks = _slots.assign(poolable, devices.shards, stack.config.features)
    pooled = {feature for block in blocks for feature in block.features}
    looped = [i for i in range(len(names)) if i not in pooled]

    def ids_by_table(features: Iterable[int]) -> collections.Counter[str]:
        counts = collections.Counter[str]()
        for i in features:
            counts[shapes[i].table] += loads[i].ids
        return counts

    # The loop merges duplicates, and a table seldom has more distinct ids than its capacity.
    distinct = {t: min(n, stack.tables[t].capacity) for t, n in ids_by_table(looped).items()}
    sent = ids_by_table(pooled) + collections.Counter(distinct)
    on_device = stack.config.features if spec.memory == "device" else 0
    size = _create.segment_bytes(spec, on_device, stack.config.dtype)
    tables = {
        table: TableCost(segments, size, sent[table] * devices.shards)
        for table, segments in zip(spec.names, _segments(spec, devices.shards), strict=True)
    }

    traffic = sum(_block_traffic(block, shapes, stack, devices) for block in blocks)
    buffer, rounds = _exchange.buffer_size(sum(loads[i].ids for i in looped), devices.shards), 0
    if looped:
        fullest = np.max(sum(tables[t]._replace(ids=n).ids_by_shard for t, n in distinct.items()))
        rounds = max(1, math.ceil(round(fullest) / buffer))
    return Cost(
        tables,
        allocated=spec.length // devices.shards * size,
        traffic=traffic + rounds * _round_traffic(buffer, stack, devices),
        pooled=frozenset(names[i] for i in pooled),
        rounds=rounds,
        ids=np.sum([table.ids_by_shard for table in tables.values()], axis=0),
    )


def _segments(spec: Spec, shards: int) -> Iterable[np.ndarray[Any, Any]]:
    """Yields how many of each table's segments lie on each shard."""
    for table_spec in spec.tables:
        homes = _placement.positions(table_spec.segments, table_spec.place) // (
            spec.length // shards
        )
        yield np.bincount(homes, minlength=shards)


def _block_traffic(
    block: _slots.Block, shapes: Sequence[FeatureShape], stack: Stack, devices: Devices
) -> int:
    weighted = any(shapes[feature].weighted for feature in block.features)
    ids = block.ids * (ID_WORDS + block.jagged + weighted) * _WORD_BYTES
    vectors = len(block.slots) * block.bags * stack.vector_bytes
    # The ids cross once, since the update reuses the ids that the lookup sent.
    return _received(ids + 2 * vectors, ids + vectors, devices)


def _round_traffic(buffer: int, stack: Stack, devices: Devices) -> int:
    found = min(stack.vector_bytes, stack.config.features * _itemsize(stack.config.dtype))
    lookup, update = (buffer * (ID_WORDS * _WORD_BYTES + n) for n in (found, stack.vector_bytes))
    return _received(lookup + update, update, devices)


def _received(from_each_shard: int, of_update: int, devices: Devices) -> int:
    """Returns the bytes that a device receives from the shards, and from its replicas' updates."""
    exchanged = from_each_shard if devices.shards > 1 else 0
    gathered = devices.replicas * of_update if devices.replicas > 1 else 0
    return devices.shards * (exchanged + gathered)


def _itemsize(dtype: DTypeLike) -> int:
    return 2 if jnp.dtype(dtype) == jnp.bfloat16 else 4
