"""jzch, used as a training program uses it: one jitted step with its table donated."""

from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import Workload

import jzch


class Contender:
    def __init__(self, workload: Workload) -> None:
        self.versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "jaxlib"))

        table = jzch.Table.create(workload.capacity, workload.features)
        insert = jax.jit(jzch.insert, donate_argnums=0)
        for part, vectors in workload.starting_vectors():
            table = insert(table, jzch.ids(workload.resident[part]), vectors)
        if (held := int(jzch.stats(table).size)) != len(workload.resident):
            raise RuntimeError(f"The table holds {held} of {len(workload.resident)} ids.")

        tx = jzch.optim.rowwise_adagrad(workload.learning_rate, eps=workload.eps)

        def loss(table: jzch.Table, bags: jzch.Bags, cotangent: jax.Array) -> tuple[Any, Any]:
            pooled = jzch.lookup(table, bags, combiner="sum")
            return jnp.vdot(pooled, cotangent), pooled

        def step(table: jzch.Table, state: Any, bags: jzch.Bags, cotangent: jax.Array) -> Any:
            (_, pooled), grads = jzch.value_and_grad(loss, has_aux=True)(table, bags, cotangent)
            updates, state = tx.update(grads, state, table)
            return optax.apply_updates(table, updates), state, pooled

        lengths = np.full(workload.bags, workload.bag_size)
        self._batches = [jax.device_put(jzch.bags(ids, lengths)) for ids in workload.batches()]
        self._cotangent = jnp.asarray(workload.cotangent())
        self._table, self._state = table, tx.init(table)
        self._step = jax.jit(step, donate_argnums=(0, 1))

    def step(self, batch: int) -> Any:
        outputs = self._step(self._table, self._state, self._batches[batch], self._cotangent)
        self._table, self._state, pooled = jax.block_until_ready(outputs)
        return pooled
