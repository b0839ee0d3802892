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
from jzch._inputs._bag_arrays import BagArrays
from jzch._inputs._bag_inputs import (
    show,
)
from jzch._inputs._ids import Array, Ids, arrays_for, check_ids, namespace, read_only
from jzch._inputs._limit import check_count, size_of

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
    if on_host and not (value._arrays.intact and _could_fit(value._arrays)):
        raise _damaged(caller)
    return value


def _could_fit(arrays: BagArrays) -> Any:
    """A quick test of the lengths, which native code on the host takes on trust."""
    total = arrays.lengths.sum(dtype=np.int64)
    return total <= arrays.values.size and (arrays.lengths >= arrays.counts).all()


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
