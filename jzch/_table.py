"""The Table pytree: creating one, and checking that one is intact."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from jzch import _checks, _ffi, _format, _geometry, evict
from jzch import init as inits
from jzch._format import Head, Member
from jzch._ids import leaf_fault
from jzch._spec import Spec

ARRAYS = ("weights", "slots", "index", "free", "heads", "layout")
DEFAULT_INIT = inits.normal(0.01)
DEFAULT_EVICTION = evict.lru()
_DTYPES = (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16))


@struct.dataclass(eq=False, repr=False)
class Table:
    """An embedding table in which each 64-bit id has its own vector. Make one with `create`.

    It is a pytree, and lives in `params`. Its arrays are storage, with the segment as their leading
    dimension: read them with `jzch.lookup` or `jzch.items`, and never cast, scale or average them.
    """

    weights: jax.Array
    slots: jax.Array
    index: jax.Array
    free: jax.Array
    heads: jax.Array
    layout: jax.Array
    _spec: Spec = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        capacity: int,
        features: int,
        dtype: DTypeLike = jnp.float32,
        init: inits.Init = DEFAULT_INIT,
        seed: int | jax.Array = 0,
        eviction: evict.Eviction | None = DEFAULT_EVICTION,
        sharding: jax.sharding.NamedSharding | None = None,
        segments: int | None = None,
    ) -> "Table":
        """Makes an empty table.

        Args:
            capacity: How many distinct ids it holds before it evicts or drops any. The chance that
                it does so sooner is below 1e-5.
            features: The width of a vector, from 1 to 65,536.
            dtype: float32 or bfloat16. Arithmetic is float32; updates of bfloat16 are rounded
                stochastically, and repeatably.
            init: The distribution of initial vectors, from `jzch.init`.
            seed: An int or a JAX random key. It fixes the initial vectors and the hash.
            eviction: A policy from `jzch.evict`. With None, a full table drops the gradients of
                new ids, and counts them.
            sharding: Must be None: a table lives on one device.
            segments: How many independent parts it has. The default grows with the capacity.
        """
        capacity = _checks.whole("capacity", capacity, 1, 2**44)
        features = _checks.whole("features", features, 1, _format.MAX_FEATURES)
        if segments is None:
            segments = _geometry.default_segments(capacity)
        segments = _checks.whole("segments", segments, 1, 2**20)
        if jnp.dtype(dtype) not in _DTYPES:
            raise ValueError(f"dtype must be float32 or bfloat16, but is {jnp.dtype(dtype)}.")
        if not isinstance(init, inits.Init):
            raise TypeError(
                f"init must come from jzch.init, as in jzch.init.normal(0.01), but is {init!r}. "
                "The kernels compute initial vectors from the id, so they cannot call a function."
            )
        if eviction is not None and not isinstance(eviction, evict.Eviction):
            raise TypeError(f"eviction must be jzch.evict.lru() or None, but is {eviction!r}.")
        if sharding is not None:
            raise ValueError(f"A table lives on one device, so sharding cannot be {sharding}.")
        rows = _geometry.segment_rows(capacity, segments)
        if segments * rows > _format.MAX_ROWS_ON_DEVICE:
            raise ValueError(
                f"A capacity of {capacity:,} needs {segments * rows:,} rows, but one device holds "
                f"at most {_format.MAX_ROWS_ON_DEVICE:,} of a table."
            )
        spec = Spec(capacity, segments, eviction)
        return _empty(_seed_words(seed), spec, rows, features, jnp.dtype(dtype), init)

    @property
    def capacity(self) -> int:
        """How many distinct ids it holds before it evicts or drops any."""
        return self._spec.capacity

    @property
    def features(self) -> int:
        return self.weights.shape[-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.weights.dtype

    @property
    def segments(self) -> int:
        return self._spec.segments

    @property
    def rows(self) -> int:
        """How many rows are allocated: a little more than the capacity."""
        return self.weights.shape[0] * self.weights.shape[1]

    @property
    def eviction(self) -> evict.Eviction | None:
        return self._spec.eviction

    def __repr__(self) -> str:
        if fault := array_fault(self):  # Trees of shardings or updates borrow this class.
            return f"Table(capacity={self.capacity:_}; {fault})"
        size = sum(array.size * array.dtype.itemsize for array in arrays_of(self))
        return (
            f"Table(capacity={self.capacity:_}, features={self.features}, dtype={self.dtype}, "
            f"eviction={self.eviction}, rows={self.rows:_}, segments={self.segments}, "
            f"bytes={size:_})"
        )


def arrays_of(table: Table) -> tuple[jax.Array, ...]:
    return tuple(getattr(table, name) for name in ARRAYS)


def with_arrays(spec: Spec, arrays: Any) -> Table:
    return Table(**dict(zip(ARRAYS, arrays, strict=True)), _spec=spec)


def check_table(table: object, caller: str) -> Table:
    """Returns `table` if it is an intact Table, or raises a TypeError that names `caller`."""
    if not isinstance(table, Table):
        raise TypeError(
            f"{caller} needs a jzch.Table, but got {type(table).__name__}. The table of an NNX "
            "module is `module.table`; that of a Linen module is `params[name]['table']`."
        )
    fault = array_fault(table)
    shape = (table.segments, _geometry.segment_rows(table.capacity, table.segments))
    if not fault and table.weights.shape[:2] != shape:
        fault = (
            f"its segments and rows are {table.weights.shape[:2]}, but its capacity needs {shape}"
        )
    if fault:
        raise damaged(caller, fault)
    return table


def damaged(caller: str, fault: str) -> TypeError:
    return TypeError(
        f"{caller} got a damaged Table: {fault}. A table holds ids and an index beside its "
        "weights, so keep it out of whatever casts, averages, stacks or slices a whole tree "
        "(tree_cast, EMA, a stock optimizer), and restore it only into a table of the same size."
    )


def array_fault(table: Table) -> str | None:
    """Says what is wrong with the types or shapes of a table's arrays, if anything."""
    weights = table.weights
    if len(getattr(weights, "shape", ())) != 3:
        return f"`weights` is {getattr(weights, 'shape', weights)}, not a 3-dimensional array"
    if weights.dtype not in _DTYPES:
        return f"`weights` has dtype {weights.dtype}"
    for name, shape in _shapes(*weights.shape[:2]).items():
        if fault := leaf_fault(name, getattr(table, name), np.uint32, shape):
            return fault
    return None


