"""Averages a gradient over stacked microbatches.

Dense gradients are summed as they come, so they take the same memory for any number of
microbatches. Sparse ones are stacked, since each microbatch has its own ids.
"""

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _trees
from jzch._base import _mesh
from jzch._base._array_compat import standard_promotion
from jzch._grad._microbatches import Microbatches
from jzch._inputs._padding import is_tracing
from jzch._ops._sparse_grad import is_sparse_grad, stackable, sum_of_stack

# `step(state, args, kwargs)` returns ((loss, aux), grads, new state) for one microbatch.
Step = Callable[[list[Any], Any, Any], tuple[tuple[Any, Any], Any, list[Any]]]


def mean_over(
    microbatches: Microbatches, step: Step, params: Any, state: Sequence[Any] = ()
) -> tuple[tuple[Any, Any], Any, list[Any]]:
    """Runs `step` on each microbatch in turn, and returns ((loss, aux), grads, last state).

    The loss and the gradients are means, and aux is stacked. `params` is what `step`
    differentiates, and `state` has the arrays that one microbatch hands to the next. Those that
    no step changes come back as the same objects.
    """
    flat, count = _trees.flatten(params), microbatches.count
    dense = [flat.nodes[i] for i in _trees.dense_positions(flat)]
    aux_form = grads_form = Form(None)
    changed: set[int] = set()

    def body(carry: tuple[list[Any], list[Any]], stacked: list[Any]) -> tuple[Any, Any]:
        nonlocal aux_form, grads_form
        sums, old = carry
        (loss, aux), grads, new = step(old, *microbatches.arguments(stacked))
        changed.update(i for i in range(len(old)) if new[i] is not old[i])
        if _trees.table_nodes(aux):
            raise TypeError(
                "With accumulate=True, aux is stacked, so it cannot hold a table. Return only "
                "what the loss computed."
            )
        aux_form, grads_form = Form(aux, _is_stackable), Form(grads)
        sums = [_plus(*pair) for pair in zip(sums, grads_form.arrays, strict=True)]
        sparse = [stackable(grad / count) for grad in grads_form.others]
        return (sums, new), (loss, aux_form.arrays, sparse)

    zeros = [jnp.zeros_like(each, _wide(each)) for each in dense]
    scan = _scan if is_tracing() else _loop
    (sums, last), (losses, aux, sparse) = scan(body, (zeros, list(state)), microbatches)
    means = [_mean(total, count, like) for total, like in zip(sums, dense, strict=True)]
    loss = _mean(losses.sum(dtype=_wide(losses)), count, losses)
    grads = grads_form.filled(means, (sum_of_stack(*each) for each in sparse))
    last = [last[i] if i in changed else array for i, array in enumerate(state)]
    return (loss, aux_form.filled(aux)), grads, last


class Form:
    """A tree, taken apart into its structure, its arrays and its other leaves."""

    def __init__(self, tree: Any, is_array: Callable[[Any], bool] = _trees.is_array) -> None:
        self.tree: Any
        leaves, self.tree = jax.tree.flatten(tree, is_sparse_grad)
        self._are_arrays = [*map(is_array, leaves)]
        self.arrays = [leaf for leaf in leaves if is_array(leaf)]
        self.others = [leaf for leaf in leaves if not is_array(leaf)]

    def filled(self, arrays: Iterable[Any], others: Iterable[Any] | None = None) -> Any:
        """Returns the tree with these arrays, and with these other leaves or its own."""
        sources = iter(self.others if others is None else others), iter(arrays)
        return self.tree.unflatten(next(sources[is_array]) for is_array in self._are_arrays)


def _is_stackable(leaf: Any) -> bool:
    return _trees.is_array(leaf) or is_sparse_grad(leaf) or isinstance(leaf, numbers.Number)


def _wide(like: Any) -> Any:
    """Returns the dtype to sum in. In bfloat16, a sum would lose all its later terms."""
    dtype = jnp.result_type(like)
    return dtype if dtype.itemsize >= 4 else jnp.float32


def _plus(total: jax.Array, grad: jax.Array) -> jax.Array:
    return total + grad.astype(total.dtype)


@standard_promotion()
def _mean(total: jax.Array, count: int, like: Any) -> jax.Array:
    return (total / count).astype(jnp.result_type(like))


def _scan(body: Any, carry: Any, microbatches: Microbatches) -> tuple[Any, Any]:
    if carry[1] and jax.sharding.get_abstract_mesh().manual_axes:
        carry = _settled(body, carry, [each[0] for each in microbatches.stacked])
    return jax.lax.scan(body, carry, microbatches.stacked)


def _settled(body: Any, carry: Any, first: list[Any]) -> Any:
    """Casts the carry to vary over the `shard_map` axes that it will, as a scan requires.

    BatchNorm's statistics, for one, may start out the same on every device and then differ.
    """
    while True:
        leaves, tree = jax.tree.flatten(carry)
        after = jax.eval_shape(lambda carry: body(carry, first)[0], carry)
        axes = [*map(_mesh.varying, jax.tree.leaves(after))]
        if all(more <= _mesh.varying(leaf) for leaf, more in zip(leaves, axes, strict=True)):
            return carry
        carry = jax.tree.unflatten(tree, map(_mesh.vary, leaves, axes))


def _loop(body: Any, carry: Any, microbatches: Microbatches) -> tuple[Any, Any]:
    """Does what `_scan` does, outside `jit`, where a scan would be compiled at every call."""
    outputs = []
    for i in range(microbatches.count):
        carry, output = body(carry, [each[i] for each in microbatches.stacked])
        outputs.append(output)
    return carry, jax.tree.map(_stack, *outputs)


def _stack(*items: Any) -> Any:
    """Stacks NumPy's arrays on the host, since a device would cut 64 bits to 32."""
    on_host = all(isinstance(item, np.ndarray | np.generic) for item in items)
    return np.stack(items) if on_host else jnp.stack(items)
