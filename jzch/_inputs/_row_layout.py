"""The one array of a `jzch.batch`: uint32 [examples, words], with a row for each example.

A row has, in this order:

- Each feature's *slots*, of two words: an id's lower half and its upper half, or zeros. The
  features of fixed length come first, and their slots hold the example's own ids.
- A bit for each slot of those features, which is set if its id is present.
- For each jagged feature: a *bag id* for each slot, which is the entry's bag, with the top bit set
  if the id is present; the bits of each slot's weight, if it is weighted; and the start, the length
  and the number of present ids of the example's bag.
- If any feature is jagged, three *links*: the rows before this one in its part, the rows after it,
  and the part's checksum.
- A zero, if that is needed to make the width even.

A *part* is a run of rows that were packed together. A jagged feature's entries run through the
slots of the part's rows, so with k slots a row, entry e is in slot e % k of row e

k. Entries and bags are numbered within the part, so that parts can be concatenated. The links show
whether all parts are complete. A row of zeros is a part of its own: an example with no ids.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jzch._base import _mesh
from jzch._inputs._bag_arrays import in_each_bag, tallies_of
from jzch._inputs._bags import Bags, assemble
from jzch._inputs._ids import Array, Ids, namespace

_PRESENT = np.uint32(2**31)


class Field(NamedTuple):
    """One feature of a batch. `shape` is that of an example's ids, or (slots,) if it is jagged."""

    name: str
    shape: tuple[int, ...]
    jagged: bool
    weighted: bool


Fields = tuple[Field, ...]


class Offsets(NamedTuple):
    """A feature's number of slots in a row, and the word offset of each kind of its data."""

    slots: int
    ids: int
    bag_ids: int
    weights: int
    bag: int


class RowShape(NamedTuple):
    """A row's width in words, and the offsets of its presence bits and its links."""

    width: int
    presence: int
    presence_end: int
    links: int


class RowLayout(NamedTuple):
    """The layout of a row for some fields. `digest` is a hash that identifies those fields."""

    offsets: tuple[Offsets, ...]
    row: RowShape
    jagged: bool
    digest: str


