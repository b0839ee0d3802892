"""Turns Python values, arrays and columns into 64-bit ids on the host, without rounding."""

import codecs
import itertools
import math
import reprlib
import sys
import uuid
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import xxhash

from jzch._inputs import _arrow
from jzch._inputs._host_types import (
    TEXT_TYPES,
    adopt,
    is_instance,
    is_null_type,
    is_polars_integer,
    is_scalar_type,
    is_sequence_type,
    preferring_arrow,
)
from jzch._inputs._limit import check_count, lengths_of, size_of
from jzch.ffi import _id_arrays

RAGGED_ADVICE = (
    "For lists of different lengths use jzch.bags(list_of_lists), or pad them with "
    "jzch.ids(list_of_lists, pad_to=length)."
)


class HostIds(NamedTuple):
    """Ids on the host, as two arrays of one shape.

    `bits` is 0 wherever `present` is False. It may share memory with the user's array.
    """

    bits: npt.NDArray[np.uint64]
    present: npt.NDArray[np.bool_]

    def reshape(self, shape: Sequence[int]) -> "HostIds":
        return HostIds(self.bits.reshape(shape), self.present.reshape(shape))


def are_plain_arrays(items: Sequence[Any]) -> bool:
    """Whether all are unmasked NumPy arrays of one dtype, which can be joined without loss."""
    return all(type(item) is np.ndarray and item.dtype == items[0].dtype for item in items)


def flatten(values: Sequence[Any]) -> tuple[Sequence[Any], tuple[int, ...], set[type]]:
    """Returns the innermost items of rectangular nested sequences, their shape and their types.

    NumPy cannot do this for us: it would promote mixed integers to floats and drop masks.
    """
    shape = [size_of(values)]
    check_count(shape[0])
    while (kinds := set(map(type, values))) and all(map(is_sequence_type, kinds)):
        lengths = lengths_of(values)
        if lengths.min() < lengths.max():
            raise ValueError(
                f"jzch.ids needs rows of one length, but got lengths from {lengths.min()} to "
                f"{lengths.max()}. {RAGGED_ADVICE}"
            )
        shape.append(int(lengths[0]))
        check_count(math.prod(shape))
        values = list(itertools.chain.from_iterable(values))
    if memoryview in kinds:
        values = list(map(adopt, values))
        kinds = set(map(type, values))
    return values, tuple(shape), kinds


def convert(values: Any) -> HostIds:
    """Converts a scalar, or an array of NumPy, pandas, Polars, Arrow, or one with `__array__`."""
    if is_scalar_type(type(values)):
        return from_scalars([values], {type(values)}).reshape(())
    check_count(size_of(values))
    values = preferring_arrow(values, as_rows=False)
    if isinstance(values, np.ma.MaskedArray):
        valid = ~np.ma.getmaskarray(values)
        return _spread(_from_numpy(np.asarray(values)[valid]), valid)
    if is_instance(values, "pandas", "MultiIndex"):
        values = values.to_frame(allow_duplicates=True)
    if is_instance(values, "pandas", "DataFrame"):
        return _from_columns([column for _, column in values.items()], len(values))
    if is_instance(values, "pandas", "Series", "Index"):
        return _from_pandas(values.array)
    if is_instance(values, "pandas.api.extensions", "ExtensionArray"):
        return _from_pandas(values)
    if is_instance(values, "polars", "DataFrame"):
        return _from_columns(values.get_columns(), len(values))
    if is_instance(values, "polars", "Series"):
        return _from_polars(values)
    if is_instance(values, "pyarrow", "Table", "RecordBatch"):
        return _from_columns(values.columns, len(values))
    if is_instance(values, "pyarrow", "Array", "ChunkedArray"):
        return _from_arrow(values)
    if is_instance(values, "pyarrow", "Scalar"):
        single = _from_arrow(sys.modules["pyarrow"].repeat(values, 1))
        return single.reshape(single.bits.shape[1:])
    if hasattr(values, "__array__"):
        return _from_numpy(np.asarray(values))
    raise _unsupported(f"{reprlib.repr(values)} of type {type(values).__name__}")


