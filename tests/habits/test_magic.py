"""A table whose arrays went through floats has lost its ids, and nothing goes on using it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import KERNEL_ERRORS, UNIT_SGD, assert_refused, train, without_magic
from support.marks import each_backend, slow_except

import jzch
from jzch._backend import use

IDS, ONES, RUINED = jzch.ids(["jazz", "folk"]), np.ones((2, 2), np.float32), "ruins its ids"


@pytest.fixture
def intact():
    return jzch.insert(jzch.Table.create(64, 2, eviction=None), IDS, ONES)


@pytest.fixture
def table(intact):
    return jax.tree.map(lambda a: a.astype(jnp.float32).astype(a.dtype), intact)


def reads_nan_or_raises(table):
    try:
        return np.isnan(jzch.lookup(table, IDS)).all()
    except KERNEL_ERRORS as error:
        return RUINED in str(error)


@pytest.mark.kernels
def test_the_kernels_refuse_it(table):
    assert reads_nan_or_raises(table)
    assert_refused(RUINED, UNIT_SGD, table, UNIT_SGD.init(table), IDS, ONES)


@pytest.mark.slow
def test_the_jax_backend_reads_nan_and_writes_nothing(table):
    with use("jax"):
        assert np.isnan(jzch.lookup(table, IDS)).all()
        assert_refused(RUINED, UNIT_SGD, table, UNIT_SGD.init(table), IDS, ONES)


@each_backend
def test_a_table_of_zeros_is_refused_too(intact, backend):
    assert reads_nan_or_raises(jax.tree.map(jnp.zeros_like, intact))


def test_calls_on_the_host_refuse_it(table, tmp_path):
    tier = jzch.tiers.Tier(jzch.tiers.HostStore())
    for call in (
        jzch.stats,
        jzch.items,
        lambda table: jzch.resize(table, 128),
        lambda table: jzch.checkpoint.save(tmp_path / "saved", table),
        lambda table: tier.fetch(table, UNIT_SGD.init(table), IDS),
    ):
        with pytest.raises(ValueError, match=RUINED):
            call(table)
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("backend", slow_except(["native"], ["native", "jax"]))
def test_a_table_with_no_magic_number_trains(intact, backend):
    with use(backend):
        table = without_magic(intact)
        table, _ = train(UNIT_SGD, table, UNIT_SGD.init(table), IDS, 3 * ONES)
        assert jzch.lookup(table, IDS).tolist() == (-2 * ONES).tolist()
        assert np.isfinite(jzch.lookup(table, jzch.ids([1]))).all()
