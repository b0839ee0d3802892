"""Named tables and features, stacked so that many features cost a few kernel calls."""

import collections
import copy
import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jzch._base import _checks
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch, features_of
from jzch._inputs._ids import Ids
from jzch._ops import _concatenation, _lookup, _queries, _restack, _summary, _workload
from jzch._ops._queries import Query
from jzch._storage import _create, _edits, _placement, _replanning, _table
from jzch._storage._config import Feature, FeatureShape, TableConfig
from jzch._storage._readable import check_readable, selecting
from jzch._storage._spec import Spec
from jzch._storage._table import Table


@jax.tree_util.register_static
class Collection:
    """Named tables that map a batch of features to vectors, for plain JAX and Equinox.

    It holds settings and no arrays: `init` makes the parameters, and the other methods take them.
    It is a pytree with no leaves, so it may be an argument of `jit`, or a field of a model.

    Under `jit` on one device, one kernel call looks up all the features, and one updates them. On
    a mesh, the tables of one width are stacked, and share an exchange.

    Args:
        tables: A `jzch.TableConfig` for each name.
        features: A `jzch.Feature`, or just a table's name, for each input. By default each table
            has one feature of its own name.
        sharding: As in `jzch.Table.create`.
        devices_per_host: How many devices count as one host in table-row-wise placement. The
            default is the number of devices of one process.

    Examples:
        >>> tables = {"item": jzch.TableConfig(100, 2)}
        >>> features = {"target": "item", "history": jzch.Feature("item", "mean")}
        >>> embed = jzch.Collection(tables, features)
        >>> params = embed.init(0)
        >>> table = jzch.insert(embed.table(params, "item"), jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> params = embed.with_table(params, "item", table)
        >>> vectors = embed.lookup(params, jzch.batch({"target": [8], "history": [[7, 8]]}))
        >>> print(vectors["target"], vectors["history"])
        [[3. 4.]] [[2. 3.]]
    """

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, Feature | str] | None = None,
        *,
        sharding: NamedSharding | None = None,
        devices_per_host: int | None = None,
    ) -> None:
        self._configs = checked_tables(tables)
        self._features = _checked_features(features, tables)
        self._devices = _placement.devices_of(sharding, devices_per_host)
        groups = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for name, config in self._configs.items():
            settings = (config.dtype, config.memory, config.eviction, config.admission)
            groups[config.features, settings, config.init._is_learned, config.stack][name] = config
        inputs = tuple((name, feature.table) for name, feature in self._features.items())
        self._specs: dict[str, Spec] = {
            _stack_name(group): dataclasses.replace(
                _placement.plan(group, self._devices),
                inputs=inputs,
                requests=_replanning.requests_of(group),
                devices_per_host=devices_per_host and self._devices.per_host,
            )
            for group in groups.values()
        }
        self._homes = {
            table.name: (stack, i)
            for stack, spec in self._specs.items()
            for i, table in enumerate(spec.tables)
        }
        self._sharding = sharding

    def init(self, seed: int | jax.Array = 0) -> dict[str, Table]:
        """Returns the parameters: a dict of empty stacks, each a `Table` that holds several tables.

        Args:
            seed: An int or a JAX random key. It fixes the initial vectors and the hash.
        """
        return {stack: self._create(stack, seed) for stack in self._specs}

    def lookup(
        self,
        params: Mapping[str, Any],
        batch: FeatureBatch | Mapping[str, Ids | Bags],
        *,
        unseen: str = "init",
        dtype: DTypeLike | None = None,
        touch: bool = True,
        concatenate: bool = False,
    ) -> Any:
        """Returns a dict with each given feature's vectors, shaped as by `jzch.lookup`.

        Args:
            params: The result of `init`, since trained, restored or frozen.
            batch: A `jzch.batch`, or a dict of `Ids` or `Bags`, with any of the features.
            unseen, dtype, touch: As in `jzch.lookup`.
            concatenate: Return one array, [examples, sum of widths], with the given features in the
                order in which they were declared. Features with `pooled=False` give [entries, sum
                of widths], if they are the only ones given and their bags have the same lengths.
        """
        _checks.flag("concatenate", concatenate)
        inputs: Any = batch
        intact = packed = None
        if isinstance(batch, FeatureBatch):
            packed, (inputs, intact) = batch, self._unpacked(batch)
        asked = self._queries(inputs, intact, _checks.flag("touch", touch))
        tables = [check_readable(self._stack(params, stack), "A collection") for stack in asked]
        queries = list(asked.values())
        if concatenate:
            queries = _concatenation.checked(queries, inputs)
        # The kernel lays the outputs out in this order, so concatenating them in it costs no copy.
        names = [name for name in self._features if name in inputs]
        found = _lookup.lookup_all(tables, queries, names, unseen, dtype, packed, concatenate)
        return found if concatenate else {name: found[name] for name in inputs}

    def table(self, params: Mapping[str, Any], name: str) -> Table:
        """Returns the table `name` of `params`, for `jzch.stats` and the like.

        It shares its stack's arrays.
        """
        stack = check_readable(self._stack(params, self._stack_of(name)), "A collection")
        table: Any = selecting(stack, self._homes[name][1])
        return _edits.taken(table) if isinstance(table, Table) else table

    def with_table(self, params: Mapping[str, Any], name: str, table: Table) -> dict[str, Any]:
        """Returns `params` with the table called `name` replaced by `table`.

        `table` must derive from `self.table(params, name)`, through `jzch.insert` or a similar
        function. The other tables stay as they are in `params`, even if they have changed since
        `table` was taken. The optimizer's state stays valid: an id keeps its state if it is still
        in the same row, and otherwise starts from zero. A tiered table must be put back before the
        next `fetch`.

        In a `jit` that donates `params`, this works in place if each table is taken, changed by
        `jzch.insert`, `jzch.remove` or `jzch.prune`, and put back before the next is taken.
        Otherwise it copies the stack.
        """
        table = _table.check_table(table, "A collection")
        key = self._stack_of(name)
        boxed = self._stack(params, key)
        stack = _table.out_of_box(boxed)
        # The stack may have been resized, so its own Spec counts, and not the planned one.
        spec = stack._spec if isinstance(stack, Table) else self._specs[key]
        # A table from a pickle may lack `confined`, so that field is not compared.
        own = dataclasses.replace(table._spec, confined=spec.confined)
        if own != spec.select(self._homes[name][1]):
            raise ValueError(
                f"The table for {name!r} must derive from this collection's own, as it is since "
                "any jzch.resize or jzch.grow."
            )
        arrays = _restack.restacked(stack, table, name)
        new = _table.marked_like(table, _table.with_arrays(spec.as_stack, arrays))
        return {**params, key: new if boxed is stack else boxed.replace_boxed(new)}

    def summary(
        self,
        batch: FeatureBatch | Mapping[str, Ids | Bags] | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        dtype: DTypeLike | None = None,
    ) -> str:
        """Returns text with each table's shards, and each device's bytes, ids and traffic.

        Args:
            batch: An example batch, as for `jzch.plan`. The summary needs it to show ids, traffic
                and how each feature is exchanged, unless the tables came from `jzch.plan`.
            params: If given, the capacities are those of these parameters, which may have grown.
            dtype: The dtype of the lookups.
        """
        configs = dict(self._configs)
        for key, spec in self._specs.items() if params is not None else ():
            stack = _table.out_of_box(self._stack(params, key))
            if isinstance(stack, Table) and stack._spec != spec:
                configs |= _workload.resized(self._configs, stack._spec)
        planned = _workload.planned_shapes(configs, self._features)
        shapes = planned if batch is None else self._shapes_in(batch)
        stacks = _workload.stacks(configs, self._specs.values(), shapes or {}, dtype)
        return _summary.summary(stacks, self._devices, with_ids=shapes is not None)

    def _create(self, stack: str, seed: Any) -> Table:
        spec = self._specs[stack]
        config = self._configs[spec.tables[0].name]
        arrays = _create.empty(spec, config.features, config.dtype, seed, self._sharding)
        return _table.with_arrays(spec, arrays)

    def _without_mesh(self) -> "Collection":
        """Returns a copy for a holder that has made its stacks, and may be pickled or moved."""
        collection = copy.copy(self)
        collection._sharding = None
        return collection

    def _stack_of(self, name: str) -> str:
        if name not in self._homes:
            raise KeyError(f"There is no table {name!r}. The tables are {list(self._configs)}.")
        return self._homes[name][0]

    def _stack(self, params: Any, key: str) -> Any:
        if isinstance(params, Mapping) and key in params:
            return params[key]
        given = f"has {list(params)}" if isinstance(params, Mapping) else f"is {params!r:.80}"
        raise ValueError(
            f"`params` must be the dict that this collection's init gave, which has the tables "
            f"{list(self._specs[key].names)} under the key {key!r}, but it {given}."
        )

    def _unpacked(self, batch: FeatureBatch) -> tuple[dict[str, Any], Any]:
        pooled = {name for name, feature in self._features.items() if feature.combiner}
        return features_of(batch, pooled, "A collection")

    def _queries(self, inputs: Any, intact: Any, touch: bool = True) -> dict[str, dict[str, Query]]:
        """Checks the inputs, and returns their queries by stack and then by feature name."""
        if not isinstance(inputs, Mapping):
            raise self._refusal(type(inputs).__name__)
        if unknown := [name for name in inputs if name not in self._features]:
            raise self._refusal(unknown)
        asked: dict[str, dict[str, Query]] = collections.defaultdict(dict)
        # The order of a sum must not follow the order of a dict. The touched features go first.
        for name in sorted(inputs, key=lambda name: (not self._features[name].touch, name)):
            feature = self._features[name]
            stack, table_index = self._homes[feature.table]
            asked[stack][name] = _queries.query(
                inputs[name],
                feature.combiner,
                table_index,
                f"The feature {name!r}",
                pooled=feature.pooled,
                touch=touch and feature.touch,
                intact=intact,
            )
        return asked

    def _refusal(self, given: object) -> ValueError:
        return ValueError(
            f"A collection takes a dict with keys among {list(self._features)}, or a "
            f"jzch.batch of such columns, but got {given}."
        )

    def _shapes_in(self, batch: Any) -> dict[str, FeatureShape]:
        """Returns the shape of each feature of a batch, whose leaves may be abstract."""
        if isinstance(batch, FeatureBatch):
            batch = jax.eval_shape(lambda packed: self._unpacked(packed)[0], batch)
        queries = collections.ChainMap(*self._queries(batch, True).values())
        return {
            name: _workload.shape_of(self._features[name].table, queries[name])
            for name in sorted(queries)
        }

    def _key(self) -> Any:
        configs, features = tuple(self._configs.items()), tuple(self._features.items())
        return configs, features, self._devices, self._sharding

    # JAX and NNX compare static values to decide whether a compiled step still fits.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Collection) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"Collection(tables={list(self._configs)}, features={list(self._features)})"


