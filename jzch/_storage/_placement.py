"""Decides where on a mesh each table's segments lie."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh, NamedSharding

from jzch._base import _checks, _format
from jzch._base._mesh import in_mesh_order, leading_axes
from jzch._storage import _geometry
from jzch._storage._config import TableConfig
from jzch._storage._spec import Place, Spec, TableSpec

# A row-wise stack is laid out as if on this many devices whenever the real number divides it, so
# that the stack stays balanced when stock Orbax restores it onto another such mesh.
_LANES = 8


class Devices(NamedTuple):
    """The devices that a table's rows are split over."""

    axes: tuple[str, ...]
    shards: int
    per_host: int | None  # None unless each host has an equal run of adjacent shards.
    replicas: int = 1  # The copies of each shard, along the mesh's other axes.
    in_order: bool = True  # Whether `axes` are in the mesh's order.


def devices_of(sharding: Any, per_host: int | None = None) -> Devices:
    if sharding is None:
        return Devices((), 1, 1)
    if not isinstance(sharding, NamedSharding) or any(tuple(sharding.spec)[1:]):
        raise ValueError(
            "sharding must be a NamedSharding whose first dimension alone names mesh axes, as in "
            f"NamedSharding(mesh, P('x')), but is {sharding}. Only rows can be split."
        )
    axes = leading_axes(sharding)
    shards = math.prod(sharding.mesh.shape[axis] for axis in axes)
    if per_host is None:
        per_host = _per_host(sharding.mesh, axes, shards)
    elif shards % _checks.integer("devices_per_host", per_host, 1, shards):
        raise ValueError(f"devices_per_host is {per_host}, which does not divide {shards} shards.")
    in_order = in_mesh_order(axes, sharding.mesh)
    return Devices(axes, shards, per_host and int(per_host), sharding.mesh.size // shards, in_order)


def plan(configs: Mapping[str, TableConfig], devices: Devices) -> Spec:
    """Returns the Spec of these tables as one stack. Only their places depend on the devices."""
    return _plan(tuple(configs.items()), devices)


@functools.lru_cache(maxsize=64)  # A Linen module plans its stacks again in every call.
def _plan(items: tuple[tuple[str, TableConfig], ...], devices: Devices) -> Spec:
    configs = dict(items)
    capacities = [config.capacity for config in configs.values()]
    counts = _geometry.stack_segments(capacities, [config.segments for config in configs.values()])
    first = next(iter(configs.values()))
    rows = _geometry.stack_rows(capacities, counts) + first.init._is_learned
    placements = [_placement_on(devices, name, config) for name, config in items]
    places, length = _place(counts, placements, devices)
    if length // devices.shards * rows > _format.MAX_ROWS_ON_DEVICE:
        raise ValueError(
            f"A capacity of {sum(capacities):,} needs {length // devices.shards * rows:,} rows on "
            f"a device, but one holds at most {_format.MAX_ROWS_ON_DEVICE:,}. Split it row-wise "
            "over more devices, with at least as many segments."
        )
    tables = tuple(
        TableSpec(name, config.capacity, count, place, config.init)
        for (name, config), count, place in zip(configs.items(), counts, places, strict=True)
    )
    confined = tuple(
        i for i, own in enumerate(placements) if own != "row_wise" and devices.shards > 1
    )
    policies = first.eviction, first.admission
    options: dict[str, Any] = {"confined": confined, "memory": first.memory}
    return Spec(tables, length, rows, *policies, devices.axes, None, **options).as_stack


def positions(segments: int, place: Place) -> np.ndarray[Any, np.dtype[np.int64]]:
    """Where each of a table's segments is stored."""
    return place.position(np.arange(segments, dtype=np.int64))


def shards_of_table(spec: Spec, table_index: int | None, shards: int) -> range:
    """Returns the shards that may hold one table of a stack that is split over `shards` shards.

    For a row-wise table that is all of them. With few segments it leaves some shards empty, but
    which ones depends on the mesh.
    """
    if table_index is None or table_index not in spec.confined:
        return range(shards)
    own, each = spec.tables[table_index], spec.length // shards
    return range(own.place.first // each, own.place.position(own.segments - 1) // each + 1)


def run_of(segments: int, shards: int) -> int:
    """Returns how many of a table's segments each shard takes. The last shards may get fewer."""
    return -(-segments // shards)


def _placement_on(devices: Devices, name: str, config: TableConfig) -> str | range:
    if not isinstance(config.placement, range):
        return config.placement
    if devices.shards == 1:  # This lets one device serve a model that was planned for many.
        return "row_wise"
    if config.placement.stop > devices.shards:
        raise ValueError(
            f"The table {name!r} has the placement {config.placement}, but the mesh has only "
            f"{devices.shards} shards. Give it a range within {range(devices.shards)}, or "
            "'row_wise', which leaves it to jzch.plan. jzch.checkpoint.restore moves a saved table "
            "to its new place."
        )
    return config.placement


def _place(
    counts: Sequence[int], placements: Sequence[str | range], devices: Devices
) -> tuple[list[Place], int]:
    """Returns each table's `Place`, and the length of the stack in segments.

    The stack is divided into equal lanes, one or more for each shard. The tables that span the most
    lanes are placed first, each into the emptiest lanes that its placement allows.
    """
    if "table_row_wise" in placements and devices.per_host is None:
        raise ValueError(
            "table_row_wise needs each host's devices to be adjacent and equally many along the "
            "table's mesh axes. Put the axis that crosses hosts first, or pass devices_per_host."
        )
    regular = set(placements) == {"row_wise"} and not any(count % _LANES for count in counts)
    lanes = _LANES if regular and _LANES % devices.shards == 0 else devices.shards
    named = {"row_wise": lanes, "table_row_wise": devices.per_host or 1, "table_wise": 1}
    spans = [len(each) if isinstance(each, range) else named[each] for each in placements]
    pinned = {i: each.start for i, each in enumerate(placements) if isinstance(each, range)}
    fill = [0] * lanes
    chosen = {}
    for i in sorted(range(len(counts)), key=lambda i: (-spans[i], i not in pinned, -counts[i])):
        span = spans[i]
        run = run_of(counts[i], span)
        width = -(-counts[i] // run)
        allowed = (lane for lane in range(lanes) if lane % span + width <= span)
        starts = [pinned[i]] if i in pinned else allowed
        offset, start = min((max(fill[lane : lane + width]), lane) for lane in starts)
        fill[start : start + width] = [offset + run] * width
        chosen[i] = (start, offset, run)
    stride = max(fill)
    places = []
    for i, count in enumerate(counts):
        start, offset, run = chosen[i]
        first = start * stride + offset
        unbroken = run in (stride, count)
        places.append(Place(first, count, count) if unbroken else Place(first, run, stride))
    return places, lanes * stride


def _per_host(mesh: Any, axes: Sequence[str], shards: int) -> int | None:
    if not isinstance(mesh, Mesh):
        return None
    order = [mesh.axis_names.index(axis) for axis in axes]
    replica = np.moveaxis(mesh.devices, order, range(len(order))).reshape(shards, -1)[:, 0]
    hosts = [device.process_index for device in replica]
    runs = [len(list(run)) for _, run in itertools.groupby(hosts)]
    return runs[0] if len(set(runs)) == 1 and len(runs) == len(set(hosts)) else None
