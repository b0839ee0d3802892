"""Checks a tree, and has Orbax write it."""

import errno
import glob
import os
import pathlib
import re
import shutil
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from jzch._base import _files
from jzch._base._mesh import to_host
from jzch._storage._offload import is_offloaded
from jzch._trees import path_of
from jzch.checkpoint import _devices, _record_files, _stored
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._save_tiers import Saving
from jzch.tiers import Tier
from jzch.tiers._snapshot import snapshot_of

_OWN_NAMES = re.compile(
    r"_(CHECKPOINT_)?METADATA|_sharding|array_metadatas|commit_success\.txt|d|.*ocdbt.*|"
    + _record_files.FOLDER
)
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP)  # What some file systems say.


def save(
    path: str | os.PathLike[str], tree: Any, *, overwrite: bool = False, tier: Tier | None = None
) -> None:
    """Writes a checkpoint, which appears whole or not at all, and returns when it is there.

    It refuses a table with a recorded fault, and optimizer state that does not belong to its table.
    With several processes, all must call it, with a path that they share.

    Args:
        path: The folder to make.
        tree: A pytree of tables, optimizer state, arrays, random keys and numbers.
        overwrite: Whether to replace a checkpoint at `path`. The old one stays until the new one
            is whole.
        tier: That of the tree's tiered tables, whose stored ids are streamed in too.
    """
    folder = _stored.folder_of(path)
    snapshot = snapshot_of(tier)
    pairs, structure = jax.tree.flatten_with_path(tree)
    if not any(keys for keys, _ in pairs):
        raise TypeError(
            f"jzch.checkpoint.save needs a tree of arrays, such as a dict, but got {tree!r:.80}."
        )
    leaves = {path_of(keys): _checked(keys, leaf) for keys, leaf in pairs}
    if len({".".join(at) for at in leaves}) < len(pairs):
        raise ValueError("Two leaves have one name once their keys are joined by dots. Rename one.")
    audit = Audit(leaves, to_host)
    for at in audit.outline.tables:
        audit.heads(at)
    for at in audit.outline.states:
        audit.owners(at)
    shared = jax.process_count() > 1
    with _devices.together(shared):
        _check_target(folder, overwrite)
        records = Saving(audit, leaves, snapshot)
    if shared and snapshot:
        snapshot.agree_on_run()

    segmented = {at for arrays in audit.outline.tables.values() for at in arrays.values()}
    segmented |= {state.rows for state in audit.outline.states.values() if state.rows}
    tree = jax.tree.unflatten(structure, map(_storable, leaves.values()))
    settings = jax.tree.map_with_path(
        lambda keys, leaf: _chunks(leaf) if path_of(keys) in segmented else ocp.SaveArgs(), tree
    )
    notes = {_stored.OFFLOADED: [".".join(at) for at, leaf in leaves.items() if is_offloaded(leaf)]}
    new = _stored.aside(folder, "new")
    try:
        with ocp.Checkpointer(_handler(shared)) as checkpointer:
            args = ocp.args.StandardSave(tree, save_args=settings)
            checkpointer.save(new, args=args, force=True, custom_metadata=notes)
        if shared:
            multihost_utils.sync_global_devices("jzch.checkpoint.save")
        with _devices.together(shared):
            records.write(new)
        with _devices.together(shared):
            if jax.process_index() == 0:  # All is on the disk before the old checkpoint goes.
                for written in (*new.rglob("*"), new):
                    _files.sync(written, _CANNOT_SYNC)
    except (OSError, ValueError) as error:
        for unfinished in folder.parent.glob(f"{glob.escape(new.name)}*"):
            shutil.rmtree(unfinished, ignore_errors=True)  # The disk may be full.
        error.add_note(f"No checkpoint was written to {folder}. Any earlier one is as it was.")
        raise
    with _devices.together(shared):
        if jax.process_index() == 0:
            _publish(folder)


def _handler(shared: bool) -> Any:
    """If one process cannot write its arrays, Orbax would leave the others at its next barrier."""
    handler = ocp.StandardCheckpointHandler()
    write = handler.save

    def write_together(*args: Any, **kwargs: Any) -> None:
        with _devices.together(shared):
            write(*args, **kwargs)

    handler.save = write_together  # A subclass would put its own name in the checkpoint.
    return handler


def _checked(keys: Any, leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("jzch.checkpoint.save writes files, so call it outside jit.")
    name = f"tree{jax.tree_util.keystr(keys)}"
    if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
        raise TypeError(f"{name} is {type(leaf).__name__}, but only arrays and numbers are saved.")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(f"{name} was donated to a step. Save what that step returned.")
    return leaf


def _storable(leaf: Any) -> Any:
    if getattr(leaf, "size", 1) == 0:
        return None  # Orbax refuses it, and `restore` needs only its shape.
    if isinstance(leaf, jax.Array) and jax.process_count() > 1 and leaf.is_fully_addressable:
        # Each process has its own copy, which Orbax takes only from NumPy.
        return np.asarray(jax.random.key_data(leaf) if _devices.is_key(leaf) else leaf)
    return np.asarray(leaf) if isinstance(leaf, np.bool_) else leaf


def _chunks(array: Any) -> Any:
    """A chunk is decoded whole, so a large shard gets one for each segment."""
    shard = array.addressable_data(0) if isinstance(array, jax.Array) else array
    return ocp.SaveArgs(shard_axes=(0,) if shard.nbytes > _stored.BLOCK_BYTES else ())


def _check_target(folder: pathlib.Path, overwrite: bool) -> None:
    folder = _stored.latest(folder)
    if _stored.is_vacant(folder):
        return
    if not any((folder / name).exists() for name in (_stored.METADATA, "_CHECKPOINT_METADATA")):
        raise FileExistsError(f"{folder} exists and is not a checkpoint. Save to another path.")
    if not overwrite:
        raise FileExistsError(f"{folder} exists. Save to another path, or pass overwrite=True.")
    if others := sorted(f.name for f in folder.iterdir() if not _OWN_NAMES.fullmatch(f.name)):
        raise FileExistsError(
            f"{folder} also holds {others}, which overwriting would delete. Move them, or save to "
            "another path."
        )


def _publish(folder: pathlib.Path) -> None:
    new, old = _stored.aside(folder, "new"), _stored.aside(folder, "old")
    if not _stored.is_vacant(folder):
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    new.rename(folder)
    _files.sync(folder.parent, _CANNOT_SYNC)
    shutil.rmtree(old, ignore_errors=True)
