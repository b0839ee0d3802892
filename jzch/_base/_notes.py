"""Facts about traced arrays, kept for as long as the arrays are."""

import weakref
from typing import Generic, TypeVar

import jax

Fact = TypeVar("Fact")


class Notes(Generic[Fact]):
    """A dict by the identity of traced arrays. An array that crosses a `jit` has a new identity."""

    def __init__(self) -> None:
        self._facts: dict[int, Fact] = {}

    def add(self, array: object, fact: Fact) -> None:
        """Does nothing for a concrete array."""
        if isinstance(array, jax.core.Tracer):
            self._facts[id(array)] = fact
            weakref.finalize(array, self._facts.pop, id(array), None)

    def get(self, array: object) -> Fact | None:
        return self._facts.get(id(array))
