"""Checks a source's columns, and turns them into blocks of rows that a table can take."""

import datetime
import reprlib
import sys
from collections.abc import Iterator
from decimal import Decimal
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jzch._base import _counts, _format
from jzch._base._format import Slot
from jzch._inputs import _arrow, _host_ids, _host_vectors
from jzch._inputs._host_rows import is_null
from jzch._inputs._host_vectors import Floats, RowError
from jzch._inputs._padding import round_up
from jzch._ops import _stream
from jzch._ops._rows import Rows
from jzch._storage._records import Keys
from jzch._storage._table import Table
from jzch.interop._arrow_columns import Columns
from jzch.interop._arrow_sources import CALLER, Piece, Source

_NOT_FINITE = "is null, or has a NaN, an infinity or a number too large for {}"


def width_of(source: Source, columns: Columns) -> int:
    """Returns the width that the vectors' type fixes, or else that of the first vector."""
    if columns.is_wide:
        return len(columns.vector)
    column = source.head[number := columns.vector[0]]
    if isinstance(column, np.ndarray):
        width = column.shape[1] if column.ndim == 2 else 0
    else:
        width = getattr(_arrow.plain_type(column.type), "list_size", 0)
    if not width and not len(column):
        raise ValueError(
            f"{CALLER} got no rows, so it cannot tell the vectors' width. Use jzch.Table.create."
        )
    if not (width := width or len(() if is_null(first := _item(column, 0)) else first)):
        raise _refusal(source, number, 0, "vector", "is null or empty")
    return width


