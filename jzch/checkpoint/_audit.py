"""Checks that a table is undamaged, and that optimizer state belongs to it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jzch._base import _format, _links, _rules
from jzch._base._checks import leaf_fault
from jzch._base._format import Head, Layout, Link
from jzch._storage import _config, _create, _heads
from jzch._storage._heads import Words
from jzch._trees import Outline, Path
from jzch._trees._table_names import Labels


class Audit:
    """Checks the tables and optimizer states of a tree, which may be in memory or on disk.

    Each of the `leaves` has a shape and a dtype, and `read` returns one as a NumPy array.
    """

    def __init__(
        self, leaves: Mapping[Path, Any], read: Callable[[Any], Any], label: Labels
    ) -> None:
        self.outline, self.label = Outline(leaves), label
        self._leaves = leaves
        self._read = read
        self._heads: dict[Path, Words] = {}
        # Each segment has a copy of a table's `layout`. This is that copy, or None if they differ.
        self._rows: dict[Path, Words | None] = {}
        self._layouts: dict[Path, Words] = {}
        self._tables_of_state: dict[Path, list[Path]] = {}

    def read(self, path: Path) -> Any:
        return self._read(self._leaves[path])

    def heads(self, at: Path) -> Words:
        """Returns a table's `heads`, after checking them and the shapes of its arrays."""
        if at in self._heads:
            return self._heads[at]
        label = self.label(at)
        arrays = {name: self._leaves[path] for name, path in self.outline.tables[at].items()}
        heads: Words = self.read(self.outline.tables[at]["heads"])
        if heads.ndim == 2 and heads.size and heads.dtype == np.uint32:
            first, *others = set(heads[:, Head.FORMAT].tolist())
            if first > _format.FORMAT and not others:
                raise ValueError(
                    f"The table {label!r} is of format {first}, but this version of jzch "
                    f"reads format {_format.FORMAT}. Upgrade jzch."
                )
        if fault := _shape_fault(arrays):
            raise damaged(label, fault)
        absent = heads[:, Head.FORMAT] != _format.FORMAT
        absent |= heads[:, Head.POSITION] != np.arange(len(heads))
        if absent.any():
            raise damaged(label, f"{segments(np.flatnonzero(absent))} missing or out of place")
        unsound = (_heads.sizes(heads) < 0) | (heads[:, Head.USED] > arrays["weights"].shape[1])
        if unsound.any():
            raise damaged(label, f"{segments(np.flatnonzero(unsound))} of an impossible size")
        try:
            layout = self.read(self.outline.tables[at]["layout"])
            _heads.raise_fault(heads, layout[0])
        except ValueError as error:
            raise ValueError(f"The table {label!r} has a fault: {error}") from None
        self._heads[at] = heads
        self._rows[at] = layout[0].copy() if (layout == layout[0]).all() else None
        return heads

    def layouts(self, at: Path) -> Words:
        """Returns one segment's copy of `layout`, after checking that it accounts for every id."""
        if at in self._layouts:
            return self._layouts[at]
        heads, layouts, label = self.heads(at), self._rows[at], self.label(at)
        if (
            layouts is None
            or not layouts[:, [Layout.SEGMENTS, Layout.RUN]].all()
            or layouts[:, Layout.SEGMENTS].sum() > len(heads)
        ):
            raise damaged(label, f"its `layout` does not describe its {len(heads)} segments")
        owned = np.concatenate(_heads.homes(layouts))
        if owned.max() >= len(heads):
            raise damaged(label, f"{segments(owned[owned >= len(heads)])} missing")
        if len(np.unique(owned)) < len(owned) or np.delete(_heads.sizes(heads), owned).any():
            raise damaged(label, "its `layout` does not give each segment with ids to one table")
        self._layouts[at] = layouts
        return layouts

    def tables_of_state(self, at: Path) -> list[Path]:
        """Returns the paths of the tables that an optimizer state belongs to.

        The list is empty if the tree has no table of the state's name. Raises a ValueError if the
        state is damaged, or fits none of the tables of that name.
        """
        if at in self._tables_of_state:
            return self._tables_of_state[at]
        state, name = self.outline.states[at], self.label(at)
        links = self.read(state.links)
        if fault := leaf_fault("links", links, np.uint32, (*links.shape[:1], _format.LINK_WORDS)):
            raise ValueError(f"The optimizer state {name!r} is damaged: {fault}.")
        steps = int(links[:, Link.STEP].max())
        count = self.read(state.count) if state.count else None
        if count is None or count.ndim or count.dtype.kind not in "iu" or count < steps:
            raise ValueError(
                f"The optimizer state {name!r} was written at step {steps:,}, but its `count` is "
                f"{'missing' if count is None else count}. Keep the whole optimizer state together."
            )
        rows = state.rows and self._leaves[state.rows]
        faults = {
            table: _link_fault(links, rows, self.heads(table), self._weights(table))
            for table in self.outline.tables_named_like(state)
        }
        if all(faults.values()) and _links.is_blank(links):
            faults |= {table: None for table in faults if self._is_trained(table, len(links))}
        if faults and all(faults.values()):
            reasons = "; ".join(f"{self.label(table)!r}, as {why}" for table, why in faults.items())
            raise ValueError(
                f"The optimizer state {name!r} does not belong to the table {reasons}. Take both "
                "from one step of one run, or start the state anew with the optimizer's init. "
                "Optimizers that take turns on one table each need shared=True."
            )
        self._tables_of_state[at] = [table for table, fault in faults.items() if not fault]
        return self._tables_of_state[at]

    def _is_trained(self, table: Path, segments: int) -> bool:
        """Whether a table has this size, is no cache, and has a state that is not blank."""
        heads, states = self.heads(table), self.outline.states
        others = self.outline.states_for(table)
        others = [at for at in others if not _links.is_blank(self.read(states[at].links))]
        fits = len(heads) == segments and not _heads.is_cache(heads)
        return fits and any(table in self.tables_of_state(at) for at in others)

    def _weights(self, at: Path) -> Any:
        return self._leaves[self.outline.tables[at]["weights"]]


