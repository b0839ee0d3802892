"""Makes files durable."""

import errno
import os
from collections.abc import Collection
from pathlib import Path

CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP)  # What some file systems say.


def sync(path: Path, ignored: Collection[int] = ()) -> None:
    """Puts a file, or a folder's names, on the disk. `ignored` are error numbers of `fsync`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in ignored:
            raise
    finally:
        os.close(descriptor)
