"""Restores the leaves that belong to no table: arrays, random keys and numbers."""

from typing import Any

import jax
import numpy as np

from jzch._base._checks import is_key
from jzch._storage._config import DTYPES
from jzch.checkpoint import _devices, _encoded
from jzch.checkpoint._stored import Stored


def check(name: str, source: Stored, leaf: Any) -> None:
    if _may_be_encoded(source, leaf):
        _decoded(name, source, leaf)
        return
    shape, dtype = _stored_form(leaf)
    on_host = isinstance(leaf, np.ndarray | np.generic | int | float)
    if not on_host and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{name!r} is {dtype}, which JAX would cut to 32 bits. Give `like` a NumPy array "
            "there, or turn x64 on."
        )
    # Dense arrays may change between the dtypes that a table may: float32 and bfloat16.
    floats = {source.dtype, dtype} <= {*map(np.dtype, DTYPES)}
    fits = source.shape == shape and (source.dtype == dtype or floats)
    # A jitted step turns a Python number into an array, so a scalar's dtype may differ.
    if source.shape == shape == () and not fits:
        value = source.read()
        with np.errstate(over="ignore", invalid="ignore"):
            same = value.astype(dtype).item() == value.item()
        fits = same or value.dtype.kind == dtype.kind == "f"
    if not fits:
        raise _misfit(name, source, dtype, shape)


def is_weak(leaf: Any) -> bool:
    """Whether a leaf is a weakly typed scalar, which must stay so to fit a compiled step."""
    return getattr(leaf, "weak_type", False) and leaf.shape == ()


def load(source: Stored | None, leaf: Any, sharding: Any) -> Any:
    name = source.label() if source else ""
    if source is not None and _may_be_encoded(source, leaf):
        return _decoded(name, source, leaf)
    shape, dtype = _stored_form(leaf)

    def read(index: _devices.Index) -> Any:
        if source is None:
            return np.zeros(shape, dtype)[index]
        return _cast(name, source.read(index), dtype)

    if isinstance(leaf, np.ndarray):
        return read(()).astype(leaf.dtype, copy=False)
    if isinstance(leaf, int | float | np.generic):
        return type(leaf)(read(()))
    if is_key(leaf):
        data = _devices.build(shape, dtype, sharding, read, at_once=True)
        with jax.set_mesh(None):
            return jax.random.wrap_key_data(data, dtype=leaf.dtype)
    if is_weak(leaf):
        return read(()).item()
    return _devices.build(shape, dtype, sharding, read, at_once=True)


def _stored_form(leaf: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if is_key(leaf):
        with jax.set_mesh(None):
            leaf = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
    dtype = np.dtype(leaf.dtype)
    return tuple(leaf.shape), dtype if dtype.isnative else dtype.newbyteorder("=")


def _cast(name: str, saved: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Casts with rounding to nearest, and raises if a finite number would become infinite."""
    with np.errstate(over="ignore"):
        cast = saved.astype(dtype, copy=False)
    if cast is not saved and (np.isinf(cast) & np.isfinite(saved)).any():
        raise ValueError(
            f"{name!r} has a number too large for {dtype}. Give `like` {saved.dtype} there, as it "
            "was saved."
        )
    return cast


def _may_be_encoded(source: Stored, leaf: Any) -> bool:
    """Whether `_decoded` must read this leaf. A Python int accepts a saved integer of any size."""
    holds_integer = source.dtype.kind in "iu" and (source.dtype == np.uint8 or not source.shape)
    return _encoded.is_encoded(leaf) or (type(leaf) is int and holds_integer)


def _decoded(name: str, source: Stored, leaf: Any) -> Any:
    """Reads an encoded leaf. Strings and times keep their saved width and unit, so none is cut."""
    saved, like = _encoded.decoded(source.read()), np.asarray(leaf)
    if isinstance(leaf, int):
        if saved.shape == () and type(saved.item()) is int:
            return saved.item()
    elif saved.shape == like.shape:
        if saved.dtype.kind == like.dtype.kind and saved.dtype.names == like.dtype.names:
            return saved[()] if isinstance(leaf, np.generic) else saved
        if saved.dtype.kind + like.dtype.kind in ("OT", "UT", "UO"):
            cast = saved.astype(like.dtype)
            if cast.tolist() == saved.tolist():  # The cast may have turned None into "None".
                return cast
    raise _misfit(name, saved, like.dtype, like.shape)


def _misfit(name: str, saved: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"{name!r} was saved as {saved.dtype}{list(saved.shape)}, but `like` has "
        f"{dtype}{list(shape)}. Only a table can change its size, and its optimizer state "
        "when both are restored together."
    )
