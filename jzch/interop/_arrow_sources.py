"""Opens Parquet files, Arrow streams and data frames, to read some of their columns in pieces."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jzch._base import _files
from jzch._inputs import _arrow
from jzch._inputs._host_types import is_instance, is_polars_integer, unwrapped

CALLER = "jzch.interop.from_arrow"
UNNAMED_INDEX = "__index_level_0__"  # pyarrow's name for a pandas index that has none.

Piece = list[Any]


class Source:
    """Columns in memory, each an Arrow array or a NumPy array. Other sources derive from it.

    Attributes:
        head: Each column. A source that is not in memory has only its first rows here.
        rows: The number of rows, or None for a stream, which can be read only once.
        metadata: That of the Arrow schema.
    """

    def __init__(self, names: Sequence[Any], columns: Sequence[Any], metadata: Any = None) -> None:
        self.names, self.head, self.metadata = list(map(str, names)), list(columns), metadata
        self.rows: int | None = len(columns[0]) if columns else 0

    def pieces(self, wanted: Sequence[int], length: int) -> Iterator[Piece]:
        """Yields the columns with these numbers, at most `length` rows at a time."""
        return _cut([self.head[number] for number in wanted], length)

    def counted(self) -> "Source":
        """Returns a source that knows its number of rows."""
        return self

    def name_row(self, row: int) -> str:
        return f"row {row:,}"


class _Stream(Source):
    def __init__(self, reader: Any) -> None:
        batches = (batch for batch in reader if len(batch))
        first = list(itertools.islice(batches, 1))
        self._schema, self._batches = reader.schema, itertools.chain(first, batches)
        head = sys.modules["pyarrow"].Table.from_batches(first, reader.schema)
        super().__init__(head.column_names, head.columns, reader.schema.metadata)
        self.rows = None

    def pieces(self, wanted: Sequence[int], length: int) -> Iterator[Piece]:
        for batch in self._batches:
            yield from _cut([batch.column(number) for number in wanted], length)

    def counted(self) -> Source:
        return open_source(sys.modules["pyarrow"].Table.from_batches(self._batches, self._schema))


class _Parquet(Source):
    """One file, or the files of a folder in the order of their names."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path = _files.local_path(path, CALLER)
        self._files = [path]
        if path.is_dir():  # Writers keep their markers and checksums under "_" and ".".
            found = sorted(each.relative_to(path) for each in path.rglob("*") if each.is_file())
            self._files = [path / f for f in found if all(p[0] not in "._" for p in f.parts)]
        if not self._files:
            raise ValueError(f"The folder {str(path)!r} has no Parquet files.")
        sizes = []
        for each in self._files:
            with _opened(each) as file:
                sizes.append(file.metadata.num_rows)
        self._starts = np.cumsum([0, *sizes])
        with _opened(self._files[np.argmax(np.array(sizes) > 0)]) as file:
            schema = file.schema_arrow
            head = next(file.iter_batches(1), None) or schema.empty_table()
        super().__init__(schema.names, head.columns, schema.metadata)
        self.rows = sum(sizes)

    def pieces(self, wanted: Sequence[int], length: int) -> Iterator[Piece]:
        names = [self.names[number] for number in wanted]
        for each, size in zip(self._files, np.diff(self._starts), strict=True):
            with _opened(each) as file:
                if size and (absent := set(names) - set(file.schema_arrow.names)):
                    raise ValueError(f"{str(each)!r} lacks the other files' {sorted(absent)}.")
                for batch in file.iter_batches(length, columns=names) if size else ():
                    yield [batch.column(name) for name in names]

    def name_row(self, row: int) -> str:
        at = int(np.searchsorted(self._starts, row, "right")) - 1
        return f"row {row - self._starts[at]:,} of {str(self._files[at])!r}"


@contextlib.contextmanager
def _opened(path: os.PathLike[str]) -> Iterator[Any]:
    import pyarrow.parquet

    # With a buffer, pyarrow reads a page at a time and not a whole row group.
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    try:
        with pyarrow.parquet.ParquetFile(path, **options) as file:
            yield file
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{os.fspath(path)!r} cannot be read as Parquet: {error}") from None


def open_source(data: Any) -> Source:
    arrow = _arrow.required(CALLER)
    if isinstance(data, str | os.PathLike):
        return _Parquet(data)
    if isinstance(data, arrow.Table | arrow.RecordBatch):
        return Source(data.column_names, data.columns, data.schema.metadata)
    if is_instance(data, "pandas", "DataFrame"):
        return _from_columns([*data.items(), *_index_of(data)])
    if is_instance(data, "polars", "LazyFrame"):
        data = data.collect()
    if is_instance(data, "polars", "DataFrame"):
        return _from_columns([(column.name, column) for column in data.get_columns()])
    if isinstance(data, Mapping):
        return _from_columns(list(data.items()))
    if is_instance(data, "pyarrow.dataset", "Dataset"):
        data = data.scanner().to_reader()
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, arrow.RecordBatchReader):
        with contextlib.suppress(arrow.ArrowInvalid):  # The stream is of one column.
            data = arrow.RecordBatchReader.from_stream(data)
    if isinstance(data, arrow.RecordBatchReader):
        return _Stream(data)
    raise TypeError(
        f"{CALLER} takes an Arrow table or stream, a pandas or Polars table, a dict of columns, or "
        f"the path of a Parquet file or folder, but got {type(data).__name__}."
    )


def _index_of(frame: Any) -> list[tuple[Any, Any]]:
    """Returns the levels of a pandas index as columns, unless it only numbers the rows."""
    index = frame.index
    if is_instance(index, "pandas", "RangeIndex") and index.name is None:
        return []
    return [
        (UNNAMED_INDEX if name is None else name, index.get_level_values(level))
        for level, name in enumerate(index.names)
        if name is None or name not in frame.columns
    ]


def _from_columns(pairs: Sequence[tuple[Any, Any]]) -> Source:
    columns = [_plain(column) for _, column in pairs]
    if len(set(map(len, columns))) > 1:
        lengths = {name: len(column) for name, column in pairs}
        raise ValueError(f"{CALLER} needs columns of one length, but got {lengths}.")
    return Source([name for name, _ in pairs], columns)


def _plain(column: Any) -> Any:
    """Converts a column to Arrow, or to NumPy if its items are objects, which Arrow may reject."""
    arrow, column = sys.modules["pyarrow"], unwrapped(column)
    if isinstance(column, arrow.Array | arrow.ChunkedArray | np.ndarray):
        return column
    if is_instance(column, "polars", "Series"):
        kind = column.dtype
        if kind.is_object() or (kind.is_integer() and not is_polars_integer(kind)):
            return np.fromiter(column, object, len(column))
        return column.to_arrow(compat_level=sys.modules["polars"].CompatLevel.newest())
    if is_instance(column, "pandas", "Series", "Index") and not isinstance(column.dtype, np.dtype):
        with contextlib.suppress(TypeError, arrow.ArrowException):  # Arrow has no sparse columns.
            return arrow.array(column)
        return column.to_numpy(object)
    if hasattr(column, "__array__"):
        return np.asarray(column)
    return np.fromiter(column, object, len(column))


def _cut(columns: Piece, length: int) -> Iterator[Piece]:
    for first in range(0, len(columns[0]), length):
        yield [column[first : first + length] for column in columns]
