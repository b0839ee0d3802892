"""Simulates a file system with no `flock`, and what a killed process leaves on one."""

import errno
import fcntl
import os
import socket
from unittest import mock

from jzch._base import _locks


def without_flock(monkeypatch, lease_seconds=0.2):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "No flock")))
    monkeypatch.setattr(_locks, "LEASE_SECONDS", lease_seconds)


def leave_lease(path, *, signed=True, old=False):
    """Leaves the lease of a process on another machine that died holding the lock at `path`."""
    lease, lock = path.with_name(f"{path.name}.lease"), _locks.Lock(path)
    assert lock.acquire()
    text = lease.read_text()
    lock.release()
    assert socket.gethostname() in text
    lease.write_text(text.replace(socket.gethostname(), "another-machine", 1) * signed)
    if old:
        os.utime(lease, (0, 0))
