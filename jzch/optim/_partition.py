"""Combines sparse optimizers for the tables with a stock optimizer for the dense parameters."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jzch import _trees
from jzch._ops._sparse_grad import SparseGrad, is_sparse_grad, with_parts
from jzch.optim._count import sparse_states, wrong_state
from jzch.optim._placing import together
from jzch.optim._sgd import Frozen
from jzch.optim._sparse import beside


class PartitionState(NamedTuple):
    """`tables` has the sparse optimizer's state, or a dict of them by name."""

    tables: Any
    dense: Any


class _Assignment(NamedTuple):
    """Which optimizer trains each stack.

    `groups` maps each key of `tables` to the positions of its stacks. `frozen` maps the position of
    a trained stack to the indices of its frozen tables.
    """

    groups: dict[str, list[int]]
    frozen: dict[int, list[int]]


def partition(
    tables: optax.GradientTransformation | Mapping[str, optax.GradientTransformation],
    dense: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Sends tables to a sparse optimizer and all other parameters to a stock one.

    Args:
        tables: A jzch optimizer, or a dict from name to optimizer. A name is any run of keys in a
            table's path, such as "user" or "towers.user". The longest match wins. The tables of a
            stack need one optimizer, apart from those that are `frozen`.
        dense: Any optax transformation. It sees the parameters with None in place of each table,
            and of each leaf that `jzch.value_and_grad` gives no gradient.

    Examples:
        >>> params = {"table": jzch.Table.create(100, 2, init=jzch.init.zeros()), "b": jnp.zeros(2)}
        >>> tx = jzch.optim.partition(tables=jzch.optim.adagrad(0.5), dense=optax.sgd(0.25))
        >>> def loss_fn(params, ids):
        ...     return (jzch.lookup(params["table"], ids) + params["b"]).sum()
        >>> @jax.jit(donate_argnums=(0, 1))
        ... def step(params, opt_state, ids):
        ...     _, grads = jzch.value_and_grad(loss_fn)(params, ids)
        ...     updates, opt_state = tx.update(grads, opt_state, params)
        ...     return optax.apply_updates(params, updates), opt_state
        >>> params, opt_state = step(params, tx.init(params), jzch.ids([7]))
        >>> print(jzch.items(params["table"])[1].round(3), params["b"])
        [[-0.5 -0.5]] [-0.25 -0.25]
    """
    named = isinstance(tables, Mapping)
    given = dict(tables) if isinstance(tables, Mapping) else {"": tables}
    sparse = {key: _checked(tx, "tables") for key, tx in given.items()}
    rest = _checked(optax.identity() if dense is None else dense, "dense")

    def split(params: Any, grads: Any = None) -> tuple[_trees.Flat, _Assignment]:
        flat = _trees.flatten(params, keep_boxes=True)
        if not flat.tables:
            raise ValueError("jzch.optim.partition found no jzch.Table in params.")
        if dense is None and _trees.dense_positions(flat):
            raise ValueError("params has dense parameters, so give partition a `dense` optimizer.")
        if len(set(flat.tables.values())) < len(flat.tables):
            raise ValueError(f"Two tables have one name; rename a key: {[*flat.tables.values()]}.")
        if not named:
            return flat, _Assignment({"": list(flat.tables)}, {})
        each = flat.nodes if grads is None else beside(flat, grads, "gradients")
        names = {i: _names(name, flat.nodes[i], each[i]) for i, name in flat.tables.items()}
        return flat, _assign(names, given)

    def init(params: Any) -> PartitionState:
        flat, (groups, _) = split(params)
        states = {
            key: sparse[key].init(_pick(flat, flat.nodes, own)) for key, own in groups.items()
        }
        if not all(map(sparse_states, states.values())):
            raise TypeError(
                "`tables` needs an optimizer from jzch.optim, not a stock one. To freeze a table, "
                "give it jzch.optim.frozen(); for any optax optimizer, use jzch.optim.per_row."
            )
        _refuse_plateau(states)
        dense_state = rest.init(_dense(flat, flat.nodes))
        return together(PartitionState(states if named else states[""], dense_state))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("partition writes the tables: call tx.update(grads, state, params).")
        if not isinstance(state, PartitionState):
            raise wrong_state("jzch.optim.partition", state)
        flat, (groups, frozen) = split(params, grads)
        each = beside(flat, grads, "gradients")
        for i, table_indices in frozen.items():
            each[i] = _without(table_indices, each[i])
        dense_updates, dense_state = rest.update(
            _dense(flat, each), state.dense, _dense(flat, flat.nodes), **extra
        )
        updates = flat.tree.flatten_up_to(dense_updates)
        states = dict(state.tables) if named else {"": state.tables}
        for key in groups:
            own_grads, own_params = (
                _pick(flat, nodes, groups[key]) for nodes in (each, flat.nodes)
            )
            own, states[key] = sparse[key].update(own_grads, states[key], own_params, **extra)
            for i in groups[key]:
                updates[i] = own[flat.tables[i]]
        new_state = PartitionState(states if named else states[""], dense_state)
        return flat.tree.unflatten(updates), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _checked(tx: Any, name: str) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"`{name}` must be an optimizer, with init and update, but is {tx!r}.")
    return optax.with_extra_args_support(tx)


def _refuse_plateau(states: Any) -> None:
    """Refuses `reduce_on_plateau` in an optimizer of tables.

    optax takes the dtype of its scale from a table's integer arrays, and then fails in a `cond`.
    """
    kind = optax.contrib.ReduceLROnPlateauState
    if any(isinstance(x, kind) for x in jax.tree.leaves(states, lambda x: isinstance(x, kind))):
        raise TypeError(
            "reduce_on_plateau cannot scale a table's update, which is final. Keep it beside the "
            "optimizer, with plateau_state = plateau.init({}). In the step, call _, plateau_state "
            "= plateau.update({}, plateau_state, value=loss), and make the tables' optimizer "
            "there, as in jzch.optim.adagrad(learning_rate * plateau_state.scale)."
        )


def _pick(flat: _trees.Flat, nodes: Sequence[Any], positions: Sequence[int]) -> dict[str, Any]:
    return {flat.tables[i]: nodes[i] for i in positions}


def _dense(flat: _trees.Flat, nodes: Sequence[Any]) -> Any:
    dense = {i: nodes[i] for i in _trees.dense_positions(flat)}
    return flat.tree.unflatten(map(dense.get, range(len(nodes))))


def _names(path: str, node: Any, grad: Any) -> list[str]:
    """Returns the path of a plain table, or the path of each table in a collection's stack."""
    spec = _trees.spec_of(node) or getattr(_trees.unbox(grad, SparseGrad), "_spec", None)
    return (
        [_trees.table_path(path, table_spec.name) for table_spec in spec.tables] if spec else [path]
    )


def _assign(tables: Mapping[int, Sequence[str]], given: Mapping[str, Any]) -> _Assignment:
    """Assigns each stack to the key that matches the first of its tables that is not frozen."""
    plan, used = _Assignment({}, {}), set()
    runs = {key: _trees.dotted(key) for key in given}
    for i, names in tables.items():
        keys = [_match(name, runs) for name in names]
        trained = [key for key in keys if not isinstance(given[key], Frozen)] or keys[:1]
        if any(given[key] is not given[trained[0]] for key in trained):
            raise ValueError(
                f"The tables {list(names)} are stacked, so they need one optimizer. To part them, "
                "give their TableConfigs different `stack` labels."
            )
        plan.groups.setdefault(trained[0], []).append(i)
        if frozen := [n for n, key in enumerate(keys) if key not in trained]:
            plan.frozen[i] = frozen
        used.update(keys)
    if unused := [key for key in given if key not in used]:
        known = [name for names in tables.values() for name in names]
        raise ValueError(f"No table is named {unused[0]!r}. The tables are {known}.")
    return plan


def _without(table_indices: list[int], boxed: Any) -> Any:
    """Returns a stack's gradient with the ids of these tables marked as missing."""

    def drop(grad: Any) -> Any:
        if not is_sparse_grad(grad):
            return grad  # The optimizer refuses it.
        parts = []
        for part in grad._parts:
            own = part.batch.table_ids
            for table_index in table_indices:
                own = jnp.where(own == table_index, -1, own)
            parts.append(part._replace(batch=part.batch._replace(table_ids=own)))
        return dataclasses.replace(with_parts(grad, parts), _frozen_tables=tuple(table_indices))

    return jax.tree.map(drop, boxed, is_leaf=is_sparse_grad)


def _match(name: str, runs: Mapping[str, str]) -> str:
    """Returns the longest key that matches a table's name. `runs` has each key's dotted form."""
    path = _trees.dotted(name)
    matches = {key: run.count(".") for key, run in runs.items() if run in path}
    longest = [key for key, length in matches.items() if length == max(matches.values())]
    if len(longest) != 1:
        raise ValueError(
            f"The table {name!r} must match exactly one name in `tables`, but of {list(runs)} it "
            f"matches {longest or 'none'}."
        )
    return longest[0]
