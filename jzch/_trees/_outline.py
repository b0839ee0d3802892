"""Finds tables and optimizer state among the paths of a tree's leaves.

Paths are all that a checkpoint records of a tree, and all that NNX state keeps of an optimizer's.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jzch._storage._table import ARRAYS

Path = tuple[str, ...]

_BOX = "value"  # The key that a Flax variable adds.


def path_of(keys: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def bare(path: Path) -> Path:
    return tuple(key for key in path if key != _BOX)


def name_of(path: Path) -> str:
    """For messages, and as `jzch.optim.partition` names a table."""
    *parents, last = bare(path) or ("table",)
    return ".".join([*parents, "table" if last == "arrays" else last])


class State(NamedTuple):
    """The paths of one table's optimizer state, and that table's name within the parameters."""

    links: Path
    rows: Path | None
    count: Path | None  # type: ignore[assignment]
    table: str


class Outline:
    """`tables` has the path of each array of each table, and `states` what optimizers keep."""

    def __init__(self, leaves: Mapping[Path, Any]) -> None:
        nodes: dict[Path, dict[str, Path]] = {}
        for path in leaves:
            if field := path[:-1] if path[-1:] == (_BOX,) else path:
                nodes.setdefault(field[:-1], {})[field[-1]] = path
        self.tables = {at: node for at, node in nodes.items() if set(ARRAYS) <= set(node)}
        self.states: dict[Path, State] = {}
        for at, node in nodes.items():
            starts = [i for i, key in enumerate(at) if key == "tables"]
            if not starts or "links" not in node or set(node) - {"links", "rows"}:
                continue
            counted = [i for i in starts if "count" in nodes.get(at[:i], ())]
            if counted or getattr(leaves[node["links"]], "dtype", None) == np.uint32:
                start = (counted or starts)[-1]
                count = nodes[at[:start]]["count"] if counted else None
                self.states[at] = State(
                    node["links"], node.get("rows"), count, name_of(at[start + 1 :])
                )

    def namesakes(self, state: State) -> list[Path]:
        """The tables that may be this state's. One that was the whole of `params` has any name."""
        suffix = f".{state.table}"
        return [
            at for at in self.tables if suffix == ".table" or f".{name_of(at)}".endswith(suffix)
        ]


def match(
    wanted: Collection[Path], optional: Collection[Path], saved: Collection[Path], known: str
) -> dict[Path, Path]:
    """The saved path of each wanted one, and of those optional ones that are there.

    They may be any one subtree, boxed by Flax or not.
    """
    unboxed: dict[Path, list[Path]] = {}
    for path in saved:
        unboxed.setdefault(bare(path), []).append(path)

    def under(root: Path, paths: Collection[Path] = wanted) -> dict[Path, Path]:
        found = {}
        for path in paths:
            if root + path in saved:
                found[path] = root + path
            elif len(alike := unboxed.get(bare(root + path), [])) == 1:
                found[path] = alike[0]
        return found

    whole = under(())
    # A first key of "value" is more likely the user's own than a box around the whole tree.
    if len(whole) == len(wanted) and all(a[0] == b[0] for a, b in whole.items()):
        return whole | under((), optional)
    ends = {bare(path)[-1:] for path in wanted}
    depths = {len(bare(path)) for path in wanted}
    roots = {path[: len(path) - n] for path in unboxed if path[-1:] in ends for n in depths}
    options = {(): whole, **{root: under(root) for root in sorted(roots)}}
    complete = [root for root, found in options.items() if len(found) == len(wanted)]
    if len(complete) == 1:
        return options[complete[0]] | under(complete[0], optional)
    if complete:
        raise ValueError(
            f"`like` fits several parts of the checkpoint: {['.'.join(r) for r in complete]}. Nest "
            "it in dicts with the keys of the one that you mean."
        )
    nearest = max(options.values(), key=len)
    missing = [".".join(bare(path)) for path in wanted if path not in nearest]
    more = f" and {len(missing) - 8} more" * (len(missing) > 8)
    raise ValueError(
        f"The checkpoint lacks {missing[:8]}{more}. `like` must be the saved tree or a part of it, "
        f"and a collection must stack tables of the same names. {known}"
    )
