"""An Equinox model trains on MovieLens like its dense twin, and is saved, restored and frozen."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import ratings
from support.harness import assert_same_bits

import jzch

WIDTH, BATCH, STEPS, HISTORY = 8, 256, 150, 3
RATE = 10.0
TX = jzch.optim.partition(jzch.optim.sgd(RATE), optax.adam(0.01))
EMBED = jzch.Collection(
    {"user": jzch.TableConfig(1_000, WIDTH), "item": jzch.TableConfig(10_000, WIDTH)},
    {"user": "user", "item": "item", "history": jzch.Feature("item", "mean")},
)


class Head(eqx.Module):
    dropout: eqx.nn.Dropout
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.dropout = eqx.nn.Dropout(0.1)
        self.mlp = eqx.nn.MLP(3 * WIDTH, "scalar", 16, 2, jax.nn.tanh, key=key)

    def __call__(self, x, key):
        return jax.vmap(self.mlp)(self.dropout(x, key=key))


class Ranker(eqx.Module):
    embed: jzch.Collection
    tables: dict
    head: Head

    def __init__(self, key):
        self.embed, self.tables, self.head = EMBED, EMBED.init(key), Head(key)

    def __call__(self, columns, key=None):
        return self.head(self.embed.lookup(self.tables, columns, concatenate=True), key)


class Twin(eqx.Module):
    user: jax.Array
    item: jax.Array
    head: Head

    def __call__(self, rows, key=None):
        parts = self.user[rows["user"]], self.item[rows["item"]], self.item[rows["history"]].mean(1)
        return self.head(jnp.concatenate(parts, 1), key)


def loss_of(model, inputs, liked, key):
    return optax.sigmoid_binary_cross_entropy(model(inputs, key), liked).mean()


@eqx.filter_jit(donate="all-except-first")
def step(inputs, model, state):
    loss, grads = jzch.value_and_grad(loss_of)(model, *inputs)
    updates, state = TX.update(grads, state, model)
    return eqx.apply_updates(model, updates), state, loss


@eqx.filter_jit
def twin_step(inputs, twin, state):
    loss, grads = eqx.filter_value_and_grad(loss_of)(twin, *inputs)
    head, state = optax.adam(0.01).update(grads.head, state)
    return eqx.apply_updates(twin, Twin(-RATE * grads.user, -RATE * grads.item, head)), state, loss


@eqx.filter_jit
def scores(model, inputs):
    return eqx.nn.inference_mode(model)(inputs)


@pytest.fixture(scope="module")
def data():
    frame = ratings.movielens()
    items = frame.item.to_numpy()
    history = np.stack([np.roll(items, n + 1) for n in range(HISTORY)], 1)
    order = np.random.default_rng(0).permutation(len(frame))[: STEPS * BATCH].reshape(STEPS, BATCH)
    columns = {"user": frame.user.to_numpy(), "item": items, "history": history}
    liked = (frame.rating >= 4).to_numpy(np.float32)
    return [
        ({name: column[rows] for name, column in columns.items()}, liked[rows]) for rows in order
    ]


def train(model, state, data, first=0, step=step, inputs=jzch.batch):
    losses = []
    for n, (columns, liked) in enumerate(data, first):
        model, state, loss = step((inputs(columns), liked, jax.random.key(n)), model, state)
        losses.append(float(loss))
    return model, state, losses


def start(seed):
    model = Ranker(jax.random.key(seed))
    return model, TX.init(model)


def test_it_trains_as_its_dense_twin(data):
    def distinct(*names):
        return np.unique(np.concatenate([each[name].ravel() for each, _ in data for name in names]))

    def rows_of(columns):
        return {name: np.searchsorted(known[name], each) for name, each in columns.items()}

    known = {"user": distinct("user"), "item": distinct("item", "history")}
    known["history"] = known["item"]
    model, state = start(0)
    first = EMBED.lookup(model.tables, {name: jzch.ids(known[name]) for name in ("user", "item")})
    twin = Twin(first["user"], first["item"], Head(jax.random.key(0)))
    twin_state = optax.adam(0.01).init(eqx.filter(twin.head, eqx.is_inexact_array))

    model, _, losses = train(model, state, data)
    twin, _, twin_losses = train(twin, twin_state, data, step=twin_step, inputs=rows_of)

    np.testing.assert_allclose(losses, twin_losses, atol=1e-4)
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.01
    for name in ("user", "item"):
        ids, vectors = jzch.items(EMBED.table(model.tables, name))
        assert ids.tolist() == known[name].tolist()
        np.testing.assert_allclose(vectors, getattr(twin, name), atol=1e-3)
        assert np.abs(vectors - first[name]).max() > 0.02
    assert model.head.dropout.p == 0.1


def test_it_resumes_from_a_checkpoint_and_is_served(data, tmp_path):
    model, state, _ = train(*start(0), data[:5])
    jzch.checkpoint.save(tmp_path / "run", (model, state))
    restored = jzch.checkpoint.restore(tmp_path / "run", eqx.filter_eval_shape(start, 1))
    model, state, _ = train(model, state, data[5:10], 5)
    resumed = train(*restored, data[5:10], 5)[:2]
    assert_same_bits(*eqx.filter((resumed, (model, state)), eqx.is_array))

    batch, like = jzch.batch(data[-1][0]), Ranker(jax.random.key(1))
    expected = scores(model, batch)
    for dtype, tolerance in [("float32", 1e-6), ("int8", 0.02)]:
        jzch.serving.save(tmp_path / dtype, jzch.serving.freeze(model, dtype))
        served = jzch.serving.load(tmp_path / dtype, like)
        np.testing.assert_allclose(scores(served, batch), expected, atol=tolerance)
    assert np.abs(scores(like, batch) - expected).max() > 0.1
