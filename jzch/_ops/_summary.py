"""Describes where a collection's tables lie, and what a step costs each device."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jzch._sharding._costs import Cost, Stack, stack_cost
from jzch._storage._placement import Devices

Row = tuple[str, ...]


def summary(stacks: Sequence[Stack], devices: Devices, with_ids: bool) -> str:
    costs = [stack_cost(stack, devices) for stack in stacks]
    allocated = sum(cost.allocated for cost in costs)
    memory = f"Each device allocates {allocated:,} bytes, and optimizer state."
    tables = _aligned([*_tables(stacks, costs)])
    shards = _aligned([*_shards(costs, with_ids)])
    if not with_ids:
        advice = "For ids and traffic, pass an example of the whole batch, as in summary(batch)."
        return "\n\n".join([tables, shards, f"{memory}\n{advice}"])
    on_mesh = devices.shards * devices.replicas > 1
    features = _aligned([*_features(stacks, costs, on_mesh)])
    return "\n\n".join([tables, features, shards, "\n".join([memory, *_step(costs)])])


def _tables(stacks: Sequence[Stack], costs: Sequence[Cost]) -> Iterator[Row]:
    yield "table", "capacity", "features", "placement", "shards", "bytes on each"
    for stack, cost in zip(stacks, costs, strict=True):
        for name, config in stack.tables.items():
            own = cost.tables[name]
            shards = _span(np.flatnonzero(own.segments).tolist())
            place = str(config.placement), shards, f"{own.bytes_by_shard.max():,}"
            yield name, f"{config.capacity:,}", str(config.features), *place


def _features(stacks: Sequence[Stack], costs: Sequence[Cost], on_mesh: bool) -> Iterator[Row]:
    yield "feature", "table", "ids", "exchange"
    for stack, cost in zip(stacks, costs, strict=True):
        rounds = f", in {cost.rounds} rounds" if cost.rounds > 1 else ""
        for name, shape in stack.features.items():
            way = "pooled at its shards" if name in cost.pooled else f"a vector for each id{rounds}"
            yield name, shape.table, f"{shape.entries:,}", way if on_mesh else "none"


def _shards(costs: Sequence[Cost], with_ids: bool) -> Iterator[Row]:
    """Yields the summary's rows for the shards. Adjacent shards with equal figures share a row."""
    used = np.sum([table.bytes_by_shard for cost in costs for table in cost.tables.values()], 0)
    ids = np.sum([cost.ids for cost in costs], axis=0)
    traffic = sum(cost.traffic for cost in costs)
    columns = 4 if with_ids else 2
    yield ("shards", "bytes in use", "ids a step", "bytes received a step")[:columns]
    rows = [(f"{size:,}", f"{n:,.0f}", f"{traffic:,}") for size, n in zip(used, ids, strict=True)]
    for row, group in itertools.groupby(range(len(rows)), lambda i: rows[i][: columns - 1]):
        yield _span([*group]), *row


def _step(costs: Sequence[Cost]) -> Iterator[str]:
    ids = np.sum([cost.ids for cost in costs], axis=0)
    yield f"Each device receives {sum(cost.traffic for cost in costs):,} bytes in a training step."
    if ids.any():
        yield f"The busiest one looks up {ids.max() / ids.mean():.2f} times the mean number of ids."


def _span(shards: Sequence[int]) -> str:
    return "-".join(map(str, sorted({shards[0], shards[-1]})))


def _aligned(rows: Sequence[Row]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
