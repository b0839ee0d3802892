"""The seeded data of a case of the GPU benchmark. Ids are given as row numbers."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu.models import CASES, Model, Table

Rows = NDArray[np.integer[Any]]

LEARNING_RATE = 0.05
BATCHES = 4
BLOCK = 2**20  # One table is filled this many rows at a time.
PROFILED_CALLS = 4
BYTES = {"float32": 4, "bfloat16": 2}
PRIME = 2654435761
BASE = 512


class Batch(NamedTuple):
    rows: list[Rows]  # For each table, the entries of its bags in order.
    lengths: Rows  # [tables, examples]


def vectors(digits: Any, numbers: Any) -> Any:
    """A vector for each number below 2**27: the sum of a random one for each of its three digits.

    NumPy, JAX and torch all compute it, so no large array goes to the device. The elements are
    multiples of 1/256 below 1/2, which bfloat16 holds exactly, and float32 sums exactly.
    """
    high, middle, low = numbers // BASE**2, numbers // BASE % BASE, numbers % BASE
    return digits[high] + digits[BASE + middle] + digits[2 * BASE + low]


@dataclass(frozen=True)
class Workload:
    """The first process that needs a model's batches leaves them in `folder`, for the others."""

    model: Model
    folder: Path
    rounds: int = 5
    calls: int = 16  # The calls in one round.

    @classmethod
    def of(cls, case: str, small: bool, folder: Path) -> "Workload":
        return cls(CASES[case].shrunk(), folder, 2, 2) if small else cls(CASES[case], folder)

    @property
    def timed_calls(self) -> int:
        """The number of calls in all the rounds, including the first, which warms up."""
        return (1 + self.rounds) * self.calls

    @cached_property
    def columns(self) -> list[slice]:
        """Each table's place in an output, or a cotangent, of shape [examples, sum of widths]."""
        ends = np.cumsum([0, *(table.width for table in self.model.tables)])
        return [slice(*pair) for pair in pairwise(ends.tolist())]

    @cached_property
    def initial_digits(self) -> NDArray[np.float32]:
        """The digits from which `vectors` makes initial rows. Each table uses its own columns."""
        return self._digits(seed=1)

    @cached_property
    def cotangent_digits(self) -> NDArray[np.float32]:
        """The digits from which `vectors` makes each example's cotangent."""
        return self._digits(seed=2)

    def _digits(self, seed: int) -> NDArray[np.float32]:
        shape = 3 * BASE, self.columns[-1].stop
        return np.random.default_rng(seed).integers(-42, 43, shape, np.int8) / np.float32(256)

    @cached_property
    def batches(self) -> list[Batch]:
        model = self.model
        drawn_from = model.tables, model.examples, model.jagged, model.zipf, model.parts
        path = self.folder / f"{hashlib.sha256(repr(drawn_from).encode()).hexdigest()}.npz"
        if not path.exists():
            with ThreadPoolExecutor() as pool:
                rows, lengths = zip(*pool.map(self._draw, range(len(model.tables))), strict=True)
            np.savez(path, rows=np.hstack(rows), lengths=np.stack(lengths, 1))
        ends = np.cumsum([model.examples * table.length for table in model.tables])
        with np.load(path) as saved:
            pairs = zip(saved["rows"], saved["lengths"], strict=True)
            return [Batch(np.split(rows, ends[:-1]), lengths) for rows, lengths in pairs]

    def _draw(self, index: int) -> tuple[Rows, Rows]:
        """One table's rows and lengths in every batch."""
        model, table, rng = self.model, self.model.tables[index], np.random.default_rng([0, index])
        entries, part = model.examples * table.length, table.rows // model.parts
        ranks = np.searchsorted(_zipf_cdf(part, model.zipf), rng.random((BATCHES, entries)))
        ranks += np.arange(entries) * model.parts // entries * part
        # A prime factor permutes the rows, so that the popular ones are far apart.
        rows = (ranks * PRIME + rng.integers(table.rows)) % table.rows
        lengths = np.full((BATCHES, model.examples), table.length)
        if model.jagged:
            lengths = rng.multinomial(entries, rng.dirichlet(np.ones(model.examples), BATCHES))
        return rows.astype(np.int32), lengths.astype(np.int32)

    def least_bytes(self, case: str) -> int:
        """The bytes moved if a lookup and an update read each input and write each output once."""
        tables = zip(self.model.tables, self.batches[0].rows, strict=True)
        return sum(sum(self._traffic(case, table, rows)) for table, rows in tables)

    def _traffic(self, case: str, table: Table, rows: Rows) -> Iterator[int]:
        model, ids = self.model, 8 * len(rows)
        distinct = 1 + int(np.count_nonzero(np.diff(np.sort(rows))))
        if case == "locate":  # A distinct id costs a 64-byte bucket and its row's 16-byte slot.
            yield ids + 4 * len(rows) + 80 * distinct
            return
        if case.startswith("top_k"):  # Each row's vector and its slot.
            yield table.rows * (table.width * BYTES[model.table_dtype] + 16)
            return
        if case == "freeze":  # Every slot and vector is read, and an int8 record written.
            yield table.rows * (16 + 4 * table.width + 16 + table.width)
            return
        if case == "refresh":  # Every slot and vector is hashed, and every int8 record copied.
            yield table.rows * (16 + 4 * table.width + 2 * (16 + table.width))
            return
        touched = distinct * table.width * BYTES[model.table_dtype]
        output = model.examples * table.width * BYTES[model.output_dtype]
        yield ids + touched + output
        if model.rule:
            state = {"sgd": 0, "rowwise_adagrad": 1, "adam": 2 * table.width}[model.rule]
            yield ids + output + 2 * (touched + 4 * state * distinct)


@cache
def _zipf_cdf(rows: int, exponent: float) -> NDArray[np.float64]:
    cumulative = np.cumsum(np.arange(1.0, rows + 1) ** -exponent)
    return cumulative / cumulative[-1]
