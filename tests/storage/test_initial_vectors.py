"""What an id reads before it has a row: random numbers that depend on the seed and id alone."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from support.harness import UNIT_SGD, assert_same_bits, random_keys, train

import jzch

pytestmark = pytest.mark.kernels


def initial(keys, features=17, capacity=64, **options):
    return np.asarray(jzch.lookup(jzch.Table.create(capacity, features, **options), jzch.ids(keys)))


@pytest.mark.parametrize("stride", [1, 2**32])
@pytest.mark.parametrize(
    ("init", "distribution"),
    [
        (jzch.init.normal(0.3), scipy.stats.norm(0, 0.3)),
        (jzch.init.uniform(-0.5, 2.0), scipy.stats.uniform(-0.5, 2.5)),
    ],
    ids=["normal", "uniform"],
)
def test_elements_are_independent_draws_from_the_distribution(init, distribution, stride):
    vectors = initial(np.arange(2000) * stride, init=init).astype(np.float64)
    assert scipy.stats.kstest(vectors.ravel(), distribution.cdf).pvalue > 1e-4
    assert scipy.stats.kurtosis(vectors.ravel()) == pytest.approx(distribution.stats("k"), abs=0.12)
    low, high = distribution.support()
    assert low <= vectors.min()
    assert vectors.max() <= high
    # Every pair among the elements of an id and of the next id, and among their squares.
    centred = np.hstack([vectors[:-1], vectors[1:]]) - distribution.mean()
    for columns in (centred, centred**2):
        assert np.abs(np.corrcoef(columns.T) - np.eye(34)).max() < 5 / np.sqrt(2000)


def test_the_default_is_normal_with_a_deviation_of_a_hundredth():
    assert initial(np.arange(2000)).std() == pytest.approx(0.01, rel=0.02)


def test_zeros_are_zeros(rng):
    np.testing.assert_array_equal(initial(random_keys(rng, 24), init=jzch.init.zeros()), 0)


def test_capacity_segments_and_batch_make_no_difference(rng):
    keys = random_keys(rng, 24)
    vectors = initial(keys, seed=3)
    assert_same_bits(initial(keys, seed=3, capacity=1000, segments=2, eviction=None), vectors)
    assert_same_bits(initial(keys[::-1], seed=3)[::-1], vectors)
    assert_same_bits(initial(keys[5:6], seed=3), vectors[5:6])


@pytest.mark.parametrize("seed", [1, 2, 2**32])
def test_another_seed_gives_unrelated_vectors(seed):
    first, second = initial(np.arange(2000)), initial(np.arange(2000), seed=seed)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 5 / np.sqrt(first.size)
    assert len(np.unique(np.vstack([first, second]), axis=0)) == 4000


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("features", [1, 17, 600])
def test_a_new_row_starts_from_exactly_what_its_id_read(rng, features, dtype):
    table, batch = jzch.Table.create(64, features, dtype=dtype), jzch.ids(random_keys(rng, 24))
    zero = np.zeros((24, features), np.float32)
    updated, _ = train(UNIT_SGD, table, UNIT_SGD.init(table), batch, zero)
    assert jzch.stats(updated).size == 24
    assert_same_bits(
        jzch.lookup(updated, batch, dtype=jnp.float32), jzch.lookup(table, batch, dtype=jnp.float32)
    )
