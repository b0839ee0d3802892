"""Checks a tree, and makes it ready for Orbax."""

import functools
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from jzch import _trees
from jzch._base._checks import is_key
from jzch._base._hosts import from_all, to_host
from jzch._base._moves import in_host_memory
from jzch._ops._inspect import warn_of_drops
from jzch._storage._cache_mark import unmarked
from jzch._storage._heads import layouts_of
from jzch._storage._table import Table, absent_array, arrays_of, damaged
from jzch._trees import Path, _table_names, path_of
from jzch.checkpoint import _devices, _encoded, _stored
from jzch.checkpoint._audit import Audit
from jzch.checkpoint._checksums import Checksums, sums_of
from jzch.checkpoint._notes import Notes
from jzch.checkpoint._places import Folder
from jzch.checkpoint._save_tiers import Saving
from jzch.tiers import Tier
from jzch.tiers._snapshot import snapshot_of


class Writing:
    """One save of a tree. All processes must create it, and use it, together."""

    def __init__(self, tree: Any, tier: Tier | None) -> None:
        snapshot = snapshot_of(tier)
        nodes = _trees.table_nodes(tree)
        for _, node in nodes:
            if isinstance(node, Table) and (fault := absent_array(arrays_of(node))):
                raise damaged("jzch.checkpoint.save", fault)
        pairs, self._structure = jax.tree.flatten_with_path(_without_code(unmarked(tree)))
        if not any(keys for keys, _ in pairs):
            raise TypeError(
                f"jzch.checkpoint.save needs a tree of arrays, such as a dict, not {tree!r:.80}."
            )
        self._leaves = leaves = {path_of(keys): _checked(keys, leaf) for keys, leaf in pairs}
        if len({".".join(at) for at in leaves}) < len(pairs):
            raise ValueError(
                "Two leaves have one name once their keys are joined by dots. Rename one."
            )
        specs = {path_of(k): _trees.spec_of(n, "A checkpoint") for k, n in nodes}
        self._table_specs = {at: spec.tables for at, spec in specs.items() if spec}
        self.shared = jax.process_count() > 1
        label = _table_names.Labels({at: [*spec.names] for at, spec in specs.items() if spec})
        audit = Audit(leaves, to_host, label)
        for at in audit.outline.tables:
            heads = audit.heads(at)
            if spec := specs.get(at):
                warn_of_drops(spec, heads, layouts_of(leaves[audit.outline.tables[at]["layout"]]))
        for at in audit.outline.states:
            audit.tables_of_state(at)
        with _devices.together(self.shared):
            self._records = Saving(audit, leaves, snapshot)
        if self.shared and snapshot:
            snapshot.agree_on_run()
        self.is_tiered = snapshot is not None
        self._segmented = {at for arrays in audit.outline.tables.values() for at in arrays.values()}
        self._segmented |= {state.rows for state in audit.outline.states.values() if state.rows}

    @functools.cached_property
    def args(self) -> Any:
        """The arguments for Orbax's PyTree handler. Computing their checksums reads every array."""
        with _devices.together(self.shared), jax.set_mesh(None):
            arrays = {at: _storable(leaf) for at, leaf in self._leaves.items()}
            stored = {at: array for at, array in arrays.items() if array is not None}
            large = {at for at in self._segmented if _is_large(stored.get(at))}
            sums = {".".join(at): sums_of(_bits(a), at in large) for at, a in stored.items()}
        if self.shared:
            _gather(list(sums.values()))
        notes = Notes(
            sums,
            {
                ".".join(at): [(m.name, m.capacity) for m in own]
                for at, own in self._table_specs.items()
            },
            [".".join(at) for at, leaf in self._leaves.items() if in_host_memory(leaf)],
        )
        tree = jax.tree.unflatten(self._structure, arrays.values())
        settings = jax.tree.map_with_path(lambda keys, _: _chunks(path_of(keys), large), tree)
        return ocp.args.PyTreeSave(tree, save_args=settings, custom_metadata=notes.to_json())

    def write_records(self, folder: Folder) -> None:
        with _devices.together(self.shared):
            self._records.write(folder)


def _without_code(tree: Any) -> Any:
    """Puts None in place of functions and the like, which `restore` takes from `like`."""
    leaves, structure = jax.tree.flatten(tree)
    code = _trees.code_positions(leaves, structure)
    kept = [None if i in code else leaf for i, leaf in enumerate(leaves)]
    return _without_partials(jax.tree.unflatten(structure, kept))


def _without_partials(tree: Any) -> Any:
    """Puts its children in place of each `jax.tree_util.Partial`, which Orbax cannot rebuild."""

    def is_partial(node: Any) -> bool:
        return isinstance(node, jax.tree_util.Partial)

    def children(node: Any) -> Any:
        return _without_partials((node.args, node.keywords)) if is_partial(node) else node

    return jax.tree.map(children, tree, is_leaf=is_partial)


def _checked(keys: Any, leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("jzch.checkpoint.save writes files, so call it outside jit.")
    name = f"tree{jax.tree_util.keystr(keys)}"
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError(f"{name} would lose its mask. Save its data and its mask as two arrays.")
    if _encoded.is_encoded(leaf):
        return _encoded.encoded(name, leaf)
    if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
        raise TypeError(f"{name} is {type(leaf).__name__}, but only arrays and numbers are saved.")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(f"{name} was donated to a step. Save what that step returned.")
    if not isinstance(leaf, int | float) and leaf.size and not is_key(leaf):
        try:
            ts.dtype(leaf.dtype.name)
        except ValueError:
            raise TypeError(
                f"{name} is {leaf.dtype}, which Orbax cannot store. Convert it with astype, or "
                "leave it out."
            ) from None
    return leaf


def _storable(leaf: Any) -> Any:
    if getattr(leaf, "size", 1) == 0:
        return None  # Orbax refuses an empty array, and `restore` needs only its shape.
    if isinstance(leaf, jax.Array) and jax.process_count() > 1 and leaf.is_fully_addressable:
        # Each process has its own copy, and Orbax accepts such a leaf only as a NumPy array.
        return np.asarray(_bits(leaf))
    # It is read back in native byte order, so its checksum must be computed in that order.
    if isinstance(leaf, np.ndarray) and not leaf.dtype.isnative:
        return leaf.astype(leaf.dtype.newbyteorder("="))
    return np.asarray(leaf) if isinstance(leaf, np.bool_) else leaf


def _bits(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _is_large(array: Any) -> bool:
    shard = array.addressable_data(0) if isinstance(array, jax.Array) else array
    return bool(getattr(shard, "nbytes", 0) > _stored.BLOCK_BYTES)


def _chunks(at: Path, large: set[Path]) -> Any:
    """Gives a large array one chunk per segment, since a reader must decode a chunk at once."""
    return ocp.SaveArgs(shard_axes=(0,) if at in large else ())


def _gather(every: list[Checksums]) -> None:
    """Fills in the checksums that the other processes computed."""
    own = np.concatenate([np.zeros(0, np.uint64), *(sums.digests.ravel() for sums in every)])
    words = np.bitwise_or.reduce(from_all(own.view(np.uint32))).view(np.uint64)
    ends = np.cumsum([sums.digests.size for sums in every])
    for sums, digests in zip(every, np.split(words, ends), strict=False):
        sums.digests[...] = digests.reshape(sums.digests.shape)
