"""A tiered table over two real processes, each with its own store, against a plain table."""

import contextlib
import errno
import os
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental.multihost_utils import process_allgather
from support import children
from support.harness import HYPER, KERNEL_ERRORS, OPTIMIZERS, assert_same_bits, by_id, padded
from support.tiering import (
    BATCH,
    CACHE,
    IDS,
    assert_same_items,
    batch,
    cached_ids,
    plain_run,
    sharding_on,
    start,
    step,
    train,
)

import jzch
from jzch.checkpoint import restore, save
from jzch.tiers import DiskStore, Tier

pytestmark = pytest.mark.heavy

ADAM = OPTIMIZERS["adam"]
SAVED, LAST = 20, 40


def spread(tree):
    """Global arrays, of which each process is given only its own part."""
    rows = sharding_on(4)
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, rows, a.__getitem__), tree)


def gathered(array):
    return process_allgather(array, tiled=True)


def train_together(tx, run, numbers, tier, outputs):
    for number in numbers:
        ids, cotangent = spread(batch(number))
        *run, vectors = step(tx, *tier.fetch(*run, ids), ids, cotangent)
        outputs.append(gathered(vectors))
    return tuple(run)


def error_of(call, kinds=(OSError, ValueError)):
    with pytest.raises(kinds) as caught:
        call()
    return str(caught.value)


def full_in_process_1(target, name):
    error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    failing = mock.patch.object(target, name, side_effect=error)
    return failing if jax.process_index() == 1 else contextlib.nullcontext()


def worker(pipe, address, processes, index, folder):
    children.join(address, processes, index)
    tx = jzch.optim.adam(**HYPER["adam"], offload=True)
    found, errors = {"outputs": [], "resumed": []}, {}
    with Tier(store := DiskStore(folder / "store")) as tier:
        with jax.set_mesh(sharding_on(4).mesh):  # Or the step compiles again for a placed count.
            run = start(tx, devices=4)
        with full_in_process_1(store, "_write"):
            errors["first fetch"] = error_of(lambda: tier.fetch(*run, spread(batch(0)[0])))
        run = train_together(tx, run, range(SAVED), tier, found["outputs"])
        for part, target, name in [
            ("arrays", ocp.PyTreeCheckpointHandler, "save"),
            ("records", store, "_scan"),
        ]:
            with full_in_process_1(target, name):
                errors[part] = error_of(lambda: save(folder / "run", run, tier=tier))
        save(folder / "run", run, tier=tier)

        with full_in_process_1(store, "_write"):
            errors["fetch"] = error_of(lambda: tier.fetch(*run, spread(batch(SAVED)[0])))
        # Ids that process 1 holds, and so too many for its shards alone.
        last = process_allgather(tier.items(run[0])[0][: 2 * BATCH].view(np.uint32))[1]
        crowd = spread(jzch.ids(last.view(np.uint64)))
        errors["too large"] = error_of(lambda: tier.fetch(*run, crowd))
        run = train_together(tx, run, range(SAVED, LAST), tier, found["outputs"])
        ids = spread(batch(0)[0])
        found["read"] = gathered(jax.jit(jzch.lookup)(tier.read(run[0], ids), ids))
        found["items"] = tier.items(run[0])

        with full_in_process_1(store, "_clear"):
            errors["restore"] = error_of(lambda: restore(folder / "run", run, tier=tier))
        run = restore(folder / "run", run, tier=tier)
        run = train_together(tx, run, range(SAVED, LAST), tier, found["resumed"])
        found["resumed items"] = tier.items(run[0])
        found["memory"] = run[1].tables.rows.sharding.memory_kind

        absent = np.setdiff1d(last.view(np.uint64), cached_ids(run[0]))[:1].tolist()
        ids, cotangent = spread((padded(absent, BATCH), batch(0)[1]))
        errors["unfetched"] = error_of(
            lambda: jzch.stats(step(tx, *run, ids, cotangent)[0]), KERNEL_ERRORS
        )
    return found | {"errors": errors}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two")


@pytest.fixture(scope="module")
def two(folder):
    return children.together(worker, folder, processes=2, devices=2)


def assert_halves_of_the_plain_table(halves):
    ids, vectors = map(np.concatenate, zip(*halves, strict=True))
    order = np.argsort(ids)
    assert_same_bits((ids[order], vectors[order]), jzch.items(plain_run("adam", LAST)[0]))


def test_they_train_to_the_same_bits_as_a_plain_table(two):
    for found in two:
        assert_same_bits(found["outputs"], plain_run("adam", LAST)[2])
    assert_halves_of_the_plain_table([found["items"] for found in two])


def test_each_stores_only_the_ids_of_its_own_shards(two, folder):
    assert sorted(os.listdir(folder / "store")) == ["process-0", "process-1"]
    for index, found in enumerate(two):
        with DiskStore(folder / f"store/process-{index}") as store:
            (table,) = Tier(store)._catalog._held().values()
            blocks = [block for space in range(4) for block in store._scan(space, table.size, IDS)]
        stored = set(np.concatenate([block[0].ids for block in blocks]).tolist())
        own, others = (set(each["resumed items"][0].tolist()) for each in (found, two[1 - index]))
        assert stored <= own - others
        assert len(own - stored) <= CACHE < len(stored)


def test_both_read_the_rows_of_both(two):
    for found in two:
        assert_same_bits(found["read"], jzch.lookup(plain_run("adam", LAST)[0], batch(0)[0]))


@pytest.mark.parametrize(
    "action", ["first fetch", "fetch", "arrays", "records", "restore", "too large"]
)
def test_a_failure_in_one_is_raised_in_both(two, action):
    assert "failed in process 1" in two[0]["errors"][action]
    assert ("too large" if action == "too large" else "No space") in two[1]["errors"][action]


def test_an_id_that_was_not_fetched_is_an_error_in_both(two):
    for found in two:
        assert "was not fetched" in found["errors"]["unfetched"]


def test_they_roll_their_stores_back_to_a_checkpoint(two):
    for found in two:
        assert_same_bits(found["resumed"], plain_run("adam", LAST)[2][SAVED:])
        assert found["memory"] == "pinned_host"
    assert_halves_of_the_plain_table([found["resumed items"] for found in two])


def test_one_process_with_one_device_continues_what_they_saved(two, folder, tmp_path):
    plain = restore(folder / "run", start(ADAM, IDS))
    assert_same_bits(by_id(*plain), by_id(*plain_run("adam", SAVED)[:2]))
    with Tier(DiskStore(tmp_path)) as tier:
        run = restore(folder / "run", start(ADAM), tier=tier)
        table, _ = train(ADAM, *run, range(SAVED, LAST), tier)
        assert_same_items(tier, table, plain_run("adam", LAST)[0])
