"""The names of tables in a tree, as `describe` lists them and `rename` takes them."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence

from jzch._trees import BOX, Path, bare, split

_STACK = re.compile(r"(?:stacks\.)?(stack_[0-9a-f]{8})")


def is_stack(at: Path) -> bool:
    """Whether a collection keeps its tables there."""
    return any(map(_STACK.fullmatch, bare(at)[-1:]))


def place_of(at: Path, member: str) -> Path:
    """A table's path, which does not depend on its stack. A plain table's `member` is empty."""
    unboxed = at[:-1] if at[-1:] == (BOX,) else at
    if not member:
        return split((*unboxed[:-1], "table") if unboxed[-1:] == ("arrays",) else at)
    if is_stack(at):
        at = unboxed[:-2] if unboxed[-2:-1] == ("stacks",) else unboxed[:-1]
    return split((*at, member))


def name_of(at: Path, member: str) -> str:
    place = place_of(at, member)
    own = len(member.split(".")) if member else 0
    return (
        ".".join([*bare(place[: len(place) - own]), *place[len(place) - own :]])
        or ".".join(place)
        or "table"
    )


def renamed(name: str, rename: Mapping[str, str]) -> tuple[str, str] | None:
    """The longest key of `rename` that is a run of keys in this name, and the new name."""
    keys = [key for key in rename if f".{key}." in f".{name}."]
    if not keys:
        return None
    key = max(keys, key=len)
    before, _, after = f".{name}.".rpartition(f".{key}.")
    return key, f"{before}.{rename[key]}.{after}".strip(".")


@contextlib.contextmanager
def in_errors(stacks: Mapping[Path, Sequence[str]]) -> Iterator[None]:
    """Rewrites messages that have a stack's path, so that they name its tables in its place."""
    try:
        yield
    except ValueError as error:
        known = {key: names for at, names in stacks.items() for key in split(at)}

        def tables(found: re.Match[str]) -> str:
            names = known.get(found[1], ["?"])
            return names[0] if len(names) == 1 else f"{{{', '.join(names)}}}"

        if len(error.args) == 1:
            error.args = (_STACK.sub(tables, str(error)),)
        raise
