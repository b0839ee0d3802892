"""Reads slices of the arrays in an Orbax checkpoint, through TensorStore as Orbax does."""

import contextlib
import functools
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore as ts

from jzch._trees import Path

BLOCK_BYTES = 32 << 20  # How much of an array is read at a time.

METADATA = "_METADATA"
OFFLOADED = "jzch_offloaded"  # The note that names the arrays that were in host memory.
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


def folder_of(path: str | os.PathLike[str]) -> pathlib.Path:
    if "://" in os.fspath(path):
        raise ValueError(f"jzch.checkpoint needs a path on a mounted file system, not {path!r}.")
    return pathlib.Path(path).expanduser().resolve()


def aside(folder: pathlib.Path, role: str) -> pathlib.Path:
    """Where `save` keeps the "new" checkpoint until it is whole, and the "old" one just after."""
    return folder.with_name(f".{folder.name}.jzch-{role}")


class Stored:
    """One saved array."""

    def __init__(self, folder: pathlib.Path, name: str, spec: dict[str, Any], context: Any) -> None:
        self._folder, self._name, self._spec, self._context = folder, name, spec, context
        self._span = range(0)
        self._kept: Any = None  # The segments of `_span`.

    @functools.cached_property
    def _store(self) -> Any:
        with self._reading():
            return ts.open(self._spec, open=True, read=True, context=self._context).result()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._store.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._store.dtype.numpy_dtype)

    def read(self, index: Any = ...) -> np.ndarray[Any, Any]:
        store = self._store
        with self._reading():
            return np.asarray(store[index].read().result())

    def segment(self, position: int) -> np.ndarray[Any, Any]:
        """One index of the leading dimension. Its chunk must be decoded whole, so that is kept."""
        if position not in self._span:
            self.forget()
            step = self._store.chunk_layout.read_chunk.shape[0]
            start = position // step * step
            stop = min(start + step, self.shape[0])
            self._span, self._kept = range(start, stop), self.read(slice(start, stop))
        return np.asarray(self._kept[position - self._span.start])

    def forget(self) -> None:
        self._span, self._kept = range(0), None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            cause = str(error).split(" [")[0]  # TensorStore appends its spec and source lines.
            raise unreadable(self._folder, f"the array {self._name!r}", cause) from error


def is_vacant(folder: pathlib.Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def latest(folder: pathlib.Path) -> pathlib.Path:
    """The folder, or the old checkpoint if an overwrite was stopped between its two renames."""
    old = aside(folder, "old")
    return old if is_vacant(folder) and old.exists() else folder


def open_checkpoint(folder: pathlib.Path) -> dict[Path, Stored]:
    """The arrays in a checkpoint, or in a CheckpointManager's step under their items' names."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint folder at {folder}.")
    if ".orbax-checkpoint-tmp" in folder.name:
        raise ValueError(f"{folder} is a save that never finished. Use an earlier checkpoint.")
    if (folder / METADATA).exists():
        return _open_item(folder)
    items = sorted(file.parent for file in folder.glob(f"*/{METADATA}"))
    if not items or not (folder / "_CHECKPOINT_METADATA").exists():
        raise FileNotFoundError(
            f"{folder} has no {METADATA} file, so it is not a whole checkpoint. Pass the path that "
            "was given to save, or the folder of one step of a CheckpointManager."
        )
    if len(items) == 1 and items[0].name == "default":
        return _open_item(items[0])
    return {(item.name, *at): array for item in items for at, array in _open_item(item).items()}


def _open_item(folder: pathlib.Path) -> dict[Path, Stored]:
    try:
        metadata = json.loads((folder / METADATA).read_text())
        paths = [
            tuple(str(key["key"]) for key in leaf["key_metadata"])
            for leaf in metadata["tree_metadata"].values()
            if leaf["value_metadata"]["value_type"] in _ARRAY_TYPES
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise unreadable(folder, METADATA, repr(error)) from error
    context = ts.Context({"cache_pool#index": {"total_bytes_limit": BLOCK_BYTES}})
    files = {"driver": "file", "path": f"{folder}/"}
    store: dict[str, Any] = files
    if metadata.get("use_ocdbt", (folder / "manifest.ocdbt").exists()):
        store = {"driver": "ocdbt", "base": files, "cache_pool": "cache_pool#index"}
    spec = {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": store,
        "fill_missing_data_reads": False,  # Or a lost chunk would read as zeros.
    }
    names = {path: ".".join(path) for path in paths}
    return {at: Stored(folder, name, {**spec, "path": name}, context) for at, name in names.items()}


def offloaded(folder: pathlib.Path) -> set[str]:
    """The dotted paths of the arrays that `save` found in host memory."""
    file = folder / "_CHECKPOINT_METADATA"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # It is only a hint.
        return set(json.loads(file.read_text())["custom_metadata"][OFFLOADED])
    return set()


def unreadable(folder: pathlib.Path, what: str, cause: str) -> ValueError:
    return ValueError(
        f"Cannot read {what} of the checkpoint {folder}: a file is missing, cut short or corrupt. "
        f"Use an earlier checkpoint. Cause: {cause}"
    )
