"""FBGEMM split over a thread for each core, as its users split it over devices.

The published CPU build runs its embedding kernels on one core. One table is split by rows. Many
tables are dealt out whole, which needs no routing of ids and no sum of outputs.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
import torch
from harness.contender import Base
from harness.workloads import Floats, Integers, Tables, Workload, checked, ids_of

from contenders.fbgemm_tables import PACKAGES, HashedBags, by_table, side_by_side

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
            HashedBags([capacity // SHARDS], tables.features, [numbers])
            for numbers in self._deal(np.arange(span.start, span.stop))
        ]

    def prepare(self, workload: Workload) -> None:
        numbers = workload.batches(self.tables)[:, 0]
        for shard, mine in zip(self._shards, self._deal(checked(numbers)), strict=True):
            shard.reset([mine])
        self._batches, self._pooled = ids_of(numbers), workload.pooled
        self._offsets = np.arange(workload.bags + 1) * workload.bag_size
        self._cotangent = side_by_side(workload.cotangent(self.tables))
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

    def _deal(self, numbers: Integers) -> list[Integers]:
        ids = ids_of(numbers)
        return [numbers[self._owned(shard, ids)] for shard in range(SHARDS)]

    @staticmethod
    def _owned(shard: int, ids: Integers) -> Integers:
        return np.flatnonzero(ids - ids // SHARDS * SHARDS == shard)  # NumPy's % is slower.


class ByTables(Sharded):
    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        count = len(tables.capacities)
        numbers = [np.arange(span.start, span.stop) for span in tables.resident]
        self._hands = [slice(first, None, SHARDS) for first in range(min(SHARDS, count))]
        self._shards = [
            HashedBags(tables.capacities[hand], tables.features, numbers[hand])
            for hand in self._hands
        ]

    def prepare(self, workload: Workload) -> None:
        numbers, cotangent = workload.batches(self.tables), workload.cotangent(self.tables)
        self._shape, self._inputs = cotangent.shape, []
        for shard, hand in zip(self._shards, self._hands, strict=True):
            mine = numbers[:, hand]
            _, count, size = mine.shape
            shard.reset([checked(mine[:, table]) for table in range(count)])
            shard.index.expect(size)
            batches = [torch.from_numpy(ids_of(batch).ravel()) for batch in mine]
            offsets = torch.arange(count * workload.bags + 1) * workload.bag_size
            self._inputs.append((batches, offsets, side_by_side(cotangent[hand])))

    def step(self, batch: int) -> Any:
        return list(THREADS.map(self._train, range(len(self._shards)), repeat(batch)))

    def as_array(self, output: Any) -> Floats:
        whole = np.empty(self._shape, np.float32)
        for hand, part in zip(self._hands, output, strict=True):
            whole[hand] = by_table(part, self.tables.features)
        return whole

    def _train(self, shard: int, batch: int) -> torch.Tensor:
        batches, offsets, cotangent = self._inputs[shard]
        return self._shards[shard].train(batches[batch], offsets, cotangent)


def Contender(tables: Tables) -> Base:
    return ByRows(tables) if len(tables.capacities) == 1 else ByTables(tables)
