"""Records the call that made an optimizer, so that a saved Keras model can make it again."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Optimizer = TypeVar("_Optimizer")

CONSTRUCTORS: dict[str, Callable[..., Any]] = {}


def recorded(make: Callable[_Arguments, _Optimizer]) -> Callable[_Arguments, _Optimizer]:
    """Decorates a constructor, so that `recipe_of` knows its results."""
    signature = inspect.signature(make)

    @functools.wraps(make)
    def constructor(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Optimizer:
        optimizer = make(*args, **kwargs)
        vars(optimizer)["_recipe"] = make.__name__, signature.bind(*args, **kwargs).arguments
        return optimizer

    CONSTRUCTORS[make.__name__] = constructor
    return constructor


def recipe_of(optimizer: object) -> tuple[str, dict[str, Any]] | None:
    """Returns the name of the constructor that made `optimizer` and its arguments, or None."""
    return getattr(optimizer, "_recipe", None)
