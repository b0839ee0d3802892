"""The one way to the kernels. Each function works on the arrays of one device."""

from jzch._backend._operations import locate, lookup, merge, write, zeros
from jzch.ffi._library import explain

__all__ = ["explain", "locate", "lookup", "merge", "write", "zeros"]
