"""Locks between processes. On any file system, a lock is freed if its holder dies."""

import contextlib
import errno
import fcntl
import io
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import filelock

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
LEASE_SECONDS = 15.0  # All who share a lease must agree on this.
_HOLDERS: set[tuple[int, Path]] = set()  # The (thread, path) of each open `holding` block.
_LOCKED_FILES: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class Flock:
    """Opens a file and holds an `flock` on it, until `release` or garbage collection.

    Raises:
        BlockingIOError: Another holder has the lock, and `wait` is false.
        OSError: With a number in `NO_FLOCK`, if the file system has no `flock`.
    """

    def __init__(
        self, path: Path, *, shared: bool = False, create: bool = False, wait: bool = False
    ) -> None:
        flags = (os.O_RDONLY if shared else os.O_RDWR) | (os.O_CREAT if create else 0)
        self.file = io.FileIO(os.open(path, flags, 0o666), "r" if shared else "r+")
        weakref.finalize(self, _unlock, self.file)
        _LOCKED_FILES.add(self.file)
        kind = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        try:
            fcntl.flock(self.file, kind)
        except BaseException as error:
            self.release()
            # Some file systems raise a PermissionError when another holder has the lock.
            if isinstance(error, PermissionError):
                raise BlockingIOError(*error.args) from None
            raise

    @property
    def is_locked(self) -> bool:
        """Whether the lock is still held. It is False after `release`, and in a forked child."""
        return not self.file.closed

    def release(self) -> None:
        _unlock(self.file)


def _unlock(file: io.FileIO) -> None:
    if not file.closed:
        # Closing is not enough, since a child that is just starting may still share the file.
        with file, contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


def _close_in_child() -> None:
    """A forked child must neither release its parent's locks nor keep them after it dies."""
    for file in _LOCKED_FILES:
        file.close()


os.register_at_fork(after_in_child=_close_in_child)


class Lock:
    """A lock file. It uses `flock`, or a lease file where the file system has no `flock`.

    A background thread renews the lease, and another process may take a lease that has not been
    renewed for `LEASE_SECONDS`. Either kind of lock is released when this object is garbage
    collected.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lease = path, path.with_name(f"{path.name}.lease")
        self._taken: tuple[Flock | filelock.BaseFileLock, Path, os.stat_result] | None = None

    @property
    def held(self) -> bool:
        """Whether this object has the lock, which it loses if the file is removed or replaced."""
        if self._taken is not None:
            lock, path, status = self._taken
            with contextlib.suppress(FileNotFoundError):
                return lock.is_locked and os.path.samestat(status, path.stat())
        return False

    def acquire(self, *, watch: bool = True) -> bool:
        """Tries to take the lock, and returns False if another holder has it.

        Args:
            watch: Whether to wait for a recent lease to expire, in case its holder has died.
        """
        try:
            while not self.held:  # The previous holder may have removed the file just opened.
                lock = Flock(self._path, create=True)
                self._taken = lock, self._path, os.fstat(lock.file.fileno())
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            return self._acquire_lease(watch)
        return True

    def release(self, *, remove: bool = False) -> None:
        """Releases the lock. `remove` also deletes its file, which the next holder recreates."""
        if remove and self.held:
            with contextlib.suppress(OSError):
                self._path.unlink()
        taken, self._taken = self._taken, None
        if taken is not None:
            taken[0].release()

    def _acquire_lease(self, watch: bool) -> bool:
        lease = filelock.SoftFileLease(
            self._lease, lease_duration=LEASE_SECONDS, thread_local=False
        )
        try:
            lease.acquire(1.2 * LEASE_SECONDS if watch or self._lease_is_old() else 0)
        except filelock.Timeout:
            return self._remove_empty_lease() and self._acquire_lease(watch)
        self._taken = lease, self._lease, self._lease.stat()
        return True

    def _remove_empty_lease(self) -> bool:
        """Removes an expired lease file that is empty, and returns whether there was one.

        Its holder died before writing its name there, and filelock never takes over such a lease.
        """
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
    """Holds the lock for a `with` block, waiting for any live holder, and then deletes its file."""
    lock, holder = Lock(path), (threading.get_ident(), path)
    if holder in _HOLDERS:  # For example, a signal handler saves during a save.
        raise RuntimeError(f"This thread has locked {path} for a save that is not yet finished.")
    warn_at = time.monotonic() + 5
    while not lock.acquire():
        if time.monotonic() > warn_at:
            logging.getLogger("jzch").warning("Waiting for the save that has locked %s.", path)
            warn_at = math.inf
        time.sleep(0.05)
    try:
        _HOLDERS.add(holder)
        yield lock
    finally:
        _HOLDERS.discard(holder)
        lock.release(remove=True)
