"""Turns the arguments of `jzch.bags`, flat or nested, into flat arrays of the right types."""

import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base._checks import is_concrete
from jzch._base._memory import on_host
from jzch._base._symbols import is_symbolic
from jzch._inputs import _arrow
from jzch._inputs._host_rows import unnest
from jzch._inputs._host_types import adopt, is_instance, unwrapped
from jzch._inputs._id_inputs import flat_ids, is_matrix, join, ragged, row_lengths
from jzch._inputs._ids import Array, Ids
from jzch._inputs._keep import Keep
from jzch._inputs._limit import check_count, size_of
from jzch.ffi._id_arrays import lengths_fit

_NESTED = "jzch.bags without `lengths`"


def from_rows(rows: Any, weights: Any, keep: Keep | None) -> tuple[Ids, Array, Array | None]:
    flat, lengths = ragged(rows, _NESTED, keep=keep)
    kept = keep.lengths(lengths) if keep else lengths
    if weights is None:
        return flat, kept, None
    if is_matrix(weights := adopt(weights)):
        weights = as_weights(weights)
        weight_lengths = row_lengths(weights)
        weights = (weights[:, keep.span] if keep else weights).reshape(-1)
    else:
        pieces, weight_lengths = unnest(weights, "weights", _NESTED, keep)
        weights = join([as_weights(piece) for piece in pieces])
    if weight_lengths.size != lengths.size:
        raise ValueError(
            f"jzch.bags got {lengths.size} lists of values but {weight_lengths.size} lists of "
            "weights. Nest the weights as the values are."
        )
    if is_concrete(lengths, weight_lengths) and (different := weight_lengths != lengths).any():
        bag = different.argmax()
        raise ValueError(
            f"Bag {bag} has {lengths[bag]} values but {weight_lengths[bag]} weights. Give one "
            "weight for each value."
        )
    return flat, kept, weights


def kept_of_flat(values: Any, lengths: Any, weights: Any, keep: Keep) -> tuple[Any, ...] | None:
    """Cuts flat values, their lengths and their weights, before the values are converted to ids.

    Returns None if the lengths are traced, or if the three do not match exactly.
    """
    values, lengths = unwrapped(adopt(values)), as_lengths(lengths)
    is_arrow = is_instance(values, "pyarrow", "Array", "ChunkedArray")
    if is_instance(values, "pandas", "Series") and isinstance(values.dtype, np.dtype):
        values = values.to_numpy()
    elif not (
        is_arrow or type(values) is list or (isinstance(values, np.ndarray) and values.ndim == 1)
    ):
        values = flat_ids(values, "jzch.bags")
    check_count(size := size_of(values))
    weights = None if weights is None else as_weights(weights)
    if (
        not is_concrete(lengths)
        or is_symbolic(size)
        or (weights is not None and weights.shape != (size,))
    ):
        return None
    if not lengths_fit(counts := np.asarray(lengths, np.int64), size):
        return None
    places = keep.places(counts)
    if is_arrow:
        values = _arrow.taken(values, places)
    else:
        values = [values[i] for i in places.tolist()] if type(values) is list else values[places]
    return values, keep.lengths(counts), None if weights is None else weights[places]


def _as_array(value: Any) -> Array:
    """Makes a NumPy array, or a traced one if `value` is or holds a tracer."""
    value = unwrapped(adopt(value))
    if is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        return np.concatenate([_arrow.decoded(chunk) for chunk in _arrow.chunks_of(value)])
    if isinstance(value, jax.Array):
        return on_host(value)
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)


def as_weights(weights: Any) -> Array:
    check_count(size_of(weights))
    try:
        array = _as_array(weights)
        if array.dtype.kind in "cmMSUT":
            raise TypeError(f"the dtype is {array.dtype}")
        if array.dtype == object and any(isinstance(w, str | bytes) for w in array.ravel()):
            raise TypeError("some are text")
        if isinstance(weights, np.ma.MaskedArray):
            array = np.where(np.ma.getmaskarray(weights), np.nan, array)
        with np.errstate(over="ignore"):  # check_finite reports an overflow.
            return array.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"jzch.bags needs one real number for each value as weights, but got {show(weights)}."
        ) from error


def check_finite(weights: Array) -> None:
    if is_concrete(weights) and (bad := np.flatnonzero(~np.isfinite(weights))).size:
        raise ValueError(
            f"The weight of value {bad[0]} is {weights[bad[0]]} in float32. Every id that is not "
            "missing needs a finite weight: fill in the empty ones."
        )


def as_lengths(lengths: Any) -> Array:
    check_count(size_of(lengths))
    array = _as_array(lengths)
    if array.dtype == object and array.size:
        array = np.array(array.tolist())
    if array.ndim != 1:
        raise ValueError(
            f"jzch.bags needs one length for each bag, but `lengths` has shape {array.shape}."
        )
    if array.size == 0:
        return np.zeros(0, np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"jzch.bags needs integer lengths, but got {show(array)} of dtype {array.dtype}. "
            "Cast them to integers, with 0 for an empty bag."
        )
    return array


def show(value: Any) -> str:
    if isinstance(value, (np.ndarray, jax.Array)) and is_concrete(value):
        return np.array2string(np.asarray(value), separator=", ", threshold=32)
    return reprlib.repr(value) if isinstance(value, (list, tuple)) else repr(value)
