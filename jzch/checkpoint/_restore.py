"""Fits a checkpoint to the caller's tree."""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jzch import _trees
from jzch._base import _checks
from jzch._base._contract import TableAndState, TableArrays, TableState
from jzch._base._format import Layout
from jzch._base._moves import MEMORY_KIND
from jzch._storage import _placer
from jzch._storage._cache_mark import CacheMark, is_mark, unwrapped
from jzch._storage._heads import Words, is_cache
from jzch._storage._spec import Spec
from jzch._trees import Path, _table_names, path_of
from jzch.checkpoint import _contents, _dense, _devices, _origins, _places, _sizes
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._origins import Origin
from jzch.checkpoint._pairing import Pairing
from jzch.checkpoint._restore_states import SavedState
from jzch.checkpoint._restore_tiers import Restoring
from jzch.checkpoint._stored import Opened, Stored
from jzch.checkpoint._tables import Pick, SavedTable
from jzch.tiers import Tier
from jzch.tiers._snapshot import Snapshot, snapshot_of

_CALLER = "jzch.checkpoint.restore"


def restore(
    path: str | os.PathLike[str],
    like: Any,
    missing: str = "error",
    rename: Mapping[str, str] | None = None,
    *,
    tier: Tier | None = None,
    capacity: str = "like",
) -> Any:
    """Reads a checkpoint into a new tree with the structure, sizes and shardings of `like`.

    Each table is found by its name, and is restored with its optimizer state. A table may differ
    from the saved one in stack, mesh, placement, capacity and dtype. Its seed and initial
    distribution come from the checkpoint. Call `restore` outside `jit`, and in every process.

    Args:
        path: What `save` or stock Orbax wrote; for a CheckpointManager, the folder of one step.
        like: A real or abstract tree with the structure of the saved tree, or of a part of it. It
            is not changed. An abstract table with no sharding goes on the mesh of `jax.set_mesh`,
            or on that of the other leaves. Its functions, and the other leaves that `save` leaves
            out, stay as they are.
        missing: What to do with the parts of `like` that the checkpoint lacks. "error" raises.
            "keep" leaves them as they are in `like`, and logs their names.
        rename: A dict from saved tables' names to new ones. A name may be any consecutive parts of
            a dotted name that `describe` lists, such as "user" for "0.embed.user".
        tier: The tier to restore into. A table with `eviction=None` becomes a cache of its store
            if the table was tiered, or is too small for its ids. The store must be empty, or be
            from the same training run, in which case it is rolled back to the checkpoint. Without
            `tier`, a tiered table becomes a plain one.
        capacity: Where the tables' capacities come from: "like" or "saved". With "saved", a run
            whose tables have grown resumes from its first configuration. A table that was tiered,
            or that the checkpoint lacks, still gets the capacity in `like`.

    Raises:
        FileNotFoundError: No checkpoint was ever saved at `path`.
        ValueError: The checkpoint is damaged or unfinished, or does not fit `like`.

    Examples:
        >>> table = jzch.Table.create(100, 2)
        >>> table = jzch.insert(table, jzch.ids([7, 8]), [[1, 2], [3, 4]])
        >>> jzch.checkpoint.save("run", {"items": table})
        >>> like = {"products": jzch.Table.create(1_000, 2)}
        >>> larger = jzch.checkpoint.restore("run", like, rename={"items": "products"})["products"]
        >>> print(larger.capacity, jzch.items(larger)[0])
        1000 [7 8]
    """
    _checks.choice("missing", missing, ("error", "keep"))
    _checks.choice("capacity", capacity, ("like", "saved"))
    rename = _checked_names({} if rename is None else rename)
    folder, snapshot = _places.folder_of(path), snapshot_of(tier)
    pairs, structure = jax.tree.flatten_with_path(like, is_leaf=is_mark)
    code = _trees.code_positions([unwrapped(leaf) for _, leaf in pairs], structure)
    stored = (pair for i, pair in enumerate(pairs) if i not in code)
    leaves = {path_of(keys): _checked(keys, unwrapped(leaf)) for keys, leaf in stored}
    target = _Target(like, leaves, missing)
    shared = target.placer.shared
    with contextlib.ExitStack() as locks:
        with _devices.together(shared):
            if not shared or jax.process_index() == 0:
                locks.enter_context(_places.reading(folder))
        with _devices.together(shared):
            opened = Opened(_places.items_in(_places.latest(folder)), target.label)
            plan = _Plan(opened, target, rename, snapshot, capacity == "saved")
        restored = plan.load()
    tree = jax.tree.unflatten(structure, [restored.get(path_of(k), leaf) for k, leaf in pairs])
    return _sizes.with_specs(tree, plan.specs) if capacity == "saved" else tree


