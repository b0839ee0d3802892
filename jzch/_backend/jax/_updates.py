"""Applies an optimizer's rule to rows that their ids already have."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jzch._backend.jax._blocks import BlockIndices, BlockSizes, get, in_steps, largest, once
from jzch._backend.jax._hash import U64, stream
from jzch._backend.jax._vectors import gathered, rounded, rounding_noise, widened, writable
from jzch._base import _moves
from jzch._base._contract import Control, Mover, TableAndState
from jzch._base._format import CHUNK
from jzch._base._rules import PerRow, Rule

_Changing = tuple[jax.Array, jax.Array | None]
# The `stream` purpose of a user's rule. Initial vectors, rounding and admission use the upper
# words 0 to 2.
_SEEDS = U64.of(3 << 32)


def update_rows(
    stored: TableAndState,
    rule: Rule | PerRow,
    control: Control,
    segments: jax.Array,
    rows: jax.Array,
    hashes: U64,
    gradients: Callable[[Any, int], jax.Array],
    sizes: BlockSizes,
    native: Mover | None = None,
    fresh: jax.Array | None = None,
) -> TableAndState:
    """Applies a rule to the row of each distinct id, a block of ids at a time.

    `rows` has each id's row within its segment, or a negative number to skip the id.
    `gradients(first, size)` returns the gradients of `size` consecutive ids. The state of a `fresh`
    row starts from zeros.
    """
    mover, width, given = native or _moves, stored.arrays.features, stored.arrays.weights

    # Each block's sums have a spare row for each chunk of the batch.
    size = min(len(rows), max(sizes.rows(width), len(rows) // CHUNK))

    def update(start: jax.Array, carry: _Changing) -> _Changing:
        weights, state = carry
        block = BlockIndices.between(start, end, size, len(rows))
        block = block.where(block.of(rows) >= 0)
        segment, row = once((jnp.where(block.live, block.of(segments), -1), block.of(rows)))
        words = (
            jnp.zeros((size, 0), jnp.uint32) if state is None else mover.take(state, segment, row)
        )
        vectors, words = once((mover.take(weights, segment, row), words))
        if fresh is not None:
            words = jnp.where(block.of(fresh)[:, None], 0, words)
        vectors = widened(vectors)
        if sizes.on_cpu and not native:
            # XLA never repeats a gather, so this one keeps the steps before it in one kernel.
            vectors = get(gathered(vectors, row, sizes), jnp.arange(size, dtype=jnp.int32))
        operands = [vectors, gradients(block.first, size), words]
        if isinstance(rule, PerRow):
            operands.append(stream(block.of(hashes), _SEEDS, [0, 1]))
        vectors, words = rule.apply(control, *operands)
        if weights.dtype != jnp.float32:
            noise = rounding_noise(block.of(hashes), jnp.uint32(control.step), width)
            vectors = rounded(vectors, weights.dtype, noise)
        state = None if state is None else mover.put(state, segment, row, words)
        return mover.put(weights, segment, row, vectors), state

    end = largest(jnp.where(rows >= 0, jnp.arange(1, len(rows) + 1, dtype=jnp.int32), 0))
    start = (given if native else writable(given, sizes), stored.state.rows)
    weights, state = in_steps(0, end, size, update, start)
    return TableAndState(
        stored.arrays._replace(weights=weights.view(given.dtype)), stored.state._replace(rows=state)
    )
