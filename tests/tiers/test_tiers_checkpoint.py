"""Checkpoints of tiered tables, against a plain table that holds every id."""

import shutil
import tracemalloc

import jax
import numpy as np
import pytest
from support.harness import HYPER, OPTIMIZERS, assert_same_bits, by_id, through_orbax
from support.marks import needs_devices
from support.tiering import (
    CACHE,
    IDS,
    assert_same_items,
    batch,
    plain_run,
    start,
    store_of,
    train,
    without_mark,
)

import jzch
from jzch.checkpoint import restore, save
from jzch.tiers import DiskStore, HostStore, Tier

ADAM = OPTIMIZERS["adam"]
SAVED, LAST = 20, 40


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint from 4 devices. Its cache has reserved rows too."""
    folder = tmp_path_factory.mktemp("tiered")
    with Tier(store_of("disk", folder)) as tier:
        run = train(ADAM, *start(ADAM, devices=4), range(SAVED), tier)
        save(folder / "run", tier.fetch(*run, jzch.ids(np.arange(1, 9))), tier=tier)
    return folder / "run"


def assert_resumes(run, tier):
    assert jzch.optim.count(run[1]) == SAVED
    table, _ = train(ADAM, *run, range(SAVED, LAST), tier)
    assert_same_items(tier, table, plain_run("adam", LAST)[0])


@pytest.mark.parametrize(
    ("capacity", "devices", "kind"),
    [
        (CACHE, 4, "disk"),
        (CACHE, 1, "host"),
        (IDS, 1, "disk"),
        pytest.param(3 * CACHE, 3, "host", marks=pytest.mark.slow),
    ],
)
def test_it_resumes_with_another_cache_store_or_mesh(saved, capacity, devices, kind, tmp_path):
    with Tier(store_of(kind, tmp_path)) as tier:
        run = restore(saved, start(ADAM, capacity, devices), tier=tier)
        assert (jzch.stats(run[0]).size >= CACHE) == (capacity == CACHE)  # Still warm.
        assert_resumes(run, tier)
        assert not jzch.stats(restore(saved, run, tier=tier)[0]).dropped


@pytest.mark.parametrize("devices", [1, 2])
def test_it_restores_into_a_plain_table_with_each_ids_state(saved, devices):
    run = restore(saved, start(ADAM, IDS, devices))
    assert_same_bits(by_id(*run), by_id(*plain_run("adam", SAVED)[:2]))
    table, _ = train(ADAM, *restore(saved, start(ADAM, IDS)), range(SAVED, LAST))
    assert_same_bits(jzch.items(table), jzch.items(plain_run("adam", LAST)[0]))


def test_a_plain_table_that_is_too_small_is_told_the_size(saved):
    size = jzch.stats(plain_run("adam", SAVED)[0]).size
    with pytest.raises(ValueError, match=f"at least {size:,}"):
        restore(saved, start(ADAM))


def test_the_weights_alone_serve_from_a_cache_or_a_plain_table(saved):
    plain, tier = plain_run("adam", SAVED)[0], Tier(HostStore())
    assert_same_bits(jzch.items(restore(saved, start(ADAM, IDS)[0])), jzch.items(plain))
    table = restore(saved, jax.eval_shape(lambda: start(ADAM)[0]), tier=tier)
    for number in range(10):
        ids = batch(number)[0]
        table, _ = tier.fetch(table, None, ids)
        assert_same_bits(jzch.lookup(table, ids), jzch.lookup(plain, ids))


def test_a_plain_checkpoint_moves_into_a_tier(tmp_path):
    save(tmp_path / "plain", plain_run("adam", SAVED)[:2])
    tier = Tier(HostStore())
    run = restore(tmp_path / "plain", start(ADAM), tier=tier)
    save(tmp_path / "tiered", run, tier=tier)
    assert_resumes(run, tier)
    again = restore(tmp_path / "tiered", start(ADAM, IDS))
    assert_same_bits(by_id(*again), by_id(*plain_run("adam", SAVED)[:2]))


def test_a_store_that_ran_ahead_is_rolled_back_or_refused(saved, tmp_path):
    with Tier(DiskStore(tmp_path / "store")) as tier:
        run = restore(saved, start(ADAM), tier=tier)
        cache_only = through_orbax(tmp_path / "stock", without_mark(run), start(ADAM))
        ahead = train(ADAM, *run, range(50, 70), tier)
    with Tier(DiskStore(tmp_path / "store")) as tier:
        with pytest.raises(ValueError, match="another step"):
            tier.fetch(*cache_only, batch(0)[0])
        with pytest.raises(ValueError, match="only the cache"):
            restore(tmp_path / "stock", start(ADAM), tier=tier)
        with pytest.raises(ValueError, match="new to this store"):
            tier.fetch(*start(ADAM), batch(0)[0])
        ahead = train(ADAM, *ahead, [70], tier)  # A store that was closed goes on with its table.
        assert_resumes(restore(saved, start(ADAM), tier=tier), tier)
        with pytest.raises(ValueError, match="another step"):
            tier.fetch(*ahead, batch(0)[0])


def test_a_checkpoint_from_before_the_first_fetch_empties_the_store(tmp_path):
    tier = Tier(HostStore())
    save(tmp_path / "run", run := start(ADAM), tier=tier)
    train(ADAM, *run, range(50, 60), tier)
    run = restore(tmp_path / "run", start(ADAM), tier=tier)
    assert_resumes(train(ADAM, *run, range(SAVED), tier), tier)


def test_restoring_a_part_of_a_checkpoint_loses_nothing_unnoticed(saved, tmp_path):
    tier = Tier(HostStore())
    save(tmp_path / "run", {"run": (run := start(ADAM)), "frozen": start(ADAM)[0]}, tier=tier)
    run = train(ADAM, *run, range(SAVED), tier)
    restore(tmp_path / "run", {"frozen": start(ADAM)[0]}, tier=tier)
    assert_resumes(run, tier)

    tier.clear()
    run = restore(saved, start(ADAM), tier=tier)
    restore(saved, start(ADAM)[0], tier=tier)  # The store now has no optimizer state.
    with pytest.raises(ValueError, match="another step"):
        tier.fetch(*run, batch(0)[0])


def test_offloaded_state_restores_into_a_tier_or_a_plain_table_and_trains_on(saved):
    tx, tier = jzch.optim.adam(**HYPER["adam"], offload=True), Tier(HostStore())
    for capacity, own in [(CACHE, tier), (IDS, None)]:
        run = restore(saved, start(tx, capacity), tier=own)
        table, state = train(tx, *run, range(SAVED, LAST), own)
        assert state.tables.rows.sharding.memory_kind == "pinned_host"
        items = tier.items(table) if own else jzch.items(table)
        assert_same_bits(items, jzch.items(plain_run("adam", LAST)[0]))


def test_the_store_of_another_run_is_not_overwritten(saved, tmp_path):
    tier = Tier(HostStore())
    run = train(ADAM, *start(ADAM), range(SAVED), tier)
    with pytest.raises(ValueError, match="another run"):
        restore(saved, start(ADAM), tier=tier)
    with pytest.raises(ValueError, match="tier=tier"):
        save(tmp_path / "run", run)
    with pytest.raises(ValueError, match="has no ids of it"):
        save(tmp_path / "run", run, tier=Tier(HostStore()))
    assert not list(tmp_path.iterdir())
    assert_resumes(run, tier)


def flip(file, other):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "missing": lambda file, other: file.unlink(),
    "cut": lambda file, other: file.write_bytes(file.read_bytes()[:-16]),
    "flipped": flip,
    "of another shard": lambda file, other: shutil.copy(other, file),
    "no index": lambda file, other: file.with_name("index.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@needs_devices(4)
def test_damaged_records_are_refused_before_the_store_is_touched(saved, damage, tmp_path):
    tier = Tier(HostStore())
    run = restore(saved, start(ADAM), tier=tier)
    shutil.copytree(saved, tmp_path / "run")
    DAMAGE[damage](*sorted(tmp_path.glob("run/*/*.records"))[-2:])
    for like, options in [(start(ADAM), {"tier": tier}), (start(ADAM, IDS), {})]:
        with pytest.raises(ValueError, match="Use an earlier checkpoint"):
            restore(tmp_path / "run", like, **options)
    assert_resumes(run, tier)


@pytest.mark.heavy
def test_saving_and_restoring_hold_only_a_few_blocks(tmp_path):
    width, each, rounds = 1024, 1024, 32  # 128 MiB of vectors.
    table = jzch.Table.create(each, width, eviction=None)
    insert = jax.jit(jzch.insert, donate_argnums=0)
    with Tier(DiskStore(tmp_path / "store")) as tier:
        for number in range(rounds):
            ids = jzch.ids(number * each + np.arange(each))
            table = insert(tier.fetch(table, None, ids)[0], ids, np.full((each, width), number))
        tracemalloc.start()
        try:
            save(tmp_path / "run", table, tier=tier)
            table = restore(tmp_path / "run", table, tier=tier)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        ids = jzch.ids(each * np.arange(rounds))
        np.testing.assert_array_equal(jzch.lookup(tier.read(table, ids), ids)[:, -1], range(rounds))
    assert peak < 4 * width * each * rounds / 2
