"""A store's notes about its tables, which keep it from being used with the wrong cache.

A shard's digest changes whenever ids enter the shard, and is kept both in its heads and in these
notes. The previous digest is accepted too until the fetch has ended. That is safe because a fetch
writes the store before the cache, and writes only copies of rows that the older cache still holds.
"""

import contextlib
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from jzch._base import _hosts, _rules
from jzch._storage import _version_stamps
from jzch.tiers._cache import Cache, Shard
from jzch.tiers._programs import NO_STORE
from jzch.tiers._record import Block
from jzch.tiers._store import Change, Keys, Store

NO_KEYS = Keys(np.zeros(0, np.uint64), np.zeros(0, np.uint32))

_RESTORE = "Restore a checkpoint with jzch.checkpoint.restore(path, like, tier=tier)"


class Entry(NamedTuple):
    """One table in a store.

    Attributes:
        space: The store's space for the first shard's records. Later shards use the next spaces.
        size: The size of a record, in bytes.
        rule, optimizer: As in `Cache`, for the optimizer whose state is in the records.
        digests: For each shard, its latest digest and then any previous one. The list is empty if
            another process holds the shard.
    """

    key: int
    name: str
    space: int
    size: int
    rule: int
    optimizer: int
    digests: list[list[int]]

    @property
    def spaces(self) -> range:
        return range(self.space, self.space + len(self.digests))

    def has_state_of(self, cache: Cache) -> bool:
        return (cache.rule, cache.optimizer) == (self.rule, self.optimizer)

    def has_vectors_of(self, cache: Cache) -> bool:
        words = _rules.numbered(self.rule).words(cache.form.features) if self.rule >= 0 else 0
        return cache.form._replace(words=words).size == self.size


