"""Makes a file's text safe for a terminal, and lays it out in columns."""

import unicodedata
from collections.abc import Sequence


def escaped(text: str) -> str:
    """Writes each character that is not printable as Python would, so the result is one line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str | int | None]]) -> str:
    """Returns a line for each row. A column that has a number is aligned to the right."""
    columns = []
    for values in zip(*rows, strict=True):
        cells = [_cell(value) for value in values]
        width, right = max(map(_width, cells)), any(type(value) is int for value in values)
        pads = ((cell, " " * (width - _width(cell))) for cell in cells)
        columns.append([pad + cell if right else cell + pad for cell, pad in pads])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def _cell(value: str | int | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else escaped(value or "-")


def _width(text: str) -> int:
    """The number of a terminal's columns that the text fills."""
    visible = (c for c in text if not unicodedata.combining(c))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in visible)
