"""Takes a model apart into its tables and other leaves, and joins it again."""

import collections
import enum
import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from jzch import _trees
from jzch._base import _checks, _hosts
from jzch._base._checks import is_key
from jzch._base._contract import TableState
from jzch._ops._collection import Collection
from jzch._storage._placer import Placer
from jzch._storage._table import out_of_box
from jzch._trees import _table_names
from jzch.serving import _finite

# A leaf's path as a file stores it. A dict's key is stored as it is, and a list index i as [i].
Route = list[Any]
_DEEPEST = 100
_MOST_GAPS = 1000  # A list with more Nones than this is loaded as a dict.


class Model:
    """A flattened table, pytree, NNX model or pytree of those, without tables' optimizer state.

    Attributes:
        leaves: The model's leaves. A live or frozen table counts as one leaf.
        names: The name of each leaf, for error messages. A stack is shown by its tables' names.
        code: The positions of the leaves that a file only describes: collections, functions and
            the like.
        in_equinox: The positions of the leaves that lie in Equinox modules.
    """

    def __init__(self, tree: Any, caller: str) -> None:
        def stops(node: Any) -> bool:
            return isinstance(node, TableState) or _is_leaf(node) or bool(_trees.nnx_of(node))

        self._outer: Any
        self._inner: Any
        parts, self._outer = jax.tree.flatten(tree, is_leaf=stops)
        self._merges: dict[int, Any] = {}
        for i, part in enumerate(parts):
            if nnx := _trees.nnx_of(part):
                graph, parts[i] = nnx.split(part)
                self._merges[i] = functools.partial(nnx.merge, graph)
            elif isinstance(part, TableState):
                parts[i] = None
        states = self._outer.unflatten(parts)
        pairs, self._inner = jax.tree.flatten_with_path(states, _is_leaf)
        self._nodes = {i: node for i, (_, node) in enumerate(pairs) if _is_table(node)}
        self.leaves = [node for _, node in pairs]
        self._is_learned = _finite.learned(states, [path for path, _ in pairs])
        for i, node in self._nodes.items():
            self.leaves[i] = _trees.as_readable(node, caller)
        self.code = _trees.code_positions(self.leaves, self._inner)
        self.code |= {i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Collection)}
        self.in_equinox = _trees.in_equinox(self._inner)
        self.code |= {i for i in self.in_equinox if isinstance(self.leaves[i], enum.Enum)}
        self.names = _names([path for path, _ in pairs], self.leaves)
        self.routes = _routes(pairs)

    def check_concrete(self, caller: str) -> "Model":
        if not _checks.is_concrete(self.leaves):
            raise TypeError(f"{caller} reads arrays on the host, so call it outside jit.")
        return self

    def check_finite(self, arrays: Sequence[Any]) -> None:
        """Raises if a dense leaf has diverged.

        `arrays` has an item for each leaf: the host copy of a dense array, or else any non-array.
        """
        with _hosts.together(not _hosts.is_local(self.leaves), "Checking the dense arrays"):
            for name, array, is_learned in zip(self.names, arrays, self._is_learned, strict=True):
                if isinstance(array, np.ndarray | np.generic):
                    _finite.check(name, np.asarray(array), is_learned)
            for name, leaf in zip(self.names, self.leaves, strict=True):
                if type(leaf) is float:
                    _finite.check(name, np.asarray(leaf), False)

    def joined(self, leaves: Sequence[Any]) -> Any:
        """Builds a model of the same structure from `leaves`, in which the tables are frozen."""
        nodes = list(leaves)
        for i, node in self._nodes.items():
            nodes[i] = _trees.with_frozen(node, leaves[i])
        return self._unflattened(nodes)

    def _unflattened(self, nodes: Sequence[Any]) -> Any:
        parts = self._outer.flatten_up_to(self._inner.unflatten(nodes))
        for i, merge in self._merges.items():
            parts[i] = merge(parts[i])
        return self._outer.unflatten(parts)


class Template(Model):
    """A user's `like`. It keeps only shapes and dtypes, so that the user's arrays can be freed.

    Attributes:
        shardings: The sharding of each leaf, or None for the default device.
    """

    def __init__(self, like: Any, caller: str) -> None:
        super().__init__(like, caller)
        placer = Placer(jax.tree.leaves(self.leaves))
        self.shardings = [
            placer.of(name, leaf.layout, leaf._spec.axes)
            if i in self._nodes
            else placer.of(name, leaf)
            for i, (name, leaf) in enumerate(zip(self.names, self.leaves, strict=True))
        ]
        self.leaves, self._nodes = jax.tree.map(_abstract, (self.leaves, self._nodes))

    def has(self, at: _trees.Path) -> bool:
        """Whether `like` has anything at this path, even None or a module that it shares."""
        node = self._outline
        for key in at:
            if key not in (children := _children(node)):
                return False
            node = children[key]
        return True

    @functools.cached_property
    def module_paths(self) -> set[str]:
        """The dotted path of each NNX module in `like`."""
        return {*modules_in(self._outline)}

    @functools.cached_property
    def _outline(self) -> Any:
        return self._unflattened([self._nodes.get(i, leaf) for i, leaf in enumerate(self.leaves)])


