"""What differs in macOS's files, acted out on any system."""

import errno
import fcntl
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import jzch
from jzch._base import _files
from jzch.tiers._folder import CleanShutdown, Folder

FULL_SYNC = 51


@pytest.fixture
def calls(monkeypatch):
    calls = SimpleNamespace(fcntl=mock.Mock(), fsync=mock.Mock())
    monkeypatch.setattr(_files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", FULL_SYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", calls.fcntl)
    monkeypatch.setattr(os, "fsync", calls.fsync)
    return calls


def test_a_sync_empties_the_drive_s_cache(calls, tmp_path):
    _files.sync(tmp_path)
    calls.fcntl.assert_called_once_with(mock.ANY, FULL_SYNC)
    calls.fsync.assert_not_called()


def test_a_disk_that_cannot_do_that_gets_a_plain_sync(calls, tmp_path):
    calls.fcntl.side_effect = OSError(errno.ENOTSUP, "")
    _files.sync(tmp_path)
    calls.fsync.assert_called_once()


def test_a_disk_s_failure_is_not_hidden(calls, tmp_path):
    calls.fcntl.side_effect = OSError(errno.EIO, "broken")
    with pytest.raises(OSError, match="broken"):
        _files.sync(tmp_path, _files.CANNOT_SYNC)


def test_a_store_that_finder_has_shown_is_unchanged(tmp_path):
    (tmp_path / ".DS_Store").touch()
    folder = Folder(tmp_path)
    folder.data.mkdir()
    before = folder.fingerprint()
    for name in (".DS_Store", "._CURRENT"):
        (folder.data / name).touch()
    assert folder.fingerprint() == before
    folder.release(CleanShutdown(0, before))


def test_a_checkpoint_that_finder_has_shown_can_be_overwritten(tmp_path):
    jzch.checkpoint.save(tmp_path / "run", {"w": np.zeros(2)})
    (tmp_path / "run/.DS_Store").touch()
    jzch.checkpoint.save(tmp_path / "run", {"w": np.ones(2)}, overwrite=True)
    assert jzch.checkpoint.restore(tmp_path / "run", {"w": np.zeros(2)})["w"].all()