class Catalog:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._met: set[int] = set()  # The keys of tables known to belong with this store.
        self._unclaimed: set[int] = set()  # New tables whose first fetch has yet to succeed.
        self._settled: dict[int, Entry] = {}  # Each table's entry after its last completed fetch.
        self._run = uuid.uuid4().hex

    @property
    def run(self) -> str:
        """A random id for the training run. The run's checkpoints record it too."""
        return str(self.store._notes.get("run", self._run))

    @property
    def is_empty(self) -> bool:
        return not self.store._notes

    def agree_on_run(self) -> None:
        """Gives every process the run id of process 0. All processes must call this."""
        self._run = (
            _hosts.from_all(np.frombuffer(self._run.encode(), np.uint8))[0].tobytes().decode()
        )

    def entries(self, caches: Mapping[int, Cache]) -> dict[int, Entry]:
        """Checks each cache against the store, and returns its entry: a new one if it has none."""
        if not self.store._intact:
            raise ValueError(
                f"{self.store} was not closed, so it may be ahead of the last checkpoint, or "
                f"damaged. {_RESTORE}, which rolls it back; or start anew with tier.clear()."
            )
        held = self._held()
        known = {i: self._checked(cache, held) for i, cache in caches.items() if cache.key}
        for i, cache in caches.items():
            if not cache.key:
                key = key_of(cache.name)
                if key in self._unclaimed and all(key != each.key for each in known.values()):
                    held.pop(key, None)  # Its first fetch may have failed in another process only.
                if others := [e.name for k, e in held.items() if k == key or k not in self._met]:
                    raise ValueError(
                        f"The table {cache.name!r} is new to this store, which already holds ids "
                        f"of {others[0]!r}. {_RESTORE}, or start anew with tier.clear(). To keep "
                        "several tables in one store, fetch them in one tree, by name."
                    )
                known[i] = held[key] = _entry(key, cache, held.values())
                self._met.add(key)
                self._unclaimed.add(key)
                self._drop(known[i])
        return known

    def write(self, changes: Sequence[Change], entries: Iterable[Entry] = ()) -> None:
        """Makes the changes and replaces these entries, or does neither."""
        self._write(changes, self._held() | {entry.key: entry for entry in entries})

    def claim(self, entries: Iterable[Entry]) -> None:
        """Notes that these entries have caches, so that no new table may take their place."""
        self._unclaimed -= {entry.key for entry in entries}

    def settle(self, entries: Iterable[Entry]) -> None:
        """Notes that the caches have caught up, so that their previous digests are refused."""
        self._settled |= {entry.key: entry for entry in entries}

    def scan(self, entry: Entry, cache: Cache, shard: Shard) -> Iterator[Block]:
        """Yields a shard's stored records in the cache's form. Another optimizer's state is 0."""
        for keys, records in self.store._scan(
            entry.spaces[shard.index], entry.size, cache.form.block
        ):
            yield Block(
                keys, records if entry.has_state_of(cache) else cache.form.without_state(records)
            )

    def successors(
        self, entries: Mapping[int, Entry], caches: Mapping[int, Cache]
    ) -> dict[int, Entry]:
        """The entries that a fetch will write. A table with a new optimizer gets new spaces."""
        after = dict(entries)
        for i, cache in caches.items():
            if cache.rule < 0 <= entries[i].rule:
                raise ValueError(
                    f"The rows of {cache.name!r} have optimizer state, which must move with them. "
                    "Give tier.fetch the opt_state, or evaluate with tier.read."
                )
            if cache.rule >= 0 and not entries[i].has_state_of(cache):
                after[i] = _entry(cache.key, cache, [*self._held().values(), *after.values()])
        return after

    def commit(
        self,
        changes: Sequence[Change],
        before: Mapping[int, Entry],
        after: Mapping[int, Entry],
        caches: Mapping[int, Cache],
    ) -> None:
        """Writes a fetch, all or nothing. Records that change spaces start from zero state."""
        moved = [i for i in caches if before[i].space != after[i].space]
        for i in moved:
            shards = caches[i].shards
            self._fill(
                after[i], ((s, b) for s in shards for b in self.scan(before[i], caches[i], s))
            )
        self.write(changes, after.values())
        with contextlib.suppress(OSError):  # Old records that are left behind only waste room.
            for i in moved:
                self._drop(before[i])

    def check_restore(self, run: str | None) -> None:
        """Raises unless a checkpoint of this run may replace what the store has."""
        if self.store._notes.get("run", run) != run:
            raise ValueError(
                f"{self.store} holds the ids of another run than this checkpoint's, which would be "
                "lost. Restore into a new store, or call tier.clear() first."
            )

    @property
    def keys(self) -> list[int]:
        return [*self._held()]

    def make_room(self, run: str | None, kept: Collection[int]) -> None:
        """Deletes every table whose key is not in `kept`, so that a checkpoint can replace it."""
        held = self._held() if self.store._intact else {}
        gone = [held.pop(key) for key in set(held) - set(kept)]
        self._run = run or self.run
        if not held:
            self.store._clear()
            return
        self._write([], held)
        for entry in gone:
            self._drop(entry)

    def add(self, cache: Cache, blocks: Iterable[tuple[Shard, Block]]) -> None:
        """Adds a restored table, with all its records."""
        entry = _entry(cache.key, cache, self._held().values())
        self._fill(entry, blocks)
        self.write([], [entry])
        self._met.add(cache.key)
        self._unclaimed.discard(cache.key)

    def claim_all(self) -> None:
        """Notes that all the store's tables belong to this run, even if some are never fetched."""
        self._met.update(self._held())

    def clear(self) -> None:
        self.store._clear()
        self._run = uuid.uuid4().hex

    def _held(self) -> dict[int, Entry]:
        entries = (Entry(*row) for row in self.store._notes.get("tables", ()))
        return {entry.key: entry for entry in entries}

    def _write(self, changes: Sequence[Change], held: Mapping[int, Entry]) -> None:
        self.store._write(changes, {"run": self.run, "tables": [*map(list, held.values())]})
        _version_stamps.note(
            self, {(key, d[0]) for key, entry in held.items() for d in entry.digests if d}
        )

    def _fill(self, entry: Entry, blocks: Iterable[tuple[Shard, Block]]) -> None:
        self._drop(entry)
        for shard, block in blocks:
            self.write([Change(entry.spaces[shard.index], *block, NO_KEYS)])

    def _drop(self, entry: Entry) -> None:
        """Deletes an entry's records. A new entry may have some too, left by a failed write."""
        for space in entry.spaces:
            self.store._drop(space)

    def _checked(self, cache: Cache, held: Mapping[int, Entry]) -> Entry:
        if cache.key == NO_STORE:
            raise TypeError(f"{cache.name!r} is a read-only copy from tier.read, not the cache.")
        entry = held.get(cache.key)
        good = slice(1 if entry == self._settled.get(cache.key) else 2)
        if entry is None:
            fault = "this store has no ids of it"
        elif len(entry.digests) != cache.count:
            fault = f"the store has it in {len(entry.digests)} shards, not {cache.count}"
        elif cache.rule >= 0 and cache.optimizer < entry.optimizer:
            fault = "this store has the state of a later optimizer"
        elif any(shard.digest not in entry.digests[shard.index][good] for shard in cache.shards):
            fault = "this store is of another step or run"
        elif not entry.has_vectors_of(cache):
            fault = f"the store's vectors are not {cache.form.features} of {cache.form.dtype}"
        else:
            self._met.add(entry.key)
            self._unclaimed.discard(entry.key)
            return entry
        raise ValueError(
            f"The table {cache.name!r} is the cache of a store, but {fault}. Keep the table that "
            f"tier.fetch returns, with its tier. {_RESTORE} to bring the two together again."
        )


def key_of(name: str) -> int:
    return xxhash.xxh32_intdigest(name.encode()) % (NO_STORE - 1) + 1


def _entry(key: int, cache: Cache, others: Iterable[Entry]) -> Entry:
    space = max((other.spaces.stop for other in others), default=0)
    local = {shard.index: [shard.digest] for shard in cache.shards}
    digests = [local.get(index, []) for index in range(cache.count)]
    return Entry(key, cache.name, space, cache.form.size, cache.rule, cache.optimizer, digests)
