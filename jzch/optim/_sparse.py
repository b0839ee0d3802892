"""Wraps one of the kernels' update rules as an optax transformation."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jzch import _trees
from jzch._base import _checks, _counts
from jzch._base._array_compat import standard_promotion
from jzch._base._contract import Control, TableArrays, TableState
from jzch._base._format import LAYOUT_WORDS, Head, Layout
from jzch._base._hosts import to_host
from jzch._base._links import cannot_share
from jzch._base._moves import in_host_memory
from jzch._base._rules import PerRow, Rule, Shared, StateKind
from jzch._ops import _hints, _write
from jzch._ops._sparse_grad import SparseGrad, check_single, summed_over_replicas, token_of
from jzch._sharding._writes import Payload
from jzch._storage._heads import raise_recorded
from jzch._storage._spec import Spec
from jzch._storage._state import initial_state, state_fault
from jzch._storage._table import arrays_of, with_arrays
from jzch.optim._count import SparseState, wrong_state
from jzch.optim._placing import together
from jzch.optim._replacement import Replacement
from jzch.optim._sharing import after_turn, taking_turn
from jzch.optim._time import update_time


def sparse_optimizer(
    rule: Rule,
    learning_rate: optax.ScalarOrSchedule,
    offload: bool,
    shared: bool = False,
    /,
    **settings: Any,
) -> optax.GradientTransformationExtraArgs:
    """Makes the optimizer that applies `rule` with these `settings`.

    A setting may be a function of the step, which counts from 1.
    """
    rule.check(settings)
    if not callable(learning_rate):
        _checks.hyperparameter("learning_rate", learning_rate)

    def plan(count: jax.Array, _: int, __: Mapping[str, Any]) -> tuple[Rule, Control]:
        step = count + 1
        return rule, Control(
            step=step,
            rate=learning_rate(count) if callable(learning_rate) else learning_rate,
            settings=rule.encode({k: v(step) if callable(v) else v for k, v in settings.items()}),
        )

    return transformation(rule.name, lambda _: rule, plan, offload, shared)


def transformation(
    name: str,
    rule_for: Callable[[int], Rule | PerRow],
    plan: Callable[[jax.Array, int, Mapping[str, Any]], tuple[Rule | PerRow, Control | None]],
    offload: bool,
    shared: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer of tables.

    Args:
        rule_for: Gives the rule whose state `init` makes for a table of some width.
        plan: Gives the rule and the `Control` of an update, from the number of updates so far, the
            table's width and the update's extra arguments. If the `Control` is None, nothing is
            written.
    """
    caller = f"jzch.optim.{name}"
    _checks.flag("offload", offload)
    _checks.flag("shared", shared)

    def kind_of(rule: Rule | PerRow, node: Any, features: int) -> StateKind:
        if shared and _trees.is_cache(node):
            raise cannot_share(caller)
        return Shared.of(rule, features) if shared else rule

    def init(params: Any) -> SparseState:
        flat = _only_tables(params, caller)
        states = []
        for node in flat.nodes:
            arrays, spec = _trees.unpack(node, caller)
            # Only a recorded fault is raised, since the table may be all zeros, as a target to
            # restore into.
            if _checks.is_concrete(arrays):
                raise_recorded(to_host(arrays.heads))
            rule = kind_of(rule_for(arrays.features), node, arrays.features)
            on_host = spec.memory == "host" if spec else in_host_memory(arrays.weights)
            state = initial_state(arrays, spec.axes if spec else None, rule, offload or on_host)
            states.append(_trees.annotated(node, state))
        return together(SparseState(jnp.zeros((), jnp.int32), flat.tree.unflatten(states)))

    def update(
        grads: Any, state: Any, params: Any = None, *, now: Any = None, **extra: Any
    ) -> tuple[Any, SparseState]:
        if params is None:
            raise ValueError(f"{caller} writes the tables: call tx.update(grads, state, params).")
        flat = _only_tables(params, caller)
        count = _count_of(state, caller)
        plan_for, now = functools.cache(lambda width: plan(count, width, extra)), _write.clock(now)
        boxed_grads = beside(flat, grads, "gradients")
        boxed_states = beside(flat, state.tables, "optimizer state")
        jobs, live = [], jnp.array(True)
        for node, (position, name), boxed_grad, boxed_state in zip(
            flat.nodes, flat.tables.items(), boxed_grads, boxed_states, strict=True
        ):
            grad = _sparse_grad(boxed_grad, name, caller)
            table = _trees.unpack(node, caller, grad._spec)
            grad = summed_over_replicas(grad, table.arrays.weights)
            rule, control = plan_for(table.arrays.features)
            kind = kind_of(rule, node, table.arrays.features)
            old = _checked_state(boxed_state, table.arrays, kind, name)
            time = update_time(grad, now, name)
            control = control and control._replace(now=time)
            if control and isinstance(rule, PerRow):
                settings = {**(control.settings or {}), "table": np.uint32(position)}
                control = control._replace(settings=settings)
            step = _step(table, name, grad, old, rule, control, offload)
            if step and isinstance(kind, Shared):
                step = taking_turn(step, kind)
            jobs.append(_Job(table.arrays, old, grad, step))
            live &= ~grad._skipped
        updates, states = [], []
        for node, boxed_state, job, (written, new) in zip(
            flat.nodes, boxed_states, jobs, _run(jobs), strict=True
        ):
            if shared:
                written, new = after_turn(written, new, job.arrays.heads, job.state.links)
            replacements: Any = map(Replacement, job.arrays, written)
            updates.append(_trees.like(node, TableArrays._make(replacements)))
            states.append(jax.tree.unflatten(jax.tree.structure(boxed_state), jax.tree.leaves(new)))
        return flat.tree.unflatten(updates), SparseState(
            count + live.astype(jnp.int32), flat.tree.unflatten(states)
        )

    return optax.GradientTransformationExtraArgs(init, update)


