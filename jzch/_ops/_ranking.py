"""Ranks a whole table's rows by its eviction policy, for when it shrinks."""

import numpy as np
import numpy.typing as npt

from jzch._base._format import MAX_CREDIT, Policy
from jzch._storage._policies import Eviction

_Words = npt.NDArray[np.uint32]


def sort_keys(
    eviction: Eviction | None, stamps: _Words, counts: _Words, clock: int
) -> tuple[npt.NDArray[np.generic], ...]:
    """Returns the keys with which `np.lexsort` puts the rows to forget first."""
    policy = Policy.LRU if eviction is None else eviction._policy
    if policy == Policy.ADAPTIVE:
        # Unequal quotients differ by 1/240 or more, so float64 orders them exactly.
        return counts, (stamps.astype(np.float64) - clock) / counts.clip(1, MAX_CREDIT)
    return (stamps, counts) if policy == Policy.LFU else (counts, stamps)
