"""Initial vectors: what an id reads until it has a row, and where its training starts.

An initial vector is a function of the table's seed and the id alone.
"""

from jzch._base import _checks
from jzch._base._format import Distribution
from jzch._storage._policies import Init

__all__ = ["Init", "normal", "uniform", "zeros"]


def zeros() -> Init:
    """Every initial vector is zero."""
    return Init(Distribution.ZEROS, 0.0, 0.0)


def normal(stddev: float = 0.01) -> Init:
    """Elements are independent and normal, with mean zero and standard deviation `stddev`.

    Examples:
        >>> table = jzch.Table.create(100, 2, init=jzch.init.normal(0.5))
        >>> vectors = jzch.lookup(table, jzch.ids(np.arange(10_000)))
        >>> print(f"{np.std(np.asarray(vectors)):.1f}")
        0.5
    """
    return Init(Distribution.NORMAL, 0.0, _checks.real("stddev", stddev, low=0))


def uniform(first: float = 0.01, second: float | None = None, /) -> Init:
    """Elements are independent and uniform from `first` to `second`.

    With only one argument, they range from `-first` to `first`.
    """
    if second is None:
        bound = _checks.real("bound", first, low=0)
        return Init(Distribution.UNIFORM, -bound, 2 * bound)
    low = _checks.real("low", first)
    return Init(Distribution.UNIFORM, low, _checks.real("high", second, low=low) - low)
