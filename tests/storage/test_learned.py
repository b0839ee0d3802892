"""`init.learned()`, against a dict in which the learned vector is one more entry."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support.harness import (
    HYPER,
    OFFLOADED,
    OPTIMIZERS,
    apply,
    as_bags,
    assert_close,
    assert_same_bits,
    held,
    normal,
    padded,
    random_bags,
    random_keys,
    through_orbax,
)
from support.invariants import check_invariants
from support.marks import each_backend, slow_except
from support.meshes import ONE, each_layout
from support.oracle import DictTable

import jzch
from jzch.__main__ import main
from jzch._ops import _stream

WIDTH, BAGS, ENTRIES, NEGATIVES = 4, 8, 48, 8
KEYS = random_keys(np.random.default_rng(0), 120)
STRANGERS = random_keys(np.random.default_rng(1), 200)  # They reach every segment.
LEARNED, SHARED = jzch.init.learned(0.5), "the learned vector"


class Twin(DictTable):
    def __init__(self, table, rule="sgd", **hyper):
        super().__init__({SHARED: unseen(table)}, rule, **HYPER[rule] | hyper)

    def read(self, key):
        return self.vectors.get(key, self.vectors.get(SHARED, self.initial[SHARED]))

    def step(self, bags, cotangent, admitted, weights=None):
        """Trains on summed bags. `admitted` has the ids with a row after the step."""
        weights = weights or [[1] * len(bag) for bag in bags]
        start, before = self.read(SHARED), set(self.vectors)
        self.vectors |= dict.fromkeys(admitted - before, start)
        own = [[key if key in admitted else None for key in bag] for bag in bags]
        shared = [[None if key in {None, *before} else SHARED for key in bag] for bag in bags]
        self.update(own + shared, np.tile(cotangent, (2, 1)), weights=weights * 2)
        self.remove(before - admitted - {SHARED})

    def check(self, table, tolerance=2e-5):
        keys = KEYS + STRANGERS
        assert_close(jzch.lookup(table, jzch.ids(keys)), [*map(self.read, keys)], tolerance)
        unseen(table)


def unseen(table):
    """The vector of ids without a row, which must be the same bits for all of them."""
    vectors = np.asarray(jzch.lookup(table, jzch.ids(STRANGERS)))
    assert (vectors == vectors[0]).all()
    return vectors[0]


@functools.partial(jax.jit, static_argnums=0)
def step(tx, table, state, bags, negatives, cotangent):
    def loss(table):
        total = (jzch.lookup(table, bags).astype(jnp.float32) * cotangent[:BAGS]).sum()
        if negatives is None:
            return total
        return total + (jzch.lookup(table, negatives, touch=False) * cotangent[BAGS:]).sum()

    return apply(tx, table, state, jzch.value_and_grad(loss)(table)[1])


def run(table, twin, tx, steps=5, state=None, seed=0, negatives=False):
    rng, state = np.random.default_rng(seed), tx.init(table) if state is None else state
    for _ in range(steps):
        bags = random_bags(rng, KEYS, BAGS, ENTRIES // BAGS)
        weights = [normal(rng, len(bag)).tolist() for bag in bags]
        others = [KEYS[i] for i in rng.integers(len(KEYS), size=NEGATIVES * negatives)]
        cotangent = normal(rng, BAGS + len(others), WIDTH)
        batch = as_bags(bags, ENTRIES, weights), jzch.ids(others) if others else None
        table, state = step(tx, table, state, *batch, cotangent)
        singles = [[key] for key in others]
        twin.step(bags + singles, cotangent, held(table), weights + [[1]] * len(others))
    return table, state


def create(capacity=200, **options):
    return jzch.Table.create(capacity, WIDTH, init=LEARNED, **options)


def test_it_starts_as_the_normal_vector_of_the_id_zero():
    plain = jzch.Table.create(200, WIDTH, init=jzch.init.normal(0.5), seed=3)
    assert_close(unseen(create(seed=3)), jzch.lookup(plain, jzch.ids([0]))[0], 1e-7)
    assert not jzch.lookup(create(), jzch.ids([5, None]), unseen="zeros").any()
    assert not jzch.lookup(create(), jzch.ids([5, None]))[1].any()


@each_backend
def test_every_backend_matches_the_twin_as_ids_wait_and_are_evicted(backend):
    table = create(10, segments=2, admission=jzch.admit.after(2, memory=16))
    twin = Twin(table, "adam")
    table, _ = run(table, twin, OPTIMIZERS["adam"], 16)
    twin.check(table)
    check_invariants(table)
    stats = jzch.stats(table)
    assert min(stats.waiting, stats.evicted) > 0
    assert len(jzch.items(table)[0]) == stats.size


@pytest.mark.parametrize("rule", slow_except(["sgd"], OPTIMIZERS))
def test_each_rule_trains_it_as_a_row(rule):
    twin = Twin(table := create(), rule)
    twin.check(run(table, twin, OPTIMIZERS[rule])[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tx", "tolerance"),
    [
        ({}, jzch.optim.per_row(optax.adagrad(HYPER["adagrad"]["learning_rate"], 0, 0)), 2e-5),
        ({}, OFFLOADED["adagrad"], 2e-5),
        pytest.param({"memory": "host"}, OPTIMIZERS["adagrad"], 2e-5, marks=pytest.mark.kernels),
        pytest.param({"dtype": "bfloat16"}, OPTIMIZERS["adagrad"], 5e-2, marks=pytest.mark.kernels),
    ],
    ids=["per_row", "offload", "host", "bfloat16"],
)
def test_other_rules_and_memories(options, tx, tolerance):
    exact = {} if tx in (OFFLOADED["adagrad"], OPTIMIZERS["adagrad"]) else {"eps": 0}
    twin = Twin(table := create(**options), "adagrad", **exact)
    table, state = run(table, twin, tx)
    table, state = jzch.resize(table, 900, state)
    twin.check(run(table, twin, tx, 2, state, seed=1)[0], tolerance)


@each_layout(quick=["4-set-mesh"])
def test_a_mesh_matches_the_twin_with_untouched_ids(layout):
    with layout.context():
        twin = Twin(table := layout.create(200, init=LEARNED), "adagrad")
        twin.check(run(table, twin, OPTIMIZERS["adagrad"], negatives=True)[0])


def test_a_step_that_is_skipped_or_has_only_held_ids_leaves_it_alone():
    tx, twin = jzch.optim.skip_nonfinite(OPTIMIZERS["adam"]), Twin(table := create(), "adam")
    table, state = run(table, twin, tx, 2)
    before, ones = unseen(table), np.ones((BAGS, WIDTH), np.float32)
    for keys, cotangent in (sorted(held(table)), ones), (STRANGERS, ones * np.nan):
        bags = as_bags([[key] for key in keys[:BAGS]], ENTRIES, [[1]] * BAGS)
        table, state = step(tx, table, state, bags, None, cotangent)
        assert (unseen(table) == before).all()


def test_a_full_table_holds_its_capacity_and_keeps_the_vector():
    table = create(5, segments=1, eviction=None)
    before = unseen(table)
    with pytest.warns(jzch.TableFullWarning):
        table = jzch.insert(table, jzch.ids(KEYS[:9]), np.ones((9, WIDTH)))
    assert len(held(table)) == 5
    with pytest.warns(jzch.TableFullWarning):
        assert jzch.stats(table).load == 1
    assert (unseen(table) == before).all()
    assert jzch.top_k(table, before[None], 6)[1].present.sum() == 5


CONFIGS = {
    "a": jzch.TableConfig(200, WIDTH, init=LEARNED),
    "b": jzch.TableConfig(300, WIDTH, init=LEARNED, placement="table_wise"),
    "c": jzch.TableConfig(200, WIDTH, init=LEARNED),
    "plain": jzch.TableConfig(200, WIDTH),
    "wide": jzch.TableConfig(100, 2 * WIDTH, init=LEARNED),
}


@pytest.mark.kernels
def test_each_table_of_a_collection_has_its_own(rng, tmp_path):
    train_collection(ONE, rng, tmp_path)


@pytest.mark.slow
@each_layout("3-uneven-batch", "2x4-replicas")
def test_a_collection_on_a_mesh(layout, rng, tmp_path):
    train_collection(layout, rng, tmp_path)


def train_collection(layout, rng, folder):
    sharding = layout.shape and layout.create().weights.sharding
    embed = jzch.nnx.EmbedCollection(CONFIGS, sharding=sharding or None, rngs=nnx.Rngs(0))
    rules = dict.fromkeys(CONFIGS, OPTIMIZERS["adagrad"]) | {"c": jzch.optim.frozen()}
    tx = jzch.optim.partition(tables=rules)
    optimizer = nnx.Optimizer(embed, tx, wrt=nnx.Param)
    twins = {name: Twin(embed.table(name), "adagrad") for name in ("a", "b", "c", "wide")}

    @nnx.jit
    def train(embed, optimizer, batch, cotangent):
        def loss(embed):
            return (embed(batch, concatenate=True) * cotangent).sum()

        optimizer.update(embed, jzch.nnx.value_and_grad(loss)(embed)[1])

    for _ in range(3):
        bags = {name: random_bags(rng, KEYS, BAGS, ENTRIES // BAGS) for name in CONFIGS}
        cotangent = normal(rng, BAGS, 6 * WIDTH)
        train(embed, optimizer, {k: as_bags(v, ENTRIES) for k, v in bags.items()}, cotangent)
        own = dict(zip(CONFIGS, np.split(cotangent, WIDTH * np.arange(1, 5), 1), strict=True))
        for name in "a", "b", "wide":
            twins[name].step(bags[name], own[name], held(embed.table(name)))
    jzch.checkpoint.save(folder / "run", nnx.state(embed))
    other = jzch.nnx.EmbedCollection({name: CONFIGS[name] for name in "bc"}, rngs=nnx.Rngs(1))
    nnx.update(other, jzch.checkpoint.restore(folder / "run", nnx.state(other)))
    for model, names in (
        (embed, twins),
        (jzch.serving.freeze(embed, "float32"), twins),
        (other, "bc"),
    ):
        for name in names:
            twins[name].check(model.table(name))


@pytest.mark.parametrize("on_host", slow_except([True], [True, False]))
def test_it_and_its_state_survive_checkpoints_pickles_and_resizing(on_host, monkeypatch, tmp_path):
    monkeypatch.setattr(_stream, "is_read_on_host", lambda _: on_host)
    tx, twin = OPTIMIZERS["adam"], Twin(table := create(), "adam")
    saved = run(table, twin, tx, 2)
    assert_same_bits(pickle.loads(pickle.dumps(saved)), saved)
    assert_same_bits(through_orbax(tmp_path / "stock", saved, saved), saved)
    assert jzch.checkpoint.describe(tmp_path / "stock")["0"].capacity == 200
    jzch.checkpoint.save(tmp_path / "run", saved)
    larger = create(900, seed=5)
    table, state = jzch.checkpoint.restore(tmp_path / "run", (larger, tx.init(larger)))
    table, state = run(table, twin, tx, 1, state, seed=1)
    table, state = jzch.resize(table, 200, state)
    twin.check(run(table, twin, tx, 2, state, seed=2)[0])


def test_a_trained_table_can_start_to_learn_but_cannot_lose_its_vector(tmp_path):
    # Both have 6 rows, and the plain one has an id in the last.
    plain = jzch.Table.create(6, WIDTH, segments=1)
    plain = jzch.insert(plain, jzch.ids(KEYS[:6]), np.ones((6, WIDTH)))
    jzch.checkpoint.save(tmp_path / "plain", plain)
    with pytest.raises(ValueError, match="holds 6 ids"):
        jzch.checkpoint.restore(tmp_path / "plain", create(5, segments=1))
    table = jzch.checkpoint.restore(tmp_path / "plain", create())
    twin = Twin(table)
    assert not twin.read(SHARED).any()
    twin.insert(KEYS[:6], np.ones((6, WIDTH)))
    twin.check(run(table, twin, OPTIMIZERS["sgd"])[0])

    jzch.checkpoint.save(tmp_path / "learned", table)
    with pytest.raises(ValueError, match=r"would lose. Give it init=jzch.init.learned\(\)"):
        jzch.checkpoint.restore(tmp_path / "learned", jzch.Table.create(200, WIDTH))


@pytest.mark.kernels
@pytest.mark.parametrize("portable", slow_except([False], [False, True]))
def test_frozen_tables_and_their_files_keep_it_exactly(portable, tmp_path):
    twin = Twin(table := create())
    table, _ = run(table, twin, OPTIMIZERS["sgd"])
    frozen = jzch.serving.freeze(table, "float32", portable=portable)
    twin.check(frozen)
    jzch.serving.save(tmp_path / "file", jzch.serving.freeze(frozen, "int4"))
    assert (unseen(jzch.serving.load(tmp_path / "file")) == unseen(table)).all()
    assert not jzch.lookup(frozen, padded(STRANGERS[:1], 2), unseen="zeros").any()


def test_a_delta_carries_it_even_if_no_row_has_changed(tmp_path):
    twin = Twin(table := create(admission=jzch.admit.after(200)))
    with jzch.serving.Publisher(tmp_path) as publisher:
        publisher.publish(table)
        replica, first = jzch.serving.Replica(tmp_path), unseen(table)
        table, _ = run(table, twin, OPTIMIZERS["sgd"], 2)
        published = publisher.publish(table)
    assert (published.whole, published.changed) == (False, 0)
    replica.refresh()
    twin.check(replica.params)
    replica.refresh(version=1)
    assert (unseen(replica.params) == first).all()


@pytest.mark.parametrize("source", ["table", "frozen", "checkpoint", "file"])
def test_it_survives_arrow_and_an_export(source, tmp_path):
    twin = Twin(table := create())
    table, _ = run(table, twin, OPTIMIZERS["sgd"])
    frozen, saved = jzch.serving.freeze(table, "float32"), tmp_path / "saved"
    if source in ("table", "frozen"):
        data = jzch.interop.to_arrow(table if source == "table" else frozen).read_all()
    else:
        if source == "checkpoint":
            jzch.checkpoint.save(saved, {"t": table})
        else:
            jzch.serving.save(saved, {"t": frozen})
        main(["export", str(saved), "t", str(data := tmp_path / "t.parquet")])
    twin.check(jzch.interop.from_arrow(data, 200))

    embed = jzch.nnx.EmbedCollection({name: CONFIGS[name] for name in "ac"}, rngs=nnx.Rngs(0))
    other = unseen(embed.table("a"))
    embed.set_table("c", jzch.interop.from_arrow(data, into=embed.table("c")))
    twin.check(embed.table("c"))
    assert (unseen(embed.table("a")) == other).all()


def test_a_vector_that_has_diverged_is_not_served():
    table = create()
    with pytest.raises(ValueError, match="NaN or an infinity in its learned vector"):
        jzch.serving.freeze(table.replace(weights=table.weights.at[:, -1].set(np.inf)))


def test_a_tier_refuses_it():
    with (
        jzch.tiers.Tier(jzch.tiers.HostStore()) as tier,
        pytest.raises(NotImplementedError, match=r"init=learned\(\).*memory='host'"),
    ):
        tier.fetch(create(eviction=None), None, jzch.ids([1]))


@each_backend
def test_the_step_is_in_place(backend):
    table, tx = create(1_000_000), OPTIMIZERS["adagrad"]
    inputs = as_bags([[1]] * BAGS, ENTRIES), None, np.ones((BAGS, WIDTH), np.float32)
    donating = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    jzch.check_in_place(donating, table, tx.init(table), *inputs)
