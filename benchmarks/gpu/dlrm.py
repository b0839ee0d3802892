"""The training loop of a DLRM in NNX, fed from NumPy columns. Its time includes the feeding."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jzch
import jzch.nnx
from gpu import collection
from gpu.reference import first_update, sample
from gpu.steps import Call, keys_of
from gpu.workload import BATCHES, LEARNING_RATE, Workload, vectors

HIDDEN = 1024


class Dlrm(nnx.Module):
    """The dot products of all pairs of features go through one hidden layer."""

    def __init__(self, work: Workload, rngs: nnx.Rngs) -> None:
        self.count = len(work.model.tables)
        self.embed = jzch.nnx.EmbedCollection(collection.configs(work.model), rngs=rngs)
        self.hidden = nnx.Linear(self.count**2, HIDDEN, dtype=jnp.bfloat16, rngs=rngs)
        self.last = nnx.Linear(HIDDEN, 1, rngs=rngs)

    def __call__(self, inputs: Any) -> jax.Array:
        x = self.embed(inputs, concatenate=True)
        x = x.reshape(len(x), self.count, -1)
        pairs = jnp.einsum("bfd,bgd->bfg", x, x).reshape(len(x), -1)
        return self.last(nnx.relu(self.hidden(pairs)))[:, 0]


class Loop:
    """A call takes one step, while a thread makes the next batch and sends it to the device."""

    def __init__(self, work: Workload, model: Dlrm, labels: Any) -> None:
        tables = jzch.optim.rowwise_adagrad(LEARNING_RATE)
        tx = jzch.optim.partition(tables=tables, dense=optax.adam(1e-3))
        self._graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))
        self._leaves, self._tree = jax.tree.flatten(state)  # A list is the quickest to pass.
        self._step = jax.jit(partial(_step, self._graph, self._tree), donate_argnums=0)
        self._columns = [collection.by_name(map(keys_of, batch.rows)) for batch in work.batches]
        self._labels, self._thread = labels, ThreadPoolExecutor(1)
        self._next = self._thread.submit(self._feed, 0)

    def _feed(self, number: int) -> Any:
        inputs = jzch.batch(self._columns[number % BATCHES])
        return jax.device_put((inputs, self._labels))

    def __call__(self, number: int) -> jax.Array:
        batch, self._next = self._next.result(), self._thread.submit(self._feed, number + 1)
        self._leaves, logits = self._step(self._leaves, *batch)
        return logits

    @property
    def params(self) -> Any:
        model, _ = nnx.merge(self._graph, self._tree.unflatten(self._leaves))
        return nnx.state(model.embed)


def _step(graph: Any, tree: Any, leaves: Any, inputs: Any, labels: Any) -> Any:
    def loss(model: Dlrm) -> Any:
        logits = model(inputs)
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean(), logits

    model, optimizer = nnx.merge(graph, tree.unflatten(leaves))
    (_, logits), grads = jzch.nnx.value_and_grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    return jax.tree.leaves(nnx.state((model, optimizer))), logits


def _by_numpy(x: Any, hidden: Any, last: Any, labels: Any) -> tuple[Any, Any]:
    """Each example's logit, and the gradient of its loss in `x`. The biases start at zero."""
    before_relu = np.einsum("bfd,bgd->bfg", x, x).reshape(len(x), -1) @ hidden
    logits = np.maximum(before_relu, 0) @ last
    by_logit = 1 / (1 + np.exp(-logits)) - labels
    by_pair = ((by_logit[:, None] * last * (before_relu > 0)) @ hidden.T).reshape(*x.shape[:2], -1)
    return logits, (by_pair + by_pair.swapaxes(1, 2)) @ x


def training(work: Workload) -> Call:
    """Checks the first step against NumPy on a sample, and returns the loop."""
    model, size = Dlrm(work, nnx.Rngs(0)), work.model.examples
    graph, params = nnx.split(model.embed)
    bind = partial(nnx.merge, graph)
    nnx.update(model.embed, collection.filled(work, bind, params, bag=()))

    labels = np.random.default_rng(3).integers(2, size=size).astype(np.float32)
    examples, all_rows = sample(size), work.batches[0].rows
    rows = np.stack([own[examples] for own in all_rows])
    tables = zip(work.columns, rows, strict=True)
    before = np.stack([vectors(work.initial_digits[:, place], own) for place, own in tables], 1)
    hidden, last = np.array(model.hidden.kernel[...]), np.array(model.last.kernel[...])[:, 0]
    logits, gradient = _by_numpy(before, hidden, last, labels[examples])

    loop = Loop(work, model, labels)
    # The hidden layer is in bfloat16, which also switches a few of its units on or off.
    np.testing.assert_allclose(np.asarray(loop(0))[examples], logits, atol=0.05, err_msg="logits")
    after = np.asarray(collection.reader(bind, bag=())(loop.params, rows)).reshape(before.shape)
    expected = first_update(work.model.rule, gradient / size)
    error = np.linalg.norm(before - after - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    # A row that the batch has only once gets its example's gradient alone.
    once = np.stack([np.bincount(own)[own[examples]] == 1 for own in all_rows], 1)
    np.testing.assert_allclose(np.median(error[once]), 0, atol=0.15, err_msg="the update")
    return loop
