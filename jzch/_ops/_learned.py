"""Copies a stack's learned vectors to the host, and into a new stack."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jzch import _backend
from jzch._base import _format, _hosts, _mesh
from jzch._base._contract import TableAndState, TableArrays
from jzch._base._format import Layout
from jzch._ops import _rows, _stream
from jzch._storage import _heads
from jzch._storage._readable import Readable
from jzch._storage._spec import Spec
from jzch._storage._table import Table, arrays_of


class Learned(NamedTuple):
    """The learned vector of each table of a stack, and its optimizer state.

    Attributes:
        vectors: [tables, features].
        state: uint32 [tables, words], or None.
    """

    vectors: Any
    state: Any = None


def learned_in(stored: TableAndState) -> Learned | None:
    """Reads a live stack's learned vectors, if it has any. Every process must make this call."""
    layouts = _heads.layouts_of(stored.arrays.layout)
    if not _format.learns(layouts):
        return None
    firsts, weights = layouts[:, Layout.FIRST], stored.arrays.weights
    if _stream.is_read_on_host(stored):
        found = Learned(weights, stored.state.rows)
        return jax.tree.map(lambda a: _hosts.to_host(a)[firsts, -1].reshape(len(firsts), -1), found)
    with jax.set_mesh(None), jax.transfer_guard_host_to_device("allow"):
        source = _stream.Live(stored, _mesh.axes_of(weights))
        last = source.take(np.arange(1, source.segments + 1) * source.rows - 1, source.segments)
        return jax.tree.map(lambda a: _hosts.to_host(a)[firsts], Learned(last.weights, last.state))


def layouts_with_learned(table: Readable) -> _heads.Words:
    """Returns a row of `layout` in which, as in a frozen table's, each learned vector follows.

    Every process must make this call.
    """
    layouts = _heads.layouts_of(table.layout)
    if isinstance(table, Table) and (learned := learned_in(TableAndState(arrays_of(table)))):
        return followed_by(layouts, learned.vectors)
    return layouts


def followed_by(layouts: _heads.Words, vectors: Any) -> _heads.Words:
    """Appends the bits of learned vectors, as float32, to their tables' words of `layout`."""
    return np.hstack([layouts, np.asarray(vectors, np.float32).view(np.uint32)])


def with_learned(
    table: Table, state: jax.Array | None, learned: Learned
) -> tuple[Table, jax.Array | None]:
    """Stores learned vectors in a table and in its optimizer's `rows`, and donates both."""
    return _rows.put_all(table, state, [learned], _put)


def refuse_tier(name: str, spec: Spec) -> None:
    if spec.learns:
        raise NotImplementedError(
            f"The table {name!r} has init=learned(), and a tier's store has no place for the "
            "learned vector. Use another `init`, or memory='host' in place of the tier."
        )


def _put(table: Table, state: jax.Array | None, learned: Learned) -> tuple[Table, jax.Array | None]:
    axes, arrays = table._spec.axes, arrays_of(table)
    put = functools.partial(_mesh.on_shards, axes, _put_on_shard)
    weights = put((arrays, arrays.weights), learned.vectors)
    if state is not None and learned.state is not None:
        state = put((arrays, state), learned.state)
    return dataclasses.replace(table, weights=weights), state


def _put_on_shard(both: tuple[TableArrays, jax.Array], by_table: jax.Array) -> jax.Array:
    return _backend.put_learned(*both, by_table)
