"""A safetensors file with a JSON header and a checksum. docs/serving.md has the layout."""

import contextlib
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import safetensors
import safetensors.numpy
import xxhash

from jzch._base import _staging

FORMAT = 1

Tensors = Mapping[str, npt.NDArray[Any]]
# Given a header, this names the tables that need not be kept, as "N.M" for the tensors "N.M.*".
Unneeded = Callable[[Mapping[str, Any]], Container[str]]


class VerifiedFile(NamedTuple):
    """A file whose checksum is right."""

    path: Path
    header: dict[str, Any]
    tensors: dict[str, npt.NDArray[Any]]
    checksum: str


def write(path: Path, header: Mapping[str, Any], tensors: Tensors) -> str:
    """Writes the file and returns its checksum. Any old file stays until the new one is on disk."""
    text = json.dumps({"format": FORMAT, **header}, separators=(",", ":"), allow_nan=False)
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    metadata = {"jzch": text, "checksum": _checksum(text, tensors)}
    with _staging.replacing_file(path) as partial:
        try:
            safetensors.numpy.save_file(tensors, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from None
    return metadata["checksum"]


def read(path: Path, unneeded: Unneeded | None = None) -> VerifiedFile:
    """Reads and checks a file. An unneeded tensor is checked too, but is returned with no rows."""
    with opened(path) as file:
        metadata, names = file.metadata(), file.keys()
        text, checksum = metadata["jzch"], metadata["checksum"]
        header = check_format(json.loads(text))
        dropped = unneeded(header) if unneeded else ()
        tensors, found = {}, xxhash.xxh3_128(text.encode())
        for name in sorted(names):
            tensors[name] = file.get_tensor(name)
            _add_tensor(found, name, tensors[name])
            if name.rpartition(".")[0] in dropped:
                tensors[name] = tensors[name][:0].copy()
        if found.hexdigest() != checksum:
            raise ValueError("its checksum is wrong")
    return VerifiedFile(path, header, tensors, checksum)


def unchecked_header(path: Path) -> dict[str, Any]:
    with opened(path) as file:
        return {**json.loads(file.metadata()["jzch"])}


def unchecked_checksum(path: Path) -> str:
    with opened(path) as file:
        return str(file.metadata()["checksum"])


def check_format(header: dict[str, Any]) -> dict[str, Any]:
    if header["format"] != FORMAT:
        raise ValueError(f"its format is {header['format']!r}, so upgrade jzch, which has {FORMAT}")
    return header


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turns any error from parsing a file's contents into a ValueError that names the file."""
    try:
        yield
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or jzch.serving did not write it: {error}.") from None
    except (TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or jzch.serving did not write it.") from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    # Python opens the path first, since its errors are clearer for a folder, or for a file that is
    # missing or forbidden. "pread" avoids mmap, which kills the process if the file is truncated.
    with path.open("rb"), parsing(path), safetensors.safe_open(path, "numpy", backend="pread") as f:
        yield f


def digest_of(fields: Iterable[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(" ".join(str(field or "") for field in fields).encode())


def heading(name: str, dtype: np.dtype[Any], shape: Iterable[int]) -> bytes:
    """The text that comes before a tensor's bytes in a file's checksum."""
    return f"\n{name} {dtype.name} {list(shape)}\n".encode()


def _checksum(text: str, tensors: Tensors) -> str:
    checksum = xxhash.xxh3_128(text.encode())
    for name, array in sorted(tensors.items()):
        _add_tensor(checksum, name, array)
    return checksum.hexdigest()


def _add_tensor(checksum: xxhash.xxh3_128, name: str, array: npt.NDArray[Any]) -> None:
    checksum.update(heading(name, array.dtype, array.shape))
    checksum.update(array.reshape(-1).view(np.uint8).data)
