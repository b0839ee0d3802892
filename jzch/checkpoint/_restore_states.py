"""Restores one optimizer's state for a stack, whose tables may come from several saved stacks."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jzch._base import _format
from jzch._base._format import Link
from jzch._storage._heads import Words
from jzch._trees import Path, StatePaths
from jzch.checkpoint._audit import rule_name
from jzch.checkpoint._origins import DeviceSegments, Segments
from jzch.checkpoint._stored import Stored
from jzch.checkpoint._tables import SavedTable, StateRows


class SavedState:
    """The saved optimizer states that are to become one state of `like`.

    A table with no saved state gets the state that `init` gives, unless the table itself is kept
    from `like`.

    Attributes:
        paths: The paths of the state's arrays in `like`.
        sources: The paths of the saved arrays that its `links` and its `rows` come from.
        links: The restored `links`.
    """

    def __init__(
        self,
        table: SavedTable,
        paths: StatePaths,
        like: Mapping[Path, Any],
        own: Words | None,
        saved: Mapping[Path, StatePaths],
        arrays: Mapping[Path, Stored],
        count: int | None,
    ) -> None:
        """`own` is the `links` of `like`, if they may be kept. `saved` is keyed by saved stack."""
        self.paths = paths
        self.sources = {paths.links: [state.links for state in saved.values()]}
        if paths.rows:
            self.sources[paths.rows] = [state.rows for state in saved.values() if state.rows]
        words = like[paths.rows].shape[3] if paths.rows else 0
        links = {home: arrays[state.links].read() for home, state in saved.items()}
        rule = _rule_of(like[paths.links])
        for home, state in saved.items():
            theirs = int(links[home][0, Link.RULE])
            rule = theirs if rule is None else rule
            if (theirs, arrays[state.rows].shape[3] if state.rows else 0) != (rule, words):
                raise ValueError(
                    f"The optimizer state of {table.label!r} was saved by {rule_name(theirs)}, but "
                    "`like` has another optimizer's. Restore the parameters alone, and call init."
                )
        if rule is None:
            raise ValueError(
                f"The checkpoint has no optimizer state of {table.label!r}, and an abstract one "
                "cannot be kept. Restore the parameters alone, and call init."
            )
        parts, rows = [], list[Segments | None]()
        for origin in table.origins:
            part = np.zeros((len(origin.heads), _format.LINK_WORDS), np.uint32)
            if origin.at is not None:
                found = saved.get(origin.at)
                parts.append(links.get(origin.at, part))
                rows.append(arrays[found.rows] if found and found.rows else None)
                continue
            if own is not None and count is not None and own[:, Link.STEP].max() > count:
                raise ValueError(
                    f"In `like`, {table.label!r} has been trained past the checkpoint's {count:,} "
                    "steps, so its state cannot be kept. Give `like` a new optimizer state."
                )
            parts.append(part if own is None else own)
            rows.append(DeviceSegments(like[paths.rows]) if paths.rows else None)
        self.rows = StateRows(words, rows) if words else None
        self.links = table.move.links(np.concatenate(parts))
        self.links[:, [Link.RULE, Link.STEP]] = rule, self.links[:, Link.STEP].max()


def _rule_of(links: Any) -> int | None:
    if isinstance(links, jax.Array) and not links.is_deleted():
        links = np.array(links.addressable_data(0))
    return int(links[0, Link.RULE]) if isinstance(links, np.ndarray) else None
