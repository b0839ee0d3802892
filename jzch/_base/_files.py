"""Makes files durable, lists folders, and checks that a path is local."""

import errno
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP)  # What some file systems say.


def sync(path: Path, ignored: Collection[int] = ()) -> None:
    """Puts a file, or a folder's names, on the disk. `ignored` are error numbers of `fsync`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in ignored:
            raise
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    """Puts a file, or a folder and all that it holds, on the disk, if its file system can."""
    for each in (*path.rglob("*"), path):
        sync(each, CANNOT_SYNC)


def flush(descriptor: int) -> None:
    """Puts an open file on the disk. On macOS, `fsync` leaves it in the drive's cache."""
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
    """Whether macOS made it: Finder's settings, or a file's attributes on a foreign disk."""
    return name == ".DS_Store" or name.startswith("._")


def local_path(path: str | os.PathLike[str], user: str) -> Path:
    """Refuses a URL, also one whose two slashes `pathlib` has made one."""
    name = os.fspath(path)
    if not name or re.match(r"[A-Za-z][\w+.-]+:/", name):
        raise ValueError(f"{user} needs a local or mounted path, not {name!r}.")
    return Path(name).expanduser().absolute()
