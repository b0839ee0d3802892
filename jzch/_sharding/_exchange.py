"""The exchange of a vector for each id. Every function here runs on each device of a `shard_map`.

A device merges its duplicates, which also sorts its ids by shard, and sends each shard a buffer of
fixed size by all-to-all. If a buffer fills, all the devices go on to a further round.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _backend
from jzch._base import _loops
from jzch._base._contract import Batch, Merged, Part
from jzch._base._format import Phase
from jzch._base._mesh import Shards
from jzch._inputs._batch import join, take
from jzch._sharding._collectives import swap, with_replicas

_LAST = np.uint32(2**32 - 1)


def buffer_size(ids: int, shards: int) -> int:
    """Returns how many ids a device can send a shard in a round: an even share and a margin."""
    share = ids / shards
    return max(1, min(ids, math.ceil(1.125 * share + 5 * math.sqrt(share))))


class Stage(NamedTuple):
    """One pass of a write over all its rounds.

    Every round runs the phases `each`, and the last round also runs `final`.
    """

    each: Phase
    final: Phase


class Route:
    """A device's distinct ids, with the range of them that belongs to each shard."""

    def __init__(
        self, shards: Shards, layouts: Any, segments: int, part: Part, portable: bool = False
    ) -> None:
        """`layouts` is a row of `layout`, and `segments` is how many each shard has."""
        self.shards, self.segments = shards, segments
        self.locate = functools.partial(_backend.route, layouts, 0, segments * shards.size)
        self.merged: Merged = _backend.merge(
            layouts, segments * shards.size, part.batch, part.values, portable=portable
        )
        edges = np.arange(shards.size + 1, dtype=np.int32) * segments
        bounds = _loops.search(self.merged.segments, edges)
        self.starts, self.ends = bounds[:-1], bounds[1:]
        self.size = buffer_size(part.batch.low.size, shards.size)

    def places(self, cursors: jax.Array) -> jax.Array:
        """Returns the positions in `merged` of the next round's ids, as [shards, size].

        Unused entries point past the end of `merged`.
        """
        places = cursors[:, None] + jnp.arange(self.size, dtype=jnp.int32)
        return jnp.where(places < self.ends[:, None], places, len(self.merged.low))

    def pack(self, places: jax.Array) -> jax.Array:
        """Returns the id and table index at each place, as [shards, size, 3].

        A place past the end gets the table index -1.
        """
        words = (self.merged.low, self.merged.high, self.merged.table_ids.view(jnp.uint32))
        return jnp.stack([take(each, places, _LAST) for each in words], axis=-1)


class _Fetching(NamedTuple):
    done: jax.Array
    needed: jax.Array
    out: jax.Array
    token: jax.Array


def fetch(
    route: Route, read: Callable[[Batch], Sequence[jax.Array]], missing: int
) -> tuple[jax.Array, jax.Array]:
    """Runs `read` on each id's own shard, and returns each entry's result and a token.

    The result for a missing id is `missing`.
    """
    shards, distinct = route.shards, route.merged.inverse
    most = jnp.max(route.ends - route.starts).view(jnp.uint32)
    shard = take(route.merged.segments, distinct, 0) // route.segments
    # `rank` is each id's position among the ids that go to its shard.
    rank = jnp.where(distinct < 0, -1, distinct - route.starts[shard])

    def step(carry: _Fetching) -> _Fetching:
        done, _, out, token = carry
        places = route.places(route.starts + done)
        # `most` travels as an extra entry, which saves an all-reduce.
        words = jax.lax.pad(route.pack(places), most, [(0, 0, 0), (0, 1, 0), (0, 0, 0)])
        words = swap(shards, words)
        found, latest = read(_unpack(words[:, :-1]))
        found = swap(shards, found.reshape(*places.shape, *found.shape[1:]))
        needed = words[:, -1, 0].max().view(jnp.int32)
        if shards.has_replicas:
            needed = jax.lax.pmax(needed, shards.replica_axes)
        is_due = (rank >= done) & (rank < done + route.size)
        own = found.at[shard, rank - done].get(mode="clip", wrap_negative_indices=False)
        out = jnp.where(jnp.expand_dims(is_due, range(1, out.ndim)), own, out)
        return _Fetching(done + route.size, needed, out, token | latest)

    found, token = jax.eval_shape(read, _unpack(route.pack(route.places(route.starts))))
    out = jnp.full((len(distinct), *found.shape[1:]), missing, found.dtype)
    start = _Fetching(jnp.int32(0), jnp.int32(1), out, jnp.zeros(token.shape, token.dtype))
    end = jax.lax.while_loop(lambda carry: carry.done < carry.needed, step, start)
    return end.out, end.token


class _Delivering(NamedTuple):
    stage: jax.Array
    first: jax.Array
    cursors: jax.Array
    reached: jax.Array  # In this stage, this shard has received all its ids with keys below this.
    state: Any


