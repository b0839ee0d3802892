"""Initial vectors: what an id reads until it has a row, and where its training starts.

An initial vector is a function of the table's seed and the id alone.
"""

import dataclasses

from jzch import _checks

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


def uniform(low: float = -0.01, high: float | None = None) -> Init:
    """Elements are independent and uniform from `low` to `high`.

    With one bound, as in `uniform(0.05)`, the range is symmetric about zero.
    """
    low = _checks.real("low", low)
    if high is None:
        low, high = -abs(low), abs(low)
    return Init(2, low, _checks.real("high", high, low=low) - low)
