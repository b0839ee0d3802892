"""Hand-written JAX: a gather, and a scatter-add that touches only the batch's rows, in place."""

from typing import Any

import jax
import jax.numpy as jnp
from harness.workloads import EPS, LEARNING_RATE, Workload

from contenders.dense_table import DenseTable, look_up


@jax.jit(donate_argnums=(0, 1, 2))
def update(
    weights: jax.Array, sums: jax.Array, leaders: jax.Array, bags: jax.Array, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    rows = bags.ravel()
    places = jnp.arange(len(rows))
    # Adagrad needs each row's whole gradient. It is summed at one of the row's places in the batch,
    # chosen through an array as long as the table, because XLA's sort is slow on a CPU.
    leaders = leaders.at[rows].set(places)
    leader = leaders[rows]
    grads = jax.ops.segment_sum(jnp.repeat(cotangent, bags.shape[1], axis=0), leader, len(rows))
    targets = jnp.where(leader == places, rows, len(weights))  # The other places write nothing.
    sums = sums.at[targets].add(jnp.square(grads).mean(axis=1), mode="drop")
    rates = -LEARNING_RATE / (jnp.sqrt(sums[rows]) + EPS)
    return weights.at[targets].add(rates[:, None] * grads, mode="drop"), sums, leaders


class Contender(DenseTable):
    packages = ("jax",)

    def prepare(self, workload: Workload) -> None:
        super().prepare(workload)
        self._state = [jnp.zeros(len(self.weights), dtype) for dtype in (jnp.float32, jnp.int32)]

    def step(self, batch: int) -> Any:
        # In one program XLA may copy the table, since the update does not depend on the lookup.
        output = look_up(self.weights, self.batches[batch]).block_until_ready()
        done = update(self.weights, *self._state, self.batches[batch], self.cotangent)
        self.weights, *self._state = jax.block_until_ready(done)
        return output
