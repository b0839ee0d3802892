"""Places a collection's tables on a mesh, from an example of its batch."""

import contextlib
import dataclasses
from collections.abc import Mapping

import jax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jzch._base import _checks
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch
from jzch._inputs._ids import Ids
from jzch._ops import _workload
from jzch._ops._collection import Collection, checked_tables
from jzch._sharding import _costs, _planner
from jzch._storage._config import Feature, PlanRecord, TableConfig, with_record


def plan(
    tables: Mapping[str, TableConfig],
    features: Mapping[str, Feature | str] | None,
    batch: FeatureBatch | Mapping[str, Ids | Bags],
    sharding: NamedSharding | None,
    *,
    devices_per_host: int | None = None,
    dtype: DTypeLike | None = None,
    memory: int | None = None,
) -> dict[str, TableConfig]:
    """Chooses the shards of each table of a collection.

    The planner evens out memory and ids among the devices and hosts, splits tables that are too
    large or too busy, and keeps traffic low. A table with no more shards than a host has devices
    stays within one host. Tables stay row-wise if the planner finds nothing better. Planning
    allocates nothing. The same arguments give the same plan in every process, whatever the order of
    the dicts.

    A placement other than "row_wise" is kept, unless `plan` itself chose it. So the result of
    `plan` can be planned again, for another mesh or batch.

    Args:
        tables, features, devices_per_host, dtype: As given to `jzch.nnx.EmbedCollection`.
        batch: An example of a step's whole batch, over all the processes: a `jzch.batch`, or a dict
            of `Ids` or `Bags`. Only shapes count, so its leaves may be `jax.ShapeDtypeStruct`.
        sharding: As given to the collection. Its mesh may be an `AbstractMesh`.
        memory: The bytes that the tables may take on a device. Optimizer state and the rest of the
            model are not counted, so leave room for them. By default it is the `bytes_limit` in an
            accelerator's `memory_stats()`. CPU devices and an `AbstractMesh` have no limit.

    Returns:
        The tables in their given order, with placements. They remember the batch's shapes, for the
        collection's `summary`.

    Raises:
        ValueError: The planner found no placement in which the tables fit `memory`.

    Examples:
        >>> mesh = jax.sharding.AbstractMesh((4,), ("x",))
        >>> split = jax.sharding.NamedSharding(mesh, jax.P("x"))
        >>> sizes = {"item": 2_000_000, "shop": 1_000_000, "user": 1_000_000}
        >>> tables = {name: jzch.TableConfig(size, 64) for name, size in sizes.items()}
        >>> features = {name: jzch.Feature(name, "sum") for name in tables}
        >>> batch = jzch.batch({name: np.zeros((4096, 5), int) for name in tables})
        >>> tables = jzch.plan(tables, features, batch, split)
        >>> {name: table.placement for name, table in tables.items()}
        {'item': range(0, 2), 'shop': range(2, 3), 'user': range(3, 4)}
    """
    movable = {name for name, config in checked_tables(tables).items() if _is_movable(config)}
    row_wise = {name: dataclasses.replace(tables[name], placement="row_wise") for name in movable}
    collection = Collection(
        {**tables, **row_wise}, features, sharding=sharding, devices_per_host=devices_per_host
    )
    shapes, devices = collection._shapes_in(batch), collection._devices
    limit = _limit_of(sharding) if memory is None else _checks.integer("memory", memory, 1, 2**63)
    stacks = _workload.stacks(collection._configs, collection._specs.values(), shapes, dtype)
    stacks = _planner.best_stacks(stacks, devices, movable, limit)
    needed = sum(_costs.stack_cost(stack, devices).allocated for stack in stacks)
    if limit is not None and needed > limit:
        advice = "" if len(movable) == len(tables) else " Or leave every placement to jzch.plan."
        raise ValueError(
            f"The tables do not fit. The best placement found needs {needed:,} bytes on each of "
            f"{devices.shards:,} shards, but a device has {limit:,}. Split them over more devices, "
            f"or use smaller capacities, bfloat16, memory='host' or jzch.tiers.{advice}"
        )
    placed = {name: config for stack in stacks for name, config in stack.tables.items()}

    def record(table: str) -> PlanRecord:
        own = tuple((name, shape) for name, shape in shapes.items() if shape.table == table)
        return PlanRecord(own, chose_placement=table in movable)

    return {name: with_record(placed[name], record(name)) for name in tables}


def _is_movable(config: TableConfig) -> bool:
    return config.placement == "row_wise" or bool(config._record and config._record.chose_placement)


def _limit_of(sharding: NamedSharding | None) -> int | None:
    if sharding is None:
        devices = jax.local_devices()
    else:
        devices = sharding.mesh.local_devices if isinstance(sharding.mesh, Mesh) else []
    if devices and devices[0].platform != "cpu":
        # A compile-only device has no statistics.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return (devices[0].memory_stats() or {}).get("bytes_limit")
    return None
