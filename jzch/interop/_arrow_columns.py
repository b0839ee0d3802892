"""Finds the columns of ids, vectors, counts and times in a table from elsewhere."""

import enum
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jzch._inputs import _arrow
from jzch._inputs._host_rows import is_null
from jzch._inputs._host_types import is_scalar_type, is_sequence_type
from jzch._inputs._host_vectors import item_type
from jzch.interop._arrow_sources import CALLER, UNNAMED_INDEX, Source

_USUAL_NAMES = {
    "id": ("id", "ids"),
    "vector": ("vector", "vectors"),
    "count": ("count", "counts"),
    "last_used": ("lastused",),
}


class Kind(enum.Enum):
    """What a column has, as far as that tells its role."""

    FLOAT_LISTS = enum.auto()
    OTHER_LISTS = enum.auto()
    INTEGERS = enum.auto()
    TEXT = enum.auto()
    FLOATS = enum.auto()
    OTHER = enum.auto()


_LISTS = (Kind.FLOAT_LISTS, Kind.OTHER_LISTS)


class Columns(NamedTuple):
    """The numbers of the chosen columns.

    Attributes:
        vector: One column of lists, or one column of numbers for each element.
        is_wide: Whether `vector` has a column for each element.
    """

    id: int
    vector: list[int]
    is_wide: bool
    count_: int | None
    last_used: int | None


def choose(source: Source, id_: Any, vector: Any, count: Any, last_used: Any) -> Columns:
    """Returns the columns that the arguments name. For None, it goes by names and then types."""
    finder = _Finder(source)
    is_wide = not isinstance(vector, str | int | None)
    vectors: list[Any] = [finder.named("vector", name) for name in vector] if is_wide else []
    given = {"id": id_, "vector": False if is_wide else vector}
    given |= {"count": count, "last_used": last_used}
    found: dict[str, Any] = {
        role: finder.named(role, name)
        for role, name in given.items()
        if name is not None and name is not False
    }
    found |= {role: finder.usual(role) for role, name in given.items() if name is None}
    if not is_wide:
        vectors = [found.get("vector")]
        if vectors[0] is None:
            vectors = [finder.by_kind("vector", [Kind.FLOAT_LISTS], [Kind.OTHER_LISTS])]
    finder.check_vectors(vectors, is_wide)
    if found.get("id") is None:
        _refuse_hidden_index(source)
        found["id"] = finder.by_kind("id", [Kind.INTEGERS, Kind.TEXT])
    if finder.kinds[found["id"]] in _LISTS:
        raise TypeError(
            f"The ids' column {source.names[found['id']]!r} has lists. Name another as id_column."
        )
    return Columns(found["id"], vectors, is_wide, found.get("count"), found.get("last_used"))


