"""Rows that were written with no `now` take the next time that the caller gives."""

import datetime

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from support.harness import UNIT_SGD, held, padded
from support.invariants import check_invariants
from support.marks import each_backend
from support.meshes import ONE, WIDTH, each_layout

import jzch
from jzch._base._format import Head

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


def unknown_clock(table):
    """As a stored table may have it."""
    return table.replace(heads=table.heads.at[:, Head.TICKS_FROM].set(0))


@each_backend
def test_a_clock_of_unknown_kind_has_ticked_only_if_it_is_far_behind(backend):
    ticked = unknown_clock(insert(ONE.create(1000, segments=2), [1]))
    assert held(jzch.prune(insert(ticked, [2], now=TODAY), idle=DAY)) == {1, 2}
    timed = unknown_clock(insert(insert(ticked, [1], now=TODAY - 2 * DAY), [2], now=TODAY))
    assert held(jzch.prune(insert(timed, [3], now=TODAY + 1), idle=DAY)) == {2, 3}
    late = insert(insert(timed, [3], now=0), [4], now=TODAY + 1)
    assert held(jzch.prune(late, idle=DAY)) == {2, 4}


@each_backend
def test_an_edit_of_one_table_leaves_the_time_of_the_rest_of_its_stack(backend):
    configs = dict.fromkeys("ab", jzch.TableConfig(100, WIDTH))
    embed = jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0))
    embed.set_table("a", insert(embed.table("a"), [1]))
    embed.set_table("b", insert(embed.table("b"), [2], now=TODAY - 30 * DAY))
    assert held(jzch.prune(embed.table("a"), idle=DAY, now=TODAY)) == {1}
    embed.set_table("a", insert(embed.table("a"), [3], now=TODAY))
    assert held(jzch.prune(embed.table("b"), idle=DAY)) == {2}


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
