"""Builds jzch tables from TorchRec's state."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import jax.numpy as jnp
from flax.core import meta

from jzch import _trees
from jzch._base import _checks, _rules
from jzch._base._contract import NO_STATE, TableState
from jzch._base._format import Link, Policy
from jzch._base._hosts import to_host
from jzch._storage._config import DEFAULT_EVICTION
from jzch._storage._policies import Eviction
from jzch._storage._spec import tag_of
from jzch._storage._table import Table, arrays_of, with_arrays
from jzch.interop import _dcp, _filling, _source_table, _state_dicts, _table_keys, _target
from jzch.interop._lazy_tensor import Array, Entries
from jzch.interop._source_table import SourceTable
from jzch.interop._table_keys import TableKeys

_CALLER = "jzch.interop.from_torchrec"

_Source = Mapping[Any, Any] | str | os.PathLike[str]
_Choice = Iterable[str] | Mapping[str, Table | None] | None


class _Job(NamedTuple):
    """One table's checked import. `state` is the index of its TableState in `opt_state`, if any."""

    saved: SourceTable
    table: Table | None
    state: int | None
    squares: Array | None


@overload
def from_torchrec(
    source: _Source | Sequence[_Source],
    tables: _Choice = None,
    *,
    opt_state: None = None,
    trusted: bool = False,
) -> dict[str, Table]: ...
@overload
def from_torchrec(
    source: _Source | Sequence[_Source],
    tables: _Choice = None,
    *,
    opt_state: Any,
    trusted: bool = False,
) -> tuple[dict[str, Table], Any]: ...
def from_torchrec(
    source: _Source | Sequence[_Source],
    tables: _Choice = None,
    *,
    opt_state: Any = None,
    trusted: bool = False,
) -> Any:
    """Imports TorchRec's tables with their ids and vectors, and returns a dict of them by name.

    It reads the tables of `MCHManagedCollisionModule` and `HashZchManagedCollisionModule`, and
    key-value tables. Counts and the order of last use carry over too. The ids are those that
    TorchRec stored: if a module had an `input_hash_func`, keep applying it to yours.

    A vector or an Adagrad sum that is NaN or infinite is refused, and so is the state of any
    other optimizer. Call it outside `jit`, and in every process.

    Args:
        source: A state dict of tensors or NumPy arrays, flat or nested; the path of a
            `torch.distributed.checkpoint` folder; or a list of such parts of one state.
        tables: The names of the tables to import; by default all. If several tables have one name,
            put the end of the module's path before it, as in "user_tower.items". A dict maps each
            name to an empty table to fill, such as a module's or a collection's, which is donated.
            Otherwise a new table gets TorchRec's number of rows as its capacity, and `lfu()` if
            TorchRec kept counts.
        opt_state: An optimizer state that includes `rowwise_adagrad`'s state for the empty tables.
            It is donated, and is filled with the fused optimizer's `momentum1`. The result is
            then (tables, opt_state).
        trusted: Allows a folder to be read. Its `.metadata` is a pickle, which can run any code.

    Examples:
        A state dict of an MCH module with three rows, which holds two ids.

        >>> mch = "_managed_collision_collection._managed_collision_modules.item."
        >>> state = {
        ...     mch + "_mch_sorted_raw_ids": np.array([7, 8, 2**63 - 1]),
        ...     mch + "_mch_remapped_ids_mapping": np.array([1, 0, 2]),
        ...     "_embedding_module.embeddings.item.weight": np.float32([[3, 4], [1, 2], [0, 0]]),
        ... }
        >>> ids, vectors = jzch.items(jzch.interop.from_torchrec(state)["item"])
        >>> ids.tolist(), vectors.tolist()
        ([7, 8], [[1.0, 2.0], [3.0, 4.0]])
    """
    _checks.flag("trusted", trusted)
    given = _given(tables)
    entries = _entries(source, trusted)
    listings = _table_keys.choose(entries, given)
    given = given or {}
    targets = {
        name: _target.check_empty(table, f"The table for {name!r}", _CALLER)
        for name, table in given.items()
        if table is not None
    }
    if len({(id(t.weights), t._spec.selected) for t in targets.values()}) < len(targets):
        raise ValueError(f"Each of {list(targets)} needs a table of its own, but two share one.")
    if opt_state is not None and len(targets) < len(listings):
        raise ValueError(
            "With opt_state, `tables` must be a dict of the empty tables that it was made for."
        )
    states = _trees.States(opt_state)
    jobs = {}
    for name, listing in listings.items():
        with _naming(name):
            own = None if opt_state is None else states
            jobs[name] = _checked(entries, listing, targets.get(name), own)
    # Filling donates the given tables, which may share their arrays with trained ones. So the
    # vectors are checked first, while an error loses nothing.
    if targets:
        for name, job in jobs.items():
            with _naming(name):
                _source_table.read_through(job.saved)
    filled, changed = _run(jobs, states)
    for name, table in given.items():
        if isinstance(table, meta.Partitioned):
            filled[name] = table.replace_boxed(filled[name])
    return filled if opt_state is None else (filled, states.replaced(changed))


