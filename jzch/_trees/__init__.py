"""The one way to find tables, and their optimizer state, in a tree."""

from jzch._trees._names import (
    Path,
    bare,
    dotted,
    member_path,
    name_of,
    path_of,
    saved_name,
    unboxed_keys,
)
from jzch._trees._nodes import (
    SPEC_KEY,
    Flat,
    Unpacked,
    annotated,
    as_table,
    flatten,
    is_table,
    like,
    nnx_of,
    spec_of,
    state_of,
    unbox,
    unpack,
    with_table,
)
from jzch._trees._outline import Outline, StatePaths
from jzch._trees._states import States

__all__ = [
    "SPEC_KEY",
    "Flat",
    "Outline",
    "Path",
    "StatePaths",
    "States",
    "Unpacked",
    "annotated",
    "as_table",
    "bare",
    "dotted",
    "flatten",
    "is_table",
    "like",
    "member_path",
    "name_of",
    "nnx_of",
    "path_of",
    "saved_name",
    "spec_of",
    "state_of",
    "unbox",
    "unboxed_keys",
    "unpack",
    "with_table",
]
