"""Whatever would give a wrong table or a wrong gradient raises an error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.harness import OPTIMIZERS, UNIT_SGD, apply, assert_refused, train

import jzch

REFUSED = (TypeError, ValueError, NotImplementedError)
# JAX's own refusals: of arithmetic on the PRNG key that a gradient holds to stop it, and of mapping
# over a gradient and a table together.
ON_THE_KEY = "jzch.optim.partition|abstract method real"
ANOTHER_TREE = r"(?s)(?=.*\bTable\b)(?=.*\bSparseGrad\b)"
ONES = np.ones((3, 8), np.float32)


@pytest.fixture
def table():
    return jzch.Table.create(64, 8)


@pytest.fixture
def batch():
    return jzch.ids([1, 2, 2**40])


@pytest.fixture
def grad(table, batch):
    return jzch.lookup_grad(table, batch, ONES)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    wrap = jax.jit if request.param == "jit" else lambda f: f
    return lambda f, *args: jax.block_until_ready(wrap(f)(*args))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("capacity", 0),
        ("capacity", 2.5),
        ("capacity", 2**40),
        ("features", 0),
        ("features", -3),
        ("dtype", jnp.int32),
        ("dtype", jnp.float16),
        ("segments", 0),
        ("eviction", "lru"),
        ("init", jax.nn.initializers.zeros),
    ],
)
def test_a_bad_table_option_is_named(name, value):
    with pytest.raises(REFUSED, match=name):
        jax.eval_shape(lambda: jzch.Table.create(**{"capacity": 64, "features": 8, name: value}))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("stddev", lambda: jzch.init.normal(-1.0)),
        ("high", lambda: jzch.init.uniform(1.0, 0.0)),
        ("decay", lambda: jzch.optim.rowwise_adagrad(0.1, decay="l1")),
        ("scale", lambda: jzch.optim.adagradw(0.1, 0.1, scale="log")),
        ("weight_decay", lambda: jzch.optim.adagradw(1.0, 2.0)),
        ("eps", lambda: jzch.optim.adagrad(0.1, eps=-1.0)),
        ("b2", lambda: jzch.optim.adam(0.1, b2=1.0)),
    ],
)
def test_a_bad_hyperparameter_is_named(name, make):
    with pytest.raises(REFUSED, match=name):
        make()


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("combiner", lambda table, batch: jzch.lookup(table, batch, combiner="max")),
        ("unseen", lambda table, batch: jzch.lookup(table, batch, unseen="nan")),
        ("dtype", lambda table, batch: jzch.lookup(table, batch, dtype=jnp.int32)),
        ("Table", lambda table, batch: jzch.lookup(jnp.ones((64, 8)), batch)),
        (r"jzch\.ids", lambda table, batch: jzch.lookup(table, jnp.arange(3))),
        (r"jzch\.ids", lambda table, batch: jzch.locate(table, np.arange(3))),
        (r"jzch\.ids", lambda table, batch: jzch.remove(table, np.arange(3))),
        (r"\(3, 7\)", lambda table, batch: jzch.insert(table, batch, ONES[:, :7])),
        (r"\(2, 8\)", lambda table, batch: jzch.insert(table, batch, ONES[:2])),
        (r"\(8, 3\)", lambda table, batch: jzch.lookup_grad(table, batch, ONES.T)),
    ],
)
def test_a_bad_argument_is_named(table, batch, text, call):
    with pytest.raises(REFUSED, match=text):
        call(table, batch)


def test_stock_grad_of_a_table_points_to_value_and_grad(table, batch, run):
    with pytest.raises(REFUSED, match=r"jzch\.value_and_grad"):
        run(jax.grad(lambda table: jzch.lookup(table, batch).sum(), allow_int=True), table)


def in_while(table, batch):
    return jax.lax.while_loop(
        lambda total: total < 1, lambda total: total + 1 + jzch.lookup(table, batch).sum(), 0.0
    )


def in_custom_vjp(table, batch):
    read = jax.custom_vjp(lambda table, x: x * jzch.lookup(table, batch).sum())
    read.defvjp(lambda table, x: (read(table, x), None), lambda _, g: (None, g))
    return read(table, 2.0)


def in_custom_jvp(table, batch):
    read = jax.custom_jvp(lambda table, x: x * jzch.lookup(table, batch).sum())
    read.defjvp(lambda primals, tangents: (read(*primals), tangents[1]))
    return read(table, 2.0)


def in_shard_map(table, batch):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    read = jax.shard_map(
        jzch.lookup, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    return read(table, batch).sum()


def test_a_vmap_over_tables_is_refused(table, batch):
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), table)
    with pytest.raises(REFUSED, match="vmap over tables"):
        jax.vmap(jzch.lookup, (0, None))(stacked, batch)


@pytest.mark.parametrize("loss", [in_while, in_custom_vjp, in_custom_jvp, in_shard_map])
def test_a_lookup_that_cannot_be_differentiated_points_to_lookup_grad(table, batch, loss):
    with pytest.raises(REFUSED, match="lookup_grad"):
        jzch.value_and_grad(loss)(table, batch)


def scaled_table(table, batch):
    table = jax.tree.map(lambda x: 2 * x if x.dtype == jnp.float32 else x, table)
    return jzch.lookup(table, batch).sum()


def penalised_weights(table, batch):
    return jzch.lookup(table, batch).sum() + jnp.sum(table.weights**2)


@pytest.mark.parametrize("loss", [scaled_table, penalised_weights])
def test_a_loss_that_computes_on_the_arrays_of_a_table_is_refused(table, batch, loss):
    with pytest.raises(REFUSED, match=r"applies .* to a table's weights"):
        jzch.value_and_grad(loss)(table, batch)


def test_the_stock_global_norm_refuses_a_sparse_gradient(grad, run):
    with pytest.raises(REFUSED, match=ON_THE_KEY):
        run(optax.tree.norm, grad)


STOCK = {
    "clip before": (optax.chain(optax.clip(0.5), UNIT_SGD), ON_THE_KEY),
    "norm clip before": (optax.chain(optax.clip_by_global_norm(0.5), UNIT_SGD), ON_THE_KEY),
    "scale before": (optax.chain(optax.scale(0.5), UNIT_SGD), ON_THE_KEY),
    "scale after": (optax.chain(UNIT_SGD, optax.scale(0.5)), "update is final"),
    "clip after": (optax.chain(UNIT_SGD, optax.clip(0.5)), "update is final"),
    "decay after": (optax.chain(UNIT_SGD, optax.add_decayed_weights(0.1)), "update is final"),
    "two sparse optimizers": (optax.chain(UNIT_SGD, UNIT_SGD), "needs a SparseGrad"),
    "MultiSteps": (optax.MultiSteps(UNIT_SGD, 2), ANOTHER_TREE),
    "adam": (optax.adam(0.1), ANOTHER_TREE),
    "sgd": (optax.sgd(0.1), ON_THE_KEY),
    "identity": (optax.identity(), ANOTHER_TREE),
}


@pytest.mark.parametrize(("tx", "cause"), STOCK.values(), ids=STOCK)
def test_stock_optax_refuses_a_sparse_gradient_or_update(table, grad, run, tx, cause):
    with pytest.raises(REFUSED, match=cause):
        run(lambda table, grad: apply(tx, table, tx.init(table), grad), table, grad)


@pytest.mark.parametrize(
    "damage",
    [
        lambda table: optax.tree.cast(table, jnp.bfloat16),
        lambda table: optax.tree.cast(table, jnp.float32),
        lambda table: optax.incremental_update(table, table, 0.1),
    ],
    ids=["cast to bfloat16", "cast to float32", "moving average"],
)
def test_a_table_whose_arrays_were_cast_is_refused(table, batch, grad, damage):
    state, damaged = UNIT_SGD.init(table), damage(table)
    for use in (
        lambda: jzch.lookup(damaged, batch),
        lambda: jzch.locate(damaged, batch),
        lambda: jzch.insert(damaged, batch, ONES),
        lambda: jzch.remove(damaged, batch),
        lambda: jzch.items(damaged),
        lambda: jzch.stats(damaged),
        lambda: UNIT_SGD.update(grad, state, damaged),
    ):
        with pytest.raises(REFUSED, match="cast"):
            use()


def test_an_update_needs_the_params(table, grad):
    with pytest.raises(REFUSED, match=r"call tx\.update\(grads, state, params\)"):
        UNIT_SGD.update(grad, UNIT_SGD.init(table))


def test_a_sparse_optimizer_points_dense_parameters_to_partition(table):
    with pytest.raises(REFUSED, match="partition"):
        UNIT_SGD.init({"table": table, "bias": jnp.ones(3)})


def test_partition_names_a_table_that_has_no_optimizer(table):
    tx = jzch.optim.partition(tables={"users": UNIT_SGD}, dense=optax.sgd(0.1))
    with pytest.raises(REFUSED, match="movies"):
        tx.init({"users": table, "movies": table})


def test_an_update_cannot_be_applied_to_another_table(table, grad, run):
    def step(table, other, grad):
        return optax.apply_updates(other, UNIT_SGD.update(grad, UNIT_SGD.init(table), table)[0])

    with pytest.raises(REFUSED, match="made from another table"):
        run(step, table, jzch.Table.create(64, 8, seed=1), grad)


def test_a_gradient_of_another_width_is_refused(grad):
    narrow = jzch.Table.create(64, 3)
    with pytest.raises(REFUSED, match="has 8 features, but that table has 3"):
        UNIT_SGD.update(grad, UNIT_SGD.init(narrow), narrow)


@pytest.mark.parametrize(("rule", "capacity"), [("adagrad", 64), ("adam", 640)])
def test_the_state_of_another_optimizer_or_table_is_refused(table, grad, rule, capacity):
    state = OPTIMIZERS[rule].init(jzch.Table.create(capacity, 8))
    with pytest.raises(REFUSED, match=r"state of 'table' does not fit"):
        OPTIMIZERS["adam"].update(grad, state, table)


def history(tx, table, batch):
    """The table and its optimizer state before each of three updates, and after the last."""
    pairs = [(table, tx.init(table))]
    for _ in range(3):
        pairs.append(train(tx, *pairs[-1], batch, ONES))
    return jax.block_until_ready(pairs)


@pytest.mark.kernels
@pytest.mark.parametrize("rule", ["adagradw", "adam"])
@pytest.mark.parametrize("count", [0, 2])
def test_a_count_that_went_back_is_an_error(table, batch, rule, count):
    tx = OPTIMIZERS[rule]
    table, state = history(tx, table, batch)[-1]
    state = state._replace(count=jnp.full_like(state.count, count))
    assert_refused("count", tx, table, state, batch, ONES)


@pytest.mark.kernels
@pytest.mark.parametrize(("table_step", "state_step"), [(0, 3), (1, 3), (3, 1)])
def test_a_table_and_a_state_from_different_steps_are_an_error(
    table, batch, table_step, state_step
):
    tx = OPTIMIZERS["adagradw"]
    pairs = history(tx, table, batch)
    assert_refused("state", tx, pairs[table_step][0], pairs[state_step][1], batch, ONES)


def test_a_trained_table_can_start_again_with_a_new_optimizer(table, batch):
    table, _ = history(OPTIMIZERS["adagradw"], table, batch)[-1]
    tx = OPTIMIZERS["adagrad"]
    updated, _ = train(tx, table, tx.init(table), batch, ONES)
    np.testing.assert_allclose(
        jzch.lookup(updated, batch), jzch.lookup(table, batch) - 0.1 / 1.001, atol=1e-6
    )
