"""Applies an optimizer's rule to rows that their ids already have."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jzch._backend.jax._blocks import Pace, Spots, get, once
from jzch._backend.jax._hash import Wide, stream
from jzch._backend.jax._vectors import rounded, rounding_noise, widened, writable
from jzch._base import _moves
from jzch._base._contract import Control, Held, Mover
from jzch._base._format import CHUNK
from jzch._base._rules import PerRow, Rule

_Changing = tuple[jax.Array, jax.Array | None]
_SEEDS = Wide.of(3 << 32)  # Initial vectors, rounding and admission have the upper words 0 to 2.


def update_rows(
    held: Held,
    rule: Rule | PerRow,
    control: Control,
    segments: jax.Array,
    rows: jax.Array,
    hashes: Wide,
    gradients: Callable[[jax.Array, int], jax.Array],
    pace: Pace,
    native: Mover | None = None,
) -> Held:
    """Each distinct id has a row within its segment, or a negative one and is left out.

    `gradients(first, size)` gives those of a run of the ids.
    """
    mover, width, given = native or _moves, held.arrays.features, held.arrays.weights

    # Each block's sums have a spare row for each chunk of the batch.
    size = min(len(rows), max(pace.rows(width), len(rows) // CHUNK))

    def update(i: jax.Array, carry: _Changing) -> _Changing:
        weights, state = carry
        first = jnp.minimum(
            i * size, len(rows) - size
        )  # The last block may overlap the one before.
        places = first + jnp.arange(size, dtype=jnp.int32)
        spots = Spots(places, (places >= i * size) & (get(rows, places) >= 0))
        segment, row = once((jnp.where(spots.live, spots.of(segments), -1), spots.of(rows)))
        words = (
            jnp.zeros((size, 0), jnp.uint32) if state is None else mover.take(state, segment, row)
        )
        vectors, words = once((mover.take(weights, segment, row), words))
        operands = [widened(vectors), gradients(first, size), words]
        if isinstance(rule, PerRow):
            operands.append(stream(spots.of(hashes), _SEEDS, [0, 1]))
        vectors, words = rule.apply(control, *operands)
        if weights.dtype != jnp.float32:
            noise = rounding_noise(spots.of(hashes), jnp.uint32(control.step), width)
            vectors = rounded(vectors, weights.dtype, noise)
        state = None if state is None else mover.put(state, segment, row, words)
        return mover.put(weights, segment, row, vectors), state

    end = jnp.max(jnp.where(rows >= 0, jnp.arange(len(rows), dtype=jnp.int32), -1))
    start = (given if native else writable(given, pace), held.state.rows)
    weights, state = jax.lax.fori_loop(jnp.int32(0), end // size + 1, update, start)
    return Held(
        held.arrays._replace(weights=weights.view(given.dtype)), held.state._replace(rows=state)
    )
