"""Builds a frozen table from its settings and its shards, and places it on the devices."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jzch._base import _format, _mesh
from jzch._base._contract import Coding
from jzch._base._format import Distribution, FrozenLayout, Layout
from jzch._base._hashing import hash_ids, hash_key
from jzch._storage import _placement, _records
from jzch._storage._frozen import FrozenSpec, FrozenTable
from jzch._storage._heads import Numbers, Words
from jzch._storage._policies import Init
from jzch._storage._records import Keys
from jzch._storage._spec import tag_of
from jzch.serving._buffer_pool import put_rows
from jzch.serving._on_device import DeviceShard
from jzch.serving._plan import Bound, Plan, Room, least_hashes, planned
from jzch.serving._shard import HostShard, Shard, TableChange

_SPREAD = slice(Layout.INIT_OFFSET, Layout.INIT_SCALE + 1)
_S = TypeVar("_S", bound=Shard)
# Takes the index of a table, some of its records, and 1 if it gained them or -1 if it lost them.
Note = Callable[[int, Words, int], None]


class TableSettings(NamedTuple):
    """One table's name, the seed that hashes its ids, and the initializer for unseen ids.

    Attributes:
        bound: The limit on the ids of the live table that it comes from, if that is known.
        inputs: The features that the live table's collection reads from it, if they are known.
        learned: The bytes of its learned vector in float32, if its `init` is learned.
    """

    name: str
    seed: int
    init: Init
    bound: Bound | None = None
    inputs: tuple[str, ...] = ()
    learned: bytes = b""

    @classmethod
    def of(cls, name: str, words: Words) -> "TableSettings":
        """Reads the settings from the table's words in `layout`."""
        init = Init(Distribution(words[Layout.INIT]), *words[_SPREAD].view(np.float32).tolist())
        seed = words[_format.SEED_WORDS].copy().view(np.uint64).item()
        learned = words[_format.LAYOUT_WORDS :].tobytes() if init._is_learned else b""
        return cls(name, seed, init, learned=learned)

    def words(self, features: int) -> Words:
        """The table's words in `layout`, with room for a learned vector of so many features."""
        words = np.zeros(_format.LAYOUT_WORDS + features, np.uint32)
        words[_format.LAYOUT_WORDS :] = (
            np.frombuffer(self.learned, np.uint32) if self.learned else 0
        )
        words[_format.SEED_WORDS].view(np.uint64)[:] = self.seed
        words[_SPREAD].view(np.float32)[:] = self.init._offset, self.init._scale
        words[Layout.INIT], words[Layout.NAME] = self.init._kind, tag_of(self.name)
        words[Layout.MAGIC] = _format.MAGIC
        return words

    def hashes(self, ids: Keys) -> Keys:
        return np.asarray(hash_ids(hash_key(np.array([self.seed], np.uint64)), ids))


class Stack(NamedTuple):
    """A frozen table, apart from its ids and its devices."""

    coding: Coding
    tables: tuple[TableSettings, ...]
    portable: bool

    def following(self, later: "Stack") -> "Stack":
        """Takes from a later version the settings that a delta can change."""
        pairs = zip(self.tables, later.tables, strict=True)
        tables = (old._replace(bound=new.bound, learned=new.learned) for old, new in pairs)
        return self._replace(tables=tuple(tables))


class Edits(NamedTuple):
    """The edits to one table: ids to remove, held or not, and records of new or changed ids."""

    removed: Keys
    records: Words


