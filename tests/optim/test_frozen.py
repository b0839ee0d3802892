"""A frozen table, or one that the loss gives no gradient, neither trains, admits nor evicts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from support.harness import OPTIMIZERS, apply, assert_same_bits, train
from support.marks import slow_except
from support.meshes import LAYOUTS, ONE
from support.tiering import batch, start

import jzch

ADAM, FROZEN = OPTIMIZERS["adam"], jzch.optim.frozen()
OLD, MIXED = jzch.ids(range(32)), jzch.ids(np.arange(16, 80))


def filled(table):
    return jzch.insert(table, OLD, np.ones((32, table.features)))


def stopped(table, w):
    return (lax.stop_gradient(jzch.lookup(table, MIXED)) * w).sum()


def live_but_stopped_later(table, w):
    return lax.stop_gradient(jzch.lookup(table, MIXED).sum()) * w


def in_scan(read, table, w):
    return lax.scan(lambda total, _: (total + read(table, w), None), w, length=2)[0]


def metric_of_a_scan(table, w):
    def body(total, _):
        return total * w, jzch.lookup(table, MIXED).sum()

    return lax.scan(body, w, length=2)[0]


def metric_in_the_carry(table, w):
    def body(carry, _):
        return (carry[0] * w, carry[1] + jzch.lookup(table, MIXED).sum()), None

    return lax.scan(body, (w, 0.0), length=2)[0][0]


LOSSES = {
    "stopped": stopped,
    "stopped later": live_but_stopped_later,
    "stopped table": lambda table, w: jzch.lookup(lax.stop_gradient(table), MIXED).sum() * w,
    "compared": lambda table, w: (jzch.lookup(table, MIXED) > 0).sum() * w,
    "in jit": jax.jit(stopped),
    "in remat": jax.checkpoint(stopped),
    "in scan": functools.partial(in_scan, stopped),
    "in cond": lambda table, w: lax.cond(w > 0, stopped, lambda _, w: w, table, w),
    "in vmap": lambda table, w: jax.vmap(stopped, (None, 0))(table, jnp.stack([w, w])).sum(),
    "after scan": lambda table, w: (
        w * lax.stop_gradient(in_scan(lambda t, _: jzch.lookup(t, MIXED).sum(), table, w))
    ),
    "metric of a scan": metric_of_a_scan,
    "metric in a carry": metric_in_the_carry,
    "metric of a remat": lambda *args: jax.checkpoint(
        lambda table, w: (w * w, jzch.lookup(table, MIXED).sum())
    )(*args)[0],
    "metric of a cond": lambda table, w: lax.cond(
        w > 0, lambda: (w * w, jzch.lookup(table, MIXED).sum()), lambda: (w, 0.0)
    )[0],
}


@pytest.mark.parametrize("loss", slow_except([stopped], LOSSES.values()), ids=LOSSES)
def test_a_lookup_that_the_loss_does_not_depend_on_names_no_id(loss):
    table = filled(jzch.Table.create(32, 2))
    _, (grad, dense) = jzch.value_and_grad(lambda both: loss(*both))((table, jnp.float32(2)))
    assert dense != 0
    assert jzch.items(grad)[0].size == 0
    assert_same_bits(jzch.items(apply(ADAM, table, ADAM.init(table), grad)[0]), jzch.items(table))


def test_a_pipeline_does_not_train_a_stopped_lookup():
    params = {"table": filled(jzch.Table.create(32, 2)), "w": jnp.float32(2)}
    tx = jzch.optim.partition(ADAM, optax.sgd(0.1))
    pipeline = jzch.pipeline.semi_sync(
        lambda p, ids: jzch.lookup(p["table"], ids),
        lambda p, vectors, _: lax.stop_gradient(vectors).sum() * p["w"],
        tx,
    )
    new, _, _ = pipeline.flush(params, tx.init(params), pipeline.init(params, MIXED))
    assert new["w"] != 2
    assert_same_bits(jzch.items(new["table"]), jzch.items(params["table"]))


@pytest.mark.parametrize(
    "layout", slow_except([ONE], [ONE, LAYOUTS["4-set-mesh"]]), ids=["one", "mesh"]
)
def test_frozen_changes_no_bit_and_is_saved(layout, tmp_path):
    with layout.context():
        table = filled(layout.create(32))
        new, state = train(FROZEN, table, FROZEN.init(table), MIXED, np.ones((64, table.features)))
        assert_same_bits(new, table)
        jzch.checkpoint.save(tmp_path / "saved", (new, state))
        _, state = jzch.checkpoint.restore(tmp_path / "saved", (table, FROZEN.init(table)))
    assert jzch.optim.count(state) == 1


def test_a_frozen_tier_keeps_its_vectors():
    sgd, tier = OPTIMIZERS["sgd"], jzch.tiers.Tier(jzch.tiers.HostStore())
    table, state = start(sgd)
    for n in range(8):
        if n == 4:
            trained, state = tier.items(table), FROZEN.init(table)
        table, state = tier.fetch(table, state, batch(n)[0])
        table, state = train(sgd if n < 4 else FROZEN, table, state, *batch(n))
    assert_same_bits(tier.items(table), trained)


@pytest.mark.parametrize("frozen", ["a", "b"])
@pytest.mark.parametrize(
    "layout", slow_except([ONE], [ONE, LAYOUTS["4-set-mesh"]]), ids=["one", "mesh"]
)
def test_one_table_of_a_stack_is_frozen_and_the_other_trains_as_ever(layout, frozen):
    def trained(optimizers):
        configs = dict.fromkeys("ab", jzch.TableConfig(32, 2))
        sharding = jax.NamedSharding(layout.mesh, jax.P("x")) if layout.shape else None
        model = jzch.nnx.EmbedCollection(configs, sharding=sharding, rngs=nnx.Rngs(0))
        for name in configs:
            model.set_table(name, filled(model.table(name)))
        assert len(model.stacks) == 1
        optimizer = nnx.Optimizer(model, jzch.optim.partition(optimizers), wrt=nnx.Param)
        loss = jzch.nnx.value_and_grad(
            lambda model: sum(model(dict.fromkeys("ab", MIXED)).values()).sum()
        )
        optimizer.update(model, loss(model)[1])
        return {name: jzch.items(model.table(name)) for name in configs}

    with layout.context():
        both, one = trained(ADAM), trained({"a": ADAM, "b": ADAM, frozen: FROZEN})
    untouched = (np.arange(32, dtype=np.uint64), np.ones((32, 2), np.float32))
    assert both[frozen][0].tolist() != list(range(32))
    assert_same_bits(one, both | {frozen: untouched})
