"""64-bit ids that pass through JAX without truncation, whether x64 is on or off."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jzch._base._array_compat import AdviceMeta, not_an_array
from jzch._base._checks import is_concrete, leaf_fault
from jzch._base._memory import on_host
from jzch._base._symbols import is_symbolic
from jzch._inputs._limit import check_count, size_of

Array: TypeAlias = jax.Array | npt.NDArray[Any]

TRUNCATION = (
    "With x64 off, JAX silently truncates integers to 32 bits as they enter jit or jnp.asarray, "
    "so 1 and 2**32 + 1 would share a vector. Call jzch.ids(values) on the host, on the NumPy "
    "array or list, and pass its result into jit. If the ids really fit in 32 bits, "
    "jzch.ids(values, narrow=True) works on JAX arrays and inside jit."
)


@not_an_array
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ids(metaclass=AdviceMeta):
    """An array of 64-bit ids, some of which may be missing. Make one with `jzch.ids`.

    It is a pytree of three arrays of one shape, so it can be passed to `jit`, `vmap` and `scan`.
    Indexing, iteration, `len` and `in` are as for an array, and `jzch.ids([a, b])` stacks several.
    `==` and `!=` compare two `Ids` elementwise, with broadcasting. A missing id equals nothing, as
    NaN does. The arrays are read-only; `jzch.where` gives ids with some of them changed.

    Attributes:
        low: uint32, the lower 32 bits of each id; 0 where it is missing.
        high: uint32, the upper 32 bits; 0 where it is missing.
        present: bool, False where the id is missing.

    Examples:
        >>> ids = jzch.ids([7, 2**32 + 7, None])
        >>> ids == ids[0]
        array([ True, False, False])
        >>> print(ids.low, ids.high, ids.present)
        [7 7 0] [0 1 0] [ True  True False]
    """

    low: Array
    high: Array
    present: Array

    _ADVICE: ClassVar[str] = (
        "Use ==, jzch.isin, jzch.where, jzch.concatenate, jzch.ids([a, b]) to stack, .present to "
        "mask padding, and .to_numpy() for the numbers"
    )

    def __post_init__(self) -> None:
        for name in ("low", "high", "present"):
            object.__setattr__(self, name, read_only(getattr(self, name)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def from_words(cls, low: Any, high: Any, present: Any = None) -> "Ids":
        """Makes ids of their lower and upper 32 bits, on the host or inside `jit`.

        Args:
            low, high: uint32 arrays of one shape. Either may be a scalar, which is broadcast. An
                int32 is reinterpreted as uint32.
            present: Bools of that shape, False where the id is missing. By default all the ids are
                present.
        """
        mask = True if present is None else present
        for given in (low, high, mask):
            check_count(size_of(given))
        mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
        if mask.size != 0 and mask.dtype != np.bool_:
            raise TypeError(f"Ids.from_words needs `present` as bools, but got {mask.dtype}.")
        arrays = _word("low", low), _word("high", high), mask.astype(np.bool_)
        if len({array.shape for array in arrays} - {()}) > 1:
            shapes = [array.shape for array in arrays]
            raise ValueError(f"Ids.from_words needs arrays of one shape, but got {shapes}.")
        xp = namespace(arrays)
        low, high, mask = xp.broadcast_arrays(*arrays)
        low, high = (xp.where(mask, word, np.uint32(0)) for word in (low, high))
        return cls(low, high, xp.array(mask))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of ids."""
        return tuple(self.low.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of ids, missing ones included."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A single id, of shape (), has no length and cannot be iterated over.")
        return self.shape[0]

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, Ids):
            if not (np.isscalar(other) or hasattr(other, "__len__")):
                return NotImplemented
            raise TypeError(
                f"Ids can only be compared with Ids, not {type(other).__name__}: write "
                "ids == jzch.ids(value). No value stands for padding; its mask is ids.present."
            )
        a, b = check_ids(self, "=="), check_ids(other, "==")
        return (a.low == b.low) & (a.high == b.high) & a.present & b.present

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    def __hash__(self) -> int:
        """A single id hashes by its value, so that `set(ids)` removes duplicates."""
        if _fault(self) or self.shape or not is_concrete(self):
            return object.__hash__(self)
        return hash(int(self.to_numpy()))

    def __contains__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal is not NotImplemented and bool(equal.any())

    def __iter__(self) -> Iterator["Ids"]:
        # JAX clamps indices, so iteration through __getitem__ alone would never end.
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Ids":
        xp = namespace(self, index)
        return Ids(*(xp.asarray(xp.asarray(leaf)[index]) for leaf in leaves_of(self)))

    def reshape(self, *shape: int | Sequence[int]) -> "Ids":
        """Returns the same ids in another `shape`, given as for `numpy.ndarray.reshape`."""
        leaves: tuple[Any, ...] = leaves_of(self)
        return Ids(*(leaf.reshape(*shape) for leaf in leaves))

    def to_numpy(self, dtype: npt.DTypeLike = np.uint64) -> npt.NDArray[Any]:
        """Returns the ids as a NumPy array, outside `jit`. A missing id is 0; see `present`.

        Args:
            dtype: uint64, or int64, in which negative ids come back as they were given.
        """
        if np.dtype(dtype) not in (np.uint64, np.int64):
            raise TypeError(f"Only uint64 and int64 hold every id, not {np.dtype(dtype)}.")
        check_ids(Ids(self.low, self.high, np.ones(np.shape(self.low), bool)), "to_numpy")
        low, high = on_host((self.low, self.high))
        bits = np.array(high, np.uint64)
        bits <<= np.uint64(32)
        bits |= np.asarray(low, np.uint64)
        return bits.view(dtype)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "Ids cannot be converted to one array: JAX could truncate it and missing ids would "
            f"be lost. {self._ADVICE}. jax.tree.map can tile, roll or transpose them."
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
    raise TypeError(f"{caller} needs ids made by jzch.ids, but got {found}. {TRUNCATION}")


def read_only(leaf: Any) -> Any:
    """Returns a read-only view of a NumPy array, and any other leaf unchanged.

    On the CPU, JAX reads a NumPy array in place, perhaps long after the call that took it, so a
    later write could change that call's result.
    """
    if isinstance(leaf, np.ndarray) and leaf.flags.writeable:
        leaf = leaf.view()
        leaf.setflags(write=False)
    return leaf


def namespace(*trees: Any) -> Any:
    """Returns jax.numpy if any leaf is a JAX array, and otherwise NumPy."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def arrays_for(*sizes: Any) -> Any:
    """Returns jax.numpy if any size is symbolic, and otherwise NumPy."""
    return jnp if is_symbolic(*sizes) else np


def _fault(value: Ids) -> str | None:
    return (
        leaf_fault("low", value.low, np.uint32, None)
        or leaf_fault("high", value.high, np.uint32, value.shape)
        or leaf_fault("present", value.present, np.bool_, value.shape)
    )


def leaves_of(value: Ids) -> tuple[Array, Array, Array]:
    return value.low, value.high, value.present


def _word(name: str, words: Any) -> Array:
    array = words if isinstance(words, jax.Array) else np.asarray(words)
    if array.size != 0 and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"Ids.from_words needs `{name}` as uint32, but got {array.dtype}.")
    if array.dtype.itemsize > 4 and not (
        is_concrete(array) and (array.size == 0 or -(2**31) <= array.min() <= array.max() < 2**32)
    ):
        raise ValueError(
            f"Ids.from_words needs `{name}` as uint32, but got {array.dtype} that may not fit. "
            "Give whole 64-bit ids to jzch.ids."
        )
    return array.astype(np.uint32)
