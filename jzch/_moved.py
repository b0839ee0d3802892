"""Loads pickles that refer to jzch's private modules, classes and fields by name.

The tables here never grow, because jzch/_pickling.py writes no such names. Their strings are stored
data, so a rename changes only the Python names beside them.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jzch._base import _contract, _format
from jzch._grad import _replay
from jzch._in_place import _report
from jzch._inputs import _feature_batch, _row_layout
from jzch._ops import _collection, _sparse_grad
from jzch._storage import _config, _frozen, _placement, _policies, _spec, _table
from jzch.optim import _count, _guards, _partition

# Old private modules that defined public names. Such a name is looked up in the public package that
# contained the module.
_PUBLIC_HOMES = """
    _autodiff _bags _config _edit _ids _in_place _inspect _lookup _prune _resize _sparse_grad _table
    _grad._autodiff _in_place._report _inputs._bags _inputs._feature_batch _inputs._id_inputs
    _inputs._id_ops _inputs._ids _ops._edit _ops._inspect _ops._lookup _ops._plan _ops._prune
    _ops._recover _ops._resize _ops._retrieval _ops._sparse_grad _storage._config _storage._table
    checkpoint._contents checkpoint._handler checkpoint._restore checkpoint._save ffi._library
    interop._torchrec optim._adagrad optim._adam optim._count optim._guards optim._partition
    optim._per_row optim._rules optim._sgd optim._state serving._freeze serving._publisher
    serving._replica serving._saving tiers._disk_store tiers._host_store tiers._tier
"""
# Every other old path. A class whose module is slow to import is given by its stored name in
# jzch/_pickling.py.
_OLD_PATHS: dict[str, Any] = {
    "_base._contract.Batch": _contract.Batch,
    "_base._contract.Coding": _contract.Coding,
    "_base._contract.Part": _contract.Part,
    "_base._contract.Source": _contract.Source,
    "_base._contract.TableState": _contract.TableState,
    "_base._contract.Untouched": _contract.Untouched,
    "_base._format.Distribution": _format.Distribution,
    "_base._format.Entrance": _format.AdmissionKind,
    "_base._format.Policy": _format.Policy,
    "_base._format.Storage": _format.Storage,
    "_batch.Part": _contract.Part,
    "_collection.Collection": _collection.Collection,
    "_ffi.kernels.Batch": _contract.Batch,
    "_format.Policy": _format.Policy,
    "_grad._replay.Saved": _replay.Saved,
    "_in_place.InPlaceReport": _report.InPlaceReport,
    "_in_place.TableCopy": _report.TableCopy,
    "_in_place._report.InPlaceReport": _report.InPlaceReport,
    "_in_place._report.TableCopy": _report.TableCopy,
    "_inputs._feature_batch._assemble": _feature_batch._assemble,
    "_inputs._row_layout.Field": _row_layout.Field,
    "_ops._collection.Collection": _collection.Collection,
    "_ops._sparse_grad._Tag": _sparse_grad._Tag,
    "_ops._sparse_grad._no_key": _sparse_grad._no_key,
    "_placement.Devices": _placement.Devices,
    "_probes.Saved": _replay.Saved,
    "_spec.Member": _spec.TableSpec,
    "_spec.Place": _spec.Place,
    "_spec.Spec": _spec.Spec,
    "_storage._config.FeatureShape": _config.FeatureShape,
    "_storage._config.PlanRecord": _config.PlanRecord,
    "_storage._frozen.FrozenSpec": _frozen.FrozenSpec,
    "_storage._frozen.FrozenTable": _frozen.FrozenTable,
    "_storage._placement.Devices": _placement.Devices,
    "_storage._policies.Admission": _policies.Admission,
    "_storage._policies.Eviction": _policies.Eviction,
    "_storage._policies.Init": _policies.Init,
    "_storage._spec.Member": _spec.TableSpec,
    "_storage._spec.Place": _spec.Place,
    "_storage._spec.Spec": _spec.Spec,
    "linen._Declared": "linen.ordered_dict",
    "nnx._Arrays": "nnx.arrays",
    "nnx._Layout": "nnx.layout",
    "optim._count.SparseState": _count.SparseState,
    "optim._guards.SkipState": _guards.SkipState,
    "optim._partition.PartitionState": _partition.PartitionState,
    "optim._state.SparseState": _count.SparseState,
    "optim._state.TableState": _contract.TableState,
}
_MODULES = {
    f"jzch.{name}"
    for name in (*_PUBLIC_HOMES.split(), *(path.rpartition(".")[0] for path in _OLD_PATHS))
}


def _resolve(module: str, name: str) -> Any:
    found = _OLD_PATHS.get(f"{module}.{name}".removeprefix("jzch."))
    if isinstance(found, str):
        return _table.Table._constructor(found)  # type: ignore[attr-defined]
    if found is not None:
        return found
    package = importlib.import_module(module.partition("._")[0])
    if package.__name__ != module and name in package.__all__:
        return getattr(package, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Finder:
    """Creates an old module when a pickle imports it. It is asked last, so a real module wins."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_old = any(f"{module}.".startswith(f"{name}.") for module in _MODULES)
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        add_old_names()


def add_old_names() -> None:
    """Gives each loaded module in `_MODULES` a `__getattr__` that resolves its old names."""
    for name in _MODULES & sys.modules.keys():
        vars(sys.modules[name])["__getattr__"] = functools.partial(_resolve, name)


def accept_old_state(cls: Any, constructor: Callable[..., Any]) -> None:
    """Lets `cls` load from a pickle that stores a dict of its fields.

    The values are passed to `constructor` in order, so the stored field names do not matter.
    """

    def set_state(self: Any, state: dict[str, Any]) -> None:
        # `copy` brings the state of a user's subclass here too, and that has its present names.
        vars(self).update(vars(constructor(*state.values())) if type(self) is cls else state)

    cls.__setstate__ = set_state


def _old_gradient(*fields: Any) -> _sparse_grad.SparseGrad:
    """Builds a SparseGrad from pickled fields. One format starts with a tuple of unpacked parts."""
    if not isinstance(fields[0], tuple):
        return _sparse_grad.SparseGrad(*fields)
    parts, _, live, spec, features = fields
    words = jnp.zeros((*jnp.shape(live), 2), jnp.uint32)
    token = jax.random.wrap_key_data(words, impl=_sparse_grad._TOKEN)
    return _sparse_grad.skipped_unless(_sparse_grad.sparse_grad(parts, token, spec, features), live)


accept_old_state(_sparse_grad.SparseGrad, _old_gradient)
sys.meta_path.append(_Finder())
