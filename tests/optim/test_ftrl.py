"""FTRL beyond what every rule is tested for: its zeros, its start, and its kinship with Adagrad."""

import jax
import numpy as np
import optax
import pytest
from support import runs, tiering
from support.harness import (
    HYPER,
    OFFLOADED,
    OPTIMIZERS,
    assert_close,
    assert_matches,
    assert_same_bits,
    by_id,
    normal,
    oracle_for,
    train,
)

import jzch

kernels = pytest.mark.kernels
KEYS = list(range(32))
IDS = jzch.ids(KEYS)
INITS = [jzch.init.normal(0.1), jzch.init.zeros()]
WARM_UP = optax.warmup_cosine_decay_schedule(0.0, 0.3, 3, 12)


def trained(tx, init, gradients):
    table = jzch.Table.create(64, 8, init=init)
    state = tx.init(table)
    for gradient in gradients:
        table, state = train(tx, table, state, IDS, gradient)
    return table, state


@kernels
@pytest.mark.parametrize("init", INITS, ids=repr)
@pytest.mark.parametrize("rate", [0.1, WARM_UP], ids=["constant", "schedule"])
def test_with_its_other_settings_at_zero_it_is_adagrad(rng, init, rate):
    gradients = normal(rng, 12, 32, 8)
    gradients[:2, :4] = 0  # Without Adagrad's eps, this is 0 / 0.
    ftrl, _ = trained(jzch.optim.ftrl(rate), init, gradients)
    adagrad, _ = trained(jzch.optim.adagrad(rate, eps=1e-30), init, gradients)
    np.testing.assert_array_equal(jzch.items(ftrl)[1], jzch.items(adagrad)[1])


@kernels
@pytest.mark.parametrize("init", INITS, ids=repr)
def test_weights_enter_and_leave_zero_as_in_numpy(rng, init):
    hyper, gradients = HYPER["ftrl"] | {"l1": 1.0}, normal(rng, 30, 32, 8)
    oracle = oracle_for(jzch.Table.create(64, 8, init=init), KEYS, "ftrl", **hyper)
    zeros = []
    for gradient in gradients:
        oracle.update([[key] for key in KEYS], gradient)
        zeros.append(np.array([oracle.vectors[key] == 0 for key in KEYS]))
    assert set(np.diff(np.int8(zeros), axis=0).ravel()) == {-1, 0, 1}
    table, state = trained(jzch.optim.ftrl(**hyper), init, gradients)
    assert_matches(table, oracle, state)
    np.testing.assert_array_equal(jzch.items(table)[1] == 0, zeros[-1])


@kernels
def test_under_a_schedule_it_follows_the_rates_of_each_step(rng):
    """McMahan's form, in which z takes the growth of 1 / rate from one step to the next."""
    rates, l1, beta = 0.5 * 0.7 ** np.arange(10), 0.5, 1.0
    gradients = normal(rng, 10, 32, 8)
    w, z, n, last = np.zeros((4, 32, 8))
    for rate, g in zip(rates, gradients, strict=True):
        n = n + g**2
        inverse = (beta + np.sqrt(n)) / rate
        z, last = z + g - (inverse - last) * w, inverse
        w = np.where(np.abs(z) <= l1, 0, (np.sign(z) * l1 - z) / inverse)
    tx = jzch.optim.ftrl(optax.exponential_decay(0.5, 1, 0.7), l1=l1, beta=beta)
    assert_close(jzch.items(trained(tx, jzch.init.zeros(), gradients)[0])[1], w)


@kernels
@pytest.mark.parametrize("hyper", [{}, {"l1": 5.0}, {"l1": 5.0, "l2": 1.0, "beta": 1.0}], ids=str)
@pytest.mark.parametrize("steps", [0, 3])
def test_an_inserted_vector_is_trained_on_and_not_erased(rng, hyper, steps):
    tx = jzch.optim.ftrl(0.01, **hyper)
    table, state = trained(tx, INITS[0], normal(rng, steps, 32, 8))
    vectors = np.float32(rng.choice([-1, 1], (32, 8)))
    table = jzch.insert(table, IDS, vectors)
    for scale, most in ((0, 0), (1e-25, 0.01), (1, 0.02)):
        table, state = train(tx, table, state, IDS, np.float32(scale) * normal(rng, 32, 8))
        assert np.abs(jzch.items(table)[1] - vectors).max() <= most * 1.001


@kernels
def test_an_inserted_zero_starts_with_no_z():
    tx = jzch.optim.ftrl(0.1, l1=1.0)
    table, state = trained(tx, jzch.init.zeros(), np.full((1, 32, 8), 3, np.float32))
    table = jzch.insert(table, IDS, np.zeros((32, 8)))
    table, _ = train(tx, table, state, IDS, np.full((32, 8), 0.5, np.float32))
    assert not jzch.items(table)[1].any()


@kernels
def test_a_gradient_of_nan_is_not_hidden_by_the_threshold():
    gradients = np.full((1, 32, 8), np.nan, np.float32)
    for init in INITS:
        assert np.isnan(jzch.items(trained(OPTIMIZERS["ftrl"], init, gradients)[0])[1]).all()


@pytest.mark.parametrize("name", ["l1", "l2", "beta"])
@pytest.mark.parametrize("value", [-1.0, np.nan, np.inf])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be finite"):
        jzch.optim.ftrl(0.1, **{name: value})


def test_its_settings_can_be_injected(rng):
    gradients = normal(rng, 3, 32, 8)
    injected = optax.inject_hyperparams(jzch.optim.ftrl)(**HYPER["ftrl"])
    tables = [trained(tx, INITS[0], gradients)[0] for tx in (injected, OPTIMIZERS["ftrl"])]
    assert_same_bits(*map(jzch.items, tables))


@pytest.mark.slow
def test_sharded_offloaded_and_restored_on_another_mesh_it_trains_as_on_one_device(tmp_path):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    plain, tx = OPTIMIZERS["ftrl"], OFFLOADED["ftrl"]
    expected = runs.advance(runs.create(1, 700, plain), range(6), tx=plain)
    jzch.checkpoint.save(tmp_path, runs.advance(runs.create(4, 700, tx), range(3), tx=tx))
    run = jzch.checkpoint.restore(tmp_path, runs.create(2, 900, tx))
    run = runs.advance(run, range(3, 6), tx=tx)
    assert run["state"].tables.rows.sharding.memory_kind == "pinned_host"
    assert_same_bits(by_id(**run), by_id(**expected))


def test_tiered_resized_and_restored_it_trains_as_a_plain_table(tmp_path):
    tx = OPTIMIZERS["ftrl"]
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        run = tiering.train(tx, *tiering.start(tx), range(10), tier)
        jzch.checkpoint.save(tmp_path, run, tier=tier)
        assert tier.stats().loaded > 0
    table, state = jzch.checkpoint.restore(tmp_path, tiering.start(tx, 1000))
    table, state = jzch.resize(table, tiering.IDS, state)
    table, _ = tiering.train(tx, table, state, range(10, 20))
    assert_same_bits(jzch.items(table), jzch.items(tiering.plain_run("ftrl", 20)[0]))
