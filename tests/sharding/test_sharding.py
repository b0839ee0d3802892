"""A table on a mesh does what it does on one device, which does what a dict does."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import (
    OPTIMIZERS,
    UNIT_SGD,
    apply,
    as_bags,
    assert_close,
    assert_matches,
    assert_same_bits,
    normal,
    oracle_for,
    padded,
    random_keys,
    train,
)
from support.invariants import check_invariants
from support.meshes import (
    ENTRIES,
    ONE,
    SINGLES,
    TX,
    WIDTH,
    Layout,
    crowd,
    each_layout,
    history,
    step,
    trained,
)
from support.oracle import entries

import jzch
from jzch._sharding._exchange import buffer_size


def assert_same_table(actual, expected):
    (keys, vectors), (expected_keys, expected_vectors) = jzch.items(actual), jzch.items(expected)
    np.testing.assert_array_equal(keys, expected_keys)
    np.testing.assert_allclose(vectors, expected_vectors, rtol=0, atol=1e-5, equal_nan=False)
    assert jzch.stats(actual) == jzch.stats(expected)
    check_invariants(actual)


def assert_replicas_agree(tree):
    for array in jax.tree.leaves(tree):
        first = {}
        for shard in array.addressable_shards:
            data = np.asarray(shard.data).tobytes()
            assert first.setdefault(str(shard.index), data) == data


def test_one_device_agrees_with_a_dict_while_it_has_room():
    roomy, _ = history()
    table = ONE.create()
    used = {key for each in roomy for bag in [each.singles, *each.bags] for key in bag} - {None}
    oracle, state = oracle_for(table, sorted(used), "adagradw"), TX.init(table)
    for each in roomy:
        table, state, (vectors, pooled, slopes, norm) = step(table, state, *each.batch())
        singles = [[key] for key in each.singles]
        assert_close(vectors, oracle.pool(singles))
        assert_close(pooled, oracle.pool(each.bags, "mean", each.weights))
        expected = [
            share * oracle.read(key) @ each.cotangents[1][bag]
            for bag, key, share in entries(each.bags, "mean")
        ]
        assert_close(np.asarray(slopes)[each.batch()[1].values.present], expected)

        shares = [[1]] * SINGLES + [
            np.divide(weights, max(len(bag) - bag.count(None), 1))
            for bag, weights in zip(each.bags, each.weights, strict=True)
        ]
        bags, cotangent, sums = singles + each.bags, np.concatenate(each.cotangents), {}
        for bag, key, share in entries(bags, "sum", shares):
            sums[key] = sums.get(key, 0) + share * cotangent[bag].astype(np.float64)
        assert_close(norm, np.linalg.norm(list(sums.values())))
        oracle.update(bags, cotangent, "sum", shares)
    assert_matches(table, oracle, state.inner)


@pytest.mark.parametrize("devices", [2, 3, 4, 8])
def test_the_crowded_batches_overflow_a_buffer(devices):
    each = history()[1][-2]
    own = set(each.singles[: SINGLES // devices])
    assert len(own) > buffer_size(SINGLES // devices + 1, devices)
    own.update(each.batch()[1].values.low[: ENTRIES // devices].tolist())
    assert len(own) > buffer_size((SINGLES + ENTRIES) // devices + 2, devices)


@each_layout(quick=["2x4-explicit-both-axes"])
def test_training_on_a_mesh_matches_one_device(layout):
    (table, state, outputs), (expected, _, expected_outputs) = trained(layout), trained(ONE)
    assert jzch.stats(expected).evicted > 1000
    assert jzch.stats(expected).dropped > 100
    for actual, wanted in zip(*map(jax.tree.leaves, (outputs, expected_outputs)), strict=True):
        assert_close(actual, wanted)
    assert_same_table(table, expected)
    assert jzch.optim.count(state) == len(outputs)
    assert_replicas_agree((table, state))


@each_layout(
    "3-uneven-batch",
    "8-explicit-set-mesh",
    "2x4-replicas",
    "2x4-explicit-both-axes",
    quick=["3-uneven-batch"],
)
def test_tables_and_their_state_are_made_sharded_and_stay_so(layout):
    sharding = NamedSharding(layout.mesh, P(layout.table))
    with layout.context():
        table = layout.create()
        made = [(table, TX.init(table)), trained(layout)[:2], jax.jit(TX.init)(table)]
    arrays = [array for array in jax.tree.leaves(made) if array.ndim]
    assert len(arrays) == 20
    for array in arrays:
        assert array.sharding.is_equivalent_to(sharding, array.ndim)


@each_layout("8-explicit-set-mesh", "2x4-replicas", quick=["2x4-replicas"])
def test_a_step_with_a_nan_on_one_device_is_skipped_on_all(layout):
    before = trained(layout)[:2]
    singles, bags, (first, second) = history()[1][-2].batch()
    first = first.copy()
    first[-1, 0] = np.nan
    copy = jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), before)
    with layout.context():
        table, state, _ = step(*copy, *layout.put((singles, bags, (first, second))))
    assert state.skipped == 1
    assert_same_bits((table, state.inner), (before[0], before[1].inner))


@jax.jit
def edit(table, inserted, vectors, removed):
    table = jzch.remove(jzch.insert(table, inserted, vectors), removed)
    return table, jzch.locate(table, inserted), jzch.lookup(table, inserted, unseen="zeros")


@each_layout("2x4-replicas", "2x4-explicit-both-axes", quick=["2x4-replicas"])
def test_inserts_and_removes_that_all_go_to_one_shard(layout, rng):
    table, expected, held = layout.create(), ONE.create(), {}
    for known in (400, 1200, 3000):  # With room, evicting, and dropping.
        inserted, removed = (
            [crowd()[i] for i in rng.integers(len(crowd()[:known]), size=n)] for n in (960, 320)
        )
        vectors = normal(rng, len(inserted), WIDTH)
        batch = jzch.ids(inserted), vectors, jzch.ids(removed)
        (table, *found), (expected, *wanted) = (
            edit(table, *layout.put(batch)),
            edit(expected, *batch),
        )
        assert_same_bits(found, wanted)
        assert_same_table(table, expected)
        assert_replicas_agree(table)
        held.update(zip(inserted, vectors.tolist(), strict=True))
        held = {key: vector for key, vector in held.items() if key not in removed}
        actual = dict(zip(*(array.tolist() for array in jzch.items(table)), strict=True))
        assert actual == held if known == 400 else actual.items() < held.items()
    assert jzch.stats(table).evicted
    assert jzch.stats(table).dropped


@pytest.mark.kernels
def test_updates_in_several_rounds_evict_as_one_device_does(rng):
    layout, tx = Layout((2,)), OPTIMIZERS["rowwise_adagrad"]
    tables = [each.create(120, segments=1) for each in (layout, ONE)]
    runs = [(table, tx.init(table)) for table in tables]
    keys = random_keys(rng, 400)
    assert buffer_size(96, 2) < 96
    for chosen in (keys[:96] * 2, keys[60:156] + keys[50:146], keys[100:292]):
        batch = jzch.ids(chosen), normal(rng, 192, WIDTH)
        runs = [train(tx, *run, *batch) for run in runs]
        assert_same_table(runs[0][0], runs[1][0])
    assert jzch.stats(runs[0][0]).evicted


def transformed(table, state, ids, bags, taken):
    """Microbatches under scan, with lookups under vmap, remat, cond and an inner scan."""

    def loss(params, ids, bags):
        table, gain = params
        bags = jzch.bags(bags.values, bags.lengths, bags.weights * gain)
        pool = jax.checkpoint(lambda: jzch.lookup(table, bags, combiner="sqrtn"))
        total = jnp.sum(jnp.sin(1 + pool()))
        rows = jax.vmap(lambda row: jzch.lookup(table, row, combiner="mean"))
        return total + jax.lax.cond(taken, lambda: jnp.sum(jnp.cos(1 + rows(ids))), lambda: 0.0)

    def microbatch(_, batch):
        return None, jzch.value_and_grad(loss)((table, 2.0), *batch)

    _, (losses, stacked) = jax.lax.scan(microbatch, None, (ids, bags))
    grad, slope = jzch.accumulate(stacked, mean=True)
    scanned = jzch.value_and_grad(
        lambda table: jnp.sum(jax.lax.map(lambda each: jzch.lookup(table, each), ids) ** 2)
    )
    table, state = apply(UNIT_SGD, table, state, jzch.accumulate([grad, scanned(table)[1]]))
    return table, state, (losses, slope)


@pytest.mark.parametrize(
    "layout",
    [Layout((4,)), Layout((2,), explicit=True, ambient=True)],
    ids=["auto", "explicit"],
)
@pytest.mark.slow
def test_lookups_under_transformations_and_accumulated(layout, rng):
    ids = jzch.ids(rng.integers(0, 60, (2, 8, 3)))
    lists = [[rng.integers(0, 60, n).tolist() for n in rng.integers(0, 5, 8)] for _ in range(2)]
    bags = [as_bags(each, 32, [normal(rng, len(bag)) for bag in each]) for each in lists]
    bags = jax.tree.map(lambda *leaves: np.stack(leaves), *bags)
    results = []
    for each in (layout, ONE):
        with each.context():
            table = each.create()
            args = table, UNIT_SGD.init(table), *each.put((ids, bags), None)
            results.append([jax.jit(transformed)(*args, taken) for taken in (True, False)])
    for (table, _, out), (expected, _, wanted) in zip(*results, strict=True):
        assert_same_table(table, expected)
        jax.tree.map(assert_close, out, wanted)


@pytest.mark.slow
def test_bfloat16_rounds_alike_on_a_mesh(rng):
    layout, runs = Layout((2, 2), "x", "y", explicit=True), []
    # Distinct ids, so that the order of a sum cannot change a rounding.
    batch = jzch.ids(crowd()[:400]), normal(rng, 400, WIDTH)
    for each in (layout, ONE):
        table = each.create(dtype=jnp.bfloat16)
        table, _ = train(UNIT_SGD, table, UNIT_SGD.init(table), *each.put(batch))
        assert_replicas_agree(table)
        runs.append((jzch.items(table), jzch.lookup(table, jzch.ids(crowd()[200:600]))))
    assert runs[0][1].dtype == jnp.bfloat16
    assert_same_bits(*runs)


@pytest.mark.parametrize(
    "layout", [Layout((4,)), Layout((2,), explicit=True)], ids=["auto", "explicit"]
)
def test_an_empty_batch_reads_zeros_and_counts_as_a_step(layout):
    table, tx = layout.create(), OPTIMIZERS["adam"]
    nothing, empty_bags = padded([], 0), jzch.bags([[], [], []])
    assert jzch.lookup(table, nothing).shape == (0, WIDTH)
    np.testing.assert_array_equal(jzch.lookup(table, empty_bags), np.zeros((3, WIDTH)))
    table, state = train(tx, table, tx.init(table), empty_bags, np.ones((3, WIDTH)))
    assert (jzch.stats(table).size, jzch.optim.count(state)) == (0, 1)
    check_invariants(table)


@pytest.mark.slow
def test_a_step_runs_eagerly_with_fewer_ids_than_devices():
    layout = Layout((4,), explicit=True, ambient=True)
    table, ids = layout.create(), jzch.ids([5, 6, 5])
    oracle = oracle_for(table, [5, 6], learning_rate=1.0)
    gradient = jzch.value_and_grad(lambda table: jzch.lookup(table, ids).sum())
    with pytest.raises(ValueError, match="set_mesh"):  # As from jax.value_and_grad.
        gradient(table)
    with layout.context():
        updates, _ = UNIT_SGD.update(gradient(table)[1], UNIT_SGD.init(table), table)
    oracle.update([[5], [6], [5]], np.ones((3, WIDTH)))
    assert_matches(optax.apply_updates(table, updates), oracle)


@pytest.mark.parametrize("stride", [8, 2**32])
def test_ids_with_a_common_factor_spread_evenly_over_the_shards(stride):
    count = 4000
    ids = jzch.ids(np.arange(count, dtype=np.uint64) * np.uint64(stride))
    table = jzch.insert(Layout((8,)).create(), ids, np.ones((count, WIDTH)))
    held = [np.sum(np.asarray(each.data)[..., 0]) for each in table.weights.addressable_shards]
    assert sum(held) == count
    # Each shard has one segment, and its count is binomial.
    assert np.abs(np.subtract(held, count / 8)).max() < 4 * math.sqrt(count / 8)


def test_only_rows_can_be_split():
    mesh = Layout((2,)).mesh
    for sharding in (NamedSharding(mesh, P(None, "x")), mesh, P("x")):
        with pytest.raises(ValueError, match="Only rows can be split"):
            jzch.Table.create(100, WIDTH, sharding=sharding)


def test_a_table_on_a_mesh_without_its_axes_is_refused():
    layout = Layout((2,))
    other = NamedSharding(Mesh(layout.mesh.devices, ("other",)), P())
    with pytest.raises(ValueError, match="does not fit the mesh"):
        jzch.lookup(jax.device_put(layout.create(), other), jzch.ids([1]))
