"""Makes a table's vectors, or an optimizer's rows, in pinned host memory.

An array's type says which memory it is in, so this works under `jit` and `shard_map`. The kernels
take rows wherever they are; see `jzch.ffi._calls`.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jzch import _backend
from jzch._base import _moves
from jzch._base._moves import HOST, MEMORY_KIND, in_host_memory

_Tree = TypeVar("_Tree")
# There both kinds are the same RAM, and JAX aborts if a donated array changes its kind.
_ONE_MEMORY = {"cpu"}


def zeros(shape: tuple[int, ...], dtype: DTypeLike, on_host: bool) -> jax.Array:
    """One shard's zeros. Those for host memory never pass through device memory."""
    if not on_host:
        return _backend.zeros(shape, dtype)

    def on_cpu() -> jax.Array:
        return jax.device_put(_backend.zeros(shape, dtype), HOST)

    elsewhere = _moves.on_host(lambda: jnp.zeros(shape, dtype), HOST)
    return jax.lax.platform_dependent(cpu=on_cpu, default=elsewhere)


def moved(array: Any) -> Any:
    """Under `jit`, the array in host memory. One that is there already is not copied.

    An argument may be there though its type does not say so, as after stock Orbax has restored it
    to one device. XLA aborts on a GPU if a program then treats it as device memory.
    """
    if array is None or in_host_memory(array) or jax.default_backend() in _ONE_MEMORY:
        return array
    return jax.device_put(array, HOST)


def retyped(tree: _Tree) -> _Tree:
    """Gives the host arrays on one device their memory in their types, and copies nothing.

    JAX drops it from the `data` of a shard, and from an array that is put together from one.
    """

    def retype(array: Any) -> Any:
        if not in_host_memory(array) or jax.typeof(array).memory_space == HOST:
            return array
        mesh = Mesh([*array.devices()], "shard")
        named = NamedSharding(mesh, PartitionSpec(), memory_kind=MEMORY_KIND)
        return jax.device_put(jax.device_put(array, named), array.sharding)

    typed: _Tree = jax.tree.map(retype, tree)
    return typed
