"""The optimizer of a model's tables, with its state in Keras variables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np
import optax

from jzch import _trees, optim
from jzch._base._format import Link
from jzch._base._hosts import first_shard
from jzch._storage._table import arrays_of
from jzch.keras._holder import TableLayer
from jzch.keras._stack import ValueOf, current_value, variable_of

Layers = Mapping[str, TableLayer]
_ANY_RATE = 1e-3  # No optimizer's initial state depends on its learning rate.


def trained_tables(layers: Layers, value_of: ValueOf = current_value) -> dict[str, Any]:
    return {name: layer._held.get(layer._held.live, value_of) for name, layer in layers.items()}


def is_state(variable: Any) -> bool:
    return "jzch_state" in vars(variable)


class TableOptimizer:
    """What the user gave as `table_optimizer`, and its state.

    A state may arrive before the tables that it belongs to, as when a file is loaded. It then waits
    in `pending`, until `settle` finds that it fits.

    Attributes:
        variables: A variable for each array of the state, or none if there is no state.
        has_new_variables: Set when `variables` is replaced. The model resets it.
        is_stale: Whether `settle` last found tables to train, and no state that fits them.
    """

    def __init__(self) -> None:
        self.given: Any = None
        self.is_stale = False
        self._idle: set[str] = (
            set()
        )  # The keys of `given` that name only tables which do not train.
        self.clear()

    def clear(self) -> None:
        self.variables: list[Any] = []
        self.has_new_variables = True
        self.pending: list[Any] | None = None
        self._layers: list[TableLayer] = []
        self._rules: list[int] = []
        self._order: list[int] = []
        self._tree: Any = None

    def use(self, given: Any) -> None:
        for each in given.values() if isinstance(given, Mapping) else [given]:
            if not (given is None or callable(each) or hasattr(each, "update")):
                raise TypeError(
                    "table_optimizer must come from jzch.optim, as in jzch.optim.adagrad(0.1), or "
                    f"be a function of the learning rate that gives one, but is {each!r}."
                )
        self._idle = set()
        self.given = dict(given) if isinstance(given, Mapping) else given

    def transformation(self, rate: Callable[[], Any]) -> optax.GradientTransformationExtraArgs:
        """Returns the optimizer. `rate` gives the learning rate of the Keras optimizer."""
        is_named = isinstance(self.given, Mapping)
        given = self.given if is_named else {"": self.given}
        made = {id(each): each(rate()) if callable(each) else each for each in given.values()}
        named = {key: made[id(each)] for key, each in given.items() if key not in self._idle}
        return optim.partition(named if is_named else named[""])

    def state(self, value_of: ValueOf = current_value) -> Any:
        if not self.variables:
            return None
        values = dict(zip(self._order, map(value_of, self.variables), strict=True))
        return self._tree.unflatten(values[i] for i in range(len(values)))

    def arrays(self, state: Any) -> list[Any]:
        """Returns the arrays of a state, in the order of `variables`."""
        leaves = jax.tree.leaves(state)
        return [leaves[i] for i in self._order]

    def stored(self) -> list[Any]:
        """Returns the arrays that a file should have: none until there has been an update."""
        if self.pending is not None:
            return self.pending
        return [*map(current_value, self.variables)] if self._has_trained() else []

    def offer(self, arrays: Sequence[Any]) -> None:
        """Takes a state's arrays, in the order of `variables`. With none, it starts afresh."""
        if arrays and _shapes(arrays) == _shapes(self.variables):
            for variable, array in zip(self.variables, arrays, strict=True):
                variable.assign(array)
        else:
            self.clear()
            self.pending = list(arrays) or None

    def offer_state(self, state: Any, layers: Layers) -> None:
        leaves = jax.tree.leaves(state)
        self.offer([leaves[i] for i in _order(state, [*layers])])

    def settle(self, layers: Layers, every: Layers) -> None:
        """Puts a pending state in variables if it fits, or makes a state if none is in use.

        `layers` are those to train, among `every` layer with tables.
        """
        if isinstance(self.given, Mapping):
            self._idle = _naming(self.given, every) - _naming(self.given, layers)
        self.is_stale = bool(layers) and not self._fits(layers)
        if self.is_stale and self.given is not None and (self.pending or not self._has_trained()):
            self._make_variables(layers)
            self.is_stale = not self._fits(layers)

    def _make_variables(self, layers: Layers) -> None:
        tables, tx = trained_tables(layers), self.transformation(lambda: _ANY_RATE)
        abstract = jax.eval_shape(tx.init, tables)
        order, pending = _order(abstract, [*layers]), self.pending
        wanted = [jax.tree.leaves(abstract)[i] for i in order]
        if pending is not None and _shapes(pending) != _shapes(wanted):
            return
        self.clear()
        state = tx.init(tables)
        self._tree, self._order = jax.tree.structure(state), order
        self._layers, self._rules, arrays = [*layers.values()], _rules(state), self.arrays(state)
        del state
        if pending is not None:
            arrays = [each.sharding if each.committed else None for each in arrays]
            arrays = jax.device_put(pending, arrays)
        with keras.name_scope("table_optimizer"):
            self.variables = [variable_of(array, str(i)) for i, array in enumerate(arrays)]
        for variable in self.variables:
            variable.jzch_state = True

    def check(self, layers: Layers) -> None:
        """Raises if `settle` found no state to train with. A kernel's refusal loses the weights."""
        if self.given is None:
            raise ValueError(
                f"The layers {list(layers)} have tables, which a Keras optimizer cannot train. "
                "Pass table_optimizer to compile, as in table_optimizer=jzch.optim.adagrad(0.1). "
                "After load_model, set model.table_optimizer instead, which keeps the saved state."
            )
        if self.is_stale:
            raise mismatch()

    def _has_trained(self) -> bool:
        return bool(self.variables and optim.count(self.state()) > 0)

    def _fits(self, layers: Layers) -> bool:
        if not self.variables or [*layers.values()] != self._layers:
            return False
        state, tables = self.state(), jax.tree.leaves(trained_tables(layers), _trees.is_table)
        linked = _trees.States(state).fitting(dict(enumerate(map(arrays_of, tables))))
        has_each = {at for own in linked.values() for at in own} == {*range(len(tables))}
        return has_each and all(linked.values()) and _rules(state) == self._rules


