"""A killed writer leaves no file and no lock for good, and a live one keeps both."""

import os
import signal
from unittest import mock

import numpy as np
import pytest
from support import children
from support.killed import leave_lease, without_flock

from jzch._base import _files, _locks
from jzch.serving import Publisher, Replica, _tensors, load, save
from jzch.tiers._folder import Folder

PARTIAL = f".{'0' * 32}.partial"


def _die_in_a_save(pipe, path):
    with mock.patch.object(
        _files, "sync", side_effect=lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    ):
        save(path, np.ones(2))


@pytest.mark.heavy
def test_any_save_to_the_folder_clears_a_killed_one(tmp_path):
    with children.start(_die_in_a_save, tmp_path / "first", devices=1) as (process, _):
        process.join(children.LIMIT)
    assert list(tmp_path.glob(".*.partial/*"))
    save(tmp_path / "second", 2)
    assert os.listdir(tmp_path) == ["second"]


@pytest.mark.parametrize("flock", [True, False])
def test_a_live_writer_s_files_stay(flock, tmp_path, monkeypatch):
    if not flock:
        without_flock(monkeypatch, 600)
    (tmp_path / PARTIAL).mkdir()  # Nobody has locked this one.
    (tmp_path / ".mine.partial").mkdir()
    with _tensors.replacing(tmp_path / "slow") as partial:
        partial.write_text("all of it")
        save(tmp_path / "quick", 1)
        Publisher(tmp_path).publish(1)
    assert ((tmp_path / "slow").read_text(), load(tmp_path / "quick")) == ("all of it", 1)
    assert [path.name for path in tmp_path.glob(".*")] == [".mine.partial"]


@pytest.mark.parametrize("signed", [True, False])
def test_without_flock_a_dead_machine_s_files_and_lock_are_taken(signed, tmp_path, monkeypatch):
    without_flock(monkeypatch)
    (tmp_path / PARTIAL).mkdir()
    leave_lease(tmp_path / f"{PARTIAL}.lock", signed=signed, old=True)
    leave_lease(tmp_path / "publisher.lock", signed=signed)
    with Publisher(tmp_path) as publisher:
        assert publisher.publish(1).version == Replica(tmp_path).refresh() == 1
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_without_flock_a_live_publisher_has_no_rival(tmp_path, monkeypatch):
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


def test_a_disk_store_says_that_it_needs_locks(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        without_flock(patch)
        with pytest.raises(OSError, match="local disk"):
            Folder(tmp_path)
    Folder(tmp_path).release(None)
