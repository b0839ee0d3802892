"""Slips and rare uses, each of which could give a wrong table without a word."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.harness import apply, assert_refused, held

import jzch


def test_inserts_alone_evict_the_oldest():
    table = jzch.Table.create(16, 1, segments=1)
    insert = jax.jit(jzch.insert)
    for key in range(40):
        table = insert(table, jzch.ids([key]), np.ones((1, 1)))
    assert held(table) == set(range(24, 40))


def test_a_table_restored_into_another_capacity_is_refused():
    saved = flax.serialization.to_bytes(jzch.Table.create(64, 4))
    table = flax.serialization.from_bytes(jzch.Table.create(500, 4), saved)
    with pytest.raises(TypeError, match="same size"):
        jzch.lookup(table, jzch.ids([1]))


def test_a_param_that_the_loss_sets_stays_set():
    def loss(model):
        model["linear"].bias[...] = jnp.full(1, 5.0)
        return model["linear"](model["embed"](jzch.ids([1]))).sum()

    rngs = nnx.Rngs(0)
    model = nnx.Dict(embed=jzch.nnx.Embed(10, 2, rngs=rngs), linear=nnx.Linear(2, 1, rngs=rngs))
    jzch.nnx.value_and_grad(loss)(model)
    assert model["linear"].bias[0] == 5


def test_an_ambiguous_list_of_stacked_gradients_is_refused():
    table = jzch.Table.create(10, 2)
    stacked = jax.vmap(lambda ids: jzch.lookup_grad(table, ids, jnp.ones(2)))(jzch.ids([1, 2]))
    with pytest.raises(ValueError, match="list of stacked gradients"):
        jzch.accumulate([stacked, stacked])


def test_the_longest_name_chooses_a_tables_optimizer():
    table = jzch.Table.create(10, 1, init=jzch.init.zeros())
    grad = jzch.lookup_grad(table, jzch.ids([1]), np.ones((1, 1)))
    params, grads = ({"user": leaf, "tower": {"user": leaf}} for leaf in (table, grad))
    tx = jzch.optim.partition({"user": jzch.optim.sgd(1.0), "tower.user": jzch.optim.sgd(2.0)})
    params, _ = apply(tx, params, tx.init(params), grads)
    assert jzch.items(params["user"])[1].item() == -1
    assert jzch.items(params["tower"]["user"])[1].item() == -2


def test_a_stock_optimizer_for_the_tables_is_refused():
    with pytest.raises(TypeError, match="To freeze a table"):
        jzch.optim.partition(optax.set_to_zero()).init(jzch.Table.create(10, 1))


@pytest.mark.kernels
@pytest.mark.parametrize("rate", [np.nan, np.inf, -0.1])
def test_a_schedule_that_goes_bad_is_an_error(rate):
    table, tx = jzch.Table.create(10, 1), jzch.optim.sgd(lambda _: rate)
    assert_refused("learning rate", tx, table, tx.init(table), jzch.ids([1]), np.ones((1, 1)))