def mismatch() -> ValueError:
    return ValueError(
        "The state of table_optimizer does not belong to the tables. It was made by another "
        "optimizer, or the tables have since been replaced, resized, or trained by another model. "
        "Give model.set_tables the state that goes with them, such as the one from jzch.resize, or "
        "call model.reset_table_state(). If a layer's `trainable` has changed, compile again with "
        "a new optimizer. For models that take turns, give both table optimizers shared=True."
    )


def _naming(keys: Iterable[str], layers: Layers) -> set[str]:
    """Returns the keys that name a table of these layers, as `jzch.optim.partition` reads them."""
    paths = [
        _trees.dotted(_trees.table_path(f"{name}.{key}".rstrip("."), table))
        for name, layer in layers.items()
        for key, stack in layer._held.stacks.items()
        for table in stack.spec.names
    ]
    return {key for key in keys if any(_trees.dotted(key) in path for path in paths)}


def _shapes(arrays: Sequence[Any]) -> list[tuple[tuple[int, ...], Any]]:
    return [(tuple(array.shape), np.dtype(array.dtype)) for array in arrays]


def _rules(state: Any) -> list[int]:
    states = _trees.States(state)
    return [int(first_shard(states[at].links)[0, Link.RULE]) for at in states.paths]


def _order(state: Any, names: Sequence[str]) -> list[int]:
    """Returns the positions of a state's leaves, in the order of the layers with these names.

    JAX orders them by name, and the names that Keras makes up differ between copies of a model.
    """

    def layer_of(path: Any) -> int:
        keys = [f"{key.key}." for key in path if isinstance(key, jax.tree_util.DictKey)]
        owners = (
            n for key in keys[-1:] for n, name in enumerate(names) if key.startswith(name + ".")
        )
        return max(owners, key=lambda n: len(names[n]), default=-1)

    layers = [layer_of(path) for path, _ in jax.tree.leaves_with_path(state)]
    return sorted(range(len(layers)), key=layers.__getitem__)
