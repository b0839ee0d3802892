"""What the host does for each table does not grow with the number of the others."""

import collections
import tracemalloc

import jax
import numpy as np
import pytest
from flax import nnx
from support import runs

import jzch
from jzch._base import _format
from jzch._storage import _geometry, _heads, _placement
from jzch._trees import StatePaths, _states
from jzch.checkpoint._stored import Stored

TX = jzch.optim.partition(jzch.optim.adagrad(0.1), None)


def configs(count, **settings):
    return {f"t{n:02}": jzch.TableConfig(50, 2, **settings) for n in range(count)}


def collection(count):
    """Its n-th table holds the first n ids, with vectors of n."""
    model = jzch.nnx.EmbedCollection(configs(count), rngs=nnx.Rngs(0))
    for n in (1, 2, count - 1):
        name = f"t{n:02}"
        table = jzch.insert(model.table(name), jzch.ids(np.arange(n)), np.full((n, 2), n))
        model.set_table(name, table)
    return model


def separate(count, **settings):
    params = {name: jzch.Table.create(50, 2, **settings) for name in configs(count)}
    return params, TX.init(params)


@pytest.fixture
def calls(monkeypatch):
    """`calls(owner, name, work)` counts how often `work()` calls that function or property."""

    def count(owner, name, work):
        made, real = [], getattr(owner, name)

        def counted(*args):
            made.append(name)
            return getattr(real, "fget", real)(*args)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, property(counted) if isinstance(real, property) else counted)
            work()
        return len(made)

    return count


def test_stats_reads_a_stack_once_and_places_each_table_once(calls):
    model = collection(30)
    sizes = {name: each.size for name, each in jzch.stats(model).items()}
    assert sizes == dict.fromkeys(configs(30), 0) | {"t01": 1, "t02": 2, "t29": 29}
    assert calls(_heads, "checked_heads", lambda: jzch.stats(model)) == 1
    assert calls(_placement, "positions", lambda: jzch.stats(model)) == 30


@pytest.mark.parametrize("read", [jzch.stats, jzch.items])
def test_reading_one_table_does_not_copy_the_layout(read):
    table = collection(30).table("t29")
    read(table)
    tracemalloc.start()
    try:
        read(table)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < table.layout.nbytes / 4


def test_a_checkpoint_s_small_arrays_are_not_read_for_each_table(calls, tmp_path):
    def reads(count):
        params = nnx.state(collection(count))
        run, path = (params, TX.init(params)), tmp_path / str(count)
        jzch.checkpoint.save(path, run)
        assert jzch.checkpoint.describe(path)["0.t02"].optimizer == "adagrad"
        return (
            calls(Stored, "read", lambda: jzch.checkpoint.restore(path, run)),
            calls(Stored, "read", lambda: jzch.checkpoint.describe(path)),
        )

    assert reads(30) == reads(4)


@pytest.mark.parametrize("rename", [None, {"t01": "t01"}], ids=["by paths", "by names"])
def test_a_saved_state_is_compared_only_with_its_own_table(calls, tmp_path, rename):
    def comparisons(count):
        run, path = separate(count), tmp_path / str(count)
        jzch.checkpoint.save(path, run)
        return calls(
            StatePaths, "holders", lambda: jzch.checkpoint.restore(path, run, rename=rename)
        )

    assert comparisons(8) == 4 * comparisons(2)


def test_a_fetch_names_each_state_once(calls):
    params, state = separate(5, eviction=None)
    batch = dict.fromkeys(params, jzch.ids([1]))
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        assert calls(_states, "name_of", lambda: tier.fetch(params, state, batch)) == 5


def test_a_linen_collection_plans_its_stacks_once(calls):
    module = jzch.linen.EmbedCollection(configs(4))
    params = module.init(jax.random.key(0), {"t01": jzch.ids([1])})["params"]
    assert calls(_geometry, "stack_segments", lambda: module.table(params, "t01")) == 0


@pytest.mark.parametrize("devices", [1, 3, 4])
def test_each_segment_s_table_is_the_one_that_the_kernels_find(devices):
    placements = ["row_wise", "table_wise", "row_wise", "table_wise", "table_wise"]
    tables = {
        str(n): jzch.TableConfig(50, 2, placement=placement, segments=3 + 5 * n)
        for n, placement in enumerate(placements)
    }
    model = jzch.nnx.EmbedCollection(tables, sharding=runs.split(devices), rngs=nnx.Rngs(0))
    layout = np.asarray(model.table("0").layout)
    positions = np.arange(len(layout), dtype=np.uint32)
    found = _heads.segment_tables(layout[0], positions)
    np.testing.assert_array_equal(found, _format.tables_at(layout[0], positions))
    assert [collections.Counter(found.tolist())[n] for n in (1, 2, 3, 4)] == [8, 13, 18, 23]
