"""Copies arrays to the host, including arrays that are sharded across processes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jzch._base._memory import on_host


def is_local(tree: Any) -> bool:
    """Whether every array of the tree is fully addressable by this process."""
    return all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(tree))


def to_host(array: Any) -> np.ndarray[Any, Any]:
    """Returns the unsharded array. If it spans several processes, they must all make this call."""
    if is_local(array):
        return np.asarray(on_host(array))
    return multihost_utils.process_allgather(array, tiled=True)


def first_shard(array: Any, part: Any = ...) -> np.ndarray[Any, Any]:
    """Copies the shard on this process's first device, or a `part` of it, to the host.

    It returns a copy because a view would prevent the array's donation.
    """
    shard = array.addressable_data(0) if isinstance(array, jax.Array) else array
    return np.array(on_host(shard)[part])


def from_all(value: Any) -> np.ndarray[Any, Any]:
    """Gathers `value` from every process, and stacks the results. All must make this call."""
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(value)


@contextlib.contextmanager
def together(shared: bool, what: str) -> Iterator[None]:
    """Makes every process raise if the block raises in any of them.

    Otherwise the others would hang in their next collective. It does nothing unless `shared`, which
    says that several processes run the block. `what` names the work in the error.
    """
    failed = True
    try:
        yield
        failed = False
    finally:
        if shared and len(failures := np.flatnonzero(from_all(np.int32(failed)))) and not failed:
            raise ValueError(f"{what} failed in process {failures[0]}; see its error.")
