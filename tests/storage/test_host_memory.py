"""A table in host memory stays there, and equals its twin on the device."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from support.harness import (
    HYPER,
    OPTIMIZERS,
    apply,
    as_bags,
    assert_same_bits,
    by_id,
    normal,
    random_bags,
    through_orbax,
)
from support.marks import slow_except

import jzch
import jzch.checkpoint
import jzch.linen
import jzch.nnx
import jzch.serving
import jzch.tiers
from jzch._ops import _stream
from jzch._storage import _offload
from jzch.checkpoint import _stored
from jzch.ffi import _calls

ADAM, SGD = OPTIMIZERS["adam"], OPTIMIZERS["sgd"]
CAPACITY, FEATURES = 64, 4
KEYS = np.random.default_rng(0).integers(0, 400, (4, 64))  # Enough to evict.
MEMORIES = ("host", "device")
BACKENDS = pytest.mark.parametrize("backend", ["native", "jax"], indirect=True)


def loss(table, ids):
    return jnp.sum(jzch.lookup(table, ids) ** 2) / 2


def update(tx, table, state, ids):
    return apply(tx, table, state, jzch.value_and_grad(loss)(table, ids)[1])


step = jax.jit(update, static_argnums=0, donate_argnums=(1, 2))


def start(memory, tx=ADAM, capacity=CAPACITY, **options):
    table = jzch.Table.create(capacity, FEATURES, memory=memory, **options)
    return table, tx.init(table)


def trained(memory, tx=ADAM, capacity=CAPACITY, **options):
    table, state = start(memory, tx, capacity, **options)
    for keys in KEYS:
        table, state = step(tx, table, state, jzch.ids(keys))
    return table, state


def on_host(tree):
    """The last name in the path of each array that is in host memory."""
    names = [
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        for path, leaf in jax.tree.leaves_with_path(tree)
        if leaf.sharding.memory_kind == "pinned_host"
    ]
    return sorted(name.rpartition(".")[2] for name in names)


def assert_twins(make, expected=("rows", "weights")):
    """`make(memory)` has the same bits in both memories, and only these arrays on the host."""
    host, device = map(make, MEMORIES)
    assert (on_host(host), on_host(device)) == (sorted(expected), [])
    assert_same_bits(*map(without_index, (host, device)))


def without_index(tree):
    """A GPU arranges that anew in each run."""
    named = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    return {name: leaf for name, leaf in named.items() if "index" not in name}


def mesh_of(kind=AxisType.Auto):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
    return NamedSharding(mesh, jax.P("model"))


@pytest.fixture
def small_blocks(monkeypatch):
    """Every walk over a table takes several blocks, and a program reads them, as on a GPU."""
    monkeypatch.setattr(_stream, "BLOCK_BYTES", 1_000)
    monkeypatch.setattr(_stored, "BLOCK_BYTES", 1_000)
    monkeypatch.setattr(_stream, "_is_cheap_on_host", lambda array: False)


@pytest.mark.kernels
@pytest.mark.parametrize("rule", slow_except(["sgd", "adam"], HYPER))
def test_training_gives_the_same_bits(rule):
    tx = OPTIMIZERS[rule]
    assert jzch.stats(trained("host", tx)[0]).evicted > 0
    assert_twins(lambda memory: trained(memory, tx), ["weights", *["rows"] * (rule != "sgd")])


@pytest.mark.parametrize("backend", ["jax"], indirect=True)
@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
def test_the_jax_backend_trains_and_edits_it(backend, dtype):
    def make(memory):
        table, state = trained(memory, dtype=dtype)
        table = jzch.insert(table, jzch.ids([1_000]), np.ones((1, FEATURES)))
        return jzch.remove(table, jzch.ids(KEYS[-1, :8])), state

    assert_twins(make)


@pytest.mark.parametrize(
    "options",
    [
        {"eviction": jzch.evict.lfu(half_life=2), "admission": jzch.admit.after(2)},
        pytest.param({"eviction": jzch.evict.ttl(2)}, marks=pytest.mark.slow),
        pytest.param({"eviction": None}, marks=pytest.mark.slow),
        {"tx": jzch.optim.per_row(optax.lion(0.1)), "dtype": jnp.bfloat16},
    ],
)
def test_policies_and_a_users_rule_give_the_same_bits(options):
    assert_twins(lambda memory: trained(memory, **options))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("features", "dtype"),
    [(8, jnp.float32), (3, jnp.float32), (4, jnp.bfloat16), (5, jnp.bfloat16)],
)
def test_a_lookup_reads_each_ids_vector_however_often_it_repeats(features, dtype, rng):
    """On a GPU the distinct rows are copied to the device first, for more ids than it has rows."""
    table = jzch.Table.create(40, features, dtype, memory="host")
    vectors = rng.integers(-8, 8, (40, features)).astype(np.float32)
    table = jzch.insert(table, jzch.ids(np.arange(40)), vectors)
    known = np.concatenate([vectors, np.zeros((11, features), np.float32)])
    for size in (1, 7, 900):
        keys = rng.integers(0, 51, size)
        ids = jzch.ids(np.ma.masked_equal(keys, 50))
        found = jax.jit(functools.partial(jzch.lookup, unseen="zeros"))(table, ids)
        np.testing.assert_array_equal(np.float32(found), known[keys])


@pytest.mark.kernels
def test_a_collection_mixes_the_memories(rng):
    features = {
        "user": "user",
        "item": "item",
        "history": jzch.Feature("item", "mean"),
        "long": jzch.Feature("shop", "sqrtn"),
        "tags": jzch.Feature("tag", "sum"),
    }
    bags = random_bags(rng, range(300), 8, 9)
    inputs = {
        "user": jzch.ids(KEYS[0, :8]),
        "item": jzch.ids(KEYS[1, :8]),
        "history": as_bags(bags, 80, [normal(rng, len(bag)) for bag in bags]),
        "long": jzch.ids(rng.integers(0, 50, (8, 300))),
        "tags": jzch.ids(KEYS[2].reshape(8, 8)),
    }

    @nnx.jit(donate_argnums=(0, 1))
    def train(embed, optimizer):
        def loss(embed):
            return jnp.sin(embed(inputs, concatenate=True)).sum()

        optimizer.update(embed, jzch.nnx.value_and_grad(loss)(embed)[1])

    def run(memory):
        tables = {name: jzch.TableConfig(100, 4, memory=memory) for name in ("item", "shop")}
        tables = {name: dataclasses.replace(each, stack="large") for name, each in tables.items()}
        tables |= {"user": jzch.TableConfig(100, 4), "tag": jzch.TableConfig(50, 3, memory=memory)}
        embed = jzch.nnx.EmbedCollection(tables, features, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(embed, ADAM, wrt=nnx.Param)
        for _ in range(2):
            train(embed, optimizer)
        assert [embed.table(name).memory for name in ("item", "user")] == [memory, "device"]
        return nnx.state((embed, optimizer)), embed(inputs)

    assert_twins(run, ["rows", "weights"] * 2)


def test_tables_of_unlike_memories_are_not_stacked():
    tables = {memory: jzch.TableConfig(10, 4, memory=memory) for memory in MEMORIES}
    embed = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))
    assert {name: embed.table(name).memory for name in tables} == {name: name for name in tables}
    assert "memory='host'" in repr(embed.table("host"))


def test_setting_one_table_of_a_stack_keeps_the_others(small_blocks):
    def make(memory):
        tables = {name: jzch.TableConfig(100, 2, memory=memory) for name in "ab"}
        embed, ids = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0)), jzch.ids(np.arange(90))
        a, b = embed.table("a"), embed.table("b")
        embed.set_table("a", jzch.insert(a, ids, np.full((90, 2), 1)))
        embed.set_table("b", jzch.insert(b, ids, np.full((90, 2), 2)))
        assert [np.unique(jzch.items(embed.table(name))[1]) for name in "ab"] == [1, 2]
        return nnx.state(embed)

    assert_twins(make, ["weights"])


@pytest.mark.parametrize("sharded", [False, True])
def test_a_linen_module_is_made_in_host_memory_under_jit(sharded):
    def make(memory):
        sharding = mesh_of() if sharded else None
        embed = jzch.linen.EmbedBag(CAPACITY, FEATURES, memory=memory, sharding=sharding)
        ids = jzch.ids(KEYS)

        @jax.jit
        def run():
            params = embed.init(jax.random.key(0), ids)
            grads = jzch.value_and_grad(lambda params: embed.apply(params, ids).sum())(params)[1]
            return apply(ADAM, params, ADAM.init(params), grads)

        with jax.set_mesh(sharding and sharding.mesh):
            return run()

    assert_twins(make)


@pytest.mark.parametrize("unaliased", [False, True])
def test_a_step_writes_both_host_buffers_in_place(unaliased, monkeypatch):
    """A GPU before jax 0.12.1 passes them to the kernel unaliased."""
    monkeypatch.setattr(_calls, "_CANNOT_ALIAS", {"cpu", "cuda"} if unaliased else set())
    own = jax.jit(lambda *args: update(ADAM, *args), donate_argnums=(0, 1))
    (table, state), batches = start("host", capacity=4096), [jzch.ids(keys) for keys in KEYS[:2]]
    assert jzch.check_in_place(own, table, state, batches[0])
    before = [each.unsafe_buffer_pointer() for each in (table.weights, state.tables.rows)]
    table, state = own(table, state, batches[0])
    assert [each.unsafe_buffer_pointer() for each in (table.weights, state.tables.rows)] == before

    fork = jax.jit(lambda run: [update(ADAM, *run, ids) for ids in batches], donate_argnums=0)
    assert_twins(lambda memory: fork(start(memory)), ["rows", "weights"] * 2)


def test_a_step_is_compiled_once():
    own = jax.jit(lambda *args: update(ADAM, *args), donate_argnums=(0, 1))
    run = start("host")
    for keys in KEYS:
        run = own(*run, jzch.ids(keys))
    assert own._cache_size() == 1


@pytest.mark.parametrize(
    "kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)]
)
def test_on_a_mesh_each_shard_is_in_its_hosts_memory(kind):
    sharding = mesh_of(kind)

    def make(memory):
        table, state = trained(memory, sharding=sharding)
        pooled = jax.jit(functools.partial(jzch.lookup, combiner="sum"))(table, jzch.ids(KEYS))
        assert table.weights.sharding.spec[0] == "model"
        return jzch.resize(table, 4 * CAPACITY, state), pooled, jzch.top_k(table, pooled, 3)

    assert_twins(make)


def test_semi_sync_gives_the_same_bits():
    pipeline = jzch.pipeline.semi_sync(
        jzch.lookup, lambda _, vectors, __: jnp.sum(vectors**2) / 2, ADAM
    )
    own = jax.jit(pipeline.step, donate_argnums=(0, 1, 2))

    def make(memory):
        table, state = start(memory)
        carry = pipeline.init(table, jzch.ids(KEYS[0]))
        for keys in KEYS[1:]:
            table, state, carry, _ = own(table, state, carry, jzch.ids(keys))
        return pipeline.flush(table, state, carry)

    assert_twins(make)


@BACKENDS
def test_search_and_sampling_give_the_same_ids(backend, rng):
    queries, keys = normal(rng, 3, FEATURES), np.arange(50)
    vectors = normal(rng, 50, FEATURES)

    def make(memory):
        table = jzch.insert(start(memory)[0], jzch.ids(keys), vectors)
        scores, best = jzch.top_k(table, queries, 5)
        np.testing.assert_array_equal(best.to_numpy(), np.argsort(-queries @ vectors.T)[:, :5])
        return table, scores, jzch.sample(table, jax.random.key(0), 9)

    assert_twins(make, ["weights"])


def test_prune_resize_and_items_give_the_same_rows(small_blocks):
    def make(memory):
        table, state = trained(memory)
        table, state = jzch.resize(jzch.prune(table, idle=1), 4 * CAPACITY, state)
        assert 0 < jzch.stats(table).size < 64
        return table, state, jax.tree.map(jnp.array, jzch.items(table)[1])

    assert_twins(make)


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("capacity", [4 * CAPACITY, 8 * CAPACITY])
@pytest.mark.parametrize(("saved", "memory"), [MEMORIES, MEMORIES[::-1], ("host", "host")])
def test_a_checkpoint_goes_to_the_memory_of_like(
    saved, memory, capacity, abstract, small_blocks, tmp_path
):
    run = trained(saved, capacity=4 * CAPACITY, segments=4)
    jzch.checkpoint.save(tmp_path / "run", run)
    make = functools.partial(start, memory, capacity=capacity, segments=4)
    restored = jzch.checkpoint.restore(
        tmp_path / "run", jax.eval_shape(make) if abstract else make()
    )
    assert on_host(restored) == ["rows", "weights"] * (memory == "host")
    assert_same_bits(by_id(*restored), by_id(*run))
    ids = jzch.ids(KEYS[0] + 1)
    assert_same_bits(by_id(*step(ADAM, *restored, ids)), by_id(*step(ADAM, *run, ids)))


def test_a_table_that_a_checkpoint_lacks_joins_a_stack_in_host_memory(tmp_path):
    def collection(names, memory):
        tables = {name: jzch.TableConfig(100, 2, memory=memory) for name in names}
        embed = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))
        for name in names:
            vector = np.full((1, 2), ord(name) + len(names))
            embed.set_table(name, jzch.insert(embed.table(name), jzch.ids([7]), vector))
        return embed

    jzch.checkpoint.save(tmp_path / "run", nnx.state(collection("a", "device")))
    embed = collection("ab", "host")
    nnx.update(embed, jzch.checkpoint.restore(tmp_path / "run", nnx.state(embed), "keep"))
    assert on_host(nnx.state(embed)) == ["weights"]
    assert [jzch.items(embed.table(name))[1][0, 0] for name in "ab"] == [ord("a") + 1, ord("b") + 2]


@pytest.mark.slow
def test_a_checkpoint_restores_onto_a_mesh(tmp_path, small_blocks):
    run, sharding = trained("host"), mesh_of()
    jzch.checkpoint.save(tmp_path / "run", run)
    with jax.set_mesh(sharding.mesh):
        like = jax.eval_shape(lambda: start("host", capacity=4 * CAPACITY, sharding=sharding))
        restored = jzch.checkpoint.restore(tmp_path / "run", like)
    assert on_host(restored) == ["rows", "weights"]
    assert_same_bits(by_id(*restored), by_id(*run))
    jzch.checkpoint.save(tmp_path / "again", restored)
    back = jzch.checkpoint.restore(tmp_path / "again", start("device", capacity=4 * CAPACITY))
    assert_same_bits(by_id(*back), by_id(*run))


def test_after_stock_orbax_it_trains_on_in_host_memory(tmp_path, small_blocks, monkeypatch):
    """On one device, the arrays come back with a type that does not name their memory."""
    monkeypatch.setattr(_offload, "_ONE_MEMORY", set())  # As on a GPU.

    def make(memory):
        table, state = through_orbax(tmp_path / memory, trained(memory), start(memory))
        others = jzch.resize(table, 4 * CAPACITY, state), jzch.top_k(table, jnp.ones(FEATURES), 3)
        return step(ADAM, table, state._replace(count=state.count + 0), jzch.ids(KEYS[0])), others

    assert_twins(make, ["rows", "weights"] * 2)


def test_a_pickled_table_trains_on():
    runs = [pickle.loads(pickle.dumps(trained(memory))) for memory in MEMORIES]
    assert_same_bits(*(without_index(step(ADAM, *run, jzch.ids(KEYS[0]))) for run in runs))


def test_it_is_resized_on_its_own_device():
    device = jax.devices()[-1]
    with jax.default_device(device):
        table, state = start("host")
    resized = jzch.resize(table, 4 * CAPACITY, state)
    assert {each for leaf in jax.tree.leaves(resized) for each in leaf.devices()} == {device}


def test_a_plan_counts_only_the_bytes_on_the_device():
    split = NamedSharding(jax.sharding.AbstractMesh((4,), ("x",)), jax.P("x"))

    def plan(memory, limit):
        tables = {"a": jzch.TableConfig(10**9, 128, memory=memory)}
        return jzch.plan(tables, None, {"a": jzch.ids(KEYS[0])}, split, memory=limit)

    assert plan("host", 8 * 10**9)["a"].memory == "host"  # 28 bytes for each of 250 million rows.
    for memory, limit in (("host", 6 * 10**9), ("device", 80 * 10**9)):
        with pytest.raises(ValueError, match="do not fit"):
            plan(memory, limit)


@pytest.mark.parametrize("cache", MEMORIES)
def test_a_tiers_checkpoint_restores_into_host_memory(cache, tmp_path):
    table, state = start(cache, eviction=None)
    tier = jzch.tiers.Tier(jzch.tiers.HostStore())
    for keys in KEYS:
        table, state = tier.fetch(table, state, jzch.ids(keys))
        table, state = step(ADAM, table, state, jzch.ids(keys))
    assert table.memory == cache
    jzch.checkpoint.save(tmp_path / "run", (table, state), tier=tier)
    restored = jzch.checkpoint.restore(tmp_path / "run", start("host", capacity=400, eviction=None))
    assert on_host(restored) == ["rows", "weights"]
    full, _ = trained("device", capacity=400, eviction=None)
    assert_same_bits(jzch.items(restored[0]), jzch.items(full))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_frozen_table_is_the_same_and_on_the_device(dtype, small_blocks):
    assert_twins(lambda memory: jzch.serving.freeze(trained(memory)[0], dtype), [])


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_publisher_finds_the_rows_that_changed(sharded, small_blocks, tmp_path):
    table, state = trained("host", capacity=400, sharding=mesh_of() if sharded else None)
    publisher = jzch.serving.Publisher(tmp_path, "float32")
    publisher.publish(table)
    replica = jzch.serving.Replica(tmp_path, like=table)
    table, state = step(ADAM, table, state, jzch.ids(np.resize([KEYS[0, 0], 1_000], 64)))
    publisher.publish(table)
    replica.refresh()
    assert on_host(replica.params) == []
    assert_same_bits(jzch.items(replica.params), jzch.items(table))
    full, delta = (each.stat().st_size for each in sorted(tmp_path.glob("version-*")))
    assert delta < full / 2


def test_memory_must_be_one_of_two():
    with pytest.raises(ValueError, match=r"memory must be .*'device'.*'host'.*'pinned_host'"):
        jzch.Table.create(10, 2, memory="pinned_host")
