"""Split a delimited text file into cells. They stay text, so no id passes through a float."""

import contextlib
import csv
import gzip
import io
import re
import statistics
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

SEPARATORS = ("\t", ";", "::", ",", "|")  # In order of preference.
SAMPLE_LINES, SAMPLE_BYTES = 100, 2**18  # Limits on the search for the separator and the header.


class FormatError(ValueError):
    """The file's content cannot be used; the message says why."""


def plain(heading: str) -> str:
    """Return a heading in lower case, without punctuation or a RecBole type such as `:token`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", heading.strip().lower())


@contextlib.contextmanager
def table(
    path: Path,
    error: type[Exception],
    in_table: Callable[[list[str]], bool],
    *,
    lines: int | None = None,
    chunk: int = 1_000_000,
    strict: bool = False,
) -> Iterator[tuple[list[int], Iterator[pd.DataFrame]]]:
    """Yield the line numbers of a UTF-8 file's titles, and the table below them in chunks.

    Titles are lines of text above the table. A chunk has stripped cells, indexed by line number,
    and no blank lines. It has one more column than the table, for lines that end in a separator or
    have a cell too many.

    Args:
        path: The file. It is unpacked if its name ends in .gz.
        error: The exception to raise, with the file's name, if reading fails or if the `with` block
            raises a `FormatError`.
        in_table: Whether a line with these cells is part of the table, even if it is short.
        lines: The most lines to read.
        chunk: The most lines in a chunk.
        strict: If true, the cells that a short line lacks are NaN and not empty. This is slower.
    """
    opener = gzip.open if path.suffix == ".gz" else open
    above: list[str] = []
    try:
        with io.BufferedReader(opener(path, "rb"), SAMPLE_BYTES) as file:
            sample = file.peek()  # Peek, because a pipe cannot be rewound.
            separator, width, above = _layout(sample, in_table)
            # `skiprows` would count a quoted title of two lines as one, and so skip the header.
            file.read(sum(map(len, sample.splitlines(keepends=True)[: len(above)])))
            chunks = pd.read_csv(
                file,
                encoding="utf-8-sig",
                encoding_errors="backslashreplace",  # Keeps ids that are not UTF-8 distinct.
                sep=separator,
                engine="python" if strict or separator == "::" else "c",
                names=range(width + 1),
                nrows=None if lines is None else max(lines - len(above), 0),
                chunksize=chunk,
                dtype=str,
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
            )
            titles = [n for n, line in enumerate(above, 1) if re.match(r"(?!# |sep=).*\w", line)]
            tidy = (_tidy(cells, separator, len(above), strict) for cells in chunks)
            yield titles, (cells for cells in tidy if len(cells))
    except (OSError, EOFError, zlib.error) as cause:
        raise error(f"Cannot read {path}: {getattr(cause, 'strerror', '') or cause}.") from None
    except (csv.Error, pd.errors.ParserError) as cause:
        fault = str(cause).strip()
        if long := re.search(r"line (\d+), saw (\d+)", fault):
            fault = f"line {int(long[1]) + len(above)} has {long[2]} cells, more than the others"
        raise error(
            f"{path}: {fault}. Put quotes around a cell that contains the separator, "
            "and double any quotes in it."
        ) from None
    except FormatError as cause:
        raise error(f"{path}: {cause}") from None


def _layout(sample: bytes, in_table: Callable[[list[str]], bool]) -> tuple[str, int, list[str]]:
    """Return the separator, the number of columns and the lines above the table."""
    if b"\0" in sample:
        raise FormatError("this is not UTF-8 text. Unpack it, or save it as CSV in UTF-8.")
    lines = [
        line.decode("utf-8-sig", "replace").strip(" ")
        for line in sample.splitlines()[:SAMPLE_LINES]
    ]
    for separators in (SEPARATORS, " "):
        found = []
        for sep in separators:
            rows = [_split(line, sep) for line in lines]
            widths = [len(row) for row in rows if row]
            width = max(statistics.multimode(widths), default=0)
            for n, row in enumerate(rows if width >= 3 else []):
                full = len(row) >= width - 1 and sum(bool(cell.strip()) for cell in row) >= 3
                if (full and not lines[n].startswith("# ")) or (row and in_table(row)):
                    found.append((widths.count(width), sep, max(width, len(row)), lines[:n]))
                    break
        if found:  # The best separator gives the most lines the same number of cells.
            return max(found, key=lambda layout: layout[0])[1:]
    first = next((line for line in lines if line.strip()), None)
    raise FormatError(
        "expected three or more cells on each line, separated by commas, semicolons, tabs or '::', "
        f"but the file {'is empty' if first is None else f'starts {first[:80]!r}'}."
    )


def _split(line: str, separator: str) -> list[str]:
    if line and separator == "::":
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator[0], skipinitialspace=True))


def _tidy(cells: pd.DataFrame, separator: str, above: int, strict: bool) -> pd.DataFrame:
    padding = ' \t"' if separator == "::" else None  # With "::", pandas leaves quotes in place.
    stripped = cells.fillna("").apply(lambda column: column.str.strip(padding))
    kept = (stripped.where(cells.notna()) if strict else stripped)[(stripped != "").any(axis=1)]
    return kept.set_axis(kept.index + above + 1)
