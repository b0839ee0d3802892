"""The entries of a state dict, whose values are NumPy's, JAX's or torch's."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch.interop._lazy_tensor import Array, LazyTensor, covers, dtype_name, to_numpy

_Pieces = list[tuple[Sequence[int], Any]]  # Each piece's offsets, and its tensor.


def entries_of(
    state: Mapping[Any, Any], prefix: str = ""
) -> Iterator[tuple[str, Callable[[], LazyTensor]]]:
    """Nested keys are joined with dots, as they are in a checkpoint's folder."""
    for name, value in state.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from entries_of(value, f"{key}.")
        else:
            yield key, functools.partial(_open, key, value)


def _open(key: str, value: Any) -> LazyTensor:
    if isinstance(value, np.ndarray | jax.Array):
        array = value if value.ndim else value.reshape(1)
        return LazyTensor(array.shape, array.dtype.name, lambda i, j: np.asarray(array[i:j]))
    torch = sys.modules.get("torch")  # If `value` is a tensor, torch is already imported.
    if torch is None or not isinstance(value, torch.Tensor):
        raise ValueError(f"{key!r} is of type {type(value).__name__}, not a tensor or an array.")
    value = value if value.size() else value.reshape(1)
    shape, pieces = tuple(value.size()), _pieces(value)
    if not covers(shape, (tensor.size() for _, tensor in pieces)):
        raise ValueError(
            f"this rank holds only a part of {key!r}. Save the state of all the ranks with "
            "torch.distributed.checkpoint.save, and pass that folder."
        )
    if any(tensor.device.type == "meta" for _, tensor in pieces):
        raise ValueError(f"{key!r} is on the meta device, so it has no values.")
    dtype = dtype_name(value.dtype)
    return LazyTensor(shape, dtype, functools.partial(_read, torch, pieces, shape, dtype))


def _pieces(value: Any) -> _Pieces:
    """Returns the pieces that this rank holds of a ShardedTensor, a DTensor or a plain tensor."""
    if hasattr(value, "to_local"):
        if any(placement.is_partial() for placement in value.placements):
            return []
        value = value.to_local()
        if hasattr(value, "local_offsets"):  # TorchRec's wrapper for several shards in a DTensor.
            return list(zip(value.local_offsets(), value.local_shards(), strict=True))
    elif hasattr(value, "local_shards"):
        return [(shard.metadata.shard_offsets, shard.tensor) for shard in value.local_shards()]
    return [((0,) * len(value.size()), value)]


def _read(
    torch: Any, pieces: _Pieces, shape: tuple[int, ...], dtype: str, start: int, stop: int
) -> Array:
    rows = np.empty((stop - start, *shape[1:]), jnp.dtype(dtype))
    for (top, *offsets), tensor in pieces:
        height, *sizes = tensor.size()
        first, last = max(start, top), min(stop, top + height)
        if first < last:
            columns = (slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
            # A key-value table's tensor is a view of a store, and can be sliced only by `narrow`.
            part = tensor.narrow(0, first - top, last - first)
            rows[first - start : last - start, *columns] = to_numpy(torch, part)
    return rows
