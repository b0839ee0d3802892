"""Saves and restores a model's settings, such as a combiner, a function or dropout's mode.

A file stores them as JSON. Loading can only set an attribute that `like` already has, and only to a
plain value. It never imports or calls anything that the file names.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch import _trees
from jzch._inputs._batch import COMBINERS
from jzch._ops._collection import Collection
from jzch._storage._config import Feature, TableConfig

# Maps each module's dotted path to its attributes by name, or to None if only its state was saved.
Settings = dict[str, Any]

# A trainer publishes in train mode, so a `like` in eval mode must stay in it.
_EVAL_MODE = {
    "deterministic": True,
    "inference": True,
    "use_running_average": True,
    "train": False,
    "training": False,
    "is_training": False,
}
# Each name is that of a dropout rate only in a module that also has this switch.
_DROPOUT_RATES = {"rate": "deterministic", "dropout_rate": "deterministic", "p": "inference"}
# Any other string may be a secret, such as a token, so a file has only a digest of it.
_PUBLIC_WORDS = (*COMBINERS, "init", "zeros")
# A value nested deeper than _DEEPEST is saved as unknown. A container longer than _LONGEST is saved
# as a digest.
_DEEPEST, _LONGEST = 8, 1000
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
# Values of these types are neither saved nor restored, since a server has its own devices.
_PLACEMENTS = (
    jax.sharding.Sharding,
    jax.sharding.Mesh,
    jax.sharding.AbstractMesh,
    jax.P,
    jax.Device,
)


class _Named(NamedTuple):
    """A value that a file identifies only by a function's name, an enum's name, or a digest."""

    kind: str
    name: str


class _Dict(NamedTuple):
    """A saved dict, whose keys are replaced by their digests."""

    items: dict[str, Any]


_UNKNOWN, _PLACEMENT = _Named("object", "that no file can hold"), _Named("placement", "on devices")


def described(modules: Mapping[str, Any]) -> Settings:
    """The JSON for these modules."""
    return {
        path: {name: description_of(value) for name, value in _attributes(module).items()}
        for path, module in modules.items()
    }


def parsed(settings: Settings) -> Settings:
    """Undoes `described`, as far as that is possible."""
    return {
        path: attributes and {name: parsed_value(value) for name, value in attributes.items()}
        for path, attributes in settings.items()
    }


def apply(settings: Settings, modules: Mapping[str, Any]) -> None:
    """Sets the parsed settings on new modules. It replaces attributes, and mutates no value."""
    for path in modules.keys() & settings.keys():
        if settings[path] is None:
            raise ValueError(
                f"{repr(path) if path else 'The model'} was saved as an NNX state, which has no "
                "settings such as a combiner, but `like` has a module there. Save the module "
                "itself. Or give `like` nnx.state(module), and nnx.merge the result with a graph "
                "of the same settings."
            )
        vars(modules[path]).update(_changes(path, _attributes(modules[path]), settings[path]))


def merged_leaf(path: str, own: Any, saved: Any) -> Any:
    """Returns what is served for a setting that is a leaf, given its parsed description."""
    owner, _, name = path.rpartition(".")
    return _changes(owner, {name: own}, {name: saved}).get(name, own)


def is_dropout_off(name: Any, value: Any, has: Callable[[str], bool]) -> bool:
    """Whether an attribute is a dropout rate of 0. `has` tells its module's other attributes."""
    is_zero = type(value) in (int, float) and value == 0
    return is_zero and name in _DROPOUT_RATES and has(_DROPOUT_RATES[name])


def _attributes(module: Any) -> dict[str, Any]:
    """A module's attributes, without those that NNX keeps for its own use."""
    pairs = vars(module).items()
    return {k: v for k, v in pairs if not k.startswith("_pytree__") and k != "_length"}


def _fields(value: Any) -> Mapping[str, Any] | None:
    """The named fields of a collection, dataclass or named tuple, or None for any other value."""
    if isinstance(value, Collection):
        return value._features
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None


def _with_fields(value: Any, changes: dict[str, Any]) -> Any:
    if isinstance(value, tuple):
        return value._replace(**changes)  # type: ignore[attr-defined]
    new = copy.copy(value)
    for name, field in changes.items():
        object.__setattr__(new, name, field)
    return new


