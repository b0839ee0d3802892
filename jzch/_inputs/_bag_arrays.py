"""The arrays of a batch of bags: how they record each entry's bag, and how to rearrange them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _mesh
from jzch._base._checks import is_concrete
from jzch._base._memory import on_host
from jzch._base._symbols import is_symbolic
from jzch._inputs._ids import Array, Ids, namespace
from jzch._inputs._keep import Keep
from jzch.ffi import _id_arrays

_BITS, _SHORT = 15, np.int32(2**15 - 1)
EMPTY_TALLY = -(2**31)


class BagArrays(NamedTuple):
    """The leaves of `Bags`.

    Attributes:
        relative_bag_ids: int32 [entries]: `bag_ids` minus `ramp`. Unlike `bag_ids`, these stay
            correct when batches of equal sizes are concatenated.
        tallies: int32 [bags]: each bag's count and checksum, packed by `tallies_of`.
    """

    values: Ids
    lengths: Array
    weights: Array | None
    relative_bag_ids: Array
    tallies: Array

    @property
    def counts(self) -> Array:
        """int32 [bags]: the number of ids in each bag that are not missing."""
        return namespace(self.tallies).where(self.tallies < 0, self.tallies & _SHORT, self.tallies)

    @property
    def bag_ids(self) -> Array:
        """int32 [entries], non-decreasing: each entry's bag. Padding has the next bag's number."""
        entries, bags = self.relative_bag_ids.shape[-1], self.lengths.shape[-1]
        return self.relative_bag_ids + ramp(namespace(self.relative_bag_ids), entries, bags)

    @property
    def intact(self) -> Any:
        """Whether the entries still belong to the bags, which fails once each leaf is sliced.

        Two checksums are each computed from the entries and from the tallies, and compared. One
        sums a hash of the bag id over the present ids. The other sums that hash times the id.
        """
        xp = namespace(self._replace(weights=None))
        bag_ids = xp.where(self.values.present, _hash(self.bag_ids), np.uint32(0))
        bags = _hash(xp.arange(self.tallies.shape[0], dtype=np.int32))

        def gap(entries: Array, each: Array) -> Any:
            return xp.subtract(
                entries.sum(dtype=np.uint32), (bags * each.astype(np.uint32)).sum(dtype=np.uint32)
            )

        same_ids = gap(bag_ids * self.values.low, self.tallies >> _BITS) % np.uint32(2**16) == 0
        return (gap(bag_ids, self.counts) == 0) & (same_ids | (self.tallies >= 0).any())


def tallies_of(sums: Array, counts: Array) -> Array:
    """Packs each bag's count of present ids, and the sum of their low words, into an int32.

    From the top, a tally has a set sign bit, the low 16 bits of the sum of the ids, and 15 bits of
    count. A count that needs more bits is stored alone, with the sign bit clear.
    """
    xp = namespace(sums, counts)
    return xp.where(counts > _SHORT, counts, np.int32(EMPTY_TALLY) | sums << _BITS | counts)


def in_each_bag(entries: Array, lengths: Array, relative_bag_ids: Array) -> Array:
    """int32 [bags]: the wrapping sum of each bag's entries. Padding must be zeros.

    On the host it reads `lengths`, which must then include any padding before a bag.
    """
    if namespace(entries, lengths, relative_bag_ids) is np:
        return _id_arrays.bag_sums(entries, lengths).view(np.int32)
    bag_ids = relative_bag_ids + ramp(jnp, entries.size, lengths.size)
    return jax.ops.segment_sum(entries.astype(np.int32), bag_ids, lengths.size)


def slope(entries: int, bags: int) -> tuple[int, int]:
    """Returns the number of entries in each step of `ramp`, and the height of a step."""
    if is_symbolic(entries, bags):
        common: Any = jnp.gcd(jnp.int32(entries), jnp.int32(bags))
        return entries // common, bags // common
    blocks = max(math.gcd(entries, bags), 1)
    return max(entries // blocks, 1), bags // blocks


def ramp(xp: Any, entries: int, bags: int) -> Array:
    """Returns an int32 [entries] staircase that climbs from 0 towards `bags`.

    If the batch is a concatenation of batches with n entries and b bags each, the ramp rises by b
    every n entries. Adding it therefore gives each of those batches the offset of its first bag.
    """
    run, rise = slope(entries, bags)
    return xp.arange(entries, dtype=np.int32) // run * rise


def take(arrays: BagArrays, runs: Array, size: int, keep: Keep | None = None) -> BagArrays:
    """Stacks one batch of `size` entries for each row of `runs`, which lists the bags to take.

    Traced bags that do not fit, or were not intact, give batches that are not intact.
    """
    if not is_concrete(arrays) or is_symbolic(size):
        return _take_traced(arrays, runs, size, keep)
    arrays = on_host(arrays)
    take_run = functools.partial(
        _take, np, _padded(np, arrays), arrays.bag_ids, arrays.intact, size, keep
    )
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(take_run, runs))


def concatenate(batches: Sequence[BagArrays]) -> BagArrays:
    """Joins batches of bags, and leaves their padding where it is.

    If any batch is weighted, the unweighted ones get weights of 1.
    """
    xp = namespace(batches)
    weighted = any(arrays.weights is not None for arrays in batches)
    parts, first = [], 0
    for arrays in batches:
        if weighted and arrays.weights is None:
            arrays = arrays._replace(weights=arrays.values.present.astype(np.float32))
        parts.append(arrays._replace(relative_bag_ids=arrays.bag_ids + first))
        first += arrays.lengths.size
    joined: BagArrays = jax.tree.map(lambda *leaves: xp.concatenate(leaves), *parts)
    return joined._replace(
        relative_bag_ids=joined.relative_bag_ids - ramp(xp, joined.relative_bag_ids.size, first)
    )


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _take_traced(arrays: BagArrays, runs: jax.Array, size: int, keep: Keep | None) -> BagArrays:
    def take_all(arrays: BagArrays, runs: jax.Array) -> BagArrays:
        shared = (_padded(jnp, arrays), arrays.bag_ids, arrays.intact)
        return jax.vmap(functools.partial(_take, jnp, *shared, size, keep))(runs)

    return _mesh.with_auto_axes(take_all, None, arrays, runs)


def _padded(xp: Any, arrays: BagArrays) -> BagArrays:
    """Appends one missing entry to the values and weights, for `_take` to copy as padding."""
    values, weights = jax.tree.map(lambda a: xp.pad(a, (0, 1)), (arrays.values, arrays.weights))
    return arrays._replace(values=values, weights=weights)


def _take(
    xp: Any, old: BagArrays, bag_ids: Array, intact: Any, size: int, keep: Keep | None, bags: Array
) -> BagArrays:
    given, places = old.lengths[bags], xp.arange(size, dtype=np.int32)
    lengths = keep.lengths(given) if keep else given
    ends = xp.cumsum(lengths, dtype=np.int32)
    # In a concatenated batch, padding may come before a bag's entries, so they are located from the
    # bag's end.
    old_ends = up_to_each(xp, bag_ids, old.lengths.size)[bags]
    if keep and not keep.last:
        old_ends = old_ends - (given - lengths)
    shifts = xp.pad(old_ends - ends, (0, 1))
    new = up_to_each(xp, ends, size)
    sources = xp.where(new < bags.size, places + shifts[new], bag_ids.size)
    values, weights = jax.tree.map(lambda array: array[sources], (old.values, old.weights))
    relative_bag_ids, tallies = new - ramp(xp, size, bags.size), old.tallies[bags]
    if keep:
        sums = (
            in_each_bag(each, lengths, relative_bag_ids) for each in (values.low, values.present)
        )
        tallies = tallies_of(*sums)
    tallies = xp.where(intact & (lengths.sum() <= size), tallies, -1)
    return BagArrays(values, lengths, weights, relative_bag_ids, tallies)


def up_to_each(xp: Any, numbers: Array, stop: int) -> Array:
    """For each k below `stop`, counts the numbers that are at most k."""
    size = {"minlength" if xp is np else "length": stop + 1}
    return xp.cumsum(xp.bincount(xp.clip(numbers, 0, stop), **size)[:stop], dtype=np.int32)


def _hash(bags: Array) -> Array:
    bits = (bags.astype(np.uint32) + np.uint32(1)) * np.uint32(0x9E3779B1)
    return (bits ^ (bits >> np.uint32(15))) | np.uint32(1)
