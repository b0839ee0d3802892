"""Finds the tables in a tree of parameters.

NNX keeps a Param for each of a table's arrays, because its sharding and abstract-model tools expect
a Param to be one array. In NNX state a table is therefore a mapping with those arrays' names, and
its `Spec` is in the metadata of the weights, until `nnx.as_pure` strips that too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax.core import meta

from jzch._storage._spec import Spec
from jzch._storage._table import (
    ARRAYS,
    Table,
    array_fault,
    arrays_of,
    check_table,
    damaged,
    with_arrays,
)

SPEC_KEY = "jzch_spec"


def is_table(node: object) -> bool:
    if isinstance(node, Mapping):
        return len(node) == len(ARRAYS) and all(name in node for name in ARRAYS)
    return isinstance(node, Table)


def spec_of(node: Any) -> Spec | None:
    node = node.value if isinstance(node, meta.Partitioned) else node
    return node._spec if isinstance(node, Table) else getattr(node["weights"], SPEC_KEY, None)


def as_table(node: Any, caller: str, spec: Spec | None = None) -> Table:
    """The node as a checked Table. `spec` serves if it has none of its own."""
    if isinstance(node, Table):
        table = node
    else:
        arrays = [unbox(node[name]) for name in ARRAYS]
        table = with_arrays(spec_of(node) or spec, arrays)  # type: ignore[arg-type]
    if table._spec is not None:
        return check_table(table, caller)
    if fault := array_fault(table):
        raise damaged(caller, fault)
    return table


def like(node: Any, arrays: Sequence[Any]) -> Any:
    """A tree with the structure of a table's node, and these leaves in the order of ARRAYS."""
    if isinstance(node, Table):
        return with_arrays(node._spec, arrays)
    by_name = dict(zip(ARRAYS, arrays, strict=True))
    return jax.tree.map_with_path(lambda path, _: by_name[path[0].key], node)


def with_table(node: Any, table: Table) -> Any:
    """A node of the same kind with this table's arrays, and its Spec."""
    if isinstance(node, Table):
        return table
    new = like(node, arrays_of(table))
    if spec_of(node) in (None, table._spec):
        return new
    boxes = {name: new[name].replace(**{SPEC_KEY: table._spec}) for name in ARRAYS}
    return type(node)(boxes)


def annotated(node: Any, tree: Any) -> Any:
    """Boxes each array like the weights of a sharded NNX table, so that Flax knows its sharding."""
    spec = spec_of(node)
    if isinstance(node, Table) or spec is None or not spec.axes:
        return tree
    return jax.tree.map(node["weights"].replace, tree)


def unbox(node: Any, kind: Any = ()) -> Any:
    """The one array, or node of this kind, inside a Flax variable. Anything else is unchanged."""
    leaves = jax.tree.leaves(node, is_leaf=lambda each: isinstance(each, kind))
    return leaves[0] if len(leaves) == 1 else node


class Flat(NamedTuple):
    """A tree of parameters, flattened as far as its tables."""

    nodes: list[Any]
    tree: Any
    tables: dict[int, str]  # The name of each table, by its position among the nodes.


def flatten(params: Any, keep_boxes: bool = False) -> Flat:
    """With `keep_boxes`, a sharded Linen table stays in the box that says how it is split."""

    def stops(node: Any) -> bool:
        return is_table(node.value if keep_boxes and isinstance(node, meta.Partitioned) else node)

    pairs, tree = jax.tree.flatten_with_path(params, is_leaf=stops)
    tables = {i: name_of(path) for i, (path, node) in enumerate(pairs) if stops(node)}
    return Flat([node for _, node in pairs], tree, tables)


def name_of(path: Sequence[Any]) -> str:
    """A dotted path that is the same whether or not Flax has boxed the value."""
    keys = [key for key in path if key != jax.tree_util.GetAttrKey("value")]
    if keys and getattr(keys[-1], "key", None) == "arrays":  # What an NNX module shows as `table`.
        keys[-1] = jax.tree_util.DictKey("table")
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".") or "table"


def member_path(stack: str, name: str) -> str:
    """The path of a collection's table, given its stack's. A plain table has no name."""
    if not name:
        return stack
    parent = stack.split(".")[:-1]
    return ".".join([*(parent[:-1] if parent[-1:] == ["stacks"] else parent), name])


def dotted(name: object) -> str:
    """A form in which a run of keys is a substring of each path that has it."""
    return f".{str(name).replace('/', '.')}."
