"""FBGEMM split over a thread for each core, as its users split it over devices.

The published CPU build runs its embedding kernels on one core. One table is split by rows. Many
tables are placed whole on the threads, which needs no routing of ids and no sum of outputs.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
import torch
from harness.contender import Base
from harness.workloads import Floats, Integers, Tables, Workload, checked, ids_of

from contenders.fbgemm_tables import PACKAGES, HashedBags

SHARDS = torch.get_num_threads()
torch.set_num_threads(1)  # PyTorch's own threads would only take time from ours.
THREADS = ThreadPoolExecutor(SHARDS)


class Sharded(Base):
    packages = PACKAGES

    def versions(self) -> str:
        return f"{super().versions()}, {SHARDS} threads"


class ByRows(Sharded):
    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        (capacity,), (span,) = tables.capacities, tables.resident
        self._shards = [
            HashedBags(replace(tables, capacities=(capacity // SHARDS,)), [numbers])
            for numbers in self._partition(np.arange(span.start, span.stop))
        ]

    def prepare(self, workload: Workload) -> None:
        numbers = workload.batches(self.tables)[0]
        for shard, mine in zip(self._shards, self._partition(checked(numbers)), strict=True):
            shard.reset([mine])
        self._batches, self._pooled = ids_of(numbers), workload.pooled
        self._offsets = np.arange(workload.bags + 1) * workload.bag_size
        self._cotangent = torch.from_numpy(workload.cotangent(self.tables))
        self._output = torch.empty_like(self._cotangent)

    def step(self, batch: int) -> Any:
        work = (range(SHARDS), repeat(self._batches[batch]))
        if self._pooled:
            return reduce(torch.Tensor.add_, THREADS.map(self._pool, *work))
        list(THREADS.map(self._spread, *work))
        return self._output

    def _pool(self, shard: int, ids: Integers) -> torch.Tensor:
        """Train one shard on its own ids, and return its part of each bag's sum."""
        mine = self._owned(shard, ids)
        offsets = torch.from_numpy(np.searchsorted(mine, self._offsets))
        return self._shards[shard].train(torch.from_numpy(ids[mine]), offsets, self._cotangent)

    def _spread(self, shard: int, ids: Integers) -> None:
        """Train one shard on its own ids, and put their vectors in the output.

        This moves less memory than a sum of whole outputs that are mostly zeros.
        """
        mine = self._owned(shard, ids)
        offsets = torch.from_numpy(self._offsets[: len(mine) + 1])
        cotangent = self._cotangent.index_select(0, torch.from_numpy(mine))
        vectors = self._shards[shard].train(torch.from_numpy(ids[mine]), offsets, cotangent)
        self._output.numpy()[mine] = vectors.numpy()

    def _partition(self, numbers: Integers) -> list[Integers]:
        ids = ids_of(numbers)
        return [numbers[self._owned(shard, ids)] for shard in range(SHARDS)]

    @staticmethod
    def _owned(shard: int, ids: Integers) -> Integers:
        return np.flatnonzero(ids - ids // SHARDS * SHARDS == shard)  # NumPy's % is slower.


class ByTables(Sharded):
    def prepare(self, workload: Workload) -> None:
        tables, numbers, lengths = self.tables, workload.batches(self.tables), workload.lengths()
        columns = np.split(np.arange(sum(tables.widths)), np.cumsum(tables.widths)[:-1])
        self._shards, self._inputs, self._columns = [], [], []
        for hand in _even_hands(np.multiply(tables.widths, workload.bag_sizes)):
            capacities, widths = (
                tuple(each[i] for i in hand) for each in (tables.capacities, tables.widths)
            )
            held = [np.arange(tables.resident[i].start, tables.resident[i].stop) for i in hand]
            shard = HashedBags(replace(tables, capacities=capacities, widths=widths), held)
            own = np.concatenate([columns[i] for i in hand])
            cotangent = torch.from_numpy(workload.cotangent(tables).take(own, axis=1))
            self._shards.append(shard)
            self._columns.extend(own)
            self._inputs.append(
                (*shard.inputs([numbers[i] for i in hand], lengths[hand]), cotangent)
            )

    def step(self, batch: int) -> Any:
        return list(THREADS.map(self._train, range(len(self._shards)), repeat(batch)))

    def as_array(self, output: Any) -> Floats:
        return np.hstack(output)[:, np.argsort(self._columns)]

    def _train(self, shard: int, batch: int) -> torch.Tensor:
        batches, offsets, cotangent = self._inputs[shard]
        return self._shards[shard].train(batches[batch], offsets, cotangent)


def _even_hands(costs: Integers) -> list[list[int]]:
    """Assign each table, the costliest first, to the thread that has the least to do."""
    hands: list[list[int]] = [[] for _ in range(min(SHARDS, len(costs)))]
    for table in np.argsort(-costs, kind="stable").tolist():
        min(hands, key=lambda hand: costs[hand].sum()).append(table)
    return hands


def Contender(tables: Tables) -> Base:
    return ByRows(tables) if len(tables.capacities) == 1 else ByTables(tables)
