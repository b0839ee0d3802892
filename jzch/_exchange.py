"""Sends ids to the shards that own them. Every function here runs on each device of a `shard_map`.

A device merges its duplicates, which also sorts its ids by shard, and sends each shard a buffer of
fixed size by all-to-all. If a buffer fills, all the devices go on to a further round.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _ffi
from jzch._batch import Part, take
from jzch._ffi import Batch, Merged
from jzch._format import Phase
from jzch._mesh import Shards

_LAST = np.uint32(2**32 - 1)


def buffer_size(ids: int, shards: int) -> int:
    """How many ids a device sends to one shard in a round: room for an even spread, and more."""
    share = ids / shards
    return max(1, min(ids, math.ceil(1.125 * share + 5 * math.sqrt(share))))


class Route:
    """A device's distinct ids, with the range of them that belongs to each shard."""

    def __init__(self, shards: Shards, members: jax.Array, segments: int, part: Part) -> None:
        """`members` is a row of `layout`, and `segments` is how many each shard has."""
        self.shards = shards
        self.merged: Merged = _ffi.merge(members, segments * shards.size, part.batch, part.values)
        edges = np.arange(shards.size + 1, dtype=np.int32) * segments
        bounds = jnp.searchsorted(self.merged.segments, edges, method="scan_unrolled")
        self.starts, self.ends = bounds[:-1], bounds[1:]
        self.size = buffer_size(part.batch.low.size, shards.size)

    def places(self, cursors: jax.Array) -> jax.Array:
        """[shards, size]: the ids of the next round, or a place past them all."""
        places = cursors[:, None] + jnp.arange(self.size, dtype=jnp.int32)
        return jnp.where(places < self.ends[:, None], places, len(self.merged.low))

    def swap(self, array: jax.Array) -> jax.Array:
        """Sends row i to shard i, and returns what each shard sent here."""
        if self.shards.size == 1:
            return array
        return jax.lax.all_to_all(array, self.shards.axes, 0, 0)

    def pack(self, places: jax.Array) -> jax.Array:
        """[shards, size, 3]: the id and member at each place; a member of -1 past the end."""
        words = (self.merged.low, self.merged.high, self.merged.members.view(jnp.uint32))
        return jnp.stack([take(each, places, _LAST) for each in words], axis=-1)


def fetch(
    route: Route, read: Callable[[Batch], Sequence[jax.Array]]
) -> tuple[jax.Array, jax.Array]:
    """Returns what `read` gives on its own shard for each distinct id, and a token."""
    most = jax.lax.pmax(jnp.max(route.ends - route.starts), route.shards.all_axes)

    def answer(places: jax.Array) -> tuple[jax.Array, jax.Array]:
        found, token = read(_unpack(route.swap(route.pack(places))))
        return route.swap(found.reshape(*places.shape, *found.shape[1:])), token

    def step(carry: Any) -> Any:
        done, out, token = carry
        places = route.places(route.starts + done)
        found, latest = answer(places)
        return done + route.size, out.at[places].set(found, mode="drop"), token | latest

    found, token = jax.eval_shape(answer, route.places(route.starts))
    out = jnp.zeros((len(route.merged.low), *found.shape[2:]), found.dtype)
    start = (jnp.int32(0), out, jnp.zeros(token.shape, token.dtype))
    return jax.lax.while_loop(lambda carry: carry[0] < most, step, start)[1:]


def deliver(
    route: Route,
    values: jax.Array,
    stages: Sequence[tuple[Phase, Phase]],
    receive: Callable[[Any, Part, jax.Array], Any],
    state: Any,
) -> Any:
    """Folds `receive(state, part, phases)` over what every device sends to this shard.

    `values` has a row for each distinct id. All the senders of an id send it in the same round, in
    the order of the batch, and rounds go in order of hash; so a shard, and each of its replicas,
    does just what one device would. If one round is enough it has the phases of all the stages.
    Otherwise the rounds repeat for each stage: its first phases apply to all of them, and its
    second to the last.
    """
    each, final = (jnp.array([int(stage[i]) for stage in stages], jnp.uint32) for i in (0, 1))
    together = np.bitwise_or.reduce(np.array(stages, np.uint32).ravel())

    def step(carry: Any) -> Any:
        stage, first, cursors, state = carry
        places, last = _agree(route, cursors)
        words, vectors = route.pack(places), take(values, places, 0)
        words, vectors = (_from_all(route, array) for array in (words, vectors))
        phases = jnp.where(first & last, together, each[stage] | jnp.where(last, final[stage], 0))
        state = receive(state, Part(vectors, _unpack(words)), phases)
        sent = jnp.sum(places < len(values), axis=1, dtype=jnp.int32)
        stage = jnp.where(first & last, len(stages), stage + last)
        return stage, jnp.array(False), jnp.where(last, route.starts, cursors + sent), state

    start = (jnp.int32(0), jnp.array(True), route.starts, state)
    return jax.lax.while_loop(lambda carry: carry[0] < len(stages), step, start)[-1]


def _agree(route: Route, cursors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The places to send next, and whether they are the last of every device.

    For each shard, the devices find the lowest key that one of them has no room for, and all stop
    short of it.
    """
    merged, axes = route.merged, route.shards.all_axes
    keys = (merged.segments.view(jnp.uint32), merged.hashes[:, 1], merged.hashes[:, 0])
    places = route.places(cursors)
    beyond = cursors + route.size
    full = beyond < route.ends
    last = jax.lax.pmax(full.any().astype(jnp.int32), axes) == 0

    def cut() -> jax.Array:
        lowest, below, level = full, jnp.zeros(places.shape, bool), jnp.ones(places.shape, bool)
        for key in keys:  # A word at a time, the most significant first.
            own = take(key, beyond, _LAST)
            limit = jax.lax.pmin(jnp.where(lowest, own, _LAST), axes)
            lowest &= own == limit
            words = take(key, places, _LAST)
            below |= level & (words < limit[:, None])
            level &= words == limit[:, None]
        return jnp.where(below, places, len(merged.low))

    return jax.lax.cond(last, lambda: places, cut), last


def _from_all(route: Route, array: jax.Array) -> jax.Array:
    """What the whole mesh sends to this shard, flat and in the order of the batch."""
    shards, rest = route.shards, array.shape[1:]
    array = route.swap(array)
    if shards.mesh.size > shards.size:
        array = jax.lax.all_gather(array, shards.replica_axes)
    axes = shards.replica_axes + shards.axes
    array = array.reshape(*(shards.mesh.shape[axis] for axis in axes), *rest)
    array = jnp.moveaxis(array, [axes.index(axis) for axis in shards.all_axes], range(len(axes)))
    return array.reshape(shards.mesh.size * rest[0], *rest[1:])


def _unpack(words: jax.Array) -> Batch:
    low, high, members = words.reshape(-1, 3).T
    return Batch(low, high, members.view(jnp.int32))
