"""Chooses the rows that leave a cache: those that were fetched longest ago."""

from typing import Any

import numpy as np
import numpy.typing as npt

from jzch._storage._heads import Words
from jzch.ffi import _fetch
from jzch.ffi._fetch import Places

_FREE = np.iinfo(np.uint32).max
_NO_ROWS = np.zeros(0, np.int32)


class Residency:
    """When each row of one shard was last fetched. Losing these times only lowers the hit rate.

    Attributes:
        digest: The digest of the shard that the times describe.
    """

    def __init__(self, in_use: npt.NDArray[np.bool_], digest: int) -> None:
        self.digest = digest
        self._times = np.zeros(in_use.shape, np.uint32)
        self._times[~in_use] = _FREE
        self._now = self._hand = 0
        self._filled: Any = _NO_ROWS

    def begin(self, rows: Places) -> None:
        """Starts a fetch that needs these rows. Negative ones are ignored."""
        _fetch.touch_rows(self._times, self._filled, self._now)
        self._filled = _NO_ROWS
        self._now += 1
        _fetch.touch_rows(self._times, rows, self._now)

    def victims(self, heads: Words, segments: npt.NDArray[np.int32]) -> Places | None:
        """Chooses the rows to free for incoming ids, given the segment of each.

        Returns None if there are too few rows that the current fetch does not need.
        """
        rows, hand = _fetch.choose_victims(self._times, heads, segments, self._now, self._hand)
        if hand < 0:
            return None
        self._hand = hand
        return rows

    def finish(self, rows: Any, digest: int) -> None:
        """Notes the rows that the fetch filled, padded with -1, without waiting for the device."""
        self._filled, self.digest = rows, digest