def checked_tables(tables: Any) -> dict[str, TableConfig]:
    pairs = list(tables.items()) if isinstance(tables, Mapping) else []
    if not pairs or not all(
        isinstance(k, str) and k and isinstance(v, TableConfig) for k, v in pairs
    ):
        raise TypeError(
            "tables must be a dict from name to jzch.TableConfig, as in "
            f"{{'user': jzch.TableConfig(1_000_000, 64)}}, but is {tables!r}."
        )
    return dict(sorted(pairs))  # A checkpoint must not depend on the order of a dict.


def _checked_features(features: Any, tables: Mapping[str, TableConfig]) -> dict[str, Feature]:
    if features is None:
        return {name: Feature(name) for name in tables}
    if not isinstance(features, Mapping):
        raise TypeError(f"features must be a dict from name to jzch.Feature, but is {features!r}.")
    checked = {name: Feature(f) if isinstance(f, str) else f for name, f in features.items()}
    for name, feature in checked.items():
        if not isinstance(feature, Feature) or feature.table not in tables:
            raise ValueError(
                f"The feature {name!r} must be a table's name or a jzch.Feature with one, but is "
                f"{features[name]!r}. The tables are {list(tables)}."
            )
    return checked


def _stack_name(group: Mapping[str, TableConfig]) -> str:
    """Names a stack after its tables' names, so that no checkpoint fits a stack of other tables."""
    return "stack_" + hashlib.blake2s("\0".join(group).encode(), digest_size=4).hexdigest()
