"""Writes a batch of ids to a table, on one device or on a mesh."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jzch import ffi as _ffi
from jzch._base import _checks, _mesh
from jzch._base._format import Action, Phase
from jzch._inputs import _batch
from jzch._inputs._batch import Part
from jzch._sharding import _sharded
from jzch._storage._table import Table, arrays_of, with_arrays


@functools.partial(jax.jit, static_argnames="action", inline=True)
def write(
    table: Table,
    action: Action,
    parts: Sequence[Part],
    state: Sequence[Any] = (),
    settings: Mapping[str, Any] | None = None,
    after: jax.Array | None = None,
    live: jax.Array | bool = True,
) -> tuple[Table, list[Any]]:
    """Applies an action to each distinct id of `parts`, and returns the table and the state.

    Args:
        state: An optimizer's rows and links.
        settings: Of the optimizer's rule; see `_format.CONTROL_WORDS` and `CONTROL_FLOATS`.
        after: The token of the reads that must come first.
        live: False changes nothing. A `where` over the result would copy the table.
    """
    if table._spec.read_only:
        raise TypeError("This table is a read-only copy from tier.read. Train with tier.fetch.")
    width = table.features if action != Action.REMOVE else 0
    if action == Action.PUT:
        width = parts[0].values.shape[-1]
    after = jnp.zeros(2, jnp.uint32) if after is None else after
    common = (dict(settings or {}), after, live)
    policies = _policies(table, action)

    def write_shard(held: Any, part: Part, phases: Any, common: Any) -> Any:
        settings, after, live = common
        phases = jnp.where(live, phases, phases & int(Phase.AUDIT))
        control = _ffi.control({**settings, "phases": phases})
        return _ffi.write(
            held[0], held[1], action, control, part.batch, part.values, after, policies, part.hints
        )

    held = (list(arrays_of(table)), list(state))
    if shards := _mesh.shards_of(table._spec.axes, table.weights, parts):
        held = _sharded.write(shards, table._spec, held, action, parts, width, write_shard, common)
    else:
        held = write_shard(held, _batch.join(parts, width), int(Phase.ALL), common)
    return with_arrays(table._spec, held[0]), held[1]


def clock(now: Any) -> dict[str, Any]:
    """The settings for a caller's `now`, if there is one."""
    return {} if now is None else {"timed": 1, "now": _checks.time("now", now)}


def _policies(table: Table, action: Action) -> _ffi.Policies:
    policies = _ffi.Policies()
    if (eviction := table.eviction) is not None and action != Action.PUT:
        policies = policies._replace(eviction=eviction._policy, period=eviction._period)
    if (admission := table.admission) is not None:
        policies = policies._replace(admission=admission._kind, threshold=admission._threshold)
    return policies
