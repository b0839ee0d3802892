"""Makes the arrays of an empty table, each shard on its own device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jzch import _backend
from jzch._base import _checks, _counts, _format
from jzch._base._contract import ARRAYS, TableArrays
from jzch._base._format import Head, Layout
from jzch._base._memory import within_memory
from jzch._base._moves import MEMORY_KIND
from jzch._storage import _geometry, _offload
from jzch._storage._spec import Spec


def shapes(length: int, rows: int, lines: int, table_count: int) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of a table's arrays other than `weights`. All of those are uint32."""
    return {
        "slots": (length, rows, _format.SLOT_WORDS),
        "index": (length, _geometry.segment_buckets(rows), _format.BUCKET_WORDS),
        "free": (length, rows),
        "heads": (length, _format.HEAD_WORDS),
        "sketch": (length, lines, _format.SKETCH_WORDS),
        "layout": (length, table_count, _format.LAYOUT_WORDS),
    }


def segment_bytes(spec: Spec, features: int, dtype: DTypeLike) -> int:
    words = sum(
        np.prod(shape)
        for shape in shapes(1, spec.rows, spec.sketch_lines, len(spec.tables)).values()
    )
    return spec.rows * features * jnp.dtype(dtype).itemsize + 4 * int(words)


def empty(
    spec: Spec, features: int, dtype: DTypeLike, seed: Any, sharding: NamedSharding | None
) -> TableArrays:
    build = _builder(spec, features, jnp.dtype(dtype), sharding and sharding.mesh)
    capacity = sum(table.capacity for table in spec.tables)
    return within_memory(
        functools.partial(build, _seed_words(seed)),
        spec.length * segment_bytes(spec, features, dtype),
        sharding,
        f"A table of capacity {capacity:,} and width {features:,}, in {spec.length:,} segments,",
        "Make it smaller, or use bfloat16, more machines, or jzch.tiers with a DiskStore.",
    )


def _seed_words(seed: Any) -> Any:
    if getattr(seed, "shape", ()) == (2,) and seed.dtype == np.uint32:
        seed = jax.random.wrap_key_data(seed)
    if isinstance(seed, jax.Array) and seed.ndim == 0:
        if _checks.is_key(seed):
            return jax.random.bits(seed, (2,), jnp.uint32)
        if jnp.issubdtype(seed.dtype, jnp.integer):
            return jnp.stack([seed, seed >> 16 >> 16]).astype(jnp.uint32)
    seed = seed[()] if isinstance(seed, np.ndarray) else seed
    number = _checks.integer("seed", seed, -(2**63), 2**64 - 1) % 2**64
    return np.array([number % 2**32, number >> 32], np.uint32)


@functools.lru_cache(maxsize=64)
def _builder(spec: Spec, features: int, dtype: DTypeLike, mesh: Any) -> Any:
    def build(seed: jax.Array) -> TableArrays:
        length = spec.length // (jax.lax.axis_size(spec.axes) if spec.axes else 1)
        first = jax.lax.axis_index(spec.axes) * length if spec.axes else 0
        shape = shapes(length, spec.rows, spec.sketch_lines, len(spec.tables))
        # Each table gets its own seed, or equal ids would start from equal vectors.
        layout = jnp.asarray(layout_of(spec)).at[:, _format.SEED_WORDS].add(seed)
        heads = jnp.zeros(shape["heads"], jnp.uint32).at[:, Head.FORMAT].set(_format.FORMAT)
        heads = heads.at[:, Head.POSITION].set(
            jnp.uint32(first) + jnp.arange(length, dtype=jnp.uint32)
        )
        lineage = layout[0, Layout.SEED_LOW] + 65599 * layout[0, Layout.SEED_HIGH]
        zeroed = ("slots", "index", "free", "sketch")
        arrays = TableArrays(
            weights=_offload.zeros((length, spec.rows, features), dtype, spec.memory == "host"),
            heads=heads.at[:, Head.LINEAGE].set(lineage),
            layout=jnp.broadcast_to(layout, shape["layout"]),
            **{name: _backend.zeros(shape[name], jnp.uint32) for name in zeroed},
        )
        return _backend.with_first_learned(arrays) if spec.learns else arrays

    if mesh is None:
        return jax.jit(build)
    split = P(spec.axes or None)
    each = jax.shard_map(build, mesh=mesh, in_specs=P(), out_specs=split, check_vma=False)
    on_device = NamedSharding(mesh, split)
    shardings = TableArrays._make([on_device] * len(ARRAYS))
    if spec.memory == "host":
        on_host: Any = NamedSharding(mesh, split, memory_kind=MEMORY_KIND)
        shardings = shardings._replace(weights=on_host)
    return jax.jit(each, out_shardings=shardings)


def layout_of(spec: Spec) -> np.ndarray[Any, Any]:
    """Returns one segment's copy of the `layout` array, for a seed of 0."""
    layout = np.zeros((len(spec.tables), _format.LAYOUT_WORDS), np.uint32)
    for words, table in zip(layout, spec.tables, strict=True):
        words[: Layout.STRIDE + 1] = table.segments, *table.place
        words[[Layout.SEED_HIGH, Layout.NAME]] = table.tag
        words[Layout.INIT], words[Layout.MAGIC] = table.init._kind, _format.MAGIC
        floats = words.view(np.float32)
        floats[[Layout.INIT_OFFSET, Layout.INIT_SCALE]] = table.init._offset, table.init._scale
    if not spec.keeps_counts:
        layout[:, Layout.SINCE] -= _counts.marked(np.uint32(0), spec.decays)
    return layout
