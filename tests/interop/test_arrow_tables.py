"""Every kind of table goes out through Arrow, and comes back with its history."""

import collections
import functools
import json
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from flax import nnx
from support import children, tiering
from support.harness import OPTIMIZERS, assert_same_bits, normal
from support.invariants import check_invariants
from support.marks import slow_except
from support.meshes import WIDTH, each_layout

import jzch
from jzch._ops import _stream
from jzch.interop import from_arrow, to_arrow

KEYS = tiering.KEYS[:200]
STEPS, START = 12, 1_700_000_000
SGD = jzch.optim.sgd(0.1)
UNSEEN = jzch.ids(np.arange(1, 9))


@jax.jit
def step(table, state, ids, now=None):
    grad = jzch.lookup_grad(table, ids, jnp.ones((*ids.shape, table.features)))
    updates, state = SGD.update(grad, state, table, **({} if now is None else {"now": now}))
    return optax.apply_updates(table, updates), state


def batches():
    return [np.random.default_rng(n).choice(KEYS, 64) for n in range(STEPS)]


@functools.cache
def trained(timed=False, **settings):
    settings = {"seed": 2**63 + 5, "init": jzch.init.uniform(0.3)} | settings
    table = jzch.Table.create(300, WIDTH, **settings)
    state = SGD.init(table)
    for number, keys in enumerate(batches()):
        now = np.uint32(START + 60 * number) if timed else None
        table, state = step(table, state, jzch.ids(keys), now)
    return table


def history(timed=False):
    """Each id's count and last use, from a dict."""
    counts, last = collections.Counter(), {}
    for number, keys in enumerate(batches()):
        counts.update(set(keys.tolist()))
        last |= dict.fromkeys(keys.tolist(), START + 60 * number if timed else number + 1)
    return {key: (counts[key], last[key]) for key in counts}


def exported(table, **options):
    return to_arrow(table, **options).read_all().sort_by("id")


def items_of(data):
    vectors = data["vector"].combine_chunks()
    return data["id"].to_numpy(), vectors.flatten().to_numpy().reshape(len(data), -1)


def history_of(data):
    return {row["id"]: (row["count"], row["last_used"]) for row in data.to_pylist()}


def assert_has_items(data, items):
    assert_same_bits(items_of(data), (items[0], items[1].astype(np.float32)))


def written(reader, path):
    with pq.ParquetWriter(path, reader.schema) as writer:
        for batch in reader:
            writer.write_batch(batch)
    return path


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_stream, "BLOCK_BYTES", 64 * _stream.row_bytes(WIDTH, 0))


@pytest.mark.parametrize(
    "settings",
    slow_except(
        [{}, {"dtype": "bfloat16", "timed": True}],
        [{}, {"dtype": "bfloat16", "timed": True}, {"memory": "host"}],
    ),
    ids=str,
)
def test_a_table_survives_parquet_and_polars_reads_the_file(settings, tmp_path, small_blocks):
    table, expected = trained(**settings), history(settings.get("timed", False))
    path = written(to_arrow(table), tmp_path / "table.parquet")
    assert pq.ParquetFile(path).num_row_groups > 2

    frame = pl.read_parquet(path).sort("id")
    assert frame.schema["vector"] == pl.Array(pl.Float32, WIDTH)
    assert_has_items(frame.to_arrow(), jzch.items(table))
    assert history_of(frame.to_arrow()) == expected

    back = from_arrow(path, memory=table.memory)
    check_invariants(back)
    assert (back.dtype, back.capacity, back.memory) == (table.dtype, len(expected), table.memory)
    assert_same_bits(jzch.items(back), jzch.items(table))
    assert exported(back).equals(exported(table), check_metadata=True)
    assert_same_bits(jzch.lookup(back, UNSEEN), jzch.lookup(table, UNSEEN))


