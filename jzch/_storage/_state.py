"""What an optimizer keeps for each row of a table."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _format, _memory, _mesh
from jzch._base._checks import leaf_fault
from jzch._base._contract import TableArrays, TableState
from jzch._base._format import Head
from jzch._base._rules import StateKind
from jzch._storage import _offload


def initial_state(
    arrays: TableArrays, axes: tuple[str, ...] | None, rule: StateKind, offload: bool = False
) -> TableState:
    """Makes a rule's zeroed state for a table.

    `axes` are the mesh axes that the table is split over, or None if they are not known.
    """
    shape = _rows_shape(arrays, rule)
    return _memory.within_memory(
        functools.partial(_initial_state, arrays.heads, shape[1:], rule.number, axes, offload),
        4 * math.prod(shape),
        getattr(arrays.heads, "sharding", None),
        f"The state of {rule.name} for {arrays.rows:,} rows of width {arrays.features:,}",
        "Use a row-wise optimizer, a smaller table, or jzch.tiers with a DiskStore.",
    )


def state_fault(state: TableState, arrays: TableArrays, rule: StateKind) -> str | None:
    """Says how the state's types and shapes differ from those that this rule needs, if they do."""
    links = (arrays.weights.shape[0], _format.LINK_WORDS)
    fault = leaf_fault("links", state.links, np.uint32, links)
    if state.rows is None and not rule.words(arrays.features):
        return fault
    return leaf_fault("rows", state.rows, np.uint32, _rows_shape(arrays, rule)) or fault


def _rows_shape(arrays: TableArrays, rule: StateKind) -> tuple[int, ...]:
    return (*arrays.weights.shape[:2], 1, rule.words(arrays.features))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _initial_state(
    heads: jax.Array,
    shape: tuple[int, ...],
    rule: int,
    axes: tuple[str, ...] | None,
    offload: bool,
) -> TableState:
    def build(heads: jax.Array) -> TableState:
        version, lineage = heads[:, Head.VERSION], heads[:, Head.LINEAGE]
        links = [version, lineage, jnp.full_like(version, np.uint32(rule)), jnp.zeros_like(version)]
        rows = _offload.zeros((len(heads), *shape), jnp.uint32, offload) if shape[-1] else None
        return TableState(rows, jnp.stack(links, axis=1))

    shards = _mesh.shards_of(axes or (), heads)
    if shards and axes is None and not shards.mesh.explicit_axes:
        raise TypeError(
            "On a mesh, init needs NNX state with its variables, which say how a table is split. "
            "Pass nnx.state(model, nnx.Param), not the pure arrays."
        )
    return _mesh.on_shards(axes or (), build, heads)
