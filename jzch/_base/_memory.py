"""Keeps the process within this machine's memory, and within its limit on memory mappings."""

import contextlib
import gc
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from jax.sharding import AbstractMesh, NamedSharding

from jzch._base._mesh import leading_axes

_T = TypeVar("_T")
_SMALL = 2**26  # An allocation of fewer bytes is not checked.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MAPPINGS, _MAPPING_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_lasting_mappings = 0  # The mappings that remained after JAX's caches were last cleared.


def within_memory(make: Callable[[], _T], size: int, sharding: Any, what: str, advice: str) -> _T:
    """Calls `make`, or raises a MemoryError if its `size` bytes would not fit in host memory.

    Linux grants more memory than it has, and kills the process that fills it. Only this process's
    CPU devices count, since a GPU's allocator raises an error by itself. Nothing is checked while
    tracing, since the program may be for a larger machine.
    """
    if size < _SMALL or isinstance(probe := jax.device_put(np.zeros(1)), jax.core.Tracer):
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
    # Wait until the arrays' pages are written, or the next check would count them as free.
    made: _T = jax.block_until_ready(make())
    return made


def on_host(tree: Any) -> Any:
    """Replaces a tree's concrete JAX arrays with NumPy arrays, as `jax.transfer_guard` allows.

    It first waits for each array, which raises an error if the array could not be allocated. On the
    CPU, JAX's own conversions of such an array hang or abort the process.
    """

    def fetch(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return jax.device_get(leaf.block_until_ready()) if is_concrete else leaf

    return jax.tree.map(fetch, tree)


def make_room_for_a_program() -> None:
    """Drops JAX's compiled programs when they have taken most of the mappings that Linux allows.

    On the CPU, XLA maps memory for each operation that it compiles, which makes over a thousand
    mappings for a write of the JAX backend, and it aborts the process at the limit. Call this
    while tracing, so that a program that is already compiled pays nothing.
    """
    global _lasting_mappings
    with contextlib.suppress(OSError):  # Only Linux has these files and this limit.
        room = int(_MAPPING_LIMIT.read_text()) - _lasting_mappings
        if _count_mappings() - _lasting_mappings > room * 3 // 4:
            jax.clear_caches()
            gc.collect()
            _lasting_mappings = _count_mappings()


def _count_mappings() -> int:
    return _MAPPINGS.read_bytes().count(b"\n")


def _free_memory() -> float:
    """Returns the bytes that this process can still use, or infinity if that is unknown."""
    try:
        machine, own = psutil.virtual_memory(), psutil.Process().memory_info()
    except (OSError, psutil.Error):
        return math.inf
    if sys.platform != "linux":  # macOS makes room as it goes, by compressing others' memory.
        return max(machine.total - own.rss, 0)
    bounds = [machine.available]
    for path in _CONTAINER_LIMITS:  # psutil ignores a container's limits.
        with contextlib.suppress(OSError, ValueError):  # With no limit, the file says "max".
            bounds.append(int(Path(path).read_text()) - (own.rss - own.shared))
    return max(min(bounds), 0)
