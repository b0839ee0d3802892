"""Eviction policies: which ids a full table forgets to make room for new ones.

Time advances by one at each update or insert, unless the caller passes a clock, as in
`tx.update(grads, state, params, now=event_time)`. A lookup alone does not count as use, and no
policy takes a row that the current update names.
"""

from jzch._base import _checks
from jzch._base._format import MAX_TIME, Policy
from jzch._storage._policies import Eviction

__all__ = ["Eviction", "lfu", "lru", "ttl"]


def lru() -> Eviction:
    """Forget the ids that were updated longest ago."""
    return Eviction(Policy.LRU)


def lfu(half_life: int | None = None) -> Eviction:
    """Forget the ids that the fewest updates have touched, and the older of equals.

    Args:
        half_life: If given, a touch counts half as much after this much time, so that ids which
            were once popular can leave.
    """
    period = 0 if half_life is None else _checks.whole("half_life", half_life, 1, MAX_TIME)
    return Eviction(Policy.LFU, period)


def ttl(age: int) -> Eviction:
    """Like `lru`, but only rows that have been idle for `age` may be taken.

    If there are too few, new ids are dropped. Idle rows stay until their room is needed; to remove
    them sooner, use `jzch.prune`.
    """
    return Eviction(Policy.TTL, _checks.whole("age", age, 1, MAX_TIME))
