"""Makes an optax transformation of one of the kernels' rules."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jzch import _trees
from jzch._base import _checks
from jzch._base._format import Action
from jzch._ops._sparse_grad import SparseGrad, check_single, token_of
from jzch._ops._write import clock, write
from jzch._storage._state import SparseState, TableState, check_state, initial_state, wrong_state
from jzch._storage._table import Table, arrays_of
from jzch.optim._replacement import Replacement


def sparse_optimizer(
    action: Action,
    learning_rate: optax.ScalarOrSchedule,
    settings: Callable[[jax.Array], Mapping[str, Any]],
    offload: bool,
) -> optax.GradientTransformationExtraArgs:
    """`settings(step)` gives the rule's other settings for a step, which counts from 1."""
    caller = f"jzch.optim.{action.name.lower()}"
    if not isinstance(offload, bool):
        raise TypeError(f"offload must be True or False, but is {offload!r}.")
    if not callable(learning_rate):
        _checks.hyperparameter("learning_rate", learning_rate)

    def init(params: Any) -> SparseState:
        flat = _only_tables(params, caller)
        states = [
            _trees.annotated(node, initial_state(_trees.as_table(node, caller), action, offload))
            for node in flat.nodes
        ]
        return SparseState(jnp.zeros((), jnp.int32), flat.tree.unflatten(states))

    def update(
        grads: Any, state: Any, params: Any = None, *, now: Any = None, **_: Any
    ) -> tuple[Any, SparseState]:
        if params is None:
            raise ValueError(f"{caller} writes the tables: call tx.update(grads, state, params).")
        flat = _only_tables(params, caller)
        count = _count_of(state, caller)
        rate = learning_rate(count) if callable(learning_rate) else learning_rate
        control = {**settings(count + 1), **clock(now), "rate": rate, "step": count + 1}
        updates, states, live = [], [], jnp.array(True)
        for node, name, boxed_grad, boxed_state in zip(
            flat.nodes,
            flat.tables.values(),
            beside(flat, grads, "gradients"),
            beside(flat, state.tables, "optimizer state"),
            strict=True,
        ):
            grad = _sparse_grad(boxed_grad, name, caller)
            table = _trees.as_table(node, caller, grad._spec)
            old = check_state(boxed_state, table, action, name)
            written, new = _update_table(table, name, grad, old, action, control)
            updates.append(_trees.like(node, list(map(Replacement, arrays_of(table), written))))
            states.append(jax.tree.unflatten(jax.tree.structure(boxed_state), jax.tree.leaves(new)))
            live &= grad._live
        return flat.tree.unflatten(updates), SparseState(count + live, flat.tree.unflatten(states))

    return optax.GradientTransformationExtraArgs(init, update)


def beside(flat: _trees.Flat, other: Any, what: str) -> list[Any]:
    """The part of `other` that stands beside each node of the parameters."""
    try:
        return flat.tree.flatten_up_to(other)
    except ValueError as error:
        raise ValueError(f"The {what} must have the structure of params. {error}") from None


def _update_table(
    table: Table,
    name: str,
    grad: SparseGrad,
    state: TableState,
    action: Action,
    control: Mapping[str, Any],
) -> tuple[tuple[jax.Array, ...], TableState]:
    if grad._features != table.features:
        raise ValueError(
            f"The gradient for {name!r} has {grad._features} features, but that table has "
            f"{table.features}."
        )
    if table._spec is None:  # Bare NNX arrays that the loss did not read.
        return arrays_of(table), state
    table, rows = write(table, action, grad._parts, state, control, token_of(grad), grad._live)
    return arrays_of(table), TableState(*rows)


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
