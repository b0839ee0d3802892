"""Follows a publisher's folder."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jzch._base import _checks
from jzch._base._contract import Coding
from jzch._base._files import local_path
from jzch._storage._heads import Words
from jzch.serving import _by_name, _entries, _model, _tensors
from jzch.serving._entries import Digest, TableDelta, TableEntry
from jzch.serving._model import Template
from jzch.serving._plan import Room
from jzch.serving._settings import Settings
from jzch.serving._shard import HostShard
from jzch.serving._stack import Edits, FrozenShards
from jzch.serving._target import RestoreTarget
from jzch.serving._versions import LAST_VERSION, Latest, Versions
from jzch.serving._warming import Warmer


class _Followed(NamedTuple):
    """A stack, with the digest of each table."""

    shards: FrozenShards[Any]
    digests: list[Digest]


class _Parsed(NamedTuple):
    routes: list[_model.Route]
    entries: list[Any]
    settings: Settings
    is_full: bool
    published_at: float  # In seconds since 1970, or NaN if the file does not say.


class _Served(NamedTuple):
    latest: Latest
    tables: dict[int, _Followed]
    params: Any
    published_at: float
    sizes: dict[str, int]


class _Refresh(NamedTuple):
    """How a call of `refresh` went. `failures` counts the calls in a row that have raised."""

    ended_at: float = math.nan
    seconds: float = math.nan
    failures: int = 0
    error: str | None = None


class Replica:
    """A frozen copy of a published model, which `refresh` brings up to date.

    Args:
        folder: The folder that a `Publisher` writes. A replica only reads it.
        like: A model of the same structure, which may leave out tables, as in `load`. The replica
            does not keep its arrays.
        reserve: Whether each table has rows for all the ids that the trainer's can hold, so that
            its shapes stay the same for as long as the trainer's capacities and mesh do. On the
            CPU, rows without an id take no memory. Otherwise a table has an eighth more rows than
            ids, and changes shape when it outgrows them.
        warm: A function that compiles the server's programs for a model. `refresh` calls it with
            the first version, and with any whose shapes or settings are new, before `params` gives
            that version. If it raises, so does `refresh`, and the replica is unchanged.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> with jzch.serving.Publisher("versions") as publisher:
        ...     sent = publisher.publish({"items": table})
        >>> replica = jzch.serving.Replica("versions")
        >>> replica.refresh()
        1
        >>> print(jzch.lookup(replica.params["items"], jzch.ids([8])))
        [[3. 4.]]
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        like: Any = None,
        reserve: bool = False,
        *,
        warm: Callable[[Any], object] | None = None,
    ) -> None:
        self._room = Room.RESERVED if _checks.flag("reserve", reserve) else Room.SPARE
        self._warmer = Warmer(warm)
        self._versions = Versions(local_path(folder, "jzch.serving"))
        self._like = None if like is None else Template(like, "jzch.serving.Replica")
        shardings = self._like.shardings if self._like else ()
        if not all(each is None or each.is_fully_addressable for each in shardings):
            raise NotImplementedError(
                "A Replica lives in one process, but `like` is spread over several. Give each its "
                "own, on its local devices, or use jzch.serving.save and load."
            )
        self._served: _Served | None = None
        self._refreshing = threading.Lock()
        self._last_refresh = _Refresh()

    @property
    def version(self) -> int:
        """The number of the version in `params`, or 0 until `refresh` has loaded a version."""
        return self._served.latest.version if self._served else 0

    @property
    def params(self) -> Any:
        """The model, as `freeze` would give it. `refresh` makes a new model, and never edits this.

        Do not donate or delete its tables: on an accelerator the next version is made from them.
        """
        if self._served is None:
            raise RuntimeError(
                f"This Replica has no version of {self._versions.folder} yet. Call refresh() until "
                "it returns more than 0."
            )
        return self._served.params

    @property
    def last_error(self) -> str | None:
        """The message of the error that the last `refresh` raised, or None if it raised none."""
        return self._last_refresh.error

    def stats(self) -> dict[str, float]:
        """Returns a flat dict of numbers for a logger. A number that is unknown is NaN.

        It reads the folder's `latest.json`, and never waits for a `refresh` or for a device.

        Returns:
            `version`; `age_seconds`, since that version was published; `versions_behind` the
            folder's latest; `refresh_seconds`, which the last `refresh` took, and
            `seconds_since_refresh`; `refresh_errors`, the number of calls in a row that have
            raised; and for each table `size/NAME`, the number of its ids.
        """
        served, last, behind = self._served, self._last_refresh, math.nan
        version = served.latest.version if served else 0
        with contextlib.suppress(ValueError, OSError):
            latest = self._latest(served)
            behind = latest.version - version if latest else 0
        return {
            "version": version,
            "age_seconds": time.time() - served.published_at if served else math.nan,
            "versions_behind": behind,
            "refresh_seconds": last.seconds,
            "seconds_since_refresh": time.monotonic() - last.ended_at,
            "refresh_errors": last.failures,
            **{f"size/{name}": size for name, size in (served.sizes if served else {}).items()},
        }

    def refresh(self, version: int | None = None) -> int:
        """Moves to a version, and returns its number. Other threads can go on serving.

        Args:
            version: A version that the folder keeps, older or newer than the replica's. None means
                the latest, also after a rollback. To stay at a version, pass it in every call. The
                replica's own version is accepted even after the folder has dropped it.

        Raises:
            ValueError: The folder does not have `version`. The error lists the versions it has.
            ValueError, OSError: A file is damaged, foreign or missing. The replica is unchanged,
                and catches up once there is a newer full snapshot.
        """
        if version is not None:
            version = _checks.integer("version", version, 1, LAST_VERSION)
        with self._refreshing, self._recording():
            self._follow(version)
            return self.version

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Records how a refresh went, for `stats`."""
        start, failures, message = time.monotonic(), 0, None
        try:
            yield
        except BaseException as error:
            failures, message = self._last_refresh.failures + 1, f"{type(error).__name__}: {error}"
            error.add_note(f"The replica stays at version {self.version}.")
            raise
        finally:
            end = time.monotonic()
            self._last_refresh = _Refresh(end, end - start, failures, message)

    def _follow(self, version: int | None) -> None:
        if version == self.version:
            return
        latest = self._latest(self._served)
        while True:
            goal = latest if version is None else self._versions.find(latest, version)
            if goal is None:
                return
            try:
                history = self._history(goal)
            except FileNotFoundError:  # A new full snapshot may have just deleted the file.
                before, latest = latest, self._latest(self._served)
                if latest == before:
                    raise
            else:
                self._served = self._applied(goal, history) if history else self._served
                return

    def _latest(self, served: _Served | None) -> Latest | None:
        """Reads `latest.json`, and checks that it continues the history of `served`."""
        latest, folder = self._versions.latest(), self._versions.folder
        if served is None:
            return latest
        if latest is None:
            raise FileNotFoundError(f"{folder} has been emptied.")
        if latest.stream != served.latest.stream:
            raise ValueError(
                f"{folder} now has the versions of another stream, as when it is emptied and used "
                "again. To follow that one, make a new Replica."
            )
        if latest.version < served.latest.version:
            raise ValueError(f"{folder} has gone back to version {latest.version}.")
        if latest.version == served.latest.version and latest.checksum != served.latest.checksum:
            raise ValueError(f"{folder} now has another version {latest.version}.")
        return latest

    def _history(self, latest: Latest) -> list[_Parsed]:
        """Reads the versions that the replica lacks, newest first.

        Only the newest keeps its dense arrays.
        """
        history: list[_Parsed] = []
        held = self._served and self._served.latest.checksum
        read = functools.partial(_tensors.read, unneeded=_by_name.unneeded_by(self._like))
        for file in self._versions.chain(latest, held, read):
            routes, entries, settings = _by_name.parsed(file, self._like)
            entries = [e if isinstance(e, TableEntry) or not history else None for e in entries]
            with _tensors.parsing(file.path):
                published_at = file.header.get("time_ms", math.nan) / 1000
            is_full = file.header["parent"] is None
            history.append(_Parsed(routes, entries, settings, is_full, published_at))
        return history

    def _applied(self, latest: Latest, history: list[_Parsed]) -> _Served:
        routes, entries, settings, _, published_at = history[0]
        target, before = RestoreTarget(routes, entries, self._like), self._served
        full = history.pop().entries if history[-1].is_full else None
        last = before.tables if before else {}
        tables, leaves, path = {}, [], self._versions.path(latest.version)
        for i, entry in enumerate(entries):
            if not isinstance(entry, TableEntry):
                leaves.append(target.made(i, entry))
                continue
            with _tensors.parsing(path):
                if full is None:
                    table = last[i]
                else:
                    after = last[i].shards if i in last else None
                    table = _counted(target.made(i, full[i], self._room, after))
                if history:
                    table = _edited(table, [each.entries[i] for each in history])
            names = _by_name.table_names(routes[i], entry.stack)
            for name, digest, delta in zip(names, table.digests, entry.deltas, strict=True):
                if digest != delta.digest:
                    raise _entries.wrong_digest(path, name)
            tables[i] = table._replace(shards=table.shards.for_serving())
            leaves.append(tables[i].shards)
        params = target.filled(leaves, settings)
        self._warmer.prepare(params)
        return _Served(latest, tables, params, published_at, _sizes(routes, tables))


def _sizes(routes: Sequence[_model.Route], tables: dict[int, _Followed]) -> dict[str, int]:
    """The number of ids in each table, by the table's name."""
    sizes: dict[str, int] = {}
    for i, (shards, digests) in tables.items():
        names = _by_name.table_names(routes[i], shards.stack)
        sizes |= {name: digest.size for name, digest in zip(names, digests, strict=True)}
    return sizes


