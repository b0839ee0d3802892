"""Growing and shrinking a live table, against a twin that had room all along."""

import jax
import numpy as np
import pytest
from flax import nnx
from support.harness import OPTIMIZERS, assert_close, assert_same_bits, held, normal, padded, train
from support.invariants import check_invariants
from support.marks import needs_devices

import jzch

SIZE = 64


def run(tx, table, state, batches):
    rng = np.random.default_rng(0)
    for keys in batches:
        table, state = train(tx, table, state, padded(keys, SIZE), normal(rng, SIZE, 3))
    return table, state


def trained(tx, capacity, batches, **options):
    table = jzch.Table.create(capacity, 3, seed=5, **options)
    return run(tx, table, tx.init(table), batches)


EARLY = [range(0, 64), range(30, 90), range(0, 10)]
LATE = [range(5, 69), range(80, 120)]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rule", "dtype", "start"),
    [("sgd", "float32", 100), ("adagradw", "bfloat16", 100), ("adam", "float32", 1000)],
)
def test_a_resized_table_trains_on_as_if_it_always_had_that_size(rule, dtype, start):
    tx = OPTIMIZERS[rule]
    old, old_state = trained(tx, start, EARLY, dtype=dtype)
    table, state = run(tx, *jzch.resize(old, 300, old_state), LATE)
    twin, _ = run(tx, *trained(tx, 300, EARLY, dtype=dtype), LATE)
    assert_same_bits(jzch.items(table), jzch.items(twin))
    assert jzch.stats(table) == jzch.stats(twin)
    assert held(jzch.prune(table, idle=2, min_touches=3)) == {*range(5, 10), *range(30, 64)}
    assert jzch.optim.count(state) == 5
    assert held(old) == set(range(90))
    check_invariants(table)


@pytest.mark.slow
@needs_devices(3)
def test_a_sharded_table_grows_a_few_segments_at_a_time_and_stays_sharded(monkeypatch):
    monkeypatch.setattr("jzch._ops._resize._BYTES_AT_ONCE", 4000)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:3], ("x",)), jax.P("x"))
    tx = OPTIMIZERS["adam"]
    old, state = trained(tx, 100, EARLY, sharding=sharding)
    table, state = jzch.resize(old, 300, state)
    assert table.weights.sharding == state.tables.rows.sharding == old.weights.sharding
    keys, vectors = jzch.items(run(tx, table, state, LATE)[0])
    expected = jzch.items(run(tx, *trained(tx, 300, EARLY), LATE)[0])
    assert keys.tolist() == expected[0].tolist()
    assert_close(vectors, expected[1])


@pytest.mark.parametrize(
    ("eviction", "best"),
    [(jzch.evict.lru(), range(80, 90)), (None, range(80, 90)), (jzch.evict.lfu(), range(10))],
)
def test_a_shrink_loses_ids_only_if_asked_and_then_keeps_the_best(eviction, best):
    tx = OPTIMIZERS["sgd"]
    old, state = trained(tx, 100, [range(10), range(64), range(80, 90)], eviction=eviction)
    with pytest.raises(ValueError, match=r"at least 74, or pass evict=True"):
        jzch.resize(old, 10, state)
    table, _ = jzch.resize(old, 10, state, evict=True)
    assert (held(table), jzch.stats(table).removed) == (set(best), 64)
    assert_same_bits(*(jzch.lookup(each, jzch.ids(best)) for each in (table, old)))


def test_the_tables_own_state_is_found_or_asked_for():
    tx, table = OPTIMIZERS["rowwise_adagrad"], jzch.Table.create(100, 3, seed=5)
    both = tx.init({"a": table, "b": table})
    with pytest.raises(ValueError, match="name="):
        jzch.resize(table, 300, both)
    bigger, state = jzch.resize(table, 300, both, name="b")
    assert state.tables["a"].rows is both.tables["a"].rows
    assert state.tables["b"].rows.shape[:2] == bigger.weights.shape[:2]
    with pytest.raises(ValueError, match="no state that belongs"):
        jzch.resize(table, 300, trained(tx, 100, EARLY)[1])


def test_an_nnx_model_grows_with_its_optimizer():
    @nnx.jit
    def step(model, optimizer, ids):
        optimizer.update(model, jzch.nnx.value_and_grad(lambda m: m(ids).sum())(model)[1])

    ends = []
    for capacity in (10, 300):
        model = jzch.nnx.Embed(capacity, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, jzch.optim.partition(OPTIMIZERS["adam"]), wrt=nnx.Param)
        step(model, optimizer, padded(range(10), SIZE))
        model.table, optimizer.opt_state = jzch.resize(model.table, 300, optimizer.opt_state)
        step(model, optimizer, padded(range(64), SIZE))
        ends.append(jzch.items(model.table))
    assert_same_bits(*ends)


def test_a_full_table_grows_a_little_and_loses_nothing():
    old, state = trained(OPTIMIZERS["sgd"], 20, [range(i, i + 64) for i in range(0, 640, 64)])
    assert len(held(old)) > 30
    assert held(jzch.resize(old, 30, state, evict=True)[0]) == held(old)


def test_ids_with_equal_scores_can_be_evicted_down_to_the_capacity():
    ids, vectors = jzch.ids(np.arange(20_000)), np.arange(20_000, dtype=np.float32)[:, None]
    table = jzch.insert(jzch.Table.create(20_000, 1), ids, vectors)
    kept, found = jzch.items(jzch.resize(table, 10_000, evict=True)[0])
    assert len(kept) == 10_000
    np.testing.assert_array_equal(found[:, 0], kept)
