"""The optimizers of csrc/common/rules/sgd.h."""

import optax
from optax import GradientTransformationExtraArgs as Optimizer

from jzch._base._rules import Rule
from jzch.optim._sparse import sparse_optimizer

_SGD = Rule(0, "sgd", {}, lambda s, w, g: (w - s.rate * g,))


def sgd(learning_rate: optax.ScalarOrSchedule, *, offload: bool = False) -> Optimizer:
    """Stochastic gradient descent: `w -= learning_rate * g`. It keeps nothing for a row."""
    return sparse_optimizer(_SGD, learning_rate, offload)
