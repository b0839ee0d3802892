"""Times a step of `fit` in jzch.keras against the same model's step in Linen and in NNX.

The model has a collection of 8 tables of width 32 under Adagrad, and an MLP under Adam. Each loop
slices its batches from the same NumPy arrays of ids, and keeps a running mean of the loss.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # To run as a script.
os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
import optax
from flax import linen, nnx
from harness.machine import machine
from harness.workloads import ids_of

import jzch

NAMES, WIDTH, HIDDEN = [f"feature{n}" for n in range(8)], 32, (256, 128)
Epoch = Callable[[], Any]


def tables(capacity: int) -> dict[str, jzch.TableConfig]:
    return dict.fromkeys(NAMES, jzch.TableConfig(capacity // len(NAMES), WIDTH))


def with_keras(capacity: int, batch: int, columns: Any, y: Any, steps_at_once: int = 1) -> Epoch:
    inputs = {name: keras.Input((2,), dtype="uint32", name=name) for name in NAMES}
    x = jzch.keras.EmbedCollection(tables(capacity))(inputs, concatenate=True)
    for units in HIDDEN:
        x = keras.layers.Dense(units, "relu")(x)
    model = jzch.keras.Model(inputs, keras.layers.Dense(1)(x))
    options = {"table_optimizer": jzch.optim.adagrad(0.01), "steps_per_execution": steps_at_once}
    model.compile(keras.optimizers.Adam(1e-3), "mse", **options)
    ids = {name: jzch.keras.ids(values) for name, values in columns.items()}
    return lambda: model.fit(ids, y, batch, shuffle=False, verbose=0)


def optimizer() -> optax.GradientTransformation:
    return jzch.optim.partition(jzch.optim.adagrad(0.01), optax.adam(1e-3))


def flax_epoch(step: Callable[..., Any], batch: int, columns: Any, y: Any) -> Epoch:
    data = {name: jzch.ids(values) for name, values in columns.items()}, y

    def epoch() -> float:
        total = np.float32(0)
        for start in range(0, len(y), batch):
            part = slice(start, start + batch)
            total = step(total, *jax.tree.map(lambda array, part=part: array[part], data))
        return float(total) * batch / len(y)

    return epoch


def with_linen(capacity: int, batch: int, columns: Any, y: Any) -> Epoch:
    class Ranker(linen.Module):
        @linen.compact
        def __call__(self, ids: Any) -> jax.Array:
            x = jzch.linen.EmbedCollection(tables(capacity))(ids, concatenate=True)
            for units in HIDDEN:
                x = linen.relu(linen.Dense(units)(x))
            return linen.Dense(1)(x)

    def loss_fn(params: Any, ids: Any, y: Any) -> jax.Array:
        return ((Ranker().apply(params, ids) - y) ** 2).mean()

    @jax.jit(donate_argnums=0)
    def pure_step(state: Any, total: Any, ids: Any, y: Any) -> Any:
        params, opt_state = state
        loss, grads = jzch.value_and_grad(loss_fn)(params, ids, y)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), total + loss

    def step(*args: Any) -> jax.Array:
        nonlocal state
        state, total = pure_step(state, *args)
        return total

    tx, params = optimizer(), Ranker().init(jax.random.key(0), dict.fromkeys(NAMES, jzch.ids([0])))
    state = params, tx.init(params)
    return flax_epoch(step, batch, columns, y)


def with_nnx(capacity: int, batch: int, columns: Any, y: Any) -> Epoch:
    class Ranker(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.embed = jzch.nnx.EmbedCollection(tables(capacity), rngs=rngs)
            sizes = (len(NAMES) * WIDTH, *HIDDEN, 1)
            self.mlp = nnx.List(nnx.Linear(*sizes[n : n + 2], rngs=rngs) for n in range(3))

        def __call__(self, ids: Any) -> jax.Array:
            x = self.embed(ids, concatenate=True)
            for layer in self.mlp[:-1]:
                x = nnx.relu(layer(x))
            return self.mlp[-1](x)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Any, trainer: Any, total: Any, ids: Any, y: Any) -> jax.Array:
        loss, grads = jzch.nnx.value_and_grad(lambda model: ((model(ids) - y) ** 2).mean())(model)
        trainer.update(model, grads)
        return total + loss

    model = Ranker(nnx.Rngs(0))
    trainer = nnx.Optimizer(model, optimizer(), wrt=nnx.Param)
    return flax_epoch(lambda *args: step(model, trainer, *args), batch, columns, y)


def race(capacity: int, batch: int, steps: int, turns: int) -> None:
    rng = np.random.default_rng(0)
    numbers = rng.integers(capacity // len(NAMES), size=(len(NAMES), steps * batch))
    columns = dict(zip(NAMES, ids_of(numbers), strict=True))
    given = capacity, batch, columns, rng.random((steps * batch, 1), np.float32)
    epochs = {"Linen": with_linen(*given), "NNX": with_nnx(*given), "Keras": with_keras(*given)}
    epochs["Keras, 16 steps an execution"] = with_keras(*given, 16)
    times: dict[str, list[float]] = {name: [] for name in epochs}
    for _ in range(1 + turns):  # The first turn compiles, and gives the ids their rows.
        for name, epoch in epochs.items():
            start = time.perf_counter()
            epoch()
            times[name].append(1000 * (time.perf_counter() - start) / steps)
    print(f"Capacity {capacity:,}, batches of {batch:,}")
    for name, own in times.items():
        ratio = statistics.median(np.divide(own, times["Linen"])[1:])
        print(f"  {name}: {statistics.median(own[1:]):.2f} ms a step, {ratio:.2f} times Linen's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacities", type=int, nargs="+", default=[2**14, 2**22])
    parser.add_argument("--batches", type=int, nargs="+", default=[128, 4096])
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    print(machine())
    for capacity in options.capacities:
        for batch in options.batches:
            race(capacity, batch, 16 * max(3, 2**12 // batch), options.turns)


if __name__ == "__main__":
    main()
