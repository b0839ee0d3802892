"""Any optax transformation of one vector, as an optimizer of tables."""

import dataclasses
import functools
import inspect
import itertools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jzch._base._checks import is_key
from jzch._base._contract import Control
from jzch._base._format import MAX_STATE_WORDS
from jzch._base._rules import PerRow
from jzch._grad import _jaxprs
from jzch._inputs._padding import is_tracing
from jzch.optim._row_noise import draws, evaluate_with_seed
from jzch.optim._row_rank import asks_for_rank, asks_for_rows
from jzch.optim._sparse import transformation

_Schedule = Callable[[jax.Array], optax.GradientTransformation]


def per_row(
    tx: optax.GradientTransformation | _Schedule, *, offload: bool = False, shared: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Trains each row as a float32 vector with its own copy of an optax transformation's state.

    A row is updated only in the steps that name its id, with the sum of that id's gradients. So a
    count in `tx`'s state, such as Adam's or a schedule's, counts the row's own updates. A row
    starts from `tx.init` of its vector, also when it gets a new id.

    Each id draws its own random numbers. A transformation that depends on a parameter's rank, such
    as a mask by `ndim`, gets the row as a matrix of shape [1, features].

    Args:
        tx: An optax transformation, such as `optax.lion(1e-3)`. For a schedule in the global step,
            pass a function from the number of updates so far to a transformation:
            `lambda n: optax.lion(schedule(n))`.
        offload: Keeps the rows' state in pinned host memory.
        shared: Lets it take turns on a table with other optimizers that have `shared=True`.

    Examples:
        >>> table = jzch.Table.create(100, 2, init=jzch.init.zeros())
        >>> tx = jzch.optim.per_row(optax.lion(0.25))
        >>> grad = jzch.lookup_grad(table, jzch.ids([7]), [[3, -4]])
        >>> updates, opt_state = tx.update(grad, tx.init(table), table)
        >>> print(jzch.items(optax.apply_updates(table, updates))[1].round(3))
        [[-0.25  0.25]]
    """
    at = _as_schedule(tx)

    form_of = functools.cache(lambda features: _StateForm(at, features, at is tx))

    def rule_for(features: int, program: _Program | None = None) -> PerRow:
        return PerRow.of(form_of(features).digest, form_of(features).words, program)

    def plan(count: jax.Array, features: int, extra: Mapping[str, Any]) -> tuple[PerRow, Control]:
        program, values = _trace(at(count), form_of(features), features, extra)
        return rule_for(features, program), Control(step=count + 1, settings={"values": values})

    return transformation("per_row", rule_for, plan, offload, shared)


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
    """Whether this is an optimizer's constructor, such as `optax.lion`, and not a schedule.

    Called with the step, a constructor would take it for the learning rate.
    """
    home = getattr(getattr(function, "func", function), "__module__", None) or ""
    first = list(inspect.signature(function).parameters)[:1]
    return home.partition(".")[0] in ("optax", "jzch") or first == ["learning_rate"]


def _is_transformation(tx: object) -> bool:
    return hasattr(tx, "init") and hasattr(tx, "update")


@dataclasses.dataclass(frozen=True)
class _Program:
    """The traced update of one row, for use as a `PerRow.apply`.

    Programs compare by `key` alone, and those with equal keys compute the same thing.
    """

    jaxpr: Any = dataclasses.field(compare=False)
    key: object

    def __call__(self, control: Any, *rows: jax.Array) -> Any:
        def one(w: jax.Array, g: jax.Array, words: jax.Array, seed: jax.Array) -> Any:
            # optax gives each parameter its own noise. Two tables may give an id the same seed, so
            # the table's position is appended to the seed.
            seed = jnp.append(seed, control.settings["table"])
            values = control.settings["values"]
            return _jaxprs.evaluate_off_mesh(self.jaxpr, *values, w, g, words, seed)

        return jax.vmap(one)(*rows)


def _trace(
    tx: Any, form: "_StateForm", features: int, extra: Mapping[str, Any]
) -> tuple[_Program, list[Any]]:
    """Traces the update of one row.

    Returns the program and the arrays that `tx` closes over, which are passed in the write's
    settings.
    """

    def update(w: jax.Array, g: jax.Array, words: jax.Array, _seed: jax.Array) -> Any:
        w, g = w.reshape(form.shape), g.reshape(form.shape)
        # The last word is zero until the row's first update.
        state = form.unpack(jnp.where(words[-1] != 0, words, form.pack(tx.init(w))))
        updates, state = optax.with_extra_args_support(tx).update(g, state, w, **extra)
        return optax.apply_updates(w, updates).reshape(features), form.pack(state)

    vector = jax.ShapeDtypeStruct((features,), jnp.float32)
    row = (vector, vector, *(jax.ShapeDtypeStruct((n,), jnp.uint32) for n in (form.words, 3)))
    key = object()
    # A jaxpr remembers its mesh, and this one may run inside a `shard_map`.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, values = _jaxprs.hoisted(jax.make_jaxpr(update)(*row))
        if draws(plain := jaxpr):
            seeded = jax.make_jaxpr(lambda *inputs: evaluate_with_seed(plain, inputs[-1], *inputs))
            jaxpr = seeded(*map(_off_mesh, values), *row)
    # Eager steps use the program's text as the key, or each of them would compile again.
    if not is_tracing():
        run = jax.jit(functools.partial(_jaxprs.evaluate_off_mesh, jaxpr))
        key = run.lower(*values, *row).as_text()
    return _Program(jaxpr, key), values


def _off_mesh(array: Any) -> jax.ShapeDtypeStruct:
    """An array's type, without its mesh."""
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


class _StateForm:
    """The layout of one row's optax state in uint32 words. It raises if the state is unsuitable.

    Attributes:
        shape: The shape in which the transformation gets a row.
        digest: A hash of the names, shapes and dtypes of the state's leaves.
    """

    def __init__(self, at: _Schedule, features: int, scheduled: bool) -> None:
        def step(w: jax.Array) -> tuple[Any, Any, Any]:
            if not _is_transformation(tx := at(jnp.zeros((), jnp.int32))):
                raise TypeError(f"the function gave {type(tx).__name__}, not a transformation")
            state = tx.init(w)
            return state, *tx.update(w, state, w)

        self.shape = _row_shape(step, features)
        first, updates, second = _tried(step, self.shape)
        pairs, self._tree = jax.tree.flatten_with_path(first)
        self._leaves = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for _, leaf in pairs]
        if _outline(first) != _outline(second):
            raise _unfit(f"an update changes its state from {first} to {second}")
        if getattr(updates, "shape", None) != self.shape:
            raise _unfit(f"its update of a vector of {features} numbers is {updates}")
        for keys, leaf in pairs:
            if scheduled and jax.tree_util.GetAttrKey("hyperparams") in keys:
                raise _unfit(
                    "inject_hyperparams would hold a row at the settings of its first step"
                )
            if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
                raise _unfit(f"state{jax.tree_util.keystr(keys)} is complex")
        self._sizes = [math.prod(jax.eval_shape(_to_words, leaf).shape) for leaf in self._leaves]
        self.words = sum(self._sizes) + 1
        if self.words > MAX_STATE_WORDS:
            raise _unfit(f"its state takes {self.words:,} words a row, above {MAX_STATE_WORDS:,}")
        self.digest = zlib.crc32(repr([self._described(*pair) for pair in pairs]).encode())

    def _described(self, keys: Any, leaf: Any) -> tuple[str, tuple[int, ...], str]:
        """Describes a leaf for the digest, alike whether the row is a vector or a matrix."""
        shape = leaf.shape
        if shape[-2:] == self.shape:
            shape = (*shape[:-2], shape[-1])
        return jax.tree_util.keystr(keys, simple=True, separator="."), shape, str(leaf.dtype)

    def pack(self, state: Any) -> jax.Array:
        pairs = zip(jax.tree.leaves(state), self._leaves, strict=True)
        cast = (leaf if is_key(like) else jnp.asarray(leaf, like.dtype) for leaf, like in pairs)
        return jnp.concatenate([*(_to_words(leaf).ravel() for leaf in cast), np.ones(1, np.uint32)])

    def unpack(self, words: jax.Array) -> Any:
        ends = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        pairs = zip(ends, self._leaves, strict=True)
        return jax.tree.unflatten(
            self._tree, [_from_words(words[a:b], like) for (a, b), like in pairs]
        )


