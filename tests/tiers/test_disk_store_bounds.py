"""A DiskStore's memory and open files as it grows, with RocksDB's sizes scaled down."""

import resource
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import children

from jzch.tiers import _database
from jzch.tiers._disk_store import DiskStore
from jzch.tiers._store import Change, Keys

pytestmark = pytest.mark.slow

KB = 1 << 10
IDS = np.arange(200_000, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def keys_of(ids):
    return Keys(ids, np.zeros(len(ids), np.uint32))


def records_for(ids, size):
    return np.repeat(ids[:, None], size // 8, axis=1).view(np.uint8)


def put(store, ids, size=16):
    store._write([Change(0, keys_of(ids), records_for(ids, size), keys_of(ids[:0]))], {})


def assert_holds(store, ids, size=16):
    assert store._intact
    found, records = store._get(0, keys_of(ids), size)
    assert found.all()
    assert np.array_equal(records, records_for(ids, size))
    assert not store._get(0, keys_of(ids + 1), size)[0].any()


def settle(store):
    """Puts all the records in files of the last level."""
    db, rocks = store._database._db, store._database._rocks
    options = rocks.CompactOptions()
    options.set_bottommost_level_compaction(rocks.BottommostLevelCompaction.force_optimized())
    db.compact_range(None, None, options)


def measure(store, name):
    return store._database._db.property_int_value(f"rocksdb.{name}")


def tables(path):
    return {file.name for file in path.rglob("*.sst")}


def write_unpartitioned(path, ids, file_bytes):
    """Writes a store with RocksDB's options of the first release, which had no cache."""

    def options(rocks):
        table = rocks.BlockBasedOptions()
        table.set_bloom_filter(10, False)
        table.set_block_size(1024)
        table.disable_cache()
        options = rocks.Options(raw_mode=True)
        options.set_block_based_table_factory(table)
        options.set_compression_type(rocks.DBCompressionType.none())
        options.set_target_file_size_base(file_bytes)
        return options

    with pytest.MonkeyPatch.context() as patch, DiskStore(path) as store:
        patch.setattr(_database, "_options", options)
        put(store, ids[:-2000])
        settle(store)
        put(store, ids[-2000:-1000])
        store._database._db.flush()
        put(store, ids[-1000:])


def test_memory_does_not_follow_the_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(_database, "_CACHE_BYTES", 64 * KB)
    outside = []
    with DiskStore(tmp_path) as store:
        for ids in np.split(IDS, [20_000]):
            put(store, ids)
            settle(store)
            assert_holds(store, ids[::10])
            assert 32 * KB < measure(store, "block-cache-usage") <= 64 * KB
            outside.append(measure(store, "estimate-table-readers-mem"))
    assert (outside[1] - outside[0]) / len(ids) < 0.1  # Whole filters alone take 1.25 bytes an id.


def test_files_grow_with_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(_database, "_FILE_BYTES", 16 * KB)
    monkeypatch.setattr(_database, "_LEVEL_BYTES", 128 * KB)
    with DiskStore(tmp_path) as store:
        for ids in np.split(IDS[:8000], [7900]):
            put(store, ids, size=1024)
            settle(store)
        sizes = [file["size"] for file in store._database._db.live_files()]
    assert np.mean(sizes) > 48 * KB


def use_more_files_than(limit, path):
    """Returns how many of the store's files were open."""
    ids = IDS[:2500]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_database, "_FILE_BYTES", 16 * KB)
        with DiskStore(path) as store:
            put(store, ids, size=1024)
            settle(store)
        assert len(tables(path)) > limit
        with DiskStore(path) as store:
            counts = []
            for _ in ("to read", "to write"):
                assert_holds(store, ids, size=1024)
                assert sum(len(records) for _, records in store._scan(0, 1024, 500)) == len(ids)
                files = psutil.Process().open_files()
                counts.append(sum(path.resolve() in Path(file.path).parents for file in files))
                put(store, ids[:1], size=1024)
    return max(counts)


@pytest.mark.parametrize("limit", [100, 2**20, resource.RLIM_INFINITY])
def test_open_files_are_bounded(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, resource.RLIM_INFINITY))
    monkeypatch.setattr(_database, "_OPEN_FILES", 80)
    bound = 50 if limit == 100 else 80
    assert bound - 15 < use_more_files_than(100, tmp_path) <= bound


def use_few_descriptors(pipe, path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    return use_more_files_than(100, path)


@pytest.mark.heavy
def test_a_store_may_have_more_files_than_its_process_can_open(tmp_path):
    with children.start(use_few_descriptors, tmp_path, devices=1) as (_, pipe):
        assert children.receive(pipe) <= 50


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux counts the bytes that a process reads.")
@pytest.mark.parametrize("old", [False, True])
def test_a_filter_larger_than_the_cache_is_not_read_for_each_id(tmp_path, monkeypatch, old):
    monkeypatch.setattr(_database, "_CACHE_BYTES", 64 * KB)
    write_unpartitioned(tmp_path, IDS, 64 << 20)
    with DiskStore(tmp_path) as store:
        if not old:
            put(store, IDS[:1])
            settle(store)
        assert_holds(store, IDS[:1])
        before = psutil.Process().io_counters().read_chars
        for ids in np.split(IDS[:100], 100):
            assert_holds(store, ids)
        assert psutil.Process().io_counters().read_chars - before < 100 * 32 * KB


def test_an_unpartitioned_store_opens_whole_and_takes_writes(tmp_path):
    old, new = np.split(IDS[:61_000], [60_000])
    write_unpartitioned(tmp_path, old, 256 * KB)
    with DiskStore(tmp_path) as store:
        assert_holds(store, old)
        put(store, new)
    with DiskStore(tmp_path) as store:
        assert_holds(store, IDS[:61_000])
        assert measure(store, "estimate-table-readers-mem") > 1.25 * len(old)  # As the docs say.


def test_the_first_release_s_store_opens_whole_and_takes_writes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/tiered_1/store", tmp_path / "store")
    space, ids = 99, IDS[:100]

    def stored_before(store):
        assert store._intact
        return store._notes, store._database.between(b"\0\0", space.to_bytes(4, "big"), 10_000)

    with DiskStore(tmp_path / "store") as store:
        notes, records = before = stored_before(store)
        assert records != ([], [])
        store._write([Change(space, keys_of(ids), records_for(ids, 16), keys_of(ids[:0]))], notes)
    with DiskStore(tmp_path / "store") as store:
        assert stored_before(store) == before
        assert np.array_equal(store._get(space, keys_of(ids), 16)[1], records_for(ids, 16))
