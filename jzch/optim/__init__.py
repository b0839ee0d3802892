"""Optimizers for tables, as optax transformations.

An update changes only the rows of the ids in the gradient, in place, in one fused kernel. Apply it
with `optax.apply_updates`, `nnx.Optimizer` or `TrainState`. `update` needs `params`, and takes the
time as `now=` or from `with_time`. `init` and `update` work under `jit`.

In the formulas, w is a row, g the sum of its id's gradients in this step, and t the step, from 1.
State starts at zero, also when a row gets a new id. With `offload=True`, `init` puts the rows'
state in pinned host memory, which changes no number.
"""

from jzch.optim._adagrad import adagrad, adagradw, ftrl, rowwise_adagrad
from jzch.optim._adam import adam, rowwise_adam
from jzch.optim._count import count
from jzch.optim._guards import clip_by_global_norm, global_norm, scale, skip_nonfinite
from jzch.optim._partition import partition
from jzch.optim._per_row import per_row
from jzch.optim._sgd import frozen, sgd
from jzch.optim._time import with_time

__all__ = [
    "adagrad",
    "adagradw",
    "adam",
    "clip_by_global_norm",
    "count",
    "frozen",
    "ftrl",
    "global_norm",
    "partition",
    "per_row",
    "rowwise_adagrad",
    "rowwise_adam",
    "scale",
    "sgd",
    "skip_nonfinite",
    "with_time",
]
