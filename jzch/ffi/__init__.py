"""The native kernels, as typed functions. Nothing outside this package names an FFI target."""

from jzch.ffi._kernels import (
    Batch,
    Merged,
    Policies,
    check_size,
    control,
    locate,
    lookup,
    merge,
    write,
    zeros,
)
from jzch.ffi._library import explain

__all__ = [
    "Batch",
    "Merged",
    "Policies",
    "check_size",
    "control",
    "explain",
    "locate",
    "lookup",
    "merge",
    "write",
    "zeros",
]
