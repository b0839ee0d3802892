"""One function for each kernel, on the arrays of one device.

Operands go in the order that csrc/xla/operands.h reads them. `arrays` are a table's own.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jzch._base import _format
from jzch.ffi._call import call

_Shape = jax.ShapeDtypeStruct
_TOKEN = _Shape((2,), jnp.uint32)


class Batch(NamedTuple):
    """Ids, each an entry of one bag. All the arrays have one shape.

    Attributes:
        low, high: uint32, the id.
        members: int32, which of the stacked tables it is for; -1 if it is missing.
        owners: int32, its bag, never falling. With None, the bags are equal runs of entries.
        scales: float32, its coefficient. With None, all are 1.
    """

    low: jax.Array
    high: jax.Array
    members: jax.Array
    owners: jax.Array | None = None
    scales: jax.Array | None = None


class Merged(NamedTuple):
    """The distinct ids of a batch in order of (segment, hash), then padding to the batch's size."""

    low: jax.Array
    high: jax.Array
    members: jax.Array  # -1 in the padding.
    segments: jax.Array  # The number of segments in the padding.
    hashes: jax.Array  # [size, 2], low word first.
    sums: jax.Array  # [size, width]
    inverse: jax.Array  # Where each entry went, or -1.


class Policies(NamedTuple):
    """The settings of a write that cannot be traced, so that the host can leave out kernels."""

    eviction: int = 0
    period: int = 0
    admission: int = 0
    threshold: int = 0


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Like `jnp.zeros`, but a large array in host memory gets huge pages."""
    return call("jzch_zeros", [_Shape(shape, dtype)])[0]


def lookup(
    arrays: Sequence[jax.Array], batch: Batch, bags: int, unseen_zeros: bool, alone: bool = True
) -> list[jax.Array]:
    """Returns the float32 sum of each bag's scaled vectors, then hints and a token for `write`.

    Only a device that is `alone` may raise: the rest of a mesh would wait for it for ever.
    """
    size, width = batch.low.size, arrays[0].shape[-1]
    results = [_Shape((bags, width), jnp.float32), _Shape((size,), jnp.int32), _TOKEN]
    operands = (*arrays, *_operands(batch))
    scratch = ("jzch_lookup_scratch_bytes", size, width, bags, batch.owners is not None)
    return call(
        "jzch_lookup", results, *operands, scratch=scratch, unseen_zeros=unseen_zeros, alone=alone
    )


def locate(arrays: Sequence[jax.Array], batch: Batch, for_fetch: bool = False) -> list[jax.Array]:
    """Returns each entry's row on this device or -1, and a token for `write`.

    `for_fetch` counts blank rows too, and gives -2 - s for an id of segment s that has no row.
    """
    results = [_Shape(batch.low.shape, jnp.int32), _TOKEN]
    return call("jzch_locate", results, *arrays, *_operands(batch), for_fetch=for_fetch)


def merge(members: jax.Array, segments: int, batch: Batch, values: jax.Array) -> Merged:
    """Sums the scaled values of each distinct id. `members` is one segment's row of `layout`."""
    size, width = batch.low.size, values.shape[1]
    words, ints = _Shape((size,), jnp.uint32), _Shape((size,), jnp.int32)
    hashes, sums = _Shape((size, 2), jnp.uint32), _Shape((size, width), jnp.float32)
    results = [words, words, ints, ints, hashes, sums, ints]
    operands = (members, values, *_operands(batch))
    scratch, count = ("jzch_scratch_bytes", size, width, segments), np.int32(segments)
    return Merged(*call("jzch_merge", results, *operands, scratch=scratch, segments=count))


def control(settings: Mapping[str, Any]) -> jax.Array:
    """Packs the settings of a write, which may be traced. Those left out are zero."""
    words = [jnp.asarray(settings.get(name, 0), jnp.uint32) for name in _format.CONTROL_WORDS]
    floats = [jnp.asarray(settings.get(name, 0), jnp.float32) for name in _format.CONTROL_FLOATS]
    return jnp.concatenate([jnp.stack(words), jnp.stack(floats).view(jnp.uint32)])


def write(
    arrays: Sequence[jax.Array],
    state: Sequence[Any],
    action: _format.Action,
    settings: jax.Array,
    batch: Batch,
    values: jax.Array,
    after: jax.Array,
    policies: Policies | None = None,
    hints: jax.Array | None = None,
) -> tuple[list[jax.Array], list[Any]]:
    """Acts on each distinct id in place, and returns the new `arrays` and `state`.

    `state` is an optimizer's rows, if it has any, and links; or it is empty. `after` is ignored,
    but XLA runs the reads behind that token first, where it would otherwise copy the table.
    `hints` has a likely row for each entry. They save time, and no value changes the result.
    """
    *changing, layout = arrays
    state, tree = jax.tree.flatten(list(state))
    hints = jnp.zeros(0, jnp.int32) if hints is None else hints
    operands = (*arrays, *state, settings, values, *_operands(batch), hints, after)
    written = [*range(len(changing)), *range(len(arrays), len(arrays) + len(state))]
    results = [_Shape(operands[i].shape, operands[i].dtype) for i in written]
    scratch = ("jzch_scratch_bytes", batch.low.size, values.shape[1], layout.shape[0])
    fixed = {name: np.uint32(n) for name, n in (policies or Policies())._asdict().items()}
    out = call(
        "jzch_write",
        results,
        *operands,
        written=written,
        scratch=scratch,
        action=np.int32(action),
        **fixed,
    )
    return [*out[: len(changing)], layout], jax.tree.unflatten(tree, out[len(changing) :])


def check_size(*batches: Batch) -> None:
    """Entries and bags are numbered in int32, also across the devices of a mesh."""
    if (size := sum(batch.low.size for batch in batches)) > _format.MAX_BATCH:
        raise ValueError(
            f"One call takes at most {_format.MAX_BATCH:,} ids, but got {size:,}. "
            "Use smaller batches."
        )


def _operands(batch: Batch) -> tuple[Any, ...]:
    check_size(batch)
    # Not NumPy's: `shard_map` would take those as operands, and jax 0.11.2 crashes on empty ones.
    owners = jnp.zeros(0, jnp.int32) if batch.owners is None else batch.owners
    scales = jnp.zeros(0, jnp.float32) if batch.scales is None else batch.scales
    return batch.low, batch.high, batch.members, owners, scales
