"""Optimizers for tables, as optax transformations.

An update changes only the rows of the ids in the gradient, in place, in one fused kernel. Apply it
with `optax.apply_updates`, `nnx.Optimizer` or `TrainState`.
"""

from jzch._storage._state import count
from jzch.optim._guards import clip_by_global_norm, global_norm, skip_nonfinite
from jzch.optim._partition import partition
from jzch.optim._rules import adagrad, adagradw, adam, rowwise_adagrad, rowwise_adam, sgd

__all__ = [
    "adagrad",
    "adagradw",
    "adam",
    "clip_by_global_norm",
    "count",
    "global_norm",
    "partition",
    "rowwise_adagrad",
    "rowwise_adam",
    "sgd",
    "skip_nonfinite",
]
