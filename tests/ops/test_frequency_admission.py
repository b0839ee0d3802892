"""frequency under admission, against a count of the batches that had each id."""

import collections

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from support.harness import UNIT_SGD, padded
from support.meshes import ONE, WIDTH, each_layout

import jzch
from jzch import _backend
from jzch._base import _counts
from jzch._base._format import UNCOUNTED, Layout

IDS, BATCH, STEPS = 1024, 64, 60
ASKED = jzch.ids(np.arange(IDS))
ROOMY = jzch.admit.after(3, memory=64)  # Its sketch never decays here, and no ids collide.


@jax.jit
def step(table, state, ids):
    grad = jzch.lookup_grad(table, ids, np.ones((BATCH, WIDTH), np.float32))
    updates, state = UNIT_SGD.update(grad, state, table)
    return optax.apply_updates(table, updates), state


def trained(table, tier=None, steps=STEPS):
    """The table, and the true count of each id."""
    rng, state, counts = np.random.default_rng(0), UNIT_SGD.init(table), collections.Counter()
    for _ in range(steps):
        batch = rng.zipf(1.2, BATCH) % IDS
        counts.update(set(batch.tolist()))
        if tier:
            table, state = tier.fetch(table, state, ASKED)
        table, state = step(table, state, jzch.ids(batch))
    return table, np.array([counts[key] for key in range(IDS)])


def estimates(table, steps=STEPS):
    return np.asarray(jzch.frequency(table, ASKED)) * steps


def assert_exact(table, counts):
    assert {0, 1, 2, 3, STEPS} <= set(counts)
    np.testing.assert_allclose(estimates(table), counts, 1e-6)


def test_held_and_waiting_ids_are_exact_until_the_sketch_decays():
    table = ONE.create(IDS, admission=ROOMY)
    assert not estimates(table).any()
    table, counts = trained(table)
    assert_exact(table, counts)
    with _backend.use("jax"):
        assert_exact(table, counts)
    table = jzch.insert(table, jzch.ids([IDS]), np.ones((1, WIDTH)))
    assert jzch.frequency(table, jzch.ids([IDS, None, 1])).tolist() == [0, 0, 1]


@each_layout("4-set-mesh", "2x4-explicit-both-axes", quick=["4-set-mesh"])
def test_meshes(layout):
    with layout.context():
        assert_exact(*trained(layout.create(IDS, admission=ROOMY)))


def test_under_vmap_and_in_a_loss():
    table, counts = trained(ONE.create(IDS, admission=ROOMY))

    def loss(table, ids):
        shares = jax.vmap(jzch.frequency, (None, 0))(table, ids.reshape(4, -1)).ravel()
        return (jzch.lookup(table, ids)[:, 0] * shares).sum()

    _, grad = jax.jit(jzch.value_and_grad(loss))(table, ASKED)
    np.testing.assert_allclose(jzch.items(grad)[1][:, 0] * STEPS, counts, 1e-6)


def test_a_collections_tables_count_apart():
    configs = dict.fromkeys("ab", jzch.TableConfig(IDS, WIDTH, admission=ROOMY))
    model = jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0))
    table, counts = trained(model.table("b"))
    model.set_table("b", table)
    assert_exact(model.table("b"), counts)
    assert not estimates(model.table("a")).any()


def test_a_tier():
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        admission = jzch.admit.with_probability(0.25)
        table, _ = trained(ONE.create(IDS, eviction=None, admission=admission), tier)
        plain, _ = trained(ONE.create(IDS, admission=admission))
        np.testing.assert_array_equal(estimates(table), estimates(plain))


def test_a_checkpoint_keeps_every_count_and_a_resize_those_of_held_ids(tmp_path):
    table, counts = trained(ONE.create(IDS, admission=ROOMY))
    jzch.checkpoint.save(tmp_path / "saved", table)
    like = ONE.create(IDS, admission=ROOMY)
    assert_exact(jzch.checkpoint.restore(tmp_path / "saved", like), counts)
    grown = jzch.resize(table, 2 * IDS)[0]
    np.testing.assert_allclose(estimates(grown), counts * (counts >= 3), 1e-6)
    assert jzch.stats(grown).waiting == jzch.stats(table).waiting


@pytest.mark.parametrize("n", [2, 5])
def test_a_sketch_that_decays_stays_within_the_documented_bounds(n):
    table = jzch.Table.create(IDS, WIDTH, segments=1, admission=jzch.admit.after(n, memory=1 / 8))
    table, counts = trained(table)
    halvings = jzch.stats(table).waiting / (n / 2 * table.rows / 8)
    errors = np.rint(estimates(table)) - counts
    assert -(n // 2) * halvings <= errors.min() < 0 < errors.max() <= n - 1
    assert np.abs(errors / np.maximum(counts, 1))[counts >= STEPS / 2].max() < 0.15


def test_a_sketch_that_forgets_in_every_update_gives_nan_and_not_zero():
    table = jzch.Table.create(IDS, WIDTH, admission=jzch.admit.after(2, memory=1 / 64), segments=1)
    state = UNIT_SGD.init(table)
    for i in range(10):
        table, state = step(table, state, padded([0, *range(100 * i + 1, 100 * i + BATCH)], BATCH))
    assert np.isnan(jzch.frequency(table, jzch.ids(0)))


def test_the_verdict_on_the_sketch_survives_a_resize_to_many_segments():
    table, counts = trained(ONE.create(IDS, admission=jzch.admit.after(2)))
    table = jzch.resize(table, IDS, segments=256)[0]
    assert np.abs(estimates(table) - counts).max() < 4


def test_admission_by_chance_is_right_on_average():
    admission, errors = jzch.admit.with_probability(0.25), []
    for seed in range(8):
        table, counts = trained(jzch.Table.create(IDS, WIDTH, seed=seed, admission=admission))
        errors.append(estimates(table) - counts)
    errors = np.array(errors)
    assert not errors[:, counts == 0].any()
    for chosen in counts == 1, (counts > 1) & (counts < STEPS / 2):
        assert abs(errors[:, chosen].mean()) < 0.15
        assert errors[:, chosen].std() < 4


@pytest.mark.parametrize("history", ["decayed", "stored with one mark for decay and admission"])
def test_counts_that_may_have_decayed_are_nan(history, tmp_path):
    if history == "decayed":
        table = ONE.create(IDS, admission=ROOMY, eviction=jzch.evict.lfu(2))
    else:
        table = ONE.create(IDS, admission=ROOMY)
        table = table.replace(layout=table.layout.at[..., Layout.SINCE].set(UNCOUNTED))
    jzch.checkpoint.save(tmp_path / "saved", trained(table, steps=3)[0])
    table = jzch.checkpoint.restore(tmp_path / "saved", ONE.create(IDS, admission=ROOMY))
    assert np.isnan(estimates(trained(table, steps=3)[0])).all()


@pytest.mark.parametrize("start", [2**30, 2**31, 3 * 2**30, 2**32])
def test_a_billion_updates_never_make_the_counts_look_usable(start):
    updates = np.array([start - 3], np.uint32)
    for _ in range(5):
        updates = _counts.marked(updates + np.uint32(1), decays=False)
    assert updates >= UNCOUNTED
    assert not _counts.only_waited(updates)
