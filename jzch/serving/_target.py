"""Puts the leaves of a file into a model like the user's."""

from collections.abc import Sequence
from typing import Any

import jax

from jzch import _trees
from jzch._storage._frozen import FrozenTable
from jzch._storage._spec import selected_indices
from jzch.serving import _model, _settings
from jzch.serving._entries import Dense, TableEntry
from jzch.serving._model import Route, Template
from jzch.serving._plan import Room
from jzch.serving._settings import Settings
from jzch.serving._stack import FrozenShards


class RestoreTarget:
    """Builds a model from a file's entries, after checking that they fit `like`."""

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

    def made(
        self, i: int, entry: Any, room: Room = Room.NONE, after: FrozenShards[Any] | None = None
    ) -> Any:
        """Builds leaf `i` from its entry in a full snapshot. A table stays on the host for now."""
        like, sharding = self._likes[i], self._shardings[i]
        if isinstance(entry, TableEntry):
            stack, deltas = entry.stack, list(enumerate(entry.deltas))
            if isinstance(like, FrozenTable) and like._spec.portable:
                stack = stack._replace(portable=True)
            ids = ((n, delta.columns["ids"]) for n, delta in deltas)
            records = ((n, b) for n, delta in deltas for b in delta.records(stack.coding))
            return FrozenShards.make(stack, ids, records, sharding, room, after)
        if not isinstance(entry, Dense):
            return entry
        if entry.on_host or jax.dtypes.canonicalize_dtype(entry.array.dtype) != entry.array.dtype:
            return entry.array  # A device would cut 64 bits to 32.
        return _model.on_devices(entry.array, entry.key, sharding)

    def filled(self, leaves: Sequence[Any], settings: Settings) -> Any:
        leaves = [leaf.table() if isinstance(leaf, FrozenShards) else leaf for leaf in leaves]
        if self._like is None:
            return _model.nested(self._routes, leaves)
        model = self._like.joined([leaves[i] for i in self._order])
        _settings.apply(settings, _model.modules_in(model))
        return model


def _form(leaf: Any) -> str:
    """Describes the shape of an entry or of a leaf of `like`. The two descriptions must match."""
    if isinstance(leaf, TableEntry):
        names = [table.name for table in leaf.stack.tables]
        features = leaf.stack.coding.features
    elif _trees.is_table(leaf):
        spec, features = leaf._spec, leaf.features
        names = [spec.names[n] for n in selected_indices(spec)]
    elif isinstance(leaf, Dense):
        return f"shape {leaf.array.shape[: -1 if leaf.key else None]}"
    else:
        return f"shape {tuple(getattr(leaf, 'shape', ()))}"
    return f"{f'the tables {names}' if any(names) else 'a table'} of width {features}"
