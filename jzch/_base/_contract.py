"""The arguments and results of every backend's kernels, which work on the arrays of one device."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _format
from jzch._base._clock import Time
from jzch._base._format import Combiner, Fault, Form, Operation, Phase, Removal, Storage
from jzch._base._rules import PerRow, Rule
from jzch._base._symbols import at_least_one, is_symbolic

_ALL_TABLES = 2**31 - 1
TOKEN = jax.ShapeDtypeStruct((2,), jnp.uint32)


class TableArrays(NamedTuple):
    """A table's storage, without its settings. docs/checkpoints.md describes each array."""

    weights: jax.Array
    slots: jax.Array
    index: jax.Array  # type: ignore[assignment]
    free: jax.Array
    heads: jax.Array
    sketch: jax.Array
    layout: jax.Array

    @property
    def features(self) -> int:
        return self.weights.shape[-1]

    @property
    def rows(self) -> int:
        """The total number of rows in all the segments."""
        return self.weights.shape[0] * self.weights.shape[1]


ARRAYS = TableArrays._fields
# A read takes only these. `jit` then drops the others from its arguments, each of which costs time.
READ_ARRAYS = ("weights", "slots", "index", "heads", "layout")


class FrozenArrays(NamedTuple):
    """A frozen table's storage. docs/architecture.md describes each array."""

    records: jax.Array
    index: jax.Array  # type: ignore[assignment]
    layout: jax.Array


def for_reading(arrays: TableArrays | FrozenArrays) -> list[jax.Array]:
    """Returns the arrays that a read takes."""
    names = READ_ARRAYS if isinstance(arrays, TableArrays) else arrays._fields
    return [getattr(arrays, name) for name in names]


