"""Lists the tables that a checkpoint holds."""

import bisect
import dataclasses
import functools
import logging
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jzch._base._format import Layout, Link, learns
from jzch._base._links import is_blank
from jzch._storage import _geometry, _heads
from jzch._storage._spec import tag_of
from jzch._trees import Path, _table_names, endings
from jzch.checkpoint import _places
from jzch.checkpoint._audit import Audit, rule_name
from jzch.checkpoint._stored import Opened, Stored

ABOUT_UNNAMED = (
    "A name that starts with ? was recorded only as a hash, as stock Orbax records it. "
    "Such a table is found by the name that it had: in `like`, as a key of `rename`, or in "
    "describe(path, names=[...])."
)


@dataclasses.dataclass(frozen=True)
class TableInfo:
    """A summary of one saved table.

    Attributes:
        capacity: The capacity that the table was created with. If the checkpoint does not record
            it, this is the largest capacity that the table's rows guarantee.
        features, dtype: The width and the dtype of its vectors.
        size: How many ids it holds, including those in a tier's store.
        optimizer: The name of the optimizer whose state was saved with it, or None.
    """

    capacity: int
    features: int
    dtype: np.dtype[Any]
    size: int
    optimizer: str | None


class SavedTableRef(NamedTuple):
    """A saved table: its stack's path, its index there, and its name (empty for a plain table)."""

    at: Path
    number: int
    table_name: str

    @property
    def name(self) -> str:
        return _table_names.name_of(self.at, self.table_name)


def describe(path: str | os.PathLike[str], *, names: Iterable[str] = ()) -> dict[str, TableInfo]:
    """Lists a checkpoint's tables by the names that `rename` takes. It reads none of their rows.

    Args:
        path: The checkpoint's folder, as for `restore`.
        names: The names that a collection's tables may have had. They are needed only if the
            checkpoint records just a hash of each name, as one from stock Orbax does. Tables that
            match none of them are listed as `?0`, `?1`, ...

    Returns:
        A dict with a `jzch.checkpoint.TableInfo` for each table, by name.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> jzch.checkpoint.save("run", {"items": table})
        >>> jzch.checkpoint.describe("run")["items"]
        TableInfo(capacity=100, features=2, dtype=dtype('float32'), size=2, optimizer=None)
    """
    folder = _places.folder_of(path)
    with _places.reading(folder):
        opened = Opened(_places.items_in(_places.latest(folder)))
        audit = Audit(opened.arrays, Stored.read, opened.label)
        tables = tables_in(opened, audit, [names] if isinstance(names, str) else names)
        optimizer = functools.cache(functools.partial(optimizer_of, audit))
        found = {t.name: info_of(opened, audit, t, optimizer(t.at)) for t in tables}
    if any(map(is_unnamed, tables)):
        logging.getLogger("jzch").warning(ABOUT_UNNAMED)
    return dict(sorted(found.items()))


def tables_in(opened: Opened, audit: Audit, guesses: Iterable[str]) -> list[SavedTableRef]:
    """Lists the saved tables. A name that was saved only as a hash is sought among `guesses`."""
    known = {tag_of(each): each for name in ("", *guesses) for each in endings(name)}
    tables: list[SavedTableRef] = []
    hashed = 0  # This counts the names that were guessed too, so a `?n` is always the same table.
    for at, arrays in audit.outline.tables.items():
        names = [name for name, _ in opened.tables.get(".".join(at), ())]
        if not names:
            tags = audit.read(arrays["layout"])[0, :, Layout.NAME].tolist()
            names = [known.get(tag, f"?{hashed + n}") for n, tag in enumerate(tags)]
            hashed += sum(map(bool, names))
        tables += [SavedTableRef(at, number, name) for number, name in enumerate(names)]
    return tables


def is_unnamed(table: SavedTableRef) -> bool:
    return table.table_name.startswith("?")


def info_of(opened: Opened, audit: Audit, table: SavedTableRef, optimizer: str | None) -> TableInfo:
    weights = opened.arrays[audit.outline.tables[table.at]["weights"]]
    segments = _heads.home(audit.layouts(table.at), table.number)
    size = _heads.population(audit.heads(table.at)[segments])
    capacity = capacity_of(opened, audit, table)
    return TableInfo(capacity, weights.shape[2], weights.dtype, size, optimizer)


def capacity_of(opened: Opened, audit: Audit, table: SavedTableRef) -> int:
    """Returns the recorded capacity, or else the largest that the table's rows guarantee."""
    if recorded := opened.tables.get(".".join(table.at)):
        return recorded[table.number][1]
    layouts, weights = audit.layouts(table.at), audit.outline.tables[table.at]["weights"]
    count = int(layouts[table.number, Layout.SEGMENTS])
    rows = opened.arrays[weights].shape[1] - int(learns(layouts))
    sizes = range(1, count * rows + 1)
    return bisect.bisect(sizes, rows, key=lambda n: _geometry.segment_rows(n, count))


def optimizer_of(audit: Audit, stack: Path) -> str | None:
    """Returns the optimizer's name for the first state that belongs to a stack, or None."""
    states = [at for at in audit.outline.states_for(stack) if stack in audit.tables_of_state(at)]
    links = sorted((audit.read(audit.outline.states[at].links) for at in states), key=is_blank)
    return rule_name(int(links[0][0, Link.RULE])) if links else None
