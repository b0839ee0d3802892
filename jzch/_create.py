"""Makes the arrays of an empty table, each shard on its own device."""

import contextlib
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jzch import _checks, _ffi, _format, _geometry
from jzch._format import Head, Member
from jzch._mesh import leading_axes
from jzch._spec import Spec

_T = TypeVar("_T")
_SMALL = 2**26  # Bytes that are not worth asking the system about.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def shapes(length: int, rows: int, lines: int, members: int) -> dict[str, tuple[int, ...]]:
    """Of the arrays after the weights. All are uint32."""
    return {
        "slots": (length, rows, _format.SLOT_WORDS),
        "index": (length, _geometry.segment_buckets(rows), _format.BUCKET_WORDS),
        "free": (length, rows),
        "heads": (length, _format.HEAD_WORDS),
        "sketch": (length, lines, _format.SKETCH_WORDS),
        "layout": (length, members, _format.MEMBER_WORDS),
    }


def segment_bytes(spec: Spec, features: int, dtype: DTypeLike) -> int:
    words = sum(
        np.prod(shape)
        for shape in shapes(1, spec.rows, spec.sketch_lines, len(spec.members)).values()
    )
    return spec.rows * features * jnp.dtype(dtype).itemsize + 4 * int(words)


def empty(
    spec: Spec, features: int, dtype: DTypeLike, seed: Any, sharding: NamedSharding | None
) -> list[jax.Array]:
    build = _builder(spec, features, jnp.dtype(dtype), sharding and sharding.mesh)
    capacity = sum(member.capacity for member in spec.members)
    return within_memory(
        functools.partial(build, _seed_words(seed)),
        spec.length * segment_bytes(spec, features, dtype),
        sharding,
        f"A table of capacity {capacity:,} and width {features:,}, in {spec.length:,} segments,",
        "Make it smaller, or use bfloat16, more machines, or jzch.tiers with a DiskStore.",
    )


def within_memory(make: Callable[[], _T], size: int, sharding: Any, what: str, advice: str) -> _T:
    """Makes arrays of `size` bytes in all, unless this process's CPU devices lack the memory.

    Linux grants more memory than it has, and kills the process that fills it. A GPU's allocator
    raises an error by itself. A trace is let through: it may be for a larger machine.
    """
    if size < _SMALL or isinstance(probe := jnp.zeros(1), jax.core.Tracer):
        return make()
    if isinstance(sharding, NamedSharding):
        size //= math.prod(sharding.mesh.shape[axis] for axis in leading_axes(sharding))
    if sharding is None or isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        sharding = probe.sharding
    needed = size * sum(device.platform == "cpu" for device in sharding.addressable_devices)
    if needed > (free := _free_memory()):
        raise MemoryError(
            f"{what} needs {needed / 1e9:,.2f} GB of this machine's memory, but {free / 1e9:,.2f} "
            f"GB are free. {advice}"
        )
    # Until its pages are written, the next check would count them as free.
    made: _T = jax.block_until_ready(make())
    return made


def _free_memory() -> float:
    """The bytes that fit without swapping, and within a container's limit. Unknown is infinite."""

    def field(path: str, name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", Path(path).read_text())[0])

    bounds = [math.inf]
    with contextlib.suppress(OSError, IndexError):
        bounds.append(field("/proc/meminfo", "MemAvailable"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, IndexError, ValueError):  # No limit reads "max".
            bounds.append(int(Path(path).read_text()) - field("/proc/self/status", "RssAnon"))
    return max(min(bounds), 0)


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


@functools.lru_cache(maxsize=64)
def _builder(spec: Spec, features: int, dtype: DTypeLike, mesh: Any) -> Any:
    def build(seed: jax.Array) -> list[jax.Array]:
        length = spec.length // (jax.lax.axis_size(spec.axes) if spec.axes else 1)
        first = jax.lax.axis_index(spec.axes) * length if spec.axes else 0
        shape = shapes(length, spec.rows, spec.sketch_lines, len(spec.members))
        # Each member gets its own seed, or equal ids would start from equal vectors.
        layout = jnp.asarray(_layout(spec)).at[:, Member.SEED_LOW : Member.SEED_HIGH + 1].add(seed)
        heads = jnp.zeros(shape["heads"], jnp.uint32).at[:, Head.FORMAT].set(_format.FORMAT)
        heads = heads.at[:, Head.POSITION].set((first + jnp.arange(length)).astype(jnp.uint32))
        lineage = layout[0, Member.SEED_LOW] + 65599 * layout[0, Member.SEED_HIGH]
        return [
            _ffi.zeros((length, spec.rows, features), dtype),
            *(_ffi.zeros(shape[name], jnp.uint32) for name in ("slots", "index", "free")),
            heads.at[:, Head.LINEAGE].set(lineage),
            _ffi.zeros(shape["sketch"], jnp.uint32),
            jnp.broadcast_to(layout, shape["layout"]),
        ]

    if mesh is None:
        return jax.jit(build)
    split = P(spec.axes or None)
    each = jax.shard_map(build, mesh=mesh, in_specs=P(), out_specs=split, check_vma=False)
    return jax.jit(each, out_shardings=NamedSharding(mesh, split))


def _layout(spec: Spec) -> np.ndarray[Any, Any]:
    layout = np.zeros((len(spec.members), _format.MEMBER_WORDS), np.uint32)
    for words, member in zip(layout, spec.members, strict=True):
        words[: Member.STRIDE + 1] = member.segments, *member.place
        words[[Member.SEED_HIGH, Member.NAME]] = member.tag
        words[Member.INIT] = member.init._kind
        floats = words.view(np.float32)
        floats[[Member.INIT_OFFSET, Member.INIT_SCALE]] = member.init._offset, member.init._scale
    return layout
