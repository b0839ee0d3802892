"""The registry of optimizers' rules. Each is defined in jzch/optim, beside its constructor."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jzch._base import _checks
from jzch._base._format import SETTING_WORDS, Edit

# A setting is a float, a whole number that is not negative, or one of some named variants.
Kind = type[float] | type[int] | tuple[str, ...]

RULES: dict[int, "Rule"] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """What Python knows of an entry of csrc/common/rules/. Making one registers it.

    Attributes:
        number: Checkpoints and stores have it, so a rule keeps it for good.
        name: Of its constructor in `jzch.optim`.
        settings: Those beside the learning rate, in the order of the kernels' struct.
        vectors, scalars: A row's state is so many float vectors, and then so many words.
    """

    number: int
    name: str
    settings: Mapping[str, Kind]
    vectors: int = 0
    scalars: int = 0

    def __post_init__(self) -> None:
        _checks.whole("A rule's number", self.number, 0, Edit.ASSIGN - 1)
        _checks.whole("A rule's count of settings", len(self.settings), 0, SETTING_WORDS)
        if (other := RULES.get(self.number, self)).name != self.name:
            raise ValueError(f"{self.name} cannot have the number {self.number} of {other.name}.")
        RULES[self.number] = self

    def __int__(self) -> int:
        return self.number

    def __reduce__(self) -> Any:
        return numbered, (self.number,)

    def words(self, features: int) -> int:
        """The width of a row's state."""
        return self.vectors * features + self.scalars

    def check(self, values: Mapping[str, Any]) -> None:
        """Raises unless these are exactly its settings, and each variant is one that it has."""
        if set(values) != set(self.settings):
            raise TypeError(f"{self.name} has the settings {[*self.settings]}, not {[*values]}.")
        for name, kind in self.settings.items():
            if isinstance(kind, tuple):
                _checks.choice(name, values[name], kind)

    def encode(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The settings as float32 and uint32 scalars. A variant becomes its position."""
        self.check(values)
        return {name: _word(values[name], kind) for name, kind in self.settings.items()}


def _word(value: Any, kind: Kind) -> Any:
    value = kind.index(value) if isinstance(kind, tuple) else value
    dtype = np.float32 if kind is float else np.uint32
    # Outside `jit`, JAX would take some 60 microseconds for each.
    return value.astype(dtype) if isinstance(value, jax.Array) else dtype(value)


def numbered(number: int) -> Rule:
    if number not in RULES:
        raise ValueError(
            f"This optimizer state is of rule {number}, which this version of jzch does not have. "
            "Upgrade jzch."
        )
    return RULES[number]
