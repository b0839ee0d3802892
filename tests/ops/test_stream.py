"""A table is walked a block at a time, whatever the block's size and wherever the table is."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import runs, tiering
from support.harness import OPTIMIZERS, assert_same_bits, by_id, normal, random_keys
from support.marks import slow_except
from support.meshes import LAYOUTS, WIDTH

import jzch
from jzch._ops import _ordering, _stream


@pytest.fixture(params=[700, 40_000], ids=["parts-of-segments", "several-segments"])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(_stream, "BLOCK_BYTES", request.param)


def filled(rng, table, count):
    """The table with random ids, some of them removed again, and a dict of what it then holds."""
    keys = random_keys(rng, count)
    vectors = normal(rng, count, table.features).astype(table.dtype)
    table = jzch.remove(jzch.insert(table, jzch.ids(keys), vectors), jzch.ids(keys[::3]))
    return table, {key: vectors[i] for i, key in enumerate(keys) if i % 3}


def assert_holds(table, expected):
    keys = sorted(expected)
    vectors = np.array([expected[key] for key in keys], table.dtype).reshape(-1, table.features)
    assert_same_bits(jzch.items(table), (np.array(keys, np.uint64), vectors))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("form", ["in place", "numpy", "by a program"])
def test_items_of_one_device(rng, small_blocks, monkeypatch, form, dtype):
    table, expected = filled(rng, jzch.Table.create(3000, 3, dtype), 2400)
    if form == "by a program":  # As on a GPU.
        monkeypatch.setattr(_stream, "_is_cheap_on_host", lambda _: False)
    assert_holds(jax.device_get(table) if form == "numpy" else table, expected)


@pytest.mark.parametrize("form", ["in place", "by a program", "frozen"])
@pytest.mark.parametrize(
    "keys",
    [
        [],
        [2**64 - 1],
        [0, 2**64 - 1, 2**63, 2**63 - 1, 1],
        range(900),
        [2**64 - 1 - 3 * n for n in range(900)],
        [kind << 58 | n for kind in (0, 31, 63) for n in range(300)],
        [(n // 2 * 0x9E3779B97F4A7C15 % 2**64) ^ n % 2 for n in range(900)],
    ],
    ids=["none", "one", "extremes", "small", "large", "namespaces", "close pairs"],
)
def test_items_are_in_order_whichever_bits_the_ids_differ_in(rng, monkeypatch, form, keys):
    expected = dict(zip(keys, vectors := normal(rng, 900, 3), strict=False))
    ids = jzch.ids([*keys, *[None] * (900 - len(keys))])
    table = jzch.insert(jzch.Table.create(3000, 3), ids, vectors)
    monkeypatch.setattr(_ordering, "_NUMBERS_IN_CACHE", 100)
    monkeypatch.setattr(_stream, "_is_cheap_on_host", lambda _: form != "by a program")
    assert_holds(jzch.serving.freeze(table, "float32") if form == "frozen" else table, expected)


@pytest.mark.parametrize("name", slow_except(["2x4-explicit-both-axes"], LAYOUTS))
def test_items_of_a_mesh(rng, small_blocks, name):
    with LAYOUTS[name].context():
        assert_holds(*filled(rng, LAYOUTS[name].create(), 2400))


@pytest.mark.slow
def test_items_of_a_mesh_wherever_it_is_called_and_the_table_is_kept(rng, small_blocks):
    table, expected = filled(rng, LAYOUTS["2x4-replicas"].create(), 2400)
    with jax.transfer_guard_host_to_device("disallow"), jax.numpy_rank_promotion("raise"):
        assert_holds(table, expected)
    jax.eval_shape(lambda: assert_holds(table, expected))
    in_host_memory = table.weights.sharding.with_memory_kind("pinned_host")
    assert_holds(jax.device_put(table, in_host_memory), expected)
    assert_holds(table.replace(slots=jax.device_put(table.slots, jax.devices()[1])), expected)


@pytest.mark.parametrize("devices", slow_except([1], [1, 4]))
def test_items_of_a_stack_are_each_table_s_own(rng, small_blocks, devices):
    tables = {
        "a": jzch.TableConfig(2000, WIDTH),
        "b": jzch.TableConfig(600, WIDTH, placement="table_wise"),
    }
    model = jzch.nnx.EmbedCollection(tables, sharding=runs.split(devices), rngs=nnx.Rngs(0))
    expected = {}
    for name in tables:
        table, expected[name] = filled(rng, model.table(name), 600)
        model.set_table(name, table)
    for name in tables:
        assert_holds(model.table(name), expected[name])


def test_a_saved_table_and_a_cache_are_walked_whole(small_blocks, tmp_path):
    tx = OPTIMIZERS["adam"]
    plain = tiering.plain_run("adam", 10)[:2]
    jzch.checkpoint.save(tmp_path / "plain", plain)
    larger = jzch.checkpoint.restore(tmp_path / "plain", tiering.start(tx, 3000))
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        run = tiering.train(tx, *tiering.start(tx), range(10), tier)
        tiering.assert_same_items(tier, run[0], plain[0])
        jzch.checkpoint.save(tmp_path / "tiered", run, tier=tier)
    untiered = jzch.checkpoint.restore(tmp_path / "tiered", tiering.start(tx, 3000))
    for restored in (larger, untiered):
        assert_same_bits(by_id(*restored), by_id(*plain))


@pytest.mark.parametrize("devices", slow_except([1], [1, 2]))
def test_items_needs_little_memory_beyond_its_result(rng, monkeypatch, devices):
    monkeypatch.setattr(_stream, "BLOCK_BYTES", 1 << 18)
    ids = jzch.ids(rng.integers(2**64, size=1 << 16, dtype=np.uint64))
    table = jzch.Table.create(1 << 16, 32, sharding=runs.split(devices))
    table = jzch.insert(table, ids, normal(rng, 1 << 16, 32))
    jzch.items(table)  # Compiling takes memory too.
    tracemalloc.start()
    try:
        result = jzch.items(table)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 <= peak / sum(array.nbytes for array in result) < 1.15
