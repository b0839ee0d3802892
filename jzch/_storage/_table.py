"""The Table pytree: creating one, and checking that one is intact."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.core import meta
from jax.typing import DTypeLike

from jzch._base._array_compat import AdviceMeta, not_an_array
from jzch._base._checks import is_concrete, leaf_fault
from jzch._base._contract import TableArrays
from jzch._base._hosts import first_shard
from jzch._storage import _config, _create, _frozen, _heads, _offload, _placement
from jzch._storage._cache_mark import CacheMark, is_mark, unwrapped
from jzch._storage._policies import Admission, Eviction, Init
from jzch._storage._spec import Spec


@not_an_array
@struct.dataclass(eq=False, repr=False)
class Table(metaclass=AdviceMeta):
    """An embedding table in which each 64-bit id has its own vector. Make one with `create`.

    It is a pytree, and lives in `params`. Its arrays are storage, with the segment as their leading
    dimension: read them with `jzch.lookup` or `jzch.items`, and never cast, scale or average them.

    Attributes:
        weights: [segments, rows a segment, features], the vectors.
        slots, index, free, heads, sketch, layout: uint32. They hold the ids and their scores, the
            map from id to row, the counters and the seeds. A tiered table has its `sketch` inside a
            node that marks it as a cache.
    """

    weights: jax.Array
    slots: jax.Array
    index: jax.Array
    free: jax.Array
    heads: jax.Array
    sketch: jax.Array | CacheMark
    layout: jax.Array
    _spec: Spec = struct.field(pytree_node=False)

    _ADVICE: ClassVar[str] = (
        "Read it with jzch.lookup or jzch.items, set vectors with jzch.insert, and train it with "
        "jzch.value_and_grad and jzch.optim.partition"
    )

    @classmethod
    def create(
        cls,
        capacity: int,
        features: int,
        dtype: DTypeLike = jnp.float32,
        init: Init = _config.DEFAULT_INIT,
        seed: int | jax.Array = 0,
        eviction: Eviction | None = _config.DEFAULT_EVICTION,
        sharding: jax.sharding.NamedSharding | None = None,
        segments: int | None = None,
        *,
        admission: Admission | None = None,
        memory: str = "device",
    ) -> "Table":
        """Makes an empty table, and allocates all its memory. It also works inside `jit`.

        Args:
            capacity: How many distinct ids it holds before it evicts or drops any. The chance that
                it does so sooner is below 1e-5.
            features: The width of a vector, from 1 to 65,536.
            dtype: float32 or bfloat16. Arithmetic is float32; updates of bfloat16 are rounded
                stochastically, and repeatably.
            init: The distribution of initial vectors, from `jzch.init`.
            seed: An int or a JAX random key. It fixes the initial vectors and the hash.
            eviction: A policy from `jzch.evict`, by default `adaptive()`. With None, a full table
                drops the gradients of new ids, and counts them.
            sharding: A NamedSharding whose first dimension names the mesh axes that rows are split
                over. The mesh's other axes hold replicas.
            segments: How many independent parts it has. The default grows with the capacity.
            admission: A policy from `jzch.admit`. With None, every new id gets a row at once.
            memory: "device" or "host". With "host", the vectors and the optimizer's state are in
                pinned host memory, and the ids and scores on the device. Results are the same.

        Examples:
            >>> table = jzch.Table.create(100, 2)
            >>> table.capacity, table.features, table.eviction
            (100, 2, adaptive())
            >>> jzch.stats(table).size
            0
        """
        config = _config.TableConfig(
            capacity,
            features,
            dtype=dtype,
            init=init,
            eviction=eviction,
            admission=admission,
            segments=segments,
            memory=memory,
        )
        spec = _placement.plan({"": config}, _placement.devices_of(sharding))
        return with_arrays(spec, _create.empty(spec, config.features, config.dtype, seed, sharding))

    @property
    def capacity(self) -> int:
        """How many distinct ids it holds before it evicts or drops any."""
        return sum(table.capacity for table in self._spec.selected_tables)

    @property
    def features(self) -> int:
        """The width of a vector."""
        return self.weights.shape[-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the vectors, float32 or bfloat16."""
        return self.weights.dtype

    @property
    def segments(self) -> int:
        """How many independent parts its rows are in."""
        return sum(table.segments for table in self._spec.selected_tables)

    @property
    def rows(self) -> int:
        """How many rows are allocated in its whole stack, which is more than the capacity."""
        return self.weights.shape[0] * self.weights.shape[1]

    @property
    def eviction(self) -> Eviction | None:
        """Its policy from `jzch.evict`, or None."""
        return self._spec.eviction

    @property
    def admission(self) -> Admission | None:
        """Its policy from `jzch.admit`, or None."""
        return self._spec.admission

    @property
    def memory(self) -> str:
        """Where it keeps its vectors: "device" or "host"."""
        return self._spec.memory

    def __repr__(self) -> str:
        # A tree of shardings or of updates also has this class, with leaves that are not arrays.
        if fault := array_fault(arrays_of(self), self._spec):
            return f"Table(capacity={self.capacity:_}; {fault})"
        names = [table.name for table in self._spec.selected_tables if table.name]
        extra = f", names={names}" * bool(names)
        extra += f", capacities={[m.capacity for m in self._spec.selected_tables]}" * (
            len(names) > 1
        )
        extra += f", axes={self._spec.axes}" * bool(self._spec.axes)
        extra += f", admission={self.admission}" * bool(self.admission)
        extra += ", memory='host'" * (self.memory == "host")
        size = sum(array.size * array.dtype.itemsize for array in arrays_of(self))
        return (
            f"Table(capacity={self.capacity:_}, features={self.features}, dtype={self.dtype}, "
            f"eviction={self.eviction}, rows={self.rows:_}, segments={self.segments}, "
            f"bytes={size:_}{extra})"
        )


