"""Finds a table's own state within any optimizer's."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jzch._base import _links
from jzch._base._contract import TableArrays, TableState
from jzch._base._format import Head, Link
from jzch._base._hosts import is_local
from jzch._storage._spec import Spec
from jzch._trees._names import dotted, name_of
from jzch._trees._nodes import unbox, with_spec


def has_state_fields(node: Mapping[str, Any]) -> bool:
    return "links" in node and set(node) <= set(TableState._fields)


def is_state(node: object) -> bool:
    """Whether this is a TableState, or the mapping that `nnx.state` makes of one."""
    if isinstance(node, Mapping):  # The dtype tells a state from a table or a layer named "links".
        return has_state_fields(node) and getattr(node["links"], "dtype", None) == np.uint32
    return isinstance(node, TableState)


class States:
    """An optimizer's state, flattened with each TableState as one node.

    Index it with a position from `find`.
    """

    def __init__(self, opt_state: Any) -> None:
        pairs, self._tree = jax.tree.flatten_with_path(opt_state, is_leaf=is_state)
        self._nodes = [node for _, node in pairs]
        self._paths = {i: path for i, (path, node) in enumerate(pairs) if is_state(node)}
        self._links: dict[int, Any] = {}

    def __getitem__(self, at: int) -> TableState:
        node = self._nodes[at]
        parts: Any = [*map(node.get, TableState._fields)] if isinstance(node, Mapping) else node
        return TableState(*(each if _is_bare(each) else unbox(each) for each in parts))

    def find(self, arrays: TableArrays, name: str | None, advice: str) -> int:
        """The position of the one TableState that is linked to this table, or the first shared one.

        Args:
            name: If given, only states whose paths have this run of keys are considered.
            advice: The text that ends the error message if several states fit.
        """
        run, heads = dotted(name), _local_rows(arrays.heads)
        named = [i for i, own in self._names.items() if run in own] if name else self._paths
        found = [i for i in named if self._fits(i, arrays, heads)]
        if len(found) > 1 and not all(_links.is_shared(self.links(i)) for i in found):
            names = [name_of(self._paths[i]) for i in found]
            raise ValueError(f"The states {names} all fit this table. {advice}")
        if not found:
            raise no_state(name)
        return found[0]

    @property
    def paths(self) -> dict[int, Any]:
        """The key path of each TableState, by its position."""
        return self._paths

    def fitting(self, tables: Mapping[int, TableArrays]) -> dict[int, list[int]]:
        """Returns, for each TableState, the keys of those `tables` that it is linked to."""
        heads = {key: _local_rows(arrays.heads) for key, arrays in tables.items()}
        by_lineage = collections.defaultdict(list)
        for key in tables:
            by_lineage[heads[key][:, Head.LINEAGE].tobytes()].append(key)
        found = {}
        for at in self._paths:
            keys = by_lineage[self.links(at)[:, Link.LINEAGE].tobytes()]
            found[at] = [key for key in keys if self._fits(at, tables[key], heads[key])]
        return found

    def links(self, at: int) -> Any:
        """This process's part of a state's links, on the host."""
        if at not in self._links:
            self._links[at] = _local_rows(self[at].links)
        return self._links[at]

    def _fits(self, at: int, arrays: TableArrays, heads: Any) -> bool:
        return _has_rows_for(self[at], arrays) and _links.is_linked(self.links(at), heads)

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {i: dotted(name_of(path)) for i, path in self._paths.items()}

    def replaced(
        self, states: Mapping[int, TableState], specs: Mapping[int, Spec] | None = None
    ) -> Any:
        """Returns the optimizer's state with `states` put in, each boxed like the old one.

        `specs` has the new Spec of a state's table, which the boxes of a sharded NNX state repeat.
        """
        pairs = enumerate(self._nodes)
        nodes = [_boxed_like(node, states[i]) if i in states else node for i, node in pairs]
        for i, spec in (specs or {}).items():
            nodes[i] = with_spec(nodes[i], spec)
        return jax.tree.unflatten(self._tree, nodes)


def no_state(name: str | None) -> ValueError:
    return ValueError(
        f"opt_state has no state that belongs to {f'{name!r}' if name else 'this table'} at this "
        "step. Pass the latest one, which came back together with the table; in NNX, "
        "optimizer.opt_state."
    )


def _boxed_like(node: Any, state: TableState) -> Any:
    if isinstance(node, TableState) and all(map(_is_bare, node)):
        return state
    arrays = state._asdict() if isinstance(node, Mapping) else state
    return jax.tree.unflatten(jax.tree.structure(node), jax.tree.leaves(arrays))


def _is_bare(part: object) -> bool:
    return part is None or isinstance(part, jax.Array)


def _has_rows_for(state: TableState, arrays: TableArrays) -> bool:
    return state.rows is None or state.rows.shape[:2] == arrays.weights.shape[:2]


def _local_rows(array: Any) -> Any:
    """Copies this process's part of the array to the host. A view would prevent donation."""
    if isinstance(array, jax.Array) and array.is_deleted():
        raise ValueError("The table or its optimizer state was donated. Pass what came back.")
    if is_local(array):
        return np.array(array)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([shard.data for shard in shards])
