"""Writes batches of ids to tables, on one device or on a mesh."""

import collections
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
    Part,
    Policies,
    TableAndState,
    TableState,
    Untouched,
    Write,
)
from jzch._base._format import Operation, Phase
from jzch._base._moves import in_host_memory
from jzch._base._rules import PerRow, Rule
from jzch._inputs import _padding
from jzch._ops import _cotangents, _hints
from jzch._sharding import _writes
from jzch._sharding._writes import Payload
from jzch._storage import _offload
from jzch._storage._table import Table, arrays_of, in_own_memory, with_arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """An optimizer's step on one stack.

    Attributes:
        after: The token of the reads that must come first.
        live: If False, the step changes nothing. A `where` over the result would do that too, but
            would copy the table.
        offload: Whether the optimizer keeps its state in host memory, wherever the table is.
    """

    table: Table
    payload: Payload
    state: TableState
    control: Control
    after: jax.Array
    live: jax.Array
    rule: Rule | PerRow = dataclasses.field(metadata={"static": True})
    offload: bool = dataclasses.field(metadata={"static": True})


def update(steps: Sequence[Step]) -> list[tuple[Table, TableState]]:
    """Applies the steps, and returns each table with its state.

    Under `jit`, most steps share one kernel call.
    """
    groups: dict[Any, dict[int, Step]] = collections.defaultdict(dict)
    for i, step in enumerate(steps):
        weights, parts = step.table.weights, step.payload.parts
        shards = _mesh.shards_of(step.table._spec.axes, weights, parts)
        can_share = _can_share(step)
        # Only a lone part can avoid its copy, because joining several parts copies them anyway.
        if len(parts) == 1 and can_share and not shards:
            parts = [_cotangents.original(parts[0])]
        payload = dataclasses.replace(step.payload, parts=_padding.padded_parts(parts, weights))
        group = (shards, _mesh.varying(step)) if can_share else i
        groups[group][i] = dataclasses.replace(step, payload=payload)
    results: dict[int, tuple[Table, TableState]] = {}
    for own in groups.values():
        trusted = tuple(_hints.are_current(s.payload.parts, s.table.slots) for s in own.values())
        results.update(zip(own, _update([*own.values()], trusted), strict=True))
    return [results[i] for i in range(len(steps))]


def _can_share(step: Step) -> bool:
    on_host = step.table.memory == "host" or step.offload or in_host_memory(step.state.rows)
    return _padding.is_tracing() and not (on_host or _has_untouched(step))


def _has_untouched(step: Step) -> bool:
    return any(isinstance(part, Untouched) for part in step.payload.parts)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _update(steps: Sequence[Step], trusted: Sequence[bool]) -> list[tuple[Table, TableState]]:
    _memory.make_room_for_a_program()
    writes, operation = [], Operation.UPDATE
    after = [step.after for step in steps]
    for step, trusts_hints in zip(steps, trusted, strict=True):
        phases = jnp.where(step.live, step.control.phases, int(Phase.AUDIT))
        state = _offloaded(step.state) if step.offload else step.state
        write = _describe(step.table, operation, state, step.control._replace(phases=phases))
        writes.append(dataclasses.replace(write, rule=step.rule, trusts_hints=trusts_hints))
    # The learned vectors are trained last, so that a new row starts from what its id has read.
    learning = {i: write for i, write in enumerate(writes) if steps[i].table._spec.learns}
    rowless = {i: _rowless_sums(write, steps[i].payload) for i, write in learning.items()}
    after += [token for _, token in rowless.values()]
    if _has_untouched(steps[0]):
        # The touched ids alone decide which ids get a row. A second write then gives each row its
        # complete gradient at once.
        (step,), (write,) = steps, writes
        (stored,) = _run(Operation.ADMIT, writes, [_touched_ids(step.payload)], after)
        control = write.control._replace(
            phases=write.control.phases & int(Phase.APPLY | Phase.AUDIT)
        )
        writes = [dataclasses.replace(write, stored=stored, control=control, trusts_hints=False)]
        operation = Operation.TRAIN
    written = _run(operation, writes, [step.payload for step in steps], after)
    for i, write in learning.items():
        train = functools.partial(_backend.train_learned, rule=steps[i].rule)
        axes, sums = steps[i].table._spec.axes, rowless[i][0]
        written[i] = _mesh.on_shards(axes, train, written[i], write.control, sums)
    pairs = zip(steps, written, strict=True)
    return [(with_arrays(step.table._spec, stored.arrays), stored.state) for step, stored in pairs]


def _rowless_sums(write: Write, payload: Payload) -> tuple[jax.Array, jax.Array]:
    arrays, parts = write.stored.arrays, payload.parts
    if shards := _mesh.shards_of(payload.spec.axes, arrays.weights, parts):
        return _writes.rowless_sums(shards, arrays, parts)
    return _writes.rowless_sums_here(arrays, parts, write.trusts_hints)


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
    payload = Payload(parts, table._spec, _value_width(operation, table, parts))
    (stored,) = _run(operation, [own], [payload], [])
    return with_arrays(table._spec, stored.arrays), stored.state


def _describe(table: Table, operation: Operation, state: TableState, control: Control) -> Write:
    if table._spec.read_only:
        raise TypeError("This table is a read-only copy from tier.read. Train with tier.fetch.")
    state = _offloaded(state) if table.memory == "host" else state
    return Write(
        TableAndState(arrays_of(in_own_memory(table)), state),
        None,
        control,
        _policies(table, operation),
    )


def _offloaded(state: TableState) -> TableState:
    return state._replace(rows=_offload.moved(state.rows))


def _run(
    operation: Operation,
    writes: Sequence[Write],
    payloads: Sequence[Payload],
    after: Sequence[jax.Array],
) -> list[TableAndState]:
    """Runs the writes with their payloads. The tables must all have the same shards, or none."""
    first = payloads[0]
    if shards := _mesh.shards_of(first.spec.axes, writes[0].stored.arrays.weights, first.parts):
        return _writes.write(shards, operation, writes, payloads, after)
    return _writes.write_here(operation, writes, payloads, after)


def _value_width(operation: Operation, table: Table, parts: Sequence[Part]) -> int:
    if operation == Operation.PUT:
        return int(parts[0].values.shape[-1])
    return table.features if operation == Operation.ASSIGN else 0


def _touched_ids(payload: Payload) -> Payload:
    """Returns the payload without its `Untouched` parts, and with values of width 0."""
    kept = [i for i, part in enumerate(payload.parts) if not isinstance(part, Untouched)]
    parts = [payload.parts[i]._replace(values=payload.parts[i].values[..., :0]) for i in kept]
    return Payload(
        parts, payload.spec, 0, payload.sources and tuple(payload.sources[i] for i in kept)
    )


def clock(now: Any) -> _clock.Time | None:
    """Checks a caller's `now`, which may be None, and converts it for a `Control`."""
    return None if now is None else _clock.checked_time("now", now)


def _policies(table: Table, operation: Operation) -> Policies:
    policies = table._spec.policies
    return policies._replace(eviction=0, period=0) if operation == Operation.PUT else policies
