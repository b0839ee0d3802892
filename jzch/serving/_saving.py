"""Keeps a frozen model in one file."""

import os
from typing import Any

import jax

from jzch._base import _hosts
from jzch._base._files import local_path
from jzch._storage import _frozen
from jzch._storage._frozen import FrozenTable
from jzch.serving import _by_name, _entries, _tensors
from jzch.serving._entries import TableDelta, TableEntry
from jzch.serving._model import Model, Template
from jzch.serving._source import FreezeSource
from jzch.serving._target import RestoreTarget


def save(path: str | os.PathLike[str], frozen: Any) -> None:
    """Writes the result of `freeze` to a safetensors file.

    An existing file stays in place until the new one is complete. If the arrays are spread over
    several processes, all must call `save`, and process 0 writes. It also removes the temporary
    files that killed saves have left in the same folder.

    Args:
        path: The file, on a local or mounted disk.
        frozen: A frozen table, or a pytree or an NNX model with frozen tables.
    """
    caller, file = "jzch.serving.save", local_path(path, "jzch.serving")
    model = Model(frozen, caller).check_concrete(caller)
    entries = _entries.entries_of(model, _table_entry)
    shared = not _hosts.is_local(model.leaves)
    with _hosts.together(shared, "Saving"):
        if not shared or jax.process_index() == 0:
            _entries.write(file, model.routes, entries, **_entries.modules_of(frozen))


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads a file that `save` wrote, or a full snapshot that a `Publisher` wrote.

    A damaged file raises a ValueError.

    Args:
        path: The file.
        like: A model of the same structure: live, frozen or from `eval_shape`. Tables are found by
            name, so it may leave some out, or stack them differently. The result has the same
            types and shardings. NNX modules and collections get their saved settings, such as a
            combiner. A module is in eval mode if it was saved in eval mode, or is in eval mode in
            `like`. Without `like`, the result is in plain dicts and lists, with None for each
            function or `Collection`.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> jzch.serving.save("model.safetensors", jzch.serving.freeze({"items": table}))
        >>> print(jzch.items(jzch.serving.load("model.safetensors")["items"])[0])
        [7 8]
    """
    template = None if like is None else Template(like, "jzch.serving.load")
    file = _tensors.read(local_path(path, "jzch.serving"), _by_name.unneeded_by(template))
    if file.header.get("parent") is not None:
        raise ValueError(f"{path} has only the changes since another version. Use a Replica.")
    routes, entries, settings = _by_name.parsed(file, template)
    target = RestoreTarget(routes, entries, template)
    return target.filled([target.made(i, entry) for i, entry in enumerate(entries)], settings)


def _table_entry(name: str, leaf: Any) -> TableEntry:
    if not isinstance(leaf, FrozenTable):
        raise TypeError(
            f"The table {name!r} is live. Save jzch.serving.freeze(tree) to serve it, or use "
            "jzch.checkpoint.save to train on."
        )
    coding, held = leaf._spec.coding, _frozen.held_records(leaf)
    source = FreezeSource(name, leaf, coding.storage)
    return TableEntry(
        source.stack, [TableDelta(_entries.columns_in(coding, held[n])) for n in source.numbers]
    )
