"""This machine's floor: floor.cc gathers and scatters the same rows, on huge pages and all cores.

It is handed each id's row, and the ids already partitioned among its threads. Neither is timed.
"""

import ctypes
import mmap
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from harness.contender import Base
from harness.workloads import Floats, Integers, Tables, Workload, checked, in_parts, vectors_of

SOURCE = Path(__file__).resolve().with_name("floor.cc")
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def build(features: int) -> ctypes.CDLL:
    library = SOURCE.parents[2] / "build" / f"floor{features}.so"
    library.parent.mkdir(exist_ok=True)
    flags = ["-std=c++17", "-O3", "-march=native", "-shared", "-fPIC", "-pthread"]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    subprocess.run([*compiler, *flags, f"-DWIDTH={features}", SOURCE, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def call(function: Any, *arguments: Any) -> None:
    function(
        *(
            ctypes.c_int64(a) if isinstance(a, int) else ctypes.c_void_p(a.ctypes.data)
            for a in arguments
        )
    )


def on_huge_pages(rows: int, features: int) -> Floats:
    memory = mmap.mmap(-1, rows * features * 4, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.float32).reshape(rows, features)


def partition(rows: Integers, bag_size: int) -> tuple[Any, Any, Any]:
    """Return the rows, bags and starts of Scatter. The threads get about equally many entries."""
    _, distinct, counts = np.unique(rows, return_inverse=True, return_counts=True)
    threads = np.empty_like(counts)
    threads[np.argsort(counts)] = np.arange(len(counts)) % THREADS
    order = np.argsort(threads[distinct], kind="stable")
    starts = np.searchsorted(threads[distinct][order], np.arange(THREADS + 1))
    return rows[order].astype(np.int32), (order // bag_size).astype(np.int32), starts


class Contender(Base):
    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        (capacity,), (resident,) = tables.capacities, tables.resident
        self._kernels = build(tables.features)
        self._table = on_huge_pages(capacity, tables.features)
        self._assign(resident)

    def versions(self) -> str:
        return f"C++, {THREADS} threads"

    def prepare(self, workload: Workload) -> None:
        numbers = workload.batches(self.tables)[0]
        self._workload, self._rows = workload, numbers.astype(np.int32)
        self._output = on_huge_pages(workload.bags, self.tables.features)
        if workload.train:
            self._partitioned = [partition(rows, workload.bag_size) for rows in numbers]
            self._values = on_huge_pages(workload.bags, self.tables.features)
            self._values[:] = workload.cotangent(self.tables)
            self._check_scatter()
        self._assign(checked(numbers))

    def step(self, batch: int) -> Any:
        shape = (self._workload.bags, self._workload.bag_size)
        call(self._kernels.Gather, THREADS, self._table, self._rows[batch], *shape, self._output)
        if self._workload.train:
            call(
                self._kernels.Scatter, THREADS, self._table, *self._partitioned[batch], self._values
            )
        return self._output

    def _check_scatter(self) -> None:
        rows, distinct = np.unique(self._rows[0], return_inverse=True)
        self._table[rows] = 0
        self.step(0)
        terms = np.repeat(self._values, self._workload.bag_size, axis=0)
        wanted = np.stack([np.bincount(distinct, column) for column in terms.T], axis=1)
        np.testing.assert_allclose(self._table[rows], wanted, rtol=0, atol=1e-2)

    def _assign(self, numbers: range | Integers) -> None:
        for part in in_parts(numbers):
            self._table[part] = vectors_of(part, self.tables.features)
