"""Pads batches to a few lengths, since outside `jit` each new length compiles a program.

So would a padding or a slice made by JAX, so NumPy makes those of arrays in host memory.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base._checks import is_concrete
from jzch._inputs._ids import Ids

_SHORTEST = 256
_LONGEST = 1 << 20  # Past this, the work outweighs the compiling, and memory matters.
_USUAL = 32  # Padding takes time too, so a shape that has come this often gets its own program.


def round_up(count: int, least: int = _SHORTEST) -> int:
    """A length to pad to."""
    return max(least, 1 << (count - 1).bit_length())


def padded(array: Any, length: int, fill: int = 0) -> Any:
    """A NumPy array, lengthened along its first axis."""
    out = np.full((length, *array.shape[1:]), fill, array.dtype)
    out[: len(array)] = array
    return out


class Padding(NamedTuple):
    """Makes the leading dimensions `shape` of a call's arrays one, of this `length`."""

    shape: tuple[int, ...]
    length: int

    def add(self, tree: Any) -> Any:
        """Adds zeros, which among ids are missing ones."""

        def pad(array: Any) -> Any:
            flat = (math.prod(self.shape), *array.shape[len(self.shape) :])
            if _in_host_memory(array):
                return _placed_like(array, padded(np.asarray(array).reshape(flat), self.length))
            widths = [(0, self.length - flat[0])] + [(0, 0)] * (len(flat) - 1)
            return jnp.pad(array.reshape(flat), widths)

        return jax.tree.map(pad, tree)

    def cut(self, result: jax.Array) -> jax.Array:
        count, shape = math.prod(self.shape), self.shape + result.shape[1:]
        if not _in_host_memory(result):
            return result[:count].reshape(shape)
        # A copy, or the result would keep the padding alive.
        return _placed_like(result, np.asarray(result)[:count].reshape(shape).copy())


def padding_for(ids: Ids, *others: Any, pooled: bool = False) -> Padding | None:
    """None if the call is traced, large or usual, or if its arrays have places on a mesh.

    Ids that are `pooled` keep their last axis.
    """
    if not is_concrete(ids, others) or not 0 < ids.size <= _LONGEST:
        return None
    if next(_calls_with(ids.shape)) >= _USUAL or not jax.sharding.get_abstract_mesh().empty:
        return None
    arrays = [each for each in jax.tree.leaves((ids, others)) if isinstance(each, jax.Array)]
    if any(isinstance(each.sharding, jax.NamedSharding) for each in arrays):
        return None
    if is_tracing():
        return None
    shape, each = (ids.shape[:-1], ids.shape[-1]) if pooled else (ids.shape, 1)
    padding = Padding(shape, round_up(math.prod(shape), _SHORTEST // round_up(each, 1)))
    return None if shape == (padding.length,) else padding


@functools.lru_cache(maxsize=256)
def _calls_with(shape: tuple[int, ...]) -> Iterator[int]:
    return itertools.count()


def is_tracing() -> bool:
    return not is_concrete(_traced_inside_jit())


@jax.jit
def _traced_inside_jit() -> bool:
    return True


def _in_host_memory(array: Any) -> bool:
    return not isinstance(array, jax.Array) or all(d.platform == "cpu" for d in array.devices())


def _placed_like(old: Any, new: Any) -> Any:
    if not isinstance(old, jax.Array):
        return new
    return jax.device_put(new, old.sharding if old.committed else None)