def test_extreme_floats_keep_their_bits(tmp_path):
    vectors = np.float32([[-0.0, 1e-45], [3.4028235e38, -1.1754942e-38]])
    table = from_arrow({"id": [1, 2], "vector": vectors})
    back = from_arrow(written(to_arrow(table), tmp_path / "table.parquet"))
    assert jzch.items(back)[1].tobytes() == vectors.tobytes()


@pytest.mark.parametrize("timed", [False, True])
def test_an_imported_table_trains_and_prunes_as_its_source_does(timed):
    source = trained(timed)
    back = from_arrow(to_arrow(source), 300)
    assert jax.tree.structure(back) == jax.tree.structure(source)
    now = np.uint32(START + 60 * STEPS) if timed else None
    ids = jzch.ids(tiering.KEYS[168:232])
    back, source = (step(each, SGD.init(each), ids, now)[0] for each in (back, source))
    assert exported(back).equals(exported(source), check_metadata=True)
    assert_same_bits(jzch.frequency(back, ids), jzch.frequency(source, ids))
    limits = {"idle": 180 if timed else 3, "min_touches": 2, "now": now}
    kept = jzch.items(jzch.prune(back, **limits))
    assert 0 < len(kept[0]) < 150
    assert_same_bits(kept, jzch.items(jzch.prune(source, **limits)))


def test_ids_as_int64_are_the_same_ids():
    table = trained()
    data = to_arrow(table, id_dtype=np.int64).read_all()
    assert data.schema.field("id").type == pa.int64()
    assert sorted(data["id"].to_pylist()) == sorted(jzch.items(table)[0].view(np.int64).tolist())
    assert exported(from_arrow(data, 300)).equals(exported(table))
    with pytest.raises(ValueError, match="id_dtype must be one of 'uint64', 'int64'"):
        to_arrow(table, id_dtype="int32")


def test_an_empty_table_survives(tmp_path):
    path = written(to_arrow(jzch.Table.create(300, WIDTH)), tmp_path / "empty.parquet")
    back = from_arrow(path)
    assert (back.features, jzch.stats(back).size) == (WIDTH, 0)


def test_decayed_counts_are_fractions_as_of_the_last_use():
    policy = jzch.evict.lfu(half_life=4)
    data = exported(trained(eviction=policy))
    expected = collections.Counter()
    for number, keys in enumerate(batches()):
        for key in set(keys.tolist()):
            expected[key] += 2 ** ((number + 1 - history()[key][1]) / 4)
    assert data["count"].to_pylist() == pytest.approx(
        [expected[key] for key in data["id"].to_pylist()], abs=0.05
    )
    assert exported(from_arrow(data, 300, eviction=policy)).equals(data)
    undecayed = from_arrow(data, 300)
    assert exported(undecayed)["count"].to_pylist() == np.rint(data["count"]).tolist()
    assert np.isnan(jzch.frequency(undecayed, jzch.ids(data["id"][:8]))).all()


def test_large_and_unknown_counts():
    counts = [0, 2**23 - 1, 2**23 + 32, 2**23 + 33, 2**40, None]
    table = from_arrow({"id": range(6), "vector": np.ones((6, WIDTH)), "count": counts}, 300)
    assert exported(table)["count"].to_pylist() == [*counts[:3], 2**23 + 32, 2**31 - 16, None]
    assert exported(from_arrow(to_arrow(table), 300)).equals(exported(table))
    with pytest.raises(ValueError, match="count"):
        jzch.prune(table, min_touches=1)
    table, _ = step(table, SGD.init(table), jzch.ids([5] * 64))
    assert exported(table)["count"][5].as_py() == 1


