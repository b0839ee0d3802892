"""Pools bags whose entries lie on other devices. This runs on each device of a `shard_map`.

Entries and bags are each split evenly, so a bag's entries may be on a different device from the
bag. Blocks of bags then pass along the devices for as many hops as the furthest entry needs. No hop
is needed if each device's part of the batch was made as one `Bags`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _backend
from jzch._base import _format
from jzch._base._contract import Batch
from jzch._base._mesh import Shards
from jzch._inputs._batch import join_batches, take


class Jagged:
    """A device's entries of several batches. `counts` says how many bags of each a device has."""

    def __init__(self, shards: Shards, batches: Sequence[Batch], counts: Sequence[int]) -> None:
        self._axes = shards.all_axes
        self._devices = shards.mesh.size
        self._bags = sum(counts)
        firsts = np.cumsum([0, *counts]).tolist()
        bag_ids: list[Any] = [batch.bag_ids for batch in batches]
        self.batch = join_batches(batches, counts)._replace(bag_ids=None)
        homes = jnp.concatenate(
            [each // count for each, count in zip(bag_ids, counts, strict=True)]
        )
        # `_hops` says how many devices away each entry's bag is, and `_slots` says which of that
        # device's bags it is.
        self._hops = jnp.where(self.batch.table_ids < 0, 0, homes - jax.lax.axis_index(self._axes))
        self._slots = jnp.concatenate([bag_ids[i] % n + firsts[i] for i, n in enumerate(counts)])
        furthest = jnp.stack([jnp.max(self._hops), jnp.max(-self._hops)])
        self._reach = dict(zip((1, -1), jax.lax.pmax(furthest, self._axes), strict=True))

    def pool(self, vectors: jax.Array, portable: bool) -> jax.Array:
        """Returns the sums of this device's bags, given each entry's vector."""
        # A scatter-add would not be repeatable on a GPU, so bags are merged as if they were ids.
        keys = (self._slots.view(jnp.uint32), self._hops.view(jnp.uint32))
        batch = Batch(*keys, jnp.minimum(self.batch.table_ids, 0), None, self.batch.scales)
        merged = _backend.merge(_format.plain_layout(1, 16), 16, batch, vectors, portable=portable)

        def block(hops: Any) -> jax.Array:
            wanted = (merged.table_ids >= 0) & (merged.high.view(jnp.int32) == hops)
            slots = jnp.where(wanted, merged.low.view(jnp.int32), self._bags)
            empty = jnp.zeros((self._bags, vectors.shape[1]), jnp.float32)
            return empty.at[slots].set(merged.sums, mode="drop")

        total = block(0)
        for way, reach in self._reach.items():

            def hop(i: Any, sums: jax.Array, way: int = way, reach: Any = reach) -> jax.Array:
                return self._shift(sums + block(way * (reach - i)), way)

            total += jax.lax.fori_loop(0, reach, hop, jnp.zeros_like(total))
        return total

    def spread(self, values: jax.Array) -> jax.Array:
        """Returns the value of each entry's bag, given the values of this device's bags."""

        def pick(block: jax.Array, hops: Any, rows: Any) -> jax.Array:
            return jnp.where((self._hops == hops)[:, None], take(block, self._slots, 0), rows)

        rows = pick(values, 0, 0)
        for way, reach in self._reach.items():

            def hop(i: Any, carry: Any, way: int = way) -> Any:
                block, rows = carry
                block = self._shift(block, -way)
                return block, pick(block, way * (i + 1), rows)

            _, rows = jax.lax.fori_loop(0, reach, hop, (values, rows))
        return rows

    def _shift(self, block: jax.Array, way: int) -> jax.Array:
        pairs = [(i, i + way) for i in range(self._devices) if 0 <= i + way < self._devices]
        return jax.lax.ppermute(block, self._axes, pairs)