def arrays_of(table: Table) -> TableArrays:
    sketch = unwrapped(table.sketch)
    return TableArrays(
        table.weights, table.slots, table.index, table.free, table.heads, sketch, table.layout
    )


def with_arrays(spec: Spec, arrays: TableArrays) -> Table:
    return Table(**arrays._asdict(), _spec=spec)


def in_own_memory(table: Table) -> Table:
    """Under `jit`, moves the table's vectors to host memory if its `memory` is "host"."""
    on_host = table.memory == "host"
    return dataclasses.replace(table, weights=_offload.moved(table.weights)) if on_host else table


def as_cache(table: Table) -> Table:
    """The table, marked as one that holds only some of its ids."""
    return dataclasses.replace(table, sketch=CacheMark(unwrapped(table.sketch)))


def marked_like(source: Table, table: Table) -> Table:
    """The table, marked as a cache if `source` is."""
    return as_cache(table) if is_mark(source.sketch) else table


def is_cache(table: Table) -> bool:
    """Whether the table is a tier's cache, or a copy from `tier.read`.

    A cache that was rebuilt from its arrays has no mark, so its heads are read instead. Under `jit`
    they cannot be read, and only a kernel can refuse such a cache.
    """
    if is_mark(table.sketch) or table._spec.read_only:
        return True
    return is_concrete(table) and _heads.is_cache(first_shard(table.heads))


def out_of_box(node: Any) -> Any:
    """Unwraps the `Partitioned` box in which Linen holds a sharded table."""
    return node.value if isinstance(node, meta.Partitioned) else node


def check_table(table: object, caller: str) -> Table:
    """Returns `table` if it is an intact Table, or raises a TypeError that names `caller`."""
    table = out_of_box(table)
    if isinstance(table, _frozen.FrozenTable):
        raise _frozen.read_only(caller)
    if not isinstance(table, Table):
        raise TypeError(
            f"{caller} needs a jzch.Table, but got {type(table).__name__}. The table of an NNX "
            "module is `module.table`; that of a Linen module is `params[name]['table']`."
        )
    refuse_mutable(table.weights)
    fault = array_fault(arrays_of(table), table._spec)
    shape = (table._spec.length, table._spec.rows)
    if not fault and table.weights.shape[:2] != shape:
        fault = (
            f"its segments and rows are {table.weights.shape[:2]}, but its capacity needs {shape} "
            "(after a resize, make any nnx.cached_partial or GraphDef again)"
        )
    if fault:
        raise damaged(caller, fault)
    return table


def damaged(caller: str, fault: str) -> TypeError:
    return TypeError(
        f"{caller} got a damaged Table: {fault}. A table holds ids and an index beside its "
        "weights, so keep it out of whatever casts, averages, stacks or slices a whole tree "
        "(tree_cast, EMA, a stock optimizer), and restore it only into a table of the same size, "
        "or with jzch.checkpoint.restore."
    )


def refuse_mutable(leaf: Any) -> None:
    """Refuses refs and hijax variables. The kernels take arrays, and write in place by donation."""
    if isinstance(leaf, jax.Ref) or getattr(leaf, "hijax", False):
        raise TypeError(
            "jzch cannot use array references or hijax variables, as nnx.var_defaults(ref=True) "
            "and hijax=True make. Build the model and its optimizer within "
            "nnx.var_defaults(hijax=False, ref=False), and donate them to the step."
        )


def absent_array(arrays: TableArrays) -> str | None:
    """Names an array that a filter has taken out of a table, if there is one."""
    for name, array in arrays._asdict().items():
        if array is None:
            return (
                f"`{name}` is None, as a filter such as eqx.is_inexact_array leaves it. Filter "
                "with eqx.is_array, or not at all"
            )
    return None


def array_fault(arrays: TableArrays, spec: Spec | None) -> str | None:
    """Says what is wrong with the types or shapes of a table's arrays, if anything."""
    if fault := absent_array(arrays):
        return fault
    weights = arrays.weights
    if len(getattr(weights, "shape", ())) != 3:
        return f"`weights` is {getattr(weights, 'shape', weights)}, not a 3-dimensional array"
    if weights.dtype not in _config.DTYPES:
        return f"`weights` has dtype {weights.dtype}"
    lines = spec.sketch_lines if spec else np.shape(arrays.sketch)[1]
    table_count = len(spec.tables) if spec else np.shape(arrays.layout)[1]
    for name, shape in _create.shapes(
        weights.shape[0], weights.shape[1], lines, table_count
    ).items():
        if fault := leaf_fault(name, getattr(arrays, name), np.uint32, shape):
            return fault
    return None
