"""Converts arrays, columns, lists, and sequences of different lengths to `Ids`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _checks
from jzch._base._checks import is_concrete
from jzch._base._format import MAX_BATCH
from jzch._base._memory import on_host
from jzch._base._symbols import is_symbolic
from jzch._inputs import _host_ids
from jzch._inputs._host_rows import unnest
from jzch._inputs._host_types import adopt, is_scalar_type, is_sequence_type
from jzch._inputs._ids import TRUNCATION, Array, Ids, arrays_for, check_ids, leaves_of, namespace
from jzch._inputs._keep import Keep
from jzch._inputs._limit import check_count, size_of
from jzch.ffi import _id_arrays


def ids(
    values: Any, *, narrow: bool = False, pad_to: int | None = None, side: str = "right"
) -> Ids:
    """Makes 64-bit ids that JAX cannot truncate. Call it on the host, before `jit`.

    - Integers from -2**63 to 2**64 - 1 are used as they are; a negative one is its two's
      complement, so -1 and 2**64 - 1 are the same id.
    - `str` (as UTF-8) and `bytes` are hashed with 64-bit XXH3, so `"12"` and `12` differ. A
      `memoryview` of bytes, a NumPy void and a `UUID` are the same ids as their bytes.
    - The zero bytes that end an item of a NumPy `S` array are padding if the array holds UTF-8
      text. Otherwise they are refused: view binary ids of 16 bytes as `V16`.
    - A `Decimal` with an integer value is that integer. So is such a float, if it is below 2**53
      (2**24 in float32).
    - None, NaN, `pandas.NA`, a null, a masked entry and the empty string are *missing*: such an
      id reads zeros, gets no gradient and does not count in a mean.

    Args:
        values: A scalar, nested lists, or a NumPy, pandas, Polars, Arrow or JAX array, of any
            shape; with pyarrow installed, whatever offers the Arrow C stream. An Arrow column may
            have any encoding, and an extension type is read as its storage. An `Ids` is returned
            as it is, and a list of them is stacked, also inside `jit`.
        narrow: Accept JAX integers of 32 bits or fewer. They are refused by default, because with
            x64 off they may be 64-bit ids that JAX has truncated. Signed values are sign-extended,
            so they give the same ids as they do on the host.
        pad_to: If given, `values` has one list for each row, as for `jzch.bags`, and the result is
            [rows, pad_to]. A short row is padded with missing ids, and a long one is truncated.
        side: "right" or "left": the end at which rows are padded and truncated. "left" keeps the
            last ids of a history.

    Returns:
        `Ids` of the shape of `values`, or [rows, pad_to].

    Raises:
        TypeError: For bools and other types that are not ids, and for narrow JAX integers.
        ValueError: For integers beyond 64 bits, floats that are fractional or may have been
            rounded, rows of different lengths without `pad_to`, and more than 2**31 - 2 ids.

    Examples:
        >>> jzch.ids([[7, 2**40], [-1, None]])
        Ids([[7, 1099511627776],
             [18446744073709551615, None]], shape=(2, 2))
        >>> jzch.ids([[1, 2, 3], [4]], pad_to=2, side="left")
        Ids([[2, 3],
             [None, 4]], shape=(2, 2))
    """
    _checks.choice("side", side, ("left", "right"))
    if pad_to is not None:
        return _sequences(values, _checks.integer("pad_to", pad_to, 0, MAX_BATCH), side, narrow)
    if isinstance(values, Ids):
        return values
    if isinstance(values, jax.Array):
        return _from_jax(values, narrow)
    values = adopt(values)
    if not is_sequence_type(type(values)):
        return _split(_host_ids.convert(values))
    items, shape, kinds = _host_ids.flatten(values)
    if all(map(is_scalar_type, kinds)):
        return _split(_host_ids.from_scalars(items, kinds).reshape(shape))
    if not is_scalar_type(type(items[0])):
        check_count(len(items) * size_of(items[0]))
    if _host_ids.are_plain_arrays(items) and len({item.shape for item in items}) == 1:
        return _split(_host_ids.convert(np.stack(items)).reshape(shape + items[0].shape))
    parts = [check_ids(ids(item, narrow=narrow), "jzch.ids") for item in items]
    shapes = sorted({part.shape for part in parts})
    if len(shapes) > 1:
        raise ValueError(
            f"jzch.ids can only stack rows of one shape, but got {shapes[0]} and {shapes[-1]}. "
            f"{_host_ids.RAGGED_ADVICE}"
        )
    xp = namespace(parts)
    stacked = Ids(*(xp.stack(leaves) for leaves in zip(*map(leaves_of, parts), strict=True)))
    return stacked.reshape(shape + shapes[0])


def flat_ids(values: Any, caller: str, narrow: bool = False) -> Ids:
    flat = check_ids(ids(values, narrow=narrow), caller)
    if flat.ndim != 1:
        raise ValueError(
            f"{caller} needs a flat run of ids, but got shape {flat.shape}. Pass one flat list for "
            "each row; or, to jzch.bags, one-dimensional values with `lengths`."
        )
    return flat


def ragged(
    rows: Any, caller: str, narrow: bool = False, keep: Keep | None = None
) -> tuple[Ids, Array]:
    """The ids of all the rows in order, or only the kept ones, and each given row's length."""
    rows = adopt(rows)
    if is_matrix(rows):
        cut = rows[:, keep.span] if keep and isinstance(rows, np.ndarray) else rows
        matrix = check_ids(ids(cut, narrow=narrow), caller)
        matrix = matrix[:, keep.span] if keep else matrix
        return matrix.reshape(matrix.size), row_lengths(rows)
    pieces, lengths = unnest(rows, "values", caller, keep)
    return join([flat_ids(piece, caller, narrow) for piece in pieces]), lengths


