"""A full table: who is forgotten, who is turned away, and what a reused row starts from."""

import numpy as np
import pytest
from support.harness import (
    OPTIMIZERS,
    apply,
    assert_matches,
    held,
    normal,
    oracle_for,
    padded,
    random_keys,
    train,
)
from support.invariants import check_invariants

import jzch

pytestmark = pytest.mark.kernels


class Run:
    """A one-segment table trained beside its oracle. `keys` has three ids for each row."""

    def __init__(self, rng, rule="rowwise_adagrad", **options):
        self.table = jzch.Table.create(32, 3, segments=1, **options)
        self.rng, self.tx, self.rows = rng, OPTIMIZERS[rule], self.table.rows
        self.state = self.tx.init(self.table)
        self.keys = random_keys(rng, 3 * self.rows)
        self.oracle = oracle_for(self.table, self.keys, rule)

    def update(self, keys):
        """Returns the ids that the update evicted. The oracle forgets them, and dropped ones."""
        before, cotangent = held(self.table), normal(self.rng, 3 * self.rows, 3)
        batch = padded(keys, 3 * self.rows)
        self.table, self.state = train(self.tx, self.table, self.state, batch, cotangent)
        self.oracle.update([[key] for key in keys], cotangent)
        after = held(self.table)
        self.oracle.remove((before | set(keys)) - after)
        self.check()
        return before - after

    def insert(self, keys):
        before, vectors = held(self.table), normal(self.rng, 3 * self.rows, 3)
        self.table = jzch.insert(self.table, padded(keys, 3 * self.rows), vectors)
        self.oracle.insert(keys, vectors[: len(keys)])
        after = held(self.table)
        self.oracle.remove((before | set(keys)) - after)
        self.check()
        return before - after

    def check(self):
        assert_matches(self.table, self.oracle, self.state)
        check_invariants(self.table)


@pytest.mark.parametrize("admit", [Run.update, Run.insert])
def test_the_least_recently_updated_ids_are_evicted_first(rng, admit):
    run = Run(rng, eviction=jzch.evict.lru())
    n = run.rows // 4
    old, new = run.keys[: run.rows], run.keys[run.rows :]
    for group in (old[:n], old[n : 2 * n], old[2 * n : 3 * n], old[3 * n :], old[:n]):
        assert run.update(group) == set()
    jzch.lookup(run.table, jzch.ids(old[n : 2 * n]))  # reading is not use
    assert admit(run, new[:n]) == set(old[n : 2 * n])
    assert admit(run, new[n : 2 * n]) == set(old[2 * n : 3 * n])
    stats = jzch.stats(run.table)
    assert (stats.size, stats.inserted) == (run.rows, run.rows + 2 * n)
    assert (stats.evicted, stats.dropped) == (2 * n, 0)


def test_ids_in_the_batch_are_never_victims_however_old(rng):
    run = Run(rng)
    old, newcomer = run.keys[: run.rows], run.keys[-1]
    run.update(old[:-1])
    run.update(old[-1:])
    assert run.update([newcomer, *old[:-1]]) == {old[-1]}
    assert newcomer in held(run.table)


def test_ids_in_regular_use_outlast_a_stream_of_new_ones(rng):
    run = Run(rng)
    hot, cold = run.keys[:4], run.keys[4:]
    for step in range(len(cold) // 3):
        evicted = run.update(cold[3 * step : 3 * step + 3] + (hot if step % 2 == 0 else []))
        assert evicted.isdisjoint(hot)
    assert jzch.stats(run.table).evicted > run.rows


@pytest.mark.parametrize("rule", OPTIMIZERS)
@pytest.mark.parametrize("admit", [Run.update, Run.insert])
def test_a_new_id_in_an_evicted_row_trains_as_in_an_empty_table(rng, rule, admit):
    run = Run(rng, rule)
    old, new = run.keys[: run.rows], run.keys[run.rows : 2 * run.rows]
    run.update(old)
    run.update(old)
    assert admit(run, new) == set(old)
    run.update(new)
    assert held(run.table) == set(new)
    assert run.update(old) == set(new)


@pytest.mark.parametrize("rule", ["adagradw", "adam"])
@pytest.mark.parametrize("admit", [Run.update, Run.insert])
def test_removed_rows_are_reused_with_zero_optimizer_state(rng, rule, admit):
    run = Run(rng, rule)
    old = run.keys[: run.rows]
    gone, new = old[::2], run.keys[run.rows :][: len(old[::2])]
    run.update(old)
    run.table = jzch.remove(run.table, jzch.ids(gone))
    run.oracle.remove(gone)
    assert admit(run, new) == set()
    run.update(old[1::2] + new)
    assert held(run.table) == set(old[1::2] + new)
    assert (jzch.stats(run.table).evicted, jzch.stats(run.table).dropped) == (0, 0)


@pytest.mark.parametrize("eviction", [None, jzch.evict.lru()], ids=["none", "lru"])
def test_ids_beyond_the_rows_in_one_batch_are_dropped_and_never_share(rng, eviction):
    run = Run(rng, eviction=eviction)
    run.update(run.keys[: 2 * run.rows] + run.keys[: run.rows])
    stats = jzch.stats(run.table)
    assert (stats.size, stats.dropped, stats.evicted) == (run.rows, run.rows, 0)
    rows = np.asarray(jzch.locate(run.table, jzch.ids(run.keys)))
    assert sorted(rows[rows >= 0]) == list(range(run.rows))


def test_without_eviction_a_full_table_keeps_training_the_ids_it_has(rng):
    run = Run(rng, eviction=None)
    old = run.keys[: run.rows]
    run.update(old)
    assert run.update(old[:5] + run.keys[-7:]) == set()
    assert held(run.table) == set(old)
    assert jzch.stats(run.table).dropped == 7


def test_an_eager_insert_warns_of_what_does_not_fit(rng):
    run = Run(rng, eviction=None)
    with pytest.warns(jzch.TableFullWarning, match=r"\b7 (new )?ids"):
        run.insert(run.keys[: run.rows + 7])
    assert (jzch.stats(run.table).size, jzch.stats(run.table).dropped) == (run.rows, 7)


def test_a_late_gradient_follows_its_id_and_not_its_old_row(rng):
    run = Run(rng)
    old, new = run.keys[: run.rows], run.keys[run.rows : 2 * run.rows]
    run.update(old)
    cotangent = normal(rng, 1, 3)
    _, late = jzch.value_and_grad(
        lambda table: (jzch.lookup(table, jzch.ids(old[:1])) * cotangent).sum()
    )(run.table)
    run.update(new)
    run.table, run.state = apply(run.tx, run.table, run.state, late)
    run.oracle.update([old[:1]], cotangent)
    (victim,) = set(new) - held(run.table)
    run.oracle.remove([victim])
    run.check()
