"""Restores one table, with its optimizer state."""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jzch._base import _format
from jzch._base._format import Member, Slot
from jzch._ops import _rehash
from jzch._ops._records import Records
from jzch._storage import _heads
from jzch._storage._spec import Spec
from jzch._storage._table import ARRAYS, Table, arrays_of, with_arrays
from jzch._trees._outline import Path, name_of
from jzch.checkpoint import _audit, _devices, _stored
from jzch.checkpoint._stored import Stored


class SavedTable:
    """A table in a checkpoint, checked against the one that it is to become."""

    def __init__(
        self,
        audit: _audit.Audit,
        saved: Mapping[Path, Stored],
        at: Path,
        like: Table,
        to_cache: bool,
    ) -> None:
        self.at, self.like, self.to_cache = at, like, to_cache
        # `Restoring` refills a table that was tiered or will be.
        self.is_tiered = to_cache or _heads.is_cache(audit.heads(at))
        self._arrays = {name: saved[path] for name, path in audit.outline.tables[at].items()}
        self._sizes = _heads.sizes(audit.heads(at))
        members, weights = audit.members(at), self._arrays["weights"]
        spec: Spec | None = like._spec
        name = name_of(at)
        if (weights.shape[2], weights.dtype) != (like.features, like.dtype):
            raise ValueError(
                f"The table {name!r} was saved with {weights.shape[2]} features of "
                f"{weights.dtype}, but `like` has {like.features} of {like.dtype}. Restore it as "
                "it was; jzch.items and jzch.insert can then carry changed vectors over."
            )
        if spec is None and any(self._arrays[n].shape != getattr(like, n).shape for n in ARRAYS):
            raise ValueError(
                f"The table {name!r} was saved with another size, and pure arrays do not describe "
                "the new one. Pass NNX state with its variables as `like`."
            )
        if spec and members[:, Member.NAME].tolist() != [m.tag for m in spec.members]:
            names = [member.name for member in spec.members if member.name]
            raise ValueError(
                f"`like` has {f'the tables {names}' if names else 'a plain table'} at {name!r}, "
                f"but the {len(members)} saved there had other names. Give a collection the "
                "tables that it was saved with."
            )
        self.move = _rehash.Move(name, audit.heads(at), members, weights.shape[1], spec, to_cache)

    def load(
        self,
        shardings: Mapping[str, Sharding | None],
        state: Stored | None,
        shared: bool,
    ) -> tuple[tuple[jax.Array, ...], jax.Array | None]:
        """The table's arrays and the optimizer's rows. `shardings` has both, by name."""
        rows = None
        with _devices.together(shared):
            arrays = tuple(self._array(name, shardings[name]) for name in ARRAYS)
            if state is not None:
                shape = (*self.like.weights.shape[:2], *state.shape[2:])
                rows = self._moved(state, shape, shardings["rows"])
        if self.is_tiered or (self.move.rehashed < 0).all():
            return arrays, rows
        sharding = shardings["weights"]
        mesh: Any = sharding.mesh if isinstance(sharding, NamedSharding) else None
        with jax.set_mesh(mesh):
            table = with_arrays(self.like._spec, arrays)
            table, rows = self.move.refill(table, rows, self._chunks(state, mesh, shared))
        return arrays_of(table), rows

    def rehashed_rows(self, state: Stored | None, positions: Any = None) -> Iterator[Records]:
        """The held rows of each of these segments; by default, of all that do not move whole."""
        positions = np.flatnonzero(self.move.rehashed >= 0) if positions is None else positions
        for position in map(int, positions):
            slots = self._segment(self._arrays["slots"], position)
            if len(rows := np.flatnonzero(slots[:, Slot.SCORE] & _format.HELD)):
                members = np.full(len(rows), self.move.rehashed[position], np.int32)
                weights = self._arrays["weights"].segment(position)[rows]
                words = state and state.segment(position)[rows, 0]
                yield Records(slots[rows], members, weights, words)  # type: ignore[arg-type]

    def _array(self, name: str, sharding: Sharding | None) -> jax.Array:
        shape = getattr(self.like, name).shape
        if name in ("heads", "layout"):
            words = np.broadcast_to(
                self.move.heads if name == "heads" else self.move.members, shape
            )
            return _devices.build(shape, np.uint32, sharding, lambda index: words[index].copy())
        return self._moved(self._arrays[name], shape, sharding)

    def _moved(self, array: Stored, shape: tuple[int, ...], sharding: Sharding | None) -> jax.Array:
        """An array with the segments that move whole, and zeros for the rest."""

        def read(index: _devices.Index) -> Any:
            sources = self.move.sources[index[0]]
            block = np.zeros((len(sources), *shape[1:]), array.dtype)
            if array.shape[1:] == shape[1:]:  # A sketch of another size starts empty.
                for i in np.argsort(sources)[np.count_nonzero(sources < 0) :]:
                    block[i] = self._segment(array, int(sources[i]))
            return block[:, *index[1:]]

        built = _devices.build(shape, array.dtype, sharding, read)
        array.forget()
        return built

    def _segment(self, array: Stored, position: int) -> Any:
        values = array.segment(position)
        if array is self._arrays["slots"]:
            held, size = np.count_nonzero(values[:, Slot.SCORE]), self._sizes[position]
            if held != size:
                raise _audit.damaged(self.at, f"segment {position} has {held} of its {size} ids")
        return values

    def _chunks(self, state: Stored | None, mesh: Any, shared: bool) -> Iterator[Records]:
        """The records to rehash. Each process reads a share, and the exchange delivers them."""
        hosts = collections.Counter(d.process_index for d in (mesh.devices.flat if mesh else ()))
        hosts = hosts or collections.Counter([jax.process_index()])
        positions = np.flatnonzero(self.move.rehashed >= 0)
        shares = dict(zip(sorted(hosts), np.array_split(positions, len(hosts)), strict=True))
        most = max(-(-int(self._sizes[shares[host]].sum()) // n) for host, n in hosts.items())
        row_bytes = 4 * (_format.SLOT_WORDS + self.like.features + (state.shape[3] if state else 0))
        limit = max(1, _stored.BLOCK_BYTES // row_bytes // max(hosts.values()))
        each = min(limit, 1 << most.bit_length())  # Records a device; rounded to share programs.
        here = jax.process_index()
        pieces = self._records(shares.get(here, ()), state, each * hosts[here])
        # One round more than the fullest share needs may be empty, but all slots must be checked.
        for _ in range(most // each + 1):
            with _devices.together(shared):
                chunk = next(pieces)
            if mesh is not None:
                spread = NamedSharding(mesh, P(mesh.axis_names))
                chunk = jax.tree.map(functools.partial(_spread, spread, each * mesh.size), chunk)
            yield chunk
        for array in filter(None, (*self._arrays.values(), state)):
            array.forget()

    def _records(self, positions: Any, state: Stored | None, size: int) -> Iterator[Records]:
        """The held rows of these segments in chunks of one size, and then empty chunks."""

        def blank() -> Any:
            return Records(
                np.zeros((size, _format.SLOT_WORDS), np.uint32),  # type: ignore[arg-type]
                np.zeros(size, np.int32),  # type: ignore[arg-type]
                np.zeros((size, self.like.features), self.like.dtype),  # type: ignore[arg-type]
                state and np.zeros((size, state.shape[3]), np.uint32),  # type: ignore[arg-type]
            )

        chunk, filled = blank(), 0
        for rows in self.rehashed_rows(state, positions):
            done = 0
            while count := min(len(rows.slots) - done, size - filled):
                for target, source in zip(*map(jax.tree.leaves, (chunk, rows)), strict=True):
                    target[filled : filled + count] = source[done : done + count]
                done, filled = done + count, filled + count
                if filled == size:
                    yield chunk
                    chunk, filled = blank(), 0
        while True:
            yield chunk
            chunk = blank()


def _spread(sharding: Sharding, length: int, local: Any) -> jax.Array:
    return jax.make_array_from_process_local_data(sharding, local, (length, *local.shape[1:]))
