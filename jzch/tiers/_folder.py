"""A DiskStore's folder: whose it is, who has it open, and whether it was closed properly."""

import contextlib
import errno
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import xxhash

from jzch._base import _files, _locks
from jzch._base._files import local_path

_FORMAT = 1
_MARKER = "jzch-store.json"
_DATA = "rocksdb"
# The marker is not replaced by a rename, since it carries the lock. It keeps one size and is
# rewritten in place, which a full disk allows.
_MARKER_BYTES = 256
_HARMLESS = re.compile(r"process-\d+|lost\+found")


class CleanShutdown(NamedTuple):
    """A store's count of writes and the fingerprint of its files, recorded as it closes."""

    writes: int
    fingerprint: str


class Folder:
    """Claims and locks this process's folder under `path`.

    Attributes:
        data: The subfolder for the database.
        shutdown: The record of the last clean shutdown, or None if the store was not closed
            properly. A new store counts as closed with no writes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = _claim(local_path(path, "A DiskStore"))
        if jax.process_count() > 1:
            self.path = _claim(self.path / f"process-{jax.process_index()}")
        self.data = self.path / _DATA
        self._lock = _lock_marker(self.path)
        self._marker = self._lock.file
        try:
            text = self._marker.read(1 << 16)
            self.shutdown = (
                self._parse(text) if text or self.data.exists() else CleanShutdown(0, "")
            )
            self._mark(None)
            self.sync()
        except BaseException:
            self._lock.release()
            raise

    @property
    def held(self) -> bool:
        """Whether this process holds the lock. It is False after `release` or in a forked child."""
        return self._lock.is_locked

    def _parse(self, text: bytes) -> CleanShutdown | None:
        try:
            fields: Any = json.loads(text)
            if fields["format"] <= _FORMAT:
                return CleanShutdown(*fields["closed"])
        except (ValueError, TypeError, KeyError):
            return None
        raise ValueError(
            f"The DiskStore in {self.path} has format {fields['format']}, and this jzch reads "
            f"format {_FORMAT}. To open it, upgrade jzch."
        )

    def _mark(self, shutdown: CleanShutdown | None) -> None:
        text = json.dumps({"format": _FORMAT, "closed": shutdown}).ljust(_MARKER_BYTES - 1) + "\n"
        try:
            self._marker.seek(0)
            rest = text.encode()
            while rest:
                rest = rest[self._marker.write(rest) :]
            self._marker.truncate()
            _files.flush(self._marker.fileno())
        except OSError as error:
            message = f"The DiskStore in {self.path} cannot write: {error.strerror}."
            raise OSError(error.errno, message) from None

    def _files(self) -> list[Path]:
        return [self.data / name for name in _listing(self.data)] if self.data.is_dir() else []

    def fingerprint(self) -> str:
        """A hash that changes when a file of the database is written, replaced or removed."""
        stats = [(file.name, file.stat()) for file in self._files()]
        listing = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
        return xxhash.xxh3_64_hexdigest(json.dumps(listing).encode())

    def erase(self) -> None:
        """Deletes the database."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.data)

    def sync(self) -> None:
        """Makes the names of the marker and the database durable."""
        _files.sync(self.path)

    def release(self, shutdown: CleanShutdown | None) -> None:
        """Unlocks the folder. With `shutdown`, first makes the database durable and records it."""
        try:
            if shutdown is not None:
                for path in self._files():
                    _files.sync(path)
                if self.data.is_dir():
                    _files.sync(self.data)
                self._mark(shutdown)
        finally:
            self._lock.release()


def _lock_marker(path: Path) -> _locks.Flock:
    try:
        return _locks.Flock(path / _MARKER, create=True)
    except BlockingIOError:
        raise OSError(
            errno.EBUSY,
            f"The DiskStore in {path} is already open, in this process or another. "
            "Close that one first, or use another folder.",
        ) from None
    except OSError as error:
        if error.errno not in _locks.NO_FLOCK:
            raise
        raise OSError(
            error.errno,
            f"The file system of {path} has no file locks, which a DiskStore needs. Use "
            "a folder on a local disk.",
        ) from None


def _claim(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file. Give DiskStore a new or empty folder.")
    path.mkdir(parents=True, exist_ok=True)
    names = [name for name in _listing(path) if not _HARMLESS.fullmatch(name)]
    if names and _MARKER not in names:
        raise ValueError(
            f"{path} is not a DiskStore, and holds other files, such as {names[0]!r}. Give "
            "DiskStore a new or empty folder."
        )
    return path


def _listing(path: Path) -> list[str]:
    return sorted(name for name in os.listdir(path) if not _files.is_litter(name))
