"""Deterministic sums of runs of vectors, such as a bag's vectors or the gradients of one id."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jzch._backend.jax._blocks import BlockIndices, BlockSizes, at, entry, get, in_steps
from jzch._base import _loops
from jzch._base._format import CHUNK
from jzch._base._symbols import is_symbolic


class Sums:
    """The float32 sums of `count` runs. Calling it returns `size` sums, starting from `first`.

    Args:
        terms: Gives the vectors at some places.
        runs: The index of the sum that each place adds to, in ascending order.
        present: Whether a place has a term. Those that have none change no bit of a sum.
        longest: The most places that a run has, if that is known.
    """

    def __init__(
        self,
        terms: Callable[[BlockIndices], jax.Array],
        runs: jax.Array,
        present: jax.Array,
        count: int,
        width: int,
        sizes: BlockSizes,
        longest: int | None = None,
    ) -> None:
        self._terms, self._runs, self._present = terms, runs, present
        self._width, self._sizes, self._longest = width, sizes, longest
        places = jnp.arange(runs.size, dtype=jnp.int32)
        starts = at(jnp.full(count, runs.size, jnp.int32), present, runs).min(places)
        self._rank = places - get(starts, runs)
        self._at_once = not sizes.on_cpu or is_symbolic(runs.size, count)
        if self._at_once:
            vectors = jnp.where(present[:, None], terms(BlockIndices(places, present)), 0)
            totals = _by_doubling(vectors, runs, jnp.max(jnp.where(present, self._rank, 0)))
            self._totals = jnp.where((starts < runs.size)[:, None], get(totals, starts), 0)

    def __call__(self, first: Any, size: int) -> jax.Array:
        if self._at_once:
            return lax.dynamic_slice_in_dim(self._totals, first, size)
        # As in the native kernels, a run's later chunks are summed apart, then added to its first.
        runs, step = self._runs, min(len(self._runs), self._sizes.rows(2 * self._width))
        start = 0 if isinstance(first, int) and first == 0 else _search(runs, first)
        stop = _search(runs, first + size)
        chunked = self._longest is None or self._longest > CHUNK
        # A later chunk belongs to the run at the last multiple of CHUNK up to its start.
        chunk_runs = runs[::CHUNK] - first if chunked else runs[:0]

        def add(place: jax.Array, sums: jax.Array) -> jax.Array:
            block = BlockIndices.between(place, stop, step, len(runs))
            block, run = block.where(block.of(self._present)), block.of(runs) - first
            if chunked:
                rank = block.of(self._rank)
                run = jnp.where(rank < CHUNK, run, size + ((block.places - rank % CHUNK) // CHUNK))
            return at(sums, block.live, run).add(self._terms(block))

        empty = jnp.zeros((size + len(chunk_runs), self._width), jnp.float32)
        sums = in_steps(start, stop, step, add, empty)
        wanted = (chunk_runs >= 0) & (chunk_runs < size)
        return at(sums, wanted, chunk_runs).add(sums[size:])[:size]


def _search(ordered: jax.Array, query: Any) -> jax.Array:
    """Like `jnp.searchsorted`, in a loop that is small enough for XLA to make it one function."""
    levels = len(ordered).bit_length()

    def halve(level: jax.Array, count: jax.Array) -> jax.Array:
        probe = count + (1 << (levels - 1 - level))
        before = (probe <= len(ordered)) & (entry(ordered, probe - 1) < query)
        return jnp.where(before, probe, count)

    return _loops.repeat(levels, halve, jnp.int32(0))


def _by_doubling(vectors: jax.Array, runs: jax.Array, reach: jax.Array) -> jax.Array:
    """Sums from each place to the end of its run, which is at most `reach` places away."""
    places = jnp.arange(runs.size, dtype=jnp.int32)

    def double(level: jax.Array, vectors: jax.Array) -> jax.Array:
        gap = 1 << level
        same = (gap < runs.size - places) & (get(runs, places + gap) == runs)
        return jnp.where(same[:, None], vectors + get(vectors, places + gap), vectors)

    return lax.fori_loop(jnp.int32(0), 32 - lax.clz(reach), double, vectors)
