"""Finds the steps of a manager's folder, and streams a saved table's rows with no `like`."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from jzch._base import _counts, _format
from jzch._base._files import names_in
from jzch._base._format import Head, Layout, Slot
from jzch._ops import _stream
from jzch._ops._learned import followed_by
from jzch._ops._rows import Rows
from jzch._storage import _heads
from jzch._storage._heads import Words
from jzch.checkpoint import _contents, _places, _record_files
from jzch.checkpoint._audit import Audit, damaged
from jzch.checkpoint._contents import SavedTableRef, TableInfo
from jzch.checkpoint._origins import Origin
from jzch.checkpoint._places import Folder
from jzch.checkpoint._stored import Opened, Stored
from jzch.checkpoint._tables import SavedRows
from jzch.tiers._snapshot import Form

_STEP = re.compile(r"(?:.+_)?([0-9]+)")  # A manager's `step_prefix` may come before the number.


def steps_in(folder: Folder) -> dict[int, Folder]:
    """Returns the folder of each finished step, in order, or {} if this is no manager's folder."""
    names = names_in(folder)
    if names & {_places.METADATA, _places.STEP_METADATA}:
        return {}
    steps: dict[int, Folder] = {}
    for match in filter(None, map(_STEP.fullmatch, sorted(names))):
        number, step = int(match[1]), folder / match[0]
        if step.is_dir() and _places.is_committed(step):
            if number in steps:
                raise ValueError(
                    f"{steps[number]} and {step} are both step {number}. Give the path of one."
                )
            steps[number] = step
    return dict(sorted(steps.items()))


@contextlib.contextmanager
def opened(folder: Folder, guesses: Iterable[str]) -> Iterator["Reader"]:
    """Opens a checkpoint, which no save replaces until the block ends."""
    with _places.reading(folder):
        yield Reader(Opened(_places.items_in(_places.latest(folder))), guesses)


class Reader:
    """The tables of an open checkpoint. `guesses` are as `names` in `describe`."""

    def __init__(self, opened: Opened, guesses: Iterable[str]) -> None:
        self._opened = opened
        self._audit = audit = Audit(opened.arrays, Stored.read, opened.label)
        self._optimizer = functools.cache(functools.partial(_contents.optimizer_of, audit))
        self.tables = _contents.tables_in(opened, audit, guesses)

    def info(self, table: SavedTableRef) -> TableInfo:
        return _contents.info_of(self._opened, self._audit, table, self._optimizer(table.at))

    def is_tiered(self, table: SavedTableRef) -> bool:
        return _heads.is_cache(self._audit.heads(table.at))

    def weights(self, table: SavedTableRef) -> Stored:
        """The vectors of the table's stack."""
        return self._array(table, "weights")

    def layout(self, table: SavedTableRef) -> Words:
        return self._audit.layouts(table.at)[table.number]

    def layout_with_learned(self, table: SavedTableRef) -> Words:
        """As `layout`, followed by the table's learned vector if it has one."""
        layout = self.layout(table)
        if not _format.learns(layout[None]):
            return layout
        return followed_by(layout, self.weights(table).segment(int(layout[Layout.FIRST]))[-1])

    def heads(self, table: SavedTableRef) -> Words:
        return self._audit.heads(table.at)[self._segments(table)]

    def size(self, table: SavedTableRef) -> int:
        return _heads.population(self.heads(table))

    def has_decayed(self, table: SavedTableRef) -> bool:
        """Whether its counts are fractions. A checkpoint records no policy, so this reads them."""
        updates = (self.heads(table)[:, Head.VERSION] - self.layout(table)[Layout.SINCE]).max()
        if updates < _format.UNCOUNTED or self.is_tiered(table):
            return False
        slots = self._array(table, "slots")
        scores = (slots.segment(at)[:, Slot.SCORE] for at in self._segments(table).tolist())
        return any(_counts.is_fraction(each).any() for each in scores)

    def rows(self, table: SavedTableRef) -> Iterator[Rows]:
        """Yields every row that the table holds, in blocks, without its optimizer state."""
        audit, at = self._audit, table.at
        arrays = {name: self._array(table, name) for name in ("slots", "weights")}
        origin = Origin(at, audit.label(at), arrays, audit.heads(at), audit.layouts(at))
        segments, weights = self._segments(table), arrays["weights"]
        if self.is_tiered(table):
            blocks = self._records(table, origin, Form(weights.shape[2], weights.dtype, 0))
        else:
            numbers = np.full(len(origin.heads), table.number)
            blocks = _stream.stream(SavedRows(origin, numbers, weights.dtype, None), segments)
        count, size = 0, self.size(table)
        for rows in blocks:
            count += len(rows.slots)
            yield rows
        if count != size:
            raise damaged(table.name, f"it has {count:,} of its {size:,} ids")

    def _array(self, table: SavedTableRef, name: str) -> Stored:
        return self._opened.arrays[self._audit.outline.tables[table.at][name]]

    def _segments(self, table: SavedTableRef) -> _heads.Numbers:
        return _heads.home(self._audit.layouts(table.at), table.number)

    def _records(self, table: SavedTableRef, origin: Origin, form: Form) -> Iterator[Rows]:
        """Yields a tiered table's rows from its record files, which have the cached ids too."""
        folder, listing = self._listing(table, origin)
        for shard in range(listing.shards):
            for block in listing.read(folder, shard, origin.heads):
                own = block.pick(block.keys.table_ids == table.number)
                own = own._replace(records=form.without_state(own.records))
                yield form.unpack(own, len(own.records)).held()

    def _listing(
        self, table: SavedTableRef, origin: Origin
    ) -> tuple[Folder, _record_files.Listing]:
        for item, folder in self._opened.items.items():
            for at, listing in _record_files.read_index(folder).listings.items():
                if item + at == table.at:
                    return folder, listing
        raise _record_files.only_cache(origin.label)
