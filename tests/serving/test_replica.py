"""A replica follows its publisher, and says when it cannot."""

import gc
import json
import os
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import xxhash
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import UNIT_SGD, normal, on_gpu, padded, random_keys, train
from support.marks import slow_except
from support.meshes import each_layout
from support.served import (
    DTYPES,
    KEYS,
    Net,
    assert_same_table,
    assign,
    contents,
    filled,
    on_accelerator,
    version,
)

import jzch
from jzch._ops import _stream
from jzch.serving import (
    Publisher,
    Replica,
    _buffer_pool,
    _publisher,
    _row_hashes,
    _shard,
    freeze,
    load,
)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_later_version_has_just_what_changed(rng, dtype, tmp_path):
    table, keys, vectors = filled(rng, capacity=400)
    publisher, replica = Publisher(tmp_path, dtype), Replica(tmp_path)
    assert publisher.publish({"t": table, "w": jnp.zeros(2)})[:3] == (1, 300, 0)
    assert replica.refresh() == 1
    first = replica.params["t"]
    table = jzch.remove(table, padded(keys[:12], 256))
    table = assign(table, keys[20:25] + KEYS[:3], normal(rng, 8, 5))
    table = assign(table, keys[:2] + keys[30:40], vectors[[0, 1, *range(30, 40)]])  # As they were.
    sent = publisher.publish({"t": table, "w": jnp.ones(2)})
    assert sent == (2, 8, 10, version(tmp_path, 2).stat().st_size, False)
    assert replica.refresh() == replica.version == 2
    assert_same_table(replica.params["t"], freeze(table, dtype), keys + KEYS)
    assert replica.params["w"].tolist() == [1, 1]
    assert jax.tree.map(jnp.shape, replica.params["t"]).records == first.records.shape
    assert_same_table(first, load(version(tmp_path, 1))["t"])
    assert publisher.publish({"t": table, "w": jnp.ones(2)})[:3] == (3, 0, 0)
    with pytest.raises(ValueError, match="only the changes"):
        load(version(tmp_path, 3))


def test_the_smallest_changes_are_seen(tmp_path):
    publisher, table = Publisher(tmp_path), jzch.Table.create(8, 4)
    tiny = np.nextafter(np.float32(1), 2)
    for row in (
        [0, 0, 0, 0],
        [-0.0, 0, 0, 0],
        [1, 2, 3, 4],
        [2, 1, 3, 4],
        [2, 1, -3, -4],
        [2, tiny, -3, -4],
    ):
        table = assign(table, [0], [row])
        assert publisher.publish(table).changed == 1
    table = assign(jzch.remove(table, jzch.ids([0])), [2**32], [row])  # In the same row.
    assert publisher.publish(table)[1:3] == (1, 1)


def test_a_replica_grows_and_shrinks_with_the_trainer(rng, tmp_path):
    table, keys = jzch.Table.create(1024, 3), random_keys(rng, 1024)
    publisher, replica, rows = Publisher(tmp_path), Replica(tmp_path), []
    for turn in range(9):
        publisher.publish(table)
        replica.refresh()
        assert_same_table(replica.params, table)
        rows.append(replica.params.capacity)
        part = keys[turn % 4 * 256 :][:256]
        table = assign(table, part, 1) if turn < 4 else jzch.remove(table, jzch.ids(part))
    assert rows[4] >= 1024
    assert rows[8] == rows[0] < 100


def test_the_tables_of_a_stack_are_told_apart(tmp_path):
    net, publisher = Net().fill(), Publisher(tmp_path, "int8")
    replica = Replica(tmp_path, net)
    publisher.publish(net)
    replica.refresh()
    net.many.set_table("user", jzch.remove(net.many.table("user"), jzch.ids(KEYS[:9])))
    net.many.set_table("unused", assign(net.many.table("unused"), KEYS[:40], 2))
    assert publisher.publish(net)[1:3] == (40, 9)
    replica.refresh()
    for name in "user", "item", "unused", "wide":
        assert_same_table(replica.params.many.table(name), freeze(net).many.table(name))


@each_layout(quick=["2x4-explicit-both-axes"])
def test_a_sharded_trainer_feeds_a_whole_and_a_sharded_replica(rng, layout, tmp_path, monkeypatch):
    monkeypatch.setattr(_stream, "BLOCK_BYTES", 8192)
    sharding = NamedSharding(layout.mesh, P(layout.table))
    with layout.context():
        table, keys, _ = filled(rng, 960, 4, sharding=sharding)
        publisher, replicas = Publisher(tmp_path), [Replica(tmp_path), Replica(tmp_path, table)]
        publisher.publish(table)
        assert [replica.refresh() for replica in replicas] == [1, 1]
        table = assign(jzch.remove(table, jzch.ids(keys[:24])), keys[48:72] + KEYS[:24], 3)
        assert publisher.publish(table)[:3] == (2, 48, 24)
        assert [replica.refresh() for replica in replicas] == [2, 2]
    assert replicas[1].params.records.sharding.is_equivalent_to(sharding, 3)
    for replica in replicas:
        assert_same_table(replica.params, table, keys)


