"""Opens a frozen file, or a version in a publisher's folder."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jzch._shell._source import Source, SourceTable
from jzch._storage._heads import Words
from jzch.interop import _arrow_out
from jzch.interop._arrow_notes import Notes
from jzch.serving import _reading
from jzch.serving._lazy_file import LazyFile
from jzch.serving._reading import FileTable, Version, has_versions

__all__ = ["frozen_file", "has_versions", "published"]


def frozen_file(path: Path) -> Source:
    file = LazyFile(path)
    if file.header.get("parent") is not None:
        raise ValueError(
            f"{path} has only the changes since another version. Give the path of its folder, "
            f"with --version {file.header.get('version')}."
        )
    tables = [_table(each, FileTable.records) for each in _reading.tables_in(file)]
    return Source(path.resolve(), "A frozen file", {"kind": "frozen"}, tables)


def published(folder: Path, number: int | None) -> Source:
    version = Version(folder, number)
    about = {"kind": "versions", "version": version.number, "versions": version.kept}
    title = f"Version {version.number} in a folder of versions"
    return Source(
        folder.resolve(), title, about, [_table(each, version.records) for each in version.tables]
    )


def _table(table: FileTable, records: Callable[[FileTable], Iterable[Words]]) -> SourceTable:
    coding = table.stack.coding
    dtype = "bfloat16" if coding.is_bfloat16 else "float32"
    facts = {"features": coding.features, "dtype": dtype, "storage": coding.storage.name.lower()}

    def reader(id_dtype: str) -> Any:
        blocks = (_arrow_out.frozen_rows(coding, block) for block in records(table))
        (settings,) = table.stack.tables
        notes = Notes.of(dtype, settings.words(len(settings.learned) // 4))
        return _arrow_out.reader_of(blocks, coding.features, notes, id_dtype=id_dtype)

    return SourceTable(table.name, lambda: table.size, lambda: facts, reader)
