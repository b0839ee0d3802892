"""Takes from a file the leaves that `like` needs, and stacks its tables as `like` does."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jzch import _trees
from jzch._base._contract import Coding
from jzch._storage._spec import selected_indices
from jzch._storage._table import Table
from jzch._trees import Path, _table_names
from jzch.serving import _entries, _model
from jzch.serving._entries import TableEntry
from jzch.serving._model import Route, Template
from jzch.serving._settings import Settings
from jzch.serving._stack import Stack
from jzch.serving._tensors import Unneeded, VerifiedFile

# A list's index, or a name that Linen has numbered, such as "Embed_0". The group is its stem.
_NUMBERED = re.compile(r"(|.*_)[0-9]+")


def unneeded_by(like: Template | None) -> Unneeded | None:
    """Returns the function that tells `_tensors.read` which tables `like` does without."""
    if like is None:
        return None
    needed = {
        (_home(_model.route_key(route)), name)
        for route, leaf in zip(like.routes, like.leaves, strict=True)
        if _trees.is_table(leaf)
        for name in leaf._spec.names
    }
    return lambda header: {
        f"{i}.{n}"
        for i, leaf in enumerate(header["leaves"])
        if "table" in leaf
        for n, table in enumerate(leaf["table"]["members"])
        if (_home(_model.route_key(leaf["path"])), str(table["name"])) not in needed
    }


def parsed(file: VerifiedFile, like: Template | None) -> tuple[list[Route], list[Any], Settings]:
    """Like `_entries.parsed`, but the routes and the entries are those of `like`, in its order.

    So an index means the same leaf in every version, however the trainer has stacked its tables.
    """
    routes, entries, settings = _entries.parsed(file)
    if like is None:
        return routes, entries, settings
    saved = dict(zip(map(_model.route_key, routes), entries, strict=True))
    wanted = dict(zip(map(_model.route_key, like.routes), like.leaves, strict=True))
    tables = _SavedTables(saved)
    found = {
        at: tables.stack(at, leaf) if _trees.is_table(leaf) else saved[at]
        for at, leaf in wanted.items()
        if _trees.is_table(leaf) or at in saved
    }
    # An NNX module is given its saved features, and `_settings` checks that it has their tables.
    plain = {
        at: leaf for at, leaf in wanted.items() if ".".join(_home(at)) not in like.module_paths
    }
    _check_features(saved, plain)
    _check_rest(saved, wanted, like)
    return like.routes, list(found.values()), settings


def table_names(route: Route, stack: Stack) -> list[str]:
    """The name of each table of a stack, as `jzch.checkpoint.describe` would list it."""
    return [_table_names.name_of(_model.route_key(route), table.name) for table in stack.tables]


class _SavedTable(NamedTuple):
    """One table of a file: its stack's path and entry, and its position in that stack."""

    at: Path
    entry: TableEntry
    number: int


class _SavedTables:
    """A file's tables, by the path of their collection and their name in it."""

    def __init__(self, saved: dict[Path, Any]) -> None:
        self._tables: dict[tuple[Path, str], list[_SavedTable]] = collections.defaultdict(list)
        for at, entry in saved.items():
            for n, name in enumerate(_names_in(entry)):
                self._tables[_home(at), name].append(_SavedTable(at, entry, n))

    def stack(self, at: Path, like: Any) -> TableEntry:
        """Makes the entry for a table or a stack of `like`."""
        names = [like._spec.names[n] for n in selected_indices(like._spec)]
        tables = [self._table(at, name, like.features) for name in names]
        stacks = [table.entry.stack for table in tables]
        if len({stack.coding for stack in stacks}) > 1:
            dtypes = ", ".join(
                f"{_table_names.name_of(at, name)!r} as {_dtypes(stack.coding)}"
                for name, stack in zip(names, stacks, strict=True)
            )
            raise ValueError(
                f"`like` stacks tables together that were saved with different dtypes: {dtypes}. "
                "In `like`, give each its saved dtype, or a `stack` label of its own."
            )
        stack = stacks[0]._replace(
            tables=tuple(entry.stack.tables[n] for _, entry, n in tables),
            portable=any(stack.portable for stack in stacks),
        )
        return TableEntry(stack, [entry.deltas[n] for _, entry, n in tables])

    def _table(self, at: Path, name: str, features: int) -> _SavedTable:
        options = self._tables.get((_home(at), name), [])
        options = [table for table in options if table.at == at] or options
        if len(options) == 1 and options[0].entry.stack.coding.features == features:
            return options[0]
        shown = repr(_table_names.name_of(at, name))
        if not options:
            fault = f"`like` has the table {shown}, but the file does not"
        elif len(options) > 1:
            fault = f"The file has {len(options)} tables called {shown}, in different stacks"
        else:
            fault = (
                f"{shown} was saved as a table of width {options[0].entry.stack.coding.features}, "
                f"but `like` has one of width {features}"
            )
        names = {_table_names.name_of(each[0].at, key[1]) for key, each in self._tables.items()}
        raise ValueError(
            f"{fault}. The saved tables are {sorted(names)}. Give `like` only tables that were "
            "saved, with their saved names and widths."
        )


