"""Searches for the placements that make a step cheapest.

The search takes one stack at a time. An *even share* is what each shard would get if memory, or
ids, were spread evenly. A candidate splits each table until no piece exceeds a given multiple of an
even share, and packs the pieces onto the shards. A table's *width* is the number of its shards. The
cost model judges each candidate, and the best one is refined table by table.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jzch._sharding._costs import Cost, Stack, stack_cost
from jzch._storage import _placement
from jzch._storage._placement import Devices

Placements = dict[str, str | range]

_PIECES = (math.inf, 2, 1.2, 1, 0.6, 0.3, 0.1)  # The limits to try for a piece, in even shares.
_REFINED = 6  # This many of the busiest tables are then tried at other widths.
_PROBE_BYTES = 128  # The bytes read to find an id's row, whatever the width of its vector.
_WORK_COST = 0.4  # The cost of a byte that is looked up and updated, relative to a byte of traffic.
# This multiplies the traffic of a stack whose exchange has a loop, because the host waits for the
# loop.
_LOOP_COST = 1.2
# The fullest and the busiest shard may have this many even shares without a penalty.
_EVEN_MEMORY, _EVEN_WORK = 1.25, 1.3


class Score(NamedTuple):
    """A plan's score. Scores compare as tuples, and lower is better."""

    excess: int  # The bytes beyond a device's memory.
    time: float  # A step's estimated time, in bytes of traffic.
    allocated: int


def score(stacks: Sequence[Stack], costs: Sequence[Cost], memory: int | None) -> Score:
    """Scores a plan by its traffic and its busiest device's work, with a penalty for imbalance."""
    allocated = sum(cost.allocated for cost in costs)
    used = np.mean(sum(table.bytes_by_shard for cost in costs for table in cost.tables.values()))
    work = _work(stacks, costs)
    traffic = sum(cost.traffic * (_LOOP_COST if cost.rounds else 1) for cost in costs)
    time = float(traffic + _WORK_COST * work.max())
    fullest, busiest = float(allocated / used), float(work.max() / (work.mean() or 1))
    time *= fullest**0.1  # Among plans that are nearly as fast, this favours the smallest.
    time *= max(1, fullest / _EVEN_MEMORY) ** 2 * max(1, busiest / _EVEN_WORK)
    return Score(max(0, allocated - (memory or allocated)), time, allocated)


def best_stacks(
    stacks: Sequence[Stack], devices: Devices, movable: Container[str], memory: int | None
) -> list[Stack]:
    """Returns the stacks with their `movable` tables placed. They score no worse than before."""
    stacks = list(stacks)
    costs = [stack_cost(stack, devices) for stack in stacks]

    def score_with(i: int, cost: Cost) -> Score:
        return score(stacks, [*costs[:i], cost, *costs[i + 1 :]], memory)

    for i in sorted(range(len(stacks)), key=lambda i: -costs[i].traffic):
        elsewhere = _work(stacks, costs) - _work([stacks[i]], [costs[i]])
        judge = functools.partial(score_with, i)
        best = _Search(stacks[i], costs[i], devices, movable, elsewhere, judge).best()
        if best and best.score < judge(costs[i]):
            stacks[i], costs[i] = best.stack, best.cost
    return stacks


def _work(stacks: Sequence[Stack], costs: Sequence[Cost]) -> np.ndarray[Any, Any]:
    """Returns the bytes that each shard looks up."""
    pairs = zip(stacks, costs, strict=True)
    return np.asarray(sum(cost.ids * _id_bytes(stack) for stack, cost in pairs))


def _id_bytes(stack: Stack) -> int:
    return _PROBE_BYTES + stack.config.features * np.dtype(stack.config.dtype).itemsize


