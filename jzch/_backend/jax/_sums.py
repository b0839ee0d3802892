"""Sums of runs of vectors, such as a bag's or the gradients of one id, that always repeat."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jzch._backend.jax._blocks import Pace, Spots, at, get
from jzch._base import _loops
from jzch._base._format import CHUNK
from jzch._base._symbols import is_symbolic


class Sums:
    """The float32 sums of `count` runs. Call it for `size` of them, from the `first`.

    Args:
        terms: Gives the vectors at some places.
        runs: The sum that each place is for. It never falls.
        present: Whether a place has a term. Those that have none change no bit of a sum.
    """

    def __init__(
        self,
        terms: Callable[[Spots], jax.Array],
        runs: jax.Array,
        present: jax.Array,
        count: int,
        width: int,
        pace: Pace,
    ) -> None:
        self._terms, self._runs, self._present = terms, runs, present
        self._width, self._pace = width, pace
        places = jnp.arange(runs.size, dtype=jnp.int32)
        starts = at(jnp.full(count, runs.size, jnp.int32), present, runs).min(places)
        self._rank = places - get(starts, runs)
        self._at_once = not pace.on_cpu or is_symbolic(runs.size, count)
        if self._at_once:
            vectors = jnp.where(present[:, None], terms(Spots(places, present)), 0)
            totals = _by_doubling(vectors, runs, jnp.max(jnp.where(present, self._rank, 0)))
            self._whole = jnp.where((starts < runs.size)[:, None], get(totals, starts), 0)

    def __call__(self, first: Any, size: int) -> jax.Array:
        if self._at_once:
            return lax.dynamic_slice_in_dim(self._whole, first, size)
        # As the native kernels do, it sums a run's later chunks apart, and adds them to its first.
        runs, step = self._runs, min(len(self._runs), self._pace.rows(2 * self._width))
        start, stop = _loops.search(runs, jnp.stack([first, first + size]))
        chunks = len(runs) // CHUNK + 1

        def add(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            sums, owners = carry
            places = start + i * step + jnp.arange(step, dtype=jnp.int32)
            spots = Spots(places, (places < stop) & get(self._present, places))
            run, rank = get(runs, places) - first, spots.of(self._rank)
            later, chunk = spots.live & (rank >= CHUNK), (places - rank % CHUNK) // CHUNK
            sums = at(sums, spots.live, jnp.where(later, size + chunk, run)).add(self._terms(spots))
            return sums, at(owners, later, chunk).set(run)

        empty = (
            jnp.zeros((size + chunks, self._width), jnp.float32),
            jnp.full(chunks, -1, jnp.int32),
        )
        sums, owners = lax.fori_loop(jnp.int32(0), (stop - start + step - 1) // step, add, empty)
        return at(sums[:size], owners >= 0, owners).add(sums[size:])


def _by_doubling(vectors: jax.Array, runs: jax.Array, reach: jax.Array) -> jax.Array:
    """Each place gets the sum from there to the end of its run, which is `reach` away at most."""
    places = jnp.arange(runs.size, dtype=jnp.int32)

    def double(level: jax.Array, vectors: jax.Array) -> jax.Array:
        gap = 1 << level
        same = (gap < runs.size - places) & (get(runs, places + gap) == runs)
        return jnp.where(same[:, None], vectors + get(vectors, places + gap), vectors)

    return lax.fori_loop(jnp.int32(0), 32 - lax.clz(reach), double, vectors)
