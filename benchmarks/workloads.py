"""What is measured, and its seeded data. Every contender's environment imports this: NumPy only."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Workload:
    """One step is a lookup, sum pooling and row-wise Adagrad, in float32. Every id has a row."""

    zipf: float  # The id of rank r is drawn in proportion to r ** -zipf, so 0 is uniform.
    capacity: int = 2**22
    features: int = 64
    load: float = 0.75
    bags: int = 8192
    bag_size: int = 16
    batch_count: int = 16
    learning_rate: float = 0.05
    eps: float = 1e-8

    def __str__(self) -> str:
        return (
            f"capacity {self.capacity:,}, width {self.features}, float32, {self.load:.0%} full; "
            f"{self.bags:,} bags of {self.bag_size} ids; lookup, sum pooling, row-wise Adagrad"
        )

    def small(self) -> "Workload":
        """Return a version that shows in seconds whether the benchmark works."""
        return replace(self, capacity=self.capacity // 256, bags=self.bags // 32)

    @cached_property
    def resident(self) -> NDArray[np.int64]:
        """The distinct 63-bit ids that fill the table, in the order of insertion."""
        count = int(self.capacity * self.load)
        return np.random.default_rng(0).choice(2**63 - 1, count, replace=False)

    def starting_vectors(self) -> Iterator[tuple[slice, NDArray[np.float32]]]:
        """Yield parts of `resident` with their vectors, so that no second table is in memory."""
        rng, chunk = np.random.default_rng(1), 2**17
        for start in range(0, len(self.resident), chunk):
            part = slice(start, start + chunk)
            shape = (len(self.resident[part]), self.features)
            yield part, (rng.random(shape, dtype=np.float32) - np.float32(0.5)) * np.float32(0.1)

    def batches(self) -> NDArray[np.int64]:
        """Return ids as [batch_count, bags * bag_size]. Popularity is unrelated to insertion."""
        rng = np.random.default_rng(2)
        by_rank = rng.permutation(self.resident)
        cumulative = np.cumsum(np.arange(1.0, len(by_rank) + 1) ** -self.zipf)
        draws = rng.random((self.batch_count, self.bags * self.bag_size))
        return by_rank[np.searchsorted(cumulative, draws * cumulative[-1])]

    def cotangent(self) -> NDArray[np.float32]:
        """Return the gradient of the pooled output, [bags, features]."""
        shape = (self.bags, self.features)
        return np.random.default_rng(3).random(shape, dtype=np.float32) - np.float32(0.5)


class Contender(Protocol):
    """What a contender's module defines as `Contender(workload)`, with its table filled."""

    versions: str

    def step(self, batch: int) -> Any:
        """Train on one batch, wait until all is written, and return the pooled output."""


WORKLOADS = {"zipf": Workload(zipf=1.05), "uniform": Workload(zipf=0.0)}
