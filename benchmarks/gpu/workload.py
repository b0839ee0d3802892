"""What the GPU benchmark measures, its seeded data, and the bytes that each case must move."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.integer[Any]]
Vectors = NDArray[np.float32]

CASES = {
    "sgd": "lookup + SGD",
    "adam": "lookup + Adam",
    "locate": "locate",
    "lookup": "lookup",
    "padded": "padded bags",
    "features": "26 features",
    "turnover": "full, 10% new",
    "captured": "few ids, captured",
    "uncaptured": "few ids, uncaptured",
}


@dataclass(frozen=True)
class Workload:
    """Float32 steps on tables in which every id has a row. Ids are given as row numbers."""

    rows: int = 2**24
    features: int = 128
    ids: int = 2**20
    few_ids: int = 8192
    tables: int = 10  # Each tenth of a batch is drawn from its own tenth of the rows.
    zipf: float = 1.05
    batch_count: int = 16
    rounds: int = 7
    learning_rate: float = 0.05

    def ranks(self, rng: np.random.Generator, rows: int, shape: tuple[int, ...]) -> Rows:
        """Zipf draws from range(rows)."""
        cumulative = np.cumsum(np.arange(1.0, rows + 1) ** -self.zipf)
        return np.searchsorted(cumulative, rng.random(shape) * cumulative[-1])

    @cached_property
    def skewed(self) -> Rows:
        """The rows of each step, [batch_count, ids]. Popularity is unrelated to position."""
        rng, each = np.random.default_rng(0), self.rows // self.tables
        by_rank = rng.permutation(self.rows).astype(np.int32)
        ranks = self.ranks(rng, each, (self.batch_count, self.ids))
        return by_rank[np.arange(self.ids) * self.tables // self.ids * each + ranks]

    @cached_property
    def uniform(self) -> Rows:
        """The rows that `locate` looks for. They are uniform, so that the cache helps least."""
        shape = (self.batch_count, self.ids)
        return np.random.default_rng(1).integers(self.rows, size=shape, dtype=np.int32)

    @cached_property
    def cotangent(self) -> Vectors:
        shape = (self.ids, self.features)
        return np.random.default_rng(2).random(shape, dtype=np.float32) - np.float32(0.5)

    @cached_property
    def distinct(self) -> int:
        return len(np.unique(self.skewed[0]))

    def initial(self, rows: Any, cotangent: Any = None) -> Any:
        """The vectors that rows start from. Given a JAX `cotangent`, JAX computes them."""
        source = self.cotangent if cotangent is None else cotangent
        return source[rows % self.ids] + (rows // self.ids / 16)[:, None]

    def least_bytes(self) -> dict[str, int]:
        """Each input read once and each output written once, in the lookup and in the update."""
        ids, vector = 8 * self.ids, 4 * self.features
        batch, touched = self.ids * vector, self.distinct * vector
        lookup = ids + touched + batch
        sgd = lookup + ids + batch + 2 * touched
        # A distinct id costs `locate` a 64-byte bucket of the index and the row's 16-byte slot.
        locate = ids + 4 * self.ids + 80 * len(np.unique(self.uniform[0]))
        return {"lookup": lookup, "sgd": sgd, "adam": sgd + 4 * touched, "locate": locate}


FULL = Workload()
SMALL = Workload(rows=2**14, ids=2**12, few_ids=64, batch_count=4, rounds=2)
