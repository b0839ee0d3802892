"""FBGEMM with its rows split over a thread for each core, as its users split them over devices.

The published CPU build has no OpenMP, so a single table keeps only one core at work.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
import torch
from contender_fbgemm import VERSIONS, Table
from numpy.typing import NDArray
from workloads import Workload


class Contender:
    def __init__(self, workload: Workload) -> None:
        shards = torch.get_num_threads()
        torch.set_num_threads(1)  # PyTorch's own threads would only take time from ours.
        self.versions = f"{VERSIONS}, {shards} shards"
        owners = workload.resident % shards
        self._tables = [
            Table(workload, workload.capacity // shards, owners == shard) for shard in range(shards)
        ]
        self._batches = workload.batches()
        self._offsets = np.arange(workload.bags + 1) * workload.bag_size
        self._threads = ThreadPoolExecutor(shards)

    def step(self, batch: int) -> Any:
        shards = range(len(self._tables))
        return reduce(
            torch.add, self._threads.map(self._step, shards, repeat(self._batches[batch]))
        )

    def _step(self, shard: int, ids: NDArray[np.int64]) -> torch.Tensor:
        """Train one shard on its own ids, and return its part of each bag's sum."""
        shards = len(self._tables)
        mine = np.flatnonzero(ids - ids // shards * shards == shard)  # NumPy's % is slower.
        offsets = np.searchsorted(mine, self._offsets)
        return self._tables[shard].step(torch.from_numpy(ids[mine]), torch.from_numpy(offsets))
