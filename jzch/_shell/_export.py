"""`python -m jzch export` writes one saved table to a Parquet file."""

from pathlib import Path

from jzch._base import _staging
from jzch._base._files import local_path
from jzch._shell import _text
from jzch._shell._source import Source, SourceTable


def export(source: Source, name: str, out: str, id_dtype: str, overwrite: bool) -> None:
    try:
        import pyarrow.parquet
        import tqdm
    except ImportError as error:
        raise ImportError(f"export needs {error.name}: pip install 'jzch[arrow]'") from None
    table, path = _named(source, name), local_path(out, "export").resolve()
    _check_target(source, path, overwrite)
    # With disable=None, tqdm draws only on a terminal.
    bar = tqdm.tqdm(total=table.size(), unit=" ids", unit_scale=True, disable=None, leave=False)
    with bar, _staging.replacing_file(path) as partial:
        reader = table.reader(id_dtype)
        # A dictionary cannot shrink distinct ids or floats, and trying one is slow.
        with pyarrow.parquet.ParquetWriter(partial, reader.schema, use_dictionary=False) as writer:
            for batch in reader:
                writer.write_batch(batch)
                bar.update(len(batch))
        _check_target(source, path, overwrite)  # Another program may have written it since.
    print(_text.escaped(f"Wrote {table.size():,} ids of {table.name} to {out}"))


def _named(source: Source, name: str) -> SourceTable:
    """Finds a table by its name, or by the escaped form that `describe` prints."""
    found = [table for table in source.tables if table.name == name]
    found = found or [table for table in source.tables if _text.escaped(table.name) == name]
    if len(found) > 1:
        raise ValueError(
            f"{source.path} has {len(found)} tables called {name!r}. Load it in Python, and give "
            "the one that you want to jzch.interop.to_arrow."
        )
    if not found:
        known = ", ".join(sorted(f"'{table.name}'" for table in source.tables)) or "none"
        message = f"{source.path} has no table '{name}'. It has {known}. {source.note}"
        raise ValueError(message.rstrip())
    return found[0]


def _check_target(source: Source, path: Path, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent}. Create it first.")
    if not path.exists():
        return
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file. Give the path of the file to write.")
    if path == source.path:
        raise ValueError(f"{path} is the file that is being exported. Give another path.")
    if not overwrite:
        raise FileExistsError(f"{path} exists. Give another path, or pass --overwrite.")
