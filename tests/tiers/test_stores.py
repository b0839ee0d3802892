"""HostStore and DiskStore, against a dict."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from support import children

from jzch.tiers import _database
from jzch.tiers._disk_store import DiskStore
from jzch.tiers._host_store import HostStore
from jzch.tiers._store import Change, Keys


def keys_of(pairs):
    return Keys(np.array([p[0] for p in pairs], np.uint64), np.array([p[1] for p in pairs], "u4"))


def plain(ids):
    return Keys(np.array(ids, np.uint64), np.zeros(len(ids), np.uint32))


def pairs_of(keys):
    return list(zip(keys.ids.tolist(), keys.table_ids.tolist(), strict=True))


def contents(store, space, size, limit=1000):
    held = {}
    for keys, records in store._scan(space, size, limit):
        assert 0 < len(records) <= limit
        assert held.keys().isdisjoint(pairs_of(keys))
        held.update(zip(pairs_of(keys), map(bytes, records), strict=True))
    return held


@pytest.fixture(params=[pytest.param("host", marks=pytest.mark.host_index), "disk"])
def store(request, tmp_path):
    with HostStore() if request.param == "host" else DiskStore(tmp_path / "store") as store:
        yield store


@pytest.mark.parametrize("seed", range(2))
def test_random_operations_agree_with_a_dict(store, seed):
    rng = np.random.default_rng(seed)
    ids = [*range(100), *(i << 32 for i in range(1, 100)), 2**63, 2**64 - 1]
    pool = [(i, table_index) for i in ids for table_index in (0, 1, 300, 2**32 - 1)]
    sizes = {0: 140, 1: 1, 255: 0, 2**32 - 1: 7}
    model, notes = {space: {} for space in sizes}, {}

    def draw():
        return [pool[i] for i in rng.permutation(len(pool))[: rng.choice([0, 1, 30, 400])]]

    for step in range(150):
        space, action = int(rng.choice(list(sizes))), rng.random()
        if action < 0.015:
            store._clear()
            model, notes = {space: {} for space in sizes}, {}
        elif action < 0.05:
            store._drop(space)
            model[space] = {}
        else:
            changes, notes = [], {"step": step}
            for each in rng.choice(list(sizes), rng.integers(4)).tolist():
                pairs = draw()
                cut = rng.integers(len(pairs) + 1)
                records = rng.integers(0, 256, (cut, sizes[each]), np.uint8)
                changes.append(Change(each, keys_of(pairs[:cut]), records, keys_of(pairs[cut:])))
                model[each].update(zip(pairs, map(bytes, records), strict=False))
                for pair in pairs[cut:]:
                    model[each].pop(pair, None)
            store._write(changes, notes)
        pairs, size = draw() * 2, sizes[space]
        found, records = store._get(space, keys_of(pairs), size)
        assert found.tolist() == [pair in model[space] for pair in pairs]
        assert list(map(bytes, records)) == [model[space].get(p, bytes(size)) for p in pairs]
        assert records.flags.writeable
        assert contents(store, space, size, limit=97) == model[space]
        assert store._notes == notes
        assert store._intact


def records_for(ids, size=140):
    """Records that depend on all of their id."""
    words = np.asarray(ids, np.uint64)[:, None] * np.arange(1, size // 4 + 2, 2, dtype=np.uint64)
    return np.ascontiguousarray(words.view(np.uint8)[:, :size])


def put(store, ids, space=0, size=140, deleted=(), **notes):
    store._write([Change(space, plain(ids), records_for(ids, size), plain(deleted))], notes)


def assert_holds(store, ids, absent=(), space=0, size=140):
    found, records = store._get(space, plain(ids), size)
    assert found.all()
    assert np.array_equal(records, records_for(ids, size))
    assert not store._get(space, plain(absent), size)[0].any()
    scanned = [keys.ids for keys, _ in store._scan(space, size, 30_000)]
    assert np.array_equal(np.sort(np.concatenate([plain([]).ids, *scanned])), np.sort(ids))


@pytest.mark.parametrize(("count", "size"), [(60_000, 12), (300, 200_000)])
def test_a_store_grows_and_shrinks(store, count, size):
    ids = np.arange(count, dtype=np.uint64) << 32
    for part in np.split(ids, [1, 10, count // 8, count // 2]):
        put(store, part, size=size)
    assert_holds(store, ids, ids + 1, size=size)
    put(store, ids[:50] + 1, size=size, deleted=ids[::2])
    assert_holds(store, np.concatenate([ids[1::2], ids[:50] + 1]), ids[::2], size=size)


def test_other_spaces_can_be_written_during_a_scan(store):
    put(store, range(1000), space=1)
    for keys, records in store._scan(1, 140, 64):
        store._write([Change(space, keys, records, plain([])) for space in (0, 2)], {})
    for space in range(3):
        assert_holds(store, range(1000), space=space)


def test_a_bad_write_changes_nothing(store):
    put(store, [1], step=1)
    good = Change(0, plain([2]), records_for([2]), plain([1]))
    with pytest.raises(ValueError, match=r"uint8 \[2, size\]"):
        store._write([good, good._replace(space=1, keys=plain([1, 2]))], {"step": 2})
    with pytest.raises(TypeError, match="JSON"):
        store._write([good], {"step": object()})
    assert_holds(store, [1], [2])
    assert store._notes == {"step": 1}
    with pytest.raises(ValueError, match="records of 140 bytes for this table, not 70"):
        store._get(0, plain([1]), 70)


def test_a_store_keeps_no_reference_to_what_it_is_given(store):
    notes, records = {"list": [1]}, records_for(range(10))
    keys = Keys(*(array[::2] for array in plain(range(10))))
    store._write([Change(0, keys, records[::2], plain([]))], notes)
    notes["list"].append(2)
    records[:] = store._get(0, plain(range(10)), 140)[1][:] = 0
    assert_holds(store, range(0, 10, 2))
    assert store._notes == {"list": [1]}


def test_a_closed_store_says_so(store):
    put(store, range(10))
    scan = store._scan(0, 140, 4)
    next(scan)
    store.close()
    store.close()
    for use in (
        lambda: store._get(0, plain([]), 140),
        lambda: put(store, [1]),
        lambda: next(scan),
        lambda: store._drop(0),
        store._clear,
    ):
        with pytest.raises(ValueError, match="is closed"):
            use()


def test_a_host_store_reuses_deleted_room():
    store = HostStore()
    tracemalloc.start()
    try:
        for i in range(1, 40):
            put(store, np.arange(20) + 20 * i, size=200_000, deleted=np.arange(20) + 20 * (i - 1))
            if i == 2:
                before = tracemalloc.get_traced_memory()[0]
        assert tracemalloc.get_traced_memory()[0] - before < 1e6
    finally:
        tracemalloc.stop()


def test_a_host_store_out_of_memory_changes_nothing(monkeypatch):
    store = HostStore()
    put(store, [1], step=1)
    put(store, [1], space=1, step=1)
    small = Change(0, plain([2]), records_for([2]), plain([1]))
    large = Change(1, plain(range(1000)), records_for(range(1000)), plain([]))
    with monkeypatch.context() as patch:
        patch.setattr(np, "zeros", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            store._write([small, large], {"step": 2})
    assert_holds(store, [1], [2])
    assert store._notes == {"step": 1}
    store._write([small, large], {"step": 2})
    assert_holds(store, range(1000), space=1)


def fill(path):
    """Leaves records both in a table file and in the log."""
    for ids in (range(2000), range(2000, 3000)):
        with DiskStore(path) as store:
            put(store, ids, run="a")


def snapshot(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_a_store_that_was_closed_collected_or_copied_reopens_intact(tmp_path):
    DiskStore(tmp_path / "a").close()
    fill(tmp_path / "a")
    put(DiskStore(tmp_path / "a"), [3000], run="b")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    for name in "aab":
        with DiskStore(tmp_path / name) as store:
            assert store._intact
            assert store._notes == {"run": "b"}
            assert_holds(store, range(3001))


@pytest.mark.heavy
def test_a_store_left_open_at_exit_reopens_intact(tmp_path):
    code = (
        "import sys; from jzch.tiers._disk_store import DiskStore;"
        "assert 'rocksdict' not in sys.modules;"
        "store = DiskStore(sys.argv[1]); store._write([], {'step': 7})"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=children.LIMIT)
    with DiskStore(tmp_path) as store:
        assert store._intact
        assert store._notes == {"step": 7}


def test_an_interrupt_while_opening_or_writing_loses_nothing(tmp_path, monkeypatch):
    fill(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(_database.Database, "_stored_notes", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            DiskStore(tmp_path)
    commit = _database.Database._commit

    def interrupted(*args):
        commit(*args)
        raise KeyboardInterrupt

    with DiskStore(tmp_path) as store, monkeypatch.context() as patch:
        patch.setattr(_database.Database, "_commit", interrupted)
        with pytest.raises(KeyboardInterrupt):
            put(store, [3000], run="b")
        assert store._notes == {"run": "b"}
    with DiskStore(tmp_path) as store:
        assert store._intact
        assert_holds(store, range(3001))


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rocksdict", None)
    with pytest.raises(ImportError, match=r'pip install "jzch\[disk\]"'):
        DiskStore(tmp_path / "store")
    assert not any(tmp_path.iterdir())


def test_what_is_not_a_store_is_refused_and_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "thesis.txt").write_text("mine")
    for path, message in (
        (tmp_path, "holds other files, such as 'thesis.txt'"),
        (tmp_path / "thesis.txt", "is a file"),
        ("gs://bucket/store", "local or mounted"),
        (Path("gs://bucket/store"), "local or mounted"),
        ("", "local or mounted"),
    ):
        with pytest.raises(ValueError, match=message):
            DiskStore(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    fill(tmp_path)
    (tmp_path / "jzch-store.json").write_text('{"format": 2}')
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=r"format 2.*upgrade jzch"):
        DiskStore(tmp_path)
    assert snapshot(tmp_path) == before


def test_clearing_spares_other_files(tmp_path):
    with DiskStore(tmp_path) as store:
        (tmp_path / "mine.txt").write_text("mine")
        store._clear()
    assert (tmp_path / "mine.txt").read_text() == "mine"


def test_each_process_has_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", iter([0, 1, 1]).__next__)
    with DiskStore(tmp_path) as first, DiskStore(tmp_path) as second:
        put(first, [1])
        put(second, [2])
        first._clear()
    with DiskStore(tmp_path) as second:
        assert_holds(second, [2], [1])


def try_to_open(pipe, path):
    with pytest.raises(OSError, match="already open") as caught:
        DiskStore(path)
    return str(caught.value)


@pytest.mark.heavy
def test_opening_twice_is_refused_and_harms_nothing(tmp_path):
    with DiskStore(tmp_path) as store:
        put(store, [1])
        assert str(tmp_path) in try_to_open(None, tmp_path)
        with children.start(try_to_open, tmp_path, devices=1) as (_, pipe):
            assert str(tmp_path) in children.receive(pipe)
        put(store, [2])
    with DiskStore(tmp_path) as store:
        assert store._intact
        assert_holds(store, [1, 2])


def write_until_killed(pipe, path):
    store = DiskStore(path)
    warnings.simplefilter("ignore")  # About forking with threads.
    if os.fork() == 0:  # As a data loader's worker does, it outlives its parent.
        store.close()
        pipe.poll(children.LIMIT)
        os._exit(0)
    for step in range(1, 1000):
        put(store, range(1000 * (step - 1), 1000 * step), run="a", step=step)
        if step == 3:
            pipe.send(None)
    pipe.poll(children.LIMIT)


@pytest.mark.heavy
def test_a_killed_store_opens_but_is_not_intact_until_cleared(tmp_path):
    with children.start(write_until_killed, tmp_path, devices=1) as (process, pipe):
        children.receive(pipe)
        process.kill()
        process.join(children.LIMIT)
        for _ in range(2):
            with DiskStore(tmp_path) as store:
                assert not store._intact
                assert store._notes["run"] == "a"
                assert_holds(store, range(1000 * store._notes["step"]))
    assert_clears(tmp_path)


def assert_clears(path):
    with DiskStore(path) as store:
        assert not store._intact
        store._clear()
        assert (store._intact, store._notes) == (True, {})
        put(store, [5])
    with DiskStore(path) as store:
        assert store._intact
        assert_holds(store, [5])


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)


@pytest.mark.parametrize("name", ["*.sst", "*.log", "MANIFEST-*", "CURRENT", "jzch-store.json"])
@pytest.mark.parametrize("damage", [flip, lambda file: os.truncate(file, 10)], ids=["flip", "cut"])
def test_a_damaged_store_opens_but_is_not_intact_until_cleared(tmp_path, name, damage):
    fill(tmp_path)
    damage(max(tmp_path.rglob(name), key=os.path.getsize))
    assert_clears(tmp_path)


def test_a_store_without_its_database_is_not_intact(tmp_path):
    fill(tmp_path)
    shutil.rmtree(tmp_path / "rocksdb")
    assert_clears(tmp_path)


def test_damage_that_leaves_no_trace_is_an_error_when_read(tmp_path):
    fill(tmp_path)
    (file,) = tmp_path.rglob("*.sst")
    stat = file.stat()
    flip(file)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with DiskStore(tmp_path) as store:
        assert store._intact  # Files that look untouched are not read through at each opening.
        with pytest.raises(OSError, match="is damaged"):
            store._get(0, plain(range(2000)), 140)
        with pytest.raises(OSError, match="is damaged"):
            contents(store, 0, 140)
    assert_clears(tmp_path)


def run_out_of_room(pipe, path, limit, reopen):
    _database._BUFFER_BYTES = 1 << 18
    store = DiskStore(path)
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
    ids, errors = np.random.default_rng(0).permutation(200_000), []
    count = 0
    while len(errors) < 2:
        try:
            put(store, ids[count : count + 500], count=count + 500)
            count += 500
        except OSError as error:
            errors.append(error)
            assert store._notes == {"count": count}
            assert_holds(store, ids[:count], ids[count : count + 500])
    if reopen:
        store.close()
        store = DiskStore(path)
        assert_holds(store, ids[:count])
    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    put(store, ids[count : count + 10])
    store.close()
    return errors[0], ids[: count + 10]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("limit", "reopen"),
    [(100_000, False), (100_000, True), (600_000, False)],
    ids=["in the log", "and closed", "in the background"],
)
def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path, limit, reopen):
    with children.start(run_out_of_room, tmp_path, limit, reopen, devices=1) as (_, pipe):
        error, ids = children.receive(pipe)
    assert error.errno == errno.EFBIG
    assert str(tmp_path) in str(error)
    assert "File too large" in str(error)
    assert (".sst" if limit > 1 << 18 else ".log") in str(error)
    with DiskStore(tmp_path) as store:
        assert store._intact
        assert_holds(store, ids)
