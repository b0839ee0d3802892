"""Measures the rows that a table holds: their ages, counts and norms, and how many have expired."""

import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jzch import _backend
from jzch._base import _checks, _counts, _format, _loops, _mesh, _quantiles
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import TableAndState
from jzch._base._format import Head, Layout, Policy, Slot
from jzch._base._hosts import to_host
from jzch._base._quantiles import Keys, keys_of
from jzch._inputs import _padding
from jzch._ops import _stream
from jzch._ops._rows import Rows
from jzch._storage import _frozen, _heads, _records
from jzch._storage._frozen import FrozenTable
from jzch._storage._heads import Numbers, Words
from jzch._storage._spec import selected_indices
from jzch._storage._table import Table, arrays_of, is_cache

_MOST_QUANTILES = 1_001
_KEPT_ROWS = 1 << 20  # The keys of up to this many rows are kept, so the table is read only once.

Figures = list[dict[str, float]]


def expired_by_segment(table: Table, heads: Words, segments: Numbers) -> Numbers | None:
    """Counts each segment's rows that a `ttl` has expired. Only those of `segments` are right.

    A table without a `ttl` gives None.
    """
    if table.eviction is None or table.eviction._policy != Policy.TTL:
        return None
    counts, age = np.zeros(len(heads), np.int64), np.uint32(table.eviction._period)
    if not _stream.is_read_on_host(TableAndState(arrays_of(table))):
        with jax.set_mesh(None), jax.transfer_guard_host_to_device("allow"):
            found = _expired_on_devices(table._spec.axes, table.slots, table.heads, age)
            return to_host(found).astype(np.int64)
    slots, length = to_host(table.slots), _slots_in_a_block()
    step = max(1, length // slots.shape[1])
    for first in range(0, len(segments), step):
        at = segments[first : first + step]
        for row in range(0, slots.shape[1], length):
            counts[at] += _expired(slots[at, row : row + length], heads[at], age)
    return counts


def _slots_in_a_block() -> int:
    return _stream.BLOCK_BYTES // (4 * _format.SLOT_WORDS)


def _expired(slots: Any, heads: Any, age: Any) -> Any:
    """Applies the test of `Window::PriorityOf` in csrc/common/eviction.h, in NumPy or JAX."""
    clock, stamps = heads[:, Head.CLOCK, None], slots[..., Slot.STAMP]
    is_idle = (clock >= age) & (stamps <= clock - age)
    return ((slots[..., Slot.SCORE] >= _format.HELD) & is_idle).sum(axis=1, dtype=np.int32)


@functools.partial(jax.jit, static_argnums=0)
@standard_promotion()
def _expired_on_devices(
    axes: tuple[str, ...], slots: jax.Array, heads: jax.Array, age: Any
) -> jax.Array:
    def on_shard(arrays: tuple[jax.Array, jax.Array], age: Any) -> jax.Array:
        length, rows, _ = arrays[0].shape
        step = min(length, max(1, _slots_in_a_block() // rows))

        def count(i: jax.Array, counts: jax.Array) -> jax.Array:
            # The last block is moved back to fit, so it counts some segments again.
            slots, heads = (jax.lax.dynamic_slice_in_dim(a, i * step, step) for a in arrays)
            return jax.lax.dynamic_update_slice_in_dim(
                counts, _expired(slots, heads, age), i * step, 0
            )

        return _loops.repeat(-(-length // step), count, jnp.zeros(length, jnp.int32))

    return _mesh.on_shards(axes, on_shard, (slots, heads), age)


def named_fractions(quantiles: Any) -> dict[str, float]:
    """Checks the `quantiles` of `jzch.stats`, and names each as a percentile, such as "p99_9"."""
    if quantiles is None:
        return {}
    if isinstance(quantiles, np.ndarray | jax.Array):
        quantiles = quantiles.tolist()
    given = [quantiles] if isinstance(quantiles, numbers.Real) else quantiles
    if isinstance(quantiles, bool) or not isinstance(given, list | tuple):
        raise TypeError(
            f"quantiles must be a list of fractions, such as [0.5, 0.99], but is {quantiles!r}."
        )
    if len(given) > _MOST_QUANTILES:
        raise ValueError(f"Ask for at most {_MOST_QUANTILES:,} quantiles, not {len(given):,}.")
    named: dict[str, float] = {}
    for each in given:
        fraction = _checks.real("A quantile", each)
        if not 0 <= fraction <= 1:
            raise ValueError(f"A quantile is from 0 to 1, such as 0.5 for the median, not {each}.")
        name = "p" + f"{abs(100 * fraction):.4f}".rstrip("0").rstrip(".").replace(".", "_")
        if named.setdefault(name, fraction) != fraction:
            raise ValueError(
                f"The quantiles {named[name]} and {fraction} would both be named {name}. Give at "
                "most six decimal places."
            )
    return named


def live_quantiles(
    table: Table,
    heads: Words,
    layouts: Words,
    segments: Numbers,
    fractions: Mapping[str, float],
    pooled: bool,
) -> Figures:
    """Returns the quantiles of each table of the stack, or one set for them all if `pooled`.

    Only those of the tables that own `segments` are right.
    """
    spec = table._spec
    if is_cache(table):
        raise ValueError(
            "jzch.stats cannot give the quantiles of a tiered table, which is only the cache of a "
            "store, or of a copy from tier.read. Leave out `quantiles`, or pass the other tables "
            "alone. tier.items(table) gives every vector."
        )
    firsts = heads[layouts[:, Layout.FIRST]]  # A table's segments all have one clock and version.
    updates = firsts[:, Head.VERSION] - layouts[:, Layout.SINCE]
    complete = ((updates < _format.UNCOUNTED) | (spec.admission is not None)) & (not spec.decays)
    half_life = spec.eviction._half_life if spec.eviction else 0

    def read() -> Iterator[dict[str, Keys]]:
        for rows in _stream.held_rows(TableAndState(arrays_of(table)), segments, True, _as_norms):
            tables, stamps = rows.table_ids, rows.slots[:, Slot.STAMP]
            groups, scores = tables * (not pooled), rows.slots[:, Slot.SCORE]
            ages = np.maximum(firsts[tables, Head.CLOCK], stamps) - stamps
            counts = _decayed(scores, ages, half_life) if half_life else _counts.decode(scores)
            known = ~_counts.is_unknown(scores, complete[tables])
            yield {
                "age": keys_of(groups, ages),
                "count": keys_of(groups[known], counts[known]),
                "norm": _norm_keys(groups, rows.weights),
            }

    unit = _format.ONE_TOUCH if half_life else 1
    decoders = {"age": lambda codes: codes, "count": lambda codes: codes / unit, "norm": _as_floats}
    size = int(_heads.sizes(heads[segments]).sum())
    return _figures(read, decoders, fractions, 1 if pooled else len(layouts), size)


def frozen_quantiles(table: FrozenTable, fractions: Mapping[str, float], pooled: bool) -> Figures:
    """Like `live_quantiles`, with norms alone: a frozen table has neither times nor counts."""
    indices, coding = selected_indices(table._spec), table._spec.coding

    def read() -> Iterator[dict[str, Keys]]:
        for index, records in _stream.frozen_records(table, indices):
            norms = _norms(_records.decode(coding, records).astype(table.dtype, copy=False))
            yield {"norm": _norm_keys(0 if pooled else index, norms)}

    groups = 1 if pooled else len(table._spec.names)
    size = int(np.diff(_frozen.spans(table)[:, indices]).sum())
    return _figures(read, {"norm": _as_floats}, fractions, groups, size)


def _figures(
    read: Callable[[], Iterator[dict[str, Keys]]],
    decoders: Mapping[str, Callable[[Any], Any]],
    fractions: Mapping[str, float],
    groups: int,
    size: int,
) -> Figures:
    blocks = functools.partial(iter, [*read()]) if size <= _KEPT_ROWS else read
    columns = _quantiles.quantiles_of(blocks, decoders, [*fractions.values()], groups, size)
    keys = [f"{column}_{name}" for column in columns for name in fractions]
    rows = np.concatenate([*columns.values()], axis=1).tolist()
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _decayed(scores: Words, ages: Words, half_life: int) -> Words:
    padded = (_padding.padded(each, _padding.round_up(len(ages))) for each in (scores, ages))
    with jax.set_mesh(None), jax.transfer_guard_host_to_device("allow"), standard_promotion():
        return to_host(_decayed_count(*padded, half_life))[: len(ages)]


_decayed_count = jax.jit(_backend.decayed_count, static_argnums=2)


def _as_norms(rows: Rows) -> Rows:
    """Replaces each vector with its norm, so that no vector leaves its device."""
    measure = _norms if isinstance(rows.weights, np.ndarray) else _norms_on_devices
    return rows._replace(weights=measure(rows.weights))


def _norms(vectors: npt.NDArray[Any]) -> npt.NDArray[np.float32]:
    with np.errstate(over="ignore"):
        squares = np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64)
        return np.asarray(np.sqrt(squares), np.float32)


@jax.jit
@standard_promotion()
def _norms_on_devices(vectors: jax.Array) -> jax.Array:
    """Devices may lack float64, so a vector is scaled if float32 could not hold its squares."""
    vectors = vectors.astype(jnp.float32)
    largest = jnp.abs(vectors).max(axis=1)
    scale = jnp.where(largest > 1e15, 2.0**-80, jnp.where(largest < 1e-15, 2.0**80, 1.0))
    return jnp.sqrt(jnp.square(vectors * scale[:, None]).sum(axis=1)) / scale


def _norm_keys(groups: Any, norms: npt.NDArray[np.float32]) -> Keys:
    """The bits of floats without a sign are in the order of their values, with NaN last."""
    return keys_of(groups, norms.view(np.uint32))


def _as_floats(codes: Words) -> npt.NDArray[np.float32]:
    return codes.view(np.float32)
