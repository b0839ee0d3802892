"""The names by which checkpoints and served files pair tables, and which their errors show."""

import re
from collections.abc import Mapping, Sequence

from jzch._trees._names import BOX, Path, bare, saved_name, split, table_path

_STACK = re.compile(r"stack_[0-9a-f]{8}")


def is_stack(at: Path) -> bool:
    """Whether this is the path of one of a collection's stacks."""
    return any(_STACK.fullmatch(key.removeprefix("stacks.")) for key in bare(at)[-1:])


def place_of(at: Path, table_name: str) -> Path:
    """Returns a table's path without its stack's key. A plain table's `table_name` is empty."""
    unboxed = at[:-1] if at[-1:] == (BOX,) else at
    if not table_name:
        return split((*unboxed[:-1], "table") if unboxed[-1:] == ("arrays",) else at)
    if is_stack(at):
        at = unboxed[:-2] if unboxed[-2:-1] == ("stacks",) else unboxed[:-1]
    return split((*at, table_name))


def name_of(at: Path, table_name: str) -> str:
    place = place_of(at, table_name)
    own = len(table_name.split(".")) if table_name else 0
    return (
        ".".join([*bare(place[: len(place) - own]), *place[len(place) - own :]])
        or ".".join(place)
        or "table"
    )


def renamed(name: str, rename: Mapping[str, str]) -> tuple[str, str] | None:
    """Applies `rename` to a dotted name, and returns the key that matched and the new name.

    A key matches if it equals consecutive parts of the name, and the longest match wins. The result
    is None if no key matches.
    """
    keys = [key for key in rename if f".{key}." in f".{name}."]
    if not keys:
        return None
    key = max(keys, key=len)
    before, _, after = f".{name}.".rpartition(f".{key}.")
    return key, f"{before}.{rename[key]}.{after}".strip(".")


class Labels:
    """Gives the name that an error shows for a path.

    A stack's key is a hash, which means nothing to a user. So the names of its tables take its
    place, as in "embed.{item, user}", or "?" if they are unknown.
    """

    def __init__(self, stacks: Mapping[Path, Sequence[str]]) -> None:
        self._labels: dict[str, str] = {}
        self.add(stacks)

    def add(self, stacks: Mapping[Path, Sequence[str]]) -> None:
        """`stacks` has the names of the tables in each stack."""
        for at, names in stacks.items():
            self._labels |= dict.fromkeys(filter(_STACK.fullmatch, split(at)), _listed(names))

    def __call__(self, at: Path) -> str:
        shown: list[str] = []
        for key in saved_name(at).split("."):
            if _STACK.fullmatch(key):
                shown = shown[:-1] if shown[-1:] == ["stacks"] else shown
                key = self._labels.get(key, "?")
            shown.append(key)
        return ".".join(shown)


def table_in(label: str, names: Sequence[str], name: str) -> str:
    """The name of one table, given the label of its stack and the names of the stack's tables."""
    if label.endswith(listed := _listed(names)):
        return label.removesuffix(listed) + name
    return table_path(label, name)


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{{{', '.join(names)}}}"
