"""Finds tables and optimizer state where only the paths of the leaves are known.

Paths are all that a checkpoint records of a tree, and all that NNX state keeps of an optimizer's.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jzch._trees._names import BOX, Path, bare, endings, saved_name, split
from jzch._trees._nodes import is_table
from jzch._trees._states import has_state_fields, is_state


class StatePaths(NamedTuple):
    """The paths of one table's optimizer state, and that table's name within the parameters."""

    links: Path
    rows: Path | None
    count: Path | None  # type: ignore[assignment]
    table: str

    @property
    def holders(self) -> list[Path]:
        """The paths that identify this state's optimizer.

        The first is the optimizer's own path. The others leave out the key under which `partition`
        may hold that optimizer in its dict.
        """
        ends = [n for n, key in enumerate(self.links) if key == "tables"]
        path = bare(self.count)[:-1] if self.count else bare(self.links[: ends[-1]])
        keyless = (path[: n + 1] + path[n + 2 :] for n, key in enumerate(path) if key == "tables")
        return [*map(split, (path, *keyless))]

    def parameters(self, at: Path) -> Path:
        """Returns the path of the parameters given to `init`, if this state's table is at `at`."""
        name = split((saved_name(at),))
        return name[: len(name) - len(split((self.table,)))]


class _Siblings(Mapping[str, Any]):
    """The leaves that have one parent, by their own keys."""

    def __init__(self, leaves: Mapping[Path, Any]) -> None:
        self.paths: dict[str, Path] = {}
        self._leaves = leaves

    def __getitem__(self, key: str) -> Any:
        return self._leaves[self.paths[key]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


class Outline:
    """Groups the leaves of a tree into tables and optimizer states, by their paths.

    Attributes:
        tables: By the path of each table, the paths of its arrays.
        states: By the path of each table's state within an optimizer's state, its `StatePaths`.
        parts: By path, the field name of each leaf that belongs to a table or to a table's
            optimizer state.
    """

    def __init__(self, leaves: Mapping[Path, Any]) -> None:
        nodes: dict[Path, _Siblings] = {}
        for path in leaves:
            if field := path[:-1] if path[-1:] == (BOX,) else path:
                nodes.setdefault(field[:-1], _Siblings(leaves)).paths[field[-1]] = path
        self.tables = {at: node.paths for at, node in nodes.items() if is_table(node)}
        holders = (node for node in nodes.values() if is_table(node) or is_state(node))
        self.parts = {path: field for node in holders for field, path in node.paths.items()}
        self.states: dict[Path, StatePaths] = {}
        for at, node in nodes.items():
            starts = [i for i, key in enumerate(at) if key == "tables"]
            counted = [i for i in starts if "count" in nodes.get(at[:i], ())]
            # A node beside an optimizer's `count` is taken for a state whatever its dtype, so that
            # a state that was cast is found, and can be refused.
            if starts and (has_state_fields(node) if counted else is_state(node)):
                start = (counted or starts)[-1]
                count = nodes[at[:start]].paths["count"] if counted else None
                links, rows = node.paths["links"], node.paths.get("rows")
                self.states[at] = StatePaths(links, rows, count, saved_name(at[start + 1 :]))

    def tables_named_like(self, state: StatePaths) -> list[Path]:
        """Returns the paths of the tables that this state may belong to, judging by names."""
        return self._tables_named_like[state]

    def states_for(self, table: Path) -> list[Path]:
        """The states that have this table among the tables named like them."""
        return self._states_for.get(table, [])

    @functools.cached_property
    def _states_for(self) -> dict[Path, list[Path]]:
        found = collections.defaultdict(list)
        for at, state in self.states.items():
            for table in self.tables_named_like(state):
                found[table].append(at)
        return found

    @functools.cached_property
    def _tables_named_like(self) -> dict[StatePaths, list[Path]]:
        """Matches each state to the tables whose paths end in its table's name.

        Several tables may match. All the tables of one optimizer share the path of its parameters,
        so the matches that are kept are those whose prefix fits the most of that optimizer's
        states.
        """
        ending_in = collections.defaultdict(list)
        for at in self.tables:
            for ending in endings(saved_name(at)):
                ending_in[ending].append(at)
        starts = {
            s: {at: s.parameters(at) for at in ending_in[s.table]} for s in self.states.values()
        }
        voters = collections.defaultdict(set)
        for state, own in starts.items():
            for holder, start in itertools.product(state.holders, own.values()):
                voters[holder, start].add(state)
        found = {}
        for state, own in starts.items():
            votes = {
                at: len(set().union(*(voters[holder, start] for holder in state.holders)))
                for at, start in own.items()
            }
            most = max(votes.values(), default=0)
            found[state] = [at for at in own if votes[at] == most]
            # If `params` was itself a table, its state has the default name "table", and may belong
            # to a table of any name.
            if state.table == "table" and most < 2:
                found[state] = list(self.tables)
        return found
