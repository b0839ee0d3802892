"""The Keras model that trains tables."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from jzch.keras import _batches, _configs, _context, _ids, _steps, _updates
from jzch.keras._holder import layers_of, numbered
from jzch.keras._stack import has_value
from jzch.keras._table_optimizer import Layers, TableOptimizer, is_state, trained_tables

_STATE = "table_optimizer."  # In a weight file, this and a number name each array of the state.


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method that runs the model.

    It checks the inputs, which Keras narrows before any layer sees them. It also puts the weights
    back in their variables after a callback's error, which Keras does only in `fit`.
    """

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def checked(self: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        x = _batches.checked(x, has_targets=False)
        if "validation_data" in kwargs:
            data = kwargs["validation_data"]
            kwargs["validation_data"] = _batches.checked(data, has_targets=True)
        try:
            return getattr(super(Model, self), method.__name__)(x, *args, **kwargs)
        finally:
            self.state_sync()

    return checked


@keras.saving.register_keras_serializable("jzch")
class Model(keras.Model):
    """A `keras.Model` that also trains the tables of its layers, however deep they lie.

    Subclass it, or call it with `inputs` and `outputs`. Only the outermost model needs to be one.
    Its weights include the state of the tables' optimizer, since that must match the tables.

    Args:
        *args, **kwargs: As for `keras.Model`.

    Examples:
        >>> import keras
        >>> item = keras.Input((2,), dtype="uint32")
        >>> embed = jzch.keras.Embed(100, 1, embedding_init=jzch.init.zeros(), name="item")
        >>> model = jzch.keras.Model(item, embed(item))
        >>> model.compile("sgd", "mse", table_optimizer=jzch.optim.sgd(0.25))
        >>> model.fit(jzch.keras.ids([7]), np.ones(1), epochs=3, verbose=0).history["loss"]
        [1.0, 0.25, 0.0625]
        >>> jzch.items(model.get_tables()["item"])
        (array([7], dtype=uint64), array([[0.875]], dtype=float32))
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _context.check_backend()
        if cls is Model and _is_functional(args, kwargs):
            cls = Functional
        return super().__new__(cls, *args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Keras would make this class functional for good, and with it every other subclass.
        if _is_functional(args, kwargs) and not isinstance(self, Functional):
            _make_functional(type(self))
        super().__init__(*args, **kwargs)

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        *args: Any,
        table_optimizer: Any = None,
        **kwargs: Any,
    ) -> None:
        """Configures the model for training.

        The tables' optimizer starts afresh, unless both optimizers are the ones that it had before.

        Args:
            optimizer: The Keras optimizer of the dense weights. Its `global_clipnorm`, `clipnorm`
                and loss scaling also apply to the tables. Its weight decay does not.
            loss, *args, **kwargs: As for `keras.Model.compile`.
            table_optimizer: An optimizer from `jzch.optim`, such as `jzch.optim.adagrad(0.1)`. Or a
                function that makes one from a learning rate, such as `jzch.optim.adagrad` itself,
                which gets the rate of `optimizer` in each step. Or a dict of those, by the name of
                a layer or a table, as for `jzch.optim.partition`.
        """
        own = self._table_optimizer
        old, text = own.given, _configs.of_optimizer(table_optimizer)
        own.use(table_optimizer)
        is_same = old == own.given or (text is not None and text == _configs.of_optimizer(old))
        previous = getattr(self, "optimizer", None)
        if not (
            is_same and optimizer in (previous, getattr(previous, "inner_optimizer", previous))
        ):
            own.clear()
        super().compile(optimizer, loss, *args, **kwargs)
        if self.built:
            self._settle()

    def get_tables(self) -> dict[str, Any]:
        """Returns each layer's table, or dict of stacks, by the layer's name.

        It is a pytree for `jzch.stats`, `jzch.resize`, `jzch.checkpoint.save`,
        `jzch.serving.freeze` and the like. Keras donates the arrays to every step, so get them
        again after the model has run.
        """
        return {name: layer._params() for name, layer in self._table_layers().items()}

    def get_table_state(self) -> Any:
        """Returns the state of the tables' optimizer, as `jzch.resize` takes it, or None."""
        self._settle()
        return self._table_optimizer.state()

    def set_tables(self, tables: Mapping[str, Any], state: Any = None) -> None:
        """Stores a copy of these tables, live or frozen, in their layers. A callback may call it.

        Args:
            tables: A dict like that from `get_tables`, with any of the layers.
            state: The state of their optimizer, if it has changed, as after `jzch.resize`.
        """
        layers = self._table_layers()
        if not isinstance(tables, Mapping) or not set(tables) <= set(layers):
            given = list(tables) if isinstance(tables, Mapping) else tables
            raise ValueError(f"tables must be a dict with keys among {list(layers)}, not {given}.")
        checked = {name: layers[name]._held.checked(params) for name, params in tables.items()}
        for name, stacks in checked.items():
            layers[name]._held.put(stacks)
        if state is not None and (trained := self._trained_layers()):
            self._table_optimizer.offer_state(state, trained)
            self._settle()
            if self.table_optimizer is not None:
                self._table_optimizer.check(trained)

    def reset_table_state(self) -> None:
        """Starts the tables' optimizer afresh, as is needed after a table has been replaced."""
        self._table_optimizer.clear()
        self._settle()

    @property
    def table_optimizer(self) -> Any:
        """As given to `compile`. Assign another with the same kind of state, to keep the state."""
        return self._table_optimizer.given

    @table_optimizer.setter
    def table_optimizer(self, given: Any) -> None:
        own = self._table_optimizer
        own.use(given)
        arrays = own.stored()
        own.clear()
        own.offer(arrays)
        self._settle()

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras searches every value for layers and variables. For the state that `fit` sets after
        # each step, that takes a tenth of a small step's time.
        if name in ("table_optimizer", "_jax_state"):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @functools.cached_property
    def _table_optimizer(self) -> TableOptimizer:
        return TableOptimizer()

    @property
    def variables(self) -> list[Any]:
        return self._with_state(super().variables)

    @property
    def weights(self) -> list[Any]:
        return self._with_state(super().weights)

    def _with_state(self, variables: list[Any]) -> list[Any]:
        """Adds this model's optimizer state, and leaves out that of any model within it."""
        return [v for v in variables if not is_state(v)] + self._table_optimizer.variables

    def _table_layers(self) -> Layers:
        return layers_of(self.variables)

    def _trained_layers(self) -> Layers:
        layers = self._table_layers().items() if self.trainable else ()
        return {name: each for name, each in layers if each._anchor.trainable and each._held.live}

    def _settle(self) -> None:
        """Gives the tables' optimizer a state if it can, and the steps that state's variables."""
        own = self._table_optimizer
        own.settle(self._trained_layers(), self._table_layers())
        if own.has_new_variables:
            own.has_new_variables = False
            self._remake_steps()

    def _tables_changed(self, has_new_variables: bool) -> None:
        """A layer calls this when its tables have been set, which may be during `fit`."""
        if self.train_function is not None:
            self._settle()
        if has_new_variables:
            self._remake_steps()

    def _remake_steps(self) -> None:
        """Replaces the compiled steps, which have the old variables, even during `fit`."""
        for kind in _steps.STATE:
            if getattr(self, f"{kind}_function", None) is not None:
                self._make_step(kind, force=True)

    def _make_step(self, kind: str, force: bool) -> None:
        name = f"{kind}_function"
        if getattr(self, name) is not None and not force:
            return
        setattr(self, name, None)  # While the old one lives, JAX could reuse its trace.
        getattr(super(), f"make_{name}")()
        setattr(self, name, _steps.keeping_weights(self, kind, getattr(self, name)))
        for layer in self._table_layers().values():
            layer._held.models.add(self)

    def make_train_function(self, force: bool = False) -> None:
        self._settle()
        if layers := self._trained_layers():
            _updates.check(self.optimizer, trained_tables(layers))
            self._table_optimizer.check(layers)
        self._make_step("train", force)

    def make_test_function(self, force: bool = False) -> None:
        self._make_step("test", force)

    def make_predict_function(self, force: bool = False) -> None:
        self._make_step("predict", force)

    def train_step(self, state: Any, data: Any) -> tuple[Any, Any]:
        return _steps.train(self, self._trained_layers(), self._table_optimizer, state, data)

    def test_step(self, state: Any, data: Any) -> tuple[Any, Any]:
        return _steps.test(self, state, data)

    fit = _guarded(keras.Model.fit)
    evaluate = _guarded(keras.Model.evaluate)
    predict = _guarded(keras.Model.predict)
    train_on_batch = _guarded(keras.Model.train_on_batch)
    test_on_batch = _guarded(keras.Model.test_on_batch)
    predict_on_batch = _guarded(keras.Model.predict_on_batch)

    def get_weights(self) -> list[Any]:
        self._settle()
        return super().get_weights()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the weights of a model that was compiled or not, whichever this one is."""
        own = [variable for variable in self.weights if not is_state(variable)]
        state = list(weights[len(own) :])
        if len(weights) < len(own) or any(each.dtype.kind == "f" for each in state[:1]):
            raise ValueError(f"The model has {len(own)} weights, but got {len(weights)}.")
        for variable, value in zip(own, weights, strict=False):
            if variable.shape != value.shape:
                raise ValueError(
                    f"The weight {variable.path!r} has the shape {variable.shape}, but got "
                    f"{value.shape}. For a resized table, use save_weights and load_weights."
                )
        for variable, value in zip(own, weights, strict=False):
            variable.assign(value)
        self._table_optimizer.offer(state if self.compiled else [])
        self._settle()

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if any(layer._held.live for layer in self._table_layers().values()):
            for i, array in enumerate(self._table_optimizer.stored()):
                store[f"{_STATE}{i}"] = array

    def load_own_variables(self, store: Any) -> None:
        if not all(map(has_value, self.variables)):  # A run has failed, so none is under way.
            self.train_function = self.test_function = self.predict_function = None
        super().load_own_variables(numbered(store))
        count = self.compiled * sum(key.startswith(_STATE) for key in list(store.keys()))
        self._table_optimizer.offer([store[f"{_STATE}{i}"] for i in range(count)])
        if count and self.optimizer is not None and not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)  # Or Keras would skip its saved state.

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        super().load_weights(*args, **kwargs)
        self._settle()

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        return config and config | {"table_optimizer": _configs.of_optimizer(self.table_optimizer)}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if type(self).compile is not Model.compile:
            super().compile_from_config(config)  # It warns that the subclass must do this.
            return
        config = keras.saving.deserialize_keras_object(config)
        config["table_optimizer"] = _configs.to_optimizer(config.get("table_optimizer"))
        self.compile(**config)
        if self.optimizer is not None and self.built:
            self.optimizer.build(self.trainable_variables)


def _is_functional(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `keras.Model` takes these as the inputs and outputs of a graph of layers."""
    has_inputs = len(args) == 1 or "inputs" in kwargs
    return len(args) == 2 or (has_inputs and "outputs" in kwargs)


def _keras_functional() -> Any:
    """Returns Keras' class for a graph of layers, which has no public name."""

    class Probe(keras.Model):
        pass

    x = keras.Input((), name="probe")
    return type(Probe(x, x, name="probe")).__bases__[0]


def _make_functional(cls: type) -> type:
    """Rebases a subclass of `Model` on its functional form, as Keras does for its own."""
    if cls is Model:
        return Functional
    if issubclass(cls, Model):
        cls.__bases__ = tuple(map(_make_functional, cls.__bases__))
    return cls


@keras.saving.register_keras_serializable("jzch")
class Functional(Model, _keras_functional()):  # type: ignore[misc]
    """A `Model` of a graph of layers. Saved models have this class's name."""

    def __reduce__(self) -> Any:
        """Keras pickles a class method that loads the model. This one has a public path."""
        load, arguments = super().__reduce__()
        return getattr(Model, load.__name__), arguments

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_ids(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        self._check_ids(inputs)
        return super().call(inputs, training=training, mask=mask)

    def _check_ids(self, inputs: Any) -> None:
        """Refuses other arrays where ids are declared, since Keras would cast them to uint32."""
        declared = keras.tree.flatten_with_path(self.input)
        given = dict(keras.tree.flatten_with_path(inputs))
        in_order = [*given.values()] if len(given) == len(declared) else [None] * len(declared)
        for (path, tensor), positional in zip(declared, in_order, strict=True):
            value = given.get(path, given.get((tensor.name,), positional))
            if _ids.are_ids(tensor) and value is not None and not _ids.is_stand_in(value):
                _ids.check(value, f"The input {tensor.name!r}")
