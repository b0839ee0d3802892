"""Named tables and features, stacked so that many features cost a few kernel calls."""

import collections
import copy
import dataclasses
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jzch._base import _checks
from jzch._inputs import _batch
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch, features_of
from jzch._ops import _lookup, _restack
from jzch._ops._queries import Query
from jzch._sharding._costs import Stack
from jzch._sharding._slots import is_sequence
from jzch._storage import _create, _edits, _placement, _replanning, _table
from jzch._storage._config import Feature, FeatureShape, TableConfig, with_record
from jzch._storage._readable import check_readable, selecting
from jzch._storage._spec import Spec
from jzch._storage._table import Table


class Collection:
    """The logic that the NNX and Linen `EmbedCollection` share.

    It holds settings, and no arrays.
    """

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, Feature | str] | None,
        sharding: NamedSharding | None,
        devices_per_host: int | None,
    ) -> None:
        self._configs = checked_tables(tables)
        self._features = _checked_features(features, tables)
        self._devices = _placement.devices_of(sharding, devices_per_host)
        groups = collections.defaultdict(dict)  # type: ignore[var-annotated]
        for name, config in self._configs.items():
            settings = (config.dtype, config.memory, config.eviction, config.admission)
            groups[config.features, settings, config.init._is_learned, config.stack][name] = config
        inputs = tuple((name, feature.table) for name, feature in self._features.items())
        self.specs: dict[str, Spec] = {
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
            for stack, spec in self.specs.items()
            for i, table in enumerate(spec.tables)
        }

    def create(self, stack: str, seed: Any, sharding: NamedSharding | None) -> Table:
        spec = self.specs[stack]
        config = self._configs[spec.tables[0].name]
        return _table.with_arrays(
            spec, _create.empty(spec, config.features, config.dtype, seed, sharding)
        )

    def stack_of(self, name: str) -> str:
        if name not in self._homes:
            raise KeyError(f"There is no table {name!r}. The tables are {list(self._configs)}.")
        return self._homes[name][0]

    def view(self, stack: Any, name: str) -> Any:
        """Returns the named table as a view of its stack's arrays, live or frozen."""
        table = selecting(check_readable(stack, "EmbedCollection"), self._homes[name][1])
        return _edits.taken(table) if isinstance(table, Table) else table

    def restack(self, stack: Any, name: str, table: Table) -> Table:
        """Returns the stack with its table of this name replaced by `table`."""
        table = _table.check_table(table, "EmbedCollection")
        stack = _table.out_of_box(stack)
        # The stack may have been resized, so its own Spec counts, and not the planned one.
        spec = stack._spec if isinstance(stack, Table) else self.specs[self.stack_of(name)]
        # A table from a pickle may lack `confined`, so that field is not compared.
        own = dataclasses.replace(table._spec, confined=spec.confined)
        if own != spec.select(self._homes[name][1]):
            raise ValueError(
                f"The table for {name!r} must derive from this collection's own, as it is since "
                "any jzch.resize or jzch.grow."
            )
        arrays = _restack.restacked(stack, table, name)
        return _table.marked_like(table, _table.with_arrays(spec.as_stack, arrays))

    def sized_like(self, stacks: Mapping[str, Any]) -> "Collection":
        """Returns a copy whose tables have the sizes of these stacks, which may have grown."""
        sized = copy.copy(self)
        sized._configs = dict(self._configs)
        for key, stack in stacks.items():
            if isinstance(stack, Table) and stack._spec != self.specs[key]:
                for table in stack._spec.tables:
                    old = self._configs[table.name]
                    new = dataclasses.replace(old, capacity=table.capacity, segments=table.segments)
                    sized._configs[table.name] = (
                        with_record(new, old._record) if old._record else new
                    )
        return sized

    def lookup(
        self,
        stacks: Mapping[str, Any],
        inputs: Any,
        unseen: str,
        dtype: DTypeLike | None,
        touch: bool,
        concatenate: bool,
    ) -> Any:
        _checks.flag("concatenate", concatenate)
        intact = packed = None
        if isinstance(inputs, FeatureBatch):
            packed, (inputs, intact) = inputs, self._unpacked(inputs)
        asked = self._queries(inputs, intact)
        tables = [check_readable(stacks[stack], "EmbedCollection") for stack in asked]
        if concatenate:
            _check_shapes(collections.ChainMap(*asked.values()))
        # The kernel lays the outputs out in this order, so concatenating them in it costs no copy.
        names = [name for name in self._features if name in inputs]
        queries = list(asked.values())
        found = _lookup.lookup_all(
            tables, queries, names, unseen, dtype, touch, packed, concatenate
        )
        return found if concatenate else {name: found[name] for name in inputs}

    def _unpacked(self, batch: FeatureBatch) -> tuple[dict[str, Any], Any]:
        pooled = {name for name, feature in self._features.items() if feature.combiner}
        return features_of(batch, pooled, "EmbedCollection")

    def _queries(self, inputs: Any, intact: Any) -> dict[str, dict[str, Query]]:
        """Checks the inputs, and returns their queries by stack and then by feature name."""
        if not isinstance(inputs, Mapping):
            raise self._refusal(type(inputs).__name__)
        if unknown := [name for name in inputs if name not in self._features]:
            raise self._refusal(unknown)
        asked: dict[str, dict[str, Query]] = collections.defaultdict(dict)
        for name in sorted(inputs):  # The order of a sum must not follow the order of a dict.
            feature = self._features[name]
            stack, table_index = self._homes[feature.table]
            ids = _batch.check_request(inputs[name], feature.combiner, f"The feature {name!r}")
            known = intact if isinstance(ids, Bags) else None
            asked[stack][name] = Query(ids, feature.combiner, table_index, known)
        return asked

    def _refusal(self, given: object) -> ValueError:
        return ValueError(
            f"EmbedCollection takes a dict with keys among {list(self._features)}, or a "
            f"jzch.batch of such columns, but got {given}."
        )

    @property
    def devices(self) -> _placement.Devices:
        return self._devices

    def shapes_in(self, batch: Any) -> dict[str, FeatureShape]:
        """Returns the shape of each feature of a batch, whose leaves may be abstract."""
        if isinstance(batch, FeatureBatch):
            batch = jax.eval_shape(lambda packed: self._unpacked(packed)[0], batch)
        asked = self._queries(batch, None)
        queries = collections.ChainMap(*asked.values())
        return {name: _shape(self._features[name].table, queries[name]) for name in sorted(queries)}

    def planned_shapes(self) -> dict[str, FeatureShape] | None:
        """Returns the feature shapes that `jzch.plan` recorded in the tables' configs.

        The result is None unless every table came from `jzch.plan`, and every recorded feature is
        one of this collection's.
        """
        records = [config._record for config in self._configs.values() if config._record]
        shapes = dict(sorted(pair for record in records for pair in record.features))
        inputs = {(name, feature.table) for name, feature in self._features.items()}
        fits = all((name, shape.table) in inputs for name, shape in shapes.items())
        return shapes if fits and len(records) == len(self._configs) else None

    def stacks(self, shapes: Mapping[str, FeatureShape], dtype: DTypeLike | None) -> list[Stack]:
        """Describes the stacks for the cost model, without empty features, which send nothing."""
        _checks.output_dtype(dtype)
        shapes = {name: shape for name, shape in shapes.items() if shape.bags and shape.entries}
        stacks = []
        for spec in self.specs.values():
            tables = {name: self._configs[name] for name in spec.names}
            own = {name: shape for name, shape in shapes.items() if shape.table in tables}
            stacks.append(
                Stack(tables, own, tables[spec.names[0]].dtype if dtype is None else dtype)
            )
        return stacks

    def _key(self) -> Any:
        return tuple(self._configs.items()), tuple(self._features.items()), self._devices

    # NNX compares a module's static attributes to decide whether a compiled step still fits.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Collection) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"Collection(tables={list(self._configs)}, features={list(self._features)})"


def _shape(table: str, query: Query) -> FeatureShape:
    ids, results = query.ids, _batch.result_shape(query.ids, query.combiner)
    bags, entries = math.prod(results), math.prod(_batch.entries(ids).shape)
    weighted = isinstance(ids, Bags) and ids.weights is not None
    sequence = is_sequence(results, entries)
    return FeatureShape(table, bags, entries, isinstance(ids, Bags), weighted, sequence)


def _check_shapes(queries: Mapping[str, Query]) -> None:
    shapes = {name: _batch.result_shape(q.ids, q.combiner) for name, q in queries.items()}
    if len(set(shapes.values())) != 1:
        raise ValueError(
            "concatenate=True needs one or more features, with a vector of each for every example, "
            f"but their vectors are laid out as {shapes}. Give each sequence a combiner, or look "
            "it up in a call of its own."
        )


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
