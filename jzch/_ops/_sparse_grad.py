"""The gradient of a table, and sums of gradients."""

import dataclasses
import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from jzch._base import _mesh
from jzch._base._array_compat import AdviceMeta, not_an_array
from jzch._base._clock import Time
from jzch._base._contract import Part, Source
from jzch._inputs._padding import elementwise
from jzch._storage._spec import Spec


def _no_key(*_: Any) -> NoReturn:
    raise TypeError(f"This is no random key, but part of a table's gradient. {_ADVICE}.")


_ADVICE = (
    "In place of optax's, use jzch.optim.partition with an optimizer from jzch.optim (or "
    "jzch.optim.per_row), jzch.optim.global_norm, jzch.optim.clip_by_global_norm, "
    "jzch.optim.skip_nonfinite, jzch.optim.scale and jzch.optim.frozen; jzch.value_and_grad with "
    "accumulate=True for MultiSteps; jzch.accumulate to add gradients; and jzch.items to read it. "
    "In a shard_map it needs no psum: pmean the loss"
)


class _Tag(str):
    """The tag of the token's key type, which prints as advice.

    JAX formats the tag into the type's name, which errors show. Orbax saves the string itself, so
    that must name a key type that JAX knows.
    """

    def __format__(self, _: str) -> str:
        return f"part of a jzch.SparseGrad. {_ADVICE}"


# A gradient's token is typed as a random key. Arithmetic on a key fails, with an error that prints
# the name of its type.
_TOKEN: Any = define_prng_impl(
    key_shape=(2,),
    seed=_no_key,
    split=_no_key,
    random_bits=_no_key,
    fold_in=_no_key,
    name="jzch_token",
    tag=_Tag("threefry2x32"),
)


