"""`jzch.bags`, which makes a batch of bags on the host or inside `jit`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base._checks import is_concrete
from jzch._base._memory import on_host
from jzch._base._symbols import is_symbolic
from jzch._inputs import _bag_arrays, _bag_layout
from jzch._inputs._bag_arrays import in_each_bag, ramp, slope
from jzch._inputs._bag_inputs import (
    as_lengths,
    as_weights,
    check_finite,
    from_rows,
    kept_of_flat,
)
from jzch._inputs._bags import Bags, assemble, check_bags, checked_layout, padding_to
from jzch._inputs._id_inputs import flat_ids
from jzch._inputs._ids import Array, Ids, arrays_for
from jzch._inputs._keep import Keep
from jzch.ffi import _id_arrays


def bags(
    values: Any,
    lengths: Any = None,
    weights: Any = None,
    pad_to: int | None = None,
    *,
    keep_first: int | None = None,
    keep_last: int | None = None,
) -> Bags:
    """Makes a batch of bags of ids, from flat values with lengths or from a list of lists.

    It also works inside `jit`, where any of `values` (as `Ids`), `lengths` and `weights` may be
    traced, and it is differentiable in `weights`. Traced lengths cannot be checked, so there a
    negative length counts as 0, bags are cut off at the end of the values however large their
    sum, and values after the last bag are ignored. The result's `lengths` are the ones in effect.

    Args:
        values: With `lengths`, the ids of all bags in order: `Ids` or anything one-dimensional that
            `jzch.ids` takes. Without `lengths`, one list for each bag: a list or pandas Series of
            lists or arrays, a Polars or Arrow list column, or a 2-D array. None or a null is an
            empty bag. Existing `Bags`, such as a slice of a batch, are padded again. If they are
            given only new `weights`, every entry stays in its place.
        lengths: Integers [bags], how many values each bag takes.
        weights: A number for each value, flat or nested as `values` is. They are kept as float32,
            and those of missing ids and of padding become 0.
        pad_to: Pad the flat values with missing ids to this size, so that `jit` compiles once
            for batches with different numbers of ids.
        keep_first, keep_last: Keep only this many of each bag's first, or last, values and weights.
            Missing ids count. The values are padded after that. Without `pad_to`, existing `Bags`,
            padded values and traced lengths get the most room that the kept values could need.

    Raises:
        TypeError: If the lengths are not integers, or the values are not ids.
        ValueError: If concrete lengths are negative, sum past the values, or leave over values
            that are not missing; if the weights do not match the values, or concrete ones are not
            finite; or if there are more values than `pad_to`, or than 2**31 - 2.

    Examples:
        >>> jzch.bags([[3, 4], [], [5]], pad_to=4)
        Bags(values=Ids([3, 4, 5, None], shape=(4,)), lengths=[2, 0, 1])
        >>> jzch.bags([3, 4, 5], lengths=[2, 0, 1], weights=[0.5, 1, 2])
        Bags(values=Ids([3, 4, 5], shape=(3,)), lengths=[2, 0, 1], weights=[0.5, 1. , 2. ])
        >>> jzch.bags([[1, 2, 3], [4]], keep_last=2)
        Bags(values=Ids([2, 3, 4], shape=(3,)), lengths=[2, 1])
    """
    return make_bags(values, lengths, weights, pad_to, Keep.of(keep_first, keep_last))


def make_bags(values: Any, lengths: Any, weights: Any, pad_to: Any, keep: Keep | None) -> Bags:
    if isinstance(values, Bags):
        if lengths is not None:
            raise TypeError("Bags have their lengths. For others, pass bags.values.")
        if weights is not None:
            values = _reweighted(values, as_weights(weights))
            if pad_to is None and not keep:
                return values
        return _shortened(values, keep, pad_to) if keep else values.split(1, pad_to)[0]
    if keep and lengths is not None:
        if (kept := kept_of_flat(values, lengths, weights, keep)) is None:
            return _shortened(bags(values, lengths, weights), keep, pad_to)
        values, lengths, weights = kept
    fresh = lengths is not None and not isinstance(values, Ids | jax.Array | Sequence)
    if lengths is None:
        flat, lengths, weights = from_rows(values, weights, keep)
    else:
        flat = flat_ids(values, "jzch.bags")
        weights = None if weights is None else as_weights(weights)
    if weights is not None:
        _check_one_each(weights, flat)
    padding = padding_to(flat.size, pad_to)
    flat, lengths, weights = jax.tree.map(_replicated, (flat, as_lengths(lengths), weights))
    size = flat.size + padding
    relative_bag_ids: Array
    if is_concrete(lengths) and not is_symbolic(flat.size, size):
        lengths, total = _checked_lengths(lengths, flat)
        relative_bag_ids = _id_arrays.relative_bag_ids(lengths, size, *slope(size, len(lengths)))
    else:
        lengths, bag_ids = _clamped_layout(lengths, flat.size)
        total = lengths.sum()
        bag_ids = jnp.pad(bag_ids, (0, padding), constant_values=lengths.size)
        relative_bag_ids = bag_ids - ramp(jnp, size, lengths.size)

    xp: Any = np if is_concrete(flat, lengths) else jnp
    present = xp.asarray(flat.present)
    if xp is jnp:  # On the host, `_checked_lengths` has refused ids after the last bag.
        present &= jnp.arange(flat.size) < total
    all_present = xp is np and present.all()

    def masked_and_padded(array: Any) -> Any:
        lib: Any = np if is_concrete(array, present) else jnp
        masked = (
            array if all_present else lib.where(present, lib.asarray(array), array.dtype.type(0))
        )
        return lib.concatenate([masked, arrays_for(padding).zeros(padding, array.dtype)])

    if weights is not None:
        weights = masked_and_padded(weights)
        check_finite(weights)
    # The ids are not copied if this call made them and they need no masking or padding.
    if padding or not all_present or not fresh:
        flat = jax.tree.map(masked_and_padded, flat)
    counts = lengths if all_present else in_each_bag(flat.present, lengths, relative_bag_ids)
    tallies = _bag_arrays.tallies_of(in_each_bag(flat.low, lengths, relative_bag_ids), counts)
    return assemble(None, (flat, lengths, weights, relative_bag_ids, tallies))


def _check_one_each(weights: Array, values: Ids) -> None:
    if weights.shape != values.shape:
        raise ValueError(
            f"jzch.bags got weights of shape {weights.shape} for values of shape {values.shape}. "
            "Give one weight for each value."
        )


def _reweighted(given: Bags, weights: Array) -> Bags:
    """Returns the bags with other weights. Padding that lies between them stays where it is."""
    arrays = check_bags(given, "jzch.bags")._arrays
    _check_one_each(weights, arrays.values)
    present = arrays.values.present
    xp: Any = jnp if isinstance(weights, jax.Array) or isinstance(present, jax.Array) else np
    weights = xp.where(present, weights, np.float32(0))
    check_finite(weights)
    return assemble(None, arrays._replace(weights=weights))


def _shortened(given: Bags, keep: Keep, pad_to: Any) -> Bags:
    count, size = check_bags(given, "jzch.bags").lengths.size, given.values.size
    size = jax.core.min_dim(size, count * keep.most) if pad_to is None else padding_to(0, pad_to)
    # The kept entries get new checksums, which must not hide that the given bags were damaged.
    if is_concrete(arrays := given._arrays):
        checked_layout(on_host(given), "jzch.bags")
    else:
        intact = _bag_layout.on_device(arrays, "intact")
        arrays = arrays._replace(tallies=jnp.where(intact, arrays.tallies, -1))
    if is_concrete(given.lengths) and not is_symbolic(size):
        padding_to(int(keep.lengths(np.asarray(given.lengths)).sum()), size)
    every = arrays_for(count).arange(count, dtype=np.int32)[None]
    return assemble(None, _bag_arrays.take(arrays, every, size, keep))[0]


def _replicated(array: Array) -> Array:
    """Gathers a traced array that is split over Explicit mesh axes: a bag can span shards."""
    if is_concrete(array) or not any((sharding := jax.typeof(array).sharding).spec):
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(sharding.mesh, jax.P()))


def _checked_lengths(lengths: Any, flat: Ids) -> tuple[Any, Any]:
    """Returns int32 lengths and their sum, refusing lengths that do not fit the values."""
    if lengths.min(initial=0) < 0:
        negative = np.flatnonzero(lengths < 0)
        raise ValueError(
            f"Bag {negative[0]} has the negative length {lengths[negative[0]]}. "
            "An empty bag has length 0."
        )
    might_wrap = int(lengths.max(initial=0)) > flat.size
    total = sum(lengths.tolist()) if might_wrap else int(lengths.sum(dtype=np.int64))
    if total > flat.size:
        raise ValueError(
            f"The lengths sum to {total}, but there are only {flat.size} values. Give the size "
            "of each bag; if these are offsets, pass np.diff(offsets)."
        )
    if is_concrete(flat) and np.asarray(flat.present)[total:].any():
        raise ValueError(
            f"The lengths sum to {total}, but there are {flat.size} values, so some ids are in no "
            "bag. Correct the lengths, or pad with missing ids (None) or with pad_to."
        )
    return lengths.astype(np.int32), total


def _clamped_layout(lengths: Array, size: int) -> tuple[Array, Array]:
    """Returns int32 lengths and each value's bag, cutting traced lengths down to what fits."""
    if is_symbolic(size) and lengths.dtype.itemsize < 4:
        lengths = lengths.astype(np.int32)
    largest = size if is_symbolic(size) else min(size, int(np.iinfo(lengths.dtype).max))
    clipped = jnp.clip(lengths, 0, largest).astype(jnp.uint32)
    # The sum is below 2 * size when it first reaches `size`, so it can only wrap after that. The
    # running maximum keeps all the later ends at `size`.
    ends = jax.lax.cummax(jnp.minimum(jnp.cumsum(clipped, dtype=jnp.uint32), size))
    ends = ends.astype(jnp.int32)
    bags_ending_at = jnp.zeros(size + 1, jnp.int32).at[ends].add(1)
    bag_ids = jnp.cumsum(bags_ending_at[:size], dtype=jnp.int32)
    return ends - jnp.pad(ends[:-1], (1, 0)), bag_ids
