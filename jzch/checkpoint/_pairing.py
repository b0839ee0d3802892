"""Decides which saved table, optimizer state or array each part of the caller's tree comes from.

A tree with the same paths as the saved tree is matched by path. Any other tree is matched by its
tables' names, and each optimizer state is matched through its table.
"""

import itertools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jzch._base._format import Layout
from jzch._trees import Outline, Path, StatePaths, Unpacked, _table_names, bare, split
from jzch.checkpoint import _contents
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._contents import SavedTableRef
from jzch.checkpoint._match import Finder
from jzch.checkpoint._stored import Opened

_TABLE = "\0table"  # The last key of a path that stands for a table, and not for one of its arrays.


class Pairing:
    """The saved counterpart of each part of `like`. The attributes are keyed by paths in `like`.

    Attributes:
        leaves: The saved path of each leaf that is read as a plain array.
        tables: For each table of each stack, the saved table, or None.
        states: For each stack, its optimizer states. Each maps the path of a saved stack that
            supplies tables to the path of that stack's saved state.
        lacking: The names of what is not in the checkpoint.
    """

    def __init__(
        self,
        opened: Opened,
        audit: Audit,
        leaves: Mapping[Path, Any],
        tables: Mapping[Path, Unpacked],
        rename: Mapping[str, str],
        keeps: bool,
    ) -> None:
        """`keeps` is true for missing="keep", where a part of `like` may stay as it is."""
        self._audit, self._like, self._keeps = audit, leaves, keeps
        self._label = audit.label
        self._specs = {at: table.spec for at, table in tables.items()}
        self.outline = Outline(leaves)
        guesses = [m.name for spec in self._specs.values() if spec for m in spec.tables]
        self.saved = _contents.tables_in(opened, audit, [*guesses, *rename])
        self._by_heads: dict[Path | None, list[SavedTableRef | None]] = {}
        for table in self.saved:
            self._by_heads.setdefault(audit.outline.tables[table.at]["heads"], []).append(table)
        self._paths = {split(path): path for path in opened.arrays}
        self.tables: dict[Path, list[SavedTableRef | None]] = {}
        self.states: dict[Path, dict[StatePaths, dict[Path, Path]]] = {at: {} for at in tables}
        self.lacking: list[str] = []
        # `save` leaves empty arrays out.
        wanted = [at for at, leaf in leaves.items() if 0 not in np.shape(leaf)]
        self._by_name = bool(rename) or not self._by_paths(wanted)
        if self._by_name:
            self._by_names(wanted, rename)
        for state in self.outline.states.values():
            self._follow(state)
        taken = {path for at in tables for path in self.outline.tables[at].values()}
        taken |= {p for each in self.states.values() for s in each for p in (s.links, s.rows) if p}
        self.dense = [at for at in leaves if at not in taken]
        counts = self._counts()
        found = {at: self._found.get(at) for at in self.dense} | counts
        self.leaves = {at: path for at, path in found.items() if path}
        if self._by_name:
            self._refuse_stale_batches(tables)
        self.lacking += [
            self._label(at) for at in {*wanted} & {*self.dense} - {*self.leaves, *counts}
        ]

    def _by_paths(self, wanted: list[Path]) -> bool:
        self._finder = Finder(self._paths)
        fit, *others = self._finder.best([*map(split, wanted)])
        if others or len(fit.found) < len(wanted):
            return False
        self._settle(fit.root, [*map(split, wanted)])
        for at, spec in self._specs.items():
            self.tables[at] = saved_tables = self._stack_at(at)
            home = saved_tables[0] and saved_tables[0].at
            if home is None or (spec and self._tags(home) != [m.tag for m in spec.tables]):
                return False
        return True

    def _by_names(self, wanted: list[Path], rename: Mapping[str, str]) -> None:
        named = self._renamed(rename)
        self._finder = Finder(self._paths.keys() | named.keys())
        places = {
            at: [
                (*_table_names.place_of(at, table_spec.name), _TABLE) for table_spec in spec.tables
            ]
            for at, spec in self._specs.items()
            if spec
        }
        apart = {path for at in places for path in self.outline.tables[at].values()}
        for state in filter(self._tables_named_like, self.outline.states.values()):
            apart |= {state.links, state.rows or (), state.count or ()}
        sought = [split(at) for at in wanted if at not in apart]
        sought += [place for each in places.values() for place in each]
        fit, *others = self._finder.best(sought)
        if others:
            raise _ambiguous([each.root for each in (fit, *others)])
        self._settle(fit.root, sought)
        self._fits = bool(fit.found)
        for at, spec in self._specs.items():
            if spec is None:
                self.tables[at] = self._stack_at(at)
                if rename or (_table_names.is_stack(at) and not any(self.tables[at])):
                    raise ValueError(
                        "Pure arrays do not name their tables, so these cannot be found by name. "
                        f"Pass NNX state with its variables as `like`. {self.listing}"
                    )
            else:
                self.tables[at] = [named.get(fit.found.get(place, ())) for place in places[at]]
            names = [_table_names.name_of(at, n) for n in spec.names] if spec else [self._label(at)]
            pairs = zip(names, self.tables[at], strict=False)
            self.lacking += [name for name, saved in pairs if saved is None]

    @property
    def finds_nothing(self) -> bool:
        return self._by_name and not self._fits

    def _renamed(self, rename: Mapping[str, str]) -> dict[Path, SavedTableRef]:
        """Returns the saved tables by their paths after `rename`.

        A renamed table hides any saved table that already has its new name.
        """
        moved: dict[Path, SavedTableRef] = {}
        stayed, unused = {}, set(rename)
        for table in self.saved:
            if (change := _table_names.renamed(table.name, rename)) is None:
                stayed[*_table_names.place_of(table.at, table.table_name), _TABLE] = table
                continue
            key, name = change
            unused.discard(key)
            if (other := moved.setdefault((*name.split("."), _TABLE), table)) != table:
                raise ValueError(f"`rename` gives both {other.name!r} and {table.name!r} one name.")
        if unused:
            raise ValueError(f"`rename` has {sorted(unused)}, which name no table. {self.listing}")
        is_bare = any(
            spec and not spec.tables[0].name for at, spec in self._specs.items() if not at
        )
        hidden = {".".join(place[:-1]) for place in moved}
        stayed = {place: table for place, table in stayed.items() if table.name not in hidden}
        return moved if moved and is_bare else stayed | moved

    @property
    def listing(self) -> str:
        listing = f"The saved tables are {sorted(table.name for table in self.saved)}."
        if any(map(_contents.is_unnamed, self.saved)):
            return f"{listing} {_contents.ABOUT_UNNAMED}"
        return listing

    def _settle(self, root: Path, sought: list[Path]) -> None:
        """Records the saved path of each leaf, given that `like` is the saved subtree at `root`."""
        beside = self._finder.under((), sought).items() if self._keeps and root else ()
        if any(ours[0] == theirs[0] for ours, theirs in beside):
            raise _ambiguous([(), root])
        found = self._finder.under(root, [*map(split, self._like)])
        self._root = root
        self._found = {at: self._paths[found[split(at)]] for at in self._like if split(at) in found}

    def _refuse_stale_batches(self, tables: Mapping[Path, Unpacked]) -> None:
        """Raises if `like` has a batch of ids, and the tables of a stack have changed.

        The batch in a pipeline's carry or in a gradient names each id's table by its index in the
        stack, so its ids could reach the wrong table.
        """
        batches = [at for at in self.leaves if bare(at)[-2:] == ("batch", "members")]
        for at in tables if batches else ():
            first = next(filter(None, self.tables[at]), None)
            if first and self.tables[at] != [each for each in self.saved if each.at == first.at]:
                raise ValueError(
                    f"{self._label(batches[0][:-2])!r} has ids that wait to be trained, which "
                    "cannot follow their tables into a changed collection. Leave it out of `like`, "
                    "and make a pipeline's carry anew with init; or flush before saving."
                )

    def _stack_at(self, at: Path) -> list[SavedTableRef | None]:
        """Returns the tables of the saved stack that matches this path of `like`, or [None]."""
        heads = self._found.get(self.outline.tables[at]["heads"])
        return [*self._by_heads.get(heads, [None])]

    def _tags(self, home: Path) -> list[int]:
        return list(self._audit.layouts(home)[:, Layout.NAME])

    def _tables_named_like(self, state: StatePaths) -> list[Path]:
        return [at for at in self.outline.tables_named_like(state) if at in self._specs]

    def _follow(self, state: StatePaths) -> None:
        """Finds the stack in `like` that a state is for, and the saved states of its tables."""
        options = {at: self._sources(state, at) for at in self._tables_named_like(state)}
        ranks = {at: max(found.values())[0] for at, found in options.items() if found}
        if not options or not (ranks or self._by_name):
            return  # A state without its table is restored as plain arrays.
        mine = [at for at in ranks if ranks[at] == max(ranks.values())]
        mine = mine or sorted(options, key=lambda at: -_in_common(at, state.links))
        links, rows = self._like[state.links], self._like.get(state.rows or ())
        for at in mine:
            shape = self._like[self.outline.tables[at]["weights"]].shape
            if links.shape[0] == shape[0] and (rows is None or rows.shape[:2] == shape[:2]):
                self.states[at][state] = found = {home: s for home, (_, s) in options[at].items()}
                self.lacking += [
                    f"the optimizer state of {table.name}"
                    for table in self.tables[at]
                    if table and table.at not in found
                ]
                return
        raise ValueError(
            f"In `like`, the optimizer state {self._label(state.links[:-1])!r} does not fit the "
            f"table {self._label(mine[0])!r}. Make it from that table with the optimizer's init."
        )

    def candidates(self, state: StatePaths) -> list[Path]:
        """Returns every stack in `like` whose saved tables fit the saved version of this state."""
        return [at for at in self._tables_named_like(state) if self._sources(state, at)]

    def _sources(self, state: StatePaths, at: Path) -> dict[Path, tuple[tuple[bool, ...], Path]]:
        """Finds the saved optimizer states from which `state` could be restored for a stack.

        The result maps each saved stack that supplies tables to the rank and the path of its best
        matching state. A higher rank is a better match.
        """
        outline, root = self._audit.outline, bare(self._root)
        same = self._found.get(state.links)
        holders = [root + each for each in state.holders]
        found: dict[Path, tuple[tuple[bool, ...], Path]] = {}
        for home in dict.fromkeys(table.at for table in self.tables[at] if table):
            for path in outline.states_for(home):
                saved = outline.states[path]
                theirs = saved.holders
                if not (saved.links == same or (self._by_name and {*holders} & {*theirs})):
                    continue
                if home in self._audit.tables_of_state(path):
                    beside = root + state.parameters(at) == saved.parameters(home)
                    rank = (beside and self._by_name, saved.links == same, holders[0] == theirs[0])
                    found[home] = max(found.get(home, ((), ())), (rank, path))
        return found

    def _counts(self) -> dict[Path, Path | None]:
        """Maps each optimizer's `count` in `like` to the saved `count` of its tables' states.

        If those states were saved with several counts, the highest is chosen.
        """
        saved: dict[Path, set[Path]] = {}
        for states in self.states.values():
            for state, sources in states.items():
                counts = [self._audit.outline.states[path].count for path in sources.values()]
                if state.count:
                    saved.setdefault(state.count, set()).update(filter(None, counts))
        for at, paths in saved.items():
            if len(steps := sorted({int(self._audit.read(path)) for path in paths})) > 1:
                logging.getLogger("jzch").warning(
                    "The tables of %s had taken %s steps. All go on from the last.",
                    self._label(at),
                    steps,
                )
        return {
            at: max(sorted(paths), key=self._audit.read, default=None)
            for at, paths in saved.items()
        }


def _ambiguous(roots: list[Path]) -> ValueError:
    return ValueError(
        f"`like` fits several parts of the checkpoint: {['.'.join(root) for root in roots]}. "
        "Nest it in dicts with the keys of the one that you mean."
    )


def _in_common(a: Path, b: Path) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, a, b)))
