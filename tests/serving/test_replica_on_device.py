"""A replica on an accelerator takes only deltas there. Here any device counts as one."""

import contextlib
import gc
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P
from support.harness import normal, random_keys
from support.marks import slow_except
from support.meshes import Layout, each_layout
from support.served import (
    DTYPES,
    KEYS,
    Net,
    Twins,
    assert_same_table,
    assign,
    filled,
    inputs,
    on_accelerator,
    opened,
    rewrite,
    version,
)

import jzch
from jzch._ops import _stream
from jzch.serving import Publisher, Replica, _buffer_pool, _on_device, _shard, _stack, freeze
from jzch.serving._versions import Versions


@contextlib.contextmanager
def transfers():
    """Lists the bytes of each array that goes to a device. Any other way there is an error."""
    sizes, put = [], jax.device_put

    def counted(tree, *args):
        sizes.extend(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(tree))
        return put(tree, *args)

    with mock.patch.object(jax, "device_put", counted), jax.transfer_guard("disallow"):
        yield sizes


def refreshed(replica):
    with on_accelerator():
        replica.refresh()
    return replica.params


def changed(table, rng, keys, count):
    """Of its `keys`, so many go and as many are overwritten. As many new ids come."""
    table = jzch.remove(table, jzch.ids(keys[:count]))
    ids = jzch.ids(keys[count : 2 * count] + random_keys(rng, count))
    del keys[:count]
    return jzch.insert(table, ids, normal(rng, 2 * count, table.features))


@pytest.mark.parametrize("dtype", slow_except(["int4"], DTYPES))
def test_each_version_is_the_frozen_trainer_and_older_ones_stay(rng, dtype, tmp_path):
    table, keys, _ = filled(rng, capacity=400)
    publisher, twins, kept = Publisher(tmp_path, dtype), Twins(tmp_path), []
    for edit in (
        lambda table: table,
        lambda table: assign(table, keys[:9], normal(rng, 9, 5)),
        lambda table: assign(table, KEYS[:20], normal(rng, 20, 5)),
        lambda table: jzch.remove(table, jzch.ids(keys[:30])),
        lambda table: table,
        lambda table: changed(table, rng, keys[30:], 30),
    ):
        table = edit(table)
        publisher.publish({"t": table, "w": jnp.full(2, len(kept))})
        twins.refresh()
        assert twins.params["w"].tolist() == [len(kept)] * 2
        kept.append((twins.params["t"], freeze(table, dtype)))
    for served, frozen in kept:
        assert_same_table(served, frozen, keys)


def test_a_table_grows_from_nothing_and_shrinks_to_nothing_in_blocks(rng, tmp_path, monkeypatch):
    table, keys = jzch.Table.create(9000, 3), random_keys(rng, 1600)
    ballast = filled(rng, 4000)[0]  # So that no delta outweighs the whole version.
    publisher, twins, rows = Publisher(tmp_path), Twins(tmp_path), []
    for turn in range(5):
        assert publisher.publish([table, ballast]).whole == (turn == 0)
        with monkeypatch.context() as patch:
            patch.setattr(_stream, "BLOCK_BYTES", 4096)
            twins.refresh()
        assert_same_table(twins.params[0], table, keys)
        rows.append(twins.params[0].capacity)
        ids = jzch.ids(keys[turn % 2 * 800 :][:800])
        table = (
            jzch.insert(table, ids, normal(rng, 800, 3)) if turn < 2 else jzch.remove(table, ids)
        )
    assert rows[0] == rows[4] < rows[1] < rows[2]


def test_a_table_with_no_spare_row_gets_zeros_when_ids_go(tmp_path):
    empty, publisher, twins = jzch.Table.create(400, 5), Publisher(tmp_path), Twins(tmp_path)
    full = assign(empty, KEYS, 1)
    for table in empty, full, jzch.remove(full, jzch.ids(KEYS[:9])):
        assert publisher.publish([table, np.zeros(10_000)]).whole == (table is empty)
        twins.refresh()
        assert twins.params[0].capacity == len(KEYS)
    assert not twins.params[0].records[0, -9:].any()


def test_a_bucket_may_have_more_records_than_tags(rng, tmp_path):
    table, publisher, twins = jzch.Table.create(4000, 2), Publisher(tmp_path), Twins(tmp_path)
    keys = np.array(random_keys(rng, 20_000), np.uint64)
    seed = _stack.TableSettings.of("", np.asarray(table.layout)[0, 0])
    crowd = keys[np.argsort(seed.hashes(keys))[:40]].tolist()
    for each in table, assign(table, crowd, normal(rng, 40, 2)):
        publisher.publish(each)
        twins.refresh()
        assert_same_table(twins.params, each, crowd)
    assert np.diff(twins.params.index[0, :, -1]).max() == 40


@pytest.mark.parametrize("shards", slow_except([1], [1, 3]))
def test_the_tables_of_a_stack_share_out_its_index_anew(shards, tmp_path):
    net, publisher = Net().fill(), Publisher(tmp_path, "int8")
    like = Net(sharding=NamedSharding(Layout((shards,)).mesh, P("x"))) if shards > 1 else net
    twins = Twins(tmp_path, like)
    publisher.publish(net)
    twins.refresh()
    net.many.set_table("user", jzch.remove(net.many.table("user"), jzch.ids(KEYS[:29])))
    net.many.set_table("unused", assign(net.many.table("unused"), KEYS[:40], 2))
    net.layers[0].bias[...] += 1
    assert not publisher.publish(net).whole
    twins.refresh()
    frozen = freeze(net)
    for name in "user", "item", "unused", "wide":
        assert_same_table(twins.params.many.table(name), frozen.many.table(name))
    np.testing.assert_allclose(twins.params(inputs()), frozen(inputs()), atol=1e-6)


