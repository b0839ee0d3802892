"""Keeps private names out of pickles, so that private classes and fields can be renamed or moved.

A public class or function is pickled by its public path. A private class is pickled by a stored
name, as `jzch.Table._constructor(name)`. Private fields are pickled by position, so they keep their
order, and a new field goes last and has a default. The stored names never change.
"""

import copyreg
import dataclasses
import enum
import importlib
import itertools
import operator
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import jax

from jzch import _moved
from jzch._base import _checks, _contract, _format
from jzch._grad import _replay
from jzch._in_place import _report
from jzch._inputs import _row_layout
from jzch._ops import _sparse_grad
from jzch._ops._collection import Collection
from jzch._ops._sparse_grad import SparseGrad, TimedGrad
from jzch._storage import _config, _frozen, _placement, _policies, _spec
from jzch._storage._table import Table
from jzch.optim import _count, _guards, _partition

# The private enums, dataclasses and named tuples, by their stored names. Exported programs use the
# same names.
PRIVATE_CLASSES: dict[str, Any] = {
    "batch": _contract.Batch,
    "coding": _contract.Coding,
    "devices": _placement.Devices,
    "distribution": _format.Distribution,
    "entrance": _format.AdmissionKind,
    "feature_shape": _config.FeatureShape,
    "field": _row_layout.Field,
    "frozen": _frozen.FrozenSpec,
    "in_place_report": _report.InPlaceReport,
    "member": _spec.TableSpec,
    "part": _contract.Part,
    "partition_state": _partition.PartitionState,
    "place": _spec.Place,
    "plan_record": _config.PlanRecord,
    "policy": _format.Policy,
    "saved": _replay.Saved,
    "skip_state": _guards.SkipState,
    "source": _contract.Source,
    "sparse_state": _count.SparseState,
    "spec": _spec.Spec,
    "storage": _format.Storage,
    "table_copy": _report.TableCopy,
    "table_state": _contract.TableState,
    "untouched": _contract.Untouched,
}
# These public dataclasses have private fields.
_PUBLIC_CLASSES = (
    Table,
    _frozen.FrozenTable,
    _policies.Admission,
    _policies.Eviction,
    _policies.Init,
)
_COLLECTION_FIELDS = ("_configs", "_features", "_devices", "_specs", "_homes", "_sharding")
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {}


def _constructor(name: str) -> Callable[..., Any]:
    if "." in name:  # A name such as "nnx.arrays" is registered when jzch.nnx is imported.
        importlib.import_module(f"jzch.{name.partition('.')[0]}")
    if name not in _CONSTRUCTORS:
        raise ValueError(
            f"This pickle has a {name!r}, which this version of jzch does not know. Upgrade jzch."
        )
    return _CONSTRUCTORS[name]


@dataclasses.dataclass(frozen=True)
class _Reference:
    """Stands for a constructor in a pickle. `copy` calls it, and `pickle` stores its name."""

    name: str

    def __call__(self, *fields: Any) -> Any:
        return _constructor(self.name)(*fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.methodcaller("_constructor", self.name), (Table,)


def fields_of(value: Any) -> tuple[Any, ...]:
    """The arguments that make this enum, dataclass or named tuple again."""
    if isinstance(value, enum.Enum):
        return (value.value,)
    if dataclasses.is_dataclass(value):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return tuple(value)


def register(
    name: str,
    cls: type,
    fields: Callable[[Any], tuple[Any, ...]] = fields_of,
    constructor: Callable[..., Any] | None = None,
) -> None:
    """Pickles each instance of `cls` as `constructor(*fields(instance))`, under this name."""
    _CONSTRUCTORS[name], reference = constructor or cls, _Reference(name)
    copyreg.pickle(cls, lambda value: (reference, fields(value)))
    if not issubclass(cls, tuple | enum.Enum | SparseGrad):
        _moved.accept_old_state(cls, constructor or cls)


def register_nnx_class(name: str, cls: Any) -> None:
    """Pickles the class itself under this name, since a `GraphDef` holds the classes of a model.

    `pickle` chooses a reducer by an object's type, so the class gets a metaclass of its own.
    """
    _CONSTRUCTORS[name] = cls
    cls.__class__ = type(type(cls).__name__, (type(cls),), {})
    copyreg.pickle(type(cls), lambda _: _Reference(name).__reduce__())


def publish(module: str) -> None:
    """Sets `__module__` to `module` on everything in its `__all__`, and on their methods.

    A public module that `import jzch` does not load must call this as its last statement.
    """
    names = vars(sys.modules[module])
    for value in (names[name] for name in names["__all__"] if name in names):
        if isinstance(value, ModuleType):
            publish(value.__name__)
            continue
        home = value.__module__
        for each in (value, *vars(value).values()):
            if each is value or (isinstance(each, FunctionType) and each.__module__ == home):
                each.__module__ = module
    _moved.add_old_names()


def _collection_fields(collection: Collection) -> tuple[Any, ...]:
    return operator.attrgetter(*_COLLECTION_FIELDS)(collection)


def _collection(*fields: Any) -> Collection:
    """Rebuilds a Collection from its stored plan.

    It is not planned again, since another version of jzch might place its tables elsewhere.
    """
    collection = object.__new__(Collection)
    vars(collection).update(itertools.zip_longest(_COLLECTION_FIELDS, fields))
    return collection


def _gradient_fields(grad: SparseGrad) -> tuple[Any, ...]:
    """Returns a gradient's fields for pickling.

    The token is stored as raw words, because its key type refers to private functions.
    """
    token, *rest = fields_of(grad)
    is_key = isinstance(token, jax.Array) and _checks.is_key(token)
    return is_key, jax.random.key_data(token) if is_key else token, *rest


def _gradient(is_key: bool, token: Any, *rest: Any) -> SparseGrad:
    token = jax.random.wrap_key_data(token, impl=_sparse_grad._TOKEN) if is_key else token
    return SparseGrad(token, *rest)


def _timed_gradient(*fields: Any) -> SparseGrad:
    *rest, now, is_invalid = fields
    return TimedGrad(*fields_of(_gradient(*rest)), _now=now, _now_is_invalid=is_invalid)


def install() -> None:
    Table._constructor = staticmethod(_constructor)  # type: ignore[attr-defined]
    for cls in _PUBLIC_CLASSES:
        copyreg.pickle(cls, lambda value: (type(value), fields_of(value)))
        _moved.accept_old_state(cls, cls)
    for name, cls in PRIVATE_CLASSES.items():
        register(name, cls)
    register("collection", Collection, _collection_fields, _collection)
    register("gradient", SparseGrad, _gradient_fields, _gradient)
    register("timed_gradient", TimedGrad, _gradient_fields, _timed_gradient)
    publish("jzch")
