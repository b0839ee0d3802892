"""The pure steps of a model with tables, in the form that Keras' JAX trainer compiles."""

from collections.abc import Callable
from typing import Any

import keras

from jzch._grad._autodiff import value_and_grad
from jzch.keras import _updates
from jzch.keras._table_optimizer import Layers, TableOptimizer, mismatch, trained_tables

# Keras' names for the lists of values that each kind of step takes and returns.
_WEIGHTS = ("trainable_variables", "non_trainable_variables")
STATE = {
    "train": (*_WEIGHTS, "optimizer_variables", "metrics_variables"),
    "test": (*_WEIGHTS, "metrics_variables"),
    "predict": _WEIGHTS,
}


def keeping_weights(model: Any, kind: str, step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a compiled step so that an error, such as the refusal of raw ids, loses no weights.

    Keras takes the values out of the variables before a run, and puts back only a step's results.
    """

    def guarded(state: Any, batches: Any) -> Any:
        try:
            if kind == "train" and model._table_optimizer.is_stale:  # A callback set the tables.
                raise mismatch()
            return step(state, batches)
        except BaseException:
            # The last step's results would overwrite what a callback has stored since.
            is_lost = any(value.is_deleted() for values in state for value in values)
            model._jax_state = None if is_lost else dict(zip(STATE[kind], state, strict=True))
            model.state_sync()
            raise

    return guarded


def train(
    model: Any, layers: Layers, table_optimizer: TableOptimizer, state: Any, data: Any
) -> tuple[Any, Any]:
    """Trains the dense weights with the model's optimizer, and the tables of `layers`."""
    trainable, others, optimizer_values, metric_values = state
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    optimizer, variables = model.optimizer, model.trainable_variables
    anchors = {id(layer._anchor) for layer in layers.values()}
    dense = {i: trainable[i] for i, each in enumerate(variables) if id(each) not in anchors}
    places = {id(variable): i for i, variable in enumerate(model.non_trainable_variables)}

    def value_of(variable: Any) -> Any:
        return others[places[id(variable)]]

    def by_place(tables: Any) -> dict[int, Any]:
        pairs = (pair for name in layers for pair in layers[name]._held.pairs(tables[name]))
        return {places[id(variable)]: array for variable, array in pairs}

    def loss_fn(params: Any) -> tuple[Any, Any]:
        arrays = by_place(params[1])
        loss, (unscaled, y_pred, changed, metrics) = model.compute_loss_and_updates(
            _replaced(trainable, params[0]),
            _replaced(others, arrays),
            metric_values,
            x,
            y,
            sample_weight,
            training=True,
            optimizer_variables=optimizer_values,
        )
        changed = {i: value for i, value in enumerate(changed) if i not in arrays}
        return loss, (unscaled, y_pred, changed, metrics)

    tables = trained_tables(layers, value_of)
    (_, aux), (dense_grads, table_grads) = value_and_grad(loss_fn, has_aux=True)((dense, tables))
    loss, y_pred, changed, metric_values = aux
    grads = [dense_grads[i] for i in dense]
    anchor_grads: list[Any] = [None] * len(trainable)
    if layers:
        if (table_state := table_optimizer.state(value_of)) is None:
            raise mismatch()
        with keras.StatelessScope(list(zip(optimizer.variables, optimizer_values, strict=True))):
            tx = table_optimizer.transformation(lambda: _updates.rate(optimizer))
            pairs = [(variables[i], dense_grads[i]) for i in dense]
            new = _updates.update(optimizer, tx, tables, table_state, table_grads, pairs)
        arrays = zip(table_optimizer.variables, table_optimizer.arrays(new.state), strict=True)
        changed |= by_place(new.tables) | {places[id(variable)]: each for variable, each in arrays}
        grads, anchor_grads = new.dense, [new.anchor] * len(trainable)
    grads = _replaced(anchor_grads, dict(zip(dense, grads, strict=True)))
    trainable, optimizer_values = optimizer.stateless_apply(optimizer_values, grads, trainable)
    logs, metric_values = _measured(model, metric_values, loss, x, y, y_pred, sample_weight)
    return logs, (trainable, _replaced(others, changed), optimizer_values, metric_values)


def test(model: Any, state: Any, data: Any) -> tuple[Any, Any]:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    _, (loss, y_pred, others, metric_values) = model.compute_loss_and_updates(
        *state, x, y, sample_weight, training=False
    )
    logs, metric_values = _measured(model, metric_values, loss, x, y, y_pred, sample_weight)
    return logs, (state[0], others, metric_values)


def _measured(
    model: Any, values: Any, loss: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any
) -> tuple[Any, list[Any]]:
    """Updates the metrics, and returns their results and their variables' new values."""
    # Keras counts the examples by the first input, which here may be the entries of jagged bags.
    leaves = (leaf for leaf in keras.tree.flatten([y, x]) if leaf is not None and leaf.ndim)
    examples, variables = next(leaves).shape[0], model.metrics_variables
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        model._loss_tracker.update_state(loss, sample_weight=examples)
        logs = model.compute_metrics(x, y, y_pred, sample_weight)
    return logs, [*map(scope.get_current_value, variables)]


def _replaced(values: Any, new: dict[int, Any]) -> list[Any]:
    return [new.get(i, value) for i, value in enumerate(values)]
