"""Other savers, readers, interrupts and failing processes never cost a checkpoint or a table."""

import os
import pathlib
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from support import children
from support.harness import OPTIMIZERS, assert_same_bits
from support.killed import leave_lease, without_flock
from support.tiering import assert_same_items, batch, plain_run, sharding_on, start, train

import jzch
from jzch.checkpoint import RestoreArgs, SaveArgs, _places, _stored, restore, save
from jzch.tiers import HostStore, Tier
from jzch.tiers._swap import Swap


def tree(n):
    return {"a": np.full(50_000, n), "b": np.full(50_000, n)}


def number_in(path):
    (number,) = set(np.concatenate(list(restore(path, tree(0)).values())).tolist())
    return number


def saver(pipe, path, n):
    pipe.send("ready")
    pipe.recv()
    for _ in range(10):
        save(path, tree(n), overwrite=True)


@pytest.mark.heavy
def test_two_savers_and_a_reader_always_meet_a_whole_checkpoint(tmp_path):
    save(path := tmp_path / "run", tree(0))
    with (
        children.start(saver, path, 1, devices=1) as (_, first),
        children.start(saver, path, 2, devices=1) as (_, second),
    ):
        pipes, seen = (first, second), set()
        assert [*map(children.receive, pipes)] == ["ready"] * 2
        for pipe in pipes:
            pipe.send("go")
        while not all(pipe.poll() for pipe in pipes):
            seen.add(number_in(path))
        assert [*map(children.receive, pipes)] == [None] * 2
    assert seen - {0}
    assert os.listdir(tmp_path) == ["run"]


def pausing(function, reached, go):
    def paused(*args):
        if not reached.is_set():
            reached.set()
            assert go.wait(children.LIMIT)
        return function(*args)

    return paused


@pytest.mark.slow
def test_a_save_waits_for_the_one_before_it(tmp_path, monkeypatch):
    reached, go, path = threading.Event(), threading.Event(), tmp_path / "run"
    monkeypatch.setattr(_places, "publish", pausing(_places.publish, reached, go))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(save, path, tree(1))
        assert reached.wait(children.LIMIT)
        second = pool.submit(save, path, tree(2))
        with pytest.raises(TimeoutError):
            second.result(0.5)
        go.set()
        first.result()
        with pytest.raises(FileExistsError):
            second.result()
    assert number_in(path) == 1


@pytest.mark.slow
def test_an_overwrite_waits_for_a_restore(tmp_path, monkeypatch):
    save(path := tmp_path / "run", tree(1))
    reached, go = threading.Event(), threading.Event()
    monkeypatch.setattr(_stored.Stored, "read", pausing(_stored.Stored.read, reached, go))
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(number_in, path)
        assert reached.wait(children.LIMIT)
        writer = pool.submit(save, path, tree(2), overwrite=True)
        with pytest.raises(TimeoutError):
            writer.result(1)
        go.set()
        assert (reader.result(), writer.result(), number_in(path)) == (1, None, 2)


def test_without_flock_a_save_takes_a_dead_machine_s_lock(tmp_path, monkeypatch):
    without_flock(monkeypatch)
    leave_lease(tmp_path / ".run.jzch-lock")
    save(tmp_path / "run", tree(1))
    assert (number_in(tmp_path / "run"), os.listdir(tmp_path)) == (1, ["run"])


def test_a_save_clears_what_dead_ones_left_beside_it_and_nothing_else(tmp_path):
    save(tmp_path / "done", tree(1))
    for name in ".done.jzch-old", ".only.jzch-old":
        shutil.copytree(tmp_path / "done", tmp_path / name)
    (tmp_path / ".dead.jzch-lock").touch()
    _places.staging(tmp_path / "dead", 1).mkdir()
    with _places.replacing(tmp_path / "live"):
        (live := _places.staging(tmp_path / "live", 1)).mkdir()
        save(tmp_path / "run", tree(2))
        assert live.exists()
    assert sorted(os.listdir(tmp_path)) == [".only.jzch-old", "done", "run"]
    assert number_in(tmp_path / "only") == 1


def test_a_save_that_loses_its_lock_replaces_nothing(tmp_path):
    save(path := tmp_path / "run", tree(1))
    lock = tmp_path / ".run.jzch-lock"
    with (
        mock.patch.object(_places, "sync", side_effect=lambda _: lock.unlink(missing_ok=True)),
        pytest.raises(OSError, match="lost its lock"),
    ):
        save(path, tree(2), overwrite=True)
    assert number_in(path) == 1


def test_a_checkpoint_that_cannot_be_opened_does_not_replace_the_old_one(tmp_path):
    save(path := tmp_path / "run", tree(1))
    with (
        mock.patch.object(ocp.PyTreeCheckpointHandler, "finalize"),  # It merges the indexes.
        pytest.raises(ValueError, match="Cannot read the array"),
    ):
        save(path, tree(2), overwrite=True)
    assert (number_in(path), os.listdir(tmp_path)) == (1, ["run"])