def test_another_shape_or_seed_makes_a_whole_version(rng, tmp_path):
    table, *_ = filled(rng)
    publisher, replica = Publisher(tmp_path), Replica(tmp_path)
    for each in (
        table,
        filled(rng, init=jzch.init.uniform(-1, 2))[0],
        filled(rng, seed=1)[0],
        filled(rng, features=2)[0],
    ):
        assert publisher.publish(each).whole
        replica.refresh()
        assert_same_table(replica.params, each)


def test_the_folder_is_bounded_and_other_files_stay(rng, tmp_path):
    (tmp_path / "notes.txt").touch()
    (tmp_path / f".{'0' * 32}.partial/.tmp").mkdir(parents=True)
    table, keys, _ = filled(rng)
    publisher, late = Publisher(tmp_path, whole_every=3), Replica(tmp_path)
    for turn in range(8):
        table = assign(table, keys[:5], turn)
        assert publisher.publish(table).whole == (turn % 3 == 0)
        if turn == 1:
            late.refresh()
    kept = ["latest.json", "notes.txt", *(version(tmp_path, n).name for n in range(4, 9))]
    (mark,) = tmp_path.glob("stream-*")
    assert sorted({*os.listdir(tmp_path)} - {"publisher.lock", mark.name}) == kept
    for replica in late, Replica(tmp_path):
        assert replica.refresh() == 8
        assert_same_table(replica.params, table)


def test_changes_that_outweigh_a_whole_version_bring_one(rng, tmp_path):
    table, keys, _ = filled(rng, 256, 1100)
    publisher = Publisher(tmp_path)
    wholes = [publisher.publish(assign(table, keys[:200], n)).whole for n in range(5)]
    assert wholes == [True, False, False, True, False]


def test_dense_parameters_bound_the_folder_too_and_only_the_newest_are_held(tmp_path, monkeypatch):
    monkeypatch.setattr(_publisher, "_FEW_FILE_BYTES", 7 << 20)
    publisher = Publisher(tmp_path)
    wholes = [publisher.publish(np.full(1 << 20, n, np.uint8)).whole for n in range(16)]
    assert np.flatnonzero(wholes).tolist() == [0, 8]
    tracemalloc.start()
    (replica := Replica(tmp_path)).refresh()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (replica.params == 15).all()
    assert 1 << 20 < peak < 5 << 20


def test_a_whole_version_keeps_the_shapes(rng, tmp_path):
    table, *_ = filled(rng, capacity=400)
    publisher, replica, rows = Publisher(tmp_path, whole_every=1), Replica(tmp_path), set()
    for count in range(1, 5):
        publisher.publish(table := assign(table, KEYS[: 8 * count], count))
        replica.refresh()
        assert_same_table(replica.params, table)
        rows.add(replica.params.capacity)
    assert len(rows) == 1


def test_a_version_is_as_documented(rng, tmp_path):
    table, keys, _ = filled(rng)
    publisher = Publisher(tmp_path)
    publisher.publish(table)
    publisher.publish(table := jzch.remove(table, jzch.ids(keys[:1])))
    first, second = (safetensors.safe_open(version(tmp_path, n), "numpy") for n in (1, 2))
    header, latest = (
        json.loads(second.metadata()["jzch"]),
        json.loads((tmp_path / "latest.json").read_text()),
    )
    assert (header["format"], header["version"], header["stream"]) == (1, 2, latest["stream"])
    assert header["parent"] == first.metadata()["checksum"]
    assert latest["checksum"] == second.metadata()["checksum"]
    assert second.get_tensor("0.0.removed").tolist() == keys[:1]
    records = (key.to_bytes(8, "little") + row for key, row in contents(table).items())
    (saved,) = header["leaves"][0]["table"]["members"]
    assert int(saved["digest"], 16) == sum(map(xxhash.xxh3_64_intdigest, records)) % 2**64
    assert saved["size"] == 299


@pytest.mark.parametrize("on_device", [False, True])
def test_threads_see_one_whole_version(rng, on_device, tmp_path):
    table, keys, _ = filled(rng, 256, capacity=600)
    publisher, replica = Publisher(tmp_path, whole_every=7), Replica(tmp_path)
    ids, done, seen = jzch.ids(keys), threading.Event(), []

    def serve_once():
        params = replica.params
        seen.append({*np.ravel(jzch.lookup(params["t"], ids)).tolist(), params["n"]})

    def serve():
        while not done.is_set():
            serve_once()

    with ThreadPoolExecutor() as pool, on_accelerator(on_device):
        try:
            for n in range(20):
                table = assign(assign(table, keys, n), random_keys(rng, 9), 0)
                publisher.publish({"t": table, "n": n})
                replica.refresh()
                if n == 0:
                    serve_once()
                    servers = [pool.submit(serve) for _ in range(2)]
        finally:
            done.set()
    for server in servers:
        server.result()
    assert {len(each) for each in seen} == {1}
    assert len(set.union(*seen)) > 1


