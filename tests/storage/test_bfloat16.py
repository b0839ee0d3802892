"""A bfloat16 table computes in float32 and rounds its rows stochastically, yet repeatably."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import OPTIMIZERS, UNIT_SGD, assert_same_bits, normal, state_of, train

import jzch

pytestmark = pytest.mark.kernels

IDS, FEATURES = 64, 130
GAP = 2.0**-7  # between neighbouring bfloat16 numbers from 1 to 2


def moved(start, change, steps=1, seed=0, keys=range(IDS)):
    """The rows, in the order of their ids, after adding `change` to `start` at each step."""
    shape, batch = (IDS, FEATURES), jzch.ids(list(keys))
    table = jzch.Table.create(IDS, FEATURES, dtype=jnp.bfloat16, seed=seed)
    table = jzch.insert(table, batch, np.full(shape, start, np.float32))
    state = UNIT_SGD.init(table)
    for _ in range(steps):
        table, state = train(UNIT_SGD, table, state, batch, np.full(shape, -change, np.float32))
    return np.asarray(jzch.items(table)[1], np.float64)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("fraction", [0.0, 1 / 64, 0.25, 0.5, 0.9, 1.0])
def test_the_farther_neighbour_is_chosen_in_proportion(sign, fraction):
    rows = sign * moved(sign * 1.0, sign * fraction * GAP)
    assert set(np.unique(rows)) <= {1.0, 1.0 + GAP}
    error = np.sqrt(fraction * (1 - fraction) / rows.size)
    assert abs(np.mean(rows > 1) - fraction) <= 4 * error


def test_each_row_and_each_column_draws_its_own_numbers():
    up = moved(1.0, GAP / 2) > 1
    assert len(np.unique(up, axis=0)) == IDS
    assert len(np.unique(up.T, axis=0)) == FEATURES
    for agree in (up[1:] == up[:-1], up[:, 1:] == up[:, :-1]):
        assert abs(agree.mean() - 0.5) < 4 * 0.5 / np.sqrt(agree.size)


def test_steps_too_small_for_rounding_to_nearest_add_up():
    climbed = (moved(1.0, GAP / 8, steps=32) - 1) / GAP
    # With fresh draws at each step this is binomial. The same draws would give a variance of 112.
    assert climbed.mean() == pytest.approx(4, abs=0.1)
    assert climbed.var() == pytest.approx(3.5, abs=0.3)


def test_rounding_repeats_in_any_batch_order_and_differs_by_seed():
    first = moved(1.0, GAP / 2, steps=2)
    assert_same_bits(moved(1.0, GAP / 2, steps=2, keys=reversed(range(IDS))), first)
    assert np.mean(moved(1.0, GAP / 2, steps=2, seed=1) != first) > 0.5


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_values_that_are_not_finite_survive_rounding(value):
    np.testing.assert_array_equal(moved(1.0, value), np.full((IDS, FEATURES), value))


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_an_update_is_the_float32_one_rounded_to_a_neighbour(rng, rule):
    tx, batch = OPTIMIZERS[rule], jzch.ids(range(24))
    start, cotangent = normal(rng, 24, 17).astype(jnp.bfloat16), normal(rng, 24, 17)

    def result(dtype):
        table = jzch.insert(jzch.Table.create(64, 17, dtype=dtype), batch, start.astype(dtype))
        table, state = train(tx, table, tx.init(table), batch, cotangent)
        rows = np.asarray(jzch.locate(table, batch))
        return np.asarray(jzch.items(table)[1], np.float32), state, rows

    (bf16, *bf16_state), (f32, *f32_state) = result(jnp.bfloat16), result(jnp.float32)
    above_floor = (bf16.view(np.int32) >> 16) - (f32.view(np.int32) >> 16)
    assert set(np.unique(above_floor)) == {0, 1}
    if rule != "sgd":
        np.testing.assert_allclose(
            state_of(rule, *bf16_state), state_of(rule, *f32_state), rtol=1e-6
        )
