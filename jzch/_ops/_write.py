"""Writes a batch of ids to a table, on one device or on a mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jzch import _backend
from jzch._base import _clock, _memory, _mesh
from jzch._base._contract import (
    NO_STATE,
    Action,
    Control,
    Held,
    Part,
    Policies,
    TableState,
    Untouched,
)
from jzch._base._format import Edit, Entrance, Phase
from jzch._inputs import _batch, _padding
from jzch._sharding import _sharded
from jzch._storage._table import Table, arrays_of, with_arrays


def write(
    table: Table,
    action: Action,
    parts: Sequence[Part],
    state: TableState = NO_STATE,
    control: Control | None = None,
    after: jax.Array | None = None,
    live: jax.Array | None = None,
) -> tuple[Table, TableState]:
    """Applies an action to each distinct id of `parts`, and returns the table and the state.

    Args:
        after: The token of the reads that must come first.
        live: False changes nothing. A `where` over the result would copy the table.
    """
    if not isinstance(action, Edit):
        parts = _padding.padded_parts(parts, table.weights)
    return _write(table, action, parts, state, control, after, live)


@functools.partial(jax.jit, static_argnames="action", inline=True)
def _write(
    table: Table,
    action: Action,
    parts: Sequence[Part],
    state: TableState,
    control: Control | None,
    after: jax.Array | None,
    live: jax.Array | None,
) -> tuple[Table, TableState]:
    _memory.make_room_for_a_program()
    if table._spec.read_only:
        raise TypeError("This table is a read-only copy from tier.read. Train with tier.fetch.")
    width = table.features if action != Edit.REMOVE else 0
    if action == Edit.PUT:
        width = parts[0].values.shape[-1]
    control = control or Control()
    if live is not None:
        control = control._replace(phases=jnp.where(live, control.phases, int(Phase.AUDIT)))
    held, policies = Held(arrays_of(table), state), _policies(table, action)
    shards = _mesh.shards_of(table._spec.axes, table.weights, parts)

    def run(
        held: Held, parts: Sequence[Part], width: int, control: Control, policies: Policies
    ) -> Held:
        if shards:
            return _sharded.write(shards, held, action, parts, width, control, policies, after)
        return _backend.write(held, action, _batch.join(parts, width), control, policies, after)

    if any(isinstance(part, Untouched) for part in parts):
        # The other ids alone decide who has a row. Then each row gets its whole gradient at once.
        touched = [_ids_alone(part) for part in parts if not isinstance(part, Untouched)]
        held = run(held, touched, 0, control, policies)
        control = control._replace(phases=control.phases & int(Phase.APPLY | Phase.AUDIT))
        policies = policies._replace(admission=Entrance.NONE)
    held = run(held, parts, width, control, policies)
    return with_arrays(table._spec, held.arrays), held.state


def _ids_alone(part: Part) -> Part:
    values = jnp.zeros((*part.batch.low.shape, 0), jnp.float32)
    return Part(values, _batch.bare(part.batch), part.hints)


def clock(now: Any) -> _clock.Time | None:
    """A caller's `now`, if there is one, for a `Control`."""
    return None if now is None else _clock.checked_time("now", now)


def _policies(table: Table, action: Action) -> Policies:
    policies = Policies()
    if (eviction := table.eviction) is not None and action != Edit.PUT:
        policies = policies._replace(eviction=eviction._policy, period=eviction._period)
    if (admission := table.admission) is not None:
        policies = policies._replace(admission=admission._kind, threshold=admission._threshold)
    return policies