@pytest.mark.slow
def test_a_computation_in_flight_keeps_its_version(rng, tmp_path):
    @jax.jit
    def late(table, ids, x):
        zero = jax.lax.fori_loop(0, 300, lambda _, x: jnp.tanh(x @ x), x)[0, 0] > 5
        return jzch.lookup(table, jzch.Ids.from_words(ids.low + zero, ids.high))

    table, keys, _ = filled(rng, 256)
    publisher, replica, records = Publisher(tmp_path), Replica(tmp_path), []
    for n in range(5):
        publisher.publish(assign(table, keys, n))
        records.append((tmp_path / "latest.json").read_bytes())
    for n, record in enumerate(records):
        (tmp_path / "latest.json").write_bytes(record)
        gc.collect(0)
        replica.refresh()
        if n == 1:
            found = late(replica.params, jzch.ids(keys), np.eye(400, dtype=np.float32))
    np.testing.assert_array_equal(found, 1)


@pytest.mark.parametrize("keep", [lambda table: table.records, lambda t: np.asarray(t.records)[0]])
def test_memory_is_used_again_only_when_nothing_reads_it(rng, keep, tmp_path, monkeypatch):
    monkeypatch.setattr(_buffer_pool, "_TASK_WORDS", 64)
    monkeypatch.setattr(_shard, "PooledBuffer", made := mock.Mock(wraps=_buffer_pool.PooledBuffer))
    table, keys, _ = filled(rng, capacity=400)
    publisher, replica, kept = Publisher(tmp_path), Replica(tmp_path), []
    for turn in range(10):
        table = jzch.remove(assign(table, keys[100:200], turn), jzch.ids([keys[turn // 2]]))
        publisher.publish(table)
        gc.collect(0)  # JAX then lets go of what it has read.
        with on_accelerator(False):
            replica.refresh()
        assert_same_table(replica.params, table, keys)
        assert not replica.params.records[0, jzch.stats(table).size :].any()
        if turn in (2, 3):
            kept.append((keep(replica.params), np.array(keep(replica.params))))
    for array, copy in kept:
        np.testing.assert_array_equal(array, copy)
    # Two take turns. Two more are kept on the CPU, where a device reads the host's own memory.
    assert (2 if on_gpu() else 4) <= made.call_count < 7


def test_neither_side_keeps_the_trainers_arrays(rng, tmp_path):
    table, keys, _ = filled(rng)
    publisher, replica = Publisher(tmp_path), Replica(tmp_path, {"t": table})
    publisher.publish({"t": table})
    address, old = table.weights.unsafe_buffer_pointer(), weakref.ref(table.weights)
    step = jax.jit(lambda t, *args: train(UNIT_SGD, t, *args)[0], donate_argnums=0)
    table = step(table, UNIT_SGD.init(table), jzch.ids(keys[:4]), np.ones((4, 5), np.float32))
    assert table.weights.unsafe_buffer_pointer() == address
    gc.collect()
    assert old() is None
    assert publisher.publish({"t": table})[:3] == (2, 4, 0)
    assert replica.refresh() == 2


@pytest.mark.versions
@pytest.mark.parametrize("dtype", slow_except([jnp.float32], [jnp.float32, jnp.bfloat16]))
def test_finding_changes_copies_no_table(dtype):
    table = jax.eval_shape(lambda: jzch.Table.create(10**6, 100, dtype))
    lowered = _row_hashes._hash.lower((), table.slots, table.weights, np.zeros((2, 102), np.uint32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= 20 * table.rows


def test_misuse_is_named(tmp_path):
    table, replica = jzch.Table.create(8, 2, eviction=None), Replica(tmp_path, {"t": jnp.ones(2)})
    with pytest.raises(FileNotFoundError):
        Replica(tmp_path / "mistyped").refresh()
    assert replica.refresh() == 0
    with Publisher(tmp_path) as publisher:
        assert replica.refresh() == replica.version == 0
        with pytest.raises(RuntimeError, match="no version"):
            _ = replica.params
        with pytest.raises(RuntimeError, match="Another Publisher"):
            Publisher(tmp_path)
        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(publisher.publish)(table)
        publisher.publish({"t": table})
        with pytest.raises(
            ValueError, match=r"'t' was saved as a table, but `like` has shape \(2,\)"
        ):
            replica.refresh()
        cache, _ = jzch.tiers.Tier(jzch.tiers.HostStore()).fetch(table, None, jzch.ids([1]))
        with pytest.raises(NotImplementedError, match="'t' is tiered"):
            publisher.publish({"t": cache})
    with pytest.raises(ValueError, match="closed"):
        publisher.publish(table)
    with pytest.raises(ValueError, match="dtype must be"):
        Publisher(tmp_path, "int3")
