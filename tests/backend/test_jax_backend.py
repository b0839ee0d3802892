"""The JAX backend holds what the native one does, in the same rows, after every step."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import runs, tiering
from support.harness import OPTIMIZERS, apply, assert_close, assert_same_bits, normal, train
from support.invariants import check_invariants
from support.marks import slow_except
from support.scenarios import SCENARIOS, assert_agree, run

import jzch
from jzch._backend import use
from jzch._backend.jax import _blocks, _floats, _hash, _portable, _sort

QUICK = ["rowwise_adagrad-3-bfloat16", "merged"]


@contextlib.contextmanager
def with_block_sizes(monkeypatch, sizes):
    with monkeypatch.context() as patch, use("jax"):
        patch.setattr(_portable, "block_sizes_for", lambda _: sizes)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("name", slow_except(QUICK, SCENARIOS, pytest.mark.heavy))
def test_each_scenario_matches_the_native_kernels(name):
    with use("native"):
        expected = run(name)
    with use("jax"):
        # On a GPU it adds a bag's vectors in another order, and XLA divides less exactly.
        assert_agree(run(name), expected, same_floats=jax.default_backend() == "cpu")


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", ["adam-8-bfloat16", "hot-33", "evicting-in-5-segments", "decaying-counts", "idle-rows"]
)
def test_it_matches_in_many_small_blocks_and_with_the_sums_of_an_accelerator(monkeypatch, name):
    with use("native"):
        expected = run(name)
    with with_block_sizes(monkeypatch, _blocks.BlockSizes(ids=64, numbers=256, on_cpu=False)):
        assert_agree(run(name), expected)


def test_an_accelerator_s_sums_match_numpy_and_padding_moves_no_bit(rng, monkeypatch):
    lengths = [0, 1, 700, 2, 0, 33, 256]
    keys, weights = rng.integers(50, size=sum(lengths)), normal(rng, sum(lengths))
    table = jzch.Table.create(64, 3, init=jzch.init.normal(1.0))
    terms = np.float64(jzch.lookup(table, jzch.ids(keys))) * weights[:, None]
    expected = [each.sum(axis=0) for each in np.split(terms, np.cumsum(lengths)[:-1])]
    halves = [jzch.bags(keys, lengths, weights, pad_to=1100)] * 2
    with with_block_sizes(monkeypatch, _blocks.block_sizes_for(["cuda"])):
        sums = jzch.lookup(table, jax.tree.map(lambda *each: np.concatenate(each), *halves))
    assert_close(sums[:7], expected)
    np.testing.assert_array_equal(sums[:7], sums[7:])


def test_wide_arithmetic_matches_python_s(rng):
    edges = [0, 1, 2**32 - 1, 2**32, 2**63, 2**64 - 1]
    a, b = (
        np.r_[np.repeat(np.uint64(edges), 6), rng.integers(2**64, size=999, dtype=np.uint64)]
        for _ in "ab"
    )
    b[:36] = np.tile(np.uint64(edges), 6)
    x, y = (
        _hash.U64(jnp.asarray(each.low), jnp.asarray(each.high)) for each in map(jzch.ids, (a, b))
    )
    for actual, expected in [(x + y, a + b), (x * y, a * b), (x ^ y >> 27, a ^ b >> 27)]:
        np.testing.assert_array_equal(jzch.Ids(actual.low, actual.high, True).to_numpy(), expected)


@pytest.mark.parametrize("size", [1, 5000, 20_000])
@pytest.mark.parametrize("spread", [2**32, 4], ids=["random", "alike in their highest bits"])
def test_the_sort_matches_numpy_s(rng, spread, size):
    distinct = [rng.integers(top, size=900, dtype=np.uint32) for top in (9, spread, 2**32)]
    picks = rng.integers(900, size=size)
    keys = [each[picks] for each in distinct]
    words, order = jax.jit(lambda keys: _sort.sort(keys, 4, _blocks.block_sizes_for(["cpu"])))(keys)
    expected = np.lexsort(keys[::-1])
    np.testing.assert_array_equal([*words, order], [*(key[expected] for key in keys), expected])


def test_division_is_rounded_as_ieee_rounds_it(rng):
    a, b = np.float32(2.0 ** rng.uniform(-30, 32, (2, 100_000)))
    a[:3], b[:3] = (0, 5, np.nextafter(np.float32(2), 0)), (7, 5, 2)
    assert_same_bits(jax.jit(_floats.divide)(a, b), a / b)


@pytest.mark.parametrize(
    "policies",
    slow_except(
        [{"eviction": jzch.evict.lfu(7), "admission": jzch.admit.after(2)}],
        [
            {"eviction": jzch.evict.lfu(7), "admission": jzch.admit.after(2)},
            {"eviction": jzch.evict.ttl(3), "admission": jzch.admit.with_probability(0.7)},
            {"eviction": jzch.evict.lru()},
            {"eviction": jzch.evict.adaptive()},
            {"eviction": None},
        ],
    ),
    ids=str,
)
@pytest.mark.slow
def test_a_table_trained_by_turns_equals_one_trained_natively(tmp_path, policies):
    def trained(backends):
        run = runs.create(**policies)
        for step, backend in enumerate(backends):
            with use(backend):
                run = runs.advance(run, [step], runs.KEYS[:300])
                if step == 20:
                    jzch.checkpoint.save(tmp_path, run, overwrite=True)
                    run = jzch.checkpoint.restore(tmp_path, runs.create(**policies))
        return run["table"], run["state"]

    turns = ["jax", "native", "jax", "jax", "native"] * 8
    (table, state), (expected, expected_state) = trained(turns), trained(["native"] * len(turns))
    check_invariants(table)
    assert jzch.stats(table).evicted + jzch.stats(table).dropped > 0
    for name in ("slots", "heads", "sketch"):
        assert_same_bits(getattr(table, name), getattr(expected, name))
    assert_same_bits(state.tables.links, expected_state.tables.links)
    assert_close(table.weights, expected.weights)


@pytest.mark.heavy
@pytest.mark.parametrize("devices", [1, 4])
def test_a_tier_holds_what_a_native_one_does(devices):
    tx, tables = OPTIMIZERS["adam"], []
    for backend in ("jax", "native"):
        with use(backend), jzch.tiers.Tier(jzch.tiers.HostStore()) as tier:
            table, _ = tiering.train(tx, *tiering.start(tx, devices=devices), range(8), tier)
            tables.append((table.slots, dict(tier.stats()), *tier.items(table)))
    (*exact, vectors), (*expected, expected_vectors) = tables
    assert_same_bits(exact, expected)
    assert_close(vectors, expected_vectors)


@pytest.mark.slow
def test_a_write_that_is_refused_changes_nothing_and_is_raised_by_stats(rng):
    tx, ids = OPTIMIZERS["adagrad"], jzch.ids(range(8))
    table = jzch.Table.create(64, 4)
    stale = tx.init(table)
    with use("jax"):
        table, _ = train(tx, table, stale, ids, normal(rng, 8, 4))
        after, _ = train(tx, table, stale, ids, normal(rng, 8, 4))
    assert_same_bits(after.replace(heads=table.heads), table)
    with pytest.raises(ValueError, match="does not belong to this table at this step"):
        jzch.stats(after)


def full_step(tx):
    def step(params, state, bags):
        def loss(params):
            return jnp.sin(jzch.lookup(params["table"], bags, combiner="mean") @ params["w"]).sum()

        _, grads = jzch.value_and_grad(loss)(params)
        return apply(tx, params, state, grads)

    return jax.jit(step, donate_argnums=(0, 1))


def abstract_run(tx, capacity, **options):
    def create():
        params = {"table": jzch.Table.create(capacity, 16, **options), "w": jnp.ones(16)}
        return params, tx.init(params)

    return *jax.eval_shape(create), jzch.bags([[1, 2**40], [], [3]], weights=[[1, 2], [], [3]])


POLICIES = {"eviction": jzch.evict.lfu(100), "admission": jzch.admit.after(2)}


@pytest.mark.parametrize("x64", slow_except([False], [False, True]))
@pytest.mark.parametrize("platform", slow_except(["tpu"], ["tpu", "rocm", "cuda"]))
@pytest.mark.parametrize("rule", slow_except(["adagradw"], ["adagradw", "lion"]))
def test_a_whole_step_exports_with_no_custom_call_or_wide_type(rule, platform, x64):
    sparse = OPTIMIZERS.get(rule) or jzch.optim.per_row(optax.lion(0.1))
    tx = jzch.optim.partition(sparse, optax.sgd(0.1))
    guarded = jzch.optim.skip_nonfinite(optax.chain(jzch.optim.clip_by_global_norm(1.0), tx))
    # A TPU and an AMD card get this backend unasked.
    with jax.enable_x64(x64), use("jax" if platform == "cuda" else "auto"):
        arguments = abstract_run(guarded, 1000, dtype=jnp.bfloat16, **POLICIES)
        text = jax.export.export(full_step(guarded), platforms=[platform])(*arguments).mlir_module()
    assert "stablehlo.scatter" in text
    assert "stablehlo.custom_call" not in text
    assert x64 or not re.search(r"tensor<(\d+x)*(f|i|ui)64>", re.sub(r"dense<.*?> : \S+", "", text))


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("adagradw", POLICIES),
        ("sgd", {"eviction": None}),
        ("adam", {"eviction": jzch.evict.ttl(5)}),
    ],
)
@pytest.mark.slow
def test_a_donated_step_is_in_place_and_its_memory_follows_the_batch(rule, options):
    tx = jzch.optim.partition(OPTIMIZERS[rule], optax.sgd(0.1))
    step, arguments = full_step(tx), abstract_run(tx, 2**24, **options)
    with use("jax"):
        report = jzch.check_in_place(step, *arguments)
        memory = step.lower(*arguments).compile().memory_analysis()
    assert report, report
    assert memory.temp_size_in_bytes < 2**24 // 4


@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.slow
def test_a_step_of_one_id_or_of_several_blocks_is_in_place(size):
    tx = jzch.optim.partition(OPTIMIZERS["rowwise_adagrad"], optax.sgd(0.1))
    params, state, _ = abstract_run(tx, 2**24)
    with use("jax"):
        report = jzch.check_in_place(full_step(tx), params, state, jzch.bags([range(size)]))
    assert report, report


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only the CPU has such loops.")
@pytest.mark.versions
def test_xla_makes_one_function_of_each_loop_over_single_entries():
    """Otherwise each of their operations is dispatched apart, many times as slowly."""
    table, ids = jax.eval_shape(lambda: jzch.Table.create(2**16, 4)), jzch.ids(range(5000))
    sort = jax.jit(
        lambda ids: _sort.sort([ids.high, ids.low], 32, _blocks.block_sizes_for(["cpu"]))
    )
    with use("jax"):
        lowered = jax.jit(jzch.locate).lower(table, ids), sort.lower(ids)
    texts = [each.compile().as_text() for each in lowered]
    others = [text.count(" while(") - text.count("xla_cpu_small_call") for text in texts]
    assert others in ([0, 0], [0, 1])  # An older XLA leaves out the sort's loop over its digits.


def test_a_lookup_of_bfloat16_converts_only_its_own_rows():
    table = jax.eval_shape(lambda: jzch.Table.create(2**20, 16, jnp.bfloat16))
    with use("jax"):
        memory = (
            jax.jit(jzch.lookup).lower(table, jzch.bags([[1, 2], [3]])).compile().memory_analysis()
        )
    assert memory.temp_size_in_bytes < 2**20
