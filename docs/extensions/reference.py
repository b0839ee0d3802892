"""Makes autodoc show signatures as a user writes them, and link the names in docstrings."""

import inspect
import re

from flax import linen, nnx

import jzch

# Functions make these, so their constructors are private.
RESULTS = {
    "Admission",
    "Bags",
    "Carry",
    "Eviction",
    "FeatureBatch",
    "FrozenTable",
    "Ids",
    "Init",
    "Published",
    "SemiSync",
    "SparseGrad",
    "Stats",
    "Table",
    "TableFullWarning",
    "TableInfo",
}


class Verbatim(str):
    __repr__ = str.__str__


def parameters(value):
    """Those that a user gives to a function or a class, or None if it is not for calling."""
    hidden = {"self"}
    if not callable(value):
        return None
    if isinstance(value, type):
        if value.__name__ in RESULTS:
            return None
        if issubclass(value, linen.Module):
            hidden |= {"parent", "name"}
        if issubclass(value, nnx.Module):  # Its metaclass's `__call__` would hide this.
            value = value.__init__
    return [p for p in inspect.signature(value).parameters.values() if p.name not in hidden]


def signature(value):
    """With no annotations, and a default such as `jnp.float32` by its name."""

    def plain(parameter):
        default = parameter.default
        if isinstance(default, type) and default is not parameter.empty:
            default = Verbatim(default.__name__)
        return parameter.replace(annotation=parameter.empty, default=default)

    given = parameters(value)
    return "" if given is None else str(inspect.Signature([plain(p) for p in given]))


def show_signature(app, what, name, value, options, arguments, returned):
    return (signature(value), None) if arguments else None


def link_names(app, what, name, value, options, lines):
    """A name that has no entry stays plain code."""
    lines[:] = [re.sub(r"(?<![`:])`jzch(\.\w+)+`", r":py:obj:\g<0>", line) for line in lines]


def restore_module(cls):
    """Autodoc reads the order of members from `__module__`, which jzch sets to the public one."""
    for name, member in vars(cls).items():
        function = inspect.unwrap(getattr(member, "fget", member))
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if home.startswith("jzch.") and not name.startswith("_"):
            cls.__module__ = home


def setup(app):
    for package in (jzch, jzch.serving, jzch.tiers):
        for _, cls in inspect.getmembers(package, inspect.isclass):
            restore_module(cls)
    app.connect("autodoc-process-signature", show_signature)
    app.connect("autodoc-process-docstring", link_names)
    return {"parallel_read_safe": True}
