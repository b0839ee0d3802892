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
    """Builds a table of the records in `blocks`, on the devices of `cache`, whose Spec is `large`.

    Every process that holds part of the cache must call this. The shape depends only on `sizes`,
    the number of batch entries for each table, so that a step compiles once.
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
    # A Cache routes by the seeds that it was made with, so the new seeds need a new Cache.
    small = Cache(cache.name, small.join())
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
    """Plans 50% more capacity than the ids need, so that a segment almost never overflows."""
    configs = {
        table_spec.name: TableConfig(size + size // 2 + 1, 1, init=table_spec.init, eviction=None)
        for table_spec, size in zip(spec.tables, sizes, strict=True)
    }
    return _placement.plan(configs, devices)


def _from_all(block: Block) -> Block:
    """Gathers every process's records. They travel as bytes, since JAX may lack 64-bit integers."""
    counts = _hosts.from_all(np.int32(len(block.records)))
    length = round_up(int(counts.max()))
    real = np.arange(length) < counts[:, None]

    def gather(array: np.ndarray) -> np.ndarray:
        own = padded(array, length).reshape(length, -1).view(np.uint8)
        return _hosts.from_all(own)[real].view(array.dtype).reshape(-1, *array.shape[1:])

    return jax.tree.map(gather, block)
