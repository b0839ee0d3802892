"""The settings of a table that are fixed when a step is traced."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jzch._base._contract import Policies
from jzch._storage._policies import Admission, Eviction, Init


class Place(NamedTuple):
    """Where a table's segments lie in its stack: in runs, each a stride after the last."""

    first: int
    run: int
    stride: int

    def position(self, k: Any) -> Any:
        """Returns the position in the stack of the table's k-th segment."""
        return self.first + k // self.run * self.stride + k % self.run


class TableSpec(NamedTuple):
    """One of the tables that share a set of arrays. A plain Table has one, with no name."""

    name: str
    capacity: int
    segments: int
    place: Place
    init: Init

    @property
    def tag(self) -> int:
        return tag_of(self.name)


def tag_of(name: str) -> int:
    """Hashes a table's name to the 32-bit word that identifies the table in `layout`."""
    digest = hashlib.blake2s(name.encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") if name else 0


@dataclasses.dataclass(frozen=True, repr=False)
class Spec:
    """The shape of a table or stack, and the settings that it was created with.

    Where an id lives, and what it reads, is always taken from the table's `layout` array: a
    checkpoint restores only arrays, so a static seed or place would put old rows under a new hash.

    Attributes:
        length: The leading dimension: the tables' segments, and empty ones to fill the mesh.
        rows: The number of rows in each segment.
        axes: The mesh axes that the leading dimension is split over.
        selected: The index of the table that this Spec stands for; None for a stack of several.
        read_only: Whether the table came from `Tier.read`, and so is a copy of a few rows of a
            larger table.
        inputs: All the features of the table's collection, each with its table's name. This field
            is not compared, so collections that differ only in their features can exchange tables.
        confined: The indices of the tables that are not row-wise on the mesh. Their pooled ids are
            sent only to the shards of their `Place`, after a check that `layout` agrees with it.
        memory: Where the vectors are kept. A write leaves them in this memory, even if they came
            from the other.
        requests, devices_per_host: What the user asked of a collection's stack, which a resize
            follows again. Each table's request is its `segments` and its `placement`, with a range
            as (start, stop). These fields are not compared.
    """

    tables: tuple[TableSpec, ...]
    length: int
    rows: int
    eviction: Eviction | None
    admission: Admission | None
    axes: tuple[str, ...]
    selected: int | None
    read_only: bool = False
    inputs: tuple[tuple[str, str], ...] = dataclasses.field(default=(), compare=False)
    confined: tuple[int, ...] = ()
    memory: str = "device"
    requests: tuple[tuple[int | None, Any], ...] = dataclasses.field(default=(), compare=False)
    devices_per_host: int | None = dataclasses.field(default=None, compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(table.name for table in self.tables)

    @property
    def selected_tables(self) -> tuple[TableSpec, ...]:
        return self.tables if self.selected is None else (self.tables[self.selected],)

    @property
    def sketch_lines(self) -> int:
        """The sketch's lines in each segment: at least 1, as Orbax cannot save an empty array."""
        return max(1, math.ceil(self.rows * self.admission._memory / 8)) if self.admission else 1

    @property
    def policies(self) -> Policies:
        """Its eviction and admission policies, as the kernels take them."""
        policies = Policies()
        if eviction := self.eviction:
            policies = policies._replace(eviction=eviction._policy, period=eviction._period)
        if admission := self.admission:
            policies = policies._replace(admission=admission._kind, threshold=admission._threshold)
        return policies

    @property
    def keeps_counts(self) -> bool:
        """Whether every update that names an id adds one to its count, and counts never decay."""
        return self.admission is None and not self.decays

    @property
    def decays(self) -> bool:
        """Whether its counts have a half-life."""
        return bool(self.eviction and self.eviction._half_life)

    @property
    def learns(self) -> bool:
        """Whether its tables have `init.learned()`. All the tables of a stack do, or none."""
        return self.tables[0].init._is_learned

    @property
    def rows_for_ids(self) -> int:
        """The rows of a segment that ids can have, which leaves out a learned vector's."""
        return self.rows - self.learns

    @property
    def as_stack(self) -> "Spec":
        return self.select(None if len(self.tables) > 1 else 0)

    def select(self, table_index: int | None) -> "Spec":
        return dataclasses.replace(self, selected=table_index)

    def table_index(self, caller: str) -> int:
        return selected_index(self, caller)

    def __repr__(self) -> str:
        return f"Spec(capacity={sum(table.capacity for table in self.selected_tables):_})"


def selected_index(spec: Any, caller: str) -> int:
    """The index of the one table of a stack that a live or frozen Table stands for."""
    if spec.selected is None:
        raise ValueError(
            f"{caller} needs one table, but got the stack of {list(spec.names)}. Ask the "
            "collection for it, as in collection.table(name)."
        )
    return spec.selected


def selected_indices(spec: Any) -> Sequence[int]:
    """The indices of the tables of a stack that a live or frozen Table stands for."""
    return range(len(spec.names)) if spec.selected is None else [spec.selected]
