"""The FrozenTable pytree, which `jzch.serving` makes."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jzch._base import _format, _hosts
from jzch._base._array_compat import AdviceMeta, not_an_array
from jzch._base._checks import leaf_fault
from jzch._base._contract import Coding, FrozenArrays
from jzch._base._format import FrozenLayout, Layout
from jzch._storage import _heads, _records
from jzch._storage._spec import selected_index, selected_indices


@dataclasses.dataclass(frozen=True)
class FrozenSpec:
    """The static settings of a frozen table, as `Spec` has those of a live one.

    They include no size, so that one compiled program serves many versions of a table.

    Attributes:
        names: The names of the tables in the stack. A plain table's name is "".
        portable: Whether the table is always read by the JAX backend.
    """

    names: tuple[str, ...]
    coding: Coding
    shards: int
    axes: tuple[str, ...]
    portable: bool
    selected: int | None

    confined: ClassVar[tuple[int, ...]] = ()  # Each of its tables is on all the shards.

    @property
    def as_stack(self) -> "FrozenSpec":
        return self.select(None if len(self.names) > 1 else 0)

    def select(self, table_index: int | None) -> "FrozenSpec":
        return dataclasses.replace(self, selected=table_index)

    def table_index(self, caller: str) -> int:
        return selected_index(self, caller)


@not_an_array
@struct.dataclass(eq=False, repr=False)
class FrozenTable(metaclass=AdviceMeta):
    """A read-only table that has only the held ids and their vectors. `freeze` makes one.

    It is a pytree that takes the place of a `Table` in the parameters. Its arrays are storage, with
    the shard as their leading dimension: read them with `jzch.lookup` or `jzch.items`.

    Attributes:
        records, index, layout: They hold each id with its vector, the map from id to record, and
            the seeds and any learned vectors.
    """

    records: jax.Array
    index: jax.Array
    layout: jax.Array
    _spec: FrozenSpec = struct.field(pytree_node=False)

    _ADVICE: ClassVar[str] = "It is read-only: use jzch.lookup or jzch.items, and train its source"

    @property
    def capacity(self) -> int:
        """How many rows are allocated, in its whole stack."""
        return self.records.shape[0] * self.records.shape[1]

    @property
    def features(self) -> int:
        """The width of a vector."""
        return self._spec.coding.features

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that lookups return, which is that of the table that was frozen."""
        return jnp.dtype(jnp.bfloat16 if self._spec.coding.is_bfloat16 else jnp.float32)

    @property
    def storage(self) -> str:
        """The `dtype` that it was frozen to, such as "int8"."""
        return self._spec.coding.storage.name.lower()

    def __repr__(self) -> str:
        spec, arrays = self._spec, frozen_arrays(self)
        text = f"FrozenTable(features={self.features}, storage={self.storage}"
        if fault := frozen_fault(self):
            return f"{text}; {fault})"
        names = [spec.names[n] for n in selected_indices(spec)]
        text += f", names={names}" * any(names) + f", axes={spec.axes}" * bool(spec.axes)
        size = 4 * sum(array.size for array in arrays)
        return f"{text}{', portable=True' * spec.portable}, bytes={size})"


def frozen_arrays(table: FrozenTable) -> FrozenArrays:
    return FrozenArrays(table.records, table.index, table.layout)


def frozen_fault(table: FrozenTable) -> str | None:
    """Says what is wrong with the types or shapes of its arrays, if anything."""
    spec = table._spec
    with_learned = _format.LAYOUT_WORDS + spec.coding.features
    learns = getattr(table.layout, "shape", ())[2:] == (with_learned,)
    layout_words = with_learned if learns else _format.LAYOUT_WORDS
    words = (spec.coding.words, _format.FROZEN_BUCKET_WORDS, layout_words)
    for (name, array), each in zip(frozen_arrays(table)._asdict().items(), words, strict=True):
        shape: Any = getattr(array, "shape", ())
        length = len(spec.names) if name == "layout" or len(shape) < 2 else shape[1]
        if fault := leaf_fault(name, array, np.uint32, (spec.shards, length, each)):
            return fault
    return None


def check_intact(table: FrozenTable) -> None:
    """Raises if the table's `layout` is damaged. A lookup of such a table gives NaN instead."""
    first, coding = _heads.layouts_of(table.layout)[0], table._spec.coding
    if first[Layout.MAGIC] != _format.MAGIC or first[FrozenLayout.CODING] != coding.word:
        raise ValueError(
            "This frozen table is damaged, as by a cast or an average of its arrays. Leave tables "
            "out of that."
        )


def held_records(table: FrozenTable) -> list[list[_heads.Words]]:
    """Returns each table's records on the host, in blocks. On one CPU device they are views."""
    bounds, records = spans(table), _hosts.to_host(table.records)
    held: list[list[_heads.Words]] = [[] for _ in table._spec.names]
    for shard, table_index in np.ndindex(bounds.shape[:2]):
        held[table_index] += _records.in_blocks(records[shard, slice(*bounds[shard, table_index])])
    return held


def held_places(table: FrozenTable, table_index: int) -> Iterator[_heads.Numbers]:
    """Yields the indices of a table's records in the flattened `records`, a shard at a time."""
    bounds, rows = spans(table)[:, table_index], table.records.shape[1]
    return (np.arange(*(span + shard * rows)) for shard, span in enumerate(bounds))


def sizes(table: FrozenTable) -> _heads.Numbers:
    """How many ids each table has."""
    return np.diff(spans(table)).sum(axis=(0, 2))


def spans(table: FrozenTable) -> _heads.Numbers:
    """Returns [shards, tables, 2]: the rows at which each table's records start and end."""
    check_intact(table)
    index, layout = map(_hosts.to_host, (table.index, table.layout))
    buckets = layout[..., [FrozenLayout.FIRST, FrozenLayout.BUCKETS]].cumsum(-1, np.int64)
    return index[np.arange(len(index))[:, None, None], buckets, -1].astype(np.int64)


def read_only(caller: str) -> TypeError:
    return TypeError(
        f"{caller} needs a live table, but got a frozen one, which is read-only: it has no spare "
        "rows or scores, and cannot be trained or changed. Use the table that it was made from, "
        "and freeze that again. jzch.serving.save stores a frozen table."
    )
