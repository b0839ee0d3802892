"""Times the step of examples/retrieval.py on packed histories, and on histories that are padded.

Both models start from the same weights and take turns on the same batches of MovieLens, and their
losses must agree. A time is the median of those steps. Memory is the compiled step's temporaries.
"""

import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))  # To run as a script.

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import ratings
import retrieval
from flax import nnx
from histories import Histories

import jzch

LONGEST, STEPS = (20, 200, 1000, 2000), 30


class PaddedEncoder(retrieval.Encoder):
    """The same attention, over ids of the shape [users, longest] that are padded on the left."""

    def attend(self, vectors: jax.Array, history: Any) -> jax.Array:
        logits = (vectors * self.query(vectors[:, -1:])).sum(axis=2) / retrieval.FEATURES**0.5
        weights = jax.nn.softmax(jnp.where(history.present, logits + self.recency[::-1], -1e9))
        return (weights[..., None] * vectors).sum(axis=1)


class Trainer:
    def __init__(self, data: Histories, encoder: retrieval.Encoder, batches: list[Any]) -> None:
        model = retrieval.Retriever(
            retrieval.TableItems(data.known, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1)
        )
        model.encoder = encoder
        known = jzch.ids(data.vocabulary[: data.known])
        table = model.items.embed.table("item")
        model.items.embed.set_table("item", jzch.insert(table, known, jzch.lookup(table, known)))
        optimizer = nnx.Optimizer(model, model.items.optimizer(), wrt=nnx.Param)
        graph, self.state = nnx.split((model, optimizer))

        def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
            both = nnx.merge(graph, state)
            loss = retrieval.train_step(*both, batch, jax.random.key(0))
            return nnx.state(both), loss

        self.batches = jax.device_put(batches)
        self.step = jax.jit(step, donate_argnums=0).lower(self.state, self.batches[0]).compile()
        self.seconds, self.losses = list[float](), list[float]()

    def train(self, index: int) -> None:
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self.step(self.state, self.batches[index]))
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))


def compare(data: Histories, longest: int, steps: int = STEPS) -> dict[str, float]:
    ids = jzch.ids(data.vocabulary).to_numpy()[data.items]
    order = np.random.default_rng(0).choice(data.train, (steps, retrieval.BATCH_SIZE))
    entries = np.minimum(data.lengths[order], longest).sum(axis=1)
    packed, padded = [], []
    for events in order:
        rows, targets = [ids[each] for each in data.before(events)], {"targets": ids[events]}
        history = jzch.bags(rows, pad_to=entries.max(), keep_last=longest)
        packed.append(jzch.batch({"history": history, **targets}))
        padded.append(
            jzch.batch({"history": jzch.ids(rows, pad_to=longest, side="left"), **targets})
        )
    trainers = {
        "padded": Trainer(data, PaddedEncoder(longest, rngs=nnx.Rngs(2)), padded),
        "packed": Trainer(data, retrieval.Encoder(longest, rngs=nnx.Rngs(2)), packed),
    }
    for index in range(steps):
        for trainer in trainers.values():
            trainer.train(index)
    np.testing.assert_allclose(trainers["packed"].losses, trainers["padded"].losses, rtol=1e-3)
    figures = {"mean length": entries.mean() / retrieval.BATCH_SIZE}
    figures |= {f"{name} ms": 1e3 * np.median(each.seconds) for name, each in trainers.items()}
    sizes = {
        name: each.step.memory_analysis().temp_size_in_bytes for name, each in trainers.items()
    }
    return figures | {f"{name} MB": size / 1e6 for name, size in sizes.items()}


def main() -> None:
    data = Histories(ratings.movielens(value="time"))
    print(pd.DataFrame({longest: compare(data, longest) for longest in LONGEST}).T.round(1))


if __name__ == "__main__":
    main()
