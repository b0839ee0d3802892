"""The optimizers that keep no state for a row: `sgd` (csrc/common/rules/sgd.h) and `frozen`."""

import optax
from optax import GradientTransformationExtraArgs as Optimizer

from jzch._base._rules import Rule
from jzch.optim._recipe import recorded
from jzch.optim._sparse import sparse_optimizer, transformation

_SGD = Rule(0, "sgd", {}, lambda s, w, g: (w - s.rate * g,))


@recorded
def sgd(
    learning_rate: optax.ScalarOrSchedule, *, offload: bool = False, shared: bool = False
) -> Optimizer:
    """Stochastic gradient descent: `w -= learning_rate * g`. It keeps nothing for a row.

    Args:
        learning_rate: A number or an optax schedule.
        offload: Accepted as by the other optimizers. It has no effect, since rows have no state.
        shared: Lets it take turns on a table with other optimizers that have `shared=True`.

    Examples:
        >>> table = jzch.Table.create(100, 2, init=jzch.init.zeros())
        >>> tx = jzch.optim.sgd(0.5)
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        >>> updates, opt_state = tx.update(grad, tx.init(table), table)
        >>> print(jzch.items(optax.apply_updates(table, updates))[1].round(3))
        [[-1.5  2. ]]
    """
    return sparse_optimizer(_SGD, learning_rate, offload, shared)


class Frozen(Optimizer):
    """The type of `frozen()`, by which `partition` recognizes it."""


@recorded
def frozen() -> Optimizer:
    """Leaves tables as they are: it trains no row, admits no id and evicts none.

    In the dict of `partition` it can also freeze one table of a stack while the others train. Its
    state is the same as that of `sgd`.
    """
    return Frozen(*transformation("frozen", lambda _: _SGD, lambda *_: (_SGD, None), False))
