"""The NNX and Linen modules, trained with stock Flax beside a dense twin."""

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support.harness import (
    assert_close,
    assert_same_bits,
    held,
    normal,
    random_keys,
    scratch_bytes,
    through_orbax,
)

import jzch

KEYS = np.array(random_keys(np.random.default_rng(1), 12), np.uint64)
RNG = np.random.default_rng(2)
# Each step has a user, three items and a label for each of eight examples.
TWIN_STEPS = [
    (RNG.integers(12, size=8), RNG.integers(12, size=(8, 3)), normal(RNG, 8)) for _ in range(4)
]
STEPS = [
    (jzch.ids(KEYS[users]), jzch.bags(KEYS[items].ravel(), [3] * 8), labels)
    for users, items, labels in TWIN_STEPS
]
TX = jzch.optim.partition(tables=jzch.optim.sgd(0.01), dense=optax.sgd(0.01))
STATEFUL_TX = jzch.optim.partition(tables=jzch.optim.adagradw(0.1, 0.1), dense=optax.adam(0.01))


def vectors_in(embed):
    """Every id's vector, from an NNX module or from a Linen module's parameters."""
    table = embed["table"] if isinstance(embed, dict) else embed.table
    return jzch.lookup(table, jzch.ids(KEYS))


def assert_takes_no_table_of_memory(compiled, capacity):
    memory = compiled.memory_analysis()
    new = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert new < capacity + scratch_bytes()


class Model(nnx.Module):
    def __init__(self, seed=0, capacity=64):
        rngs = nnx.Rngs(params=seed, dropout=seed)
        self.users = jzch.nnx.Embed(capacity, 4, rngs=rngs)
        self.items = jzch.nnx.EmbedBag(capacity, 4, combiner="mean", rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.out = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, users, items):
        x = jnp.concatenate([self.users(users), self.items(items)], -1)
        return self.out(self.dropout(self.norm(x)))[:, 0]


class DenseEmbed(nnx.Module):
    def __init__(self, vectors):
        self.vectors = nnx.Param(vectors)

    def __call__(self, picks):
        rows = self.vectors[...][picks]
        return rows if picks.ndim == 1 else rows.mean(1)


def nnx_step(value_and_grad):
    def step(model, optimizer, users, items, labels):
        def loss_fn(model, users, items):
            return jnp.mean((model(users, items) - labels) ** 2)

        loss, grads = value_and_grad(loss_fn)(model, users, items)
        optimizer.update(model, grads)
        return loss

    return step


STEP = nnx.jit(nnx_step(jzch.nnx.value_and_grad), donate_argnums=(0, 1))


def nnx_pair(tx=STATEFUL_TX, **options):
    model = Model(**options)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "step",
    [STEP, pytest.param(nnx_step(jzch.nnx.value_and_grad), marks=pytest.mark.slow)],
    ids=["jit", "eager"],
)
def test_nnx_trains_like_a_dense_twin_beside_batchnorm_and_dropout(step):
    (model, optimizer), twin = nnx_pair(TX), Model()
    twin.users, twin.items = (DenseEmbed(vectors_in(m)) for m in (twin.users, twin.items))
    twin_optimizer = nnx.Optimizer(twin, optax.sgd(0.01), wrt=nnx.Param)
    twin_step = nnx.jit(nnx_step(nnx.value_and_grad))
    for batch, twin_batch in zip(STEPS, TWIN_STEPS, strict=True):
        loss = step(model, optimizer, *batch)
        assert_close(loss, twin_step(twin, twin_optimizer, *twin_batch), 1e-4)
    assert_close(vectors_in(model.users), twin.users.vectors[...], 1e-4)
    assert_close(vectors_in(model.items), twin.items.vectors[...], 1e-4)
    assert_close(model.norm.mean[...], twin.norm.mean[...], 1e-4)
    assert_close(model.out.kernel[...], twin.out.kernel[...], 1e-4)
    assert jzch.optim.count(optimizer.opt_state) == 4
    model.eval()
    twin.eval()
    assert_close(model(*STEPS[0][:2]), twin(*TWIN_STEPS[0][:2]), 1e-4)


def test_nnx_tables_take_their_seeds_from_the_rngs():
    first, again, other = Model(), Model(), Model(seed=1)
    assert_same_bits(vectors_in(first.users), vectors_in(again.users))
    assert not np.any(vectors_in(first.users) == vectors_in(first.items))
    assert not np.any(vectors_in(first.users) == vectors_in(other.users))


def test_nnx_value_and_grad_passes_aux_through():
    def loss_fn(model, users):
        vectors = model.users(users)
        return vectors.sum(), vectors

    model, users = Model(), STEPS[0][0]
    (loss, aux), _ = jzch.nnx.value_and_grad(loss_fn, has_aux=True)(model, users)
    assert_same_bits(aux, model.users(users))
    assert_close(loss, np.sum(aux))


def test_the_stock_nnx_gradient_is_refused():
    with pytest.raises(TypeError, match=r"grad requires real- or complex-valued inputs.*uint32"):
        nnx_step(nnx.value_and_grad)(*nnx_pair(), *STEPS[0])


