"""Writes a trainer's versions to a folder."""

import collections
import dataclasses
import itertools
import os
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from jzch._base import _checks, _hosts, _locks
from jzch._base._contract import TableAndState
from jzch._base._files import local_path
from jzch._base._format import Layout
from jzch._ops import _stream
from jzch._storage import _heads
from jzch._storage._table import Table, arrays_of, check_table
from jzch.serving import _entries, _tensors
from jzch.serving._changes import PublishedRows
from jzch.serving._entries import TableEntry
from jzch.serving._model import Model
from jzch.serving._row_hashes import RowHashes
from jzch.serving._source import FreezeSource, storage_named
from jzch.serving._stack import Stack
from jzch.serving._versions import Chain, Latest, Versions

_CALLER = "Publisher.publish"
# Deltas up to these totals, in bytes of tables and bytes of files, are quick for a replica to apply
# and to read, so their size never forces a full snapshot.
_FEW_BYTES, _FEW_FILE_BYTES = 1 << 20, 64 << 20


class Published(NamedTuple):
    """What `Publisher.publish` wrote.

    Attributes:
        version: The version's number, counted from 1.
        changed: How many vectors the version contains, over all tables.
        removed: How many ids the version tells replicas to drop.
        nbytes: The size of the version's file.
        whole: Whether the version is a full snapshot, which needs no earlier version.
    """

    version: int
    changed: int
    removed: int
    nbytes: int
    whole: bool


@dataclasses.dataclass
class _Chain:
    """The versions since the last full snapshot, and the hashes that the next is compared with."""

    form: Any
    geometries: dict[int, Any] = dataclasses.field(default_factory=dict)
    hashes: dict[int, RowHashes] = dataclasses.field(default_factory=dict)
    published: dict[int, PublishedRows] = dataclasses.field(default_factory=dict)
    stamps: dict[Path, Any] = dataclasses.field(default_factory=dict)
    sizes: list[int] = dataclasses.field(default_factory=list)  # Table bytes in each version.


