"""A write: mark the held ids, evict, apply, count the waiting ids, and advance the clock."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jzch._backend.jax import _admission, _eviction, _groups, _index
from jzch._backend.jax._blocks import (
    BlockIndices,
    BlockSizes,
    Packed,
    at,
    for_each,
    get,
    largest,
    once,
    read,
    running_sum,
    zero_after,
)
from jzch._backend.jax._bookkeeping import Bookkeeping, IndexArrays
from jzch._backend.jax._hash import u32
from jzch._backend.jax._touches import count_after_insert, count_after_update
from jzch._backend.jax._updates import update_rows
from jzch._backend.jax._vectors import initial, rounded, writable
from jzch._base import _format, _moves
from jzch._base._contract import TableAndState, Write, bag_ids_of
from jzch._base._format import (
    FRESH,
    HELD,
    PINNED,
    UNFETCHED_ID,
    AdmissionKind,
    Fault,
    Head,
    Operation,
    Phase,
    Policy,
    Removal,
    Slot,
    has_magic,
)
from jzch._base._rules import Rule


class _IdCounts(NamedTuple):
    """How many distinct ids of each kind each segment has. The `reserved` are among the `held`."""

    held: jax.Array
    reserved: jax.Array
    unseen: jax.Array
    waiting: jax.Array
    unfetched: jax.Array


class Writer:
    """One write to one stack. Tracing its methods mutates `arrays`, `state` and `books`.

    The set of phases to run is a traced value. A phase that does not run selects no ids, so its
    loops make no iterations.
    """

    def __init__(
        self, write: Write, after: Sequence[jax.Array], operation: Operation, sizes: BlockSizes
    ) -> None:
        stored, part, control = write.stored, write.part, write.control
        assert part is not None
        self.arrays = stored.arrays._replace(weights=writable(stored.arrays.weights, sizes))
        self.state, self.dtype = stored.state, stored.arrays.weights.dtype
        self.part, self.control, self.operation, self.rule = part, control, operation, write.rule
        self.policies, self.sizes = write.policies, sizes
        self.books = books = Bookkeeping(self.arrays)
        self.now = books.now(operation, control)

        layouts = self.arrays.layout[0]
        own = get(layouts, control.table_index)[None]
        self.moves_clock = _format.has_segments(own, books[Head.POSITION])[:, 0]
        self.moves_clock |= control.table_index >= len(layouts)

        magic_ok = has_magic(self.arrays.layout[0])
        fault = books.fault(operation, self.rule, control, self.state.links, magic_ok)
        self.phases = jnp.where(fault == 0, control.phases, 0)
        books.record_fault(fault)

        # Every change depends on this zero, so XLA runs it after the reads that gave the tokens.
        zero = sum(zero_after(token).astype(np.int32) for token in after)
        if control.now is not None:
            self._date_rows(zero)
        width = self.arrays.features if operation.applies_rule else 0
        batch = _groups.in_bags(part.batch, _groups.complete_values(part.values, width))
        batch = batch._replace(table_ids=jnp.where(fault == 0, batch.table_ids + zero, -1))
        self.groups = _groups.group(
            self.arrays.layout[0], books[Head.POSITION][0], len(self.arrays.heads), batch, sizes
        )
        self.ids = self.groups.ids
        hints = None if part.hints is None else get(part.hints, self.groups.last)
        self.found = _index.find(self.arrays, self.ids, sizes, hints, write.trusts_hints)
        self._classify()

    def run(self) -> TableAndState:
        books, finishes = self.books, self._runs(Phase.FINISH)
        if self.operation == Operation.ERASE:
            books.draw_quota(self._runs(Phase.EVICT))
            self._remove()
        elif self.operation.only_trains:
            self._train()
        elif self.operation != Operation.AUDIT:
            self._make_room()
            self._apply()
        books.advance_clock(finishes & self.moves_clock, self.now, self.control)
        books.finish(finishes)
        if self.rule is not None:
            links = books.link(finishes, self.state.links, self.rule.number, self.control.step)
            self.state = self.state._replace(links=links)
        unfetched = self._runs(Phase.AUDIT) & (largest(books[Head.FAULT]) >= UNFETCHED_ID)
        books.record_fault(unfetched * u32(Fault.NOT_FETCHED))
        return TableAndState(
            self.arrays._replace(weights=self.arrays.weights.view(self.dtype), heads=books.heads()),
            self.state,
        )

    def _date_rows(self, zero: Any) -> None:
        """Gives the caller's time to the rows that were stamped with ticks."""
        books = self.books
        first = books.first_undated(self.now)
        due = self._runs(Phase.MARK) & ~books.is_cache & (first != 0) & (zero == 0)
        due &= self.moves_clock
        time = jnp.maximum(self.now, first - 1)

        def stamp(slots: jax.Array, block: BlockIndices) -> jax.Array:
            own_first, own_time = block.of((first[:, None], time[:, None]))
            column = (block.places, slice(None), int(Slot.STAMP))
            stamps = read(slots, *column)
            stamps = jnp.where(stamps >= own_first, own_time, stamps)
            return at(slots, block.live, *column).set(stamps)

        slots = for_each(
            due, max(1, self.sizes.numbers // books.rows), stamp, self.arrays.slots, self.sizes
        )
        self.arrays = self.arrays._replace(slots=slots)
        books.set_callers_time(due, time)

    def _classify(self) -> None:
        """Classifies each id as held, reserved, unseen, waiting for admission, or not fetched.

        In a cache every id must have been fetched, and a new one has a row reserved for it.
        """
        ids, found, operation = self.ids, self.found, self.operation
        spills = (operation == Operation.ERASE) & (self.control.removal == u32(Removal.SPILL))
        self.needs_fetch = self.books.is_cache & (operation != Operation.PUT) & ~spills
        present, cached = ids.segment >= 0, get(self.needs_fetch, ids.segment)
        has_row = (found.score >= HELD) | (found.row >= 0) & ~cached
        unfetched = present & cached & (found.row < 0)
        asks = present & ~has_row & ~unfetched & (operation != Operation.ERASE)
        if operation.only_trains:
            asks = jnp.zeros_like(asks)
        elif operation.is_update:
            step, sketch = self.control.step, self.arrays.sketch
            asks = _admission.admits(sketch, ids, asks, step, self.policies, self.sizes)
        self.reserved, self.unseen = once((asks & cached, asks & ~cached))
        self.held, self.waiting = once((has_row | self.reserved, present & ~has_row & ~asks))
        kinds = jnp.stack([self.held, self.reserved, self.unseen, self.waiting, unfetched], axis=1)
        empty = jnp.zeros((len(self.arrays.heads), kinds.shape[1]), u32)
        self.tally = _IdCounts(*at(empty, present, ids.segment).add(kinds.astype(u32)).T)
        self.books[Head.FAULT] |= (self.tally.unfetched > 0) * UNFETCHED_ID

    def _make_room(self) -> None:
        books, marks = self.books, self._runs(Phase.MARK)
        books[Head.PINNED] += marks * self.tally.held
        books[Head.WANTED] += marks * self.tally.unseen
        if self.policies.eviction != Policy.KEEP:
            # If more rounds are to come, it is not yet known whether any row must go.
            pins = marks & (~self._runs(Phase.EVICT) | (books[Head.WANTED] > books.room))
            place = (self.ids.segment, self.found.row, int(Slot.SCORE))
            pinned = self.held & get(pins, self.ids.segment)
            slots = at(self.arrays.slots, pinned, *place).set(self.found.score | PINNED)
            self.arrays = _eviction.evict(
                self.arrays._replace(slots=slots),
                books,
                self._runs(Phase.EVICT),
                self.now,
                self.policies,
                self.sizes,
            )
        books.draw_quota(self._runs(Phase.EVICT))

    def _apply(self) -> None:
        books, applies = self.books, self._runs(Phase.APPLY)
        rows = self._give_rows(applies & self.unseen, jnp.where(self.held, self.found.row, -1))
        self._act(once(jnp.where(applies, rows, -1)))

        held, reserved, unseen, waiting, _ = (applies * count for count in self.tally)
        placed = books.place(unseen)
        books.count("inserted", placed + reserved)
        books.count("dropped", unseen - placed)
        if self.operation.is_update:
            books.count("hits", held - reserved)
            books.count("misses", unseen + waiting + reserved)
            books.count("waiting", waiting)
        if self.operation.is_update and self.policies.admission == AdmissionKind.AFTER:
            books[Head.SIGHTINGS] += waiting + unseen - placed
            without = self._runs(Phase.COUNT) & (self.ids.segment >= 0) & (rows < 0)
            sketch = _admission.count(self.arrays.sketch, self.ids, without, self.sizes)
            sketch = _admission.decay_sketch(
                sketch, books, self._runs(Phase.FINISH), self.policies, self.sizes
            )
            self.arrays = self.arrays._replace(sketch=sketch)

    def _train(self) -> None:
        _, stamp, score = self.found
        rows = once(jnp.where(self._runs(Phase.APPLY) & self.held, self.found.row, -1))
        self._update(rows, score & FRESH != 0)
        self._set_slots(rows >= 0, rows, stamp, score & ~FRESH)

    def _give_rows(self, new: jax.Array, rows: jax.Array) -> jax.Array:
        """Allocates rows to the new ids that win one, and indexes them. Returns every id's row."""
        ranks, allocator = self._ranks(self.tally.unseen), Packed(self.books.allocator())

        def give(
            carry: tuple[jax.Array, jax.Array], block: BlockIndices
        ) -> tuple[jax.Array, jax.Array]:
            index, rows = carry
            ids = block.of(self.ids)
            row = once(allocator[ids.segment].row(self.arrays.free, ids.segment, ranks(block)))
            index = _index.add(
                index, ids.segment, ids.hash, row, block.live & (row >= 0), self.sizes
            )
            return index, block.store(rows, row)

        index, rows = for_each(new, self.sizes.ids, give, (self.arrays.index, rows), self.sizes)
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
        """Initializes new rows and applies the rule, unless the operation leaves that for later."""
        arrays, ids, state = self.arrays, self.ids, self.state.rows
        width, size = arrays.features, self.sizes.rows(2 * arrays.features)

        def start(weights: jax.Array, block: BlockIndices) -> jax.Array:
            own, row = block.of((ids, rows))
            vectors = initial(arrays.layout[0], own.table_ids, own.hash, width, weights.dtype)
            learned = _moves.take(weights, own.segment, jnp.full_like(row, weights.shape[1] - 1))
            vectors = jnp.where(_format.learns(arrays.layout[0]), learned, vectors)
            return _put_rows(weights, block, own.segment, row, vectors)

        def clear(state: jax.Array, block: BlockIndices) -> jax.Array:
            segment, row = block.of((ids.segment, rows))
            zeros = jnp.zeros((len(row), state.shape[-1]), u32)
            return _put_rows(state, block, segment, row, zeros)

        weights = arrays.weights
        if not self.operation.only_trains:
            # With blocks of a lookup's size, the CPU compiles their common kernels once.
            few = self.sizes.new_rows(width) if self.sizes.on_cpu else size
            new = (rows >= 0) & (self.unseen | self.reserved)
            weights = for_each(new, few, start, weights, self.sizes)
        rule = self.rule if isinstance(self.rule, Rule) and self.operation.applies_rule else None
        if state is not None and rule is None:
            state = for_each((rows >= 0) & fresh, size, clear, state, self.sizes)
        stored = TableAndState(arrays._replace(weights=weights), self.state._replace(rows=state))
        if rule is not None:
            sums = _groups.sums_of(
                self.groups, self.part.batch, self.part.values, width, self.sizes
            )
            operands = (self.control, ids.segment, rows, ids.hash, sums, self.sizes)
            stored = update_rows(stored, rule, *operands, fresh=fresh)
        self.arrays, self.state = stored

    def _store(self, rows: jax.Array) -> None:
        """Gives each row its id's last value: a vector, or a record that starts with one."""
        width, bags = self.arrays.features, self._last_bags()

        def store(
            carry: tuple[jax.Array, jax.Array | None], block: BlockIndices
        ) -> tuple[jax.Array, jax.Array | None]:
            weights, state = carry
            segment, row, bag = block.of((self.ids.segment, rows, bags))
            values = get(self.part.values.view(u32), bag)
            if state is not None:
                words = values[:, width + _format.SCORE_BYTES // 4 :]
                state = _put_rows(state, block, segment, row, words)
            vectors = rounded(values[:, :width].view(jnp.float32), weights.dtype)
            return _put_rows(weights, block, segment, row, vectors), state

        size = self.sizes.rows(self.part.values.shape[1])
        start = (self.arrays.weights, self.state.rows)
        weights, state = for_each(rows >= 0, size, store, start, self.sizes)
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
        """Frees the ids' rows. A cache keeps them reserved, so the ids leave its store too."""
        books, ids, rows = self.books, self.ids, self.found.row
        goes = self.held & self._runs(Phase.APPLY)
        stays_reserved = get(self.needs_fetch, ids.segment)
        ranks = self._ranks(self.tally.held)

        def erase(
            carry: tuple[jax.Array, IndexArrays], block: BlockIndices
        ) -> tuple[jax.Array, IndexArrays]:
            weights, index_arrays = carry
            own, row, reserved = block.of((ids, rows, stays_reserved))
            height = get(books[Head.VACANT], own.segment) + ranks(block)
            frees = block.live & ~reserved
            top = at(index_arrays.free, frees, own.segment, height.astype(np.int32))
            index_arrays = index_arrays._replace(free=top.set(row.astype(u32)))
            index_arrays = index_arrays.forget(own.segment, row, own.hash, frees, self.sizes)
            zeros = jnp.zeros((len(row), weights.shape[-1]), weights.dtype)
            return _put_rows(weights, block, own.segment, row, zeros), index_arrays

        start = (self.arrays.weights, IndexArrays.of(self.arrays))
        weights, index_arrays = for_each(
            goes, self.sizes.rows(self.arrays.features), erase, start, self.sizes
        )
        self.arrays = self.arrays._replace(weights=weights, **index_arrays._asdict())
        self._set_slots(goes & stays_reserved, rows, u32(0), FRESH)
        removed = self._runs(Phase.APPLY) * self.tally.held
        books[Head.VACANT] += removed * ~self.needs_fetch
        books.count("removed", removed)

    def _set_slots(self, chosen: jax.Array, rows: jax.Array, stamp: Any, score: Any) -> None:
        words = jnp.stack(jnp.broadcast_arrays(self.ids.id.low, self.ids.id.high, stamp, score), 1)
        slots = at(self.arrays.slots, chosen, self.ids.segment, rows).set(words)
        self.arrays = self.arrays._replace(slots=slots)

    def _runs(self, phase: Phase) -> jax.Array:
        return self.phases & u32(phase) != 0

    def _last_bags(self) -> jax.Array:
        return get(bag_ids_of(self.part.batch, len(self.part.values)), self.groups.last)

    def _ranks(self, tally: jax.Array) -> Callable[[BlockIndices], jax.Array]:
        """Returns a function that gives each id of a block its rank within its segment.

        `tally` is the number of ids of each segment that the loop visits.
        """
        earlier = running_sum(tally, self.sizes) - tally.astype(np.int32)

        def ranks(block: BlockIndices) -> jax.Array:
            numbers = block.before + jnp.arange(len(block.places), dtype=np.int32)
            return (numbers - get(earlier, block.of(self.ids.segment))).astype(u32)

        return ranks


def _put_rows(
    array: jax.Array, block: BlockIndices, segment: jax.Array, row: jax.Array, values: jax.Array
) -> jax.Array:
    """Writes the live rows of a block to weights or optimizer state, in either memory."""
    return _moves.put(array, jnp.where(block.live, segment, -1), row, values)
