"""Eviction policies: which ids a full table forgets to make room for new ones.

Time advances by one at each update or insert, unless the caller passes a clock, as in
`tx.update(grads, state, params, now=event_time)`. A lookup alone does not count as use, and no
policy evicts an id that is in the current update.
"""

from jzch._base import _clock
from jzch._base._format import Policy
from jzch._storage._policies import Eviction

__all__ = ["Eviction", "adaptive", "lfu", "lru", "ttl"]


def adaptive() -> Eviction:
    """Forgets the ids with the highest `idle time / min(count, 16)`. This is the default.

    An id's count is the number of updates that have touched its row, and is taken as at least 1. So
    an id that keeps coming back may stay idle for up to 16 times as long as one that was seen once,
    and an id that has gone for good is still evicted in the end. Among equal quotients, the lower
    count goes first. The order does not depend on the unit of time.

    Examples:
        Id 7 is trained often, so it outlasts the newer id 0, which was only inserted.

        >>> table = jzch.Table.create(100, 2, eviction=jzch.evict.adaptive())
        >>> tx = jzch.optim.sgd(0.5)
        >>> opt_state = tx.init(table)
        >>> for _ in range(16):
        ...     grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        ...     updates, opt_state = tx.update(grad, opt_state, table)
        ...     table = optax.apply_updates(table, updates)
        >>> for batch in 10 * np.arange(1_000).reshape(50, 20):
        ...     table = jzch.insert(table, jzch.ids(batch), np.ones((20, 2)))
        >>> print(jzch.locate(table, jzch.ids([7, 0])) >= 0)
        [ True False]
    """
    return Eviction(Policy.ADAPTIVE)


def lru() -> Eviction:
    """Forgets the ids that were updated longest ago.

    Examples:
        >>> table = jzch.Table.create(100, 2, eviction=jzch.evict.lru())
        >>> for batch in np.arange(1_000).reshape(50, 20):
        ...     table = jzch.insert(table, jzch.ids(batch), np.ones((20, 2)))
        >>> print(jzch.locate(table, jzch.ids([0, 999])) >= 0)
        [False  True]
    """
    return Eviction(Policy.LRU)


def lfu(half_life: int | None = None) -> Eviction:
    """Forgets the ids that the fewest updates have touched. Among equal counts, the oldest goes.

    Args:
        half_life: If given, an id's count halves in this much time, so that ids which were once
            popular can be evicted.

    Examples:
        Id 7 is trained once, so it outlasts newer ids that were inserted but never trained.

        >>> table = jzch.Table.create(100, 2, eviction=jzch.evict.lfu())
        >>> tx = jzch.optim.sgd(0.5)
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        >>> table = optax.apply_updates(table, tx.update(grad, tx.init(table), table)[0])
        >>> for batch in np.arange(1_000).reshape(50, 20):
        ...     table = jzch.insert(table, jzch.ids(batch), np.ones((20, 2)))
        >>> print(jzch.locate(table, jzch.ids([7, 8])) >= 0)
        [ True False]
    """
    period = 0 if half_life is None else _clock.integer_time("half_life", half_life, 1)
    return Eviction(Policy.LFU, period)


def ttl(age: int) -> Eviction:
    """Like `lru`, but only rows that have been idle for `age` may be evicted.

    If too few rows are idle, new ids are dropped. Idle rows stay until their room is needed. To
    remove them sooner, use `jzch.prune`.

    Args:
        age: The idle time, as a number of updates and inserts, or in the units of `now`.

    Examples:
        Each id is idle for an hour before its row is needed, so none is dropped.

        >>> table = jzch.Table.create(100, 2, eviction=jzch.evict.ttl(3_600))
        >>> for hour, batch in enumerate(np.arange(1_000).reshape(50, 20)):
        ...     table = jzch.insert(table, jzch.ids(batch), np.ones((20, 2)), now=3_600 * hour)
        >>> stats = jzch.stats(table)
        >>> stats.inserted, stats.dropped
        (1000, 0)
    """
    return Eviction(Policy.TTL, _clock.integer_time("age", age, 1))
