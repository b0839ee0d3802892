"""frequency against a count of the batches that had each id."""

import collections

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from support.harness import UNIT_SGD, random_keys
from support.marks import slow_except
from support.meshes import ONE, WIDTH, each_layout
from support.served import Net

import jzch
from jzch import _backend

KEYS = random_keys(np.random.default_rng(3), 30)
ASKED, STEPS = jzch.ids([*KEYS, None, 1]).reshape(8, 4), 12
ONES = np.ones((16, WIDTH), np.float32)


@jax.jit
def step(table, state, ids, now):
    grad = jzch.lookup_grad(table, ids, ONES)
    updates, state = UNIT_SGD.update(grad, state, table, now=now)
    return optax.apply_updates(table, updates), state


def trained(table, tier=None):
    """The table, and the share of each of ASKED. Times and inserts are no updates."""
    rng, state, counts = np.random.default_rng(0), UNIT_SGD.init(table), collections.Counter()
    for i in range(STEPS):
        batch = [KEYS[n] for n in rng.zipf(1.3, 16) % len(KEYS)]
        counts.update(set(batch))
        if tier:
            table, state = tier.fetch(table, state, ASKED)
        table, state = step(table, state, jzch.ids(batch), 1000 * i)
    table = jzch.insert(table, jzch.ids([KEYS[1], 1]), ONES[:2], now=99_999)
    return table, np.reshape([counts[key] / STEPS for key in (*KEYS, None, 1)], ASKED.shape)


def assert_shares(table, wanted):
    np.testing.assert_allclose(jzch.frequency(table, ASKED), np.float32(wanted), 1e-6, strict=True)


@pytest.mark.parametrize(
    "eviction",
    slow_except([None], [None, jzch.evict.adaptive(), jzch.evict.lfu(), jzch.evict.ttl(5)]),
    ids=str,
)
def test_policies_that_keep_whole_counts(eviction):
    table = ONE.create(eviction=eviction)
    assert_shares(table, np.zeros(ASKED.shape))
    table, wanted = trained(table)
    assert_shares(table, wanted)
    with _backend.use("jax"):
        assert_shares(table, wanted)


@each_layout("4-set-mesh", "2x4-explicit-both-axes", quick=["4-set-mesh"])
def test_meshes(layout):
    with layout.context():
        assert_shares(*trained(layout.create()))


def test_a_resize_and_a_checkpoint_keep_it(tmp_path):
    table, wanted = trained(ONE.create())
    assert_shares(jzch.resize(table, 100)[0], wanted)
    jzch.checkpoint.save(tmp_path / "saved", {"table": table})
    assert_shares(
        jzch.checkpoint.restore(tmp_path / "saved", {"table": ONE.create(100)})["table"], wanted
    )


def test_a_collections_tables_count_apart():
    stack = Net().many.table("user")
    user, wanted = trained(stack)
    assert_shares(user, wanted)
    assert_shares(user.replace(_spec=Net().many.table("item")._spec), 0 * wanted)


def test_a_table_that_joins_a_trained_stack_counts_from_then(tmp_path):
    def collection(*names):
        configs = dict.fromkeys(names, jzch.TableConfig(100, WIDTH))
        return jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0))

    old, new = collection("a"), collection("a", "b")
    table, wanted = trained(old.table("a"))
    old.set_table("a", table)
    jzch.checkpoint.save(tmp_path / "saved", nnx.state(old))
    nnx.update(new, jzch.checkpoint.restore(tmp_path / "saved", nnx.state(new), missing="keep"))
    assert_shares(new.table("a"), wanted)
    new.set_table("b", trained(new.table("b"))[0])
    assert_shares(new.table("b"), wanted)
    assert_shares(new.table("a"), wanted / 2)


def test_a_tier_keeps_it_and_an_id_that_was_not_fetched_is_nan():
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        table, wanted = trained(ONE.create(64, eviction=None), tier)
        assert_shares(table, wanted)
        assert np.isnan(jzch.frequency(table, jzch.ids(2)))
        with pytest.raises(ValueError, match=r"tier\.read"):
            jzch.frequency(tier.read(table, ASKED), ASKED)


def test_counts_that_decay_are_refused():
    with pytest.raises(ValueError, match=r"lfu\(10\) decay"):
        jzch.frequency(ONE.create(eviction=jzch.evict.lfu(10)), ASKED)


@pytest.mark.parametrize(
    "options", [{"eviction": jzch.evict.lfu(2)}, {"admission": jzch.admit.after(2)}], ids=str
)
@pytest.mark.parametrize("start", ["created", "restored", "by stock Orbax"])
def test_counts_that_an_earlier_policy_spoiled_are_nan(options, start, tmp_path):
    def moved(table, like):
        jzch.checkpoint.save(tmp_path / "saved", table, overwrite=True)
        return jzch.checkpoint.restore(tmp_path / "saved", like)

    table = ONE.create(**options)
    if start == "restored":
        table = moved(trained(ONE.create())[0], table)
    elif start == "by stock Orbax":
        table = table.replace(layout=ONE.create().layout)
    table = moved(trained(table)[0], ONE.create(100, **options))
    table = trained(moved(table, ONE.create(100)))[0]
    held = jzch.locate(table, ASKED) >= 0
    assert held.any()
    np.testing.assert_array_equal(jzch.frequency(table, ASKED), np.where(held, np.nan, 0))


@each_layout("4-set-mesh", "8-explicit-set-mesh", "2x4-replicas", quick=["4-set-mesh"])
def test_the_updates_of_a_stack_are_none_of_its_frozen_tables(layout):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids, factor):
        loss = jzch.nnx.value_and_grad(
            lambda model: factor * sum(model(dict.fromkeys("ab", ids)).values()).sum()
        )
        optimizer.update(model, loss(model)[1])

    configs = dict.fromkeys("ab", jzch.TableConfig(100, WIDTH))
    guarded = jzch.optim.skip_nonfinite(optax.chain(jzch.optim.clip_by_global_norm(1), UNIT_SGD))
    with layout.context():
        sharding = jax.NamedSharding(layout.mesh, jax.P(layout.table))
        model = jzch.nnx.EmbedCollection(configs, sharding=sharding, rngs=nnx.Rngs(0))
        for of_b, keys in (guarded, [7, 8]), (jzch.optim.frozen(), [8]), (guarded, [7]):
            tx = jzch.optim.partition({"a": guarded, "b": of_b})
            optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
            for key in keys:
                for factor in 1.0, np.nan:
                    step(model, optimizer, jzch.ids([key] * 8), factor)
        shares = [jzch.frequency(model.table(name), jzch.ids([7, 8])) for name in "ab"]
    np.testing.assert_allclose(shares, [[2 / 4, 2 / 4], [2 / 3, 1 / 3]], 1e-6)


def test_a_frozen_table_is_refused():
    with pytest.raises(TypeError, match="needs a live table"):
        jzch.frequency(jzch.serving.freeze(ONE.create()), ASKED)