def test_square_brackets_are_refused_before_any_writing_and_can_be_read(tmp_path):
    odd = tmp_path / "layers=[64,32]"
    with pytest.raises(ValueError, match="square brackets"):
        save(odd / "run", tree(1))
    assert not odd.exists()
    save(tmp_path / "any*?" / "run", tree(1))
    (tmp_path / "any*?").rename(odd)
    assert number_in(odd / "run") == 1


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A process that a shell starts in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupted(function, times=1):
    def call(*args, **kwargs):
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return function(*args, **kwargs)

    return call


@pytest.mark.parametrize(("times", "expected"), [(1, 2), (2, 1)])
def test_ctrl_c_waits_for_a_save_unless_it_comes_twice(tmp_path, times, expected):
    save(path := tmp_path / "run", tree(1))
    write = interrupted(ocp.PyTreeCheckpointHandler.save, times)
    with mock.patch.object(ocp.PyTreeCheckpointHandler, "save", write):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            save(path, tree(2), overwrite=True)
    assert number_in(path) == expected
    save(path, tree(3), overwrite=True)
    assert (number_in(path), os.listdir(tmp_path)) == (3, ["run"])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_late_in_a_fetch_is_raised_once_its_results_are_stored(times):
    tx = OPTIMIZERS["adam"]
    with Tier(HostStore()) as tier:
        table, state = train(tx, *start(tx), range(5), tier)
        ids = batch(5)[0]
        with mock.patch.object(Swap, "apply", interrupted(Swap.apply, times)):  # noqa: SIM117
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                table, state = tier.fetch(table, state, ids)
                os.getpid()  # Python runs handlers after a call.
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        table, _ = train(tx, table, state, range(5, 10), tier)
        assert_same_items(tier, table, plain_run("adam", 10)[0])


@pytest.mark.parametrize("path", ["gs://bucket/a/run", pathlib.Path("gs://bucket/a/run")], ids=str)
def test_a_bucket_s_path_is_no_local_folder(path):
    folder = _places.folder_of(path)
    assert str(folder) == "gs://bucket/a/run"
    assert _places.kvstore(folder) == {"driver": "gcs", "bucket": "bucket", "path": "a/run/"}
    with pytest.raises(ValueError, match="mounted file system or in gs://"):
        _places.folder_of(type(path)("s3://bucket/run"))


def test_with_no_renames_or_locks_it_saves_in_place_and_never_overwrites(tmp_path, monkeypatch):
    """As in a bucket, and through the same path class, but on the local disk."""
    monkeypatch.setattr(_places, "folder_of", epath.Path)
    tx, path = OPTIMIZERS["adam"], tmp_path / "run"
    with Tier(HostStore()) as tier:
        save(path, train(tx, *start(tx), range(10), tier), tier=tier)
        table, _ = restore(path, start(tx), tier=tier)
        assert_same_items(tier, table, plain_run("adam", 10)[0])
    with pytest.raises(FileExistsError, match="could not be replaced safely"):
        save(path, tree(1), overwrite=True)
    (path / "commit_success.txt").unlink()
    with pytest.raises(ValueError, match="never finished"):
        restore(path, start(tx))
    save(path, tree(1), overwrite=True)
    assert number_in(path) == 1


def error_of(call):
    with pytest.raises((OSError, ValueError)) as caught:
        call()
    return str(caught.value)


def one_of_two(pipe, address, processes, index, folder):
    children.join(address, processes, index)
    tx, rows = OPTIMIZERS["adam"], sharding_on(2)

    def create(*names):
        configs = dict.fromkeys(names, jzch.TableConfig(50, 2))
        module = jzch.linen.EmbedCollection(configs, sharding=rows)
        params = module.init(jax.random.key(0), {})["params"]
        return module, {"params": params, "state": tx.init(params)}

    with jax.set_mesh(rows.mesh):
        module, run = create("a", "b")
        table = jzch.insert(module.table(run["params"], "a"), jzch.ids(range(9)), np.ones((9, 2)))
        run["params"] = module.with_table(run["params"], "a", table)
        errors = [error_of(lambda: save(folder / "file" / "run", run))]
        with mock.patch.object(ocp.PyTreeCheckpointHandler, "finalize", side_effect=OSError("No.")):
            errors.append(error_of(lambda: save(folder / "run", run)))
        with ocp.CheckpointManager(folder / "steps") as manager:
            manager.save(1, args=SaveArgs(run))
            manager.wait_until_finished()
            module, like = create("c", "d", "e")
            new = manager.restore(1, args=RestoreArgs(like, missing="keep", rename={"a": "d"}))
        return errors, {name: each.size for name, each in jzch.stats(new["params"]).items()}


@pytest.mark.heavy
def test_in_two_processes_a_failure_of_the_first_hangs_neither(tmp_path):
    (tmp_path / "file").touch()
    first, second = children.together(one_of_two, tmp_path, processes=2, devices=1)
    assert ("File exists" in first[0][0], first[0][1]) == (True, "No.")
    assert all("failed in process 0" in error for error in second[0])
    assert_same_bits([first[1], second[1]], [{"c": 0, "d": 9, "e": 0}] * 2)


def test_a_thread_cannot_replace_what_it_is_restoring(tmp_path, monkeypatch):
    save(tmp_path, tree(1))
    monkeypatch.setattr(_stored.Stored, "read", lambda *_: save(tmp_path, tree(2), overwrite=True))
    with pytest.raises(ValueError, match="being restored by this thread"):
        number_in(tmp_path)
