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
# On these platforms, host and device memory are the same RAM, and JAX aborts if a donated array
# changes its memory kind.
_ONE_MEMORY = {"cpu"}


def zeros(shape: tuple[int, ...], dtype: DTypeLike, on_host: bool) -> jax.Array:
    """Makes one shard's zeros. With `on_host`, they never pass through device memory."""
    if not on_host:
        return _backend.zeros(shape, dtype)

    def on_cpu() -> jax.Array:
        return jax.device_put(_backend.zeros(shape, dtype), HOST)

    elsewhere = _moves.on_host(lambda: jnp.zeros(shape, dtype), HOST)
    return jax.lax.platform_dependent(cpu=on_cpu, default=elsewhere)


def moved(array: Any) -> Any:
    """Under `jit`, moves an array to host memory. An array that is already there is not copied.

    An argument may be in host memory although its type does not say so, as after stock Orbax has
    restored it to one device. XLA aborts on a GPU if a program then treats it as device memory.
    """
    if array is None or in_host_memory(array) or jax.default_backend() in _ONE_MEMORY:
        return array
    return jax.device_put(array, HOST)


def retyped(tree: _Tree) -> _Tree:
    """Makes the types of single-device arrays in host memory say so, without copying the arrays.

    JAX drops the memory space from the type of a shard's `data`, and from the type of an array that
    is assembled from such a shard.
    """

    def retype(array: Any) -> Any:
        if not in_host_memory(array) or jax.typeof(array).memory_space == HOST:
            return array
        mesh = Mesh([*array.devices()], "shard")
        named = NamedSharding(mesh, PartitionSpec(), memory_kind=MEMORY_KIND)
        return jax.device_put(jax.device_put(array, named), array.sharding)

    return jax.tree.map(retype, tree)
