"""The entries of a `torch.distributed.checkpoint` folder. Only this file imports torch."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jzch.interop._lazy_tensor import Array, LazyTensor, covers, dtype_name, to_numpy


def entries_in(
    path: str | os.PathLike[str], trusted: bool
) -> Iterator[tuple[str, Callable[[], LazyTensor]]]:
    folder = Path(path)
    if folder.is_file():
        raise ValueError(
            f"{folder} is a file, not a torch.distributed.checkpoint folder. Load it yourself, "
            "as with torch.load(path, weights_only=True, mmap=True), and pass the state dict."
        )
    if not (folder / ".metadata").is_file():
        raise FileNotFoundError(
            f"{folder} has no .metadata file, so it is not a finished "
            "torch.distributed.checkpoint folder."
        )
    if not trusted:
        raise ValueError(
            f"The .metadata file of {folder} is a pickle, and loading a pickle can run any code. "
            "If you trust whoever could have written that folder, pass trusted=True."
        )
    try:
        reader = _Reader(folder)
    except ImportError as error:
        raise ImportError(
            f"Reading the folder {folder} needs torch: {error}. Its CPU build will do. A state "
            "dict of NumPy arrays needs none."
        ) from error
    for key in reader.saved:
        yield key, functools.partial(reader.open, key)


class _Reader:
    """Reads the pieces that ranks saved, with no process group."""

    def __init__(self, folder: Path) -> None:
        self._torch = importlib.import_module("torch")
        self._dcp = importlib.import_module("torch.distributed.checkpoint")
        self._files = self._dcp.FileSystemReader(folder)
        metadata = self._files.read_metadata()
        self._files.set_up_storage_reader(metadata, True)
        self.saved = metadata.state_dict_metadata

    def open(self, key: str) -> LazyTensor:
        saved = self.saved[key]
        if not isinstance(saved, self._dcp.TensorStorageMetadata) or not saved.size:
            raise ValueError(f"{key!r} is not a tensor with rows.")
        if not covers(saved.size, (chunk.sizes for chunk in saved.chunks)):
            raise ValueError(f"the folder has only a part of {key!r}. Every rank must save it.")
        cuts = sorted({chunk.offsets[0] for chunk in saved.chunks})
        read = functools.partial(self._read, key)
        return LazyTensor(tuple(saved.size), dtype_name(saved.properties.dtype), read, cuts)

    def _read(self, key: str, start: int, stop: int) -> Array:
        torch, dcp, saved = self._torch, self._dcp, self.saved[key]
        rows = torch.empty(
            stop - start, *saved.size[1:], dtype=saved.properties.dtype, device="cpu"
        )
        wanted = dcp.ChunkStorageMetadata(torch.Size([start] + [0] * (rows.ndim - 1)), rows.size())
        items = dcp.planner_helpers.create_read_items_for_chunk_list(key, saved, [wanted])
        self._files.read_data(dcp.LoadPlan(items), _Destination(rows)).wait()
        return to_numpy(torch, rows)


class _Destination:
    """The two methods of a `LoadPlanner` that torch needs to read tensors."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def resolve_tensor(self, item: Any) -> Any:
        spans = zip(item.dest_offsets, item.lengths, strict=True)
        return self._rows[tuple(slice(at, at + length) for at, length in spans)]

    def commit_tensor(self, item: Any, tensor: Any) -> None:
        """Does nothing, since the tensor was read directly into its place."""
