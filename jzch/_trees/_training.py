"""Pairs the tables of a model with their states, in the model's tree or in its optimizer's."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jzch._base import _links
from jzch._base._contract import TableState
from jzch._storage._spec import Spec
from jzch._storage._table import Table, arrays_of
from jzch._trees._contents import Contents, Expanded
from jzch._trees._names import dotted, name_of
from jzch._trees._states import States, no_state


class Training:
    """A tree with tables, and an optimizer's state, which may be None or within that tree."""

    def __init__(self, tree: Any, opt_state: Any, caller: str) -> None:
        self.contents, self._opt_state = Contents(tree, caller), opt_state

    @functools.cached_property
    def _optimizer(self) -> Expanded:
        return Expanded(self._opt_state)

    @functools.cached_property
    def states(self) -> States:
        return States((self.contents.tree, self._optimizer.tree))

    def names(self, at: int) -> list[str]:
        """The names of the tables of a stack."""
        return [name for name, (own, _) in self.contents.names.items() if own == at]

    def states_of(self, stacks: Collection[int], name: str | None = None) -> dict[int, list[int]]:
        """Returns the positions in `states` that hold each stack's state.

        A stack has several if optimizers take turns on it, or if the same arrays are in the tree
        and in the optimizer's state. It has none if no optimizer trains it, which is believed only
        if every state is another stack's.

        Args:
            name: If given, only states whose paths have this run of keys are considered.
        """
        claims = {
            place: best
            for place, best in self._claims.items()
            if not name or dotted(name) in dotted(self._paths[place])
        }
        lacks_states = not claims and (self._opt_state is not None or name)
        is_doubtful = lacks_states or not all(claims.values())
        found: dict[int, list[int]] = {}
        for at in stacks:
            scores = {place: best[at][0] for place, best in claims.items() if at in best}
            own = [*_highest(scores)]
            if not own and is_doubtful:
                raise no_state(name or (self.contents.paths[at] and self.names(at)[0]))
            turns = self._taking_turns(own, scores)
            found[at] = own = sorted({*own, *turns})
            if len({id(self.states[place].links) for place in own}) > 1 and own != turns:
                raise ValueError(
                    f"The states {[self._paths[i] for i in own]} all fit the table "
                    f"{self.names(at)[0]!r}. Say which with jzch.resize(..., name=)."
                )
            claimed = (other for place in own if place in scores for other in claims[place])
            if rivals := [other for other in claimed if other != at]:
                raise ValueError(
                    f"The state {self._paths[own[0]]!r} fits both {self.names(at)[0]!r} and "
                    f"{self.names(rivals[0])[0]!r}. Pass only the tables that it was made from."
                )
        return found

    def _taking_turns(self, best: Sequence[int], linked: Collection[int]) -> list[int]:
        """Returns the states that may stand together for one stack, given those that fit it best.

        They have one name for the stack. One trains it, or several that are shared, and any others
        are blank.
        """
        links = self.states.links
        trainers = [place for place in best if not _links.is_blank(links(place))]
        if not trainers:
            return []
        first = max(trainers, key=lambda place: len(self._table_name(place)))

        def belongs(place: int) -> bool:
            name = self._table_name(place)
            if _links.is_blank(links(place)):
                return name == self._table_name(first) and len(links(place)) == len(links(first))
            if _links.is_shared(links(place)) and _links.is_shared(links(first)):
                return place in linked and name in ("", self._table_name(first))
            return self.states[place].links is self.states[first].links

        return [*filter(belongs, self._paths)]

    def _table_name(self, place: int) -> str:
        """A state's path within its optimizer's `tables`. It is empty for a lone table's."""
        return f".{self._paths[place]}.".rpartition(".tables.")[2]

    @functools.cached_property
    def _claims(self) -> dict[int, dict[int, tuple[int, int]]]:
        """For each state, the stacks linked to it whose paths are most like its own, and how like.

        Untrained tables with one size and seed have the same links, so only paths tell them apart.
        """
        stacks = self.contents.stacks
        live = {at: arrays_of(stack) for at, stack in stacks.items() if isinstance(stack, Table)}
        claims = {}
        for place, linked in self.states.fitting(live).items():
            claims[place] = _highest({at: self._likeness(place, at) for at in linked})
        return claims

    def _likeness(self, place: int, at: int) -> tuple[int, int]:
        """Counts the last keys, and then the first keys, that a state shares with a stack."""
        ours, theirs = self._paths[place].split("."), self.contents.paths[at].split(".")
        is_beside = self.states.paths[place][0].idx == 0
        return _shared(ours[::-1], theirs[::-1]), is_beside * _shared(ours, theirs)

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return {place: name_of(keys[1:]) for place, keys in self.states.paths.items()}

    def updated(
        self, stacks: Mapping[int, Table], states: Mapping[int, tuple[TableState, Spec]]
    ) -> tuple[Any, Any]:
        """Returns the tree and the optimizer's state with these stacks and states in them."""
        both = States((self.contents.with_stacks(stacks), self._optimizer.tree))
        tree, opt_state = both.replaced(
            {place: state for place, (state, _) in states.items()},
            {place: spec for place, (_, spec) in states.items()},
        )
        return self.contents.updated(tree), self._optimizer.updated(opt_state)


def _highest(scores: Mapping[int, Any]) -> dict[int, Any]:
    best = max(scores.values(), default=None)
    return {key: score for key, score in scores.items() if score == best}


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, a, b)))
