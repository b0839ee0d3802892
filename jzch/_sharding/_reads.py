"""Reads on a mesh: each device takes a slice of the batch, and gets its vectors from the shards."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jzch import _backend
from jzch._base import _format, _stacking
from jzch._base._contract import Batch, Source, Span, check_size, travel_dtype
from jzch._base._format import FrozenLayout, Head, Layout
from jzch._base._mesh import Shards
from jzch._inputs import _batch
from jzch._sharding import _division, _exchange, _pooled
from jzch._sharding._collectives import swap_all
from jzch._sharding._jagged import Jagged
from jzch._sharding._pooled import ReceivedIds
from jzch._sharding._slots import Block
from jzch._storage._frozen import FrozenSpec
from jzch._storage._readable import AnySpec
from jzch._storage._spec import Spec

Shape = tuple[int, ...]

# The modes that give one number for each id, and the number that a missing id gets.
SCALARS = {"rows": -1, "shares": 0}


class Reading(NamedTuple):
    """The static parameters of the read of one stack.

    Attributes:
        shapes: The shape of each batch's bags.
        blocks: The blocks of the batches that are pooled at the shards. The other batches get a
            vector for each id.
    """

    spec: AnySpec
    width: int
    shapes: tuple[Shape, ...]
    sources: tuple[Source, ...]
    blocks: tuple[Block, ...] = ()

    @property
    def portable(self) -> bool:
        return isinstance(self.spec, FrozenSpec) and self.spec.portable


class Results(NamedTuple):
    """The results of a read. `outputs` and `received` have a list for each stack."""

    outputs: list[list[jax.Array]]
    token: jax.Array
    received: list[list[ReceivedIds]]


def read(
    shards: Shards,
    readings: Sequence[Reading],
    stacks: Sequence[Any],
    batches: Sequence[Sequence[Batch]],
    mode: str,
) -> Results:
    """Does what `_read.read` does, for each stack. Call it under `shards.automatic`."""
    check_size(*(batch for own in batches for batch in own))

    def busy(reading: Reading, own: Sequence[Batch]) -> dict[int, Batch]:
        pairs = enumerate(zip(own, map(math.prod, reading.shapes), strict=True))
        return {i: _division.even(shards, b, n) for i, (b, n) in pairs if n and b.low.size}

    def all_outputs(reading: Reading, found: Mapping[int, jax.Array]) -> list[jax.Array]:
        tail = () if mode in SCALARS else (reading.width,)
        return [
            found[i][: math.prod(shape)].reshape(shape + tail)
            if i in found
            else jnp.zeros(shape + tail, jnp.float32)
            for i, shape in enumerate(reading.shapes)
        ]

    each = shards.each(
        functools.partial(_on_device, shards, readings, mode),
        (shards.table_spec, shards.batch_spec),
        (shards.batch_spec, P(), shards.batch_spec),
    )
    outputs, token, received = each(stacks, [*map(busy, readings, batches)])
    return Results([*map(all_outputs, readings, outputs)], token, received)


def zeros(
    shards: Shards, readings: Sequence[Reading], batches: Sequence[Sequence[Batch]]
) -> Results:
    """Returns zeros with the types of the results that `read` gives for vectors."""
    outputs = [[jnp.zeros((*s, each.width), jnp.float32) for s in each.shapes] for each in readings]
    pairs = zip(readings, batches, strict=True)
    received = [
        [_pooled.nothing_received(shards, b, own) for b in each.blocks] for each, own in pairs
    ]
    return Results(outputs, jnp.zeros(2, jnp.uint32), received)


def _on_device(
    shards: Shards,
    readings: Sequence[Reading],
    mode: str,
    stacks: Sequence[Any],
    batches: Sequence[Mapping[int, Batch]],
) -> tuple[list[dict[int, jax.Array]], jax.Array, list[list[ReceivedIds]]]:
    outputs: list[dict[int, jax.Array]] = [{} for _ in readings]
    received: list[list[ReceivedIds]] = [[] for _ in readings]
    token, pooled = jnp.zeros(2, jnp.uint32), []

    blocks = [(s, block) for s, reading in enumerate(readings) for block in reading.blocks]
    incoming = swap_all(shards, [_pooled.pack_ids(shards, b, batches[s]) for s, b in blocks])
    for (s, block), words in zip(blocks, incoming, strict=True):
        spec, dtype = readings[s].spec, travel_dtype(readings[s].sources)
        found = _pooled.pool(shards, block, spec, stacks[s], words, dtype, mode == "zeros")
        hints = None if shards.has_replicas else found.hints[None]
        received[s].append(ReceivedIds(words[None], hints, shards, block))
        pooled.append(found.sums)
        token |= found.token
    for (s, block), sums in zip(blocks, swap_all(shards, pooled), strict=True):
        outputs[s] |= _pooled.add_up(block, sums)

    for reading, arrays, own, done in zip(readings, stacks, batches, outputs, strict=True):
        misplaced = _pooled.is_misplaced(shards, reading.spec, arrays.layout[0])
        done |= {i: jnp.where(misplaced, jnp.nan, sums) for i, sums in done.items()}
        if rest := {i: batch for i, batch in own.items() if i not in done}:
            fetched, latest = _by_id(shards, reading, arrays, rest, mode)
            done |= fetched
            token |= latest
    return outputs, token, received


def _by_id(
    shards: Shards, reading: Reading, arrays: Any, batches: Mapping[int, Batch], mode: str
) -> tuple[dict[int, jax.Array], jax.Array]:
    """Fetches the vector of each distinct id, and pools on this device."""
    ids = _batch.join_batches([jax.tree.map(jnp.ravel, _batch.bare(b)) for b in batches.values()])
    layouts, segments = arrays.layout[0, :, : _format.LAYOUT_WORDS], len(arrays.layout)
    if isinstance(reading.spec, FrozenSpec):  # The hash picks a shard as it would pick a segment.
        places = _format.plain_layout(len(layouts), reading.spec.shards)[:, : Layout.STRIDE + 1]
        layouts, segments = layouts.at[:, : Layout.STRIDE + 1].set(places), segments * len(layouts)
    route = _exchange.Route(shards, layouts, segments, _batch.without_values(ids), reading.portable)
    read = functools.partial(_read_shard, reading, arrays, mode)
    found, token = _exchange.fetch(route, read, SCALARS.get(mode, 0))
    pieces = _stacking.split(found, [batch.low.size for batch in batches.values()])
    entries = dict(zip(batches, pieces, strict=True))
    if mode in SCALARS:
        return entries, token

    sums = {}
    for i, batch in batches.items():
        if batch.bag_ids is None:
            terms = entries[i].reshape(*batch.low.shape, -1).astype(jnp.float32)
            sums[i] = jnp.sum(terms if batch.scales is None else terms * batch.scales[..., None], 1)
    if rest := [i for i in batches if i not in sums]:
        sizes = [_division.share(shards, math.prod(reading.shapes[i])) for i in rest]
        jagged = Jagged(shards, [batches[i] for i in rest], sizes)
        pooled = jagged.pool(jnp.concatenate([entries[i] for i in rest]), reading.portable)
        sums.update(zip(rest, _stacking.split(pooled, sizes), strict=True))
    return sums, token


def _read_shard(reading: Reading, arrays: Any, mode: str, batch: Batch) -> Sequence[jax.Array]:
    spec, size = reading.spec, batch.low.size
    if mode == "shares" and isinstance(spec, Spec):
        return _backend.shares(arrays, batch, spec.policies)
    if mode == "rows" and isinstance(spec, Spec):
        rows, token = _backend.locate(arrays, batch)
        first = arrays.heads[0, Head.POSITION].astype(jnp.int32) * arrays.weights.shape[1]
        return jnp.where(rows < 0, rows, rows + first), token
    # A live bfloat16 table's vectors are exact in half the bytes.
    is_bfloat16 = isinstance(spec, Spec) and arrays.weights.dtype == jnp.bfloat16
    dtype = jnp.bfloat16 if is_bfloat16 else travel_dtype(reading.sources)
    found = _pooled.look_up(spec, arrays, batch, [Span(size, False)], size, dtype, mode != "init")
    if mode == "rows":
        first = arrays.layout[0, 0, FrozenLayout.SHARD].astype(jnp.int32) * arrays.records.shape[1]
        return jnp.where(found.hints < 0, -1, found.hints + first), found.token
    return found.sums, found.token
