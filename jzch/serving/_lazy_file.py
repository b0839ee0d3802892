"""Reads a served file a piece at a time.

safetensors checks the file's layout, but cannot read the pieces: for a slice it reads or maps the
complete tensor.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import xxhash

from jzch._ops import _stream
from jzch.serving import _tensors

_DTYPES: dict[str, Any] = {"BOOL": bool, "BF16": jnp.bfloat16}  # By safetensors' names.
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"{k[0].upper()}{n}": f"{k}{n}" for k in ("int", "uint") for n in (8, 16, 32, 64)}


class Extent(NamedTuple):
    """A tensor's dtype and shape, and the position of its first byte in the file."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, first: int, stop: int) -> "Extent":
        """The part of the tensor that `[first:stop]` selects."""
        first, stop, _ = slice(first, stop).indices(self.shape[0])
        before = self._replace(shape=(first, *self.shape[1:]))
        return Extent(self.dtype, (stop - first, *self.shape[1:]), self.offset + before.nbytes)

    def read(self, stream: BinaryIO) -> npt.NDArray[Any]:
        stream.seek(self.offset)
        if len(data := stream.read(self.nbytes)) < self.nbytes:
            raise ValueError("it ends early")
        return np.frombuffer(data, self.dtype).reshape(self.shape)


class LazyFile:
    """A file's header, and where its tensors lie. Neither is checked until `verified` is entered.

    Attributes:
        checksum: The checksum that the file states.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.extents: dict[str, Extent] = {}
        with _tensors.opened(path) as file:
            metadata = file.metadata()
            self._text, self.checksum = str(metadata["jzch"]), str(metadata["checksum"])
            self.header = _tensors.check_format(json.loads(self._text))
            # The format allows no gap between the tensors, and nothing after the last.
            end = path.stat().st_size
            for name in reversed(file.offset_keys()):
                tensor = file.get_slice(name)
                extent = Extent(np.dtype(_DTYPES[tensor.get_dtype()]), (*tensor.get_shape(),), 0)
                end -= extent.nbytes
                self.extents[name] = extent._replace(offset=end)

    @contextlib.contextmanager
    def verified(self) -> Iterator[BinaryIO]:
        """Opens the file and checks all of it. It stays readable if it is replaced or deleted."""
        with self.path.open("rb") as stream:
            found, step = xxhash.xxh3_128(self._text.encode()), _stream.BLOCK_BYTES
            with _tensors.parsing(self.path):
                for name, extent in sorted(self.extents.items()):
                    found.update(_tensors.heading(name, extent.dtype, extent.shape))
                    stream.seek(extent.offset)
                    for done in range(0, extent.nbytes, step):
                        found.update(stream.read(min(step, extent.nbytes - done)))
                if found.hexdigest() != self.checksum:
                    raise ValueError("its checksum is wrong")
            yield stream
