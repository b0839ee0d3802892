"""Restores one table, with its optimizer state."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jzch._base import _format
from jzch._base._contract import ARRAYS, TableArrays
from jzch._base._format import Layout, Slot
from jzch._ops import _rehash, _stream
from jzch._ops._rows import Rows
from jzch._storage import _heads
from jzch._storage._table import arrays_of, with_arrays
from jzch._trees import Path, Unpacked, saved_name
from jzch.checkpoint import _audit, _devices, _stored
from jzch.checkpoint._stored import Stored


class SavedTable:
    """A table in a checkpoint, checked against the one that it is to become."""

    def __init__(
        self,
        audit: _audit.Audit,
        saved: Mapping[Path, Stored],
        at: Path,
        like: Unpacked,
        to_cache: bool,
    ) -> None:
        self.at, self.like, self.to_cache = at, like, to_cache
        # `Restoring` refills a table that was tiered or will be.
        self.is_tiered = to_cache or _heads.is_cache(audit.heads(at))
        self._arrays = {name: saved[path] for name, path in audit.outline.tables[at].items()}
        self._sizes = _heads.sizes(audit.heads(at))
        members, weights = audit.members(at), self._arrays["weights"]
        (new, spec), name = like, saved_name(at)
        if (weights.shape[2], weights.dtype) != (new.features, new.weights.dtype):
            raise ValueError(
                f"The table {name!r} was saved with {weights.shape[2]} features of "
                f"{weights.dtype}, but `like` has {new.features} of {new.weights.dtype}. Restore "
                "it as it was; jzch.items and jzch.insert can then carry changed vectors over."
            )
        if spec is None and any(self._arrays[n].shape != getattr(new, n).shape for n in ARRAYS):
            raise ValueError(
                f"The table {name!r} was saved with another size, and pure arrays do not describe "
                "the new one. Pass NNX state with its variables as `like`."
            )
        if spec and members[:, Layout.NAME].tolist() != [m.tag for m in spec.members]:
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
    ) -> tuple[TableArrays, jax.Array | None]:
        """The table's arrays and the optimizer's rows. `shardings` has both, by name."""
        rows = None
        with _devices.together(shared):
            arrays = TableArrays._make(self._array(name, shardings[name]) for name in ARRAYS)
            if state is not None:
                shape = (*self.like.arrays.weights.shape[:2], *state.shape[2:])
                rows = self._moved(state, shape, shardings["rows"])
        if self.like.spec is None or self.is_tiered or (self.move.rehashed < 0).all():
            return arrays, rows
        sharding = shardings["weights"]
        mesh: Any = sharding.mesh if isinstance(sharding, NamedSharding) else None
        with jax.set_mesh(mesh):
            table = with_arrays(self.like.spec, arrays)
            table, rows = self.move.refill(table, rows, self._chunks(state, mesh, shared))
        return arrays_of(table), rows

    def rehashed_rows(self, state: Stored | None, positions: Any = None) -> Iterator[Rows]:
        """The held rows of these segments; by default, of all that do not move whole."""
        positions = np.flatnonzero(self.move.rehashed >= 0) if positions is None else positions
        source = _SavedRows(self._slots, self._arrays["weights"], state, self.move.rehashed)
        return _stream.stream(source, positions)

    def _array(self, name: str, sharding: Sharding | None) -> jax.Array:
        shape = getattr(self.like.arrays, name).shape
        if name in ("heads", "layout"):
            words = np.broadcast_to(
                self.move.heads if name == "heads" else self.move.members, shape
            )
            return _devices.build(shape, np.uint32, sharding, lambda index: words[index].copy())
        return self._moved(self._arrays[name], shape, sharding)

    def _moved(self, array: Stored, shape: tuple[int, ...], sharding: Sharding | None) -> jax.Array:
        """An array with the segments that move whole, and zeros for the rest."""
        segment = self._slots if array is self._arrays["slots"] else array.segment

        def read(index: _devices.Index) -> Any:
            sources = self.move.sources[index[0]]
            block = np.zeros((len(sources), *shape[1:]), array.dtype)
            if array.shape[1:] == shape[1:]:  # A sketch of another size starts empty.
                for i in np.argsort(sources)[np.count_nonzero(sources < 0) :]:
                    block[i] = segment(int(sources[i]))
            return block[:, *index[1:]]

        built = _devices.build(shape, array.dtype, sharding, read)
        array.forget()
        return built

    def _slots(self, position: int) -> Any:
        slots = self._arrays["slots"].segment(position)
        held, size = np.count_nonzero(slots[:, Slot.SCORE]), self._sizes[position]
        if held != size:
            raise _audit.damaged(self.at, f"segment {position} has {held} of its {size} ids")
        return slots

    def _chunks(self, state: Stored | None, mesh: Any, shared: bool) -> Iterator[Rows]:
        """The records to rehash. Each process reads a share, and the exchange delivers them."""
        hosts = collections.Counter(d.process_index for d in (mesh.devices.flat if mesh else ()))
        hosts = hosts or collections.Counter([jax.process_index()])
        positions = np.flatnonzero(self.move.rehashed >= 0)
        shares = dict(zip(sorted(hosts), np.array_split(positions, len(hosts)), strict=True))
        most = max(-(-int(self._sizes[shares[host]].sum()) // n) for host, n in hosts.items())
        row_bytes = _stream.row_bytes(self.like.arrays.features, state.shape[3] if state else 0)
        limit = max(1, _stored.BLOCK_BYTES // row_bytes // max(hosts.values()))
        each = min(limit, 1 << most.bit_length())  # Rows a device; rounded to share programs.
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

    def _records(self, positions: Any, state: Stored | None, size: int) -> Iterator[Rows]:
        """The held rows of these segments in chunks of one size, and then empty chunks."""

        weights = self._arrays["weights"]

        def blank() -> Rows:
            return Rows(
                np.zeros((size, _format.SLOT_WORDS), np.uint32),
                np.zeros(size, np.int32),
                np.zeros((size, weights.shape[2]), weights.dtype),
                state and np.zeros((size, state.shape[3]), np.uint32),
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


class _SavedRows:
    """A `_stream.Source` of held rows alone. `members` has the one of each segment."""

    def __init__(
        self, slots: Callable[[int], Any], weights: Stored, state: Stored | None, members: Any
    ) -> None:
        self._slots = functools.lru_cache(maxsize=1)(slots)  # A segment may take many blocks.
        self._weights, self._state, self._members = weights, state, members
        _, self.rows, features = weights.shape
        self.row_bytes = _stream.row_bytes(features, state.shape[3] if state else 0)

    def take(self, places: _heads.Numbers, length: int) -> Rows:
        positions, rows = np.divmod(places, self.rows)
        starts = np.flatnonzero(np.diff(positions, prepend=-1))
        pieces = map(self._held, positions[starts].tolist(), np.split(rows, starts[1:]))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces)

    def _held(self, position: int, rows: _heads.Numbers) -> Rows:
        slots = self._slots(position)
        rows = rows[slots[rows, Slot.SCORE] >= _format.HELD]

        def pick(array: Stored) -> Any:
            if not len(rows):  # An empty segment is not read.
                return np.zeros((0, array.shape[-1]), array.dtype)
            return array.segment(position)[rows].reshape(len(rows), -1)

        members = np.full(len(rows), self._members[position], np.int32)
        return Rows(slots[rows], members, pick(self._weights), self._state and pick(self._state))


def _spread(sharding: Sharding, length: int, local: Any) -> jax.Array:
    return jax.make_array_from_process_local_data(sharding, local, (length, *local.shape[1:]))
