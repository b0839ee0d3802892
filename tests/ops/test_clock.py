"""Rows that were written with no `now` take the next time that the caller gives."""

import datetime

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from support.harness import UNIT_SGD, held, padded
from support.invariants import check_invariants
from support.marks import each_backend
from support.meshes import ONE, WIDTH, each_layout

import jzch

DAY, TODAY = 86_400, 1_700_000_000
ONES = np.ones((8, WIDTH), np.float32)


@jax.jit(donate_argnums=0)
def step(table, ids, now):
    grad = jzch.lookup_grad(table, ids, ONES)
    updates, _ = UNIT_SGD.update(grad, UNIT_SGD.init(table), table, now=now)
    return optax.apply_updates(table, updates)


def insert(table, keys, now=None):
    return jzch.insert(table, padded(keys, 8), ONES, now=now)


def follow_a_dict(table, start, unit):
    """Mixes the two clocks at random. The dict has each id's time, or None until one is given."""
    rng, times, now = np.random.default_rng(0), {}, start
    for timed in [False] * 9 + [True, *(rng.random(14) < 0.6)]:
        keys = rng.integers(40, size=5).tolist()
        now += int(rng.integers(4)) * unit
        times |= dict.fromkeys(keys)
        if timed:
            table = step(table, padded(keys, 8), np.uint32(now))
            times = {key: now if time is None else time for key, time in times.items()}
        else:
            table = insert(table, keys)
        alive = {key for key, time in times.items() if time is None or now - time < 5 * unit}
        assert held(jzch.prune(table, idle=5 * unit, now=now)) == alive
    return table


@each_backend
@pytest.mark.parametrize(("start", "unit"), [(TODAY, DAY), (100, 1)], ids=["seconds", "days"])
def test_mixed_clocks_follow_a_dict(backend, start, unit):
    check_invariants(follow_a_dict(ONE.create(1000, segments=2), start, unit))


@each_layout("4-set-mesh", quick=[])
def test_on_a_mesh(layout):
    with layout.context():
        follow_a_dict(layout.create(), TODAY, DAY)


@pytest.mark.kernels
def test_a_first_time_may_be_behind_the_ticks():
    table = ONE.create(1000, segments=2)
    for key in range(30):
        table = insert(table, [key])
    table = step(table, padded([50], 8), np.uint32(2))
    assert held(jzch.prune(table, idle=1)) == {*range(30), 50}
    assert held(jzch.prune(step(table, padded([51], 8), np.uint32(3)), idle=1)) == {51}


def test_step_numbers_go_on_from_the_ticks():
    table = ONE.create(1000, segments=2)
    for key in range(40):
        table = insert(table, [key])
    assert held(jzch.prune(insert(table, [40], now=41), idle=3)) == {38, 39, 40}


@pytest.mark.kernels
def test_ttl_takes_no_row_that_was_inserted_just_before_the_first_time():
    table = insert(ONE.create(8, eviction=jzch.evict.ttl(DAY), segments=1), range(8))
    table = step(table, padded([50], 8), np.uint32(TODAY))
    assert held(table) == set(range(8))
    assert 50 in held(step(table, padded([50], 8), np.uint32(TODAY + DAY)))


def test_a_resize_keeps_what_is_dated_and_what_is_not():
    table = insert(insert(ONE.create(1000, segments=2), [1], now=TODAY), [2])
    table, _ = jzch.resize(table, 100)
    assert held(jzch.prune(table, idle=DAY, now=TODAY + 9 * DAY)) == {2}


@pytest.mark.slow
@each_backend
def test_rows_in_a_store_are_dated_once_they_are_in_a_plain_table(backend, tmp_path):
    table, tier = ONE.create(16, eviction=None), jzch.tiers.Tier(jzch.tiers.HostStore())
    for first in range(0, 400, 8):
        table, _ = tier.fetch(table, None, padded(range(first, first + 8), 8))
        table = insert(table, range(first, first + 8), now=TODAY if first > 300 else None)
    jzch.checkpoint.save(tmp_path / "saved", table, tier=tier)
    plain = jzch.checkpoint.restore(tmp_path / "saved", ONE.create(1000))
    assert held(jzch.prune(plain, idle=DAY)) == set(range(400))
    assert held(jzch.prune(insert(plain, [0], now=TODAY + 1), idle=DAY)) == set(range(400))


@each_backend
def test_a_step_with_a_time_is_in_place(backend):
    report = jzch.check_in_place(step, ONE.create(500_000), padded([1], 8), np.uint32(TODAY))
    assert report.ok, report


@pytest.mark.parametrize(
    "value",
    [np.timedelta64(3, "ns"), datetime.timedelta(3), pd.Timedelta(3), np.datetime64(3, "ns")],
    ids=lambda value: type(value).__name__,
)
def test_a_date_or_a_duration_is_refused_by_name(value):
    table = ONE.create(1000, segments=2)
    for name, call in {
        "age": jzch.evict.ttl,
        "half_life": jzch.evict.lfu,
        "idle": lambda idle: jzch.prune(table, idle=idle),
        "now": lambda now: insert(table, [1], now=now),
    }.items():
        with pytest.raises(TypeError, match=f"{name} must be a whole number.* seconds"):
            call(value)
