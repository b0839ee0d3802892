"""Flax NNX modules that hold a table, and a `value_and_grad` for models that contain them."""

import functools
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import treescope
from jax.typing import DTypeLike

from jzch import _pickling, _trees
from jzch._base import _checks
from jzch._base._contract import ARRAYS
from jzch._grad import _autodiff
from jzch._grad._accumulate import Form, mean_over
from jzch._grad._microbatches import Microbatches
from jzch._inputs import _batch
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch
from jzch._inputs._ids import Ids
from jzch._ops import _lookup
from jzch._ops._collection import Collection
from jzch._ops._sparse_grad import is_sparse_grad
from jzch._storage import _config, _table, _version_stamps
from jzch._storage._cache_mark import is_mark
from jzch._storage._config import Feature, TableConfig
from jzch._storage._frozen import FrozenTable
from jzch._storage._policies import Admission, Eviction, Init
from jzch._storage._readable import Readable, check_readable
from jzch._storage._table import Table

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        f"jzch.nnx needs flax.nnx, which cannot be imported with jax {jax.__version__}: {error}. "
        'Upgrade flax, or use an older jax: flax 0.12.12 needs `pip install "jax<0.12.2"`. '
        "jzch.linen and the rest of jzch do not need NNX."
    ) from error

__all__ = ["Embed", "EmbedBag", "EmbedCollection", "value_and_grad"]


# Maps the `id` of a weights array to the module that last returned it or was assigned it. This is
# how an assignment notices that the table belongs to another module.
_HOLDERS: "weakref.WeakValueDictionary[int, _Arrays]" = weakref.WeakValueDictionary()


class _Layout(nnx.Param[jax.Array]):
    """The Param for a table's `layout` array. It refuses floats, to catch an averaged table.

    Averaging usually corrupts the layout's magic number, which jzch detects. With x64 on, the magic
    number survives, but the average is assigned here as floats before it is cast back to integers.
    """

    def set_value(self, value: Any, **options: Any) -> None:
        if hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(
                "A table cannot be averaged or cast, as by nnx.EMA, since that ruins its ids. "
                "Leave it out with `only`; jzch.items and jzch.insert can average its vectors."
            )
        super().set_value(value, **options)


class _Arrays(nnx.Module):
    """Holds a table as one Param for each of its arrays. jzch/_trees/_nodes.py says why."""

    weights: nnx.Param[jax.Array]

    def __init__(self, table: Readable) -> None:
        self.put(table)

    def get(self) -> Readable:
        return _trees.as_readable({name: getattr(self, name) for name in ARRAYS}, "jzch.nnx")

    def hand_out(self) -> Any:
        """Returns the table, and records its holder in case it is assigned to another module."""
        table = self.get()
        _HOLDERS[id(self.weights.get_value())] = self
        return table

    def assign(self, table: Readable, depth: int) -> None:
        """Replaces the table. `depth` is the `stacklevel` that points a warning at user code."""
        if isinstance(table, FrozenTable):  # It is never trained, so it can be shared.
            self.put(check_readable(table, "Setting a module's table"))
            return
        table = _table.check_table(table, "Setting a module's table")
        if is_mark(table.sketch):
            _version_stamps.check_not_behind(table, self.get(), "This table")
        self.keep(self.unshared(table, depth + 1))

    def unshared(self, table: Table, depth: int) -> Table:
        """Returns the table, or warns and returns a copy if another module holds it."""
        holder = _HOLDERS.get(id(table.weights), self)
        if holder._holds(table) and not self._holds(table):
            warnings.warn(
                "This copies another module's table, and the two will train apart. To share one, "
                "use one module in both places; jzch.lookup(module.table, bags, combiner=...) "
                "pools from any. To copy with no warning, assign jax.tree.map(jnp.copy, table).",
                stacklevel=depth,
            )
            if _checks.is_concrete(table):  # A step cannot donate one buffer twice.
                table = jax.tree.map(jnp.copy, table)
        return table

    def keep(self, table: Table) -> None:
        self.put(table)
        _HOLDERS[id(table.weights)] = self

    def _holds(self, table: Table) -> bool:
        return self.weights.get_value() is table.weights

    def __nnx_repr__(self) -> Iterator[Any]:
        yield nnx.reprlib.Object(type="", start=self._summary(), end="")

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        return treescope.rendering_parts.build_one_line_tree_node(self._summary(), path)

    def _summary(self) -> str:
        values = {name: getattr(self, name).get_value() for name in ARRAYS}
        return repr(_trees.from_names(getattr(self.weights, _trees.SPEC_KEY), values))

    def put(self, table: Readable) -> None:
        for name, array in _trees.by_name(table).items():
            held = getattr(self, name, None)
            if held is not None and getattr(held, _trees.SPEC_KEY) == table._spec:
                held.set_value(array)
            else:
                kind = _Layout if name == "layout" else nnx.Param
                setattr(self, name, kind(array, **_trees.metadata_of(table._spec)))