class _Target:
    """The leaves, tables and placement that `like` asks for. All processes create it together.

    Attributes:
        words: With missing="keep", a host copy of each `heads` and `links` leaf, or None for an
            abstract one.
    """

    def __init__(self, like: Any, leaves: dict[Path, Any], missing: str) -> None:
        if not leaves or () in leaves:
            raise TypeError(f"{_CALLER} needs a tree of arrays as `like`, but got {like!r:.80}.")
        self.leaves, self.keeps = leaves, missing == "keep"
        self.tables = {path_of(k): _trees.unpack(n, _CALLER) for k, n in _trees.table_nodes(like)}
        self.label = _table_names.Labels(
            {at: [*t.spec.names] for at, t in self.tables.items() if t.spec}
        )
        self.placer = _placer.Placer(leaves.values())
        parts = _trees.Outline(leaves).parts if self.keeps else {}
        small = [at for at, field in parts.items() if field in ("heads", "links")]
        self.words: dict[Path, Words | None] = {at: _origins.on_host(leaves[at]) for at in small}


class _Plan:
    """One restore. The constructor makes every check that does not need the large arrays."""

    def __init__(
        self,
        opened: Opened,
        target: _Target,
        rename: Mapping[str, str],
        tier: Snapshot | None,
        as_saved: bool,
    ) -> None:
        """With `as_saved`, the tables get their saved capacities."""
        self._as_saved = as_saved
        self._opened, self._target, self._shared = opened, target, target.placer.shared
        self._label = opened.label
        self._audit = Audit(opened.arrays, Stored.read, opened.label)
        self._pairing = pairing = Pairing(
            opened, self._audit, target.leaves, target.tables, rename, target.keeps
        )
        if pairing.lacking:
            self._report(sorted(set(pairing.lacking)))
        self._tiers = Restoring(opened.items, self._audit, tier)
        self._tables = {at: self._table(at) for at, saved in pairing.tables.items() if any(saved)}
        self._states = {
            at: [self._state(at, *each) for each in pairing.states[at].items()]
            for at in self._tables
        }
        self._shardings: dict[Path, Any] = {}
        for at, table in self._tables.items():
            self._place(at, table)
        self._dense = {
            at: opened.arrays[pairing.leaves[at]] if at in pairing.leaves else None
            for at in pairing.dense
            if at in pairing.leaves or 0 in np.shape(target.leaves[at])
        }
        for at, source in self._dense.items():
            self._shardings[at] = target.placer.of(self._label(at), target.leaves[at])
            if source:
                _dense.check(self._label(at), source, target.leaves[at])
        with_state = {table: bool(self._states[at]) for at, table in self._tables.items()}
        self._tiers.prepare(with_state, self._shared)

    def _report(self, lacking: list[str]) -> None:
        listed = f"{lacking[:8]} and {len(lacking) - 8} more" if len(lacking) > 8 else str(lacking)
        if self._pairing.finds_nothing or not self._target.keeps:
            advice = (
                "Nothing in `like` is there."
                if self._target.keeps
                else 'Pass missing="keep" to leave what is new as it is in `like`, or '
                'rename={"saved": "new"} for a table that had another name.'
            )
            raise ValueError(f"The checkpoint lacks {listed}. {advice} {self._pairing.listing}")
        logging.getLogger("jzch").warning("Kept as in `like`, since not saved: %s", lacking)

    def _table(self, at: Path) -> SavedTable:
        audit, like, saved = self._audit, self._target.tables[at], self._pairing.tables[at]
        origins: dict[Path | None, Origin] = {}
        for home in dict.fromkeys(table.at for table in saved if table):
            arrays = {n: self._opened.arrays[p] for n, p in audit.outline.tables[home].items()}
            label = self._label(home)
            origins[home] = Origin(home, label, arrays, audit.heads(home), audit.layouts(home))
        if like.spec and not all(saved):
            first = next(filter(None, saved))
            heads = self._target.words[self._pairing.outline.tables[at]["heads"]]
            beside = origins[first.at]
            row = beside.layouts[first.number]
            origins[None] = _origins.own_origin(
                self._label(at), like.arrays, like.spec, heads, beside, row
            )
        numbers = {home: n for n, home in enumerate(origins)}
        picks = [
            Pick(numbers[table.at], table.number) if table else Pick(numbers[None], n)
            for n, table in enumerate(saved)
        ]
        stacks = list(origins.values())
        if self._as_saved and like.spec and not any(is_cache(each.heads) for each in stacks):
            sharding = self._target.placer.of(self._label(at), like.arrays.slots, like.spec.axes)
            capacities = self._saved_capacities(at, like.spec)
            like = _sizes.as_saved(like, stacks, picks, capacities, sharding)
        to_cache = self._tiers.becomes_cache(stacks, picks, like)
        with_state = bool(self._pairing.states[at])
        return SavedTable(at, self._label(at), like, stacks, picks, with_state, to_cache)

    def _saved_capacities(self, at: Path, spec: Spec) -> list[int]:
        """Returns the saved capacity of each table of a stack of `like`.

        If that was not recorded, a table that has the saved segments and rows keeps its own.
        """
        opened, audit, capacities = self._opened, self._audit, []
        for own, saved in zip(spec.tables, self._pairing.tables[at], strict=True):
            keeps = saved is None
            if saved and ".".join(saved.at) not in opened.tables:
                rows = opened.arrays[audit.outline.tables[saved.at]["weights"]].shape[1]
                segments = audit.layouts(saved.at)[saved.number, Layout.SEGMENTS]
                keeps = (segments, rows) == (own.segments, spec.rows)
            capacities.append(
                _contents.capacity_of(opened, audit, saved) if saved and not keeps else own.capacity
            )
        return capacities

    @property
    def specs(self) -> dict[Path, Spec]:
        """The Spec of each restored table, by the paths of its arrays and of its states' arrays."""
        specs: dict[Path, Spec] = {}
        for at, table in self._tables.items():
            states = (path for state in self._states[at] for path in state.sources)
            if spec := table.like.spec:
                specs |= dict.fromkeys([*self._pairing.outline.tables[at].values(), *states], spec)
        return specs

    def _state(self, at: Path, paths: _trees.StatePaths, found: Mapping[Path, Path]) -> SavedState:
        table = self._tables[at]
        if table.is_tiered and len(self._pairing.states[at]) > 1:
            raise ValueError(f"{table.label!r} is tiered, so it can have only one optimizer.")
        # Inserts and removes leave a table linked to its state, so an edited copy fits it too.
        candidates = [self._tables[each] for each in self._pairing.candidates(paths)]
        candidates = [each for each in candidates if self._is_of(each, found)]
        if (
            any((each.move.rehashed >= 0).any() for each in candidates)
            and len({each.origins[0].heads.tobytes() for each in candidates}) > 1
        ):
            raise ValueError(
                f"The optimizer state {self._label(paths.links[:-1])!r} fits the tables "
                f"{[each.label for each in candidates]}, which hold different ids. Restore it with "
                "only its own table in `like`."
            )
        count = self._pairing.leaves.get(paths.count or ())
        steps = None if count is None else int(self._audit.read(count))
        own = self._target.words.get(paths.links)
        saved = {home: self._audit.outline.states[path] for home, path in found.items()}
        return SavedState(table, paths, self._target.leaves, own, saved, self._opened.arrays, steps)

    def _is_of(self, table: SavedTable, found: Mapping[Path, Path]) -> bool:
        return any(
            table.origins[0].at in self._audit.tables_of_state(state) for state in found.values()
        )

    def _place(self, at: Path, table: SavedTable) -> None:
        leaves, arrays = self._target.leaves, self._pairing.outline.tables[at]
        spec, placer, shardings = table.like.spec, self._target.placer, self._shardings
        for part in arrays.values():
            shardings[part] = placer.of(table.label, leaves[part], spec.axes if spec else ())
        homes = [origin.at for origin in table.origins if origin.at is not None]
        was_on_host = self._were_on_host(self._audit.outline.tables[at]["weights"] for at in homes)
        weights, heads = arrays["weights"], shardings[arrays["heads"]]
        # Pure arrays have no spec to name their memory, so they go to the memory they were saved
        # from.
        on_host = spec.memory == "host" if spec else was_on_host
        own = shardings[weights] = _placer.beside(leaves[weights], shardings[weights], on_host)
        on_host = own is not None and own.memory_kind == MEMORY_KIND
        for state in self._states[at]:
            for part, sources in state.sources.items():
                follows = on_host and part == state.paths.rows
                offloaded = self._were_on_host(sources) and not was_on_host
                shardings[part] = _placer.beside(leaves[part], heads, follows, offloaded)

    def _were_on_host(self, saved: Iterable[Path]) -> bool:
        return any(".".join(each) in self._opened.offloaded for each in saved)

    def load(self) -> dict[Path, Any]:
        """Reads the checkpoint, and returns by path the leaves that replace those of `like`."""
        restored: dict[Path, Any] = {}
        for at, table in self._tables.items():
            paths = self._pairing.outline.tables[at]
            shardings = {name: self._shardings[part] for name, part in paths.items()}
            # A table rarely has two optimizer states. Loading is deterministic, so such a table is
            # simply loaded once for each state.
            states = {
                state.paths.rows: state.rows for state in self._states[at] if state.paths.rows
            }
            for rows in states or [()]:
                shardings["rows"] = self._shardings.get(rows)
                arrays, words = table.load(shardings, states.get(rows), self._shared)
                restored |= {paths[name]: each for name, each in arrays._asdict().items()}
                restored |= {rows: words} if rows else {}
        with _devices.together(self._shared):
            for state in (state for states in self._states.values() for state in states):
                links, at = state.links, state.paths.links
                restored[at] = _devices.build(
                    links.shape, np.uint32, self._shardings[at], links.__getitem__
                )
            for at, source in self._dense.items():
                restored[at] = _dense.load(source, self._target.leaves[at], self._shardings[at])
        new = [
            arrays for at, arrays in self._pairing.outline.tables.items() if at not in self._tables
        ]
        self._tiers.make_room(self._shared, [self._target.words.get(a["heads"]) for a in new])
        for at, table in self._tables.items():
            if table.is_tiered:
                restored |= self._fill(at, restored)
        # Across processes, this `device_put` is a collective, so it comes last.
        with jax.set_mesh(None):
            for at in self._dense:
                if _dense.is_weak(self._target.leaves[at]):
                    restored[at] = jax.device_put(restored[at], self._shardings[at])
        return restored

    def _fill(self, at: Path, restored: Mapping[Path, Any]) -> dict[Path, Any]:
        """Streams a tiered table's records in, and returns the arrays that this changed."""
        table, state = self._tables[at], next(iter(self._states[at]), None)
        paths = self._pairing.outline.tables[at] | {
            "rows": state and state.paths.rows,
            "links": state and state.paths.links,
        }
        given: Any = {name: restored[path] if path else None for name, path in paths.items()}
        stored = TableAndState(
            state=TableState(given.pop("rows"), given.pop("links")), arrays=TableArrays(**given)
        )
        with _devices.together(self._shared):
            stored = self._tiers.fill(table, stored, state.rows if state else None)
        new = stored.arrays._asdict() | stored.state._asdict()
        if table.to_cache:
            new["sketch"] = CacheMark(new["sketch"])
        else:
            table.move.check(stored.arrays)
        return {path: new[name] for name, path in paths.items() if path}


def _checked(keys: Any, leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"{_CALLER} reads files, so call it outside jit.")
    if not isinstance(leaf, int | float) and not _trees.is_array(leaf):
        raise TypeError(
            f"like{jax.tree_util.keystr(keys)} is {type(leaf).__name__}, but must be an array, a "
            "number or a jax.ShapeDtypeStruct."
        )
    return leaf


def _checked_names(rename: Any) -> Mapping[str, str]:
    names = [*rename, *rename.values()] if isinstance(rename, Mapping) else [None]
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f'rename must be a dict such as {{"saved": "new"}}, but is {rename!r}.')
    return dict(rename)