def is_matrix(value: Any) -> bool:
    return len(getattr(value, "shape", ())) == 2


def row_lengths(matrix: Any) -> Array:
    check_count(matrix.shape[0])
    return arrays_for(*matrix.shape).full(matrix.shape[0], matrix.shape[1], int)


def join(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    xp = namespace(parts)
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves), *parts)


def _sequences(rows: Any, length: int, side: str, narrow: bool) -> Ids:
    if isinstance(rows, Ids):
        raise TypeError(
            "pad_to takes one list for each row, but got Ids, whose padding would count as "
            "entries. Slice them, or join missing ids to them with jzch.concatenate."
        )
    flat, lengths = ragged(rows, "jzch.ids with pad_to", narrow)
    if not is_symbolic(lengths.size) and lengths.size * length > MAX_BATCH:
        raise ValueError(
            f"{lengths.size:,} rows with pad_to={length:,} are more than {MAX_BATCH:,} ids."
        )
    ends = lengths.cumsum()[:, None]
    starts = ends - lengths[:, None]
    places = (ends - length if side == "left" else starts) + np.arange(length)[None]
    places = namespace(places).where((places < starts) | (places >= ends), flat.size, places)
    return jax.tree.map(lambda leaf: namespace(leaf).pad(leaf, (0, 1)), flat)[places]


def _split(host: _host_ids.HostIds) -> Ids:
    return Ids(*_id_arrays.split(host.bits), host.present)


def _from_jax(values: jax.Array, narrow: bool) -> Ids:
    if not jnp.issubdtype(values.dtype, jnp.integer):
        if is_concrete(values):
            return _split(_host_ids.convert(on_host(values)))
        raise TypeError(
            f"jzch.ids got a traced {values.dtype} array, which cannot be checked for rounded or "
            "fractional ids. Call jzch.ids(values) on the host and pass its result into jit."
        )
    if values.dtype.itemsize == 8:
        low, high = values.astype(jnp.uint32), (values >> 32).astype(jnp.uint32)
    elif narrow:
        low = values.astype(jnp.uint32)
        high = jnp.where(values < 0, np.uint32(0xFFFFFFFF), np.uint32(0))
    else:
        raise TypeError(
            f"jzch.ids got a JAX array of {values.dtype}, whose ids may have lost their upper "
            f"bits. {TRUNCATION}"
        )
    return Ids(low, high, jnp.ones_like(low, jnp.bool_))
