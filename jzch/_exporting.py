"""Lets `jax.export` serialize programs that take or give tables and ids, as JSON."""

import json
from typing import Any

import jax

from jzch._inputs._bags import Bags
from jzch._inputs._feature_batch import FeatureBatch
from jzch._inputs._ids import Ids
from jzch._pickling import PRIVATE_CLASSES, fields_of
from jzch._storage._frozen import FrozenTable
from jzch._storage._policies import Admission, Eviction, Init
from jzch._storage._table import Table

# Exported programs and Keras' files store these names, and each class's fields in order. A new
# field needs a default.
_KINDS: dict[str, Any] = {
    **PRIVATE_CLASSES,
    "admission": Admission,
    "eviction": Eviction,
    "init": Init,
    "tuple": lambda *fields: fields,
}
_NAMES = {kind: name for name, kind in _KINDS.items()} | {tuple: "tuple"}


def to_plain(value: Any) -> Any:
    """Converts an instance of one of `_KINDS` to a JSON list of its name and its fields."""
    if type(value) not in _NAMES:
        return value
    return [_NAMES[type(value)], *map(to_plain, fields_of(value))]


def from_plain(value: Any) -> Any:
    """Undoes `to_plain`."""
    return _KINDS[value[0]](*map(from_plain, value[1:])) if isinstance(value, list) else value


def install() -> None:
    for node in (Table, FrozenTable, Ids, Bags, FeatureBatch):
        jax.export.register_pytree_node_serialization(
            node,
            serialized_name=f"jzch.{node.__name__}",
            serialize_auxdata=lambda static: json.dumps(to_plain(static)).encode(),
            deserialize_auxdata=lambda text: from_plain(json.loads(text)),
        )
