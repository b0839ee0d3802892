"""Opens a checkpoint, or a step in a CheckpointManager's folder."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jzch._shell._source import Source, SourceTable
from jzch.checkpoint import _contents, _places, _reading
from jzch.checkpoint._contents import SavedTableRef
from jzch.checkpoint._places import Folder
from jzch.interop import _arrow_out
from jzch.interop._arrow_notes import Notes

_ABOUT_UNNAMED = (
    "A name with ? was saved only as a hash, as stock Orbax saves it. To find such a table, give "
    "the name that it had with --name."
)


@contextlib.contextmanager
def opened(path: str, step: int | None, names: Sequence[str]) -> Iterator[Source]:
    folder = found = _places.folder_of(path)
    title, about = "A checkpoint", dict[str, Any](kind="checkpoint")
    if steps := _reading.steps_in(folder):
        step = max(steps) if step is None else step
        if step not in steps:
            raise ValueError(f"{path} has no step {step}. Its steps are {[*steps]}.")
        found, title = steps[step], f"Step {step} in a CheckpointManager's folder"
        about = {"kind": "manager", "step": step, "steps": [*steps]}
    with contextlib.ExitStack() as locks:
        try:
            saved = locks.enter_context(_reading.opened(found, names))
        except FileNotFoundError:
            raise _not_found(found) from None
        if step is not None and not steps:
            raise ValueError(f"{path} is one checkpoint, which has no steps. Leave out --step.")
        note = _ABOUT_UNNAMED * any(map(_contents.is_unnamed, saved.tables))
        yield Source(folder, title, about, [_table(saved, each) for each in saved.tables], note)


def _not_found(folder: Folder) -> FileNotFoundError:
    if folder.exists():
        return FileNotFoundError(f"{folder} has no checkpoint, finished step or published version.")
    return FileNotFoundError(f"{folder} does not exist.")


def _table(saved: _reading.Reader, table: SavedTableRef) -> SourceTable:
    def facts() -> dict[str, Any]:
        info = saved.info(table)
        return {
            "capacity": info.capacity,
            "features": info.features,
            "dtype": info.dtype.name,
            "optimizer": info.optimizer,
            "tiered": saved.is_tiered(table),
        }

    def reader(id_dtype: str) -> Any:
        weights = saved.weights(table)
        return _arrow_out.reader_of(
            saved.rows(table),
            weights.shape[2],
            Notes.of(weights.dtype, saved.layout_with_learned(table), saved.heads(table)),
            decays=saved.has_decayed(table),
            id_dtype=id_dtype,
        )

    return SourceTable(table.name, lambda: saved.size(table), facts, reader)
