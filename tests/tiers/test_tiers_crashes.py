"""A trainer on a DiskStore is killed, or fills its disk, and ends with a plain table's bits."""

import contextlib
import errno
import os
import resource
import signal
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from support import children
from support.harness import OPTIMIZERS, assert_same_bits, by_id
from support.tiering import IDS, assert_same_items, batch, plain_run, start, train

from jzch.checkpoint import restore, save
from jzch.tiers import DiskStore, Tier
from jzch.tiers._swap import Swap

pytestmark = pytest.mark.heavy

ADAM = OPTIMIZERS["adam"]
SAVED, STOPPED, LAST = 20, 25, 40
# Limits on a file's size, by the file that is the first to pass them.
METADATA, ARRAYS, RECORDS = 100, 4_000, 60_000


def child(function, *args):
    """It has as many devices as this process, so that they share compiled programs."""
    plain_run("adam", LAST)
    return children.start(function, *args, devices=jax.device_count())


@contextlib.contextmanager
def files_of_at_most(size):
    """As on a full disk, a write takes what fits and then fails."""
    sys.dont_write_bytecode = True
    jax.config.update("jax_persistent_cache_min_compile_time_secs", float("inf"))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def into_the_next_write(folder):
    return max(file.stat().st_size for file in folder.glob("store/*/*.log")) + 500


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_the_second_rename(event, args):
    if event == "os.rename" and os.path.basename(args[1]) == "run":
        die()


def run_ahead_of_a_checkpoint(folder, tier):
    run = train(ADAM, *start(ADAM), range(SAVED), tier)
    save(folder / "run", run, tier=tier)
    return train(ADAM, *run, range(SAVED, STOPPED), tier)


def assert_ends_like_a_plain_table(run, first, tier):
    outputs, (plain, _, expected) = [], plain_run("adam", LAST)
    table, _ = train(ADAM, *run, range(first, LAST), tier, outputs)
    assert_same_bits(outputs, expected[first:])
    assert_same_items(tier, table, plain)


def assert_checkpoint_is_of(step, folder):
    run = restore(folder / "run", start(ADAM, IDS))
    assert_same_bits(by_id(*run), by_id(*plain_run("adam", step)[:2]))


def killed_trainer(pipe, folder, moment):
    signal.signal(signal.SIGXFSZ, die)  # It dies with the file half written.
    tier = Tier(DiskStore(folder / "store"))
    if moment == "before any checkpoint":
        train(ADAM, *start(ADAM), range(5), tier)
        die()
    run = run_ahead_of_a_checkpoint(folder, tier)
    if moment == "in the store's write":
        with files_of_at_most(into_the_next_write(folder)):
            tier.fetch(*run, batch(STOPPED)[0])
    elif moment == "before the swap":
        with mock.patch.object(Swap, "apply", die):
            tier.fetch(*run, batch(STOPPED)[0])
    elif moment == "in a restore":
        with files_of_at_most(RECORDS):
            restore(folder / "run", run, tier=tier)
    elif moment == "between the renames":
        sys.addaudithook(die_at_the_second_rename)
        save(folder / "run", run, tier=tier, overwrite=True)
    else:
        with files_of_at_most({"in the arrays": ARRAYS, "in the records": RECORDS}[moment]):
            save(folder / "run", run, tier=tier, overwrite=True)


def crash(folder, moment):
    with child(killed_trainer, folder, moment) as (process, _):
        process.join(children.LIMIT)
        assert process.exitcode == -signal.SIGKILL


def assert_store_is_refused(folder):
    for _ in range(2):  # Closing it does not make it good.
        with (
            Tier(DiskStore(folder / "store")) as tier,
            pytest.raises(ValueError, match=r"was not closed.*restore.*tier\.clear"),
        ):
            tier.fetch(*start(ADAM), batch(0)[0])


