"""The sparse optimizers, against the NumPy rules and against optax on a dense twin."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.harness import (
    HYPER,
    OPTIMIZERS,
    UNIT_SGD,
    apply,
    as_bags,
    assert_close,
    assert_matches,
    assert_same_bits,
    normal,
    oracle_for,
    random_bags,
    random_keys,
    snapshot,
    train,
)
from support.marks import slow_except

import jzch

kernels = pytest.mark.kernels


def follow_the_oracle(rng, rule, features, combiner="sum", weighted=False, tx=None, **hyper):
    """Trains for six steps on changing parts of 24 ids, so that rows have gaps of all sizes."""
    hyper = HYPER[rule] | hyper
    tx = tx or getattr(jzch.optim, rule)(**hyper)
    keys = random_keys(rng, 24)
    table = jzch.Table.create(64, features, init=jzch.init.normal(0.5))
    state, oracle = tx.init(table), oracle_for(table, keys, rule, **hyper)
    for start in (0, 6, 12, 3, 12, 0):
        bags = random_bags(rng, keys[start : start + 12], 8, 5)
        weights = [normal(rng, len(bag)) for bag in bags] if weighted else None
        cotangent = normal(rng, 8, features)
        cotangent[0] = 0  # a row with a zero gradient is still touched
        table, state = train(tx, table, state, as_bags(bags, 40, weights), cotangent, combiner)
        oracle.update(bags, cotangent, combiner, weights)
    assert_matches(table, oracle, state)


@kernels
@pytest.mark.parametrize("features", slow_except([17], [1, 3, 8, 17, 64, 130, 600]))
@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_each_rule_matches_numpy_at_each_width(rng, rule, features):
    follow_the_oracle(rng, rule, features)


@kernels
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_a_pooled_gradient_is_shared_out_as_the_lookup_pooled(rng, combiner, weighted):
    follow_the_oracle(rng, "rowwise_adagrad", 8, combiner, weighted)


@kernels
@pytest.mark.parametrize(
    ("rule", "hyper"),
    [
        ("rowwise_adagrad", {"weight_decay": 0.3}),
        ("rowwise_adagrad", {"weight_decay": 0.3, "decay": "l2"}),
        ("rowwise_adagrad", {"max_norm": 2.0}),
        ("rowwise_adagrad", {"weight_decay": 0.3, "decay": "l2", "max_norm": 2.0}),
        ("adagradw", {"scale": "linear", "max_rate": 0.25}),
        ("adagradw", {"scale": "none"}),
        ("adagradw", {"warmup_steps": 3}),
        ("adagradw", {"scale": "linear", "max_rate": 0.25, "warmup_steps": 2}),
        ("adagradw", {"weight_decay": 0.0}),
        ("adam", {"b1": 0.5, "b2": 0.8, "weight_decay": 0.0}),
        ("rowwise_adam", {"b1": 0.0, "b2": 0.8}),
    ],
    ids=str,
)
def test_each_option_matches_numpy(rng, rule, hyper):
    follow_the_oracle(rng, rule, 17, **hyper)


@kernels
@pytest.mark.parametrize("rule", ["sgd", "adagradw"])
def test_a_schedule_gets_the_count_before_the_update(rng, rule):
    follow_the_oracle(rng, rule, 8, learning_rate=optax.linear_schedule(0.3, 0.01, 5))


@kernels
def test_hyperparameters_can_be_injected_and_changed():
    tx = optax.inject_hyperparams(jzch.optim.rowwise_adagrad)(learning_rate=0.1, eps=1e-3)
    table = jzch.Table.create(64, 8)
    state, oracle = tx.init(table), oracle_for(table, [7], "rowwise_adagrad")
    cotangent = np.ones((1, 8), np.float32)
    for rate in (0.1, 0.7):
        state.hyperparams["learning_rate"] = jnp.float32(rate)
        oracle.hyper = {"learning_rate": rate, "eps": 1e-3}
        table, state = train(tx, table, state, jzch.ids([7]), cotangent)
        oracle.update([[7]], cotangent)
    assert_matches(table, oracle)


@kernels
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_adam_matches_optax_when_every_row_is_touched(rng, weight_decay):
    tx = jzch.optim.adam(0.05, weight_decay=weight_decay)
    twin = optax.adamw(0.05, weight_decay=weight_decay)
    table, batch = jzch.Table.create(64, 8), jzch.ids(random_keys(rng, 24))
    dense = jzch.lookup(table, batch)
    state, twin_state = tx.init(table), twin.init(dense)
    for cotangent in normal(rng, 20, 24, 8):
        table, state = train(tx, table, state, batch, cotangent)
        dense, twin_state = apply(twin, dense, twin_state, cotangent)
    assert_close(jzch.lookup(table, batch), dense)


@kernels
@pytest.mark.parametrize(
    ("make", "outputs", "combiner"),
    [
        (lambda: jzch.ids(np.zeros(0, np.int64)), 0, None),
        (lambda: jzch.ids([None, None]), 2, None),
        (lambda: jzch.bags([[], []]), 2, "mean"),
        (lambda: jzch.bags([[None], [None, None]]), 2, "sqrtn"),
        (lambda: jzch.bags(np.zeros(0, np.int64), np.zeros(0, np.int32)), 0, "sum"),
    ],
    ids=["no ids", "missing ids", "empty bags", "bags of missing ids", "no bags"],
)
def test_a_batch_without_ids_reads_zeros_and_only_advances_the_count(rng, make, outputs, combiner):
    tx, batch = OPTIMIZERS["adagradw"], make()
    table = jzch.Table.create(64, 8)
    state, oracle = tx.init(table), oracle_for(table, [0], "adagradw")
    cotangent = normal(rng, 1, 8)
    for _ in range(2):
        table, state = train(tx, table, state, jzch.ids([0]), cotangent)
        oracle.update([[0]], cotangent)
        read = jzch.lookup(table, batch, combiner=combiner)
        np.testing.assert_array_equal(read, np.zeros((outputs, 8), np.float32), strict=True)
        table, state = train(tx, table, state, batch, normal(rng, outputs, 8), combiner)
        oracle.update([], [])
        assert_matches(table, oracle, state)
    assert state.count == 4


@kernels
def test_one_id_filling_the_batch_gets_one_update(rng):
    tx, table = OPTIMIZERS["adagradw"], jzch.Table.create(64, 3)
    oracle, cotangent = oracle_for(table, [9], "adagradw"), normal(rng, 1000, 3) + 1
    table, state = train(tx, table, tx.init(table), jzch.ids([9] * 1000), cotangent)
    oracle.update([[9]] * 1000, cotangent)
    assert_matches(table, oracle, state)


@pytest.mark.heavy
def test_a_million_gradients_of_one_id_are_summed_accurately():
    table = jzch.Table.create(64, 3, init=jzch.init.zeros())
    terms = np.array([0.1, 1 / 3, -0.7], np.float32)
    batch, cotangent = jzch.ids(np.full(2**20, 9)), np.tile(terms, (2**20, 1))
    table, _ = train(UNIT_SGD, table, UNIT_SGD.init(table), batch, cotangent)
    # Added one by one in float32, these sums would be off by up to 1%.
    np.testing.assert_allclose(jzch.items(table)[1], [-(2**20) * terms], rtol=1e-4)


def two_tables_and_a_bias(rng):
    """Parameters, their gradient, and the same gradient as dense arrays over ids 1 and 2."""
    params = {"a": jzch.Table.create(64, 8), "b": jzch.Table.create(64, 3), "c": jnp.ones(2)}
    a, b, c = normal(rng, 3, 8), normal(rng, 3, 3), normal(rng, 2)
    batch = jzch.ids([1, 2, 1])
    grads = {
        "a": jzch.lookup_grad(params["a"], batch, a),
        "b": jzch.lookup_grad(params["b"], batch, b),
        "c": jnp.asarray(c),
    }
    merge = np.array([[1, 0, 1], [0, 1, 0]], np.float32)
    return params, grads, {"a": merge @ a, "b": merge @ b, "c": c}


def densified(params):
    return params | {name: jzch.lookup(params[name], jzch.ids([1, 2])) for name in "ab"}


@kernels
def test_partition_gives_each_table_and_the_dense_rest_its_own_optimizer(rng):
    params, grads, dense = two_tables_and_a_bias(rng)
    tables = {"a": jzch.optim.sgd(0.5), "b": jzch.optim.adagrad(0.1)}
    tx = jzch.optim.partition(tables=tables, dense=optax.sgd(2.0))
    before = densified(params)
    params, state = apply(tx, params, tx.init(params), grads)
    after = densified(params)
    assert_close(after["a"], before["a"] - 0.5 * dense["a"])
    assert_close(after["b"], before["b"] - 0.1 * np.sign(dense["b"]))
    assert_close(after["c"], before["c"] - 2.0 * dense["c"])
    assert jzch.optim.count(state) == 1


@kernels
def test_one_optimizer_trains_a_pytree_of_tables(rng):
    params, grads, dense = two_tables_and_a_bias(rng)
    del params["c"], grads["c"]
    before = densified(params)
    params, state = apply(UNIT_SGD, params, UNIT_SGD.init(params), grads)
    for name, after in densified(params).items():
        assert_close(after, before[name] - dense[name])
    assert state.count == 1


@kernels
def test_the_global_norm_merges_duplicate_ids_first(rng):
    _, grads, dense = two_tables_and_a_bias(rng)
    expected = np.sqrt(sum(np.sum(g**2) for g in dense.values()))
    assert_close(jzch.optim.global_norm(grads), expected)


@kernels
@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_clipping_by_global_norm_matches_optax_on_a_dense_twin(rng, limit):
    params, grads, dense = two_tables_and_a_bias(rng)
    tx = optax.chain(
        jzch.optim.clip_by_global_norm(limit),
        jzch.optim.partition(tables=UNIT_SGD, dense=optax.sgd(1.0)),
    )
    twin = optax.chain(optax.clip_by_global_norm(limit), optax.sgd(1.0))
    expected, _ = apply(twin, densified(params), twin.init(dense), dense)
    params, _ = apply(tx, params, tx.init(params), grads)
    jax.tree.map(assert_close, densified(params), expected)


@kernels
@pytest.mark.parametrize(("where", "bad"), [("table", np.nan), ("dense", np.inf)])
def test_a_step_that_is_not_finite_is_skipped_as_if_it_never_came(rng, where, bad):
    plain = jzch.optim.partition(tables=OPTIMIZERS["adam"], dense=optax.adam(0.1))
    guarded = jzch.optim.skip_nonfinite(plain)

    def run(tx, steps):
        params = {"table": jzch.Table.create(64, 8), "dense": jnp.ones(8)}
        state, step = tx.init(params), jax.jit(apply, static_argnums=0)
        for keys, values in steps:
            sparse = jzch.lookup_grad(params["table"], jzch.ids(keys), values["table"])
            params, state = step(tx, params, state, {"table": sparse, "dense": values["dense"]})
        return snapshot(params["table"]), params["dense"], jzch.optim.count(state)

    steps = [
        (keys, {"table": normal(rng, 2, 8), "dense": normal(rng, 8)})
        for keys in ([1, 2], [2, 3], [1, 4])
    ]
    steps[1][1][where][1] = bad
    actual, expected = run(guarded, steps), run(plain, steps[::2])
    assert_same_bits(actual[0], expected[0])
    assert_close(actual[1], expected[1])
    assert actual[2] == 2


@kernels
@pytest.mark.parametrize(
    ("lengths", "bags"),
    [
        ([2, -5, 1], [[1, 2], [], [3]]),
        ([1, 9, 2], [[1], [2, 3, 4], []]),
        ([2**31 - 1, 2**31 - 1, 3], [[1, 2, 3, 4], [], []]),
        ([-(2**31), -1, -1], [[], [], []]),
    ],
    ids=["negative", "past the end", "overflowing", "all negative"],
)
def test_bad_lengths_made_inside_jit_are_cut_to_the_values(rng, lengths, bags):
    tx, table = OPTIMIZERS["adagrad"], jzch.Table.create(64, 8)
    oracle, cotangent = oracle_for(table, [1, 2, 3, 4], "adagrad"), normal(rng, 3, 8)
    batch = jax.jit(jzch.bags)(jzch.ids([1, 2, 3, 4]), np.array(lengths, np.int32))
    assert_close(jzch.lookup(table, batch, combiner="mean"), oracle.pool(bags, "mean"))
    table, state = train(tx, table, tx.init(table), batch, cotangent, "mean")
    oracle.update(bags, cotangent, "mean")
    assert_matches(table, oracle, state)
