"""The state of a sparse optimizer, and its count of steps."""

from typing import Any, NamedTuple

import jax

from jzch import _trees


class SparseState(NamedTuple):
    """The state of a sparse optimizer.

    `count` is the number of updates so far. `tables` has the structure of the parameters, with a
    TableState in place of each Table.
    """

    count: jax.Array  # type: ignore[assignment]
    tables: Any


def count(opt_state: Any) -> jax.Array:
    """Returns the number of updates that the sparse optimizer in `opt_state` has made.

    Args:
        opt_state: Any state that contains a sparse optimizer's, such as that of a chain, or an
            `nnx.Optimizer`.

    Returns:
        An int32 scalar.
    """
    if states := sparse_states(opt_state):
        return _trees.unbox(states[0].count)
    raise ValueError(
        "This state has no jzch optimizer in it. Pass the result of tx.init or update."
    )


def sparse_states(tree: Any) -> list[SparseState]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, SparseState))
    return [node for node in nodes if isinstance(node, SparseState)]


def wrong_state(caller: str, state: object) -> TypeError:
    return TypeError(
        f"{caller} got {type(state).__name__} as its state. Pass the result of tx.init; to "
        "restore one, give Orbax such a result as the target."
    )
