"""Lists the package's public names."""

import inspect
import types

from flax import linen

import jzch

LINEN_FIELDS = {"parent", "name", "scope"}  # Linen gives these to every module.
OVERRIDDEN = {"__call__", "call", "compile"}  # jzch gives these inherited methods other arguments.


def public(module=jzch):
    """Every public object by its dotted name, with the members that jzch gives its classes."""
    for short in [*module.__all__, *(["keras"] if module is jzch else [])]:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if isinstance(value, types.ModuleType):
            yield from public(value)
            continue
        yield name, value
        if isinstance(value, type):
            yield from ((f"{name}.{key}", getattr(value, key, None)) for key in members(value))


def members(cls):
    def is_ours(value):  # Flax adds methods to the classes that it wraps.
        value = getattr(value, "fget", value)
        return not callable(value) or value.__module__.partition(".")[0] == "jzch"

    foreign = [base for base in cls.__mro__ if not is_ours(base)]
    inherited = {key for base in foreign for key in (*vars(base), *inspect.get_annotations(base))}
    if issubclass(cls, linen.Module):
        inherited |= LINEN_FIELDS
    own = {*vars(cls), *inspect.get_annotations(cls)} - (inherited - OVERRIDDEN)
    fields = inspect.get_annotations(cls)  # A field's default may be foreign, as float32 is.
    own = {key for key in own if key in fields or is_ours(getattr(cls, key, None))}
    return {key for key in own if key == "__call__" or not key.startswith("_")}
