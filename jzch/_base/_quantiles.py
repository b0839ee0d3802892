"""Finds exact quantiles of more numbers than fit in memory, by reading them a few times.

This is a radix selection. Each pass counts the values of the next few bits, among the numbers whose
higher bits are those of a wanted one, and so learns these bits of every wanted number.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Keys = npt.NDArray[np.int64]
Floats = npt.NDArray[np.float64]

_BITS = 32
_MOST_COUNTERS = 1 << 20  # For each column. Only a very large result takes more.


def keys_of(groups: Any, codes: npt.NDArray[np.uint32]) -> Keys:
    """Joins each number's group and its code. Codes must be in the same order as their numbers."""
    return np.asarray(groups, np.int64) << _BITS | codes


def quantiles_of(
    read: Callable[[], Iterable[Mapping[str, Keys]]],
    decoders: Mapping[str, Callable[[npt.NDArray[np.uint32]], Any]],
    fractions: Sequence[float],
    groups: int,
    size: int,
) -> dict[str, Floats]:
    """Returns each column's quantiles as [groups, fractions], as `np.quantile` interpolates them.

    A group without numbers gives NaN.

    Args:
        read: Gives the same blocks at every call. A block has some keys of each column.
        decoders: For each column, a function that turns codes back into numbers.
        size: About how many numbers a column has. It affects only the time and the memory.
    """
    counters = min(size, _MOST_COUNTERS) // (2 * groups * len(fractions))
    step = min(max(counters.bit_length() - 1, 4), 16)
    searches = {name: _Search(groups, np.array(fractions)) for name in decoders}
    for unknown in range(_BITS, 0, -step):
        for search in searches.values():
            search.start(unknown, min(step, unknown))
        for block in read():
            for name, search in searches.items():
                search.count(block[name])
        for search in searches.values():
            search.narrow()
    return {name: search.result(decoders[name]) for name, search in searches.items()}


class _Search:
    """Finds the two keys on either side of each quantile of each group, in one column."""

    def __init__(self, groups: int, fractions: Floats) -> None:
        self._fractions = fractions
        # [2, groups, fractions]: the bits of each wanted key that are known so far.
        self._prefixes = np.tile(np.arange(groups, dtype=np.int64)[:, None], (2, 1, len(fractions)))

    def start(self, unknown: int, bits: int) -> None:
        """Starts a pass that finds the highest `bits` of the `unknown` bits."""
        self._unknown, self._bits, self._distinct = unknown, bits, np.unique(self._prefixes)
        self._counts = np.zeros(len(self._distinct) << bits, np.int64)

    def count(self, keys: Keys) -> None:
        prefixes = keys >> self._unknown
        at = np.searchsorted(self._distinct[:-1], prefixes)
        wanted = self._distinct[at] == prefixes
        digits = keys[wanted] >> (self._unknown - self._bits) & (1 << self._bits) - 1
        np.add.at(self._counts, at[wanted] << self._bits | digits, 1)

    def narrow(self) -> None:
        before = np.concatenate([[0], self._counts.cumsum()])
        if self._unknown == _BITS:  # The first pass has counted every key of each group.
            self._sizes = np.diff(before[:: 1 << self._bits])[:, None]
            positions = np.maximum(self._sizes - 1, 0) * self._fractions
            self._weights = positions % 1
            # The rank of each wanted key, among the keys that have its prefix.
            self._ranks = np.array([np.floor(positions), np.ceil(positions)], np.int64)
        first = np.searchsorted(self._distinct, self._prefixes) << self._bits
        ranks = before[first] + self._ranks
        at = np.searchsorted(before, ranks, side="right") - 1
        self._ranks = ranks - before[at]
        self._prefixes = self._prefixes << self._bits | (at - first) * (self._sizes > 0)

    def result(self, decode: Callable[[npt.NDArray[np.uint32]], Any]) -> Floats:
        low, high = np.asarray(decode(self._prefixes.astype(np.uint32)), np.float64)
        with np.errstate(invalid="ignore"):  # They may be infinite.
            between = np.where(low == high, low, low + (high - low) * self._weights)
        return np.where(self._sizes > 0, between, np.nan)
