"""Any optax transformation of one vector, as an optimizer of tables."""

import functools
import inspect
import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jzch._base._contract import Control
from jzch._base._format import MAX_STATE_WORDS
from jzch._base._rules import PerRow
from jzch.optim._sparse import transformation

_Schedule = Callable[[jax.Array], optax.GradientTransformation]


def per_row(
    tx: optax.GradientTransformation | _Schedule, *, offload: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Trains each row as a float32 vector with its own copy of an optax transformation's state.

    A row is updated only in the steps that name its id, with the sum of that id's gradients. So a
    count in `tx`'s state, such as Adam's or a schedule's, counts the row's own updates. A row
    starts from `tx.init` of its vector, also when it gets a new id.

    Args:
        tx: Such as `optax.lion(1e-3)`. For a schedule in the global step, a function from the
            number of updates so far to a transformation: `lambda n: optax.lion(schedule(n))`.
        offload: Keeps the rows' state in pinned host memory.
    """
    at = _as_schedule(tx)

    @functools.cache
    def rule_for(features: int) -> PerRow:
        form = _StateForm(at, features)
        return PerRow.of(form.digest, form.words, functools.partial(_apply, at, form))

    return transformation("per_row", rule_for, lambda count: Control(step=count + 1), offload)


def _as_schedule(tx: Any) -> _Schedule:
    if _is_transformation(tx):
        return lambda _: tx
    if callable(tx) and not _makes_an_optimizer(tx):
        return tx
    raise TypeError(
        "jzch.optim.per_row takes an optax transformation, such as optax.lion(1e-3), or a function "
        f"from the step to one, such as lambda n: optax.lion(schedule(n)); but got {tx!r}."
    )


def _makes_an_optimizer(function: Any) -> bool:
    """Given the step, `optax.lion` would take it for the learning rate."""
    home = getattr(getattr(function, "func", function), "__module__", None) or ""
    first = list(inspect.signature(function).parameters)[:1]
    return home.startswith(("optax.", "jzch.")) or first == ["learning_rate"]


def _is_transformation(tx: object) -> bool:
    return hasattr(tx, "init") and hasattr(tx, "update")


def _apply(
    at: _Schedule,
    form: "_StateForm",
    control: Control,
    w: jax.Array,
    g: jax.Array,
    words: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    tx = at(control.step - 1)
    # The last word is zero until the row's first update.
    words = jnp.where(words[:, -1:] != 0, words, jax.vmap(lambda w: form.pack(tx.init(w)))(w))

    def update(w: jax.Array, g: jax.Array, words: jax.Array) -> tuple[jax.Array, jax.Array]:
        updates, state = tx.update(g, form.unpack(words), w)
        return optax.apply_updates(w, updates), form.pack(state)

    return jax.vmap(update)(w, g, words)


class _StateForm:
    """How the state of one vector is laid out in words. Making one checks that it can be.

    Attributes:
        digest: Of its leaves' names, shapes and types.
    """

    def __init__(self, at: _Schedule, features: int) -> None:
        def step(count: jax.Array, w: jax.Array) -> tuple[Any, Any, Any]:
            if not _is_transformation(tx := at(count)):
                raise TypeError(f"the function gave {type(tx).__name__}, not a transformation")
            state = tx.init(w)
            return state, *tx.update(w, state, w)

        vector = jax.ShapeDtypeStruct((features,), jnp.float32)
        try:
            first, updates, second = jax.eval_shape(
                step, jax.ShapeDtypeStruct((), jnp.int32), vector
            )
        except Exception as error:
            raise _unfit(f"it fails on one vector, with only its gradient: {error}") from error
        pairs, self._tree = jax.tree.flatten_with_path(first)
        self._leaves = [leaf for _, leaf in pairs]
        if _outline(first) != _outline(second):
            raise _unfit(f"an update changes its state from {first} to {second}")
        if getattr(updates, "shape", None) != vector.shape:
            raise _unfit(f"its update of a vector of {features} numbers is {updates}")
        for keys, leaf in pairs:
            if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
                raise _unfit(f"state{jax.tree_util.keystr(keys)} is complex")
        self._sizes = [math.prod(jax.eval_shape(_to_words, leaf).shape) for leaf in self._leaves]
        self.words = sum(self._sizes) + 1
        if self.words > MAX_STATE_WORDS:
            raise _unfit(f"its state takes {self.words:,} words a row, above {MAX_STATE_WORDS:,}")
        described = [
            (jax.tree_util.keystr(keys, simple=True, separator="."), leaf.shape, str(leaf.dtype))
            for keys, leaf in pairs
        ]
        self.digest = zlib.crc32(repr(described).encode())

    def pack(self, state: Any) -> jax.Array:
        pairs = zip(jax.tree.leaves(state), self._leaves, strict=True)
        cast = (leaf if _is_key(like) else jnp.asarray(leaf, like.dtype) for leaf, like in pairs)
        return jnp.concatenate([*(_to_words(leaf).ravel() for leaf in cast), np.ones(1, np.uint32)])

    def unpack(self, words: jax.Array) -> Any:
        ends = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        pairs = zip(ends, self._leaves, strict=True)
        return jax.tree.unflatten(
            self._tree, [_from_words(words[a:b], like) for (a, b), like in pairs]
        )


def _outline(state: Any) -> Any:
    """A float may change its precision, as it does where optax keeps a moment in bfloat16."""
    leaves, tree = jax.tree.flatten(state)
    is_float = functools.partial(jnp.issubdtype, arg2=jnp.floating)
    return tree, [(leaf.shape, is_float(leaf.dtype) or leaf.dtype) for leaf in leaves]


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _carrier(dtype: Any) -> Any:
    """A type of whole words that holds every value of this one."""
    if dtype.itemsize >= 4:
        return dtype
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def _to_words(leaf: jax.Array) -> jax.Array:
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    return jax.lax.bitcast_convert_type(leaf.astype(_carrier(leaf.dtype)), jnp.uint32)


def _from_words(words: jax.Array, like: Any) -> jax.Array:
    words = words.reshape(jax.eval_shape(_to_words, like).shape)
    if _is_key(like):
        return jax.random.wrap_key_data(words, dtype=like.dtype)
    return jax.lax.bitcast_convert_type(words, _carrier(like.dtype)).astype(like.dtype)


def _unfit(why: str) -> TypeError:
    return TypeError(f"jzch.optim.per_row cannot keep this transformation by row: {why}.")