def beside(flat: _trees.Flat, other: Any, what: str) -> list[Any]:
    """Returns the subtree of `other` that corresponds to each node of the parameters."""
    try:
        return flat.tree.flatten_up_to(other)
    except ValueError as error:
        raise ValueError(f"The {what} must have the structure of params. {error}") from None


class _Job(NamedTuple):
    """The update of one stack. If `step` is None, nothing is written."""

    arrays: TableArrays
    state: TableState
    grad: SparseGrad
    step: _write.Step | None


def _run(jobs: Sequence[_Job]) -> Iterator[tuple[TableArrays, TableState]]:
    """Runs all the steps in one update, and yields each stack's new arrays and state."""
    results = iter(_write.update([job.step for job in jobs if job.step]))
    for job in jobs:
        if job.step is None:
            yield job.arrays, job.state
            continue
        table, state = next(results)
        yield _uncount(arrays_of(table), job.arrays.heads, job.grad, table._spec), state


def _step(
    table: _trees.Unpacked,
    name: str,
    grad: SparseGrad,
    state: TableState,
    rule: Rule | PerRow,
    control: Control | None,
    offload: bool,
) -> _write.Step | None:
    arrays, spec = table
    if grad._features != arrays.features:
        raise ValueError(
            f"The gradient for {name!r} has {grad._features} features, but that table has "
            f"{arrays.features}."
        )
    # `spec` is None for NNX's pure arrays that no lookup read, since the gradient then has no Spec
    # either.
    if control is None or spec is None:
        return None
    received = _hints.received_for(grad, arrays.slots)
    payload = Payload(grad._parts, spec, arrays.features, grad._sources, received)
    stack, live = with_arrays(spec, arrays), ~grad._skipped
    return _write.Step(stack, payload, state, control, token_of(grad), live, rule, offload)


@standard_promotion()
def _uncount(arrays: TableArrays, before: jax.Array, grad: SparseGrad, spec: Spec) -> TableArrays:
    """Corrects the number of updates that each table of the stack has counted.

    `before` is the stack's `heads` before this update, which may have been skipped or refused.
    """
    layout, since = arrays.layout, np.eye(LAYOUT_WORDS, dtype=np.uint32)[Layout.SINCE]
    if grad._frozen_tables:  # The stack's frozen tables did not take part in this update.
        frozen = np.isin(np.arange(layout.shape[1]), grad._frozen_tables)
        updates = (arrays.heads - before)[:, Head.VERSION, None, None]
        layout = layout + updates * (frozen[:, None] * since)
    # This policy does not keep complete counts. Stock Orbax may have restored a `layout` that says
    # they are complete, so they are marked as incomplete here.
    if not spec.keeps_counts:
        counted = arrays.heads[:, Head.VERSION, None] - layout[..., Layout.SINCE]
        layout = layout + (counted - _counts.marked(counted, spec.decays))[..., None] * since
    return arrays._replace(layout=layout)


def _checked_state(node: object, arrays: TableArrays, rule: StateKind, name: str) -> TableState:
    state = _trees.unbox(node, TableState)
    fault: str | None = f"it is {type(state).__name__}"
    if isinstance(state, TableState):
        state = TableState(*map(_trees.unbox, state))
        fault = state_fault(state, arrays, rule)
    if fault:
        raise TypeError(
            f"The optimizer state of {name!r} does not fit that table and {rule.name}: {fault}. "
            "Make it with this optimizer's init, and keep it out of whole-tree casts. Pass it to "
            "jzch.grow and jzch.resize together with the table."
        )
    return state


def _only_tables(params: Any, caller: str) -> _trees.Flat:
    flat = _trees.flatten(params)
    if len(flat.tables) < len(flat.nodes):
        pairs = jax.tree.leaves_with_path(params, is_leaf=_trees.is_table)
        path = next(path for path, node in pairs if not _trees.is_table(node))
        raise TypeError(
            f"{caller} updates only tables, but params{jax.tree_util.keystr(path)} is not one. Use "
            f"jzch.optim.partition(tables={caller}(...), dense=optax.adam(...))."
        )
    return flat


def _count_of(state: Any, caller: str) -> jax.Array:
    if not isinstance(state, SparseState):
        raise wrong_state(caller, state)
    count = None if state.count is None else jnp.asarray(state.count)
    if count is None or count.ndim or not jnp.issubdtype(count.dtype, jnp.integer):
        raise TypeError(
            f"The optimizer's count must be an integer scalar, but is {state.count!r}. Restore "
            "the whole optimizer state, and keep it out of whole-tree casts."
        )
    return count.astype(jnp.int32)


def _sparse_grad(node: Any, name: str, caller: str) -> SparseGrad:
    grad = _trees.unbox(node, SparseGrad)
    if not isinstance(grad, SparseGrad):
        raise TypeError(
            f"{caller} needs a SparseGrad for {name!r}, but got {type(grad).__name__}. Make "
            "gradients with jzch.value_and_grad, jzch.nnx.value_and_grad or jzch.lookup_grad."
        )
    return check_single(grad, caller)
