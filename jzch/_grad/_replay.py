"""Replays the reads that a pipeline made a step earlier, in place of new reads."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jzch._base._contract import Batch
from jzch._inputs import _batch
from jzch._ops._read import Read


class Saved(NamedTuple):
    """The saved result of a read. If it is passed in place of a probe, the read is not run."""

    output: jax.Array
    batch: Any


def replay(saved: Sequence[Saved], batches: Sequence[Batch]) -> Read:
    pairs = zip(saved, batches, strict=True)
    outputs = [_constant_in(each.output, batch.scales) for each, batch in pairs]
    return Read(outputs, list(map(_batch.no_hints, batches)), jnp.zeros(2, jnp.uint32))


@jax.custom_jvp
def _constant_in(output: jax.Array, scales: jax.Array | None) -> jax.Array:
    return output


@functools.partial(_constant_in.defjvp, symbolic_zeros=True)
def _refuse_learned_weights(primals: Any, tangents: Any) -> tuple[Any, Any]:
    if tangents[1] is not None and not isinstance(tangents[1], SymbolicZero):
        raise TypeError(
            "A pipeline keeps only the sum of a bag, so it has no gradient for the bag's weights. "
            "Look the bags up with pooled=False, and sum their entries in the loss."
        )
    return primals[0], tangents[0]
