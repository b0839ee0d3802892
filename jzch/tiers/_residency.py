"""Chooses the rows that leave a cache: those that were fetched longest ago."""

from typing import Any

import numpy as np
import numpy.typing as npt

_FREE = np.iinfo(np.uint32).max
_CANDIDATES = 8  # For each victim, as in csrc/common/eviction.h.


class Residency:
    """When each row of one shard was last fetched. Losing it costs only hit rate.

    Attributes:
        digest: Of the shard that it describes.
    """

    def __init__(self, in_use: npt.NDArray[np.bool_], digest: int) -> None:
        self.digest = digest
        self._flat = np.zeros(in_use.size + 1, np.uint32)  # The last takes the writes to no row.
        self._times: npt.NDArray[np.uint32] = self._flat[:-1].reshape(in_use.shape)
        self._times[~in_use] = _FREE
        self._now = self._hand = 0
        self._filled: Any = []

    def begin(self, rows: npt.NDArray[np.int32]) -> None:
        """Starts a fetch that needs these rows. Negative ones are ignored."""
        self._flat[np.asarray(self._filled, np.intp)], self._filled = self._now, []
        self._now += 1
        self._flat[np.maximum(rows, -1, dtype=np.intp)] = self._now

    def victims(self, wanted: npt.NDArray[np.int64]) -> npt.NDArray[np.int64] | None:
        """So many rows of each segment, or None if this fetch needs too many of them itself."""
        segments, rows = np.flatnonzero(wanted > 0), self._times.shape[1]
        wanted, most = wanted[segments], int(wanted.max())
        if most <= 0:
            return segments
        width = min(rows, max(_CANDIDATES * most, 64))
        while True:
            end = self._hand + width
            parts = (
                self._times[segments, self._hand : end],
                self._times[segments, : max(end - rows, 0)],
            )
            window = np.concatenate(parts, axis=1)
            spare = np.count_nonzero(window < self._now, axis=1)
            if width == rows or (spare >= _CANDIDATES // 2 * wanted).all():
                break
            width = min(rows, 2 * width)
        if (spare < wanted).any():
            return None
        ranks = window.astype(np.int64) << 31 | np.arange(width)
        ranks.partition(most - 1, axis=1)
        places = (np.sort(ranks[:, :most], axis=1) & (2**31 - 1)) + self._hand
        self._hand = end % rows
        return (segments[:, None] * rows + places % rows)[np.arange(most) < wanted[:, None]]

    def finish(self, rows: Any, digest: int) -> None:
        """Notes the rows that the fetch filled, among -1s. It does not wait for them."""
        self._filled, self.digest = rows, digest
