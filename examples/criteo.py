"""Batches of clicks, either read from a file in Criteo's format or generated.

A batch depends on its step alone, so a resumed run sees the same batches as an uninterrupted run.
"""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import delimited
import jax
import numpy as np
import pandas as pd
from delimited import FormatError

import jzch

COUNTS = [f"I{n}" for n in range(1, 14)]
FEATURES = [f"C{n}" for n in range(1, 27)]
COLUMNS = ["label", *COUNTS, *FEATURES]
FORMAT = (
    "A line has a label (0 or 1), 13 whole numbers and 26 hexadecimal ids, in that order or under "
    "the headings Label, I1 to I13 and C1 to C26."
)
LABEL = r"[01](\.0)?"
CHUNK = 50_000  # Lines that are held as text at one time.


class DataError(ValueError):
    """The clicks cannot be used; the message says why."""


class Batch(NamedTuple):
    clicked: np.ndarray  # float32 [n]
    counts: np.ndarray  # float32 [n, 13], NaN where missing
    ids: jzch.Ids  # [n, 26]

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return Batch(self.clicked[rows], self.counts[rows], self.ids[rows])

    def columns(self) -> dict[str, np.ndarray]:
        """Return each feature's ids, masked where they are missing."""
        ids = np.ma.masked_array(self.ids.to_numpy(), ~self.ids.present)
        return dict(zip(FEATURES, ids.T, strict=True))


class Recorded:
    """A file's clicks, in their order. The last tenth is held out."""

    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.clicks = read(path, limit)
        self.size = len(self.clicks.clicked) * 9 // 10
        if len(set(self.clicks.clicked[self.size :])) < 2:
            raise DataError(
                f"{path}: the last tenth is held out, and needs lines with each label, 0 and 1. "
                "Use more lines, or shuffle them if they are sorted by label."
            )
        digest = hashlib.sha256()
        for array in jax.tree.leaves(self.clicks):
            digest.update(array.tobytes())
        self.name = digest.hexdigest()[:12]

    def batch(self, step: int, size: int) -> Batch:
        return self.clicks.take((step * size + np.arange(size)) % self.size)

    def held_out(self, step: int) -> Batch:
        return self.clicks.take(slice(self.size, None))


class Synthetic:
    """Clicks drawn from a hidden effect of each id. New ids gradually replace the popular ones."""

    name = "synthetic"
    size = 100_000  # The stream is endless, and this many clicks count as one pass.

    def batch(self, step: int, size: int) -> Batch:
        return self._draw(np.random.default_rng([0, step]), step, size)

    def held_out(self, step: int) -> Batch:
        return self._draw(np.random.default_rng([1, step]), step, 5000)

    def _draw(self, rng: np.random.Generator, step: int, size: int) -> Batch:
        spread = np.geomspace(3, 3000, len(FEATURES))  # Roughly, the ids in use at one time.
        ranks = (spread * (rng.gamma(2, size=(size, len(FEATURES))) / 4 + step / 500)).astype(int)
        numbers = ranks * len(FEATURES) + np.arange(len(FEATURES))
        ids = pd.util.hash_array(numbers.ravel()).reshape(numbers.shape)
        missing = rng.random(ids.shape) < 0.1
        counts = rng.geometric(0.2, (size, len(COUNTS))).astype(np.float32)
        logits = ((ids / 2**64 - 0.5) * ~missing).sum(axis=1) + 0.5 * np.log(counts[:, 0]) - 2
        clicked = (logits > rng.logistic(size=size)).astype(np.float32)
        return Batch(clicked, counts, jzch.ids(np.ma.masked_array(ids, missing)))


def read(path: Path, limit: int | None = None) -> Batch:
    """Read up to `limit` lines of a file, or of a .gz. Any cell but the label may be empty.

    Under a header, the columns may be in any order, and other columns are ignored.
    """
    # Without `strict`, a line that has lost a cell would put its ids in the wrong tables.
    table = delimited.table(path, DataError, _in_table, lines=limit, chunk=CHUNK, strict=True)
    with table as (_, chunks):
        batches = [_parse(cells) for cells in _select(chunks) if len(cells)]
    if not batches:
        raise DataError(f"{path} has no clicks. {FORMAT}")
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)


def _is_header(row: list[str]) -> bool:
    """Return whether a line has the heading of the label or of a count.

    The headings C1 to C26 prove nothing, because they are also valid hexadecimal ids.
    """
    return any(re.fullmatch(r"label|i\d+", delimited.plain(cell)) for cell in row)


def _in_table(row: list[str]) -> bool:
    return bool(re.fullmatch(LABEL, row[0].strip())) or _is_header(row)


def _select(chunks: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Check the length of each line, drop headers, and yield the cells of `COLUMNS`."""
    header: list[str] = []
    for cells in chunks:
        widths = cells.count(axis=1)
        if not header:
            top = list(cells.iloc[0].dropna())
            header = (top if top[-1] else top[:-1]) if _is_header(top) else COLUMNS
            positions = _positions(header)
            # Decide by majority whether lines end in a separator. A single line does not show it,
            # because its last id may be empty.
            trailing = (widths.iloc[int(_is_header(top)) :] == len(header) + 1).mean() > 0.5
        named = cells.reindex(columns=positions).fillna("").astype(str).set_axis(COLUMNS, axis=1)
        named = named.apply(lambda column: column.str.lower())
        data = (named != [header[n].lower() for n in positions]).any(axis=1)
        if trailing:
            widths -= cells.to_numpy()[np.arange(len(cells)), widths - 1] == ""
        if (wrong := data & (widths != len(header))).any():
            line = wrong.idxmax()
            raise FormatError(
                f"line {line} has {widths[line]} cell(s), not {len(header)}. {FORMAT}"
            )
        yield named[data]


def _positions(header: list[str]) -> list[int]:
    """Return where each of `COLUMNS` is in a header."""
    plain = [delimited.plain(heading) for heading in header]
    if absent := [name for name in COLUMNS if name.lower() not in plain]:
        raise FormatError(f"the header lacks {', '.join(absent)}. {FORMAT}")
    if repeated := [name for name in COLUMNS if plain.count(name.lower()) > 1]:
        raise FormatError(f"the header repeats {', '.join(repeated)}. Keep one column of each.")
    return [plain.index(name.lower()) for name in COLUMNS]


def _parse(cells: pd.DataFrame) -> Batch:
    rules = [
        (["label"], LABEL, "0 or 1"),
        (COUNTS, r"(-?[0-9]{1,18}(\.0)?)?", "a whole number"),  # pandas writes 3 as 3.0.
        (FEATURES, r"[0-9a-f]{0,16}", "a hexadecimal id (a spreadsheet may have made it a number)"),
    ]
    for columns, pattern, meaning in rules:
        for name in columns:
            if (bad := ~cells[name].str.fullmatch(pattern)).any():
                line = bad.idxmax()
                raise FormatError(
                    f"line {line} has {cells[name][line]!r} for {name}, which is not {meaning}. "
                    + FORMAT
                )
    text = cells[FEATURES].to_numpy()
    ids = np.array([int(cell or "0", 16) for cell in text.ravel()], np.uint64).reshape(text.shape)
    return Batch(
        cells.label.to_numpy().astype(np.float32),
        cells[COUNTS].replace("", "nan").to_numpy().astype(np.float32),
        jzch.ids(np.ma.masked_array(ids, text == "")),
    )
