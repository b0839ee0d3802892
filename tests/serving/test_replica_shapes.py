"""A replica can reserve the trainer's capacity, and warms new shapes before it serves them."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.harness import random_keys
from support.meshes import Layout
from support.served import KEYS, Net, assert_same_table, assign, on_accelerator

import jzch
from jzch.serving import Publisher, Replica
from jzch.serving._plan import Bound, Room, planned


def shapes(params):
    return tuple(jnp.shape(leaf) for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize(("on_device", "shards"), [(False, 1), (True, 1), (False, 3)])
def test_reserved_shapes_last_from_empty_to_full_and_back(rng, on_device, shards, tmp_path):
    table, like = jzch.Table.create(400, 5), None
    if shards > 1:
        like = jzch.Table.create(400, 5, sharding=NamedSharding(Layout((shards,)).mesh, P("x")))
    publisher, warmed, tables = Publisher(tmp_path, whole_every=3), [], []
    replica = Replica(tmp_path, like, True, warm=lambda params: warmed.append(shapes(params)))
    with on_accelerator(on_device):
        for _ in range(6):
            tables.append(table)
            publisher.publish(table)
            replica.refresh()
            assert [shapes(replica.params)] == warmed
            table = assign(table, random_keys(rng, 200), len(tables))
        assert jzch.stats(replica.params).size == table.rows > table.capacity
        assert_same_table(replica.params, tables[-1])
        replica.refresh(version=2)
    assert [shapes(replica.params)] == warmed
    assert_same_table(replica.params, tables[1])


@pytest.mark.parametrize(("segments", "shards"), [(1, 1), (1, 4), (8, 4), (7, 3), (5, 8), (96, 7)])
def test_a_shard_is_bounded_by_the_segments_that_it_overlaps(segments, shards):
    edges = [n * 2**32 // count for count in (segments, shards) for n in range(count + 1)]
    tops = {top + nudge for top in edges for nudge in (-1, 0, 1) if 0 <= top + nudge < 2**32}
    pairs = {(top * shards >> 32, top * segments >> 32) for top in tops}
    expected = 10 * np.bincount([shard for shard, _ in pairs])
    np.testing.assert_array_equal(Bound(segments, 10).by_shard(shards), expected)


def test_a_reserved_index_uses_buckets_for_its_ids_alone():
    plan = planned(np.array([[1000, 0]]), 4, [Bound(100, 10_000)] * 2, Room.RESERVED, None)
    assert plan.rows == 2_000_000
    assert plan.firsts[-1] < 400
    with pytest.raises(ValueError, match="reserve=False"):
        planned(np.array([[1]]), 4, [Bound(2**20, 2**20)], Room.RESERVED, None)


def test_without_a_bound_the_rows_double_and_never_shrink(tmp_path):
    plan, rows = None, []
    for size in 100, 264, 265, 0:
        rows.append((plan := planned(np.array([[size]]), 4, [None], Room.RESERVED, plan)).rows)
    assert rows == [264, 264, 594, 594]
    latest = next((Path(__file__).parents[1] / "data" / "served_1").rglob("latest.json"))
    folder = shutil.copytree(latest.parent, tmp_path / "old")
    plain, reserved = Replica(folder), Replica(folder, reserve=True)
    assert plain.refresh() == reserved.refresh() > 0
    leaves = (jax.tree.leaves(r.params, lambda n: hasattr(n, "records")) for r in (plain, reserved))
    for one, other in zip(*leaves, strict=True):
        if hasattr(one, "records"):
            assert other.capacity > one.capacity
            np.testing.assert_array_equal(other.records[:, : one.capacity], one.records)


def test_new_shapes_are_warmed_first_and_are_not_served_if_that_fails(tmp_path):
    publisher, calls, errors = Publisher(tmp_path), [], []

    def warm(params):
        calls.append((replica.version, params.capacity))
        if errors:
            raise errors.pop()

    replica = Replica(tmp_path, reserve=True, warm=warm)
    small = jzch.Table.create(400, 5)
    for table in small, (small := assign(small, KEYS, 1)):
        publisher.publish(table)
        replica.refresh()
    publisher.publish(large := jzch.resize(small, 1000)[0])
    errors.append(MemoryError())
    with pytest.raises(MemoryError):
        replica.refresh()
    assert replica.version == 2
    assert_same_table(replica.params, small)
    assert replica.refresh() == 3
    assert_same_table(replica.params, large)
    assert calls == [(0, small.rows), (2, large.rows), (2, large.rows)]


def test_a_modules_new_setting_is_warmed_and_its_new_numbers_are_not(tmp_path):
    net, publisher, rates = Net().fill(), Publisher(tmp_path), []
    replica = Replica(tmp_path, net, True, warm=lambda model: rates.append(model.layers[1].rate))
    for rate in 0.5, 0.5, 0.25, 0.25:
        net.layers[1].rate = rate
        net.layers[0].bias[...] += 1
        publisher.publish(net)
        replica.refresh()
    assert rates == [0.5, 0.25]


def test_misuse_is_named(tmp_path):
    with pytest.raises(TypeError, match="reserve must be True or False"):
        Replica(tmp_path, reserve=1000)
    with pytest.raises(TypeError, match="`warm` must be a function"):
        Replica(tmp_path, warm=True)