@not_an_array
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseGrad(metaclass=AdviceMeta):
    """The gradient of a Table: vectors keyed by id. Only `jzch.optim` can apply it.

    Multiply or divide it by a scalar, add or subtract another, and read it with `jzch.items`. It is
    a pytree, so it passes through `jit` and `scan`, but arithmetic on all its leaves raises an
    error, since some are ids. It is linear in its float leaves. With all its leaves set to zero, it
    is an empty gradient.
    """

    # The token orders the update after the reads. It is the first leaf, so a map over the leaves
    # fails on it first.
    _token: jax.Array
    _packed: tuple[Part, ...]
    _skipped: jax.Array
    # The spec is None if the loss did not read the table, and only its arrays are known.
    _spec: Spec | None = dataclasses.field(metadata={"static": True})
    _features: int = dataclasses.field(metadata={"static": True})
    # The indices of the stack's frozen tables, for which this gradient does not count as an update.
    _frozen_tables: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    # On a mesh, there is a source for each part.
    _sources: tuple[Source, ...] = dataclasses.field(default=(), metadata={"static": True})

    _ADVICE: ClassVar[str] = _ADVICE

    def __post_init__(self) -> None:
        # A random key allows tests such as `isnan`, unlike arithmetic. Mapping such a test over the
        # leaves builds a SparseGrad with a boolean token.
        if isinstance(self._token, jax.Array) and self._token.dtype == bool:
            raise TypeError(
                "A test of each leaf of a SparseGrad, as in optax.zero_nans or a map of isfinite, "
                "sees neither the sum for an id nor the weights of bags. To zero the NaNs of the "
                f"sums, use jzch.optim.per_row(optax.chain(optax.zero_nans(), ...)). {_ADVICE}."
            )

    @property
    def _parts(self) -> tuple[Part, ...]:
        return tuple(_recoded(part, jnp.float32) for part in self._packed)

    def __mul__(self, factor: Any) -> "SparseGrad":
        return _map_values(self, operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "SparseGrad":
        return _map_values(self, operator.truediv, divisor)

    def __neg__(self) -> "SparseGrad":
        return self * -1

    def __add__(self, other: Any) -> "SparseGrad":
        if isinstance(other, int) and other == 0:  # Python's `sum` starts from 0.
            return self
        if not is_sparse_grad(other):
            raise TypeError(f"Only a SparseGrad can be added to a SparseGrad. {_ADVICE}.")
        return _add([check_single(self, "+"), check_single(other, "+")], False)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "SparseGrad":
        return self + -other

    def __repr__(self) -> str:
        entries = sum(getattr(part.batch.low, "size", 0) for part in self._packed)
        return f"SparseGrad(entries={entries:_}, features={self._features})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TimedGrad(SparseGrad):
    """A SparseGrad that carries the time of its update.

    It is a separate class because checkpoints store a gradient's fields, even those that are None.
    """

    _now: jax.Array
    _now_is_invalid: jax.Array


def time_of(grad: SparseGrad) -> Time | None:
    return Time(grad._now, grad._now_is_invalid) if isinstance(grad, TimedGrad) else None


def at_latest(grad: SparseGrad, times: Sequence[Time | None]) -> SparseGrad:
    """Returns the gradient with the latest of these times, if any. Each may be stacked."""
    if not (given := [time for time in times if time is not None]):
        return grad
    now = functools.reduce(jnp.maximum, (jnp.max(time.value, initial=0) for time in given))
    invalid = functools.reduce(operator.or_, (jnp.any(time.invalid) for time in given))
    fields = (getattr(grad, field.name) for field in dataclasses.fields(SparseGrad))
    return TimedGrad(*fields, _now=now, _now_is_invalid=invalid)


def sparse_grad(
    parts: Sequence[Part],
    token: jax.Array,
    spec: Spec | None,
    features: int,
    sources: Sequence[Source | None] = (),
) -> SparseGrad:
    packed, known = _pack(parts), _all_or_none(sources)
    return SparseGrad(token, packed, jnp.array(False), spec and spec.as_stack, features, (), known)


def _all_or_none(sources: Sequence[Source | None]) -> tuple[Source, ...]:
    return tuple(each or Source() for each in sources) if any(sources) else ()


def with_parts(grad: SparseGrad, parts: Sequence[Part]) -> SparseGrad:
    return dataclasses.replace(grad, _packed=_pack(parts))


def skipped_unless(grad: SparseGrad, condition: jax.Array) -> SparseGrad:
    return dataclasses.replace(grad, _skipped=grad._skipped | ~condition)


def summed_over_replicas(grad: SparseGrad, weights: jax.Array) -> SparseGrad:
    """Sums the gradient of a table that is replicated in a caller's `shard_map`.

    JAX does the same for a replicated dense parameter.
    """
    gather = functools.partial(_mesh.gathered, like=weights)
    if _mesh.varying(time_of(grad)) - _mesh.varying(weights):
        grad = at_latest(grad, [gather(time_of(grad))])
    if not _mesh.varying(grad._packed, token_of(grad), grad._skipped) - _mesh.varying(weights):
        return grad
    token = merge_tokens([gather(token_of(grad))])
    packed, skipped = tuple(map(gather, grad._packed)), gather(grad._skipped).any()
    return dataclasses.replace(grad, _packed=packed, _token=token, _skipped=skipped)


def is_sparse_grad(node: object) -> bool:
    return isinstance(node, SparseGrad)


def token_of(grad: SparseGrad) -> jax.Array:
    return jax.random.key_data(grad._token)


def _pack(parts: Sequence[Part]) -> tuple[Part, ...]:
    return tuple(_recoded(part, jnp.uint32) for part in parts)


def _recoded(part: Part, scales: Any) -> Part:
    """Packs a part if `scales` is uint32, and unpacks it if `scales` is float32.

    A packed part has its table ids inverted, so that zero means a missing id. Its bags' weights are
    integer bits, so that the gradient is linear in its float leaves.
    """
    if (part.batch.low.dtype, part.batch.table_ids.dtype) != (jnp.uint32, jnp.int32):
        raise TypeError(f"This gradient's ids were changed by a map over its leaves. {_ADVICE}.")
    batch = part.batch._replace(table_ids=elementwise(operator.invert, part.batch.table_ids))
    if batch.scales is not None:
        batch = batch._replace(scales=elementwise(lambda bits: bits.view(scales), batch.scales))
    values = part.values if part.values.dtype == jnp.float32 else part.values.astype(jnp.float32)
    return part._replace(values=values, batch=batch)


def _map_values(grad: SparseGrad, function: Callable[[Any, Any], Any], scalar: Any) -> SparseGrad:
    is_number = isinstance(scalar, numbers.Real) or getattr(scalar, "shape", None) == ()
    if not is_number or jnp.iscomplexobj(scalar):
        raise TypeError(f"A SparseGrad is scaled by one real number, not by {scalar!r}. {_ADVICE}.")
    scalar = jnp.asarray(scalar, jnp.float32)
    parts = (
        p._replace(values=function(p.values.astype(jnp.float32), scalar)) for p in grad._packed
    )
    return dataclasses.replace(grad, _packed=tuple(parts))


def check_single(grad: SparseGrad, caller: str) -> SparseGrad:
    if grad._token.ndim:
        raise ValueError(
            f"{caller} got gradients stacked by scan or vmap, with shape {grad._token.shape}. "
            "For microbatches use jzch.value_and_grad with accumulate=True, or else sum them with "
            "jzch.accumulate first."
        )
    return grad


def accumulate(grads: Any, mean: bool = False) -> Any:
    """Adds gradients, dense and sparse, so that they make one update.

    For microbatches, use `jzch.value_and_grad` with `accumulate=True`, which does not keep each
    one's dense gradients.

    If gradients have times from `jzch.optim.with_time`, their sum has the latest.

    Args:
        grads: A list of gradient trees, or one tree stacked by `lax.scan` or `vmap`.
        mean: Whether to divide by their number.

    Returns:
        One gradient tree, with the structure and the dense shapes of a single microbatch's.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> grads = [jzch.lookup_grad(table, jzch.ids([7]), [g]) for g in ([1, 2], [3, 4])]
        >>> jzch.items(jzch.accumulate(grads, mean=True))
        (array([7], dtype=uint64), array([[2., 3.]], dtype=float32))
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
    parts = tuple(part for grad in grads for part in grad._packed)
    token = merge_tokens([token_of(grad) for grad in grads])
    skipped = functools.reduce(operator.or_, (grad._skipped for grad in grads))
    sources = [each for grad in grads for each in grad._sources or [None] * len(grad._packed)]
    total = SparseGrad(token, parts, skipped, spec, features, (), _all_or_none(sources))
    total = at_latest(total, [*map(time_of, grads)])
    return total * (1 / len(grads)) if mean else total


def _unstack(grad: Any, axes: tuple[int, ...], mean: bool) -> Any:
    if not is_sparse_grad(grad):
        return (jnp.mean if mean else jnp.sum)(grad, axes)
    total = sum_of_stack(*stackable(grad))
    return total * (1 / max(grad._skipped.size, 1)) if mean else total


def stackable(grad: SparseGrad) -> tuple[SparseGrad, jax.Array]:
    """Takes a gradient's token out, as plain words. With `jax_scan3`, a scan cannot stack keys."""
    return dataclasses.replace(grad, _token=None), token_of(grad)  # type: ignore[arg-type]


def sum_of_stack(grad: SparseGrad, tokens: jax.Array) -> SparseGrad:
    """Returns the sum of the gradients whose `stackable` forms were stacked."""
    # Parts may have any leading dimensions, so they stay as they are.
    token = merge_tokens([tokens])
    total = dataclasses.replace(grad, _token=token, _skipped=jnp.any(grad._skipped))
    return at_latest(total, [time_of(grad)])


def merge_tokens(tokens: Sequence[jax.Array]) -> jax.Array:
    """Returns one token that depends on all of these, wrapped as a key for a SparseGrad."""
    merged = jnp.zeros(2, jnp.uint32)
    for token in tokens:
        merged |= token.max(tuple(range(token.ndim - 1)), initial=0)
    return jax.random.wrap_key_data(merged, impl=_TOKEN)
