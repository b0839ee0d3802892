"""Refuses arrays that this machine's memory cannot hold."""

import contextlib
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import AbstractMesh, NamedSharding

from jzch._base._mesh import leading_axes

_T = TypeVar("_T")
_SMALL = 2**26  # Bytes that are not worth asking the system about.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def within_memory(make: Callable[[], _T], size: int, sharding: Any, what: str, advice: str) -> _T:
    """Makes arrays of `size` bytes in all, unless this process's CPU devices lack the memory.

    Linux grants more memory than it has, and kills the process that fills it. A GPU's allocator
    raises an error by itself. A trace is let through: it may be for a larger machine.
    """
    if size < _SMALL or isinstance(probe := jnp.zeros(1), jax.core.Tracer):
        return make()
    if isinstance(sharding, NamedSharding):
        size //= math.prod(sharding.mesh.shape[axis] for axis in leading_axes(sharding))
    if sharding is None or isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        sharding = probe.sharding
    needed = size * sum(device.platform == "cpu" for device in sharding.addressable_devices)
    if needed > (free := _free_memory()):
        raise MemoryError(
            f"{what} needs {needed / 1e9:,.2f} GB of this machine's memory, but {free / 1e9:,.2f} "
            f"GB are free. {advice}"
        )
    # Until its pages are written, the next check would count them as free.
    made: _T = jax.block_until_ready(make())
    return made


def _free_memory() -> float:
    """The bytes that this process can still fill. Unknown is infinite."""
    try:
        machine, own = psutil.virtual_memory(), psutil.Process().memory_info()
    except (OSError, psutil.Error):
        return math.inf
    if sys.platform != "linux":  # macOS makes room as it goes, by compressing others' memory.
        return max(machine.total - own.rss, 0)
    bounds = [machine.available]
    for path in _CONTAINER_LIMITS:  # psutil does not know of these.
        with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
            bounds.append(int(Path(path).read_text()) - (own.rss - own.shared))
    return max(min(bounds), 0)
