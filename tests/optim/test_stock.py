"""Each transformation of optax, chained with a table's rule, is right or names the jzch way."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.harness import apply, assert_close
from support.marks import slow_except
from support.stock import STOCK

import jzch

ROWS = np.array([1, 1, 2])
# The sum for the first id has a NaN, and is larger than either of its terms.
COTANGENT = np.array([[1, 0.08], [np.nan, 0.08], [-3, 2]], np.float32)
WRAPPERS = {
    "flatten": optax.flatten,
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 1),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step > 0),
    "conditionally_transform": lambda tx: optax.conditionally_transform(tx, lambda step: step > 0),
    "masked": lambda tx: optax.masked(tx, True),
    "masked by rank": lambda tx: optax.masked(tx, lambda p: jax.tree.map(lambda a: a.ndim > 1, p)),
    "mechanize": optax.contrib.mechanize,
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, 0.1),
    "split_real_and_imaginary": optax.contrib.split_real_and_imaginary,
}


def assert_dense_or_named(around, by_example=False):
    """`around(sgd)` is the optimizer. With `by_example` it gets two gradients, stacked."""

    def step(tx, params, lookup, lookup_grad):
        tx = optax.with_extra_args_support(tx)
        grad = lookup_grad(params)
        extra = {"value": jnp.float32(1), "grad": grad, "value_fn": lambda p: lookup(p).sum()}
        updates, _ = tx.update(grad, tx.init(params), params, **extra)
        return lookup(optax.apply_updates(params, updates))

    def stacked(function):
        if not by_example:
            return function
        return lambda params: jax.vmap(lambda _: function(params))(np.arange(2))

    ids, table = jzch.ids(ROWS), jzch.Table.create(8, 2, init=jzch.init.zeros())
    sparse = jax.jit(
        lambda table: step(
            jzch.optim.partition(around(jzch.optim.sgd(0.5))),
            table,
            lambda table: jzch.lookup(table, ids),
            stacked(lambda table: jzch.lookup_grad(table, ids, COTANGENT)),
        )
    )
    try:
        actual = sparse(table)
    except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
        if "jzch.optim" not in str(error):
            raise
        return
    dense_grad = stacked(lambda dense: dense.at[ROWS].add(COTANGENT))
    expected = step(around(optax.sgd(0.5)), jnp.zeros((3, 2)), lambda w: w[ROWS], dense_grad)
    np.testing.assert_allclose(actual, expected, 1e-6)


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("name", slow_except(["zero_nans", "reduce_on_plateau", "identity"], STOCK))
def test_before_and_after_a_rule(name):
    by_example = name in ("dpsgd", "differentially_private_aggregate")
    assert_dense_or_named(lambda sgd: optax.chain(STOCK[name](), sgd), by_example)
    assert_dense_or_named(lambda sgd: optax.chain(sgd, STOCK[name]()))


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_around_a_rule(name):
    assert_dense_or_named(WRAPPERS[name])


def test_zero_nans_by_row_gives_the_dense_answer():
    tx = jzch.optim.per_row(optax.chain(optax.zero_nans(), optax.sgd(1.0)))
    table = jzch.Table.create(8, 2, init=jzch.init.zeros())
    table, _ = apply(tx, table, tx.init(table), jzch.lookup_grad(table, jzch.ids(ROWS), COTANGENT))
    assert_close(jzch.items(table)[1], [[0, -0.16], [3, -2]])


def test_the_way_that_is_named_for_reduce_on_plateau_gives_the_dense_answer():
    plateau = optax.contrib.reduce_on_plateau(0.5, patience=2)
    table, ids = jzch.Table.create(8, 2, init=jzch.init.zeros()), jzch.ids([4])
    with pytest.raises(TypeError, match=r"learning_rate \* plateau_state.scale"):
        jzch.optim.partition(optax.chain(jzch.optim.adam(0.1), plateau)).init(table)

    @jax.jit
    def step(table, state, plateau_state, loss):
        _, plateau_state = plateau.update({}, plateau_state, value=loss)
        tx = jzch.optim.adam(0.1 * plateau_state.scale)
        grad = jzch.lookup_grad(table, ids, jnp.full((1, 2), loss))
        return *apply(tx, table, state, grad), plateau_state

    run = table, jzch.optim.adam(0.1).init(table), plateau.init({})
    stock, dense = optax.chain(optax.adam(0.1), plateau), jnp.zeros((1, 2))
    state = stock.init(dense)
    for loss in np.float32([3, 2, 2, 2, 2, 2, 1]):
        run = step(*run, loss)
        updates, state = stock.update(jnp.full((1, 2), loss), state, dense, value=loss)
        dense += updates
    assert run[2].scale == 0.25
    assert_close(jzch.lookup(run[0], ids), dense, 1e-4)
