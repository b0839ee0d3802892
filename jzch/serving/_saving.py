"""Keeps a frozen model in one file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jzch import _trees
from jzch._base import _mesh
from jzch._storage import _frozen
from jzch._storage._frozen import FrozenTable
from jzch.serving import _entries, _model, _tensors
from jzch.serving._entries import Dense, Listed, Roster
from jzch.serving._freeze import Chosen
from jzch.serving._model import Model, Route, Template
from jzch.serving._stack import Stocks


def save(path: str | os.PathLike[str], frozen: Any) -> None:
    """Writes what `freeze` gave to a safetensors file. An old file stays until that is whole.

    If its arrays are spread over several processes, all must call it, and the first writes.

    Args:
        path: The file, on a local or mounted disk.
        frozen: A frozen table, or a pytree or an NNX model with some.
    """
    caller, file = "jzch.serving.save", local_path(path)
    model = Model(frozen, caller).check_concrete(caller)
    entries = [_entry(*pair) for pair in zip(model.names, model.leaves, strict=True)]
    shared = not _mesh.is_local(model.leaves)
    with _mesh.together(shared, "Saving"):
        if not shared or jax.process_index() == 0:
            file.parent.mkdir(parents=True, exist_ok=True)
            _entries.write(file, model.routes, entries)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads what `save` wrote, or a publisher's whole version. Damage is a ValueError.

    Args:
        path: The file.
        like: A model of the same structure: live, frozen or from `eval_shape`. The result has its
            kind, its shardings, and any attribute that is no leaf, such as train or eval mode.
            Without it, the result is in plain dicts and lists.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> jzch.serving.save("model.safetensors", jzch.serving.freeze({"items": table}))
        >>> print(jzch.items(jzch.serving.load("model.safetensors")["items"])[0])
        [7 8]
    """
    template = None if like is None else Template(like, "jzch.serving.load")
    file = _tensors.read(local_path(path))
    if file.header.get("parent") is not None:
        raise ValueError(f"{path} has only the changes since another version. Use a Replica.")
    routes, entries = _entries.parsed(file)
    mould = Mould(routes, entries, template)
    return mould.filled([mould.made(i, entry) for i, entry in enumerate(entries)])


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError(f"jzch.serving needs a local or mounted path, but got {path}.")
    return Path(path).expanduser().absolute()


class Mould:
    """Puts a file's leaves into a model like the user's, which it checks that they fit."""

    def __init__(self, routes: list[Route], entries: Sequence[Any], like: Template | None) -> None:
        self._routes, self._like = routes, like
        self._likes: list[Any] = [None] * len(routes)
        self._shardings: list[Any] = [None] * len(routes)
        if like is None:
            return
        saved = {_model.route_key(route): i for i, route in enumerate(routes)}
        wanted = list(map(_model.route_key, like.routes))
        if saved.keys() != {*wanted}:
            lacking, extra = (
                sorted(".".join(key) or "a bare leaf" for key in keys)
                for keys in ({*wanted} - saved.keys(), saved.keys() - {*wanted})
            )
            raise ValueError(
                f"`like` does not fit what was saved: only it has {lacking}, and only the file has "
                f"{extra}."
            )
        self._order = [saved[key] for key in wanted]
        for n, (i, name, leaf) in enumerate(zip(self._order, like.names, like.leaves, strict=True)):
            self._likes[i], self._shardings[i] = leaf, like.shardings[n]
            if (has := _form(entries[i])) != (wants := _form(leaf)):
                raise ValueError(f"{name!r} was saved as {has}, but `like` has {wants}.")

    def made(self, i: int, entry: Any, roomy: bool = False, after: Stocks | None = None) -> Any:
        """A leaf, from its entry in a whole file. A table is still on the host."""
        like, sharding = self._likes[i], self._shardings[i]
        if isinstance(entry, Listed):
            stack, rosters = entry.stack, list(enumerate(entry.rosters))
            if isinstance(like, FrozenTable) and like._spec.portable:
                stack = stack._replace(portable=True)
            ids = ((n, roster.columns["ids"]) for n, roster in rosters)
            records = ((n, b) for n, roster in rosters for b in roster.records(stack.coding))
            return Stocks.make(stack, ids, records, sharding, roomy, after)
        if not isinstance(entry, Dense):
            return entry
        if entry.on_host or jax.dtypes.canonicalize_dtype(entry.array.dtype) != entry.array.dtype:
            return entry.array  # A device would cut 64 bits to 32.
        return _model.on_devices(entry.array, entry.key, sharding)

    def filled(self, leaves: Sequence[Any]) -> Any:
        leaves = [leaf.table() if isinstance(leaf, Stocks) else leaf for leaf in leaves]
        if self._like is None:
            return _model.nested(self._routes, leaves)
        return self._like.joined([leaves[i] for i in self._order])


def _entry(name: str, leaf: Any) -> Any:
    if not _trees.is_table(leaf):
        return _entries.entry_of(name, leaf)
    if not isinstance(leaf, FrozenTable):
        raise TypeError(
            f"The table {name!r} is live. Save jzch.serving.freeze(tree) to serve it, or use "
            "jzch.checkpoint.save to train on."
        )
    coding, held = leaf._spec.coding, _frozen.held_records(leaf)
    chosen = Chosen(name, leaf, coding.storage)
    return Listed(
        chosen.stack, [Roster(_entries.columns_in(coding, held[n])) for n in chosen.numbers]
    )


def _form(leaf: Any) -> str:
    """What must be the same in an entry and in a leaf of `like`."""
    if isinstance(leaf, Listed):
        names, features = [member.name for member in leaf.stack.members], leaf.stack.coding.features
    elif _trees.is_table(leaf):
        spec, features = leaf._spec, leaf.features
        names = [*spec.names] if spec.selected is None else [spec.names[spec.selected]]
    elif isinstance(leaf, Dense):
        return f"shape {leaf.array.shape[: -1 if leaf.key else None]}"
    else:
        return f"shape {tuple(getattr(leaf, 'shape', ()))}"
    return f"{f'the tables {names}' if any(names) else 'a table'} of width {features}"
