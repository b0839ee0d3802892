"""The bookkeeping of a write: which rows are given out, which are taken back, what is counted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._backend.jax import _index
from jzch._backend.jax._blocks import BlockSizes, at, get, largest, once, together
from jzch._backend.jax._hash import GOLDEN, U64, mix64, scale, u32
from jzch._base import _clock, _format
from jzch._base._contract import Control, TableArrays
from jzch._base._format import Fault, Head, Link, Operation, Removal
from jzch._base._rules import PerRow, Rule


class Bookkeeping:
    """The heads of all the segments, as a column for each word. Tracing a write mutates it."""

    def __init__(self, arrays: TableArrays) -> None:
        self._columns, self.rows = list(arrays.heads.T), arrays.slots.shape[1]
        self._rows_for_ids = self.rows - _format.learns(arrays.layout[0]).astype(u32)

    def __getitem__(self, word: int) -> jax.Array:
        return self._columns[word]

    def __setitem__(self, word: int, column: jax.Array) -> None:
        self._columns[word] = column

    def heads(self) -> jax.Array:
        # On the CPU, XLA joins up to eight columns in one kernel, and more in a kernel for each.
        eights = [jnp.stack(self._columns[i : i + 8]) for i in range(0, len(self._columns), 8)]
        return jnp.concatenate(once(eights)).T

    def set_if(self, condition: jax.Array, word: Head, value: Any) -> None:
        self[word] = jnp.where(condition, value, self[word])

    def counter(self, name: str) -> U64:
        word = _counter_word(name)
        return U64(self[word], self[word + 1])

    def count(self, name: str, more: jax.Array) -> None:
        total, word = self.counter(name) + U64(more, u32(0)), _counter_word(name)
        self[word], self[word + 1] = total.low, total.high

    @property
    def room(self) -> jax.Array:
        """The number of rows that each segment can give out without evicting."""
        return self._rows_for_ids - self[Head.USED] + self[Head.VACANT]

    @property
    def is_cache(self) -> jax.Array:
        return self[Head.TIER] != 0

    @property
    def faults(self) -> jax.Array:
        return self[Head.FAULT] & ~_format.UNFETCHED_ID

    def record_fault(self, fault: jax.Array) -> None:
        """Records a nonzero fault in every head that has no fault yet."""
        self.set_if((fault != 0) & (self.faults == 0), Head.FAULT, fault)

    def first_undated(self, now: jax.Array) -> jax.Array:
        return _clock.first_undated(self[Head.CLOCK], self[Head.TICKS_FROM], now)

    def set_callers_time(self, due: jax.Array, time: jax.Array) -> None:
        self.set_if(due, Head.CLOCK, time)
        self.set_if(due, Head.TICKS_FROM, jnp.minimum(time, u32(_format.MAX_TIME - 1)) + 1)

    def takes_callers_time(self, control: Control) -> Any:
        """Whether each segment uses the time that the caller gave.

        A cache with undated rows keeps counting ticks instead, because most of those rows are in
        the store and cannot be restamped.
        """
        if control.now is None:
            return False
        return ~self.is_cache | (self.first_undated(control.now.value) == 0)

    def now(self, operation: Operation, control: Control) -> jax.Array:
        """Returns the time of this write. A time that the caller gave may be behind the clock."""
        clock, ticks = self[Head.CLOCK], operation not in (Operation.ERASE, Operation.PUT)
        own = clock + (ticks & (clock != u32(_format.MAX_TIME)))
        if control.now is None:
            return own
        return jnp.where(self.takes_callers_time(control), control.now.value, own)

    def fault(
        self,
        operation: Operation,
        rule: Rule | PerRow | None,
        control: Control,
        links: Any,
        magic_ok: Any,
    ) -> jax.Array:
        """Returns the `Fault` for which the write must be refused, or 0."""
        position = self[Head.POSITION]
        sound = (self[Head.FORMAT] == _format.FORMAT) & (self[Head.USED] <= self._rows_for_ids)
        sound &= (self[Head.VACANT] <= self[Head.USED]) & magic_ok
        sound &= position == position[0] + jnp.arange(len(position), dtype=u32)
        reasons: list[tuple[Any, Any]] = [(~sound, Fault.CORRUPT), (self.faults != 0, self.faults)]
        if operation == Operation.ERASE:
            reasons += [(self.is_cache & (control.removal == u32(Removal.PRUNE)), Fault.ONLY_CACHE)]
        reasons += [(control.fault != 0, control.fault)]
        if rule is not None:
            linked = links[:, Link.VERSION] == self[Head.VERSION]
            linked &= links[:, Link.LINEAGE] == self[Head.LINEAGE]
            lost = control.step + u32(operation.only_trains) <= links[:, Link.STEP]
            lost |= control.step >= u32(2**31)
            reasons += [
                (links[:, Link.RULE] != u32(rule.number), Fault.WRONG_RULE),
                (~linked, Fault.WRONG_STATE),
                (lost, Fault.LOST_COUNT),
                (~((control.rate >= 0) & (control.rate < np.inf)), Fault.BAD_RATE),
            ]
        if isinstance(rule, Rule) and rule.fault is not None:
            fault = rule.fault(rule.decode(control))
            reasons += [(fault != 0, fault)]
        faults = jnp.zeros_like(position)
        for applies, fault in reversed(reasons):
            faults = jnp.where(applies, jnp.uint32(fault), faults)
        return largest(faults)

    def draw_quota(self, due: jax.Array) -> None:
        """Decides which new ids get the available rows, after eviction has freed what it can.

        The winners are a run of the new ids in order of hash, which wraps around. Its start changes
        at each write, so that no id is shut out forever by its hash.
        """
        wanted = self[Head.WANTED]
        quota = jnp.minimum(wanted, self.room)
        draw = mix64(U64(self[Head.CLOCK], self[Head.VERSION]) + GOLDEN).low
        quota, turn = together((quota, jnp.where(quota < wanted, scale(draw, wanted), 0)))
        self.set_if(due, Head.QUOTA, quota)
        self.set_if(due, Head.TURN, turn)

    def allocator(self) -> "RowAllocator":
        words = (Head.WANTED, Head.QUOTA, Head.TURN, Head.VACANT, Head.USED)
        return RowAllocator(self.room, *(self[word] for word in words))

    def place(self, unseen: jax.Array) -> jax.Array:
        """Allocates rows for each segment's `unseen` new ids, and returns how many got one."""
        placed = self.allocator().granted(unseen)
        placed, reused = together((placed, jnp.minimum(placed, self[Head.VACANT])))
        self[Head.TURN] += unseen
        self[Head.VACANT] -= reused
        self[Head.USED] += placed - reused
        return placed

    def advance_clock(self, due: jax.Array, now: jax.Array, control: Control) -> None:
        latest = jnp.maximum(self[Head.CLOCK], now)
        takes_callers_time = self.takes_callers_time(control)
        self.set_if(due & (self[Head.CLOCK] == 0) & (latest != 0), Head.TICKS_FROM, 1)
        self.set_callers_time(due & takes_callers_time, latest)
        self.set_if(due, Head.CLOCK, latest)

    def finish(self, due: jax.Array) -> None:
        for word in (Head.WANTED, Head.PINNED, Head.QUOTA, Head.TURN):
            self.set_if(due, word, 0)

    def link(self, due: jax.Array, links: jax.Array, rule: int, step: jax.Array) -> jax.Array:
        """Ends an update, and returns the optimizer state's links, which match the new heads."""
        self[Head.VERSION] += due
        self[Head.OPTIMIZERS] += due & self.is_cache & (links[:, Link.STEP] == 0)
        digest = mix64(self.counter("hits") + U64(self[Head.LINEAGE], u32(0)))
        self.set_if(due, Head.LINEAGE, mix64(digest + self.counter("misses")).low)
        self[Head.VERSION], self[Head.LINEAGE] = together((self[Head.VERSION], self[Head.LINEAGE]))
        new = jnp.broadcast_arrays(self[Head.VERSION], self[Head.LINEAGE], u32(rule), step)
        return jnp.where(due, jnp.stack(new, axis=1), links)