class Embed(nnx.Module):
    """Maps ids to vectors, like `nnx.Embed` with 2**64 rows.

    An id that has not been trained reads its initial vector, so there is no train or eval mode.
    Differentiate with `jzch.nnx.value_and_grad`, and train with `jzch.optim.partition`.

    Args:
        capacity: How many distinct ids it holds before it evicts or drops any.
        features: The width of a vector.
        dtype: The dtype of the output. The default is `param_dtype`.
        param_dtype: The dtype of the table: float32 or bfloat16.
        embedding_init: The initial vectors, as for `init` in `jzch.Table.create`.
        eviction, admission, sharding, segments, memory: As in `jzch.Table.create`.
        rngs: Its `params` stream seeds the table.

    Examples:
        >>> embed = jzch.nnx.Embed(100, 2, rngs=nnx.Rngs(0))
        >>> embed(jzch.ids([["a", "b", "c"]])).shape
        (1, 3, 2)
        >>> embed.table = jzch.insert(embed.table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> print(embed(jzch.ids([8, None])))
        [[3. 4.]
         [0. 0.]]
    """

    def __init__(
        self,
        capacity: int,
        features: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Init = _config.DEFAULT_INIT,
        eviction: Eviction | None = _config.DEFAULT_EVICTION,
        admission: Admission | None = None,
        sharding: jax.sharding.NamedSharding | None = None,
        segments: int | None = None,
        memory: str = "device",
        rngs: nnx.Rngs,
    ) -> None:
        self.dtype = dtype
        self.arrays = _Arrays(
            Table.create(
                capacity,
                features,
                param_dtype,
                embedding_init,
                rngs.params(),
                eviction,
                sharding,
                segments,
                admission=admission,
                memory=memory,
            )
        )

    @property
    def table(self) -> Table:
        """The table, for `jzch.stats`, `jzch.items` and the like. Assign to replace it.

        Assigning another module's table copies it, with a warning. To share a table, share its
        module. If you take a tiered table out to change it, assign it back before the next `fetch`.
        """
        return self.arrays.hand_out()

    @table.setter
    def table(self, table: Table) -> None:
        self.arrays.assign(table, 4)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "table":  # NNX would record it as an attribute that holds data.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def capacity(self) -> int:
        """The capacity of the module's table."""
        return self.table.capacity

    @property
    def features(self) -> int:
        """The width of a vector."""
        return self.table.features

    def __call__(
        self, ids: Ids | Bags, *, unseen: str = "init", pooled: bool = True, touch: bool = True
    ) -> jax.Array:
        """Returns a vector for each id, `[*ids.shape, features]`.

        Args:
            ids: The result of `jzch.ids`, of any shape, or of `jzch.bags`.
            pooled: Bags need False, and give `[entries, features]`. `EmbedBag` pools them.
            unseen, touch: As in `jzch.lookup`.
        """
        _batch.refuse_bags(ids, pooled)
        return _lookup.lookup(
            self.arrays.get(), ids, unseen, self.dtype, pooled=pooled, touch=touch
        )


