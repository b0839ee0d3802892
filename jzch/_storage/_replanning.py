"""Plans a table or stack again, for other capacities."""

import bisect
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax.sharding import NamedSharding

from jzch._storage import _geometry, _placement
from jzch._storage._config import TableConfig
from jzch._storage._heads import Numbers
from jzch._storage._spec import Spec


class Size(NamedTuple):
    """What a table of a stack is to have.

    Attributes:
        segments: Its number of segments, or None to leave that to the plan.
        rows: The least number of ids that each of its `segments` must have rows for.
    """

    capacity: int
    segments: int | None
    rows: int = 0


def sizes_of(spec: Spec) -> list[Size]:
    """Returns each table's capacity, and its number of segments if the user chose that."""
    if spec.requests:
        return [Size(t.capacity, r[0]) for t, r in zip(spec.tables, spec.requests, strict=True)]
    capacities = [table.capacity for table in spec.tables]
    usual = _geometry.stack_segments(capacities, [None] * len(capacities))
    is_usual = usual == [table.segments for table in spec.tables]
    return [Size(t.capacity, None if is_usual else t.segments) for t in spec.tables]


def requests_of(configs: Mapping[str, TableConfig]) -> tuple[tuple[int | None, Any], ...]:
    """Returns `Spec.requests` for a stack of these tables."""

    def plain(placement: str | range) -> Any:
        return placement if isinstance(placement, str) else (placement.start, placement.stop)

    return tuple((config.segments, plain(config.placement)) for config in configs.values())


def replanned(spec: Spec, sizes: list[Size], sharding: Any) -> Spec:
    """Returns the Spec of the same tables with these sizes, on the devices of `sharding`.

    With no `rows`, it is the Spec that the user's settings would have given for these capacities.
    """
    named = sharding if isinstance(sharding, NamedSharding) else None
    devices = _placement.devices_of(named, spec.devices_per_host)
    configs = {
        table.name: TableConfig(
            max(size.capacity, _capacity_with(size.rows, size.segments)),
            features=1,  # The width has no part in a Spec.
            init=table.init,
            eviction=spec.eviction,
            admission=spec.admission,
            placement=_placement_of(spec, index, devices.shards),
            segments=size.segments,
            memory=spec.memory,
        )
        for index, (table, size) in enumerate(zip(spec.tables, sizes, strict=True))
    }
    new = _placement.plan(configs, devices)
    tables = (t._replace(capacity=size.capacity) for t, size in zip(new.tables, sizes, strict=True))
    kept = {name: getattr(spec, name) for name in ("inputs", "requests", "devices_per_host")}
    return dataclasses.replace(new, tables=tuple(tables), **kept)


def fits(held: Numbers, spec: Spec, table_index: int) -> bool:
    """Whether a table of `spec` has room for the ids of one that has `held` in its segments.

    A full table holds more ids than its capacity. If its segments keep their number, every id stays
    in its segment, so all of them may still fit.
    """
    table = spec.tables[table_index]
    stays = len(held) == table.segments and held.max() <= spec.rows_for_ids
    return bool(held.sum() <= table.capacity or stays)


def with_room(spec: Spec, sizes: list[Size], held: Mapping[int, Numbers], sharding: Any) -> Spec:
    """Plans as `replanned` does, but so that the tables in `held` keep all their ids.

    `held` has the number of ids in each segment of those tables, by the table's index.
    """
    new = replanned(spec, sizes, sharding)
    if all(fits(own, new, index) for index, own in held.items()):
        return new
    sizes = list(sizes)
    for index, own in held.items():
        if own.sum() > sizes[index].capacity and sizes[index].segments in (None, len(own)):
            sizes[index] = Size(sizes[index].capacity, len(own), int(own.max()))
    return replanned(spec, sizes, sharding)


def _capacity_with(rows: int, segments: int | None) -> int:
    """Returns the least capacity for which each of the segments gets at least `rows` rows."""
    count = segments or 1
    capacities = range(rows * count + 1)
    return bisect.bisect_left(capacities, rows, key=lambda n: _geometry.segment_rows(n, count))


def _placement_of(spec: Spec, table_index: int, shards: int) -> str | range:
    if spec.requests:
        placement = spec.requests[table_index][1]
        return placement if isinstance(placement, str) else range(*placement)
    own = _placement.shards_of_table(spec, table_index, shards)
    return own if table_index in spec.confined else "row_wise"
