"""What the plain JAX contenders share: an array with a row for each id.

Their ids are mapped to rows beforehand, for free. So they do less than jzch, and unlike with the
hashing trick no two ids share a row, which lets their outputs be checked.
"""

import jax
import jax.numpy as jnp
import numpy as np
from harness.contender import Base
from harness.workloads import Floats, Integers, Tables, Workload, checked, in_parts, vectors_of


@jax.jit(donate_argnums=0)
def _set_rows(weights: jax.Array, rows: Integers, vectors: Floats) -> jax.Array:
    return weights.at[rows].set(vectors)


@jax.jit
def look_up(weights: jax.Array, rows: jax.Array) -> jax.Array:
    """Sum the vectors of [bags, bag_size] rows.

    XLA fuses a gather for each column into one loop. `weights[rows].sum(1)` is slower, because it
    writes every vector out first.
    """
    return sum(weights.at[column].get(mode="promise_in_bounds") for column in rows.T)


class DenseTable(Base):
    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        (capacity,), (resident,) = tables.capacities, tables.resident
        self.weights = jnp.zeros((capacity, tables.features))
        self._assign(resident)

    def prepare(self, workload: Workload) -> None:
        numbers = workload.batches(self.tables)[0]
        self._assign(checked(numbers))
        self.batches = [jnp.asarray(n.reshape(workload.bags, -1).astype(np.int32)) for n in numbers]
        self.cotangent = jnp.asarray(workload.cotangent(self.tables))

    def _assign(self, numbers: range | Integers) -> None:
        size = min(2**17, len(self.weights))
        for part in in_parts(numbers, size):
            rows = np.resize(part, size)  # With repeats, one compiled program serves every part.
            vectors = vectors_of(rows, self.tables.features)
            self.weights = _set_rows(self.weights, rows, vectors).block_until_ready()