def deliver(
    route: Route,
    values: jax.Array,
    stages: Sequence[Stage],
    receive: Callable[[Any, Part, jax.Array], Any],
    state: Any,
    arrived: Part | None = None,
) -> Any:
    """Folds `receive(state, part, phases)` over what every device sends to this shard.

    `values` has a row for each distinct id. All the senders of an id send it in the same round, in
    the order of the batch, and rounds go in order of hash; so a shard, and each of its replicas,
    does just what one device would. If one round is enough, that round runs the phases of all the
    stages. Otherwise the rounds repeat for each stage.

    `arrived` has entries that are on this shard already. Each joins the round that its id belongs
    to.
    """
    shards = route.shards
    each, final = map(jnp.asarray, np.array(stages, np.uint32).T)
    together = np.bitwise_or.reduce(np.array(stages, np.uint32).ravel())

    def step(carry: _Delivering) -> _Delivering:
        stage, first, cursors, reached, state = carry
        places, limits, last = _agree(route, cursors)
        sent = route.pack(places), take(values, places, 0)
        words, vectors = (with_replicas(shards, swap(shards, array)) for array in sent)
        # XLA captures only runs of five or more operations, with no collective among them, as a GPU
        # command buffer. The barrier puts the round's bookkeeping in the same run as the write.
        words, vectors, places, last, stage = jax.lax.optimization_barrier(
            (words, vectors, places, last, stage)
        )
        part = Part(jax.lax.collapse(vectors, 0, 2), _unpack(words))
        if arrived is not None:
            limit = limits[:, jax.lax.axis_index(shards.axes) if shards.axes else 0]
            due = _due(route, arrived, reached, limit, first & last)
            part, reached = join([due, part], values.shape[1]), jnp.where(last, 0, limit)
        phases = jnp.where(first & last, together, each[stage] | jnp.where(last, final[stage], 0))
        state = receive(state, part, phases)
        count = jnp.sum(places < len(values), axis=1, dtype=jnp.int32)
        stage = jnp.where(first & last, len(stages), stage + last)
        cursors = jnp.where(last, route.starts, cursors + count)
        return _Delivering(stage, jnp.array(False), cursors, reached, state)

    start = _Delivering(jnp.int32(0), jnp.array(True), route.starts, jnp.zeros(3, "u4"), state)
    return jax.lax.while_loop(lambda carry: carry.stage < len(stages), step, start).state


def _due(route: Route, part: Part, start: jax.Array, end: jax.Array, is_all: jax.Array) -> Part:
    """Returns the part with only the ids whose keys are in [start, end).

    `is_all` says that the range has every id, which is nearly always so.
    """

    def within() -> jax.Array:
        ids = route.locate(part.batch)
        keys = (ids.segment.view(jnp.uint32), ids.hash.high, ids.hash.low)
        inside = ~_precedes(keys, [*start]) & _precedes(keys, [*end])
        return jnp.where(inside, part.batch.table_ids, -1)

    table_ids = jax.lax.cond(is_all, lambda: part.batch.table_ids, within)
    return part._replace(batch=part.batch._replace(table_ids=table_ids))


def _agree(route: Route, cursors: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the places to send next, each shard's limit, and whether this round is the last.

    A shard's limit is the lowest key that some device has no room for, and every device sends only
    keys below it. The usual single round needs no `cond` here, since a `cond` would make the host
    wait for the GPU.
    """
    merged = route.merged
    keys = (merged.segments.view(jnp.uint32), merged.hashes[:, 1], merged.hashes[:, 0])
    beyond = cursors + route.size
    beyond = jnp.where(beyond < route.ends, beyond, len(merged.low))
    own = jnp.stack([take(key, beyond, _LAST) for key in keys])
    everyone = jnp.unstack(jax.lax.all_gather(own, route.shards.all_axes), axis=1)
    limits = jax.lax.reduce(everyone, (_LAST,) * len(keys), _lower, (0,))
    places = route.places(cursors)
    below = _precedes(
        [take(key, places, _LAST) for key in keys], [each[:, None] for each in limits]
    )
    return jnp.where(below, places, len(merged.low)), jnp.stack(limits), jnp.all(limits[0] == _LAST)


def _precedes(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> jax.Array:
    """Compares keys of three words, the most significant first."""
    return (a[0] < b[0]) | (a[0] == b[0]) & ((a[1] < b[1]) | (a[1] == b[1]) & (a[2] < b[2]))


def _lower(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    first = _precedes(a, b)
    return tuple(jax.lax.select(first, *pair) for pair in zip(a, b, strict=True))


def _unpack(words: jax.Array) -> Batch:
    low, high, table_ids = words.reshape(-1, 3).T
    return Batch(low, high, table_ids.view(jnp.int32))