def test_counts_and_times_from_elsewhere_set_frequency_and_the_clock():
    data = {"id": [1, 2], "vector": np.ones((2, WIDTH)), "count": [10, 40]}
    data["Last Used"] = pa.array(
        [START * 1000, (START + 100) * 1000 + 5], pa.timestamp("ms", "CET")
    )
    table, ids = from_arrow(data, 300), jzch.ids([1, 2])
    assert exported(table)["last_used"].to_pylist() == [START, START + 100]
    assert jzch.frequency(table, ids).tolist() == [0.25, 1]
    assert jzch.frequency(from_arrow(data, 300, updates=80), ids).tolist() == [0.125, 0.5]
    assert jzch.items(jzch.prune(table, idle=120, now=START + 150))[0].tolist() == [2]
    # Rows with no time are not taken to have been idle since 1970.
    undated = from_arrow(data, 300, last_used_column=False)
    assert jzch.stats(jzch.prune(undated, idle=120, now=START)).size == 2


def test_eviction_takes_the_oldest_imported_rows():
    ids = np.arange(300)
    data = {"id": ids, "vector": np.ones((300, WIDTH)), "last_used": np.where(ids < 200, 5, 900)}
    table = from_arrow(data, segments=1, eviction=jzch.evict.lru())
    table = jzch.insert(table, jzch.ids(1_000 + np.arange(20)), np.ones((20, WIDTH)))
    lost = np.setdiff1d(ids, jzch.items(table)[0])
    assert len(lost) >= 20
    assert lost.max() < 200


@pytest.mark.parametrize(
    ("storage", "dtype"),
    [
        ("int8", "float32"),
        pytest.param("int8", "bfloat16", marks=pytest.mark.slow),
        *(
            pytest.param(each, "float32", marks=pytest.mark.slow)
            for each in ("float32", "bfloat16", "float16", "int4")
        ),
    ],
)
def test_a_frozen_table_gives_what_its_lookups_read(storage, dtype, small_blocks):
    frozen = jzch.serving.freeze(trained(dtype=dtype), dtype=storage)
    data = exported(frozen)
    assert_has_items(data, jzch.items(frozen))
    assert history_of(data) == dict.fromkeys(history(), (None, None))
    back = from_arrow(data, 300)
    assert_same_bits(jzch.items(back), jzch.items(frozen))
    assert_same_bits(jzch.lookup(back, UNSEEN), jzch.lookup(frozen, UNSEEN))


def test_tables_are_read_by_programs_where_the_host_cannot_read_them(small_blocks, monkeypatch):
    table, frozen = trained(), jzch.serving.freeze(trained(), dtype="int8")
    expected = exported(table), exported(frozen)
    monkeypatch.setattr(_stream, "_is_cheap_on_host", lambda array: False)
    assert (exported(table), exported(frozen)) == expected


@each_layout("4-set-mesh", "8-explicit-set-mesh", "2x4-replicas", quick=["4-set-mesh"])
def test_on_a_mesh(layout, small_blocks):
    expected = exported(trained())
    with layout.context():
        sharding = layout.create().weights.sharding
        table = from_arrow(expected, 300, sharding=sharding)
        assert table.weights.sharding.is_equivalent_to(sharding, 3)
        assert exported(table).equals(expected, check_metadata=True)
        frozen = jzch.serving.freeze(table, dtype="float32")
        assert_has_items(exported(frozen), jzch.items(trained()))
        filled = from_arrow(expected, into=layout.create(300))
        assert exported(filled).equals(expected)


def _in_one_of_two_processes(pipe, address, processes, index, path):
    children.join(address, processes, index)
    _stream.BLOCK_BYTES = 64 * _stream.row_bytes(WIDTH, 0)
    table = from_arrow(path, 300, sharding=tiering.sharding_on(4))
    return exported(table), exported(jzch.serving.freeze(table, dtype="float32"))


@pytest.mark.heavy
def test_each_of_two_processes_imports_and_exports_every_row(tmp_path):
    path = written(to_arrow(trained()), tmp_path / "table.parquet")
    for live, frozen in children.together(_in_one_of_two_processes, path, processes=2, devices=2):
        assert live.equals(exported(trained()), check_metadata=True)
        assert_has_items(frozen, jzch.items(trained()))