class Reading:
    """One pass over a source, for one table.

    Attributes:
        rows: How many rows it has read.
        latest: The highest time of last use so far, or None if no row had one.
        most: The highest count so far, or None if no row had one.
        has_fractions: Whether some count was not an integer, and so has decayed.
    """

    def __init__(
        self, source: Source, columns: Columns, table: Table, clock: int, exact: bool
    ) -> None:
        """A row with no time gets `clock`. With `exact`, the table's dtype must round no vector."""
        self._source, self._columns, self._clock, self._exact = source, columns, clock, exact
        self._features, self._dtype, self._spec = table.features, table.dtype, table._spec
        self._ids: list[Keys] = []
        self._texts: list[Any] = []  # The ids of a stream, which cannot be read again for an error.
        self.rows, self.has_fractions = 0, False
        self.latest: int | None = None
        self.most: int | None = None

    def blocks(self) -> Iterator[Rows]:
        """Yields blocks of equal length, so that they share a compiled program."""
        most = max(1, _stream.BLOCK_BYTES // _stream.row_bytes(self._features, 0))
        rows = self._source.rows or self._spec.selected_tables[0].capacity
        length = min(most, round_up(rows))
        table_ids = np.full(length, self._spec.table_index(CALLER), np.int32)
        roles = self._columns
        optional = [each for each in (roles.count_, roles.last_used) if each is not None]
        wanted = [roles.id, *roles.vector, *optional]
        waiting: list[tuple[Any, Floats]] = []
        count = 0
        for piece in self._source.pieces(wanted, length):
            waiting.append(self._converted(dict(zip(wanted, piece, strict=True))))
            if (count := count + len(piece[0])) >= length:
                slots, vectors = waiting[0] if len(waiting) == 1 else _joined(waiting)
                yield Rows(slots[:length], table_ids, vectors[:length], None)
                count -= length
                waiting = [(slots[length:], vectors[length:])] * (count > 0)
        if count:
            free = [np.zeros((length - count, each.shape[1]), each.dtype) for each in waiting[0]]
            slots, vectors = _joined([*waiting, free])
            yield Rows(slots, table_ids, vectors, None)

    def check_distinct(self) -> None:
        """Raises if an id that was read repeats an earlier one."""
        ids = np.concatenate(self._ids)
        order = np.argsort(ids, kind="stable")
        repeats = np.flatnonzero(ids[order[1:]] == ids[order[:-1]])
        if not len(repeats):
            return
        at = repeats[order[repeats + 1].argmin()]
        first, second = map(self._source.name_row, order[at : at + 2])
        raise ValueError(
            f"{CALLER} needs distinct ids, but the id {self._given_id(order[at])} is in {first} "
            f"and again in {second}. Rows that repeat an id: {len(repeats):,}. Keep one for each "
            "id, or use jzch.insert, where the last wins."
        )

    def _given_id(self, row: int) -> str:
        again = (piece[0] for piece in self._source.pieces([self._columns.id], 1 << 16))
        for column in self._texts or again:
            if row < len(column):
                break
            row -= len(column)
        return reprlib.repr(_item(column, row))

    def _converted(self, piece: dict[Any, Any]) -> tuple[Any, Floats]:
        roles, length = self._columns, len(piece[self._columns.id])
        slots = np.empty((length, _format.SLOT_WORDS), np.uint32)

        def read(what: str, number: int | None, convert: Any, *args: Any) -> Any:
            try:
                return convert(piece.get(number), *args)
            except RowError as error:
                row = self.rows + error.row
                raise _refusal(self._source, number, row, what, error.problem) from None

        self._ids.append(ids := read("id", roles.id, _ids_of))
        if self._source.rows is None:
            self._texts.append(_copy(piece[roles.id]))
        slots.view(np.uint64)[:, 0] = ids
        if roles.is_wide:
            elements: Piece = [read("vector", n, self._elements) for n in roles.vector]
            vectors = np.stack(elements, axis=1)
        else:
            vectors = read("vector", roles.vector[0], self._vectors)
        slots[:, Slot.STAMP] = read("last_used", roles.last_used, self._stamps)
        # A fresh row starts from zero optimizer state, whatever its row held before.
        flags = _format.HELD | _format.FRESH
        slots[:, Slot.SCORE] = read("count", roles.count_, self._codes) | flags
        self.rows += length
        return slots, vectors

    def _vectors(self, column: Any) -> Floats:
        vectors = _host_vectors.as_floats(column, self._features)
        if vectors.shape[1:] != (self._features,):
            raise _host_vectors.wrong_shape(0, vectors.shape[1:], self._features)
        return self._checked(vectors)

    def _elements(self, column: Any) -> Floats:
        with np.errstate(over="ignore"):
            return self._checked(_numbers(column).astype(np.float32)[:, None])[:, 0]

    def _checked(self, vectors: Floats) -> Floats:
        if (bad := _host_vectors.overflows(vectors, self._dtype)).any():
            raise RowError(bad.argmax(), _NOT_FINITE.format(self._dtype))
        if self._exact and self._dtype == jnp.bfloat16 and (lost := vectors.view("u4") << 16).any():
            raise RowError(
                lost.any(axis=1).argmax(),
                "was changed to numbers that bfloat16, the exported table's dtype, would round. "
                'Pass dtype="float32" to keep them, or dtype="bfloat16" to round them',
            )
        return vectors

    def _stamps(self, column: Any) -> Any:
        if column is None:
            return self._clock
        times = _numbers(column, takes_dates=True)
        known = ~np.isnan(times)
        if (bad := known & (times != np.floor(times).clip(0, _format.MAX_TIME))).any():
            raise RowError(
                row := bad.argmax(),
                f"is {times[row]:.15g}, but a time is a whole number from 0 to 2**32 - 1, such as "
                "seconds since 1970",
            )
        if known.any():
            self.latest = max(self.latest or 0, int(np.nanmax(times)))
        return np.where(known, times, self._clock)

    def _codes(self, column: Any) -> Any:
        """Returns the count bits of each row's score."""
        if column is None:
            return _format.UNKNOWN_COUNT
        counts = _numbers(column)
        if (bad := (counts < 0) | np.isinf(counts)).any():
            raise RowError(row := bad.argmax(), f"is {counts[row]:.15g}, which is not a count")
        known = ~np.isnan(counts)
        counts = np.where(known, counts, 0).clip(max=2**31 - 1)
        whole = np.rint(counts)
        if known.any():
            self.most = max(self.most or 0, int(whole.max()))
            self.has_fractions |= bool((whole != counts).any())
        if self._spec.decays:
            codes = np.rint(counts * _format.ONE_TOUCH).clip(max=_format.TOUCH_MASK).astype("u4")
            codes -= codes == _format.UNKNOWN_COUNT
        else:
            codes = _counts.encode(whole.astype(np.int64), decays=False)
        return np.where(known, codes, _format.UNKNOWN_COUNT)


def _refusal(source: Source, number: Any, row: int, what: str, problem: str) -> ValueError:
    ignore = f" To ignore that column, pass {what}_column=False." * (what not in ("id", "vector"))
    return ValueError(
        f"{CALLER} cannot take the column {source.names[number]!r}: the {what} in "
        f"{source.name_row(row)} {problem}.{ignore}"
    )


def _joined(parts: list[Any]) -> list[Any]:
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _copy(column: Any) -> Any:
    """Copies an Arrow array, whose buffer may be part of its whole batch's."""
    return sys.modules["pyarrow"].concat_arrays([column])


def _item(column: Any, row: int) -> Any:
    if isinstance(column, np.ndarray):
        return column[row : row + 1].tolist()[0]
    return column[int(row)].as_py()


def _ids_of(column: Any) -> Keys:
    try:
        bits, present = _host_ids.convert(column)
    except (TypeError, ValueError) as error:
        row, cause = _first_refused(column, error)
        raise RowError(row, f"is not valid. {str(cause).rstrip('.')}") from None
    if not present.all():
        raise RowError(present.argmin(), "is null, NaN or empty")
    return bits.copy()


def _first_refused(column: Any, error: Exception) -> tuple[int, Exception]:
    """Finds the first item that `jzch.ids` refuses by bisection, and returns it with its error."""
    good, bad = 0, len(column)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            _host_ids.convert(column[good:middle])
            good = middle
        except (TypeError, ValueError) as earlier:
            bad, error = middle, earlier
    return good, error


def _numbers(column: Any, takes_dates: bool = False) -> npt.NDArray[np.float64]:
    """Converts a column to float64, with NaN for a null. A date gives its seconds since 1970."""
    if isinstance(column, np.ma.MaskedArray):
        column = np.array(column.tolist(), object)
    if not isinstance(column, np.ndarray):
        chunks = map(_arrow.decoded, _arrow.chunks_of(column))
        column = np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])
    if column.dtype.kind in "iuf" and column.ndim == 1:
        return column.astype(np.float64)
    if column.dtype.kind == "M" and takes_dates:
        return np.where(np.isnat(column), np.nan, column.astype("M8[s]").astype(np.int64))
    numbers = np.full(len(column), np.nan)
    for row, item in enumerate(column):
        if takes_dates and isinstance(item, datetime.date):
            date = sys.modules["pyarrow"].array([item], from_pandas=True)
            numbers[row] = _numbers(date, takes_dates)[0]
        elif isinstance(item, Real | Decimal) and not isinstance(item, bool | np.timedelta64):
            numbers[row] = float(Decimal(item) if isinstance(item, int) else item)
        elif not is_null(item):
            raise RowError(row, f"is {reprlib.repr(item)}, which is not a number")
    return numbers
