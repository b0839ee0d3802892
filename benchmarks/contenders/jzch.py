"""jzch, used as a training program uses it: it makes the bags, and runs a jitted, donated step."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import resident
from harness.contender import Base
from harness.workloads import (
    EPS,
    LEARNING_RATE,
    Integers,
    Tables,
    Workload,
    checked,
    ids_of,
    in_parts,
    vectors_of,
)

import jzch

# optax puts its eps under the root, so the two Adagrads agree only without one.
RULES = {
    "rowwise_adagrad": lambda: jzch.optim.rowwise_adagrad(LEARNING_RATE, eps=EPS),
    "adagrad": lambda: jzch.optim.adagrad(LEARNING_RATE, eps=1e-30),
    "shared": lambda: jzch.optim.adagrad(LEARNING_RATE, eps=1e-30, shared=True),
    "per_row": lambda: jzch.optim.per_row(optax.adagrad(LEARNING_RATE, 0.0, eps=0.0)),
}
TX = RULES[os.environ.get("BENCHMARK_RULE", "rowwise_adagrad")]()
insert = jax.jit(jzch.insert, donate_argnums=0)
lookup = jax.jit(jzch.lookup)  # This sums bags, and gives one vector for each plain id.


@jax.jit(donate_argnums=(0, 1))
def train(table: jzch.Table, state: Any, batch: Any, cotangent: jax.Array) -> Any:
    def loss(table: jzch.Table) -> tuple[jax.Array, jax.Array]:
        output = jzch.lookup(table, batch)
        return jnp.vdot(output, cotangent), output

    (_, output), grads = jzch.value_and_grad(loss, has_aux=True)(table)
    updates, state = TX.update(grads, state, table)
    return optax.apply_updates(table, updates), state, output


class Contender(Base):
    packages = ("jax", "jaxlib")

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        (capacity,), (numbers,) = tables.capacities, tables.resident
        jax.devices()
        self._idle = resident.now()
        # The one peer that evicts does so by LRU, so both keep about the same ids.
        self._table = jzch.Table.create(capacity, tables.features, eviction=jzch.evict.lru())
        self._assign(numbers)
        if (held := jzch.stats(self._table).size) != len(numbers):
            raise RuntimeError(f"The table holds {held} of {len(numbers)} ids.")

    def versions(self) -> str:
        return f"{super().versions()}, jzch in {Path(jzch.__file__).parents[1].name}"

    def prepare(self, workload: Workload) -> None:
        numbers = workload.batches(self.tables)[0]
        self._assign(checked(numbers))
        self._state = TX.init(self._table)
        self._load(workload, numbers)

    def _load(self, workload: Workload, numbers: Integers) -> None:
        self._trains = workload.train
        lengths = np.full(workload.bags, workload.bag_size)
        self._make = partial(jzch.bags, lengths=lengths) if workload.pooled else jzch.ids
        self._batches = list(ids_of(numbers))
        if not workload.train:  # A lookup alone is timed on ids that are ready.
            self._batches = [jax.device_put(self._make(ids)) for ids in self._batches]
        self._numbers = numbers if workload.new else None
        self._cotangent = jnp.asarray(workload.cotangent(self.tables))

    def step(self, batch: int) -> Any:
        if not self._trains:
            return lookup(self._table, self._batches[batch]).block_until_ready()
        outputs = train(self._table, self._state, self._make(self._batches[batch]), self._cotangent)
        self._table, self._state, output = jax.block_until_ready(outputs)
        return output

    def hit_rate(self, batch: int) -> float:
        assert self._numbers is not None
        return float((jzch.locate(self._table, jzch.ids(ids_of(self._numbers[batch]))) >= 0).mean())

    def evicted(self) -> int:
        return int(jzch.stats(self._table).evicted)

    def memory(self) -> dict[str, int]:
        """The "resident" bytes are the peak over some steps, less the table, batches and JAX."""
        held = (self._table, self._state)
        table, inputs = size_of(held), size_of((self._batches, self._cotangent))
        compiled = train.lower(*held, self._make(self._batches[0]), self._cotangent).compile()
        figures = {"table": table, "temporaries": compiled.memory_analysis().temp_size_in_bytes}
        if resident.forget_peak():
            for batch in range(4):
                self.step(batch)
            figures["resident"] = resident.peak() - self._idle - table - inputs
        return figures

    def _assign(self, numbers: range | Integers) -> None:
        size = min(2**17, self._table.capacity)
        for part in in_parts(numbers, size):
            part = np.resize(part, size)  # With repeats, one compiled program serves every part.
            vectors = vectors_of(part, self.tables.features)
            self._table = jax.block_until_ready(
                insert(self._table, jzch.ids(ids_of(part)), vectors)
            )


def size_of(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