def _tried(step: Callable[[jax.Array], Any], shape: tuple[int, ...]) -> Any:
    try:
        return jax.eval_shape(step, jax.ShapeDtypeStruct(shape, jnp.float32))
    except Exception as error:
        row = "one vector" if len(shape) == 1 else "a matrix of one row"
        raise _unfit(f"it fails on {row}, with only its gradient: {error}") from error


def _row_shape(step: Callable[[jax.Array], Any], features: int) -> tuple[int, ...]:
    """Returns the shape in which the transformation gets a row.

    That is [1, features], a matrix like a dense embedding, if the rank changes what the
    transformation does. Otherwise it is [features].
    """
    if not asks_for_rank(step, features):
        if asks_for_rows(step, features):
            raise _unfit(
                "it treats one row as a vector, but several as a matrix, as a mask that squeezes "
                "does. Choose by `ndim` alone, or give the table a transformation with no mask"
            )
        return (features,)
    kinds = _node_types(jax.tree.structure(_tried(step, (1, features))[0]))
    # GaLore, SM3 and Muon factor a matrix across its rows, which is meaningless for a single row,
    # so they get a vector. A MaskedState shows that the user masks by rank, except with Muon, which
    # makes masks itself.
    factors = kinds & {"GaLoreState", "ScaleBySM3State"} and "MaskedState" not in kinds
    return (features,) if factors or "MuonState" in kinds else (1, features)


def _node_types(tree: Any) -> set[str]:
    own = {tree.node_data()[0].__name__} if tree.node_data() else set()
    return own.union(*map(_node_types, tree.children()))


def _outline(state: Any) -> Any:
    """Returns what an update must not change in a state: its structure, shapes and dtypes.

    All float dtypes count as one, since optax may keep a moment in bfloat16.
    """
    leaves, tree = jax.tree.flatten(state)
    is_float = functools.partial(jnp.issubdtype, arg2=jnp.floating)
    return tree, [(leaf.shape, is_float(leaf.dtype) or leaf.dtype) for leaf in leaves]


def _carrier(dtype: Any) -> Any:
    """Returns a dtype of at least 32 bits that holds every value of `dtype`."""
    if dtype.itemsize >= 4:
        return dtype
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def _to_words(leaf: jax.Array) -> jax.Array:
    if is_key(leaf):
        return jax.random.key_data(leaf)
    return jax.lax.bitcast_convert_type(leaf.astype(_carrier(leaf.dtype)), jnp.uint32)


def _from_words(words: jax.Array, like: Any) -> jax.Array:
    words = words.reshape(jax.eval_shape(_to_words, like).shape)
    if is_key(like):
        return jax.random.wrap_key_data(words, dtype=like.dtype)
    return jax.lax.bitcast_convert_type(words, _carrier(like.dtype)).astype(like.dtype)


def _unfit(why: str) -> TypeError:
    return TypeError(f"jzch.optim.per_row cannot keep this transformation by row: {why}.")
