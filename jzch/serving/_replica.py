"""Follows a publisher's folder."""

import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jzch._base._contract import Coding
from jzch._base._files import local_path
from jzch._storage._records import ids_of
from jzch.serving import _entries, _model, _tensors
from jzch.serving._entries import Digest, TableDelta, TableEntry
from jzch.serving._model import Template
from jzch.serving._settings import Settings
from jzch.serving._shard import HostShard
from jzch.serving._stack import Edits, FrozenShards
from jzch.serving._target import RestoreTarget
from jzch.serving._versions import Latest, Versions


class _Followed(NamedTuple):
    """A stack, with the digest of each table."""

    shards: FrozenShards[Any]
    digests: list[Digest]


class _Parsed(NamedTuple):
    routes: list[_model.Route]
    entries: list[Any]
    settings: Settings
    is_full: bool


class _Served(NamedTuple):
    latest: Latest
    tables: dict[int, _Followed]
    params: Any


class Replica:
    """A frozen copy of a published model, which `refresh` brings up to date.

    Args:
        folder: The folder that a `Publisher` writes. A replica only reads it.
        like: A model of the same structure, as in `load`. The replica does not keep its arrays.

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

    def __init__(self, folder: str | os.PathLike[str], like: Any = None) -> None:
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

    def refresh(self) -> int:
        """Moves to the latest version, and returns its number. Other threads can go on serving.

        Raises:
            ValueError, OSError: A file is damaged, foreign or missing. The replica is unchanged,
                and catches up once there is a newer full snapshot.
        """
        with self._refreshing:
            try:
                self._follow()
            except (ValueError, OSError) as error:
                error.add_note(f"The replica stays at version {self.version}.")
                raise
            return self.version

    def _follow(self) -> None:
        latest = self._latest()
        while latest is not None:
            try:
                history = self._history(latest)
            except FileNotFoundError:  # A new full snapshot may have just deleted the file.
                before, latest = latest, self._latest()
                if latest == before:
                    raise
            else:
                self._served = self._applied(latest, history) if history else self._served
                return

    def _latest(self) -> Latest | None:
        latest, folder = self._versions.latest(), self._versions.folder
        if self._served is None:
            return latest
        if latest is None:
            raise FileNotFoundError(f"{folder} has been emptied.")
        if latest.stream != self._served.latest.stream:
            raise ValueError(
                f"{folder} now has the versions of another stream, as when it is emptied and used "
                "again. To follow that one, make a new Replica."
            )
        if latest.version < self.version:
            raise ValueError(f"{folder} has gone back to version {latest.version}.")
        if latest.version == self.version and latest != self._served.latest:
            raise ValueError(f"{folder} now has another version {latest.version}.")
        return latest

    def _history(self, latest: Latest) -> list[_Parsed]:
        """Reads the versions that the replica lacks, newest first.

        Only the newest keeps its dense arrays.
        """
        history: list[_Parsed] = []
        for file in self._versions.chain(latest, self._served and self._served.latest.checksum):
            routes, entries, settings = _entries.parsed(file)
            entries = [e if isinstance(e, TableEntry) or not history else None for e in entries]
            history.append(_Parsed(routes, entries, settings, file.header["parent"] is None))
        return history

    def _applied(self, latest: Latest, history: list[_Parsed]) -> _Served:
        routes, entries, settings, _ = history[0]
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
                    table = _counted(target.made(i, full[i], roomy=True, after=after))
                if history:
                    table = _edited(table, [each.entries[i] for each in history])
            if table.digests != [delta.digest for delta in entry.deltas]:
                raise ValueError(
                    f"With {path}, the table {'.'.join(_model.route_key(routes[i]))!r} "
                    "would differ from the trainer's: its digest is wrong."
                )
            tables[i] = table._replace(shards=table.shards.for_serving())
            leaves.append(tables[i].shards)
        return _Served(latest, tables, target.filled(leaves, settings))


def _counted(shards: FrozenShards[HostShard]) -> _Followed:
    digests = [Digest()] * len(shards.stack.tables)
    for table_index, records in shards.records():
        digests[table_index] = digests[table_index].plus(_entries.hashes_of(records))
    return _Followed(shards, digests)


def _edited(table: _Followed, versions: Sequence[TableEntry]) -> _Followed:
    """Applies the versions, and updates each digest from the edited ids' old and new records."""
    by_table = zip(*(each.deltas for each in versions), strict=True)
    edits = [_merged(table.shards.stack.coding, deltas) for deltas in by_table]
    (shards, lost), digests = table.shards.edited(edits), []
    for table_index, (digest, each) in enumerate(zip(table.digests, edits, strict=True)):
        ids = np.concatenate([each.removed, ids_of(each.records)])
        old, new = map(_entries.hashes_of, (lost[table_index], shards.records_of(table_index, ids)))
        digests.append(digest.plus(old, -1).plus(new)._replace(size=shards.size(table_index)))
    return _Followed(shards, digests)


def _merged(coding: Coding, deltas: Sequence[TableDelta]) -> Edits:
    """Merges one table's deltas, given newest first, keeping the latest change to each id."""
    records = np.concatenate([block for each in deltas for block in each.records(coding)])
    parts = [part for each in deltas for part in (each.columns["ids"], each.removed)]
    sent = np.repeat(np.arange(len(parts)) % 2 == 0, list(map(len, parts)))
    ids, last = np.unique(np.concatenate(parts), return_index=True)
    rows = np.cumsum(sent)[last[sent[last]]] - 1
    return Edits(ids[~sent[last]], records.take(rows, axis=0))
