"""Eviction policies: which ids a full table forgets to make room for new ones."""

import dataclasses

__all__ = ["Eviction", "lru"]


@dataclasses.dataclass(frozen=True, repr=False)
class Eviction:
    """An eviction policy. Make one with `lru`."""

    _policy: int

    def __repr__(self) -> str:
        return "lru()"


def lru() -> Eviction:
    """Forget the ids that were updated longest ago. A lookup alone does not count as use."""
    return Eviction(1)
