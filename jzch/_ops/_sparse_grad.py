"""The gradient of a table, and sums of gradients."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jzch._base._contract import Part
from jzch._storage._spec import Spec


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseGrad:
    """The gradient of a Table: vectors keyed by id. Only `jzch.optim` can apply it.

    It is a pytree, so it passes through `jit` and `scan`, but arithmetic on all its leaves raises
    an error, since some are ids. Add gradients with `jzch.accumulate`.
    """

    _parts: tuple[Part, ...]
    # Orders the update after the reads. It is wrapped as a random key, on which arithmetic fails.
    _token: jax.Array
    # False skips the update.
    _live: jax.Array
    # None if the table was not read, and is known only by its arrays.
    _spec: Spec | None = dataclasses.field(metadata={"static": True})
    _features: int = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        entries = sum(getattr(part.batch.low, "size", 0) for part in self._parts)
        return f"SparseGrad(entries={entries:_}, features={self._features})"


def sparse_grad(
    parts: Sequence[Part], token: jax.Array, spec: Spec | None, features: int
) -> SparseGrad:
    return SparseGrad(tuple(parts), token, jnp.array(True), spec and spec.whole, features)


def is_sparse_grad(node: object) -> bool:
    return isinstance(node, SparseGrad)


def token_of(grad: SparseGrad) -> jax.Array:
    return jax.random.key_data(grad._token)


def scaled(grad: SparseGrad, factor: Any) -> SparseGrad:
    parts = tuple(part._replace(values=part.values * factor) for part in grad._parts)
    return dataclasses.replace(grad, _parts=parts)


def check_single(grad: SparseGrad, caller: str) -> SparseGrad:
    if grad._token.ndim:
        raise ValueError(
            f"{caller} got gradients stacked by scan or vmap, with shape {grad._token.shape}. "
            "Sum them with jzch.accumulate first."
        )
    return grad


def accumulate(grads: Any, mean: bool = False) -> Any:
    """Adds gradients, dense and sparse, so that several microbatches make one update.

    Args:
        grads: A list of gradient trees, or one tree stacked by `lax.scan` or `vmap`.
        mean: Whether to divide by their number.
    """
    leaves = jax.tree.leaves(grads, is_leaf=is_sparse_grad)
    stacks = {leaf._token.shape for leaf in leaves if is_sparse_grad(leaf)}
    if len(stacks) > 1:
        raise ValueError(f"These gradients are stacked differently: {sorted(stacks)}.")
    if stacks != {()} and (stacks or not isinstance(grads, list | tuple)):
        if (
            isinstance(grads, list)
            and len(grads) > 1
            and len({*map(jax.tree.structure, grads)}) == 1
        ):
            raise ValueError(
                "This could be a list of stacked gradients, or the stacked gradient of a list. "
                "Call jzch.accumulate on each item, and in the first case on the results too."
            )
        axes = tuple(range(len(stacks.pop()) if stacks else 1))
        return jax.tree.map(lambda g: _unstack(g, axes, mean), grads, is_leaf=is_sparse_grad)
    if not isinstance(grads, list | tuple) or not grads:
        raise TypeError(
            "jzch.accumulate takes a list of gradients, or gradients stacked by scan, but got "
            f"{'one gradient' if leaves else 'none'}."
        )
    return jax.tree.map(lambda *each: _add(each, mean), *grads, is_leaf=is_sparse_grad)


def _add(grads: Sequence[Any], mean: bool) -> Any:
    if not any(map(is_sparse_grad, grads)):
        total = functools.reduce(operator.add, grads)
        return total / len(grads) if mean else total
    sparse = [grad for grad in grads if is_sparse_grad(grad)]
    specs, widths = {g._spec for g in sparse} - {None}, {g._features for g in sparse}
    if len(sparse) < len(grads) or len(specs) > 1 or len(widths) > 1:
        raise ValueError(f"These gradients are not of the same table: {list(grads)}.")
    spec, (features,) = next(iter(specs), None), widths
    parts = tuple(part for grad in grads for part in grad._parts)
    token = merge_tokens([token_of(grad) for grad in grads])
    live = functools.reduce(operator.and_, (grad._live for grad in grads))
    total = SparseGrad(parts, token, live, spec, features)
    return scaled(total, 1 / len(grads)) if mean else total


def _unstack(grad: Any, axes: tuple[int, ...], mean: bool) -> Any:
    if not is_sparse_grad(grad):
        return (jnp.mean if mean else jnp.sum)(grad, axes)
    # Parts may have any leading dimensions, so they stay as they are.
    token = merge_tokens([token_of(grad)])
    total = dataclasses.replace(grad, _token=token, _live=jnp.all(grad._live))
    return scaled(total, 1 / max(grad._live.size, 1)) if mean else total


def merge_tokens(tokens: Sequence[jax.Array]) -> jax.Array:
    """One token, wrapped for a SparseGrad, that comes after all of these."""
    merged = jnp.zeros(2, jnp.uint32)
    for token in tokens:
        merged |= token.max(tuple(range(token.ndim - 1)), initial=0)
    return jax.random.wrap_key_data(merged, impl="threefry2x32")