def from_scalars(items: Sequence[Any], kinds: set[type]) -> HostIds:
    """Converts a flat sequence whose items have the types in `kinds`, one type at a time."""
    if len(kinds) == 1:
        return _from_one_type(items, *kinds)
    code_of = {kind: code for code, kind in enumerate(kinds)}
    codes = np.fromiter(map(code_of.__getitem__, map(type, items)), np.int32, len(items))
    objects = np.fromiter(items, object, len(items))
    result = _missing(len(items))
    for kind, code in code_of.items():
        chosen = codes == code
        result.bits[chosen], result.present[chosen] = _from_one_type(objects[chosen].tolist(), kind)
    return result


def _from_one_type(items: Sequence[Any], kind: type) -> HostIds:
    if is_null_type(kind):
        return _missing(len(items))
    if issubclass(kind, uuid.UUID):
        return _from_text([item.bytes for item in items], bytes)
    if kind is memoryview and all(adopt(item) is item for item in items):
        return _from_text(list(map(bytes, items)), bytes)
    if kind is np.void and all(item.dtype.names is None for item in items):
        return _from_text([item.tobytes() for item in items], bytes)
    if issubclass(kind, Decimal):
        return _from_decimals(items)
    if issubclass(kind, TEXT_TYPES) and kind is not memoryview:
        return _from_text(items, kind)
    if issubclass(kind, (bool, float, np.generic)):
        return _from_numpy(np.array(items))
    if issubclass(kind, int):
        return _from_python_ints(items)
    found = f"{reprlib.repr(items[0])} of type {kind.__name__}"
    if is_sequence_type(kind) or issubclass(kind, np.ndarray | memoryview):
        raise TypeError(f"jzch.ids found {found} where one id should be. {RAGGED_ADVICE}")
    raise _unsupported(found)


def _from_python_ints(items: Sequence[int]) -> HostIds:
    try:
        return _from_numpy(np.fromiter(items, np.int64, len(items)))
    except OverflowError:
        pass
    _check_range(items)
    return _from_numpy(np.fromiter(map((2**64 - 1).__and__, items), np.uint64, len(items)))


def _from_decimals(items: Sequence[Decimal]) -> HostIds:
    numbers = [item for item in items if not item.is_nan()]
    # The range is checked first, since int(Decimal("1e999999")) takes minutes.
    _check_range(numbers or [0])
    integers = list(map(int, numbers))
    if integers != numbers:
        raise _fractional(next(item for item in numbers if item != int(item)))
    return _spread(_from_python_ints(integers), np.array([not item.is_nan() for item in items]))


def _check_range(items: Sequence[Any]) -> None:
    for extreme in (min(items), max(items)):
        if not -(2**63) <= extreme < 2**64:
            raise ValueError(
                f"The id {reprlib.repr(extreme)} does not fit in 64 bits: integer ids run from "
                "-2**63 to 2**64 - 1. Pass wider ids as str or bytes, which are hashed."
            )


def _from_text(items: Sequence[Any], kind: type) -> HostIds:
    # Hashing the strings together saves a call for each, which matters for many short ones.
    joins = issubclass(kind, str) and len(items) >= 32 and len(items[0]) + len(items[-1]) < 100
    if joins and (hashed := _id_arrays.hash_strings(list(items))):
        return HostIds(*hashed)
    encoded = map(str.encode, items) if issubclass(kind, str) else items
    try:
        bits = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(items))
    except UnicodeEncodeError as error:
        raise ValueError(
            f"The id {reprlib.repr(error.object)} cannot be encoded as UTF-8 ({error.reason}). "
            "Pass it as bytes."
        ) from None
    present = np.fromiter(map(len, items), np.int64, len(items)) > 0
    bits[~present] = 0
    return HostIds(bits, present)


