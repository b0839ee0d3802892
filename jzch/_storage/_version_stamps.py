"""Detects a cache that is stale because a later `tier.fetch` has changed its store.

The digests of caches are hashes, which have no order, so each store records its latest ones here.
"""

import weakref
from typing import Any

import jax
import numpy as np

from jzch._base._checks import is_concrete
from jzch._base._format import Head
from jzch._storage._cache_mark import is_mark
from jzch._storage._table import Table

VersionStamps = set[tuple[int, int]]  # The key and the digest of each of some shards.

_LATEST: "weakref.WeakKeyDictionary[Any, VersionStamps]" = weakref.WeakKeyDictionary()


def note(store: object, stamps: VersionStamps) -> None:
    """Records the store's latest stamps, which are kept for as long as the store lives."""
    _LATEST[store] = stamps


def check_not_behind(table: Table, current: object, subject: str) -> None:
    """Raises if `current` is its store's latest cache and `table` is an older one.

    Under `jit` the stamps cannot be read, so nothing is checked.
    """
    if not (old := _stamps_of(current)) or not (new := _stamps_of(table)):
        return
    latest = {stamp for stamps in [*_LATEST.values()] for stamp in stamps}
    if min(old)[0] == min(new)[0] and old <= latest and not new <= latest:
        raise ValueError(
            f"{subject} was taken before the last tier.fetch, so it does not fit the store. Fetch "
            "first, and then take, change and put it back."
        )


def _stamps_of(table: object) -> VersionStamps:
    """Returns the stamps of this process's shards of a cache, or none if they cannot be read."""
    if not (isinstance(table, Table) and is_mark(table.sketch) and is_concrete(table)):
        return set()
    if not isinstance(table.heads, jax.Array) or table.heads.is_deleted():
        return set()
    heads = (np.array(shard.data)[0].tolist() for shard in table.heads.addressable_shards)
    return {(head[Head.TIER], head[Head.DIGEST]) for head in heads}
