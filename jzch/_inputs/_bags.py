"""Bags: lists of ids of different lengths, stored flat."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Never

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _checks
from jzch._base._array_compat import AdviceMeta, not_an_array
from jzch._base._checks import is_concrete, leaf_fault
from jzch._base._format import MAX_BATCH
from jzch._base._symbols import at_least_one, is_symbolic
from jzch._inputs import _bag_arrays, _bag_layout
from jzch._inputs._bag_arrays import BagArrays, in_each_bag, ramp, slope
from jzch._inputs._bag_inputs import (
    as_lengths,
    as_weights,
    check_finite,
    from_rows,
    kept_of_flat,
    show,
)
from jzch._inputs._id_inputs import flat_ids
from jzch._inputs._ids import Array, Ids, arrays_for, check_ids, namespace, read_only
from jzch._inputs._keep import Keep
from jzch._inputs._limit import check_count, size_of
from jzch.ffi import _id_arrays

_FIELDS = ("values", "lengths", "weights", "_drift", "_counts")


@not_an_array
class Bags(metaclass=AdviceMeta):
    """A batch of lists of ids. A lookup pools each list, or gives a vector for each entry.

    Make one with `jzch.bags`. It is a read-only pytree, and `len` gives the number of bags. Batches
    of equal sizes (see `pad_to`) can be stacked with `jax.tree.map`, to `scan` or `vmap` over them,
    or concatenated, as when each process makes its part of a sharded batch.

    To take some of the bags, index the batch with a slice or a mask, or call `split`. Do not slice
    its leaves with `jax.tree.map`: they have different lengths, so that separates the ids from
    their bags. A lookup of such bags raises an error, or under `jit` gives NaN.

    Examples:
        >>> bags = jzch.bags([[3, 4], [], [5]], pad_to=4)
        >>> print(bags.offsets, bags.segment_ids, bags.positions)
        [0 2 2 3] [ 0  0  2 -1] [0 1 0 0]
    """

    # This is not a dataclass, because `replace` could then change a leaf without updating the
    # leaves that are derived from it.
    __slots__ = ("_leaves",)
    _leaves: tuple[Ids, Array, Array | None, Array, Array]

    _ADVICE: ClassVar[str] = (
        "Use bags[start:stop], bags.split(n) and jzch.concatenate, or its .values and .lengths"
    )

    def __init__(self, *args: Never, **kwargs: Never) -> None:
        raise TypeError("Bags are made by jzch.bags(values, lengths) or jzch.bags(list_of_lists).")

    @property
    def _arrays(self) -> BagArrays:
        return BagArrays(*self._leaves)

    @property
    def values(self) -> Ids:
        """`Ids` [entries], the ids of all the bags in order, and then missing ids as padding.

        Concatenating batches leaf by leaf leaves padding between the bags. `jzch.bags(bags)` moves
        it to the end.
        """
        return self._arrays.values

    @property
    def lengths(self) -> Array:
        """int32 [bags], the number of entries in each bag, missing ids included."""
        return self._arrays.lengths

    @property
    def weights(self) -> Array | None:
        """float32 [entries], 0 at missing ids and padding; or None if the bags are unweighted."""
        return self._arrays.weights

    @property
    def offsets(self) -> Array:
        """int32 [bags + 1], the entry at which each bag starts, and then the end of the last bag.

        Bag b ends at `offsets[b] + lengths[b]`. That is `offsets[b + 1]`, unless padding follows
        the bag, as it may in batches that were concatenated leaf by leaf.
        """
        return _layout_field(self, "offsets")

    @property
    def segment_ids(self) -> Array:
        """int32 [entries], the number of each entry's bag, or -1 for padding.

        A missing id inside a bag is one of its entries. `values.present` marks those.
        """
        return _layout_field(self, "segment_ids")

    @property
    def positions(self) -> Array:
        """int32 [entries], each entry's place in its bag, counted from 0. Padding has 0."""
        return _layout_field(self, "positions")

    def __len__(self) -> int:
        return int(self.lengths.shape[-1])

    def __getitem__(self, index: Any) -> "Bags":
        """Selects bags by a slice, a mask or an array of indices.

        On the host the result has no padding. Inside `jit` it keeps the number of entries. If
        batches are stacked, an integer selects one of them.
        """
        if self.lengths.ndim > 1 and isinstance(index, int | np.integer):
            index = range(len(self.lengths))[index]
            return jax.tree.map(lambda leaf: leaf[index], self)
        check_bags(self, "Indexing")
        check_count(size_of(index))
        if not isinstance(index, slice) and not (is_concrete(index) and np.ndim(index) == 1):
            raise TypeError(
                f"Bags take a slice, or a mask or numbers from the host, but got {show(index)}. "
                "One bag is bags[i : i + 1]; microbatches are bags.split(n)."
            )
        count, size = self.lengths.size, self.values.size
        if is_symbolic(count) and not isinstance(index, slice):
            raise TypeError(f"A symbolic number of bags takes only a slice, not {show(index)}.")
        chosen = arrays_for(count).arange(count, dtype=np.int32)[index]
        if is_concrete(self):
            size = padding_to(0, np.asarray(self.lengths)[chosen].sum(dtype=np.int64))
        elif not isinstance(index, slice):  # A bag that is picked twice needs room twice.
            size *= int(np.bincount(chosen).max(initial=0))
        return self._take(chosen[None], size)[0]

    def split(self, n: int, pad_to: int | None = None) -> "Bags":
        """Splits the bags into n equal runs, and stacks them, as microbatches or for `shard_map`.

        It also works inside `jit`.

        Args:
            n: The number of runs. It must divide the number of bags.
            pad_to: The number of entries in each run. The default is that of the whole batch, which
                is enough for any run. A run that does not fit raises an error, or inside `jit` its
                lookups give NaN.

        Returns:
            `Bags` whose lengths are [n, bags / n], and whose values are [n, entries].
        """
        check_bags(self, "Bags.split")
        count = self.lengths.size
        if count % (n := _checks.integer("n", n, 1, MAX_BATCH)) != 0:
            raise ValueError(f"{count} bags cannot be split into {n} equal runs.")
        size = self.values.size if pad_to is None else padding_to(0, pad_to)
        check_count(n * at_least_one(size))
        if is_concrete(self.lengths) and not is_symbolic(size):
            padding_to(int(np.asarray(self.lengths).reshape(n, count // n).sum(1).max()), size)
        runs = arrays_for(count).arange(count, dtype=np.int32).reshape(n, count // n)
        return self._take(runs, size)

    def _take(self, runs: Array, size: int) -> "Bags":
        return assemble(None, _bag_arrays.take(self._arrays, runs, size))

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self._leaves = assemble(None, *state[1].values())._leaves

    def __repr__(self) -> str:
        weights = "" if self.weights is None else f", weights={show(self.weights)}"
        return f"Bags(values={self.values!r}, lengths={show(self.lengths)}{weights})"


def assemble(_: None, leaves: Iterable[Any]) -> Bags:
    result = object.__new__(Bags)
    result._leaves = tuple(map(read_only, leaves))
    return result


_KEYS = tuple(map(jax.tree_util.GetAttrKey, _FIELDS))
jax.tree_util.register_pytree_with_keys(
    Bags,
    lambda value: (tuple(zip(_KEYS, value._leaves, strict=True)), None),
    assemble,
    lambda value: (value._leaves, None),
)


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
            empty bag. Existing `Bags`, such as a slice of a batch, are padded again.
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
        if lengths is not None or weights is not None:
            raise TypeError("Bags have their lengths and weights. For others, pass bags.values.")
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
    if weights is not None and weights.shape != flat.shape:
        raise ValueError(
            f"jzch.bags got weights of shape {weights.shape} for values of shape {flat.shape}. "
            "Give one weight for each value."
        )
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


def _shortened(given: Bags, keep: Keep, pad_to: Any) -> Bags:
    count, size = check_bags(given, "jzch.bags").lengths.size, given.values.size
    size = jax.core.min_dim(size, count * keep.most) if pad_to is None else padding_to(0, pad_to)
    if is_concrete(given.lengths) and not is_symbolic(size):
        padding_to(int(keep.lengths(np.asarray(given.lengths)).sum()), size)
    every = arrays_for(count).arange(count, dtype=np.int32)[None]
    return assemble(None, _bag_arrays.take(given._arrays, every, size, keep))[0]


def check_bags(value: object, caller: str) -> Bags:
    """Returns `value` if it is one well-formed batch, or raises a TypeError that names `caller`."""
    value = _well_formed(value, caller)
    if len(shape := value.values.shape) != 1 or len(value.lengths.shape) != 1:
        raise TypeError(
            f"{caller} takes one batch of bags, but got values of shape {shape} and lengths of "
            f"shape {value.lengths.shape}. Use jax.vmap or jax.lax.scan over stacked Bags; "
            "in a shard_map, take the device's own with bags[0]."
        )
    on_host = all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))
    if on_host and not value._arrays.intact:
        raise _damaged(caller)
    return value


def checked_layout(value: Bags, caller: str) -> _bag_layout.Layout:
    """Returns the layout of one batch of bags that are on the host, or raises if it is damaged."""
    if not (layout := _bag_layout.on_host(value._arrays)).intact:
        raise _damaged(caller)
    return layout


def _layout_field(value: Bags, field: str) -> Array:
    caller = f"Bags.{field}"
    arrays = _well_formed(value, caller)._arrays._replace(weights=None)
    if not arrays.lengths.ndim or arrays.values.shape[:-1] != arrays.lengths.shape[:-1]:
        check_bags(value, caller)
    if namespace(arrays) is jnp or 0 in arrays.lengths.shape[:-1]:
        found: Array = _bag_layout.on_device(arrays, field)
    elif arrays.lengths.ndim > 1:
        found = np.stack([_layout_field(value[i], field) for i in range(len(arrays.lengths))])
    else:
        found = getattr(checked_layout(value, caller), field)
    return found


def _damaged(caller: str) -> ValueError:
    return ValueError(
        f"{caller} got Bags whose ids are not those of their bags, as after a jax.tree.map "
        f"that slices, reshapes or shuffles each leaf. {Bags._ADVICE}."
    )


def _well_formed(value: object, caller: str) -> Bags:
    """Returns `value` if it is `Bags` whose leaves have the right types. They may be stacked."""
    if not isinstance(value, Bags):
        raise TypeError(
            f"{caller} needs bags, but got {type(value).__name__}. Call jzch.bags(values, lengths) "
            "or jzch.bags(list_of_lists) on the host, where ids cannot be truncated to 32 bits."
        )
    shape = check_ids(value.values, caller).shape
    fault = (
        leaf_fault("lengths", value.lengths, np.int32, None)
        or leaf_fault("_drift", value._arrays.relative_bag_ids, np.int32, shape)
        or leaf_fault("_counts", value._arrays.tallies, np.int32, tuple(value.lengths.shape))
        or (value.weights is not None and leaf_fault("weights", value.weights, np.float32, shape))
    )
    if fault:
        raise TypeError(
            f"{caller} got damaged Bags: {fault}. Make them with jzch.bags, and keep them out of "
            "any jax.tree.map that casts or slices."
        )
    return value


def concatenate_bags(parts: Sequence[object]) -> Bags:
    batches = [check_bags(part, "jzch.concatenate")._arrays for part in parts]
    check_count(sum(arrays.values.size for arrays in batches))
    return assemble(None, _bag_arrays.concatenate(batches)).split(1)[0]  # The padding goes last.


def _replicated(array: Array) -> Array:
    """Gathers a traced array that is split over Explicit mesh axes: a bag can span shards."""
    if is_concrete(array) or not any((sharding := jax.typeof(array).sharding).spec):
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(sharding.mesh, jax.P()))


def padding_to(size: int, pad_to: Any) -> Any:
    total = size if pad_to is None else pad_to
    try:
        total = total if is_symbolic(total) else operator.index(total)
    except TypeError:
        raise TypeError(
            f"pad_to sets an array's size, so it must be a Python int, not {pad_to!r}."
        ) from None
    if total < size:
        raise ValueError(
            f"There are {size} values, more than pad_to={total}. Raise pad_to to the size of "
            "the largest batch, or shorten the bags."
        )
    check_count(total)
    return total - size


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