def _from_floats(array: npt.NDArray[Any]) -> HostIds:
    # A long double has usually passed through float64, so only 53 of its bits are trusted.
    digits = min(jnp.finfo(array.dtype).nmant + 1, 53)
    present = ~np.isnan(array)
    filled = np.where(present, array.astype(np.promote_types(array.dtype, np.float64)), 0)
    fractional = ~np.isfinite(filled) | (filled != np.trunc(filled))
    if fractional.any():
        raise _fractional(array[fractional][0])
    inexact = np.abs(filled) >= 2.0**digits
    if inexact.any():
        raise ValueError(
            f"The id {array[inexact][0]} is a {array.dtype}, which tells integers apart only "
            f"below 2**{digits}, so different ids may already have been rounded to one. pandas "
            "reads an integer column as floats when it has empty cells: read it again with "
            "dtype='Int64' or 'UInt64'. Casting it now cannot bring the lost digits back."
        )
    return HostIds(filled.astype(np.int64).view(np.uint64), present)


def _from_numpy(array: npt.NDArray[Any]) -> HostIds:
    check_count(array.size)
    if array.size == 0:
        return _missing(array.shape)
    flat = array.reshape(-1)
    if flat.dtype.kind in "iu":
        bits = (
            flat.view(np.uint64) if flat.dtype == np.int64 else flat.astype(np.uint64, copy=False)
        )
        result = HostIds(bits, np.ones(flat.shape, np.bool_))
    elif flat.dtype.kind in "OUST" or (flat.dtype.type is np.void and not flat.dtype.names):
        items = flat.tolist()
        if flat.dtype.kind == "S":
            _check_padded_bytes(items, flat.dtype.itemsize)
        result = from_scalars(items, set(map(type, items)))
    elif jnp.issubdtype(flat.dtype, jnp.floating):
        result = _from_floats(flat)
    elif flat.dtype.kind == "b":
        raise TypeError(
            f"jzch.ids got the bool {flat[0]}, which is more likely a mask or a label than an id. "
            "If 0 and 1 are the ids you mean, convert them to integers first."
        )
    else:
        raise _unsupported(f"{flat[0]} of dtype {flat.dtype}")
    return result.reshape(array.shape)


def _check_padded_bytes(items: Sequence[bytes], width: int) -> None:
    """Refuses an `S` array of binary ids whose trailing zero bytes NumPy has dropped.

    Such zeros are padding in text, but in binary data they may be part of the id.
    """
    if min(map(len, items)) == width or _is_text(b" ".join(items), complete=True):
        return
    for item in items:
        if not _is_text(item, complete=len(item) < width):  # The width may have cut a character.
            raise ValueError(
                f"This S{width} array holds bytes that are not UTF-8 text, such as "
                f"{reprlib.repr(item)}, and some of its items end in zero bytes, which could be "
                "padding or part of the id. For binary ids of one width, such as UUIDs, pass "
                f"array.view('V{width}'). If the zeros are padding, pass array.astype(object)."
            )


def _is_text(data: bytes, complete: bool) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(data, complete)
    except UnicodeDecodeError:
        return False


def _from_pandas(array: Any) -> HostIds:
    if is_instance(array, "pandas", "Categorical"):
        return _from_codes(array.codes, array.categories)
    if is_instance(array, "pandas.arrays", "NumpyExtensionArray"):
        return _from_numpy(np.asarray(array))
    # With its missing entries left in, a nullable integer array would convert to floats.
    valid = ~np.asarray(array.isna())
    return _spread(_from_numpy(np.asarray(array[valid])), valid)


def _from_polars(column: Any) -> HostIds:
    """Converts a Polars column without pyarrow, which Polars does not require."""
    polars, kind = sys.modules["polars"], column.dtype
    check_count(len(column) * math.prod(getattr(kind, "shape", ())))
    valid, rest = column.is_not_null().to_numpy(), column.drop_nulls()
    if isinstance(kind, polars.Array):
        inner = convert(rest.explode() if len(rest) * kind.size else rest.clear().explode())
        return _spread(inner.reshape((len(rest), kind.size, *inner.bits.shape[1:])), valid)
    if kind.is_nested():
        raise TypeError(f"jzch.ids cannot take a Polars column of type {kind}. {RAGGED_ADVICE}")
    # NumPy would get 128-bit integers as floats.
    if kind.is_integer() and not is_polars_integer(kind):
        return _spread(_from_python_ints(rest.to_list()), valid)
    packed = _from_numpy(rest.to_numpy())
    return packed if len(rest) == len(column) else _spread(packed, valid)


