"""Meets the habits that users bring from arrays, mostly with errors that name the jzch way."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import jax

_Class = TypeVar("_Class", bound=type)

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "matmul")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_OTHERS = ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "array", "getitem", "setitem")
_OPERATORS = (*(side + name for name in _BINARY + _BITWISE for side in ("", "r")), *_OTHERS)


class AdviceMeta(type):
    """Of a class whose `repr` has its `_ADVICE`, since JAX's and optax's errors print that."""

    _ADVICE: str

    def __repr__(cls) -> str:
        return f"<class 'jzch.{cls.__name__}': {cls._ADVICE}>"


def not_an_array(cls: _Class) -> _Class:
    """Makes each operator of arrays that an `AdviceMeta` class lacks raise its advice."""
    advice = vars(cls)["_ADVICE"]

    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise TypeError(f"{cls.__name__} is not an array, and has no {name}. {advice}.")

        return refuse

    def equals(self: object, other: object) -> Any:
        """Python would say False, where an array compares its elements."""
        if other is not self and (isinstance(other, cls | int | float) or hasattr(other, "shape")):
            refusal("== or !=")()
        return other is self or NotImplemented

    methods: dict[str, Any] = {f"__{name}__": refusal(f"__{name}__") for name in _OPERATORS}
    # The last makes NumPy defer to the reflected operators.
    for name, method in (methods | {"__eq__": equals, "__array_ufunc__": None}).items():
        if name not in vars(cls):
            setattr(cls, name, method)
    return cls


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """A user's strict promotion is for their own arithmetic. It also serves as a decorator."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
