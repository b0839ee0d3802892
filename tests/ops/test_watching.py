"""The quantiles and the expired rows of `jzch.stats`, against NumPy and a dict."""

import json
import math
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import children, tiering
from support.harness import apply, diverged, held, normal
from support.meshes import WIDTH, each_layout

import jzch
from jzch._base import _counts, _quantiles
from jzch._base._contract import TableAndState
from jzch._base._format import HELD, ONE_TOUCH, UNKNOWN_COUNT, Slot
from jzch._ops import _measure, _stream
from jzch._storage._table import arrays_of

TX = jzch.optim.sgd(0.5)
NAMES = {"p0": 0, "p12_5": 0.125, "p50": 0.5, "p99_9": 0.999, "p100": 1}
FRACTIONS = [*NAMES.values()]
AGE, HALF_LIFE = 40, 25


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a small table be read as a large one is: in many blocks, and in several passes."""
    monkeypatch.setattr(_stream, "BLOCK_BYTES", 16 << 10)
    monkeypatch.setattr(_measure, "_KEPT_ROWS", 0)


@jax.jit
def step(table, state, ids, cotangent, now):
    grad = jzch.lookup_grad(table, ids, cotangent)
    return apply(TX, table, state, jzch.optim.with_time(grad, now))


def trained(table, steps=20):
    """Returns the table, and how long ago each update of each id was. Some events come late."""
    rng, state, seen = np.random.default_rng(0), TX.init(table), {}
    times = 2**31 + 7 * np.arange(steps) + rng.integers(0, 10, steps)
    for now in times.tolist():
        keys = rng.zipf(1.2, 48) % 1000
        table, state = step(table, state, jzch.ids(keys), normal(rng, 48, WIDTH), np.uint32(now))
        for key in set(keys.tolist()):
            seen.setdefault(key, []).append(now)
    return table, {key: [times.max() - now for now in each] for key, each in seen.items()}


def norms_of(table):
    return np.linalg.norm(jzch.items(table)[1].astype(np.float64), axis=1)


def assert_quantiles(figures, column, values, rtol=1e-12, atol=0):
    found = [figures[f"{column}_{name}"] for name in NAMES]
    assert all(type(each) is float for each in found)
    np.testing.assert_allclose(found, np.quantile(values, FRACTIONS), rtol=rtol, atol=atol)


def assert_follows(table, seen):
    figures, ages = jzch.stats(table, quantiles=FRACTIONS), [*map(min, seen.values())]
    assert_quantiles(figures, "age", ages)
    assert_quantiles(figures, "count", [*map(len, seen.values())])
    assert_quantiles(figures, "norm", norms_of(table), rtol=1e-6)
    assert 0 < figures.expired == sum(age >= AGE for age in ages) < figures.size == len(seen)
    assert {key: figures[key] for key in jzch.stats(table)} == jzch.stats(table)


@pytest.mark.parametrize("options", [{}, {"dtype": jnp.bfloat16, "memory": "host"}])
def test_figures_are_those_of_a_dict(options, request):
    table = jzch.Table.create(1000, WIDTH, eviction=jzch.evict.ttl(AGE), segments=8, **options)
    table, seen = trained(table)
    assert_follows(table, seen)
    request.getfixturevalue("small_blocks")
    assert_follows(table, seen)


@each_layout("2x4-explicit-both-axes", "4-set-mesh", "2x4-replicas", quick=["4-set-mesh"])
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"dtype": jnp.bfloat16, "memory": "host"}, marks=pytest.mark.slow)]
)
def test_figures_on_a_mesh_are_those_of_a_dict(layout, options, small_blocks):
    with layout.context():
        table, seen = trained(layout.create(eviction=jzch.evict.ttl(AGE), segments=24, **options))
        assert not _stream.is_read_on_host(TableAndState(arrays_of(table)))
        assert_follows(table, seen)
        frozen = jzch.serving.freeze(table)
        assert_quantiles(jzch.stats(frozen, quantiles=FRACTIONS), "norm", norms_of(frozen), 1e-6)


def test_the_shared_vector_of_a_learned_init_is_no_row_and_a_resize_changes_nothing():
    options = {"eviction": jzch.evict.ttl(AGE), "init": jzch.init.learned(), "segments": 8}
    table, seen = trained(jzch.Table.create(1000, WIDTH, **options))
    assert_follows(table, seen)
    assert_follows(jzch.resize(table, 3000)[0], seen)
    frozen = jzch.serving.freeze(table, dtype="float32")
    assert_quantiles(jzch.stats(frozen, quantiles=FRACTIONS), "norm", norms_of(table), 1e-6)


def in_a_process(pipe, address, processes, index):
    children.join(address, processes, index)
    _stream.BLOCK_BYTES, _measure._KEPT_ROWS = 16 << 10, 0
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    results = []
    for eviction in jzch.evict.ttl(AGE), jzch.evict.lfu(HALF_LIFE):
        table, seen = trained(jzch.Table.create(4000, WIDTH, eviction=eviction, sharding=sharding))
        if eviction == jzch.evict.ttl(AGE):
            assert_follows(table, seen)
        frozen = jzch.serving.freeze(table, dtype="float32")
        results += [jzch.stats(each, quantiles=FRACTIONS) for each in (table, frozen)]
    jax.distributed.shutdown()
    return results


@pytest.mark.heavy
def test_every_process_gets_the_same_figures():
    first, second = children.together(in_a_process, processes=2, devices=2)
    assert first == second
    assert first[1].norm_p50 == pytest.approx(first[0].norm_p50, rel=1e-6)


def test_counts_are_decayed_to_the_present():
    table = jzch.Table.create(1000, WIDTH, eviction=jzch.evict.lfu(HALF_LIFE), segments=8)
    table, seen = trained(table)
    counts = []
    for ages in seen.values():  # A late event counts as of its row's latest time.
        counts.append(sum(0.5 ** (age / HALF_LIFE) for age in np.minimum.accumulate(ages)))
    figures = jzch.stats(table, quantiles=FRACTIONS)
    assert_quantiles(figures, "count", counts, rtol=0.005, atol=1 / ONE_TOUCH)
    assert "expired" not in figures


def with_scores(scores, **options):
    ids, table = jzch.ids(np.arange(len(scores))), jzch.Table.create(100, 2, **options)
    table = jzch.insert(table, ids, np.ones((len(scores), 2)))
    rows = np.divmod(np.asarray(jzch.locate(table, ids)), table.slots.shape[1])
    return table.replace(slots=table.slots.at[(*rows, Slot.SCORE)].set(np.uint32(scores) | HELD))


def test_large_counts_are_decoded_and_unknown_ones_left_out():
    counts = np.array([0, 3, 2**23 - 1, 2**23, 2**23 + 160, 2**30])
    unknown = [UNKNOWN_COUNT, UNKNOWN_COUNT + 5 * ONE_TOUCH]
    table = with_scores([*_counts.encode(counts, False), *unknown])
    assert_quantiles(jzch.stats(table, quantiles=FRACTIONS), "count", counts)
    figures = jzch.stats(with_scores([UNKNOWN_COUNT] * 8), quantiles=0.5)
    assert math.isnan(figures.count_p50)
    assert (figures.age_p50, figures.norm_p50) == (0, pytest.approx(2**0.5))
    # A decayed count may have any fraction.
    decayed = with_scores(unknown * 4, eviction=jzch.evict.lfu(10))
    assert jzch.stats(decayed, quantiles=0).count_p0 == 5 + UNKNOWN_COUNT / ONE_TOUCH


@pytest.mark.parametrize("norms", [_measure._norms, _measure._norms_on_devices])
def test_norms_neither_overflow_nor_vanish(norms):
    vectors = np.float32([[3e30, -4e30], [3e-30, 4e-30], [0, 0], [np.inf, 1], [np.nan, 1]])
    np.testing.assert_allclose(norms(vectors), [5e30, 5e-30, 0, np.inf, np.nan], rtol=1e-6)


def test_diverged_rows_rank_highest():
    vectors = [[3, 4], [-np.nan, 0], [0, 1], [-np.inf, 0], [np.inf, 0]]
    table = diverged(jzch.Table.create(100, 2), range(5), np.float32(vectors))
    figures = jzch.stats(table, quantiles=[0.25, 0.3, 0.6, 1])
    assert (figures.norm_p25, figures.norm_p30, figures.norm_p60) == (5, np.inf, np.inf)
    assert math.isnan(figures.norm_p100)


def test_since_changes_neither_the_quantiles_nor_the_expired_rows():
    table = jzch.Table.create(100, 2, eviction=jzch.evict.ttl(10))
    empty = jzch.stats(table, quantiles=np.float32([0.9]))
    assert [key for key in empty if math.isnan(empty[key])] == ["age_p90", "count_p90", "norm_p90"]
    table = jzch.insert(table, jzch.ids([1, 2]), np.ones((2, 2)), now=100)
    table = jzch.insert(table, jzch.ids([3, 4]), np.ones((2, 2)), now=109)
    assert jzch.stats(table).expired == 0
    table = jzch.insert(table, jzch.ids([5, 6]), np.ones((2, 2)), now=110)
    before = json.loads(json.dumps(jzch.stats(table, quantiles=[0.5])))
    recent = jzch.stats(table, since=before, quantiles=[0.5, 1])
    assert (recent.inserted, recent.expired, recent.age_p50, recent.age_p100) == (0, 2, 1, 10)
    assert "age_p50" not in jzch.stats(table, since=before)


def test_the_expired_rows_are_those_that_the_kernels_evict_and_prune_removes():
    table = jzch.Table.create(100, 2, eviction=jzch.evict.ttl(10), segments=1)
    for now in range(100, 115):
        table = jzch.insert(table, jzch.ids(now * 10 + np.arange(6)), np.ones((6, 2)), now=now)
    before = jzch.stats(table)
    assert before.expired == 5 * 6 == len(held(table) - held(jzch.prune(table, idle=10)))
    with pytest.warns(jzch.TableFullWarning):
        table = jzch.insert(table, jzch.ids(np.arange(500)), np.ones((500, 2)), now=114)
    with pytest.warns(jzch.TableFullWarning):
        after = jzch.stats(table, since=before)
    assert (after.evicted, after.expired) == (before.expired, 0)


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_each_table_of_a_collection_has_its_own_rows_and_clock(devices, small_blocks):
    config = jzch.TableConfig(700, 2, eviction=jzch.evict.ttl(AGE))
    model = jzch.nnx.EmbedCollection(
        dict.fromkeys("abc", config), sharding=tiering.sharding_on(devices), rngs=nnx.Rngs(0)
    )
    rng, ages = np.random.default_rng(0), {"a": [AGE, AGE - 1, 0], "c": [900, 500, 0]}
    for name, latest in ("a", 10_000), ("c", 1_000):
        for n, age in enumerate(ages[name]):
            ids, vectors = jzch.ids(100 * n + np.arange(100)), normal(rng, 100, 2)
            model.set_table(name, jzch.insert(model.table(name), ids, vectors, now=latest - age))
    figures = jzch.stats(model, quantiles=FRACTIONS)
    frozen = jzch.stats(served := jzch.serving.freeze(model, dtype="int8"), quantiles=FRACTIONS)
    assert {name: each.expired for name, each in figures.items()} == {"a": 100, "b": 0, "c": 200}
    for name in "ac":
        assert_quantiles(figures[name], "age", np.repeat(ages[name], 100))
        assert_quantiles(figures[name], "norm", norms_of(model.table(name)), rtol=1e-6)
        assert_quantiles(frozen[name], "norm", norms_of(served.table(name)), rtol=1e-6)
        assert figures[name] == jzch.stats(model.table(name), quantiles=FRACTIONS)
        assert frozen[name] == jzch.stats(served.table(name), quantiles=FRACTIONS)
        assert list(frozen[name]) == ["size", *(f"norm_{each}" for each in NAMES)]
    assert math.isnan(figures["b"].age_p50)
    assert math.isnan(frozen["b"].norm_p50)
    stack = model.table("a").replace(_spec=model.table("a")._spec.as_stack)
    together = jzch.stats(stack, quantiles=FRACTIONS)
    assert_quantiles(together, "age", np.repeat([*ages.values()], 100))
    assert together.expired == 300


def test_a_stack_is_read_once_however_many_tables_it_has(monkeypatch):
    configs = {f"t{n}": jzch.TableConfig(50, 2) for n in range(30)}
    model, reads, real = jzch.nnx.EmbedCollection(configs, rngs=nnx.Rngs(0)), [], _stream.held_rows
    monkeypatch.setattr(_stream, "held_rows", lambda *args: reads.append(1) or real(*args))
    jzch.stats(model)
    assert not reads
    assert len(jzch.stats(model, quantiles=FRACTIONS)) == 30
    assert len(reads) == 1


def test_memory_does_not_follow_the_table(small_blocks, monkeypatch):
    monkeypatch.setattr(_quantiles, "_MOST_COUNTERS", 1 << 10)
    size = 200_000
    table = jzch.Table.create(size, 1, eviction=jzch.evict.ttl(1), segments=1)
    table = jzch.insert(table, jzch.ids(np.arange(size)), np.arange(size)[:, None], now=5)
    tracemalloc.start()
    figures = jzch.stats(table, quantiles=[0.5])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert figures.norm_p50 == (size - 1) / 2
    assert peak < 2 * size


def test_devices_count_the_expired_rows_a_block_at_a_time():
    table = jax.eval_shape(lambda: jzch.Table.create(10**8, 1))
    program = _measure._expired_on_devices.lower((), table.slots, table.heads, np.uint32(1))
    assert program.compile().memory_analysis().temp_size_in_bytes < 2 * _stream.BLOCK_BYTES


@pytest.mark.parametrize("size", [0, 3000, 10**9])
@pytest.mark.parametrize("highest", [3, 70_000, 2**32])
def test_the_selection_is_exact_at_any_number_of_passes(size, highest):
    rng = np.random.default_rng(highest)
    codes = highest - 1 - rng.integers(0, highest, 5000) // rng.choice([1, 1000, 2**31], 5000)
    groups = np.append(rng.choice([1, 2], 4999), 4)
    blocks = np.array_split(_quantiles.keys_of(groups, codes.astype(np.uint32)), 7)
    found = _quantiles.quantiles_of(
        lambda: ({"x": block} for block in blocks), {"x": lambda x: x}, FRACTIONS, 6, size
    )["x"]
    assert np.isnan(found[[0, 3, 5]]).all()
    for group in 1, 2, 4:
        expected = np.quantile(codes[groups == group], FRACTIONS)
        np.testing.assert_allclose(found[group], expected, rtol=1e-13)


def test_a_tiered_table_refuses_quantiles():
    table, state = tiering.start(TX)
    table, _ = tiering.train(TX, table, state, [0], jzch.tiers.Tier(jzch.tiers.HostStore()))
    with pytest.raises(ValueError, match="quantiles of a tiered table"):
        jzch.stats(table, quantiles=[0.5])


@pytest.mark.parametrize(
    ("quantiles", "error", "text"),
    [
        (True, TypeError, "list of fractions"),
        ("0.5", TypeError, "list of fractions"),
        ([[0.5]], TypeError, "must be a number"),
        ([50], ValueError, "from 0 to 1"),
        ([-0.1], ValueError, "from 0 to 1"),
        ([math.nan], ValueError, "finite"),
        ([0.5, 0.50000001], ValueError, "both be named p50"),
        (np.linspace(0, 1, 1002), ValueError, "at most 1,001"),
    ],
)
def test_bad_quantiles_are_refused(quantiles, error, text):
    with pytest.raises(error, match=text):
        jzch.stats(jzch.Table.create(100, 2), quantiles=quantiles)
