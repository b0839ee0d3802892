"""A checkpoint opens on other meshes, placements and capacities, and training goes on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from support.harness import (
    OPTIMIZERS,
    apply,
    assert_matches,
    assert_same_bits,
    normal,
    oracle_for,
    through_orbax,
)
from support.invariants import check_invariants
from support.marks import needs_devices, slow_except
from support.runs import KEYS, TX, advance, batches, create, split

import jzch
from jzch.checkpoint import _stored, restore, save


def contents(table, rows=None):
    """Each id's stamp, score, vector and state as bytes, read from the arrays with NumPy."""
    slots, weights = np.asarray(table.slots), np.asarray(table.weights)
    columns = [slots[..., 2:], weights, *([] if rows is None else [np.asarray(rows)])]
    ids = slots[..., :2].copy().view(np.uint64)[..., 0]
    places = zip(*np.nonzero(slots[..., 3] >> 31), strict=True)
    found = {int(ids[at]): [column[at].tobytes() for column in columns] for at in places}
    assert found
    return found


def summary(run):
    table, state = run["table"], run["state"]
    counts = {k: v for k, v in jzch.stats(table).items() if k not in ("capacity", "load")}
    return contents(table, state.tables.rows), counts, int(jzch.optim.count(state))


def shardings(tree):
    return [(leaf.sharding, leaf.committed) for leaf in jax.tree.leaves(tree)]


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """The checkpoint of a table that evicts on 4 devices, that run, and the run 6 steps later."""
    path, run = tmp_path_factory.mktemp("full") / "run", advance(create(4, seed=5), range(14))
    later = advance(run, range(14, 20))
    assert 0 < jzch.stats(run["table"]).evicted < jzch.stats(later["table"]).evicted
    save(path, run)
    return path, run, later


@pytest.mark.parametrize("devices", [1, 2, 3, 8])
def test_another_device_count_trains_on_with_the_same_victims_and_bits(full, devices):
    path, run, later = full
    like = create(devices)
    restored = restore(path, like)
    assert summary(restored) == summary(run)
    assert shardings(restored) == shardings(like)
    assert_same_bits(like, create(devices))
    check_invariants(restored["table"])
    if devices in (1, 3):
        assert summary(advance(restored, range(14, 20))) == summary(later)


def test_padding_is_dropped_again(full, tmp_path):
    path, _, later = full
    save(tmp_path, advance(restore(path, create(3)), range(14, 17)))
    assert summary(advance(restore(tmp_path, create(4)), range(17, 20))) == summary(later)


def test_the_same_tree_comes_back_bit_for_bit_and_stock_orbax_reads_it(full):
    path, run, _ = full
    assert_same_bits(restore(path, create(4)), run)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_bits(checkpointer.restore(path, create(4)), run)


@pytest.mark.parametrize("devices", [pytest.param(n, marks=needs_devices(n)) for n in (1, 2, 8)])
def test_stock_orbax_restores_on_any_mesh_that_divides_the_segments(full, tmp_path, devices):
    _, run, later = full
    restored = through_orbax(tmp_path / "run", run, create(devices))
    assert summary(restored) == summary(run)
    assert len(restored["table"].weights.sharding.device_set) == devices
    assert summary(restore(tmp_path / "run", create(3))) == summary(run)
    if devices == 1:
        assert summary(advance(restored, range(14, 20))) == summary(later)


@pytest.mark.parametrize("devices", slow_except([1], [1, 3]))
def test_a_larger_capacity_keeps_ids_scores_state_and_counters(full, devices):
    path, run, _ = full
    like = create(devices, 400)
    restored = restore(path, like)
    assert summary(restored) == summary(run)
    assert shardings(restored) == shardings(like)
    check_invariants(restored["table"])


@pytest.mark.parametrize("rule", ["sgd", "adagradw", "adam"])
def test_twice_the_capacity_trains_on_like_the_oracle(tmp_path, rule):
    tx, keys = OPTIMIZERS[rule], KEYS[:200]
    run = create(tx=tx, seed=3, init=jzch.init.normal(1.0))
    oracle = oracle_for(run["table"], keys, rule)
    save(tmp_path, advance(run, range(3), keys[:90], tx))
    run = advance(restore(tmp_path, create(capacity=200, tx=tx)), range(3, 6), keys, tx)
    for ids, cotangent in [*batches(range(3), keys[:90]), *batches(range(3, 6), keys)]:
        oracle.update([[key] for key in ids], cotangent)
    assert_matches(run["table"], oracle, run["state"])
    check_invariants(run["table"])


