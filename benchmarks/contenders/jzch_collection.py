"""jzch with many tables: a `jzch.batch` of NumPy columns, and an EmbedCollection in a jitted step.

It is the Linen module, whose parameters are a plain tree. `nnx.jit` would walk the model on every
call.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness.contender import Base
from harness.workloads import (
    EPS,
    LEARNING_RATE,
    Floats,
    Integers,
    Tables,
    Workload,
    ids_of,
    vectors_of,
)

import jzch

RULES = {
    "rowwise_adagrad": jzch.optim.rowwise_adagrad(LEARNING_RATE, eps=EPS),
    "sgd": jzch.optim.sgd(LEARNING_RATE),
}


class Model:
    """A feature for each table."""

    def __init__(self, tables: Tables, workload: Workload) -> None:
        sizes = zip(tables.capacities, tables.widths, strict=True)
        configs = {f"c{n:03}": jzch.TableConfig(*each) for n, each in enumerate(sizes)}
        self.names, self.tx = list(configs), RULES[tables.rule]
        features = {name: jzch.Feature(name, "sum") for name in configs}
        self.embed = jzch.linen.EmbedCollection(configs, features)
        self.train = jax.jit(self._train, donate_argnums=(0, 1))
        self._shape = (-1,) if workload.jagged else (workload.bags, -1)
        self._lengths = self._by_name(workload.lengths()) if workload.jagged else None

    def init(self) -> Any:
        return self.embed.init(jax.random.key(0), {})["params"]

    def batch(self, ids: Sequence[Integers]) -> Any:
        return jzch.batch(self._by_name([own.reshape(self._shape) for own in ids]), self._lengths)

    def _by_name(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def _train(self, params: Any, state: Any, batch: Any, cotangent: jax.Array) -> Any:
        def loss(params: Any) -> tuple[jax.Array, jax.Array]:
            output: Any = self.embed.apply({"params": params}, batch, concatenate=True)
            return jnp.vdot(output, cotangent), output

        (_, output), grads = jzch.value_and_grad(loss, has_aux=True)(params)
        updates, state = self.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, output


class Contender(Base):
    packages = ("jax", "jaxlib", "flax")

    def prepare(self, workload: Workload) -> None:
        self._model = model = Model(self.tables, workload)

        @jax.jit(donate_argnums=0)
        def fill(params: Any, contents: list[tuple[jzch.Ids, Floats]]) -> Any:
            for name, (ids, vectors) in zip(model.names, contents, strict=True):
                table = jzch.insert(model.embed.table(params, name), ids, vectors)
                params = model.embed.with_table(params, name, table)
            return params

        numbers = [np.arange(span.start, span.stop) for span in self.tables.resident]
        pairs = zip(numbers, self.tables.widths, strict=True)
        contents = [(jzch.ids(ids_of(own)), vectors_of(own, width)) for own, width in pairs]
        self._params = fill(model.init(), contents)
        held = sum(jzch.stats(stack).size for stack in self._params.values())
        if held != (wanted := sum(map(len, numbers))):
            raise RuntimeError(f"The tables hold {held} of {wanted} ids.")
        self._state = model.tx.init(self._params)
        self._batches = list(zip(*map(ids_of, workload.batches(self.tables)), strict=True))
        self._cotangent = jnp.asarray(workload.cotangent(self.tables))

    def step(self, batch: int) -> Any:
        given = self._model.batch(self._batches[batch])
        done = self._model.train(self._params, self._state, given, self._cotangent)
        self._params, self._state, output = jax.block_until_ready(done)
        return output
