"""Matches the ids that a caller gives to tables, and the tables to their optimizer state."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jzch import _trees
from jzch._base import _links
from jzch._base._contract import Batch, TableAndState
from jzch._base._hosts import is_local, to_host
from jzch._inputs import _batch
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch, features_of, is_stacked
from jzch._inputs._ids import Ids
from jzch._ops._learned import refuse_tier
from jzch._storage._table import Table, arrays_of, as_cache, with_arrays
from jzch.tiers._cache import check_concrete

_ADVICE = "Pass the tables in their tree, which has their names."


class Targets:
    """The tables in a tree of parameters or an NNX model, by their position in it."""

    def __init__(self, params: Any, opt_state: Any, caller: str) -> None:
        self._params, self._opt_state, self._caller = params, opt_state, caller
        params, opt_state = map(_trees.state_of, (params, opt_state))
        self._flat = _trees.flatten(params)
        self._states = _trees.States(opt_state)
        self._state_at: dict[int, int] = {}
        self.names = self._flat.tables
        self.tables = {i: _trees.as_table(self._flat.nodes[i], caller) for i in self.names}
        if not self.names:
            raise TypeError(f"{caller} found no jzch.Table in {type(params).__name__}.")
        arrays = [table.weights for table in self.tables.values()]
        check_concrete(arrays)
        self.shared = not is_local(arrays)

    def batches(self, ids: Any) -> dict[int, Batch]:
        """All the ids for each table that `ids` names, flat and on the host."""
        asked: dict[int, list[Batch]] = {}
        for i, table_index, each in self._requests(ids):
            asked.setdefault(i, []).append(_entries(each, table_index))
        if not asked:
            raise ValueError(f"{self._caller} got ids for none of {[*self.names.values()]}.")
        for i in asked:
            refuse_tier(self.names[i], self.tables[i]._spec)
            if (policy := self.tables[i].eviction) is not None:
                raise ValueError(
                    f"The table {self.names[i]!r} has eviction={policy}, so it would forget ids "
                    "that the store never saw. Create it with eviction=None, or leave its ids out."
                )
            if (rule := self.tables[i].admission) is not None and rule._memory:
                raise ValueError(
                    f"The table {self.names[i]!r} has admission={rule}, whose sketch is sized for "
                    "the cache and would turn too many ids away. Use admit.with_probability."
                )
        if len({id(self.tables[i].weights) for i in asked}) < len(asked):
            raise ValueError("Two of these tables have the same arrays. Keep one in the tree.")
        return {i: _join(asked[i]) for i in sorted(asked)}

    def sizes(self, i: int, ids: Any) -> list[int]:
        """How many entries `ids` has for each table of a stack, missing ones included."""
        sizes = [0] * len(self.tables[i]._spec.tables)
        for table, table_index, each in self._requests(ids):
            if table == i:
                sizes[table_index] += each.size
        return sizes

    def stored(self, i: int) -> TableAndState:
        arrays = arrays_of(self.tables[i])
        if self._opt_state is None:
            return TableAndState(arrays)
        name = None if self._flat.tree.num_nodes == 1 else self.names[i]
        self._state_at[i] = self._states.find(arrays, name, _ADVICE)
        if _links.is_shared(self._states.links(self._state_at[i])):
            raise _links.cannot_share(self._caller)
        return TableAndState(arrays, self._states[self._state_at[i]])

    def updated(self, results: Mapping[int, TableAndState]) -> tuple[Any, Any]:
        """The parameters and optimizer state with `results` put in. NNX objects change in place."""
        tables = {
            i: as_cache(with_arrays(self.tables[i]._spec, stored.arrays))
            for i, stored in results.items()
        }
        states = self._states.replaced({at: results[i].state for i, at in self._state_at.items()})
        return _renewed(self._params, self._with(tables)), _renewed(self._opt_state, states)

    def copy_with(self, tables: Mapping[int, Table]) -> Any:
        """New parameters, or a new model, with these tables replaced and all else shared."""
        if nnx := _trees.nnx_of(model := self._params):
            return nnx.merge(nnx.graphdef(model), self._with(tables), copy=True)
        return self._with(tables)

    def _requests(self, ids: Any) -> Iterator[tuple[int, int, Ids]]:
        """Yields the stack's position, the table index and the ids, for each array of ids."""
        ids = self._unpacked(ids)
        for name, given in ids.items() if isinstance(ids, Mapping) else [(None, ids)]:
            given = jax.tree.map(self._unpacked, given, is_leaf=_is_batch)
            leaves = jax.tree.leaves(given, is_leaf=lambda node: isinstance(node, Ids | Bags))
            homes = self._only_table() if name is None else self._named(name)
            if not homes and any(isinstance(leaf, Ids | Bags) for leaf in leaves):
                raise ValueError(f"No table or feature is named {name!r}, only {[*self._homes]}.")
            for (i, table_index), leaf in itertools.product(homes, leaves):
                for each in _microbatches(leaf):
                    checked = _batch.check_request(each, None, self._caller)
                    yield i, table_index, _batch.entries(checked)

    def _unpacked(self, node: Any) -> Any:
        """Turns a `jzch.batch` into its dict of features, on the host. Other nodes are kept."""
        if not _is_batch(node):
            return node
        check_concrete(jax.tree.leaves(node))
        runs = _microbatches(jax.tree.map(to_host, node))
        features = [features_of(run, (), self._caller)[0] for run in runs]
        names = node.keys()
        return {name: [each[name] for each in features] for name in names}

    def _with(self, tables: Mapping[int, Table]) -> Any:
        nodes = enumerate(self._flat.nodes)
        return self._flat.tree.unflatten(
            _trees.with_table(node, tables[i]) if i in tables else node for i, node in nodes
        )

    def _only_table(self) -> list[tuple[int, int]]:
        (i, table), *others = self.tables.items()
        if others or table._spec.selected is None:
            raise ValueError(
                f"There are several tables, so give {self._caller} a dict of ids, with keys among "
                f"{[*self._homes]}."
            )
        return [(i, table._spec.selected)]

    def _named(self, name: Any) -> list[tuple[int, int]]:
        """Finds the tables whose path has `name` as a run of keys, as `partition` does."""
        run = _trees.dotted(name)
        return [home for path, homes in self._homes.items() if run in f".{path}." for home in homes]

    @functools.cached_property
    def _homes(self) -> dict[str, list[tuple[int, int]]]:
        """Maps the path of each table and feature to its pairs of stack and table index."""
        homes = collections.defaultdict(list)
        for i, table in self.tables.items():
            places = {table_spec.name: n for n, table_spec in enumerate(table._spec.tables)}
            for name, own in dict.fromkeys(
                [*zip(places, places, strict=True), *table._spec.inputs]
            ):
                if own in places:
                    homes[_trees.table_path(self.names[i], name)].append((i, places[own]))
        return homes


def _is_batch(node: Any) -> bool:
    return isinstance(node, FeatureBatch)


def _microbatches(node: Any) -> list[Any]:
    """Returns each of the stacked `Bags` or batches, on the host, or else the node alone."""
    if not is_stacked(node):
        return [node]
    check_concrete(jax.tree.leaves(node))
    node = jax.tree.map(to_host, node)
    return [each for i in range(len(jax.tree.leaves(node)[0])) for each in _microbatches(node[i])]


def _renewed(given: Any, tree: Any) -> Any:
    if nnx := _trees.nnx_of(given):
        nnx.update(given, tree)
        return given
    return tree


def _entries(ids: Ids, table_index: int) -> Batch:
    check_concrete(ids.low)
    low, high, present = (to_host(leaf).ravel() for leaf in (ids.low, ids.high, ids.present))
    table_ids = np.subtract(present, 1, dtype=np.int32)
    table_ids |= table_index  # A missing id's -1 stays.
    return Batch(low, high, table_ids)  # type: ignore[arg-type]


def _join(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