def test_a_collections_table_is_filled_trained_and_exported():
    configs = {name: jzch.TableConfig(300, WIDTH) for name in ("user", "item")}
    embed = jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0))
    tx = jzch.optim.partition(jzch.optim.adagrad(0.1))
    optimizer = nnx.Optimizer(embed, tx, wrt=nnx.Param)

    @nnx.jit
    def train(embed, optimizer, batch):
        loss = lambda embed: sum(each.sum() for each in embed(batch).values())  # noqa: E731
        optimizer.update(embed, jzch.nnx.value_and_grad(loss)(embed)[1])

    # The items' rows get optimizer state, which imported ids must not inherit.
    users = jzch.ids(np.arange(256))
    train(embed, optimizer, {"user": users, "item": users})
    first_step = jzch.items(embed.table("item"))[1][0]
    embed.set_table("item", jzch.remove(embed.table("item"), users))
    first_step = first_step - embed({"user": users, "item": users})["item"][0]
    before, data = exported(embed.table("user")), exported(trained())

    with pytest.raises(ValueError, match="needs distinct ids"):
        from_arrow(pa.concat_tables([data, data[:1]]), into=embed.table("item"))
    embed.set_table("item", from_arrow(data, into=embed.table("item")))
    assert exported(embed.table("user")).equals(before, check_metadata=True)
    assert exported(embed.table("item")).equals(data)

    items = jzch.ids(data["id"].to_pylist() + [None] * (256 - len(data)))
    train(embed, optimizer, {"user": users, "item": items})
    after = exported(embed.table("item"))
    moved = items_of(after)[1] - items_of(data)[1]
    np.testing.assert_allclose(moved, np.broadcast_to(first_step, moved.shape), atol=1e-6)
    assert history_of(after) == {key: (n + 1, STEPS + 1) for key, (n, _) in history().items()}
    frozen = jzch.serving.freeze(embed, dtype="float32").table("item")
    assert_has_items(exported(frozen), items_of(after))

    with pytest.raises(ValueError, match="`into` must be empty"):
        from_arrow(data, into=embed.table("item"))
    with pytest.raises(TypeError, match="takes no capacity"):
        from_arrow(data, 300, into=embed.table("item"))


@pytest.mark.parametrize("devices", slow_except([1], [1, 4]))
def test_a_tiered_table_gives_the_cache_and_the_store(devices):
    tx = OPTIMIZERS["sgd"]
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        table, state = tiering.train(tx, *tiering.start(tx, devices=devices), range(8), tier)
        plain = tiering.plain_run("sgd", 8)[0]
        assert jzch.stats(table).size < jzch.stats(plain).size - 100
        assert exported(table, tier=tier).equals(exported(plain), check_metadata=True)
        with pytest.raises(ValueError, match=r"to_arrow\(table, tier=tier\)"):
            to_arrow(table)

        reader = to_arrow(table, tier=tier)
        reader.read_next_batch()
        tier.fetch(jax.tree.map(jnp.copy, table), state, tiering.batch(9)[0])
        with pytest.raises(ValueError, match="this store is of another step"):
            reader.read_all()


def test_an_imported_table_can_become_a_cache():
    tx, data = OPTIMIZERS["sgd"], exported(tiering.plain_run("sgd", 1)[0])
    table = from_arrow(data, tiering.CACHE, eviction=None)
    with jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
        table, _ = tiering.train(tx, table, tx.init(table), range(1, 8), tier)
        assert exported(table, tier=tier).equals(exported(tiering.plain_run("sgd", 8)[0]))


@pytest.mark.parametrize("started", [False, True])
def test_a_reader_never_mixes_two_steps(started, small_blocks):
    table = jax.tree.map(jnp.copy, trained())
    ids, expected = jzch.ids(KEYS[:64]), exported(table)
    reader = to_arrow(table)
    first = [reader.read_next_batch()] if started else []
    step(table, SGD.init(table), ids)
    assert pa.Table.from_batches([*first, *reader]).sort_by("id").equals(expected)

    reader = to_arrow(table)
    if started:
        reader.read_next_batch()
    jax.jit(jzch.remove, donate_argnums=0)(table, ids)
    with pytest.raises(ValueError, match="was donated before all its rows were read"):
        reader.read_all()


