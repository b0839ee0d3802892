"""Replaces a file or a folder, so that a crash at any moment leaves the old one or the new one.

A writer takes a lock, writes to a staging folder, syncs it, and renames the result into place. For
a target NAME, these files lie beside it during a write:

    .NAME.jzch-lock     The writer's lock. If it is free, the others belong to a dead writer.
    .NAME.jzch-new-*    The staging folder.
    .NAME.jzch-old      The folder that is being replaced, since a rename cannot overwrite one.
"""

import contextlib
import logging
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from jzch._base import _files, _locks

_ASIDE = re.compile(r"\.(.+)\.jzch-(?:old|new-.+|lock|lock\.lease)")
_UNLOCKED_STAGING = re.compile(r"\.[0-9a-f]{32}\.partial")  # A staging folder that has no lock.


@contextlib.contextmanager
def locked(path: Path, required: str | None = None) -> Iterator[_locks.Lock]:
    """Takes the lock of `path`, waiting for any other writer, and clears what dead writers left.

    Args:
        required: A file that every complete folder has. A replaced folder is deleted only once the
            folder in its place has that file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _clear_neighbours(path, required)
    with _locks.holding(_aside(path, "lock")) as lock:
        try:
            _sweep(path, required)
            yield lock
        finally:
            if lock.held:
                _sweep(path, required)


def new_number() -> int:
    return uuid.uuid4().int % 2**31


def folder_for(path: Path, number: int) -> Path:
    """Returns a write's staging folder. Each has its own, as an aborted write may still run."""
    return _aside(path, f"new-{number:08x}")


def commit(
    new: Path,
    path: Path,
    lock: _locks.Lock,
    without_readers: contextlib.AbstractContextManager[None] | None = None,
) -> None:
    """Syncs `new` to disk, and renames it to `path` inside the context `without_readers`."""
    _files.sync_tree(new)
    if not lock.held:  # The next holder may have cleared a part of `new`.
        raise OSError(f"The save to {path} lost its lock, so it replaced nothing. Save again.")
    with without_readers or contextlib.nullcontext():
        if new.is_dir() and not _files.is_vacant(path):
            shutil.rmtree(_aside(path, "old"), ignore_errors=True)
            path.rename(_aside(path, "old"))
        new.rename(path)
        _files.sync(path.parent, _files.CANNOT_SYNC)


def current(path: Path) -> Path:
    """Returns `path`, or the old folder if a commit is running or died between its two renames."""
    old = _aside(path, "old")
    return old if _files.is_vacant(path) and not _files.is_vacant(old) else path


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields an empty file in a staging folder, and commits it to `path` as the block ends."""
    # One rename replaces a file, so its writers need not take turns: each locks a name of its own.
    unique = path.with_name(uuid.uuid4().hex)
    with locked(unique) as lock:
        (folder := folder_for(unique, 0)).mkdir()
        (new := folder / "new").touch()
        mode = new.stat().st_mode  # This follows the umask, but safetensors makes a private file.
        yield new
        new.chmod(mode)
        commit(new, path, lock)


def _clear_neighbours(path: Path, required: str | None) -> None:
    """Removes what the killed writers of other targets left in the path's parent."""
    names = _files.names_in(path.parent)
    for name in filter(_UNLOCKED_STAGING.fullmatch, names):
        _remove(path.with_name(name))
    targets = {match[1] for match in map(_ASIDE.fullmatch, names) if match} - {path.name}
    for other in map(path.with_name, targets):
        lock = _locks.Lock(_aside(other, "lock"))
        with contextlib.suppress(OSError):
            try:
                if lock.acquire(watch=False):
                    _sweep(other, required)
            finally:
                lock.release(remove=True)


def _aside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.jzch-{role}")


def _sweep(path: Path, required: str | None) -> None:
    """Deletes the path's staging folders, and its old folder if the new one is complete.

    Only the holder of the path's lock may call it.
    """
    if required in _files.names_in(path):
        with contextlib.suppress(OSError):  # A half-deleted folder must never pass for the old one.
            _aside(path, "old").rename(folder_for(path, new_number()))
    with contextlib.suppress(OSError):
        for name in _files.names_in(path.parent):
            if name.startswith(_aside(path, "new").name):
                _remove(path.parent / name)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        logging.getLogger("jzch").warning("%s could not be cleared.", folder)