class Publisher:
    """Sends a model to its replicas through a folder: first a full snapshot, and then changes.

    A publisher locks the folder until it is closed or garbage collected, or its `with` block or its
    process ends. Use it outside `jit`, from one thread. If a model is spread over several
    processes, every process makes a publisher, and process 0 writes the files.

    Args:
        folder: Where to write the versions. The folder is created if it is missing. If it already
            has versions, their numbering continues.
        dtype: How vectors are stored, as in `freeze`.
        whole_every: At least one in this many versions is a full snapshot.
        keep: How many full snapshots the folder keeps, each with its deltas, so that a replica can
            go back to them. Writing a full snapshot deletes the versions that are older than those.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> with jzch.serving.Publisher("versions") as publisher:
        ...     first = publisher.publish(table)
        ...     second = publisher.publish(jzch.remove(table, jzch.ids([8, 9])))
        >>> first.whole, first.changed
        (True, 2)
        >>> second.whole, second.changed, second.removed
        (False, 0, 1)
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        dtype: DTypeLike = "float32",
        *,
        keep: int = 2,
        whole_every: int = 32,
    ) -> None:
        self._storage = storage_named(dtype)
        self._keep = _checks.integer("keep", keep, 1, 10_000)
        self._whole_every = _checks.integer("whole_every", whole_every, 1, 10_000)
        self._versions = Versions(local_path(folder, "jzch.serving"))
        self._lock = _locks.Lock(self._versions.folder / "publisher.lock")
        self._chain: _Chain | None = None
        self._latest, self._closed = Latest(uuid.uuid4().hex, 0, None), False
        if jax.process_index() == 0:
            self._open()

    def publish(self, tree: Any, *, whole: bool = False) -> Published:
        """Writes the next version.

        If this raises, replicas keep the last version, and no change is lost.

        Args:
            tree: A live table, a pytree with tables, or an NNX model. It can be donated afterwards.
            whole: Whether to force a full snapshot, which has every id.

        Returns:
            The version's `jzch.serving.Published`.

        Raises:
            ValueError: A table or a dense parameter has a NaN or an infinity, as in `freeze`.
        """
        if self._closed:
            raise ValueError("This Publisher is closed. Make a new one to continue its folder.")
        model = Model(tree, _CALLER).check_concrete(_CALLER)
        shared = not _hosts.is_local(model.leaves)
        leads = not shared or jax.process_index() == 0
        entries = _entries.entries_of(model, self._source)
        tables = {i: model.leaves[i] for i, e in enumerate(entries) if isinstance(e, FreezeSource)}
        form = model.routes, [(i, _served_settings(entries[i].stack)) for i in tables]

        chain, self._chain = self._chain, None
        with _hosts.together(shared, "Publishing"):
            if leads and not self._lock.held:
                chain = None
                self._open()
            whole = bool(whole) or chain is None or chain.form != form or self._is_spent(chain)
        whole = bool(_hosts.from_all(whole).any()) if shared else whole
        if whole or chain is None:
            chain = _Chain(form)

        for i, table in tables.items():
            geometry = _geometry(table)
            if is_moved := chain.geometries.get(i) != geometry:
                chain.geometries[i], chain.hashes[i] = geometry, RowHashes(table)
            freed, written = chain.hashes[i].update(table)
            blocks = _stream.rows_at(TableAndState(arrays_of(table)), written, entries[i].encoded)
            with _hosts.together(shared, "Publishing"):
                try:
                    if leads and whole:
                        chain.published[i] = PublishedRows(table.rows, len(entries[i].numbers))
                    elif leads and is_moved:
                        chain.published[i].renumber(table.rows)
                    if leads:
                        entries[i] = chain.published[i].update(entries[i], freed, written, blocks)
                finally:
                    if shared:  # Gathering a block is collective, so every process must do it.
                        collections.deque(blocks, maxlen=0)
        with _hosts.together(shared, "Publishing"):
            sent = Published(0, 0, 0, 0, whole)
            if leads:
                sent = self._write(model, entries, _entries.modules_of(tree), chain, whole)
        if shared:
            words = _hosts.from_all(np.array(sent, np.int64).view(np.uint32))[0]
            sent = Published._make(words.view(np.int64).tolist())._replace(whole=whole)
        self._chain = chain
        return sent

    def close(self) -> None:
        """Unlocks the folder, so that another publisher can use it."""
        self._closed, self._chain = True, None
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        folder = self._versions.folder
        self._lock.release()
        folder.mkdir(parents=True, exist_ok=True)
        if not self._lock.acquire():
            raise RuntimeError(
                f"Another Publisher is using {folder}. Close that one or end its process first, or "
                "use another folder."
            )
        try:
            self._latest = self._versions.resume(self._latest)
        except BaseException:
            self._lock.release()
            raise

    def _check_lock(self) -> None:
        if not self._lock.held:
            raise RuntimeError(
                f"This Publisher lost its lock on {self._versions.folder} as it published, so "
                "another may be using the folder. Publish again to take it back."
            )

    def _source(self, name: str, leaf: Any) -> FreezeSource:
        source = FreezeSource(name, check_table(leaf, _CALLER), self._storage)
        if source.is_cache:
            raise NotImplementedError(
                f"The table {name!r} is tiered, and a Publisher cannot see what changes in its "
                "store. Use jzch.serving.save(path, jzch.serving.freeze(tree, tier=tier))."
            )
        return source

    def _is_spent(self, chain: _Chain) -> bool:
        """Whether the next version must be a full snapshot.

        It must if the deltas outweigh the last snapshot, if `whole_every` is reached, or if a file
        of the chain was changed or removed, so that a new replica could not start.
        """
        if not chain.sizes:  # Another process writes the files.
            return False
        changed = [path for path, old in chain.stamps.items() if self._versions.stamp(path) != old]
        if changed:
            self._forget_damaged(changed)
            return True
        files = [stamp[0] for stamp in chain.stamps.values()]
        for (first, *later), few in (chain.sizes, _FEW_BYTES), (files, _FEW_FILE_BYTES):
            if sum(later) > max(first, few):
                return True
        return len(files) >= self._whole_every

    def _forget_damaged(self, changed: list[Path]) -> None:
        """Ends the last chain before its first damaged file, so that it displaces no sound one."""
        *older, last = self._latest.kept

        def is_sound(number: int) -> bool:
            try:
                if (path := self._versions.path(number)) in changed:
                    _tensors.read(path)
            except (FileNotFoundError, ValueError):
                return False
            return True

        count = len([*itertools.takewhile(is_sound, last.numbers)])
        last = Chain(last.first, last.checksums[:count])
        self._latest = self._latest._replace(kept=(*older, last))

    def _write(
        self, model: Model, entries: list[Any], modules: dict[str, Any], chain: _Chain, whole: bool
    ) -> Published:
        stream, version, parent, kept = self._latest
        version, path = version + 1, self._versions.path(version + 1)
        # The number is used up first, since a replica may see this version even if the write fails.
        self._latest = Latest(stream, version, None, kept)
        place = {"stream": stream, "version": version, "parent": None if whole else parent}
        place["time_ms"] = time.time_ns() // 10**6
        self._check_lock()
        checksum = _entries.write(path, model.routes, entries, **place, **modules)
        if whole:
            kept = (*self._versions.kept(self._latest), Chain(version, (checksum,)))[-self._keep :]
        else:
            kept = (*kept[:-1], Chain(kept[-1].first, (*kept[-1].checksums, checksum)))
        latest = Latest(stream, version, checksum, kept)
        chain.stamps[path] = self._versions.stamp(path)
        self._check_lock()
        self._versions.commit(latest)
        self._latest = latest
        if whole:
            self._versions.keep_only(kept)
        lists = [
            each for entry in entries if isinstance(entry, TableEntry) for each in entry.deltas
        ]
        changed = sum(len(each.columns["ids"]) for each in lists)
        removed = sum(len(each.removed) for each in lists)
        columns = sum(column.nbytes for each in lists for column in each.columns.values())
        chain.sizes.append(columns + 8 * removed)
        return Published(version, changed, removed, chain.stamps[path][0], whole)


def _served_settings(stack: Stack) -> Stack:
    """The settings that lookups depend on, which a delta cannot change."""
    tables = (table._replace(bound=None, inputs=(), learned=b"") for table in stack.tables)
    return stack._replace(tables=tuple(tables))


def _geometry(table: Table) -> Any:
    """Where each table's rows are. If that changes, all rows are read again and compared by id."""
    sharding = getattr(table.weights, "sharding", None)
    devices = sharding and sharding.devices_indices_map(table.weights.shape)
    places = _heads.layouts_of(table.layout)[:, : Layout.STRIDE + 1].tobytes()
    return table.weights.shape, table._spec.selected, places, devices
