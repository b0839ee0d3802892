"""A killed writer leaves no file and no lock for good, and a live one keeps both."""

import os
import signal
import warnings
from unittest import mock

import numpy as np
import pytest
from support import children
from support.killed import leave_lease, without_flock

from jzch._base import _files, _locks, _staging
from jzch.serving import Publisher, Replica, load, save
from jzch.tiers._folder import Folder

PARTIAL = f".{'0' * 32}.partial"  # A killed writer of a released version leaves such a folder.


def _die_in_a_save(pipe, path):
    with mock.patch.object(
        _files, "sync", side_effect=lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    ):
        save(path, np.ones(2))


@pytest.mark.heavy
def test_any_save_to_the_folder_clears_a_killed_one(tmp_path):
    with children.start(_die_in_a_save, tmp_path / "first", devices=1) as (process, _):
        process.join(children.LIMIT)
    assert list(tmp_path.glob(".*.jzch-new-*/*"))
    save(tmp_path / "second", 2)
    assert os.listdir(tmp_path) == ["second"]


@pytest.mark.parametrize("flock", [True, False])
def test_a_live_writer_s_files_stay(flock, tmp_path, monkeypatch):
    if not flock:
        without_flock(monkeypatch, 600)
    (tmp_path / PARTIAL).mkdir()
    _staging.folder_for(tmp_path / "unlocked", 0).mkdir()
    (tmp_path / ".mine.partial").mkdir()
    with _staging.replacing_file(tmp_path / "slow") as partial:
        partial.write_text("all of it")
        save(tmp_path / "quick", 1)
        Publisher(tmp_path).publish(1)
    assert ((tmp_path / "slow").read_text(), load(tmp_path / "quick")) == ("all of it", 1)
    assert [path.name for path in tmp_path.glob(".*")] == [".mine.partial"]


@pytest.mark.parametrize("signed", [True, False])
def test_without_flock_a_dead_machine_s_files_and_lock_are_taken(signed, tmp_path, monkeypatch):
    without_flock(monkeypatch)
    _staging.folder_for(tmp_path / "dead", 0).mkdir()
    leave_lease(tmp_path / ".dead.jzch-lock", signed=signed, old=True)
    leave_lease(tmp_path / "publisher.lock", signed=signed)
    with Publisher(tmp_path) as publisher:
        assert publisher.publish(1).version == Replica(tmp_path).refresh() == 1
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_without_flock_a_live_publisher_excludes_others(tmp_path, monkeypatch):
    without_flock(monkeypatch, 3)
    with Publisher(tmp_path), pytest.raises(RuntimeError, match="Another Publisher"):
        Publisher(tmp_path)


def test_a_publisher_that_loses_its_lock_as_it_writes_commits_nothing(tmp_path):
    (publisher := Publisher(tmp_path)).publish(1)
    lose = mock.Mock(side_effect=lambda *_: (tmp_path / "publisher.lock").unlink(missing_ok=True))
    with mock.patch.object(_files, "sync", lose), pytest.raises(RuntimeError, match="lost its"):
        publisher.publish(2)
    replica = Replica(tmp_path)
    assert replica.refresh() == 1
    assert publisher.publish(3).version == replica.refresh() == replica.params == 3


def test_a_lock_is_waited_for_until_its_holder_is_dead(tmp_path, monkeypatch):
    without_flock(monkeypatch)
    leave_lease(tmp_path / "lock")
    with _locks.holding(tmp_path / "lock") as lock:
        assert lock.held
        with pytest.raises(RuntimeError, match="This thread"), _locks.holding(tmp_path / "lock"):
            pass
    assert not os.listdir(tmp_path)


def test_a_lock_file_that_is_removed_as_it_is_taken_is_made_again(tmp_path, monkeypatch):
    flock, removals = _locks.fcntl.flock, [(path := tmp_path / "lock").unlink]

    def late(*args):
        while removals:
            removals.pop()()
        flock(*args)

    monkeypatch.setattr(_locks.fcntl, "flock", late)
    assert (lock := _locks.Lock(path)).acquire()
    assert lock.held
    assert not _locks.Lock(path).acquire()


def _fork_with_a_lock(pipe, path):
    warnings.simplefilter("ignore")  # About forking with threads.
    with _locks.holding(path) as lock:
        if (child := os.fork()) == 0:
            was_held = lock.held
            lock.release(remove=True)
            os._exit(was_held)
        return os.waitpid(child, 0)[1], lock.held, _locks.Lock(path).acquire()


@pytest.mark.heavy
def test_a_forked_child_neither_holds_nor_releases_its_parent_s_lock(tmp_path):
    with children.start(_fork_with_a_lock, tmp_path / "lock", devices=1) as (_, pipe):
        assert children.receive(pipe) == (0, True, False)


def test_a_saved_file_spares_the_only_copy_of_a_checkpoint_beside_it(tmp_path):
    for name in ".run.jzch-old/_METADATA", "run/log.txt":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    save(tmp_path / "model", 1)
    assert (tmp_path / ".run.jzch-old/_METADATA").exists()


def test_a_disk_store_says_that_it_needs_locks(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        without_flock(patch)
        with pytest.raises(OSError, match="local disk"):
            Folder(tmp_path)
    Folder(tmp_path).release(None)
