"""The update that a sparse optimizer gives to `optax.apply_updates`."""

from typing import Any, NoReturn

from jzch._base._array_compat import AdviceMeta


class Replacement(metaclass=AdviceMeta):
    """Stands for the difference between two arrays, so that `old + replacement` is `new`.

    The kernel has already written the new table, and a real difference would be table-sized. This
    is not a pytree, or a following `optax.scale` would scale the table.
    """

    _ADVICE = (
        "A table's update is final, and only optax.apply_updates can use it, in the jit that made "
        "it. Put jzch.optim.scale and jzch.optim.clip_by_global_norm before the optimizer, give "
        "schedules as learning_rate, and keep stock transformations in the `dense` part of "
        "jzch.optim.partition. For apply_if_finite use jzch.optim.skip_nonfinite, and for "
        "MultiSteps jzch.value_and_grad with accumulate=True"
    )
    __array_ufunc__ = None  # Makes a NumPy array defer to __radd__.

    def __init__(self, old: Any, new: Any) -> None:
        self._old = old
        self._new = new

    def __radd__(self, param: Any) -> Any:
        if param is not self._old:
            raise ValueError(
                "This update was made from another table. Give optax.apply_updates the very "
                f"params that tx.update got, once, inside the same jit. {self._ADVICE}."
            )
        return self._new

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self._ADVICE}.")

    __add__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __neg__ = __pow__ = __abs__ = __array__ = astype = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"This is no array, and has no {name}. {self._ADVICE}.")

    def __repr__(self) -> str:
        return f"<{self._ADVICE}>"