def description_of(value: Any, depth: int = 0) -> Any:
    if isinstance(value, enum.Enum):
        return {"enum": value.name}
    if isinstance(value, np.bool_ | np.integer | np.floating) and value.dtype.kind != "m":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if type(value) is str and value not in _PUBLIC_WORDS:
        return {"digest": _digest(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Feature):  # Its table's name is no secret: the file has it anyway.
        fields: Any = dataclasses.asdict(value)
        # Stored digests cover this description, so `pooled` and `touch` appear only when False.
        return {"fields": {name: each for name, each in fields.items() if each is not True}}
    # A range of shards only has meaning on the trainer's mesh.
    if isinstance(value, TableConfig) and isinstance(value.placement, range):
        value = dataclasses.replace(value, placement=TableConfig.placement)
    if _is_dtype(value):
        return {"dtype": jnp.dtype(value).name}
    if isinstance(value, _PLACEMENTS):
        return {"placement": None}
    if depth < _DEEPEST and not (_trees.nnx_of(value) or _trees.is_table(value)):
        fields = _fields(value)
        if fields is not None and (len(fields) <= _LONGEST or isinstance(value, Collection)):
            return {
                "fields": {key: description_of(each, depth + 1) for key, each in fields.items()}
            }
        if type(value) in (tuple, list) and len(value) <= _LONGEST:
            return {type(value).__name__: [description_of(each, depth + 1) for each in value]}
        if type(value) is dict and len(keys := _keys(value)) == len(value):
            return {"dict": [[d, description_of(value[key], depth + 1)] for d, key in keys.items()]}
        if (contents := _contents(value, depth + 1)) is not None:
            return {"contents": _digest(repr(contents))}
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        return {"function": name}
    return {}


def _digest(text: str) -> str:
    return hashlib.blake2s(text.encode(errors="surrogatepass"), digest_size=4).hexdigest()


def _keys(value: dict[Any, Any]) -> dict[str, Any]:
    """Maps digests to a dict's keys, since keys too may be secrets. A long dict gives no keys."""
    keys = value if len(value) <= _LONGEST else ()
    return {_digest(repr(description_of(key))): key for key in keys}


def _contents(value: Any, depth: int) -> Any:
    """The contents of a value that a file can compare but not restore, or None if it cannot.

    The result is the same in every process, so its digest can be compared.
    """

    def listed(items: Any) -> list[Any]:
        is_flat = {*map(type, items)} <= _SCALARS  # This is a fast path for long vocabularies.
        return [*items] if is_flat else [description_of(each, depth) for each in items]

    if isinstance(value, functools.partial):
        return listed([value.func, value.args, sorted(value.keywords.items())])
    if isinstance(value, Mapping):
        return listed(value.keys()), listed(value.values())
    if isinstance(value, set | frozenset):
        return sorted(map(repr, listed(value)))
    if isinstance(value, tuple | list):
        return listed(value)
    if isinstance(value, slice | range):
        return listed([value.start, value.stop, value.step])
    return value if type(value) in _SCALARS else None


def _is_dtype(value: Any) -> bool:
    """Whether a value is a numeric dtype: `jnp.float32`, `np.dtype("float32")` and the like."""
    is_type = isinstance(value, type) and (issubclass(value, np.generic) or hasattr(value, "dtype"))
    with contextlib.suppress(TypeError, ValueError):
        return (is_type or isinstance(value, np.dtype)) and jnp.issubdtype(
            jnp.dtype(value), jnp.number
        )
    return False


def parsed_value(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case {"float": str(text)}:
            return float(text)
        case {"dtype": str(name)}:
            return jnp.dtype(name)
        case {"list": list(items)}:
            return list(map(parsed_value, items))
        case {"tuple": list(items)}:
            return tuple(map(parsed_value, items))
        case {"fields": dict(fields)}:
            return {key: parsed_value(each) for key, each in fields.items()}
        case {"dict": list(pairs)}:
            return _Dict({key: parsed_value(each) for key, each in pairs})
        case {"placement": None}:
            return _PLACEMENT
        case {"contents": str(name)}:
            return _Named("value with the digest", name)
        case {"digest": str(name)}:
            return _Named("string with the digest", name)
        case {"enum": str(name)}:
            return _Named("enum", name)
        case {"function": str(name)}:
            return _Named("function", name)
    return _UNKNOWN


def _is_plain(value: Any) -> bool:
    """Whether a parsed value is the complete saved value, with no part only named or described."""
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return not isinstance(value, dict | _Dict | _Named)


def _changes(path: str, own: Mapping[Any, Any], saved: Mapping[Any, Any]) -> dict[Any, Any]:
    changes = {}
    for name, value in own.items():
        in_eval_mode = name in _EVAL_MODE and value is _EVAL_MODE[name]
        if name not in saved or in_eval_mode or is_dropout_off(name, value, own.__contains__):
            continue
        if name in _EVAL_MODE and type(value) is type(saved[name]) is bool:
            changes[name] = saved[name]
        else:
            changes[name] = _merged(f"{path}.{name}".lstrip("."), value, saved[name])
    return {name: value for name, value in changes.items() if value is not own[name]}


def _features(path: str, own: Collection, saved: Mapping[str, Any]) -> dict[str, Feature]:
    """A collection's own features as they were saved, in the order that `concatenate` follows."""
    owner = path.rpartition(".")[0]
    collection = f"the collection {owner!r}" if owner else "the collection"
    if lacking := [name for name in own._features if name not in saved]:
        raise ValueError(
            f"In `like`, {collection} has the features {lacking}, but the saved features are "
            f"{list(saved)}. Remove them from `like`, or declare them in the saved model too."
        )
    order = [name for name in saved if name in own._features]
    if len(order) < len(saved) and order != list(own._features):
        raise ValueError(
            f"In `like`, {collection} has some of the saved features, in the order "
            f"{list(own._features)}, but they were saved in the order {order}. That decides the "
            "columns of concatenate=True, so declare them in the saved order."
        )
    features = own._features | _changes(path, own._features, saved)
    for name, feature in features.items():
        if feature.table not in own._configs:
            raise ValueError(
                f"The feature {name!r} was saved with the table {feature.table!r}, but in `like`, "
                f"{collection} has only the tables {list(own._configs)}. Add that table to `like`."
            )
    return {name: features[name] for name in order}


def _merged(path: str, own: Any, saved: Any) -> Any:
    """The saved value, with `own` for the parts that a file cannot hold."""
    has = parsed_value(description_of(own))
    # This compares reprs, since `==` takes 1 for True, and NumPy takes None for float64.
    if has is _PLACEMENT or saved is _PLACEMENT or repr(has) == repr(saved):
        return own
    if type(has) is type(saved) is bool:  # Either value could be the one that turns training off.
        raise ValueError(
            f"{path!r} was saved as {saved}, but `like` has {has}, and it may be a switch between "
            "training and serving. Set it as it is to be served, both in `like` and on the model "
            "that is saved or published."
        )
    if type(has) in (tuple, list) and type(saved) in (tuple, list) and len(has) == len(saved):
        return type(saved)(_merged(f"{path}.{i}", own[i], each) for i, each in enumerate(saved))
    if _is_plain(has) and _is_plain(saved):
        return saved
    if isinstance(own, Feature) and isinstance(saved, dict):
        defaults = dataclasses.asdict(Feature(own.table))
        return _with_fields(own, {name: saved.get(name, each) for name, each in defaults.items()})
    if isinstance(own, Collection) and isinstance(saved, dict):
        return _with_fields(own, {"_features": _features(path, own, saved)})
    if isinstance(own, Collection) and saved is _UNKNOWN and len(own._features) > _LONGEST:
        return own  # Some files do not record the features of so large a collection.
    if isinstance(own, TableConfig) and isinstance(saved, dict):
        saved = {name: each for name, each in saved.items() if name != "placement"}
    if isinstance(has, dict) and isinstance(saved, dict):
        return _with_fields(own, _changes(path, _fields(own) or {}, saved))
    if isinstance(has, _Dict) and isinstance(saved, _Dict) and {*has.items} == {*saved.items}:
        keys = _keys(own)
        items = {keys[digest]: each for digest, each in saved.items.items()}
        return {key: own[key] for key in items} | _changes(path, own, items)
    if isinstance(own, enum.Enum):
        for name, member in type(own).__members__.items():
            if saved == _Named("enum", name):
                return member
    was = f"the {saved.kind} {saved.name}" if isinstance(saved, _Named) else f"{saved!r:.80}"
    if isinstance(saved, _Dict):
        was = f"a dict of length {len(saved.items)} with other keys"
    raise ValueError(
        f"{path!r} was saved as {was}, but `like` has {own!r:.80}, and a file cannot replace "
        "that. Make `like` as the saved model was made."
    )
