"""Carries a table's contents into one of another placement or capacity.

A member whose segments keep their number and size moves segment by segment, and trains on as if it
had not moved. Any other starts empty, with its clock and counters, and is refilled with records.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jzch import _format, _placement, _records
from jzch._format import Head, Member
from jzch._mesh import to_host
from jzch._records import Records
from jzch._spec import Place, Spec
from jzch._table import Table

Words = npt.NDArray[np.uint32]
Positions = npt.NDArray[np.int64]

_COUNTERS = slice(_format.FIRST_COUNTER, _format.FIRST_COUNTER + 2 * len(_format.COUNTERS))


def sizes(heads: Words) -> npt.NDArray[np.int64]:
    """How many ids each segment holds."""
    return heads[:, Head.USED].astype(np.int64) - heads[:, Head.VACANT]


def homes(members: Words) -> list[Positions]:
    """The positions of each member's segments, from one row of `layout`."""
    ranges = members[:, : Member.STRIDE + 1].tolist()
    return [_placement.positions(segments, Place(*place)) for segments, *place in ranges]


class Move:
    """The plan, made on the host from the old table's heads, row of `layout` and rows a segment.

    Attributes:
        members: The new row of `layout`: the old seeds and distributions, in the new places.
        sources: For each new segment, the old one that it copies, or -1 if it starts empty.
        rehashed: For each old segment, the member that its ids must be put into, or -1.
        heads: Of the new table, before `refill`.
    """

    def __init__(self, name: str, heads: Words, members: Words, rows: int, spec: Spec | None):
        """Without a `spec`, everything stays where it is."""
        self._name, self._spec = name, spec
        self.members = members.copy()
        if spec is not None:
            self.members[:, : Member.STRIDE + 1] = [(m.segments, *m.place) for m in spec.members]
        length, new_rows = (spec.length, spec.rows) if spec else (len(heads), rows)
        self._homes = homes(self.members)
        self._sizes = [int(sizes(heads[old]).sum()) for old in homes(members)]
        self.sources = np.full(length, -1)
        self.rehashed = np.full(len(heads), -1)
        if (length, new_rows) == (len(heads), rows) and (self.members == members).all():
            self.sources = np.arange(length)  # The padding too.

        self.heads = np.zeros((length, _format.HEAD_WORDS), np.uint32)
        common = [Head.FORMAT, Head.CLOCK, Head.VERSION]
        self.heads[:, common] = heads[:, common].max(axis=0)
        self.heads[:, Head.LINEAGE] = heads[:, Head.LINEAGE].sum(dtype=np.uint32)
        for i, (old, new) in enumerate(zip(homes(members), self._homes, strict=True)):
            if (len(old), rows) == (len(new), new_rows):
                self.sources[new] = old
                continue
            if self._sizes[i] > len(new) * new_rows:
                raise self._too_small(i)
            self.rehashed[old] = i
            totals = heads[old, _COUNTERS].copy().view(np.uint64).sum(axis=0)
            totals[_format.COUNTERS.index("inserted")] -= self._sizes[i]  # `refill` counts them.
            self.heads[new[0], _COUNTERS] = totals.view(np.uint32)
        moved = self.sources >= 0
        self.heads[moved] = heads[self.sources[moved]]
        self.heads[:, Head.POSITION] = np.arange(length)

    def links(self, old: Words) -> Words:
        """An optimizer's links, with their rule and step, tied to the new heads."""
        links = np.where(self.sources[:, None] >= 0, old[self.sources], old.max(axis=0))
        links[:, :2] = self.heads[:, [Head.VERSION, Head.LINEAGE]]
        return links

    def refill(
        self, table: Table, rows: jax.Array | None, chunks: Iterable[Records]
    ) -> tuple[Table, jax.Array | None]:
        """Puts the rehashed members' records in the new table and its optimizer's `rows`.

        Both are donated. Chunks of one shape share a compiled program, and only one is in flight.
        """
        shardings = jax.tree.map(lambda array: array.sharding, (table, rows))
        leaves, tree = jax.tree.flatten(shardings)
        put = _putter(tree, tuple(leaves) if table.weights.committed else None)
        for chunk in chunks:
            table, rows = jax.block_until_ready(put(table, rows, chunk))
        held = sizes(to_host(table.heads))
        for i, new in enumerate(self._homes):
            if held[new].sum() != self._sizes[i]:
                raise self._too_small(i)
        return table, rows

    def _too_small(self, i: int) -> ValueError:
        assert self._spec is not None
        member, size = self._spec.members[i], self._sizes[i]
        name = f"{member.name!r} in {self._name!r}" if member.name else repr(self._name)
        return ValueError(
            f"The table {name} holds {size:,} ids, which do not fit its new capacity of "
            f"{member.capacity:,}. Give it a capacity of at least "
            f"{max(size, member.capacity + 1):,}."
        )


@functools.lru_cache(maxsize=16)
def _putter(tree: Any, shardings: tuple[Any, ...] | None) -> Any:
    out = shardings and tree.unflatten(shardings)
    return jax.jit(_records.put, donate_argnums=(0, 1), out_shardings=out)
