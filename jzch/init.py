"""Initial vectors: what an id reads until it has a row, and where its training starts.

Unless it is `learned`, an initial vector is a function of the table's seed and the id alone.
"""

from jzch._base import _checks
from jzch._base._format import Distribution
from jzch._storage._policies import Init

__all__ = ["Init", "learned", "normal", "uniform", "zeros"]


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


def learned(stddev: float = 0.01) -> Init:
    """All the ids without a row read one vector, which their gradients train.

    The table's optimizer treats that vector as one more row, whose gradient is the sum over the ids
    that had no row before the update. A new row starts from the vector that its id was reading.

    Args:
        stddev: Before any training, the vector's elements are normal with this standard deviation.

    Examples:
        Id 7 is trained, and id 8, which the table has never seen, then reads what 7 taught it.

        >>> table = jzch.Table.create(100, 2, init=jzch.init.learned(0))
        >>> tx = jzch.optim.sgd(0.5)
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        >>> table = optax.apply_updates(table, tx.update(grad, tx.init(table), table)[0])
        >>> print(jzch.items(table)[0], jzch.lookup(table, jzch.ids([8])))
        [7] [[-1.5  2. ]]
    """
    return Init(Distribution.LEARNED, 0.0, _checks.real("stddev", stddev, low=0))
