"""Loops over blocks of ids, whose trip counts follow the work that there is to do."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jzch._base._symbols import is_symbolic

_T = TypeVar("_T")


class Pace(NamedTuple):
    """How to divide the work on a kind of device.

    Attributes:
        ids: How many to take at a time.
        numbers: The most that their vectors may have together.
        on_cpu: There a scatter adds its terms in order, and so always gives the same sum.
    """

    ids: int
    numbers: int
    on_cpu: bool

    def rows(self, width: int) -> int:
        return max(16, min(self.ids, self.numbers // max(width, 1)))


def pace_of(platforms: Sequence[str]) -> Pace:
    """A CPU's blocks stay in its cache. Elsewhere each turn of a loop costs more than its work."""
    return Pace(2**11, 2**17, True) if set(platforms) == {"cpu"} else Pace(2**16, 2**23, False)


class Spots(NamedTuple):
    """The places of one block among all the ids. The last block has some that are not live."""

    places: jax.Array
    live: jax.Array

    def of(self, tree: _T) -> _T:
        """The block's part of arrays that have an entry for each id."""
        return jax.tree.map(lambda array: get(array, self.places), tree)

    def store(self, whole: _T, block: _T) -> _T:
        return jax.tree.map(lambda a, b: at(a, self.live, self.places).set(b), whole, block)


def for_each(chosen: jax.Array, size: int, body: Callable[[_T, Spots], _T], carry: _T) -> _T:
    """Folds `body` over the chosen places in order, `size` of them at a time."""
    if is_symbolic(chosen.size):  # All at once, since compacting them would take a custom call.
        spots = Spots(jnp.arange(chosen.size, dtype=jnp.int32), chosen)
        return lax.cond(chosen.any(), lambda: body(carry, spots), lambda: carry)
    size, total = min(size, len(chosen)), jnp.sum(chosen, dtype=jnp.int32)
    places = compact(chosen, -(-len(chosen) // size) * size)

    def step(i: jax.Array, carry: _T) -> _T:
        live = i * size + jnp.arange(size, dtype=jnp.int32) < total
        return body(carry, Spots(lax.dynamic_slice_in_dim(places, i * size, size), live))

    return lax.fori_loop(jnp.int32(0), (total + (size - 1)) // size, step, carry)


def compact(chosen: jax.Array, length: int) -> jax.Array:
    """The chosen places in order, and then zeros."""
    ranks, places = (
        jnp.cumsum(chosen, dtype=jnp.int32) - 1,
        jnp.arange(len(chosen), dtype=jnp.int32),
    )
    return at(jnp.zeros(length, jnp.int32), chosen, ranks).set(places)


def get(array: jax.Array, *index: Any) -> jax.Array:
    """`array[index]`. An index that is out of range reads the nearest entry."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def read(array: jax.Array, *index: Any) -> jax.Array:
    """As `get`, of an array that is written later.

    XLA would repeat the gather in each of its users, and copy the array for those that the write
    does not wait for.
    """
    return once(get(array, *index))


def once(tree: _T) -> _T:
    """Keeps XLA from computing these anew in each operation that uses them."""
    return lax.optimization_barrier(tree)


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
    """A uint32 zero that XLA must compute from this array, so whatever uses it comes later."""
    word = value.ravel()[0]
    word = word.view(jnp.uint32) if word.dtype.itemsize == 4 else word.astype(jnp.uint32)
    return word * (word + 1) & 1