def _from_arrow(column: Any) -> HostIds:
    parts = list(map(_from_arrow_chunk, _arrow.chunks_of(column)))
    return parts[0] if len(parts) == 1 else HostIds(*map(np.concatenate, zip(*parts, strict=True)))


def _from_arrow_chunk(array: Any) -> HostIds:
    arrow = sys.modules["pyarrow"]
    kind = array.type
    if (layout := _arrow.text_layout(kind)) is not None:
        if hashed := _id_arrays.hash_texts(array, layout):
            return HostIds(*hashed)
        _arrow.check_intact(array)
    if _arrow.is_coded(array):
        codes, values = _arrow.codes_of(array)
        return _from_codes(codes, values, are_text=_arrow.text_layout(values.type) is not None)
    if arrow.types.is_union(kind):
        items = array.to_pylist()
        return from_scalars(items, set(map(type, items)))
    if arrow.types.is_fixed_size_list(kind):
        check_count(len(array) * kind.list_size)
        inner = _from_arrow(_arrow.items_of(array))
        inner = inner.reshape(
            (len(array) - array.null_count, kind.list_size, *inner.bits.shape[1:])
        )
        if not array.null_count:
            return inner
        return _spread(inner, array.is_valid().to_numpy(zero_copy_only=False))
    if arrow.types.is_nested(kind):
        raise TypeError(f"jzch.ids cannot take an Arrow array of type {kind}. {RAGGED_ADVICE}")
    if arrow.types.is_integer(kind) and array.null_count:
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        return HostIds(array.fill_null(0).to_numpy().astype(np.uint64), valid)
    return _from_numpy(array.to_numpy(zero_copy_only=False))


def _from_codes(codes: npt.NDArray[Any], categories: Any, are_text: bool = False) -> HostIds:
    """Converts each category that is in use once. A code of -1 is missing."""
    if not -1 <= codes.min(initial=-1) <= codes.max(initial=-1) < len(categories):
        raise ValueError(
            f"This column is damaged: it has {len(categories)} categories, but codes from "
            f"{codes.min()} to {codes.max()}."
        )
    codes = codes.astype(np.intp, copy=False)
    # Hashing all the categories is faster here, and an unused text cannot cause an error.
    if are_text and len(categories) <= len(codes):
        by_code = _missing(len(categories) + 1)
        by_code.bits[:-1], by_code.present[:-1] = convert(categories)
    else:
        used = np.zeros(len(categories) + 1, np.bool_)
        used[codes] = True
        used[-1] = False
        by_code = _spread(convert(categories.take(np.flatnonzero(used))), used)
    return HostIds(by_code.bits.take(codes, axis=0), by_code.present.take(codes, axis=0))


def _from_columns(columns: Sequence[Any], rows: int) -> HostIds:
    result = _missing((rows, len(columns)))
    for index, column in enumerate(columns):
        result.bits[:, index], result.present[:, index] = convert(column)
    return result


def _spread(packed: HostIds, valid: npt.NDArray[np.bool_]) -> HostIds:
    """Puts the rows of `packed` where `valid` is True, and missing ids elsewhere."""
    result = _missing(valid.shape + packed.bits.shape[1:])
    result.bits[valid], result.present[valid] = packed
    return result


def _missing(shape: int | tuple[int, ...]) -> HostIds:
    return HostIds(np.zeros(shape, np.uint64), np.zeros(shape, np.bool_))


def _fractional(value: Any) -> ValueError:
    return ValueError(
        f"The id {value} is not a whole number. Ids are integers or text: check that this is the "
        "id column, and put a continuous feature into buckets first."
    )


def _unsupported(found: str) -> TypeError:
    return TypeError(
        f"jzch.ids cannot make an id from {found}. Ids are integers, str, bytes or UUIDs, alone or "
        "in lists or NumPy, pandas, Polars or Arrow arrays: convert it to one of those."
    )
