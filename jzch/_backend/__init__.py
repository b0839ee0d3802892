"""The one way to the kernels. Each function works on the arrays of one device."""

from jzch._backend._choice import choice_for, use
from jzch._backend._operations import locate, lookup, lookup_frozen, merge, write, zeros

__all__ = ["choice_for", "locate", "lookup", "lookup_frozen", "merge", "use", "write", "zeros"]
