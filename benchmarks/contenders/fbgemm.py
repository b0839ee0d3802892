"""FBGEMM's CPU build: one call of its zero-collision hash, then its table-batched bags."""

import time
from typing import Any

import numpy as np
import torch
from harness.contender import Base
from harness.workloads import CHECKED, Tables, Workload, checked

from contenders.fbgemm_tables import PACKAGES, HashedBags

CORES = torch.get_num_threads()


class Contender(Base):
    packages = PACKAGES

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        numbers = [np.arange(span.start, span.stop) for span in tables.resident]
        self._table = HashedBags(tables, numbers)

    def versions(self) -> str:
        return f"{super().versions()}, set_num_threads({torch.get_num_threads()})"

    def prepare(self, workload: Workload) -> None:
        numbers = workload.batches(self.tables)
        self._batches, self._offsets = self._table.inputs(numbers, workload.lengths())
        self._cotangent = torch.from_numpy(workload.cotangent(self.tables))
        self._trains = workload.train
        # PyTorch's threads help with a few parts of a step, and on a busy machine they stall it.
        self._seconds_on(CORES)  # Warms the caches.
        trials = [(self._seconds_on(threads), threads) for threads in (1, CORES, CORES, 1)]
        torch.set_num_threads(min(trials)[1])
        self._table.reset(list(map(checked, numbers)))

    def step(self, batch: int) -> Any:
        if self._trains:
            return self._table.train(self._batches[batch], self._offsets, self._cotangent)
        return self._table.bags.look_up(self._table.index.rows(self._batches[batch]), self._offsets)

    def _seconds_on(self, threads: int) -> float:
        torch.set_num_threads(threads)
        seconds = []
        for batch in CHECKED:
            start = time.perf_counter()
            self.step(batch)
            seconds.append(time.perf_counter() - start)
        return float(np.median(seconds))
