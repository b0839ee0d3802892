"""Makes files durable, lists folders, and checks that a path is local."""

import errno
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP)  # These mean `fsync` is unsupported.


def sync(path: Path, ignored: Collection[int] = ()) -> None:
    """Flushes a file, or a folder's entries, to disk. `ignored` are error numbers of `fsync`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in ignored:
            raise
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    """Flushes a file, or a folder and all its contents, to disk, if the file system supports it."""
    for each in (*path.rglob("*"), path):
        sync(each, CANNOT_SYNC)


def flush(descriptor: int) -> None:
    """Flushes an open file to disk. On macOS, `fsync` alone would leave it in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (*CANNOT_SYNC, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def names_in(folder: Path) -> set[str]:
    """The names in a folder, or none if there is no such folder."""
    try:
        return {child.name for child in folder.iterdir()} if folder.is_dir() else set()
    except FileNotFoundError:  # A writer has just renamed it.
        return set()


def is_vacant(folder: Path) -> bool:
    """Whether the path is missing or an empty folder."""
    return not names_in(folder) and (folder.is_dir() or not folder.exists())


def is_litter(name: str) -> bool:
    """Whether this is a metadata file of macOS: Finder's settings, or another file's attributes."""
    return name == ".DS_Store" or name.startswith("._")


def local_path(path: str | os.PathLike[str], user: str) -> Path:
    """Returns the absolute path, and refuses a URL, even if `pathlib` has turned its // into /."""
    name = os.fspath(path)
    if not name or re.match(r"[A-Za-z][\w+.-]+:/", name):
        raise ValueError(f"{user} needs a local or mounted path, not {name!r}.")
    return Path(name).expanduser().absolute()
