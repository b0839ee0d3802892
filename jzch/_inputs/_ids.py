"""64-bit ids that pass through JAX whole, whether x64 is on or off."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jzch._base._checks import is_concrete, leaf_fault
from jzch._inputs import _host_ids
from jzch.ffi import _id_arrays

Array: TypeAlias = jax.Array | npt.NDArray[Any]

_TRUNCATION = (
    "With x64 off, JAX silently truncates integers to 32 bits as they enter jit or jnp.asarray, "
    "so 1 and 2**32 + 1 would share a vector. Call jzch.ids(values) on the host, on the NumPy "
    "array or list, and pass its result into jit. If the ids really fit in 32 bits, "
    "jzch.ids(values, narrow=True) works on JAX arrays and inside jit."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ids:
    """An array of 64-bit ids, some of which may be missing. Make one with `jzch.ids`.

    It is a pytree of three arrays of one shape, so it can be passed to `jit`, `vmap` and `scan`.
    Index and reshape it like an array, and stack several with `jzch.ids([a, b])`.

    Attributes:
        low: uint32, the lower 32 bits of each id; 0 where it is missing.
        high: uint32, the upper 32 bits; 0 where it is missing.
        present: bool, False where the id is missing.
    """

    low: Array
    high: Array
    present: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.low.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A single id, of shape (), has no length and cannot be iterated over.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Ids"]:
        # JAX clamps indices, so iteration through __getitem__ alone would never end.
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Ids":
        xp = namespace(self, index)
        return Ids(*(xp.asarray(xp.asarray(leaf)[index]) for leaf in _leaves(self)))

    def reshape(self, *shape: int | Sequence[int]) -> "Ids":
        """Returns the same ids in another shape, given as for `numpy.ndarray.reshape`."""
        leaves: tuple[Any, ...] = _leaves(self)
        return Ids(*(leaf.reshape(*shape) for leaf in leaves))

    def to_numpy(self) -> npt.NDArray[np.uint64]:
        """Returns the ids as uint64 on the host. A missing id reads 0; see `present`."""
        bits = np.array(self.high, np.uint64)
        bits <<= np.uint64(32)
        bits |= np.asarray(self.low, np.uint64)
        return bits

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "Ids cannot be converted to one array: JAX could truncate it and missing ids would "
            "be lost. Stack Ids with jzch.ids([a, b]), apply other array functions with "
            "jax.tree.map, or call .to_numpy() for uint64 on the host."
        )

    def __repr__(self) -> str:
        if _fault(self):
            return f"Ids(low={self.low!r}, high={self.high!r}, present={self.present!r})"
        if not is_concrete(self):
            return f"Ids(shape={self.shape})"
        bits, present = self.to_numpy().reshape(-1), np.asarray(self.present).reshape(-1)
        text = np.array2string(
            np.arange(self.size).reshape(self.shape),
            separator=", ",
            prefix="Ids(",
            threshold=32,
            formatter={"int": lambda at: str(bits[at]) if present[at] else "None"},
        )
        return f"Ids({text}, shape={self.shape})"


def ids(values: Any, *, narrow: bool = False) -> Ids:
    """Makes 64-bit ids that JAX cannot truncate. Call it on the host, before `jit`.

    - Integers from -2**63 to 2**64 - 1 are used as they are; a negative one is its two's
      complement, so -1 and 2**64 - 1 are the same id.
    - `str` (as UTF-8) and `bytes` are hashed with 64-bit XXH3, so `"12"` and `12` differ.
    - Whole floats below 2**53 (2**24 in float32) are the same ids as the integers.
    - None, NaN, `pandas.NA`, a null, a masked entry and the empty string are *missing*: such an
      id reads zeros, gets no gradient and does not count in a mean.

    >>> jzch.ids([[7, 2**40], [-1, None]])
    Ids([[7, 1099511627776],
         [18446744073709551615, None]], shape=(2, 2))

    Args:
        values: A scalar, nested lists, or a NumPy, pandas, Arrow or JAX array, of any shape. An
            `Ids` is returned as it is, and a list of them is stacked, also inside `jit`.
        narrow: Accept JAX integers of 32 bits or fewer. They are refused by default, because
            with x64 off they may be what is left of wider ids. Signed values are sign-extended,
            so they give the same ids as they do on the host.

    Raises:
        TypeError: For bools and other types that are not ids, and for narrow JAX integers.
        ValueError: For integers beyond 64 bits, floats that are fractional or may have been
            rounded, and rows of different lengths (see `jzch.bags`).
    """
    if isinstance(values, Ids):
        return values
    if isinstance(values, jax.Array):
        return _from_jax(values, narrow)
    if not _host_ids.is_sequence_type(type(values)):
        return _split(_host_ids.convert(values))
    items, shape, kinds = _host_ids.flatten(values)
    if all(map(_host_ids.is_scalar_type, kinds)):
        return _split(_host_ids.from_scalars(items, kinds).reshape(shape))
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
    stacked = Ids(*(xp.stack(leaves) for leaves in zip(*map(_leaves, parts), strict=True)))
    return stacked.reshape(shape + shapes[0])


def check_ids(value: object, caller: str) -> Ids:
    """Returns `value` if it is a well-formed `Ids`, or raises a TypeError that names `caller`."""
    if isinstance(value, Ids):
        if fault := _fault(value):
            raise TypeError(
                f"{caller} got damaged Ids: {fault}. Make them with jzch.ids(values), and keep "
                "them out of any jax.tree.map that casts or does arithmetic."
            )
        return value
    found = type(value).__name__
    if hasattr(value, "dtype"):
        found = f"a raw {value.dtype} array"
    raise TypeError(f"{caller} needs ids made by jzch.ids, but got {found}. {_TRUNCATION}")


def namespace(*trees: Any) -> Any:
    """Returns jax.numpy if any leaf is a JAX array, and otherwise NumPy."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def _fault(value: Ids) -> str | None:
    return (
        leaf_fault("low", value.low, np.uint32, None)
        or leaf_fault("high", value.high, np.uint32, value.shape)
        or leaf_fault("present", value.present, np.bool_, value.shape)
    )


def _leaves(value: Ids) -> tuple[Array, Array, Array]:
    return value.low, value.high, value.present


def _split(host: _host_ids.HostIds) -> Ids:
    return Ids(*_id_arrays.split(host.bits), host.present)


def _from_jax(values: jax.Array, narrow: bool) -> Ids:
    if not jnp.issubdtype(values.dtype, jnp.integer):
        if is_concrete(values):
            return _split(_host_ids.convert(values))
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
            f"bits. {_TRUNCATION}"
        )
    return Ids(low, high, jnp.ones_like(low, jnp.bool_))
