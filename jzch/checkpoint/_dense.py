"""Restores the leaves that belong to no table: arrays, random keys and numbers."""

from typing import Any

import jax
import numpy as np

from jzch._base._checks import is_key
from jzch._storage._config import DTYPES
from jzch.checkpoint import _devices
from jzch.checkpoint._stored import Stored


def check(name: str, source: Stored, leaf: Any) -> None:
    shape, dtype = _stored_form(leaf)
    on_host = isinstance(leaf, np.ndarray | np.generic | int | float)
    if not on_host and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{name!r} is {dtype}, which JAX would cut to 32 bits. Give `like` a NumPy array "
            "there, or turn x64 on."
        )
    floats = {source.dtype, dtype} <= {*map(np.dtype, DTYPES)}  # As a table may change its own.
    fits = source.shape == shape and (source.dtype == dtype or floats)
    if source.shape == shape == () and not fits:  # A Python number becomes an array in a step.
        value = source.read()
        fits = value.dtype.kind == dtype.kind == "f" or bool(value.astype(dtype) == value)
    if not fits:
        raise ValueError(
            f"{name!r} was saved as {source.dtype}{list(source.shape)}, but `like` has "
            f"{dtype}{list(shape)}. Only a table can change its size, and its optimizer state "
            "when both are restored together."
        )


def is_weak(leaf: Any) -> bool:
    """A weakly typed scalar must come back as one, or a compiled step would not fit it."""
    return getattr(leaf, "weak_type", False) and leaf.shape == ()


def load(source: Stored | None, leaf: Any, sharding: Any) -> Any:
    shape, dtype = _stored_form(leaf)

    def read(index: _devices.Index) -> Any:
        if source is None:
            return np.zeros(shape, dtype)[index]
        return source.read(index).astype(dtype, copy=False)

    if isinstance(leaf, np.ndarray):
        return read(())
    if isinstance(leaf, int | float | np.generic):
        return type(leaf)(read(()))
    if is_key(leaf):
        data = _devices.build(shape, dtype, sharding, read, whole=True)
        with jax.set_mesh(None):
            return jax.random.wrap_key_data(data, dtype=leaf.dtype)
    if is_weak(leaf):
        return read(()).item()
    return _devices.build(shape, dtype, sharding, read, whole=True)


def _stored_form(leaf: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if is_key(leaf):
        with jax.set_mesh(None):
            leaf = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
    return tuple(leaf.shape), np.dtype(leaf.dtype)
