"""A fault of a folder or a file is an error, and never a wrong version."""

import errno
import os
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors
from support.harness import diverged
from support.served import KEYS, assert_same_table, assign, filled, version

import jzch
from jzch.serving import (
    Publisher,
    Replica,
    _entries,
    _tensors,
    load,
)


def foreign(folder, versions=3):
    """A folder with as many versions of another run."""
    with Publisher(other := folder.parent / "other") as publisher:
        for seed in range(versions):
            publisher.publish(assign(jzch.Table.create(300, 5), KEYS[:seed], 1))
    return other


def swap(a, b):
    a.rename(aside := a.with_name("aside"))
    b.rename(a)
    aside.rename(b)


FAULTS = {
    "missing": lambda f: version(f, 2).unlink(),
    "newest missing": lambda f: version(f, 3).unlink(),
    "repeated": lambda f: shutil.copy(version(f, 2), version(f, 3)),
    "reordered": lambda f: swap(version(f, 2), version(f, 3)),
    "cut": lambda f: os.truncate(version(f, 3), version(f, 3).stat().st_size - 4),
    "foreign": lambda f: shutil.copy(version(foreign(f), 2), f),
    "foreign record": lambda f: shutil.copy(foreign(f) / "latest.json", f),
    "no record": lambda f: (f / "latest.json").unlink(),
    "empty record": lambda f: (f / "latest.json").write_text(""),
}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_an_error_until_the_next_version_mends_it(rng, fault, restart, tmp_path):
    (table, keys, _), folder = filled(rng), tmp_path / "live"
    publisher, replica = Publisher(folder), Replica(folder)
    publisher.publish(table)
    replica.refresh()
    served = replica.params
    for turn in range(2):
        publisher.publish(table := assign(table, keys[turn : turn + 3], turn))
    FAULTS[fault](folder)
    with pytest.raises((ValueError, FileNotFoundError), match="stays at version 1"):
        replica.refresh()
    assert replica.params is served
    if restart:
        del publisher
        publisher = Publisher(folder)
    assert publisher.publish(table).whole or "record" in fault
    assert replica.refresh() == 4
    assert_same_table(replica.params, table)


@pytest.mark.parametrize("pattern", ["latest.json", "version-*", "stream-*"])
def test_one_foreign_file_beside_one_version_cuts_no_replica_off(pattern, tmp_path):
    table, folder = jzch.Table.create(8, 2), tmp_path / "live"
    Publisher(folder).publish(table)
    (replica := Replica(folder)).refresh()
    shutil.copy(*foreign(folder, 1).glob(pattern), folder)
    assert Publisher(folder).publish(table).version == replica.refresh() == 2


def test_a_lost_stream_file_is_made_again_from_the_record(tmp_path):
    Publisher(tmp_path).publish(1)
    (replica := Replica(tmp_path)).refresh()
    (file,) = tmp_path.glob("stream-*")
    file.unlink()
    assert Publisher(tmp_path).publish(2).version == replica.refresh() == replica.params == 2
    assert file.exists()


@pytest.mark.parametrize("lost", [["stream-*", "latest.json"], ["version-*", "latest.json"]])
def test_a_folder_that_lost_its_stream_is_refused_by_its_replicas(lost, tmp_path):
    Publisher(tmp_path).publish(1)
    (replica := Replica(tmp_path)).refresh()
    for pattern in lost:
        next(tmp_path.glob(pattern)).unlink()
    Publisher(tmp_path).publish(2)
    with pytest.raises(ValueError, match="make a new Replica"):
        replica.refresh()
    (new := Replica(tmp_path)).refresh()
    assert (replica.params, new.params) == (1, 2)


def test_a_removed_lock_lets_in_one_publisher_at_a_time(tmp_path):
    first, replica = Publisher(folder := tmp_path / "live"), Replica(folder)
    first.publish(1)
    (folder / "publisher.lock").unlink()
    with Publisher(folder) as second:
        second.publish(2)
        with pytest.raises(RuntimeError, match="Another Publisher"):
            first.publish(0)
        assert replica.refresh() == replica.params == 2
    assert first.publish(3).version == replica.refresh() == replica.params == 3
    shutil.rmtree(folder)
    assert first.publish(4).version == replica.refresh() == replica.params == 4


def test_one_number_never_stands_for_two_versions(tmp_path):
    Publisher(folder := tmp_path / "live").publish(1)
    backup = shutil.copytree(folder, tmp_path / "backup")
    Publisher(folder).publish(2)
    (replica := Replica(folder)).refresh()
    shutil.rmtree(folder)
    (publisher := Publisher(backup.rename(folder))).publish(0)
    with pytest.raises(ValueError, match="another version 2"):
        replica.refresh()
    assert publisher.publish(3).version == replica.refresh() == replica.params == 3