class EmbedBag(Embed):
    """An `Embed` that maps each bag of ids to one pooled vector.

    Args:
        capacity, features, rngs: As in `jzch.nnx.Embed`.
        combiner: "sum", "mean" or "sqrtn".
        **options: The other arguments of `jzch.nnx.Embed`.

    Examples:
        >>> embed = jzch.nnx.EmbedBag(100, 2, "mean", rngs=nnx.Rngs(0))
        >>> embed.table = jzch.insert(embed.table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> print(embed(jzch.bags([[7, 8], []])))
        [[2. 3.]
         [0. 0.]]
    """

    def __init__(
        self, capacity: int, features: int, combiner: str = "sum", *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        self.combiner = _checks.choice("combiner", combiner, _batch.COMBINERS)
        super().__init__(capacity, features, rngs=rngs, **options)

    def __call__(
        self, ids: Ids | Bags, *, unseen: str = "init", pooled: bool = True, touch: bool = True
    ) -> jax.Array:
        """Returns a pooled vector for each bag, `[bags, features]`.

        Args:
            ids: The result of `jzch.bags`, or `Ids` of shape [..., length], which are pooled over
                their last axis to give [..., features].
            pooled: With False, the combiner is not applied, and each entry gets its own vector.
            unseen, touch: As in `jzch.lookup`.
        """
        table, combiner = self.arrays.get(), self.combiner if pooled else None
        return _lookup.lookup(
            table, ids, unseen, self.dtype, combiner=combiner, pooled=pooled, touch=touch
        )


class EmbedCollection(nnx.Module):
    """Named tables that map a dict of features to a dict of vectors.

    It holds a `jzch.Collection` and its parameters.

    Args:
        tables, features, sharding, devices_per_host: As in `jzch.Collection`.
        dtype: The dtype of the outputs. By default each output has the dtype of its table.
        rngs: Its `params` stream seeds the tables.

    Examples:
        >>> tables = {"item": jzch.TableConfig(100, 2)}
        >>> features = {"target": "item", "history": jzch.Feature("item", "mean")}
        >>> embed = jzch.nnx.EmbedCollection(tables, features, rngs=nnx.Rngs(0))
        >>> table = jzch.insert(embed.table("item"), jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> embed.set_table("item", table)
        >>> vectors = embed({"target": jzch.ids([8]), "history": jzch.bags([[7, 8]])})
        >>> print(vectors["target"], vectors["history"])
        [[3. 4.]] [[2. 3.]]
    """

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, Feature | str] | None = None,
        *,
        dtype: DTypeLike | None = None,
        sharding: jax.sharding.NamedSharding | None = None,
        devices_per_host: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.dtype = dtype
        collection = Collection(
            tables, features, sharding=sharding, devices_per_host=devices_per_host
        )
        self._plan = collection._without_mesh()  # Pickles and served files have this name.
        stacks = collection.init(rngs.params())
        self.stacks = nnx.Dict({key: _Arrays(stack) for key, stack in stacks.items()})

    def _params(self) -> dict[str, Readable]:
        return {key: arrays.get() for key, arrays in self.stacks.items()}

    def __call__(
        self,
        inputs: FeatureBatch | Mapping[str, Ids | Bags],
        *,
        unseen: str = "init",
        touch: bool = True,
        concatenate: bool = False,
    ) -> Any:
        """Returns a dict with each given feature's vectors, shaped as by `jzch.lookup`.

        Args:
            inputs: A `jzch.batch`, or a dict of `Ids` or `Bags`, with any of the features.
            unseen, touch: As in `jzch.lookup`.
            concatenate: Return one array, [examples, sum of widths], with the given features in the
                order in which they were declared.
        """
        options: dict[str, Any] = {"unseen": unseen, "touch": touch, "concatenate": concatenate}
        return self._plan.lookup(self._params(), inputs, dtype=self.dtype, **options)

    def table(self, name: str) -> Table:
        """Returns the table `name`, for `jzch.stats` and the like. It shares its stack's arrays."""
        key = self._plan._stack_of(name)
        return self._plan.table({key: self.stacks[key].hand_out()}, name)

    def set_table(self, name: str, table: Table) -> None:
        """Replaces the table called `name` with `table`, as `jzch.Collection.with_table` does.

        `table` must derive from `self.table(name)`, through `jzch.insert` or a similar function.
        """
        key = self._plan._stack_of(name)
        arrays = self.stacks[key]
        table = arrays.unshared(_table.check_table(table, "A collection"), 3)
        arrays.keep(self._plan.with_table({key: arrays.get()}, name, table)[key])

    def summary(self, batch: FeatureBatch | Mapping[str, Ids | Bags] | None = None) -> str:
        """Returns text with each table's shards, and each device's bytes, ids and traffic.

        Args:
            batch: As in `jzch.Collection.summary`.
        """
        return self._plan.summary(batch, params=self._params(), dtype=self.dtype)


