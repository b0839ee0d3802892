"""Finds a table's own state within any optimizer's."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jzch import _trees
from jzch._base._format import Head, Link
from jzch._storage._state import TableState
from jzch._storage._table import Table


def is_state(node: object) -> bool:
    """Whether this is a TableState, or the mapping that `nnx.state` makes of one."""
    if isinstance(node, Mapping):
        words = getattr(node.get("links"), "dtype", None) == np.uint32  # Not a table of that name.
        return words and set(node) <= set(TableState._fields)
    return isinstance(node, TableState)


def unboxed(node: Any) -> TableState:
    parts: Any = [*map(node.get, TableState._fields)] if isinstance(node, Mapping) else node
    return TableState(*(each if _is_bare(each) else _trees.unbox(each) for each in parts))


def boxed_like(node: Any, state: TableState) -> Any:
    """A node of the same kind, with this state's arrays."""
    if isinstance(node, TableState) and all(map(_is_bare, node)):
        return state
    arrays = state._asdict() if isinstance(node, Mapping) else state
    return jax.tree.unflatten(jax.tree.structure(node), jax.tree.leaves(arrays))


def find_state(nodes: Sequence[Any], table: Table, name: str | None, advice: str) -> int:
    """The position of the one TableState that is tied to this table.

    Args:
        nodes: Paths and nodes, from flattening as far as `is_state`.
        name: If given, only states whose paths have this run of keys are considered.
        advice: For the error if several fit.
    """
    named = [i for i, (_, node) in enumerate(nodes) if is_state(node)]
    if name:
        run = _trees.dotted(name)
        named = [i for i in named if run in _trees.dotted(_trees.name_of(nodes[i][0]))]
    ties = _columns(table.heads, Head.VERSION, Head.LINEAGE)
    found = [i for i in named if _fits(unboxed(nodes[i][1]), table, ties)]
    if len(found) > 1:
        names = [_trees.name_of(nodes[i][0]) for i in found]
        raise ValueError(f"The states {names} all fit this table. {advice}")
    if not found:
        raise ValueError(
            f"opt_state has no state that belongs to {f'{name!r}' if name else 'this table'} at "
            "this step. Pass the latest one, which came back together with the table; in NNX, "
            "optimizer.opt_state."
        )
    return found[0]


def _is_bare(part: object) -> bool:
    return part is None or isinstance(part, jax.Array)


def _fits(state: TableState, table: Table, ties: list[list[int]]) -> bool:
    rows, links = state
    if rows is not None and rows.shape[:2] != table.weights.shape[:2]:
        return False
    return _columns(links, Link.VERSION, Link.LINEAGE) == ties


def _columns(array: Any, *words: int) -> list[list[int]]:
    rows = _local_rows(array)
    return [rows[:, word].tolist() for word in words]


def _local_rows(array: Any) -> Any:
    """A copy of the part that this process holds, since a view would prevent donation."""
    if isinstance(array, jax.Array) and array.is_deleted():
        raise ValueError("The table or its optimizer state was donated. Pass what came back.")
    if getattr(array, "is_fully_addressable", True):
        return np.array(array)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([shard.data for shard in shards])
