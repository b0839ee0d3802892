"""The only entry point to the kernels. Each function works on the arrays of one device."""

from jzch._backend._choice import choice_for, use
from jzch._backend._dispatch import native_for, register_lowering
from jzch._backend._learned import put_learned, rowless_sums, train_learned, with_first_learned
from jzch._backend._operations import (
    locate,
    lookup,
    lookup_frozen,
    lookup_side_by_side,
    merge,
    put_rows,
    search,
    take_rows,
    write,
    zeros,
)
from jzch._backend._shares import shares
from jzch._backend.jax._draws import draw
from jzch._backend.jax._floats import divide, times
from jzch._backend.jax._hash import mix32, route
from jzch._backend.jax._ranking import best_of
from jzch._backend.jax._touches import decayed_count

__all__ = [
    "best_of",
    "choice_for",
    "decayed_count",
    "divide",
    "draw",
    "locate",
    "lookup",
    "lookup_frozen",
    "lookup_side_by_side",
    "merge",
    "mix32",
    "native_for",
    "put_learned",
    "put_rows",
    "register_lowering",
    "route",
    "rowless_sums",
    "search",
    "shares",
    "take_rows",
    "times",
    "train_learned",
    "use",
    "with_first_learned",
    "write",
    "zeros",
]