def _check_features(saved: dict[Path, Any], wanted: dict[Path, Any]) -> None:
    """Raises if the trainer reads one of the server's features from another table than `like`.

    This covers Linen's variables and NNX state, which have no settings that could be compared.
    """
    specs = {at: leaf._spec for at, leaf in wanted.items() if isinstance(leaf, Table)}
    specs = {at: spec for at, spec in specs.items() if _table_names.is_stack(at)}
    tables = {(_home(at), f): table for at, spec in specs.items() for f, table in spec.inputs}
    for at, entry in saved.items():
        for table in entry.stack.tables if isinstance(entry, TableEntry) else ():
            for feature in table.inputs:
                if (own := tables.get((_home(at), feature), table.name)) != table.name:
                    raise ValueError(
                        f"The feature {feature!r} was saved with the table "
                        f"{_table_names.name_of(at, table.name)!r}, but `like` reads it from "
                        f"{own!r}. Give the feature the saved table in `like`."
                    )


def _check_rest(saved: dict[Path, Any], wanted: dict[Path, Any], like: Template) -> None:
    """Raises if the file lacks a dense leaf, or has a leaf that the server may not do without.

    A server may do without a table, and without a whole subtree, such as a module, that has one.
    """
    known = {at[:n] for at in wanted for n in range(len(at) + 1)}
    added = {_branch(at, known) for at, entry in saved.items() if isinstance(entry, TableEntry)}
    stems = {(at[:-1], stem) for at in known if (stem := _stem(at)) is not None}
    # Adding a numbered part may have renumbered its siblings, whose leaves would then be mixed up.
    numbered = {at for at in added if (at[:-1], _stem(at)) in stems}
    # `like` may have a module there that it shares with another path, where the trainer has two.
    spare = {at for at in added - numbered - known if not like.has(at)}
    lacking = [at for at, leaf in wanted.items() if not (at in saved or _trees.is_table(leaf))]
    extra = [
        at
        for at in saved
        if at not in wanted and not spare & {_branch(at, known), _branch(_as_parameter(at), known)}
    ]
    if not lacking and not extra:
        return
    label = _table_names.Labels({at: _names_in(e) for at, e in saved.items() if _names_in(e)})
    ours = sorted(name for at, name in zip(wanted, like.names, strict=True) if at in lacking)
    theirs = sorted(label(at) if at else "a bare leaf" for at in extra)
    advice = "`like` may leave out only tables, and whole modules that have a table."
    if numbered & {_branch(at, known) for at in extra}:
        advice += " Those must have names, since a new one in a numbered series shifts the others."
    raise ValueError(
        f"`like` does not fit what was saved: only it has {ours}, and only the file has {theirs}. "
        f"{advice}"
    )


def _names_in(entry: Any) -> Sequence[str]:
    return [table.name for table in entry.stack.tables] if isinstance(entry, TableEntry) else []


def _home(at: Path) -> Path:
    """The path of a stack's collection. Any other table's home is its own path."""
    return at[:-1] if _table_names.is_stack(at) else at


def _branch(at: Path, known: set[Path]) -> Path:
    """The start of a path, up to and including the first key that leaves the `known` paths."""
    return next((at[:n] for n in range(len(at)) if at[:n] not in known), at)


def _stem(at: Path) -> str | None:
    """The part of a path's last key before its number, or None if the key is not numbered."""
    match = _NUMBERED.fullmatch(at[-1]) if at and not _table_names.is_stack(at) else None
    return match[1] if match else None


def _as_parameter(at: Path) -> Path:
    """Linen keeps a module's batch statistics apart from its parameters, under the same path."""
    return tuple("params" if key == "batch_stats" else key for key in at)


def _dtypes(coding: Coding) -> str:
    source = "bfloat16" if coding.is_bfloat16 else "float32"
    return f"{source} stored in {coding.storage.name.lower()}"
