"""What the GPU benchmark measures, its seeded data, and the bytes that each case must move."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Workload:
    """Unpooled float32 steps on a table in which every id has a row. Ids are given as rows."""

    rows: int = 2**24
    features: int = 128
    ids: int = 2**20
    tables: int = 10  # Each tenth of a batch is drawn from its own tenth of the rows.
    zipf: float = 1.05
    batch_count: int = 16
    learning_rate: float = 0.05

    @cached_property
    def skewed(self) -> NDArray[np.int32]:
        """The rows of each step, [batch_count, ids]. Popularity is unrelated to position."""
        rng, each = np.random.default_rng(0), self.rows // self.tables
        by_rank = rng.permutation(self.rows).astype(np.int32)
        cumulative = np.cumsum(np.arange(1.0, each + 1) ** -self.zipf)
        ranks = np.searchsorted(
            cumulative, rng.random((self.batch_count, self.ids)) * cumulative[-1]
        )
        return by_rank[np.arange(self.ids) * self.tables // self.ids * each + ranks]

    @cached_property
    def uniform(self) -> NDArray[np.int32]:
        """The rows that `locate` looks for. They are uniform, so that the cache helps least."""
        shape = (self.batch_count, self.ids)
        return np.random.default_rng(1).integers(self.rows, size=shape, dtype=np.int32)

    @cached_property
    def cotangent(self) -> NDArray[np.float32]:
        shape = (self.ids, self.features)
        return np.random.default_rng(2).random(shape, dtype=np.float32) - np.float32(0.5)

    @cached_property
    def distinct(self) -> int:
        return len(np.unique(self.skewed[0]))

    def least_bytes(self) -> dict[str, int]:
        """Each input read once and each output written once, in the lookup and in the update."""
        ids, vector = 8 * self.ids, 4 * self.features
        batch, touched = self.ids * vector, self.distinct * vector
        lookup = ids + touched + batch
        sgd = lookup + ids + batch + 2 * touched
        # A distinct id costs `locate` a 64-byte bucket of the index and the row's 16-byte slot.
        locate = ids + 4 * self.ids + 80 * len(np.unique(self.uniform[0]))
        return {"lookup": lookup, "sgd": sgd, "adam": sgd + 4 * touched, "locate": locate}

    def check_sgd(self, before: NDArray[np.float32], after: NDArray[np.float32]) -> None:
        """Compares with NumPy some of the first batch's vectors, before and after a step on it."""
        rows = self.skewed[0]
        for entry in range(0, self.ids, self.ids // 32):
            gradient = self.cotangent[rows == rows[entry]].sum(0, dtype=np.float64)
            expected = before[entry] - self.learning_rate * gradient
            np.testing.assert_allclose(after[entry], expected, rtol=1e-3, atol=1e-3)


FULL = Workload()
SMALL = Workload(rows=2**14, ids=2**10)
