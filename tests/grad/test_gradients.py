"""Sparse gradients, against jax.grad on a dense twin of the table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import (
    OPTIMIZERS,
    UNIT_SGD,
    apply,
    assert_close,
    assert_matches,
    held,
    normal,
    oracle_for,
    random_keys,
)

import jzch

pytestmark = pytest.mark.kernels

KEYS = np.array(random_keys(np.random.default_rng(1), 12), np.uint64)
PICKS = np.random.default_rng(2).integers(12, size=(4, 5))


@pytest.fixture(scope="module")
def table():
    """It holds half of the ids."""
    table = jzch.Table.create(64, 3, init=jzch.init.normal(0.5))
    return jzch.insert(table, jzch.ids(KEYS[:6]), normal(np.random.default_rng(3), 6, 3))


def twin_of(table):
    return jzch.lookup(table, jzch.ids(KEYS))


def dense_lookup(table, picks, combiner=None):
    rows = table[picks]
    return rows if combiner is None else getattr(rows, combiner)(-2)


@jax.jit
def densify(table, grad):
    """A sparse gradient as a dense one over KEYS: what one step of SGD at rate 1 subtracts."""
    return twin_of(table) - twin_of(apply(UNIT_SGD, table, UNIT_SGD.init(table), grad)[0])


# Each loss is called as loss(score, table, batch), where score(table, ids) does one lookup.


def plain(score, table, batch):
    return score(table, batch)


def twice(score, table, batch):
    return score(table, batch[0]) * score(table, batch[1:], combiner="mean")


def nested_jit(score, table, batch):
    return jax.jit(lambda table: jax.jit(score)(table, batch))(table)


def jit_closing_over_the_table(score, table, batch):
    return jax.jit(lambda: score(table, batch))()


def one_jit_called_twice(score, table, batch):
    inner = jax.jit(score)
    return inner(table, batch[0]) + 2 * inner(table, batch[1])


def remat(score, table, batch):
    return jax.checkpoint(score)(table, batch)


def scan(score, table, batch):
    return jax.lax.scan(lambda c, ids: (jnp.sin(c) + score(table, ids), None), 0.0, batch)[0]


def reverse_scan_carrying_the_table(score, table, batch):
    def body(carry, ids):
        total = 0.5 * carry[1] + score(carry[0], ids)
        return (carry[0], total), total

    return jax.lax.scan(body, (table, 0.0), batch, reverse=True)[1].sum()


def vmap(score, table, batch):
    return jax.vmap(score, (None, 0))(table, batch) @ jnp.arange(1.0, 5.0)


def vmap_of_pooling_over_another_axis(score, table, batch):
    return jax.vmap(lambda ids: score(table, ids, combiner="sum"), 1)(batch) @ jnp.arange(5.0)


def cond(score, table, batch):
    def either(flag):
        return jax.lax.cond(
            flag, lambda: score(table, batch[0]), lambda: 3 * score(table, batch[1:])
        )

    first = score(table, batch[2])
    return either(first > 0) + 2 * either(first <= 0)


def remat_in_scan_in_jit(score, table, batch):
    return jax.jit(lambda table: scan(jax.checkpoint(score), table, batch))(table)


def stopped_output(score, table, batch):
    return score(table, batch[0]) * jax.lax.stop_gradient(score(table, batch[1]))


def stopped_table(score, table, batch):
    return score(table, batch[0]) * score(jax.lax.stop_gradient(table), batch[1])


def ids_that_depend_on_a_lookup(score, table, batch):
    return score(table, batch[jnp.argmax(jax.vmap(score, (None, 0))(table, batch))])


@pytest.mark.parametrize(
    "loss",
    [
        plain,
        twice,
        nested_jit,
        jit_closing_over_the_table,
        one_jit_called_twice,
        remat,
        scan,
        reverse_scan_carrying_the_table,
        vmap,
        vmap_of_pooling_over_another_axis,
        cond,
        remat_in_scan_in_jit,
        stopped_output,
        stopped_table,
        ids_that_depend_on_a_lookup,
    ],
)
def test_the_gradient_is_that_of_a_dense_twin(table, loss):
    def with_lookup(lookup):
        def loss_fn(params, batch):
            def score(table, ids, **options):
                return jnp.sin(lookup(table, ids, **options) @ params["w"]).sum()

            return loss(score, params["table"], batch)

        return loss_fn

    w = jnp.array([0.5, -1.0, 2.0])
    value, grads = jax.jit(jzch.value_and_grad(with_lookup(jzch.lookup)))(
        {"table": table, "w": w}, jzch.ids(KEYS[PICKS])
    )
    expected, twin = jax.jit(jax.value_and_grad(with_lookup(dense_lookup)))(
        {"table": twin_of(table), "w": w}, PICKS
    )
    assert_close(value, expected)
    assert_close(grads["w"], twin["w"])
    assert_close(densify(table, grads["table"]), twin["table"])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_frozen_copy_of_the_table_gets_no_gradient(table, wrap):
    def loss(lookup, table, frozen, batch):
        return jnp.sum(lookup(table, batch[0]) * jnp.sin(lookup(frozen, batch[1])))

    twin = twin_of(table)
    expected = jax.grad(loss, 1)(dense_lookup, twin, twin, PICKS)
    batch = jzch.ids(KEYS[PICKS])
    passed = jzch.value_and_grad(lambda table, frozen: loss(jzch.lookup, table, frozen, batch))
    assert_close(densify(table, wrap(passed)(table, table)[1]), expected)

    def closed_over(frozen):
        return jzch.value_and_grad(lambda table: loss(jzch.lookup, table, frozen, batch))(frozen)

    assert_close(densify(table, wrap(closed_over)(table)[1]), expected)


def test_each_table_gets_its_own_gradient_and_an_unused_one_gets_none(table):
    def loss(params):
        a, b = (jzch.lookup(params[name], jzch.ids([key])) for name, key in (("a", 1), ("b", 2)))
        return jnp.sum(a * b), {"a": a, "b": b}

    params = dict.fromkeys("abc", jzch.Table.create(64, 3))
    (_, aux), grads = jzch.value_and_grad(loss, has_aux=True)(params)
    params, _ = apply(UNIT_SGD, params, UNIT_SGD.init(params), grads)
    assert [held(params[name]) for name in "abc"] == [{1}, {2}, set()]
    assert_close(jzch.items(params["a"])[1], aux["a"] - aux["b"])
    assert_close(jzch.items(params["b"])[1], aux["b"] - aux["a"])


def test_a_branch_that_is_not_taken_admits_no_ids():
    def loss(table, flag):
        branches = [lambda k=k: jzch.lookup(table, jzch.ids([k])).sum() for k in (1, 2)]
        return jax.lax.cond(flag, *branches)

    table, grad_fn = jzch.Table.create(64, 3), jax.jit(jzch.value_and_grad(loss))
    for flag, key in ((True, 1), (False, 2)):
        updated, _ = apply(UNIT_SGD, table, UNIT_SGD.init(table), grad_fn(table, flag)[1])
        assert held(updated) == {key}


@pytest.mark.parametrize(("combiner", "power"), [("sum", 0), ("mean", 1), ("sqrtn", 0.5)])
def test_the_weights_of_a_bag_get_their_gradient(rng, table, combiner, power):
    picks, lengths = [0, 7, None, 0, 3, 11, 7], np.array([4, 0, 3], np.int32)
    values = jzch.ids([None if pick is None else int(KEYS[pick]) for pick in picks])
    shares = np.array([[1, 1, 0, 1, 0, 0, 0], [0] * 7, [0, 0, 0, 0, 1, 1, 1]]) / 3**power

    def loss(params):
        bags = jzch.bags(values, lengths, weights=params["weights"])
        return jnp.sin(jzch.lookup(params["table"], bags, combiner=combiner)).sum()

    def twin_loss(params):
        rows = params["table"][np.array([pick or 0 for pick in picks])]
        return jnp.sin((shares * params["weights"]) @ rows).sum()

    weights = jnp.asarray(normal(rng, 7))
    _, grads = jax.jit(jzch.value_and_grad(loss))({"table": table, "weights": weights})
    twin = jax.jit(jax.grad(twin_loss))({"table": twin_of(table), "weights": weights})
    assert_close(grads["weights"], twin["weights"])
    assert_close(densify(table, grads["table"]), twin["table"])


def test_a_scalar_and_a_list_feature_give_each_id_one_summed_update(rng):
    tx, table = OPTIMIZERS["adagradw"], jzch.Table.create(64, 3)
    oracle = oracle_for(table, [1, 2, 3], "adagradw")
    scalars, lists, cotangent = [1, 2], [[1, 3, 1], [2]], normal(rng, 4, 3)

    def loss(table):
        pooled = jzch.lookup(table, jzch.bags(lists), combiner="mean")
        return jnp.sum(jnp.concatenate([jzch.lookup(table, jzch.ids(scalars)), pooled]) * cotangent)

    table, state = apply(tx, table, tx.init(table), jzch.value_and_grad(loss)(table)[1])
    oracle.update([[1], [2], *lists], cotangent, "mean")
    assert_matches(table, oracle, state)


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("stacked", [False, True], ids=["list", "scan"])
def test_accumulated_microbatches_equal_one_batch(table, stacked, mean):
    def loss(params, batch):
        pooled = jzch.lookup(params["table"], batch, combiner="mean")
        return jnp.sin(pooled @ params["w"]).sum() + jzch.lookup(params["table"], batch).sum()

    grad_fn = jzch.value_and_grad(loss)
    tx, params = OPTIMIZERS["adagradw"], {"table": table, "w": jnp.array([0.5, -1.0, 2.0])}

    @jax.jit
    def accumulated(params, batch):
        if stacked:
            parts = jax.lax.scan(lambda _, ids: (None, grad_fn(params, ids)[1]), None, batch)[1]
        else:
            parts = [grad_fn(params, batch[i])[1] for i in range(4)]
        return jzch.accumulate(parts, mean=mean)

    batch = jzch.ids(KEYS[PICKS])
    full_fn = jzch.value_and_grad(lambda *args: loss(*args) / (4 if mean else 1))
    parts, full = accumulated(params, batch), jax.jit(full_fn)(params, batch)[1]
    assert_close(parts["w"], full["w"])
    assert_close(densify(table, parts["table"]), densify(table, full["table"]))
    a, b = (apply(tx, table, tx.init(table), grads["table"])[0] for grads in (parts, full))
    assert_close(twin_of(a), twin_of(b))
