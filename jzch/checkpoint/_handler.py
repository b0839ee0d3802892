"""The handler through which Orbax's checkpointers and CheckpointManager save and restore."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from jzch.checkpoint import _devices, _places, _restore
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._stored import Opened, Stored
from jzch.checkpoint._writing import Writing
from jzch.tiers import Tier


class Handler(ocp.AsyncCheckpointHandler):
    """Handles `SaveArgs` and `RestoreArgs` for Orbax.

    Orbax creates a handler with no arguments. `jzch.checkpoint.save` passes `writing`, a save whose
    tree it has already checked.
    """

    def __init__(self, writing: Writing | None = None) -> None:
        self._writing = writing
        self._trees = ocp.PyTreeCheckpointHandler(type_handler_registry=_type_handlers())
        # A checkpoint records this name. It is that of Orbax's standard handler, so that the
        # checkpoint opens where jzch is not installed.
        self.typestr = ocp.StandardCheckpointHandler.typestr

    def save(self, directory: Any, args: "SaveArgs") -> None:
        writing = self._begin(directory, args)
        ready = writing.args
        # If one process fails, all must raise, or the others would wait at Orbax's next barrier.
        with _devices.together(writing.shared):
            self._trees.save(directory, args=ready)
        writing.write_records(_places.folder_of(directory))

    async def async_save(self, directory: Any, args: "SaveArgs") -> Any:
        writing = self._begin(directory, args)
        ready = writing.args
        # The next fetch changes the store, so its records cannot be written in the background.
        if writing.is_tiered:
            ocp.future.CommitFutureAwaitingContractedSignals(_once_the_folder_exists()).result()
            writing.write_records(_places.folder_of(directory))
        return await self._trees.async_save(directory, args=ready)

    def finalize(self, directory: Any) -> None:
        """Checks what was written, and syncs it to the disk.

        Orbax commits the checkpoint, and may delete an older one, only if this method returns.
        """
        self._trees.finalize(directory)
        folder = _places.folder_of(directory)
        opened = Opened({(): folder})
        audit = Audit(opened.arrays, Stored.read, opened.label)
        for array in opened.arrays.values():
            _ = array.shape  # This opens the array, and raises if its metadata is damaged.
        for at in audit.outline.tables:
            audit.heads(at)
        _places.sync(folder)

    def restore(self, directory: Any, args: "RestoreArgs") -> Any:
        return _restore.restore(
            directory,
            args.like,
            tier=args.tier,
            missing=args.missing,
            rename=args.rename,
            capacity=args.capacity,
        )

    def metadata(self, directory: Any) -> Any:
        return self._trees.metadata(directory)

    def close(self) -> None:
        self._trees.close()

    def _begin(self, directory: Any, args: "SaveArgs") -> Writing:
        _places.check_name(directory)
        return self._writing or Writing(args.tree, args.tier)


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class SaveArgs(ocp.args.CheckpointArgs):
    """The arguments for `CheckpointManager.save`, alone or in a `Composite`.

    When the manager's `save` returns, training may go on and donate the tree. A tier's records are
    written before it returns, and the arrays are written in the background.

    Args:
        tree, tier: As in `jzch.checkpoint.save`.
    """

    tree: Any
    tier: Tier | None = None


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class RestoreArgs(ocp.args.CheckpointArgs):
    """The arguments for `CheckpointManager.restore`, alone or in a `Composite`.

    Args:
        like, tier, missing, rename, capacity: As in `jzch.checkpoint.restore`.
    """

    like: Any
    tier: Tier | None = None
    missing: str = "error"
    rename: Mapping[str, str] | None = None
    capacity: str = "like"


async def _once_the_folder_exists() -> None:
    """Does nothing. Orbax runs it once the folder is created, so waiting for it waits for that."""


def _type_handlers() -> Any:
    """Returns Orbax's type handlers, changed so that one replica writes all of a shard.

    That replica is the one whose checksums were computed.
    """
    handlers = ocp.type_handlers
    given = {kind: handlers.get_type_handler(kind) for kind in handlers.supported_types()}
    # Orbax records the type of a random key in this store, and exports it only as this default.
    store = ocp.v1.options.ArrayOptions.Saving().array_metadata_store
    given[jax.Array] = handlers.ArrayHandler(use_replica_parallel=False, array_metadata_store=store)
    return handlers.create_type_handler_registry(*given.items())
