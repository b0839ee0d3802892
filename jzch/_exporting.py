"""Lets `jax.export` serialize programs that take or give tables and ids, as JSON."""

import dataclasses
import enum
import json
from typing import Any

import jax

from jzch._base._contract import Coding
from jzch._base._format import Distribution, Entrance, Policy, Storage
from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch
from jzch._inputs._ids import Ids
from jzch._inputs._row_layout import Field
from jzch._storage._frozen import FrozenSpec, FrozenTable
from jzch._storage._policies import Admission, Eviction, Init
from jzch._storage._spec import Member, Place, Spec
from jzch._storage._table import Table

# Saved programs have these names and the order of their fields. A new field needs a default.
_KINDS: dict[str, Any] = {
    "admission": Admission,
    "coding": Coding,
    "distribution": Distribution,
    "entrance": Entrance,
    "eviction": Eviction,
    "field": Field,
    "frozen": FrozenSpec,
    "init": Init,
    "member": Member,
    "place": Place,
    "policy": Policy,
    "spec": Spec,
    "storage": Storage,
    "tuple": lambda *fields: fields,
}
_NAMES = {kind: name for name, kind in _KINDS.items()} | {tuple: "tuple"}


def _plain(value: Any) -> Any:
    """One of `_KINDS` becomes a list of its name and its fields."""
    if type(value) not in _NAMES:
        return value
    if isinstance(value, enum.Enum):
        fields = [value.value]
    elif dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        fields = list(value)
    return [_NAMES[type(value)], *map(_plain, fields)]


def _rebuilt(value: Any) -> Any:
    return _KINDS[value[0]](*map(_rebuilt, value[1:])) if isinstance(value, list) else value


def install() -> None:
    for node in (Table, FrozenTable, Ids, Bags, FeatureBatch):
        jax.export.register_pytree_node_serialization(
            node,
            serialized_name=f"jzch.{node.__name__}",
            serialize_auxdata=lambda static: json.dumps(_plain(static)).encode(),
            deserialize_auxdata=lambda text: _rebuilt(json.loads(text)),
        )
