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

# A setting is a float, an integer that is not negative, or one of some named variants.
Kind = type[float] | type[int] | tuple[str, ...]

RULES: dict[int, "Rule"] = {}

_PER_ROW, _SHARED, _WIDTH_BITS = 2**31, 2**30, 19
OWNER_WORDS = 2  # The words with which a row of a shared state names its id.


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """The JAX version of an update rule in csrc/common/rules/. Creating a `Rule` registers it.

    Attributes:
        number: The rule's id. Checkpoints and stores record it, so it must never change.
        name: The name of its constructor in `jzch.optim`.
        settings: Its settings other than the learning rate, in the order of the kernels' struct.
        update: `update(s, w, g, *state)` gives the new w and state of some rows. `s` is from
            `decode`. Vectors are [rows, features], and scalars [rows, 1].
        vectors: The number of float vectors that a row's state starts with.
        scalars: The type of each 32-bit scalar that follows them.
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
        """Returns the number of 32-bit words in a row's state."""
        return self.vectors * features + len(self.scalars)

    def check(self, values: Mapping[str, Any]) -> None:
        """Raises unless `values` has exactly this rule's settings, with valid variants."""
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
        """Returns the `rate`, the `step` and the settings, as the attributes of one object.

        A setting with variants becomes a dict that says, for each name, whether it was chosen.
        """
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
    """A user's own rule. The kernels only give ids their rows, and zero the state of new rows.

    Attributes:
        number: From the highest bit down: a set bit, a 12-bit digest of the structure of a row's
            state, and that state's width. A checkpoint or a store identifies the rule by this.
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


@dataclasses.dataclass(frozen=True)
class Shared:
    """Identifies the state of an optimizer with `shared=True`. No kernel sees this number.

    Attributes:
        number: From the highest bit down: a clear bit and a set one, 11 bits for the optimizer's
            own rule, and the width of a row's state. The 11 bits have a `Rule`'s number, or a
            higher one that follows from a `PerRow`'s digest.
    """

    number: int

    @classmethod
    def of(cls, rule: Rule | PerRow, features: int) -> "Shared":
        kind, words = rule.number, rule.words(features)
        if isinstance(rule, PerRow):
            kind = MAX_RULES + (rule.number >> _WIDTH_BITS) % (2**11 - MAX_RULES)
        return cls(_SHARED | kind << _WIDTH_BITS | (words and words + OWNER_WORDS))

    @property
    def name(self) -> str:
        own = RULES.get(self.number % _SHARED >> _WIDTH_BITS, PerRow)
        return f"{own.name}(shared=True)"

    def words(self, features: int) -> int:
        return self.number % 2**_WIDTH_BITS


# What the number in an optimizer state's links stands for.
StateKind = Rule | PerRow | Shared


def find(number: int) -> StateKind | None:
    if number >= _SHARED:
        return PerRow(number) if number >= _PER_ROW else Shared(number)
    return RULES.get(number)


def numbered(number: int) -> StateKind:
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
    # NumPy converts plain numbers, since outside `jit` each would cost a JAX dispatch.
    return value.astype(_dtype(kind)) if isinstance(value, jax.Array) else _dtype(kind)(value)
