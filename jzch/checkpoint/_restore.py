"""Fits a checkpoint to the caller's tree."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jzch import _trees
from jzch._base._contract import Held, TableArrays, TableState
from jzch._base._format import Link
from jzch._trees import Outline, Path, StatePaths, path_of, saved_name
from jzch.checkpoint import _audit, _dense, _devices, _match, _stored
from jzch.checkpoint._restore_tiers import Restoring
from jzch.checkpoint._stored import Stored
from jzch.checkpoint._tables import SavedTable
from jzch.tiers import Tier
from jzch.tiers._snapshot import Snapshot, snapshot_of

_CALLER = "jzch.checkpoint.restore"


def restore(path: str | os.PathLike[str], like: Any, *, tier: Tier | None = None) -> Any:
    """Reads a checkpoint into a new tree with the structure, sizes and shardings of `like`.

    Tables may differ from the saved ones in mesh, placement and capacity. Their seeds and initial
    distributions come from the checkpoint. With several processes, all must call it.

    Args:
        path: What `save` or stock Orbax wrote; for a CheckpointManager, the folder of one step.
        like: The saved tree or a part of it, real or abstract. It is left as it is. An abstract
            table with no sharding goes on the mesh of `jax.set_mesh`, or of the other leaves.
        tier: Tables with `eviction=None` that were tiered, or that are too small for their ids,
            become its caches. Its store must be empty or of the same run, which is rolled back.
            Without it, a tiered table becomes a plain one.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        ValueError: It is damaged, or does not fit `like`.
    """
    snapshot = snapshot_of(tier)
    pairs, structure = jax.tree.flatten_with_path(like)
    leaves = {path_of(keys): _checked(keys, leaf) for keys, leaf in pairs}
    if not leaves or () in leaves:
        raise TypeError(f"{_CALLER} needs a tree of arrays as `like`, but got {like!r:.80}.")
    nodes = jax.tree.leaves_with_path(like, is_leaf=_trees.is_table)
    tables = {path_of(k): _trees.unpack(n, _CALLER) for k, n in nodes if _trees.is_table(n)}
    placer = _devices.Placer(leaves.values())
    with _devices.together(placer.shared):
        plan = _Plan(path, leaves, tables, placer, snapshot)
    restored = plan.load()
    return jax.tree.unflatten(structure, [restored[at] for at in leaves])


class _Plan:
    """Making one checks all that can be checked before the large arrays are read."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        leaves: Mapping[Path, Any],
        tables: Mapping[Path, _trees.Unpacked],
        placer: _devices.Placer,
        tier: Snapshot | None,
    ) -> None:
        folder = _stored.latest(_stored.folder_of(path))
        saved = _stored.open_checkpoint(folder)
        self._leaves, self._shared = leaves, placer.shared
        self._audit = audit = _audit.Audit(saved, Stored.read)
        self._outline = Outline(leaves)
        known = f"Its tables are {[saved_name(at) for at in audit.outline.tables]}."
        wanted = [at for at, leaf in leaves.items() if 0 not in np.shape(leaf)]
        empty = leaves.keys() - wanted  # `save` leaves these out.
        self._names = _match.match(wanted, empty, saved, known)
        self._sources = {at: saved[name] for at, name in self._names.items()}

        homes = {arrays["heads"]: at for at, arrays in audit.outline.tables.items()}
        self._tiers = Restoring(folder, audit, tier)
        self._tables: dict[Path, SavedTable] = {}
        for at, arrays in self._outline.tables.items():
            if at in tables:
                home = homes[self._names[arrays["heads"]]]
                to_cache = self._tiers.becomes_cache(home, tables[at])
                self._tables[at] = SavedTable(audit, saved, home, tables[at], to_cache)
        self._states: dict[Path, list[StatePaths]] = {at: [] for at in self._tables}
        for state in self._outline.states.values():
            if (owner := self._owner(state)) is not None:
                self._states[owner].append(state)

        self._shardings: dict[Path, Any] = {}
        offloaded = _stored.offloaded(folder)
        for at, table in self._tables.items():
            axes = table.like.spec.axes if table.like.spec else ()
            arrays = self._outline.tables[at]
            for part in arrays.values():
                self._shardings[part] = placer.of(saved_name(at), leaves[part], axes)
            for state in self._states[at]:
                for part in filter(None, (state.links, state.rows)):
                    was_offloaded = ".".join(self._names[part]) in offloaded
                    self._shardings[part] = _devices.beside(
                        leaves[part], self._shardings[arrays["heads"]], was_offloaded
                    )
        self._dense_paths = [at for at in leaves if at not in self._shardings]
        for at in self._dense_paths:
            self._shardings[at] = placer.of(saved_name(at), leaves[at])
            if at in self._sources:
                _dense.check(saved_name(at), self._sources[at], leaves[at])
        for at, table in self._tables.items():
            if table.is_tiered and len(self._states[at]) > 1:
                raise ValueError(
                    f"{saved_name(at)!r} is tiered, so it can have only one optimizer."
                )
        with_state = {table: bool(self._states[at]) for at, table in self._tables.items()}
        self._tiers.prepare(with_state, placer.shared)

    def _owner(self, state: StatePaths) -> Path | None:
        """The table of `like` that this state goes with, if `like` has it."""
        states = self._audit.outline.states.items()
        at, saved = next(
            ((at, each) for at, each in states if each.links == self._names[state.links]),
            ((), None),
        )
        if saved is None:
            return None
        owners = self._audit.owners(at)
        rule = int(self._sources[state.links].read()[0, Link.RULE])
        links = self._leaves[state.links]
        rows: Any = self._leaves[state.rows] if state.rows else None
        same = bool(saved.rows) == bool(state.rows)
        if state.rows:
            same &= rows.shape[2:] == self._sources[state.rows].shape[2:]
        if isinstance(links, jax.Array) and not links.is_deleted():
            same &= np.asarray(links.addressable_data(0))[0, Link.RULE] == rule
        if not same:
            raise ValueError(
                f"The optimizer state {saved_name(at)!r} was saved by {_audit.rule_name(rule)}, "
                "but `like` has another optimizer's. Restore the parameters alone, and call init."
            )
        mine = [at for at, table in self._tables.items() if table.at in owners]
        tables = [self._tables[owner] for owner in mine]
        # Inserts and removes leave a table tied to its state, so an edited copy is an owner too.
        if (
            any((table.move.rehashed >= 0).any() for table in tables)
            and len({self._audit.heads(table.at).tobytes() for table in tables}) > 1
        ):
            raise ValueError(
                f"The optimizer state {saved_name(at)!r} fits the tables "
                f"{[*map(saved_name, mine)]}, which hold different ids. Restore it with only its "
                "own table in `like`."
            )
        for owner in mine:
            shape = self._tables[owner].like.arrays.weights.shape
            if links.shape[0] == shape[0] and (rows is None or rows.shape[:2] == shape[:2]):
                return owner
        if mine:
            raise ValueError(
                f"In `like`, the optimizer state {saved_name(at)!r} does not fit the table "
                f"{saved_name(mine[0])!r}. Make it from that table with the optimizer's init."
            )
        return None

    def load(self) -> dict[Path, Any]:
        restored: dict[Path, Any] = {}
        for at, table in self._tables.items():
            paths = self._outline.tables[at]
            shardings = {name: self._shardings[part] for name, part in paths.items()}
            # A table rarely has two states. Loading repeats exactly, so each can take its turn.
            for rows in [state.rows for state in self._states[at] if state.rows] or [()]:
                shardings["rows"] = self._shardings.get(rows)
                arrays, words = table.load(shardings, self._sources.get(rows), self._shared)
                restored |= {paths[name]: each for name, each in arrays._asdict().items()}
                restored |= {rows: words} if rows else {}
        with _devices.together(self._shared):
            for at, table in self._tables.items():
                for state in self._states[at]:
                    links = table.move.links(self._sources[state.links].read())
                    restored[state.links] = _devices.build(
                        links.shape, np.uint32, self._shardings[state.links], links.__getitem__
                    )
            for at in self._dense_paths:
                restored[at] = _dense.load(
                    self._sources.get(at), self._leaves[at], self._shardings[at]
                )
        self._tiers.make_room(self._shared)
        for at in filter(lambda at: self._tables[at].is_tiered, self._tables):
            restored |= self._fill(at, restored)
        with jax.set_mesh(None):  # Across processes this is a collective, so it comes last.
            for at in self._dense_paths:
                if _dense.is_weak(self._leaves[at]):
                    restored[at] = jax.device_put(restored[at], self._shardings[at])
        return restored

    def _fill(self, at: Path, restored: Mapping[Path, Any]) -> dict[Path, Any]:
        """Streams a tiered table's records in, and returns the arrays that this changed."""
        table, state = self._tables[at], next(iter(self._states[at]), None)
        paths = self._outline.tables[at] | {
            "rows": state and state.rows,
            "links": state and state.links,
        }
        given: Any = {name: restored[path] if path else None for name, path in paths.items()}
        held = Held(
            state=TableState(given.pop("rows"), given.pop("links")), arrays=TableArrays(**given)
        )
        with _devices.together(self._shared):
            held = self._tiers.fill(table, held, self._sources.get(paths["rows"] or ()))
        if not table.to_cache:
            table.move.check(held.arrays)
        new = held.arrays._asdict() | held.state._asdict()
        return {path: new[name] for name, path in paths.items() if path}


def _checked(keys: Any, leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"{_CALLER} reads files, so call it outside jit.")
    if not isinstance(leaf, int | float) and not (
        hasattr(leaf, "shape") and hasattr(leaf, "dtype")
    ):
        raise TypeError(
            f"like{jax.tree_util.keystr(keys)} is {type(leaf).__name__}, but must be an array, a "
            "number or a jax.ShapeDtypeStruct."
        )
    return leaf