def test_a_row_that_insert_reused_still_starts_with_no_state(tmp_path):
    run = advance(create(), range(2), KEYS[:48])
    table = jzch.remove(run["table"], jzch.ids(KEYS[:48]))
    run["table"] = jzch.insert(table, jzch.ids(KEYS[:48]), np.ones((48, 4), np.float32))
    save(tmp_path, run)
    restored = restore(tmp_path, create(capacity=200))
    assert summary(advance(restored, [2], KEYS[:48])) == summary(advance(run, [2], KEYS[:48]))


def test_bfloat16_is_rehashed_exactly(tmp_path, rng):
    table = jzch.Table.create(100, 4, jnp.bfloat16)
    table = jzch.insert(table, jzch.ids(KEYS[:48]), normal(rng, 48, 4))
    save(tmp_path, table)
    assert contents(restore(tmp_path, jzch.Table.create(50, 4, jnp.bfloat16))) == contents(table)


@pytest.mark.parametrize(("devices", "capacity"), [(1, 100), (3, 100), (1, 400)])
def test_it_reads_a_few_segments_at_a_time(full, tmp_path, monkeypatch, devices, capacity):
    _, run, _ = full
    limit = 2 * run["table"].weights[0].nbytes
    monkeypatch.setattr(_stored, "BLOCK_BYTES", limit)
    save(tmp_path, restore(full[0], create()))
    sizes, read = [], _stored.Stored.read

    def measured(*args):
        array = read(*args)
        sizes.append(array.nbytes)
        return array

    monkeypatch.setattr(_stored.Stored, "read", measured)
    assert summary(restore(tmp_path, create(devices, capacity))) == summary(run)
    assert 0 < max(sizes) <= limit < run["table"].weights.nbytes / 2


@pytest.mark.parametrize("capacity", [20, 90])
def test_too_little_capacity_gives_the_size_needed(full, capacity):
    path, run, _ = full
    size = jzch.stats(run["table"]).size
    with pytest.raises(ValueError, match=f"'table' holds {size} ids.* at least {size}"):
        restore(path, create(capacity=capacity))


def test_ids_that_overflow_one_segment_are_not_lost_silently(tmp_path):
    table = jzch.Table.create(400, 4)
    ids = jzch.ids(KEYS[:290])
    save(tmp_path, jzch.insert(table, ids, np.ones((290, 4), np.float32)))
    like = jzch.Table.create(100, 4)
    assert like.rows >= 290
    with pytest.raises(ValueError, match="at least 290"):
        restore(tmp_path, like)


def test_another_width_is_an_error(full):
    with pytest.raises(ValueError, match="'table' was saved with 4 features, but `like` has 8"):
        restore(full[0], jax.eval_shape(lambda: create(features=8)))


@pytest.mark.parametrize("capacity", [100, 400])
def test_the_weights_alone_evaluate(full, capacity):
    path, run, _ = full
    table = restore(path, jax.eval_shape(lambda: jzch.Table.create(capacity, 4)))
    held = dict(zip(*(each.tolist() for each in jzch.items(run["table"])), strict=True))
    initial = np.asarray(jzch.lookup(create(seed=5)["table"], jzch.ids(KEYS))).tolist()
    expected = [held.get(key, vector) for key, vector in zip(KEYS, initial, strict=True)]
    assert np.asarray(jzch.lookup(table, jzch.ids(KEYS))).tolist() == expected


def test_an_abstract_table_is_never_built_whole_on_one_device(full):
    path, run, _ = full
    like = jax.eval_shape(lambda: create(2))
    with pytest.raises(ValueError, match=r"'table' is split over .*'x'.*jax\.set_mesh"):
        restore(path, like)
    with jax.set_mesh(split(2).mesh):
        ambient = restore(path, like)
    everywhere = jax.NamedSharding(split(2).mesh, jax.P())
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere)
    beside = restore(path, {**like, "state": like["state"]._replace(count=count)})
    for restored in (ambient, beside):
        arrays = jax.tree.leaves((restored["table"], restored["state"].tables))
        assert {array.sharding for array in arrays} == {split(2)}
        assert summary(restored) == summary(run)


