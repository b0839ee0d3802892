"""Ids as plain arrays of 32-bit words, which Keras can slice, shuffle and batch."""

from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from jzch._base._checks import is_concrete
from jzch._inputs import _id_inputs, _make_bags
from jzch._inputs._bags import Bags
from jzch._inputs._batch import entries
from jzch._inputs._ids import Array, Ids, check_ids, namespace
from jzch.keras import _context

# Both words of a missing id. Users store these arrays, so it never changes.
MISSING = 0x6A7A6368


def ids(values: Any, *, pad_to: int | None = None, side: str = "right") -> Array:
    """Makes ids for Keras: a uint32 array [..., 2], with the lower and upper half of each id.

    Keras cuts 64-bit integers to 32 bits, so call this before the ids reach it. The result is a
    NumPy array, which any data pipeline can carry. A missing id has 0x6A7A6368 in both halves, so
    that is the value to pad with. Zeros would be the id 0.

    Args:
        values, pad_to, side: As in `jzch.ids`.

    Raises:
        ValueError: For the one id that looks like a missing id, 0x6A7A63686A7A6368.

    Examples:
        >>> jzch.keras.ids([7, 2**32 + 7])
        array([[7, 0],
               [7, 1]], dtype=uint32)
        >>> jzch.keras.ids([["a", "b"], []], pad_to=3).shape
        (2, 3, 2)
    """
    made = check_ids(_id_inputs.ids(values, pad_to=pad_to, side=side), "jzch.keras.ids")
    if is_concrete(made):
        made = jax.device_get(made)
        if ((made.low == MISSING) & (made.high == MISSING)).any():
            raise ValueError(
                f"jzch.keras.ids keeps the id {MISSING << 32 | MISSING} to mark missing ids. Give "
                "that id another number. If it is meant as padding, pass None."
            )
    xp = namespace(made)
    halves = [xp.where(made.present, half, np.uint32(MISSING)) for half in (made.low, made.high)]
    return xp.stack(halves, axis=-1)


class FloatIdsError(TypeError, NotImplementedError):
    """A symbolic input of floats was given as ids.

    A `keras.Sequential` with no `keras.Input` makes up such an input. When it meets a
    `NotImplementedError`, it calls its layers one by one instead, and casts nothing.
    """


def are_ids(value: Any) -> bool:
    """Whether this array or symbolic tensor has the form that `ids` gives, with a batch axis."""
    return _has_halves(value) and _dtype(value) == "uint32"


def is_stand_in(value: Any) -> bool:
    """Whether Keras made this up: to build a saved layer, it traces floats of the saved shapes."""
    is_array = isinstance(value, jax.Array) and _has_halves(value)
    return is_array and "float" in _dtype(value) and _context.is_symbolic()


def check(value: Any, caller: str) -> None:
    if are_ids(value):
        return
    found = type(value).__name__
    if hasattr(value, "dtype"):
        found = f"{_dtype(value)} {list(value.shape or ())}"
    is_symbolic_float = keras.backend.is_keras_tensor(value) and "float" in _dtype(value)
    raise (FloatIdsError if is_symbolic_float else TypeError)(
        f"{caller} needs ids as uint32 [batch, ..., 2], but got {found}. Keras cuts 64-bit "
        "integers to 32 bits, and may cast them to floats, so different ids would share a vector. "
        "Call jzch.keras.ids(values) before the ids reach Keras, and declare them as "
        'keras.Input((..., 2), dtype="uint32").'
    )


def refuse_lookalikes(inputs: Any) -> None:
    """Refuses pairs of uint64, which Keras would cut to an array that passes for `ids`' result."""
    for leaf in keras.tree.flatten(inputs):
        has_two_columns = hasattr(leaf, "columns") and leaf.shape[-1] == 2
        array = np.asarray(leaf) if has_two_columns else leaf
        is_wide = hasattr(array, "dtype") and "uint64" in _dtype(array)
        if is_wide and (_has_halves(array) or _is_undeclared(array.shape)):
            check(array, "A model with tables")


def mask_of(value: Any) -> Any:
    """Returns which ids are present, also for a symbolic tensor."""
    if isinstance(value, Ids | Bags):
        return jnp.asarray(entries(value).present)
    return keras.ops.any(keras.ops.not_equal(value, MISSING), axis=-1)


def request(value: Any, caller: str, lengths: Any = None, weights: Any = None) -> Ids | Bags:
    """Converts a layer's input to what the functional core looks up."""
    if not isinstance(value, Ids | Bags):
        value = _as_ids(value, caller)
    if lengths is None and weights is None:
        return value
    if lengths is not None and _context.joins_processes():
        raise ValueError(
            f"{caller} cannot take `lengths` under a keras.distribution of several processes, "
            "since joining their batches puts padding between the bags. Use "
            "jzch.keras.ids(rows, pad_to=n)."
        )
    if lengths is None and isinstance(value, Ids):
        if value.ndim != 2 or weights.shape != value.shape:
            raise ValueError(
                f"{caller} needs a weight for each id, both as [batch, length], but the ids are "
                f"{list(value.shape)} and the weights are {list(weights.shape)}."
            )
        lengths = jnp.full(value.shape[0], value.shape[1], jnp.int32)
        value, weights = value.reshape(value.size), weights.reshape(value.size)
    if _context.is_symbolic() and lengths is not None:
        lengths = lengths.astype(jnp.int32)
    return _make_bags.bags(value, lengths, weights)


def _as_ids(value: Any, caller: str) -> Ids:
    if is_stand_in(value):
        value = value.astype(jnp.uint32)
    check(value, caller)
    low, high = value[..., 0], value[..., 1]
    return Ids.from_words(low, high, (low != MISSING) | (high != MISSING))


def _has_halves(value: Any) -> bool:
    shape: Any = getattr(value, "shape", ())
    return hasattr(value, "dtype") and shape[1:][-1:] == (2,)  # tf.data may not know the rank.


def _is_undeclared(shape: Any) -> bool:
    """Whether a spec of tf.data leaves open the last axis of each example."""
    return getattr(shape, "rank", 0) is None or shape[1:][-1:] == (None,)


def _dtype(value: Any) -> str:
    return str(value.dtype)
