"""Lookups and pooling, against a dict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import (
    as_bags,
    assert_close,
    assert_same_bits,
    normal,
    oracle_for,
    random_bags,
    random_keys,
)
from support.oracle import DictTable

import jzch

pytestmark = pytest.mark.kernels

COMBINERS = ["sum", "mean", "sqrtn"]


def half_held(rng, features=8, dtype=jnp.float32):
    """A table that holds the first 12 of 24 ids, its oracle, and the ids."""
    keys = random_keys(rng, 24)
    table = jzch.Table.create(64, features, dtype=dtype, init=jzch.init.normal(1.0))
    oracle = oracle_for(table, keys)
    vectors = normal(rng, 12, features).astype(dtype)
    oracle.insert(keys[:12], vectors)
    return jzch.insert(table, jzch.ids(keys[:12]), vectors), oracle, keys


@pytest.mark.parametrize("features", [1, 3, 8, 17, 64, 130, 600])
def test_held_ids_read_their_vectors_and_others_their_initial_ones(rng, features):
    table, oracle, keys = half_held(rng, features)
    keys = keys[::-1]
    np.testing.assert_array_equal(
        jzch.lookup(table, jzch.ids(keys)), [oracle.read(key) for key in keys]
    )
    bags = random_bags(rng, keys, 8, 5)
    assert_close(jzch.lookup(table, as_bags(bags, 40), combiner="sum"), oracle.pool(bags))


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (2, 0, 3), (2, 3, 4)])
def test_the_output_has_the_shape_of_the_ids(rng, shape):
    table, oracle, keys = half_held(rng)
    picks = rng.integers(24, size=shape)
    dense = np.array([oracle.read(key) for key in keys], np.float32)
    batch = jzch.ids(np.array(keys, np.uint64)[picks])
    np.testing.assert_array_equal(jzch.lookup(table, batch), dense[picks], strict=True)
    np.testing.assert_array_equal(jzch.locate(table, batch) >= 0, picks < 12, strict=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("combiner", COMBINERS)
def test_pooling_matches_the_oracle(rng, combiner, weighted):
    table, oracle, keys = half_held(rng)
    bags = random_bags(rng, keys, 8, 5)
    weights = [normal(rng, len(bag)) for bag in bags] if weighted else None
    pooled = jzch.lookup(table, as_bags(bags, 40, weights), combiner=combiner)
    assert_close(pooled, oracle.pool(bags, combiner, weights))
    np.testing.assert_array_equal(pooled[1:3], 0)


@pytest.mark.parametrize("combiner", COMBINERS)
def test_a_combiner_pools_the_last_axis_of_ids(rng, combiner):
    table, oracle, keys = half_held(rng)
    bags = [keys[:3], [keys[20], None, keys[0]], [None] * 3, [keys[5]] * 3]
    pooled = jzch.lookup(table, jzch.ids([bags[:2], bags[2:]]), combiner=combiner)
    assert_close(pooled, oracle.pool(bags, combiner).reshape(2, 2, 8))


def test_unseen_ids_can_read_zeros_and_still_count_in_a_mean(rng):
    table, oracle, keys = half_held(rng)
    zeros = DictTable(dict.fromkeys(keys, np.zeros(8)))
    zeros.vectors = oracle.vectors
    np.testing.assert_array_equal(
        jzch.lookup(table, jzch.ids(keys), unseen="zeros"), [zeros.read(key) for key in keys]
    )
    bags = random_bags(rng, keys, 8, 5)
    pooled = jzch.lookup(table, as_bags(bags, 40), combiner="mean", unseen="zeros")
    assert_close(pooled, zeros.pool(bags, "mean"))


def test_a_missing_id_reads_zeros_even_when_id_zero_is_held():
    table = jzch.insert(jzch.Table.create(64, 8), jzch.ids([0]), np.ones((1, 8), np.float32))
    batch = jzch.ids([None, 0])
    np.testing.assert_array_equal(jzch.lookup(table, batch), [[0] * 8, [1] * 8])
    assert (jzch.locate(table, batch) >= 0).tolist() == [False, True]


def test_a_lookup_writes_nothing_and_is_the_same_under_jit(rng):
    table, _, keys = half_held(rng)
    before = jax.tree.map(np.array, table)
    eager = jzch.lookup(table, jzch.ids(keys))
    np.testing.assert_array_equal(jax.jit(jzch.lookup)(table, jzch.ids(keys)), eager)
    assert_same_bits(table, before)


def test_bfloat16_rows_are_pooled_in_float32(rng):
    table, oracle, keys = half_held(rng, 17, jnp.bfloat16)
    bags = [keys[:12] * 50]
    assert jzch.lookup(table, jzch.ids(keys)).dtype == jnp.bfloat16
    pooled = jzch.lookup(table, jzch.bags(bags), combiner="sum", dtype=jnp.float32)
    assert pooled.dtype == jnp.float32
    assert_close(pooled, oracle.pool(bags))


def test_the_output_can_be_narrower_than_the_table(rng):
    table, oracle, keys = half_held(rng)
    expected = np.array([oracle.read(key) for key in keys], np.float32).astype(jnp.bfloat16)
    assert_same_bits(jzch.lookup(table, jzch.ids(keys), dtype=jnp.bfloat16), expected)


def test_locate_gives_each_held_id_the_row_that_stores_it(rng):
    table, oracle, keys = half_held(rng)
    rows = np.asarray(jzch.locate(table, jzch.ids(keys)))
    np.testing.assert_array_equal(rows[12:], -1)
    stored = np.asarray(table.weights).reshape(table.rows, 8)[rows[:12]]
    np.testing.assert_array_equal(stored, [oracle.read(key) for key in keys[:12]])
