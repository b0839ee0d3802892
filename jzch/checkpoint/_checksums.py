"""Checksums of an array, which is divided into a grid of cells with one checksum each.

No cell spans two saved shards, so each process computes the checksums of what it writes.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt
import xxhash

Box = tuple[slice, ...]


class Checksums(NamedTuple):
    """`cuts` has the cells' edges in each dimension, and `digests` an XXH3-64 for each cell."""

    dtype: str
    cuts: list[list[int]]
    digests: npt.NDArray[np.uint64]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(edges[-1] for edges in self.cuts)

    def around(self, box: Box) -> Box:
        """Returns the smallest box of complete cells that covers `box`."""
        return tuple(
            slice(e[bisect.bisect_right(e, s.start) - 1], e[bisect.bisect_left(e, s.stop)])
            for e, s in zip(self.cuts, box, strict=True)
        )

    def agree(self, box: Box, data: npt.NDArray[Any]) -> bool:
        """Whether `data` is what was saved in `box`, which must consist of complete cells."""
        return all(self.digests[cell] == digest for cell, digest in self._of(box, data))

    def _of(self, box: Box, data: npt.NDArray[Any]) -> Iterator[tuple[tuple[int, ...], int]]:
        pairs = list(zip(self.cuts, box, strict=True))
        spans = (
            range(bisect.bisect_left(e, s.start), bisect.bisect_left(e, s.stop)) for e, s in pairs
        )
        for cell in itertools.product(*spans):
            part = (
                slice(e[i] - s.start, e[i + 1] - s.start)
                for (e, s), i in zip(pairs, cell, strict=True)
            )
            yield cell, xxhash.xxh3_64_intdigest(np.ravel(data[tuple(part)]).view(np.uint8).data)

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"digests": self.digests.astype(">u8").tobytes().hex()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Checksums":
        digests = np.frombuffer(bytes.fromhex(fields["digests"]), ">u8").astype(np.uint64)
        return cls(fields["dtype"], fields["cuts"], digests.reshape(_grid(fields["cuts"])))


def sums_of(array: Any, by_segment: bool) -> Checksums:
    """Computes the checksums of the cells that this process writes, and leaves the others 0.

    Args:
        by_segment: Whether to cut the grid at every index of the first dimension, so that one
            segment can be checked without reading the others.
    """
    if isinstance(array, jax.Array):
        boxes = list(array.sharding.devices_indices_map(array.shape).values())
        own = [(each.index, each.data) for each in array.addressable_shards if not each.replica_id]
    else:
        array = np.asarray(array)
        boxes, own = [()], [((), array)] if jax.process_index() == 0 else []
    starts = zip(*([each.start for each in box_of(box, array.shape)] for box in boxes), strict=True)
    cuts = [sorted({*edges, size}) for edges, size in zip(starts, array.shape, strict=True)]
    if by_segment:
        cuts[0] = list(range(len(array) + 1))
    sums = Checksums(array.dtype.name, cuts, np.zeros(_grid(cuts), np.uint64))
    for index, data in own:
        for cell, digest in sums._of(box_of(index, array.shape), np.asarray(data)):
            sums.digests[cell] = digest
    return sums


def box_of(index: Any, shape: Sequence[int]) -> Box:
    """Turns `...`, a slice or a tuple of slices into a start and a stop for every dimension."""
    given = () if index is ... else index if isinstance(index, tuple) else (index,)
    slices = (*given, *[slice(None)] * (len(shape) - len(given)))
    return tuple(slice(*each.indices(n)[:2]) for each, n in zip(slices, shape, strict=True))


def _grid(cuts: list[list[int]]) -> list[int]:
    return [len(edges) - 1 for edges in cuts]