def test_a_slice_of_an_export_gets_another_seed():
    ids = np.arange(4_000)
    table = from_arrow({"id": ids, "vector": np.ones((len(ids), WIDTH))})
    part = to_arrow(table).read_all()[:300]
    for capacity in (None, 4_000):
        with pytest.warns(UserWarning, match="slice of an exported table"):
            back = from_arrow(part, capacity)
        assert exported(back).equals(part.sort_by("id"))
    assert jzch.stats(from_arrow(part.replace_schema_metadata())).size == 300
    with pytest.raises(ValueError, match="Give it another seed"):
        from_arrow(part.to_reader(), 300)


def test_a_full_table_fits_its_own_capacity_and_no_less():
    ids = jzch.ids(np.arange(2_000))
    table = jzch.Table.create(300, WIDTH)
    for first in range(0, 2_000, 200):
        table = jzch.insert(table, ids[first : first + 200], np.ones((200, WIDTH)))
    data = exported(table)
    assert len(data) > 300
    assert exported(from_arrow(data, 300)).equals(data)
    for source in (data, data.to_reader(max_chunksize=50)):
        with pytest.raises(ValueError, match="capacity 20 has no room"):
            from_arrow(source, 20)


def test_both_directions_hold_only_a_few_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(_stream, "BLOCK_BYTES", 1 << 18)
    vectors = normal(np.random.default_rng(0), 20_000, 256)
    table = from_arrow({"id": np.arange(len(vectors)), "vector": vectors})
    tracemalloc.start()
    try:
        path = written(to_arrow(table), tmp_path / "table.parquet")
        back = from_arrow(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < vectors.nbytes / 5
    assert_same_bits(jzch.items(back)[1], vectors)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": -1},
        {"seed": "1"},
        {"init": ["os.system", 0, 1]},
        {"init": ["normal", 0, float("nan")]},
        {"init": ["normal", 0, 1e300]},
        {"init": 5},
        {"dtype": "object"},
        {"clock": 2**32},
        {"updates": 1.5},
        "[" * 100_000,
        "[]",
    ],
    ids=lambda change: str(change)[:30],
)
def test_damaged_metadata_is_refused(change):
    data = exported(trained())
    notes = json.loads(data.schema.metadata[b"jzch"])
    text = change if isinstance(change, str) else json.dumps(notes | change)
    with pytest.raises(ValueError, match=r"metadata .* is damaged"):
        from_arrow(data.replace_schema_metadata({"jzch": text}))


def test_keywords_override_the_metadata_and_nothing_is_rounded_unasked():
    data = exported(trained(dtype="bfloat16", timed=True))
    edited = data.set_column(1, "vector", exported(trained())["vector"])
    with pytest.raises(ValueError, match=r"row 0 was changed .* dtype=\"float32\""):
        from_arrow(edited)
    table = from_arrow(edited, 300, dtype="float32", init=jzch.init.zeros())
    assert_same_bits(jzch.items(table), jzch.items(trained()))
    assert not jzch.lookup(table, UNSEEN).any()
    rounded = jzch.items(from_arrow(edited, dtype="bfloat16"))[1]
    assert_same_bits(rounded, jzch.items(trained())[1].astype(jnp.bfloat16))


def test_calls_under_jit_and_without_pyarrow_are_refused(monkeypatch):
    data = {"id": [1], "vector": [[1.0]]}
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(to_arrow)(trained())
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda: from_arrow(data))()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for call in (lambda: to_arrow(trained()), lambda: from_arrow(data)):
        with pytest.raises(ImportError, match=r"jzch\[arrow\]"):
            call()