def _counted(shards: FrozenShards[HostShard]) -> _Followed:
    digests = [Digest()] * len(shards.stack.tables)
    for table_index, records in shards.records():
        digests[table_index] = digests[table_index].plus(_entries.hashes_of(records))
    return _Followed(shards, digests)


def _edited(table: _Followed, versions: Sequence[TableEntry]) -> _Followed:
    """Applies the versions, and updates each digest from the edited ids' old and new records."""
    by_table = zip(*(each.deltas for each in versions), strict=True)
    edits = [_merged(table.shards.stack.coding, deltas) for deltas in by_table]
    digests = [*table.digests]

    def note(table_index: int, records: Words, sign: int) -> None:
        digests[table_index] = digests[table_index].plus(_entries.hashes_of(records), sign)

    shards = table.shards.edited(edits, versions[0].stack, note)
    return _Followed(shards, [d._replace(size=shards.size(n)) for n, d in enumerate(digests)])


def _merged(coding: Coding, deltas: Sequence[TableDelta]) -> Edits:
    """Merges one table's deltas, given newest first, keeping the latest change to each id."""
    blocks = [block for each in deltas for block in each.records(coding)]
    records = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
    parts = [part for each in deltas for part in (each.columns["ids"], each.removed)]
    if np.diff(np.sort(np.concatenate(parts))).all():  # No id has changed twice.
        return Edits(np.concatenate(parts[1::2]), records)
    sent = np.repeat(np.arange(len(parts)) % 2 == 0, list(map(len, parts)))
    ids, last = np.unique(np.concatenate(parts), return_index=True)
    rows = np.cumsum(sent)[last[sent[last]]] - 1
    return Edits(ids[~sent[last]], records.take(rows, axis=0))
