"""Loops over blocks of ids, whose trip counts depend on how many ids need work.

On the CPU, XLA compiles each fusion separately, which takes far longer than most of them run. But
it compiles a loop that touches under a kilobyte per iteration to one function, which runs as fast
as C. So on the CPU some loops take one entry at a time. In such a loop, read a changing array only
after writing it. XLA repeats an earlier read in each of its users, and copies the array for them in
every iteration.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jzch._base import _loops
from jzch._base._contract import Mover
from jzch._base._symbols import is_symbolic

_T = TypeVar("_T")


class BlockSizes(NamedTuple):
    """How to divide the work on a kind of device.

    Attributes:
        ids: The number of ids in a block.
        numbers: The most elements that a block's vectors may have in all.
        on_cpu: Whether the device is a CPU. There a scatter adds its terms in order, and so always
            gives the same sum, and loops over single entries are quick.
        from_host: A kernel that reads rows from host memory, if there is one.
    """

    ids: int
    numbers: int
    on_cpu: bool
    from_host: Mover | None = None

    def rows(self, width: int) -> int:
        return max(16, min(self.ids, self.numbers // max(width, 1)))

    def new_rows(self, width: int) -> int:
        """How many initial vectors to make at a time. Few ids of a batch need one."""
        return self.rows(16 * width)


def block_sizes_for(platforms: Sequence[str]) -> BlockSizes:
    """Gives a CPU blocks that fit its cache, and other devices large ones: iterations cost more."""
    on_cpu = set(platforms) == {"cpu"}
    return BlockSizes(2**11, 2**17, True) if on_cpu else BlockSizes(2**16, 2**23, False)


class Packed(Generic[_T]):
    """A tree of 32-bit arrays of one shape, kept as one array that one kernel makes or reads."""

    def __init__(self, tree: _T) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._types = [leaf.dtype for leaf in leaves]
        self._words = jnp.stack([lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in leaves])

    def __getitem__(self, places: jax.Array) -> _T:
        if len(places) == 1:  # XLA would repeat a read of the whole column in each of its users.
            return self._unpack([get(self._words, i, places) for i in range(len(self._types))])
        return self._unpack(get(self._words, slice(None), places))

    def unpacked(self) -> _T:
        return self._unpack(once(self._words))

    def _unpack(self, words: Iterable[jax.Array]) -> _T:
        leaves = map(lax.bitcast_convert_type, words, self._types)
        return jax.tree.unflatten(self._structure, leaves)


class BlockIndices(NamedTuple):
    """The places, or indices, of one block's ids. A place that is not `live` is padding.

    Attributes:
        first: The first place, if they are consecutive.
        before: How many live places the earlier blocks of `for_each` had.
    """

    places: jax.Array
    live: jax.Array
    first: jax.Array | None = None
    before: Any = 0

    @classmethod
    def between(cls, start: jax.Array, stop: jax.Array, size: int, length: int) -> "BlockIndices":
        """Returns the block from `start`, moved back if it would pass the end of the arrays."""
        first = jnp.minimum(start, length - size)
        places = first + jnp.arange(size, dtype=jnp.int32)
        return cls(places, (places >= start) & (places < stop), first)

    def where(self, condition: jax.Array) -> "BlockIndices":
        return self._replace(live=self.live & condition)

    def of(self, tree: _T) -> _T:
        """The block's part of arrays that have an entry for each id."""
        if self.first is None:
            return jax.tree.map(lambda array: get(array, self.places), tree)
        return jax.tree.map(lambda array: _slice(array, self.first, len(self.places)), tree)

    def store(self, tree: _T, part: _T) -> _T:
        return jax.tree.map(lambda a, b: at(a, self.live, self.places).set(b), tree, part)


