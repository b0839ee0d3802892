"""Where the tables of a restored stack come from: saved stacks, and the caller's own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _backend
from jzch._base import _format
from jzch._base._contract import TableArrays
from jzch._base._format import SEED_WORDS, Head, Layout
from jzch._base._hosts import to_host
from jzch._base._moves import in_host_memory
from jzch._storage import _create, _heads, _offload
from jzch._storage._heads import Words
from jzch._storage._spec import Spec
from jzch._trees import Path


class Segments(Protocol):
    """An array that is read one index of its first dimension at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def segment(self, position: int) -> np.ndarray[Any, Any]: ...

    def forget(self) -> None: ...


class Origin(NamedTuple):
    """A stack from which restored tables are taken.

    Attributes:
        at: Its path in the checkpoint, or None if it is the stack in `like`.
        layouts: One segment's copy of its `layout`.
    """

    at: Path | None
    label: str  # Its name in errors.
    arrays: Mapping[str, Segments]
    heads: Words
    layouts: Words


class DeviceSegments:
    """Reads an array of `like` from its devices, a segment at a time. An abstract array reads 0."""

    def __init__(self, leaf: Any) -> None:
        self._leaf, self.shape = leaf, tuple(leaf.shape)

    def segment(self, position: int) -> np.ndarray[Any, Any]:
        if not isinstance(self._leaf, jax.Array):
            real = isinstance(self._leaf, np.ndarray)
            return self._leaf[position] if real else np.zeros(self.shape[1:], self._leaf.dtype)
        for shard in self._leaf.addressable_shards:
            start, stop, _ = shard.index[0].indices(self.shape[0])
            if start <= position < stop:
                with jax.set_mesh(None):
                    return np.asarray(_segment(_offload.retyped(shard.data), position - start))
        raise ValueError("The arrays of a table in `like` are not split as its restored ones are.")

    def forget(self) -> None:
        """Does nothing, since this class caches no segment."""


@jax.jit
def _segment(array: jax.Array, position: int) -> jax.Array:
    if not in_host_memory(array):
        return array[position]
    places = jnp.int32(position) * array.shape[1] + jnp.arange(array.shape[1], dtype=np.int32)
    return _backend.take_rows(array, places).reshape(array.shape[1:])


def on_host(leaf: Any) -> Words | None:
    """Copies a small array of `like` to the host, or returns None if it is abstract.

    All processes must call this function together.
    """
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError('missing="keep" needs the arrays of `like`, but they were donated.')
    return to_host(leaf).copy() if isinstance(leaf, jax.Array | np.ndarray) else None


def own_origin(
    label: str,
    arrays: TableArrays,
    spec: Spec,
    heads: Words | None,
    beside: Origin,
    row: Sequence[int],
) -> Origin:
    """Returns the stack in `like` as the origin of the tables that the checkpoint lacks.

    If that stack is abstract, `heads` is None and its tables start empty. Their seeds are then the
    ones that they would have had in a collection with one of the saved tables. `beside` is the
    origin of that table, and `row` is its row of `layout`.
    """
    if heads is None:
        heads = np.zeros((spec.length, _format.HEAD_WORDS), np.uint32)
        heads[:, Head.FORMAT] = _format.FORMAT
        layouts, words = _create.layout_of(spec), np.array(row, np.uint32)
        layouts[:, SEED_WORDS] += words[SEED_WORDS] - np.array([0, words[Layout.NAME]], np.uint32)
    else:
        layouts = _heads.layouts_of(arrays.layout)
        _heads.raise_fault(heads, layouts)
        if _heads.is_cache(heads):
            raise ValueError(
                f"The tables {label!r} of `like` are the cache of a store, so one cannot "
                "be kept while the others are restored. Restore into a new model."
            )
    version, firsts = beside.heads[:, Head.VERSION].max(), layouts[:, Layout.FIRST]
    layouts[:, Layout.SINCE] += version - heads[firsts, Head.VERSION]
    heads[:, Head.VERSION] = version
    own = {name: DeviceSegments(array) for name, array in arrays._asdict().items()}
    return Origin(None, label, own, heads, layouts)