class FrozenShards(Generic[_S]):
    """This process's shards of a frozen table, which all have the same number of rows."""

    def __init__(self, stack: Stack, sharding: Any, shards: dict[int, _S], room: Room) -> None:
        self.stack, self._sharding, self._shards, self._room = stack, sharding, shards, room
        self._plan = next(iter(shards.values())).plan
        self._shard_count = self._plan.shards

    @classmethod
    def make(
        cls,
        stack: Stack,
        ids: Iterable[tuple[int, Keys]],
        records: Iterable[tuple[int, Words]],
        sharding: Sharding | None,
        room: Room = Room.NONE,
        after: "FrozenShards[Any] | None" = None,
    ) -> "FrozenShards[HostShard]":
        """Builds the shards by reading all of `ids`, and then all of `records`.

        Both yield pairs of a table index and a block.

        Args:
            room: How many spare rows to leave, so that later versions can have the same shapes.
            after: The previous version, whose shapes are kept if possible.
        """
        hashes = ((n, np.sort(stack.tables[n].hashes(block))) for n, block in ids)
        made, held = cls._laid_out(stack, hashes, sharding, room, after)
        for n, some in records:
            for number, own, order in made._routed(n, _records.ids_of(some)):
                shard = made._shards[number]
                rows = shard.starts[n] + np.searchsorted(held[number][n], own)
                put_rows(shard.records, rows, some.take(order, axis=0))
        return made

    @classmethod
    def empty(
        cls, stack: Stack, sorted_blocks: Iterable[tuple[int, Keys]], sharding: Sharding | None
    ) -> "FrozenShards[HostShard]":
        """Like `make`, but from sorted blocks of hashes. The caller fills in the records."""
        return cls._laid_out(stack, sorted_blocks, sharding, Room.NONE, None)[0]

    @staticmethod
    def _laid_out(
        stack: Stack,
        sorted_blocks: Iterable[tuple[int, Keys]],
        sharding: Sharding | None,
        room: Room,
        after: "FrozenShards[Any] | None",
    ) -> tuple["FrozenShards[HostShard]", dict[int, list[Keys]]]:
        """Returns shards without records, and for each shard the sorted hashes of each table."""
        count = _placement.devices_of(_on_mesh(sharding)).shards
        if isinstance(sharding, NamedSharding):
            sharding = NamedSharding(sharding.mesh, P(_mesh.leading_axes(sharding) or None))
        local = sorted({*_shards_on_devices(sharding, count).values()})
        blocks = {n: [[np.zeros(0, np.uint64)] for _ in stack.tables] for n in local}
        sizes = np.zeros((count, len(stack.tables)), np.int64)
        for table_index, hashes in sorted_blocks:
            for n, run in enumerate(_runs(hashes, count)):
                sizes[n, table_index] += run.stop - run.start
                if n in blocks:
                    blocks[n][table_index].append(hashes[run].copy())
        plan, shards = _planned(stack, sizes, room, after._plan if after else None), {}
        seeds = np.array([table.seed for table in stack.tables], np.uint64)
        held = {n: list(map(_distinct, blocks.pop(n))) for n in local}
        for n, own in held.items():
            shards[n] = HostShard.of(own, plan, seeds, after._shards.get(n) if after else None)
        return FrozenShards(stack, sharding, shards, room), held

    def runs(self) -> Iterator[tuple[_S, list[slice]]]:
        """Yields each shard, with a slice for each table that locates the shard's ids.

        The slices index all the stack's ids, sorted by table and then hash. This process must hold
        every shard.
        """
        sizes = np.diff([shard.starts for shard in self._shards.values()])
        ends = np.cumsum(sizes.T).reshape(-1, self._shard_count).T
        for n, shard in self._shards.items():
            yield shard, list(map(slice, ends[n] - sizes[n], ends[n]))

    def size(self, table_index: int) -> int:
        return sum(int(np.diff(shard.starts)[table_index]) for shard in self._shards.values())

    def records(self: "FrozenShards[HostShard]") -> Iterator[tuple[int, Words]]:
        """Yields all the records in blocks, each with the index of its table."""
        for shard in self._shards.values():
            for n, span in enumerate(itertools.pairwise(shard.starts)):
                yield from ((n, b) for b in _records.in_blocks(shard.records[slice(*span)]))

    def edited(self, edits: Sequence[Edits], later: Stack, note: Note) -> "FrozenShards[_S]":
        """Returns the next version. This process must hold every shard.

        Args:
            later: The settings of that version.
            note: Is called with each block of records that is removed or overwritten, and with each
                block that is written, as it is read back from the new version.
        """
        stack = self.stack.following(later)
        if stack == self.stack and not any(len(e.removed) or len(e.records) for e in edits):
            return self
        changes: dict[int, list[TableChange]] = {n: [] for n in self._shards}
        for table_index, (removed, records) in enumerate(edits):
            going, coming = (
                self._routed(table_index, ids) for ids in (removed, _records.ids_of(records))
            )
            for (n, gone, _), (_, hashes, order) in zip(going, coming, strict=True):
                shard = self._shards[n]
                change = shard.change(table_index, gone, hashes, records.take(order, 0))
                changes[n].append(change)
                lost = np.concatenate([change.gone, change.places[~change.new]])
                note(table_index, shard.take(lost), -1)
        deltas = {n: shard.delta(changes[n]) for n, shard in self._shards.items()}
        sizes = np.array([delta.sizes for delta in deltas.values()])
        plan = _planned(stack, sizes, self._room, self._plan)
        shards = {n: shard.changed(deltas[n], plan) for n, shard in self._shards.items()}
        for n, shard in shards.items():
            for table_index, rows in enumerate(deltas[n].targets):
                note(table_index, shard.take(rows), 1)
        return FrozenShards(stack, self._sharding, shards, self._room)

    def for_serving(self) -> "FrozenShards[Any]":
        """Moves the shards to their accelerators, if any. Later versions are then built there."""
        homes = _shards_on_devices(self._sharding, self._shard_count)
        if not any(map(_is_accelerator, homes)):
            return self
        moved = {
            n: DeviceShard.of(shard, [device for device in homes if homes[device] == n])
            for n, shard in self._shards.items()
        }
        return FrozenShards(self.stack, self._sharding, moved, self._room)

    def table(self, records: jax.Array | None = None) -> FrozenTable:
        """Returns the FrozenTable. On a CPU device, it shares the shards' host memory.

        If `records` is given, it is used in place of the shards' records, which need not be filled.
        """
        stack, sharding, shards = self.stack, self._sharding, self._shards
        homes = _shards_on_devices(sharding, self._shard_count)

        def placed(part: Callable[[int, Any], jax.Array]) -> jax.Array:
            parts = [part(n, device) for device, n in homes.items()]
            if _on_mesh(sharding) is None:
                return parts[0]
            shape = (self._shard_count, *parts[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, sharding, parts)

        names = tuple(table.name for table in stack.tables)
        axes = _placement.devices_of(_on_mesh(sharding)).axes
        spec = FrozenSpec(
            names, stack.coding, self._shard_count, axes, stack.portable, None
        ).as_stack
        with jax.set_mesh(None):
            if records is None:
                records = placed(lambda n, device: shards[n].records_on(device))
            index = placed(lambda n, device: shards[n].index_on(device))
            layout = placed(lambda n, device: jax.device_put(self._layout(n)[None], device))
        return FrozenTable(records, index, layout, spec)

    def _layout(self, shard: int) -> Words:
        firsts = self._plan.firsts
        features = max(len(table.learned) for table in self.stack.tables) // 4
        layout = np.stack([table.words(features) for table in self.stack.tables])
        layout[:, FrozenLayout.BUCKETS] = np.diff(firsts)
        layout[:, FrozenLayout.FIRST] = firsts[:-1]
        layout[:, FrozenLayout.SHARDS], layout[:, FrozenLayout.SHARD] = self._shard_count, shard
        layout[:, FrozenLayout.CODING] = self.stack.coding.word
        return layout

    def _routed(self, table_index: int, ids: Keys) -> Iterator[tuple[int, Keys, Any]]:
        """Yields each local shard, the sorted hashes of its `ids`, and their positions in `ids`."""
        hashes = self.stack.tables[table_index].hashes(ids)
        order = np.argsort(hashes)
        runs = _runs(hashes := hashes[order], self._shard_count)
        return ((shard, hashes[runs[shard]], order[runs[shard]]) for shard in self._shards)


def _on_mesh(sharding: Sharding | None) -> NamedSharding | None:
    return sharding if isinstance(sharding, NamedSharding) else None


def _shards_on_devices(sharding: Sharding | None, shards: int) -> dict[Any, int]:
    if sharding is None:
        return {None: 0}
    boxes: Any = sharding.addressable_devices_indices_map((shards,))
    return {device: box[0].start or 0 for device, box in boxes.items()}


def _is_accelerator(device: Any) -> bool:
    """None means the default device, which a user may have set to the name of a platform."""
    device = device or jax.default_device.value or jax.default_backend()
    return bool(getattr(device, "platform", device) != "cpu")


def _runs(hashes: Keys, shards: int) -> list[slice]:
    """Each shard's slice of a sorted array of hashes."""
    edges = [*np.searchsorted(hashes, least_hashes(shards)).tolist(), len(hashes)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _distinct(blocks: list[Keys]) -> Keys:
    hashes = np.concatenate(blocks)
    if (hashes[1:] <= hashes[:-1]).any():
        hashes.sort()
        if (hashes[1:] == hashes[:-1]).any():
            raise ValueError("A table has an id twice, so it is damaged.")
    return hashes


def _planned(stack: Stack, sizes: Numbers, room: Room, last: Plan | None) -> Plan:
    return planned(sizes, stack.coding.words, [table.bound for table in stack.tables], room, last)
