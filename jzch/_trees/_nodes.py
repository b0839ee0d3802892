"""Finds the tables in a tree of parameters.

NNX keeps a Param for each of a table's arrays, because its sharding and abstract-model tools expect
a Param to be one array. In NNX state a table is therefore a mapping with those arrays' names, and
its `Spec` is in the metadata of the weights. `nnx.as_pure` strips that metadata, and leaves "pure
arrays" with no `Spec`. A frozen table has the same names, some with no array, so that its state
fits the graph of the live model.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax.core import meta

from jzch._base._contract import ARRAYS, TableArrays
from jzch._storage._cache_mark import CacheMark, is_mark
from jzch._storage._frozen import FrozenSpec, FrozenTable, read_only
from jzch._storage._readable import AnySpec, Readable, assembled, check_readable, storage_of
from jzch._storage._spec import Spec
from jzch._storage._table import (
    Table,
    array_fault,
    arrays_of,
    as_cache,
    check_table,
    damaged,
    marked_like,
    out_of_box,
    refuse_mutable,
    with_arrays,
)
from jzch._trees._names import name_of

SPEC_KEY = "jzch_spec"
_FROZEN = ("weights", "index", "layout")  # The NNX variables that hold the FrozenArrays.


def nnx_of(tree: object) -> Any:
    """Returns `flax.nnx` if `tree` is an NNX object, or None. It avoids the slow import of NNX."""
    nnx = sys.modules.get("flax.nnx")
    return nnx if nnx is not None and isinstance(tree, nnx.Pytree) else None


def state_of(tree: Any) -> Any:
    """The state of an NNX object; any other tree as it is."""
    return nnx.state(tree) if (nnx := nnx_of(tree)) else tree


def is_table(node: object) -> bool:
    if isinstance(node, Mapping):
        return len(node) == len(ARRAYS) and all(name in node for name in ARRAYS)
    # A filter that takes out every array, as `equinox.partition` may, has taken out the table.
    is_taken_out = isinstance(node, Table) and node.weights is None and not jax.tree.leaves(node)
    return isinstance(node, Table | FrozenTable) and not is_taken_out


def table_nodes(tree: Any) -> list[tuple[Any, Any]]:
    """The path and node of each table, also within NNX objects."""
    nodes = jax.tree.leaves_with_path(tree, lambda node: is_table(node) or bool(nnx_of(node)))
    found = []
    for path, node in nodes:
        inner = jax.tree.leaves_with_path(state_of(node), is_table)
        found += [(path + rest, each) for rest, each in inner if is_table(each)]
    return found


def _any_spec(node: Any) -> AnySpec | None:
    node = out_of_box(node)
    return getattr(node["weights"], SPEC_KEY, None) if isinstance(node, Mapping) else node._spec


def spec_of(node: Any, caller: str = "This") -> Spec | None:
    if isinstance(spec := _any_spec(node), FrozenSpec):
        raise read_only(caller)
    return spec


class Unpacked(NamedTuple):
    """The checked arrays of a table's node, and its `spec`, which is None for NNX's pure arrays."""

    arrays: TableArrays
    spec: Spec | None


def unpack(node: Any, caller: str, spec: Spec | None = None) -> Unpacked:
    """Checks a table's node and returns its arrays. `spec` is used if the node has no Spec."""
    spec = spec_of(node, caller) or spec
    if isinstance(node, Table):
        return Unpacked(arrays_of(check_table(node, caller)), node._spec)
    arrays = TableArrays._make(unbox(node[name]) for name in ARRAYS)
    refuse_mutable(arrays.weights)
    if spec:
        check_table(with_arrays(spec, arrays), caller)
    elif fault := array_fault(arrays, None):
        raise damaged(caller, fault)
    return Unpacked(arrays, spec)


def as_table(node: Any, caller: str) -> Table:
    arrays, spec = unpack(node, caller)
    if spec is None:
        raise TypeError(f"{caller} needs NNX state with its variables, not the pure arrays.")
    if isinstance(node, Table):
        return node
    table = with_arrays(spec, arrays)
    return as_cache(table) if is_cache(node) else table


def is_cache(node: Any) -> bool:
    """Whether a live table's node is the cache of a tier."""
    return is_mark(node.sketch if isinstance(node, Table) else unbox(node["sketch"], CacheMark))


