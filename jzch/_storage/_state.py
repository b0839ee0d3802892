"""The state of a sparse optimizer."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _trees
from jzch import ffi as _ffi
from jzch._base import _format, _memory, _mesh
from jzch._base._format import Action, Head
from jzch._inputs._ids import leaf_fault
from jzch._storage import _offload
from jzch._storage._table import Table


class TableState(NamedTuple):
    """What an optimizer keeps for one table.

    Attributes:
        rows: uint32 [segments, rows, 1, words], each row's state as raw words. The extra axis keeps
            donation from pairing it with a table's array of the same shape, which costs copies.
            None for SGD, since Orbax cannot save an empty array. Offloaded, it is in host memory.
        links: uint32 [segments, 4]. The kernels refuse a table that does not match them.
    """

    rows: jax.Array | None
    links: jax.Array


class SparseState(NamedTuple):
    """`count` is the number of updates so far; `tables` has a TableState where each Table stood."""

    count: jax.Array  # type: ignore[assignment]
    tables: Any


def row_words(action: Action, features: int) -> int:
    return {
        Action.SGD: 0,
        Action.ADAGRAD: features,
        Action.ROWWISE_ADAGRAD: 1,
        Action.ADAGRADW: 3,
        Action.ADAM: 2 * features,
        Action.ROWWISE_ADAM: features + 1,
    }[action]


def initial_state(table: Table, action: Action, offload: bool = False) -> TableState:
    axes = table._spec.axes if table._spec else None
    shape = _rows_shape(table, action)
    return _memory.within_memory(
        functools.partial(_initial_state, table.heads, shape[1:], action, axes, offload),
        4 * math.prod(shape),
        getattr(table.heads, "sharding", None),
        f"The state of {action.name.lower()} for {table.rows:,} rows of width {table.features:,}",
        "Use a row-wise optimizer, a smaller table, or jzch.tiers with a DiskStore.",
    )


def check_state(state: object, table: Table, action: Action, name: str) -> TableState:
    state = _trees.unbox(state, TableState)
    if not isinstance(state, TableState):
        fault: str | None = f"it is {type(state).__name__}"
    else:
        state = TableState(*map(_trees.unbox, state))
        links = (table.weights.shape[0], _format.LINK_WORDS)
        fault = leaf_fault("links", state.links, np.uint32, links)
        if state.rows is not None or action != Action.SGD:
            fault = leaf_fault("rows", state.rows, np.uint32, _rows_shape(table, action)) or fault
        if not fault:
            return state
    raise TypeError(
        f"The optimizer state of {name!r} does not fit that table and {action.name.lower()}: "
        f"{fault}. Make it with this optimizer's init, and keep it out of whole-tree casts."
    )


def count(opt_state: Any) -> jax.Array:
    """Returns the number of updates that the sparse optimizer in `opt_state` has made.

    `opt_state` may be any state that holds one, such as a chain's, or an `nnx.Optimizer`.
    """
    if states := sparse_states(opt_state):
        return _trees.unbox(states[0].count)
    raise ValueError(
        "This state has no jzch optimizer in it. Pass the result of tx.init or update."
    )


def sparse_states(tree: Any) -> list[SparseState]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, SparseState))
    return [node for node in nodes if isinstance(node, SparseState)]


def wrong_state(caller: str, state: object) -> TypeError:
    return TypeError(
        f"{caller} got {type(state).__name__} as its state. Pass the result of tx.init; to "
        "restore one, give Orbax such a result as the target."
    )


def _rows_shape(table: Table, action: Action) -> tuple[int, ...]:
    return (*table.weights.shape[:2], 1, row_words(action, table.features))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _initial_state(
    heads: jax.Array,
    shape: tuple[int, ...],
    action: Action,
    axes: tuple[str, ...] | None,
    offload: bool,
) -> TableState:
    zeros = _offload.zeros if offload else functools.partial(_ffi.zeros, dtype=jnp.uint32)

    def build(heads: jax.Array) -> TableState:
        version, lineage = heads[:, Head.VERSION], heads[:, Head.LINEAGE]
        links = [version, lineage, jnp.full_like(version, int(action)), jnp.zeros_like(version)]
        rows = zeros((len(heads), *shape)) if shape[-1] else None
        return TableState(rows, jnp.stack(links, axis=1))

    shards = _mesh.shards_of(axes or (), heads)
    if shards and axes is None and not shards.mesh.explicit_axes:
        raise TypeError(
            "On a mesh, init needs NNX state with its variables, which say how a table is split. "
            "Pass nnx.state(model, nnx.Param), not the pure arrays."
        )
    return _mesh.on_shards(axes or (), build, heads)