def _shapes(segments: int, rows: int) -> dict[str, tuple[int, ...]]:
    return {
        "slots": (segments, rows, _format.SLOT_WORDS),
        "index": (segments, _geometry.segment_buckets(rows), _format.BUCKET_WORDS),
        "free": (segments, rows),
        "heads": (segments, _format.HEAD_WORDS),
        "layout": (segments, 1, _format.MEMBER_WORDS),
    }


def _seed_words(seed: Any) -> Any:
    if getattr(seed, "shape", ()) == (2,) and seed.dtype == np.uint32:
        seed = jax.random.wrap_key_data(seed)
    if isinstance(seed, jax.Array) and seed.ndim == 0:
        if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            return jax.random.bits(seed, (2,), jnp.uint32)
        if jnp.issubdtype(seed.dtype, jnp.integer):
            return jnp.stack([seed, seed >> 16 >> 16]).astype(jnp.uint32)
    seed = seed[()] if isinstance(seed, np.ndarray) else seed
    number = _checks.whole("seed", seed, -(2**63), 2**64 - 1) % 2**64
    return np.array([number % 2**32, number >> 32], np.uint32)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _empty(
    seed: jax.Array, spec: Spec, rows: int, features: int, dtype: DTypeLike, init: inits.Init
) -> Table:
    segments = spec.segments
    shapes = _shapes(segments, rows)
    member = np.zeros(_format.MEMBER_WORDS, np.uint32)
    member[[Member.SEGMENTS, Member.RUN, Member.STRIDE]] = segments
    member[Member.INIT] = init._kind
    member.view(np.float32)[[Member.INIT_OFFSET, Member.INIT_SCALE]] = init._offset, init._scale
    layout = jnp.asarray(member).at[Member.SEED_LOW : Member.SEED_HIGH + 1].set(seed)

    heads = jnp.zeros(shapes["heads"], jnp.uint32).at[:, Head.FORMAT].set(_format.FORMAT)
    heads = heads.at[:, Head.POSITION].set(jnp.arange(segments, dtype=jnp.uint32))
    heads = heads.at[:, Head.LINEAGE].set(seed[0] + 65599 * seed[1])
    return Table(
        weights=_ffi.zeros((segments, rows, features), dtype),
        slots=_ffi.zeros(shapes["slots"], jnp.uint32),
        index=_ffi.zeros(shapes["index"], jnp.uint32),
        free=_ffi.zeros(shapes["free"], jnp.uint32),
        heads=heads,
        layout=jnp.broadcast_to(layout, shapes["layout"]),
        _spec=spec,
    )
