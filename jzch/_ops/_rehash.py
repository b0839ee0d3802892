"""Carries a table's contents into one of another placement or capacity.

A table whose segments keep their number and size moves segment by segment, and continues training
as if it had not moved. Any other table is rehashed: it starts empty, keeps its clock and counters,
and is refilled row by row.
"""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jzch._base import _format
from jzch._base._contract import TableArrays
from jzch._base._format import Distribution, Head, Layout, Link
from jzch._base._hosts import to_host
from jzch._ops import _rows
from jzch._ops._learned import Learned, refuse_tier, with_learned
from jzch._ops._rows import Rows
from jzch._storage._heads import Words, counter, homes, is_cache, mark_uncounted, population, sizes
from jzch._storage._spec import Spec
from jzch._storage._table import Table, arrays_of


class Move:
    """The plan for moving a stack.

    It is made on the host from the old `heads`, and from each table's old `layout` and number of
    rows in a segment.

    Attributes:
        layouts: The new row of `layout`: the old seeds and distributions, in the new places.
        sources: For each new segment, the old one that it copies, or -1 if it starts empty.
        rehashed: For each old segment, the table that its ids must be put into, or -1.
        heads: The heads of the new table, before `refill`.
    """

    def __init__(
        self,
        names: Sequence[str],
        heads: Words,
        layouts: Words,
        rows: Sequence[int],
        spec: Spec | None,
        with_state: bool,
        to_cache: bool = False,
    ) -> None:
        """Plans the move to `spec`. If `spec` is None, everything stays where it is.

        `with_state` says whether an optimizer's state moves with the stack.

        With `to_cache`, the new stack is a cache, and its rehashed tables stay empty. Otherwise the
        new stack is a plain one. If the old stack was a cache, all its tables are then rehashed,
        because the store has ids that the cache lacks.
        """
        self._names, self._spec, self._from_cache = names, spec, is_cache(heads)
        self.layouts = layouts.copy()
        if spec is not None:
            self.layouts[:, : Layout.STRIDE + 1] = [(m.segments, *m.place) for m in spec.tables]
            self.layouts[:, Layout.NAME] = [table_spec.tag for table_spec in spec.tables]
            self._take_init(spec)
            if to_cache:
                refuse_tier(names[0], spec)
        # A table that starts to learn has ids in the rows that its vector is to have.
        adopts = layouts[:, Layout.INIT] != self.layouts[:, Layout.INIT]
        length, new_rows = (spec.length, spec.rows) if spec else (len(heads), rows[0])
        old_homes, self._homes = homes(layouts), homes(self.layouts)
        self._sizes = [population(heads[old]) for old in old_homes]
        self.sources = np.full(length, -1)
        self.rehashed = np.full(len(heads), -1)
        is_same = {(len(heads), each) for each in rows} == {(length, new_rows)}
        is_same = is_same and (self.layouts == layouts).all()
        others = np.delete(heads, np.concatenate(old_homes), axis=0)[:, _format.COUNTER_WORDS]
        if is_same and not others.any() and (to_cache or not is_cache(heads)):
            self.sources = np.arange(length)  # The segments that are only padding are copied too.

        self.heads = np.zeros((length, _format.HEAD_WORDS), np.uint32)
        common = np.array([Head.FORMAT, Head.CLOCK, Head.TICKS_FROM, Head.VERSION])
        self.heads[:, common] = heads[:, common].max(axis=0)
        # No state from before a rehash may fit the new segments. Rows that are refilled without
        # their state start it afresh, so the state from another refill may not fit them either.
        lineage = int(heads[:, Head.LINEAGE].sum()) + (1 if with_state else 2)
        self.heads[:, Head.LINEAGE] = lineage % 2**32
        for i, (old, new) in enumerate(zip(old_homes, self._homes, strict=True)):
            movable = (to_cache or not is_cache(heads[old])) and not adopts[i]
            if movable and (len(old), rows[i]) == (len(new), new_rows):
                self.sources[new] = old
                continue
            if self._sizes[i] > len(new) * new_rows and not to_cache:
                raise self._too_small(i)
            self.rehashed[old] = i
            self.heads[np.ix_(new, common)] = heads[np.ix_(old, common)].max(axis=0)
            totals = heads[old, _format.COUNTER_WORDS].copy().view(np.uint64).sum(axis=0)
            # The refill will count these ids as inserted again.
            refilled = 0 if to_cache else self._sizes[i]
            totals[_format.COUNTERS.index("inserted")] -= refilled
            self.heads[new[0], _format.COUNTER_WORDS] = totals.view(np.uint32)
            # `frequency` tells from each segment's own count how much its sketch has forgotten.
            waiting = counter(self.heads, "waiting")
            each, rest = divmod(int(waiting[new[0]]), len(new))
            waiting[new], waiting[new[0]] = each, each + rest
        moved = self.sources >= 0
        self.heads[moved] = heads[self.sources[moved]]
        self.heads[:, Head.POSITION] = np.arange(length)
        # Format 1 also allows a table without a magic number.
        self.layouts[:, Layout.MAGIC] = _format.MAGIC
        if spec is not None:
            mark_uncounted(self.layouts, self.heads, spec)

    def _take_init(self, spec: Spec) -> None:
        """A table keeps its initial vectors, unless the new stack learns them."""
        learns = self.layouts[:, Layout.INIT] == Distribution.LEARNED
        if spec.learns:
            self.layouts[:, Layout.INIT] = Distribution.LEARNED
        elif learns.any():
            raise ValueError(
                f"The table {self._names[learns.argmax()]!r} has a learned vector for ids without "
                "a row, which a table with another `init` would lose. Give it "
                "init=jzch.init.learned()."
            )

    def links(self, old: Words) -> Words:
        """Returns an optimizer's links with the same rule and step, linked to the new heads."""
        links = np.where(self.sources[:, None] >= 0, old[self.sources], old.max(axis=0))
        links[:, [Link.VERSION, Link.LINEAGE]] = self.heads[:, [Head.VERSION, Head.LINEAGE]]
        return links

    def refill(
        self, table: Table, rows: jax.Array | None, chunks: Iterable[Rows], learned: Learned | None
    ) -> tuple[Table, jax.Array | None]:
        """Puts the rehashed rows into the new table and its optimizer's `rows`, donating both."""
        table, rows = _rows.put_all(table, rows, chunks)
        self.check(arrays_of(table))
        return (table, rows) if learned is None else with_learned(table, rows, learned)

    def check(self, arrays: TableArrays) -> None:
        """Raises unless a table that has been refilled holds every id."""
        held = sizes(to_host(arrays.heads))
        for i, new in enumerate(self._homes):
            if held[new].sum() != self._sizes[i]:
                raise self._too_small(i)

    def _too_small(self, i: int) -> ValueError:
        assert self._spec is not None
        table_spec, size = self._spec.tables[i], self._sizes[i]
        saved = "" if self._from_cache else ' To resume a grown run, restore with capacity="saved".'
        return ValueError(
            f"The table {self._names[i]!r} holds {size:,} ids, which do not fit its new capacity "
            f"of {table_spec.capacity:,}. Give it a capacity of at least "
            f"{max(size, table_spec.capacity + 1):,}.{saved}"
        )
