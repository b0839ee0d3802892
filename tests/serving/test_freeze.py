"""Frozen tables against NumPy, and against the tables that they were made from."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.harness import (
    UNIT_SGD,
    as_bags,
    assert_close,
    diverged,
    normal,
    padded,
    random_bags,
    random_keys,
)
from support.marks import slow_except
from support.served import DTYPES, KEYS, assert_same_table, contents, filled

import jzch
from jzch.serving import freeze


def half_a_step(vectors, dtype):
    if dtype in ("int8", "int4"):
        steps = np.ptp(vectors, axis=1, keepdims=True) / (255 if dtype == "int8" else 15)
        return steps / 2 + 4e-7 * np.abs(vectors).max(axis=1, keepdims=True)
    return np.abs(vectors - vectors.astype(jnp.dtype(dtype)).astype(np.float32))


@pytest.mark.kernels
@pytest.mark.parametrize("features", slow_except([7, 64], [1, 2, 7, 8, 32, 64, 129, 300]))
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_width_and_dtype_is_within_half_a_step(rng, dtype, features):
    table, keys, vectors = filled(rng, 100, features)
    frozen = freeze(table, dtype)
    found = np.asarray(jzch.lookup(frozen, jzch.ids(keys)))
    assert (np.abs(found - vectors) <= half_a_step(vectors, dtype)).all()
    assert contents(frozen) == dict(zip(keys, map(np.ndarray.tobytes, found), strict=True))
    assert (frozen.storage, frozen.features, frozen.dtype) == (dtype, features, np.float32)
    assert jzch.stats(frozen) == {"size": 100}


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_id_costs_at_most_20_bytes_beside_its_row(rng, dtype):
    table, *_ = filled(rng, 1000, 9, capacity=5000)
    row = {"float32": 36, "bfloat16": 18, "float16": 18, "int8": 9 + 8, "int4": 5 + 8}[dtype]
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(freeze(table, dtype)))
    assert 8 < size / 1000 - row <= 16


@pytest.mark.kernels
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    ("dtype", "combiner", "unseen"),
    [("int8", "sum", "init"), ("int4", "mean", "zeros"), ("float16", "sqrtn", "init")],
)
def test_pooling_is_that_of_a_live_table_with_the_rounded_rows(
    rng, dtype, combiner, unseen, portable
):
    table, keys, _ = filled(rng, 60, 12)
    frozen = freeze(table, dtype, portable)
    ids, rounded = jzch.items(frozen)
    twin = jzch.insert(table, jzch.ids(ids), rounded)
    bags = [*random_bags(rng, keys + KEYS[:20], 12, 9), (keys + KEYS) * 5]
    weights = [normal(rng, len(bag)) for bag in bags]
    for batch in as_bags(bags, 800, weights), padded(keys + KEYS[:9], 72).reshape(8, 9):
        actual, expected = (
            jzch.lookup(t, batch, unseen, combiner=combiner) for t in (frozen, twin)
        )
        assert_close(actual, expected, 1e-6)


@pytest.mark.kernels
@pytest.mark.parametrize("source", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("count", [0, 1, 50])
def test_float32_is_exact_for_held_removed_and_unseen_ids(rng, source, count):
    table, keys, _ = filled(rng, 60, dtype=source, seed=2**63 + 5, init=jzch.init.uniform(1, 3))
    table = jzch.remove(table, padded(keys[count:], 60))
    frozen = freeze(table, "float32")
    assert_same_table(frozen, table, keys + KEYS)
    rows = np.asarray(jzch.locate(frozen, jzch.ids(keys)))
    assert sorted(rows[:count]) == list(range(count))
    assert (rows[count:] == -1).all()


@pytest.mark.kernels
@pytest.mark.parametrize("portable", [False, True])
def test_ids_that_crowd_one_bucket_are_all_found(portable):
    table, mask = jzch.Table.create(400, 2, segments=1), 2**64 - 1

    def unmix(x):
        x ^= x >> 31 ^ x >> 62
        x = x * pow(0x94D049BB133111EB, -1, 2**64) & mask
        x ^= x >> 27 ^ x >> 54
        x = x * pow(0xBF58476D1CE4E5B9, -1, 2**64) & mask
        return x ^ x >> 30 ^ x >> 60

    key = 0xE220A8397B1DCDAF  # SplitMix64's first output for the seed 0.
    keys = [unmix((7 << 60) + (n << 8)) ^ key for n in range(400)]  # With one tag, too.
    vectors = np.arange(400, dtype=np.float32).reshape(200, 2)
    frozen = freeze(jzch.insert(table, jzch.ids(keys[::2]), vectors), "float32", portable)
    assert np.diff(np.asarray(frozen.index)[0, :, 3]).max() == 200
    found = np.asarray(jzch.lookup(frozen, jzch.ids(keys), "zeros"))
    np.testing.assert_array_equal(found[::2], vectors)
    assert not found[1::2].any()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_flat_tiny_and_large_rows_survive(dtype):
    rows = [[0, 0, 0], [3, 3, 3], [1e-6, -3e-7, 6e-8], [1e-30, 0, 2e-30], [6e4, -6e4, 1]]
    vectors = np.array([*rows, [1000, 1000.001, 1000.002]], np.float32)
    ids = jzch.ids([0, 1, 2**32, 2**63, 2**64 - 1, 5])
    found = jzch.lookup(freeze(jzch.insert(jzch.Table.create(8, 3), ids, vectors), dtype), ids)
    assert (np.abs(found - vectors) <= half_a_step(vectors, dtype)).all()


@pytest.mark.parametrize(
    ("value", "dtype", "text"),
    [
        (np.nan, "float32", "a NaN or an infinity"),
        (-np.inf, "int8", "a NaN or an infinity"),
        (7e4, "float16", "numbers too large for float16"),
        (3e38, "int4", "numbers too large for int4"),
    ],
)
def test_what_cannot_be_stored_is_refused_with_the_table_and_the_id(value, dtype, text):
    vectors = np.array([[0, 0], [value, -value]], np.float32)
    table = diverged(jzch.Table.create(8, 2), [1, 42], vectors)
    with pytest.raises(ValueError, match=f"'towers.item' has {text}, in the vector of id 42"):
        freeze({"towers": {"item": table}}, dtype)


def test_it_outlives_the_donation_of_its_source(rng):
    table, keys, vectors = filled(rng)
    tree = {
        "table": table,
        "w": jnp.arange(3.0),
        "host": np.arange(2),
        "state": UNIT_SGD.init(table),
    }
    frozen = freeze(tree, np.float32)
    tree["host"] += 1
    jax.tree.map(lambda leaf: leaf.delete(), (table, tree["w"]))
    np.testing.assert_array_equal(jzch.lookup(frozen["table"], jzch.ids(keys)), vectors)
    assert (frozen["w"].tolist(), frozen["host"].tolist()) == ([0, 1, 2], [0, 1])
    assert frozen["state"].tables is None


def test_a_frozen_table_can_be_frozen_again(rng):
    table, *_ = filled(rng)
    small = freeze(table, jnp.int8)
    assert_same_table(freeze(freeze(table, "float32"), "int8"), small)
    assert_same_table(freeze(small, "int8"), small)


def test_dense_inputs_and_bag_weights_still_have_gradients(rng):
    table, keys, vectors = filled(rng, 4)
    frozen = freeze(table, "float32")

    def loss(weights):
        bags = jzch.bags(jzch.ids(keys), np.array([3, 1]), weights)
        return jzch.lookup(frozen, bags, combiner="sum").sum()

    assert_close(jax.grad(loss)(jnp.ones(4)), vectors.sum(1))
    by_row = jax.vmap(jzch.lookup, (None, 0))(frozen, jzch.ids(keys).reshape(2, 2))
    np.testing.assert_array_equal(by_row, vectors.reshape(2, 2, -1))


IDS = jzch.ids([1])
WRITES = {
    "insert": lambda t, _: jzch.insert(t, IDS, np.ones((1, 2), np.float32)),
    "remove": lambda t, _: jzch.remove(t, IDS),
    "resize": lambda t, _: jzch.resize(t, 100),
    "lookup_grad": lambda t, _: jzch.lookup_grad(t, IDS, jnp.ones((1, 2))),
    "grad": lambda t, _: jzch.value_and_grad(lambda p: jzch.lookup(p["t"], IDS).sum())({"t": t}),
    "init": lambda t, _: UNIT_SGD.init(t),
    "partition": lambda t, _: jzch.optim.partition(UNIT_SGD, optax.sgd(1.0)).init({"t": t}),
    "checkpoint": lambda t, path: jzch.checkpoint.save(path / "run", {"t": t}),
    "fetch": lambda t, _: jzch.tiers.Tier(jzch.tiers.HostStore()).fetch(t, None, IDS),
    "publish": lambda t, path: jzch.serving.Publisher(path).publish(t),
}


@pytest.mark.parametrize("name", WRITES)
def test_training_or_changing_one_is_a_clear_error(name, tmp_path):
    with pytest.raises(TypeError, match="frozen one, which is read-only"):
        WRITES[name](freeze(jzch.Table.create(8, 2)), tmp_path)


def test_bad_arguments_are_refused():
    table = jzch.Table.create(8, 2)
    with pytest.raises(ValueError, match="dtype must be one of 'float32'"):
        freeze(table, "uint8")
    with pytest.raises(TypeError, match="portable must be True or False"):
        freeze(table, "int8", "yes")
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(freeze)(table)
    with pytest.raises(ValueError, match="sharding must be a NamedSharding"):
        freeze(table, sharding="x")


@pytest.mark.kernels
@pytest.mark.parametrize("portable", [False, True])
def test_a_cast_of_its_arrays_never_gives_a_wrong_number(rng, portable):
    table, keys, _ = filled(rng, 20)
    frozen = freeze(table, "int8", portable)
    with pytest.raises(TypeError, match="damaged frozen table"):
        jzch.lookup(jax.tree.map(lambda a: a.astype(jnp.float32), frozen), jzch.ids(keys))
    rounded = jax.tree.map(lambda a: a.astype(jnp.float32).astype(a.dtype), frozen)
    assert np.isnan(jzch.lookup(rounded, jzch.ids(keys))).all()
    with pytest.raises(ValueError, match="damaged"):
        jzch.items(rounded)


@pytest.mark.kernels
def test_a_garbled_index_reads_no_other_ids_row(rng):
    table, keys, vectors = filled(rng, 200)
    frozen = freeze(table, "float32")
    noise = rng.integers(2**32, size=frozen.index.shape, dtype=np.uint32)
    ids = jzch.ids(keys + random_keys(rng, 200))
    found = np.asarray(jzch.lookup(frozen.replace(index=jnp.asarray(noise)), ids, "zeros"))
    assert ((found[:200] == vectors).all(1) | ~found[:200].any(1)).all()
    assert not found[200:].any()


def test_a_tiered_table_is_frozen_with_its_store(rng):
    keys, vectors = random_keys(rng, 1024), normal(rng, 1024, 4)
    cache, tier = jzch.Table.create(128, 4, eviction=None), jzch.tiers.Tier(jzch.tiers.HostStore())
    for first in [*range(0, 1024, 64), 0]:
        ids = jzch.ids(keys[first : first + 64])
        cache, _ = tier.fetch(cache, None, ids)
        cache = jzch.insert(cache, ids, vectors[first : first + 64])
    cache, _ = tier.fetch(cache, None, jzch.ids(KEYS))  # These get reserved rows, which are no ids.
    full = jzch.insert(jzch.Table.create(1024, 4), jzch.ids(keys), vectors)
    assert_same_table(freeze(cache, "float32", tier=tier), full)
    for part in cache, tier.read(cache, ids):
        with pytest.raises(ValueError, match="cache of a store"):
            freeze(part)
