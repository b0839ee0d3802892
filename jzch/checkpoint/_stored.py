"""Reads slices of the arrays in an Orbax checkpoint, through TensorStore as Orbax does."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorstore as ts

from jzch._trees import Path
from jzch._trees._table_names import Labels
from jzch.checkpoint import _places
from jzch.checkpoint._checksums import Checksums, box_of
from jzch.checkpoint._notes import notes_in
from jzch.checkpoint._places import METADATA, Folder, unreadable

BLOCK_BYTES = 32 << 20  # How much of an array is read at a time.

_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


class Stored:
    """One saved array. If it has checksums, every read is checked against them.

    Attributes:
        label: Returns the array's name for an error.
    """

    def __init__(
        self,
        folder: Folder,
        spec: dict[str, Any],
        context: Any,
        sums: Checksums | None,
        label: Callable[[], str],
    ) -> None:
        self.label = label
        self._folder, self._spec, self._context, self._sums = folder, spec, context, sums
        self._span = range(0)
        self._kept: Any = None  # The cached data of the segments in `_span`.

    @functools.cached_property
    def _store(self) -> Any:
        with self._reading():
            store = ts.open(self._spec, open=True, read=True, context=self._context).result()
            form = tuple(store.shape), np.dtype(store.dtype.numpy_dtype).name
            if self._sums and form != (self._sums.shape, self._sums.dtype):
                raise ValueError("its shape or dtype is not the one that was saved")
            return store

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._store.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._store.dtype.numpy_dtype)

    def read(self, index: Any = ...) -> np.ndarray[Any, Any]:
        store, box = self._store, box_of(index, self.shape)
        covering = self._sums.around(box) if self._sums else box
        with self._reading():
            data = np.asarray(store[covering].read().result())
            if self._sums and not self._sums.agree(covering, data):
                raise ValueError("its checksum is wrong")
        if covering == box:
            return data
        pairs = zip(box, covering, strict=True)
        return data[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)].copy()

    def segment(self, position: int) -> np.ndarray[Any, Any]:
        """Returns one index of the first dimension, and caches the chunk that contains it."""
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
            raise unreadable(self._folder, f"the array {self.label()!r}", cause) from error


class Opened:
    """An open checkpoint. Each array's path starts with the keys of the item that it is in.

    Attributes:
        tables: The names and capacities in each stack, by its dotted path, if they were recorded.
        offloaded: The dotted paths of the arrays that were in host memory.
        label: Names a path for an error. The recorded table names are added to the given `label`.
    """

    def __init__(self, items: dict[Path, Folder], label: Labels | None = None) -> None:
        self.items, self.label = items, label or Labels({})
        self.arrays: dict[Path, Stored] = {}
        self.tables: dict[str, list[tuple[str, int]]] = {}
        self.offloaded: set[str] = set()
        for keys, folder in items.items():
            self._add(keys, folder)
        self.label.add({(at,): [name for name, _ in each] for at, each in self.tables.items()})

    def _add(self, keys: Path, folder: Folder) -> None:
        try:
            metadata = json.loads((folder / METADATA).read_text())
            paths = [
                tuple(str(key["key"]) for key in leaf["key_metadata"])
                for leaf in metadata["tree_metadata"].values()
                if leaf["value_metadata"]["value_type"] in _ARRAY_TYPES
            ]
            names = {path: ".".join(path) for path in paths}
            notes = notes_in(metadata.get("custom_metadata"))
            if notes and notes.sums.keys() != {*names.values()}:
                raise ValueError("it does not list the arrays that were saved")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise unreadable(folder, METADATA, repr(error)) from error
        except NotImplementedError as error:
            raise ValueError(f"The checkpoint {folder} is {error}. Upgrade jzch.") from None
        context = ts.Context({"cache_pool#index": {"total_bytes_limit": BLOCK_BYTES}})
        store: dict[str, Any] = _places.kvstore(folder)
        if metadata.get("use_ocdbt", (folder / "manifest.ocdbt").exists()):
            store = {"driver": "ocdbt", "base": store, "cache_pool": "cache_pool#index"}
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": store,
            "fill_missing_data_reads": False,  # Otherwise a lost chunk would read as zeros.
        }
        for at, name in names.items():
            sums = notes.sums[name] if notes else None
            label = functools.partial(self.label, keys + at)
            self.arrays[keys + at] = Stored(folder, {**spec, "path": name}, context, sums, label)

        def full_name(name: str) -> str:
            return ".".join([*keys, name] if name else keys)

        self.tables |= {
            full_name(name): each for name, each in (notes.tables if notes else {}).items()
        }
        self.offloaded |= {*map(full_name, notes.offloaded if notes else _once_offloaded(folder))}


def _once_offloaded(folder: Folder) -> list[str]:
    """A checkpoint without notes may list the arrays in host memory in its step's metadata."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # It is only a hint.
        step = json.loads((folder / _places.STEP_METADATA).read_text())
        return list(step["custom_metadata"]["jzch_offloaded"])
    return []
