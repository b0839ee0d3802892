"""Attaches facts to traced arrays, and keeps each for as long as its array is alive."""

import weakref
from typing import Generic, TypeVar

import jax

Fact = TypeVar("Fact")


class Notes(Generic[Fact]):
    """A dict keyed by tracers' identity. An array that crosses a `jit` gets a new identity."""

    def __init__(self) -> None:
        self._facts: dict[int, Fact] = {}

    def add(self, array: object, fact: Fact) -> None:
        """Records a fact about a tracer. It does nothing for a concrete array."""
        if isinstance(array, jax.core.Tracer):
            self._facts[id(array)] = fact
            weakref.finalize(array, self._facts.pop, id(array), None)

    def get(self, array: object) -> Fact | None:
        return self._facts.get(id(array))
