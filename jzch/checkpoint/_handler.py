"""Puts jzch's saves and restores under Orbax's checkpointers and its CheckpointManager."""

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
    """Orbax makes one for `SaveArgs` and `RestoreArgs`. `writing` is a save that is checked."""

    def __init__(self, writing: Writing | None = None) -> None:
        self._writing = writing
        self._trees = ocp.PyTreeCheckpointHandler(type_handler_registry=_type_handlers())
        # The name that a checkpoint records, so that it opens where there is no jzch.
        self.typestr = ocp.StandardCheckpointHandler.typestr

    def save(self, directory: Any, args: "SaveArgs") -> None:
        writing = self._begin(directory, args)
        ready = writing.args
        with _devices.together(writing.shared):  # Or the others would wait at Orbax's next barrier.
            self._trees.save(directory, args=ready)
        writing.write_records(_places.folder_of(directory))

    async def async_save(self, directory: Any, args: "SaveArgs") -> Any:
        writing = self._begin(directory, args)
        ready = writing.args
        if writing.is_tiered:  # The next fetch changes the store, so its records cannot wait.
            ocp.future.CommitFutureAwaitingContractedSignals(_once_the_folder_exists()).result()
            writing.write_records(_places.folder_of(directory))
        return await self._trees.async_save(directory, args=ready)

    def finalize(self, directory: Any) -> None:
        """Orbax commits the checkpoint, and may delete an older one, only if this returns."""
        self._trees.finalize(directory)
        folder = _places.folder_of(directory)
        opened = Opened({(): folder})
        audit = Audit(opened.arrays, Stored.read, opened.label)
        for array in opened.arrays.values():
            _ = array.shape
        for at in audit.outline.tables:
            audit.heads(at)
        _places.sync(folder)

    def restore(self, directory: Any, args: "RestoreArgs") -> Any:
        return _restore.restore(
            directory, args.like, tier=args.tier, missing=args.missing, rename=args.rename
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
    """For `CheckpointManager.save`, alone or in a `Composite`.

    When the manager's `save` returns, training may go on and donate the tree. A tier's records are
    written before that, and the arrays afterwards.

    Args:
        tree, tier: As in `jzch.checkpoint.save`.
    """

    tree: Any
    tier: Tier | None = None


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class RestoreArgs(ocp.args.CheckpointArgs):
    """For `CheckpointManager.restore`, alone or in a `Composite`.

    Args:
        like, tier, missing, rename: As in `jzch.checkpoint.restore`.
    """

    like: Any
    tier: Tier | None = None
    missing: str = "error"
    rename: Mapping[str, str] | None = None


async def _once_the_folder_exists() -> None:
    """Orbax runs this when the thread that makes the folder has told it so."""


def _type_handlers() -> Any:
    """Orbax's, but one replica writes a whole shard: the one whose checksums were taken."""
    handlers = ocp.type_handlers
    given = {kind: handlers.get_type_handler(kind) for kind in handlers.supported_types()}
    # Orbax records the type of a random key in this store, and exports it only as this default.
    store = ocp.v1.options.ArrayOptions.Saving().array_metadata_store
    given[jax.Array] = handlers.ArrayHandler(use_replica_parallel=False, array_metadata_store=store)
    return handlers.create_type_handler_registry(*given.items())