def test_nnx_resumes_into_an_abstract_model_bit_for_bit(tmp_path):
    pair = nnx_pair(seed=5)
    for batch in STEPS[:2]:
        STEP(*pair, *batch)
    graph, like = nnx.split(nnx.eval_shape(nnx_pair))
    resumed = nnx.merge(graph, through_orbax(tmp_path / "nnx", nnx.state(pair), like))
    for batch in STEPS[2:]:
        assert_same_bits(STEP(*resumed, *batch), STEP(*pair, *batch))
    assert_same_bits(vectors_in(resumed[0].items), vectors_in(pair[0].items))
    assert jzch.optim.count(resumed[1].opt_state) == 4


def test_an_nnx_step_is_in_place_only_with_donation():
    args = *nnx.eval_shape(lambda: nnx_pair(capacity=2**16)), *STEPS[0]
    report = jzch.check_in_place(STEP, *args)
    assert report, report
    assert_takes_no_table_of_memory(STEP.lower(*args).compile(), 2**16)
    copies = jzch.check_in_place(nnx.jit(nnx_step(jzch.nnx.value_and_grad)), *args).copies
    assert {copy.cause for copy in copies} == {"not donated"}
    for start in ("model.users", "model.items", "optimizer.opt_state"):
        assert any(copy.path.startswith(start) for copy in copies), copies


class LinenModel(nn.Module):
    capacity: int = 64
    dense: bool = False

    @nn.compact
    def __call__(self, users, items):
        if self.dense:
            users = nn.Embed(12, 4, name="users")(users)
            items = nn.Embed(12, 4, name="items")(items).mean(1)
        else:
            users = jzch.linen.Embed(self.capacity, 4, name="users")(users)
            items = jzch.linen.EmbedBag(self.capacity, 4, combiner="mean", name="items")(items)
        x = nn.BatchNorm(use_running_average=False)(jnp.concatenate([users, items], -1))
        return nn.Dense(1)(nn.Dropout(0.25, deterministic=False)(x))[:, 0]


class State(TrainState):
    batch_stats: dict


def linen_state(tx=STATEFUL_TX, seed=0, capacity=64):
    model = LinenModel(capacity)
    variables = jax.jit(model.init)(jax.random.key(seed), *STEPS[0][:2])
    return State.create(apply_fn=model.apply, tx=tx, **variables)


def linen_step(value_and_grad):
    def step(state, users, items, labels):
        def loss_fn(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.key(state.step)}
            out, new = state.apply_fn(variables, users, items, rngs=rngs, mutable="batch_stats")
            return jnp.mean((out - labels) ** 2), new

        (loss, new), grads = value_and_grad(loss_fn, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **new), loss

    return step


LINEN_STEP = jax.jit(linen_step(jzch.value_and_grad), donate_argnums=0)


@pytest.mark.kernels
def test_linen_trains_like_a_dense_twin_beside_batchnorm_and_dropout():
    state, names = linen_state(TX), ("users", "items")
    assert [held(state.params[name]["table"]) for name in names] == [set(), set()]
    dense = {name: {"embedding": vectors_in(state.params[name])} for name in names}
    assert not np.any(dense["users"]["embedding"] == dense["items"]["embedding"])
    variables = {"params": state.params | dense, "batch_stats": state.batch_stats}
    twin = State.create(apply_fn=LinenModel(dense=True).apply, tx=optax.sgd(0.01), **variables)
    twin, twin_step = jax.tree.map(np.array, twin), jax.jit(linen_step(jax.value_and_grad))
    for batch, twin_batch in zip(STEPS, TWIN_STEPS, strict=True):
        state, loss = LINEN_STEP(state, *batch)
        twin, twin_loss = twin_step(twin, *twin_batch)
        assert_close(loss, twin_loss, 1e-4)
    for name in names:
        assert_close(vectors_in(state.params[name]), twin.params[name]["embedding"], 1e-4)
    jax.tree.map(assert_close, state.batch_stats, twin.batch_stats)
    assert jzch.optim.count(state.opt_state) == 4


@pytest.mark.parametrize("medium", ["orbax", pytest.param("bytes", marks=pytest.mark.slow)])
def test_linen_resumes_bit_for_bit(tmp_path, medium):
    state = linen_state(seed=5)
    like = linen_state().replace(apply_fn=state.apply_fn)
    for batch in STEPS[:2]:
        state, _ = LINEN_STEP(state, *batch)
    if medium == "orbax":
        resumed = through_orbax(tmp_path / "linen", state, like)
    else:
        resumed = flax.serialization.from_bytes(like, flax.serialization.to_bytes(state))
    for batch in STEPS[2:]:
        (state, loss), (resumed, again) = LINEN_STEP(state, *batch), LINEN_STEP(resumed, *batch)
        assert_same_bits(again, loss)
    assert_same_bits(vectors_in(resumed.params["items"]), vectors_in(state.params["items"]))


def test_a_linen_step_is_in_place_only_with_donation():
    args = jax.eval_shape(lambda: linen_state(capacity=2**16)), *STEPS[0]
    report = jzch.check_in_place(LINEN_STEP, *args)
    assert report, report
    assert_takes_no_table_of_memory(LINEN_STEP.lower(*args).compile(), 2**16)
    copies = jzch.check_in_place(jax.jit(linen_step(jzch.value_and_grad)), *args).copies
    assert {copy.cause for copy in copies} == {"not donated"}
    for start in ("state.params['users']", "state.params['items']", "state.opt_state"):
        assert any(copy.path.startswith(start) for copy in copies), copies