class Coding(NamedTuple):
    """What a frozen table's records hold. `is_bfloat16` says that its source was bfloat16."""

    storage: Storage
    features: int
    is_bfloat16: bool

    @property
    def bits(self) -> int:
        """The number of bits in one element of a vector."""
        return (32, 16, 16, 8, 4)[self.storage]

    @property
    def leading(self) -> int:
        """The words before the vector: the id, and perhaps a scale and a bias."""
        return 4 if self.storage >= Storage.INT8 else 2

    @property
    def words(self) -> int:
        return self.leading + -(-self.features * self.bits // 32)

    @property
    def word(self) -> int:
        """The coding as one word, which `layout` stores at `FrozenLayout.CODING`."""
        return self.features * 8 + self.storage


class TableState(NamedTuple):
    """What an optimizer keeps for one table.

    Attributes:
        rows: uint32 [segments, rows, 1, words], each row's state as raw words. The extra axis keeps
            donation from pairing it with a table's array of the same shape, which costs copies.
            None for SGD, since Orbax cannot save an empty array. Offloaded, it is in host memory.
        links: uint32 [segments, 4], which record the table and step that this state belongs to.
            An update refuses a table that does not match them. Other writes do not need them.
    """

    rows: jax.Array | None
    links: Any


NO_STATE = TableState(None, None)


class _BatchFields(NamedTuple):
    """The names under which checkpoints store a `Batch`, in a gradient or a pipeline's carry.

    Flax and Orbax read the fields of a named tuple, so a pytree registration could not keep them.
    """

    low: jax.Array
    high: jax.Array
    members: jax.Array
    owners: jax.Array | None = None
    scales: jax.Array | None = None


class Batch(_BatchFields):
    """A list of ids, each of which is an entry of one bag. All the arrays have one shape.

    Attributes:
        low, high: uint32, the id.
        table_ids: int32, which of the stacked tables it is for; -1 if it is missing.
        bag_ids: int32, its bag. For a lookup, they must be in ascending order. With None, the bags
            are equal runs of entries.
        scales: float32, its coefficient. With None, all are 1.
    """

    __slots__ = ()

    @property
    def table_ids(self) -> jax.Array:
        return self.members

    @property
    def bag_ids(self) -> jax.Array | None:
        return self.owners

    def _replace(self, **changes: Any) -> Self:
        stored = {"table_ids": "members", "bag_ids": "owners"}
        return super()._replace(**{stored.get(name, name): new for name, new in changes.items()})


class Part(NamedTuple):
    """A batch with one vector for each bag, and optional `hints`: the row that each entry read.

    `values` are [..., places, unit], in float32 or bfloat16. A vector that is wider than `unit`
    takes several consecutive places, starting at its bag id. One matrix can therefore hold the bags
    of tables of different widths.
    """

    values: jax.Array
    batch: Batch
    hints: jax.Array | None = None


class Untouched(Part):
    """A part of a gradient whose ids are trained if held, and are neither admitted nor counted."""

    __slots__ = ()


class Source(NamedTuple):
    """What is known of a batch on a mesh while a step is traced. It decides how the batch travels.

    Attributes:
        may_pool: Whether it may be pooled at its table's shards.
        table_index: Its table in the stack, if that is confined to some of the shards.
        bfloat16: Whether its vectors, and their gradients, travel in bfloat16.
    """

    may_pool: bool = False
    table_index: int | None = None
    bfloat16: bool = False


def travel_dtype(sources: Sequence[Source]) -> Any:
    """Returns the dtype in which the vectors of a stack's batches are sent between devices."""
    return jnp.bfloat16 if sources and all(each.bfloat16 for each in sources) else jnp.float32


class Span(NamedTuple):
    """The entries of one feature in a flat batch of several. Only a jagged one uses `bag_ids`."""

    size: int
    jagged: bool


class Policies(NamedTuple):
    """The settings of a write that cannot be traced, so that the host can leave out kernels."""

    eviction: int = 0
    period: int = 0
    admission: int = 0
    threshold: int = 0


class Control(NamedTuple):
    """The settings of a write that may be traced. All are scalars.

    Attributes:
        phases: The `Phase` flags of the phases to run. With 0, nothing changes.
        now: The caller's time. With None, the table's own clock advances.
        removal: What `Operation.ERASE` does on a cache.
        table_index: The one table of a stack that an edit is for. The others' clocks do not move.
        step, rate, settings: An update's step, which counts from 1, its learning rate, and the
            result of `Rule.encode`.
        refusal: A `Fault` that was found in the caller's traced arguments, or 0.
    """

    phases: Any = int(Phase.ALL)
    now: Time | None = None
    removal: Any = int(Removal.ERASE)
    step: Any = 0
    rate: Any = 0.0
    settings: Mapping[str, Any] | None = None
    refusal: Any = 0
    table_index: Any = _ALL_TABLES

    @property
    def fault(self) -> jax.Array:
        """The `Fault` for which these settings refuse the write, as a uint32, or 0."""
        invalid = self.now is not None and self.now.invalid
        return jnp.where(invalid, np.uint32(Fault.BAD_TIME), jnp.uint32(self.refusal))


class Pooled(NamedTuple):
    sums: jax.Array  # float32 [bags, width]
    hints: jax.Array  # The row that each entry read, or a negative number.
    token: jax.Array  # It is all zeros. XLA runs a write that takes it after this read.


class Located(NamedTuple):
    rows: jax.Array
    token: jax.Array


class Picked(NamedTuple):
    """The ids that a search or a sample picked. `numbers` has their scores or log probabilities."""

    numbers: jax.Array
    low: jax.Array
    high: jax.Array
    present: jax.Array
    token: jax.Array


class Merged(NamedTuple):
    """The distinct ids of a batch in order of (segment, hash), then padding to the batch's size."""

    low: jax.Array
    high: jax.Array
    table_ids: jax.Array  # -1 in the padding.
    segments: jax.Array  # In the padding, this is the number of segments.
    hashes: jax.Array  # [size, 2], low word first.
    sums: jax.Array  # [size, width], or only as many rows as were asked for.
    inverse: jax.Array  # The index of each entry's distinct id, or -1.


class TableAndState(NamedTuple):
    """A table's arrays, and what its optimizer keeps for them, if anything."""

    arrays: TableArrays
    state: TableState = NO_STATE

    def without_layout(self) -> "TableAndState":
        """Returns the arrays that a write changes in place, which are all but `layout`."""
        return self._replace(arrays=self.arrays._replace(layout=None))  # type: ignore[arg-type]

    def with_layout_of(self, old: "TableAndState") -> "TableAndState":
        return self._replace(arrays=self.arrays._replace(layout=old.arrays.layout))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Write:
    """What a write takes for one stack.

    Attributes:
        part: The ids and their values, with a flat batch. It is None for an audit.
        rule: The update rule, if the write is an optimizer's step.
        trusts_hints: Whether the part's hints come from a lookup of its ids in these very arrays.
            If not, each hint is checked, so a wrong one cannot change the result.
    """

    stored: TableAndState
    part: Part | None
    control: Control
    policies: Policies = dataclasses.field(default=Policies(), metadata={"static": True})
    rule: Rule | PerRow | None = dataclasses.field(default=None, metadata={"static": True})
    trusts_hints: bool = dataclasses.field(default=False, metadata={"static": True})


class Inputs(NamedTuple):
    """The arrays of all the features of a lookup, as in csrc/common/features.h."""

    low: jax.Array | None = None
    high: jax.Array | None = None
    table_ids: jax.Array | None = None
    present: jax.Array | None = None
    bag_ids: jax.Array | None = None
    weights: jax.Array | None = None
    tallies: jax.Array | None = None
    words: jax.Array | None = None


class Descriptor(NamedTuple):
    """One feature of a lookup, as `Feature` in csrc/common/features.h."""

    form: Form
    stack: int = 0
    table_index: int = 0
    combiner: Combiner = Combiner.SUM
    size: Any = 0
    bags: Any = 0
    first_entry: int = 0
    place: int = 0
    step: int = 1
    ids: int = 0
    bag_ids: int = -1
    weights: int = -1
    tallies: int = -1
    presence: int = -1
    links: int = -1
    slots: int = 0
    rise: int = 0


class Found(NamedTuple):
    """What a lookup of any features gives.

    Attributes:
        vectors: [places, unit], as a `Part`'s values.
        hints: For each stack, the row that each entry read, or a negative number.
        batches: If they were asked for, each stack's entries, as a gradient's `Part` has them.
    """

    vectors: Any
    token: Any
    hints: list[Any]
    batches: list[Batch]


class Mover(Protocol):
    """Copies rows of a table's weights, or of an optimizer's state, to a block and back.

    For a row that is out of range, `put` writes nothing and `take` returns arbitrary values.
    """

    def take(self, array: jax.Array, segment: jax.Array, row: jax.Array) -> jax.Array: ...

    def put(
        self, array: jax.Array, segment: jax.Array, row: jax.Array, block: jax.Array
    ) -> jax.Array: ...


class Backend(Protocol):
    """A backend's kernels. The function of the same name in `jzch._backend` specifies each."""

    @property
    def platforms(self) -> Sequence[str]: ...

    @property
    def mover(self) -> Mover | None:
        """The backend's own `Mover`, or None if it uses XLA's gather and scatter.

        XLA's scatter is slow on a CPU, and on a GPU it copies an array that is in host memory.
        """

    def zeros(self, *, shape: tuple[int, ...], dtype: np.dtype[Any]) -> jax.Array: ...

    def lookup(
        self, arrays: TableArrays, batch: Batch, *, bags: int, unseen_zeros: bool, alone: bool
    ) -> Pooled: ...

    def lookup_frozen(
        self, arrays: FrozenArrays, batch: Batch, *, coding: Coding, bags: int, unseen_zeros: bool
    ) -> Pooled: ...

    def lookup_side_by_side(
        self,
        arrays: TableArrays | FrozenArrays,
        batch: Batch,
        *,
        coding: Coding | None,
        spans: Sequence[Span],
        bags: int,
        dtype: np.dtype[Any],
        unseen_zeros: bool,
    ) -> Pooled: ...

    def locate(self, arrays: TableArrays, batch: Batch, *, for_fetch: bool) -> Located: ...

    def search(
        self,
        arrays: TableArrays | FrozenArrays,
        queries: jax.Array,
        excluded: Batch,
        partition: jax.Array,
        *,
        coding: Coding | None,
        table_index: int,
        k: int,
        capacity: int | None,
        alone: bool,
    ) -> Picked: ...

    def merge(
        self,
        layouts: jax.Array,
        batch: Batch,
        values: jax.Array,
        *,
        segments: int,
        width: int,
        sums: int | None,
    ) -> Merged: ...

    def write(
        self, writes: Sequence[Write], after: Sequence[jax.Array], *, operation: Operation
    ) -> list[TableAndState]: ...


def is_scaled(features: Sequence[Descriptor]) -> bool:
    """Whether the gradient of these features of a stack needs `scales`."""
    return any(each.weights >= 0 or each.combiner != Combiner.SUM for each in features)


def found_types(
    features: Sequence[Descriptor], vectors: jax.ShapeDtypeStruct, records: bool
) -> Found:
    """Returns the result types of a lookup of these features. Every stack must have a feature."""
    found = Found(vectors, TOKEN, [], [])
    for stack in range(1 + max(each.stack for each in features)):
        own = [each for each in features if each.stack == stack]
        kinds = (jnp.uint32, jnp.int32, jnp.float32)
        words, ints, floats = (jax.ShapeDtypeStruct((sum(f.size for f in own),), k) for k in kinds)
        found.hints.append(ints)
        if records:
            scales: Any = floats if is_scaled(own) else None
            found.batches.append(Batch._make((words, words, ints, ints, scales)))
    return found


def located_types(batch: Batch) -> Located:
    return Located._make((jax.ShapeDtypeStruct(batch.low.shape, jnp.int32), TOKEN))


def picked_types(queries: int, k: int) -> Picked:
    kinds = (jnp.float32, jnp.uint32, jnp.uint32, jnp.bool_)
    return Picked._make((*(jax.ShapeDtypeStruct((queries, k), kind) for kind in kinds), TOKEN))


def merged_types(size: int, width: int, sums: int | None) -> Merged:
    summed = (size if sums is None else sums, width)
    words, ints = ((size,), jnp.uint32), ((size,), jnp.int32)
    forms = (words, words, ints, ints, ((size, 2), jnp.uint32), (summed, jnp.float32), ints)
    return Merged._make(jax.ShapeDtypeStruct(*form) for form in forms)


def bag_ids_of(batch: Batch, bags: int) -> jax.Array:
    """The bag of each entry of a flat batch."""
    if batch.bag_ids is not None:
        return batch.bag_ids
    length = at_least_one(batch.low.size // at_least_one(bags))
    return jnp.arange(batch.low.size, dtype=jnp.int32) // length


def check_size(*batches: Batch) -> None:
    """Refuses too many ids. Entries and bags are numbered in int32, even across a mesh."""
    size = sum(batch.low.size for batch in batches)
    if not is_symbolic(size) and size > _format.MAX_BATCH:
        raise ValueError(
            f"One call takes at most {_format.MAX_BATCH:,} ids, but got {size:,}. "
            "Use smaller batches."
        )
