"""Saves a checkpoint atomically, so that its folder never holds an incomplete one."""

import contextlib
import os
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jzch._base import _hosts, _signals, _staging
from jzch.checkpoint import _devices, _places
from jzch.checkpoint._handler import Handler, SaveArgs
from jzch.checkpoint._places import Folder
from jzch.checkpoint._writing import Writing
from jzch.tiers import Tier


def save(
    path: str | os.PathLike[str], tree: Any, *, overwrite: bool = False, tier: Tier | None = None
) -> None:
    """Writes a checkpoint atomically, and returns when it is on the disk.

    It refuses a table with a recorded fault, and optimizer state that does not belong to its table.
    Call it outside `jit`, and in every process, with a path that they share. It waits for any other
    save to that path. A first Ctrl-C takes effect after the save, and a second one abandons it.

    Args:
        path: The folder to make, local or in gs://.
        tree: A pytree of tables, optimizer state, arrays, random keys and numbers. A NumPy array
            may hold strings or times. Functions, dtypes and an Equinox module's other settings are
            left out. Any other leaf is refused before anything is written.
        overwrite: Whether to replace a checkpoint at a local `path`. The old one stays until the
            new one is on the disk and has been opened.
        tier: The tier of the tree's tiered tables. The ids in its store are saved too.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> run = {"items": table, "opt_state": jzch.optim.adagrad(0.5).init(table), "step": 3}
        >>> jzch.checkpoint.save("run", run)
        >>> jzch.checkpoint.restore("run", {"step": 0})
        {'step': 3}
    """
    folder, leads = _places.folder_of(path), jax.process_index() == 0
    notice = f"Finishing the save to {folder} first. Press Ctrl-C again to abandon it."
    with _signals.deferred(notice), contextlib.ExitStack() as locks:
        writing, lock = Writing(tree, tier), None
        with _devices.together(writing.shared):
            _places.check_name(folder)
            if leads:
                lock = locks.enter_context(_places.replacing(folder))
                _places.check_target(folder, overwrite)
        number = _staging.new_number()
        number = int(_hosts.from_all(np.int32(number))[0]) if writing.shared else number
        new = _places.staging(folder, number)
        try:
            _write(new, writing, SaveArgs(tree, tier))
        except (OSError, ValueError) as error:
            error.add_note(f"No checkpoint was written to {folder}. Any earlier one is as it was.")
            raise
        with _devices.together(writing.shared):
            if leads:
                _places.publish(new, folder, lock)


def _write(new: Folder, writing: Writing, args: SaveArgs) -> None:
    """Has Orbax write the checkpoint to the folder `new`.

    Only process 0 runs `finalize`. If it raised inside Orbax, the other processes would wait at a
    barrier, so on a local path its error is kept and raised afterwards.
    """
    handler, failures = Handler(writing), []
    finalize = handler.finalize

    def finalize_or_note(directory: Any) -> None:
        try:
            finalize(directory)
        except Exception as error:
            failures.append(error)

    if _places.is_local(new):  # In a bucket, only an error keeps Orbax from committing.
        handler.finalize = finalize_or_note  # type: ignore[method-assign]
    with _devices.together(writing.shared):
        if jax.process_index() == 0:
            new.mkdir(parents=True, exist_ok=True)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(new, args=args, force=True)
    with _devices.together(writing.shared):
        if failures:
            raise failures[0]
