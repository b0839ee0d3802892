"""The base of the layers: it shows its tables to Keras as weights, and guards their training."""

import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import keras
from jax.sharding import NamedSharding

from jzch._ops._untrained import among_weights
from jzch._storage._readable import Readable
from jzch._storage._spec import Spec
from jzch._storage._table import Table
from jzch.keras import _context, _ids
from jzch.keras._stack import Stack, ValueOf, current_value


@jax.custom_jvp
def _refuse_gradient(anchor: jax.Array) -> jax.Array:
    return anchor


@_refuse_gradient.defjvp
def _(*_: Any) -> NoReturn:
    raise TypeError(
        "This training step would leave a jzch table as it is, since a table's gradient is sparse. "
        "Make the outermost model a jzch.keras.Model, as in jzch.keras.Model(inputs, outputs), and "
        "train it with fit or train_on_batch. For a loss of your own, override compute_loss and "
        "not train_step. To train only the other layers, set the layer's `trainable` to False. "
        "Keras drops a model's weights when its step fails, so first make the layers again."
    )


class Held:
    """A layer's stacks. They lie in an object that Keras does not track, so they can be replaced.

    Attributes:
        stacks: A plain table has the key "", and a collection's stacks have their own keys.
        models: The models that have compiled a step with these variables.
    """

    def __init__(self, name: str, tables: Mapping[str, Table]) -> None:
        self.stacks = {key: Stack(f"{name}.{key}".rstrip("."), tables[key]) for key in tables}
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def variables(self) -> list[Any]:
        return [
            variable for _, stack in sorted(self.stacks.items()) for variable in stack.variables
        ]

    @property
    def live(self) -> list[str]:
        """The keys of the stacks that are not frozen."""
        return [key for key, stack in self.stacks.items() if isinstance(stack.spec, Spec)]

    def get(self, keys: Iterable[str], value_of: ValueOf = current_value) -> Any:
        """Returns the plain table, or a dict of these stacks."""
        return _unwrapped({key: self.stacks[key].get(value_of) for key in keys})

    def pairs(self, params: Any) -> Iterator[tuple[Any, Any]]:
        """Pairs each array of a result of `get` with its variable."""
        for key, table in _by_key(params).items():
            yield from self.stacks[key].pairs(table)

    def checked(self, params: Any) -> dict[str, Readable]:
        tables, old = _by_key(params), self.get(self.stacks)
        if set(tables) != set(self.stacks):
            raise ValueError(f"A layer's tables must have the form of {old}, but are {params}.")
        return {key: stack.checked(tables[key]) for key, stack in self.stacks.items()}

    def put(self, tables: Mapping[str, Readable]) -> None:
        """Stores checked stacks by their keys."""
        changed = [self.stacks[key].put(table) for key, table in tables.items()]
        for model in self.models:
            model._tables_changed(any(changed))


def _unwrapped(tables: Mapping[str, Any]) -> Any:
    return tables.get("", tables)


def _by_key(params: Any) -> Mapping[str, Any]:
    return params if isinstance(params, Mapping) else {"": params}


class TableLayer(keras.layers.Layer):
    """A layer with tables.

    Its one trainable weight, the *anchor*, is a zero that stands for the tables. Keras sets its
    `trainable`, and a model finds the layer through it. `jzch.keras.Model` never differentiates
    it, so a step that does is one that would leave the tables untrained.
    """

    def __init__(self, seed: int | None, mask_missing: bool, **kwargs: Any) -> None:
        _context.check_backend()
        super().__init__(**kwargs)
        self.seed, self.mask_missing = seed, mask_missing
        self.supports_masking = True
        # Keras would cut 64-bit arrays before `call` could refuse them, and refuse Ids and Bags.
        self._convert_input_args, self._allow_non_tensor_positional_args = False, True
        self._anchor = self.add_weight(
            shape=(), initializer="zeros", dtype="float32", autocast=False, name="anchor"
        )
        self._anchor.jzch_layer = self

    def _hold(self, create: Callable[[int], Mapping[str, Table]]) -> None:
        """Makes the stacks from a seed, at once even if Keras is building a layer in a trace."""
        # Keras' initializers also draw from `random`, which keras.utils.set_random_seed seeds.
        seed = random.getrandbits(32) if self.seed is None else self.seed
        with jax.core.eval_context():
            self._held = Held(self.name, create(seed))
        self.built = True

    @staticmethod
    def _sharding_or_default(sharding: NamedSharding | None) -> NamedSharding | None:
        return _context.default_sharding() if sharding is None else sharding

    def _params(self) -> Any:
        """Returns the plain table, or the dict of stacks, with their values in this step."""
        if _context.is_symbolic():
            return _unwrapped({key: stack.stand_in() for key, stack in self._held.stacks.items()})
        params = self._held.get(self._held.stacks)
        if self._held.live and isinstance(anchor := self._anchor.value, jax.core.Tracer):
            _refuse_gradient(anchor)
        for table in _by_key(params).values() if _context.is_stateless() else ():
            among_weights[id(table.index)] = table.index
        return params

    @property
    def variables(self) -> list[Any]:
        return super().variables + self._held.variables

    @property
    def weights(self) -> list[Any]:
        return super().weights + self._held.variables

    def build(self, input_shape: Any = None) -> None:
        """Does nothing, since the tables are made with the layer."""

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        for each in keras.tree.flatten(inputs):
            _ids.check(each, f"The layer {self.name!r}")
        # A Sequential passes these two to every layer.
        kwargs = {name: each for name, each in kwargs.items() if name not in ("training", "mask")}
        return keras.Operation.compute_output_spec(self, inputs, *args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        inputs = keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor(shape, "uint32"), input_shape
        )
        return keras.tree.map_structure(lambda out: out.shape, self.compute_output_spec(inputs))

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for key, stack in self._held.stacks.items():
            stack.save(store, f"{key or 'table'}.")

    def load_own_variables(self, store: Any) -> None:
        stacks = self._held.stacks.items()
        tables = {key: stack.saved(store, f"{key or 'table'}.") for key, stack in stacks}
        super().load_own_variables(numbered(store))
        self._held.put(tables)


def numbered(store: Any) -> dict[str, Any]:
    """Returns the entries that Keras itself saved for a layer, which it counts when it loads."""
    return {key: store[key] for key in list(store.keys()) if key.isdigit()}


def layers_of(variables: Iterable[Any]) -> dict[str, TableLayer]:
    """Returns the layers of the anchors among these variables, each under a name of its own."""
    layers: dict[str, TableLayer] = {}
    for variable in variables:
        if (layer := vars(variable).get("jzch_layer")) is not None:
            name = layer.name
            while name in layers:  # Names need differ only within one submodel.
                name += "_"
            layers[name] = layer
    return layers
