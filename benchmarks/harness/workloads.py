"""Tables, the traffic on them, and its seeded data. Every peer imports it, so it needs only NumPy.

Ids are numbered. An id and its starting vector are functions of that number, so that no contender
holds a second copy of its table.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]

LEARNING_RATE, EPS = 0.05, 1e-8
LEAST, STEP = -(2.0**-4), 2.0**-11  # The starting vectors' least element, and their spacing.
CHECKED = (0, 1, 0, 2, 0)  # Batch 0 comes again, to show what was learned.
POPULAR = 3  # In a stream of new ids, this batch has only ids that no policy would evict.


@dataclass(frozen=True)
class Tables:
    """Float32 tables and their optimizer. Workloads on equal Tables share their set-up."""

    capacities: tuple[int, ...] = (2**22,)
    widths: tuple[int, ...] = (64,)
    load: float = 0.75
    rule: str = "rowwise_adagrad"  # Or, for a collection, "sgd".

    def __str__(self) -> str:
        count, total = len(self.capacities), sum(self.capacities)
        size = f"capacity {total:,}" if count == 1 else f"{count} tables, {total:,} rows in all"
        return f"{size}, width {_span(self.widths)}, float32, {self.load:.0%} full, {self.rule}"

    @property
    def features(self) -> int:
        """The width of the only table."""
        (width,) = self.widths
        return width

    def small(self) -> "Tables":
        return replace(self, capacities=tuple(max(c // 256, min(c, 64)) for c in self.capacities))

    @property
    def resident(self) -> list[range]:
        """The numbers of the ids that fill each table."""
        sizes = (int(capacity * self.load) for capacity in self.capacities)
        return list(itertools.starmap(range, itertools.pairwise(np.cumsum([0, *sizes]).tolist())))


@dataclass(frozen=True)
class Workload:
    """One step is a lookup in each table, sum pooling and an update."""

    zipf: float  # The id of rank r is drawn in proportion to r ** -zipf, so 0 is uniform.
    bags: int = 8192
    bag_sizes: tuple[int, ...] = (16,)  # For each table. With 1, each id gives a vector.
    jagged: bool = False  # The sizes are then means.
    among: int | None = None  # Only so many of a table's ids are drawn.
    train: bool = True  # Otherwise a step is the lookup alone.
    new: float = 0.0  # The share of each batch that is ids never seen before.
    batch_count: int = 16

    def __str__(self) -> str:
        law = f"Zipf {self.zipf:g}" if self.zipf else "uniform"
        law += f" among {self.among}" if self.among else ""
        bags = f"{'jagged ' * self.jagged}bags of {_span(self.bag_sizes)} ids"
        batch = f"{self.bags:,} {bags}" if self.pooled else f"batch {self.bags:,}"
        new = f", {self.new:.0%} new" if self.new else ""
        pooling = "summed" if self.pooled else "unpooled"
        work = "lookup and update" if self.train else "lookup alone"
        return f"{batch}, {law}{new}, {pooling}; {work}"

    def small(self) -> "Workload":
        return replace(self, bags=self.bags // 32) if self.bags >= 1024 else self

    @property
    def pooled(self) -> bool:
        return max(self.bag_sizes) > 1

    @property
    def bag_size(self) -> int:
        """The bag size of the only table."""
        (size,) = self.bag_sizes
        return size

    def batches(self, tables: Tables) -> list[Integers]:
        """Return each table's numbers, as [batch_count, entries].

        Popularity is unrelated to the order of insertion. New ids start after the batch POPULAR.
        """
        rng, unused, drawn = np.random.default_rng(2), tables.resident[-1].stop, []
        for resident, bag_size in zip(tables.resident, self.bag_sizes, strict=True):
            size = self.bags * bag_size
            by_rank = resident.start + rng.permutation(len(resident))[: self.among]
            mass = np.cumsum(np.arange(1.0, len(by_rank) + 1) ** -self.zipf)
            numbers = by_rank[
                np.searchsorted(mass, rng.random((self.batch_count, size)) * mass[-1])
            ]
            if self.new:
                numbers[POPULAR], count = rng.choice(by_rank[:32], size), round(size * self.new)
                for row in numbers[POPULAR + 1 :]:
                    row[rng.choice(size, count, replace=False)] = np.arange(unused, unused + count)
                    unused += count
            drawn.append(numbers)
        return drawn

    def lengths(self) -> Integers:
        """Return the sizes of the bags, as [tables, bags]. They are the same in every batch."""
        if not self.jagged:
            return np.repeat(self.bag_sizes, self.bags).reshape(-1, self.bags)
        rng = np.random.default_rng(4)
        shares = rng.dirichlet(np.ones(self.bags), len(self.bag_sizes))
        return rng.multinomial(np.multiply(self.bag_sizes, self.bags), shares)

    def cotangent(self, tables: Tables) -> Floats:
        """Return the gradient of the output, [bags, sum of widths]."""
        shape = (self.bags, sum(tables.widths))
        return np.random.default_rng(3).random(shape, dtype=np.float32) - np.float32(0.5)


def _span(sizes: tuple[int, ...]) -> str:
    return " to ".join(map(str, sorted({min(sizes), max(sizes)})))


def ids_of(numbers: Integers) -> Integers:
    """Return 63-bit ids that look random. Each operation can be undone, so they are distinct."""
    bits = numbers.astype(np.uint64) + np.uint64(1)
    for odd in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        bits *= np.uint64(odd)
        bits &= np.uint64(2**63 - 1)
        bits ^= bits >> np.uint64(31)
    return bits.view(np.int64)


def vectors_of(numbers: Integers, features: int) -> Floats:
    """Return the ids' starting vectors."""
    return _palette(features).take(numbers % len(_palette(features)), axis=0)


@functools.cache
def _palette(features: int) -> Floats:
    """Each row has both ends of one grid, so that int8 holds it exactly."""
    codes = np.random.default_rng(1).integers(256, size=(8191, features))
    codes[:, :2] = 0, 255
    return (codes * STEP + LEAST).astype(np.float32)


def checked(batches: Integers) -> Integers:
    """Return the distinct numbers whose vectors the contenders are compared on."""
    return np.unique(batches[: max(CHECKED) + 1])


def in_parts(numbers: range | Integers, size: int = 2**17) -> Iterator[Integers]:
    """Yield the numbers in parts, whose vectors take little memory."""
    for start in range(0, len(numbers), size):
        part = numbers[start : start + size]
        yield np.arange(part.start, part.stop) if isinstance(part, range) else part
