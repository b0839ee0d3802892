"""Lists the tables of a served file or a published version, and streams the records of one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from jzch._ops import _stream
from jzch._storage import _records
from jzch._storage._heads import Words
from jzch._storage._records import Keys
from jzch.serving import _by_name, _changes, _entries, _tensors
from jzch.serving._entries import Digest, TableEntry
from jzch.serving._lazy_file import LazyFile
from jzch.serving._versions import Latest, Versions

_BY_ROW = ("ids", "rows", "scale", "bias")


class FileTable:
    """One table of one file: all its records, or in a delta those that changed.

    Attributes:
        digest: In a published version, that of the complete table. Otherwise None.
        size: The number of ids in the complete table.
    """

    def __init__(self, file: LazyFile, leaf: int, member: int, tensors: list[str]) -> None:
        self.file, self.place = file, (leaf, member)
        self._extents = {name.rpartition(".")[2]: file.extents[name] for name in tensors}
        with file.path.open("rb") as stream:
            entry = self._entry(stream, 0, 0)
        self.stack, self.digest = entry.stack, entry.deltas[0].digest
        (self.name,) = _by_name.table_names(file.header["leaves"][leaf]["path"], entry.stack)
        self._count = max(self._extents[name].shape[0] for name in self._extents.keys() & _BY_ROW)
        self.size = self.digest.size if self.digest else self._count

    def records(self, replaced: "_IdSet | None" = None) -> Iterator[Words]:
        """Checks the file, and yields the table's records in blocks.

        Args:
            replaced: The ids that later versions have changed or removed, which are left out.
                If this file is a delta, its own are added at the end.
        """
        coding = self.stack.coding
        step = max(1, _stream.BLOCK_BYTES // _stream.row_bytes(coding.features, 0))
        with self.file.verified() as stream:
            for first in range(0, self._count, step):
                (delta,) = self._entry(stream, first, first + step).deltas
                records = _records.from_columns(coding, delta.columns)
                yield records[~replaced.has(delta.columns["ids"])] if replaced else records
            if replaced and self.file.header.get("parent") is not None:
                with _tensors.parsing(self.file.path):
                    for name in self._extents.keys() & {"ids", "removed"}:
                        replaced.add(self._extents[name].read(stream))

    def _entry(self, stream: BinaryIO, first: int, stop: int) -> TableEntry:
        """Parses and checks some rows, as if they were all that the file had."""
        with _tensors.parsing(self.file.path):
            leaf = self.file.header["leaves"][self.place[0]]
            table = {**leaf["table"], "members": [leaf["table"]["members"][self.place[1]]]}
            tensors = {
                f"0.0.{name}": (each.rows(first, stop) if name in _BY_ROW else each).read(stream)
                for name, each in self._extents.items()
                if name != "removed"
            }
        header = {"leaves": [{**leaf, "table": table}]}
        part = _tensors.VerifiedFile(self.file.path, header, tensors, self.file.checksum)
        return _entries.parsed(part)[1][0]


class Version:
    """A published version, which is a full snapshot with its deltas applied.

    Args:
        number: The version, or None for the latest.

    Attributes:
        kept: The numbers of all the versions that the folder has.
    """

    def __init__(self, folder: Path, number: int | None) -> None:
        self._versions = versions = Versions(folder)
        latest = versions.latest()
        if latest is None or latest.checksum is None:
            raise ValueError(f"No version has been published in {folder} yet.")
        self._goal: Latest = latest if number is None else versions.find(latest, number)
        self.number = self._goal.version
        self.kept = [each for chain in versions.kept(latest) for each in chain.numbers]
        files = self._files()
        self.tables = tables_in(next(files))
        for _ in files:  # This raises if a file that the version needs is missing or foreign.
            pass

    def records(self, table: FileTable) -> Iterator[Words]:
        """Yields the records of one of `tables`. It keeps only the ids that the deltas name."""
        replaced, digest = _IdSet(), Digest()
        for file in self._files():
            with _tensors.parsing(file.path):  # The files of a chain list their tables alike.
                tensors = _tensors_by_table(file)[table.place]
            for records in FileTable(file, *table.place, tensors).records(replaced):
                if len(records):
                    digest = digest.plus(_entries.hashes_of(records))
                    yield records
        if digest != table.digest:
            raise _entries.wrong_digest(table.file.path, table.name)

    def _files(self) -> Iterator[LazyFile]:
        return self._versions.chain(self._goal, None, LazyFile)


def has_versions(folder: Path) -> bool:
    versions = Versions(folder)
    return folder.is_dir() and (versions.record.exists() or bool(versions.numbers()))


def tables_in(file: LazyFile) -> list[FileTable]:
    with _tensors.parsing(file.path):
        tables = _tensors_by_table(file)
    return [FileTable(file, *place, tensors) for place, tensors in tables.items()]


def _tensors_by_table(file: LazyFile) -> dict[tuple[int, int], list[str]]:
    """The names of each table's tensors, by the index of its leaf and its index in the stack."""
    groups: dict[str, list[str]] = {}
    for name in file.extents:
        groups.setdefault(name.rpartition(".")[0], []).append(name)
    leaves: list[Any] = file.header["leaves"]
    return {
        (i, n): groups[f"{i}.{n}"]
        for i, leaf in enumerate(leaves)
        if "table" in leaf
        for n in range(len(leaf["table"]["members"]))
    }


class _IdSet:
    """A set of ids in a sorted array."""

    def __init__(self) -> None:
        self._ids: Keys = np.zeros(0, np.uint64)

    def add(self, ids: Keys) -> None:
        new = np.sort(ids[~self.has(ids)])
        self._ids = np.insert(self._ids, np.searchsorted(self._ids, new), new)

    def has(self, ids: Keys) -> npt.NDArray[np.bool_]:
        return _changes.among_sorted(ids, self._ids)