def modules_in(tree: Any) -> dict[str, Any]:
    """The NNX modules, each by its dotted path."""
    modules = {}
    for path, part in jax.tree.leaves_with_path(tree, lambda node: bool(_trees.nnx_of(node))):
        if nnx := _trees.nnx_of(part):
            outer = route_key([*map(_step, path)])
            for inner, node in nnx.iter_graph(part):
                if isinstance(node, nnx.Module):
                    modules[".".join([*outer, *map(str, inner)])] = node
    return modules


def states_in(tree: Any) -> list[str]:
    """The dotted path of each `nnx.State`, which has a module's arrays but not its settings."""
    kinds = (nnx.State,) if (nnx := sys.modules.get("flax.nnx")) else ()
    pairs = jax.tree.leaves_with_path(
        tree, lambda n: isinstance(n, kinds) or bool(_trees.nnx_of(n))
    )
    return [".".join(route_key([*map(_step, path)])) for path, n in pairs if isinstance(n, kinds)]


def check_routes(routes: Sequence[Any]) -> None:
    """Raises unless every route is well formed, and none equals or is a prefix of another."""
    for route in routes:
        if type(route) is not list or len(route) > _DEEPEST or not all(map(_is_step, route)):
            raise ValueError(f"a leaf's path is not a list of at most {_DEEPEST} keys")
    keys = sorted(map(route_key, routes))
    for one, other in itertools.pairwise(keys):
        if other[: len(one)] == one:
            raise ValueError(f"two leaves have the path {_table_names.Labels({})(one)!r}")


def nested(routes: Sequence[Route], leaves: Sequence[Any]) -> Any:
    """Rebuilds a tree of plain dicts and lists from the leaves and their routes."""
    if routes == [[]]:
        return leaves[0]
    groups: dict[Any, Any] = collections.defaultdict(list)
    for (key, *rest), leaf in zip(routes, leaves, strict=True):
        groups[tuple(key) if isinstance(key, list) else key].append((rest, leaf))
    children = {key: nested(*map(list, zip(*group, strict=True))) for key, group in groups.items()}
    if children and all(isinstance(key, tuple) for key in children):
        if max(children)[0] >= len(children) + _MOST_GAPS:
            return {key[0]: child for key, child in children.items()}
        return [children.get((i,)) for i in range(max(children)[0] + 1)]
    return children


def route_key(route: Route) -> tuple[str, ...]:
    """A route as strings. List index 0 equals dict key 0, since NNX turns lists into dicts."""
    return tuple(str(key[0] if isinstance(key, list) else key) for key in route)


def host_copy(array: Any) -> np.ndarray[Any, Any]:
    """Copies an array to the host. A random key becomes its raw bits."""
    with jax.set_mesh(None):
        data = jax.random.key_data(array) if is_key(array) else array
        return np.array(_hosts.to_host(data), order="C")


def on_devices(array: np.ndarray[Any, Any], key: Any, sharding: Sharding | None) -> jax.Array:
    """Undoes `host_copy`. `key` names the kind of a random key."""
    with jax.set_mesh(None):
        if sharding is None:
            data = jax.device_put(array)
        else:
            data = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
        return data if key is None else jax.random.wrap_key_data(data, impl=key)


def _is_table(node: Any) -> bool:
    return _trees.is_table(out_of_box(node))


def _is_leaf(node: Any) -> bool:
    return _is_table(node) or isinstance(node, Collection)


def _names(paths: Sequence[Any], leaves: Sequence[Any]) -> list[str]:
    keys = [_trees.path_of(path) for path in paths]
    tables = {at: leaf for at, leaf in zip(keys, leaves, strict=True) if _trees.is_table(leaf)}
    label = _table_names.Labels({at: table._spec.names for at, table in tables.items()})
    return [
        label(at) if any(_table_names.is_stack((key,)) for key in at) else _trees.name_of(path)
        for at, path in zip(keys, paths, strict=True)
    ]


def _children(node: Any) -> dict[str, Any]:
    """The attributes of an NNX object, or the children of any other node, by their keys."""
    if _trees.nnx_of(node):
        return {str(name): child for name, child in vars(node).items()}
    pairs = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return {_trees.path_of(path)[0]: child for path, child in pairs if path}


def _abstract(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)


def _routes(pairs: Sequence[tuple[Any, Any]]) -> list[Route]:
    """The route of each leaf. It skips Flax's boxes: nodes whose only child is called `value`."""
    box = GetAttrKey("value")
    plain = {path[:n] for path, _ in pairs for n, key in enumerate(path) if key != box}
    routes = [[_step(key) for n, key in enumerate(path) if path[:n] in plain] for path, _ in pairs]
    for route, (_, node) in zip(routes, pairs, strict=True):
        if isinstance(node, Mapping) and route[-1:] == ["arrays"]:
            route[-1] = "table"  # This is the name that an NNX module shows.
    return routes


def _is_step(step: Any) -> bool:
    if type(step) is list:
        return len(step) == 1 and type(step[0]) is int and step[0] >= 0
    return type(step) in (str, int)


def _step(key: Any) -> Any:
    if isinstance(key, SequenceKey):
        return [key.idx]
    if isinstance(key, DictKey) and type(key.key) is int:
        return key.key
    return jax.tree_util.keystr((key,), simple=True)