@each_layout(quick=["2x4-replicas"])
def test_each_device_of_a_mesh_takes_its_own_part(rng, layout, tmp_path):
    table, keys, _ = filled(rng, 600, 4, 1000)
    publisher = Publisher(tmp_path)
    with layout.context():
        like = jzch.Table.create(1000, 4, sharding=NamedSharding(layout.mesh, P(layout.table)))
    twins = Twins(tmp_path, like)
    for count in 1, 24, 1:  # Some shards have no part in the smallest delta.
        publisher.publish(table := changed(table, rng, keys, count))
        with layout.context():
            twins.refresh()
    assert twins.params.records.sharding.is_equivalent_to(like.weights.sharding, 3)
    assert_same_table(twins.params, table, keys)


def test_a_table_stays_on_the_device_of_like(rng, tmp_path):
    table, keys, _ = filled(rng, capacity=400)
    last = make_single_device_sharding(jax.devices()[-1])
    publisher, twins = Publisher(tmp_path), Twins(tmp_path, jax.device_put(table, last))
    for _ in range(2):
        publisher.publish(table := changed(table, rng, keys, 30))
        twins.refresh()
    assert {array.sharding for array in jax.tree.leaves(twins.params)} == {last}


def test_missed_versions_and_whole_ones_are_followed(rng, tmp_path):
    table, keys, _ = filled(rng, capacity=400)
    publisher, twins = Publisher(tmp_path, whole_every=5), Twins(tmp_path)
    for turn in range(1, 10):
        table = changed(table, rng, keys, 8)
        assert publisher.publish(table).whole == (turn in (1, 6))
        if turn in (2, 5, 8, 9):
            with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
                twins.refresh()
            assert_same_table(twins.params, table, keys)


def test_the_bytes_that_are_sent_follow_the_delta_and_not_the_table(rng, tmp_path):
    sent, record = {}, 4 * (2 + 16)
    for size in 8000, 32_000:
        table, keys, _ = filled(rng, size, 16, 2 * size)
        publisher, replica = Publisher(tmp_path / str(size)), Replica(tmp_path / str(size))
        publisher.publish(table)
        with transfers() as sizes:
            refreshed(replica)
        assert sum(sizes) > size * record
        for count in 0, 100, 800:
            publisher.publish(table := changed(table, rng, keys, count) if count else table)
            with transfers() as sizes:
                refreshed(replica)
            sent[size, count] = sum(sizes)
        assert_same_table(replica.params, table)
    assert sent[8000, 0] == sent[32_000, 0] < 100
    for count in 100, 800:
        assert 2 * count * record < sent[8000, count] == sent[32_000, count] < 4 * count * record


def test_deltas_of_many_sizes_share_their_programs(rng, tmp_path):
    table, keys, _ = filled(rng, 1500, capacity=3000)
    publisher, replica, traced = Publisher(tmp_path), Replica(tmp_path), []

    def listen(event, _seconds, **_details):
        traced[-1] += event.endswith("jaxpr_to_mlir_module_duration")

    for count in 1, 2, 3, 50, 128:
        publisher.publish(table := assign(table, keys[:count] + random_keys(rng, count), count))
        if count == 2:
            _on_device._put.clear_cache()
        traced.append(0)
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            refreshed(replica)
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
    assert list(map(bool, traced)) == [False, True, False, False, False]


def test_the_host_keeps_no_records(rng, tmp_path, monkeypatch):
    made = []

    def memory(shape):
        made.append(weakref.ref(new := _buffer_pool.PooledBuffer(shape)))
        return new

    table, keys, _ = filled(rng, capacity=400)
    publisher, replica = Publisher(tmp_path), Replica(tmp_path)
    monkeypatch.setattr(_shard, "PooledBuffer", memory)
    for _ in range(3):
        publisher.publish(table := changed(table, rng, keys, 8))
        refreshed(replica)
    gc.collect()
    assert [each() for each in made] == [None]


def spoil_the_file(folder, patch):
    def shorten(_header, tensors):
        tensors["0.0.removed"] = tensors["0.0.removed"][1:]

    rewrite(version(folder, 2), shorten)
    latest = (versions := Versions(folder)).latest()
    checksum = opened(version(folder, 2))[0]["checksum"]
    patch.setattr(type(versions), "latest", lambda _: latest._replace(checksum=checksum))


def spoil_the_device(_folder, patch):
    patch.setattr(_on_device, "_put", lambda records, _rows, _block: records)


@pytest.mark.parametrize("spoil", [spoil_the_file, spoil_the_device])
def test_a_delta_that_fails_its_digest_leaves_the_old_version(rng, spoil, tmp_path, monkeypatch):
    first, keys, _ = filled(rng, capacity=400)
    publisher, replica = Publisher(tmp_path), Replica(tmp_path)
    publisher.publish(first)
    served = refreshed(replica)
    publisher.publish(second := changed(first, rng, keys, 8))
    sound = version(tmp_path, 2).read_bytes()
    with monkeypatch.context() as patch:
        spoil(tmp_path, patch)
        with pytest.raises(ValueError, match="its digest is wrong"):
            refreshed(replica)
    assert replica.params is served
    assert_same_table(served, first)
    version(tmp_path, 2).write_bytes(sound)
    assert_same_table(refreshed(replica), second)


def test_only_a_cpu_shares_the_hosts_memory():
    cpu = jax.devices("cpu")[0]
    assert _stack._is_accelerator(mock.Mock(platform="gpu"))
    assert not _stack._is_accelerator(cpu)
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        assert _stack._is_accelerator(None)
        for default in cpu, "cpu":
            with jax.default_device(default):
                assert not _stack._is_accelerator(None)
