"""Takes a table and its optimizer state apart into this process's shards, and joins them again.

Each shard swaps rows with the store by itself, in batches of its own size, so no device waits for
another. Use these classes under `jax.set_mesh(None)`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.sharding import NamedSharding

from jzch import _backend
from jzch._base import _checks, _format
from jzch._base._contract import Batch, TableAndState
from jzch._base._format import Head, Link, Slot
from jzch._base._moves import MEMORY_KIND
from jzch._inputs._padding import padded, round_up
from jzch._storage import _heads, _offload
from jzch.ffi import _fetch
from jzch.ffi._fetch import Places
from jzch.tiers import _programs, _transfer
from jzch.tiers._record import Block, Form
from jzch.tiers._store import Keys
from jzch.tiers._transfer import VersionStamp


def batch_of(keys: Keys, length: int) -> Batch:
    words = padded(keys.ids, length).view(np.uint32)
    table_ids = padded(keys.table_ids.view(np.int32), length, -1)
    return Batch(words[::2], words[1::2], table_ids)


class Shard:
    """One shard of a cache. `copies` has its arrays on each local device that holds it.

    Attributes:
        index: The shard's position among the table's shards.
        leads: Whether this process has the shard's first replica, and so saves the shard.
        heads: A host copy of the shard's `heads`, from before any change.
    """

    def __init__(self, index: int, form: Form, leads: bool, copies: list[TableAndState]) -> None:
        self.index, self.form, self.leads, self.copies = index, form, leads, copies
        # This is a copy, since a buffer that NumPy has a view of cannot be donated.
        self.heads: _heads.Words = np.array(copies[0].arrays.heads)
        self.segments, self.rows = copies[0].arrays.weights.shape[:2]
        self.digest = int(self.heads[0, Head.DIGEST])

    def probe(self, batch: Batch) -> Places:
        return np.asarray(_programs.probe(self.copies[0].arrays, batch))

    def in_use(self) -> npt.NDArray[np.bool_]:
        """Whether each row is held or reserved, as [segments, rows]."""
        return np.asarray(self.copies[0].arrays.slots[..., Slot.SCORE] != 0)

    def take(self, rows: Places, length: int) -> Callable[[], Block]:
        """Starts to copy these rows to the host, and returns a function that gives their records.

        Rows in a CPU device's own memory are read in place. Otherwise a program gathers them, with
        `rows` padded to `length`.
        """
        stored = self.copies[0]
        slots, weights, state = stored.arrays.slots, stored.arrays.weights, stored.state.rows
        if _in_cpu_memory(weights) and (state is None or _in_cpu_memory(state)):
            ids, records = _fetch.pack_rows(slots, weights, state, rows)
            return lambda: Block(Keys(ids, self._segment_tables[rows // self.rows]), records)
        found = _programs.take(stored, padded(rows, length))
        return lambda: self.form.pack(jax.tree.map(np.asarray, found).pick(slice(len(rows))))

    def lacks(self, keys: Keys) -> npt.NDArray[np.bool_]:
        count = len(keys.ids)
        return self.probe(batch_of(keys, round_up(count)))[:count] < 0

    def swap(self, leaving: Keys, coming: Block, version_stamp: VersionStamp) -> jax.Array:
        """Runs `_programs.swap` on every copy. Returns the incoming ids' rows, padded with -1."""
        transfer = _transfer.pack(self.form, leaving, coming, version_stamp)
        copies, places = zip(*(_programs.swap(copy, transfer) for copy in self.copies), strict=True)
        self.copies = list(copies)
        return places[0]

    def put(self, block: Block) -> None:
        rows = self.form.unpack(block, round_up(len(block.records)))
        self.copies = jax.block_until_ready([_programs.put(each, rows) for each in self.copies])

    @functools.cached_property
    def layout(self) -> _heads.Words:
        return _heads.layouts_of(self.copies[0].arrays.layout)

    @functools.cached_property
    def _segment_tables(self) -> Any:
        """The table that each segment belongs to."""
        if self.copies[0].arrays.layout.shape[1] == 1:
            return np.zeros(self.segments, np.uint32)
        return _segment_tables_of(self.layout.tobytes(), self.index * self.segments, self.segments)


