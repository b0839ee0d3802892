"""Batches of clicks, from a file in Criteo's format or made up.

A batch depends on its step alone, so a resumed run sees what an uninterrupted one would.
"""

import gzip
import hashlib
import itertools
import zlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import jzch

COUNTS = [f"I{n}" for n in range(1, 14)]
FEATURES = [f"C{n}" for n in range(1, 27)]
COLUMNS = ["label", *COUNTS, *FEATURES]
FORMAT = "A line has a label (0 or 1), 13 whole numbers and 26 hexadecimal ids, separated by tabs."
CHUNK = 50_000  # Lines that are held as text at one time.


class DataError(ValueError):
    """The clicks cannot be used; the message says why."""


class Batch(NamedTuple):
    clicked: np.ndarray  # float32 [n]
    counts: np.ndarray  # float32 [n, 13], NaN where missing
    ids: jzch.Ids  # [n, 26]

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return Batch(self.clicked[rows], self.counts[rows], self.ids[rows])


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
    """Clicks that follow from a hidden effect of each id. Popular ids fade, and new ones arrive."""

    name = "synthetic"
    size = 100_000  # What counts as one pass. The stream has no end.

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

    Copies with a header, with commas or semicolons for tabs, or with a separator at the end of each
    line, are read too.
    """
    chunks, layout = [], None
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            numbered = enumerate(itertools.islice(file, limit), 1)
            while lines := dict(itertools.islice(numbered, CHUNK)):
                filled = pd.Series(lines).loc[lambda lines: lines.str.contains(r"[^\s,;]")]
                if filled.empty:
                    continue
                layout = layout or _layout(filled.head(100))
                if len(cells := _cells(filled, *layout)):
                    chunks.append(_parse(cells))
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}") from None
    except DataError as error:
        raise DataError(f"{path}: {error} {FORMAT}") from None
    if not chunks:
        raise DataError(f"{path} has no clicks. {FORMAT}")
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)


def _layout(lines: pd.Series) -> tuple[str, bool]:
    """Return the separator, and whether another follows the last cell of each line.

    One line cannot tell: with a cell too many and an empty last id, it also ends in a separator.
    """
    separator = max("\t;,", key=lambda mark: lines.str.count(mark).sum())
    return separator, (lines.str.count(separator) == len(COLUMNS)).mean() > 0.5


def _cells(lines: pd.Series, separator: str, trailing: bool) -> pd.DataFrame:
    """Split lines, indexed by their numbers, into text cells. Drop headers.

    `pd.read_csv` would fill up a line that has lost a cell, and so put ids in the wrong tables.
    """
    if trailing:
        lines = lines.str.rstrip(" \n").str.removesuffix(separator)
    widths = lines.str.count(separator) + 1
    if (wrong := widths != len(COLUMNS)).any():
        line = wrong.idxmax()
        raise DataError(f"line {line} has {widths[line]} cell(s), not {len(COLUMNS)}.")
    cells = pd.DataFrame(lines.str.split(separator).tolist(), lines.index, COLUMNS, dtype=str)
    cells = cells.apply(lambda column: column.str.strip(' "\n').str.lower())
    # Another header may mean another order of columns, and is refused as a bad label.
    return cells[(cells != [name.lower() for name in COLUMNS]).any(axis=1)]


def _parse(cells: pd.DataFrame) -> Batch:
    rules = [
        (["label"], r"[01](\.0)?", "0 or 1"),
        (COUNTS, r"(-?[0-9]{1,18}(\.0)?)?", "a whole number"),  # pandas writes 3 as 3.0.
        (FEATURES, r"[0-9a-f]{0,16}", "a hexadecimal id (a spreadsheet may have made it a number)"),
    ]
    for columns, pattern, meaning in rules:
        for name in columns:
            if (bad := ~cells[name].str.fullmatch(pattern)).any():
                line = bad.idxmax()
                raise DataError(
                    f"line {line} has {cells[name][line]!r} for {name}, which is not {meaning}."
                )
    text = cells[FEATURES].to_numpy()
    ids = np.array([int(cell or "0", 16) for cell in text.ravel()], np.uint64).reshape(text.shape)
    return Batch(
        cells.label.to_numpy().astype(np.float32),
        cells[COUNTS].replace("", "nan").to_numpy().astype(np.float32),
        jzch.ids(np.ma.masked_array(ids, text == "")),
    )
