"""Puts one table back into its stack, and leaves the others as they are."""

import functools

import jax
import jax.numpy as jnp

from jzch import _backend
from jzch._base import _checks, _format, _mesh
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import TableArrays
from jzch._base._format import Fault, Head, Layout, Slot
from jzch._base._moves import in_host_memory
from jzch._ops import _stream
from jzch._storage import _edits, _offload, _version_stamps
from jzch._storage._spec import Spec
from jzch._storage._table import Table, arrays_of, check_table

# The head words that link a stack to its optimizer's state, and a cache to its store.
_STATE_LINK = (Head.VERSION, Head.LINEAGE, Head.OPTIMIZERS)
_STORE_STAMP = (Head.TIER, Head.DIGEST)


def restacked(stack: Table, table: Table, name: str) -> TableArrays:
    """Returns the arrays of `stack`, with the segments of its table `name` taken from `table`."""
    new = arrays_of(table)
    if len(table._spec.tables) == 1:
        _version_stamps.check_not_behind(table, stack, f"The table for {name!r}")
        return new
    old = arrays_of(check_table(stack, "Setting a collection's table"))
    if (table.features, table.dtype) != (stack.features, stack.dtype):
        raise ValueError(
            f"The table for {name!r} must have {stack.features} features of {stack.dtype}, like "
            f"its stack, but has {table.features} of {table.dtype}."
        )
    is_current = _edits.comes_from(table, stack)
    if is_current or isinstance(old.weights, jax.ShapeDtypeStruct):
        return new
    if any(_checks.is_concrete(a) and isinstance(a, jax.Array) and a.is_deleted() for a in old):
        if is_current is None and _edits.may_come_from(table, stack):
            # The stack was donated to make this table, whose arrays are the only copy of the other
            # tables.
            return new
        raise ValueError(
            f"The stack of {name!r} was donated, and this table is older than that. First put back "
            "the table, or use the parameters, that the donating call returned."
        )
    fault = _misfit(old, new)
    if _checks.is_concrete(fault) and (cause := int(fault)):
        raise _refusal(name, cause)
    return _merge(table._spec, *_offload.retyped((old, new)), fault)


def _refusal(name: str, fault: int) -> ValueError:
    if fault == Fault.NOT_FETCHED:
        return ValueError(
            f"The table for {name!r} was taken before the last tier.fetch, or from another "
            "collection, so it does not fit the store. Fetch first, and then take, change and put "
            "it back."
        )
    return ValueError(
        f"The table for {name!r} lies in other segments than this collection's, or one of the two "
        "was cast or averaged. Move it with jzch.checkpoint.restore, or jzch.items and jzch.insert."
    )


@jax.jit(inline=True)
@standard_promotion()
def _misfit(old: TableArrays, new: TableArrays) -> jax.Array:
    """Returns the fault that forbids copying segments from `new` to `old`, or 0."""
    places = slice(Layout.STRIDE + 1)
    moved = (old.layout[..., places] != new.layout[..., places]).any()
    has_magic = jax.vmap(_format.has_magic)
    magic_ok = (has_magic(old.layout) & has_magic(new.layout)).all()
    fetched = _differ(old.heads, new.heads, _STORE_STAMP).any()
    fault = jnp.where(fetched, int(Fault.NOT_FETCHED), 0)
    return jnp.where(moved | ~magic_ok, int(Fault.CORRUPT), fault)


@jax.jit(static_argnums=0, inline=True)
@standard_promotion()
def _merge(spec: Spec, old: TableArrays, new: TableArrays, fault: jax.Array) -> TableArrays:
    merge = functools.partial(_merge_shard, spec.table_index("Setting a table"))
    return _mesh.on_shards(spec.axes, merge, (old, new), fault.astype(jnp.uint32))


def _merge_shard(
    table_index: int, both: tuple[TableArrays, TableArrays], fault: jax.Array
) -> TableArrays:
    """Merges the table into one shard. With a `fault`, it records the fault and merges nothing."""
    old, new = both
    fits, words = fault == 0, new.layout[0, table_index]
    own = fits & (_format.tables_at(old.layout[0], old.heads[:, Head.POSITION]) == table_index)
    merged = TableArrays._make(_select(own, a, b) for a, b in zip(old, new, strict=True))

    # The stack stays linked to its optimizer's state, unless the table was trained further on its
    # own.
    version = new.heads[0, Head.VERSION]
    same_seed = (words == old.layout[0, table_index])[_format.SEED_WORDS].all()
    is_ahead = fits & same_seed & (version > old.heads[0, Head.VERSION])
    linked_heads = jnp.where(is_ahead, new.heads, old.heads)
    heads = merged.heads.at[:, _STATE_LINK].set(linked_heads[:, _STATE_LINK])
    faults = jnp.maximum(old.heads[:, Head.FAULT], new.heads[:, Head.FAULT])
    heads = heads.at[:, Head.FAULT].set(jnp.where(faults != 0, faults, fault))

    # The table keeps its own seed, and its own number of updates.
    words = words.at[Layout.SINCE].add(heads[0, Head.VERSION] - version)
    layout = jnp.where(fits, old.layout.at[:, table_index].set(words), old.layout)

    trained = _differ(old.heads, new.heads, _STATE_LINK)
    slots = _restarted(merged.slots, jnp.where(is_ahead, new.slots, old.slots), trained)
    return merged._replace(slots=slots, heads=heads, layout=layout)


def _select(own: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    """Returns `old`, with the segments that `own` marks taken from `new`.

    Arrays in host memory are copied a block at a time.
    """
    if not (in_host_memory(old) or in_host_memory(new)):
        return jnp.where(jnp.expand_dims(own, range(1, old.ndim)), new, old)

    def copy(places: jax.Array, merged: jax.Array) -> jax.Array:
        chosen = jnp.where(own[places // old.shape[1]], places, -1)
        return _backend.put_rows(merged, chosen, _backend.take_rows(new, places))

    return _stream.fold_blocks(old, copy, old)


def _restarted(slots: jax.Array, linked: jax.Array, segments: jax.Array) -> jax.Array:
    """Marks the ids in these segments to start from zero optimizer state.

    An id keeps its state only if it has the same row in `linked`, the slots that the optimizer's
    state belongs to, and has been trained there.
    """
    score, flags = slots[..., Slot.SCORE], _format.HELD | _format.FRESH
    same_id = (slots[..., : Slot.STAMP] == linked[..., : Slot.STAMP]).all(axis=-1)
    has_state = same_id & (linked[..., Slot.SCORE] & flags == _format.HELD)
    restarts = segments[:, None] & (score >= _format.HELD) & ~has_state
    return slots.at[..., Slot.SCORE].set(jnp.where(restarts, score | _format.FRESH, score))


def _differ(a: jax.Array, b: jax.Array, words: tuple[Head, ...]) -> jax.Array:
    """Whether each segment's two heads differ in any of these words."""
    return jnp.stack([a[:, word] != b[:, word] for word in words], axis=1).any(axis=1)
