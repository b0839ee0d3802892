"""jzch with many tables: an EmbedCollection in one jitted step, with its parameters donated.

It is the Linen module, whose parameters are a plain tree. `nnx.jit` would walk the model on every
call. The ids of all the features come as one array, as they do for FBGEMM.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness.contender import Base
from harness.workloads import EPS, LEARNING_RATE, Floats, Workload, ids_of, vectors_of

import jzch

TX = jzch.optim.rowwise_adagrad(LEARNING_RATE, eps=EPS)


class Model:
    """A table and a feature for each capacity."""

    def __init__(self, capacities: Sequence[int], features: int) -> None:
        tables = {f"c{n:03}": jzch.TableConfig(size, features) for n, size in enumerate(capacities)}
        self.names = list(tables)
        self.embed = jzch.linen.EmbedCollection(tables)
        self.train = jax.jit(self._train, donate_argnums=(0, 1))

    def init(self) -> Any:
        return self.embed.init(jax.random.key(0), {self.names[0]: jzch.ids([0])})["params"]

    def _train(self, params: Any, state: Any, ids: jzch.Ids, cotangents: list[jax.Array]) -> Any:
        def loss(params: Any) -> tuple[Any, list[jax.Array]]:
            found = self.embed.apply({"params": params}, dict(zip(self.names, ids, strict=True)))
            outputs = [found[name] for name in self.names]
            return sum(map(jnp.vdot, outputs, cotangents)), outputs

        (_, outputs), grads = jzch.value_and_grad(loss, has_aux=True)(params)
        updates, state = TX.update(grads, state, params)
        return optax.apply_updates(params, updates), state, outputs


class Contender(Base):
    packages = ("jax", "jaxlib", "flax")

    def prepare(self, workload: Workload) -> None:
        self._model = model = Model(self.tables.capacities, self.tables.features)

        @jax.jit(donate_argnums=0)
        def fill(params: Any, contents: list[tuple[jzch.Ids, Floats]]) -> Any:
            for name, (ids, vectors) in zip(model.names, contents, strict=True):
                table = jzch.insert(model.embed.table(params, name), ids, vectors)
                params = model.embed.with_table(params, name, table)
            return params

        numbers = [np.arange(span.start, span.stop) for span in self.tables.resident]
        contents = [(jzch.ids(ids_of(n)), vectors_of(n, self.tables.features)) for n in numbers]
        self._params = fill(model.init(), contents)
        (stack,) = self._params.values()
        if (held := jzch.stats(stack).size) != (wanted := sum(map(len, numbers))):
            raise RuntimeError(f"The tables hold {held} of {wanted} ids.")
        self._state = TX.init(self._params)
        self._batches = list(ids_of(workload.batches(self.tables)))
        self._cotangents = [jnp.asarray(part) for part in workload.cotangent(self.tables)]

    def step(self, batch: int) -> Any:
        ids = jzch.ids(self._batches[batch])
        done = self._model.train(self._params, self._state, ids, self._cotangents)
        self._params, self._state, outputs = jax.block_until_ready(done)
        return outputs

    def as_array(self, output: Any) -> Floats:
        return np.stack(output)
