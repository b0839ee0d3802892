"""Turns the arguments of `jzch.bags`, flat or nested, into flat arrays of the right types."""

import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base._checks import is_concrete
from jzch._inputs._host_ids import adopt
from jzch._inputs._host_rows import unnest
from jzch._inputs._id_inputs import is_matrix, join, ragged
from jzch._inputs._ids import Array, Ids

_NESTED = "jzch.bags without `lengths`"


def from_rows(rows: Any, weights: Any) -> tuple[Ids, Array, Array | None]:
    flat, lengths = ragged(rows, _NESTED)
    if weights is None:
        return flat, lengths, None
    if is_matrix(weights := adopt(weights)):
        weight_lengths = np.full(weights.shape[0], weights.shape[1])
        weights = as_weights(weights).reshape(-1)
    else:
        pieces, weight_lengths = unnest(weights, "weights", _NESTED)
        weights = join([as_weights(piece) for piece in pieces])
    if len(weight_lengths) != len(lengths):
        raise ValueError(
            f"jzch.bags got {len(lengths)} lists of values but {len(weight_lengths)} lists of "
            "weights. Nest the weights as the values are."
        )
    if (different := np.flatnonzero(weight_lengths != lengths)).size:
        bag = different[0]
        raise ValueError(
            f"Bag {bag} has {lengths[bag]} values but {weight_lengths[bag]} weights. Give one "
            "weight for each value."
        )
    return flat, lengths, weights


def _as_array(value: Any) -> Array:
    """Makes a NumPy array, or a traced one if `value` is or holds a tracer."""
    try:
        return np.asarray(adopt(value))
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)


def as_weights(weights: Any) -> Array:
    try:
        array = _as_array(weights)
        if array.dtype.kind in "cmMSUT":
            raise TypeError(f"the dtype is {array.dtype}")
        if isinstance(weights, np.ma.MaskedArray):
            array = np.where(np.ma.getmaskarray(weights), np.nan, array)
        with np.errstate(over="ignore"):  # check_finite reports it.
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
    array = _as_array(lengths)
    if array.ndim != 1:
        raise ValueError(
            f"jzch.bags needs one length for each bag, but `lengths` has shape {array.shape}."
        )
    if array.size == 0:
        return np.zeros(0, np.int32)
    if array.dtype == object:
        array = np.array(array.tolist())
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