def _widths(devices: Devices) -> list[int]:
    """Returns the widths to try, from 1 through the devices of a host to all the shards.

    Each width divides the next, so aligned ranges of shards nest.
    """
    widths = [1]
    for goal in (devices.per_host or 1, devices.shards):
        while (rest := goal // widths[-1]) > 1:
            widths.append(widths[-1] * next(n for n in range(2, rest + 1) if rest % n == 0))
    return widths


class _Demand(NamedTuple):
    """What a table asks of its shards."""

    segments: int
    work: float
    slots: int  # The slots that it needs on each of its shards.


class _Candidate(NamedTuple):
    score: Score
    widths: dict[str, int]
    stack: Stack
    cost: Cost


def _best(candidates: Iterable[_Candidate | None]) -> _Candidate | None:
    return min(filter(None, candidates), key=lambda each: each.score, default=None)


class _Search:
    """A search for one stack's placements.

    `elsewhere` is each shard's work for the other stacks.
    """

    def __init__(
        self,
        stack: Stack,
        cost: Cost,
        devices: Devices,
        movable: Container[str],
        elsewhere: np.ndarray[Any, Any],
        judge: Callable[[Cost], Score],
    ) -> None:
        self._stack, self._cost, self._devices, self._elsewhere = stack, cost, devices, elsewhere
        self._movable = [name for name in stack.tables if name in movable]
        self._widths, self._judge = _widths(devices), judge
        poolable = {name for name, shape in stack.features.items() if not shape.sequence}
        ids = collections.Counter[str]()
        for shape in stack.features.values():
            ids[shape.table] += shape.entries // devices.replicas
        self._if_pooled = self._demands(ids, poolable)

    def best(self) -> _Candidate | None:
        pairs = itertools.product(_PIECES, repeat=2)
        splits = dict.fromkeys(tuple(self._split(*pair).items()) for pair in pairs)
        best = _best(self._candidate(dict(split)) for split in splits)
        for name in sorted(self._movable, key=lambda name: -self._if_pooled[name].work)[:_REFINED]:
            if best is not None:
                at = self._widths.index(best.widths[name])
                near = [n for i, n in enumerate(self._widths) if 0 < abs(i - at) <= 2]
                best = _best([best, *(self._candidate(best.widths | {name: n}) for n in near)])
        return best

    def _candidate(self, widths: dict[str, int]) -> _Candidate | None:
        if (first := self._tried(widths, self._if_pooled)) is None:
            return None
        features, pooled = self._stack.features, first.cost.pooled
        if not (looped := {features[name].table for name in features.keys() - pooled}):
            return first
        # A loop takes the fewest rounds if its tables are on as many shards as can be.
        wider = {name: self._narrowest(name, math.inf) for name in widths if name in looped}
        ids = {name: table.ids for name, table in first.cost.tables.items()}
        return _best([first, self._tried(widths | wider, self._demands(ids, pooled))])

    def _demands(self, ids: Mapping[str, int], pooled: Container[str]) -> dict[str, _Demand]:
        features, size = self._stack.features, _id_bytes(self._stack)
        slots = collections.Counter(f.table for name, f in features.items() if name in pooled)
        return {
            name: _Demand(int(table.segments.sum()), ids[name] * size, slots[name])
            for name, table in self._cost.tables.items()
        }

    def _split(self, memory: float, work: float) -> dict[str, int]:
        """Returns the widths at which no piece exceeds `memory` or `work`, both in even shares."""
        even = _Demand._make(np.sum([*self._if_pooled.values()], axis=0) / self._devices.shards)

        def pieces(own: _Demand) -> float:
            return max(own.segments / even.segments / memory, own.work / (even.work or 1) / work)

        return {n: self._narrowest(n, pieces(self._if_pooled[n])) for n in self._movable}

    def _narrowest(self, table: str, pieces: float) -> int:
        enough = min(pieces, self._if_pooled[table].segments, self._devices.shards)
        return next(width for width in self._widths if width >= enough)

    def _tried(self, widths: dict[str, int], demands: Mapping[str, _Demand]) -> _Candidate | None:
        tables = dict(self._stack.tables)
        for name, placement in self._packed(widths, demands).items():
            tables[name] = dataclasses.replace(tables[name], placement=placement)
        stack = self._stack._replace(tables=tables)
        try:
            cost = stack_cost(stack, self._devices)
        except ValueError:  # A device would have more rows than it can hold.
            return None
        return _Candidate(self._judge(cost), widths, stack, cost)

    def _packed(self, widths: Mapping[str, int], demands: Mapping[str, _Demand]) -> Placements:
        """Places each table where it adds least to the squared loads, widest and heaviest first.

        The loads are memory and work, of the shard and of its host. Before the loads count, a table
        avoids shards that it would take past an even share of the slots.
        """
        shards, per_host = self._devices.shards, self._devices.per_host or 1
        totals = np.sum([each[:2] for each in demands.values()], axis=0, dtype=float)
        totals[1] = totals[1] + self._elsewhere.sum() or 1
        sizes = {name: np.array(each[:2]) / totals for name, each in demands.items()}
        loads, slots = np.zeros((2, shards)), np.zeros(shards, np.int64)
        loads[1] = self._elsewhere / totals[1]
        for name, table in self._cost.tables.items():
            if name not in widths:
                loads += np.outer(sizes[name], table.segments / demands[name].segments)
                slots += (table.segments > 0) * demands[name].slots
        even_slots = -(-(slots.sum() + sum(demands[n].slots * widths[n] for n in widths)) // shards)

        placements: Placements = {}
        for name in sorted(widths, key=lambda name: (-widths[name], -sizes[name].max())):
            width, (segments, _, own_slots) = widths[name], demands[name]
            run = _placement.run_of(segments, width)
            parts = np.bincount(np.arange(segments) // run, minlength=width) / segments
            load = sizes[name] @ loads
            load += load.reshape(-1, per_host).mean(axis=1).repeat(per_host)
            extra = np.maximum(slots.reshape(-1, width).max(axis=1) + own_slots - even_slots, 0)
            # The loads are rounded, so that ties go the same way on every machine.
            added = np.round(load.reshape(-1, width) @ parts * shards**2, 9)
            start = width * int(np.lexsort((added, extra * own_slots))[0])
            loads[:, start : start + width] += np.outer(sizes[name], parts)
            slots[start : start + width] += (parts > 0) * own_slots
            placements[name] = "row_wise" if width == shards else range(start, start + width)
        return placements
