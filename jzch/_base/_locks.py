"""Locks between processes, which end with their holder on any file system."""

import contextlib
import errno
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
LEASE_SECONDS = 15.0  # All who share a lease must agree on this.
_HOLDERS: set[tuple[int, Path]] = set()  # Each thread that is in `holding`, and for what.


class Lock:
    """An `flock` on a file, or where the file system has none, a lease in a file beside it.

    A thread renews the lease, and another process may take it once that has stopped for
    `LEASE_SECONDS`. Either kind ends when its `Lock` is collected.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lease = path, path.with_name(f"{path.name}.lease")
        self._lock: filelock.BaseFileLock = filelock.FileLock(
            path, thread_local=False, fallback_to_soft=False
        )
        self._taken: os.stat_result | None = None

    @property
    def held(self) -> bool:
        """False also once its file is removed or replaced, since it then keeps nobody out."""
        with contextlib.suppress(FileNotFoundError):
            return self._taken is not None and os.path.samestat(self._taken, self._status())
        return False

    def acquire(self, timeout: float = 0, *, watch: bool = True) -> bool:
        """Returns False if another holder still has it after `timeout` seconds.

        Args:
            watch: Whether to wait out a lease that looks fresh, to learn if its holder lives.
        """
        if isinstance(self._lock, filelock.SoftFileLease):
            timeout = max(timeout, 1.2 * LEASE_SECONDS * (watch or self._lease_is_old()))
        try:
            self._lock.acquire(timeout)
        except filelock.Timeout:
            return self._remove_empty_lease() and self.acquire(watch=watch)
        except OSError as error:
            if error.errno not in NO_FLOCK or isinstance(self._lock, filelock.SoftFileLease):
                raise
            self._lock = filelock.SoftFileLease(
                self._lease, lease_duration=LEASE_SECONDS, thread_local=False
            )
            return self.acquire(timeout, watch=watch)
        self._taken = self._status()
        return True

    def release(self, *, remove: bool = False) -> None:
        """With `remove`, it leaves no file. One who waits for it notices, and makes another."""
        if remove and self.held:
            with contextlib.suppress(OSError):
                self._path.unlink()
        self._taken = None
        self._lock.release()

    def _status(self) -> os.stat_result:
        return Path(self._lock.lock_file).stat()

    def _remove_empty_lease(self) -> bool:
        """Its holder died before it wrote its name there, and filelock never takes such a one."""
        with contextlib.suppress(FileNotFoundError):
            if self._lease_is_old() and not self._lease.stat().st_size:
                self._lease.unlink()
                return True
        return False

    def _lease_is_old(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return time.time() - self._lease.stat().st_mtime > LEASE_SECONDS
        return False


@contextlib.contextmanager
def holding(path: Path) -> Iterator[Lock]:
    """Waits for as long as another holder lives, and leaves no file."""
    lock, holder = Lock(path), (threading.get_ident(), path)
    if holder in _HOLDERS:  # As from a signal's handler.
        raise RuntimeError(f"This thread has locked {path} for a save that is not yet finished.")
    if not lock.acquire(5):
        logging.getLogger("jzch").warning("Waiting for the save that has locked %s.", path)
        while not lock.acquire(5):
            pass
    try:
        _HOLDERS.add(holder)
        yield lock
    finally:
        _HOLDERS.discard(holder)
        lock.release(remove=True)


@contextlib.contextmanager
def if_abandoned(path: Path) -> Iterator[bool]:
    """Holds the lock and yields True, unless its holder may be alive. It leaves no file."""
    lock = Lock(path)
    try:
        yield lock.acquire(watch=False)
    finally:
        lock.release(remove=True)
