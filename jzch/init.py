"""Initial vectors: what an id reads until it has a row, and where its training starts.

An initial vector is a function of the table's seed and the id alone.
"""

import dataclasses

from jzch._base import _checks

__all__ = ["Init", "normal", "uniform", "zeros"]


@dataclasses.dataclass(frozen=True, repr=False)
class Init:
    """A distribution of initial vectors. Make one with `normal`, `uniform` or `zeros`."""

    _kind: int
    _offset: float
    _scale: float

    def __repr__(self) -> str:
        low, high = self._offset, self._offset + self._scale
        return ("zeros()", f"normal({self._scale:g})", f"uniform({low:g}, {high:g})")[self._kind]


def zeros() -> Init:
    """Every initial vector is zero."""
    return Init(0, 0.0, 0.0)


def normal(stddev: float = 0.01) -> Init:
    """Elements are independent and normal, with mean zero."""
    return Init(1, 0.0, _checks.real("stddev", stddev, low=0))


def uniform(first: float = 0.01, second: float | None = None, /) -> Init:
    """Elements are independent and uniform: `uniform(low, high)`, or `uniform(b)` from -b to b."""
    if second is None:
        bound = _checks.real("bound", first, low=0)
        return Init(2, -bound, 2 * bound)
    low = _checks.real("low", first)
    return Init(2, low, _checks.real("high", second, low=low) - low)