class _Finder:
    """Gives each column to at most one role."""

    def __init__(self, source: Source) -> None:
        self._names, self.kinds = source.names, list(map(_kind_of, source.head))
        self._free = dict.fromkeys(range(len(self._names)))
        self._by_key: dict[str, list[int]] = {}
        for number, name in enumerate(self._names):
            self._by_key.setdefault(_key(name), []).append(number)

    def named(self, role: str, name: Any) -> int:
        alike = self._by_key.get(_key(str(name)), [])
        matches = [n for n in alike if self._names[n] == str(name)] or alike
        if not matches:
            raise ValueError(f"{role}_column is {name!r}, but the columns are {self._listed()}.")
        if len(matches) == 1 and matches[0] not in self._free:
            raise ValueError(f"The column {name!r} is named twice. Give each column one role.")
        return self._only(role, matches)

    def usual(self, role: str) -> int | None:
        alike = [n for key in _USUAL_NAMES[role] for n in self._by_key.get(key, [])]
        matches = [n for n in alike if n in self._free]
        return self._only(role, matches) if matches else None

    def by_kind(self, role: str, *preferences: Sequence[Kind]) -> int:
        for kinds in preferences:
            matches = [n for n in self._free if self.kinds[n] in kinds]
            # Filtering or sorting a pandas table leaves an index of old row numbers behind.
            own = [n for n in matches if not self._may_number_rows(n)]
            if matches:
                return self._only(role, own or matches)
        advice = ", or give it a list of names if each element has a column" * (role == "vector")
        raise ValueError(
            f"{CALLER} found no column of {role}s among {self._listed()}. Name it as "
            f"{role}_column{advice}."
        )

    def check_vectors(self, numbers: Sequence[int], is_wide: bool) -> None:
        if not numbers:
            raise ValueError("vector_column is empty. Give it one name, or one for each element.")
        allowed = (Kind.FLOATS, Kind.INTEGERS) if is_wide else _LISTS
        if wrong := [n for n in numbers if self.kinds[n] not in allowed]:
            raise TypeError(
                f"The column {self._names[wrong[0]]!r} must have a "
                f"{'number' if is_wide else 'flat list of numbers'} in each row, to give the "
                "vectors. Convert it, or name another as vector_column."
            )

    def _may_number_rows(self, number: int) -> bool:
        return self._names[number] == UNNAMED_INDEX and self.kinds[number] is Kind.INTEGERS

    def _only(self, role: str, matches: Sequence[int]) -> int:
        if len(matches) > 1:
            raise ValueError(
                f"{CALLER} cannot tell which of {self._listed(matches)} is the {role} column. "
                f"Name it as {role}_column, and rename any that have exactly the same name."
            )
        del self._free[matches[0]]
        return matches[0]

    def _listed(self, numbers: Sequence[int] | None = None) -> str:
        names = self._names if numbers is None else [self._names[n] for n in numbers]
        return f"{names[:20]}" + f" and {len(names) - 20:,} more" * (len(names) > 20)


def _key(name: str) -> str:
    """Makes "last_used", "Last Used" and "lastUsed" equal."""
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()


def _refuse_hidden_index(source: Source) -> None:
    """Refuses to pick ids by their type if pandas stored a named index only as a range."""
    try:
        indices = json.loads(source.metadata[b"pandas"])["index_columns"]
        names = [each["name"] for each in indices if isinstance(each, dict) and each["name"]]
    except (TypeError, KeyError, ValueError, RecursionError):
        return
    if names:
        raise ValueError(
            f"pandas wrote the index {names[0]!r} of this data as a range, and not as a column. If "
            "it has the ids, pass the DataFrame, or write it with index=True. If not, give "
            "id_column."
        )


def _kind_of(column: Any) -> Kind:
    if isinstance(column, np.ndarray):
        return _numpy_kind(column)
    types = sys.modules["pyarrow"].types
    if (item := item_type(column.type)) is not None:
        return Kind.FLOAT_LISTS if types.is_floating(item) else Kind.OTHER_LISTS
    kind = _arrow.plain_type(column.type)
    if types.is_floating(kind):
        return Kind.FLOATS
    if types.is_integer(kind) or types.is_decimal(kind):
        return Kind.INTEGERS
    return Kind.OTHER if _arrow.text_layout(kind) is None else Kind.TEXT


def _numpy_kind(column: Any) -> Kind:
    """A column of objects is judged by its first item that is not null."""
    if column.dtype == object and column.ndim == 1:
        first: Any = next((item for item in column if not is_null(item)), None)
        if is_sequence_type(type(first)) or len(getattr(first, "shape", ())):
            is_array = hasattr(first, "shape")
            items = np.asarray(first) if is_array else np.fromiter(first, "O", len(first))
            return _lists_of(_numpy_kind(items) if len(items) else Kind.FLOATS)
        if not isinstance(first, np.generic | float | bool):
            is_id = first is not None and is_scalar_type(type(first))
            return Kind.INTEGERS if isinstance(first, int) else Kind.TEXT if is_id else Kind.OTHER
        column = np.array([first])
    if column.ndim > 1:
        return _lists_of(_numpy_kind(column.reshape(-1))) if column.ndim == 2 else Kind.OTHER
    if column.dtype.kind == "f" or column.dtype.name == "bfloat16":
        return Kind.FLOATS
    if column.dtype.kind in "iu":
        return Kind.INTEGERS
    return Kind.TEXT if column.dtype.kind in "USTV" else Kind.OTHER


def _lists_of(items: Kind) -> Kind:
    return {Kind.FLOATS: Kind.FLOAT_LISTS, Kind.INTEGERS: Kind.OTHER_LISTS}.get(items, Kind.OTHER)