def as_readable(node: Any, caller: str) -> Readable:
    """Converts a node as `as_table` does, but also accepts a frozen table or a Linen box."""
    if not isinstance(node, Mapping):
        return check_readable(node, caller)
    if isinstance(spec := _any_spec(node), FrozenSpec):
        return check_readable(assembled(spec, [unbox(node[name]) for name in _FROZEN]), caller)
    return as_table(node, caller)


def by_name(table: Readable) -> dict[str, Any]:
    """Returns the value of each of the table's NNX variables, by name."""
    if isinstance(table, Table):
        return {name: getattr(table, name) for name in ARRAYS}
    return dict.fromkeys(ARRAYS) | dict(zip(_FROZEN, storage_of(table), strict=True))


def from_names(spec: AnySpec, values: Mapping[str, Any]) -> Readable:
    """Undoes `by_name`, and checks nothing."""
    return assembled(
        spec, [values[name] for name in (ARRAYS if isinstance(spec, Spec) else _FROZEN)]
    )


def metadata_of(spec: AnySpec) -> dict[str, Any]:
    """Returns the metadata that each NNX variable of a table with this spec carries."""
    sharded = {"out_sharding": (spec.axes,), "eager_sharding": False}
    return {SPEC_KEY: spec, **(sharded if spec.axes else {})}


def with_frozen(node: Any, table: FrozenTable) -> Any:
    """Returns a node of the same kind that holds the frozen `table` and names its mesh axes."""
    if isinstance(node, meta.Partitioned):
        return node.replace(value=table, names=(table._spec.axes or None,))
    if not isinstance(node, Mapping):
        return table
    metadata = metadata_of(table._spec)
    kind: Any = type(node)
    return kind({k: type(node[k])(v, **metadata) for k, v in by_name(table).items()})


def like(node: Any, arrays: TableArrays) -> Any:
    """A tree with the structure of a table's node, and these leaves."""
    if isinstance(node, Table):
        return marked_like(node, with_arrays(node._spec, arrays))
    return jax.tree.map_with_path(lambda path, _: getattr(arrays, path[0].key), node)


def with_table(node: Any, table: Table) -> Any:
    """Returns a node of the same kind with the arrays, the Spec and any cache mark of `table`."""
    if isinstance(node, Table):
        return table
    new = jax.tree.map_with_path(lambda path, _: getattr(table, path[0].key), node, is_leaf=is_mark)
    return new if spec_of(node) in (None, table._spec) else with_spec(new, table._spec)


def carries_spec(node: object) -> bool:
    """Whether this is a Table, or an NNX variable of a table or of its optimizer's state."""
    return isinstance(node, Table) or isinstance(getattr(node, SPEC_KEY, None), Spec)


def with_spec(tree: Any, spec: Spec) -> Any:
    """Returns a table's node, or its optimizer's state, with `spec` wherever it has a Spec."""

    def changed(node: Any) -> Any:
        key = "_spec" if isinstance(node, Table) else SPEC_KEY
        return node.replace(**{key: spec}) if carries_spec(node) else node

    return jax.tree.map(changed, tree, is_leaf=carries_spec)


def annotated(node: Any, tree: Any) -> Any:
    """Boxes each array like the weights of a sharded NNX table, so that Flax knows its sharding."""
    spec = spec_of(node)
    if isinstance(node, Table) or spec is None or not spec.axes:
        return tree
    return jax.tree.map(node["weights"].replace, tree)


def unbox(node: Any, kind: Any = ()) -> Any:
    """Returns the one array, or node of type `kind`, in a Flax variable, or else `node` itself."""
    leaves = jax.tree.leaves(node, is_leaf=lambda each: isinstance(each, kind))
    return leaves[0] if len(leaves) == 1 else node


class Flat(NamedTuple):
    """A flattened tree of parameters, in which each table is one node."""

    nodes: list[Any]
    tree: Any
    tables: dict[int, str]  # The name of each table, by its position among the nodes.


def flatten(params: Any, keep_boxes: bool = False) -> Flat:
    """Flattens `params`, with each table as one node.

    With `keep_boxes`, a sharded Linen table stays in the box that says how it is split.
    """

    def stops(node: Any) -> bool:
        return is_table(out_of_box(node) if keep_boxes else node)

    pairs, tree = jax.tree.flatten_with_path(params, is_leaf=stops)
    tables = {i: name_of(path) for i, (path, node) in enumerate(pairs) if stops(node)}
    return Flat([node for _, node in pairs], tree, tables)
