"""Admission policies: which new ids get a row, so that ids seen once do not push out good ones.

An id that has not been admitted yet reads its initial vector, and its gradient is discarded.
`jzch.insert` admits every id.
"""

from jzch._base import _checks
from jzch._base._format import MAX_SIGHTINGS, AdmissionKind
from jzch._storage._policies import Admission

__all__ = ["Admission", "after", "with_probability"]


def after(n: int, *, memory: float = 1.0) -> Admission:
    """Admits an id in the n-th update that contains it, for n up to 255.

    Updates are counted in a sketch whose counts decay, so an id's n updates must come close enough
    together. The sketch may overcount: with n = 2, it admits about 2% of new ids in their first
    update.

    Args:
        n: How many updates must contain the id. Repeats within one batch count once.
        memory: The size of the sketch, which takes `8 * memory` bytes per row. Its counts halve
            each time about `n / 2 * memory * capacity` ids have been turned away. If one batch
            turns away more than `memory * capacity` ids, it is possible that no id ever reaches n.

    Examples:
        >>> table = jzch.Table.create(100, 2, admission=jzch.admit.after(2))
        >>> tx = jzch.optim.sgd(0.5)
        >>> opt_state = tx.init(table)
        >>> for batch in [7, 8], [7, 9]:
        ...     grad = jzch.lookup_grad(table, jzch.ids(batch), np.ones((2, 2)))
        ...     updates, opt_state = tx.update(grad, opt_state, table)
        ...     table = optax.apply_updates(table, updates)
        >>> print(jzch.items(table)[0], jzch.stats(table).waiting)
        [7] 3
    """
    n = _checks.integer("n", n, 1, MAX_SIGHTINGS)
    memory = _checks.real("memory", memory, 2**-6, 2**6 + 1)
    return Admission(
        AdmissionKind.AFTER, n, memory, f"after({n})" if memory == 1 else f"after({n}, {memory=})"
    )


def with_probability(p: float) -> Admission:
    """Admits an id with chance `p` in each update that contains it.

    The draw is a function of the table's seed, the id and the step, so runs are reproducible.
    """
    p = _checks.real("p", p)
    if not 0 < p <= 1:
        raise ValueError(f"p must be above 0 and at most 1, but is {p}.")
    return Admission(
        AdmissionKind.BY_CHANCE, max(round(p * 2**32) - 1, 0), 0.0, f"with_probability({p})"
    )