def _given(tables: Any) -> dict[str, Any] | None:
    if tables is None:
        return None
    is_list = isinstance(tables, list | tuple | set | frozenset | type({}.keys()))
    if not (is_list or isinstance(tables, Mapping)) or not all(isinstance(n, str) for n in tables):
        raise TypeError(
            "tables must be a list of names, or a dict from name to an empty jzch.Table, but is "
            f"{tables!r}."
        )
    return dict.fromkeys(tables) if is_list else dict(tables)


def _entries(source: Any, trusted: bool) -> Entries:
    entries: Entries = {}
    for part in source if isinstance(source, list | tuple) else [source]:
        if isinstance(part, Mapping):
            found = _state_dicts.entries_of(part)
        elif isinstance(part, str | os.PathLike):
            found = _dcp.entries_in(part, trusted)
        else:
            raise TypeError(
                f"{_CALLER} needs a state dict or the path of a folder, but got "
                f"{type(part).__name__}. Of a model, pass model.state_dict()."
            )
        for key, entry in found:
            if entries.setdefault(key, entry) is not entry:
                raise ValueError(f"This state has the key {key!r} twice.")
    return entries


def _checked(
    entries: Entries, listing: TableKeys, table: Table | None, states: _trees.States | None
) -> _Job:
    saved = _source_table.examine(entries, listing, None if table is None else table.features)
    saved = _source_table.finite_only(saved, saved.weight.dtype if table is None else table.dtype)
    if table is not None and table.capacity < (size := len(saved.held.ids)):
        raise ValueError(
            f"it holds {size:,} ids, but its new table has a capacity of {table.capacity:,}."
        )
    if table is None or states is None:
        return _Job(saved, table, None, None)
    at = states.find(arrays_of(table), None, "Create the tables with different seeds.")
    if states[at].rows is None:
        return _Job(saved, table, at, None)
    rule = _rules.numbered(int(to_host(states[at].links)[0, Link.RULE])).name
    if rule != "rowwise_adagrad":
        raise ValueError(
            f"its state in opt_state is that of {rule}, but only rowwise_adagrad's carries over. "
            "Import this table by itself, and make opt_state after that."
        )
    return _Job(saved, table, at, _source_table.squares_of(entries, listing, saved))


def _run(
    jobs: Mapping[str, _Job], states: _trees.States
) -> tuple[dict[str, Any], dict[int, TableState]]:
    """Fills the tables, and returns them with the optimizer states that changed.

    Tables that share a stack are filled in turn, and all are returned with its final arrays.
    """
    tables = {n: _created(n, j.saved) if j.table is None else j.table for n, j in jobs.items()}
    stacks = {id(t.weights): with_arrays(t._spec.as_stack, arrays_of(t)) for t in tables.values()}
    changed: dict[int, TableState] = {}
    for name, (saved, _, at, squares) in jobs.items():
        key, table_index = id(tables[name].weights), tables[name]._spec.table_index(_CALLER)
        state = NO_STATE if at is None else changed.get(at, states[at])
        with _naming(name):
            stacks[key], state = _filling.fill(stacks[key], state, table_index, saved, squares)
        if at is not None:
            changed[at] = state
    filled = {n: with_arrays(t._spec, arrays_of(stacks[id(t.weights)])) for n, t in tables.items()}
    return filled, changed


def _created(name: str, saved: SourceTable) -> Table:
    return Table.create(
        max(saved.weight.shape[0], 1),
        saved.features,
        jnp.bfloat16 if saved.weight.dtype == "bfloat16" else jnp.float32,
        seed=tag_of(name),
        eviction=_eviction(saved),
    )


def _eviction(saved: SourceTable) -> Eviction:
    """Returns the policy that is nearest to TorchRec's, or the default if its state shows none."""
    if saved.held.counts is not None:
        return Eviction(Policy.LFU)
    return DEFAULT_EVICTION if saved.held.stamps is None else Eviction(Policy.LRU)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"TorchRec's table {name!r} cannot be imported: {error}") from error
