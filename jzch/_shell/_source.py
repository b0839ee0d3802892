"""What the commands see of a saved model, whatever its format."""

from collections.abc import Callable
from typing import Any, NamedTuple


class SourceTable(NamedTuple):
    """One saved table. It is checked only when it is used, so a damaged one spoils no other.

    Attributes:
        size: Returns the number of its ids.
        facts: Returns the other fields that `describe` lists.
        reader: Takes the dtype of the ids, and returns a `pyarrow.RecordBatchReader` of the rows.
    """

    name: str
    size: Callable[[], int]
    facts: Callable[[], dict[str, Any]]
    reader: Callable[[str], Any]


class Source(NamedTuple):
    """A saved model.

    Attributes:
        path: The file or folder that the user named.
        title: Says in words what was opened.
        about: The same for programs: its `kind`, and any step or version.
        note: Advice that goes with a list of its tables, or "".
    """

    path: Any
    title: str
    about: dict[str, Any]
    tables: list[SourceTable]
    note: str = ""
