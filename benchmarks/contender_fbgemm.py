"""FBGEMM's CPU build: its zero-collision hash, then its table-batched embedding bags."""

from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from numpy.typing import NDArray
from workloads import Workload

VERSIONS = ", ".join(f"{name} {version(name)}" for name in ("fbgemm-gpu-cpu", "torch"))


class Contender:
    def __init__(self, workload: Workload) -> None:
        self.versions = VERSIONS
        self._table = Table(workload, workload.capacity, np.ones(len(workload.resident), bool))
        self._batches = [torch.from_numpy(ids) for ids in workload.batches()]
        self._offsets = torch.arange(workload.bags + 1) * workload.bag_size

    def step(self, batch: int) -> Any:
        return self._table.step(self._batches[batch], self._offsets)


class Table:
    """An index and its embedding bags, filled with those resident ids that `owned` marks."""

    def __init__(self, workload: Workload, capacity: int, owned: NDArray[np.bool_]) -> None:
        # The index holds whole 64-bit ids. With 32 bits it would let different ids share a row.
        self._index = torch.full((capacity, 1), -1, dtype=torch.int64)
        ids = workload.resident[owned]
        rows = self._fill_index(ids)
        if not np.array_equal(self._rows(torch.from_numpy(ids), disable_fallback=True), rows):
            raise RuntimeError("FBGEMM does not find every id in the row that it was given.")

        self._bags = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(capacity, workload.features, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
            optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=workload.learning_rate,
            eps=workload.eps,
            pooling_mode=tbe.PoolingMode.SUM,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,  # The hash only gives valid rows.
            device="cpu",
        )
        (weights,) = self._bags.split_embedding_weights()
        for part, vectors in workload.starting_vectors():
            mine = torch.from_numpy(workload.resident[part][owned[part]])
            weights[self._rows(mine)] = torch.from_numpy(vectors[owned[part]])
        self._cotangent = torch.from_numpy(workload.cotangent())

    def step(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        pooled = self._bags(self._rows(ids), offsets)
        pooled.backward(self._cotangent)
        return pooled.detach()

    def _rows(self, ids: torch.Tensor, disable_fallback: bool = False) -> torch.Tensor:
        rows, _ = torch.ops.fbgemm.zero_collision_hash(
            ids,
            self._index,
            self._max_probe,
            circular_probe=True,
            readonly=True,
            disable_fallback=disable_fallback,
        )
        return rows

    def _fill_index(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Place the ids by linear probing, which FBGEMM does only on a GPU. Return their rows."""
        self._max_probe = 1
        rows: NDArray[np.int64] = self._rows(torch.from_numpy(ids)).numpy()  # A miss: first slot.
        slots = self._index.numpy()[:, 0]
        waiting = np.arange(len(ids))
        while True:
            claims = waiting[slots[rows[waiting]] == -1]
            slots[rows[claims]] = ids[claims]  # Of several claims on a slot, one stays.
            waiting = waiting[slots[rows[waiting]] != ids[waiting]]
            if not len(waiting):
                return rows
            rows[waiting] = (rows[waiting] + 1) % len(slots)
            self._max_probe += 1  # A hit stops early, so a limit that reaches every id is free.
