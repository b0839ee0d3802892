"""Brings arrays to the host, also where several processes have parts of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jzch._base._memory import on_host


def is_local(tree: Any) -> bool:
    """Whether this process has all of every array."""
    return all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(tree))


def to_host(array: Any) -> np.ndarray[Any, Any]:
    """The whole array. If other processes hold part of it, they must all make this call."""
    if is_local(array):
        return np.asarray(on_host(array))
    return multihost_utils.process_allgather(array, tiled=True)


def first_shard(array: Any, part: Any = ...) -> np.ndarray[Any, Any]:
    """A copy of what this process's first device has, or of a part. A view prevents donation."""
    shard = array.addressable_data(0) if isinstance(array, jax.Array) else array
    return np.array(on_host(shard)[part])


def from_all(value: Any) -> np.ndarray[Any, Any]:
    """Each process's value, stacked. They must all make this call."""
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(value)


@contextlib.contextmanager
def together(shared: bool, what: str) -> Iterator[None]:
    """Work of one process. If any fails at it, all raise, and none waits in the next collective."""
    failed = True
    try:
        yield
        failed = False
    finally:
        if shared and len(failures := np.flatnonzero(from_all(np.int32(failed)))) and not failed:
            raise ValueError(f"{what} failed in process {failures[0]}; see its error.")
