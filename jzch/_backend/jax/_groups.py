"""Groups a batch's entries by distinct id, in order of segment and hash."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jzch._backend.jax._blocks import BlockIndices, BlockSizes, at, get, places_of, running_sum
from jzch._backend.jax._hash import Routed, route
from jzch._backend.jax._sort import sort
from jzch._backend.jax._sums import Sums
from jzch._backend.jax._vectors import gathered
from jzch._base._contract import Batch, Merged, bag_ids_of


class Groups(NamedTuple):
    """A batch's entries, grouped by id. Each array is as long as the batch.

    Attributes:
        ids: The distinct ids, and then padding, whose segment is -1.
        last: The last entry of each distinct id.
        order: The batch's entries, sorted. Those of one id keep their order.
        runs: For each place of `order`, the index of its id in `ids`. A missing entry has the
            batch's size instead.
    """

    ids: Routed
    last: jax.Array
    order: jax.Array
    runs: jax.Array

    @property
    def present(self) -> jax.Array:
        """Whether each place of `order` has an entry that is not missing."""
        return self.runs < len(self.runs)


def complete_values(values: jax.Array, width: int) -> int:
    """Returns how many places of `values` can start a complete vector of this width."""
    return len(values) - (width // values.shape[1] - 1 if width else 0)


def in_bags(batch: Batch, bags: int) -> Batch:
    """Marks as missing each entry whose bag is out of range."""
    bag_ids = bag_ids_of(batch, bags)
    return batch._replace(
        table_ids=jnp.where((bag_ids >= 0) & (bag_ids < bags), batch.table_ids, -1)
    )


def group(layouts: jax.Array, first: Any, segments: int, batch: Batch, sizes: BlockSizes) -> Groups:
    """Groups a batch's entries by id. The first four arguments are those of `route`."""
    entries, size = route(layouts, first, segments, batch), batch.low.size
    here = entries.segment >= 0
    keys = [jnp.where(here, entries.segment, segments).astype(jnp.uint32)]
    keys += [jnp.where(here, word, 0) for word in (entries.hash.high, entries.hash.low)]
    keys, order = sort(keys, segments.bit_length(), sizes)
    present = keys[0] < segments
    differs = sum(key[:-1] != key[1:] for key in keys) > 0
    ends = present & jnp.append(differs, True)
    runs = jnp.where(present, running_sum(ends, sizes) - ends, size)
    places, count = places_of(ends, size, sizes)
    last = lax.optimization_barrier(get(order, places))
    ids = BlockIndices(last, jnp.arange(size) < count)
    distinct = ids.of(entries)
    distinct = distinct._replace(segment=jnp.where(ids.live, distinct.segment, -1))
    return Groups(lax.optimization_barrier(distinct), last, order, runs)


def sums_of(groups: Groups, batch: Batch, values: jax.Array, width: int, sizes: BlockSizes) -> Sums:
    """Returns the sums of each distinct id's scaled values."""
    bag_ids = bag_ids_of(batch, len(values))

    def terms(block: BlockIndices) -> jax.Array:
        entries = BlockIndices(block.of(groups.order), block.live)
        places = lax.optimization_barrier(entries.of(bag_ids))
        if (units := width // values.shape[1]) == 1:
            vectors = get(values, places)
        else:
            vectors = jax.vmap(lambda at: lax.dynamic_slice_in_dim(values, at, units))(places)
        vectors = gathered(vectors.reshape(-1, width).astype(jnp.float32), places, sizes)
        return vectors if batch.scales is None else vectors * entries.of(batch.scales)[:, None]

    return Sums(terms, groups.runs, groups.present, batch.low.size, width, sizes)


def merge(
    layouts: jax.Array,
    batch: Batch,
    values: jax.Array,
    segments: int,
    width: int,
    sum_count: int | None,
    sizes: BlockSizes,
) -> Merged:
    inside = in_bags(batch, complete_values(values, width))
    groups, size = group(layouts, 0, segments, inside, sizes), batch.low.size
    ids, real = groups.ids, groups.ids.segment >= 0
    count = size if sum_count is None else sum_count
    sums = jnp.zeros((count, width), jnp.float32)
    if width:
        sums = sums_of(groups, batch, values, width, sizes)(0, count)
    return Merged(
        low=jnp.where(real, ids.id.low, 0),
        high=jnp.where(real, ids.id.high, 0),
        table_ids=jnp.where(real, ids.table_ids, -1),
        segments=jnp.where(real, ids.segment, segments),
        hashes=jnp.where(real[:, None], jnp.stack([ids.hash.low, ids.hash.high], axis=1), 0),
        sums=sums,
        inverse=at(jnp.full(size, -1, jnp.int32), groups.present, groups.order).set(groups.runs),
    )
