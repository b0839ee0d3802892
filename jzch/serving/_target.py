"""Puts the leaves of a file into a model like the user's."""

from collections.abc import Sequence
from typing import Any

import jax

from jzch import _trees
from jzch._storage._frozen import FrozenTable
from jzch.serving import _model, _settings
from jzch.serving._entries import Code, Dense, TableEntry
from jzch.serving._model import Route, Template
from jzch.serving._plan import Room
from jzch.serving._settings import Settings
from jzch.serving._stack import FrozenShards


class RestoreTarget:
    """Builds a model from the entries that `_by_name.parsed` gives, after checking their shapes."""

    def __init__(self, routes: list[Route], entries: Sequence[Any], like: Template | None) -> None:
        self._routes, self._like = routes, like
        self._likes: list[Any] = like.leaves if like else [None] * len(routes)
        self._shardings: list[Any] = like.shardings if like else [None] * len(routes)
        if like is None:
            return
        for i, (name, entry, leaf) in enumerate(zip(like.names, entries, like.leaves, strict=True)):
            if i in like.code and isinstance(entry, Dense):
                raise ValueError(f"{name!r} was saved as an array, but `like` has {leaf!r:.80}.")
            if not _trees.is_table(leaf) and (has := _form(entry)) != (wants := _form(leaf)):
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
            return self._setting(i, entry)
        if entry.on_host or jax.dtypes.canonicalize_dtype(entry.array.dtype) != entry.array.dtype:
            return entry.array  # A device would cut 64 bits to 32.
        return _model.on_devices(entry.array, entry.key, sharding)

    def _setting(self, i: int, entry: Any) -> Any:
        if self._like is None:
            return None if isinstance(entry, Code) else entry
        name, own = self._like.names[i], self._likes[i]
        if isinstance(entry, Code):
            return _settings.merged_leaf(name, own, entry.description)
        is_switch = i in self._like.in_equinox and isinstance(own, bool)
        if is_switch or (i in self._like.code and not isinstance(own, str)):
            return _settings.merged_leaf(name, own, entry)
        if i in self._like.in_equinox:
            like, (*module, field) = self._like, self._routes[i]
            if _settings.is_dropout_off(str(field), own, lambda key: [*module, key] in like.routes):
                return own
        return entry

    def filled(self, leaves: Sequence[Any], settings: Settings) -> Any:
        leaves = [leaf.table() if isinstance(leaf, FrozenShards) else leaf for leaf in leaves]
        if self._like is None:
            return _model.nested(self._routes, leaves)
        model = self._like.joined(leaves)
        _settings.apply(settings, _model.modules_in(model))
        return model


def _form(leaf: Any) -> str:
    """Describes an entry or a dense leaf of `like`. The two descriptions must match."""
    if isinstance(leaf, TableEntry):
        return "a table"
    if isinstance(leaf, Dense):
        return f"shape {leaf.array.shape[: -1 if leaf.key else None]}"
    return f"shape {tuple(leaf.shape) if _trees.is_array(leaf) else ()}"
