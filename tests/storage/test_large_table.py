"""Tables large enough for 32-bit offsets to overflow and for every thread to have work."""

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from support.harness import OPTIMIZERS, UNIT_SGD, apply, assert_close, normal, train
from support.invariants import check_invariants, segment_of

import jzch

pytestmark = pytest.mark.heavy

MEMORY = psutil.virtual_memory().total


@pytest.mark.skipif(MEMORY < 12 * 2**30, reason="the table takes over 4 GiB")
def test_rows_beyond_two_to_the_31_elements_hold_their_values(rng):
    options = {"dtype": jnp.bfloat16, "segments": 256, "init": jzch.init.zeros()}
    narrow = jzch.Table.create(2**16, 1, **options)
    last = narrow.rows // 256  # the rows of the last segment, which all lie past the limit
    features = 2**31 // (narrow.rows - last) + 1
    table = jzch.Table.create(2**16, features, **options)
    candidates = np.arange(2**18, dtype=np.uint64)
    batch = jzch.ids(candidates[segment_of(table, candidates) == 255][:last])
    # Small whole numbers, which bfloat16 holds and adds exactly.
    vectors, cotangent = rng.integers(-50, 50, (2, last, features)).astype(np.float32)

    @jax.jit(donate_argnums=0)
    def write(table, vectors, cotangent):
        table = jzch.insert(table, batch, vectors)
        grad = jzch.lookup_grad(table, batch, cotangent)
        return apply(UNIT_SGD, table, UNIT_SGD.init(table), grad)[0]

    table = write(table, vectors, cotangent)
    rows, expected = np.asarray(jzch.locate(table, batch), np.int64), vectors - cotangent
    assert (rows.min() * features >= 2**31, rows.max()) == (True, table.rows - 1)
    assert np.array_equal(jzch.lookup(table, batch, dtype=jnp.float32), expected)
    pooled = jzch.lookup(table, batch, combiner="sum", dtype=jnp.float32)
    assert np.array_equal(pooled, expected.sum(0))
    stored = np.asarray(table.weights).reshape(table.rows, features)[rows]
    assert np.array_equal(stored.astype(np.float32), expected)


def test_large_skewed_batches_match_a_dense_numpy_table(rng):
    tx, table = OPTIMIZERS["rowwise_adagrad"], jzch.Table.create(2**16, 17)
    keys = rng.integers(0, 2**64, 2**16, dtype=np.uint64)
    dense, squares = np.asarray(jzch.lookup(table, jzch.ids(keys)), np.float64), np.zeros(2**16)
    state, seen = tx.init(table), np.zeros(2**16, bool)
    for _ in range(4):
        picks, cotangent = rng.zipf(1.05, (4096, 16)) % 2**16, normal(rng, 4096, 17)
        batch = jzch.ids(keys[picks])
        assert_close(jzch.lookup(table, batch, combiner="sum"), dense[picks].sum(1))
        table, state = train(tx, table, state, batch, cotangent, "sum")
        gradient = np.zeros_like(dense)
        np.add.at(gradient, picks, cotangent[:, None].astype(np.float64))
        squares += np.mean(gradient**2, 1)
        dense -= 0.1 * gradient / (np.sqrt(squares)[:, None] + 1e-3)
        seen[picks] = True
    np.testing.assert_array_equal(jzch.items(table)[0], np.sort(keys[seen]))
    assert_close(jzch.lookup(table, jzch.ids(keys)), dense)


def test_the_index_stays_sound_through_many_turnovers(rng):
    table = jzch.Table.create(2**14, 1)
    state, ones = UNIT_SGD.init(table), np.ones((4096, 1), np.float32)
    for keys in rng.integers(0, 2**64, (100, 4096), dtype=np.uint64):
        table, state = train(UNIT_SGD, table, state, jzch.ids(keys), ones)
        assert np.asarray(jzch.locate(table, jzch.ids(keys))).min() >= 0
    stats = jzch.stats(table)
    assert (stats.size, stats.evicted, stats.dropped) == (table.rows, 409_600 - table.rows, 0)
    check_invariants(table)
