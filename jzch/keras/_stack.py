"""Keeps a table, or a stack of tables, in Keras variables, and in Keras' weight files."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

from jzch._base._checks import is_concrete
from jzch._base._contract import ARRAYS, FrozenArrays
from jzch._base._moves import MEMORY_KIND, in_host_memory
from jzch._exporting import from_plain, to_plain
from jzch._storage import _placement
from jzch._storage._frozen import FrozenSpec
from jzch._storage._readable import AnySpec, Readable, assembled, check_readable, storage_of
from jzch._storage._spec import Spec
from jzch._storage._table import Table, is_cache
from jzch.keras import _context

ValueOf = Callable[[Any], Any]


def variable_of(array: jax.Array, name: str) -> Any:
    """Returns a Keras variable that has this array, and keeps later values where this one is."""
    is_placed = isinstance(array.sharding, NamedSharding) or in_host_memory(array)
    # Within a trace Keras takes only an initializer, which it calls once the trace is over.
    initializer: Any = (lambda shape, dtype: array) if _context.is_stateless() else array
    return keras.Variable(
        initializer,
        array.shape,
        array.dtype.name,
        trainable=False,
        autocast=False,
        name=name,
        layout=array.sharding if is_placed else None,
    )


def has_value(variable: Any) -> bool:
    try:
        return variable.value is not None
    except TypeError:  # Keras has called the initializer, which is long gone.
        return False


def current_value(variable: Any) -> Any:
    if not has_value(variable):
        raise RuntimeError(
            "Keras takes the values out of a model's variables while it runs the model. In a "
            "callback, reach the layer through self.model, which puts them back. If a run ended in "
            "an error, load the weights again, or make the layers anew."
        )
    return variable.value


class Stack:
    """A live or frozen table, as a variable for each array. Keras never differentiates them.

    Attributes:
        spec: The table's static settings. When they change, the variables are made anew.
        live: The settings of the last live table, which a frozen one lacks.
        features, dtype: Those of the vectors, which never change.
    """

    def __init__(self, path: str, table: Table) -> None:
        self._path = path
        self._mesh: Any = None
        self.variables: list[Any] = []
        self.features, self.dtype, self.live = table.features, table.dtype, table._spec
        self._make_variables(table)

    def get(self, value_of: ValueOf = current_value) -> Readable:
        return assembled(self.spec, [*map(value_of, self.variables)])

    def stand_in(self) -> Readable:
        """Returns zeros on no mesh, for Keras to trace with a batch of unknown size."""
        shapes = [variable.shape for variable in self.variables]
        if isinstance(self.spec, Spec):
            spec: AnySpec = dataclasses.replace(self.spec, axes=(), confined=())
        else:
            spec = dataclasses.replace(self.spec, axes=(), shards=1)
            shapes = [(1, *shape[1:]) for shape in shapes]
        return assembled(spec, [*map(jnp.zeros, shapes, (each.dtype for each in self.variables))])

    def pairs(self, table: Readable) -> Iterator[tuple[Any, Any]]:
        """Pairs each variable with its array in `table`."""
        return zip(self.variables, storage_of(table), strict=True)

    def checked(self, table: Any) -> Readable:
        """Returns `table` if it can take the place of this one."""
        table = check_readable(table, "A jzch.keras layer")
        if not is_concrete(table) or _context.is_stateless():
            raise TypeError("A layer's table cannot be set within a step. Set it between steps.")
        if isinstance(table, Table) and is_cache(table):
            raise TypeError(
                "jzch.keras has no tiered tables, since Keras' loops cannot fetch ids. Use "
                'memory="host", or jzch.nnx.'
            )
        given, own = (table._spec.names, table.features), (self.spec.names, self.features)
        if given != own:
            raise ValueError(
                f"{self._path!r} has {_described(*own)}, and cannot take {_described(*given)}."
            )
        return table

    def put(self, table: Readable) -> bool:
        """Stores a copy of a checked table. Returns whether that took new variables.

        It is a copy because each of Keras' steps donates the arrays of all variables.
        """
        old = [variable.value for variable in self.variables if has_value(variable)]
        is_own = [any(array is each for each in old) for array in storage_of(table)]
        fits = table._spec == self.spec and all(map(_alike, self.variables, storage_of(table)))
        del old
        if not fits:
            self.variables = []  # This frees their memory for the copy.
        arrays = zip(storage_of(table), is_own, strict=True)
        copy = assembled(table._spec, [each if own else _copied(each) for each, own in arrays])
        if fits:
            for variable, array in self.pairs(copy):
                variable.assign(array)
        else:
            self._make_variables(copy)
        return not fits

    def save(self, store: Any, prefix: str) -> None:
        settings = {"spec": to_plain(self.spec), "shards": self._shards(self.spec.axes)}
        store[f"{prefix}settings"] = np.frombuffer(json.dumps(settings).encode(), np.uint8)
        for variable in self.variables:
            store[prefix + variable.name] = variable

    def saved(self, store: Any, prefix: str) -> Readable:
        """Returns the table that `save` stored, checked, with its arrays on the host."""
        if f"{prefix}settings" not in store.keys():  # noqa: SIM118  Not every store has `in`.
            raise ValueError(
                f"The file has no {_described(self.spec.names, self.features)} for {self._path!r}. "
                "Load it into a model with the same layers and tables as the one that saved it."
            )
        settings = json.loads(store[f"{prefix}settings"].tobytes())
        spec = self._adapted(from_plain(settings["spec"]), settings["shards"])
        names = ARRAYS if isinstance(spec, Spec) else FrozenArrays._fields
        table = self.checked(assembled(spec, [store[prefix + name] for name in names]))
        if table.dtype != self.dtype:
            raise ValueError(
                f"The saved table is {table.dtype}, but {self._path!r} is {self.dtype}. Make the "
                "layer with the saved dtype. jzch.checkpoint.restore can convert a table."
            )
        return table

    def _adapted(self, saved: AnySpec, shards: int) -> AnySpec:
        """Returns the settings for a saved table here: its own sizes, with this layer's policies.

        It is split as this layer's table is. If its segments cannot be, each device gets a copy.
        """
        live, own_shards = self.live, self._shards(self.live.axes)
        if isinstance(saved, FrozenSpec):
            if saved.shards not in (1, own_shards):
                raise ValueError(
                    f"The saved table is frozen in {saved.shards} shards, but {self._path!r} has "
                    f"{own_shards}. Freeze it with no `sharding`, or use jzch.serving.save."
                )
            return dataclasses.replace(saved, axes=live.axes if saved.shards > 1 else ())
        if saved.sketch_lines != dataclasses.replace(saved, admission=live.admission).sketch_lines:
            raise ValueError(
                f"The saved table has admission={saved.admission}, but {self._path!r} has "
                f"{live.admission}. Make the layer with the saved policy."
            )
        for theirs, ours in zip(saved.tables, live.tables, strict=False):
            if theirs.capacity < ours.capacity:
                raise ValueError(
                    f"The saved table has the capacity {theirs.capacity:,}, less than the "
                    f"{ours.capacity:,} of {ours.name or self._path!r}. Make the layer with the "
                    "saved capacity, load the weights, and then use jzch.resize."
                )
        return dataclasses.replace(
            live,
            tables=saved.tables,
            length=saved.length,
            rows=saved.rows,
            axes=() if saved.length % own_shards else live.axes,
            confined=saved.confined if shards == own_shards else (),
        )

    def _shards(self, axes: tuple[str, ...]) -> int:
        return _placement.devices_of(self._sharding(axes)).shards

    def _sharding(self, axes: tuple[str, ...]) -> NamedSharding | None:
        return self._mesh and NamedSharding(self._mesh, P(axes or None))

    def _make_variables(self, table: Readable) -> None:
        self.spec: AnySpec = table._spec
        if isinstance(table, Table):
            self.live, self.dtype = table._spec, table.dtype
        if isinstance(sharding := getattr(table.index, "sharding", None), NamedSharding):
            self._mesh = sharding.mesh
        with keras.name_scope(self._path):
            arrays = storage_of(table)._asdict().items()
            self.variables = [variable_of(self._placed(*each), each[0]) for each in arrays]

    def _placed(self, name: str, array: Any) -> jax.Array:
        target: Any = self._sharding(self.spec.axes)
        if name == "weights" and self.live.memory == "host":
            target = target or SingleDeviceSharding(jax.local_devices()[0])
            target = target.with_memory_kind(MEMORY_KIND)
        return jax.device_put(array, target)


def _alike(variable: Any, array: Any) -> bool:
    return (variable.shape, variable.dtype) == (array.shape, array.dtype.name)


def _copied(array: Any) -> Any:
    return jax.device_put(array, may_alias=False) if isinstance(array, jax.Array) else array


def _described(names: tuple[str, ...], features: int) -> str:
    return f"{f'tables {list(names)}' if any(names) else 'plain table'} of width {features}"
