"""A write: mark the held ids, evict, apply, count the waiting ids, and advance the clock."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._backend.jax import _admission, _eviction, _groups, _index
from jzch._backend.jax._blocks import (
    Pace,
    Packed,
    Spots,
    at,
    for_each,
    get,
    largest,
    once,
    read,
    running_sum,
    zero_after,
)
from jzch._backend.jax._hash import u32
from jzch._backend.jax._ledger import Bookkeeping, Ledger
from jzch._backend.jax._touches import count_after_insert, count_after_update
from jzch._backend.jax._updates import update_rows
from jzch._backend.jax._vectors import initial, rounded, writable
from jzch._base import _format, _moves
from jzch._base._contract import Held, Write, owners_of
from jzch._base._format import (
    FRESH,
    HELD,
    PINNED,
    UNFETCHED_ID,
    Entrance,
    Fault,
    Head,
    Operation,
    Phase,
    Policy,
    Removal,
    Slot,
    is_sealed,
)
from jzch._base._rules import Rule


class _Census(NamedTuple):
    """How many distinct ids of each kind each segment has. The `blank` are among the `held`."""

    held: jax.Array
    blank: jax.Array
    unseen: jax.Array
    waiting: jax.Array
    unfetched: jax.Array


class Writer:
    """One call, whose methods change `arrays`, `state` and `ledger` as they are traced.

    Which phases run is traced too. One that does not run has no ids, and its loops take no turn.
    """

    def __init__(
        self, write: Write, after: Sequence[jax.Array], operation: Operation, pace: Pace
    ) -> None:
        held, part, control = write.held, write.part, write.control
        assert part is not None
        self.arrays = held.arrays._replace(weights=writable(held.arrays.weights, pace))
        self.state, self.dtype = held.state, held.arrays.weights.dtype
        self.part, self.control, self.operation, self.rule = part, control, operation, write.rule
        self.policies, self.pace = write.policies, pace
        self.ledger = ledger = Ledger(self.arrays.heads, self.arrays.slots.shape[1])
        self.now = ledger.now(operation, control)

        members = self.arrays.layout[0]
        own = get(members, control.member)[None]
        self.moves_clock = _format.has_segments(own, ledger[Head.POSITION])[:, 0]
        self.moves_clock |= control.member >= len(members)

        sealed = is_sealed(self.arrays.layout[0])
        fault = ledger.fault(operation, self.rule, control, self.state.links, sealed)
        self.phases = jnp.where(fault == 0, control.phases, 0)
        ledger.record_fault(fault)

        # Every change follows from this zero, and so comes after the reads behind the tokens.
        zero = sum(zero_after(token).astype(np.int32) for token in after)
        if control.now is not None:
            self._date_rows(zero)
        width = self.arrays.features if operation.applies_rule else 0
        batch = _groups.in_bags(part.batch, _groups.whole_values(part.values, width))
        batch = batch._replace(members=jnp.where(fault == 0, batch.members + zero, -1))
        self.groups = _groups.group(
            self.arrays.layout[0], ledger[Head.POSITION][0], len(self.arrays.heads), batch, pace
        )
        self.ids = self.groups.ids
        hints = None if part.hints is None else get(part.hints, self.groups.last)
        self.found = _index.find(self.arrays, self.ids, pace, hints, write.trusts_hints)
        self._classify()

    def run(self) -> Held:
        ledger, finishes = self.ledger, self._runs(Phase.FINISH)
        if self.operation == Operation.ERASE:
            ledger.draw_quota(self._runs(Phase.EVICT))
            self._remove()
        elif self.operation.only_trains:
            self._train()
        elif self.operation != Operation.AUDIT:
            self._make_room()
            self._apply()
        ledger.advance_clock(finishes & self.moves_clock, self.now, self.control)
        ledger.finish(finishes)
        if self.rule is not None:
            links = ledger.tie(finishes, self.state.links, self.rule.number, self.control.step)
            self.state = self.state._replace(links=links)
        unfetched = self._runs(Phase.AUDIT) & (largest(ledger[Head.FAULT]) >= UNFETCHED_ID)
        ledger.record_fault(unfetched * u32(Fault.NOT_FETCHED))
        return Held(
            self.arrays._replace(
                weights=self.arrays.weights.view(self.dtype), heads=ledger.heads()
            ),
            self.state,
        )

    def _date_rows(self, zero: Any) -> None:
        """Gives the caller's time to the rows that were stamped with ticks."""
        ledger = self.ledger
        first = ledger.first_undated(self.now)
        due = self._runs(Phase.MARK) & ~ledger.is_cache & (first != 0) & (zero == 0)
        due &= self.moves_clock
        time = jnp.maximum(self.now, first - 1)

        def stamp(slots: jax.Array, spots: Spots) -> jax.Array:
            own_first, own_time = spots.of((first[:, None], time[:, None]))
            column = (spots.places, slice(None), int(Slot.STAMP))
            stamps = read(slots, *column)
            stamps = jnp.where(stamps >= own_first, own_time, stamps)
            return at(slots, spots.live, *column).set(stamps)

        slots = for_each(
            due, max(1, self.pace.numbers // ledger.rows), stamp, self.arrays.slots, self.pace
        )
        self.arrays = self.arrays._replace(slots=slots)
        ledger.set_callers_time(due, time)

    def _classify(self) -> None:
        """Settles what the write makes of each id.

        In a cache every id must have been fetched, and a new one has a blank row that waits for it.
        """
        ids, found, operation = self.ids, self.found, self.operation
        spills = (operation == Operation.ERASE) & (self.control.removal == u32(Removal.SPILL))
        self.needs_fetch = self.ledger.is_cache & (operation != Operation.PUT) & ~spills
        present, cached = ids.segment >= 0, get(self.needs_fetch, ids.segment)
        has_row = (found.score >= HELD) | (found.row >= 0) & ~cached
        unfetched = present & cached & (found.row < 0)
        asks = present & ~has_row & ~unfetched & (operation != Operation.ERASE)
        if operation.only_trains:
            asks = jnp.zeros_like(asks)
        elif operation.is_update:
            step, sketch = self.control.step, self.arrays.sketch
            asks = _admission.admits(sketch, ids, asks, step, self.policies, self.pace)
        self.blank, self.unseen = once((asks & cached, asks & ~cached))
        self.held, self.waiting = once((has_row | self.blank, present & ~has_row & ~asks))
        kinds = jnp.stack([self.held, self.blank, self.unseen, self.waiting, unfetched], axis=1)
        empty = jnp.zeros((len(self.arrays.heads), kinds.shape[1]), u32)
        self.tally = _Census(*at(empty, present, ids.segment).add(kinds.astype(u32)).T)
        self.ledger[Head.FAULT] |= (self.tally.unfetched > 0) * UNFETCHED_ID

    def _make_room(self) -> None:
        ledger, marks = self.ledger, self._runs(Phase.MARK)
        ledger[Head.PINNED] += marks * self.tally.held
        ledger[Head.WANTED] += marks * self.tally.unseen
        if self.policies.eviction != Policy.KEEP:
            # If more rounds are to come, it is not yet known whether any row must go.
            pins = marks & (~self._runs(Phase.EVICT) | (ledger[Head.WANTED] > ledger.room))
            place = (self.ids.segment, self.found.row, int(Slot.SCORE))
            pinned = self.held & get(pins, self.ids.segment)
            slots = at(self.arrays.slots, pinned, *place).set(self.found.score | PINNED)
            self.arrays = _eviction.evict(
                self.arrays._replace(slots=slots),
                ledger,
                self._runs(Phase.EVICT),
                self.now,
                self.policies,
                self.pace,
            )
        ledger.draw_quota(self._runs(Phase.EVICT))

    def _apply(self) -> None:
        ledger, applies = self.ledger, self._runs(Phase.APPLY)
        rows = self._give_rows(applies & self.unseen, jnp.where(self.held, self.found.row, -1))
        self._act(once(jnp.where(applies, rows, -1)))

        held, blank, unseen, waiting, _ = (applies * count for count in self.tally)
        placed = ledger.place(unseen)
        ledger.count("inserted", placed + blank)
        ledger.count("dropped", unseen - placed)
        if self.operation.is_update:
            ledger.count("hits", held - blank)
            ledger.count("misses", unseen + waiting + blank)
            ledger.count("waiting", waiting)
        if self.operation.is_update and self.policies.admission == Entrance.AFTER:
            ledger[Head.SIGHTINGS] += waiting + unseen - placed
            without = self._runs(Phase.COUNT) & (self.ids.segment >= 0) & (rows < 0)
            sketch = _admission.count(self.arrays.sketch, self.ids, without, self.pace)
            sketch = _admission.fade(
                sketch, ledger, self._runs(Phase.FINISH), self.policies, self.pace
            )
            self.arrays = self.arrays._replace(sketch=sketch)

    def _train(self) -> None:
        _, stamp, score = self.found
        rows = once(jnp.where(self._runs(Phase.APPLY) & self.held, self.found.row, -1))
        self._update(rows, score & FRESH != 0)
        self._set_slots(rows >= 0, rows, stamp, score & ~FRESH)

    def _give_rows(self, new: jax.Array, rows: jax.Array) -> jax.Array:
        """Enters the new ids that win a row in the index. Returns every id's row."""
        ranks, lottery = self._ranks(self.tally.unseen), Packed(self.ledger.lottery())

        def give(carry: tuple[jax.Array, jax.Array], spots: Spots) -> tuple[jax.Array, jax.Array]:
            index, rows = carry
            ids = spots.of(self.ids)
            row = once(lottery[ids.segment].row(self.arrays.free, ids.segment, ranks(spots)))
            index = _index.add(
                index, ids.segment, ids.hash, row, spots.live & (row >= 0), self.pace
            )
            return index, spots.store(rows, row)

        index, rows = for_each(new, self.pace.ids, give, (self.arrays.index, rows), self.pace)
        self.arrays = self.arrays._replace(index=index)
        return rows

    def _act(self, rows: jax.Array) -> None:
        score = jnp.where(self.unseen, HELD | FRESH, self.found.score)
        if self.operation == Operation.PUT:
            stamp, score = self._put(rows)
        else:
            now = get(self.now, self.ids.segment)
            slot = (self.policies, self.found.stamp, score, now)
            stamp, fresh = jnp.maximum(self.found.stamp, now), score & FRESH
            if self.operation.is_update:
                self._update(rows, fresh != 0)
                score = HELD | count_after_update(*slot, self.control.step)
            else:
                self._store(rows)
                score = HELD | fresh | count_after_insert(*slot)
        self._set_slots(rows >= 0, rows, stamp, score)

    def _update(self, rows: jax.Array, fresh: jax.Array) -> None:
        """Starts the rows that need it. Some operations then leave the rule to the caller."""
        arrays, ids, state = self.arrays, self.ids, self.state.rows
        width, size = arrays.features, self.pace.rows(2 * arrays.features)

        def start(weights: jax.Array, spots: Spots) -> jax.Array:
            own, row = spots.of((ids, rows))
            vectors = initial(arrays.layout[0], own.member, own.hash, width, weights.dtype)
            return _put_rows(weights, spots, own.segment, row, vectors)

        def clear(state: jax.Array, spots: Spots) -> jax.Array:
            segment, row = spots.of((ids.segment, rows))
            zeros = jnp.zeros((len(row), state.shape[-1]), u32)
            return _put_rows(state, spots, segment, row, zeros)

        weights = arrays.weights
        if not self.operation.only_trains:
            # With blocks of a lookup's size, the CPU compiles their common kernels once.
            few = self.pace.new_rows(width) if self.pace.on_cpu else size
            new = (rows >= 0) & (self.unseen | self.blank)
            weights = for_each(new, few, start, weights, self.pace)
        rule = self.rule if isinstance(self.rule, Rule) and self.operation.applies_rule else None
        if state is not None and rule is None:
            state = for_each((rows >= 0) & fresh, size, clear, state, self.pace)
        held = Held(arrays._replace(weights=weights), self.state._replace(rows=state))
        if rule is not None:
            sums = _groups.sums_of(self.groups, self.part.batch, self.part.values, width, self.pace)
            operands = (self.control, ids.segment, rows, ids.hash, sums, self.pace)
            held = update_rows(held, rule, *operands, fresh=fresh)
        self.arrays, self.state = held

    def _store(self, rows: jax.Array) -> None:
        """Gives each row its id's last value: a vector, or a record that starts with one."""
        width, bags = self.arrays.features, self._last_bags()

        def store(
            carry: tuple[jax.Array, jax.Array | None], spots: Spots
        ) -> tuple[jax.Array, jax.Array | None]:
            weights, state = carry
            segment, row, bag = spots.of((self.ids.segment, rows, bags))
            values = get(self.part.values.view(u32), bag)
            if state is not None:
                words = values[:, width + _format.SCORE_BYTES // 4 :]
                state = _put_rows(state, spots, segment, row, words)
            vectors = rounded(values[:, :width].view(jnp.float32), weights.dtype)
            return _put_rows(weights, spots, segment, row, vectors), state

        size, start = (
            self.pace.rows(self.part.values.shape[1]),
            (self.arrays.weights, self.state.rows),
        )
        weights, state = for_each(rows >= 0, size, store, start, self.pace)
        self.arrays = self.arrays._replace(weights=weights)
        self.state = self.state._replace(rows=state)

    def _put(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Stores records, and returns their stamps and scores."""
        self._store(rows)
        width = self.arrays.features
        stamp, score = get(self.part.values.view(u32), self._last_bags(), slice(width, width + 2)).T
        score &= ~PINNED
        score |= jnp.where(score == FRESH, 0, HELD)
        return stamp, score | FRESH if self.state.rows is None else score

    def _remove(self) -> None:
        """Frees the rows. A cache keeps them as blanks, so that the ids leave its store too."""
        ledger, ids, rows = self.ledger, self.ids, self.found.row
        goes, blanks = self.held & self._runs(Phase.APPLY), get(self.needs_fetch, ids.segment)
        ranks = self._ranks(self.tally.held)

        def erase(
            carry: tuple[jax.Array, Bookkeeping], spots: Spots
        ) -> tuple[jax.Array, Bookkeeping]:
            weights, books = carry
            own, row, blank = spots.of((ids, rows, blanks))
            height = get(ledger[Head.VACANT], own.segment) + ranks(spots)
            frees = spots.live & ~blank
            free = at(books.free, frees, own.segment, height.astype(np.int32)).set(row.astype(u32))
            books = books._replace(free=free).forget(own.segment, row, own.hash, frees, self.pace)
            zeros = jnp.zeros((len(row), weights.shape[-1]), weights.dtype)
            return _put_rows(weights, spots, own.segment, row, zeros), books

        start = (self.arrays.weights, Bookkeeping.of(self.arrays))
        weights, books = for_each(
            goes, self.pace.rows(self.arrays.features), erase, start, self.pace
        )
        self.arrays = self.arrays._replace(weights=weights, **books._asdict())
        self._set_slots(goes & blanks, rows, u32(0), FRESH)
        removed = self._runs(Phase.APPLY) * self.tally.held
        ledger[Head.VACANT] += removed * ~self.needs_fetch
        ledger.count("removed", removed)

    def _set_slots(self, chosen: jax.Array, rows: jax.Array, stamp: Any, score: Any) -> None:
        words = jnp.stack(jnp.broadcast_arrays(self.ids.id.low, self.ids.id.high, stamp, score), 1)
        slots = at(self.arrays.slots, chosen, self.ids.segment, rows).set(words)
        self.arrays = self.arrays._replace(slots=slots)

    def _runs(self, phase: Phase) -> jax.Array:
        return self.phases & u32(phase) != 0

    def _last_bags(self) -> jax.Array:
        return get(owners_of(self.part.batch, len(self.part.values)), self.groups.last)

    def _ranks(self, tally: jax.Array) -> Callable[[Spots], jax.Array]:
        """For a loop over the ids of a tally: each one's place among those of its segment."""
        earlier = running_sum(tally, self.pace) - tally.astype(np.int32)

        def ranks(spots: Spots) -> jax.Array:
            numbers = spots.before + jnp.arange(len(spots.places), dtype=np.int32)
            return (numbers - get(earlier, spots.of(self.ids.segment))).astype(u32)

        return ranks


def _put_rows(
    array: jax.Array, spots: Spots, segment: jax.Array, row: jax.Array, block: jax.Array
) -> jax.Array:
    """Writes the live rows of a block to weights or optimizer state, in either memory."""
    return _moves.put(array, jnp.where(spots.live, segment, -1), row, block)
