"""Describes how far a shard's records move when ids come and go, with no array for all of them."""

from typing import NamedTuple

import numpy as np

from jzch._storage._heads import Numbers


class Shifts(NamedTuple):
    """A number for each position, which is the same within each run of positions.

    Attributes:
        edges: The first position of each run but the first, in order. A run may be empty.
        values: The number of each run.
    """

    edges: Numbers
    values: Numbers

    @classmethod
    def of(cls, ups: Numbers, downs: Numbers) -> "Shifts":
        """Starts at 0, and goes up by one at each of `ups`, and down by one at each of `downs`."""
        edges = np.concatenate([ups, downs])
        order = np.argsort(edges, kind="stable")
        return cls(edges[order], np.append(0, np.where(order < len(ups), 1, -1).cumsum()))

    @classmethod
    def of_rows(cls, gone: Numbers, added: Numbers) -> "Shifts":
        """How much further on each new row was, when old rows are `gone` and new rows `added`.

        Both must be sorted. The shift of an added row has no meaning.
        """
        kept_before = gone - np.arange(len(gone))
        added_before = np.searchsorted(added - np.arange(len(added)), kept_before, "right")
        return cls.of(kept_before + added_before, added)

    def runs(self, part: slice) -> tuple[Numbers, Numbers]:
        """The shift and the length of each run within `part`."""
        first, last = np.searchsorted(self.edges, [part.start, part.stop - 1], "right")
        edges = np.concatenate([[part.start], self.edges[first:last], [part.stop]])
        return self.values[first : last + 1], np.diff(edges)

    def sources(self, part: slice) -> Numbers:
        """Each position in `part`, plus its shift."""
        sources = np.arange(part.start, part.stop)
        sources += np.repeat(*self.runs(part))
        return sources

    def moved_blocks(self, length: int, step: int) -> Numbers:
        """The blocks of `step` positions, among the first `length`, in which any shift is not 0."""
        edges = np.concatenate([[0], self.edges.clip(max=length), [length]])
        moves = (self.values != 0) & (edges[:-1] < edges[1:])
        firsts, ends = edges[:-1][moves] // step, (edges[1:][moves] - 1) // step + 1
        begun, ended = (np.bincount(each, minlength=length // step + 2) for each in (firsts, ends))
        return np.flatnonzero(np.cumsum(begun - ended))
