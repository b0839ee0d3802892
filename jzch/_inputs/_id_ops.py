"""NumPy-style functions of ids. They return NumPy arrays unless an argument is a JAX array."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _loops, _mesh
from jzch._base._format import MAX_BATCH
from jzch._base._symbols import is_symbolic
from jzch._inputs._bags import Bags, concatenate_bags
from jzch._inputs._id_inputs import ids
from jzch._inputs._ids import Array, Ids, check_ids, leaves_of, namespace
from jzch._inputs._limit import check_count, size_of


def isin(a: Any, b: Any) -> Array:
    """Returns bools of the shape of `a`: whether each id is anywhere in `b`.

    A missing id matches nothing. The function sorts `b`, so its memory is proportional to the sum
    of the two sizes, not to their product.

    Args:
        a, b: `Ids` of any shapes, or whatever `jzch.ids` takes.

    Examples:
        >>> jzch.isin(jzch.ids([1, 2**32 + 1, None]), [1, None])
        array([ True, False, False])
    """
    a, b = _as_ids(a, "jzch.isin"), _as_ids(b, "jzch.isin")
    if namespace(a, b) is np:
        return np.isin(a.to_numpy(), b.to_numpy()[b.present]) & a.present
    return _isin(a, b)


def where(mask: Any, a: Any, b: Any) -> Ids:
    """Returns the id of `a` where `mask` is true, and that of `b` elsewhere, with broadcasting.

    Args:
        mask: Bools, or another array, as for `numpy.where`.
        a, b: `Ids`, or whatever `jzch.ids` takes. None gives missing ids.

    Examples:
        >>> jzch.where([True, False], jzch.ids([7, 8]), None)
        Ids([7, None], shape=(2,))
    """
    a, b = _as_ids(a, "jzch.where"), _as_ids(b, "jzch.where")
    xp = namespace(mask, a, b)
    check_count(size_of(mask))
    mask = xp.asarray(mask)
    check_count(math.prod(jnp.broadcast_shapes(mask.shape, a.shape, b.shape)))
    return jax.tree.map(lambda first, second: xp.where(mask, first, second), a, b)


def concatenate(parts: Sequence[Any], axis: int | None = 0) -> Any:
    """Joins `Ids` along an axis, as `numpy.concatenate` does, or `Bags` one after another.

    Args:
        parts: A sequence of `Ids`, or of whatever `jzch.ids` takes; or a sequence of `Bags` of any
            sizes.
        axis: The axis along which ids are joined. Their shapes must agree on the other axes. For
            `Bags` it must be 0.

    Examples:
        >>> jzch.concatenate([jzch.ids([1]), jzch.ids([2, 3])])
        Ids([1, 2, 3], shape=(3,))
    """
    if not (parts := list(parts)):
        raise ValueError("jzch.concatenate needs at least one part.")
    if any(isinstance(part, Bags) for part in parts):
        if axis != 0:
            raise ValueError(f"jzch.concatenate joins bags along axis 0, not {axis}.")
        return concatenate_bags(parts)
    parts = [_as_ids(part, "jzch.concatenate") for part in parts]
    check_count(sum(part.size for part in parts))
    xp = namespace(parts)
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves, axis=axis), *parts)


def _as_ids(value: Any, caller: str) -> Ids:
    if isinstance(value, Bags):
        raise TypeError(f"{caller} takes ids, not bags. The ids of all the bags are bags.values.")
    return check_ids(ids(value), caller)


@jax.jit
def _isin(a: Ids, b: Ids) -> jax.Array:
    return _mesh.with_auto_axes(_search, jnp.asarray(a.low), a, b)


def _search(a: Ids, b: Ids) -> jax.Array:
    # An appended missing id gives the search an index to end on, even if `b` is empty.
    low, high, present = (jnp.pad(jnp.ravel(leaf), (0, 1)) for leaf in leaves_of(b))
    # A missing id is stored as 0, so it is sorted after a present id 0.
    high, low, missing = jax.lax.sort((high, low, ~present), num_keys=3)

    def is_lower(at: jax.Array) -> jax.Array:
        lower = (high[at] < a.high) | ((high[at] == a.high) & (low[at] < a.low))
        return lower & (at < b.size)

    # The number of steps must be static, so a symbolic size is searched as the largest batch.
    first = _loops.bisect(MAX_BATCH if is_symbolic(b.size) else b.size, is_lower, a.low)
    return Ids(low[first], high[first], ~missing[first]) == a
