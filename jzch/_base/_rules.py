"""The registry of optimizers' rules. Each is defined in jzch/optim, beside its constructor."""

import dataclasses
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jzch._base import _checks
from jzch._base._format import MAX_RULES, SETTING_WORDS

# A setting is a float, a whole number that is not negative, or one of some named variants.
Kind = type[float] | type[int] | tuple[str, ...]

RULES: dict[int, "Rule"] = {}

_PER_ROW, _WIDTH_BITS = 2**31, 19


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """The twin in JAX of an entry of csrc/common/rules/. Making one registers it.

    Attributes:
        number: Checkpoints and stores have it, so a rule keeps it for good.
        name: Of its constructor in `jzch.optim`.
        settings: Those beside the learning rate, in the order of the kernels' struct.
        update: `update(s, w, g, *state)` gives the new w and state of some rows. `s` is from
            `decode`. Vectors are [rows, features], and scalars [rows, 1].
        vectors, scalars: A row's state is so many float vectors, and then words of these kinds.
        fault: Gives a `Fault` if the settings `s` cannot be used, and otherwise zero.
    """

    number: int
    name: str
    settings: Mapping[str, Kind]
    update: Callable[..., tuple[jax.Array, ...]]
    vectors: int = 0
    scalars: tuple[type[float] | type[int], ...] = ()
    fault: Callable[[Any], jax.Array] | None = None

    def __post_init__(self) -> None:
        _checks.integer("A rule's number", self.number, 0, MAX_RULES - 1)
        _checks.integer("A rule's count of settings", len(self.settings), 0, SETTING_WORDS)
        if (other := RULES.get(self.number, self)).name != self.name:
            raise ValueError(f"{self.name} cannot have the number {self.number} of {other.name}.")
        RULES[self.number] = self

    def __reduce__(self) -> Any:
        return numbered, (self.number,)

    def words(self, features: int) -> int:
        """The width of a row's state."""
        return self.vectors * features + len(self.scalars)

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

    def decode(self, control: Any) -> SimpleNamespace:
        """The `rate`, the `step` and the settings. A variant is a dict of which name was chosen."""
        values = dict(control.settings or {})
        for name, kind in self.settings.items():
            if isinstance(kind, tuple):
                values[name] = {variant: values[name] == i for i, variant in enumerate(kind)}
        return SimpleNamespace(rate=control.rate, step=control.step, **values)

    def apply(
        self, control: Any, w: jax.Array, g: jax.Array, words: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The new weights and state of some rows."""
        kinds = (float,) * self.vectors + self.scalars
        sizes = [w.shape[1]] * self.vectors + [1] * len(self.scalars)
        pairs = zip(jax.lax.split(words, sizes, axis=1) if sizes else (), kinds, strict=True)
        w, *state = self.update(self.decode(control), w, g, *(x.view(_dtype(k)) for x, k in pairs))
        return w, jnp.concatenate([words[:, :0], *(part.view(jnp.uint32) for part in state)], 1)


@dataclasses.dataclass(frozen=True)
class PerRow:
    """A rule of the user's. The kernels only give its ids their rows, with zero state in new ones.

    Attributes:
        number: From its top: a set bit, 12 bits that stand for the form of a row's state, and the
            width of that state. So a checkpoint or a store needs nothing else to know it by.
        apply: As `Rule.apply`, with a last argument of two random words for each row, which follow
            from its id. It is None where only the number is known or needed.
    """

    number: int
    apply: Any = None
    name = "per_row"

    @classmethod
    def of(cls, form: int, words: int, apply: Any) -> "PerRow":
        return cls(_PER_ROW | form % 2**12 << _WIDTH_BITS | words, apply)

    def words(self, features: int) -> int:
        return self.number % 2**_WIDTH_BITS


def find(number: int) -> Rule | PerRow | None:
    return PerRow(number) if number >= _PER_ROW else RULES.get(number)


def numbered(number: int) -> Rule | PerRow:
    if (rule := find(number)) is None:
        raise ValueError(
            f"This optimizer state is of rule {number}, which this version of jzch does not have. "
            "Upgrade jzch."
        )
    return rule


def _dtype(kind: Kind) -> Any:
    return np.float32 if kind is float else np.uint32


def _word(value: Any, kind: Kind) -> Any:
    value = kind.index(value) if isinstance(kind, tuple) else value
    # Outside `jit`, JAX would take some 60 microseconds for each.
    return value.astype(_dtype(kind)) if isinstance(value, jax.Array) else _dtype(kind)(value)
