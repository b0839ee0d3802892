"""The settings of a table that are fixed when a step is traced."""

import dataclasses

from jzch.evict import Eviction


@dataclasses.dataclass(frozen=True)
class Spec:
    """Whatever decides where an id lives, or what it reads, is in the table's arrays instead.

    A checkpoint restores only arrays, so a static seed would put old rows under a new hash.
    """

    capacity: int
    segments: int
    eviction: Eviction | None