@functools.lru_cache(maxsize=256)
def layout_of(fields: Fields) -> RowLayout:
    slots = {field.name: math.prod(field.shape) for field in fields}
    order = sorted(fields, key=lambda field: field.jagged)
    starts = itertools.accumulate((2 * slots[field.name] for field in order), initial=0)
    presence = 2 * sum(slots.values())
    at = presence_end = presence + -(-sum(slots[f.name] for f in fields if not f.jagged) // 32)
    offsets = {}
    for field, start in zip(order, starts, strict=False):
        size = slots[field.name]
        offsets[field] = Offsets(size, start, at, at + size, at + size * (1 + field.weighted))
        at = offsets[field].bag + 3 if field.jagged else at
    jagged = any(field.jagged for field in fields)
    end = max(at + 3 * jagged, 1)
    digest = hashlib.blake2s(repr(list(map(tuple, fields))).encode(), digest_size=4).hexdigest()
    row = RowShape(end + end % 2, presence, presence_end, at)
    return RowLayout(tuple(map(offsets.__getitem__, fields)), row, jagged, digest)


def is_intact(fields: Fields, words: Array) -> Any:
    """Whether the rows form complete parts, each in its original order.

    Each row adds a hash of its boundary with the row above, and subtracts a hash of its boundary
    with the row below. Rows that were packed next to each other compute the same hash for the
    boundary between them, so the sum over intact rows is zero.
    """
    xp, at = namespace(words), layout_of(fields).row.links
    before, after, checksum = (words[:, at + i] for i in range(3))
    rows, one = xp.arange(words.shape[0], dtype=np.uint32), np.uint32(1)

    def join(is_inside: Array, place: Array, row: Array) -> Any:
        return xp.where(is_inside, _mix(_mix(_mix(place) + checksum) + row) | one, np.uint32(0))

    gaps = join(before > 0, before, rows) - join(after > 0, before + one, rows + one)
    return gaps.sum(dtype=np.uint32) == 0


def unpack(
    fields: Fields, words: Array, names: Sequence[str], intact: Any, standalone: bool
) -> dict[str, Ids | Bags]:
    """Returns the named features. If the rows are not `intact`, the bags have no ids and read NaN.

    With `standalone`, the bags get the checksums that detect a later slicing of their own leaves.
    That costs a sum over each bag.
    """
    layout, features = layout_of(fields), dict[str, Ids | Bags]()
    for field, at in zip(fields, layout.offsets, strict=True):
        if field.name in names and field.jagged:
            features[field.name] = _unpack_bags(field, at, layout.row, words, intact, standalone)
        elif field.name in names:
            features[field.name] = _unpack_ids(field, at, layout.row, words)
    return features


def _halves(at: Offsets, words: Array) -> list[Array]:
    return [words[..., at.ids + half : at.ids + 2 * at.slots : 2] for half in (0, 1)]


def _unpack_ids(field: Field, at: Offsets, row: RowShape, words: Array) -> Ids:
    lead, first = words.shape[:-1], at.ids // 2
    flags = words[..., row.presence + first // 32 : row.presence + -(-(first + at.slots) // 32)]
    if flags.shape[-1] > 1:
        flags = flags.repeat(32, axis=-1)[..., first % 32 : first % 32 + at.slots]
    present = flags & (1 << np.arange(first, first + at.slots, dtype=np.uint32) % 32) != 0
    return Ids(*(leaf.reshape(lead + field.shape) for leaf in (*_halves(at, words), present)))


def _unpack_bags(
    field: Field, at: Offsets, row: RowShape, words: Array, intact: Any, standalone: bool
) -> Bags:
    xp, zero, size = namespace(words), np.uint32(0), words.shape[0] * at.slots
    bag_ids = xp.where(intact, words[:, at.bag_ids : at.weights], zero)
    relative_bag_ids = (bag_ids & ~_PRESENT) - xp.where(intact, words[:, row.links, None], zero)
    relative_bag_ids = relative_bag_ids.reshape(size).view(np.int32)
    low, high = _halves(at, words)
    values = Ids(low, high, bag_ids >= _PRESENT).reshape(size)
    weights = words[:, at.weights : at.bag].reshape(size).view("f4") if field.weighted else None
    bag: list[Any] = [words[:, at.bag + i].astype(np.int32) for i in range(3)]
    starts, lengths, tallies = bag
    if standalone:
        first_rows = xp.arange(words.shape[0], dtype=np.int32) - words[:, row.links].astype("i4")
        ends = xp.where(intact, first_rows * at.slots + starts + lengths, np.int32(0))
        tallies = _mesh.with_auto_axes(
            _tallies, lengths, values.low, ends, relative_bag_ids, tallies
        )
    tallies = xp.where(intact, tallies, np.int32(-1))
    return assemble(None, (values, lengths, weights, relative_bag_ids, tallies))


def _tallies(low: Array, ends: Array, relative_bag_ids: Array, counts: Array) -> Array:
    """Computes the bags' tallies from the positions at which the bags end.

    The padding between two parts is zeros, so including it in the next bag's sum is harmless.
    """
    spans = namespace(ends).diff(ends, prepend=np.int32(0))
    return tallies_of(in_each_bag(low, spans, relative_bag_ids), counts)


def pack(fields: Fields, features: Mapping[str, Any], lead: tuple[int, ...], intact: Any) -> Array:
    """Undoes `unpack`, in NumPy or JAX, for bags whose padding is at their end.

    `lead` is the result's shape without its words, and its last axis is the examples of one part.
    `intact` has a flag for each part. A part whose flag is false gets links that fail `is_intact`.
    """
    xp, layout = namespace(features), layout_of(fields)
    ids, flags, jagged = [], [xp.zeros((*lead, 0), bool)], []
    for field, at in sorted(zip(fields, layout.offsets, strict=True), key=lambda f: f[0].jagged):
        feature, slots = features[field.name], (*lead, at.slots)
        values = (feature.values if field.jagged else feature).reshape(slots)
        ids.append(xp.stack([values.low, values.high], -1).reshape(*lead, 2 * at.slots))
        if not field.jagged:
            flags.append(values.present)
            continue
        rows = xp.arange(lead[-1], dtype=np.int32)[:, None]
        bag_ids = feature._arrays.relative_bag_ids.reshape(slots) + xp.broadcast_to(rows, slots)
        jagged.append(bag_ids.astype(np.uint32) | values.present.astype(np.uint32) * _PRESENT)
        if field.weighted:
            jagged.append(feature.weights.reshape(slots).view(np.uint32))
        starts = xp.cumsum(feature.lengths, -1, np.int32) - feature.lengths
        jagged.append(xp.stack([starts, feature.lengths, feature._arrays.counts], -1))

    count = layout.row.presence_end - layout.row.presence
    spare = 32 * count - sum(each.shape[-1] for each in flags)
    bits = xp.concatenate([*flags, xp.ones((*lead, spare), bool)], -1).reshape(*lead, count, 32)
    presence = _weighted_sum(bits.astype(np.uint32), 1 << np.arange(32, dtype=np.uint32))
    words = xp.concatenate([each.astype(np.uint32) for each in (*ids, presence, *jagged)], -1)
    if layout.jagged:
        flat = words.reshape(*lead[:-1], 1, lead[-1] * words.shape[-1])
        checksum = _weighted_sum(_mix(flat), _mix(xp.arange(flat.shape[-1], dtype=np.uint32)) | 1)
        before = xp.broadcast_to(xp.arange(lead[-1], dtype=np.uint32), lead)
        after = before[..., ::-1] + (~xp.asarray(intact))[..., None].astype(np.uint32)
        links = xp.stack(xp.broadcast_arrays(before, after, checksum), -1)
        words = xp.concatenate([words, links], -1)
    padding = xp.zeros((*lead, layout.row.width - words.shape[-1]), np.uint32)
    return xp.concatenate([words, padding], -1)


def _weighted_sum(words: Array, factors: Array) -> Array:
    """Sums `words * factors` over the last axis, modulo 2**32."""
    factors = namespace(words, factors).broadcast_to(factors, words.shape)
    return (words * factors).sum(-1, dtype=np.uint32)


def _mix(bits: Array) -> Array:
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x9E3779B1)
    return (bits ^ (bits >> np.uint32(15))) * np.uint32(0x85EBCA6B)
