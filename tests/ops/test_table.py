"""Which ids a table holds, and what insert, remove, items and stats say about them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import (
    OPTIMIZERS,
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

TX = OPTIMIZERS["rowwise_adagrad"]


def test_a_new_table_describes_itself():
    table = jzch.Table.create(1000, 17, dtype=jnp.bfloat16, segments=4)
    assert (table.capacity, table.features, table.segments) == (1000, 17, 4)
    assert table.dtype == jnp.bfloat16
    assert 1000 <= table.rows < 1500
    assert all(text in repr(table) for text in ("1_000", "17", "bfloat16"))
    assert len(repr(table)) < 300
    keys, vectors = jzch.items(table)
    assert (keys.shape, keys.dtype, vectors.shape) == ((0,), np.uint64, (0, 17))
    assert jzch.stats(table).size == 0


@pytest.mark.parametrize("capacity", [2**22, 3_000_017, 2**30])
def test_bookkeeping_takes_at_most_32_bytes_a_row(capacity):
    table = jax.eval_shape(lambda: jzch.Table.create(capacity, 64))
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(table))
    assert total - table.rows * 64 * 4 <= 32 * table.rows
    assert capacity <= table.rows < 1.1 * capacity


@pytest.mark.kernels
@pytest.mark.parametrize(
    "values", [[5, 5 + 2**32, 5 + 2**40, 5 + 2**63], [0, -1, 2**63 - 1, 2**63]], ids=str
)
def test_every_bit_of_an_id_counts_and_no_id_is_reserved(rng, values):
    keys, batch = [value % 2**64 for value in values], jzch.ids(values)
    table = jzch.Table.create(64, 8)
    state, oracle = TX.init(table), oracle_for(table, keys, "rowwise_adagrad")
    np.testing.assert_array_equal(jzch.locate(table, batch), -1)
    np.testing.assert_array_equal(jzch.lookup(table, batch, unseen="zeros"), 0)
    assert len({vector.tobytes() for vector in oracle.initial.values()}) == 4
    for cotangent in normal(rng, 2, 4, 8):
        table, state = train(TX, table, state, batch, cotangent)
        oracle.update([[key] for key in keys], cotangent)
    assert_matches(table, oracle, state)
    assert held(jzch.remove(table, batch[:2])) == set(keys[2:])


@pytest.mark.kernels
@pytest.mark.parametrize("stride", [1, 8, 2**32, 2**52])
def test_regular_ids_spread_evenly_and_fit_the_capacity(stride):
    table = jzch.Table.create(2000, 1, segments=8)
    batch = jzch.ids(np.arange(2000, dtype=np.uint64) * np.uint64(stride))
    table = jzch.insert(table, batch, np.ones((2000, 1), np.float32))
    rows = np.asarray(jzch.locate(table, batch))
    assert rows.min() >= 0
    assert len(np.unique(rows)) == 2000
    counts = np.bincount(rows // (table.rows // 8), minlength=8)
    assert np.sum((counts - 250) ** 2 / 250) < 30  # chi-squared with 7 degrees: p = 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize("capacity", [1, 7, 100, 4091, 100_000])
def test_capacity_ids_are_held_whatever_the_seed(rng, capacity):
    for seed in range(5):
        table = jzch.Table.create(capacity, 1, seed=seed)
        keys = rng.integers(0, 2**64, capacity, dtype=np.uint64)
        table = jzch.insert(table, jzch.ids(keys), np.ones((capacity, 1), np.float32))
        np.testing.assert_array_equal(jzch.items(table)[0], np.sort(keys))


@pytest.mark.kernels
def test_a_small_first_batch_does_not_limit_a_later_one(rng):
    keys = random_keys(rng, 1004)
    table = jzch.Table.create(2000, 3)
    state, oracle = TX.init(table), oracle_for(table, keys, "rowwise_adagrad")
    for batch in (keys[:4], keys[4:]):
        cotangent = normal(rng, len(batch), 3)
        table, state = train(TX, table, state, jzch.ids(batch), cotangent)
        oracle.update([[key] for key in batch], cotangent)
    assert jzch.stats(table).size == 1004
    assert_matches(table, oracle, state)
    check_invariants(table)


@pytest.mark.kernels
def test_insert_keeps_the_last_duplicate_and_skips_missing_ids():
    vectors = np.arange(40, dtype=np.float32).reshape(5, 8)
    table = jzch.insert(jzch.Table.create(64, 8), jzch.ids([2**63, 7, None, 2**63, 3]), vectors)
    keys, stored = jzch.items(table)
    assert keys.tolist() == [3, 7, 2**63]
    np.testing.assert_array_equal(stored, vectors[[4, 1, 3]])
    assert (jzch.stats(table).size, jzch.stats(table).inserted) == (3, 3)


@pytest.mark.kernels
def test_insert_overwrites_a_vector_and_keeps_its_optimizer_state(rng):
    keys = random_keys(rng, 4)
    table = jzch.Table.create(64, 8)
    state, oracle = TX.init(table), oracle_for(table, keys, "rowwise_adagrad")
    for cotangent, vectors in normal(rng, 2, 2, 4, 8):
        table, state = train(TX, table, state, jzch.ids(keys), cotangent)
        oracle.update([[key] for key in keys], cotangent)
        assert_matches(table, oracle, state)
        table = jax.jit(jzch.insert)(table, jzch.ids(keys), vectors)
        oracle.insert(keys, vectors)
    assert_matches(table, oracle, state)


@pytest.mark.kernels
def test_a_removed_id_reads_its_initial_vector_again(rng):
    empty, batch = jzch.Table.create(64, 8), jzch.ids([1, 2, 3, 4])
    vectors = normal(rng, 4, 8)
    full = jzch.insert(empty, batch, vectors)
    table = jzch.remove(full, jzch.ids([2, 2, 99, None]))
    vectors[1] = jzch.lookup(empty, batch)[1]
    np.testing.assert_array_equal(jzch.lookup(table, batch), vectors)
    assert (jzch.stats(table).size, jzch.stats(table).removed) == (3, 1)
    assert (held(empty), held(full), held(table)) == (set(), {1, 2, 3, 4}, {1, 3, 4})


@pytest.mark.kernels
def test_stats_count_the_distinct_ids_of_each_update():
    table = jzch.Table.create(64, 8)
    state = TX.init(table)
    for keys in ([1, 1, 2], [2, 2, 3, 1], [3, 4]):
        table, state = train(TX, table, state, padded(keys, 4), np.ones((4, 8), np.float32))
    stats = jzch.stats(table)
    assert (stats.size, stats.inserted, stats.hits, stats.misses) == (4, 4, 3, 4)
    assert (stats.evicted, stats.dropped, stats.removed) == (0, 0, 0)
    assert type(stats.size) is int
