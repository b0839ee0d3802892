"""Reads a table's gradient on the host."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jzch._base import _checks
from jzch._base._contract import bag_ids_of
from jzch._base._hosts import to_host
from jzch._inputs import _batch
from jzch._inputs._ids import Ids
from jzch._ops._sparse_grad import SparseGrad, check_single, is_sparse_grad

_BLOCK = 1 << 20  # How many numbers are summed at a time.


def gradients_in(tree: Any) -> list[SparseGrad]:
    return [*filter(is_sparse_grad, jax.tree.leaves(tree, is_leaf=is_sparse_grad))]


def by_id(
    grads: Sequence[SparseGrad], name: str | None
) -> tuple[npt.NDArray[np.uint64], npt.NDArray[np.float32]]:
    """Returns one table's ids in ascending order, and the sum of each id's gradients."""
    if not _checks.is_concrete(grads):
        raise TypeError("jzch.items reads a gradient on the host, so return it from the jit.")
    names = [[*grad._spec.names] if grad._spec else [""] for grad in grads]
    chosen = [i for i, own in enumerate(names) if name is None or name in own]
    if len(chosen) != 1:
        raise _which(names)
    grad, own = check_single(grads[chosen[0]], "jzch.items"), names[chosen[0]]
    with jax.set_mesh(None):
        parts = jax.tree.map(to_host, grad._parts)
        values, batch, _ = jax.tree.map(np.asarray, _batch.join(parts, grad._features))
        bag_ids = np.asarray(bag_ids_of(batch, len(values)))
    # The gradient of one table of a stack, as `lookup_grad` makes it, needs no name.
    taken = batch.table_ids >= 0 if name is None else batch.table_ids == own.index(name)
    if len(np.unique(batch.table_ids[taken])) > 1:
        raise _which(names)
    ids, places = np.unique(
        Ids(batch.low, batch.high, taken).to_numpy()[taken], return_inverse=True
    )
    # Bags that are not intact may have bag ids that are out of range.
    bag_ids = bag_ids[taken].clip(0, len(values) - 1)
    scales = np.ones(len(bag_ids)) if batch.scales is None else batch.scales[taken].astype(float)
    sums, step = np.zeros((len(ids), grad._features)), max(_BLOCK // grad._features, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        for first in range(0, len(bag_ids), step):
            block = slice(first, first + step)
            np.add.at(sums, places[block], values[bag_ids[block]] * scales[block, None])
        return ids, sums.astype(np.float32)


def _which(names: Sequence[Sequence[str]]) -> ValueError:
    known = [name for own in names for name in own if name]
    return ValueError(
        "jzch.items needs the gradient of one table. Pass that part of the gradients"
        + (f", or a `name` among {known}." if known else ".")
    )
