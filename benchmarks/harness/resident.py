"""This process's resident memory in bytes. Only Linux tells its peak and its kinds."""

import ctypes
import re
from pathlib import Path

import psutil

_STATUS = Path("/proc/self/status")


def now() -> int:
    return psutil.Process().memory_info().rss


def peak() -> int:
    return _field("VmHWM")


def anonymous() -> int:
    return _field("RssAnon")


def shared() -> int:
    return _field("RssShmem")


def forget_peak() -> bool:
    """Give back what set-up has freed, and start the peak anew. Return whether that can be done."""
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return False
    return True


def _field(name: str) -> int:
    match = _STATUS.exists() and re.search(rf"{name}:\s*(\d+) kB", _STATUS.read_text())
    return int(match[1]) * 1024 if match else 0
