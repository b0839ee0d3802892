"""The same model code runs on frozen tables: NNX, Linen, collections and meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import as_bags, assert_close, normal, padded, random_bags
from support.marks import needs_devices, slow_except
from support.meshes import LAYOUTS, each_layout
from support.served import (
    KEYS,
    TABLES,
    LinenNet,
    Net,
    assert_same_table,
    filled,
    inputs,
    linen_variables,
)

import jzch
from jzch._ops import _stream
from jzch.serving import FrozenTable, Publisher, Replica, freeze, load, save

call = nnx.jit(lambda model, batch: model(batch))


def on_two():
    return NamedSharding(LAYOUTS["2-unsharded-table"].mesh, P("x"))


@pytest.fixture(scope="module")
def net():
    return Net().fill()


def test_an_nnx_model_gives_the_same_outputs(net):
    frozen = freeze(net, "float32")
    assert type(frozen) is Net
    assert frozen.tied is frozen.embed
    assert isinstance(frozen.embed.table, FrozenTable)
    assert isinstance(net.embed.table, jzch.Table)
    np.testing.assert_array_equal(call(frozen, inputs()), call(net, inputs()))
    graph, state = nnx.split(net)
    assert_same_table(nnx.merge(graph, freeze(state, "float32")).bag.table, net.bag.table)
    for name in "user", "item", "unused", "wide":
        assert_same_table(frozen.many.table(name), net.many.table(name))
    sizes = {name: each.size for name, each in jzch.stats(net).items()}
    assert {name: each.size for name, each in jzch.stats(frozen).items()} == sizes
    assert "FrozenTable(features=3, storage=float32" in repr(frozen)
    with pytest.raises(TypeError, match="read-only"):
        jzch.nnx.value_and_grad(lambda model: model(inputs()).sum())(frozen)


def test_one_table_of_a_collection_is_frozen_alone(net, tmp_path):
    item = net.many.table("item")
    save(tmp_path / "item", freeze(net, "float32").many.table("item"))
    Publisher(tmp_path / "live").publish(item)
    (replica := Replica(tmp_path / "live")).refresh()
    for alone in freeze(item, "float32"), load(tmp_path / "item"), replica.params:
        assert alone.layout.shape[1] == 1
        assert_same_table(alone, item)


@pytest.mark.parametrize("like", ["live", "abstract", "frozen"])
def test_an_nnx_model_comes_back_from_a_file_and_a_folder(net, like, tmp_path):
    make = {"live": lambda: Net(1), "abstract": lambda: nnx.eval_shape(Net)}
    like = make.get(like, lambda: freeze(Net(2)))()
    save(tmp_path / "file", {"net": freeze(net, "float32")})
    Publisher(tmp_path / "live").publish(net)
    (replica := Replica(tmp_path / "live", like)).refresh()
    for served in load(tmp_path / "file", {"net": like})["net"], replica.params:
        np.testing.assert_array_equal(call(served, inputs()), call(net, inputs()))
        assert served.layers[1].rngs.key[...] == net.layers[1].rngs.key[...]
    assert_same_table(load(tmp_path / "file")["net"]["bag"]["table"], net.bag.table)


@pytest.mark.parametrize("sharded", slow_except([False], [False, True]))
def test_a_linen_model_gives_the_same_outputs(sharded, tmp_path):
    net = LinenNet(on_two() if sharded else None)
    variables, apply = linen_variables(net), jax.jit(net.apply)
    frozen = freeze(variables, "float32", sharding=net.sharding)
    save(tmp_path / "file", frozen)
    plain, alike = load(tmp_path / "file"), load(tmp_path / "file", variables)
    assert jax.tree.structure(alike) == jax.tree.structure(frozen)
    for served in frozen, plain, alike, freeze(variables, "float32"):
        assert_close(apply(served, inputs()), apply(variables, inputs()), 1e-6)


@pytest.mark.slow
def test_a_sharded_nnx_model_is_frozen_whole_or_sharded():
    with jax.set_mesh(on_two().mesh):
        net = Net(sharding=on_two()).fill()
        expected, split = call(net, inputs()), freeze(net, "float32", sharding=on_two())
        assert split.embed.table.records.sharding == on_two()
        assert_close(call(split, inputs()), expected, 1e-6)
    assert_close(call(freeze(net, "float32"), inputs()), expected, 1e-6)


@each_layout(quick=["2x4-replicas"])
@pytest.mark.parametrize("portable", slow_except([False], [False, True]))
def test_a_mesh_gives_what_one_device_does(rng, layout, portable, monkeypatch):
    monkeypatch.setattr(_stream, "BLOCK_BYTES", 8192)
    sharding = NamedSharding(layout.mesh, P(layout.table))
    with layout.context():
        table, keys, vectors = filled(rng, 960, 4, sharding=sharding)
        unsharded = freeze(table, "float32")
        split = freeze(table, "float32", portable, sharding=sharding)
    np.testing.assert_array_equal(jzch.lookup(unsharded, jzch.ids(keys)), vectors)
    assert split.records.sharding.is_equivalent_to(sharding, 3)
    assert len(split.records) * split.records.shape[1] < 1.3 * 960
    bags = random_bags(rng, keys + KEYS, 16, 9)
    weights = [normal(rng, len(bag)) for bag in bags]
    batch = padded(keys + KEYS[:50], 1024), as_bags(bags, 160, weights)

    def read(table, ids, bags):
        pooled = jzch.lookup(table, ids.reshape(-1, 4), combiner="sum")
        return jzch.lookup(table, ids), pooled, jzch.lookup(table, bags, combiner="mean")

    with layout.context():
        found = jax.jit(read)(split, *layout.put(batch))
        rows = np.asarray(jzch.locate(split, batch[0]))
    for actual, expected in zip(found, read(unsharded, *batch), strict=True):
        assert_close(actual, expected, 1e-6)
    held = np.asarray(split.records).reshape(-1, 6)[rows[:960], 2:].view(np.float32)
    np.testing.assert_array_equal(held, vectors)
    assert (rows[960:] == -1).all()


@pytest.mark.parametrize("portable", slow_except([False], [False, True]))
def test_one_device_reads_all_the_shards_of_an_uneven_stack(portable, tmp_path):
    many = jzch.nnx.EmbedCollection(TABLES, rngs=nnx.Rngs(0))
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("x",)), P("x"))
    publisher, ids = Publisher(tmp_path), jzch.ids(np.arange(200))
    replica = Replica(tmp_path, freeze(many, "float32", portable, sharding=sharding))
    for name, count in ("user", 200), ("item", 190), ("unused", 2):
        many.set_table(name, jzch.insert(many.table(name), ids[:count], np.ones((count, 4), "f")))
        publisher.publish(many)
        replica.refresh()
    for served in replica.params, freeze(many, "float32", portable, sharding=sharding):
        for name in "user", "item", "unused":
            found = jzch.lookup(jax.device_get(served.table(name)), ids)
            assert_close(found, jzch.lookup(many.table(name), ids), 1e-6)


@needs_devices(2)
def test_the_result_is_placed_as_like_is(rng, tmp_path):
    def create():
        return {"t": jzch.Table.create(300, 5, sharding=on_two()), "w": jnp.ones(2)}

    table, device = filled(rng)[0], jax.devices()[1]
    Publisher(tmp_path).publish(tree := {"t": table, "w": jnp.ones(2)})
    with jax.set_mesh(on_two().mesh):
        split = Replica(tmp_path, jax.eval_shape(create))
    moved = Replica(tmp_path, jax.device_put(tree, device))
    for replica, devices in (split, on_two().device_set), (moved, {device}):
        replica.refresh()
        assert all(leaf.devices() == devices for leaf in jax.tree.leaves(replica.params))
        assert_same_table(replica.params["t"], table)
    assert split.params["t"].records.sharding.is_equivalent_to(on_two(), 3)
    with pytest.raises(ValueError, match="does not say on which devices"):
        Replica(tmp_path, jax.eval_shape(create))


def test_a_checkpoint_refuses_a_frozen_module(tmp_path):
    with pytest.raises(TypeError, match="read-only"):
        jzch.checkpoint.save(tmp_path / "run", {"m": freeze(Net())})
