"""What jzch's cases in the GPU benchmark share: ids, a loop of steps, and checks of the tables."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jzch
from gpu.workload import LEARNING_RATE, Rows, Workload, vectors

# What a case returns, to be timed. It takes the number of the call, from 0, and does not wait.
Call = Callable[[int], Any]


def keys_of(rows: Rows) -> Rows:
    """An odd factor spreads the rows over the 64-bit ids, and keeps them distinct."""
    return rows.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)


def ids_of(rows: Rows) -> jzch.Ids:
    return jzch.ids(keys_of(rows))


@jax.jit(static_argnums=(1, 2))
def _first_vectors(digits: Any, count: int, dtype: str) -> jax.Array:
    return vectors(digits, jnp.arange(count)).astype(dtype)


def cotangent_of(work: Workload) -> jax.Array:
    return _first_vectors(work.cotangent_digits, work.model.examples, work.model.output_dtype)


class Trainer:
    """Takes `step(tx, params, state, batch, cotangent)` over the batches in turn, and in place."""

    def __init__(
        self, work: Workload, step: Any, params: Any, batches: Sequence[Any], **jit: Any
    ) -> None:
        tx = getattr(jzch.optim, str(work.model.rule))(LEARNING_RATE)
        self.step = jax.jit(partial(step, tx), donate_argnums=(0, 1), **jit)
        self.params, self.state = params, tx.init(params)
        self.batches, self.cotangent = jax.device_put(batches), cotangent_of(work)

    def __call__(self, number: int) -> jax.Array:
        batch = self.batches[number % len(self.batches)]
        self.params, self.state, output = self.step(self.params, self.state, batch, self.cotangent)
        return output


def _total(params: Any, count: str) -> int:
    return sum(stats[count] for stats in jzch.stats({"params": params}).values())


def check_held(params: Any, count: int) -> None:
    np.testing.assert_equal(_total(params, "size"), count, "ids held")


def check_no_fault(call: Call) -> None:
    """After a fault a CUDA kernel skips its updates, which would make them look fast."""
    if hasattr(call, "params"):
        np.testing.assert_equal(_total(call.params, "dropped"), 0, "ids dropped")
