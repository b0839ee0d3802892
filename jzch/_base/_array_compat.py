"""Makes jzch's classes raise helpful errors when they are used as arrays."""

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
    """A metaclass that puts a class's `_ADVICE` in its `repr`, which JAX and optax errors print."""

    _ADVICE: str

    def __repr__(cls) -> str:
        return f"<class 'jzch.{cls.__name__}': {cls._ADVICE}>"


def not_an_array(cls: _Class) -> _Class:
    """Makes each array operator that an `AdviceMeta` class lacks raise an error with its advice."""
    advice = vars(cls)["_ADVICE"]

    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise TypeError(f"{cls.__name__} is not an array, and has no {name}. {advice}.")

        return refuse

    def equals(self: object, other: object) -> Any:
        """Refuses an elementwise comparison, to which Python would silently answer False."""
        if other is not self and (isinstance(other, cls | int | float) or hasattr(other, "shape")):
            refusal("== or !=")()
        return other is self or NotImplemented

    methods: dict[str, Any] = {f"__{name}__": refusal(f"__{name}__") for name in _OPERATORS}
    # Setting `__array_ufunc__` to None makes NumPy defer to the reflected operators.
    for name, method in (methods | {"__eq__": equals, "__array_ufunc__": None}).items():
        if name not in vars(cls):
            setattr(cls, name, method)
    return cls


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Turns off a user's strict dtype and rank promotion within jzch. It is also a decorator."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
