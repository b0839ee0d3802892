"""Keeps the first or the last entries of each bag. On the host, the others are not converted."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jzch._base import _checks
from jzch._base._format import MAX_BATCH
from jzch._inputs._host_types import is_instance
from jzch._inputs._ids import Array, namespace

_PLAIN = frozenset({list, tuple, range, np.ndarray})


class Keep(NamedTuple):
    """How many entries a bag keeps at most, and whether they are its last ones."""

    most: int
    last: bool

    @classmethod
    def of(cls, keep_first: Any, keep_last: Any) -> "Keep | None":
        """Checks a user's arguments. The result is None if both are None."""
        if keep_first is not None and keep_last is not None:
            raise ValueError(
                "A bag keeps its first or its last entries, so give only one of keep_first and "
                "keep_last."
            )
        if keep_last is not None:
            return cls(_checks.integer("keep_last", keep_last, 1, MAX_BATCH), True)
        if keep_first is not None:
            return cls(_checks.integer("keep_first", keep_first, 1, MAX_BATCH), False)
        return None

    @property
    def span(self) -> slice:
        return slice(-self.most, None) if self.last else slice(self.most)

    def lengths(self, lengths: Array) -> Any:
        return namespace(lengths).minimum(lengths, self.most)

    def places(self, lengths: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        """Returns the indices of the kept entries, among the flat entries of bags on the host."""
        kept = self.lengths(lengths)
        dropped = np.cumsum(lengths - kept)
        places = np.repeat(dropped if self.last else dropped - (lengths - kept), kept)
        places += np.arange(len(places))
        return places

    def of_rows(self, rows: list[Any]) -> list[Any]:
        """Cuts bags that are each a sequence, or a one-dimensional array of any library."""
        span = self.span
        return [(row if type(row) in _PLAIN else _by_position(row))[span] for row in rows]


def _by_position(row: Any) -> Any:
    """Returns something that can be sliced by position, which a deque and a Series cannot."""
    if is_instance(row, "pandas", "Series"):
        return row.iloc
    is_array = hasattr(row, "shape") or is_instance(row, "pyarrow", "Array", "ChunkedArray")
    return row if is_array else list(row)
