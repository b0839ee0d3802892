"""Describes a collection's tables and batch to the cost model."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from jax.typing import DTypeLike

from jzch._base import _checks
from jzch._inputs import _batch
from jzch._inputs._bags import Bags
from jzch._inputs._batch import Unpooled
from jzch._ops._queries import Query
from jzch._sharding._costs import Stack
from jzch._sharding._slots import is_sequence
from jzch._storage._config import Feature, FeatureShape, TableConfig, with_record
from jzch._storage._spec import Spec


def shape_of(table: str, query: Query) -> FeatureShape:
    ids, results = query.ids, _batch.result_shape(query.ids, query.combiner)
    bags, entries = math.prod(results), math.prod(_batch.entries(ids).shape)
    weighted = isinstance(ids, Bags) and ids.weights is not None
    sequence = isinstance(ids, Unpooled) or is_sequence(results, entries)
    return FeatureShape(table, bags, entries, isinstance(ids, Bags), weighted, sequence)


def planned_shapes(
    configs: Mapping[str, TableConfig], features: Mapping[str, Feature]
) -> dict[str, FeatureShape] | None:
    """Returns the feature shapes that `jzch.plan` recorded in the tables' configs.

    The result is None unless every table came from `jzch.plan`, and every recorded feature is one
    of `features`.
    """
    records = [config._record for config in configs.values() if config._record]
    shapes = dict(sorted(pair for record in records for pair in record.features))
    inputs = {(name, feature.table) for name, feature in features.items()}
    fits = all((name, shape.table) in inputs for name, shape in shapes.items())
    return shapes if fits and len(records) == len(configs) else None


def resized(configs: Mapping[str, TableConfig], spec: Spec) -> dict[str, TableConfig]:
    """Returns the configs of a stack's tables, with the sizes that they have now."""
    sized = {}
    for table in spec.tables:
        old = configs[table.name]
        new = dataclasses.replace(old, capacity=table.capacity, segments=table.segments)
        sized[table.name] = with_record(new, old._record) if old._record else new
    return sized


def stacks(
    configs: Mapping[str, TableConfig],
    specs: Iterable[Spec],
    shapes: Mapping[str, FeatureShape],
    dtype: DTypeLike | None,
) -> list[Stack]:
    """Describes each stack, without its empty features, which send nothing."""
    _checks.output_dtype(dtype)
    shapes = {name: shape for name, shape in shapes.items() if shape.bags and shape.entries}
    described = []
    for spec in specs:
        tables = {name: configs[name] for name in spec.names}
        own = {name: shape for name, shape in shapes.items() if shape.table in tables}
        sent = tables[spec.names[0]].dtype if dtype is None else dtype
        described.append(Stack(tables, own, sent))
    return described
