"""Restores one table or stack, with its optimizer state."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jzch._base import _format
from jzch._base._contract import ARRAYS, TableArrays
from jzch._base._format import Layout, Slot
from jzch._ops import _rehash, _stream
from jzch._ops._learned import Learned
from jzch._ops._rows import Rows
from jzch._storage import _heads
from jzch._storage._table import arrays_of, with_arrays
from jzch._trees import Path, Unpacked, _table_names, saved_name
from jzch.checkpoint import _audit, _devices, _stored
from jzch.checkpoint._origins import Origin, Segments


class Pick(NamedTuple):
    """Which origin a table comes from, and its index there."""

    origin: int
    table_index: int


class StateRows(NamedTuple):
    """An optimizer state's words per row, and its `rows` in each origin. None stands for zeros."""

    words: int
    arrays: Sequence[Segments | None]


class SavedTable:
    """The saved tables that are to become one stack of `like`, checked against it.

    Attributes:
        name: The stack's dotted path, from which its key in a tier's store is derived.
        label: The stack's name in errors.
        firsts: The origins' segments are numbered consecutively. Origin n has the segments from
            `firsts[n]` up to `firsts[n + 1]`.
    """

    def __init__(
        self,
        at: Path,
        label: str,
        like: Unpacked,
        origins: list[Origin],
        picks: list[Pick],
        with_state: bool,
        to_cache: bool,
    ) -> None:
        self.name, self.label, self.like, self.to_cache = saved_name(at), label, like, to_cache
        self.origins, self.picks = origins, picks
        self.firsts = np.cumsum([0, *(len(origin.heads) for origin in origins)]).tolist()
        heads = np.concatenate([origin.heads for origin in origins])
        # `Restoring` refills a table that was tiered or will be.
        self.is_tiered = to_cache or _heads.is_cache(heads)
        self._sizes = _heads.sizes(heads)
        new, spec = like
        own = origins[0].arrays
        if spec is None and any(own[n].shape != getattr(new, n).shape for n in ARRAYS):
            raise ValueError(
                f"The table {label!r} was saved with another size, and pure arrays do not "
                "describe the new one. Pass NNX state with its variables as `like`."
            )
        names = [_table_names.name_of(at, m.name) for m in spec.tables] if spec else [label]
        shapes = [origins[pick.origin].arrays["weights"].shape for pick in picks]
        for name, shape in zip(names, shapes, strict=False):
            if shape[2] != new.features:
                raise ValueError(
                    f"The table {name!r} was saved with {shape[2]} features, but `like` has "
                    f"{new.features}. Restore it as it was; jzch.items and jzch.insert can then "
                    "carry changed vectors over."
                )
        layouts = np.array([origins[pick.origin].layouts[pick.table_index] for pick in picks])
        layouts[:, Layout.FIRST] += np.array([self.firsts[p.origin] for p in picks], np.uint32)
        rows = [shape[1] for shape in shapes]
        self.move = _rehash.Move(names, heads, layouts, rows, spec, with_state, to_cache)

    def load(
        self,
        shardings: Mapping[str, Sharding | None],
        state: StateRows | None,
        shared: bool,
    ) -> tuple[TableArrays, jax.Array | None]:
        """Reads the table's arrays and the optimizer's `rows`. `shardings` has each by its name."""
        rows = None
        with _devices.together(shared):
            arrays = TableArrays._make(self._array(name, shardings[name]) for name in ARRAYS)
            if state is not None:
                shape = (*self.like.arrays.weights.shape[:2], 1, state.words)
                rows = self._moved(state.arrays, shape, np.uint32, shardings["rows"])
        if self.like.spec is None or self.is_tiered or (self.move.rehashed < 0).all():
            return arrays, rows
        sharding = shardings["slots"]
        mesh: Any = sharding.mesh if isinstance(sharding, NamedSharding) else None
        with jax.set_mesh(mesh):
            table = with_arrays(self.like.spec, arrays)
            with _devices.together(shared):
                learned = self._learned(state) if self.like.spec.learns else None
            table, rows = self.move.refill(table, rows, self._chunks(state, mesh, shared), learned)
        return arrays_of(table), rows

    def rehashed_rows(self, state: StateRows | None, positions: Any) -> Iterator[Rows]:
        """Yields the held rows of the segments at `positions` that are rehashed, not copied."""
        positions = np.asarray(positions, np.int64)
        positions = positions[self.move.rehashed[positions] >= 0]
        for n, origin in enumerate(self.origins):
            first, stop = self.firsts[n : n + 2]
            source = SavedRows(
                origin,
                self.move.rehashed[first:stop],
                self.like.arrays.weights.dtype,
                state and state._replace(arrays=[state.arrays[n]]),
            )
            own = positions[(first <= positions) & (positions < stop)]
            yield from _stream.stream(source, own - first)

    def _learned(self, state: StateRows | None) -> Learned:
        """Reads each table's learned vector. One that was saved without any gets zeros."""
        vectors = np.zeros((len(self.picks), self.like.arrays.features), np.float32)
        words: Any = state and np.zeros((len(self.picks), state.words), np.uint32)
        for i, (n, table_index) in enumerate(self.picks):
            origin = self.origins[n]
            if _format.learns(origin.layouts):
                first = int(origin.layouts[table_index, Layout.FIRST])
                vectors[i] = origin.arrays["weights"].segment(first)[-1]
                if state and (saved := state.arrays[n]):
                    words[i] = saved.segment(first)[-1, 0]
        return Learned(vectors, words)

    def _array(self, name: str, sharding: Sharding | None) -> jax.Array:
        like = getattr(self.like.arrays, name)
        if name in ("heads", "layout"):
            words = np.broadcast_to(
                self.move.heads if name == "heads" else self.move.layouts, like.shape
            )
            return _devices.build(like.shape, np.uint32, sharding, lambda at: words[at].copy())
        arrays = [_Slots(o) if name == "slots" else o.arrays[name] for o in self.origins]
        return self._moved(arrays, like.shape, like.dtype, sharding)

    def _moved(
        self,
        arrays: Sequence[Segments | None],
        shape: tuple[int, ...],
        dtype: Any,
        sharding: Sharding | None,
    ) -> jax.Array:
        """Builds an array from the segments that are copied unchanged, with zeros for the rest."""

        def read(index: _devices.Index) -> Any:
            sources = self.move.sources[index[0]]
            block = np.zeros((len(sources), *shape[1:]), dtype)
            origins = np.searchsorted(self.firsts, sources, side="right") - 1
            for i in np.argsort(sources)[np.count_nonzero(sources < 0) :]:
                array = arrays[origins[i]]
                if array and array.shape[1:] == shape[1:]:  # A sketch of another size starts empty.
                    block[i] = array.segment(int(sources[i]) - self.firsts[origins[i]])
            return block[:, *index[1:]]

        built = _devices.build(shape, dtype, sharding, read)
        for array in filter(None, arrays):
            array.forget()
        return built

    def _chunks(self, state: StateRows | None, mesh: Any, shared: bool) -> Iterator[Rows]:
        """Yields the rows to rehash, in chunks.

        Each process reads a share of the segments. Inserting a chunk sends each row to its shard.
        """
        hosts = collections.Counter(d.process_index for d in (mesh.devices.flat if mesh else ()))
        hosts = hosts or collections.Counter([jax.process_index()])
        positions = np.flatnonzero(self.move.rehashed >= 0)
        shares = dict(zip(sorted(hosts), np.array_split(positions, len(hosts)), strict=True))
        most = max(-(-int(self._sizes[shares[host]].sum()) // n) for host, n in hosts.items())
        row_bytes = _stream.row_bytes(self.like.arrays.features, state.words if state else 0)
        limit = max(1, _stored.BLOCK_BYTES // row_bytes // max(hosts.values()))
        # `each` is the number of rows per device, rounded so that restores share compiled programs.
        each = min(limit, 1 << most.bit_length())
        here = jax.process_index()
        pieces = self._records(shares.get(here, ()), state, each * hosts[here])
        # The last round may be empty, but it makes sure that every segment's slots are checked.
        for _ in range(most // each + 1):
            with _devices.together(shared):
                chunk = next(pieces)
            if mesh is not None:
                spread = NamedSharding(mesh, P(mesh.axis_names))
                chunk = jax.tree.map(functools.partial(_spread, spread, each * mesh.size), chunk)
            yield chunk
        arrays = [array for origin in self.origins for array in origin.arrays.values()]
        for array in filter(None, (*arrays, *(state.arrays if state else ()))):
            array.forget()

    def _records(self, positions: Any, state: StateRows | None, size: int) -> Iterator[Rows]:
        """Yields the held rows of these segments in chunks of `size`, and then empty chunks."""
        weights = self.like.arrays.weights

        def empty_chunk() -> Rows:
            return Rows(
                np.zeros((size, _format.SLOT_WORDS), np.uint32),
                np.zeros(size, np.int32),
                np.zeros((size, weights.shape[2]), weights.dtype),
                state and np.zeros((size, state.words), np.uint32),
            )

        chunk, filled = empty_chunk(), 0
        for rows in self.rehashed_rows(state, positions):
            done = 0
            while count := min(len(rows.slots) - done, size - filled):
                for target, source in zip(*map(jax.tree.leaves, (chunk, rows)), strict=True):
                    target[filled : filled + count] = source[done : done + count]
                done, filled = done + count, filled + count
                if filled == size:
                    yield chunk
                    chunk, filled = empty_chunk(), 0
        while True:
            yield chunk
            chunk = empty_chunk()


class _Slots:
    """Reads an origin's `slots`, and checks that each segment has as many ids as its head says."""

    def __init__(self, origin: Origin) -> None:
        self._array, self._label = origin.arrays["slots"], origin.label
        self._sizes = _heads.sizes(origin.heads)
        self.shape, self.forget = self._array.shape, self._array.forget

    def segment(self, position: int) -> np.ndarray[Any, Any]:
        slots = self._array.segment(position)
        held, size = np.count_nonzero(slots[:, Slot.SCORE]), self._sizes[position]
        if held != size:
            raise _audit.damaged(self._label, f"segment {position} has {held} of its {size} ids")
        return slots


class SavedRows:
    """A `_stream.Source` of an origin's held rows. `segment_tables` has each segment's table."""

    def __init__(
        self, origin: Origin, segment_tables: Any, dtype: Any, state: StateRows | None
    ) -> None:
        # One segment may span many blocks, so the last one is cached.
        self._slots = functools.lru_cache(maxsize=1)(_Slots(origin).segment)
        self._weights, self._segment_tables = origin.arrays["weights"], segment_tables
        self._dtype, self._state = dtype, state
        _, self.rows, self._features = self._weights.shape
        self.row_bytes = _stream.row_bytes(self._features, state.words if state else 0)

    def take(self, places: _heads.Numbers, length: int) -> Rows:
        positions, rows = np.divmod(places, self.rows)
        starts = np.flatnonzero(np.diff(positions, prepend=-1))
        pieces = map(self._held, positions[starts].tolist(), np.split(rows, starts[1:]))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces)

    def _held(self, position: int, rows: _heads.Numbers) -> Rows:
        slots = self._slots(position)
        rows = rows[slots[rows, Slot.SCORE] >= _format.HELD]

        def pick(array: Segments | None, width: int, dtype: Any) -> Any:
            if array is None or not len(rows):  # An empty segment is not read.
                return np.zeros((len(rows), width), dtype)
            return array.segment(position)[rows].reshape(len(rows), -1).astype(dtype, copy=False)

        table_ids = np.full(len(rows), self._segment_tables[position], np.int32)
        state = self._state and pick(self._state.arrays[0], self._state.words, np.uint32)
        return Rows(slots[rows], table_ids, pick(self._weights, self._features, self._dtype), state)


def _spread(sharding: Sharding, length: int, local: Any) -> jax.Array:
    return jax.make_array_from_process_local_data(sharding, local, (length, *local.shape[1:]))
