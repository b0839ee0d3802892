"""Finds tables and optimizer state where only the paths of the leaves are known.

Paths are all that a checkpoint records of a tree, and all that NNX state keeps of an optimizer's.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jzch._trees._names import BOX, Path, saved_name
from jzch._trees._nodes import is_table
from jzch._trees._states import has_state_fields, is_state


class StatePaths(NamedTuple):
    """The paths of one table's optimizer state, and that table's name within the parameters."""

    links: Path
    rows: Path | None
    count: Path | None  # type: ignore[assignment]
    table: str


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
    """What some leaves are part of.

    Attributes:
        tables: The path of each array of each table.
        states: Those of tables that stand in an optimizer's whole state.
        parts: The field of each leaf that belongs to a table, or to any table's optimizer state.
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
            # Beside a count, even a state that was cast is known for one, so that it is refused.
            if starts and (has_state_fields(node) if counted else is_state(node)):
                start = (counted or starts)[-1]
                count = nodes[at[:start]].paths["count"] if counted else None
                links, rows = node.paths["links"], node.paths.get("rows")
                self.states[at] = StatePaths(links, rows, count, saved_name(at[start + 1 :]))

    def namesakes(self, state: StatePaths) -> list[Path]:
        """The tables that may be this state's. One that was the whole of `params` has any name."""
        suffix = f".{state.table}"
        return [
            at for at in self.tables if suffix == ".table" or f".{saved_name(at)}".endswith(suffix)
        ]