class Cache:
    """A tiered table and its optimizer state, split into shards.

    Attributes:
        count: The number of shards, over all processes.
        shards: The shards that this process holds.
        key: The number that identifies the table in its store, or 0 before its first fetch.
        rule: The number of the optimizer's rule, or -1 if no optimizer state was given.
        optimizer: The optimizer state's generation. It rises whenever a new state starts from zero.
    """

    def __init__(self, name: str, stored: TableAndState) -> None:
        self.name = name
        self._leaves, self._tree = jax.tree.flatten(stored)
        check_concrete(self._leaves)
        self._leaves = [_checked(name, leaf) for leaf in self._leaves]
        weights = jax.tree.unflatten(self._tree, self._leaves).arrays.weights
        self.form, self.sharding = Form.of(stored), weights.sharding
        self._on_mesh = any(isinstance(leaf.sharding, NamedSharding) for leaf in self._leaves)
        self.shards = self._split()
        self.count = len(weights) // self.shards[0].segments
        for shard in self.shards:
            _heads.raise_fault(shard.heads, shard.layout)
        first = self.shards[0]
        head = first.heads[0].tolist()
        self.key, self.version = head[Head.TIER], head[Head.VERSION]
        self.rule, self.optimizer = -1, head[Head.OPTIMIZERS]
        if stored.state.links is not None:
            link = np.array(first.copies[0].state.links)[0].tolist()
            self.rule = link[Link.RULE]
            self.optimizer += link[Link.STEP] == 0

    def join(self) -> TableAndState:
        """Joins the shards' copies into global arrays, placed like the original arrays."""
        if not self._on_mesh:
            return self.shards[0].copies[0]
        copies = [jax.tree.leaves(copy) for shard in self.shards for copy in shard.copies]
        return jax.tree.unflatten(self._tree, map(_joined, self._leaves, zip(*copies, strict=True)))

    def route(self, block: Block) -> Iterator[tuple[Shard, Block]]:
        """Yields each local shard, with the records of `block` that belong to it."""
        first, count = self.shards[0], len(block.records)
        if self.count == 1:
            yield first, block
            return
        batch = batch_of(block.keys, round_up(count))
        positions = np.asarray(_positions(first.layout, self.count * first.segments, batch))
        for shard in self.shards:
            yield shard, block.pick(positions[:count] // shard.segments == shard.index)

    def _split(self) -> list[Shard]:
        if not self._on_mesh:
            return [Shard(0, self.form, True, [jax.tree.unflatten(self._tree, self._leaves)])]
        pieces = [{each.device: each for each in leaf.addressable_shards} for leaf in self._leaves]
        found: dict[int, list[Any]] = {}
        for device, first in pieces[0].items():
            own = [piece.get(device) for piece in pieces]
            if not all(
                each is not None and each.data.shape == (len(first.data), *leaf.shape[1:])
                for each, leaf in zip(own, self._leaves, strict=True)
            ):
                raise ValueError(
                    f"The arrays of {self.name!r} and of its optimizer state are not all split "
                    "alike, by segment. Keep the shardings that create and tx.init gave them."
                )
            found.setdefault((first.index[0].start or 0) // len(first.data), []).append(own)
        return [
            Shard(
                index,
                self.form,
                any(own[0].replica_id == 0 for own in copies),
                [
                    jax.tree.unflatten(self._tree, (_offload.retyped(each.data) for each in own))
                    for own in copies
                ],
            )
            for index, copies in sorted(found.items())
        ]


def check_concrete(tree: Any) -> None:
    if not _checks.is_concrete(tree):
        raise TypeError("A tier works on the host, so call it outside jit, on real arrays.")


@functools.lru_cache(maxsize=256)
def _segment_tables_of(layout: bytes, first: int, count: int) -> _heads.Words:
    """The table of each of `count` segments of a stack, given one row of its `layout`."""
    layouts = np.frombuffer(layout, np.uint32).reshape(-1, _format.LAYOUT_WORDS)
    positions = np.arange(first, first + count, dtype=np.uint32)
    return _heads.segment_tables(layouts, positions).view(np.uint32)


def _checked(name: str, leaf: Any) -> jax.Array:
    if not isinstance(leaf, jax.Array):
        return jnp.asarray(leaf)
    if leaf.is_deleted():
        raise ValueError(
            f"The table {name!r} or its optimizer state was donated. Pass what the last step or "
            "fetch returned."
        )
    return leaf


def _in_cpu_memory(array: jax.Array) -> bool:
    on_cpu = all(device.platform == "cpu" for device in array.devices())
    return on_cpu and array.sharding.memory_kind != MEMORY_KIND


def _joined(old: jax.Array, parts: Sequence[jax.Array]) -> jax.Array:
    if not isinstance(old.sharding, NamedSharding):
        return parts[0]
    return jax.make_array_from_single_device_arrays(old.shape, old.sharding, list(parts))


@functools.partial(jax.jit, static_argnums=1)
def _positions(layout: jax.Array, length: int, batch: Batch) -> jax.Array:
    merged = _backend.merge(layout, length, batch, jnp.zeros((len(batch.low), 0), jnp.float32))
    return merged.segments[merged.inverse]
