"""TorchRec's MCHManagedCollisionModule, which evicts every 8 steps, and FBGEMM's fused table.

The two are called directly, without the collections that usually wrap them and add their own time.
The policy is LRU.
"""

from typing import Any

import numpy as np
import torch
from harness.contender import Base
from harness.workloads import Workload, ids_of, in_parts, vectors_of
from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule
from torchrec.sparse.jagged_tensor import JaggedTensor

from contenders.fbgemm_tables import PACKAGES, Bags

EVICTION_INTERVAL = 8


class Contender(Base):
    packages = ("torchrec", *PACKAGES)

    def prepare(self, workload: Workload) -> None:
        (capacity,), (resident,) = self.tables.capacities, self.tables.resident
        self._shared_row = capacity  # Every id without a row of its own gets this last one.
        self._index = MCHManagedCollisionModule(
            capacity + 1, torch.device("cpu"), LRU_EvictionPolicy(), EVICTION_INTERVAL
        )
        # The module starts full, as from a checkpoint: its ids in ascending order, and their rows.
        ids, rows = torch.from_numpy(ids_of(np.arange(len(resident)))).sort()
        saved = self._index.state_dict()
        saved["_mch_sorted_raw_ids"][: len(ids)] = ids
        saved["_mch_remapped_ids_mapping"][: len(ids)] = rows
        self._bags, self._evicted = Bags([capacity + 1], self.tables.widths), 0
        for part in in_parts(resident):
            self._bags.weights[0].numpy()[part] = vectors_of(part, self.tables.features)

        lengths = torch.full((workload.bags,), workload.bag_size)
        self._offsets = torch.arange(workload.bags + 1) * workload.bag_size
        self._batches = [
            {"ids": JaggedTensor(torch.from_numpy(ids), lengths=lengths, offsets=self._offsets)}
            for ids in map(ids_of, workload.batches(self.tables)[0])
        ]
        self._cotangent = torch.from_numpy(workload.cotangent(self.tables))

    def step(self, batch: int) -> Any:
        rows = self._index(self._batches[batch])["ids"].values()
        if (evicted := self._index.evict()) is not None:
            # A row starts afresh for its new id, as in TorchRec's sharded collection and in jzch.
            fresh = torch.empty(len(evicted), self.tables.features).uniform_(-0.01, 0.01)
            self._bags.weights[0][evicted] = fresh
            self._bags.sums[0][evicted] = 0
            self._evicted += len(evicted)
        return self._bags.train(rows, self._offsets, self._cotangent)

    def hit_rate(self, batch: int) -> float:
        rows = self._index.remap(self._batches[batch])["ids"].values()
        return float((rows != self._shared_row).float().mean())

    def evicted(self) -> int:
        return self._evicted
