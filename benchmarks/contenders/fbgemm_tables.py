"""FBGEMM's two parts on the CPU: its fused embedding bags, and its zero-collision hash."""

from collections.abc import Sequence

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from harness.workloads import EPS, LEARNING_RATE, Integers, Tables, ids_of, in_parts, vectors_of

PACKAGES = ("fbgemm-gpu-cpu", "torch")
RULES = {"rowwise_adagrad": tbe.OptimType.EXACT_ROWWISE_ADAGRAD, "sgd": tbe.OptimType.EXACT_SGD}


class Bags:
    """One table-batched module, which sums bags and applies the optimizer in its backward.

    Unpooled ids go as bags of one. PoolingMode.NONE gives the same vectors, but on the CPU its
    backward is slower.
    """

    def __init__(
        self, capacities: Sequence[int], widths: Sequence[int], rule: str = "rowwise_adagrad"
    ) -> None:
        where = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        self._module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(*sizes, *where) for sizes in zip(capacities, widths, strict=True)],
            optimizer=RULES[rule],
            learning_rate=LEARNING_RATE,
            eps=EPS,
            pooling_mode=tbe.PoolingMode.SUM,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,  # The hash only gives valid rows.
            device="cpu",
        )
        self.weights = self._module.split_embedding_weights()
        self.sums = [] if rule == "sgd" else [s for (s,) in self._module.split_optimizer_states()]
        module = self._module
        self._layout = (
            module.weights_host.detach(),
            module.weights_offsets,
            module.D_offsets,
            module.total_D,
            module.hash_size_cumsum,
        )
        self._forward = torch.ops.fbgemm.split_embedding_codegen_forward_cpu.default

    def train(
        self, rows: torch.Tensor, offsets: torch.Tensor, cotangent: torch.Tensor
    ) -> torch.Tensor:
        """Return [bags, sum of widths], and update the rows."""
        output = self._module(rows, offsets)
        output.backward(cotangent)
        return output.detach()

    def look_up(self, rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """Call the module's kernel directly. Its Python takes far longer than a small batch."""
        return self._forward(*self._layout, rows, offsets, 0, None, 0)  # Sum, unweighted, float32.


class Index:
    """The hash tables of several features in one array, so that one call serves them all."""

    def __init__(self, capacities: Sequence[int], numbers: Sequence[Integers]) -> None:
        # The slots hold all 64 bits of an id. With 32 bits, different ids could share a row.
        self._slots = torch.full((sum(capacities), 1), -1, dtype=torch.int64)
        self._parts = self._slots.split(list(capacities))
        self._hash = torch.ops.fbgemm.zero_collision_hash.default
        self._capacities, self._max_probe = torch.tensor(capacities), 1
        self._sizes = self._starts = None
        for table, ids in enumerate(map(ids_of, numbers)):
            rows = self._fill(table, ids)
            if not np.array_equal(self.find(table, ids), rows):
                raise RuntimeError("FBGEMM does not find every id in the row that it was given.")

    def expect(self, counts: Sequence[int]) -> None:
        """Prepare for batches with `counts` ids of each table. A single table needs nothing."""
        if len(self._parts) > 1:
            count = torch.tensor(counts)
            self._sizes = self._capacities.repeat_interleave(count)
            self._starts = (self._capacities.cumsum(0) - self._capacities).repeat_interleave(count)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the row of each id in its own table."""
        # The arguments go by position, which is faster: circular, no expiry, read-only.
        if self._starts is None:
            return self._hash(ids, self._slots, self._max_probe, True, -1, True)[0]
        found = self._hash(
            ids, self._slots, self._max_probe, True, -1, True, self._sizes, self._starts
        )
        return found[0].sub_(self._starts)

    def find(self, table: int, ids: Integers) -> Integers:
        """Return the rows of ids in one table, or -1."""
        return self._probe(table, ids, self._max_probe, disable_fallback=True)

    def _probe(self, table: int, ids: Integers, limit: int, **options: bool) -> Integers:
        query = (torch.from_numpy(ids), self._parts[table], limit)
        return self._hash(*query, circular_probe=True, readonly=True, **options)[0].numpy()

    def _fill(self, table: int, ids: Integers) -> Integers:
        """Place the ids by linear probing, which FBGEMM does only on a GPU. Return their rows."""
        rows = self._probe(table, ids, 1)  # A miss gives the first slot.
        slots = self._parts[table].numpy()[:, 0]
        waiting, probes = np.arange(len(ids)), 0
        while len(waiting):
            claims = waiting[slots[rows[waiting]] == -1]
            slots[rows[claims]] = ids[claims]  # Of several claims on a slot, one stays.
            waiting = waiting[slots[rows[waiting]] != ids[waiting]]
            rows[waiting] = (rows[waiting] + 1) % len(slots)
            probes += 1
        # A hit stops early, so a limit that reaches every id is free.
        self._max_probe = max(self._max_probe, probes)
        return rows


class HashedBags:
    """An index and its bags, with each table filled with the ids of the numbers given for it."""

    def __init__(self, tables: Tables, numbers: Sequence[Integers]) -> None:
        self.index = Index(tables.capacities, numbers)
        self.bags = Bags(tables.capacities, tables.widths, tables.rule)
        self.reset(numbers)

    def reset(self, numbers: Sequence[Integers]) -> None:
        """Give these ids of each table their starting vectors, and zero the optimizer's state."""
        for sums in self.bags.sums:
            sums.zero_()
        for table, weights in enumerate(self.bags.weights):
            for part in in_parts(numbers[table]):
                rows = self.index.find(table, ids_of(part))
                weights.numpy()[rows] = vectors_of(part, weights.shape[1])

    def train(
        self, ids: torch.Tensor, offsets: torch.Tensor, cotangent: torch.Tensor
    ) -> torch.Tensor:
        return self.bags.train(self.index.rows(ids), offsets, cotangent)

    def inputs(
        self, numbers: Sequence[Integers], lengths: Integers
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Return the ids of each batch and their offsets, from each table's numbers and lengths."""
        self.index.expect([own.shape[1] for own in numbers])
        batches = list(torch.from_numpy(ids_of(np.hstack(numbers))))
        return batches, torch.from_numpy(np.append(0, lengths.cumsum()))
