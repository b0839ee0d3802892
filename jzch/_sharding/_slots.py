"""Chooses the features that are pooled at their tables' shards, and lays out their buffers.

Every device runs one program, so each shard gets a buffer of one shape. The buffer has *slots*,
each with room for one feature's ids and for a vector for each of its bags. Features whose tables
lie on different shards share a slot.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

ID_WORDS = 3  # An id is sent as its two halves and its table's index.
# A table on at most this many shards pools even bags of one id, unless it covers more than half of
# the mesh.
_FEW_SHARDS = 4
_SMALL_MESH = 8  # Up to this many shards, a nearly empty slot costs less than a loop would.


class Load(NamedTuple):
    """What each device asks of a table for one feature.

    Attributes:
        shards: The shards that hold the table.
        ids: The number of entries in all the device's bags, including padding.
    """

    shards: range
    bags: int
    ids: int
    jagged: bool

    @classmethod
    def of(cls, shards: range, devices: int, bags: int, entries: int, jagged: bool) -> "Load":
        """Returns a device's load, given the feature's `bags` and `entries` over all devices."""
        own = -(-bags // devices)
        return cls(shards, own, -(-entries // devices) if jagged else own * entries // bags, jagged)


class Slot(NamedTuple):
    """The numbers of the features that share a slot, and their tables' shards, sorted by shard."""

    features: tuple[int, ...]
    shards: tuple[range, ...]
    ids: int  # The entries that it has room for.
    jagged: bool


class Block(NamedTuple):
    """The slots of a stack's features that have the same number of `bags` on each device."""

    bags: int
    slots: tuple[Slot, ...]

    @property
    def features(self) -> list[int]:
        return [feature for slot in self.slots for feature in slot.features]

    @property
    def jagged(self) -> bool:
        return any(slot.jagged for slot in self.slots)

    @property
    def ids(self) -> int:
        """The number of ids that a device sends to each shard."""
        return sum(slot.ids for slot in self.slots)


def is_sequence(shape: tuple[int, ...], entries: int) -> bool:
    """Whether a feature with results of this shape has several unpooled ids for each example.

    Such a feature is never pooled at its shards, since each shard would need room for all its
    vectors.
    """
    return len(shape) > 1 and entries == math.prod(shape)


def assign(loads: Mapping[int, Load], shards: int, width: int) -> tuple[Block, ...]:
    """Returns the blocks of a stack's pooled features. The other features get a vector per id."""
    by_bags: dict[int, dict[int, Load]] = collections.defaultdict(dict)
    for feature, load in loads.items():
        if _gains_by_pooling(load, shards):
            by_bags[load.bags][feature] = load
    blocks = []
    for bags, own in by_bags.items():
        if groups := _worth_sending(_share_slots(own), own, shards, width):
            blocks.append(Block(bags, tuple(_slot(group, own) for group in groups)))
    return tuple(blocks)


def _slot(features: Sequence[int], loads: Mapping[int, Load]) -> Slot:
    features = sorted(features, key=lambda feature: loads[feature].shards.start)
    shards, _, ids, jagged = zip(*(loads[feature] for feature in features), strict=True)
    return Slot(tuple(features), shards, max(ids), any(jagged))


def _gains_by_pooling(load: Load, shards: int) -> bool:
    """Whether a feature should be pooled at its shards.

    A pooled bag costs a vector from each of its table's shards. Otherwise it costs a vector for
    each id.
    """
    few = max(1, min(_FEW_SHARDS, shards // 2))
    return len(load.shards) <= few or load.ids >= len(load.shards) * load.bags


def _share_slots(loads: Mapping[int, Load]) -> list[list[int]]:
    """Groups features into slots. Each takes the first slot in which its shards are free.

    Tables on many shards go first, so that no gap is left. Features with more ids go next, so that
    features of similar size share a slot.
    """
    groups: list[list[int]] = []
    taken: list[set[int]] = []
    for feature in sorted(loads, key=lambda f: (-len(loads[f].shards), -loads[f].ids, f)):
        own = loads[feature].shards
        free = next((i for i, used in enumerate(taken) if used.isdisjoint(own)), len(taken))
        if free == len(taken):
            groups.append([])
            taken.append(set())
        groups[free].append(feature)
        taken[free].update(own)
    return groups


def _worth_sending(
    groups: Sequence[list[int]], loads: Mapping[int, Load], shards: int, width: int
) -> Sequence[list[int]]:
    """Returns the groups that are worth a slot.

    A slot's ids and vectors are sent for every shard, however few shards have a feature in it.
    """

    def saving(group: Sequence[int]) -> int:
        """Returns the words of traffic that pooling saves in a lookup and an update."""
        ids = [loads[feature].ids for feature in group]
        pooled = shards * (ID_WORDS * max(ids) + 2 * width * loads[group[0]].bags)
        return 2 * (ID_WORDS + width) * sum(ids) - pooled

    if shards <= _SMALL_MESH or sum(map(saving, groups)) >= 0:
        return groups
    return [group for group in groups if saving(group) >= 0]