class RowAllocator(NamedTuple):
    """The words of a head that decide which new ids get which rows."""

    room: jax.Array
    wanted: jax.Array
    quota: jax.Array
    turn: jax.Array
    vacant: jax.Array
    used: jax.Array

    def granted(self, count: jax.Array) -> jax.Array:
        """How many of the next `count` new ids get a row."""

        def before(place: jax.Array) -> jax.Array:
            again = self.quota + jnp.minimum(place - self.wanted, self.quota)
            return jnp.where(place <= self.wanted, jnp.minimum(place, self.quota), again)

        return jnp.minimum(before(self.turn + count) - before(self.turn), self.room)

    def row(self, free: jax.Array, segment: jax.Array, rank: jax.Array) -> jax.Array:
        """The row of the new id of this rank in its segment, or -1."""
        turn = self.granted(rank)
        reused = get(free, segment, (self.vacant - 1 - turn).astype(np.int32))
        row = jnp.where(turn < self.vacant, reused, self.used + (turn - self.vacant))
        row = jnp.minimum(row, free.shape[1] - 1).astype(np.int32)
        return jnp.where(self.granted(rank + 1) > turn, row, -1)


class IndexArrays(NamedTuple):
    """The arrays that change when a row is freed."""

    slots: jax.Array
    index: jax.Array  # type: ignore[assignment]
    free: jax.Array

    @classmethod
    def of(cls, arrays: TableArrays) -> "IndexArrays":
        return cls(arrays.slots, arrays.index, arrays.free)

    def forget(
        self, segment: jax.Array, row: jax.Array, hashes: U64, live: jax.Array, sizes: BlockSizes
    ) -> "IndexArrays":
        """Removes held rows from the slots and index. The caller puts them on the free stack."""
        return self._replace(
            slots=at(self.slots, live, segment, row).set(u32(0)),
            index=_index.erase(self.index, segment, hashes, row, live, sizes),
        )


def _counter_word(name: str) -> int:
    return _format.COUNTER_WORDS.start + 2 * _format.COUNTERS.index(name)
