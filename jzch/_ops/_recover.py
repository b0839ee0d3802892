"""Clears a table's fault, so that the table can be used again."""

from typing import Any

import jax

from jzch import _trees
from jzch._base import _checks, _hosts
from jzch._base._faults import explain
from jzch._base._format import Fault, Head
from jzch._storage import _heads
from jzch._storage._placer import placed_as


def clear_fault(tree: Any) -> Any:
    """Returns the tables without their recorded faults, as they were after their last good write.

    A GPU cannot raise an error inside a step, and neither can the JAX backend. On those backends a
    refused write changes nothing and is recorded: the table then reads NaN, ignores every write,
    and makes host calls such as `stats` raise the cause. Fix that cause, and then restore a
    checkpoint or call this, outside `jit`. If dense parameters were trained on the NaN, only a
    checkpoint can repair them.

    Args:
        tree: A table, a tree of parameters, or `nnx.state(model)`. A corrupt or tiered table with
            a fault is refused.

    Examples:
        >>> table = jzch.insert(jzch.Table.create(100, 2), jzch.ids([7]), [[1, 2]])
        >>> print(jzch.lookup(jzch.clear_fault(table), jzch.ids([7])))
        [[1. 2.]]
    """
    if _trees.nnx_of(tree):
        raise TypeError("For a model, use nnx.update(model, jzch.clear_fault(nnx.state(model))).")
    if not _checks.is_concrete(tree):
        raise TypeError("jzch.clear_fault reads a table on the host, so call it outside jit.")
    if not _trees.table_nodes(tree):
        raise TypeError(f"jzch.clear_fault found no table in this {type(tree).__name__}.")
    return jax.tree.map(_cleared, tree, is_leaf=_trees.is_table)


def _cleared(node: Any) -> Any:
    if not _trees.is_table(node):
        return node
    arrays, _ = _trees.unpack(node, "jzch.clear_fault")
    heads = _hosts.to_host(arrays.heads).copy()
    fault = int(heads[:, Head.FAULT].max())
    # A write to a cache may have stopped half way.
    if fault == Fault.CORRUPT or (fault and _heads.is_cache(heads)):
        raise ValueError(f"Only a checkpoint can bring this table back. Cause: {explain(fault)}")
    heads[:, Head.FAULT] = 0
    _heads.raise_fault(heads, _heads.layouts_of(arrays.layout))
    return _trees.like(node, arrays._replace(heads=placed_as(arrays.heads, heads)))
