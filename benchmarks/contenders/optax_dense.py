"""A dense table with optax, as with `nnx.Embed`: its gradient and update are as large as it is."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from harness.workloads import EPS, LEARNING_RATE, Workload

from contenders.dense_table import DenseTable, look_up


def scale_by_row(grads: jax.Array, sums: jax.Array, params: Any = None) -> tuple[Any, Any]:
    sums += jnp.square(grads).mean(axis=1, keepdims=True)
    return grads / (jnp.sqrt(sums) + EPS), sums


# optax has no row-wise Adagrad. Its Adagrad would read and write a state as large as the table.
TX = optax.chain(
    optax.GradientTransformation(lambda weights: jnp.zeros((len(weights), 1)), scale_by_row),
    optax.scale_by_learning_rate(LEARNING_RATE),
)


@jax.jit(donate_argnums=(0, 1))
def update(weights: jax.Array, state: Any, rows: jax.Array, cotangent: jax.Array) -> Any:
    grads = jax.grad(lambda weights: jnp.vdot(weights[rows].sum(axis=1), cotangent))(weights)
    updates, state = TX.update(grads, state, weights)
    return optax.apply_updates(weights, updates), state


class Contender(DenseTable):
    packages = ("jax", "optax")

    def prepare(self, workload: Workload) -> None:
        super().prepare(workload)
        self._state = TX.init(self.weights)

    def step(self, batch: int) -> Any:
        # In one program XLA may copy the table, since the update does not depend on the lookup.
        output = look_up(self.weights, self.batches[batch]).block_until_ready()
        done = update(self.weights, self._state, self.batches[batch], self.cotangent)
        self.weights, self._state = jax.block_until_ready(done)
        return output
