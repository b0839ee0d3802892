"""The native kernels. Nothing outside this package loads a library or names an FFI target.

jzch registers a platform's kernels when it first lowers a program for it, so most programs need
nothing from here.
"""

from jzch.ffi._library import available, register

__all__ = ["available", "register"]