# Each moment, and a file that shows that the trainer died there.
MOMENTS = {
    "in the store's write": "store/*/*.log",
    "before the swap": "store/*/*.log",
    "in the arrays": ".run.jzch-new*/ocdbt*/d/*",
    "in the records": ".run.jzch-new*/*/*.records",
    "between the renames": ".run.jzch-old/*/*.records",
    "in a restore": "store/*/*.log",
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_killed_trainers_store_is_refused_and_then_rolled_back(moment, tmp_path):
    crash(tmp_path, moment)
    sizes = [file.stat().st_size for file in tmp_path.glob(MOMENTS[moment])]
    assert sizes
    assert (RECORDS in sizes) == (moment in ("in the records", "in a restore"))
    assert (tmp_path / "run").exists() == (moment != "between the renames")
    assert_store_is_refused(tmp_path)
    with Tier(DiskStore(tmp_path / "store")) as tier:
        run = restore(tmp_path / "run", start(ADAM), tier=tier)
        save(tmp_path / "run", run, tier=tier, overwrite=True)
        assert_ends_like_a_plain_table(run, SAVED, tier)
    assert sorted(os.listdir(tmp_path)) == ["run", "store"]
    assert_checkpoint_is_of(SAVED, tmp_path)


def test_a_trainer_that_is_killed_before_its_first_checkpoint_starts_anew(tmp_path):
    crash(tmp_path, "before any checkpoint")
    assert_store_is_refused(tmp_path)
    with Tier(DiskStore(tmp_path / "store")) as tier:
        tier.clear()
        assert_ends_like_a_plain_table(start(ADAM), 0, tier)


def fails_for_room(size, call):
    """The error's text, with its notes."""
    with files_of_at_most(size), pytest.raises((OSError, ValueError)) as caught:
        call()
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert os.strerror(errno.EFBIG) in text
    return text


def trainer_on_a_full_disk(pipe, folder):
    path = folder / "run"
    with Tier(DiskStore(folder / "store")) as tier:
        run = start(ADAM)
        assert "Make room" in fails_for_room(METADATA, lambda: tier.fetch(*run, batch(0)[0]))
        run = run_ahead_of_a_checkpoint(folder, tier)
        before = jax.tree.map(np.array, run)
        for size in (into_the_next_write(folder), METADATA):
            text = fails_for_room(size, lambda: tier.fetch(*run, batch(STOPPED)[0]))
            assert "Make room" in text
        for size in (METADATA, ARRAYS, RECORDS):
            text = fails_for_room(size, lambda: save(path, run, tier=tier, overwrite=True))
            assert "earlier one is as it was" in text
            assert (".records" in text) == (size == RECORDS)
            assert sorted(os.listdir(folder)) == ["run", "store"]
        assert_same_bits(run, before)
        assert_ends_like_a_plain_table(run, STOPPED, tier)

        run = restore(path, start(ADAM), tier=tier)
        for size in (METADATA, RECORDS):
            assert "restore again" in fails_for_room(size, lambda: restore(path, run, tier=tier))
            with pytest.raises(ValueError, match=r"no ids of it.*Restore"):
                tier.fetch(*run, batch(SAVED)[0])
        assert_ends_like_a_plain_table(restore(path, run, tier=tier), SAVED, tier)
    return "done"


def test_a_full_disk_is_a_clear_error_and_training_goes_on_once_there_is_room(tmp_path):
    with child(trainer_on_a_full_disk, tmp_path) as (_, pipe):
        assert children.receive(pipe) == "done"
    assert_checkpoint_is_of(SAVED, tmp_path)


def open_too(pipe, path):
    with pytest.raises(OSError, match="already open") as caught:
        DiskStore(path)
    return caught.value.errno


def test_a_second_process_cannot_open_the_store_or_harm_the_first(tmp_path):
    with Tier(DiskStore(tmp_path)) as tier, child(open_too, tmp_path) as (_, pipe):
        run = train(ADAM, *start(ADAM), range(SAVED), tier)
        assert children.receive(pipe) == errno.EBUSY
        run = train(ADAM, *run, range(SAVED, STOPPED), tier)
    with Tier(DiskStore(tmp_path)) as tier:
        assert_ends_like_a_plain_table(run, STOPPED, tier)
