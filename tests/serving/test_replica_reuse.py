"""A replica on the CPU builds each version in the memory of the version before last."""

import threading
from unittest import mock

import numpy as np
import pytest
import xxhash
from support.harness import normal, random_keys
from support.served import Net, assign, contents, filled, on_accelerator

import jzch
from jzch.ffi import _id_arrays
from jzch.serving import Publisher, Replica, _buffer_pool, _entries, _host_index, _shard, freeze
from jzch.serving._plan import Plan
from jzch.serving._shifts import Shifts


@pytest.fixture(autouse=True)
def _on_the_host_in_small_blocks(monkeypatch):
    monkeypatch.setattr(_buffer_pool, "_TASK_WORDS", 128)
    with on_accelerator(False):
        yield


@pytest.fixture
def copied(monkeypatch):
    """Lists how many blocks each new version of a shard copies."""
    counts = []

    def copying(old, shifts, new, blocks):
        counts.append(len(blocks))
        return _buffer_pool.copying(old, shifts, new, blocks)

    monkeypatch.setattr(_shard, "copying", copying)
    return counts


def held_records(frozen):
    """A frozen table's records, which must be followed by zeros alone."""
    records, size = np.array(frozen.records)[0], jzch.stats(frozen).size
    assert not records[size:].any()
    return records[:size]


def test_shifts_give_the_old_row_of_each_row_that_stays(rng):
    for _ in range(200):
        size, gone, come = rng.integers(0, 30), *rng.integers(0, 8, 2)
        gone = np.sort(rng.choice(size, min(gone, size), replace=False))
        length, step = size - len(gone) + come, rng.integers(1, 9)
        added = np.sort(rng.choice(length, come, replace=False))
        stay, sources = np.delete(np.arange(length), added), np.delete(np.arange(size), gone)
        shifts = Shifts.of_rows(gone, added)
        parts = (slice(first, min(first + step, length)) for first in range(0, length, step))
        found = np.concatenate([stay[:0], *map(shifts.sources, parts)])
        np.testing.assert_array_equal(found[stay], sources)
        moved = np.flatnonzero(found != np.arange(length)) // step
        assert shifts.moved_blocks(length, step).tolist() == sorted({*moved.tolist()})


@pytest.mark.parametrize("buckets", [2, 40])  # With 2, most records have no tag.
def test_a_shard_follows_a_dict_through_held_and_abandoned_versions(rng, buckets):
    seeds, plan = np.array([3, 4], np.uint64), Plan(1, 400, 3, (0, buckets, 2 * buckets))
    keys = _shard.hash_key(seeds)

    def in_order(n, table):
        ids = np.array([*table], np.uint64)
        hashes = _shard.hash_ids(keys[n], ids)
        records = np.array([(key, 0, value) for key, value in table.items()], np.uint32)
        return np.sort(hashes), records.reshape(-1, 3)[np.argsort(hashes)]

    tables, kept = [{}, {}], []
    shard = _shard.HostShard.of([np.zeros(0, np.uint64)] * 2, plan, seeds, None)
    for turn in range(1, 300):
        changes, after = [], []
        for n, table in enumerate(tables):
            most = rng.choice([1, 1, 1, 3, 40])
            gone = dict.fromkeys(rng.integers(0, 150, rng.integers(most)).tolist(), 0)
            written = [*rng.permutation([*table])[:5], *rng.integers(0, 150, rng.integers(most))]
            written = {int(key): turn for key in written if key not in gone}
            changes.append(shard.change(n, in_order(n, gone)[0], *in_order(n, written)))
            after.append({key: value for key, value in table.items() if key not in gone} | written)
        if rng.random() < 0.1:  # As when a digest is wrong, or `warm` raises.
            shard.changed(shard.delta(changes), plan)
            continue
        shard, tables = shard.changed(shard.delta(changes), plan), after
        hashes, records = zip(*map(in_order, (0, 1), tables), strict=True)
        records = np.concatenate(records)
        np.testing.assert_array_equal(
            shard.records, np.pad(records, [(0, 400 - len(records)), (0, 0)])
        )
        np.testing.assert_array_equal(shard.index, _host_index.built(plan, hashes))
        if rng.random() < 0.1:
            kept += [(each, each.copy()) for each in (shard.records, shard.index)]
    for array, copy in kept:
        np.testing.assert_array_equal(array, copy)


def test_new_vectors_copy_no_block_unless_a_reader_holds_the_spare(rng, copied, tmp_path):
    net, publisher = Net().fill(), Publisher(tmp_path)
    keys, frozen = jzch.items(net.embed.table)[0].tolist(), {}
    for turn in range(1, 9):
        net.embed.table = assign(net.embed.table, keys[turn : turn + 9], normal(rng, 9, 3))
        publisher.publish(net)
        frozen[turn] = np.array(freeze(net.embed.table, "float32").records)[0]
    replica = Replica(tmp_path, net)
    for turn in range(1, 9):  # Nothing else calls JAX between these.
        replica.refresh(version=turn)
        if turn == 4:
            held = replica.params
        records = np.array(replica.params.embed.table.records)[0, :32]
        np.testing.assert_array_equal(records, frozen[turn])
    np.testing.assert_array_equal(held_records(held.embed.table), frozen[4])
    assert copied == [2, 0, 0, 0, 2, 0, 0]


def test_readers_on_threads_keep_their_versions(rng, copied, tmp_path):
    table, keys, _ = filled(rng, capacity=400)
    publisher, replica, frozen = Publisher(tmp_path), Replica(tmp_path, reserve=True), {}
    for turn in range(1, 25):
        new = random_keys(rng, 3 * (turn % 6 == 0))
        ids = rng.permutation(np.array(keys, np.uint64))[:20].tolist() + new
        table = assign(table, ids, normal(rng, len(ids), 5))
        publisher.publish({"table": table, "turn": turn})
        frozen[turn] = contents(table)
    replica.refresh(version=1)
    done, wrong, reads = threading.Event(), [], threading.Semaphore(0)

    def read(hold):
        while not done.is_set():
            params = replica.params
            for _ in range(hold):
                if contents(params["table"]) != frozen[params["turn"]]:
                    wrong.append(params["turn"])
            reads.release()

    threads = [threading.Thread(target=read, args=[hold]) for hold in (1, 1, 5)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(2, 25):
            replica.refresh(version=turn)
            assert all(reads.acquire(timeout=60) for _ in range(3))
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not wrong
    assert len(copied) >= 23
    np.testing.assert_array_equal(
        held_records(replica.params["table"]), held_records(freeze(table, "float32"))
    )


@pytest.mark.parametrize("words", [3, 4, 5, 32, 33, 60, 61, 300])
def test_records_are_hashed_alike_with_and_without_the_host_library(rng, words):
    records = rng.integers(0, 2**32, (9, words + 1), np.uint32)[:, 1:]
    expected = [xxhash.xxh3_64_intdigest(record.tobytes()) for record in records]
    assert _entries.hashes_of(records).tolist() == expected
    assert _entries.hashes_of(records[:0]).tolist() == []
    with mock.patch.object(_id_arrays, "_library", return_value=None):
        assert _entries.hashes_of(records).tolist() == expected