def value_and_grad(
    loss_fn: Callable[..., Any],
    has_aux: bool = False,
    *,
    wrt: Any = nnx.Param,
    accumulate: bool = False,
) -> Callable[..., Any]:
    """Like `nnx.value_and_grad`, for a model that holds tables.

    Changes that the loss makes to other state, such as BatchNorm's statistics and Dropout's
    random streams, reach the caller's objects as usual.

    Args:
        loss_fn: `loss_fn(model, *args, **kwargs)` returns a scalar, or (scalar, aux).
        has_aux: Whether `loss_fn` returns aux too.
        wrt: An NNX filter for what to differentiate. Give `nnx.Optimizer` the same one.
        accumulate: Whether the other arguments are stacked microbatches, as in
            `jzch.value_and_grad`. Modules, `nnx.Rngs` and variables among them are not stacked.
            Their state, and the model's, goes from each microbatch to the next, as in a loop.

    Returns:
        A function of the same arguments, which returns (loss, grads) or ((loss, aux), grads).

    Examples:
        >>> model = jzch.nnx.Embed(100, 2, embedding_init=jzch.init.zeros(), rngs=nnx.Rngs(0))
        >>> tx = jzch.optim.partition(jzch.optim.sgd(0.5))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> @nnx.jit(donate_argnums=(0, 1))
        ... def step(model, optimizer, ids):
        ...     loss, grads = jzch.nnx.value_and_grad(lambda model: model(ids).sum())(model)
        ...     optimizer.update(model, grads)
        ...     return loss
        >>> [float(step(model, optimizer, jzch.ids([7]))) for _ in range(3)]
        [0.0, -1.0, -2.0]
    """
    _autodiff.check_has_aux(has_aux)
    if _checks.flag("accumulate", accumulate):
        return _accumulated(loss_fn, has_aux, wrt)

    @functools.wraps(loss_fn)
    def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        others = {i: leaf for i, leaf in enumerate(leaves) if _is_stateful(leaf)}
        matches = nnx.filterlib.to_predicate(wrt)

        def trained(path: tuple[Any, ...], value: Any) -> bool:
            return path[0] == 0 and matches(path[1:], value)

        graph, params, *rest = nnx.split((model, others), trained, ...)
        jax.tree.map(_table.refuse_mutable, (params, rest))

        def pure_loss(params: Any) -> tuple[Any, Any]:
            inner, inner_others = nnx.merge(graph, params, *rest, copy=True)
            args, kwargs = jax.tree.unflatten(
                tree, [inner_others.get(i, x) for i, x in enumerate(leaves)]
            )
            loss, aux = _autodiff.loss_and_aux(loss_fn(inner, *args, **kwargs), has_aux)
            given = {id(leaf) for leaf in jax.tree.leaves(params)}

            def changed(path: tuple[Any, ...], value: Any) -> bool:
                fresh = any(id(leaf) not in given for leaf in jax.tree.leaves(value))
                return fresh or not trained(path, value)

            return loss, (aux, nnx.state((inner, inner_others), changed))

        (loss, (aux, changed)), grads = _autodiff.value_and_grad(pure_loss, has_aux=True)(params)
        nnx.update((model, others), changed)
        grads = _box(params, grads)
        return ((loss, aux) if has_aux else loss), grads.get(0, nnx.State({}))

    return differentiated


def _accumulated(loss_fn: Callable[..., Any], has_aux: bool, wrt: Any) -> Callable[..., Any]:
    single = value_and_grad(loss_fn, has_aux, wrt=wrt)

    @functools.wraps(loss_fn)
    def accumulated(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        others = {i: leaf for i, leaf in enumerate(leaves) if _is_stateful(leaf)}
        graph, state = nnx.split((model, others))
        first = Form(state, _can_carry)

        def step(arrays: list[Any], *given: Any) -> tuple[Any, Any, list[Any]]:
            inner, inner_others = nnx.merge(graph, first.filled(arrays), copy=True)
            own = enumerate(jax.tree.leaves(given, is_leaf=_is_stateful))
            args, kwargs = jax.tree.unflatten(tree, [inner_others.get(i, leaf) for i, leaf in own])
            out, grads = single(inner, *args, **kwargs)
            new = Form(nnx.state((inner, inner_others)), _can_carry)
            if new.tree != first.tree:
                raise TypeError(
                    "With accumulate=True the loss may change the values of variables, but it "
                    "cannot add any, as `sow` does, or change their structure. Return such values "
                    "as aux, for example with nnx.pop(model, nnx.Intermediate)."
                )
            return _autodiff.loss_and_aux(out, has_aux), grads, new.arrays

        microbatches, params = Microbatches(args, kwargs, _is_stateful), nnx.state(model, wrt)
        (loss, aux), grads, last = mean_over(microbatches, step, params, first.arrays)
        nnx.update((model, others), _changes(state, first.filled(last)))
        return ((loss, aux) if has_aux else loss), grads

    return accumulated


def _can_carry(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)


def _changes(old: Any, new: Any) -> Any:
    """Returns the part of the state `new` that has other arrays than `old`."""
    before = dict(nnx.to_flat_state(old))

    def differs(path: tuple[Any, ...], value: Any) -> bool:
        return any(map(operator.is_not, jax.tree.leaves(before[path]), jax.tree.leaves(value)))

    return nnx.filter_state(new, differs)


def _is_stateful(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _box(params: Any, grads: Any) -> Any:
    """Wraps each table's gradient in a copy of its weights' Param, so that NNX filters match it."""

    def box(node: Any, grad: Any) -> Any:
        if is_sparse_grad(grad) and not isinstance(node, Table):
            return node["weights"].replace(grad)
        return grad

    return jax.tree.map(box, params, grads, is_leaf=_trees.is_table)


_pickling.register_nnx_class("nnx.arrays", _Arrays)
_pickling.register_nnx_class("nnx.layout", _Layout)
_pickling.publish(__name__)