@needs_devices(4)
def test_an_explicit_mesh_with_replicas_takes_a_larger_abstract_table(full):
    path, run, _ = full
    mesh = jax.make_mesh((2, 2), ("data", "rows"))
    sharding = jax.NamedSharding(mesh, jax.P("rows"))

    def larger():
        table = jzch.Table.create(400, 4, sharding=sharding)
        return {"table": table, "state": TX.init(table)}

    with jax.set_mesh(mesh):
        restored = restore(path, jax.eval_shape(larger))
    assert summary(restored) == summary(run)
    for array in jax.tree.leaves((restored["table"], restored["state"].tables)):
        assert array.sharding.is_equivalent_to(sharding, array.ndim)
    for shard in restored["table"].weights.addressable_shards:
        assert_same_bits(shard.data, np.asarray(restored["table"].weights)[shard.index])


def test_an_asynchronous_save_beside_donated_steps_holds_exactly_one_step(tmp_path):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(run, ids, cotangent):
        grad = jzch.lookup_grad(run["table"], ids, cotangent)
        return dict(
            zip(("table", "state"), apply(TX, run["table"], run["state"], grad), strict=True)
        )

    run, donated = create(4), 0
    with ocp.CheckpointManager(tmp_path) as manager:
        for i, (ids, cotangent) in enumerate(batches(range(24)), 1):
            old, run = run, step(run, jzch.ids(ids), cotangent)
            donated += old["table"].weights.is_deleted()
            if i % 6 == 1:
                manager.save(i, args=ocp.args.StandardSave(run))
    assert donated >= 20  # XLA copies a buffer that a save still reads.
    for i in (1, 7, 13, 19):
        expected = summary(advance(create(), range(i)))
        assert summary(restore(tmp_path / str(i), create(2))) == expected


def test_a_large_dense_array_is_not_cut_into_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(_stored, "BLOCK_BYTES", 64)
    save(tmp_path, {"kernel": jnp.ones((50, 4))})
    store = ts.KvStore.open({"driver": "ocdbt", "base": tmp_path.as_uri()}).result()
    assert store.list().result() == [b"kernel/.zarray", b"kernel/0.0"]


def test_a_step_with_several_items_opens_by_their_names(full, tmp_path):
    _, run, _ = full
    items = {name: ocp.args.StandardSave(tree) for name, tree in run.items()}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=ocp.args.Composite(**items, note=ocp.args.JsonSave({"epoch": 1})))
    assert summary(restore(tmp_path / "3", create(3))) == summary(run)
    with pytest.raises(ValueError, match="folder of one step"):
        restore(tmp_path, create())


@pytest.mark.parametrize("options", [{"use_zarr3": True}, {"use_ocdbt": False}], ids=str)
def test_orbax_s_other_layouts_open(full, tmp_path, options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(tmp_path / "run", full[1])
    assert summary(restore(tmp_path / "run", create(3))) == summary(full[1])


def test_dense_leaves_keys_and_numbers_keep_their_kinds(tmp_path):
    def tree(n):
        return {
            "keys": [jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg"), 3)],
            "split": jax.device_put(np.arange(8.0, dtype=np.float32) * n, split(2 * n)),
            "bfloat16": jnp.full((2, 3), n, jnp.bfloat16),
            "numpy": (np.arange(3) + n * 2**40, np.float32(n), np.bool_(n == 1)),
            "numbers": (n * 2**40, n / 3, n == 1),
            "ids": jzch.ids([n, None]),
            "empty": (jnp.zeros((0, 4)), None, {}),
            "value": {"value": jnp.asarray(n), "kernel": jnp.ones(2) * n},
            "kernel": jnp.ones(2) * -n,
        }

    def raw(leaf):
        is_key = jnp.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    save(tmp_path, tree(1))
    restored = restore(tmp_path, tree(2))
    assert_same_bits(jax.tree.map(raw, restored), jax.tree.map(raw, tree(1)))
    assert list(map(type, jax.tree.leaves(restored))) == list(map(type, jax.tree.leaves(tree(1))))
    assert restored["keys"][1].dtype == tree(1)["keys"][1].dtype
    assert restored["split"].sharding == split(4)
    assert restored["value"]["value"].weak_type
    abstract = jax.eval_shape(lambda: {"keys": [jax.random.key(0)]})
    assert restore(tmp_path, abstract)["keys"][0] == jax.random.key(1)