def for_each(
    chosen: jax.Array,
    size: int,
    body: Callable[[_T, BlockIndices], _T],
    carry: _T,
    sizes: BlockSizes,
) -> _T:
    """Folds `body` over the chosen places in order, `size` of them at a time."""
    if is_symbolic(chosen.size):  # Use one block, since compacting would take a custom call.
        block = BlockIndices(jnp.arange(chosen.size, dtype=jnp.int32), chosen)
        return lax.cond(chosen.any(), lambda: body(carry, block), lambda: carry)
    size = min(size, len(chosen))
    places, total = places_of(chosen, -(-len(chosen) // size) * size, sizes)

    def step(start: jax.Array, carry: _T) -> _T:
        live = start + jnp.arange(size, dtype=jnp.int32) < total if size > 1 else jnp.ones(1, bool)
        return body(carry, BlockIndices(_slice(places, start, size), live, before=start))

    return in_steps(0, total, size, step, carry)


def in_steps(
    start: Any, stop: Any, step: int, body: Callable[[jax.Array, _T], _T], carry: _T
) -> _T:
    """Folds `body` over `range(start, stop, step)`."""
    return lax.while_loop(
        lambda state: state[0] < stop,
        lambda state: (state[0] + step, body(*state)),
        (jnp.asarray(start, getattr(stop, "dtype", jnp.int32)), carry),
    )[1]


def compact(chosen: jax.Array, length: int) -> jax.Array:
    """Returns the indices at which `chosen` is true, in order, padded with zeros to `length`."""
    ranks = jnp.cumsum(chosen, dtype=jnp.int32) - 1
    places = jnp.arange(len(chosen), dtype=jnp.int32)
    return at(jnp.zeros(length, jnp.int32), chosen, ranks).set(places)


def places_of(chosen: jax.Array, length: int, sizes: BlockSizes) -> tuple[jax.Array, jax.Array]:
    """Like `compact`, but the padding is arbitrary, and it also returns how many are chosen."""
    if not sizes.on_cpu:
        return compact(chosen, length), jnp.sum(chosen, dtype=jnp.int32)

    def add(place: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        places, count = carry
        return with_entry(places, count, place), count + entry(chosen, place)

    return _loops.repeat(len(chosen), add, (jnp.zeros(length, jnp.int32), jnp.int32(0)))


def running_sum(counts: jax.Array, sizes: BlockSizes) -> jax.Array:
    """`cumsum` along the last axis, in int32."""
    if not sizes.on_cpu:
        return jnp.cumsum(counts, axis=-1, dtype=jnp.int32)
    flat, length = counts.ravel().astype(jnp.int32), counts.shape[-1]

    def add(place: jax.Array, sums: jax.Array) -> jax.Array:
        before = entry(sums, place - 1)
        if counts.ndim > 1:
            before = jnp.where(lax.rem(place, length) == 0, 0, before)
        return with_entry(sums, place, before + entry(sums, place))

    return in_steps(1, len(flat), 1, add, flat).reshape(counts.shape)


def entry(array: jax.Array, place: Any) -> jax.Array:
    """`array[place]`, for one place."""
    return _slice(array, place, 1)[0]


def with_entry(array: jax.Array, place: jax.Array, value: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(array, value, place, 0, allow_negative_indices=False)


def _slice(array: jax.Array, first: Any, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, first, size, allow_negative_indices=False)


def get(array: jax.Array, *index: Any) -> jax.Array:
    """`array[index]`. An index that is out of range reads the nearest entry."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def read(array: jax.Array, *index: Any) -> jax.Array:
    """Like `get`, for an array that is written later.

    With `get`, XLA would repeat the gather in each of its users, and copy the array for any user
    that the write does not wait for.
    """
    return once(get(array, *index))


def once(tree: _T) -> _T:
    """Keeps XLA from recomputing these arrays in each operation that uses them."""
    return lax.optimization_barrier(tree)


def together(tree: _T) -> _T:
    """Like `once`, for 32-bit arrays of one shape, which one kernel then computes.

    On the CPU, XLA drops optimization barriers before it fuses, but it never repeats a
    concatenation.
    """
    return Packed(tree).unpacked()


def largest(values: jax.Array) -> jax.Array:
    """Returns `values.max()`, which on the CPU takes a kernel per factor of 32 in the length."""
    return entry(values, lax.argmax(values, 0, jnp.int32))


class at:
    """Like `array.at[index]`, for a change in place that leaves out whatever is not `live`."""

    def __init__(self, array: jax.Array, live: jax.Array, first: jax.Array, *rest: Any) -> None:
        self._part = array.at[(jnp.where(live, first, array.shape[0]), *rest)]

    def set(self, values: Any) -> jax.Array:
        return self._part.set(values, mode="drop", wrap_negative_indices=False)

    def add(self, values: Any) -> jax.Array:
        return self._part.add(values, mode="drop", wrap_negative_indices=False)

    def min(self, values: Any) -> jax.Array:
        return self._part.min(values, mode="drop", wrap_negative_indices=False)

    def max(self, values: Any) -> jax.Array:
        return self._part.max(values, mode="drop", wrap_negative_indices=False)


def zero_after(value: jax.Array) -> jax.Array:
    """Returns a uint32 zero that depends on `value`, so that XLA runs its users after `value`."""
    word = value.ravel()[0]
    word = word.view(jnp.uint32) if word.dtype.itemsize == 4 else word.astype(jnp.uint32)
    return word * (word + 1) & 1
