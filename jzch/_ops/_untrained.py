"""Refuses a table that a Keras layer keeps as an attribute, which `fit` would never train.

Keras knows nothing of such a table, so to JAX it is a constant, and no rule of differentiation
sees it. Only the call stack shows that the lookup is part of a training step.
"""

import inspect
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from jzch._storage._readable import Readable
from jzch._storage._table import Table

# The `index` arrays that jzch.keras has read from its variables, by their `id`. In an eager step,
# those of a layer that is not trainable are constants too.
among_weights: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def refuse_in_keras_step(tables: Sequence[Readable]) -> None:
    """Raises if a trainable Keras layer reads a live, constant table within `train_step`."""
    keras: Any = sys.modules.get("keras")
    if not hasattr(keras, "Layer") or not any(map(_is_live_constant, tables)):
        return
    frame, frames = inspect.currentframe(), []
    while frame and (frame := frame.f_back) and frame.f_code.co_name != "train_step":
        frames.append(frame)
    if frame is None or not isinstance(frame.f_locals.get("self"), keras.Model):
        return
    owners = (each.f_locals.get("self") for each in frames)
    layer = next((each for each in owners if isinstance(each, keras.Layer)), None)
    if layer is not None and layer.trainable:
        raise TypeError(
            f"The Keras layer {layer.name!r} reads a jzch.Table that is not among its weights, so "
            "training would leave that table as it is. Use jzch.keras.Embed in a jzch.keras.Model. "
            "If the table is meant to be constant, freeze it with jzch.serving.freeze, or set the "
            "layer's `trainable` to False."
        )


def _is_live_constant(table: Readable) -> bool:
    is_constant = isinstance(table, Table) and not isinstance(table.weights, jax.core.Tracer)
    return is_constant and id(table.index) not in among_weights