def test_a_publisher_leaves_a_folder_that_it_cannot_continue(tmp_path):
    (tmp_path / "latest.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="upgrade jzch"):
        Publisher(tmp_path)
    (tmp_path / "latest.json").write_text("")
    (stray := version(tmp_path, 10**12 - 1)).touch()
    with pytest.raises(ValueError, match="Remove it"):
        Publisher(tmp_path)
    stray.unlink()
    version(tmp_path, 1).mkdir()  # What cannot be cleared stays.
    assert Publisher(tmp_path).publish(1).version == Replica(tmp_path).refresh() == 2


def test_a_file_that_is_cut_during_a_read_is_an_error(tmp_path, monkeypatch):
    Publisher(tmp_path).publish(np.ones(10**5))
    cut = mock.Mock(side_effect=lambda header: os.truncate(version(tmp_path, 1), 0) or header)
    monkeypatch.setattr(_tensors, "check_format", cut)
    with pytest.raises((ValueError, OSError)):
        load(version(tmp_path, 1))


def test_a_file_system_that_cannot_sync_serves(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.EINVAL, "")))
    assert Publisher(tmp_path).publish(1).version == Replica(tmp_path).refresh() == 1


def test_a_folder_that_went_back_or_was_reused_is_refused(tmp_path):
    table, folder = jzch.Table.create(8, 2), tmp_path / "live"
    with Publisher(folder) as publisher:
        publisher.publish(table)
        old = (folder / "latest.json").read_bytes()
        publisher.publish(table)
    (replica := Replica(folder)).refresh()
    (folder / "latest.json").write_bytes(old)
    with pytest.raises(ValueError, match="gone back to version 1"):
        replica.refresh()
    shutil.rmtree(folder)
    folder.mkdir()
    with pytest.raises(FileNotFoundError, match="emptied"):
        replica.refresh()
    Publisher(folder).publish(table)
    with pytest.raises(ValueError, match="make a new Replica"):
        replica.refresh()


@pytest.mark.parametrize("lost", ["removed", "columns"])
def test_the_digest_catches_a_publisher_that_leaves_a_change_out(rng, lost, tmp_path):
    table, keys, _ = filled(rng)
    publisher, replica, write = Publisher(tmp_path), Replica(tmp_path), _entries.write
    publisher.publish(table)
    replica.refresh()

    def lossy(path, routes, entries, **more):
        ((stack, (delta,)),) = entries
        short = jax.tree.map(lambda array: array[1:], getattr(delta, lost))
        return write(
            path, routes, [_entries.TableEntry(stack, [delta._replace(**{lost: short})])], **more
        )

    with mock.patch.object(_entries, "write", lossy):
        publisher.publish(assign(jzch.remove(table, jzch.ids(keys[:2])), keys[2:4], 1))
    for each in replica, Replica(tmp_path):
        with pytest.raises(ValueError, match="its digest is wrong"):
            each.refresh()


def test_a_refused_or_failed_version_loses_no_change(rng, tmp_path):
    table, keys, _ = filled(rng)
    publisher, replica = Publisher(tmp_path), Replica(tmp_path)
    publisher.publish(table)
    table = jzch.remove(table, jzch.ids(keys[:5]))
    with pytest.raises(ValueError, match="'table' has a NaN"):
        publisher.publish(diverged(table, keys[5:6], np.nan))
    with (
        mock.patch("safetensors.numpy.save_file", side_effect=safetensors.SafetensorError("full")),
        pytest.raises(OSError, match="could not be written: full"),
    ):
        publisher.publish(table)
    assert replica.refresh() == 1
    assert publisher.publish(table).version == replica.refresh()
    assert_same_table(replica.params, table, keys)


def test_a_whole_version_may_clear_the_files_that_a_replica_is_about_to_read(rng, tmp_path):
    table, keys, _ = filled(rng)
    publisher, read = Publisher(tmp_path, keep=1), _tensors.read
    publisher.publish(table)
    table = assign(table, keys[:3], 0)

    def late(path, unneeded):
        if path == version(tmp_path, 1):
            publisher.publish(table, whole=True)
        return read(path, unneeded)

    with mock.patch.object(_tensors, "read", late):
        (replica := Replica(tmp_path)).refresh()
    assert replica.version == 2
    assert_same_table(replica.params, table)
