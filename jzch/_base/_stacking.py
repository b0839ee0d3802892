"""Joins and splits the arrays of many features, in forms that XLA compiles quickly.

On the CPU, each slice that is left in a program adds to its compile time. XLA removes slices that
are only concatenated again, if no reshape stands between. So adjacent arrays of one size are joined
and split as the rows of a matrix, which also cancels a caller's own slices `ids[i]`.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jzch._base._symbols import is_symbolic

_FEW = 8  # XLA fuses a concatenation of up to this many arrays, and their slices with it.


def as_rows(arrays: Sequence[jax.Array]) -> jax.Array:
    """Stacks arrays of one size into a matrix, with each flattened to a row."""
    return jnp.concatenate([lax.reshape(array, (1, array.size)) for array in arrays])


def join(arrays: Sequence[jax.Array]) -> jax.Array:
    """Flattens the arrays and concatenates them."""
    runs = itertools.groupby(arrays, lambda array: array.size)
    return jnp.concatenate([as_rows(list(run)).ravel() for _, run in runs])


def split(array: jax.Array, sizes: Sequence[int], axis: int = 0) -> list[jax.Array]:
    return list(lax.split(array, sizes, axis)) if len(sizes) > 1 else [array]


def from_rows(rows: jax.Array, likes: Sequence[jax.Array]) -> list[jax.Array]:
    """Undoes `as_rows`, giving each row the shape of its array in `likes`."""
    pairs = zip(split(rows, [1] * len(rows)), likes, strict=True)
    return [lax.reshape(row, like.shape) for row, like in pairs]


def split_alike(array: jax.Array, sizes: Sequence[int], axis: int = 0) -> list[jax.Array]:
    """Like `split`, but hides the offsets from XLA, so that pieces of one size share their code."""
    if len(sizes) <= _FEW or is_symbolic(*sizes):
        return split(array, sizes, axis)
    starts = np.cumsum([0, *sizes[:-1]], dtype=np.uint32)
    pairs = zip(lax.optimization_barrier(list(starts)), sizes, strict=True)
    return [lax.dynamic_slice_in_dim(array, start, size, axis) for start, size in pairs]
