"""Writes batches of ids to tables, on one device or on a mesh."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jzch import _backend
from jzch._base import _clock, _memory, _mesh
from jzch._base._contract import (
    NO_STATE,
    Control,
    Held,
    Part,
    Policies,
    TableState,
    Untouched,
    Write,
)
from jzch._base._format import Operation, Phase
from jzch._base._rules import PerRow, Rule
from jzch._inputs import _batch, _padding
from jzch._ops import _cotangents, _hints
from jzch._sharding import _sharded
from jzch._storage._offload import is_offloaded
from jzch._storage._table import Table, arrays_of, with_arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """An optimizer's step on one stack.

    Attributes:
        after: The token of the reads that must come first.
        live: False changes nothing. A `where` over the result would copy the table.
    """

    table: Table
    parts: Sequence[Part]
    state: TableState
    control: Control
    after: jax.Array
    live: jax.Array
    rule: Rule | PerRow = dataclasses.field(metadata={"static": True})


def update(steps: Sequence[Step]) -> list[tuple[Table, TableState]]:
    """Takes the steps, and returns each table with its state. Under `jit` most share one call."""
    shared = {i: step for i, step in enumerate(steps) if _can_share(step)}
    alone = [[i] for i in range(len(steps)) if i not in shared]
    results: dict[int, tuple[Table, TableState]] = {}
    for group in _mesh.by_variation(shared) + alone:
        own = [_prepared(steps[i]) for i in group]
        trusted = tuple(_hints.are_current(step.parts, step.table.slots) for step in own)
        results.update(zip(group, _update(own, trusted), strict=True))
    return [results[i] for i in range(len(steps))]


def _prepared(step: Step) -> Step:
    parts = step.parts
    if len(parts) == 1 and _can_share(step):  # Several are copied anyway, when they are joined.
        parts = [_cotangents.original(parts[0])]
    return dataclasses.replace(step, parts=_padding.padded_parts(parts, step.table.weights))


def _has_untouched(step: Step) -> bool:
    return any(isinstance(part, Untouched) for part in step.parts)


def _can_share(step: Step) -> bool:
    on_mesh = _mesh.shards_of(step.table._spec.axes, step.table.weights, step.parts)
    is_special = on_mesh or is_offloaded(step.state.rows) or _has_untouched(step)
    return _padding.is_tracing() and not is_special


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _update(steps: Sequence[Step], trusted: Sequence[bool]) -> list[tuple[Table, TableState]]:
    _memory.make_room_for_a_program()
    writes, operation = [], Operation.UPDATE
    after = [step.after for step in steps]
    for step, trusts_hints in zip(steps, trusted, strict=True):
        phases = jnp.where(step.live, step.control.phases, int(Phase.AUDIT))
        write = _describe(step.table, operation, step.state, step.control._replace(phases=phases))
        writes.append(dataclasses.replace(write, rule=step.rule, trusts_hints=trusts_hints))
    tables = [step.table for step in steps]
    if _has_untouched(steps[0]):
        # The other ids alone decide who has a row. Then each row gets its whole gradient at once.
        (step,), (write,) = steps, writes
        touched = [_ids_alone(part) for part in step.parts if not isinstance(part, Untouched)]
        (held,) = _run(Operation.ADMIT, tables, writes, [touched], after)
        control = write.control._replace(
            phases=write.control.phases & int(Phase.APPLY | Phase.AUDIT)
        )
        writes = [dataclasses.replace(write, held=held, control=control, trusts_hints=False)]
        operation = Operation.TRAIN
    written = _run(operation, tables, writes, [step.parts for step in steps], after)
    pairs = zip(tables, written, strict=True)
    return [(with_arrays(table._spec, held.arrays), held.state) for table, held in pairs]


@functools.partial(jax.jit, static_argnames="operation", inline=True)
def write(
    table: Table,
    operation: Operation,
    parts: Sequence[Part],
    state: TableState = NO_STATE,
    control: Control | None = None,
) -> tuple[Table, TableState]:
    """Assigns, erases or puts each distinct id of `parts`, and returns the table and the state."""
    _memory.make_room_for_a_program()
    own = _describe(table, operation, state, control or Control())
    (held,) = _run(operation, [table], [own], [parts], [])
    return with_arrays(table._spec, held.arrays), held.state


def _describe(table: Table, operation: Operation, state: TableState, control: Control) -> Write:
    if table._spec.read_only:
        raise TypeError("This table is a read-only copy from tier.read. Train with tier.fetch.")
    return Write(Held(arrays_of(table), state), None, control, _policies(table, operation))


def _run(
    operation: Operation,
    tables: Sequence[Table],
    writes: Sequence[Write],
    parts: Sequence[Sequence[Part]],
    after: Sequence[jax.Array],
) -> list[Held]:
    """Gives each write its parts. A table on a mesh must come alone."""
    widths = [_value_width(operation, *pair) for pair in zip(tables, parts, strict=True)]
    if shards := _mesh.shards_of(tables[0]._spec.axes, tables[0].weights, parts[0]):
        return [_sharded.write(shards, operation, writes[0], parts[0], widths[0], after)]
    pairs = zip(writes, map(_batch.join, parts, widths), strict=True)
    return _backend.write(operation, [dataclasses.replace(w, part=p) for w, p in pairs], after)


def _value_width(operation: Operation, table: Table, parts: Sequence[Part]) -> int:
    if operation == Operation.PUT:
        return int(parts[0].values.shape[-1])
    return table.features if operation.applies_rule or operation == Operation.ASSIGN else 0


def _ids_alone(part: Part) -> Part:
    values = jnp.zeros((*part.batch.low.shape, 0), jnp.float32)
    return Part(values, _batch.bare(part.batch), part.hints)


def clock(now: Any) -> _clock.Time | None:
    """A caller's `now`, if there is one, for a `Control`."""
    return None if now is None else _clock.checked_time("now", now)


def _policies(table: Table, operation: Operation) -> Policies:
    policies = Policies()
    if (eviction := table.eviction) is not None and operation != Operation.PUT:
        policies = policies._replace(eviction=eviction._policy, period=eviction._period)
    if (admission := table.admission) is not None:
        policies = policies._replace(admission=admission._kind, threshold=admission._threshold)
    return policies