def damaged(label: str, fault: str) -> ValueError:
    return ValueError(
        f"The table {label!r} is damaged: {fault}. Use an earlier checkpoint, and keep "
        "tables out of whatever casts, averages or slices a whole tree."
    )


def segments(positions: Any) -> str:
    """Returns the start of an error's sentence, such as "segments 1, 2 are"."""
    more = f" and {len(positions) - 8:,} more" if len(positions) > 8 else ""
    listed = ", ".join(map(str, positions[:8]))
    return f"segment {listed} is" if len(positions) == 1 else f"segments {listed}{more} are"


def rule_name(rule: int) -> str:
    return known.name if (known := _rules.find(rule)) else f"the unknown rule {rule}"


def _shape_fault(arrays: Mapping[str, Any]) -> str | None:
    for name in ("weights", "sketch", "layout"):
        if len(arrays[name].shape) != 3:
            return f"`{name}` has shape {arrays[name].shape}"
    if arrays["weights"].dtype not in _config.DTYPES:
        return f"`weights` has dtype {arrays['weights'].dtype}"
    sizes = (*arrays["weights"].shape[:2], arrays["sketch"].shape[1], arrays["layout"].shape[1])
    shapes = _create.shapes(*sizes).items()
    faults = (leaf_fault(name, arrays[name], np.uint32, shape) for name, shape in shapes)
    return next(filter(None, faults), None)


def _link_fault(links: Words, rows: Any, heads: Words, weights: Any) -> str | None:
    if len(links) != len(heads):
        return f"it has {len(links)} segments, not {len(heads)}"
    rule = int(links[0, Link.RULE])
    if (links[:, Link.RULE] != rule).any():
        return "its links name no one rule"
    if (known := _rules.find(rule)) is None:
        return f"it is of {rule_name(rule)}, which may need a newer jzch"
    if words := known.words(weights.shape[2]):
        if rows is None:
            return "it has no `rows`"
        if fault := leaf_fault("rows", rows, np.uint32, (*weights.shape[:2], 1, words)):
            return fault
    if len(stale := np.flatnonzero(_links.wrong_versions(links, heads))):
        ours, theirs = links[stale[0], Link.VERSION], heads[stale[0], Head.VERSION]
        return f"it is of update {ours:,} and the table of update {theirs:,}"
    if (links[:, Link.LINEAGE] != heads[:, Head.LINEAGE]).any():
        return "it comes from another table or run"
    return None
