"""`per_row`, against a dict with an optax state for each id."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import runs, tiering
from support.harness import (
    apply,
    assert_close,
    assert_refused,
    assert_same_bits,
    by_id,
    held,
    normal,
    padded,
    random_keys,
    train,
)
from support.invariants import segment_of
from support.marks import slow_except
from support.meshes import LAYOUTS

import jzch
from jzch.optim import per_row

SCHEDULE = optax.linear_schedule(0.2, 0.01, 12)


def anchored():
    """Its first state depends on the vector, and has types of several sizes."""

    def init(w):
        return {
            "anchor": w,
            "turn": jnp.int8(-3),
            "seen": jnp.array(False),
            "key": jax.random.key(5),
        }

    def update(g, state, w):
        key, draw = jax.random.split(state["key"])
        step = -0.1 * g + 0.1 * (state["anchor"] - w) + 0.01 * state["turn"] * state["seen"]
        new = {"turn": state["turn"] + 1, "seen": jnp.array(True), "key": key}
        return step + 0.01 * (jax.random.key_data(draw)[0] % 5), state | new

    return optax.GradientTransformation(init, update)


TRANSFORMATIONS = {
    "lion": optax.lion(0.05),
    "adabelief": optax.adabelief(0.05),
    "lamb": optax.lamb(0.05, weight_decay=0.1),
    "rmsprop": optax.rmsprop(0.05, initial_scale=1.0, momentum=0.9),
    "stateless": optax.sgd(0.1),
    "chain": optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(SCHEDULE, mu_dtype=jnp.bfloat16)
    ),
    "anchored": anchored(),
    "scheduled": lambda step: optax.adamw(SCHEDULE(step)),
}
LION = per_row(TRANSFORMATIONS["lion"])


def follow_a_dict(rng, given, table, steps=14):
    """Batches have duplicates and missing ids. An id that loses its row is forgotten."""
    tx, keys = per_row(given), random_keys(rng, 60)
    initial = dict(zip(keys, np.asarray(jzch.lookup(table, jzch.ids(keys))), strict=True))
    at = (lambda _: given) if hasattr(given, "init") else given
    state, rows, returned = tx.init(table), {}, set()

    @jax.jit
    def update(step, g, w, own):
        updates, own = at(step).update(g, own, w)
        return optax.apply_updates(w, updates), own

    for step in range(steps):
        batch = [keys[i] for i in (5 * step + rng.integers(24, size=20)) % 60]
        cotangent = normal(rng, 24, table.features)
        table, state = train(tx, table, state, padded(batch, 24), cotangent)
        for key in set(batch):
            w, own = rows.get(key) or (initial[key], at(step).init(initial[key]))
            rows[key] = update(step, cotangent[:20][[k == key for k in batch]].sum(0), w, own)
        returned |= rows.keys() - held(table)
        rows = {key: rows[key] for key in sorted(held(table))}
        assert_close(
            jzch.items(table)[1],
            np.reshape([w for w, _ in rows.values()], (-1, table.features)),
            1e-4,
        )
    assert jzch.optim.count(state) == steps
    assert returned & rows.keys(), "no id lost its row and came back"
    return jzch.stats(table)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "name", slow_except(["lion", "adabelief", "lamb", "anchored", "scheduled"], TRANSFORMATIONS)
)
def test_it_matches_a_dict_of_optax_states_under_eviction(rng, name):
    table = jzch.Table.create(12, 5, init=jzch.init.normal(0.5), segments=2)
    assert follow_a_dict(rng, TRANSFORMATIONS[name], table).evicted > 0


@pytest.mark.kernels
def test_ids_that_wait_or_are_dropped_leave_no_state(rng):
    table = jzch.Table.create(6, 4, admission=jzch.admit.after(2, memory=8), segments=1)
    stats = follow_a_dict(rng, TRANSFORMATIONS["adabelief"], table, 20)
    assert min(stats.waiting, stats.dropped) > 0


@pytest.mark.kernels
def test_many_blocks_of_rows_match_the_fused_adagrad(rng):
    ids = jzch.ids(rng.zipf(1.1, (3, 9000)) % 7000)
    cotangent, tables = normal(rng, 9000, 3), []
    for tx in (per_row(optax.adagrad(0.1, 0.0, 0.0)), jzch.optim.adagrad(0.1, 1e-30)):
        table = jzch.Table.create(7000, 3)
        state = tx.init(table)
        for batch in ids:
            table, state = train(tx, table, state, batch, cotangent)
        tables.append(table)
    assert jzch.stats(tables[0]).size > 4096
    assert_same_bits(*((each.slots, each.heads) for each in tables))
    assert_close(*(each.weights for each in tables))


@pytest.mark.kernels
def test_bfloat16_is_rounded_as_the_fused_rules_round_it(rng):
    ids, cotangent = jzch.ids(range(40)), normal(rng, 40, 5)
    table = jzch.Table.create(64, 5, jnp.bfloat16)
    txs = (per_row(optax.sgd(0.125)), jzch.optim.sgd(0.125))
    tables = (train(tx, table, tx.init(table), ids, cotangent)[0] for tx in txs)
    assert_same_bits(*map(jzch.items, tables))


def test_on_a_trained_table_each_row_starts_from_init_of_its_vector(rng):
    given, ids, cotangent = TRANSFORMATIONS["rmsprop"], jzch.ids(range(8)), normal(rng, 8, 4)
    table = jzch.Table.create(64, 4)
    table, _ = train(LION, table, LION.init(table), ids, cotangent)
    before, tx = jzch.lookup(table, ids), per_row(given)
    table, _ = train(tx, table, tx.init(table), ids, cotangent)
    assert_close(jzch.lookup(table, ids), before + given.update(cotangent, given.init(before))[0])


def test_an_empty_or_skipped_step_changes_no_row(rng):
    tx, table = jzch.optim.skip_nonfinite(LION), jzch.Table.create(64, 4)
    run = train(tx, table, tx.init(table), jzch.ids(range(8)), normal(rng, 8, 4))
    skipped = train(tx, *run, jzch.ids(range(4, 12)), np.full((8, 4), np.nan, np.float32))
    assert_same_bits((skipped[0], skipped[1].inner), (run[0], run[1].inner))
    table, state = train(tx, *run, jzch.ids([]), np.zeros((0, 4), np.float32))
    assert_same_bits(table.weights, run[0].weights)
    assert jzch.optim.count(state) == 2


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.slow
def test_its_state_follows_ids_through_meshes_checkpoints_and_resize(tmp_path, offload):
    tx = per_row(TRANSFORMATIONS["lion"], offload=offload)
    expected = runs.advance(runs.create(1, 700, LION), range(8), tx=LION)
    jzch.checkpoint.save(tmp_path, runs.advance(runs.create(4, 700, tx), range(3), tx=tx))
    run = jzch.checkpoint.restore(tmp_path, runs.create(1, 900, tx))
    run = runs.advance(run, range(3, 5), tx=tx)
    run = dict(zip(run, jzch.resize(run["table"], 700, run["state"]), strict=True))
    run = runs.advance(run, range(5, 8), tx=tx)
    assert (run["state"].tables.rows.sharding.memory_kind == "pinned_host") == offload
    assert_same_bits(by_id(**run), by_id(**expected))


@pytest.mark.slow
def test_a_mesh_that_takes_several_rounds_matches_one_device(rng):
    plain, sharded = (runs.create(n, 4000, LION) for n in (1, 4))
    keys = np.arange(20_000)
    ids = jzch.ids(keys[segment_of(plain["table"], keys) == 0][:400])
    cotangent = normal(rng, 400, 4)
    results = []
    for run in (plain, sharded):
        table, state = train(LION, run["table"], run["state"], ids, cotangent)
        results.append(by_id(*train(LION, table, state, ids, -cotangent)))
    assert_same_bits(*results)


@pytest.mark.parametrize("kind", slow_except(["host"], ["host", "disk"]))
def test_a_tier_trains_as_a_plain_table_across_a_checkpoint(tmp_path, kind):
    plain, _ = tiering.train(LION, *tiering.start(LION, tiering.IDS), range(16))
    with jzch.tiers.Tier(tiering.store_of(kind, tmp_path)) as tier:
        run = tiering.train(LION, *tiering.start(LION), range(8), tier)
        jzch.checkpoint.save(tmp_path / "saved", run, tier=tier)
        run = jzch.checkpoint.restore(tmp_path / "saved", tiering.start(LION), tier=tier)
        table, _ = tiering.train(LION, *run, range(8, 16), tier)
        assert tier.stats().loaded > 0
        tiering.assert_same_items(tier, table, plain)


def test_it_trains_tables_of_two_widths_in_an_nnx_partition_with_injected_settings():
    tables = {"a": jzch.TableConfig(20, 2), "b": jzch.TableConfig(20, 3)}
    model = jzch.nnx.EmbedCollection(tables, rngs=nnx.Rngs(0))
    lion = optax.inject_hyperparams(lambda rate: per_row(optax.lion(rate, weight_decay=0)))(0.25)
    optimizer = nnx.Optimizer(model, jzch.optim.partition(lion), wrt=nnx.Param)
    inputs = dict.fromkeys(tables, jzch.ids([7, 2**40]))

    @nnx.jit
    def step(model, optimizer):
        loss = jzch.nnx.value_and_grad(lambda m: sum(v.sum() for v in m(inputs).values()))
        optimizer.update(model, loss(model)[1])

    before = model(inputs)
    step(model, optimizer)
    step(model, optimizer)
    for name, vectors in model(inputs).items():
        assert_close(vectors, before[name] - 0.5)


@pytest.mark.parametrize("offload", slow_except([False], [False, True]))
def test_a_donated_step_is_in_place(offload):
    tx, ids = per_row(optax.adam(0.1), offload=offload), jzch.ids(range(12))
    table = jzch.Table.create(2**14, 16)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table, state):
        loss, grad = jzch.value_and_grad(lambda t: jnp.sin(jzch.lookup(t, ids)).sum())(table)
        return *apply(tx, table, state, grad), loss

    report = jzch.check_in_place(step, table, tx.init(table))
    assert report, report


def test_the_state_of_another_transformation_of_the_same_size_is_refused(rng, tmp_path):
    first, second = per_row(optax.scale_by_rss()), per_row(optax.trace(0.9))
    run = runs.create(tx=first)
    batch = jzch.ids(range(8)), normal(rng, 8, 4)
    assert_refused("made by another optimizer", second, run["table"], run["state"], *batch)
    jzch.checkpoint.save(tmp_path, run)
    with pytest.raises(ValueError, match="saved by per_row, but `like` has another optimizer's"):
        jzch.checkpoint.restore(tmp_path, runs.create(tx=second))


def moved(tx, step=None, table=None, **extra):
    """How far two updates with a gradient of one move a weight."""
    ids = jzch.ids([1, 2])
    table = table or jzch.Table.create(16, 2, init=jzch.init.zeros())

    def update(table, state):
        updates, state = tx.update(
            jzch.lookup_grad(table, ids, np.ones((2, table.features))), state, table, **extra
        )
        return optax.apply_updates(table, updates), state

    update = step(update) if step else update
    return jzch.items(update(*update(table, tx.init(table)))[0])[1][0, 0]


@pytest.mark.parametrize("step", [None, jax.jit], ids=["eager", "jit"])
def test_each_new_trace_sees_what_the_function_now_gives(step):
    rates = [0.25]
    tx = per_row(lambda _: optax.sgd(rates[0]))
    assert moved(tx, step) == -0.5
    rates[0] = 2.0
    assert moved(tx, step) == -4


def test_extra_arguments_reach_the_transformation():
    scaled = optax.GradientTransformationExtraArgs(
        lambda w: (), lambda g, state, w, scale=1.0, **_: (-scale * g, state)
    )
    assert moved(per_row(scaled), scale=jnp.float32(5), now=7) == -10


INJECTED = optax.inject_hyperparams(
    lambda rate, limit: per_row(
        optax.chain(optax.clip(limit), optax.clip_by_global_norm(limit), optax.sgd(rate))
    )
)(0.25, 9.0)


def test_injected_settings_leak_no_tracer_and_compile_once_outside_jit(caplog):
    with jax.checking_leaks():
        assert moved(INJECTED, jax.jit) == -0.5
    moved(INJECTED)
    with jax.log_compiles():
        assert moved(INJECTED) == -0.5
    assert "Finished XLA compilation" not in caplog.text


@pytest.mark.parametrize("name", slow_except(["8-explicit-set-mesh"], LAYOUTS))
@pytest.mark.parametrize(
    "tx",
    [
        INJECTED,
        per_row(lambda n: optax.lion(jnp.where(n < 9, 0.25, 1), jnp.float32(0.9), weight_decay=0)),
    ],
    ids=["injected", "scheduled"],
)
def test_it_runs_on_each_kind_of_mesh(name, tx):
    with LAYOUTS[name].context():
        assert moved(tx, jax.jit, LAYOUTS[name].create(64, init=jzch.init.zeros())) == -0.5


def custom(init, update=lambda g, state, w: (g, state)):
    return optax.GradientTransformation(init, update)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (custom(lambda w: {"name": "text"}), "fails on one vector"),
        (custom(lambda w: w * 1j), "state is complex"),
        (custom(lambda w: w, lambda g, s, w: (g, jnp.append(s, g))), "an update changes its state"),
        (custom(lambda w: (), lambda g, s, w: (g, [g])), "an update changes its state"),
        (custom(lambda w: 0, lambda g, s, w: (g, s + 0.5)), "an update changes its state"),
        (custom(lambda w: (), lambda g, s, w: (g.sum(), s)), "update of a vector of 600 numbers"),
        (custom(lambda w: jnp.outer(w, w)), "360,001 words a row, above 262,144"),
        (optax.polyak_sgd(), "with only its gradient.*value"),
        (optax.lookahead(optax.sgd(0.1), 3, 0.5), "fails on one vector"),
        (jzch.optim.sgd(0.1), "updates only tables"),
        (optax.constant_schedule(0.1), "takes an optax transformation"),
        (lambda step: 0.1, "the function gave float, not a transformation"),
        (optax.lion, r"such as optax.lion\(1e-3\)"),
        (functools.partial(optax.lion, b1=0.5), r"such as optax.lion\(1e-3\)"),
        (lambda learning_rate: optax.lion(learning_rate), r"such as optax.lion\(1e-3\)"),
        (lambda n: optax.inject_hyperparams(optax.sgd)(n / 9), "settings of its first step"),
        (0.1, "takes an optax transformation"),
    ],
)
def test_what_cannot_be_kept_by_row_is_refused_by_init_at_the_latest(given, cause):
    with pytest.raises(TypeError, match=f"(?s)jzch.optim.per_row.*{cause}"):
        per_row(given).init(jzch.Table.create(4, 600))
