"""A small read-only table with just the rows of one batch."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from jzch._base import _hosts
from jzch._base._contract import TableAndState
from jzch._inputs._padding import padded, round_up
from jzch._storage import _create, _heads, _placement
from jzch._storage._config import TableConfig
from jzch._storage._spec import Spec
from jzch._storage._table import Table, as_cache, with_arrays
from jzch.tiers import _programs
from jzch.tiers._cache import Cache
from jzch.tiers._record import Block


def small_table(cache: Cache, large: Spec, sizes: Sequence[int], blocks: Sequence[Block]) -> Table:
    """Has these records, on the devices of the cache, whose Spec is `large`.

    All its processes must call it. Its shape follows from `sizes`, the entries of each table, so
    that a step compiles once.
    """
    records: Block = jax.tree.map(lambda *arrays: np.concatenate(arrays), *blocks)
    if not cache.sharding.is_fully_addressable:
        records = _from_all(records)
    sharding = cache.sharding if isinstance(cache.sharding, NamedSharding) else None
    spec = _small_spec(large, tuple(sizes), _placement.devices_of(sharding))
    with jax.default_device(None if sharding else next(iter(cache.sharding.device_set))):
        arrays = _create.empty(spec, cache.form.features, cache.form.dtype, 0, sharding)
    small = Cache(cache.name, TableAndState(arrays))
    for shard in small.shards:
        shard.copies = [_programs.stand_in(each, cache.shards[0].layout) for each in shard.copies]
    small = Cache(cache.name, small.join())  # It routes by the seeds that it was made with.
    for shard, block in small.route(records):
        shard.put(block)
    arrays = small.join().arrays
    if _heads.counters(_hosts.to_host(arrays.heads))["dropped"]:
        raise ValueError(
            f"These ids crowd into one segment of {cache.name!r}. Read them in halves."
        )
    frozen = dataclasses.replace(spec, selected=large.selected, read_only=True)
    return as_cache(with_arrays(frozen, arrays))


@functools.lru_cache(maxsize=64)
def _small_spec(spec: Spec, sizes: tuple[int, ...], devices: _placement.Devices) -> Spec:
    """With half as much room again as the ids need, a segment as good as never overflows."""
    configs = {
        table_spec.name: TableConfig(size + size // 2 + 1, 1, init=table_spec.init, eviction=None)
        for table_spec, size in zip(spec.tables, sizes, strict=True)
    }
    return _placement.plan(configs, devices)


def _from_all(block: Block) -> Block:
    """Every process's records. They travel as bytes, since JAX may lack 64-bit integers."""
    counts = _hosts.from_all(np.int32(len(block.records)))
    length = round_up(int(counts.max()))
    real = np.arange(length) < counts[:, None]

    def gather(array: np.ndarray) -> np.ndarray:
        own = padded(array, length).reshape(length, -1).view(np.uint8)
        return _hosts.from_all(own)[real].view(array.dtype).reshape(-1, *array.shape[1:])

    return jax.tree.map(gather, block)
