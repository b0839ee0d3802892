"""What worker.py asks of the class `Contender` in each `contenders/NAME.py`."""

import abc
from importlib.metadata import version
from typing import Any

import numpy as np

from harness.workloads import Floats, Tables, Workload


class Base(abc.ABC):
    """Holds filled tables, and runs one workload after another on them."""

    packages: tuple[str, ...] = ()

    def __init__(self, tables: Tables) -> None:
        self.tables = tables

    def versions(self) -> str:
        return ", ".join(f"{name} {version(name)}" for name in self.packages)

    @abc.abstractmethod
    def prepare(self, workload: Workload) -> None:
        """Load the batches, give the checked ids their starting vectors, and zero the optimizer."""

    @abc.abstractmethod
    def step(self, batch: int) -> Any:
        """Run one batch, wait until all is written, and return the output in any form."""

    def as_array(self, output: Any) -> Floats:
        """Return a step's output as [bags, sum of widths]. This is not timed."""
        return np.asarray(output).copy()

    def hit_rate(self, batch: int) -> float:
        """Return the share of the batch's ids, with repeats, that have a row of their own now."""
        raise NotImplementedError

    def evicted(self) -> int:
        """Return how many ids have lost their row."""
        raise NotImplementedError

    def memory(self) -> dict[str, int]:
        """Return figures in bytes, by name."""
        raise NotImplementedError
