"""FBGEMM's int8 inference table behind its read-only hash. Each core takes a share of the bags."""

from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe
from harness.workloads import LEAST, STEP, Floats, Tables, Workload, ids_of, in_parts, vectors_of

from contenders.fbgemm_sharded import SHARDS, THREADS, Sharded
from contenders.fbgemm_tables import Index


class Contender(Sharded):
    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        (capacity,), (span,) = tables.capacities, tables.resident
        self._index = Index([capacity], [np.arange(span.start, span.stop)])
        self._bags = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", capacity, tables.features, tbe.SparseType.INT8, tbe.EmbeddingLocation.HOST)],
            device="cpu",
            bounds_check_mode=tbe.BoundsCheckMode.NONE,  # The hash only gives valid rows.
            output_dtype=tbe.SparseType.FP32,
        )
        self._bags.initialize_weights()
        ((codes, grids),) = self._bags.split_embedding_weights()
        grids.numpy()[:] = np.array([STEP, LEAST], np.float16).view(np.uint8)
        for part in in_parts(span):
            steps = (vectors_of(part, tables.features) - LEAST) / STEP
            codes.numpy()[self._index.find(0, ids_of(part))] = steps.astype(np.uint8)

    def prepare(self, workload: Workload) -> None:
        batches = ids_of(workload.batches(self.tables)[0]).reshape(workload.batch_count, -1)
        shares = np.diff(np.linspace(0, workload.bags, SHARDS + 1, dtype=int)).tolist()
        sizes = [bags * workload.bag_size for bags in shares]
        self._batches = [torch.from_numpy(batch).split(sizes) for batch in batches]
        self._offsets = [torch.arange(bags + 1) * workload.bag_size for bags in shares]

    def step(self, batch: int) -> Any:
        return list(THREADS.map(self._look_up, self._batches[batch], self._offsets))

    def as_array(self, output: Any) -> Floats:
        return torch.cat(output).numpy()

    def _look_up(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return self._bags(self._index.rows(ids), offsets)
